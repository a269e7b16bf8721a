"""The transformer block that every family shares.

An encoder-decoder is one stack. A row holds the tokens of both halves, and each layer changes only its own half's.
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
    """`[R, L, ...]` to `[R, Q, ...]`."""
    return jax.vmap(lambda row, columns: row[columns])(x, tokens.output_positions)


class KVCache(NamedTuple):
    """What one layer needs to go on writing."""

    own: KeyValues
    """It ends in spare places, for the tokens to come."""
    encoded: KeyValues | None


class Block(nnx.Module):
    """Attention, in a decoder attention to the encoder, and an MLP, each with a residual sum and a norm."""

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
        """`[2, R, L, K]` what later tokens of a causal model need from these."""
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
        """`[R, L, D]` to the same, or with `outputs_only` to `[R, Q, D]`, skipping the other tokens' work.

        `prefix` `[2, P, K]` holds extra keys and values, which every token sees.
        """
        config, decodes = self.config, self.cross is not None
        own = every = _side(x, tokens)
        if outputs_only or decodes:  # all of a decoder's tokens are among the reads
            own, noise = jax.tree.map(lambda part: at_outputs(part, tokens), (every, noise))

        def attend(asking: AttentionSide) -> Array:
            answering = self._normed(every, self.attention_norm) if outputs_only and not decodes else asking
            return self.attention(asking, answering, noise, precision, prefix, relative, decodes)

        result = self._sublayers(
            own, attend, lambda cross, asking: cross(asking, every, noise, precision), noise, precision
        )
        if outputs_only or config.kind != "encoder-decoder":
            return result
        if decodes:
            columns = jnp.where(
                own.types == ENCODED, x.shape[1], tokens.output_positions
            )  # spare reads point at column 0
            return jax.vmap(lambda row, at, new: row.at[at].set(new, mode="drop"))(x, columns, result)
        return jnp.where((every.types == ENCODED)[..., None], result, x)

    def cache(self, x: Array, tokens: Tokens, precision: Precision, prefix: Array | None, spare: int) -> KVCache:
        """From this layer's input, with room for `spare` more tokens in each row."""
        own = every = _side(x, tokens)
        if self.cross is not None:
            own = jax.tree.map(lambda part: at_outputs(part, tokens), every)
        keys, values, places = self.attention.remember(self._normed(own, self.attention_norm), precision, prefix)
        room = (0, 0), (0, 0), (0, spare), (0, 0)
        seen = KeyValues(jnp.pad(keys, room), jnp.pad(values, room), jnp.pad(places, room[1:3]))
        return KVCache(seen, None if self.cross is None else self.cross.remember(every, precision))

    def step(
        self,
        new: AttentionSide,
        cache: KVCache,
        place: Array,
        visible: Array,
        encoded: Array,
        precision: Precision,
        relative: Array | None,
    ) -> tuple[Array, KVCache]:
        """Run `[R, W]` new tokens, whose keys and values are written into `cache` from `place` on.

        `visible` `[R, W, L]` says which of the decoder's places they see, and `encoded` which of the encoder's.
        """
        fresh = self.attention.remember(self._normed(new, self.attention_norm), precision)
        start = place + cache.own.keys.shape[2] - visible.shape[2]
        own = KeyValues(
            *(
                lax.dynamic_update_slice_in_dim(old, part, start, axis)
                for old, part, axis in zip(cache.own, fresh, (2, 2, 1), strict=True)
            )
        )

        def attend(asking: AttentionSide) -> Array:
            return self.attention.gather(asking, own, visible, None, precision, relative, causal=True)

        def attend_across(cross: Attention, asking: AttentionSide) -> Array:
            assert cache.encoded is not None
            return cross.gather(asking, cache.encoded, encoded, None, precision)

        return self._sublayers(new, attend, attend_across, None, precision), cache._replace(own=own)

    def _sublayers(
        self,
        own: AttentionSide,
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

        own = add(own, self.attention_norm, attend, config.attention_output_dropout, site=1)
        if self.cross is not None and self.cross_norm is not None:
            own = add(own, self.cross_norm, partial(attend_across, self.cross), config.dropout, site=4)
        result = add(own, self.mlp_norm, mlp, config.dropout, site=2).x
        return result if self.final_norm is None else self.final_norm(result)

    def _normed(self, side: AttentionSide, norm: Norm | None) -> AttentionSide:
        return side._replace(x=norm(side.x)) if self.config.pre_norm and norm is not None else side


def _side(x: Array, tokens: Tokens) -> AttentionSide:
    return AttentionSide(x, jnp.asarray(tokens.sequences), jnp.asarray(tokens.types), jnp.asarray(tokens.positions))
