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


def held_out(folder: Path, suffix: str, pool: str) -> list[dict[str, str]]:
    def rows(path: Path) -> list[dict[str, str]]:
        return [item.fields | {"label": item.label} for item in Dataset(read(path), labelled=True)]

    used = {row["text"].strip() for path in folder.glob(f"16-*/*.{suffix}") for row in rows(path)}
    every = rows(folder / pool)
    shuffled = (every[at] for at in np.random.default_rng(0).permutation(len(every)))
    return [row for row in shuffled if row["text"].strip() not in used][:500]


def trial(name: str, split: int, on: str, options: dict) -> dict:
    task, folder = TASKS[name], data_folder() / name
    classifier = PromptClassifier(
        **{"model": MODEL, "template": task.template, "words": task.words, "verbose": False} | options
    )
    began = time.perf_counter()
    classifier.fit(folder / f"16-{split}/train.{task.suffix}", dev=folder / f"16-{split}/dev.{task.suffix}")
    seconds = time.perf_counter() - began
    rows = folder / f"test.{task.suffix}" if on == "test" else held_out(folder, task.suffix, task.pool)
    history = classifier.history_
    return {
        "accuracy": classifier.evaluate(rows)["accuracy"],
        "dev_accuracy": history.dev_accuracy[history.kept_step],
        "steps": len(history.losses),
        "fit_seconds": round(seconds, 1),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=["SST-2", "trec"])
    parser.add_argument("--on", choices=["test", "held-out"], default="test")
    parser.add_argument("--options", type=json.loads, default={}, help="PromptClassifier's options, as JSON")
    parser.add_argument("--out", type=Path, default=Path("runs/accuracy.jsonl"))
    arguments = parser.parse_args()
    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    arguments.out.touch()
    done = [json.loads(line) for line in arguments.out.read_text().splitlines()]
    for name in arguments.tasks:
        scores = []
        for split in SPLITS:
            setting = {"name": name, "split": split, "on": arguments.on, "options": arguments.options}
            result = next((row for row in done if row.items() >= setting.items()), None)
            if result is None:
                result = setting | trial(**setting)
                with arguments.out.open("a") as file:
                    print(json.dumps(result), file=file)
            scores.append(100 * result["accuracy"])
        print(
            f"{name} {arguments.options}: {np.mean(scores):.1f} ({np.std(scores):.1f})", np.round(scores, 1), flush=True
        )


if __name__ == "__main__":
    main()
