"""Calibrate Before Use (Zhao et al. 2021): divide out what the prompt predicts for an input that says nothing."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from jaxprompt import functional as F
from jaxprompt.methods.component import Component
from jaxprompt.prompts.encoding import Row

if TYPE_CHECKING:
    from jaxprompt.methods.scorer import Chosen, Scorer

CORRECTION_SLOT = "correction of the scores"
_CONTENT_FREE = ("N/A", "", "[MASK]")
_MOST_KEPT = 4096


@dataclass(frozen=True)
class Calibrate(Component):
    name = "calibrate"
    needs_mask = needs_words = True
    needs_labels = needs_weights = False

    @property
    def slots(self) -> set[str]:
        return {CORRECTION_SLOT}

    def correct(self, scorer: "Scorer", rows: Sequence[Row], chosen: "Chosen", logits: np.ndarray) -> np.ndarray:
        """Each distinct list of demonstrations has a prior of its own."""
        priors, contexts = scorer.kept.setdefault(self.name, {}), list(map(tuple, scorer.as_fitted(rows, chosen)))
        if len(priors) > _MOST_KEPT:
            priors.clear()
        if new := [context for context in dict.fromkeys(contexts) if context not in priors]:
            empty = content_free_rows(scorer)
            repeated = [context for context in new for _ in empty]
            scores = scorer.score(empty * len(new), repeated, lambda done: None, whole_vocabulary=True)
            priors |= zip(new, np.asarray(F.content_free_prior(scores.reshape(len(new), len(empty), -1))), strict=True)
        return np.asarray(F.calibrate(logits, np.stack([priors[context] for context in contexts])))


def content_free_rows(scorer: "Scorer") -> list[Row]:
    return [dict.fromkeys(scorer.task.template.fields, text) for text in _CONTENT_FREE]
