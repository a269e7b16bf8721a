"""Finding labels that are likely to be wrong, from predictions for each row by probes that did not train on it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import expit, softmax

from jaxprompt.methods.core.memory import row_text
from jaxprompt.predictors.stacked.reading import embeddings
from jaxprompt.prompts.encoding import Row
from jaxprompt.strategies.auto import stacking
from jaxprompt.strategies.auto.candidates import Candidate
from jaxprompt.strategies.auto.strategy import Choice

_NEIGHBOURS, _MOST_SEARCHED, _ROWS_AT_ONCE = 3, 8192, 1024
_CONFUSED, _LEAST_MISTAKES = 0.15, 3


class Doubts(NamedTuple):
    """What the other rows say about each labelled row."""

    probabilities: np.ndarray
    margins: np.ndarray
    """How far the row's own label leads the best other one, in logits. It is negative if the model disagrees."""
    neighbours: np.ndarray
    """The indices of the few most similar rows, nearest first."""


def find_doubts(choice: Choice, rows: Sequence[Row], seed: int) -> Doubts:
    """Cross-validate the chosen candidate on `rows`, which are its real training rows."""
    best, count = choice.best, len(rows)
    targets = best.train.targets.only(np.arange(count))
    folds = np.full(len(best.made_up), stacking.NEVER_HELD_OUT)
    folds[:count] = stacking.assign_folds(targets, list(map(row_text, rows)), seed)
    logits = _cross_validated(best, folds)[:count]
    if targets.exclusive:
        own = targets.matrix > 0
        probabilities, margins = softmax(logits, axis=1), logits[own] - np.where(own, -np.inf, logits).max(axis=1)
    else:
        probabilities, margins = expit(logits), (logits * (2 * targets.matrix - 1)).min(axis=1)
    found = embeddings([reading.reader for reading in best.readings], best.train.features, choice.fitter.settings)
    return Doubts(probabilities, margins, _neighbours(found[:count], seed))


def confused_pairs(labels: np.ndarray, probabilities: np.ndarray) -> list[tuple[int, int, int, float]]:
    """Return the pairs of classes that are often taken for each other, worst first.

    Each comes with the number of its rows that were given the other class, and that number's share of its rows.
    """
    from sklearn.metrics import confusion_matrix

    matrix = confusion_matrix(labels, probabilities.argmax(axis=1), labels=range(probabilities.shape[1]))
    mistakes, sizes = np.triu(matrix + matrix.T, 1), matrix.sum(axis=1)
    shares = mistakes / np.maximum(sizes[:, None] + sizes, 1)
    pairs = np.argwhere((shares >= _CONFUSED) & (mistakes >= _LEAST_MISTAKES)).tolist()
    return sorted(((a, b, int(mistakes[a, b]), float(shares[a, b])) for a, b in pairs), key=lambda pair: -pair[3])


def _cross_validated(best: Candidate, folds: np.ndarray) -> np.ndarray:
    logits, weights = np.zeros(best.train.targets.matrix.shape), best.stacking_weights
    for fold in np.setdiff1d(folds, stacking.NEVER_HELD_OUT):
        head = stacking.combine(best.probes, weights, best.train.only(folds != fold))
        logits[folds == fold] = head(best.train.features[folds == fold])
    return logits * weights.inverse_temperature


def _neighbours(found: np.ndarray, seed: int) -> np.ndarray:
    """Return each row's nearest other rows. A large file is searched in a sample, so that time grows linearly."""
    searched = np.sort(np.random.default_rng(seed).permutation(len(found))[:_MOST_SEARCHED])
    keys, count, nearest = found[searched], min(_NEIGHBOURS, len(searched) - 1), []
    for block in np.array_split(np.arange(len(found)), len(found) // _ROWS_AT_ONCE + 1):
        distances = np.where(block[:, None] == searched, np.inf, -found[block] @ keys.T)
        few = np.argpartition(distances, count - 1, axis=1)[:, :count]
        nearest.append(np.take_along_axis(few, np.take_along_axis(distances, few, 1).argsort(axis=1), 1))
    return np.asarray(searched[np.concatenate(nearest)])
