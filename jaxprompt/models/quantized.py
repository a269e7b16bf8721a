"""Matrix products in int8, for prediction. Each row of a weight matrix and each token is scaled separately."""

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
    """A matrix stored in int8, with one scale for each row."""

    values: Array
    """The `[N, I]` int8 values."""
    scales: Array
    """The `[N]` factors that undo the scaling of each row."""


@jax.jit
def quantize(matrix: Array) -> Quantized:
    """Rotate the columns of `matrix` to spread its outliers, and round each row to int8."""
    spread = _spread(matrix)
    scales = jnp.maximum(jnp.abs(spread).max(axis=1), 1e-30) / 127
    return Quantized(jnp.round(spread * (1 / scales)[:, None]).astype(jnp.int8), scales)


def quantized_product(x: Array, weight: Quantized) -> Array:
    """Return `x @ weight.T` for `x` `[T, I]` and `weight` `[O, I]`. A token's result does not depend on its batch."""
    rounded, multiply = quantize(x), partial(jnp.inner, preferred_element_type=jnp.int32)
    # A CPU repacks the right operand, so a few tokens go on the right. A single token there has no fast kernel.
    if 1 < len(x) <= _FEW_TOKENS and jax.default_backend() == "cpu":
        sums = jax.lax.optimization_barrier(multiply(weight.values, rounded.values)).T
    else:
        sums = multiply(rounded.values, weight.values)
    return sums.astype(jnp.float32) * rounded.scales[:, None] * weight.scales[None]


def _spread(matrix: Array) -> Array:
    """Rotate each block of columns by a Hadamard matrix, which changes no inner product.

    A few of a transformer's features are tens of times larger than the rest, and would otherwise use up the int8 range.
    """
    size = math.gcd(matrix.shape[1], _MIXED_TOGETHER)
    signs = (-1.0) ** np.bitwise_count(np.arange(size)[:, None] & np.arange(size))
    return (matrix.reshape(-1, size) @ (signs / size**0.5).astype(np.float32)).reshape(matrix.shape)
