"""Relations between entities."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxprompt.functional._numerics import VERY_NEGATIVE, all_in_range, as_float, row_mask
from jaxprompt.functional.verbalizing import verbalizer_loss


def ptr_scores(logits: ArrayLike, words: ArrayLike) -> Array:
    """PTR (Han et al. 2021): a relation's score is the sum of its words' logits, one at each mask.

    Args:
        logits: `[B, M, U]` at each mask, for every word that any relation uses.
        words: `[C, M]` each relation's word at each mask, from 0 to U - 1. One out of range gives NaN.

    >>> print(ptr_scores([[[1, 0, 0], [0.5, 1.5, 0], [0, 2, 0]]], [[0, 0, 0], [0, 1, 1], [1, 2, 1]]))
    [[1.5 4.5 2. ]]
    """
    logits, words = as_float(logits), jnp.asarray(words)
    if logits.ndim != 3 or words.ndim != 2 or words.shape[1] != logits.shape[1]:
        raise ValueError(f"Expected logits [B, M, U] and words [C, M], got {logits.shape} and {words.shape}.")
    scores = jnp.einsum("bmu,cmu->bc", logits, jax.nn.one_hot(words, logits.shape[2]), precision="highest")
    return jnp.where(all_in_range(words, logits.shape[2]), scores, jnp.nan)


def ptr_loss(logits: ArrayLike, words: ArrayLike, labels: ArrayLike, *, where: ArrayLike | None = None) -> Array:
    """The cross-entropy of `ptr_scores`, plus the mean over the masks of that among the words used there.

    `labels` and `where` are as in `verbalizer_loss`. Returns `[B]` losses.

    >>> logits = [[[1, 0, 0], [0.5, 1.5, 0], [0, 2, 0]]]
    >>> print(f"{ptr_loss(logits, [[0, 0, 0], [0, 1, 1], [1, 2, 1]], [1])[0]:.5f}")
    0.42539
    """
    logits, words, labels = as_float(logits), jnp.asarray(words), jnp.asarray(labels)
    whole = verbalizer_loss(ptr_scores(logits, words), None, labels, where=where)
    used = jax.nn.one_hot(words, logits.shape[2]).any(axis=0)
    by_mask = jax.vmap(lambda own, gold: verbalizer_loss(own, None, gold, where=where), in_axes=1)
    gold_words = jnp.where(labels[:, None, None] == jnp.arange(len(words))[None, :, None], words[None], 0).sum(axis=1)
    return whole + by_mask(jnp.where(used[None], logits, VERY_NEGATIVE), gold_words).mean(axis=0)


def structured_loss(
    true: ArrayLike, corrupted: ArrayLike, *, margin: float = 0.3, where: ArrayLike | None = None
) -> Array:
    """KnowPrompt (Chen et al. 2022): subject plus relation should be near the object, unless they are corrupted.

    Args:
        true: `[B, 3, D]` the vectors of the subject, the relation and the object.
        corrupted: the same, with other vectors for the entities.
        margin: the distance that divides near from far.
        where: `[B]`; a row marked False has zero loss and zero gradient.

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
