"""Stacking: weighing probes by their predictions on held-out rows. The same weights calibrate the result."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize, minimize_scalar
from scipy.special import expit, log_softmax, logit

from jaxprompt.strategies.auto.priors import Prior, prior_over_weights
from jaxprompt.strategies.auto.probes import LinearHead, Probe, Targets

NEVER_HELD_OUT = -1
"""The fold of a row that is always trained on."""
_FOLDS = 8
_MOST_ROWS_JUDGED = 4096
_MOST_ROWS_NESTED = 512  # with more held-out rows, fitting a dozen weights to them adds no noticeable optimism
_DEFAULT_INVERSE_TEMPERATURE = 0.5  # used if no row can be held out; docs/results.md has the experiment
_BIAS_SPREAD = 2.0
_ROWS_OF_A_DESCRIPTION = 8


class LabelledFeatures(NamedTuple):
    """The `[N, D]` features of some rows, and their labels."""

    features: np.ndarray
    targets: Targets

    def only(self, indices: np.ndarray) -> "LabelledFeatures":
        return LabelledFeatures(self.features[indices], self.targets.only(indices))

    def plus(self, more: "LabelledFeatures") -> "LabelledFeatures":
        return LabelledFeatures(np.concatenate([self.features, more.features]), self.targets.plus(more.targets))


class StackingWeights(NamedTuple):
    """The weights that combine the probes, and the results of cross-validating them."""

    weights: np.ndarray
    """The weight of each probe, which applies after its scores are multiplied by its entry in `scales`."""
    scales: np.ndarray
    """The factor that gives each probe's scores a mean square of 1, or 0 if they are the same for all rows."""
    biases: np.ndarray
    loss: float
    accuracies: list[float | None]
    """The held-out accuracy of each probe alone. It is None for multi-label data, or if no row was held out."""
    inverse_temperature: float
    """The factor that the final logits are multiplied by."""
    held_out: "HeldOut"


class HeldOut(NamedTuple):
    """Predictions for rows that neither the probes nor their weights were fitted to."""

    logits: np.ndarray
    targets: Targets
    folds: np.ndarray
    losses: np.ndarray
    """For each row, the loss on the rows of all the other folds. It lets a prompt be chosen without that row."""

    def right(self) -> np.ndarray:
        """Return whether each row is predicted correctly."""
        return _right(self.logits, self.targets)

    def accuracy(self) -> float | None:
        return float(self.right().mean()) if len(self.logits) else None


def assign_folds(targets: Targets, texts: Sequence[str], seed: int) -> np.ndarray:
    """Return each row's cross-validation fold, stratified by class.

    Copies of a text go in the same fold, so that none is predicted from its own copy.
    """
    rarest = np.where(targets.matrix > 0, targets.matrix.sum(axis=0), np.inf).argmin(axis=1).tolist()
    sizes, dealt, fold_of = Counter(rarest), Counter[int](), dict[str, int]()
    # The smallest classes start in different folds, because otherwise they would all fill the first few.
    dealt.update({label: 3 * nth for nth, label in enumerate(sorted(sizes)) if sizes[label] < _FOLDS // 2})
    for at in np.random.default_rng(seed).permutation(len(texts)).tolist():
        if texts[at] not in fold_of:
            fold_of[texts[at]] = dealt[rarest[at]] % _FOLDS
            dealt[rarest[at]] += 1
    return np.array([fold_of[text] for text in texts])


def weigh(
    probes: Sequence[Probe],
    train: LabelledFeatures,
    folds: np.ndarray,
    rows: float,
    dev: LabelledFeatures | None = None,
) -> StackingWeights:
    """Fit the probes' weights to their cross-validated scores on `train`, and to their scores on `dev` if given.

    `rows` is the number of real rows that `train` is worth.
    """
    scores, targets, folds = _held_out(probes, train, folds, dev)
    sample = scores if len(scores) else probe_scores(probes, train, train.features)
    spreads = np.sqrt((sample**2).mean(axis=(0, 1)))
    scales = np.where(sample.std(axis=0).max(axis=0) > 1e-4, 1 / np.maximum(spreads, 1e-5), 0)
    scales = np.where([probe.needs_rows for probe in probes], scales, 1)
    scores, shares = scores * scales.astype(np.float32), train.targets.shares()
    if not all(probe.needs_rows for probe in probes):  # a few rows say little about the shares of described classes
        shares = (rows * shares + _ROWS_OF_A_DESCRIPTION) / (rows + _ROWS_OF_A_DESCRIPTION * len(shares))
    prior, start = (
        prior_over_weights(probes, train.targets, rows),
        np.log(shares) if targets.exclusive else logit(shares),
    )
    weights, biases, loss = _likeliest_weights(scores, targets, prior, start)
    logits, losses = scores @ weights + biases, np.full(len(folds), loss)
    for held in (folds == fold for fold in np.unique(folds) if len(folds) <= _MOST_ROWS_NESTED):
        inner_weights, inner_biases, losses[held] = _likeliest_weights(scores[~held], targets.only(~held), prior, start)
        logits[held] = scores[held] @ inner_weights + inner_biases
    judged = targets.exclusive and len(scores)
    alone = [float(_right(one, targets).mean()) if judged else None for one in np.moveaxis(scores, 2, 0)]
    held_out = HeldOut(logits, targets, folds, losses)
    return StackingWeights(weights, scales, biases, loss, alone, _inverse_temperature(logits, targets), held_out)


def combine(probes: Sequence[Probe], stacking_weights: StackingWeights, train: LabelledFeatures) -> LinearHead:
    """Fit every probe on all the rows, and return their weighted sum as one linear map from features to logits."""
    width = train.features.shape[1]
    weights, biases = (
        np.zeros((width, len(stacking_weights.biases)), np.float32),
        stacking_weights.biases.astype(np.float32),
    )
    for probe, weight in zip(probes, (stacking_weights.weights * stacking_weights.scales).tolist(), strict=True):
        found = probe.over_features(_fitted(probe, train), width)
        weights += weight * found.weights
        biases += weight * found.biases
    return LinearHead(weights, biases)


def _fitted(probe: Probe, train: LabelledFeatures) -> LinearHead:
    found = probe.rule(probe.inputs(train.features), train.targets)
    return (
        LinearHead(*(part - part.mean(axis=-1, keepdims=True) for part in found)) if train.targets.exclusive else found
    )


def probe_scores(probes: Sequence[Probe], train: LabelledFeatures, features: np.ndarray) -> np.ndarray:
    """Fit the K probes on `train`, and return their `[N, C, K]` scores for `features`."""
    return np.stack([_fitted(probe, train)(probe.inputs(features)) for probe in probes], axis=2).astype(np.float32)


def _held_out(
    probes: Sequence[Probe], train: LabelledFeatures, folds: np.ndarray, dev: LabelledFeatures | None
) -> tuple[np.ndarray, Targets, np.ndarray]:
    """Return the probes' `[N, C, K]` scores for the held-out and the dev rows, with those rows' targets and folds."""
    features, targets = train
    scores, indices = [np.zeros((0, targets.matrix.shape[1], len(probes)), np.float32)], [np.zeros(0, int)]
    for fold in np.setdiff1d(folds, NEVER_HELD_OUT):
        rest = train.only(folds != fold)
        held = np.flatnonzero(folds == fold)
        if targets.exclusive:  # skip rows whose class has no rows left to train on
            held = held[targets.matrix[held] @ rest.targets.matrix.sum(axis=0) > 0]
        if len(held) and len(rest.features) > 1:
            indices.append(_at_most(held, _MOST_ROWS_JUDGED * len(held) // len(folds) + 1))
            scores.append(probe_scores(probes, rest, features[indices[-1]]))
    gold, folds = targets.only(held := np.concatenate(indices)), folds[held]
    if dev is not None:
        held = _at_most(np.arange(len(dev.features)), _MOST_ROWS_JUDGED)
        scores.append(probe_scores(probes, train, dev.features[held]))
        gold, folds = gold.plus(dev.targets.only(held)), np.concatenate([folds, np.arange(len(held)) % _FOLDS])
    return np.concatenate(scores), gold, folds


def _at_most(indices: np.ndarray, count: int) -> np.ndarray:
    return np.random.default_rng(0).permutation(indices)[:count]


def _likeliest_weights(
    scores: np.ndarray, targets: Targets, prior: Prior, biases: np.ndarray
) -> tuple[np.ndarray, np.ndarray, float]:
    """Return the maximum a posteriori probe weights, the biases, and the penalised loss per row.

    The biases are fitted only for multi-label data, where no softmax makes the labels compete.
    """
    count, gold, by_row = len(prior.mean), targets.matrix, targets.given_weights()[:, None]
    flat = scores.reshape(-1, count).astype(np.float64)
    precision = np.linalg.inv(prior.covariance)

    def loss_and_gradient(point: np.ndarray) -> tuple[float, np.ndarray]:
        weights, moves, pull = np.exp(prior.mean + point[:count]), point[count:], precision @ point[:count]
        logits = (flat @ weights).reshape(gold.shape) + biases + moves
        if targets.exclusive:
            log_probs = log_softmax(logits, axis=1)
            loss, errors = -(by_row * log_probs * gold).sum(), by_row * (np.exp(log_probs) - gold)
        else:
            loss, errors = (by_row * (np.logaddexp(0, logits) - logits * gold)).sum(), by_row * (expit(logits) - gold)
        by_bias = (errors.sum(axis=0) + moves / _BIAS_SPREAD**2) * (not targets.exclusive)
        penalty = (pull @ point[:count] + moves @ moves / _BIAS_SPREAD**2) / 2
        return loss + penalty, np.concatenate([errors.ravel() @ flat * weights + pull, by_bias])

    start = np.zeros(count + len(biases))
    best = minimize(loss_and_gradient, start, jac=True, method="L-BFGS-B", bounds=[(-12, 12)] * len(start))
    return np.exp(prior.mean + best.x[:count]), biases + best.x[count:], float(best.fun) / max(len(gold), 1)


def _inverse_temperature(logits: np.ndarray, targets: Targets) -> float:
    """Return the factor, at most 1, that calibrates the held-out logits.

    A few correct predictions do not justify certainty, so the labels are smoothed as if half a row were wrong, as in
    Jeffreys' prior.
    """
    if not targets.exclusive:
        return 1.0
    if not len(logits):
        return _DEFAULT_INVERSE_TEMPERATURE
    doubt, gold = 0.5 / (len(logits) + 1), targets.matrix
    softened = np.where(gold > 0, 1 - doubt, doubt / (gold.shape[1] - 1)) * targets.given_weights()[:, None]
    return float(
        minimize_scalar(lambda factor: -(log_softmax(factor * logits, axis=1) * softened).sum(), bounds=(0.05, 1)).x
    )


def _right(logits: np.ndarray, targets: Targets) -> np.ndarray:
    if targets.exclusive:
        return logits.argmax(axis=1) == targets.matrix.argmax(axis=1)
    return np.asarray(((logits > 0) == (targets.matrix > 0)).all(axis=1))
