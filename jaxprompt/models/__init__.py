"""Pretrained transformers (backbones) in Flax NNX, and functions that load them from Hugging Face checkpoints."""

import os
from collections.abc import Callable
from typing import Any

from jax import Array

from jaxprompt.models.checkpoint import Backbone, read_backbone
from jaxprompt.models.config import AnyArray, Config, ModelInputs, Params, Precision, Tokens
from jaxprompt.models.source import Source, locate
from jaxprompt.models.transformer import Transformer, assemble, random_params

__all__ = [
    "AnyArray",
    "Backbone",
    "Config",
    "ModelInputs",
    "Params",
    "Precision",
    "Source",
    "Tokens",
    "Transformer",
    "load",
    "load_transformer",
    "locate",
    "random_params",
    "read_backbone",
]


def load_transformer(model: str | os.PathLike[str], *, lm_head: bool = True) -> Transformer:
    """Load a pretrained language model as a Flax NNX module.

    Args:
        model: a Hugging Face name, or a folder with safetensors weights.
        lm_head: whether to load the head that predicts words. Without it, call the model with `hidden=True`.

    Returns:
        A `Transformer`, which `nnx.split`, `nnx.Optimizer`, `nnx.grad` and `jax.pmap` accept.

    Example:
        `load_transformer(name)(prompts.encode(name, "{text} It was {mask}.", ["a fun ride"]))`
    """
    backbone = read_backbone(locate(model), lm_head)
    return assemble(backbone.config, backbone.params)


def load(model: str | os.PathLike[str], *, precision: Precision = "float32") -> tuple[Callable[..., Array], Params]:
    """Load a pretrained language model as a pure function and a flat dictionary of its weights.

    Args:
        model: a Hugging Face name, or a folder with safetensors weights.
        precision: the dtype of the matrix products, "float32" or "bfloat16".

    Returns:
        `(apply, params)`. `apply(params, inputs, ...)` takes the same arguments as a call of `Transformer`.

    Example:
        `apply, params = load(name)`, and then `apply(params, prompts.encode(name, template, texts))`
    """
    backbone = read_backbone(locate(model))
    config = backbone.config

    def apply(params: Params, inputs: ModelInputs, **options: Any) -> Array:
        return assemble(config, params)(inputs, precision=precision, **options)

    return apply, backbone.params
