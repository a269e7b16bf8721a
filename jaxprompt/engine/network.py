"""The function that training and prediction both compile: from a packed batch to class logits."""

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

# Entries of the parameters that the engine knows by name.
WORD_IDS = "head.word_ids"
"""The vocabulary rows that a head reads."""
SOFT_VECTORS = "prompt.vectors"
"""`[P, D]` the embeddings of token ids -1, -2 and so on."""
OFFSETS = "prompt.offsets"
"""`[layers - 1, P, D]` what is added to those tokens' states between the layers."""
PREFIXES = "prompt.prefixes"
"""`[layers, 2, P, D]` extra keys and values."""
CACHED_STATES = "cached_states"
"""The frozen layers' output, one row per token."""


class Head(Protocol):
    """Turns hidden states into class logits. It is hashable, and keeps its arrays among the parameters."""

    @property
    def needs_vocabulary(self) -> bool:
        """Whether it reads every vocabulary row, and not only those of `WORD_IDS`."""

    @property
    def uses_mlm(self) -> bool: ...

    def __call__(self, transformer: Transformer, params: Params, hidden: Array, precision: Precision) -> Array:
        """`[B, M, D]` to `[B, C]`."""


class Injection(NamedTuple):
    """A batch in which some tokens' embeddings, after the norm and dropout, are replaced."""

    batch: Batch
    where: Array
    vectors: Array


class PrefillState(NamedTuple):
    """What the tokens that continue a prompt need from it. Each row has one prompt."""

    last: Array
    """`[R, 1, D]` the hidden state that predicts the first of them."""
    caches: list[KVCache]
    visible: Array
    """`[R, L]` which of the decoder's places they see."""
    encoded: Array
    """`[R, 1, L]` which of the encoder's."""
    position: Array
    """`[R, 1]` that of the first of them."""


class Plugin:
    """The part of a method that runs on the device. It is hashable, and each hook does nothing by default."""

    @property
    def changes_input(self) -> bool:
        """Whether training may change what the frozen layers compute, so that they cannot run just once."""
        return type(self).derive is not Plugin.derive or type(self).inject is not Plugin.inject

    @property
    def needs_vocabulary(self) -> bool:
        """Whether its loss reads every vocabulary row."""
        return False

    def derive(self, params: Params) -> Params:
        """Add or replace entries with values that are computed from others."""
        return params

    def inject(self, network: "Network", params: Params, batch: Batch, training: bool) -> Injection | None:
        return None

    def weigh(
        self, network: "Network", params: Params, batch: Batch, hidden: Array, labels: Array, losses: Array
    ) -> Array:
        """Change the `[B]` classification losses."""
        return losses

    def adjust(self, network: "Network", params: Params, hidden: Array, logits: Array) -> Array:
        """Change the `[B, C]` logits of a prediction. Training and dev do not see this."""
        return logits


@dataclass(frozen=True)
class Network:
    """Everything that a compilation depends on, apart from shapes."""

    config: Config
    head: Head
    precision: Precision = "float32"
    plugins: tuple[Plugin, ...] = ()
    placement: Placement = field(default_factory=Placement)
    layers_without_dropout: int | None = None
    """The embeddings and this many layers run without dropout."""
    cached: bool = False
    """The quiet layers have run already, and token ids are rows of `CACHED_STATES`."""
    outputs_only: bool = True
    """The last layer computes only the tokens that are read."""
    members: int = 1
    """The head has this many sets of classes, and each example's `Prompt.member` picks one."""

    def transformer(self, params: Params) -> Transformer:
        return assemble(self.config, params)

    def derived(self, params: Params) -> Params:
        """`params` with what the plugins compute from them. Each call that runs the model starts with this."""
        for plugin in self.plugins:
            params = plugin.derive(params)
        return params

    def states(self, params: Params, batch: Batch) -> Array:
        """`[R, L, D]` the output of the quiet layers, or of all layers if none is quiet."""
        return self.every_state(params, batch)[-1]

    def every_state(self, params: Params, batch: Batch) -> list[Array]:
        """The embeddings, and then the output of each layer up to `states`."""
        params = self.derived(params)
        found = [self.placement.by_rows(self.transformer(params).embeddings(batch.tokens, None))]
        for index in range(self.config.depth if self.layers_without_dropout is None else self.layers_without_dropout):
            found.append(self._layer(params, index, found[-1], batch.tokens, None, outputs_only=False))
        return found

    def keys_and_values(self, params: Params, batch: Batch) -> Array:
        """`[layers, 2, L, K]` what later tokens of a causal model need from those of the batch's first row."""
        params = self.derived(params)
        transformer, found = self.transformer(params), []
        x = self.placement.by_rows(transformer.embeddings(batch.tokens, None, params.get(SOFT_VECTORS)))
        for index, block in enumerate(transformer.layers):
            found.append(block.keys_and_values(x, batch.tokens, self.precision)[:, 0])
            x = self._layer(params, index, x, batch.tokens, None, outputs_only=False)
        return jnp.stack(found)

    def begin(self, params: Params, batch: Batch, spare: int) -> PrefillState:
        """Read each row's prompt, and leave room to write `spare` more tokens."""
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
        """`[B, M, D]` the last hidden states at each example's reads. Dropout is on when there is a key."""
        return self.by_example(self._read_rows(params, batch, key, injection), batch)

    def by_example(self, x: Array, batch: Batch) -> Array:
        """`[R, Q, D]` to `[B, M, D]`. Every device gets every example, so a loss that compares them sees them all."""
        return self.placement.everywhere(x).reshape(-1, x.shape[-1])[batch.slots]

    def text_log_probs(self, params: Params, batch: Batch, key: Array | None = None) -> Array:
        """`[B, 2]` the summed log-probability of each example's `Prompt.scored` tokens, and their number."""
        logits = self.transformer(self.derived(params)).word_logits(
            self._read_rows(params, batch, key), None, self.precision
        )
        both = jnp.stack([token_log_probs(logits, batch.targets), jnp.asarray(batch.targets) >= 0], axis=-1)
        return jnp.zeros((len(batch.indices), 2)).at[at_outputs(batch.owners, batch.tokens)].add(both)

    def _read_rows(self, params: Params, batch: Batch, key: Array | None, injection: Injection | None = None) -> Array:
        params = self.derived(params)
        transformer, tokens, depth, quiet = (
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
        for index in range(quiet if self.cached else 0, depth):
            if index and OFFSETS in params:
                x += jnp.where(
                    (tokens.ids < 0)[..., None], params[OFFSETS][index - 1][jnp.maximum(-1 - tokens.ids, 0)], 0
                )
            x = self._layer(params, index, x, tokens, None if index < quiet else noise, self.outputs_only)
        return at_outputs(x, tokens) if not self.outputs_only or (self.cached and quiet == depth) else x

    def _layer(
        self, params: Params, index: int, x: Array, tokens: Tokens, noise: Array | None, outputs_only: bool
    ) -> Array:
        def run(own: Params, x: Array) -> Array:
            prefixes = params.get(PREFIXES)
            return self.transformer(params | own).layer(index, x, tokens, self.precision, noise, outputs_only, prefixes)

        weights = {name: array for name, array in params.items() if name.startswith(f"layers.{index}.")}
        return self.placement.with_whole_weights(run, weights, x)

    def hidden(self, params: Params, batch: Batch, key: Array | None = None) -> Array:
        """`read`, with whatever a plugin injects."""
        injections = (plugin.inject(self, params, batch, key is not None) for plugin in self.plugins)
        injection = next(filter(None, injections), None)
        return self.read(params, injection.batch if injection else batch, key, injection)

    def classify(self, params: Params, hidden: Array, batch: Batch) -> Array:
        params = self.derived(params)
        logits = self.head(self.transformer(params), params, hidden, self.precision)
        if self.members == 1:
            return logits
        return logits.reshape(len(logits), self.members, -1)[jnp.arange(len(logits)), batch.members]

    def logits(self, params: Params, batch: Batch) -> Array:
        """`[B, C]` the model's own logits."""
        return self.classify(params, self.hidden(params, batch), batch)

    def adjusted_logits(self, params: Params, batch: Batch, key: Array | None = None) -> Array:
        """Return the `[B, C]` logits to predict with, after each plugin's `adjust`."""
        hidden = self.hidden(params, batch, key)
        logits = self.classify(params, hidden, batch)
        for plugin in self.plugins:
            logits = plugin.adjust(self, params, hidden, logits)
        return logits


def mean_states(batch: Batch, states: Array, where: Array | bool = True) -> Array:
    """`[R, L, D]` to each example's `[B, D]` mean."""
    members = jax.nn.one_hot(jnp.where((batch.tokens.sequences > 0) & where, batch.owners, -1), len(batch.indices))
    totals = jnp.einsum("rlb,rld->bd", members, states, precision="highest")
    return totals / jnp.maximum(members.sum(axis=(0, 1)), 1)[:, None]


def pooled_states(batch: Batch, states: Array, modes: tuple[str, ...]) -> Array:
    """`[R, L, D]` to each example's first token ("cls"), "mean" or "max", with the results of `modes` joined."""

    def pooled(mode: str) -> Array:
        if mode != "max":
            return mean_states(batch, states, mode == "mean" or jnp.asarray(batch.tokens.positions) == 0)
        owners = jnp.where(batch.tokens.sequences > 0, batch.owners, -1).ravel()
        return jax.ops.segment_max(states.reshape(len(owners), -1), owners, len(batch.indices))

    return jnp.concatenate(list(map(pooled, modes)), axis=1)
