"""Combining several prompts' predictions."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxprompt.functional._numerics import as_float

# The log of float32's smallest normal number: one member's zero must not veto a class.
_LOG_PROB_FLOOR = -87.0


def average_log_probs(log_probs: ArrayLike, weights: ArrayLike | None = None) -> Array:
    """The log-linear ensemble: a weighted mean of log-probabilities, renormalised.

    Args:
        log_probs: `[K, ..., C]`, one leading entry per member. Logits give the same result.
            Minus infinity counts as -87.
        weights: `[K]`, scaled here to sum to 1; uniform by default. Negative or all-zero weights give NaN.

    Returns:
        `[..., C]` log-probabilities.

    >>> print(jnp.exp(average_log_probs([[4, 0], [0, 1.5], [0, 1.5]])).round(2))
    [0.58 0.42]
    """
    log_probs = as_float(log_probs)
    if log_probs.ndim < 2:
        raise ValueError(f"Expected log_probs [K, ..., C], got {log_probs.shape}.")
    weights = jnp.ones(len(log_probs), log_probs.dtype) if weights is None else as_float(weights)
    if weights.shape != log_probs.shape[:1]:
        raise ValueError(f"Expected one weight per member of {log_probs.shape}, got {weights.shape}.")
    shares = jnp.where(weights < 0, jnp.nan, weights / weights.sum())
    floored = jnp.where(jnp.isneginf(log_probs), _LOG_PROB_FLOOR, log_probs)
    return jax.nn.log_softmax(jnp.tensordot(shares, floored, axes=1, precision="highest"))
