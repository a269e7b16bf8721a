"""What a transformer is built from, and what it reads."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
from jax import Array

Precision: TypeAlias = Literal["float32", "bfloat16"]
PredictionPrecision: TypeAlias = Precision | Literal["int8"]
AnyArray: TypeAlias = Array | np.ndarray
Params: TypeAlias = dict[str, Any]
"""Arrays by dotted name, such as `layers.3.attention.query.weight`."""


@dataclass(frozen=True)
class Config:
    """A backbone's shape. The defaults are roberta-base's."""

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
    """Whether it has its language-model head, of whichever kind."""
    tied_decoder: bool = True
    kind: Literal["masked", "causal", "encoder-decoder"] = "masked"
    encoder_depth: int = 0
    """Of an encoder-decoder: how many of `depth`'s layers are the encoder's."""
    pre_norm: bool = False
    rms_norm: bool = False
    norm_bias: bool = True
    normed_embeddings: bool = False
    """In a pre-norm model: the embeddings are normed, and the first layer's attention has no norm of its own."""
    gated: bool = False
    bias: bool = True
    key_bias: bool = True
    key_heads: int | None = None
    head_width: int | None = None
    scale: float | None = None
    """Of the attention scores, if not the usual one."""
    embedding_scale: float = 1.0
    output_scale: float = 1.0
    positions: Literal["learned", "rotary", "buckets", "disentangled"] = "learned"
    rotary_base: float = 10_000.0
    window: int = 0
    """How far attention reaches on either side, in a local layer. 0 if there are none."""
    global_every: int = 1
    local_rotary_base: float = 10_000.0
    relative_buckets: int = 0
    """With learned positions too, these add T5's bias."""
    relative_distance: int = 0
    relative_norm: bool = False
    position_projections: bool = False
    """Disentangled attention projects positions with matrices of their own."""
    fused_attention: Literal["cudnn", "xla"] | None = None
    """The kernel for bfloat16 attention that has no dropout and no position bias."""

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
        return self.window > 0 and layer % self.global_every > 0

    def decodes(self, layer: int) -> bool:
        """Whether that layer is in an encoder-decoder's decoder."""
        return self.kind == "encoder-decoder" and layer >= self.encoder_depth


ENCODED, TRUNK = 0, 1


class Tokens(NamedTuple):
    """R rows of L tokens. A row may hold several sequences, which cannot see each other."""

    ids: AnyArray
    """`[R, L]` rows of the embedding table."""
    types: AnyArray
    """`[R, L]` BERT's segment type: 1 after a separator.

    In a generative model: `ENCODED` for the encoder's input; `TRUNK` for tokens that see only earlier ones; and from 2,
    one number for each answer that continues the trunk, and sees no other answer.
    """
    positions: AnyArray
    """`[R, L]` place within the sequence, from 0."""
    sequences: AnyArray
    """`[R, L]` the sequence's number, from 1; 0 is padding. Dropout depends on it."""
    output_positions: AnyArray
    """`[R, Q]` the columns whose output is wanted: usually the masks. A decoder runs on these alone."""


class ModelInputs(NamedTuple):
    """What `Transformer` is called with: the arrays of `Tokens`, with one example in each row, and one array more."""

    ids: AnyArray
    types: AnyArray
    positions: AnyArray
    sequences: AnyArray
    output_positions: AnyArray
    outputs: AnyArray
    """`[R, M]` the entries of `output_positions` to return.

    The rest are decoder tokens that only have to be computed.
    """

    @property
    def tokens(self) -> Tokens:
        return Tokens(*self[:-1])
