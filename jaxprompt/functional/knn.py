"""Nearest-neighbour search and prediction, as in RetroPrompt (Chen et al. 2022)."""

from collections.abc import Hashable
from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxprompt.functional._numerics import (
    VERY_NEGATIVE,
    as_float,
    inner_products,
    replicated,
    row_mask,
    safe_log,
    unit_length,
)

_KEYS_PER_BLOCK = 4096
_KEYS_PER_GROUP = 32
_ROUNDED_AWAY = 1e-3


def knn_search(
    queries: ArrayLike,
    keys: ArrayLike,
    k: int,
    *,
    metric: Literal["dot", "cosine", "l2"] = "dot",
    exclude: ArrayLike | None = None,
    where: ArrayLike | None = None,
    axis_name: Hashable | None = None,
) -> tuple[Array, Array]:
    """Find the exact `k` nearest keys for each query.

    The keys are searched one block at a time, so the full `[Q, N]` matrix of scores is never held in memory.

    Args:
        queries: `[Q, D]` query vectors.
        keys: `[N, D]` vectors to search.
        k: the number of neighbours per query, which is reduced to N if it is larger. It must be static under `jit`.
        metric: "dot" for the inner product, "cosine", or "l2" for minus the squared Euclidean distance. A higher score
            always means a nearer key.
        exclude: `[Q]` indices of one key to skip for each query, usually the query itself. Use -1 to skip no key.
        where: a `[N]` boolean mask. Keys marked False are never returned, and nor are keys that hold NaN or infinity.
        axis_name: the name of a mapped axis over which `keys` and `where` are split in order, while every device has
            all the queries. Every device gets the whole result, and both the returned indices and `exclude` count over
            all the keys. Under `pmap`, reduce the queries' gradients with `lax.pmean`. Under `shard_map`, take the
            gradient outside the mapped function.

    Returns:
        Scores and key indices, both `[Q, k]`, with the nearest first and ties going to the lower index. If fewer than k
        keys qualify, the remaining entries have score minus infinity and index -1.

    >>> print(knn_search([[2, 1]], [[1, 0], [0.5, 0.5], [0, 1], [-1, 0], [0.8, -0.2]], 3)[1])
    [[0 1 4]]
    """
    queries, keys = as_float(queries), jnp.asarray(keys)
    if queries.ndim != 2 or keys.ndim != 2 or queries.shape[1] != keys.shape[1]:
        raise ValueError(f"Expected queries [Q, D] and keys [N, D], got {queries.shape} and {keys.shape}.")
    if k < 1 or not len(keys):
        raise ValueError(f"Expected k >= 1 and at least one key, got k={k} and keys {keys.shape}.")
    if metric not in ("dot", "cosine", "l2"):
        raise ValueError(f"metric must be 'dot', 'cosine' or 'l2', got {metric!r}.")
    excluded = jnp.full(len(queries), -1) if exclude is None else jnp.asarray(exclude)
    if excluded.shape != (len(queries),):
        raise ValueError(f"Expected exclude of shape ({len(queries)},), got {excluded.shape}.")
    if axis_name is not None:
        offset = lax.axis_index(axis_name) * len(keys)
        scores, local_indices = knn_search(queries, keys, k, metric=metric, exclude=excluded - offset, where=where)
        scores, found = (
            _side_by_side(part, axis_name)
            for part in (scores, jnp.where(local_indices < 0, -1, local_indices + offset))
        )
        return _best(scores, found, min(k, scores.shape[1]))
    usable = row_mask(where, len(keys))
    k = min(k, len(keys))
    size = min(max(k, _KEYS_PER_BLOCK), len(keys))

    def search_block(first: ArrayLike) -> tuple[Array, Array]:
        # The last block slides back to fit, and skips the keys that it shares with the one before.
        start = jnp.minimum(first, len(keys) - size)
        indices = start + jnp.arange(size)
        fresh = lax.dynamic_slice_in_dim(usable, start, size) & (indices >= first)
        block = lax.dynamic_slice_in_dim(keys, start, size).astype(queries.dtype)
        if where is not None:  # a masked key may hold NaN, which would reach the gradient
            block = jnp.where(fresh[:, None], block, 0.0)
        allowed = fresh[None] & (indices[None] != excluded[:, None])
        similarity = _similarity(queries, block, metric, allowed)
        broken = ~jnp.isfinite(similarity) & jnp.isfinite(queries).all(axis=1, keepdims=True)
        scores, columns = _top_k(jnp.where(allowed & ~broken, similarity, -jnp.inf), k)
        return scores, start + columns

    def merge(best: tuple[Array, Array], first: Array) -> tuple[tuple[Array, Array], None]:
        scores, indices = (jnp.concatenate(pair, axis=1) for pair in zip(best, search_block(first), strict=True))
        return _best(scores, indices, k), None

    (scores, indices), _ = lax.scan(merge, search_block(0), jnp.arange(size, len(keys), size))
    missing = jnp.isneginf(scores)
    if metric == "l2":  # recompute the distances, because the search's are approximate and have no gradient
        gaps = jnp.where(missing[..., None], 0.0, queries[:, None] - _rows_at(keys, indices).astype(queries.dtype))
        scores, indices = _best(jnp.where(missing, -jnp.inf, -jnp.sum(gaps**2, axis=2)), indices, k)
    return scores, jnp.where(missing, -1, indices)


def _rows_at(keys: Array, indices: Array) -> Array:
    return replicated(keys)[replicated(indices)]


def _side_by_side(part: Array, axis_name: Hashable) -> Array:
    """Concatenate the `[Q, k]` arrays of all devices along the second axis.

    This uses `psum` because `shard_map` knows that a sum is replicated, but does not know that of `all_gather`.
    """
    mine = jnp.arange(lax.axis_size(axis_name)) == lax.axis_index(axis_name)
    return lax.psum(jnp.where(mine[None, :, None], part[:, None], 0), axis_name).reshape(len(part), -1)


def _best(scores: Array, indices: Array, k: int) -> tuple[Array, Array]:
    scores, columns = lax.top_k(scores, k)
    return scores, jnp.take_along_axis(indices, columns, axis=1)


def _top_k(scores: Array, k: int) -> tuple[Array, Array]:
    """Return the result of `lax.top_k` with less sorting, by searching only the k groups with the highest maxima."""
    rows, width = scores.shape
    if width % _KEYS_PER_GROUP or width < 4 * k * _KEYS_PER_GROUP:
        return lax.top_k(scores, k)
    groups = scores.reshape(rows, -1, _KEYS_PER_GROUP)
    chosen = jnp.sort(lax.top_k(lax.stop_gradient(groups).max(axis=2), k)[1])
    best, columns = lax.top_k(jnp.take_along_axis(groups, chosen[..., None], axis=1).reshape(rows, -1), k)
    group, within = jnp.divmod(columns, _KEYS_PER_GROUP)
    return best, jnp.take_along_axis(chosen, group, axis=1) * _KEYS_PER_GROUP + within


def _similarity(queries: Array, keys: Array, metric: str, allowed: Array) -> Array:
    if metric == "l2":
        return -_squared_distances(*lax.stop_gradient((replicated(queries), replicated(keys))), replicated(allowed))
    return inner_products(*(map(unit_length, (queries, keys)) if metric == "cosine" else (queries, keys)))


def _squared_distances(queries: Array, keys: Array, allowed: Array) -> Array:
    """Return the `[Q, N]` squared Euclidean distances.

    Computing them from inner products is fast, but loses distances that are small relative to the vectors' lengths. If
    any distance is that small, all are recomputed from differences.
    """
    centre = jnp.nan_to_num(queries).mean(axis=0, keepdims=True)
    lengths = jnp.sum((queries - centre) ** 2, axis=1)[:, None] + jnp.sum((keys - centre) ** 2, axis=1)[None]
    estimates = lengths - 2 * inner_products(queries - centre, keys - centre)

    def from_differences() -> Array:
        return lax.map(lambda query: jnp.sum((query[None] - keys) ** 2, axis=1), queries)

    return lax.cond(jnp.any(allowed & (estimates < _ROUNDED_AWAY * lengths)), from_differences, lambda: estimates)


def knn_log_probs(scores: ArrayLike, neighbour_labels: ArrayLike, num_classes: int) -> Array:
    """Predict classes from neighbours, by taking a softmax over their scores and summing it within each class.

    Args:
        scores: `[Q, k]` neighbour scores. To apply a temperature, divide them first. Minus infinity marks a missing
            neighbour.
        neighbour_labels: `[Q, k]` class indices. An index out of range makes its query's result NaN, unless that
            neighbour is missing.
        num_classes: the number of classes, C. It must be static under `jit`.

    Returns:
        `[Q, C]` log-probabilities. A class with no neighbour gets minus infinity, and a query with no neighbours gets
        the uniform distribution.

    >>> print(jnp.exp(knn_log_probs([[2, 1.5, 1.4]], [[0, 1, 0]], 2)).round(1))
    [[0.7 0.3]]
    """
    scores, labels = as_float(scores), jnp.asarray(neighbour_labels)
    if scores.ndim != 2 or scores.shape != labels.shape:
        raise ValueError(f"Expected scores and neighbour_labels [Q, k], got {scores.shape} and {labels.shape}.")
    found = ~jnp.isneginf(scores)
    member = found[..., None] & (labels[..., None] == jnp.arange(num_classes)[None, None])
    # Summing in log space keeps far classes finite: raw inner products differ by hundreds.
    log_mass = jax.nn.logsumexp(jnp.where(member, scores[..., None], VERY_NEGATIVE), axis=1)
    absent = ~member.any(axis=1) & found.any(axis=1, keepdims=True)
    out_of_range = (found & ~member.any(axis=2)).any(axis=1, keepdims=True)
    return jnp.where(out_of_range, jnp.nan, jnp.where(absent, -jnp.inf, jax.nn.log_softmax(log_mass)))


def knn_interpolate(model_log_probs: ArrayLike, knn_log_probs: ArrayLike, weight: ArrayLike) -> Array:
    """Mix the model's prediction with the kNN prediction: `log((1 - weight) * p_model + weight * p_knn)`.

    Args:
        model_log_probs: `[..., C]` log-probabilities from the model.
        knn_log_probs: log-probabilities from the neighbours, with the same shape.
        weight: the scalar weight of the kNN prediction, from 0 to 1. Any other value gives NaN.

    Returns:
        `[..., C]` log-probabilities.

    >>> print(jnp.exp(knn_interpolate(jnp.log(jnp.array([0.5, 0.5])), [0, -jnp.inf], 0.5)).round(2))
    [0.75 0.25]
    """
    model, neighbours, weight = as_float(model_log_probs), as_float(knn_log_probs), as_float(weight)
    if model.shape != neighbours.shape:
        raise ValueError(f"Expected both arrays to have the same shape, got {model.shape} and {neighbours.shape}.")
    # Shift by the larger term that has any weight, so that the other cannot underflow it.
    largest = jnp.maximum(jnp.where(weight < 1, model, -jnp.inf), jnp.where(weight > 0, neighbours, -jnp.inf))
    shift = lax.stop_gradient(jnp.where(jnp.isfinite(largest), largest, 0.0))
    model_part, neighbour_part = (jnp.exp(jnp.minimum(part - shift, 80.0)) for part in (model, neighbours))
    mixed = shift + safe_log((1 - weight) * model_part + weight * neighbour_part)
    return jnp.where((weight < 0) | (weight > 1), jnp.nan, mixed)
