"""int8 products, for prediction. Each row of a weight and each token has a scale of its own."""

import math
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

_MIXED_TOGETHER = 32
_FEW_TOKENS = 32


class Quantized(NamedTuple):
    values: Array
    """`[N, I]` int8."""
    scales: Array
    """`[N]`"""


@jax.jit
def quantize(matrix: Array) -> Quantized:
    spread = _spread(matrix)
    scales = jnp.maximum(jnp.abs(spread).max(axis=1), 1e-30) / 127
    return Quantized(jnp.round(spread * (1 / scales)[:, None]).astype(jnp.int8), scales)


def quantized_product(x: Array, weight: Quantized) -> Array:
    """`[T, I]` by `[O, I]`. No token's result depends on the others in its batch."""
    rounded, multiply = quantize(x), partial(jnp.inner, preferred_element_type=jnp.int32)
    # A CPU repacks the right operand, but has no fast kernel for one that is a single vector.
    if 1 < len(x) <= _FEW_TOKENS and jax.default_backend() == "cpu":
        sums = jax.lax.optimization_barrier(multiply(weight.values, rounded.values)).T
    else:
        sums = multiply(rounded.values, weight.values)
    return sums.astype(jnp.float32) * rounded.scales[:, None] * weight.scales[None]


def _spread(matrix: Array) -> Array:
    """Rotate each block of columns by a Hadamard matrix, which changes no inner product.

    A few of a transformer's features are tens of times the rest, and would otherwise take the whole range.
    """
    size = math.gcd(matrix.shape[1], _MIXED_TOGETHER)
    signs = (-1.0) ** np.bitwise_count(np.arange(size)[:, None] & np.arange(size))
    return (matrix.reshape(-1, size) @ (signs / size**0.5).astype(np.float32)).reshape(matrix.shape)
