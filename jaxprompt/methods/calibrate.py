"""Calibrate Before Use (Zhao et al. 2021): divide out what the prompt predicts for a content-free input."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from jaxprompt import functional as F
from jaxprompt.engine.placement import to_host
from jaxprompt.engine.prediction import Progress
from jaxprompt.methods.core.component import CORRECTION_SLOT, Component
from jaxprompt.methods.core.prompt_bias import content_free_rows, is_imbalanced, sample_of
from jaxprompt.methods.core.protocols import Chosen, PredictorLike
from jaxprompt.prompts.encoding import Row

_BIAS = "calibrate.bias"
_MOST_KEPT = 4096


@dataclass(frozen=True)
class Calibrate(Component):
    """Removes the prompt's bias from predictions, as measured on content-free inputs or on unlabelled texts."""

    name = "calibrate"
    needs_mask = needs_words = learns_unlabelled = True
    needs_labels = needs_weights = False

    @property
    def slots(self) -> set[str]:
        return {CORRECTION_SLOT}

    def learn_unlabelled(self, model: PredictorLike, rows: Sequence[Row], progress: Progress) -> None:
        """Measure the bias on real texts. If their classes are imbalanced, the predictions are left as they are."""
        model.set_state({_BIAS: np.zeros(len(model.task.classes), np.float32)}, None)
        logits = model.logits(sample := sample_of(rows, model.task.seed), progress)
        if not is_imbalanced(model, sample, logits):
            model.set_state({_BIAS: logits.mean(axis=0).astype(np.float32)}, None)

    def correct(self, predictor: PredictorLike, rows: Sequence[Row], chosen: Chosen, logits: np.ndarray) -> np.ndarray:
        """Return the logits with the bias removed.

        Unless the bias was measured on unlabelled texts, each distinct list of demonstrations gets its own content-free
        prior.
        """
        if _BIAS in predictor.trained_params:
            return logits - to_host(predictor.trained_params[_BIAS])
        priors, contexts = (
            predictor.cache.setdefault(self.name, {}),
            list(map(tuple, predictor.as_fitted(rows, chosen))),
        )
        if len(priors) > _MOST_KEPT:
            priors.clear()
        if new := [context for context in dict.fromkeys(contexts) if context not in priors]:
            empty = content_free_rows(predictor)
            repeated = [context for context in new for _ in empty]
            scores = predictor.score(empty * len(new), repeated, lambda done: None, whole_vocabulary=True)
            priors |= zip(new, np.asarray(F.content_free_prior(scores.reshape(len(new), len(empty), -1))), strict=True)
        return np.asarray(F.calibrate(logits, np.stack([priors[context] for context in contexts])))
