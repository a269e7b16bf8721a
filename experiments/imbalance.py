"""The methods that need no labels, on texts whose classes are equally common and on texts whose classes are not.

python experiments/imbalance.py --out runs/imbalance.jsonl

Each method learns from unlabelled texts and is scored on other texts with the same class shares. A rerun resumes.
"""

import argparse
import csv
import json
import time
from pathlib import Path

import numpy as np
from common import MODEL, data_folder

from jaxprompt import JaxpromptError, PromptClassifier

REVIEW = "{text} It was {mask}.", {"0": "terrible", "1": "great"}
TOPIC = "A {mask} question: {text}"
TWO, THREE = [(50, 50), (5, 95), (95, 5)], [(34, 33, 33), (70, 20, 10), (10, 70, 20), (20, 10, 70)]
TASKS = {
    "mr": ("mr/test.csv", *REVIEW, TWO),
    "cr": ("cr/test.csv", *REVIEW, TWO),
    "mpqa": ("mpqa/test.csv", *REVIEW, TWO),
    "yahoo2": ("yahoo/test_sample.tsv", TOPIC, {"7": "music", "8": "family"}, TWO),
    "yahoo3": ("yahoo/test_sample.tsv", TOPIC, {"2": "health", "3": "school", "4": "computer"}, THREE),
}
METHODS = {
    "zero-shot": "cloze",
    "calibrate, no texts": "calibrate",
    "calibrate": "calibrate",
    "kpt": "kpt:wordnet=true,rare=0",
    "retrieval": "retrieval",
    "cotrain": "cotrain:rounds=1,epochs=2",
    "lotclass": "lotclass:least=1",
}
LEARNED, SCORED, FIRST_SCORED = 500, 400, 8


def texts_by_class(name: str, classes: dict) -> list[list[str]]:
    with (data_folder() / name).open(newline="") as file:
        rows = (
            [row[::-1] for row in csv.reader(file, delimiter="\t")] if name.endswith("tsv") else list(csv.reader(file))
        )
    order = np.random.default_rng(0).permutation(len(rows))
    return [[rows[at][1] for at in order if rows[at][0] == label] for label in classes]


def accuracy(task: str, shares: list[int], method: str) -> float:
    name, template, words, _ = TASKS[task]
    pool, test = [], []
    for label, texts, share in zip(words, texts_by_class(name, words), shares, strict=True):
        scored, learned = SCORED * share // 100, LEARNED * share // 100
        test += [{"text": text, "label": label} for text in texts[FIRST_SCORED:][:scored]]
        pool += texts[-learned:]
    classifier = PromptClassifier(MODEL, template, words, method=METHODS[method], verbose=False)
    if method not in ("zero-shot", "calibrate, no texts"):
        classifier.fit(unlabeled=pool)
    return 100 * classifier.evaluate(test)["accuracy"]


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--out", type=Path, required=True)
parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
arguments = parser.parse_args()

arguments.out.parent.mkdir(parents=True, exist_ok=True)
arguments.out.touch()
done = [json.loads(line)["run"] for line in arguments.out.read_text().splitlines()]
for method in arguments.methods:
    for task in arguments.tasks:
        for shares in map(list, TASKS[task][3]):
            if (run := [task, shares, method]) not in done:
                began = time.perf_counter()
                try:
                    result = {"accuracy": round(accuracy(*run), 1)}
                except JaxpromptError as error:
                    result = {"refused": str(error)}
                with arguments.out.open("a") as file:
                    print(json.dumps({"run": run} | result), file=file)
                print(run, result, f"{time.perf_counter() - began:.0f} s", flush=True)
