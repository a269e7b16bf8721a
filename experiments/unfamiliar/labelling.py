"""Measure the loop from a list of classes to a trusted model. Each result is kept in `experiments/results/`.

python experiments/unfamiliar/labelling.py names     # no rows, beside bart_peer.py and plain embedding similarity
python experiments/unfamiliar/labelling.py curve     # from 0 to 256 random rows
python experiments/unfamiliar/labelling.py suggest   # suggested rows against random ones
python experiments/unfamiliar/labelling.py novelty   # rows of no known class
python experiments/unfamiliar/labelling.py review    # flipped labels

Designs were chosen with `--part held_out`, which keeps no results.
"""

import argparse
import json
from collections.abc import Iterator
from itertools import product

import cache
import numpy as np
import pandas as pd
from sklearn.metrics import f1_score, roc_auc_score
from tasks import GROUPS, RESULTS, SEEDS, draw, part

from jaxprompt import PromptClassifier
from jaxprompt.prompts.class_names import plain_words
from jaxprompt.strategies.auto.readers import ENCODER_FOR_MANY_CLASSES

SIZES = (0, 4, 8, 16, 32, 64, 128, 256)
# These are the rows in a round of labelling, and in the pool. There are five rounds.
ROUNDS = {"banking77": (80, 3500), "clinc150": (120, 4350), "promise_requirements": (20, 256), "acl_arc": (20, 256)}


def described(task: str) -> PromptClassifier:
    return PromptClassifier(descriptions=sorted(set(part(task, "train").label)), verbose=False)


def macro_f1(rows: pd.DataFrame, guesses: np.ndarray) -> float:
    return 100 * f1_score(rows.label, guesses, average="macro", labels=rows.label.unique())


def score(classifier: PromptClassifier, rows: pd.DataFrame) -> float:
    return macro_f1(rows, classifier.predict(rows.text))


def names(scored: str) -> Iterator[dict]:
    bart = json.loads((RESULTS / "unfamiliar-bart.json").read_text()) if scored == "test" else {}
    for task in (*GROUPS["English"], *GROUPS["Other languages"]):
        rows, classifier, pool = part(task, scored), described(task), part(task, "train").text
        classes, guesses = classifier.classes_, classifier.predict(rows.text)
        line = {"task": task, "names": macro_f1(rows, guesses), "accuracy": 100 * np.mean(guesses == rows.label)}
        if task in GROUPS["English"]:
            line["with texts"] = score(classifier.fit(unlabeled=pool.head(2000 if len(classes) > 20 else 256)), rows)
            texts, words = (
                cache.embed(ENCODER_FOR_MANY_CLASSES, one) for one in (rows.text, map(plain_words, classes))
            )
            line["similarity"] = macro_f1(rows, classes[(texts @ words.T).argmax(axis=1)])
        if few := len(bart.get(task, ())):
            line["names, few rows"] = macro_f1(rows.head(few), guesses[:few])
            line["BART, few rows"] = macro_f1(rows.head(few), classes[bart[task]])
        yield line


def curve(scored: str) -> Iterator[dict]:
    for task in GROUPS["English"]:
        rows, pool = part(task, scored), part(task, "train").head(max(SIZES))
        for seed in SEEDS[:3]:
            order = pool.sample(frac=1, random_state=seed)
            fits = {size: described(task).fit(order.head(size) if size else None) for size in SIZES}
            yield {"task": task} | {size: score(classifier, rows) for size, classifier in fits.items()}


def suggest(scored: str) -> Iterator[dict]:
    for seed, (task, (batch, size)) in product(SEEDS, ROUNDS.items()):
        # `suggest` uses no random numbers, so each run has its own part of the pool.
        rows, pool = part(task, scored), part(task, "train").head(size).sample(frac=0.8, random_state=seed)
        line, chosen, classifier = {"task": task}, pool.head(0), described(task).fit()
        for rounds in range(1, 6):
            chosen = pd.concat([chosen, pool.loc[classifier.suggest(pool.text, rows=batch).index]])
            line[f"suggested {rounds}"] = score(classifier.fit(chosen), rows)
        yield line | {f"random {at}": score(described(task).fit(pool.head(at * batch)), rows) for at in (1, 3, 5)}


def novelty(scored: str) -> Iterator[dict]:
    for task, seed in product(("clinc150", "banking77"), SEEDS[:3]):
        train, rows = draw(task, 8, seed), part(task, scored)
        if task == "clinc150":  # no such row is trained on, so those of the training file can be scored too
            unknown = ["out of scope"]
            rows = pd.concat([rows, part(task, "train").query("label in @unknown")])
        else:
            unknown = np.random.default_rng(seed).choice(sorted(set(train.label)), 19, replace=False)
        found = PromptClassifier(verbose=False).fit(train[~train.label.isin(unknown)]).predict_frame(rows.text)
        aurocs = (100 * roc_auc_score(rows.label.isin(unknown), by) for by in (found.novelty, -found.confidence))
        yield {"task": task} | dict(zip(("novelty", "confidence"), aurocs, strict=True))


def review(scored: str) -> Iterator[dict]:
    # A review needs no test rows, so designs were chosen on two draws and results use the other three.
    for task, seed in product(GROUPS["English"], SEEDS[:3] if scored == "test" else SEEDS[3:]):
        rows, random = draw(task, 16, seed).copy(), np.random.default_rng(seed)
        flipped, classes = random.choice(rows.index, round(0.1 * len(rows)), replace=False), sorted(set(rows.label))
        rows.loc[flipped, "label"] = [random.choice(np.setdiff1d(classes, [label])) for label in rows.label[flipped]]
        top = PromptClassifier(verbose=False).review(rows, rows=round(0.15 * len(rows))).rows
        yield {"task": task, "found": 100 * np.isin(flipped, top.index).mean()}


def main() -> None:
    checks = {check.__name__: check for check in (names, curve, suggest, novelty, review)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("check", choices=checks)
    parser.add_argument("--part", choices=("test", "held_out"), default="test")
    arguments = parser.parse_args()
    table = pd.DataFrame(checks[arguments.check](arguments.part))
    if arguments.part == "test":
        table.round(2).to_csv(RESULTS / f"labelling-{arguments.check}.csv", index=False)
    by_task = table.groupby("task", sort=False).mean()
    print(pd.concat([by_task, by_task.mean().to_frame("mean").T]).round(1).to_string())


if __name__ == "__main__":
    main()
