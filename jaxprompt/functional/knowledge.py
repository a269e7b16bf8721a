"""Classifying from lists of related words, or from class names alone."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxprompt.functional._numerics import (
    VERY_NEGATIVE,
    all_in_range,
    as_float,
    inner_products,
    replicated,
    unit_length,
)


def kpt_logits(logits: ArrayLike, prior: ArrayLike, members: ArrayLike, weights: ArrayLike | None = None) -> Array:
    """KPT (Hu et al. 2022): each class's weighted mean of its words' calibrated log-probabilities.

    Args:
        logits: `[B, U]` of every class's words.
        prior: `[U]` their mean logits over some texts.
        members: `[U, C]` which words each class has. A word that no class has takes no probability.
        weights: `[U]`, which a softmax within each class turns into shares. By default they are equal.

    >>> members = [[1, 0], [1, 0], [0, 1], [0, 1]]
    >>> logits, prior = jnp.log(jnp.array([[0.4, 0.1, 0.3, 0.2]])), jnp.log(jnp.array([5, 1, 1, 3]))
    >>> print(f"{kpt_logits(logits, prior, members)[0, 0]:.4f}")
    -1.8102
    """
    logits, prior, members = as_float(logits), as_float(prior), jnp.asarray(members, bool)
    if logits.ndim != 2 or prior.shape != logits.shape[1:] or members.shape[:1] != prior.shape:
        raise ValueError(f"Expected [B, U], [U] and [U, C], got {logits.shape}, {prior.shape} and {members.shape}.")
    weights, used = jnp.zeros_like(prior) if weights is None else as_float(weights), members.any(axis=1)[None]
    calibrated = jax.nn.log_softmax(jnp.where(used, logits - prior[None], VERY_NEGATIVE))
    shares = jax.nn.softmax(jnp.where(members, weights[:, None], VERY_NEGATIVE), axis=0)
    return inner_products(jnp.where(used, calibrated, 0.0), shares.T)


def word_relevance(logits: ArrayLike, owners: ArrayLike, names: ArrayLike) -> Array:
    """KPT: how much more a word rises and falls with its own class's name than with the others'. Under 1 is less.

    Args:
        logits: `[N, U]` the words' logits over some texts.
        owners: `[U]` each word's class.
        names: `[C]` which word is each class's name.

    >>> print(word_relevance([[1, 0, 3], [0, 1, 0], [0, 0, 0]], [0, 1, 0], [0, 1]).round(3))
    [2. 2. 2.]
    """
    logits, owners, names = replicated(as_float(logits)), jnp.asarray(owners), jnp.asarray(names)
    profiles, own = unit_length((logits - logits.mean(axis=0, keepdims=True)).T), jax.nn.one_hot(owners, len(names))
    cosines, power = inner_products(profiles, profiles[names]), 10 / (len(names) - 2 + 0.01) + 1
    # In logarithms, since the power is 1001 for two classes.
    others = jax.nn.logsumexp(power * jnp.log(jnp.abs(cosines) + 1e-9), axis=1, where=own == 0)
    relevance = (cosines * own).sum(axis=1) / jnp.exp((others - jnp.log(len(names) - 1)) / power)
    return jnp.where(all_in_range(owners, len(names)) & all_in_range(names, len(owners)), relevance, jnp.nan)


def sharpened_targets(probabilities: ArrayLike) -> Array:
    """LOTClass (Meng et al. 2020): `[N, C]` predictions, squared and divided by each class's total, as targets.

    >>> print(sharpened_targets([[0.8, 0.2], [0.6, 0.4], [0.3, 0.7]])[:, 0].round(3))
    [0.924 0.632 0.123]
    """
    probabilities = as_float(probabilities)
    raised = probabilities**2 / jnp.maximum(probabilities.sum(axis=0, keepdims=True), 1e-12)
    return raised / jnp.maximum(raised.sum(axis=1, keepdims=True), 1e-12)
