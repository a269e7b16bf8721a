"""Verbalizers, which map the model's output at the mask token to classes, and their losses."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxprompt.functional._numerics import (
    VERY_NEGATIVE,
    all_in_range,
    as_float,
    inner_products,
    linear,
    replicated,
    row_mask,
)


def verbalizer_loss(
    logits: ArrayLike, word_ids: ArrayLike | None, labels: ArrayLike, *, where: ArrayLike | None = None
) -> Array:
    """Return the cross-entropy over the label words only (Gao, Fisch and Chen 2021).

    Args:
        logits: `[B, V]` vocabulary logits at the mask, or `[B, C]` class logits.
        word_ids: `[C]` token ids of each class's label word, or None if `logits` are class logits.
        labels: `[B]` class indices. A label or a word id that is out of range gives NaN.
        where: a `[B]` boolean mask. A row marked False has zero loss and zero gradient, whatever values it holds.

    Returns:
        `[B]` losses.

    >>> print(f"{verbalizer_loss([[2, 0.5, -1, 3, 1]], [1, 4], [1])[0]:.4f}")
    0.4741
    """
    logits, labels = as_float(logits), jnp.asarray(labels)
    if logits.ndim != 2 or labels.shape != logits.shape[:1]:
        raise ValueError(f"Expected logits [B, V] and labels [B], got {logits.shape} and {labels.shape}.")
    keep = row_mask(where, len(labels))
    if word_ids is not None:
        word_ids = jnp.asarray(word_ids)
        if word_ids.ndim != 1:
            raise ValueError(f"Expected word_ids [C], got {word_ids.shape}.")
        logits = logits.at[:, word_ids].get(mode="fill", wrap_negative_indices=False)
    log_probs = jax.nn.log_softmax(jnp.where(keep[:, None], logits, 0.0))
    is_gold = labels[:, None] == jnp.arange(logits.shape[1])[None]  # unlike indexing, this works on sharded rows
    gold = jnp.where(is_gold.any(axis=1), jnp.where(is_gold, log_probs, 0.0).sum(axis=1), jnp.nan)
    return jnp.where(keep, -gold, 0.0)


def class_mean_weights(features: ArrayLike, labels: ArrayLike, num_classes: int) -> tuple[Array, Array]:
    """Build a linear classifier that picks the nearest class mean, scaled so that its logits vary by about 1.

    Args:
        features: `[N, D]` training features.
        labels: `[N]` class indices. A class with no examples is given the overall mean. An index out of range gives
            NaN.
        num_classes: the number of classes, C. It must be static under `jit`.

    Returns:
        Weights `[C, D]` and biases `[C]`. The logits are `features @ weights.T + biases`.

    >>> weights, biases = class_mean_weights([[0.0], [2.0]], [0, 1], 2)
    >>> print(weights.ravel(), biases)
    [-1.  1.] [ 0.5 -1.5]
    """
    features, labels = replicated(as_float(features)), replicated(jnp.asarray(labels))
    centre = jnp.where(all_in_range(labels, num_classes), features.mean(axis=0, keepdims=True), jnp.nan)
    members = jax.nn.one_hot(labels, num_classes, dtype=features.dtype).T
    means = inner_products(members, (features - centre).T) / jnp.maximum(members.sum(1, keepdims=True), 1)
    variance = jnp.mean(inner_products(features - centre, means) ** 2)
    scale = jax.lax.rsqrt(jnp.where(variance > 1e-12, variance, 1.0))
    return scale * means, -scale * jnp.sum(means * (centre + means / 2), axis=1)


def soft_verbalizer_logits(features: ArrayLike, class_vectors: ArrayLike, biases: ArrayLike) -> Array:
    """Apply WARP's soft verbalizer (Hambardzumyan, Khachatrian and May 2021), which trains a vector per class.

    Args:
        features: `[B, D]` features at the mask token.
        class_vectors: `[C, D]` output embeddings of the classes.
        biases: `[C]` class biases.

    Returns:
        `[B, C]` class logits.

    >>> print(soft_verbalizer_logits([[1, 2]], [[1, 0], [0.5, 1]], [0, -1]))
    [[1.  1.5]]
    """
    return linear(features, class_vectors, biases)


def fluency_loss(logits: ArrayLike, token_ids: ArrayLike, label_is_right: ArrayLike) -> Array:
    """Return DART's fluency loss (Zhang et al. 2022).

    The loss makes a text's masked tokens likely when the prompt holds the correct label word, and unlikely otherwise.

    Args:
        logits: `[B, M, V]` vocabulary logits at the masked positions.
        token_ids: `[B, M]` ids of the tokens that were masked. An id of -1 is padding.
        label_is_right: `[B]` booleans that say whether the label word in the prompt was the example's true label.

    Returns:
        `[B]` binary cross-entropies of the tokens' probabilities, averaged over each example's tokens.

    >>> print(jnp.exp(-fluency_loss(jnp.zeros((2, 2, 4)), [[1, -1], [1, 2]], [True, False])).round(2))
    [0.25 0.75]
    """
    logits, token_ids, right = as_float(logits), jnp.asarray(token_ids), jnp.asarray(label_is_right, bool)
    if logits.ndim != 3 or token_ids.shape != logits.shape[:2] or right.shape != logits.shape[:1]:
        raise ValueError(
            f"Expected [B, M, V], [B, M] and [B], got {logits.shape}, {token_ids.shape} and {right.shape}."
        )
    real = token_ids >= 0
    log_probs = jax.nn.log_softmax(jnp.where(real[..., None], logits, 0.0))
    wanted = (token_ids[..., None] == jnp.arange(logits.shape[-1])[None, None]) == right[:, None, None]
    losses = -jax.nn.logsumexp(jnp.where(wanted, log_probs, VERY_NEGATIVE), axis=-1)
    losses = jnp.where(token_ids >= logits.shape[-1], jnp.nan, losses)
    return jnp.where(real, losses, 0.0).sum(axis=1) / jnp.maximum(real.sum(axis=1), 1)
