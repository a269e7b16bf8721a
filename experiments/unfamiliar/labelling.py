"""Measure the loop from a list of classes to a trusted model. Each result is kept in `experiments/results/`.

python experiments/unfamiliar/labelling.py names     # no rows, beside bart_peer.py and plain embedding similarity
python experiments/unfamiliar/labelling.py curve     # from 0 to 256 random rows
python experiments/unfamiliar/labelling.py suggest   # suggested rows against random ones
python experiments/unfamiliar/labelling.py novelty   # rows of no known class
python experiments/unfamiliar/labelling.py review    # flipped labels

A task whose result is already stored is not measured again, so delete a check's file to repeat it. Designs were chosen
on other rows, which `--part held_out` scores.
"""

import argparse
import json
from collections.abc import Iterator

import cache
import numpy as np
import pandas as pd
from sklearn.metrics import f1_score, roc_auc_score
from tasks import GROUPS, RESULTS, SEEDS, draw, part, resumed

from jaxprompt import PromptClassifier
from jaxprompt.prompts.class_names import plain_words
from jaxprompt.strategies.auto.readers import ENCODER_FOR_MANY_CLASSES

SIZES = (0, 4, 8, 16, 32, 64, 128, 256)
# These are the rows in a round of labelling, and in the pool.
ROUNDS = {"banking77": (80, 3500), "clinc150": (120, 4350), "promise_requirements": (20, 256), "acl_arc": (20, 256)}


def described(task: str) -> PromptClassifier:
    return PromptClassifier(descriptions=sorted(set(part(task, "train").label)), verbose=False)


def macro_f1(rows: pd.DataFrame, guesses: np.ndarray) -> float:
    return 100 * f1_score(rows.label, guesses, average="macro", labels=rows.label.unique())


def score(classifier: PromptClassifier, rows: pd.DataFrame) -> float:
    return macro_f1(rows, classifier.predict(rows.text))


def names(task: str, scored: str) -> Iterator[dict]:
    """Score the first 100 rows, which are those that BART predicted, or all the rows if there are many classes."""
    classifier, bart = described(task), json.loads((RESULTS / "unfamiliar-bart.json").read_text())
    classes = classifier.classes_
    rows = part(task, scored).head(100 if len(classes) < 20 else None)
    guesses = classifier.predict(rows.text)
    line = {"names": macro_f1(rows, guesses), "accuracy": 100 * np.mean(guesses == rows.label)}
    if task in GROUPS["English"]:
        texts, words = (cache.embed(ENCODER_FOR_MANY_CLASSES, one) for one in (rows.text, map(plain_words, classes)))
        line["similarity"] = macro_f1(rows, classes[(texts @ words.T).argmax(axis=1)])
    if len(classes) > 20:
        line["with texts"] = score(classifier.fit(unlabeled=part(task, "train").text.head(2000)), rows)
    if task in bart and scored == "test":
        line["BART"] = macro_f1(rows, classes[bart[task]])
    yield line


def curve(task: str, scored: str) -> Iterator[dict]:
    rows, pool = part(task, scored), part(task, "train").head(max(SIZES))
    for seed in SEEDS[:3]:
        order = pool.sample(frac=1, random_state=seed)
        yield {str(size): score(described(task).fit(order.head(size) if size else None), rows) for size in SIZES}


def suggest(task: str, scored: str) -> Iterator[dict]:
    batch, size = ROUNDS[task]
    for seed in SEEDS:
        # `suggest` uses no random numbers, so each run has its own part of the pool.
        rows, pool = part(task, scored), part(task, "train").head(size).sample(frac=0.8, random_state=seed)
        line, chosen, classifier = {}, pool.head(0), described(task).fit()
        for rounds in (1, 2, 3):
            chosen = pd.concat([chosen, pool.loc[classifier.suggest(pool.text, rows=batch).index]])
            line[f"suggested {rounds}"] = score(classifier.fit(chosen), rows)
        yield line | {f"random {at}": score(described(task).fit(pool.head(at * batch)), rows) for at in (1, 3, 5)}


def novelty(task: str, scored: str) -> Iterator[dict]:
    for seed in SEEDS[:3]:
        train, rows = draw(task, 8, seed), part(task, scored)
        if task == "clinc150":  # no such row is trained on, so those of the training file can be scored too
            unknown = ["out of scope"]
            rows = pd.concat([rows, part(task, "train").query("label in @unknown")])
        else:
            unknown = np.random.default_rng(seed).choice(sorted(set(train.label)), 19, replace=False)
        found = PromptClassifier(verbose=False).fit(train[~train.label.isin(unknown)]).predict_frame(rows.text)
        aurocs = (100 * roc_auc_score(rows.label.isin(unknown), by) for by in (found.novelty, -found.confidence))
        yield dict(zip(("novelty", "confidence"), aurocs, strict=True))


def review(task: str, scored: str) -> Iterator[dict]:
    # A review needs no test rows, so designs were chosen on two draws and results use the other three.
    for seed in SEEDS[:3] if scored == "test" else SEEDS[3:]:
        rows, random = draw(task, 16, seed).copy(), np.random.default_rng(seed)
        flipped, classes = random.choice(rows.index, round(0.1 * len(rows)), replace=False), sorted(set(rows.label))
        rows.loc[flipped, "label"] = [random.choice(np.setdiff1d(classes, [label])) for label in rows.label[flipped]]
        top = PromptClassifier(verbose=False).review(rows, rows=round(0.15 * len(rows))).rows
        yield {"found": 100 * np.isin(flipped, top.index).mean()}


def main() -> None:
    english = GROUPS["English"]
    tasks = {names: english + GROUPS["Other languages"], curve: english, suggest: ROUNDS, review: english}
    checks = {check.__name__: (check, own) for check, own in (tasks | {novelty: ("clinc150", "banking77")}).items()}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("check", choices=checks)
    parser.add_argument("--part", choices=("test", "held_out"), default="test")
    arguments = parser.parse_args()
    (check, own), suffix = checks[arguments.check], "-held-out" * (arguments.part != "test")
    table = resumed(f"labelling-{arguments.check}{suffix}", own, lambda task: check(task, arguments.part))
    by_task = table.groupby("task", sort=False).mean()
    print(pd.concat([by_task, by_task.mean().to_frame("mean").T]).round(1).to_string())


if __name__ == "__main__":
    main()
