"""Giving the training rows their weights, from `class_weight` and `sample_weight`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxprompt.data.labels import Label, label_key
from jaxprompt.errors import JaxpromptError, listing, suggest
from jaxprompt.strategies.base import Strategy
from jaxprompt.strategies.training_data import TrainingData


def with_weights(data: TrainingData, class_weight: Any, sample_weight: np.ndarray | None = None) -> TrainingData:
    """Return the data with a weight on each training row, as scikit-learn defines it. Rows of weight 0 are dropped."""
    if class_weight is None and sample_weight is None:
        return data
    if data.train is None:
        raise JaxpromptError("class_weight and sample_weight apply to labelled rows, and there are none.")
    train = data.train
    weights = np.ones(len(train.rows)) if sample_weight is None else sample_weight
    if class_weight is not None:
        if data.sets:
            raise JaxpromptError("class_weight needs one label in each row. With several, use sample_weight.")
        totals = np.bincount(train.labels, weights, len(data.classes))
        weights = weights * _by_class(class_weight, data.classes, totals)[train.labels]
    train = train._replace(weights=weights).only(np.flatnonzero(weights > 0))
    if emptied := [data.classes[at] for at in sorted(_present(data.train.labels) - _present(train.labels))]:
        raise JaxpromptError(
            f"Every row of {listing(emptied)} has a weight of 0. Remove those rows, or give them weight."
        )
    weights = weights[weights > 0]
    return data._replace(train=train._replace(weights=weights / weights.mean() if np.ptp(weights) else None))


def require_weights_are_used(strategy: Strategy, data: TrainingData) -> None:
    if data.train and data.train.weights is not None and not strategy.takes_weights:
        raise JaxpromptError(
            f"The method {strategy.name!r} does not take class_weight or sample_weight. Leave them out, or use 'auto' "
            "or a method that tunes a model on the labelled rows, such as 'cloze'."
        )


def _by_class(class_weight: str | Mapping[Any, float], classes: Sequence[Label], totals: np.ndarray) -> np.ndarray:
    if isinstance(class_weight, str):
        return 1 / np.where(totals > 0, totals, 1)
    index, weights = {label_key(label): at for at, label in enumerate(classes)}, np.ones(len(classes))
    for label, weight in class_weight.items():
        if label_key(label) not in index:
            raise JaxpromptError(f"class_weight names {label!r}, which is not a class. {suggest(label, classes)}")
        weights[index[label_key(label)]] = weight
    return weights


def _present(labels: np.ndarray) -> set[int]:
    return set((labels if labels.ndim == 1 else np.flatnonzero(labels.any(axis=0))).tolist())
