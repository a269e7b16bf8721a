"""Time and peak memory of `jaxprompt predict` on 100,000 and 1,000,000 rows, with the tests' tiny model."""

import csv
import random
import sys
import tempfile
from pathlib import Path

from common import timed_process

ROOT = Path(__file__).parents[1]

words, draw = (ROOT / "examples/train.csv").read_text().split(), random.Random(0)
with tempfile.TemporaryDirectory() as scratch:
    for rows in (100_000, 1_000_000):
        source, out = Path(scratch) / "in.csv", Path(scratch) / f"{rows}.jsonl"
        with source.open("w", newline="") as file:
            writer = csv.writer(file)
            writer.writerow(["id", "text"])
            writer.writerows([number, " ".join(draw.choices(words, k=draw.randint(2, 12)))] for number in range(rows))
        model = ["--model", ROOT / "tests/fixtures/backbone", "--words", "no=terrible", "yes=great", "--no-verbose"]
        _, seconds, memory = timed_process([sys.executable, "-m", "jaxprompt", "predict", source, "--out", out, *model])
        with out.open() as file:
            print(f"{sum(1 for _ in file):,} rows written in {seconds:.1f} s, peak {memory:.3f} GB", flush=True)
