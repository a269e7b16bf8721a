"""PET (Schick and Schütze 2021): prompted teachers label texts, and a student learns from them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.random import Generator
from scipy.special import softmax

from jaxprompt.engine.training.objective import Labelled, Objective, Term, TextLoss, Visit
from jaxprompt.methods.core.component import PROCEDURE_SLOT, Component
from jaxprompt.prompts.encoding import Row

if TYPE_CHECKING:
    from jaxprompt.predictors.prompt_model import PromptModel

_MASKED_SHARE = 0.15
_FIRST_SIZE = 10


@dataclass(frozen=True)
class Pet(Component):
    name = "pet"
    needs_mask = True
    needs_weights = False

    repeats: int = 1
    """Teachers for each template. The paper has 3."""
    temperature: float = 2.0
    mlm: float = 0.0
    """The weight of the teachers' masked-language-model loss on the unlabelled texts. The paper's is 1e-4."""
    generations: int = 1
    """More than 1 is iPET, in which the teachers label texts for one another."""
    growth: int = 5
    """How many times more rows each generation trains on."""
    share: float = 0.25
    """Of the other teachers, those that label for each one."""
    student_model: str | None = None
    """By default the teachers', if that is a masked model."""
    student_steps: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require(self.temperature > 0, "temperature must be above 0")
        self.require(self.share <= 1, "share must be at most 1")
        self.require(self.repeats <= 100 and self.generations <= 20, "repeats is at most 100, and generations 20")

    @property
    def slots(self) -> set[str]:
        return {PROCEDURE_SLOT}

    def quotas(self, counts: np.ndarray, generation: int, pool: int) -> np.ndarray:
        """How many texts of each class a generation adds to the labelled rows, which have these `counts`."""
        labelled = int(counts.sum())
        if labelled:
            return min(labelled * (self.growth**generation - 1), pool) * counts // labelled
        return np.full(len(counts), max(1, min(_FIRST_SIZE * self.growth ** (generation - 1), pool) // len(counts)))

    def labellers(self, own: int, teachers: int, random: Generator) -> np.ndarray:
        others = np.delete(np.arange(teachers), own) if teachers > 1 else np.array([own])
        return random.choice(others, max(1, round(self.share * len(others))), replace=False)

    def with_mlm(self, model: "PromptModel", pool: Sequence[Row], objective: Objective) -> Objective:
        def draw(visits: Sequence[Visit]) -> Labelled:
            randoms, examples = model.visit_randoms(visits, stream=3), []
            rows = [pool[int(random.integers(len(pool)))] for random in randoms]
            for random, (fields, _) in zip(randoms, model.template_encoder.fit(rows, model.passes), strict=True):
                tokens = sum(map(len, fields))
                hidden = random.permutation(tokens)[: max(1, round(_MASKED_SHARE * tokens))]
                examples.append((model.template_encoder.hiding(fields, set(hidden.tolist())),))
            return Labelled(examples, np.zeros(len(examples), int))

        return objective.plus(Term(TextLoss(self.mlm), draw)) if self.mlm else objective


def draw_pseudo_labelled(logits: np.ndarray, quotas: np.ndarray, random: Generator) -> tuple[np.ndarray, np.ndarray]:
    """Places in the pool, and their labels. A class that is never predicted takes its most probable texts."""
    shares, predicted, places = softmax(logits.astype(np.float64), axis=1), logits.argmax(axis=1), []
    for label, quota in enumerate(quotas):
        own = np.flatnonzero(predicted == label)
        if not len(own):
            places.append(np.resize(np.argsort(-shares[:, label], kind="stable"), quota))
            continue
        own = np.tile(own, max(1, -(-quota // len(own))))
        places.append(random.choice(own, quota, replace=False, p=shares[own, label] / shares[own, label].sum()))
    return np.concatenate(places), np.repeat(np.arange(len(quotas)), quotas)
