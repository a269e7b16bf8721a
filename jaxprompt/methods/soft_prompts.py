"""Methods that train soft tokens in the input: prompt tuning, P-tuning and WARP."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from numpy.random import Generator

from jaxprompt.engine.network import SOFT_VECTORS
from jaxprompt.functional import lstm_prompt
from jaxprompt.methods.core.component import Component
from jaxprompt.methods.core.layers import layer, new_layers, without
from jaxprompt.methods.core.protocols import ModelLike
from jaxprompt.models import Params
from jaxprompt.prompts.template import Field, Piece, Soft, Template
from jaxprompt.prompts.tokenizer import Tokenizer

SOFT_SLOT = "trained tokens"
_COMMON_TOKENS = 5000
_ENCODER = "p_tuning"
_LSTM = [(f"forward{level}", f"backward{level}") for level in range(2)]


@dataclass(frozen=True)
class TrainedPrompt(Component):
    """The base class of components that train prompt vectors. By default the backbone stays frozen."""

    freezes_backbone = True

    learning_rate: float = 1e-3
    """The learning rate of the prompt. If the backbone is tuned too, it keeps its own rate."""

    @property
    def slots(self) -> set[str]:
        return {SOFT_SLOT}

    @property
    def changes_input(self) -> bool:
        return True

    @property
    def prompt_rate(self) -> float:
        return self.learning_rate


@dataclass(frozen=True)
class SoftPrompt(TrainedPrompt):
    """Prompt tuning (Lester, Al-Rfou and Constant 2021), which puts trained tokens before the prompt."""

    name = "soft-prompt"
    writes = True

    learning_rate: float = 1e-2
    length: int = 10
    """The number of trained tokens. It is ignored if the template already has `{soft}` tokens."""
    start: Literal["vocabulary", "words", "random"] = "vocabulary"
    """How the trained tokens are initialised.

    "vocabulary" copies the embeddings of random common tokens, "words" copies those of the label words first and then
    of common tokens, and "random" draws uniform noise.
    """

    def soften(self, template: Template, tokenizer: Tokenizer) -> Template:
        return (
            template if template.soft else replace(template, pieces=(Soft(self.length, leads=True), *template.pieces))
        )

    def initial_params(self, model: ModelLike, random: Generator) -> Params:
        count, table = soft_count(model), model.backbone.params["embeddings.words"]
        if self.start == "random":
            return {SOFT_VECTORS: random.uniform(-0.5, 0.5, (count, table.shape[1]))}
        words = [token for word in model.answers for token in word[0]] if self.start == "words" else []
        common = [token for token in range(min(_COMMON_TOKENS, len(table))) if token not in model.tokenizer.spelled]
        return {SOFT_VECTORS: table[np.array([*words, *random.choice(common, count)][:count])]}


@dataclass(frozen=True)
class Warp(TrainedPrompt):
    """WARP (Hambardzumyan, Khachatrian and May 2021): trained tokens around the texts, and a trained verbalizer."""

    name = "warp"
    needs_mask = needs_masked_model = soft_verbalizer = True

    length: int = 10
    """The number of trained tokens. It is ignored if the template already has `{soft}` tokens."""

    def soften(self, template: Template, tokenizer: Tokenizer) -> Template:
        return _surround(template, self.length)

    def initial_params(self, model: ModelLike, random: Generator) -> Params:
        return {
            SOFT_VECTORS: model.backbone.params["embeddings.words"][np.full(soft_count(model), model.tokenizer.mask)]
        }


@dataclass(frozen=True)
class PTuning(TrainedPrompt):
    """P-tuning (Liu et al. 2021): trained tokens anywhere in the template, produced by an LSTM."""

    name = "p-tuning"
    needs_masked_model = True

    length: int = 6
    """The number of trained tokens. It is ignored if the template already has `{soft}` tokens."""

    def soften(self, template: Template, tokenizer: Tokenizer) -> Template:
        return _surround(template, self.length)

    def initial_params(self, model: ModelLike, random: Generator) -> Params:
        width = model.source.config.width
        shapes = {name: (2 * width, width + width // 2) for pair in _LSTM for name in pair}
        layers = new_layers(_ENCODER, shapes | {"inner": (width, width), "outer": (width, width)}, random)
        return layers | {f"{_ENCODER}.embeddings": random.normal(size=(soft_count(model), width))}

    def derive(self, params: Params) -> Params:
        if f"{_ENCODER}.embeddings" not in params:
            return params
        lstm = [(layer(params, _ENCODER, forward), layer(params, _ENCODER, backward)) for forward, backward in _LSTM]
        inner, outer = layer(params, _ENCODER, "inner"), layer(params, _ENCODER, "outer")
        return params | {SOFT_VECTORS: lstm_prompt(params[f"{_ENCODER}.embeddings"], lstm, inner, outer)}

    def finish(self, trained_params: Params) -> Params:
        return without(_ENCODER, self.derive(trained_params))


def soft_count(model: ModelLike) -> int:
    """Return the number of trained tokens in the model's template."""
    return sum(piece.count for piece in model.template_encoder.template.soft)


def _surround(template: Template, count: int) -> Template:
    """Return the template with `count` trained tokens, divided evenly among the start of each field and the end.

    A template that already has `{soft}` tokens is returned unchanged.
    """
    if template.soft:
        return template
    gaps = sum(isinstance(piece, Field) for piece in template.pieces) + 1
    shares = (Soft(len(share)) for share in np.array_split(range(count), gaps))
    pieces: list[Piece] = []
    for piece in template.pieces:
        pieces += [next(shares), piece] if isinstance(piece, Field) else [piece]
    return replace(template, pieces=(*pieces, next(shares)))
