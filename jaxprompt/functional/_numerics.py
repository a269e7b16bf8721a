"""Numerical helpers that keep values and gradients finite on padded or degenerate input."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

# Stands in for minus infinity where a true one would turn into NaN (0 * inf, inf - inf).
VERY_NEGATIVE = -1e30


def as_float(x: ArrayLike) -> Array:
    """Return `x` as a float32 array, or as float64 if it already has that type."""
    array = jnp.asarray(x)
    return array if array.dtype == jnp.float64 else array.astype(jnp.float32)


def replicated(x: Array) -> Array:
    """Return `x` replicated on every device, if it is sharded over explicit mesh axes (as from `jax.make_mesh`)."""
    sharding = jax.typeof(x).sharding
    return jax.sharding.reshard(x, sharding.update(spec=jax.P())) if any(sharding.spec) else x


def all_in_range(ids: Array, size: int) -> Array:
    return jnp.all((ids >= 0) & (ids < size))


def row_mask(where: ArrayLike | None, rows: int) -> Array:
    """Return `where` as a boolean array of shape `[rows]`. If `where` is None, every entry is True."""
    mask = jnp.ones(rows, bool) if where is None else jnp.asarray(where, bool)
    if mask.shape != (rows,):
        raise ValueError(f"where must have shape ({rows},), got {mask.shape}.")
    return mask


def unit_length(x: Array) -> Array:
    """Scale the last axis to length 1. A zero vector stays zero and gets no gradient."""
    squared = jnp.sum(x * x, axis=-1, keepdims=True)
    zero = squared < 1e-24
    return jnp.where(zero, 0.0, x * jax.lax.rsqrt(jnp.where(zero, 1.0, squared)))


def safe_log(x: Array) -> Array:
    """Return `log(x)`, with a zero gradient where `x` is zero."""
    zero = x == 0
    return jnp.where(zero, -jnp.inf, jnp.log(jnp.where(zero, 1.0, x)))


def linear(x: ArrayLike, weight: ArrayLike, bias: ArrayLike) -> Array:
    """Return `x @ weight.T + bias`, where `x` has shape `[N, I]`."""
    return inner_products(as_float(x), as_float(weight)) + as_float(bias)[None]


def inner_products(left: Array, right: Array) -> Array:
    """Return `left @ right.T` in full precision. By default, TPUs would round the inputs to bfloat16."""
    return jnp.einsum("ad,bd->ab", left, right, precision="highest")
