"""Five splits by three rates: how often the step compiles, and what a further trial costs beside a warm fit.

    python experiments/sweep_speed.py

A warm fit is `PromptClassifier.fit` and `evaluate` on the same rows, when all that they compile has been compiled.
"""

import os
import tempfile
import time

os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"

import numpy as np
from common import MODEL, data_folder

from jaxprompt import PromptClassifier, sweep
from jaxprompt.data.benchmarks.corpora import PresetCorpus
from jaxprompt.data.benchmarks.presets import PRESETS
from jaxprompt.data.benchmarks.splits import SPLIT_SEEDS
from jaxprompt.engine.training.step import batched_training_steps, training_steps

OPTIONS, TEST_ROWS, RATES = {"model": MODEL, "steps": 20, "verbose": False}, 32, [1e-5, 2e-5, 5e-5]

data_folder()
preset, corpus = PRESETS["sst2"], PresetCorpus(PRESETS["sst2"])
config = {
    "model": MODEL,
    "steps": OPTIONS["steps"],
    "task": "sst2",
    "test_rows": TEST_ROWS,
    "tune": {"learning_rate": RATES},
}
with tempfile.TemporaryDirectory() as out:
    began = time.perf_counter()
    trials = sweep.run(config, out, devices=1, verbose=False)
    whole = time.perf_counter() - began
further = trials.seconds[1:].mean()
print(f"The step compiled {training_steps._cache_size() + batched_training_steps._cache_size()} time(s).")
print(
    f"{len(trials)} trials took {whole:.0f} s: the first {trials.seconds[0]:.1f} s, and the rest {further:.1f} s each."
)

warm = []
for seed in SPLIT_SEEDS:
    (train, dev), test = corpus.split(16, seed), corpus.test.sample(TEST_ROWS)
    for rate in RATES[:2]:  # the first warms up
        began = time.perf_counter()
        classifier = PromptClassifier(
            template=preset.template, words=preset.words, learning_rate=rate, devices=1, **OPTIONS
        )
        classifier.fit(train.table, dev=dev.table).evaluate(test.table)
    warm.append(time.perf_counter() - began)
print(f"A warm fit takes {np.mean(warm):.1f} s, so a further trial costs {further / np.mean(warm):.2f} of one.")
