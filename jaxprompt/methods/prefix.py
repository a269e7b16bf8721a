"""Prefix tuning (Li and Liang 2021): trained keys and values in every layer."""

from dataclasses import dataclass

from numpy.random import Generator

from jaxprompt.engine.network import PREFIXES
from jaxprompt.functional import mlp_prefixes
from jaxprompt.methods.core.layers import layer, new_layers, without
from jaxprompt.methods.core.protocols import ModelLike
from jaxprompt.methods.soft_prompts import TrainedPrompt
from jaxprompt.models import Params

_ENCODER = "prefix_mlp"


@dataclass(frozen=True)
class Prefix(TrainedPrompt):
    """Prefix tuning, which prepends trained keys and values to the attention of every layer."""

    name = "prefix"
    writes = True

    learning_rate: float = 5e-4
    length: int = 5
    """The number of prefix positions."""
    hidden_width: int = 512
    """The hidden width of the MLP that produces the prefixes during training."""

    @property
    def slots(self) -> set[str]:
        return {"attention prefix"}

    def initial_params(self, model: ModelLike, random: Generator) -> Params:
        config = model.source.config
        shapes = {
            "inner": (self.hidden_width, config.key_width),
            "outer": (2 * config.depth * config.key_width, self.hidden_width),
        }
        return new_layers(_ENCODER, shapes, random) | {
            f"{_ENCODER}.embeddings": random.normal(size=(self.length, config.key_width))
        }

    def derive(self, params: Params) -> Params:
        if f"{_ENCODER}.embeddings" not in params:
            return params
        inner, outer = layer(params, _ENCODER, "inner"), layer(params, _ENCODER, "outer")
        return params | {PREFIXES: mlp_prefixes(params[f"{_ENCODER}.embeddings"], inner, outer)}

    def finish(self, trained_params: Params) -> Params:
        return without(_ENCODER, self.derive(trained_params))
