"""Contextual calibration (Zhao et al. 2021), and the label model that co-training starts from it (Lang et al. 2022)."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxprompt.functional._numerics import as_float

_LOWEST_LOG_PRIOR = -30.0


def content_free_prior(log_probs: ArrayLike) -> Array:
    """A prompt's leaning: its label words' probabilities for inputs that say nothing, averaged and then normalised.

    Args:
        log_probs: `[..., inputs, C]`, over the whole vocabulary, so that they need not sum to 1.

    Returns:
        `[..., C]` log-probabilities.

    >>> print(jnp.exp(content_free_prior(jnp.log(jnp.array([[0.3, 0.1], [0.2, 0.2], [0.1, 0.1]])))).round(3))
    [0.6 0.4]
    """
    return jax.nn.log_softmax(jax.nn.logsumexp(as_float(log_probs), axis=-2))


def calibrate(logits: ArrayLike, log_prior: ArrayLike) -> Array:
    """Divide probabilities by the prior, and normalise. Both are `[..., C]`, and the result is log-probabilities.

    >>> print(f"{jnp.exp(calibrate(jnp.log(jnp.array([0.22, 0.18])), jnp.log(jnp.array([0.6, 0.4]))))[0]:.3f}")
    0.449
    """
    logits, log_prior = as_float(logits), as_float(log_prior)
    if logits.shape[-1:] != log_prior.shape[-1:]:
        raise ValueError(f"Expected logits and log_prior [..., C], got {logits.shape} and {log_prior.shape}.")
    floored = jnp.maximum(jax.nn.log_softmax(log_prior), _LOWEST_LOG_PRIOR)
    return jax.nn.log_softmax(logits - jnp.broadcast_to(floored, logits.shape))


def label_model_start(priors: ArrayLike, tokens: int) -> tuple[Array, Array, Array]:
    """The `weights`, `biases` and `mixture` with which `label_model_logits` calibrates each prompt.

    Args:
        priors: `[K, C]` each prompt's content-free probabilities.
        tokens: V, static. The first C tokens are the label words.
    """
    priors = jnp.maximum(as_float(priors), jnp.exp(_LOWEST_LOG_PRIOR))
    weights = jnp.eye(priors.shape[1], tokens)[None] / priors[..., None]
    return weights, jnp.zeros_like(priors), jnp.ones(len(priors))


def label_model_logits(probs: ArrayLike, weights: ArrayLike, biases: ArrayLike, mixture: ArrayLike) -> Array:
    """`sum_k mixture[k] * sigmoid(weights[k] @ probs[k] + biases[k])`.

    Args:
        probs: `[B, K, V]` each prompt's next-token probabilities.
        weights: `[K, C, V]`.
        biases: `[K, C]`.
        mixture: `[K]`.

    >>> start = label_model_start([[0.8, 0.2], [0.5, 0.5]], 3)
    >>> print(f"{label_model_logits([[[0.5, 0.3, 0.2], [0.3, 0.6, 0.1]]], *start)[0, 0]:.3f}")
    1.297
    """
    votes = jnp.einsum("bkv,kcv->bkc", as_float(probs), as_float(weights), precision="highest") + as_float(biases)[None]
    return jnp.einsum("bkc,k->bc", jax.nn.sigmoid(votes), as_float(mixture), precision="highest")
