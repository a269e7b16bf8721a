"""What a transformer is built from, and what it reads."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
from jax import Array

Precision: TypeAlias = Literal["float32", "bfloat16"]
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
    tied_decoder: bool = True


class Tokens(NamedTuple):
    """R rows of L tokens. A row may hold several sequences, which cannot see each other."""

    ids: AnyArray
    """`[R, L]` rows of the embedding table."""
    types: AnyArray
    """`[R, L]` BERT's segment type: 1 after a separator."""
    positions: AnyArray
    """`[R, L]` place within the sequence, from 0."""
    sequences: AnyArray
    """`[R, L]` the sequence's number, from 1; 0 is padding. Dropout depends on it."""
    reads: AnyArray
    """`[R, Q]` the columns whose output is wanted: usually the masks."""
