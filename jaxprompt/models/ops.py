"""Low-level operations: matrix products in float32 or bfloat16, activations and dropout."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxprompt.models.config import Precision


def _gelu(x: Array) -> Array:
    return 0.5 * x * (1 + lax.erf(x * 0.5**0.5))


ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "gelu": _gelu,
    "gelu_new": jax.nn.gelu,
    "gelu_pytorch_tanh": jax.nn.gelu,
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
}


def product(spec: str, left: Array, right: Array, precision: Precision) -> Array:
    """Return the float32 `einsum` of two operands, which are multiplied in the given precision."""
    if precision == "float32":
        return jnp.einsum(spec, left, right, precision="highest")
    return _bfloat16_product(spec, left.astype(jnp.float32), right)


def _rounded_einsum(spec: str, left: Array, right: Array) -> Array:
    return jnp.einsum(spec, left.astype(jnp.bfloat16), right.astype(jnp.bfloat16), preferred_element_type=jnp.float32)


# Automatic differentiation would run both backward products in float32, since the cotangent is float32.
_bfloat16_product = partial(jax.custom_vjp, nondiff_argnums=(0,))(_rounded_einsum)


def _forward(spec: str, left: Array, right: Array) -> tuple[Array, tuple[Array, Array]]:
    left = left.astype(jnp.bfloat16)
    return _rounded_einsum(spec, left, right), (left, right)


def _backward(spec: str, operands: tuple[Array, Array], cotangent: Array) -> tuple[Array, Array]:
    left, right = operands
    left_axes, right_axes, result_axes = spec.replace("->", ",").split(",")
    return (
        _rounded_einsum(f"{result_axes},{right_axes}->{left_axes}", cotangent, right),
        _rounded_einsum(f"{result_axes},{left_axes}->{right_axes}", cotangent, left).astype(right.dtype),
    )


_bfloat16_product.defvjp(_forward, _backward)


def fold(noise: Array, index: ArrayLike) -> Array:
    """Hash `noise` with `index` to derive new random uint32 values. The two arguments broadcast.

    Dropout hashes each value's coordinates instead of drawing an array of random bits. As a result it does not depend
    on how sequences are packed, and it fuses with the surrounding arithmetic. The hash is MurmurHash3's finaliser.
    """
    bits = noise ^ ((jnp.asarray(index).astype(jnp.uint32) + 1) * np.uint32(0x9E3779B9))
    bits = (bits ^ (bits >> 16)) * np.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)


def drop(x: Array, rate: float, bits: Array) -> Array:
    """Apply dropout to `x`, given one random uint32 in `bits` for each value."""
    return jnp.where(bits >= np.uint32(rate * 2**32), x * (1 / (1 - rate)), 0.0)


def drop_features(x: Array, rate: float, noise: Array | None, site: int) -> Array:
    """Apply dropout to `x` `[R, L, D]`, given one random uint32 per token. If `noise` is None, return `x` unchanged.

    `site` is a number that gives each use of dropout within a layer a different mask.
    """
    if noise is None or not rate:
        return x
    return drop(x, rate, fold(fold(noise, site)[..., None], jnp.arange(x.shape[-1])[None, None]))
