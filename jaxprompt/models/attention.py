"""Multi-head attention, over packed sequences or over a KV cache.

In shapes, R is the number of rows in a batch, Q the number of queries and L the number of keys. H is the number of
heads, d the size of a head, D the model's width, K the total width of the key heads, and P the prefix length.
"""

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
    """The query side or the key side of an attention call.

    `x` holds the hidden states, and the other fields are those of `Tokens`.
    """

    x: Array
    sequences: Array
    types: Array
    positions: Array


class KeyValues(NamedTuple):
    """The projected keys and values of some tokens, with the tokens' positions."""

    keys: Array
    """The keys have shape `[R, H, L, d]`, and so do the values."""
    values: Array
    positions: Array
    """The `[R, L]` position of each token in its sequence."""


class Attention(nnx.Module):
    """Multi-head self-attention or cross-attention. With `local`, it attends only within a sliding window."""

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

    def keys_and_values(self, key_side: AttentionSide, precision: Precision) -> tuple[Array, Array]:
        """Return the keys and the values, both `[R, L, K]`. Any rotary embedding is already applied to the keys."""
        key = self.key(key_side.x, precision)
        if self.config.positions == "rotary":
            rotated = positions.rotate(self._by_head(key), key_side.positions, self.rotary_base)
            key = rotated.swapaxes(1, 2).reshape(key.shape)
        return key, self.value(key_side.x, precision)

    def remember(self, key_side: AttentionSide, precision: Precision, prefix: Array | None = None) -> KeyValues:
        """Return the keys and values of `key_side`, split by head.

        `prefix` `[2, P, K]` holds extra keys and values, which are put first, at negative positions.
        """
        (key, value), key_positions = self.keys_and_values(key_side, precision), key_side.positions
        if prefix is not None:
            key, value = (
                jnp.concatenate([jnp.tile(prefix[at], (len(part), 1, 1)), part], 1)
                for at, part in enumerate((key, value))
            )
            key_positions = jnp.concatenate(
                [jnp.tile(jnp.arange(-prefix.shape[1], 0), (len(key), 1)), key_positions], 1
            )
        return KeyValues(self._by_head(key), self._by_head(value), key_positions)

    def __call__(
        self,
        query_side: AttentionSide,
        key_side: AttentionSide,
        noise: Array | None,
        precision: Precision,
        prefix: Array | None = None,
        relative: Array | None = None,
        causal: bool = False,
    ) -> Array:
        """Return the `[R, Q, D]` attention output for `query_side`. Dropout is on only if `noise` is given."""
        visible = self._visible(query_side, key_side)
        if noise is None and prefix is None and relative is None and self._has_few_queries(query_side, key_side):
            return self._gather_unprojected(query_side, key_side, visible, precision)
        return self.gather(
            query_side, self.remember(key_side, precision, prefix), visible, noise, precision, relative, causal
        )

    def gather(
        self,
        query_side: AttentionSide,
        key_values: KeyValues,
        visible: Array,
        noise: Array | None,
        precision: Precision,
        relative: Array | None = None,
        causal: bool = False,
    ) -> Array:
        """Attend from `query_side` to precomputed keys and values, and return the `[R, Q, D]` output.

        The mask `visible` `[R, Q, L]` covers the last L keys. Any earlier keys are a prefix, which every query sees.
        """
        config, (key, value, key_positions) = self.config, key_values
        extra = key.shape[2] - visible.shape[2]
        query = self._by_head(self.query(query_side.x, precision)) * config.score_scale
        if config.positions == "rotary":
            query = positions.rotate(query, query_side.positions, self.rotary_base)

        whole_tiles = visible.shape[1] == key.shape[2] and key.shape[2] % _FUSED_TILE == 0
        if config.fused_attention and whole_tiles and noise is None and relative is None:
            return self.output(_fused(query, key, value, visible, config.fused_attention), precision)

        bias = bits = None
        if relative is not None:
            offsets = query_side.positions[:, :, None] - key_positions[:, None, extra:]
            bias = self._relative_bias(query, key[:, :, extra:], relative, offsets, causal, precision)
            bias = jnp.pad(bias, ((0, 0), (0, 0), (0, 0), (extra, 0)))
        if noise is not None and config.attention_dropout:
            head_noise = fold(fold(noise, 3 if self.cross else 0)[:, None], jnp.arange(config.heads)[None, :, None])
            bits = fold(head_noise[..., None], key_positions[:, None, None])
        visible = jnp.pad(visible, ((0, 0), (0, 0), (extra, 0)), constant_values=True)
        mix, heads = partial(_mix, visible, config.attention_dropout, precision), (query, key, value, bias, bits)
        long = query.shape[2] >= _LONG_ROW and noise is None
        if long and key.shape[1] % 2 == 0 and jax.default_backend() == "cpu":  # a CPU runs both halves in parallel
            halves = (jax.tree.map(partial(_half, nth), heads) for nth in (0, 1))
            mixed = jnp.concatenate([mix(*half) for half in halves], axis=1)
        else:
            mixed = mix(*heads)
        return self.output(mixed.swapaxes(1, 2).reshape(*query_side.x.shape[:2], -1), precision)

    def _has_few_queries(self, query_side: AttentionSide, key_side: AttentionSide) -> bool:
        """Return whether `_gather_unprojected` is valid here and needs less than half the usual arithmetic."""
        config, queries, keys = self.config, query_side.x.shape[1], key_side.x.shape[1]
        plain = config.positions != "rotary" and config.key_heads in (None, config.heads) and not self.key.is_quantized
        return plain and 2 * queries * (keys + config.head_size) < keys * config.head_size

    def _gather_unprojected(
        self, query_side: AttentionSide, key_side: AttentionSide, visible: Array, precision: Precision
    ) -> Array:
        """Compute attention for a few queries without projecting every token to a key and a value.

        The key matrix is applied to the queries, and the value matrix to the weighted sums of hidden states. The key
        bias is left out, because it shifts all of a query's scores equally. The products use float32, because they are
        small and a CPU has no bfloat16 kernel for their layouts.
        """
        config, x = self.config, key_side.x
        to_key, to_value = (
            linear.weight[...].reshape(config.heads, -1, config.width) for linear in (self.key, self.value)
        )
        query = self._by_head(self.query(query_side.x, precision)) * config.score_scale
        scores = product("rhqi,rki->rhqk", product("rhqd,hdi->rhqi", query, to_key, "float32"), x, "float32")
        gathered = product("rhqk,rki->rhqi", jax.nn.softmax(_masked(scores, visible)), x, "float32")
        mixed = product("rhqi,hdi->rqhd", gathered, to_value, "float32").reshape(*query_side.x.shape[:2], -1)
        return self.output(mixed if self.value.bias is None else mixed + self.value.bias[...][None, None], precision)

    def _by_head(self, projected: Array) -> Array:
        return projected.reshape(*projected.shape[:2], -1, self.config.head_size).swapaxes(1, 2)

    def _visible(self, query_side: AttentionSide, key_side: AttentionSide) -> Array:
        """Return the `[R, Q, L]` attention mask. `Tokens.types` describes the rules for generative models."""
        together = query_side.sequences[:, :, None] == key_side.sequences[:, None, :]
        query_types, key_types = query_side.types[:, :, None], key_side.types[:, None, :]
        if self.local:
            return together & (
                jnp.abs(query_side.positions[:, :, None] - key_side.positions[:, None]) <= self.config.window
            )
        if self.config.kind == "masked":
            return together
        if self.cross:
            return together & (key_types == ENCODED)
        earlier = key_side.positions[:, None, :] <= query_side.positions[:, :, None]
        return together & jnp.where(
            query_types == ENCODED, key_types == ENCODED, earlier & ((key_types == TRUNK) | (key_types == query_types))
        )

    def _relative_bias(
        self, query: Array, key: Array, table: Array, offsets: Array, causal: bool, precision: Precision
    ) -> Array:
        config = self.config
        if config.positions != "disentangled":
            return positions.bucket_bias(table, offsets, config, causal)
        length = key.shape[2]
        rows = positions.disentangled_rows(config, length)
        used = table[None, rows[0] : rows[-1] + 1]  # short sequences use only part of the table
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
    """Return the `[R, H, Q, d]` weighted sums of the values.

    The softmax is normalised last, which takes fewer divisions.
    """
    stacked = *key.shape[:2], -1  # stack the query heads that share a key head, to avoid copying its keys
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
    """Return the `[R, Q, H * d]` attention output, computed by a fused kernel.

    A query that sees no key is padding. It is allowed to see every key, so that its output stays finite.
    """
    mask = visible | ~visible.any(axis=2, keepdims=True)
    query, key, value = (part.swapaxes(1, 2).astype(jnp.bfloat16) for part in (query, key, value))
    mixed = jax.nn.dot_product_attention(query, key, value, mask=mask[:, None], scale=1.0, implementation=kernel)
    return mixed.reshape(*mixed.shape[:2], -1).astype(jnp.float32)
