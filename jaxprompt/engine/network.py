"""The forward pass that both training and prediction compile, from a packed batch to class logits.

In shapes, a batch has R rows of L tokens, with Q output positions in each row. It holds B examples, each with M output
positions. D is the model's width, C the number of classes, and P the number of soft prompt tokens.
"""

from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array

from jaxprompt.engine.placement import Placement
from jaxprompt.functional import token_log_probs
from jaxprompt.models import Config, Params, Precision, Tokens
from jaxprompt.models.blocks import KVCache, at_outputs
from jaxprompt.models.config import ENCODED, TRUNK
from jaxprompt.models.transformer import Transformer, assemble, token_noise
from jaxprompt.prompts.packing import Batch

# These keys of the parameter dictionary have a special meaning to the engine.
WORD_IDS = "head.word_ids"
"""The key of the token ids whose logits the head uses."""
SOFT_VECTORS = "prompt.vectors"
"""The key of the `[P, D]` soft prompt, which holds the embeddings of token ids -1, -2 and so on."""
OFFSETS = "prompt.offsets"
"""The key of the `[layers - 1, P, D]` vectors that are added to the soft tokens' hidden states between layers."""
PREFIXES = "prompt.prefixes"
"""The key of the `[layers, 2, P, D]` extra attention keys and values."""
CACHED_STATES = "cached_states"
"""The key of the cached output of the frozen layers, which has one row per token."""


class Head(Protocol):
    """A function from hidden states to class logits. It must be hashable, so its arrays are kept in `params`."""

    @property
    def needs_vocabulary(self) -> bool:
        """Whether the head uses the whole vocabulary, and not only the tokens in `WORD_IDS`."""

    @property
    def uses_mlm(self) -> bool: ...

    def __call__(self, transformer: Transformer, params: Params, hidden: Array, precision: Precision) -> Array:
        """Map `[B, M, D]` hidden states to `[B, C]` class logits."""


class Injection(NamedTuple):
    """A batch in which the embeddings at `where` are replaced by `vectors`, after the embedding norm and dropout."""

    batch: Batch
    where: Array
    vectors: Array


class PrefillState(NamedTuple):
    """The result of running the prompts, from which decoding continues. Each row holds one prompt."""

    last: Array
    """The `[R, 1, D]` hidden state that predicts the first new token."""
    caches: list[KVCache]
    visible: Array
    """A `[R, L]` mask of the decoder positions that new tokens attend to."""
    encoded: Array
    """A `[R, 1, L]` mask of the encoder positions that new tokens attend to."""
    position: Array
    """The `[R, 1]` position of the first new token."""


class Plugin:
    """The hooks of a method that run inside `jit`. A plugin must be hashable, and each hook does nothing by default."""

    @property
    def changes_input(self) -> bool:
        """Whether training may change the frozen layers' output, in which case that output cannot be cached."""
        return type(self).derive is not Plugin.derive or type(self).inject is not Plugin.inject

    @property
    def needs_vocabulary(self) -> bool:
        """Whether the plugin's loss uses the whole vocabulary."""
        return False

    def derive(self, params: Params) -> Params:
        """Return `params` with entries added or replaced by values that are computed from other entries."""
        return params

    def inject(self, network: "Network", params: Params, batch: Batch, training: bool) -> Injection | None:
        """Return an `Injection` that replaces some input embeddings, or None to leave the batch unchanged."""
        return None

    def weigh(
        self, network: "Network", params: Params, batch: Batch, hidden: Array, labels: Array, losses: Array
    ) -> Array:
        """Return the `[B]` classification losses, reweighted or otherwise changed."""
        return losses

    def adjust(self, network: "Network", params: Params, hidden: Array, logits: Array) -> Array:
        """Return adjusted `[B, C]` logits for prediction. Training and validation do not call this hook."""
        return logits


@dataclass(frozen=True)
class Network:
    """The static description of a forward pass. It holds everything that compilation depends on, except shapes."""

    config: Config
    head: Head
    precision: Precision = "float32"
    plugins: tuple[Plugin, ...] = ()
    placement: Placement = field(default_factory=Placement)
    layers_without_dropout: int | None = None
    """If this is not None, the embeddings and this many bottom layers run without dropout."""
    cached: bool = False
    """Whether the layers without dropout have already run, so that token ids index the rows of `CACHED_STATES`."""
    outputs_only: bool = True
    """Whether the last layer computes only the output positions."""
    members: int = 1
    """The number of sets of class logits that the head returns. Each example's `Prompt.member` picks one set."""

    def transformer(self, params: Params) -> Transformer:
        return assemble(self.config, params)

    def derived(self, params: Params) -> Params:
        """Return `params` after each plugin's `derive` hook. Every method that runs the model calls this first."""
        for plugin in self.plugins:
            params = plugin.derive(params)
        return params

    def states(self, params: Params, batch: Batch) -> Array:
        """Return the `[R, L, D]` output of the layers without dropout, or of all layers if that field is None."""
        return self.every_state(params, batch)[-1]

    def every_state(self, params: Params, batch: Batch) -> list[Array]:
        """Return the embeddings and then each layer's output, ending with the array that `states` returns."""
        params = self.derived(params)
        found = [self.placement.by_rows(self.transformer(params).embeddings(batch.tokens, None))]
        for index in range(self.config.depth if self.layers_without_dropout is None else self.layers_without_dropout):
            found.append(self._layer(params, index, found[-1], batch.tokens, None, outputs_only=False))
        return found

    def keys_and_values(self, params: Params, batch: Batch) -> Array:
        """Return a causal model's `[layers, 2, L, K]` attention keys and values for the first row of the batch."""
        params = self.derived(params)
        transformer, found = self.transformer(params), []
        x = self.placement.by_rows(transformer.embeddings(batch.tokens, None, params.get(SOFT_VECTORS)))
        for index, block in enumerate(transformer.layers):
            found.append(block.keys_and_values(x, batch.tokens, self.precision)[:, 0])
            x = self._layer(params, index, x, batch.tokens, None, outputs_only=False)
        return jnp.stack(found)

    def begin(self, params: Params, batch: Batch, spare: int) -> PrefillState:
        """Run each row's prompt, and build KV caches with room for `spare` more tokens."""
        params = self.derived(params)
        transformer, prefixes, tokens, caches = self.transformer(params), params.get(PREFIXES), batch.tokens, []
        x = self.placement.by_rows(transformer.embeddings(tokens, None, params.get(SOFT_VECTORS)))
        for index, block in enumerate(transformer.layers):
            if index >= self.config.encoder_depth:
                caches.append(
                    block.cache(x, tokens, self.precision, None if prefixes is None else prefixes[index], spare)
                )
            x = self._layer(params, index, x, tokens, None, outputs_only=True)
        real = jnp.asarray(tokens.sequences) > 0
        written = real & (tokens.types == TRUNK)
        return PrefillState(
            jnp.take_along_axis(x, (batch.slots % tokens.output_positions.shape[1])[..., None], axis=1),
            caches,
            at_outputs(written, tokens) if self.config.encoder_depth else written,
            (real & (tokens.types == ENCODED))[:, None],
            written.sum(axis=1, keepdims=True),
        )

    def read(self, params: Params, batch: Batch, key: Array | None = None, injection: Injection | None = None) -> Array:
        """Return the `[B, M, D]` last hidden states at each example's output positions.

        Dropout is on only if `key` is given.
        """
        return self.by_example(self._read_rows(params, batch, key, injection), batch)

    def by_example(self, x: Array, batch: Batch) -> Array:
        """Regroup `[R, Q, D]` outputs by example, into `[B, M, D]`.

        Every device gets every example, so a loss that compares examples sees the whole batch.
        """
        return self.placement.everywhere(x).reshape(-1, x.shape[-1])[batch.slots]

    def text_log_probs(self, params: Params, batch: Batch, key: Array | None = None) -> Array:
        """Return `[B, 2]`: the total log-probability of each example's `Prompt.scored` tokens, and their count."""
        logits = self.transformer(self.derived(params)).word_logits(
            self._read_rows(params, batch, key), None, self.precision
        )
        both = jnp.stack([token_log_probs(logits, batch.targets), jnp.asarray(batch.targets) >= 0], axis=-1)
        return jnp.zeros((len(batch.indices), 2)).at[at_outputs(batch.owners, batch.tokens)].add(both)

    def _read_rows(self, params: Params, batch: Batch, key: Array | None, injection: Injection | None = None) -> Array:
        params = self.derived(params)
        transformer, tokens, depth, without_dropout = (
            self.transformer(params),
            batch.tokens,
            self.config.depth,
            self.layers_without_dropout or 0,
        )
        noise = None if key is None else token_noise(key, tokens)
        if self.cached:
            x = params[CACHED_STATES][tokens.ids]
        else:
            x = transformer.embeddings(
                tokens, noise if self.layers_without_dropout is None else None, params.get(SOFT_VECTORS)
            )
        if injection is not None:
            x = jnp.where(injection.where[..., None], injection.vectors, x)
        x = self.placement.by_rows(x)
        for index in range(without_dropout if self.cached else 0, depth):
            if index and OFFSETS in params:
                x += jnp.where(
                    (tokens.ids < 0)[..., None], params[OFFSETS][index - 1][jnp.maximum(-1 - tokens.ids, 0)], 0
                )
            x = self._layer(params, index, x, tokens, None if index < without_dropout else noise, self.outputs_only)
        return at_outputs(x, tokens) if not self.outputs_only or (self.cached and without_dropout == depth) else x

    def _layer(
        self, params: Params, index: int, x: Array, tokens: Tokens, noise: Array | None, outputs_only: bool
    ) -> Array:
        def run(layer_weights: Params, x: Array) -> Array:
            prefixes = params.get(PREFIXES)
            return self.transformer(params | layer_weights).layer(
                index, x, tokens, self.precision, noise, outputs_only, prefixes
            )

        weights = {name: array for name, array in params.items() if name.startswith(f"layers.{index}.")}
        return self.placement.with_whole_weights(run, weights, x)

    def hidden(self, params: Params, batch: Batch, key: Array | None = None) -> Array:
        """Return the same hidden states as `read`, but with the first injection that a plugin provides, if any."""
        injections = (plugin.inject(self, params, batch, key is not None) for plugin in self.plugins)
        injection = next(filter(None, injections), None)
        return self.read(params, injection.batch if injection else batch, key, injection)

    def classify(self, params: Params, hidden: Array, batch: Batch) -> Array:
        """Apply the head to `[B, M, D]` hidden states, and return `[B, C]` class logits."""
        params = self.derived(params)
        logits = self.head(self.transformer(params), params, hidden, self.precision)
        if self.members == 1:
            return logits
        return logits.reshape(len(logits), self.members, -1)[jnp.arange(len(logits)), batch.members]

    def logits(self, params: Params, batch: Batch) -> Array:
        """Return the `[B, C]` class logits, without the plugins' `adjust` hooks."""
        return self.classify(params, self.hidden(params, batch), batch)

    def adjusted_logits(self, params: Params, batch: Batch, key: Array | None = None) -> Array:
        """Return the `[B, C]` logits to predict with, after each plugin's `adjust`."""
        hidden = self.hidden(params, batch, key)
        logits = self.classify(params, hidden, batch)
        for plugin in self.plugins:
            logits = plugin.adjust(self, params, hidden, logits)
        return logits


def mean_states(batch: Batch, states: Array, where: Array | bool = True) -> Array:
    """Average `[R, L, D]` hidden states over each example's tokens, and return `[B, D]`."""
    members = jax.nn.one_hot(jnp.where((batch.tokens.sequences > 0) & where, batch.owners, -1), len(batch.indices))
    totals = jnp.einsum("rlb,rld->bd", members, states, precision="highest")
    return totals / jnp.maximum(members.sum(axis=(0, 1)), 1)[:, None]


def pooled_states(batch: Batch, states: Array, modes: tuple[str, ...]) -> Array:
    """Pool `[R, L, D]` hidden states for each example, and concatenate the results of all `modes`.

    A mode is "cls" (the first token), "mean" or "max".
    """

    def pooled(mode: str) -> Array:
        if mode != "max":
            return mean_states(batch, states, mode == "mean" or jnp.asarray(batch.tokens.positions) == 0)
        owners = jnp.where(batch.tokens.sequences > 0, batch.owners, -1).ravel()
        return jax.ops.segment_max(states.reshape(len(owners), -1), owners, len(batch.indices))

    return jnp.concatenate(list(map(pooled, modes)), axis=1)
