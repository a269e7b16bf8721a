"""The transformer block that every model family shares.

An encoder-decoder model is stored as one stack of layers. Each row holds both the encoder's and the decoder's tokens.
Encoder layers update only the encoder's tokens, and decoder layers only the decoder's.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from jaxprompt.models.attention import Attention, AttentionSide, KeyValues
from jaxprompt.models.config import ENCODED, AnyArray, Config, Precision, Tokens
from jaxprompt.models.layers import Linear, Norm
from jaxprompt.models.ops import ACTIVATIONS, drop_features


def at_outputs(x: AnyArray, tokens: Tokens) -> Array:
    """Select the output positions from `x` `[R, L, ...]`, and return `[R, Q, ...]`."""
    return jax.vmap(lambda row, columns: row[columns])(x, tokens.output_positions)


class KVCache(NamedTuple):
    """The keys and values that one layer needs to generate more tokens."""

    decoded: KeyValues
    """The self-attention keys and values, followed by empty slots for future tokens."""
    encoded: KeyValues | None
    """The cross-attention keys and values, or None if the model has no encoder."""


class Block(nnx.Module):
    """One layer: self-attention, cross-attention if it is a decoder layer, and an MLP.

    Each sublayer has a residual connection and a norm.
    """

    def __init__(self, config: Config, index: int) -> None:
        decodes = config.decodes(index)
        self.attention = Attention(config, local=config.is_local(index))
        self.attention_norm = None if config.normed_embeddings and index == 0 else Norm(config)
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
        """Return the `[2, R, L, K]` self-attention keys and values for the layer input `x`."""
        return jnp.stack(self.attention.keys_and_values(self._normed(_side(x, tokens), self.attention_norm), precision))

    def __call__(
        self,
        x: Array,
        tokens: Tokens,
        noise: Array | None,
        precision: Precision,
        outputs_only: bool,
        prefix: Array | None,
        relative: Array | None,
    ) -> Array:
        """Run the layer on `x` `[R, L, D]`, and return an array of the same shape.

        With `outputs_only`, compute only the output positions and return `[R, Q, D]`. `prefix` `[2, P, K]` holds extra
        keys and values, which every token sees.
        """
        config, decodes = self.config, self.cross is not None
        active = every = _side(x, tokens)
        if outputs_only or decodes:  # every decoder token is listed in the output positions
            active, noise = jax.tree.map(lambda part: at_outputs(part, tokens), (every, noise))

        def attend(query_side: AttentionSide) -> Array:
            key_side = self._normed(every, self.attention_norm) if outputs_only and not decodes else query_side
            return self.attention(query_side, key_side, noise, precision, prefix, relative, decodes)

        result = self._sublayers(
            active, attend, lambda cross, query_side: cross(query_side, every, noise, precision), noise, precision
        )
        if outputs_only or config.kind != "encoder-decoder":
            return result
        if decodes:
            # Unused output positions point at column 0, an encoder token. Moving them out of range drops them.
            columns = jnp.where(active.types == ENCODED, x.shape[1], tokens.output_positions)
            return jax.vmap(lambda row, at, new: row.at[at].set(new, mode="drop"))(x, columns, result)
        return jnp.where((every.types == ENCODED)[..., None], result, x)

    def cache(self, x: Array, tokens: Tokens, precision: Precision, prefix: Array | None, spare: int) -> KVCache:
        """Build the KV cache from the layer input `x`, with room for `spare` more tokens in each row."""
        side = every = _side(x, tokens)
        if self.cross is not None:
            side = jax.tree.map(lambda part: at_outputs(part, tokens), every)
        keys, values, positions = self.attention.remember(self._normed(side, self.attention_norm), precision, prefix)
        room = (0, 0), (0, 0), (0, spare), (0, 0)
        padded = KeyValues(jnp.pad(keys, room), jnp.pad(values, room), jnp.pad(positions, room[1:3]))
        return KVCache(padded, None if self.cross is None else self.cross.remember(every, precision))

    def step(
        self,
        new: AttentionSide,
        cache: KVCache,
        write_index: Array,
        visible: Array,
        encoded: Array,
        precision: Precision,
        relative: Array | None,
    ) -> tuple[Array, KVCache]:
        """Run the layer on `[R, W]` new tokens, and return their hidden states and the updated KV cache.

        Their keys and values are written into the cache starting at `write_index`, which does not count any prefix.
        `visible` `[R, W, L]` is the self-attention mask over the cache, and `encoded` is the cross-attention mask.
        """
        fresh = self.attention.remember(self._normed(new, self.attention_norm), precision)
        start = write_index + cache.decoded.keys.shape[2] - visible.shape[2]
        updated = KeyValues(
            *(
                lax.dynamic_update_slice_in_dim(old, part, start, axis)
                for old, part, axis in zip(cache.decoded, fresh, (2, 2, 1), strict=True)
            )
        )

        def attend(query_side: AttentionSide) -> Array:
            return self.attention.gather(query_side, updated, visible, None, precision, relative, causal=True)

        def attend_across(cross: Attention, query_side: AttentionSide) -> Array:
            assert cache.encoded is not None
            return cross.gather(query_side, cache.encoded, encoded, None, precision)

        return self._sublayers(new, attend, attend_across, None, precision), cache._replace(decoded=updated)

    def _sublayers(
        self,
        current: AttentionSide,
        attend: Callable[[AttentionSide], Array],
        attend_across: Callable[[Attention, AttentionSide], Array],
        noise: Array | None,
        precision: Precision,
    ) -> Array:
        config = self.config

        def add(
            side: AttentionSide, norm: Norm | None, update: Callable[[AttentionSide], Array], rate: float, site: int
        ) -> AttentionSide:
            summed = side.x + drop_features(update(self._normed(side, norm)), rate, noise, site)
            return side._replace(x=summed if config.pre_norm or norm is None else norm(summed))

        def mlp(side: AttentionSide) -> Array:
            activation, wide = ACTIVATIONS[config.activation], self.expand(side.x, precision)
            wide = activation(wide) if self.gate is None else activation(self.gate(side.x, precision)) * wide
            return self.contract(wide, precision)

        current = add(current, self.attention_norm, attend, config.attention_output_dropout, site=1)
        if self.cross is not None and self.cross_norm is not None:
            current = add(current, self.cross_norm, partial(attend_across, self.cross), config.dropout, site=4)
        result = add(current, self.mlp_norm, mlp, config.dropout, site=2).x
        return result if self.final_norm is None else self.final_norm(result)

    def _normed(self, side: AttentionSide, norm: Norm | None) -> AttentionSide:
        return side._replace(x=norm(side.x)) if self.config.pre_norm and norm is not None else side


def _side(x: Array, tokens: Tokens) -> AttentionSide:
    return AttentionSide(x, jnp.asarray(tokens.sequences), jnp.asarray(tokens.types), jnp.asarray(tokens.positions))
