"""Methods that give each of the template's own tokens a trained embedding."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.random import Generator

from jaxprompt.engine.network import OFFSETS, SOFT_VECTORS, Network
from jaxprompt.engine.objective import Labelled, Objective, Term, Visit
from jaxprompt.functional import fluency_loss
from jaxprompt.methods.heads import CLASS_VECTORS
from jaxprompt.methods.memory import LabelledRows
from jaxprompt.methods.soft_prompts import SOFT_SLOT, TrainedPrompt, soft_count
from jaxprompt.models import Params
from jaxprompt.prompts.packing import Batch
from jaxprompt.prompts.template import Soft, Template
from jaxprompt.prompts.tokenizer import Tokenizer

if TYPE_CHECKING:
    from jaxprompt.methods.learner import Learner

_MASKED_SHARE = 0.1
_MOST_MASKED = 8


@dataclass(frozen=True)
class _TrainedTemplate(TrainedPrompt):
    def soften(self, template: Template, tokenizer: Tokenizer) -> Template:
        self.require(not template.soft, "the template's own words are trained, so it cannot have {soft}")
        literals = {piece: tokenizer.encode_literal(piece) for piece in template.pieces if isinstance(piece, str)}
        self.require(any(literals.values()), "the template needs some words to train")
        pieces = (
            Soft(len(literals[piece]), origin=tuple(literals[piece])) if isinstance(piece, str) else piece
            for piece in template.pieces
        )
        return replace(template, pieces=tuple(pieces))

    def initial_params(self, learner: "Learner", random: Generator) -> Params:
        origins = [token for piece in learner.filler.template.soft for token in piece.origin]
        return {SOFT_VECTORS: learner.backbone.params["embeddings.words"][np.array(origins)]}


@dataclass(frozen=True)
class Offsets(_TrainedTemplate):
    """Qin and Eisner (2021): the template's own tokens are moved, at the embeddings and between the layers."""

    name = "offsets"
    needs_mask = needs_masked_model = True

    def initial_params(self, learner: "Learner", random: Generator) -> Params:
        config = learner.source.config
        offsets = np.zeros((max(config.depth - 1, 1), soft_count(learner), config.width))
        return super().initial_params(learner, random) | {OFFSETS: offsets}


@dataclass(frozen=True)
class Dart(_TrainedTemplate):
    """DART (Zhang et al. 2022): the label words are trained too."""

    name = "dart"
    needs_mask = needs_masked_model = needs_words = soft_verbalizer = True
    freezes_backbone = False

    learning_rate: float = 1e-4
    fluency: float = 0.0
    """The weight of the fluency loss; 0 leaves it out."""

    @property
    def slots(self) -> set[str]:
        return {SOFT_SLOT, "second loss"} if self.fluency else {SOFT_SLOT}

    @property
    def needs_vocabulary(self) -> bool:
        return bool(self.fluency)

    def shape_objective(self, learner: "Learner", data: LabelledRows, objective: Objective) -> Objective:
        if not self.fluency:
            return objective
        return objective.plus(Term(_Fluency(self.fluency), partial(draw_masked_texts, learner, data)))


def draw_masked_texts(learner: "Learner", data: LabelledRows, visits: Sequence[Visit]) -> Labelled:
    """Prompts with a random class at the mask and some of the text masked.

    A target row says whether that class is right, then lists the masked tokens, padded with -1.
    """
    filler, mask, examples = learner.filler, learner.tokenizer.mask, []
    targets = np.full((len(visits), 1 + _MOST_MASKED), -1)
    fitted = filler.fit([data.rows[visit.example] for visit in visits], learner.passes)
    for visit, random, (fields, _), target in zip(
        visits, learner.visit_randoms(visits, stream=2), fitted, targets, strict=True
    ):
        label = int(random.integers(len(learner.task.classes)))
        places = [(field, at) for field in fields for at in range(len(field))]
        count = min(max(1, round(_MASKED_SHARE * len(places))), _MOST_MASKED, len(places))
        target[0] = label == data.labels[visit.example]
        for nth, chosen in enumerate(np.sort(random.choice(len(places), count, replace=False)), 1):
            field, at = places[chosen]
            target[nth], field[at] = field[at], mask
        prompt = filler.fill(fields, [[-1 - soft_count(learner) - label]] * filler.template.masks)
        reads = [at for at, token in enumerate(prompt.ids) if token == mask]
        examples.append((prompt._replace(reads=reads + [0] * (_MOST_MASKED - count)),))
    return Labelled(examples, targets)


@dataclass(frozen=True)
class _Fluency:
    weight: float

    def __call__(self, network: Network, params: Params, batch: Batch, targets: Array, key: Array) -> Array:
        # A class's vector serves as its word's input embedding too.
        params = params | {SOFT_VECTORS: jnp.concatenate([params[SOFT_VECTORS], params[CLASS_VECTORS]])}
        logits = network.encoder(params).word_logits(network.read(params, batch, key), None, network.precision)
        return self.weight * fluency_loss(logits, targets[:, 1:], targets[:, 0]).mean(
            where=jnp.asarray(batch.indices) >= 0
        )
