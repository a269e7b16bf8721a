"""How well predictions match their labels, and where they go wrong."""

import heapq
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxprompt.data.dataset import Dataset, Item
from jaxprompt.data.figures import drawing
from jaxprompt.data.labels import Label, label_key, spelling
from jaxprompt.errors import JaxpromptError, listing

CONFUSION_PLOT = "jaxprompt confusion matrix"


SCORES = ("accuracy", "macro_f1", "matthews", "f1")


def score(metric: str, gold: Any, predicted: Any) -> float:
    """One of `SCORES`, from class numbers. "f1" is that of class 1, the second of two."""
    from sklearn.metrics import f1_score, matthews_corrcoef

    if metric == "accuracy":
        return float(np.mean(np.equal(gold, predicted)))
    if metric == "matthews":
        return float(matthews_corrcoef(gold, predicted)) if len(np.union1d(gold, predicted)) > 1 else 0.0
    return float(f1_score(gold, predicted, average="binary" if metric == "f1" else "macro", zero_division=0.0))


def accuracy_and_loss(logits: np.ndarray, gold: np.ndarray) -> tuple[float, float]:
    from scipy.special import log_softmax

    losses = -log_softmax(logits, axis=1)[np.arange(len(gold)), gold]
    return score("accuracy", gold, logits.argmax(axis=1)), float(losses.mean())


def unseen_labels(data: Dataset, classes: Sequence[Label]) -> list[Label]:
    """The labels of `data` that are not among `classes`. It is an error if that is all of them."""
    known = set(map(label_key, classes))
    if known.isdisjoint(map(label_key, data.first_rows)):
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
) -> dict[str, Any]:
    """Metrics for chunks of rows and their class probabilities. A row with an `unseen` label is always wrong."""
    from sklearn.metrics import confusion_matrix, precision_recall_fscore_support

    labels = [*classes, *unseen]
    index = {label_key(label): at for at, label in enumerate(labels)}
    gold: list[int] = []
    predicted: list[int] = []
    worst: list[dict[str, Any]] = []
    for items, probabilities in chunks:
        for item, guess, confidence in zip(
            items, probabilities.argmax(1).tolist(), probabilities.max(1).tolist(), strict=True
        ):
            gold.append(index[label_key(item.label)])
            predicted.append(guess)
            if guess != gold[-1]:
                worst.append(
                    {
                        "row": item.number,
                        "input": item.fields,
                        "label": item.label,
                        "prediction": labels[guess],
                        "confidence": confidence,
                    }
                )
        worst = heapq.nlargest(mistakes, worst, key=lambda mistake: mistake["confidence"])

    every = range(len(labels))
    matrix = confusion_matrix(gold, predicted, labels=every)
    precision, recall, f1, support = precision_recall_fscore_support(
        gold, predicted, labels=every, average=None, zero_division=0.0
    )
    return {
        "n": len(gold),
        **{metric: score(metric, gold, predicted) for metric in ("accuracy", "macro_f1", "matthews")},
        "per_class": {
            spelling(label): {
                "precision": float(precision[at]),
                "recall": float(recall[at]),
                "f1": float(f1[at]),
                "n": int(support[at]),
            }
            for at, label in enumerate(labels)
        },
        "confusion": {"labels": labels, "matrix": matrix.tolist()},
        "unseen_labels": {spelling(label): int(support[index[label_key(label)]]) for label in unseen},
        "mistakes": worst,
    }


def plot_confusion(confusion: dict[str, Any], path: Path) -> None:
    from sklearn.metrics import ConfusionMatrixDisplay

    names = [spelling(label)[:40] for label in confusion["labels"]]
    side = min(4 + 0.25 * len(names), 40)
    with drawing(path, CONFUSION_PLOT, (side + 1, side)) as figure:
        ConfusionMatrixDisplay(np.array(confusion["matrix"]), display_labels=names).plot(
            ax=figure.subplots(),
            cmap="Blues",
            include_values=len(names) <= 25,
            values_format="d",
            xticks_rotation="vertical",
        )
