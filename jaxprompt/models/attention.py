"""Attention, among packed sequences or over kept keys and values."""

from functools import partial
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxprompt.models import positions
from jaxprompt.models.config import ENCODED, TRUNK, Config, Precision
from jaxprompt.models.layers import Linear
from jaxprompt.models.ops import drop, fold, product

_FUSED_TILE = 64
_LONG_ROW = 64


class AttentionSide(NamedTuple):
    """The tokens that ask in attention, or those that answer."""

    x: Array
    sequences: Array
    types: Array
    positions: Array


class KeyValues(NamedTuple):
    """What attention keeps of the tokens that answer."""

    keys: Array
    """`[R, H, L, d]`"""
    values: Array
    positions: Array
    """`[R, L]`"""


class Attention(nnx.Module):
    def __init__(self, config: Config, cross: bool = False, local: bool = False) -> None:
        inner, shared = config.heads * config.head_size, config.key_width
        self.query, self.output = Linear(config.width, inner, config.bias), Linear(inner, config.width, config.bias)
        self.key, self.value = (
            Linear(config.width, shared, config.bias and config.key_bias),
            Linear(config.width, shared, config.bias),
        )
        self.position_query = Linear(config.width, inner) if config.position_projections else None
        self.position_key = Linear(config.width, inner, bias=False) if config.position_projections else None
        self.config, self.cross, self.local = config, cross, local
        self.rotary_base = config.local_rotary_base if local else config.rotary_base

    def keys_and_values(self, answering: AttentionSide, precision: Precision) -> tuple[Array, Array]:
        """Both `[R, L, K]`, with any rotation applied."""
        key = self.key(answering.x, precision)
        if self.config.positions == "rotary":
            rotated = positions.rotate(self._by_head(key), answering.positions, self.rotary_base)
            key = rotated.swapaxes(1, 2).reshape(key.shape)
        return key, self.value(answering.x, precision)

    def remember(self, answering: AttentionSide, precision: Precision, prefix: Array | None = None) -> KeyValues:
        """`prefix` `[2, P, K]` holds extra keys and values, which come first, at negative positions."""
        (key, value), places = self.keys_and_values(answering, precision), answering.positions
        if prefix is not None:
            key, value = (
                jnp.concatenate([jnp.tile(prefix[at], (len(own), 1, 1)), own], 1) for at, own in enumerate((key, value))
            )
            places = jnp.concatenate([jnp.tile(jnp.arange(-prefix.shape[1], 0), (len(key), 1)), places], 1)
        return KeyValues(self._by_head(key), self._by_head(value), places)

    def __call__(
        self,
        asking: AttentionSide,
        answering: AttentionSide,
        noise: Array | None,
        precision: Precision,
        prefix: Array | None = None,
        relative: Array | None = None,
        causal: bool = False,
    ) -> Array:
        """`[R, Q, D]` what the tokens `asking` gather from those `answering`."""
        visible = self._visible(asking, answering)
        if noise is None and prefix is None and relative is None and self._has_few_queries(asking, answering):
            return self._gather_unprojected(asking, answering, visible, precision)
        return self.gather(
            asking, self.remember(answering, precision, prefix), visible, noise, precision, relative, causal
        )

    def gather(
        self,
        asking: AttentionSide,
        seen: KeyValues,
        visible: Array,
        noise: Array | None,
        precision: Precision,
        relative: Array | None = None,
        causal: bool = False,
    ) -> Array:
        """`visible` `[R, Q, L]` covers the last L of `seen`. Those before are a prefix, which every token sees."""
        config, (key, value, key_positions) = self.config, seen
        extra = key.shape[2] - visible.shape[2]
        query = self._by_head(self.query(asking.x, precision)) * config.score_scale
        if config.positions == "rotary":
            query = positions.rotate(query, asking.positions, self.rotary_base)

        whole_tiles = visible.shape[1] == key.shape[2] and key.shape[2] % _FUSED_TILE == 0
        if config.fused_attention and whole_tiles and noise is None and relative is None:
            return self.output(_fused(query, key, value, visible, config.fused_attention), precision)

        bias = bits = None
        if relative is not None:
            offsets = asking.positions[:, :, None] - key_positions[:, None, extra:]
            bias = self._relative_bias(query, key[:, :, extra:], relative, offsets, causal, precision)
            bias = jnp.pad(bias, ((0, 0), (0, 0), (0, 0), (extra, 0)))
        if noise is not None and config.attention_dropout:
            head_noise = fold(fold(noise, 3 if self.cross else 0)[:, None], jnp.arange(config.heads)[None, :, None])
            bits = fold(head_noise[..., None], key_positions[:, None, None])
        visible = jnp.pad(visible, ((0, 0), (0, 0), (extra, 0)), constant_values=True)
        mix, heads = partial(_mix, visible, config.attention_dropout, precision), (query, key, value, bias, bits)
        long = query.shape[2] >= _LONG_ROW and noise is None
        if long and key.shape[1] % 2 == 0 and jax.default_backend() == "cpu":  # it works on the halves at once
            halves = (jax.tree.map(partial(_half, nth), heads) for nth in (0, 1))
            mixed = jnp.concatenate([mix(*half) for half in halves], axis=1)
        else:
            mixed = mix(*heads)
        return self.output(mixed.swapaxes(1, 2).reshape(*asking.x.shape[:2], -1), precision)

    def _has_few_queries(self, asking: AttentionSide, answering: AttentionSide) -> bool:
        """Whether `_gather_unprojected` applies, and does under half the arithmetic."""
        config, queries, keys = self.config, asking.x.shape[1], answering.x.shape[1]
        plain = config.positions != "rotary" and config.key_heads in (None, config.heads) and not self.key.is_quantized
        return plain and 2 * queries * (keys + config.head_size) < keys * config.head_size

    def _gather_unprojected(
        self, asking: AttentionSide, answering: AttentionSide, visible: Array, precision: Precision
    ) -> Array:
        """The keys' matrix is applied to the queries and the values' to what they gather, and neither to every token.

        The keys' bias is the same for all of a query's scores, so it changes no weight. These products are small, and a
        CPU has no bfloat16 kernel for their layouts.
        """
        config, x = self.config, answering.x
        to_key, to_value = (own.weight[...].reshape(config.heads, -1, config.width) for own in (self.key, self.value))
        query = self._by_head(self.query(asking.x, precision)) * config.score_scale
        scores = product("rhqi,rki->rhqk", product("rhqd,hdi->rhqi", query, to_key, "float32"), x, "float32")
        gathered = product("rhqk,rki->rhqi", jax.nn.softmax(_masked(scores, visible)), x, "float32")
        mixed = product("rhqi,hdi->rqhd", gathered, to_value, "float32").reshape(*asking.x.shape[:2], -1)
        return self.output(mixed if self.value.bias is None else mixed + self.value.bias[...][None, None], precision)

    def _by_head(self, projected: Array) -> Array:
        return projected.reshape(*projected.shape[:2], -1, self.config.head_size).swapaxes(1, 2)

    def _visible(self, asking: AttentionSide, answering: AttentionSide) -> Array:
        """`[R, Q, L]`. See `Tokens.types`."""
        together = asking.sequences[:, :, None] == answering.sequences[:, None, :]
        own, other = asking.types[:, :, None], answering.types[:, None, :]
        if self.local:
            return together & (
                jnp.abs(asking.positions[:, :, None] - answering.positions[:, None]) <= self.config.window
            )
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
        if config.positions != "disentangled":
            return positions.bucket_bias(table, offsets, config, causal)
        length = key.shape[2]
        rows = positions.disentangled_rows(config, length)
        used = table[None, rows[0] : rows[-1] + 1]  # short rows reach few offsets
        queries = self._by_head((self.position_query or self.query)(used, precision))[0] * config.score_scale
        keys = self._by_head((self.position_key or self.key)(used, precision))[0]
        chosen = jnp.asarray(rows - rows[0])[offsets + length]
        return positions.disentangled_bias(query, key, queries, keys, chosen, precision)


def _mix(
    visible: Array,
    dropout: float,
    precision: Precision,
    query: Array,
    key: Array,
    value: Array,
    bias: Array | None,
    bits: Array | None,
) -> Array:
    """`[R, H, Q, d]`. The softmax's division comes last, where there are fewer values to divide."""
    stacked = *key.shape[:2], -1  # query heads that share a key head, so that its keys are not copied
    scores = product("rhqd,rhkd->rhqk", query.reshape(*stacked, query.shape[3]), key, precision)
    scores = scores.reshape(*query.shape[:3], -1)
    scores = _masked(scores if bias is None else scores + bias, visible)
    weights = jnp.exp(scores - jax.lax.stop_gradient(scores.max(axis=3, keepdims=True)))
    kept = weights if bits is None else drop(weights, dropout, bits)
    mixed = product("rhqk,rhkd->rhqd", kept.reshape(*stacked, key.shape[2]), value, precision)
    return mixed.reshape(query.shape) / weights.sum(axis=3, keepdims=True)


def _half(nth: int, by_head: Array) -> Array:
    return jnp.split(by_head, 2, axis=1)[nth]


def _masked(scores: Array, visible: Array) -> Array:
    return jnp.where(visible[:, None], scores, -1e30)


def _fused(query: Array, key: Array, value: Array, visible: Array, kernel: Literal["cudnn", "xla"]) -> Array:
    """`[R, Q, H d]`. A query that sees nothing is padding, and is given every key so that it stays finite."""
    mask = visible | ~visible.any(axis=2, keepdims=True)
    query, key, value = (part.swapaxes(1, 2).astype(jnp.bfloat16) for part in (query, key, value))
    mixed = jax.nn.dot_product_attention(query, key, value, mask=mask[:, None], scale=1.0, implementation=kernel)
    return mixed.reshape(*mixed.shape[:2], -1).astype(jnp.float32)
