"""The transformer blocks that every family shares.

Modules are built as shapes only; `assemble` in `encoder.py` fills them with arrays.
Matrices are `[outputs, inputs]`, as checkpoints store them, so loading and exporting transpose nothing.
"""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from jaxprompt.models.config import AnyArray, Config, Precision, Tokens
from jaxprompt.models.ops import ACTIVATIONS, drop, drop_features, fold, product


def placeholder(*shape: int) -> nnx.Param:
    return nnx.Param(jax.ShapeDtypeStruct(shape, jnp.float32))


def at_reads(x: AnyArray, tokens: Tokens) -> Array:
    """`[R, L, ...]` to `[R, Q, ...]`."""
    return jax.vmap(lambda row, columns: row[columns])(x, tokens.reads)


class Linear(nnx.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        self.weight = placeholder(outputs, inputs)
        self.bias = placeholder(outputs)

    def __call__(self, x: Array, precision: Precision) -> Array:
        return affine(x, self.weight[...], self.bias[...], precision)


def affine(x: Array, weight: Array, bias: Array, precision: Precision) -> Array:
    flat = product("ti,oi->to", x.reshape(-1, x.shape[-1]), weight, precision) + bias[None]
    return flat.reshape(*x.shape[:-1], -1)


class LayerNorm(nnx.Module):
    def __init__(self, config: Config) -> None:
        self.weight = placeholder(config.width)
        self.bias = placeholder(config.width)
        self.epsilon = config.epsilon

    def __call__(self, x: Array) -> Array:
        centred = x - x.mean(axis=-1, keepdims=True)
        scaled = centred * lax.rsqrt(jnp.mean(centred * centred, axis=-1, keepdims=True) + self.epsilon)
        return scaled * self.weight[...][None, None] + self.bias[...][None, None]


class Embeddings(nnx.Module):
    def __init__(self, config: Config) -> None:
        self.words = placeholder(config.vocabulary, config.width)
        self.positions = placeholder(config.max_length + config.position_offset, config.width)
        self.types = placeholder(config.token_types, config.width) if config.token_types else None
        self.norm = LayerNorm(config)
        self.config = config

    def __call__(self, tokens: Tokens, noise: Array | None, soft: Array | None = None) -> Array:
        """Id -1 is the first row of `soft`, -2 the second, and so on."""
        x = self.words[...][jnp.maximum(tokens.ids, 0)]
        if soft is not None:
            x = jnp.where((tokens.ids < 0)[..., None], soft[jnp.clip(-1 - tokens.ids, 0, len(soft) - 1)], x)
        x += self.positions[...][tokens.positions + self.config.position_offset]
        if self.types is not None:
            x += self.types[...][jnp.minimum(tokens.types, self.config.token_types - 1)]
        return drop_features(self.norm(x), self.config.dropout, noise, site=0)


class Attention(nnx.Module):
    def __init__(self, config: Config) -> None:
        self.query, self.key, self.value, self.output = (Linear(config.width, config.width) for _ in range(4))
        self.config = config

    def __call__(
        self,
        asking: Array,
        x: Array,
        visible: Array,
        key_positions: AnyArray,
        noise: Array | None,
        precision: Precision,
        prefix: Array | None,
    ) -> Array:
        """Let the tokens `asking` `[R, Q, D]` attend to those of `x` `[R, L, D]` that are `visible` `[R, Q, L]`."""
        heads, rate = self.config.heads, self.config.attention_dropout

        def by_head(projected: Array) -> Array:
            return projected.reshape(*projected.shape[:2], heads, -1).swapaxes(1, 2)

        query = by_head(self.query(asking, precision)) * (self.config.width // heads) ** -0.5
        key, value = self.key(x, precision), self.value(x, precision)
        if prefix is not None:
            rows, extra = len(x), prefix.shape[1]
            key, value = (
                jnp.concatenate([jnp.tile(prefix[at], (rows, 1, 1)), own], 1) for at, own in enumerate((key, value))
            )
            visible = jnp.pad(visible, ((0, 0), (0, 0), (extra, 0)), constant_values=True)
            key_positions = jnp.concatenate([jnp.tile(jnp.arange(-extra, 0), (rows, 1)), key_positions], 1)
        scores = product("rhqd,rhkd->rhqk", query, by_head(key), precision)
        weights = jax.nn.softmax(jnp.where(visible[:, None], scores, -1e30))
        if noise is not None and rate:
            head_noise = fold(fold(noise, 0)[:, None], jnp.arange(heads)[None, :, None])
            weights = drop(weights, rate, fold(head_noise[..., None], key_positions[:, None, None]))
        mixed = product("rhqk,rhkd->rhqd", weights, by_head(value), precision)
        return self.output(mixed.swapaxes(1, 2).reshape(asking.shape), precision)


class Block(nnx.Module):
    """Attention and an MLP, each followed by a residual sum and a norm."""

    def __init__(self, config: Config) -> None:
        self.attention = Attention(config)
        self.attention_norm = LayerNorm(config)
        self.expand = Linear(config.width, config.mlp_width)
        self.contract = Linear(config.mlp_width, config.width)
        self.mlp_norm = LayerNorm(config)
        self.config = config

    def __call__(
        self,
        x: Array,
        tokens: Tokens,
        noise: Array | None,
        precision: Precision,
        reads_only: bool,
        prefix: Array | None,
    ) -> Array:
        """`[R, L, D]` to the same, or with `reads_only` to `[R, Q, D]`, skipping the other tokens' work.

        `prefix` `[2, P, D]` holds extra keys and values, which every token sees.
        """
        config = self.config
        asking, owners = x, jnp.asarray(tokens.sequences)
        if reads_only:
            asking, owners, noise = jax.tree.map(lambda part: at_reads(part, tokens), (asking, owners, noise))
        visible = owners[:, :, None] == tokens.sequences[:, None, :]
        attended = self.attention(asking, x, visible, tokens.positions, noise, precision, prefix)
        x = self.attention_norm(asking + drop_features(attended, config.attention_output_dropout, noise, site=1))
        update = self.contract(ACTIVATIONS[config.activation](self.expand(x, precision)), precision)
        return self.mlp_norm(x + drop_features(update, config.dropout, noise, site=2))
