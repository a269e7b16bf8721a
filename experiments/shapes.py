"""`auto` on other shapes of data, beside logistic regression on the same features. No test file is read.

python experiments/shapes.py [--method auto:fast=true]
"""

import argparse
import csv
import time

import numpy as np
from common import data_folder
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MultiLabelBinarizer, StandardScaler

from jaxprompt import PromptClassifier
from jaxprompt.predictors.stacked.features import read_features

SCORED = 400


def questions(fine: bool) -> list[tuple[str, str]]:
    lines = (data_folder() / "trec/original/train.txt").read_text(errors="replace").splitlines()
    return [(text, name if fine else name.partition(":")[0]) for name, text in (line.split(" ", 1) for line in lines)]


def intents() -> list[tuple[str, str]]:
    with (data_folder() / "banking77/train.csv").open(newline="") as file:
        return [(row["text"], row["category"]) for row in csv.DictReader(file)]


def entity_types() -> list[tuple[str, list[str]]]:
    blocks = (data_folder() / "fewnerd/supervised/train_sample.txt").read_text().strip().split("\n\n")
    sentences = ([line.split("\t") for line in block.splitlines()] for block in blocks)
    return [
        (" ".join(token for token, _ in own), sorted({tag.partition("-")[0] for _, tag in own} - {"O"}))
        for own in sentences
    ]


def measure(name: str, rows: list, size: int, method: str) -> None:
    order = np.random.default_rng(0).permutation(len(rows))
    (texts, labels), (new, gold) = (
        map(list, zip(*(rows[at] for at in part), strict=True)) for part in (order[SCORED:][:size], order[:SCORED])
    )
    began = time.perf_counter()
    classifier = PromptClassifier(method=method, verbose=False).fit(texts, labels)
    seconds, report = time.perf_counter() - began, classifier.evaluate(new, gold)
    known, unknown = (
        np.hstack(read_features(classifier.predictor_.readers, [{"text": text} for text in own]))
        for own in (texts, new)
    )
    plain = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000))
    if "micro_f1" in report:
        flags = MultiLabelBinarizer().fit(labels + gold).transform
        guesses = OneVsRestClassifier(plain).fit(known, flags(labels)).predict(unknown)
        ours, theirs, error = report["micro_f1"], f1_score(flags(gold), guesses, average="micro"), ""
    else:
        ours, theirs = report["accuracy"], plain.fit(known, labels).score(unknown, gold)
        error = f"{100 * report['calibration_error']:.1f}"
    print(f"| {name} | {size:,} | {seconds:.0f} | {100 * ours:.1f} | {100 * theirs:.1f} | {error} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--method", default="auto")
    method = parser.parse_args().method
    print("| Data | Rows | Fit, s | `auto` | Logistic regression | Calibration error |\n" + "|---" * 6 + "|")
    measure("FewNERD's 8 coarse types as labels, micro F1", entity_types(), 64, method)
    measure("TREC, 50 skewed classes", questions(fine=True), 400, method)
    measure("TREC, 6 classes", questions(fine=False), 2000, method)
    measure("banking77", intents(), 2000, method)
