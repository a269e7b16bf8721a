"""The configuration of a transformer, and the types of its inputs."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from jax import Array

type Precision = Literal["float32", "bfloat16"]
type PredictionPrecision = Precision | Literal["int8"]
type AnyArray = Array | np.ndarray
type Params = dict[str, Any]
"""A flat dictionary of arrays with dotted names, such as `layers.3.attention.query.weight`."""


@dataclass(frozen=True)
class Config:
    """The architecture of a transformer. The defaults are those of roberta-base."""

    vocabulary: int = 50265
    width: int = 768
    depth: int = 12
    heads: int = 12
    mlp_width: int = 3072
    max_length: int = 512
    position_offset: int = 2
    token_types: int = 1
    epsilon: float = 1e-5
    activation: str = "gelu"
    head_activation: str = "gelu"
    dropout: float = 0.1
    attention_dropout: float = 0.1
    attention_output_dropout: float = 0.1
    mlm_head: bool = True
    """Whether the model has its language-model head, be it masked or generative."""
    tied_decoder: bool = True
    kind: Literal["masked", "causal", "encoder-decoder"] = "masked"
    encoder_depth: int = 0
    """The number of encoder layers in an encoder-decoder model. They are included in `depth`."""
    pre_norm: bool = False
    rms_norm: bool = False
    norm_bias: bool = True
    normed_embeddings: bool = False
    """Whether a pre-norm model normalises its embeddings, in place of the norm before the first attention."""
    gated: bool = False
    bias: bool = True
    key_bias: bool = True
    key_heads: int | None = None
    head_width: int | None = None
    scale: float | None = None
    """The factor applied to attention scores. If it is None, the factor is `head_size**-0.5`."""
    embedding_scale: float = 1.0
    output_scale: float = 1.0
    positions: Literal["learned", "rotary", "buckets", "disentangled"] = "learned"
    rotary_base: float = 10_000.0
    window: int = 0
    """The number of tokens that a local layer attends to on each side. It is 0 if there are no local layers."""
    global_every: int = 1
    local_rotary_base: float = 10_000.0
    relative_buckets: int = 0
    """The number of relative-position buckets. With learned positions, a nonzero number adds T5's bias as well."""
    relative_distance: int = 0
    relative_norm: bool = False
    position_projections: bool = False
    """Whether disentangled attention has separate query and key matrices for positions."""
    fused_attention: Literal["cudnn", "xla"] | None = None
    """The fused kernel, if any, to use for bfloat16 attention that has no dropout and no position bias."""

    @property
    def head_size(self) -> int:
        return self.head_width or self.width // self.heads

    @property
    def key_width(self) -> int:
        return (self.key_heads or self.heads) * self.head_size

    @property
    def score_scale(self) -> float:
        return self.scale or self.head_size**-0.5

    @property
    def relative_span(self) -> int:
        return self.relative_buckets or self.relative_distance

    def is_local(self, layer: int) -> bool:
        """Return whether the layer uses sliding-window attention."""
        return self.window > 0 and layer % self.global_every > 0

    def decodes(self, layer: int) -> bool:
        """Return whether the layer belongs to the decoder of an encoder-decoder model."""
        return self.kind == "encoder-decoder" and layer >= self.encoder_depth


ENCODED, TRUNK = 0, 1


class Tokens(NamedTuple):
    """A batch of R rows of L tokens. A row may hold several packed sequences, which cannot attend to each other."""

    ids: AnyArray
    """The `[R, L]` token ids, which index the embedding table."""
    types: AnyArray
    """The `[R, L]` token types. In a masked model these are BERT's segment ids, which are 1 after a separator.

    In a generative model, `ENCODED` marks the encoder's input and `TRUNK` marks ordinary causal tokens. Types from 2 up
    each mark one candidate answer, which attends to the trunk and to its own earlier tokens, but not to other answers.
    """
    positions: AnyArray
    """The `[R, L]` position of each token within its sequence, counted from 0."""
    sequences: AnyArray
    """The `[R, L]` number of each token's sequence, counted from 1, with 0 for padding. Dropout depends on it."""
    output_positions: AnyArray
    """The `[R, Q]` columns whose output is needed, usually the masks. Decoder layers run on these columns only."""


class ModelInputs(NamedTuple):
    """The input of `Transformer`: the arrays of `Tokens` with one example in each row, and `outputs`."""

    ids: AnyArray
    types: AnyArray
    positions: AnyArray
    sequences: AnyArray
    output_positions: AnyArray
    outputs: AnyArray
    """The `[R, M]` indices of the entries of `output_positions` to return.

    The other entries are decoder tokens that must be computed but are not returned.
    """

    @property
    def tokens(self) -> Tokens:
        return Tokens(*self[:-1])
