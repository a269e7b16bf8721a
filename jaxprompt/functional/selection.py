"""Functions that select the pseudo-labelled examples that are most likely to be correct (Lang et al. 2022)."""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxprompt.functional._numerics import all_in_range, as_float, replicated
from jaxprompt.functional.knn import knn_search

_QUERIES_AT_ONCE = 1024


def cut_statistic(
    features: ArrayLike, labels: ArrayLike, num_classes: int, *, k: int = 20, include_self: bool = True
) -> Array:
    """Measure how much more often than chance each example's nearest neighbours disagree with its label.

    Args:
        features: `[N, D]` vectors, which are compared by Euclidean distance.
        labels: `[N]` class indices. If they are all equal, every score is 0. An index out of range gives NaN.
        num_classes: the number of classes. It must be static under `jit`.
        k: the number of neighbours. It must be static under `jit`.
        include_self: whether an example counts as its own first neighbour, as in the authors' code. This favours rare
            classes.

    Returns:
        `[N]` z-scores. A lower score means a more trustworthy label.

    >>> print(cut_statistic([[0], [1], [2.5], [4.5], [5], [7.5]], [0, 0, 1, 1, 1, 1], 2, k=3).argsort())
    [0 1 3 4 5 2]
    """
    features, labels = replicated(as_float(features)), replicated(jnp.asarray(labels))
    if features.ndim != 2 or labels.shape != features.shape[:1]:
        raise ValueError(f"Expected features [N, D] and labels [N], got {features.shape} and {labels.shape}.")

    def nearest(queries: Array) -> tuple[Array, Array]:
        return knn_search(features[queries], features, max(k - include_self, 1), metric="l2", exclude=queries)

    size = min(len(labels), _QUERIES_AT_ONCE)
    blocks = jnp.resize(jnp.arange(len(labels)), (-(-len(labels) // size), size))
    scores, found = (jnp.concatenate(part)[: len(labels), : k - include_self] for part in lax.map(nearest, blocks))
    weights = jnp.where(found < 0, 0.0, 1 / (1 + jnp.sqrt(jnp.clip(-scores, 1e-30, 1e30))))
    share = (jnp.bincount(labels, length=num_classes).astype(features.dtype) / len(labels))[labels]
    cut = jnp.sum(jnp.where(labels[found] != labels[:, None], weights, 0.0), axis=1)
    expected = (1 - share) * (weights.sum(axis=1) + float(include_self))
    variance = share * (1 - share) * (jnp.sum(weights**2, axis=1) + float(include_self))
    statistic = (cut - expected) * lax.rsqrt(jnp.where(variance > 0, variance, 1.0))
    return jnp.where(all_in_range(labels, num_classes), statistic, jnp.nan)


def select_confident(scores: ArrayLike, labels: ArrayLike, count: ArrayLike, *, per_class: ArrayLike = 0) -> Array:
    """Select the `count` examples with the highest scores, after first taking the best `per_class` of each class.

    Args:
        scores: `[N]` confidence scores, such as the top probability or minus the cut statistic. Ties go to the earlier
            example.
        labels: `[N]` predicted class indices.
        count: the total number of examples to select.
        per_class: the number of examples to reserve for each class. Pass one number, or a `[N]` array that holds the
            number for each example's class.

    Returns:
        A `[N]` boolean mask of the selected examples.

    >>> print(select_confident([0.9, 0.8, 0.95, 0.7, 0.6, 0.55], [0, 0, 0, 0, 1, 1], 3, per_class=1).nonzero()[0])
    [0 2 4]
    """
    scores, labels = replicated(as_float(scores)), replicated(jnp.asarray(labels))
    if scores.ndim != 1 or labels.shape != scores.shape:
        raise ValueError(f"Expected scores and labels [N], got {scores.shape} and {labels.shape}.")
    indices, by_class = jnp.arange(len(scores)), jnp.lexsort((-scores, labels))
    rank_in_class = indices.at[by_class].set(indices - jnp.searchsorted(labels[by_class], labels[by_class]))
    return jnp.argsort(jnp.lexsort((-scores, rank_in_class >= per_class))) < count
