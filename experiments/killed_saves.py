"""Kill a process 50 times while it saves one model over another, and load what is left each time."""

import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from jaxprompt import PromptClassifier

ROOT = Path(__file__).parents[1]
TEXTS = ["a fun ride", "a dull one"]
# It does nothing but save, so every kill lands inside a save.
SAVER = """
import itertools, sys
from jaxprompt import PromptClassifier
models = [PromptClassifier.load(folder) for folder in sys.argv[2:]]
for model in models:
    model.save(sys.argv[1], overwrite=True)
print(flush=True)
for model in itertools.cycle(models):
    model.save(sys.argv[1], overwrite=True)
"""

with tempfile.TemporaryDirectory() as scratch:
    target, *folders = (Path(scratch) / name for name in ("target", "first", "second"))
    expected, found, draw = {}, Counter(), random.Random(0)
    for seed, folder in enumerate(folders):
        classifier = PromptClassifier(ROOT / "tests/fixtures/backbone", seed=seed, steps=5, verbose=False)
        classifier.fit(ROOT / "examples/train.csv").save(folder)
        expected[classifier.predict_proba(TEXTS).tobytes()] = folder.name
    for _ in range(50):
        with subprocess.Popen([sys.executable, "-c", SAVER, target, *folders], stdout=subprocess.PIPE) as saver:
            saver.stdout.readline()
            time.sleep(draw.uniform(0, 0.2))
            assert saver.poll() is None, "the saver failed"
            saver.kill()
        found["kills that left a spare file"] += len(list(target.iterdir())) > 2
        found[expected[PromptClassifier.load(target).predict_proba(TEXTS).tobytes()]] += 1
    print(dict(found))
