"""Measure three more things about `auto` on the benchmark's tasks.

python experiments/unfamiliar/checks.py estimate     # the printed accuracy against the test accuracy
python experiments/unfamiliar/checks.py unlabelled   # the gain from unlabelled texts, at equal and unequal shares
python experiments/unfamiliar/checks.py long         # documents in which the last sentence decides the class

A task whose result is in `experiments/results/` is not measured again, so delete a check's file to repeat it.
"""

import sys
from collections.abc import Iterator

import cache  # noqa: F401
import numpy as np
import pandas as pd
from sklearn.metrics import accuracy_score, f1_score
from tasks import SEEDS, TASKS, draw, part, resumed

from jaxprompt import PromptClassifier

FEW_CLASSES = ("cr", "subj", "mpqa", "emotion", "ade", "irony")
LONG_TEXTS = ("medical_abstracts", "gnad_de")
_OTHER_SENTENCES = 44  # about 2,000 tokens


def fit(train: pd.DataFrame, unlabeled: list[str] | None = None, **options) -> PromptClassifier:
    return PromptClassifier(verbose=False, **options).fit(list(train.text), list(train.label), unlabeled=unlabeled)


def estimate(task: str) -> Iterator[dict]:
    for seed in SEEDS:
        classifier, test = fit(draw(task, 8, seed)), part(task, "test")
        found, (low, high) = classifier.score(list(test.text), list(test.label)), classifier.explanation_["interval"]
        error = 100 * (classifier.explanation_["accuracy"] - found)
        yield {"error": error, "absolute error": abs(error), "covered": 100 * (low <= found <= high)}


def unlabelled(task: str) -> Iterator[dict]:
    def skewed(rows: pd.DataFrame, common: str) -> pd.DataFrame:
        """Keep the common class, and a sixth as many other rows."""
        kept = rows[rows.label == common]
        return pd.concat([kept, rows[rows.label != common].head(max(8, len(kept) // 6))])

    def balanced(rows: pd.DataFrame) -> pd.DataFrame:
        return rows.groupby("label").head(max(20, rows.label.value_counts().min()))

    for nth, seed in enumerate(SEEDS[:4]):
        pool, test, even, more = part(task, "held_out"), part(task, "test"), draw(task, 8, seed), draw(task, 16, seed)
        common = test.label.value_counts().index[nth % 2]
        uneven = more[(more.groupby("label").cumcount() < 4) | (more.label == common)]
        for name, (train, texts, scored) in {
            "Equal rows, natural texts": (even, pool, test),
            "Equal rows, equal texts": (even, balanced(pool), balanced(test)),
            "Equal rows, skewed texts": (even, skewed(pool, common), skewed(test, common)),
            "Skewed rows, equal texts": (uneven, balanced(pool), balanced(test)),
            "Skewed rows, skewed texts": (uneven, skewed(pool, common), skewed(test, common)),
        }.items():
            without, with_texts = (fit(train, given).predict(list(scored.text)) for given in (None, list(texts.text)))
            accuracies = [100 * accuracy_score(scored.label, found) for found in (without, with_texts)]
            before, after = (100 * f1_score(scored.label, found, average="macro") for found in (without, with_texts))
            yield {
                "setting": name,
                "gain in accuracy": accuracies[1] - accuracies[0],
                "gain in macro-F1": after - before,
            }


def long(task: str) -> Iterator[dict]:
    """Put a sentence of the task after sentences from papers, which differ from one document to the next."""
    filler, random = part("acl_arc", "train").text.to_numpy(), np.random.default_rng(0)

    def documents(rows: pd.DataFrame) -> pd.DataFrame:
        return rows.assign(text=[" ".join([*random.choice(filler, _OTHER_SENTENCES), text]) for text in rows.text])

    test, train = documents(part(task, "test").groupby("label").head(25)), documents(draw(task, 8, SEEDS[0]))
    yield {"accuracy": 100 * fit(train).score(list(test.text), list(test.label))}


if __name__ == "__main__":
    check, tasks = {
        "estimate": (estimate, [task for task in TASKS if task not in LONG_TEXTS]),
        "unlabelled": (unlabelled, FEW_CLASSES),
        "long": (long, ["cr"]),
    }[sys.argv[1]]
    table = resumed(f"unfamiliar-{sys.argv[1]}", tasks, check)
    by_task = table.groupby([column for column in ("setting", "task") if column in table], sort=False).mean()
    print(by_task.round(1).to_string(), by_task.mean().round(1).to_string(), sep="\n\n")
