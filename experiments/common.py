"""What the scripts share."""

import os
import subprocess
import time
from pathlib import Path

MODEL = "FacebookAI/roberta-base"
SMALL_MODEL = "distilbert/distilroberta-base"


def data_folder() -> Path:
    folder = os.environ.get("JAXPROMPT_DATA")
    if not folder or not Path(folder).is_dir():
        raise SystemExit("Skipped: JAXPROMPT_DATA does not name the folder of real data sets.")
    return Path(folder)


def timed_process(command: list, environment: dict | None = None) -> tuple[str, float, float]:
    """Its output, seconds and peak gigabytes. `environment` adds variables."""
    began = time.perf_counter()
    process = subprocess.Popen(command, env=os.environ | (environment or {}), stdout=subprocess.PIPE, text=True)
    output, (_, status, usage) = process.stdout.read(), os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{command} failed.")
    return output, time.perf_counter() - began, usage.ru_maxrss * 1024 / 1e9


def task_rows(task: str, seed: int = 13, scored: int | None = None):
    """A preset's 16-shot train and dev tables, a fixed sample of its test set, and its pool without those rows."""
    from jaxprompt.data.benchmarks.corpora import PresetCorpus
    from jaxprompt.data.benchmarks.presets import find_preset

    corpus = PresetCorpus(find_preset(task))
    train, dev = corpus.split(16, seed)
    return train.table, dev.table, corpus.test.sample(scored).table, corpus.pool.unused_by([train, dev])
