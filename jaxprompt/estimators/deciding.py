"""Turning a predictor's outputs into predictions, with their confidence and novelty."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
from scipy.special import entr

from jaxprompt.data.labels import Label
from jaxprompt.data.results import Prediction
from jaxprompt.data.schema.dataset import Item
from jaxprompt.data.schema.label_sets import SetRule
from jaxprompt.predictors.base import Outputs, Predictor
from jaxprompt.predictors.coverage import Coverage
from jaxprompt.progress import progress_bar


class Scored(NamedTuple):
    """A chunk of rows, with their `[N, C]` probabilities and the predictor's other outputs."""

    items: list[Item]
    probabilities: np.ndarray
    outputs: Outputs

    def novelty(self, sets: SetRule | None) -> np.ndarray:
        """Return each row's novelty. If the predictor does not measure it, this is the entropy, scaled to at most 1."""
        if self.outputs.novelty is not None:
            return self.outputs.novelty
        if sets:
            return np.asarray(1 - self.probabilities.max(axis=1))
        return np.asarray(entr(self.probabilities).sum(axis=1) / np.log(self.probabilities.shape[1]))

    def predictions(
        self, classes: Sequence[Label], sets: SetRule | None, top_k: int, min_confidence: float
    ) -> list[tuple[Item, Prediction]]:
        ranked = np.argsort(-self.probabilities, axis=1, kind="stable")[:, :top_k].tolist() if top_k else None
        found = []
        for at, (shares, novelty) in enumerate(
            zip(self.probabilities.tolist(), self.novelty(sets).tolist(), strict=True)
        ):
            top = [classes[best] for best in ranked[at]] if ranked else []
            found.append(Prediction(decision(shares, classes, sets, min_confidence), max(shares), novelty, shares, top))
        return list(zip(self.items, found, strict=True))


def score_chunks(
    model: Predictor,
    chunks: Iterable[list[Item]],
    size: int,
    verbose: bool,
) -> Iterator[Scored]:
    """Run the model on each chunk of rows. `size` is the number of rows in all, for the progress bar."""
    counts = Coverage(model)
    with progress_bar(verbose, "Predicting", size * model.prompts_per_row(), "prompt") as bar:
        for items in chunks:
            counts.add(rows := [item.fields for item in items])
            outputs = model.outputs(rows, bar.update)
            yield Scored(items, model.probabilities(outputs.logits), outputs)
    counts.report(verbose)


def decision(shares: Any, classes: Sequence[Label], sets: SetRule | None, least: float = 0.0) -> Any:
    """Return the predicted label, or None if its probability is below `least`. With `sets`, return a list of labels."""
    if sets:
        return list(compress(classes, sets.chosen(np.array([shares]), least)[0]))
    best = max(range(len(classes)), key=shares.__getitem__)
    return classes[best] if shares[best] >= least else None
