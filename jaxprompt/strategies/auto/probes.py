"""Ways to get class scores from features. Each is linear, so any weighted sum of them is one matrix."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

_RIDGE = 1.0
_LEAST_SPREAD = 1e-12


class Targets(NamedTuple):
    matrix: np.ndarray
    """`[N, C]`, 1 where a row has a class."""
    exclusive: bool
    """Each row has exactly one."""

    def only(self, places: np.ndarray) -> "Targets":
        return Targets(self.matrix[places], self.exclusive)

    def row_weights(self) -> np.ndarray:
        """Exclusive classes count equally, however many rows they have. Their shares come back in as biases."""
        weights = (
            self.matrix @ (1 / np.maximum(self.matrix.sum(axis=0), 1)) if self.exclusive else np.ones(len(self.matrix))
        )
        return (weights / weights.mean()).astype(np.float32)

    def shares(self) -> np.ndarray:
        return (self.matrix.sum(axis=0) + 0.5) / (len(self.matrix) + 1)


class LinearHead(NamedTuple):
    weights: np.ndarray
    biases: np.ndarray

    def __call__(self, inputs: np.ndarray) -> np.ndarray:
        return inputs @ self.weights + self.biases

    def times(self, factor: float) -> "LinearHead":
        return LinearHead(*(np.float32(factor) * part for part in self))


Rule = Callable[[np.ndarray, Targets], LinearHead]


class Probe(NamedTuple):
    reader: int | None
    """None if it draws on several."""
    name: str
    rule: Rule
    columns: slice
    """Of all readers' features, side by side."""
    projection: np.ndarray | None = None
    """Turns those columns into a few words' scores, which are then the rule's inputs."""

    def inputs(self, features: np.ndarray) -> np.ndarray:
        own = features[:, self.columns]
        return own if self.projection is None else own @ self.projection

    def over_features(self, found: LinearHead, width: int) -> LinearHead:
        weights = np.zeros((width, len(found.biases)), np.float32)
        weights[self.columns] = found.weights if self.projection is None else self.projection @ found.weights
        return LinearHead(weights, found.biases)


def word_projection(features: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """From features to how much each word stands out among the words, on a scale where that varies by 1."""
    projection = (vectors - vectors.mean(axis=0)).T
    return projection / np.sqrt((features @ projection).var(axis=0).mean() + _LEAST_SPREAD)


def ridge(inputs: np.ndarray, targets: Targets) -> LinearHead:
    """Ridge regression on the classes."""
    from sklearn.linear_model import Ridge

    scale, shares = _evening(inputs), targets.shares()
    # A label that stands alone needs a steeper slope the rarer it is, as in discriminant analysis.
    wanted = targets.matrix if targets.exclusive else (targets.matrix - shares) / (shares * (1 - shares))
    fitted = Ridge(_RIDGE, copy_X=False).fit(inputs * scale, wanted.astype(np.float32), targets.row_weights())
    return LinearHead(scale[:, None] * fitted.coef_.T, fitted.intercept_)


def discriminant(inputs: np.ndarray, targets: Targets) -> LinearHead:
    """The nearest class mean, where directions in which the rows of a class differ count for less."""
    scale = _evening(inputs)
    centre, means = _class_means(inputs := inputs * scale, targets)
    spread = inputs - centre - targets.matrix @ means
    if len(spread) < len(scale):  # the same solution from the smaller system
        weights = (means.T - spread.T @ _regularised_solve(spread @ spread.T, spread @ means.T)) / _RIDGE
    else:
        weights = _regularised_solve(spread.T @ spread, means.T)
    return LinearHead(scale[:, None] * weights, -centre @ weights - (means * weights.T).sum(axis=1) / 2)


def as_named(inputs: np.ndarray, targets: Targets) -> LinearHead:
    """Each class's score is its own words', less the model's leaning towards them."""
    return LinearHead(np.eye(inputs.shape[1], dtype=np.float32), -targets.row_weights() @ inputs / len(inputs))


def nearest_mean(inputs: np.ndarray, targets: Targets) -> LinearHead:
    """Unlike a regression, this finds a class that lies between two others, as "neutral" does."""
    centre, means = _class_means(inputs, targets)
    return LinearHead(means.T, -means @ centre - (means**2).sum(axis=1) / 2)


def _class_means(inputs: np.ndarray, targets: Targets) -> tuple[np.ndarray, np.ndarray]:
    """Their centre, and each one's offset from it."""
    centre = targets.row_weights() @ inputs / len(inputs)
    return centre, (targets.matrix.T @ (inputs - centre)) / np.maximum(targets.matrix.sum(axis=0), 1)[:, None]


def _evening(inputs: np.ndarray) -> np.ndarray:
    """Scales that take the inputs part of the way to equal variance, and to a total variance of 1."""
    variances = inputs.var(axis=0)
    scale = 1 / np.sqrt(variances + variances.mean() / 2 + _LEAST_SPREAD)
    return scale / np.sqrt(max(variances @ scale**2, 1))


def _regularised_solve(gram: np.ndarray, right: np.ndarray) -> np.ndarray:
    return np.linalg.solve(gram + _RIDGE * np.eye(len(gram), dtype=gram.dtype), right)
