"""Position encodings that act inside attention. Positions count within a sequence, so packing does not affect them."""

from functools import cache

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxprompt.models.config import AnyArray, Config, Precision
from jaxprompt.models.ops import product


def rotate(x: Array, positions: AnyArray, base: float) -> Array:
    """Apply rotary position embeddings (Su et al. 2021) to `x` `[R, H, L, d]`, pairing its halves as Llama does."""
    half = x.shape[-1] // 2
    angles = positions[:, None, :, None] * (base ** (-np.arange(half) / half)).astype(np.float32)[None, None, None]
    first, second, cos, sin = x[..., :half], x[..., half:], jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


def bucket_bias(table: Array, offsets: Array, config: Config, causal: bool) -> Array:
    """Return T5's `[R, H, Q, L]` relative-position bias.

    `table` has shape `[buckets, H]`, and `offsets` holds each query's position minus each key's.
    """
    reach = config.relative_distance
    by_offset = table[_t5_buckets(config.relative_buckets, reach, causal)].T
    return by_offset[:, jnp.clip(offsets, -reach, reach) + reach].swapaxes(0, 1)


@cache
def _t5_buckets(buckets: int, reach: int, causal: bool) -> np.ndarray:
    """Return the bucket of each offset from `-reach` to `reach`.

    Small offsets have a bucket each, and large ones share buckets on a log scale.
    """
    offsets = np.arange(-reach, reach + 1)
    per_direction = buckets if causal else buckets // 2
    distances, exact = np.maximum(offsets, 0) if causal else np.abs(offsets), per_direction // 2
    ratios = np.log(np.maximum(distances, 1).astype(np.float32) / exact) / np.float32(np.log(reach / exact))
    found = np.where(
        distances < exact,
        distances,
        np.minimum(exact + (ratios * (per_direction - exact)).astype(int), per_direction - 1),
    )
    return found if causal else found + per_direction * (offsets < 0)


@cache
def disentangled_rows(config: Config, length: int) -> np.ndarray:
    """Return the row of DeBERTa's position table for each offset from `-length` to `length`."""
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
    """Return the sum of DeBERTa's content-to-position and position-to-content attention scores.

    `rows` `[R, Q, L]` indexes the S rows of `position_queries` and `position_keys`, which are both `[H, S, d]`.
    """
    to_positions = product("rhqd,hsd->rhqs", query, position_keys, precision)
    to_contents = product("rhkd,hsd->rhsk", key, position_queries, precision)
    return jnp.take_along_axis(to_positions, rows[:, None], axis=3) + jnp.take_along_axis(
        to_contents, rows[:, None], axis=2
    )
