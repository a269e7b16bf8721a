"""Methods that give each literal token of the template a trained embedding."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.random import Generator

from jaxprompt.engine.network import OFFSETS, SOFT_VECTORS, Network
from jaxprompt.engine.training.objective import Labelled, Objective, Term, Visit
from jaxprompt.functional import fluency_loss
from jaxprompt.methods.core.heads import CLASS_VECTORS
from jaxprompt.methods.core.memory import LabelledRows
from jaxprompt.methods.core.protocols import ModelLike
from jaxprompt.methods.soft_prompts import SOFT_SLOT, TrainedPrompt, soft_count
from jaxprompt.models import Params
from jaxprompt.prompts.packing import Batch
from jaxprompt.prompts.template import Soft, Template
from jaxprompt.prompts.tokenizer import Tokenizer

_MASKED_SHARE = 0.1
_MOST_MASKED = 8


@dataclass(frozen=True)
class _TrainedTemplate(TrainedPrompt):
    """The base class of components that turn the template's literal text into trained tokens."""

    def soften(self, template: Template, tokenizer: Tokenizer) -> Template:
        self.require(
            not template.soft, "the template's words are trained, so it cannot have {soft}. Remove each {soft}"
        )
        literals = {piece: tokenizer.encode_literal(piece) for piece in template.pieces if isinstance(piece, str)}
        self.require(any(literals.values()), "the template needs some words to train, besides its fields and {mask}")
        pieces = (
            Soft(len(literals[piece]), origin=tuple(literals[piece])) if isinstance(piece, str) else piece
            for piece in template.pieces
        )
        return replace(template, pieces=tuple(pieces))

    def initial_params(self, model: ModelLike, random: Generator) -> Params:
        origins = [token for piece in model.template_encoder.template.soft for token in piece.origin]
        return {SOFT_VECTORS: model.backbone.params["embeddings.words"][np.array(origins)]}


@dataclass(frozen=True)
class Offsets(_TrainedTemplate):
    """Qin and Eisner (2021): train the template tokens' embeddings, and offsets to their states between layers."""

    name = "offsets"
    needs_mask = needs_masked_model = True

    def initial_params(self, model: ModelLike, random: Generator) -> Params:
        config = model.source.config
        offsets = np.zeros((max(config.depth - 1, 1), soft_count(model), config.width))
        return super().initial_params(model, random) | {OFFSETS: offsets}


@dataclass(frozen=True)
class Dart(_TrainedTemplate):
    """DART (Zhang et al. 2022), which trains the embeddings of the template's tokens and of the label words."""

    name = "dart"
    needs_mask = needs_masked_model = needs_words = soft_verbalizer = True
    freezes_backbone = False

    learning_rate: float = 1e-4
    fluency: float = 0.0
    """The weight of the fluency loss. With 0, that loss is not computed."""

    @property
    def slots(self) -> set[str]:
        return {SOFT_SLOT, "second loss"} if self.fluency else {SOFT_SLOT}

    @property
    def needs_vocabulary(self) -> bool:
        return bool(self.fluency)

    def shape_objective(self, model: ModelLike, data: LabelledRows, objective: Objective) -> Objective:
        if not self.fluency:
            return objective
        return objective.plus(Term(_Fluency(self.fluency), partial(draw_masked_texts, model, data), "fluency"))


def draw_masked_texts(model: ModelLike, data: LabelledRows, visits: Sequence[Visit]) -> Labelled:
    """Return prompts for the fluency loss, with a random class at the mask and some tokens of the text masked.

    Each row of targets starts with 1 if that class is correct and 0 if not. The ids of the masked tokens follow, padded
    with -1.
    """
    template_encoder, mask, examples = model.template_encoder, model.tokenizer.mask, []
    targets = np.full((len(visits), 1 + _MOST_MASKED), -1)
    fitted = template_encoder.fit([data.rows[visit.example] for visit in visits], model.passes)
    for visit, random, (fields, _), target in zip(
        visits, model.visit_randoms(visits, stream=2), fitted, targets, strict=True
    ):
        label = int(random.integers(len(model.task.classes)))
        places = [(field, at) for field in fields for at in range(len(field))]
        count = min(max(1, round(_MASKED_SHARE * len(places))), _MOST_MASKED, len(places))
        target[0] = label == data.labels[visit.example]
        for nth, chosen in enumerate(np.sort(random.choice(len(places), count, replace=False)), 1):
            field, at = places[chosen]
            target[nth], field[at] = field[at], mask
        prompt = template_encoder.fill(fields, [[-1 - soft_count(model) - label]] * template_encoder.template.masks)
        output_positions = [at for at, token in enumerate(prompt.ids) if token == mask]
        examples.append((prompt._replace(output_positions=output_positions + [0] * (_MOST_MASKED - count)),))
    return Labelled(examples, targets)


@dataclass(frozen=True)
class _Fluency:
    """DART's weighted fluency loss, on a batch from `draw_masked_texts`."""

    weight: float

    def __call__(self, network: Network, params: Params, batch: Batch, targets: Array, key: Array) -> Array:
        # A class's vector serves as its word's input embedding too.
        params = params | {SOFT_VECTORS: jnp.concatenate([params[SOFT_VECTORS], params[CLASS_VECTORS]])}
        logits = network.transformer(params).word_logits(network.read(params, batch, key), None, network.precision)
        return self.weight * fluency_loss(logits, targets[:, 1:], targets[:, 0]).mean(
            where=jnp.asarray(batch.indices) >= 0
        )
