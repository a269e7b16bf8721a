"""The position schemes that act inside attention. Positions count within a sequence, so packing changes none."""

from functools import cache

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxprompt.models.config import AnyArray, Config, Precision
from jaxprompt.models.ops import product


def rotate(x: Array, positions: AnyArray, base: float) -> Array:
    """Rotary positions (Su et al. 2021) on `x` `[R, H, L, d]`, pairing its two halves as Llama does."""
    half = x.shape[-1] // 2
    angles = positions[:, None, :, None] * (base ** (-np.arange(half) / half)).astype(np.float32)[None, None, None]
    first, second, cos, sin = x[..., :half], x[..., half:], jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


def bucket_bias(table: Array, offsets: Array, config: Config, causal: bool) -> Array:
    """T5's `[R, H, Q, L]` bias, from `table` `[buckets, H]` and each query's position minus each key's."""
    reach = config.relative_distance
    by_offset = table[_t5_buckets(config.relative_buckets, reach, causal)].T
    return by_offset[:, jnp.clip(offsets, -reach, reach) + reach].swapaxes(0, 1)


@cache
def _t5_buckets(buckets: int, reach: int, causal: bool) -> np.ndarray:
    """Near offsets have a bucket each, and far ones share on a log scale."""
    offsets = np.arange(-reach, reach + 1)
    own = buckets if causal else buckets // 2
    distances, exact = np.maximum(offsets, 0) if causal else np.abs(offsets), own // 2
    ratios = np.log(np.maximum(distances, 1).astype(np.float32) / exact) / np.float32(np.log(reach / exact))
    found = np.where(distances < exact, distances, np.minimum(exact + (ratios * (own - exact)).astype(int), own - 1))
    return found if causal else found + own * (offsets < 0)


@cache
def disentangled_rows(config: Config, length: int) -> np.ndarray:
    """DeBERTa's row of its position table for each offset from `-length` to `length`."""
    offsets, middle = np.arange(-length, length + 1), config.relative_buckets // 2
    if config.relative_buckets:
        far = np.maximum(np.abs(offsets), middle).astype(np.float32)
        scaled = np.log(far / middle) / np.log(np.float32((config.relative_distance - 1) / middle)) * (middle - 1)
        offsets = np.where(
            np.abs(offsets) <= middle, offsets, np.sign(offsets) * (np.ceil(scaled).astype(int) + middle)
        )
    return np.clip(offsets + config.relative_span, 0, 2 * config.relative_span - 1)


def disentangled_bias(
    query: Array, key: Array, position_queries: Array, position_keys: Array, rows: Array, precision: Precision
) -> Array:
    """DeBERTa's content-to-position and position-to-content scores. `rows` `[R, Q, L]` index the `[H, S, d]` tables."""
    to_positions = product("rhqd,hsd->rhqs", query, position_keys, precision)
    to_contents = product("rhkd,hsd->rhsk", key, position_queries, precision)
    return jnp.take_along_axis(to_positions, rows[:, None], axis=3) + jnp.take_along_axis(
        to_contents, rows[:, None], axis=2
    )
