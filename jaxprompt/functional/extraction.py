"""Scores and losses for relation extraction."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxprompt.functional._numerics import VERY_NEGATIVE, all_in_range, as_float, row_mask
from jaxprompt.functional.verbalizing import verbalizer_loss


def ptr_scores(logits: ArrayLike, words: ArrayLike) -> Array:
    """Score each relation by the sum of its label words' logits, one at each mask, as in PTR (Han et al. 2021).

    Args:
        logits: `[B, M, U]` logits at each of M masks, for the U words that the relations use.
        words: `[C, M]` indices, from 0 to U - 1, of each relation's word at each mask. An index out of range gives NaN.

    Returns:
        `[B, C]` relation scores.

    >>> print(ptr_scores([[[1, 0, 0], [0.5, 1.5, 0], [0, 2, 0]]], [[0, 0, 0], [0, 1, 1], [1, 2, 1]]))
    [[1.5 4.5 2. ]]
    """
    logits, words = as_float(logits), jnp.asarray(words)
    if logits.ndim != 3 or words.ndim != 2 or words.shape[1] != logits.shape[1]:
        raise ValueError(f"Expected logits [B, M, U] and words [C, M], got {logits.shape} and {words.shape}.")
    scores = jnp.einsum("bmu,cmu->bc", logits, jax.nn.one_hot(words, logits.shape[2]), precision="highest")
    return jnp.where(all_in_range(words, logits.shape[2]), scores, jnp.nan)


def ptr_loss(logits: ArrayLike, words: ArrayLike, labels: ArrayLike, *, where: ArrayLike | None = None) -> Array:
    """Return PTR's loss: the cross-entropy of `ptr_scores`, plus the mean of the cross-entropies at each mask.

    The cross-entropy at a mask is taken over only the words that some relation uses at that mask.

    Args:
        logits: `[B, M, U]` word logits, as in `ptr_scores`.
        words: `[C, M]` word indices, as in `ptr_scores`.
        labels: `[B]` relation indices. An index out of range gives NaN.
        where: a `[B]` boolean mask. A row marked False has zero loss and zero gradient.

    Returns:
        `[B]` losses.

    >>> logits = [[[1, 0, 0], [0.5, 1.5, 0], [0, 2, 0]]]
    >>> print(f"{ptr_loss(logits, [[0, 0, 0], [0, 1, 1], [1, 2, 1]], [1])[0]:.5f}")
    0.42539
    """
    logits, words, labels = as_float(logits), jnp.asarray(words), jnp.asarray(labels)
    whole = verbalizer_loss(ptr_scores(logits, words), None, labels, where=where)
    used = jax.nn.one_hot(words, logits.shape[2]).any(axis=0)
    by_mask = jax.vmap(lambda mask_logits, gold: verbalizer_loss(mask_logits, None, gold, where=where), in_axes=1)
    gold_words = jnp.where(labels[:, None, None] == jnp.arange(len(words))[None, :, None], words[None], 0).sum(axis=1)
    return whole + by_mask(jnp.where(used[None], logits, VERY_NEGATIVE), gold_words).mean(axis=0)


def structured_loss(
    true: ArrayLike, corrupted: ArrayLike, *, margin: float = 0.3, where: ArrayLike | None = None
) -> Array:
    """Return KnowPrompt's structured loss (Chen et al. 2022).

    The loss pulls `subject + relation` towards `object` in true triples, and pushes them apart in corrupted triples.

    Args:
        true: `[B, 3, D]` vectors of the subject, the relation and the object.
        corrupted: `[B, 3, D]` copies of the triples, with other vectors in place of the entities.
        margin: the distance that true triples should stay below, and corrupted triples above.
        where: a `[B]` boolean mask. A row marked False has zero loss and zero gradient.

    Returns:
        `[B]` losses.

    >>> print(f"{structured_loss([[[1, 0], [0, 1], [1, 0.5]]], [[[0, 2], [0, 1], [1, 1]]])[0]:.5f}")
    0.93291
    """
    true, corrupted = as_float(true), as_float(corrupted)
    if true.ndim != 3 or true.shape[1] != 3 or corrupted.shape != true.shape:
        raise ValueError(f"Expected two arrays [B, 3, D], got {true.shape} and {corrupted.shape}.")
    keep = row_mask(where, len(true))

    def distance(triples: Array) -> Array:
        gap = jnp.where(keep[:, None], triples[:, 0] + triples[:, 1] - triples[:, 2], 0.0)
        return jnp.sqrt(jnp.sum(gap * gap, axis=1) + 1e-12)

    losses = -jax.nn.log_sigmoid(margin - distance(true)) - jax.nn.log_sigmoid(distance(corrupted) - margin)
    return jnp.where(keep, losses, 0.0)
