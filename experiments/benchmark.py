"""jaxprompt beside tuned PyTorch, on the same token ids, one after the other on one machine.

    python experiments/benchmark.py --torch-python .venv-torch/bin/python
    python experiments/benchmark.py --random        # random weights and tokens: no network, no data

--random needs only JAX, Flax and optax on one side, and PyTorch and transformers on the other.
Each side runs in its own process, so that neither holds the other's memory or accelerator.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from common import MODEL, data_folder

HERE = Path(__file__).parent
MASK = 50264
ENVIRONMENT = os.environ | {"PYTHONPATH": str(HERE.parent), "JAX_ENABLE_COMPILATION_CACHE": "false"}


def real_work(short_rows: int, long_rows: int) -> dict:
    from jaxprompt import prompts
    from jaxprompt.data import Dataset, read

    def ids(texts: list[str], template: str = "{text} It was {mask}.") -> list[list[int]]:
        tokens = prompts.encode(MODEL, template, texts)
        return [row[real > 0].tolist() for row, real in zip(tokens.ids, tokens.sequences, strict=True)]

    folder = data_folder()
    train, test = (
        list(Dataset(read(folder / "SST-2" / name), labelled=True)) for name in ("16-13/train.tsv", "test.tsv")
    )
    abstracts = [
        " ".join(json.loads(line)["source"]) for line in (folder / "scitldr/dev.jsonl").read_text().splitlines()
    ]
    return {
        "model": MODEL,
        "train": ids([item.fields["text"] for item in train]),
        "views": ids([item.fields["text"] for item in train], "{text} This is {mask}."),
        "labels": [int(item.label) for item in train],
        "short": ids([item.fields["text"] for item in test[:short_rows]]),
        "long": ids(abstracts[:long_rows]),
    }


def random_work(short_rows: int, long_rows: int) -> dict:
    random = np.random.default_rng(0)

    def ids(rows: int, shortest: int, longest: int) -> list[list[int]]:
        return [
            [0, *random.integers(4, 50000, n - 3).tolist(), MASK, 2] for n in random.integers(shortest, longest, rows)
        ]

    return {
        "model": None,
        "train": (train := ids(32, 10, 50)),
        "views": [row[::-1] for row in train],
        "labels": [0, 1] * 16,
        "short": ids(short_rows, 10, 50),
        "long": ids(long_rows, 120, 400),
    }


def run_side(python: str, script: str, work: Path) -> dict:
    output = subprocess.run(
        [python, HERE / "speed" / script, work], env=ENVIRONMENT, stdout=subprocess.PIPE, text=True, check=True
    )
    return json.loads(output.stdout.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--random", action="store_true")
    parser.add_argument("--torch-python", default=sys.executable, help="a Python with torch and transformers")
    arguments = parser.parse_args()
    probe = [sys.executable, "-c", "import jax, sys; sys.exit(jax.default_backend() != 'cpu')"]
    accelerated = subprocess.run(probe).returncode != 0

    with tempfile.TemporaryDirectory() as scratch:
        work = (random_work if arguments.random else real_work)(*((20_000, 2_000) if accelerated else (256, 32)))
        work |= {
            "accelerated": accelerated,
            "steps": 1000 if accelerated else 20,
            "supcon_steps": 100 if accelerated else 8,
            "together": 16 if accelerated else 2,
            "word_ids": [6587, 372],
            "mask": MASK,
        }
        (path := Path(scratch) / "work.json").write_text(json.dumps(work))
        ours, theirs = (
            run_side(sys.executable, "jax_side.py", path),
            run_side(arguments.torch_python, "torch_side.py", path),
        )
        print(ours["system"], theirs["system"], sep="\n")
        for name in ("train", "short", "long"):
            print(f"{name}: {len(work[name])} rows, {sum(map(len, work[name]))} tokens")
        print(f"a fit: {work['steps']} steps; a trial-step: {work['together']} trials side by side in jaxprompt\n")
        print("| Seconds | jaxprompt float32 | bf16 | PyTorch float32 | bf16 | Gain on float32 | on bf16 |")
        print("|---" * 7 + "|")
        for cell in theirs["float32"]:
            own_cell = cell.partition(",")[0]
            times = [
                side[precision].get(name)
                for side, name in ((ours, own_cell), (theirs, cell))
                for precision in ("float32", "bfloat16")
            ]
            ratios = [other and other / ours[ours["default"]][own_cell] for other in times[2:]]
            shown = [f"{value:.3g}" if value else "-" for value in times] + [
                f"{value:.2f}x" if value else "-" for value in ratios
            ]
            print(f"| {cell} | {' | '.join(shown)} |", flush=True)
        if not arguments.random:
            gap = np.abs(np.subtract(ours["logits"], theirs["logits"])).max()
            print(f"\nLargest difference between the two sides' float32 logits: {gap:.1e}")


if __name__ == "__main__":
    main()
