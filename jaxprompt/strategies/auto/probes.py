"""Linear probes, which map features to class scores. Any weighted sum of probes is again one linear map."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

_RIDGE = 1.0
_LEAST_SPREAD = 1e-12


class Targets(NamedTuple):
    """The labels of some rows, as an indicator matrix."""

    matrix: np.ndarray
    """An `[N, C]` matrix that is 1 where a row has a class, and 0 elsewhere."""
    exclusive: bool
    """Whether each row has exactly one class. This is false for multi-label data."""

    def only(self, indices: np.ndarray) -> "Targets":
        """Return the targets of the rows at `indices`."""
        return Targets(self.matrix[indices], self.exclusive)

    def row_weights(self) -> np.ndarray:
        """Return sample weights that balance the classes, or equal weights for multi-label data.

        The class frequencies are added back later as biases.
        """
        weights = (
            self.matrix @ (1 / np.maximum(self.matrix.sum(axis=0), 1)) if self.exclusive else np.ones(len(self.matrix))
        )
        return (weights / weights.mean()).astype(np.float32)

    def shares(self) -> np.ndarray:
        """Return the smoothed fraction of the rows that have each class."""
        return (self.matrix.sum(axis=0) + 0.5) / (len(self.matrix) + 1)


class LinearHead(NamedTuple):
    """A linear map from `[N, D]` inputs to `[N, C]` class scores."""

    weights: np.ndarray
    biases: np.ndarray

    def __call__(self, inputs: np.ndarray) -> np.ndarray:
        return inputs @ self.weights + self.biases

    def times(self, factor: float) -> "LinearHead":
        return LinearHead(*(np.float32(factor) * part for part in self))


Rule = Callable[[np.ndarray, Targets], LinearHead]


class Probe(NamedTuple):
    """A rule for fitting a linear classifier, and the features to fit it on."""

    reader: int | None
    """The index of the frozen model whose features the probe uses, or None if it may use several models."""
    name: str
    rule: Rule
    columns: slice
    """The columns that the probe uses, in the concatenated features of all the frozen models."""
    projection: np.ndarray | None = None
    """An optional matrix that maps those columns to the scores of a few words, which become the rule's inputs."""

    def inputs(self, features: np.ndarray) -> np.ndarray:
        """Return the inputs of the probe's rule, given the features of all the frozen models."""
        selected = features[:, self.columns]
        return selected if self.projection is None else selected @ self.projection

    def over_features(self, found: LinearHead, width: int) -> LinearHead:
        """Rewrite `found`, a head on this probe's inputs, as an equivalent head on all `width` features."""
        weights = np.zeros((width, len(found.biases)), np.float32)
        weights[self.columns] = found.weights if self.projection is None else self.projection @ found.weights
        return LinearHead(weights, found.biases)


def word_projection(features: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """Return a matrix that maps features to each word's score minus the mean score of the words.

    The scores are scaled to have a mean variance of 1.
    """
    projection = (vectors - vectors.mean(axis=0)).T
    return projection / np.sqrt((features @ projection).var(axis=0).mean() + _LEAST_SPREAD)


def ridge(inputs: np.ndarray, targets: Targets) -> LinearHead:
    """Fit a ridge regression to the class indicators."""
    from sklearn.linear_model import Ridge

    scale, shares = _evening(inputs), targets.shares()
    # In multi-label data, a rarer label needs a steeper slope, as in discriminant analysis.
    wanted = targets.matrix if targets.exclusive else (targets.matrix - shares) / (shares * (1 - shares))
    fitted = Ridge(_RIDGE, copy_X=False).fit(inputs * scale, wanted.astype(np.float32), targets.row_weights())
    return LinearHead(scale[:, None] * fitted.coef_.T, fitted.intercept_)


def discriminant(inputs: np.ndarray, targets: Targets) -> LinearHead:
    """Fit a regularised linear discriminant analysis."""
    scale = _evening(inputs)
    centre, means = _class_means(inputs := inputs * scale, targets)
    spread = inputs - centre - targets.matrix @ means
    if len(spread) < len(scale):  # the same solution from the smaller system
        weights = (means.T - spread.T @ _regularised_solve(spread @ spread.T, spread @ means.T)) / _RIDGE
    else:
        weights = _regularised_solve(spread.T @ spread, means.T)
    return LinearHead(scale[:, None] * weights, -centre @ weights - (means * weights.T).sum(axis=1) / 2)


def as_named(inputs: np.ndarray, targets: Targets) -> LinearHead:
    """Return a head that scores each class by its label words' score, minus that score's mean over the rows."""
    return LinearHead(np.eye(inputs.shape[1], dtype=np.float32), -targets.row_weights() @ inputs / len(inputs))


def nearest_mean(inputs: np.ndarray, targets: Targets) -> LinearHead:
    """Fit a nearest-mean classifier.

    Unlike a regression, it can predict a class that lies between two others, as "neutral" does.
    """
    centre, means = _class_means(inputs, targets)
    return LinearHead(means.T, -means @ centre - (means**2).sum(axis=1) / 2)


def _class_means(inputs: np.ndarray, targets: Targets) -> tuple[np.ndarray, np.ndarray]:
    """Return the centre of the class means, and each class mean's offset from that centre."""
    centre = targets.row_weights() @ inputs / len(inputs)
    return centre, (targets.matrix.T @ (inputs - centre)) / np.maximum(targets.matrix.sum(axis=0), 1)[:, None]


def _evening(inputs: np.ndarray) -> np.ndarray:
    """Return a scale for each column that partly equalises the variances, and limits their total to 1."""
    variances = inputs.var(axis=0)
    scale = 1 / np.sqrt(variances + variances.mean() / 2 + _LEAST_SPREAD)
    return scale / np.sqrt(max(variances @ scale**2, 1))


def _regularised_solve(gram: np.ndarray, right: np.ndarray) -> np.ndarray:
    return np.linalg.solve(gram + _RIDGE * np.eye(len(gram), dtype=gram.dtype), right)
