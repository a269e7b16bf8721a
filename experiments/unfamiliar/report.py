"""Print the sweep's results beside those of SetFit, frozen embeddings and TF-IDF.

    python experiments/unfamiliar/report.py [TASK ...]

It scores the last two peers itself, on the given tasks or on all. The scores are kept in `experiments/results/`.
SetFit is slow, so it may have fewer draws than the others. A difference from SetFit uses only the draws that both have.
"""

import sys
from functools import partial
from itertools import product

import cache
import pandas as pd
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score
from sklearn.pipeline import make_pipeline, make_union
from tasks import FOLDER, GROUPS, RESULTS, SEEDS, SHOTS, TASKS, draw, part

from jaxprompt import sweep
from jaxprompt.strategies.auto.readers import ENCODER_FOR_MANY_CLASSES, MULTILINGUAL_ENCODER

SCORES = RESULTS / "unfamiliar.csv"
CELL = ["task", "shots", "seed"]


def peers(task: str) -> list[dict]:
    """Score logistic regression on a frozen sentence encoder's embeddings, and on word and character TF-IDF."""
    name = MULTILINGUAL_ENCODER if task in GROUPS["Other languages"] else ENCODER_FOR_MANY_CLASSES
    embed = partial(cache.embed, name)
    embed(pd.concat([draw(task, max(SHOTS), seed) for seed in SEEDS]).text)  # one call compiles the fewest shapes
    test, lines = part(task, "test"), []
    for shots, seed in product(SHOTS, SEEDS):
        train = draw(task, shots, seed)
        characters = TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), sublinear_tf=True, max_features=20_000)
        counts = make_pipeline(
            make_union(TfidfVectorizer(sublinear_tf=True), characters), LogisticRegression(alpha=0.1)
        )
        guesses = {
            "Frozen embeddings": LogisticRegression(alpha=0.1)
            .fit(embed(train.text), train.label)
            .predict(embed(test.text)),
            "TF-IDF": counts.fit(train.text, train.label).predict(test.text),
        }
        for system, found in guesses.items():
            score = f1_score(test.label, found, average="macro")
            lines.append({"system": system, "task": task, "shots": shots, "seed": seed, "macro_f1": score})
    return lines


def collect() -> None:
    """Add the sweep's finished trials to the stored scores, and score the cheap peers where they are missing."""
    kept = pd.read_csv(SCORES) if SCORES.exists() else pd.DataFrame(columns=["system", *CELL, "macro_f1"])

    def store(new: pd.DataFrame) -> pd.DataFrame:
        every = pd.concat([kept, new[kept.columns].dropna().round(4)]).drop_duplicates(["system", *CELL], keep="last")
        every.to_csv(SCORES, index=False)
        return every

    if (FOLDER / "sweep").exists():
        trials = sweep.load(FOLDER / "sweep").drop(columns="seed")
        kept = store(trials.rename(columns={"method": "system", "split_seed": "seed", "test_score": "macro_f1"}))
    for task in sys.argv[1:] or TASKS:
        if task not in set(kept.task[kept.system == "TF-IDF"]):
            kept = store(pd.DataFrame(peers(task)))


def report(scores: pd.DataFrame) -> None:
    table = 100 * scores.pivot(index=CELL, columns="system", values="macro_f1")[list(scores.system.unique())]
    for system in [name for name in table if name.startswith("auto")]:
        table[f"{system} - SetFit"] = table[system] - table["SetFit"]
    by_task = table.groupby(["shots", "task"]).mean()
    draws = table["SetFit"].groupby(["shots", "task"]).count()
    for shots in SHOTS:
        print(
            f"\n{shots} shots\n{by_task.loc[shots].assign(setfit_draws=draws[shots]).loc[TASKS].round(1).to_string()}"
        )
        means = {group: by_task.loc[shots].loc[list(tasks)].mean(skipna=False) for group, tasks in GROUPS.items()}
        print(pd.DataFrame(means).T.round(1).to_string())


if __name__ == "__main__":
    collect()
    report(pd.concat([pd.read_csv(SCORES), pd.read_json(RESULTS / "unfamiliar-setfit.jsonl", lines=True)]))
