"""Flax NNX backbones, and the reading and writing of Hugging Face checkpoints."""

import os
from collections.abc import Callable

from jax import Array

from jaxprompt.models.checkpoint import Backbone, read_backbone
from jaxprompt.models.config import AnyArray, Config, Params, Precision, Tokens
from jaxprompt.models.source import Source, locate
from jaxprompt.models.transformer import assemble, random_params, token_noise

__all__ = [
    "AnyArray",
    "Backbone",
    "Config",
    "Params",
    "Precision",
    "Source",
    "Tokens",
    "load",
    "locate",
    "random_params",
    "read_backbone",
]


def load(model: str | os.PathLike[str], *, precision: Precision = "float32") -> tuple[Callable[..., Array], Params]:
    """A language model as a pure function and a flat dictionary of its weights.

    `apply(params, tokens, *, word_ids=None, dropout_key=None, hidden=False)` takes the output of
    `jaxprompt.prompts.encode` and returns `[B, masks, V]` logits: for `word_ids` alone if they are given, or with
    `hidden=True` the last hidden states `[B, masks, D]`. Dropout is on when there is a key.
    """
    backbone = read_backbone(locate(model))
    config = backbone.config

    def apply(
        params: Params,
        tokens: Tokens,
        *,
        word_ids: AnyArray | None = None,
        dropout_key: Array | None = None,
        hidden: bool = False,
    ) -> Array:
        if tokens.ids.ndim == 1:  # one row, as under `vmap`
            rows = Tokens(*(part[None] for part in tokens))
            return apply(params, rows, word_ids=word_ids, dropout_key=dropout_key, hidden=hidden)[0]
        transformer = assemble(config, params)
        noise = None if dropout_key is None else token_noise(dropout_key, tokens)
        x = transformer.embeddings(tokens, noise)
        for index in range(config.depth):
            x = transformer.layer(index, x, tokens, precision, noise, outputs_only=True)
        return x if hidden else transformer.word_logits(x, word_ids, precision)

    return apply, backbone.params
