"""Co-training (Lang, Agrawal, Kim and Sontag 2022): a prompted model and a small one label texts for each other."""

import json
import math
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np
from scipy.special import softmax

from jaxprompt import functional as F
from jaxprompt.data.io.atomic import replacing
from jaxprompt.errors import JaxpromptError, listing
from jaxprompt.strategies.cotrain.settings import CoTrainSettings

_VALIDATION_SHARE = 0.2
_FEWEST_TO_VALIDATE = 10
_SMALLEST_CLASS, _MOST_REPEATS = 0.01, 10
_FIRST_COLLAPSE, _LATER_COLLAPSE = 0.02, 0.25
_MOST_DRIFT = 0.03
_LEAST_AGREEMENT = 0.1  # as a fraction of the way from chance to perfect agreement


class PseudoLabels(NamedTuple):
    """Some of the unlabelled texts, as indices into the pool, and the labels that a model gave them."""

    places: list[int]
    labels: list[int]


class Student(Protocol):
    """The interface for training and running one of the two models of co-training."""

    def learn(self, train: PseudoLabels, check: PseudoLabels | None) -> Any:
        """Return a newly trained model. `train` may list a text more than once, and `check` is the dev set."""

    def look(self, model: Any) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the model's `[N, C]` logits for the unlabelled texts, and its `[N, D]` features or None."""


class SmallStudent(Student, Protocol):
    """The interface of the small model, which always has features."""

    def features(self, model: Any | None) -> np.ndarray:
        """Return the model's features for the unlabelled texts, or the untrained backbone's if `model` is None."""


class Turn(NamedTuple):
    """One model's labels for the unlabelled texts.

    The other model trains on `train`, and its best checkpoint is chosen on `check`.
    """

    labels: list[int]
    train: PseudoLabels
    check: PseudoLabels
    imbalanced: bool = False
    """Whether the classes really differ in size, so that training must not balance them.

    Only the first turn sets this.
    """


class CoTrained(NamedTuple):
    """The two models that co-training keeps, and a report on each turn."""

    prompted: Any
    small: Any
    """The small model, or None if the first one was worse than the prompted model that taught it."""
    rounds: list[dict[str, Any]]
    shares: list[float] | None = None
    """The class shares that the small model should be made to predict, if its own have drifted."""


def cotrain(
    settings: CoTrainSettings,
    students: tuple[Student, SmallStudent],
    start: Callable[[], Any],
    is_imbalanced: Callable[[Any, np.ndarray], bool],
    classes: Sequence[Any],
    seed: int,
    journal: Path,
    say: Callable[[str], None],
) -> CoTrained:
    """Run co-training, and return the last good models.

    The prompted model, which is `start()` at first, takes the even turns, and the small model takes the odd turns. Each
    model depends only on the turn before it, so an interrupted run can resume from the turns saved in the file
    `journal`.
    """
    turns, reports = _read_journal(journal), []
    models: dict[int, Any] = {}

    def model(number: int) -> Any:
        if number not in models:
            if number:
                _, train, check, _ = turns[number - 1]
                checked = check if len(check.places) >= _FEWEST_TO_VALIDATE else None
                models[number] = students[number % 2].learn(train if turns[0].imbalanced else _evened(train), checked)
            else:
                models[number] = start()
            models.pop(number - 4, None)
        return models[number]

    sound = -1
    for number in range(2 if settings.distill else 2 * settings.rounds + 1):
        if number == len(turns):
            logits, features = students[number % 2].look(model(number))
            if features is None and settings.select == "cut":
                features = students[1].features(model(number - 1) if number else None)
            coverage = min(settings.coverage + number // 2 * settings.growth, 1.0)
            imbalanced = number == 0 and is_imbalanced(model(0), logits)
            turns.append(
                _take_turn(logits, features, settings, coverage, [seed, number])._replace(imbalanced=imbalanced)
            )
            with replacing(journal) as partial:
                partial.write_text(json.dumps(turns))
        reports.append(report := _report(turns, number, classes))
        say(_describe(report))
        if report["collapsed"] and not number:
            journal.unlink()
            raise JaxpromptError(
                "The prompted model puts almost every text in one class, so there is nothing to learn from. "
                "Add the method 'calibrate', or change the prompt."
            )
        if fault := "collapsed towards one class" if report["collapsed"] else _fault(turns[0], turns[number], classes):
            warnings.warn(
                f"In round {report['round']} the {report['model']} model {fault}, so co-training stopped and kept "
                + ("the models from before it." if number > 1 else "the prompted model that it started from."),
                stacklevel=2,
            )
            break
        sound = number
    last_prompted, last_small = sound - sound % 2, sound - 1 + sound % 2
    shares = _undrifted_shares(turns[0], turns[last_small], len(classes)) if sound else None
    outcome = CoTrained(model(last_prompted), model(last_small) if sound else None, reports, shares)
    name, kept = (
        ("small", turns[last_small]) if settings.keep == "small" and sound else ("prompted", turns[last_prompted])
    )
    if lost := [label for at, label in enumerate(classes) if at not in set(kept.labels)]:
        warnings.warn(f"The {name} model gives no text the label {listing(lost)}.", stacklevel=2)
    journal.unlink(missing_ok=True)
    return outcome


def _undrifted_shares(first: Turn, last: Turn, classes: int) -> list[float] | None:
    """Return corrected class shares for the `last` turn, or None if its own are plausible.

    Models that learn from each other's mistakes drift towards some class. With unequal classes, the common one must
    not become rarer than the prompt found it. Otherwise each share may only move from the prompt's towards an even one.
    """
    start, end = (np.bincount(turn.labels, minlength=classes) / len(turn.labels) for turn in (first, last))
    if first.imbalanced:
        return start.tolist() if end[start.argmax()] < start.max() else None
    bounded = np.clip(end, np.minimum(start, 1 / classes), np.maximum(start, 1 / classes))
    return (bounded / bounded.sum()).tolist() if np.abs(end - bounded).max() > _MOST_DRIFT else None


def _fault(first: Turn, turn: Turn, classes: Sequence[Any]) -> str | None:
    """Return a phrase that says how this turn's model is worse than the first prompted model, or None if it is not."""
    before, now = (np.bincount(each.labels, minlength=len(classes)) for each in (first, turn))
    if lost := [
        label
        for label, old, new in zip(classes, before, now, strict=True)
        if not new and old >= _FIRST_COLLAPSE * before.sum()
    ]:
        return f"stopped predicting {listing(lost)}"
    surest, chance = np.array(first.train.labels), 1 / len(set(first.train.labels))
    agreement = balanced_accuracy(surest, np.array(turn.labels)[first.train.places])
    if agreement < chance + _LEAST_AGREEMENT * (1 - chance):
        return "did no better than chance on the texts that the prompt was surest of"
    return None


def _evened(chosen: PseudoLabels) -> PseudoLabels:
    """Return the pseudo-labels with the texts of rarer classes repeated.

    A model that is trained on noisy, imbalanced labels would make even more imbalanced predictions.
    """
    labels, indices = np.array(chosen.labels), np.array(chosen.places)
    classes, counts = np.unique(labels, return_counts=True)
    sizes = np.minimum(counts.max(), _MOST_REPEATS * counts)
    repeated = [np.resize(indices[labels == label], size) for label, size in zip(classes, sizes, strict=True)]
    return PseudoLabels(np.concatenate(repeated).tolist(), np.repeat(classes, sizes).tolist())


def _take_turn(
    logits: np.ndarray, features: np.ndarray | None, settings: CoTrainSettings, coverage: float, seed: list[int]
) -> Turn:
    """Label the unlabelled texts, split them into a training part and a dev part, and select the best of each part."""
    labels, confidence = logits.argmax(axis=1), softmax(logits, axis=1).max(axis=1)

    def choose(indices: np.ndarray) -> PseudoLabels:
        if not len(indices):
            return PseudoLabels([], [])
        count, scores = max(1, math.floor(round(coverage * len(indices), 9))), confidence[indices]
        if features is not None and settings.select != "confidence" and len(set(labels[indices])) > 1:
            scores = -_cut_statistic(features[indices], labels[indices], logits.shape[1], k=settings.neighbours)
        # A model is most confident of its commonest class. Without a minimum for the others, it would grow each turn.
        shares = np.bincount(labels[indices], minlength=logits.shape[1]) / len(indices)
        least = np.maximum(np.where(shares < 1 / len(shares), shares, 0), _SMALLEST_CLASS) * count
        least = np.maximum(least.astype(int), 1)
        marked = F.select_confident(scores, labels[indices], count, per_class=least[labels[indices]])
        kept = np.sort(indices[np.asarray(marked)])
        return PseudoLabels(kept.tolist(), labels[kept].tolist())

    order = np.random.default_rng([*seed, 5]).permutation(len(labels))
    check, train = np.split(order, [int(_VALIDATION_SHARE * len(order))])
    return Turn(labels.tolist(), choose(train), choose(check))


_cut_statistic = jax.jit(F.cut_statistic, static_argnums=2, static_argnames="k")


def _report(turns: Sequence[Turn], number: int, classes: Sequence[Any]) -> dict[str, Any]:
    """Return a turn's statistics, including whether its predictions have collapsed towards one class.

    The first two turns may disagree about the class balance, so later turns are compared with the more imbalanced one.
    """

    def shares(at: int) -> np.ndarray:
        return np.bincount(turns[at].labels, minlength=len(classes)) / len(turns[at].labels)

    balance = shares(number)
    least = _FIRST_COLLAPSE if number < 2 else _LATER_COLLAPSE * min(1 - shares(at).max() for at in (0, 1))
    return {
        "round": (number + 1) // 2,
        "model": "small" if number % 2 else "prompted",
        "trained_on": len(turns[number - 1].train.places) if number else 0,
        "balance": dict(zip(classes, balance.tolist(), strict=True)),
        "agreement": float(np.mean(np.equal(turns[number].labels, turns[number - 1].labels))) if number else None,
        "collapsed": bool(round(1 - balance.max() - least, 9) <= 0),
    }


def _describe(report: dict[str, Any]) -> str:
    largest = sorted(report["balance"].items(), key=lambda item: -item[1])[:6]
    shares = ", ".join(f"{label!r} {share:.0%}" for label, share in largest)
    text = f"Round {report['round']}, {report['model']} model: {shares}"
    if report["agreement"] is None:
        return f"{text}."
    return f"{text}; trained on {report['trained_on']:,} texts; agrees with the other on {report['agreement']:.0%}."


def _read_journal(path: Path) -> list[Turn]:
    """Return the turns that an interrupted run saved, or an empty list if the file is missing or damaged."""
    try:
        turns = json.loads(path.read_bytes())
        return [
            Turn(labels, PseudoLabels(*train), PseudoLabels(*check), imbalanced)
            for labels, train, check, imbalanced in turns
        ]
    except (FileNotFoundError, ValueError, TypeError):
        return []


def balanced_accuracy(gold: np.ndarray, predicted: np.ndarray) -> float:
    """Return the mean recall of the classes that occur in `gold`."""
    return float(np.mean([np.mean(predicted[gold == label] == label) for label in np.unique(gold)]))
