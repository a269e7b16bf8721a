"""Scores for choosing among prompts, orders of demonstrations and generated texts."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxprompt.functional._numerics import VERY_NEGATIVE, as_float, inner_products, row_mask


def global_entropy(logits: ArrayLike, *, where: ArrayLike | None = None) -> Array:
    """Return GlobalE (Lu et al. 2022), the entropy of the histogram of predicted classes.

    Args:
        logits: `[N, C]` class logits for N examples.
        where: a `[N]` boolean mask. Examples marked False are left out.

    Returns:
        The scalar entropy, in nats.

    >>> print(f"{global_entropy([[1, 0], [0, 1]]):.4f}")
    0.6931
    """
    logits, keep = _rows(logits, where)
    counts = jnp.sum(jax.nn.one_hot(logits.argmax(axis=1), logits.shape[1]), axis=0, where=keep[:, None])
    return jax.scipy.special.entr(counts / jnp.maximum(keep.sum(), 1)).sum()


def local_entropy(logits: ArrayLike, *, where: ArrayLike | None = None) -> Array:
    """Return LocalE (Lu et al. 2022), the mean entropy of the examples' predicted distributions.

    Args:
        logits: `[N, C]` class logits for N examples.
        where: a `[N]` boolean mask. Examples marked False are left out.

    Returns:
        The scalar mean entropy, in nats.

    >>> print(f"{local_entropy([[0, 0], [3, 3]]):.4f}")
    0.6931
    """
    logits, keep = _rows(logits, where)
    log_probs = jax.nn.log_softmax(jnp.maximum(logits, VERY_NEGATIVE))
    return -jnp.sum(jnp.exp(log_probs) * log_probs, where=keep[:, None]) / jnp.maximum(keep.sum(), 1)


def hotflip_scores(embeddings: ArrayLike, gradient: ArrayLike) -> Array:
    """Estimate how much swapping in each token would lower a loss, as in AutoPrompt (Shin et al. 2020).

    Args:
        embeddings: `[V, D]` embeddings of the candidate tokens.
        gradient: the `[D]` gradient of the loss with respect to the embedding that would be replaced.

    Returns:
        `[V]` first-order estimates, up to a shared constant. A higher score means a lower loss.

    >>> print(hotflip_scores([[1, 0], [0, 1], [-1, 1], [1, -2]], [0.5, -1]))
    [-0.5  1.   1.5 -2.5]
    """
    return -inner_products(as_float(embeddings), as_float(gradient)[None])[:, 0]


def word_set_loss(logits: ArrayLike, word_ids: ArrayLike, *, where: ArrayLike | None = None) -> Array:
    """Return AutoPrompt's loss: minus the log of the total probability of the correct class's label words.

    Args:
        logits: `[B, V]` logits over the whole vocabulary.
        word_ids: `[B, W]` token ids of each row's correct words. An id of -1 is padding.
        where: a `[B]` boolean mask. A row marked False has zero loss and zero gradient.

    Returns:
        `[B]` losses.

    >>> print(jnp.exp(-word_set_loss(jnp.zeros((2, 4)), [[0, 1], [2, -1]])).round(2))
    [0.5  0.25]
    """
    (logits, keep), word_ids = _rows(logits, where), jnp.asarray(word_ids)
    log_probs = jnp.take_along_axis(jax.nn.log_softmax(logits), jnp.maximum(word_ids, 0), axis=1, mode="fill")
    return jnp.where(keep, -jax.nn.logsumexp(jnp.where(word_ids < 0, VERY_NEGATIVE, log_probs), axis=1), 0.0)


def token_log_probs(logits: ArrayLike, token_ids: ArrayLike) -> Array:
    """Return the log-probability of each given token.

    Their sum over a text is its score in GenPET (Schick and Schütze 2021), and their mean is BARTScore (Yuan et al.
    2021).

    Args:
        logits: `[..., V]` logits over the vocabulary.
        token_ids: `[...]` ids of the tokens to score. An id of -1 is padding.

    Returns:
        `[...]` log-probabilities, with 0 for padding.

    >>> print(jnp.exp(token_log_probs(jnp.zeros((2, 4)), [3, -1])).round(2))
    [0.25 1.  ]
    """
    logits, token_ids = as_float(logits), jnp.asarray(token_ids)
    if token_ids.shape != logits.shape[:-1]:
        raise ValueError(f"Expected logits [..., V] and ids [...], got {logits.shape} and {token_ids.shape}.")
    real = token_ids >= 0
    logits = jnp.where(real[..., None], logits, 0.0)
    chosen = jnp.take_along_axis(logits, jnp.maximum(token_ids, 0)[..., None], axis=-1, mode="fill")[..., 0]
    return jnp.where(real, chosen - jax.nn.logsumexp(logits, axis=-1), 0.0)


def _rows(logits: ArrayLike, where: ArrayLike | None) -> tuple[Array, Array]:
    logits = as_float(logits)
    if logits.ndim != 2:
        raise ValueError(f"Expected logits with two axes, got {logits.shape}.")
    keep = row_mask(where, len(logits))
    return jnp.where(keep[:, None], logits, 0.0), keep
