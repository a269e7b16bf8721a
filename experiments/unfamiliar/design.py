"""Learn the prior weights of `auto`'s probes across tasks, and measure what each kind of evidence adds.

    python experiments/unfamiliar/design.py

It scores on `held_out.csv` and never opens `test.csv`. In the table, each task is scored with prior weights that were
learned from the other tasks. The factors that it prints last are learned from all of them, and go in `priors.py`.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import cache  # noqa: F401
import numpy as np
import pandas as pd
from scipy.optimize import minimize
from scipy.special import log_softmax
from sklearn.metrics import f1_score
from tasks import GROUPS, SEEDS, SHOTS, TASKS, draw, part

from jaxprompt.methods.core.memory import LabelledRows
from jaxprompt.options import Options
from jaxprompt.prompts.class_names import words_from_names
from jaxprompt.strategies.auto import priors, stacking
from jaxprompt.strategies.auto.candidates import CandidateFitter
from jaxprompt.strategies.auto.evidence import build_probes
from jaxprompt.strategies.auto.probes import Probe, Targets
from jaxprompt.strategies.auto.readers import choose_readers
from jaxprompt.strategies.auto.stacking import LabelledFeatures
from jaxprompt.strategies.auto.strategy import Auto
from jaxprompt.strategies.runtime import Runtime
from jaxprompt.strategies.training_data import TrainingData

TRAITS = list(priors.LOG_FACTORS)
ABLATIONS: dict[str, Callable[[Probe], bool]] = {
    "All the evidence": lambda probe: False,
    "No first model": lambda probe: probe.reader == 0,
    "No later encoder": lambda probe: "later encoder" in probe.traits,
    "No means of hidden states": lambda probe: "mean states" in probe.traits,
    "No scores of label words": lambda probe: "label words" in probe.traits,
    "No character n-grams": lambda probe: "character n-grams" in probe.traits,
    "No openings and endings": lambda probe: bool({"opening", "ending"} & {*probe.traits}),
}


class Fit(NamedTuple):
    """The probes' standardised `[N, C, K]` scores for one draw of training rows."""

    task: str
    shots: int
    probes: list[Probe]
    traits: np.ndarray
    cross_validated: np.ndarray
    targets: Targets
    held_out: np.ndarray
    gold: np.ndarray


def fits(task: str) -> Iterator[Fit]:
    classes, options, readers = sorted(set(part(task, "train").label)), Options(verbose=False), None
    names = words_from_names(classes)

    def labelled(table: pd.DataFrame) -> LabelledRows:
        return LabelledRows([{"text": text} for text in table.text], np.searchsorted(classes, table.label))

    held_out = labelled(part(task, "held_out"))
    for shots in SHOTS:
        for seed in SEEDS[: 1 if len(classes) > 20 else None]:
            data = TrainingData(("text",), classes, None, {}, labelled(draw(task, shots, seed)), None)
            readers = readers or choose_readers(options, Auto(), data, names)
            fitter = CandidateFitter(Runtime(options), data, readers.settings)
            readings = fitter.read([*readers.rivals, *readers.kept], data.train.rows, held_out.rows)
            features = fitter.joined([reading.train for reading in readings], data.train.rows)
            train = LabelledFeatures(features, fitter.targets(data.train))
            probes, _ = build_probes(readings, train, readers.settings)
            folds = stacking.assign_folds(train.targets, [row["text"] for row in data.train.rows], 0)
            scores, targets, _ = stacking._held_out(probes, train, folds, None)
            new = stacking.probe_scores(probes, train, fitter.joined([one.dev for one in readings], held_out.rows))
            spreads = np.sqrt((scores**2).mean(axis=(0, 1)))
            traits = (
                pd.DataFrame(priors.traits(probes, train.targets))
                .reindex(columns=[*TRAITS, "opening", "ending"])
                .fillna(0)
            )
            yield Fit(task, shots, probes, traits.to_numpy(), scores / spreads, targets, new / spreads, held_out.labels)


def learn(found: list[Fit], start: np.ndarray | None = None) -> np.ndarray:
    """Return the log factors, and then each fit's log scale, that minimise the class-balanced loss on held-out rows."""
    count, draws = len(TRAITS), pd.Series([fit.task for fit in found]).value_counts()

    def loss_and_gradient(point: np.ndarray) -> tuple[float, np.ndarray]:
        loss, gradient = 0.01 * point[:count] @ point[:count], np.zeros_like(point)
        gradient[:count] = 0.02 * point[:count]
        for at, fit in enumerate(found, count):
            weights = np.exp(fit.traits @ [*point[:count], priors.EDGE, priors.EDGE] + point[at]) / len(fit.probes)
            flat, rows = fit.held_out.reshape(-1, len(weights)), np.arange(len(fit.gold))
            log_probs = log_softmax((flat @ weights.astype(np.float32)).reshape(len(rows), -1), axis=1)
            by_row = 1 / np.bincount(fit.gold)[fit.gold]
            by_row /= by_row.sum() * np.log(log_probs.shape[1]) * draws[fit.task]
            errors = np.exp(log_probs)
            errors[rows, fit.gold] -= 1
            by_probe = (errors * by_row[:, None].astype(np.float32)).ravel() @ flat * weights
            loss -= by_row @ log_probs[rows, fit.gold]
            gradient[:count] += by_probe @ fit.traits[:, :count]
            gradient[at] += by_probe.sum()
        return loss, gradient

    first = np.zeros(count + len(found)) if start is None else start
    return minimize(
        loss_and_gradient, first, jac=True, method="L-BFGS-B", options={"maxiter": 60 if start is None else 15}
    ).x


def score(fit: Fit, factors: np.ndarray, left_out: Callable[[Probe], bool], adapt: bool = True) -> float:
    kept = ~np.array(list(map(left_out, fit.probes)))
    weights, biases = np.exp(fit.traits @ [*factors, priors.EDGE, priors.EDGE])[kept], np.log(fit.targets.shares())
    weights *= priors.TOTAL / weights.sum()
    if adapt:
        prior = priors.Prior(
            np.log(weights), priors.prior_over_weights(fit.probes, fit.targets, len(fit.gold)).covariance[kept][:, kept]
        )
        weights, *_ = stacking._likeliest_weights(fit.cross_validated[..., kept], fit.targets, prior, biases)
    return 100 * f1_score(fit.gold, (fit.held_out[..., kept] @ weights + biases).argmax(axis=1), average="macro")


def report(found: list[Fit]) -> None:
    everywhere, count, lines = learn(found), len(TRAITS), []
    for task in dict.fromkeys(fit.task for fit in found):
        others = np.array([fit.task != task for fit in found])
        start = np.concatenate([everywhere[:count], everywhere[count:][others]])
        factors = learn([fit for fit in found if fit.task != task], start)[:count]
        group = next(name for name, tasks in GROUPS.items() if task in tasks)
        for fit in (fit for fit in found if fit.task == task and fit.shots == 8):
            scores = {name: score(fit, factors, left_out) for name, left_out in ABLATIONS.items()}
            scores["The prior weights alone"] = score(fit, factors, ABLATIONS["All the evidence"], adapt=False)
            scores["Equal prior weights"] = score(fit, 0 * factors, ABLATIONS["All the evidence"])
            lines.append({"group": group, "task": task} | scores)
    by_task = pd.DataFrame(lines).groupby(["group", "task"], sort=False).mean()
    print(
        by_task.T.round(1).to_string(), by_task.groupby("group", sort=False).mean().T.round(1).to_string(), sep="\n\n"
    )
    print(dict(zip(TRAITS, everywhere[:count].round(2).tolist(), strict=True)))


if __name__ == "__main__":
    report([fit for task in TASKS for fit in fits(task)])
