"""`auto` beside SetFit on the same rows, each fit in a fresh process with nothing compiled beforehand.

    python experiments/versus_setfit.py --out runs/setfit.jsonl --torch-python .venv-torch/bin/python

Run it again to resume. The models should be on disk already, or the first fits include their download.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from itertools import product
from operator import itemgetter
from pathlib import Path

import numpy as np
from named_tasks import TASKS, named_rows

from jaxprompt.metrics.scores import calibration_error

HERE = Path(__file__).parent
ENVIRONMENT = os.environ | {"PYTHONPATH": str(HERE.parent), "JAX_ENABLE_COMPILATION_CACHE": "false"}
SYSTEMS = ("setfit", "auto", "fast", "integers")
MOST_SETFIT_STEPS = {"sst5": 40, "emotion": 40, "trec": 120, "banking77": 40, "rte": 9}


def measure(system: str, task: str, shots: int, arguments: argparse.Namespace) -> dict:
    train, test = named_rows(task, shots, arguments.seed)
    test = [test[at] for at in np.random.default_rng(0).permutation(len(test))[: arguments.scored]]
    classes = sorted({label for _, label in train})
    with tempfile.TemporaryDirectory() as scratch:
        work = {
            "train": [texts for texts, _ in train],
            "labels": [classes.index(label) if system in ("setfit", "integers") else label for _, label in train],
            "test": [texts for texts, _ in test],
            "folder": f"{scratch}/model",
            "most_steps": None if arguments.uncapped else MOST_SETFIT_STEPS.get(task),
            "method": "auto:fast=true" if system == "fast" else None,
        }
        (path := Path(scratch) / "work.json").write_text(json.dumps(work | {"began": time.time()}))
        python, side = (arguments.torch_python, "setfit") if system == "setfit" else (sys.executable, "auto")
        command = [python, HERE / f"speed/{side}_side.py", path]
        output = subprocess.run(command, env=ENVIRONMENT, stdout=subprocess.PIPE, text=True, check=True).stdout
    return json.loads(output.splitlines()[-1]) | {"gold": [classes.index(label) for _, label in test]}


def accuracy(line: dict) -> float:
    return 100 * float(np.mean(np.argmax(line["probabilities"], axis=1) == line["gold"]))


def calibration(line: dict) -> float:
    shares = np.array(line["probabilities"])
    return 100 * calibration_error(shares.max(axis=1), shares.argmax(axis=1) == line["gold"])


def report(lines: list[dict]) -> None:
    """A table for each measure, with a row for each system and number of shots."""
    cells = {(line["system"], line["shots"], line["task"]): line for line in lines}
    tasks = [task for task in TASKS if any(task == line["task"] for line in lines)]
    measures = {
        "Accuracy": accuracy,
        "Calibration error": calibration,
        "Fit, s": itemgetter("fit_seconds"),
        "Predict, s": itemgetter("predict_seconds"),
        "Peak GB": itemgetter("gigabytes"),
    }
    for title, figure in measures.items():
        print(f"\n| {title} | Shots | {' | '.join(tasks)} | Mean |\n" + "|---" * (len(tasks) + 3) + "|")
        for shots, system in product((8, 16), SYSTEMS):
            if all((system, shots, task) in cells for task in tasks):
                row = [figure(cells[system, shots, task]) for task in tasks]
                print(f"| {system} | {shots} | {' | '.join(f'{value:.1f}' for value in [*row, np.mean(row)])} |")
    for line in lines:
        if left := line.get("default_steps", 0) - line.get("steps", 0):
            print(
                f"SetFit took {line['steps']} of {line['default_steps']:,} steps on {line['task']} at {line['shots']} "
                f"shots. At that pace all would take {line['fit_seconds'] + left * line['step_seconds']:,.0f} s."
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, required=True, help="a JSON Lines file, with a line for each fit")
    parser.add_argument("--torch-python", default=sys.executable, help="a Python with setfit")
    parser.add_argument("--systems", nargs="+", choices=SYSTEMS, default=SYSTEMS)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS)
    parser.add_argument("--shots", nargs="+", type=int, choices=(8, 16), default=(8, 16))
    parser.add_argument("--seed", type=int, default=13, help="of the split")
    parser.add_argument("--scored", type=int, default=500, help="the most test rows of a task")
    parser.add_argument("--uncapped", action="store_true", help="let SetFit take all of its steps, which takes days")
    arguments = parser.parse_args()
    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    arguments.out.touch()
    setting = {name: getattr(arguments, name) for name in ("seed", "scored", "uncapped")}
    lines = [line for line in map(json.loads, arguments.out.read_text().splitlines()) if line["setting"] == setting]
    for system, task, shots in product(arguments.systems, arguments.tasks, arguments.shots):
        cell = {"system": system, "task": task, "shots": shots, "setting": setting}
        if not any(cell.items() <= line.items() for line in lines):
            lines.append(cell | measure(system, task, shots, arguments))
            with arguments.out.open("a") as file:
                print(json.dumps(lines[-1]), file=file)
    report(lines)


if __name__ == "__main__":
    main()
