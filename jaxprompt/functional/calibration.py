"""Contextual calibration (Zhao et al. 2021), and the co-training label model built on it (Lang et al. 2022)."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxprompt.functional._numerics import as_float

_LOWEST_LOG_PRIOR = -30.0


def content_free_prior(log_probs: ArrayLike) -> Array:
    """Estimate a prompt's bias towards each class from content-free inputs, such as "N/A".

    The label words' probabilities are averaged over the inputs and then normalised.

    Args:
        log_probs: `[..., inputs, C]` log-probabilities of the C label words. They come from a softmax over the whole
            vocabulary, so the probabilities need not sum to 1.

    Returns:
        The prior, as `[..., C]` log-probabilities.

    >>> print(jnp.exp(content_free_prior(jnp.log(jnp.array([[0.3, 0.1], [0.2, 0.2], [0.1, 0.1]])))).round(3))
    [0.6 0.4]
    """
    return jax.nn.log_softmax(jax.nn.logsumexp(as_float(log_probs), axis=-2))


def calibrate(logits: ArrayLike, log_prior: ArrayLike) -> Array:
    """Apply contextual calibration: divide the class probabilities by the prior, and renormalise.

    Args:
        logits: `[..., C]` class logits or log-probabilities.
        log_prior: `[..., C]` log-probabilities, usually from `content_free_prior`. They are broadcast to `logits`.

    Returns:
        `[..., C]` calibrated log-probabilities.

    >>> print(f"{jnp.exp(calibrate(jnp.log(jnp.array([0.22, 0.18])), jnp.log(jnp.array([0.6, 0.4]))))[0]:.3f}")
    0.449
    """
    logits, log_prior = as_float(logits), as_float(log_prior)
    if logits.shape[-1:] != log_prior.shape[-1:]:
        raise ValueError(f"Expected logits and log_prior [..., C], got {logits.shape} and {log_prior.shape}.")
    floored = jnp.maximum(jax.nn.log_softmax(log_prior), _LOWEST_LOG_PRIOR)
    return jax.nn.log_softmax(logits - jnp.broadcast_to(floored, logits.shape))


def label_model_start(priors: ArrayLike, tokens: int) -> tuple[Array, Array, Array]:
    """Return initial parameters with which `label_model_logits` applies contextual calibration to each prompt.

    Args:
        priors: `[K, C]` content-free class probabilities for each of K prompts.
        tokens: the number V of tokens that the label model uses, of which the first C are the label words. It must be
            static under `jit`.

    Returns:
        The arrays `weights` `[K, C, V]`, `biases` `[K, C]` and `mixture` `[K]`.

    >>> weights, biases, mixture = label_model_start([[0.8, 0.2], [0.5, 0.5]], 3)
    >>> print(weights.shape, biases.shape, mixture.shape)
    (2, 2, 3) (2, 2) (2,)
    """
    priors = jnp.maximum(as_float(priors), jnp.exp(_LOWEST_LOG_PRIOR))
    weights = jnp.eye(priors.shape[1], tokens)[None] / priors[..., None]
    return weights, jnp.zeros_like(priors), jnp.ones(len(priors))


def label_model_logits(probs: ArrayLike, weights: ArrayLike, biases: ArrayLike, mixture: ArrayLike) -> Array:
    """Combine the next-token probabilities of K prompts into class logits (Lang et al. 2022).

    The formula is `sum_k mixture[k] * sigmoid(weights[k] @ probs[k] + biases[k])`.

    Args:
        probs: `[B, K, V]` next-token probabilities under each prompt.
        weights: `[K, C, V]` matrices that map each prompt's token probabilities to classes.
        biases: `[K, C]` class biases for each prompt.
        mixture: `[K]` weights of the prompts.

    Returns:
        `[B, C]` class logits.

    >>> start = label_model_start([[0.8, 0.2], [0.5, 0.5]], 3)
    >>> print(f"{label_model_logits([[[0.5, 0.3, 0.2], [0.3, 0.6, 0.1]]], *start)[0, 0]:.3f}")
    1.297
    """
    votes = jnp.einsum("bkv,kcv->bkc", as_float(probs), as_float(weights), precision="highest") + as_float(biases)[None]
    return jnp.einsum("bkc,k->bc", jax.nn.sigmoid(votes), as_float(mixture), precision="highest")
