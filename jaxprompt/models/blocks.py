"""The transformer block that every family shares.

An encoder-decoder is one stack. A row holds the tokens of both halves, and each layer changes only its own half's.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxprompt.models import positions
from jaxprompt.models.config import ENCODED, TRUNK, AnyArray, Config, Precision, Tokens
from jaxprompt.models.layers import Linear, Norm
from jaxprompt.models.ops import ACTIVATIONS, drop, drop_features, fold, product


def at_reads(x: AnyArray, tokens: Tokens) -> Array:
    """`[R, L, ...]` to `[R, Q, ...]`."""
    return jax.vmap(lambda row, columns: row[columns])(x, tokens.reads)


class Side(NamedTuple):
    """The tokens that ask in attention, or those that answer."""

    x: Array
    sequences: Array
    types: Array
    positions: Array


class Attention(nnx.Module):
    def __init__(self, config: Config, cross: bool = False) -> None:
        inner, shared = config.heads * config.head_size, config.key_width
        self.query, self.output = Linear(config.width, inner, config.bias), Linear(inner, config.width, config.bias)
        self.key, self.value = (
            Linear(config.width, shared, config.bias and config.key_bias),
            Linear(config.width, shared, config.bias),
        )
        self.position_query = Linear(config.width, inner) if config.position_projections else None
        self.position_key = Linear(config.width, inner, bias=False) if config.position_projections else None
        self.config, self.cross = config, cross

    def keys_and_values(self, answering: Side, precision: Precision) -> tuple[Array, Array]:
        """Both `[R, L, K]`, with any rotation applied."""
        key = self.key(answering.x, precision)
        if self.config.positions == "rotary":
            rotated = positions.rotate(self._by_head(key), answering.positions, self.config.rotary_base)
            key = rotated.swapaxes(1, 2).reshape(key.shape)
        return key, self.value(answering.x, precision)

    def __call__(
        self,
        asking: Side,
        answering: Side,
        noise: Array | None,
        precision: Precision,
        prefix: Array | None = None,
        relative: Array | None = None,
        causal: bool = False,
    ) -> Array:
        """`[R, Q, D]` what the tokens `asking` gather from those `answering`."""
        config, key_positions = self.config, answering.positions
        visible, extra = self._visible(asking, answering), 0 if prefix is None else prefix.shape[1]
        query = self._by_head(self.query(asking.x, precision)) * config.score_scale
        if config.positions == "rotary":
            query = positions.rotate(query, asking.positions, config.rotary_base)
        key, value = self.keys_and_values(answering, precision)
        offsets = asking.positions[:, :, None] - key_positions[:, None, :]
        bias = None if relative is None else self._relative_bias(query, key, relative, offsets, causal, precision)
        if prefix is not None:
            rows = len(key)
            key, value = (
                jnp.concatenate([jnp.tile(prefix[at], (rows, 1, 1)), own], 1) for at, own in enumerate((key, value))
            )
            visible = jnp.pad(visible, ((0, 0), (0, 0), (extra, 0)), constant_values=True)
            key_positions = jnp.concatenate([jnp.tile(jnp.arange(-extra, 0), (rows, 1)), key_positions], 1)

        # Query heads that share a key head are stacked, so that its keys are not copied.
        key, value = self._by_head(key), self._by_head(value)
        stacked = *key.shape[:2], -1
        scores = product("rhqd,rhkd->rhqk", query.reshape(*stacked, config.head_size), key, precision)
        scores = scores.reshape(*query.shape[:3], -1)
        if bias is not None:
            scores += jnp.pad(bias, ((0, 0), (0, 0), (0, 0), (extra, 0)))
        weights = jax.nn.softmax(jnp.where(visible[:, None], scores, -1e30))
        if noise is not None and config.attention_dropout:
            head_noise = fold(fold(noise, 3 if self.cross else 0)[:, None], jnp.arange(config.heads)[None, :, None])
            weights = drop(weights, config.attention_dropout, fold(head_noise[..., None], key_positions[:, None, None]))
        mixed = product("rhqk,rhkd->rhqd", weights.reshape(*stacked, key.shape[2]), value, precision)
        return self.output(mixed.reshape(query.shape).swapaxes(1, 2).reshape(*asking.x.shape[:2], -1), precision)

    def _by_head(self, projected: Array) -> Array:
        return projected.reshape(*projected.shape[:2], -1, self.config.head_size).swapaxes(1, 2)

    def _visible(self, asking: Side, answering: Side) -> Array:
        """`[R, Q, L]`. See `Tokens.types`."""
        together = asking.sequences[:, :, None] == answering.sequences[:, None, :]
        own, other = asking.types[:, :, None], answering.types[:, None, :]
        if self.config.kind == "masked":
            return together
        if self.cross:
            return together & (other == ENCODED)
        earlier = answering.positions[:, None, :] <= asking.positions[:, :, None]
        return together & jnp.where(own == ENCODED, other == ENCODED, earlier & ((other == TRUNK) | (other == own)))

    def _relative_bias(
        self, query: Array, key: Array, table: Array, offsets: Array, causal: bool, precision: Precision
    ) -> Array:
        config = self.config
        if config.positions == "buckets":
            return positions.bucket_bias(table, offsets, config, causal)
        length = key.shape[1]
        rows = positions.disentangled_rows(config, length)
        used = table[None, rows[0] : rows[-1] + 1]  # short rows reach few offsets
        queries = self._by_head((self.position_query or self.query)(used, precision))[0] * config.score_scale
        keys = self._by_head((self.position_key or self.key)(used, precision))[0]
        chosen = jnp.asarray(rows - rows[0])[offsets + length]
        return positions.disentangled_bias(query, self._by_head(key), queries, keys, chosen, precision)


class Block(nnx.Module):
    """Attention, in a decoder attention to the encoder, and an MLP, each with a residual sum and a norm."""

    def __init__(self, config: Config, index: int) -> None:
        decodes = config.decodes(index)
        self.attention, self.attention_norm = Attention(config), Norm(config)
        self.cross = Attention(config, cross=True) if decodes else None
        self.cross_norm = Norm(config) if decodes else None
        self.expand = Linear(config.width, config.mlp_width, config.bias)
        self.gate = Linear(config.width, config.mlp_width, config.bias) if config.gated else None
        self.contract = Linear(config.mlp_width, config.width, config.bias)
        self.mlp_norm = Norm(config)
        ends_a_stack = index + 1 in (config.depth, config.encoder_depth)
        self.final_norm = Norm(config) if config.pre_norm and ends_a_stack else None
        self.config = config

    def keys_and_values(self, x: Array, tokens: Tokens, precision: Precision) -> Array:
        """`[2, R, L, K]` what later tokens of a causal model need from these."""
        return jnp.stack(self.attention.keys_and_values(self._normed(_side(x, tokens), self.attention_norm), precision))

    def __call__(
        self,
        x: Array,
        tokens: Tokens,
        noise: Array | None,
        precision: Precision,
        reads_only: bool,
        prefix: Array | None,
        relative: Array | None,
    ) -> Array:
        """`[R, L, D]` to the same, or with `reads_only` to `[R, Q, D]`, skipping the other tokens' work.

        `prefix` `[2, P, K]` holds extra keys and values, which every token sees.
        """
        config, decodes = self.config, self.cross is not None
        own = every = _side(x, tokens)
        if reads_only or decodes:  # all of a decoder's tokens are among the reads
            own, noise = jax.tree.map(lambda part: at_reads(part, tokens), (every, noise))

        def add(side: Side, norm: Norm, update: Callable[[Side], Array], rate: float, site: int) -> Side:
            summed = side.x + drop_features(update(self._normed(side, norm)), rate, noise, site)
            return side._replace(x=summed if config.pre_norm else norm(summed))

        def attend(asking: Side) -> Array:
            answering = self._normed(every, self.attention_norm) if reads_only and not decodes else asking
            return self.attention(asking, answering, noise, precision, prefix, relative, decodes)

        def mlp(side: Side) -> Array:
            activation, wide = ACTIVATIONS[config.activation], self.expand(side.x, precision)
            wide = activation(wide) if self.gate is None else activation(self.gate(side.x, precision)) * wide
            return self.contract(wide, precision)

        own = add(own, self.attention_norm, attend, config.attention_output_dropout, site=1)
        if (cross := self.cross) is not None and self.cross_norm is not None:
            own = add(
                own, self.cross_norm, lambda asking: cross(asking, every, noise, precision), config.dropout, site=4
            )
        result = add(own, self.mlp_norm, mlp, config.dropout, site=2).x
        if self.final_norm is not None:
            result = self.final_norm(result)

        if reads_only or config.kind != "encoder-decoder":
            return result
        if decodes:
            columns = jnp.where(own.types == ENCODED, x.shape[1], tokens.reads)  # spare reads point at column 0
            return jax.vmap(lambda row, at, new: row.at[at].set(new, mode="drop"))(x, columns, result)
        return jnp.where((every.types == ENCODED)[..., None], result, x)

    def _normed(self, side: Side, norm: Norm) -> Side:
        return side._replace(x=norm(side.x)) if self.config.pre_norm else side


def _side(x: Array, tokens: Tokens) -> Side:
    return Side(x, jnp.asarray(tokens.sequences), jnp.asarray(tokens.types), jnp.asarray(tokens.positions))
