"""Kill a sweep at 20 random moments, and compare what it ends with to an uninterrupted run.

python experiments/killed_sweeps.py
"""

import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common import SMALL_MODEL, data_folder

from jaxprompt import sweep

KILLS = 20
FILE = f"""
model = "{SMALL_MODEL}"
task = "mpqa"
train_layers = 1
steps = 40
test_rows = 100
split_seeds = [13, 21, 42]
[compare]
method = ["cloze", "retrieval"]
[tune]
learning_rate = [2e-5, 1e-4]
"""
OUTCOME = ["trial", "status", "dev_score", "test_score", "kept_step", "last_loss", "selected"]

data_folder()
random.seed(0)
with tempfile.TemporaryDirectory() as scratch:
    (config := Path(scratch) / "sweep.toml").write_text(FILE)
    whole, killed = Path(scratch) / "whole", Path(scratch) / "killed"
    command = [sys.executable, "-m", "jaxprompt", "sweep", config, "--no-verbose", "--checkpoint-seconds", "0", "--out"]
    subprocess.run([*command, whole], check=True, stdout=subprocess.DEVNULL)
    expected = sweep.load(whole)
    # Moments are counted from when the plan is written, so that no kill is spent on imports.
    longest, plan, written, landed = 2 * expected.seconds.sum() / KILLS, killed / "sweep.json", {}, 0
    for _ in range(KILLS):
        before = plan.exists() and plan.stat().st_ino
        with subprocess.Popen([*command, killed], stdout=subprocess.DEVNULL) as process:
            while process.poll() is None and (plan.exists() and plan.stat().st_ino) == before:
                time.sleep(0.01)
            time.sleep(random.uniform(0, longest))
            landed += process.poll() is None and not (killed / "results.jsonl").exists()
            process.kill()
        for path in killed.glob("trials/*.json"):
            written.setdefault(path, path.stat().st_mtime_ns)
    subprocess.run([*command, killed], check=True, stdout=subprocess.DEVNULL)
    found = sweep.load(killed / "results.jsonl")
    print(
        f"{landed} kills landed in an unfinished sweep. {len(found)} lines for {found.trial.nunique()} trials: "
        f"{len(written)} ended between kills, {found.resumed_from_step.count()} resumed from a checkpoint, and "
        f"{sum(path.stat().st_mtime_ns != first for path, first in written.items())} were written twice. "
        f"Identical to the uninterrupted run: {found[OUTCOME].equals(expected[OUTCOME])}."
    )
