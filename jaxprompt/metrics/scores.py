"""Classification metrics: accuracy, F1, Matthews correlation, loss and calibration error."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxprompt.data.labels import Label, is_no_relation

SCORES = ("accuracy", "macro_f1", "matthews", "f1", "micro_f1")


def score(metric: str, gold: Any, predicted: Any, classes: Sequence[Label] = ()) -> float:
    """Return the value of `metric`, which is one of `SCORES`, for true and predicted class indices.

    "f1" is the binary F1 of class 1. "micro_f1" leaves out any of `classes` that means "no relation".
    """
    from sklearn.metrics import f1_score, matthews_corrcoef

    if metric == "accuracy":
        return float(np.mean(np.equal(gold, predicted)))
    if metric == "micro_f1":
        ignored = [at for at, label in enumerate(classes) if is_no_relation(label)]
        wanted, found = (~np.isin(indices, ignored) for indices in (gold, predicted))
        return float(2 * (np.equal(gold, predicted) & wanted).sum() / max(wanted.sum() + found.sum(), 1))
    if metric == "matthews":
        return float(matthews_corrcoef(gold, predicted)) if len(np.union1d(gold, predicted)) > 1 else 0.0
    return float(f1_score(gold, predicted, labels=[1] if metric == "f1" else None, average="macro", zero_division=0.0))


def accuracy_and_loss(logits: np.ndarray, gold: np.ndarray) -> tuple[float, float]:
    from scipy.special import log_softmax

    losses = -log_softmax(logits, axis=1)[np.arange(len(gold)), gold]
    return score("accuracy", gold, logits.argmax(axis=1)), float(losses.mean())


def calibration_error(confidences: Any, right: Any) -> float:
    """Return the expected calibration error, with ten equal-width bins of confidence."""
    ranges = np.minimum((np.ravel(confidences) * 10).astype(int), 9)
    return float(np.abs(np.bincount(ranges, np.ravel(confidences) - np.ravel(right))).sum() / len(ranges))
