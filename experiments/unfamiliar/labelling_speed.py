"""Time prediction from names beside bart-large-mnli, and `suggest` beside `predict`.

python experiments/unfamiliar/labelling_speed.py --torch-python PYTHON
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd
from tasks import draw, part

sys.path.append(str(Path(__file__).parents[1]))
from common import timed_process

SMALL = "auto:fast=true,encoders=sentence-transformers/all-MiniLM-L6-v2"  # a fast model shows any overhead most


def rows_a_second(system: str, task: str) -> float:
    """Time a second call on the same rows, when nothing is left to load or compile."""
    names, texts = sorted(set(part(task, "train").label)), part(task, "test").text.tolist()
    if system == "BART":
        from transformers import pipeline

        classify, texts = pipeline("zero-shot-classification", "facebook/bart-large-mnli"), texts[:20]
        predict = lambda: classify(texts, names, batch_size=len(names))  # noqa: E731
    else:
        from jaxprompt import PromptClassifier

        classifier, texts = PromptClassifier(descriptions=names, verbose=False).fit(), texts[:100]
        predict = lambda: classifier.predict(texts)  # noqa: E731
    predict()
    began = time.perf_counter()
    predict()
    return len(texts) / (time.perf_counter() - began)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--torch-python", default=sys.executable, help="a Python with PyTorch and transformers")
    parser.add_argument("--side", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.side:
        return print(rows_a_second(*arguments.side))
    for task in ("cr", "emotion"):
        for system, python in (("BART", arguments.torch_python), ("names", sys.executable)):
            speed = float(timed_process([python, __file__, "--side", system, task])[0])
            print(f"{task}, {system}: {speed:.2f} rows a second", flush=True)

    with tempfile.TemporaryDirectory() as scratch:
        program, texts = [sys.executable, "-m", "jaxprompt"], part("clinc150", "train").text
        train, pool, model, out = (f"{scratch}/{name}" for name in ("train.csv", "pool.csv", "model", "out.csv"))
        draw("clinc150", 4, 13).to_csv(train, index=False)
        timed_process([*program, "fit", train, "--method", SMALL, "--out", model, "--no-verbose"])
        for size in (10_000, 100_000):
            distinct = [f"{texts[at % len(texts)]} {at // len(texts)}" for at in range(size)]
            pd.DataFrame({"text": distinct}).to_csv(pool, index=False)
            for name in ("suggest", "predict"):
                _, seconds, peak = timed_process([*program, name, pool, "--model", model, "--out", out, "--no-verbose"])
                print(f"{name}, {size:,} rows: {seconds:.0f} s, {peak:.2f} GB", flush=True)


if __name__ == "__main__":
    main()
