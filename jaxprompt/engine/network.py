"""The function that training and prediction both compile: from a packed batch to class logits."""

from dataclasses import dataclass
from typing import Protocol

from jax import Array

from jaxprompt.models import Config, Params, Precision
from jaxprompt.models.blocks import at_reads
from jaxprompt.models.encoder import Encoder, assemble, token_noise
from jaxprompt.prompts.packing import Batch

WORD_IDS = "head.word_ids"
"""The entry of the parameters that lists the vocabulary rows a head reads."""
CACHED_STATES = "cached_states"
"""The entry of the parameters that holds the frozen layers' output, one row per token."""


class Head(Protocol):
    """Turns hidden states into class logits. It is hashable, and keeps its arrays among the parameters."""

    @property
    def needs_vocabulary(self) -> bool:
        """Whether it reads every vocabulary row, and not only those of `WORD_IDS`."""

    def __call__(self, encoder: Encoder, params: Params, hidden: Array, precision: Precision) -> Array:
        """`[B, M, D]` to `[B, C]`."""


@dataclass(frozen=True)
class Network:
    """Everything that a compilation depends on, apart from shapes."""

    config: Config
    head: Head
    precision: Precision = "float32"
    quiet_layers: int | None = None
    """The embeddings and this many layers run without dropout."""
    cached: bool = False
    """The quiet layers have run already, and token ids are rows of `CACHED_STATES`."""
    reads_only: bool = True
    """The last layer computes only the tokens that are read."""

    def lower_states(self, params: Params, batch: Batch) -> Array:
        """`[R, L, D]` the output of the quiet layers."""
        if self.cached:
            return params[CACHED_STATES][batch.tokens.ids]
        encoder = assemble(self.config, params)
        x = encoder.embeddings(batch.tokens, None)
        return encoder.transform(x, batch.tokens, range(self.quiet_layers or 0), self.precision)

    def hidden(self, params: Params, batch: Batch, key: Array | None = None) -> Array:
        """`[B, M, D]` the last hidden states at each example's reads. Dropout is on when there is a key."""
        encoder, tokens = assemble(self.config, params), batch.tokens
        noise = None if key is None else token_noise(key, tokens)
        x = encoder.embeddings(tokens, noise) if self.quiet_layers is None else self.lower_states(params, batch)
        layers = range(self.quiet_layers or 0, self.config.depth)
        x = encoder.transform(x, tokens, layers, self.precision, noise, self.reads_only)
        if not (self.reads_only and layers):
            x = at_reads(x, tokens)
        return x.reshape(-1, x.shape[-1])[batch.slots]

    def logits(self, params: Params, batch: Batch, key: Array | None = None) -> Array:
        """`[B, C]`."""
        return self.head(assemble(self.config, params), params, self.hidden(params, batch, key), self.precision)
