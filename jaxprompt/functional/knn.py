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
    """Exact search, a block of keys at a time, so that the `[Q, N]` scores are never all held.

    Args:
        queries: `[Q, D]`.
        keys: `[N, D]`.
        k: neighbours per query, static; reduced to N if it is larger.
        metric: inner product, cosine, or minus the squared Euclidean distance. Higher is always nearer.
        exclude: `[Q]`, the index of a key that each query may not find (its own); -1 for none.
        where: `[N]`; keys marked False are never found. Nor is a key that holds NaN or infinity.
        axis_name: a mapped axis over which `keys` and `where` are split in order, while every device has all the
            queries. Each gets the whole result, and indices and `exclude` count over all the keys. Under `pmap`,
            reduce the queries' gradients with `lax.pmean`; under `shard_map`, take the gradient outside.

    Returns:
        Scores and indices, both `[Q, k]`, nearest first, ties going to the lower index. Where fewer than
        k keys qualify, the rest have score minus infinity and index -1.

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
        scores, own = knn_search(queries, keys, k, metric=metric, exclude=excluded - offset, where=where)
        scores, found = (_side_by_side(part, axis_name) for part in (scores, jnp.where(own < 0, -1, own + offset)))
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
        scores, places = _top_k(jnp.where(allowed & ~broken, similarity, -jnp.inf), k)
        return scores, start + places

    def merge(best: tuple[Array, Array], first: Array) -> tuple[tuple[Array, Array], None]:
        scores, indices = (jnp.concatenate(pair, axis=1) for pair in zip(best, search_block(first), strict=True))
        return _best(scores, indices, k), None

    (scores, indices), _ = lax.scan(merge, search_block(0), jnp.arange(size, len(keys), size))
    missing = jnp.isneginf(scores)
    if metric == "l2":  # the search's distances are only good enough to rank by, and carry no gradient
        gaps = jnp.where(missing[..., None], 0.0, queries[:, None] - _rows_at(keys, indices).astype(queries.dtype))
        scores, indices = _best(jnp.where(missing, -jnp.inf, -jnp.sum(gaps**2, axis=2)), indices, k)
    return scores, jnp.where(missing, -1, indices)


def _rows_at(keys: Array, indices: Array) -> Array:
    return replicated(keys)[replicated(indices)]


def _side_by_side(part: Array, axis_name: Hashable) -> Array:
    """Every device's `[Q, k]`, joined along k. `shard_map` knows that a sum is the same on all, and not a gather."""
    mine = jnp.arange(lax.axis_size(axis_name)) == lax.axis_index(axis_name)
    return lax.psum(jnp.where(mine[None, :, None], part[:, None], 0), axis_name).reshape(len(part), -1)


def _best(scores: Array, indices: Array, k: int) -> tuple[Array, Array]:
    scores, places = lax.top_k(scores, k)
    return scores, jnp.take_along_axis(indices, places, axis=1)


def _top_k(scores: Array, k: int) -> tuple[Array, Array]:
    """`lax.top_k`, with less sorting: the k best scores lie in the k groups whose maxima are best."""
    rows, width = scores.shape
    if width % _KEYS_PER_GROUP or width < 4 * k * _KEYS_PER_GROUP:
        return lax.top_k(scores, k)
    groups = scores.reshape(rows, -1, _KEYS_PER_GROUP)
    chosen = jnp.sort(lax.top_k(lax.stop_gradient(groups).max(axis=2), k)[1])
    best, places = lax.top_k(jnp.take_along_axis(groups, chosen[..., None], axis=1).reshape(rows, -1), k)
    group, within = jnp.divmod(places, _KEYS_PER_GROUP)
    return best, jnp.take_along_axis(chosen, group, axis=1) * _KEYS_PER_GROUP + within


def _similarity(queries: Array, keys: Array, metric: str, allowed: Array) -> Array:
    if metric == "l2":
        return -_squared_distances(*lax.stop_gradient((replicated(queries), replicated(keys))), replicated(allowed))
    return inner_products(*(map(unit_length, (queries, keys)) if metric == "cosine" else (queries, keys)))


def _squared_distances(queries: Array, keys: Array, allowed: Array) -> Array:
    """Inner products are fast, but round away distances that are small beside the vectors' lengths."""
    centre = jnp.nan_to_num(queries).mean(axis=0, keepdims=True)
    lengths = jnp.sum((queries - centre) ** 2, axis=1)[:, None] + jnp.sum((keys - centre) ** 2, axis=1)[None]
    estimates = lengths - 2 * inner_products(queries - centre, keys - centre)

    def from_differences() -> Array:
        return lax.map(lambda query: jnp.sum((query[None] - keys) ** 2, axis=1), queries)

    return lax.cond(jnp.any(allowed & (estimates < _ROUNDED_AWAY * lengths)), from_differences, lambda: estimates)


def knn_log_probs(scores: ArrayLike, neighbour_labels: ArrayLike, num_classes: int) -> Array:
    """Each class's share of the softmax over a query's neighbours.

    Args:
        scores: `[Q, k]`; divide them first for a temperature. Minus infinity marks a missing neighbour.
        neighbour_labels: `[Q, k]` class indices. One out of range makes its query NaN, unless it is missing.
        num_classes: C, static.

    Returns:
        `[Q, C]` log-probabilities: minus infinity for a class with no neighbour, uniform for a query with none.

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
    """`log((1 - weight) * p_model + weight * p_knn)`.

    Args:
        model_log_probs: `[..., C]`.
        knn_log_probs: the same shape.
        weight: a scalar from 0 to 1. Any other value gives NaN.

    >>> print(jnp.exp(knn_interpolate(jnp.log(jnp.array([0.5, 0.5])), [0, -jnp.inf], 0.5)).round(2))
    [0.75 0.25]
    """
    model, neighbours, weight = as_float(model_log_probs), as_float(knn_log_probs), as_float(weight)
    if model.shape != neighbours.shape:
        raise ValueError(f"Expected log-probabilities of one shape, got {model.shape} and {neighbours.shape}.")
    # Shift by the larger term that has any weight, so that the other cannot underflow it.
    largest = jnp.maximum(jnp.where(weight < 1, model, -jnp.inf), jnp.where(weight > 0, neighbours, -jnp.inf))
    shift = lax.stop_gradient(jnp.where(jnp.isfinite(largest), largest, 0.0))
    model_part, neighbour_part = (jnp.exp(jnp.minimum(part - shift, 80.0)) for part in (model, neighbours))
    mixed = shift + safe_log((1 - weight) * model_part + weight * neighbour_part)
    return jnp.where((weight < 0) | (weight > 1), jnp.nan, mixed)
