"""The report that `evaluate` returns for a classifier: overall and per-class metrics, confusions and mistakes."""

import heapq
from collections.abc import Iterable, Sequence
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from jaxprompt.data.labels import Label, label_key, spelling
from jaxprompt.data.schema.dataset import Dataset, Item
from jaxprompt.data.schema.label_sets import SetRule
from jaxprompt.errors import JaxpromptError, listing
from jaxprompt.metrics.abstention import coverage_report, draw_coverage
from jaxprompt.metrics.figures import drawing
from jaxprompt.metrics.scores import SCORES, calibration_error, score
from jaxprompt.options import TARGET_ACCURACY


def unseen_labels(data: Dataset, classes: Sequence[Label]) -> list[Label]:
    """Return the labels of `data` that are not among `classes`. Raise an error if no label is among them."""
    known = set(map(label_key, classes))
    if data.first_rows and known.isdisjoint(map(label_key, data.first_rows)):
        raise JaxpromptError(
            f"{data.table.name} has no label in common with the model. It has {listing(data.first_rows)}, and the "
            f"model has {listing(classes)}. Rename the labels, or choose their column with --columns label=COLUMN."
        )
    return list({label_key(label): label for label in data.first_rows if label_key(label) not in known}.values())


def evaluate(
    chunks: Iterable[tuple[Sequence[Item], np.ndarray]],
    classes: Sequence[Label],
    unseen: Sequence[Label],
    mistakes: int,
    relations: bool = False,
    target_accuracy: float = TARGET_ACCURACY,
) -> dict[str, Any]:
    """Return the evaluation report for chunks of `(rows, class probabilities)`. Estimators and sweeps both call this.

    A row with an `unseen` label always counts as wrong. The report lists up to `mistakes` wrong predictions, most
    confident first. If `relations` is true, micro-F1 leaves out the "no relation" class.
    """
    from sklearn.metrics import confusion_matrix

    labels = [*classes, *unseen]
    index = {label_key(label): at for at, label in enumerate(labels)}
    gold: list[int] = []
    predicted: list[int] = []
    confidences: list[float] = []
    worst: list[dict[str, Any]] = []
    for items, probabilities in chunks:
        for item, guess, confidence in zip(
            items, probabilities.argmax(1).tolist(), probabilities.max(1).tolist(), strict=True
        ):
            gold.append(index[label_key(item.label)])
            predicted.append(guess)
            confidences.append(confidence)
            if guess != gold[-1]:
                worst.append(_mistake(item, item.label, labels[guess], confidence))
        worst = heapq.nlargest(mistakes, worst, key=lambda mistake: mistake["confidence"])
    return {
        "n": len(gold),
        **{
            metric: score(metric, gold, predicted, labels if relations else ())
            for metric in SCORES
            if metric != "f1" or len(labels) == 2
        },
        "calibration_error": calibration_error(confidences, np.equal(gold, predicted)),
        **coverage_report(confidences, np.equal(gold, predicted), target_accuracy),
        **_per_class(gold, predicted, labels, unseen),
        "confusion": {
            "labels": labels,
            "matrix": confusion_matrix(gold, predicted, labels=range(len(labels))).tolist(),
        },
        "mistakes": worst,
    }


def evaluate_sets(
    chunks: Iterable[tuple[Sequence[Item], np.ndarray]],
    classes: Sequence[Label],
    unseen: Sequence[Label],
    mistakes: int,
    rule: SetRule,
) -> dict[str, Any]:
    """Return the evaluation report for multi-label data. Accuracy counts a row only if its set of labels is exact."""
    from scipy import sparse
    from sklearn.metrics import f1_score

    labels = [*classes, *unseen]
    index = {label_key(label): at for at, label in enumerate(labels)}
    golds, guesses, right = [], [], 0
    worst: list[dict[str, Any]] = []
    for items, probabilities in chunks:
        gold = np.zeros((len(items), len(labels)), bool)
        for row, item in zip(gold, items, strict=True):
            row[[index[label_key(label)] for label in item.label]] = True
        chosen, shares = (
            np.pad(matrix, ((0, 0), (0, len(unseen)))) for matrix in (rule.chosen(probabilities), probabilities)
        )
        wrong = np.flatnonzero((chosen != gold).any(axis=1)).tolist()
        for at in wrong:
            confidence = float(np.abs(shares[at] - gold[at])[chosen[at] != gold[at]].max())
            worst.append(_mistake(items[at], list(items[at].label), list(compress(labels, chosen[at])), confidence))
        worst = heapq.nlargest(mistakes, worst, key=lambda mistake: mistake["confidence"])
        right += len(items) - len(wrong)
        golds.append(sparse.csr_array(gold))
        guesses.append(sparse.csr_array(chosen))
    every, predicted = sparse.vstack(golds), sparse.vstack(guesses)
    present = np.flatnonzero(every.sum(axis=0) + predicted.sum(axis=0))
    return {
        "n": every.shape[0],
        "accuracy": right / every.shape[0],
        **{
            f"{kind}_f1": float(f1_score(every, predicted, labels=present, average=kind, zero_division=0.0))
            if len(present)
            else 1.0
            for kind in ("micro", "macro")
        },
        **_per_class(every, predicted, labels, unseen),
        "mistakes": worst,
    }


def _mistake(item: Item, label: Any, prediction: Any, confidence: float) -> dict[str, Any]:
    return {
        "row": item.number,
        "input": item.fields,
        "label": label,
        "prediction": prediction,
        "confidence": confidence,
    }


def _per_class(gold: Any, predicted: Any, labels: Sequence[Label], unseen: Sequence[Label]) -> dict[str, Any]:
    from sklearn.metrics import precision_recall_fscore_support

    columns = precision_recall_fscore_support(
        gold, predicted, labels=range(len(labels)), average=None, zero_division=0.0
    )
    per_class = {
        spelling(label): {"precision": float(precision), "recall": float(recall), "f1": float(f1), "n": int(count)}
        for label, precision, recall, f1, count in zip(labels, *columns, strict=True)
    }
    return {"per_class": per_class, "unseen_labels": {name: per_class[name]["n"] for name in map(spelling, unseen)}}


def plot(report: dict[str, Any], path: Path) -> None:
    """Draw the confusion matrix beside the curve of accuracy against coverage."""
    from sklearn.metrics import ConfusionMatrixDisplay

    confusion = report["confusion"]
    names = [spelling(label)[:40] for label in confusion["labels"]]
    side = min(4 + 0.25 * len(names), 40)
    with drawing(path, (side + 6, side)) as figure:
        matrix_axes, curve_axes = figure.subplots(1, 2, width_ratios=[side, 4])
        draw_coverage(curve_axes, report)
        ConfusionMatrixDisplay(np.array(confusion["matrix"]), display_labels=names).plot(
            ax=matrix_axes,
            cmap="Blues",
            include_values=len(names) <= 25,
            values_format="d",
            xticks_rotation="vertical",
        )
