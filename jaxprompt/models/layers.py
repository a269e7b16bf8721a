"""Dense layers, norms and embeddings.

Modules are built with shapes only, and `assemble` in `transformer.py` fills them with arrays. Matrices have shape
`[outputs, inputs]`, as in most checkpoints.
"""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from jaxprompt.models.config import Config, Precision, Tokens
from jaxprompt.models.ops import drop_features, product
from jaxprompt.models.quantized import Quantized, quantized_product

_FEW_TOKENS, _BFLOAT16_TILE, _LARGE_WEIGHT = 64, 32, 2**16


def placeholder(*shape: int) -> nnx.Param:
    """Return a parameter that has a shape but no values yet."""
    return nnx.Param(jax.ShapeDtypeStruct(shape, jnp.float32))


def value(parameter: nnx.Param | None) -> Array | None:
    return None if parameter is None else parameter[...]


class Linear(nnx.Module):
    """A dense layer, whose weight may be quantized to int8."""

    def __init__(self, inputs: int, outputs: int, bias: bool = True) -> None:
        self.weight = placeholder(outputs, inputs)
        self.bias = placeholder(outputs) if bias else None

    def __call__(self, x: Array, precision: Precision) -> Array:
        return affine(x, self.weight.get_value(), value(self.bias), precision)

    @property
    def is_quantized(self) -> bool:
        return isinstance(self.weight.get_value(), Quantized)


def affine(x: Array, weight: Array | Quantized, bias: Array | None, precision: Precision) -> Array:
    """Return `x @ weight.T + bias`, using the product that suits the weight and the hardware."""
    flat = x.reshape(-1, x.shape[-1])
    if isinstance(weight, Quantized):
        flat = quantized_product(flat, weight)
    elif weight.size >= _LARGE_WEIGHT and jax.default_backend() == "cpu":
        flat = _cpu_product(flat, weight, precision)
    else:
        flat = product("ti,oi->to", flat, weight, precision)
    return (flat if bias is None else flat + bias[None]).reshape(*x.shape[:-1], -1)


def _cpu_product(x: Array, weight: Array, precision: Precision) -> Array:
    """Return `x @ weight.T`, arranged to be fast on a CPU.

    A CPU repacks the right operand of a product, which for a few tokens costs more than the arithmetic. So the weight
    goes on the left whenever a kernel suits that order, and barriers keep the compiler from swapping it back.
    """
    fixed, rounded = lax.optimization_barrier, weight.dtype == jnp.bfloat16
    if len(x) == 1 and not rounded:
        return fixed(jnp.sum(weight * fixed(x), axis=1))[None]
    if len(x) <= _FEW_TOKENS and precision == "float32":
        return fixed(product("oi,it->ot", weight, fixed(x.T), precision)).T
    if len(x) == _BFLOAT16_TILE and rounded:
        return fixed(jnp.inner(weight, x.astype(weight.dtype), preferred_element_type=jnp.float32)).T
    return product("ti,oi->to", x, weight, precision)


class Norm(nnx.Module):
    """Layer normalisation, or RMS normalisation, which subtracts no mean and adds no bias."""

    def __init__(self, config: Config) -> None:
        self.weight = placeholder(config.width)
        self.bias = placeholder(config.width) if config.norm_bias and not config.rms_norm else None
        self.epsilon, self.centres = config.epsilon, not config.rms_norm

    def __call__(self, x: Array) -> Array:
        centred = x - x.mean(axis=-1, keepdims=True) if self.centres else x
        scaled = centred * lax.rsqrt(jnp.mean(centred * centred, axis=-1, keepdims=True) + self.epsilon)
        scaled *= self.weight[...][None, None]
        return scaled if self.bias is None else scaled + self.bias[...][None, None]


class Embeddings(nnx.Module):
    """The word, position and token-type embeddings, and the relative-position tables that all layers share."""

    def __init__(self, config: Config) -> None:
        learned, two_stacks = config.positions == "learned", config.kind == "encoder-decoder"
        positions = config.max_length + config.position_offset, config.width
        relative = (config.relative_buckets, config.heads) if config.relative_buckets else None
        if config.positions == "disentangled":
            relative = 2 * config.relative_span, config.width
        self.words = placeholder(config.vocabulary, config.width)
        self.positions = placeholder(*positions) if learned else None
        self.types = placeholder(config.token_types, config.width) if config.token_types else None
        self.norm = None if config.pre_norm and not config.normed_embeddings else Norm(config)
        self.relative = placeholder(*relative) if relative else None
        self.relative_norm = Norm(config) if config.relative_norm else None
        self.decoder_positions = placeholder(*positions) if learned and two_stacks else None
        self.decoder_norm = Norm(config) if two_stacks and not config.pre_norm else None
        self.decoder_relative = placeholder(*relative) if relative and two_stacks else None
        self.config = config

    def __call__(self, tokens: Tokens, noise: Array | None, soft: Array | None = None) -> Array:
        """Return the `[R, L, D]` embeddings. Negative ids select soft prompt vectors: -1 is `soft[0]`, and so on."""
        config = self.config
        x = self.words[...][jnp.maximum(tokens.ids, 0)]
        if soft is not None:
            x = jnp.where((tokens.ids < 0)[..., None], soft[jnp.clip(-1 - tokens.ids, 0, len(soft) - 1)], x)
        x *= config.embedding_scale

        def placed(positions: nnx.Param | None, norm: Norm | None) -> Array:
            summed = x if positions is None else x + positions[...][tokens.positions + config.position_offset]
            if self.types is not None:
                summed += self.types[...][jnp.minimum(tokens.types, config.token_types - 1)]
            return summed if norm is None else norm(summed)

        result = placed(self.positions, self.norm)
        if config.kind == "encoder-decoder":
            result = jnp.where((tokens.types > 0)[..., None], placed(self.decoder_positions, self.decoder_norm), result)
        return drop_features(result, config.dropout, noise, site=0)

    def relative_table(self, decoder: bool) -> Array | None:
        """Return the encoder's or the decoder's relative-position table, or None if the model has none."""
        table = value(self.decoder_relative if decoder else self.relative)
        return table if table is None or self.relative_norm is None else self.relative_norm(table[None])[0]
