"""Accuracy at 16 shots, over LM-BFF's five splits, with the checkpoint chosen on each split's dev set.

    python experiments/accuracy.py --tasks SST-2 trec
    python experiments/accuracy.py --on held-out --options '{"train_layers": 4, "learning_rate": 1e-4}'

`held-out` is 500 rows of the training pool that no split uses. Choose settings there, never on `test`.
Finished trials are kept in --out, so a rerun resumes.
"""

import argparse
import json
import time
from pathlib import Path

import numpy as np
from tasks import MODEL, SPLITS, TASKS, data_folder

from jaxprompt import PromptClassifier
from jaxprompt.data import Dataset, read
from jaxprompt.prompts.template import parse_template


def unused_rows(name: str) -> list[dict[str, str]]:
    """The rows of the training pool that no split uses, shuffled. The first 500 are the held-out set."""
    task, folder = TASKS[name], data_folder() / name
    fields = parse_template(task.template).fields

    def rows(path: Path) -> list[dict[str, str]]:
        return [item.fields | {"label": item.label} for item in Dataset(read(path), fields, labelled=True)]

    used = {row[fields[0]].strip() for path in folder.glob(f"16-*/*.{task.suffix}") for row in rows(path)}
    every = rows(folder / task.pool)
    shuffled = (every[at] for at in np.random.default_rng(0).permutation(len(every)))
    return [row for row in shuffled if row[fields[0]].strip() not in used]


def trial(name: str, split: int, on: str, options: dict) -> dict:
    task, folder = TASKS[name], data_folder() / name
    classifier = PromptClassifier(
        **{"model": MODEL, "template": task.template, "words": task.words, "verbose": False} | options
    )
    began = time.perf_counter()
    classifier.fit(folder / f"16-{split}/train.{task.suffix}", dev=folder / f"16-{split}/dev.{task.suffix}")
    seconds = time.perf_counter() - began
    rows = folder / f"test.{task.suffix}" if on == "test" else unused_rows(name)[:500]
    history = classifier.history_
    return {
        "accuracy": classifier.evaluate(rows)["accuracy"],
        "dev_accuracy": history.dev_accuracy[history.kept_step],
        "steps": len(history.losses),
        "fit_seconds": round(seconds, 1),
    }


def scores(name: str, splits: list[int], on: str, options: dict, out: Path) -> np.ndarray:
    out.parent.mkdir(parents=True, exist_ok=True)
    out.touch()
    done, found = [json.loads(line) for line in out.read_text().splitlines()], []
    for split in splits:
        setting = {"name": name, "split": split, "on": on, "options": options}
        result = next((row for row in done if row.items() >= setting.items()), None)
        if result is None:
            result = setting | trial(**setting)
            with out.open("a") as file:
                print(json.dumps(result), file=file)
        found.append(100 * result["accuracy"])
    return np.array(found)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=["SST-2", "trec"])
    parser.add_argument("--splits", nargs="+", type=int, choices=SPLITS, default=SPLITS)
    parser.add_argument("--on", choices=["test", "held-out"], default="test")
    parser.add_argument("--options", type=json.loads, default={}, help="PromptClassifier's options, as JSON")
    parser.add_argument("--paired", action="store_true", help="also show the difference from the default options")
    parser.add_argument("--out", type=Path, default=Path("runs/accuracy.jsonl"))
    arguments = parser.parse_args()
    for name in arguments.tasks:
        own = scores(name, arguments.splits, arguments.on, arguments.options, arguments.out)
        print(f"{name} {arguments.options}: {own.mean():.1f} ({own.std():.1f})", own.round(1), flush=True)
        if arguments.paired:
            gain = own - scores(name, arguments.splits, arguments.on, {}, arguments.out)
            print(f"  against the default: {gain.mean():+.1f} ({gain.std():.1f})", gain.round(1), flush=True)


if __name__ == "__main__":
    main()
