"""Functions that classify with lists of related words (KPT), or with class names alone (LOTClass)."""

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
    """Score each class by the weighted mean of its words' calibrated log-probabilities, as in KPT (Hu et al. 2022).

    Args:
        logits: `[B, U]` logits of the U label words of all the classes.
        prior: `[U]` mean logits of those words over a sample of texts.
        members: a `[U, C]` boolean matrix that says which words belong to each class. A word that belongs to no class
            is left out of the softmax.
        weights: `[U]` word weights, which are normalised by a softmax within each class. By default they are equal.

    Returns:
        `[B, C]` class logits.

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
    """Measure how specific each label word is to its class, for KPT's relevance refinement (Hu et al. 2022).

    The score is the correlation of a word's logits with those of its class's name, divided by a power mean of its
    absolute correlations with the other classes' names.

    Args:
        logits: `[N, U]` logits of U words over N texts.
        owners: `[U]` class indices of the words.
        names: `[C]` indices, among the U words, of each class's name.

    Returns:
        `[U]` scores. A score below 1 means that the word follows the other classes more closely than its own.

    >>> print(word_relevance([[1, 0, 3], [0, 1, 0], [0, 0, 0]], [0, 1, 0], [0, 1]).round(3))
    [2. 2. 2.]
    """
    logits, owners, names = replicated(as_float(logits)), jnp.asarray(owners), jnp.asarray(names)
    profiles, in_class = (
        unit_length((logits - logits.mean(axis=0, keepdims=True)).T),
        jax.nn.one_hot(owners, len(names)),
    )
    cosines, power = inner_products(profiles, profiles[names]), 10 / (len(names) - 2 + 0.01) + 1
    # The power mean is computed in log space, because the power is 1001 for two classes.
    others = jax.nn.logsumexp(power * jnp.log(jnp.abs(cosines) + 1e-9), axis=1, where=in_class == 0)
    relevance = (cosines * in_class).sum(axis=1) / jnp.exp((others - jnp.log(len(names) - 1)) / power)
    return jnp.where(all_in_range(owners, len(names)) & all_in_range(names, len(owners)), relevance, jnp.nan)


def sharpened_targets(probabilities: ArrayLike) -> Array:
    """Return LOTClass's soft targets for self-training (Meng et al. 2020).

    Each probability is squared and divided by its class's total over the examples. Then each row is renormalised.

    Args:
        probabilities: `[N, C]` predicted class probabilities.

    Returns:
        `[N, C]` target probabilities.

    >>> print(sharpened_targets([[0.8, 0.2], [0.6, 0.4], [0.3, 0.7]])[:, 0].round(3))
    [0.924 0.632 0.123]
    """
    probabilities = as_float(probabilities)
    raised = probabilities**2 / jnp.maximum(probabilities.sum(axis=0, keepdims=True), 1e-12)
    return raised / jnp.maximum(raised.sum(axis=1, keepdims=True), 1e-12)
