"""The parts of RetroPrompt (Chen et al. 2022) that build on nearest-neighbour search."""

from collections.abc import Hashable
from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxprompt.functional._numerics import VERY_NEGATIVE, as_float
from jaxprompt.functional.knn import knn_search
from jaxprompt.functional.verbalizing import verbalizer_loss


def knn_search_by_class(
    queries: ArrayLike,
    keys: ArrayLike,
    key_labels: ArrayLike,
    num_classes: int,
    k: int,
    *,
    metric: Literal["dot", "cosine", "l2"] = "dot",
    exclude: ArrayLike | None = None,
    axis_name: Hashable | None = None,
) -> tuple[Array, Array]:
    """Find the `k` nearest keys within each class, for each query.

    Args:
        queries: `[Q, D]` query vectors.
        keys: `[N, D]` vectors to search.
        key_labels: `[N]` class indices of the keys.
        num_classes: the number of classes, C. It must be static under `jit`.
        k: the number of neighbours per query and class. It must be static under `jit`.
        metric: "dot", "cosine" or "l2", as in `knn_search`.
        exclude: `[Q]` indices of one key to skip for each query. Use -1 to skip no key.
        axis_name: the name of a mapped axis over which `keys` and `key_labels` are split, as in `knn_search`.

    Returns:
        Scores and key indices, both `[Q, C, k]`. A missing neighbour has score minus infinity and index -1.

    >>> print(knn_search_by_class([[2, 1]], [[1, 0], [0.5, 0.5], [0, 1]], [0, 1, 1], 2, 2)[1].tolist())
    [[[0, -1], [1, 2]]]
    """

    def within(label: Array) -> tuple[Array, Array]:
        where = jnp.asarray(key_labels) == label
        # Only the mask differs between classes, so `vmap` computes the matrix product once.
        return knn_search(queries, keys, k, metric=metric, exclude=exclude, where=where, axis_name=axis_name)

    return jax.vmap(within, out_axes=1)(jnp.arange(num_classes))


def neural_demonstrations(scores: ArrayLike, neighbours: ArrayLike, *, standardise: bool = False) -> Array:
    """Average each class's nearest keys, weighted by the softmax of their scores, to make its demonstration vector.

    Args:
        scores: `[Q, C, m]` scores of the m nearest keys in each class. Minus infinity marks a missing neighbour.
        neighbours: `[Q, C, m, D]` vectors of those keys.
        standardise: whether to first scale each class's scores to a sample standard deviation of 1, as the authors'
            code does.

    Returns:
        `[Q, C, D]` vectors. The vector is zero for a class with no neighbour.

    >>> print(neural_demonstrations([[[0, 0]]], [[[[1, 0], [0, 1]]]]))
    [[[0.5 0.5]]]
    """
    scores, neighbours = as_float(scores), as_float(neighbours)
    if neighbours.shape[:-1] != scores.shape:
        raise ValueError(
            f"Expected scores [Q, C, m] and neighbours [Q, C, m, D], got {scores.shape} and {neighbours.shape}."
        )
    found = ~jnp.isneginf(scores)
    scores = jnp.where(found, scores, 0.0)
    if standardise:
        count = found.sum(axis=-1, keepdims=True)
        scores = jnp.where(found, scores - scores.sum(axis=-1, keepdims=True) / jnp.maximum(count, 1), 0.0)
        variance = jnp.sum(scores**2, axis=-1, keepdims=True) / jnp.maximum(count - 1, 1)
        scores *= lax.rsqrt(jnp.where(variance > 1e-12, variance, 1.0))
    weights = jax.nn.softmax(jnp.where(found, scores, VERY_NEGATIVE))
    return jnp.where(found[..., None], weights[..., None] * neighbours, 0.0).sum(axis=-2)


def knn_guided_loss(
    losses: ArrayLike,
    knn_log_probs: ArrayLike,
    labels: ArrayLike,
    *,
    beta: ArrayLike,
    cap: ArrayLike = 100.0,
    where: ArrayLike | None = None,
) -> Array:
    """Weight each loss by `1 + beta * min(cap, -log p_knn(label))`, so that examples hard for kNN count more.

    Args:
        losses: `[B]` losses to weight.
        knn_log_probs: `[B, C]` log-probabilities from the neighbours. No gradient flows through them.
        labels: `[B]` class indices. An index out of range gives NaN.
        beta: the strength of the weighting. With 0, the losses are unchanged.
        cap: the upper limit on `-log p_knn(label)`, which is infinite if no neighbour has the label.
        where: a `[B]` boolean mask. A row marked False keeps its loss unchanged.

    Returns:
        `[B]` weighted losses.

    >>> votes = jnp.log(jnp.array([[0.9, 0.1], [0.75, 0.25]]))
    >>> print(f"{knn_guided_loss([0.2, 1], votes, [0, 1], beta=0.5).mean():.4f}")
    0.9518
    """
    surprise = verbalizer_loss(lax.stop_gradient(as_float(knn_log_probs)), None, labels, where=where)
    return as_float(losses) * (1 + beta * jnp.minimum(surprise, cap))
