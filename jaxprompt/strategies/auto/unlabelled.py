"""Learning from unlabelled texts, by self-training and by estimating how common each class is among them."""

import numpy as np
from scipy.special import expit, softmax

from jaxprompt.strategies.auto.candidates import Candidate
from jaxprompt.strategies.auto.probes import LinearHead, Targets
from jaxprompt.strategies.auto.stacking import NEVER_HELD_OUT, LabelledFeatures, StackingWeights, combine, weigh

_NOISE_MARGIN = 2.0  # a change in the predictions counts only where its square is above this many times its variance
_LEAST_FRACTION = 0.25  # no class's share is lowered to less than this fraction of its share of the training rows
_ROWS_OF_PSEUDO_LABELS, _ROUNDS = 4, 2
_MOST_IMBALANCE = 2  # self-training needs the largest class to have at most this many times the smallest's rows
_LEAST_SPREAD = 1e-3  # the scores of one text, or of copies of it, vary by less than this
_TRUST = 0.5  # the biases move this far towards the estimated shares, because a wrong estimate harms rare classes


def learn_from_unlabelled(best: Candidate, unlabelled: np.ndarray) -> tuple[LinearHead, np.ndarray | None]:
    """Return a head that has learned from the `[N, D]` unlabelled features, and the classes' estimated shares there.

    There are no shares for multi-label data, if no row could be held out, or if the user has weighted the rows.
    """
    probes, stacked, train = best.probes, best.stacking_weights, best.train
    is_described = not all(probe.needs_rows for probe in probes)
    if is_described and (~best.made_up).sum() < _ROWS_OF_PSEUDO_LABELS * len(stacked.biases):
        return _from_descriptions(best, unlabelled), None
    without_biases = stacked._replace(biases=0 * stacked.biases)
    taught = combine(probes, without_biases, train)
    scores, counts = taught(unlabelled), train.targets.matrix.sum(axis=0)
    # A class that is already small gets worse pseudo-labels than the others, and would lose still more rows to them.
    if not train.targets.exclusive or counts.max() <= _MOST_IMBALANCE * counts.min():
        pseudo = _pseudo_labelled(train, unlabelled, scores, stacked.biases, counts.mean())
        taught = _rescaled(combine(probes, without_biases, train.plus(pseudo)), unlabelled, scores)
    head = LinearHead(taught.weights, taught.biases + stacked.biases.astype(np.float32))
    head = head.times(stacked.inverse_temperature)
    if not train.targets.exclusive or train.targets.weights is not None or not len(stacked.held_out.logits):
        return head, None
    before = train.targets.shares() / train.targets.shares().sum()
    shares = _estimated_shares(stacked, scores, before)
    return LinearHead(head.weights, head.biases + _TRUST * np.log(shares / before).astype(np.float32)), shares


def _rescaled(head: LinearHead, unlabelled: np.ndarray, scores: np.ndarray) -> LinearHead:
    """Give a self-trained head the mean and the spread of the earlier `scores` on the unlabelled texts.

    Self-training raises confidence more than accuracy, and drifts towards some classes.
    """
    if (spread := _spread(head(unlabelled))) > _LEAST_SPREAD:
        head = head.times(_spread(scores) / spread)
    return LinearHead(head.weights, head.biases + (scores - head(unlabelled)).mean(axis=0))


def _from_descriptions(best: Candidate, unlabelled: np.ndarray) -> LinearHead:
    """Self-train a model that has too few real rows to give its fitted probes much weight."""
    stacked, train = best.stacking_weights, best.train
    head = combine(best.probes, stacked, train).times(stacked.inverse_temperature)
    scores = head(unlabelled)
    if (spread := _spread(scores)) < _LEAST_SPREAD:
        return head
    for _ in range(_ROUNDS):
        pseudo = _pseudo_labelled(train, unlabelled, scores, stacked.biases, _ROWS_OF_PSEUDO_LABELS)
        replaced = best.made_up & (train.targets.matrix @ pseudo.targets.matrix.sum(axis=0) > 0)
        both = train.only(~replaced).plus(pseudo)
        # Cross-validating pseudo-labels would only reward the probes that made them.
        folds, rows = np.full(len(both.features), NEVER_HELD_OUT), (~best.made_up).sum()
        weights = weigh(best.probes, both, folds, rows + pseudo.targets.given_weights().sum())
        head = combine(best.probes, weights._replace(biases=stacked.biases), both)
        scores = head(unlabelled)
    return head.times(spread / (_spread(scores) + 1e-12))


def _pseudo_labelled(
    train: LabelledFeatures, unlabelled: np.ndarray, scores: np.ndarray, biases: np.ndarray, most_weight: float
) -> LabelledFeatures:
    """Return the more confident half of each predicted class, labelled with that class.

    A class's pseudo-labels together weigh no more than `most_weight` real rows. Without that limit, a class that
    is rare among the unlabelled texts would be learned mostly from mistakes.
    """
    exclusive = train.targets.exclusive
    logits = scores if exclusive else scores + biases  # the training rows' class shares may not be those of these texts
    confidences = softmax(logits, axis=1).max(axis=1) if exclusive else expit(np.abs(logits)).prod(axis=1)
    guesses, order = logits.argmax(axis=1), np.argsort(-confidences, kind="stable")
    by_class = (order[guesses[order] == label] for label in np.unique(guesses))
    taken = np.concatenate([indices[: (len(indices) + 1) // 2] for indices in by_class])
    believed = guesses[taken, None] == np.arange(logits.shape[1]) if exclusive else logits[taken] > 0
    weights = np.minimum(1, most_weight / np.bincount(guesses[taken])[guesses[taken]])
    return LabelledFeatures(unlabelled[taken], Targets(believed.astype(np.float32), exclusive, weights))


def _estimated_shares(stacked: StackingWeights, scores: np.ndarray, before: np.ndarray) -> np.ndarray:
    """Estimate the class shares of the texts with these `[N, C]` scores. `before` has those of the training rows.

    The held-out rows show what the mean prediction would be if the shares had not changed (Lipton, Wang and Smola
    2018). The shares move by the part of the difference that sampling noise does not explain.
    """
    held_out, gold = stacked.held_out.logits - stacked.biases, stacked.held_out.targets.matrix
    held_out, found = (softmax(stacked.inverse_temperature * logits, axis=1) for logits in (held_out, scores))
    if not (counts := gold.sum(axis=0)).all() or len(gold) <= len(counts):
        return before
    by_class = gold.T @ held_out / counts[:, None]
    variance = ((held_out - gold @ by_class) ** 2).sum() / (len(gold) - len(counts))
    noise = variance * (before**2 / counts).sum() + found.var(axis=0).sum() / len(found)
    change = found.mean(axis=0) - before @ by_class
    change *= max(0, 1 - _NOISE_MARGIN * noise / (change @ change + 1e-12))
    shares = np.maximum(before + change, _LEAST_FRACTION * before)
    return shares / shares.sum()


def _spread(scores: np.ndarray) -> float:
    return float(np.sqrt(scores.var(axis=0).mean()))
