"""How well predictions match their labels, and where they go wrong."""

import heapq
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxprompt.data.atomic import replacing, require_writable
from jaxprompt.data.dataset import Dataset, Item
from jaxprompt.data.labels import Label, label_key, spelling
from jaxprompt.errors import JaxpromptError, listing

_PLOT_FORMATS = (".png", ".svg", ".pdf")
_PLOT_TITLE = "jaxprompt confusion matrix"  # in the metadata, where it marks a file as safe to replace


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
    from sklearn.metrics import confusion_matrix, matthews_corrcoef, precision_recall_fscore_support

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
    occurring = matrix.sum(axis=0) + matrix.sum(axis=1) > 0
    return {
        "n": len(gold),
        "accuracy": float(matrix.trace() / len(gold)),
        "macro_f1": float(f1[occurring].mean()),
        "matthews": float(matthews_corrcoef(gold, predicted)) if occurring.sum() > 1 else 0.0,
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


def plot_destination(out: str | os.PathLike[str]) -> Path:
    path = Path(os.path.expanduser(out))
    if path.suffix.lower() not in _PLOT_FORMATS or path.is_dir():
        raise JaxpromptError(f"Cannot draw {path}: the plot must be a file ending in {listing(_PLOT_FORMATS)}.")
    if path.exists() and _PLOT_TITLE.encode() not in path.read_bytes():
        raise JaxpromptError(f"{path} exists and is not an earlier plot. Choose another name.")
    require_writable(path.parent)
    return path


def plot_confusion(confusion: dict[str, Any], path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure
    from sklearn.metrics import ConfusionMatrixDisplay

    names = [spelling(label)[:40] for label in confusion["labels"]]
    side = min(4 + 0.25 * len(names), 40)
    with rc_context({"text.parse_math": False}), replacing(path) as partial:  # a label may hold dollar signs
        figure = Figure(figsize=(side + 1, side), layout="constrained")
        ConfusionMatrixDisplay(np.array(confusion["matrix"]), display_labels=names).plot(
            ax=figure.subplots(),
            cmap="Blues",
            include_values=len(names) <= 25,
            values_format="d",
            xticks_rotation="vertical",
        )
        figure.savefig(partial, format=path.suffix[1:].lower(), metadata={"Title": _PLOT_TITLE})
