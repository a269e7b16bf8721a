"""Write the benchmark's tasks as files of texts and class names, the way a user would have them.

    python experiments/unfamiliar/tasks.py

Each task gets three files under `runs/unfamiliar/data/`, which share no text. Training rows are drawn from `train.csv`,
designs are chosen on `held_out.csv`, and results are reported on `test.csv`. All three keep the natural class shares.
"""

import json
import os
from collections.abc import Callable, Iterable
from itertools import product
from pathlib import Path

import pandas as pd

FOLDER = Path(__file__).resolve().parents[2] / "runs/unfamiliar"
RESULTS = Path(__file__).resolve().parents[1] / "results"
GROUPS = {
    "English": (
        *("cr", "subj", "mpqa", "emotion", "acl_arc"),
        *("promise_requirements", "medical_abstracts", "banking77", "clinc150"),
    ),
    "Other languages": ("gnad_de", "hate_ko", "counterfactual_ja"),
    "In Flan": ("ade", "irony", "trec", "sst-5"),
}
TASKS = [task for tasks in GROUPS.values() for task in tasks]
SHOTS, SEEDS = (4, 8, 16), (13, 21, 42, 87, 100)

_NUMBERED = {
    "cr": ("negative", "positive"),
    "mpqa": ("negative", "positive"),
    "subj": ("subjective", "objective"),
    "trec": ("description", "entity", "abbreviation", "human", "location", "number"),
    "sst-5": ("very negative", "negative", "neutral", "positive", "very positive"),
}
# These are the numbers of test, held-out and training rows. Many classes need more rows, and long texts get fewer.
_USUAL_SIZES = 400, 300, 2000
_SIZES = {
    "banking77": (900, 750, 3500),
    "clinc150": (900, 750, 4350),
    "promise_requirements": (300, 200, 500),
    "medical_abstracts": (250, 200, 300),
    "gnad_de": (200, 130, 320),
}


def part(task: str, name: str) -> pd.DataFrame:
    """Return the rows of "train", "held_out" or "test", from the files that this script wrote."""
    return pd.read_csv(FOLDER / f"data/{task}/{name}.csv", keep_default_na=False)


def draw(task: str, shots: int, seed: int) -> pd.DataFrame:
    """Return the training rows that the sweep draws."""
    draws = json.loads((FOLDER / f"data/{task}/draws.json").read_text())
    return part(task, "train").iloc[draws[f"{shots}-{seed}"]]


def resumed(name: str, tasks: Iterable[str], measure: Callable[[str], Iterable[dict]]) -> pd.DataFrame:
    """Return the results stored under `name`, after measuring each task that is not there yet."""
    table = pd.read_csv(path) if (path := RESULTS / f"{name}.csv").exists() else pd.DataFrame(columns=["task"])
    for task in [task for task in tasks if task not in set(table.task)]:
        table = pd.concat([table, pd.DataFrame(measure(task)).assign(task=task).round(2)])
        table.to_csv(path, index=False)
    return table


def _source(root: Path, task: str) -> pd.DataFrame:
    """Return all the rows of a practice set, or the training file of any other set."""
    if task in _NUMBERED:
        rows = pd.read_csv(root / task / "train.csv", names=["label", "text"], keep_default_na=False)
        return rows.assign(label=rows.label.map(_NUMBERED[task].__getitem__))
    if task == "banking77":
        return pd.read_csv(root / "banking77/train.csv").rename(columns={"category": "label"})
    if task == "emotion":
        texts, labels, mapping = (
            (root / f"tweeteval-emotion/{name}.txt").read_text().rstrip("\n").split("\n")
            for name in ("train_text", "train_labels", "mapping")
        )
        return pd.DataFrame({"text": texts, "label": map(dict(map(str.split, mapping)).get, labels)})
    return pd.read_csv(root / f"practice/{task}.csv", keep_default_na=False)


def main() -> None:
    from jaxprompt.data.benchmarks.splits import draw_split  # the peers import this module without jaxprompt

    if not (root := os.environ.get("JAXPROMPT_DATA")):
        raise SystemExit("Skipped: JAXPROMPT_DATA does not name the folder of real data sets.")
    for task in TASKS:
        rows = _source(Path(root), task)[["text", "label"]]
        rows = rows.assign(text=rows.text.str.strip()).query("text != ''").drop_duplicates("text")
        rows, start = rows.sample(frac=1, random_state=0), 0
        (folder := FOLDER / "data" / task).mkdir(parents=True, exist_ok=True)
        for name, size in zip(("test", "held_out", "train"), _SIZES.get(task, _USUAL_SIZES), strict=True):
            rows.iloc[start : (start := start + size)].to_csv(folder / f"{name}.csv", index=False)
        labels = part(task, "train").label.tolist()
        draws = {
            f"{shots}-{seed}": draw_split(labels, shots, seed, dev=False, exact=False).train
            for shots, seed in product(SHOTS, SEEDS)
        }
        (folder / "draws.json").write_text(json.dumps(draws))


if __name__ == "__main__":
    main()
