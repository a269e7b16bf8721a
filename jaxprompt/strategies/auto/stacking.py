"""Stacking: weighing probes by their predictions on held-out rows. The same weights calibrate the result."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize, minimize_scalar
from scipy.special import expit, log_softmax, logit, softmax

from jaxprompt.methods.core.prompt_bias import predicted_shares
from jaxprompt.strategies.auto.probes import LinearHead, Probe, Targets

_FOLDS = 8
_MOST_ROWS_JUDGED = 4096
_MOST_SHIFT = 0.15
_DEFAULT_INVERSE_TEMPERATURE = 0.5  # used if no row can be held out; docs/results.md has the experiment
# The Gaussian prior over the logarithms of the weights. It dominates with few rows, and matters little with many.
_WEIGHT_OF_FEATURES, _WEIGHT_OF_WORDS = 1.0, 1.5
_PROBE_SPREAD, _SHARED_SPREAD, _BIAS_SPREAD = 1.0, 1.5, 2.0


class LabelledFeatures(NamedTuple):
    """The `[N, D]` features of some rows, and their labels."""

    features: np.ndarray
    targets: Targets


class StackingWeights(NamedTuple):
    """The weights that combine the probes, and the results of cross-validating them."""

    weights: np.ndarray
    """The weight of each probe, which applies after its scores are multiplied by its entry in `scales`."""
    scales: np.ndarray
    """The factor that gives each probe's scores a mean square of 1, or 0 if its scores are all nearly zero."""
    biases: np.ndarray
    loss: float
    accuracy: float | None
    accuracies: list[float | None]
    """The held-out accuracy of each probe alone. It is None for multi-label data, or if no row was held out."""
    inverse_temperature: float
    """The factor that the final logits are multiplied by."""
    held_out_rows: int
    recalls: list[float | None]
    """Each class's held-out recall, or None for a class with no held-out rows. It is empty for multi-label data."""


def assign_folds(targets: Targets, texts: Sequence[str], seed: int) -> np.ndarray:
    """Return each row's cross-validation fold, stratified by class.

    Copies of a text go in the same fold, so that none is predicted from its own copy.
    """
    rarest = np.where(targets.matrix > 0, targets.matrix.sum(axis=0), np.inf).argmin(axis=1).tolist()
    dealt, fold_of = Counter[int](), dict[str, int]()
    for at in np.random.default_rng(seed).permutation(len(texts)).tolist():
        if texts[at] not in fold_of:
            fold_of[texts[at]] = dealt[rarest[at]] % _FOLDS
            dealt[rarest[at]] += 1
    return np.array([fold_of[text] for text in texts])


def weigh(
    probes: Sequence[Probe], train: LabelledFeatures, folds: np.ndarray, dev: LabelledFeatures | None = None
) -> StackingWeights:
    """Fit the probes' weights to their cross-validated scores on `train`, and to their scores on `dev` if given."""
    scores, targets = _held_out(probes, train, folds, dev)
    sample = scores if len(scores) else _scores(probes, train, train.features)
    spreads = np.sqrt((sample**2).mean(axis=(0, 1)))
    scales = np.where(spreads > 1e-5, 1 / np.maximum(spreads, 1e-5), 0)
    scores, shares = scores * scales.astype(np.float32), train.targets.shares()
    kinds = [probe.projection is None or probe.rule for probe in probes]  # each kind shares one prior weight
    prior = [(_WEIGHT_OF_FEATURES if kind is True else _WEIGHT_OF_WORDS) / kinds.count(kind) for kind in kinds]
    biases = np.log(shares) if targets.exclusive else logit(shares)
    weights, biases, loss = _likeliest_weights(scores, targets, np.log(prior), biases)
    alone = [
        _accuracy(probe_scores, targets) if targets.exclusive else None for probe_scores in np.moveaxis(scores, 2, 0)
    ]
    logits = scores @ weights + biases
    right = logits.argmax(axis=1) == targets.matrix.argmax(axis=1)
    recalls = [float(right[rows > 0].mean()) if rows.any() else None for rows in targets.matrix.T] * targets.exclusive
    return StackingWeights(
        weights,
        scales,
        biases,
        loss,
        _accuracy(logits, targets),
        alone,
        _inverse_temperature(logits, targets),
        len(logits),
        recalls,
    )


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


def self_trained(
    probes: Sequence[Probe],
    stacking_weights: StackingWeights,
    train: LabelledFeatures,
    head: LinearHead,
    unlabelled: np.ndarray,
) -> LinearHead:
    """Refit the probes, adding the more confident half of each predicted class of `unlabelled` as pseudo-labels.

    Self-training raises confidence more than accuracy, so the logits are scaled back to their earlier mean confidence.
    `head` is returned unchanged if the class frequencies of these rows differ much from those of the training rows,
    because the rare classes would then be learned mostly from mistakes.
    """
    exclusive, logits = train.targets.exclusive, head(unlabelled)
    if exclusive and _has_shifted(predicted_shares(logits), train.targets.shares()):
        return head

    def confidences(logits: np.ndarray) -> np.ndarray:
        return softmax(logits, axis=1).max(axis=1) if exclusive else expit(np.abs(logits)).prod(axis=1)

    guesses, order = logits.argmax(axis=1), np.argsort(-confidences(logits), kind="stable")
    by_class = (order[guesses[order] == label] for label in np.unique(guesses))
    taken = np.concatenate([indices[: (len(indices) + 1) // 2] for indices in by_class])
    believed = guesses[taken, None] == np.arange(logits.shape[1]) if exclusive else logits[taken] > 0
    targets = Targets(np.concatenate([train.targets.matrix, believed]), exclusive)
    taught = combine(
        probes, stacking_weights, LabelledFeatures(np.concatenate([train.features, unlabelled[taken]]), targets)
    )
    bolder, wanted = taught(unlabelled), confidences(logits).mean()
    scale = minimize_scalar(lambda factor: abs(confidences(factor * bolder).mean() - wanted), bounds=(0.1, 1)).x
    return taught.times(scale)


def _has_shifted(found: np.ndarray, expected: np.ndarray) -> bool:
    """Return whether two class distributions differ by more than `_MOST_SHIFT` in total variation distance."""
    return bool(np.abs(found - expected).sum() / 2 > _MOST_SHIFT)


def _fitted(probe: Probe, train: LabelledFeatures) -> LinearHead:
    found = probe.rule(probe.inputs(train.features), train.targets)
    return (
        LinearHead(*(part - part.mean(axis=-1, keepdims=True) for part in found)) if train.targets.exclusive else found
    )


def _scores(probes: Sequence[Probe], train: LabelledFeatures, features: np.ndarray) -> np.ndarray:
    """Fit the K probes on `train`, and return their `[N, C, K]` scores for `features`."""
    return np.stack([_fitted(probe, train)(probe.inputs(features)) for probe in probes], axis=2).astype(np.float32)


def _held_out(
    probes: Sequence[Probe], train: LabelledFeatures, folds: np.ndarray, dev: LabelledFeatures | None
) -> tuple[np.ndarray, Targets]:
    """Return the probes' `[N, C, K]` scores for the held-out rows of each fold and the dev rows, and their targets."""
    features, targets = train
    scores, gold = [np.zeros((0, targets.matrix.shape[1], len(probes)), np.float32)], [targets.matrix[:0]]
    for fold in np.unique(folds):
        rest, held = (
            LabelledFeatures(features[folds != fold], targets.only(folds != fold)),
            np.flatnonzero(folds == fold),
        )
        if targets.exclusive:  # skip rows whose class has no rows left to train on
            held = held[targets.matrix[held] @ rest.targets.matrix.sum(axis=0) > 0]
        if len(held) and len(rest.features) > 1:
            held = _at_most(held, _MOST_ROWS_JUDGED * len(held) // len(folds) + 1)
            scores.append(_scores(probes, rest, features[held]))
            gold.append(targets.matrix[held])
    if dev is not None:
        held = _at_most(np.arange(len(dev.features)), _MOST_ROWS_JUDGED)
        scores.append(_scores(probes, train, dev.features[held]))
        gold.append(dev.targets.matrix[held])
    return np.concatenate(scores), Targets(np.concatenate(gold), targets.exclusive)


def _at_most(indices: np.ndarray, count: int) -> np.ndarray:
    return np.random.default_rng(0).permutation(indices)[:count]


def _likeliest_weights(
    scores: np.ndarray, targets: Targets, prior: np.ndarray, biases: np.ndarray
) -> tuple[np.ndarray, np.ndarray, float]:
    """Return the maximum a posteriori probe weights, the biases, and the penalised loss per row.

    The biases are fitted only for multi-label data, where no softmax makes the labels compete.
    """
    count, gold = len(prior), targets.matrix
    precision = np.linalg.inv(_PROBE_SPREAD**2 * np.eye(count) + _SHARED_SPREAD**2)

    def loss_and_gradient(point: np.ndarray) -> tuple[float, np.ndarray]:
        weights, moves, pull = np.exp(prior + point[:count]), point[count:], precision @ point[:count]
        logits = np.einsum("nck,k->nc", scores, weights) + biases + moves  # einsum casts without a copy
        if targets.exclusive:
            log_probs = log_softmax(logits, axis=1)
            loss, errors = -(log_probs * gold).sum(), np.exp(log_probs) - gold
        else:
            loss, errors = (np.logaddexp(0, logits) - logits * gold).sum(), expit(logits) - gold
        by_bias = (errors.sum(axis=0) + moves / _BIAS_SPREAD**2) * (not targets.exclusive)
        penalty = (pull @ point[:count] + moves @ moves / _BIAS_SPREAD**2) / 2
        return loss + penalty, np.concatenate([np.einsum("nc,nck->k", errors, scores) * weights + pull, by_bias])

    start = np.zeros(count + len(biases))
    best = minimize(loss_and_gradient, start, jac=True, method="L-BFGS-B", bounds=[(-12, 12)] * len(start))
    return np.exp(prior + best.x[:count]), biases + best.x[count:], float(best.fun) / max(len(gold), 1)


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
    softened = np.where(gold > 0, 1 - doubt, doubt / (gold.shape[1] - 1))
    return float(
        minimize_scalar(lambda factor: -(log_softmax(factor * logits, axis=1) * softened).sum(), bounds=(0.05, 1)).x
    )


def _accuracy(logits: np.ndarray, targets: Targets) -> float | None:
    if not len(logits):
        return None
    if targets.exclusive:
        return float((logits.argmax(axis=1) == targets.matrix.argmax(axis=1)).mean())
    return float(((logits > 0) == (targets.matrix > 0)).all(axis=1).mean())
