"""Let two processes save different models into one folder at the same moment, 200 times, and load each result."""

import multiprocessing
import tempfile
from collections import Counter
from pathlib import Path

from jaxprompt import PromptClassifier

ROOT = Path(__file__).parents[1]
TEXTS = ["a fun ride", "a dull one"]
PAIRS = 200


def keep_saving(folder, target, barrier):
    model = PromptClassifier.load(folder)
    for _ in range(PAIRS):
        barrier.wait()
        model.save(target, overwrite=True)
        barrier.wait()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        target, *folders = (Path(scratch) / name for name in ("target", "first", "second"))
        expected, found = {}, Counter()
        for seed, folder in enumerate(folders):
            classifier = PromptClassifier(ROOT / "tests/fixtures/backbone", seed=seed, steps=5, verbose=False)
            classifier.fit(ROOT / "examples/train.csv").save(folder)
            expected[classifier.predict_proba(TEXTS).tobytes()] = folder.name
        context = multiprocessing.get_context("spawn")
        barrier = context.Barrier(3, timeout=300)
        for folder in folders:
            context.Process(target=keep_saving, args=(folder, target, barrier)).start()
        for _ in range(PAIRS):
            barrier.wait()
            barrier.wait()
            found[expected[PromptClassifier.load(target).predict_proba(TEXTS).tobytes()]] += 1
        print(f"Every folder held one whole model: {dict(found)}")
