"""Linear probes, which map features to class scores. Any weighted sum of probes is again one linear map."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

_RIDGE, _SHRINKAGE = 1.0, 2.0
_ROWS_OF_A_NAME = 2  # in a class's mean, its name counts as this many rows
_LEAST_SPREAD = 1e-12
_ROWS_TO_MEASURE_NOISE = 32


class Targets(NamedTuple):
    """The labels of some rows, as an indicator matrix."""

    matrix: np.ndarray
    """An `[N, C]` matrix that is 1 where a row has a class, and 0 elsewhere."""
    exclusive: bool
    """Whether each row has exactly one class. This is false for multi-label data."""
    weights: np.ndarray | None = None
    """The positive weight of each row, with a mean of about 1, or None if the rows count equally."""

    def only(self, indices: np.ndarray) -> "Targets":
        """Return the targets of the rows at `indices`."""
        return Targets(self.matrix[indices], self.exclusive, None if self.weights is None else self.weights[indices])

    def plus(self, more: "Targets") -> "Targets":
        """Return these targets followed by `more`."""
        weights = np.concatenate([self.given_weights(), more.given_weights()])
        return Targets(np.concatenate([self.matrix, more.matrix]), self.exclusive, weights)

    def given_weights(self) -> np.ndarray:
        """Return the weight of each row, which is 1 unless the user gave weights."""
        return np.ones(len(self.matrix), np.float32) if self.weights is None else self.weights.astype(np.float32)

    def row_weights(self) -> np.ndarray:
        """Return the rows' weights, rescaled to balance the classes unless the data is multi-label.

        The class frequencies are added back later as biases.
        """
        weights = self.given_weights()
        if self.exclusive:
            weights = weights / (self.matrix @ (weights @ self.matrix))
        return weights / weights.mean()

    def shares(self) -> np.ndarray:
        """Return the smoothed fraction of the total weight that each class has."""
        weights = self.given_weights()
        totals = weights @ self.matrix
        typical = np.where(totals > 0, totals, 1) / np.maximum(self.matrix.sum(axis=0), 1) if self.exclusive else 1
        return (totals + 0.5 * typical) / (weights.sum() + 1)


class ClassNames(NamedTuple):
    """The vectors of the classes' label words, which serve as a prior for the class means."""

    vectors: np.ndarray
    are_directions: bool = False
    """Whether the vectors score the inputs by a dot product, as output embeddings do, and are not inputs themselves."""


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

    name: str
    rule: Rule
    columns: slice
    """The columns that the probe uses, in the concatenated features of all the frozen models."""
    traits: tuple[str, ...] = ()
    """The properties that decide the probe's prior weight. `priors.py` lists them."""
    projection: np.ndarray | None = None
    """An optional matrix that maps those columns to the scores of a few words, which become the rule's inputs."""
    reader: int | None = None
    """The index of the frozen model whose features the probe uses, or None if it uses no model."""

    @property
    def needs_rows(self) -> bool:
        """Whether the probe is fitted and scaled on rows. One that only uses the classes' descriptions is not."""
        return self.rule is not as_described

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
    """Fit a ridge regression to the indicators of multi-label data."""
    from sklearn.linear_model import Ridge

    scale, shares = _evening(inputs), targets.shares()
    wanted = (targets.matrix - shares) / (shares * (1 - shares))  # a rarer label needs a steeper slope
    fitted = Ridge(_RIDGE, copy_X=False).fit(inputs * scale, wanted.astype(np.float32), targets.row_weights())
    return LinearHead(scale[:, None] * fitted.coef_.T, fitted.intercept_)


def discriminant(inputs: np.ndarray, targets: Targets, names: ClassNames | None = None) -> LinearHead:
    """Fit a regularised linear discriminant analysis. With `names`, each class mean is pulled towards its name."""
    scale, weights, shares = _evening(inputs), targets.given_weights(), _shares_of_class(targets)
    centre, means = _class_means(inputs := inputs * scale, targets)
    residuals, from_rows = inputs - centre - targets.matrix @ means, 1.0
    if names is not None:
        # Names do not look like texts, so only their differences are used, at the length of a typical row.
        vectors = names.vectors / scale if names.are_directions else names.vectors * scale
        vectors = vectors - vectors.mean(axis=0)
        vectors /= np.sqrt((vectors**2).sum(axis=1).mean() + _LEAST_SPREAD)
        # Every class is pulled equally far, because a longer pull would also move a small class away from its rows.
        from_rows = float(1 / (1 + _ROWS_OF_A_NAME * (shares**2).sum(axis=0).mean()))
        means = from_rows * means + (1 - from_rows) * vectors

    # The mean of a few rows is noisy, so every new row seems farther from a small class than it is. That noise is
    # measured on a sample of the rows, as if each had been left out, and is subtracted from the squared distances.
    sample = np.flatnonzero(shares.sum(axis=1) < 0.99)[:: len(inputs) // _ROWS_TO_MEASURE_NOISE + 1]
    both = np.concatenate([means, residuals[sample] / np.sqrt(1 - shares[sample].sum(axis=1, keepdims=True))])
    solved = _solve_scatter(residuals * np.sqrt(weights)[:, None], both.T)
    lengths, leverages = np.split((both * solved.T).sum(axis=1), [len(means)])
    noise = (leverages / np.maximum(1 - weights[sample] * leverages, 1e-3)).sum() / max(len(sample), 1)
    # The rows of a class also reach its mean through the centre, which the names are placed around.
    lengths = lengths - noise * from_rows * (from_rows + 2 * (1 - from_rows) / len(means)) * (shares**2).sum(axis=0)
    slopes = solved[:, : len(means)]
    return LinearHead(scale[:, None] * slopes, -centre @ slopes - lengths / 2)


def as_named(inputs: np.ndarray, targets: Targets) -> LinearHead:
    """Return a head that scores each class by its label words' score, minus that score's mean over the rows."""
    return LinearHead(np.eye(inputs.shape[1], dtype=np.float32), -targets.row_weights() @ inputs / len(inputs))


def as_described(inputs: np.ndarray, targets: Targets) -> LinearHead:
    """Return a head that takes its inputs as the classes' scores. It needs no rows."""
    return LinearHead(np.eye(inputs.shape[1], dtype=np.float32), np.zeros(inputs.shape[1], np.float32))


def nearest_mean(inputs: np.ndarray, targets: Targets) -> LinearHead:
    """Fit a nearest-mean classifier.

    Unlike a regression, it can predict a class that lies between two others, as "neutral" does.
    """
    centre, means = _class_means(inputs, targets)
    return LinearHead(means.T, -means @ centre - (means**2).sum(axis=1) / 2)


def _class_means(inputs: np.ndarray, targets: Targets) -> tuple[np.ndarray, np.ndarray]:
    """Return the centre of the class means, and each class mean's offset from that centre."""
    centre = targets.row_weights() @ inputs / len(inputs)
    return centre, _shares_of_class(targets).T @ (inputs - centre)


def _shares_of_class(targets: Targets) -> np.ndarray:
    """Return the `[N, C]` fraction of each class's total weight that each row has."""
    weighted = targets.matrix * targets.given_weights()[:, None]
    return weighted / np.maximum(weighted.sum(axis=0), _LEAST_SPREAD)


def _evening(inputs: np.ndarray) -> np.ndarray:
    """Return a scale for each column that partly equalises the variances, and limits their total to 1."""
    variances = inputs.var(axis=0)
    scale = 1 / np.sqrt(variances + variances.mean() / 2 + _LEAST_SPREAD)
    return scale / np.sqrt(max(variances @ scale**2, 1))


def _solve_scatter(spread: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Multiply `right` by the inverse of the regularised scatter matrix of the `[N, D]` residuals `spread`."""

    def solve(gram: np.ndarray, right: np.ndarray) -> np.ndarray:
        return np.linalg.solve(gram + _SHRINKAGE * np.eye(len(gram), dtype=gram.dtype), right)

    if len(spread) < len(right):  # the same solution from the smaller system
        return (right - spread.T @ solve(spread @ spread.T, spread @ right)) / _SHRINKAGE
    return solve(spread.T @ spread, right)
