"""Every method and task beside a peer, varying one thing at a time. Each side of each cell is a process of its own.

    python experiments/wide.py --out runs/wide --torch-python PYTHON [predict] [start] [fit] [methods] [tasks]

PYTHON has torch, transformers, peft, onnx and onnxruntime. Finished cells are kept in --out, so a run resumes.
The packing was tuned partly on these tweets, and not at all on BoolQ's passages.
"""

import argparse
import csv
import json
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from common import MODEL, SMALL_MODEL, data_folder, timed_process
from structured import records, some

from jaxprompt.engine.hardware import fastest_precision

SIDES = Path(__file__).parent / "speed"
TEMPLATE, WORDS = "{text} I feel {mask}.", ["angry", "happy", "hopeful", "sad"]
TUNED = ["cloze", "finetune", "soft-prompt", "p-tuning", "prefix"]
OTHERS = ["demonstrations", "supcon", "retrieval", "warp", "dart", "offsets", "kpt", "calibrate", "in-context"]
OTHERS += ["ordered", "pero", "ensemble", "pet", "cotrain", "auto"]


class Bench:
    def __init__(self, out: Path, torch_python: str) -> None:
        self.out, self.torch_python = out, torch_python
        self.native = fastest_precision()
        folder = data_folder() / "tweeteval-emotion"
        texts, labels = ((folder / f"train_{part}.txt").read_text().splitlines() for part in ("text", "labels"))
        self.tweets = [text.strip() for text in texts]
        self.train = [
            {"text": self.tweets[at], "label": label}
            for label in range(len(WORDS))
            for at in np.flatnonzero(np.array(labels) == str(label))[-8:]
        ]

    def timed(self, name: str, command: list, compiled: Path | None = None) -> dict:
        """What the command prints last, with its whole time and peak memory. With no `compiled`, nothing is cached."""
        kept = self.out / f"{name.replace('/', ' ')}.json"
        if not kept.exists():
            scratch = self.out / "scratch"
            shutil.rmtree(scratch, ignore_errors=True)
            environment = {"JAX_COMPILATION_CACHE_DIR": str(compiled or scratch), "HF_HUB_OFFLINE": "1"}
            environment["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.3"
            output, seconds, gigabytes = timed_process(command, environment)
            whole = {"process": seconds, "gigabytes": gigabytes}
            kept.write_text(json.dumps(json.loads((output.splitlines() or ["{}"])[-1]) | whole))
        return json.loads(kept.read_text())

    def side(self, cell: str, system: str, work: dict) -> dict:
        work = {"template": TEMPLATE, "words": WORDS, "model": MODEL, "system": system, "folder": str(self.out)} | work
        (path := self.out / "work").write_text(json.dumps({"precision": self.native, "native": self.native} | work))
        ours = system == "jaxprompt"
        command = [sys.executable, SIDES / "wide_jax.py"] if ours else [self.torch_python, SIDES / "wide_peers.py"]
        if system == "onnx":  # exporting is not timed
            self.timed(f"export {work['model']} {len(work['words'])}", [*command, path, "export"])
        return self.timed(f"{cell}, {system}", [*command, path])

    def predict(self) -> Iterator[list]:
        passages = [row["passage"].split() for row in records("superglue-BoolQ/val.jsonl")[:200]]
        prose, tweets = [word for passage in passages for word in passage], self.tweets
        ends = np.cumsum(np.random.default_rng(0).integers(150, 330, 10))
        many = list(dict.fromkeys(word for word in prose if word.isalpha() and word.islower() and len(word) == 3))
        cells = {
            "100 rows of 25 tokens": {},
            "30 rows, one a call": {"texts": tweets[:30], "singly": True},
            "10 rows": {"texts": tweets[:10]},
            "1,000 rows": {"texts": tweets[:1000]},
            "300 rows of 10 tokens": {"texts": [" ".join(passage[:3]) for passage in (passages * 2)[:300]]},
            "30 rows of 100 tokens": {"texts": [" ".join(passage[:90]) for passage in passages[:30]]},
            "10 rows of 320 tokens": {"texts": [" ".join(own) for own in np.split(prose, ends)[:-1]]},
            "77 classes": {"words": single_tokens(many)[:77]},
            "distilroberta-base": {"model": SMALL_MODEL},
            "roberta-large, 30 rows": {"model": "FacebookAI/roberta-large", "texts": tweets[:30]},
            "float32": {"precision": "float32", "native": "float32"},
            "int8, but for PyTorch": {"precision": "int8"},
            "int8, one row a call": {"precision": "int8", "texts": tweets[:30], "singly": True},
        }
        yield ["Prediction, s", "jaxprompt", "PyTorch", "ONNX Runtime", "Gain", "GB", "Largest difference"]
        for cell, own in cells.items():
            sides = [self.side(cell, name, {"texts": tweets[:100]} | own) for name in ("jaxprompt", "torch", "onnx")]
            gaps = [np.abs(np.subtract(side["found"], sides[1]["found"])).max() for side in sides[::2]]
            seconds = [side["predict"] for side in sides]
            yield [cell, *seconds, gain(seconds), memory(sides), ", ".join(f"{gap:.0e}" for gap in gaps)]

    def start(self) -> Iterator[list]:
        """Whole processes, from the command line."""
        train, new, compiled = self.out / "train.csv", self.out / "new.txt", self.out / "compiled"
        with train.open("w", newline="") as file:
            csv.writer(file).writerows([["text", "label"], *(row.values() for row in self.train)])
        new.write_text(self.tweets[0] + "\n")
        program = [sys.executable, "-m", "jaxprompt"]
        yield ["Command, s", "Nothing compiled", "Again", "GB"]
        commands = {"`import jaxprompt`": [sys.executable, "-c", "import jaxprompt"]}
        commands["`jaxprompt --help`"] = ["sh", "-c", '"$@" --help > /dev/null', "-", *program]
        prompt = ["--template", TEMPLATE, "--words", *(f"{at}={word}" for at, word in enumerate(WORDS))]
        for method, options in (("auto", []), ("cloze", [*prompt, "--method", "cloze"])):
            folder = self.out / method
            commands[f"`fit`, {method}"] = [*program, "fit", train, "--out", folder, "--overwrite", *options]
            commands[f"`predict` one row, {method}"] = [*program, "predict", new, "--model", folder]
        for cell, command in commands.items():
            runs = [self.timed(f"{cell} {nth}", command, compiled) for nth in range(2)]
            # A child's peak memory starts from this process's, which is above that of the two quick commands.
            yield [cell, *(run["process"] for run in runs), memory(runs[1:]) if "," in cell else ""]
        peer = self.side("one row", "torch", {"texts": self.tweets[:1], "once": True})
        yield ["The same in PyTorch", "", peer["process"], memory([peer])]

    def fit(self) -> Iterator[list]:
        yield ["Fit, s", "jaxprompt, compiling", "Again", "PyTorch or PEFT", "Again", "Gain, compiling", "Again", "GB"]
        for method in TUNED:
            work = {"train": self.train, "options": {"method": method, "steps": 40}, "twice": True}
            ours, peer = (self.side(f"fit {method}", system, work) for system in ("jaxprompt", "torch"))
            gains = (gain([ours[key], peer[key]]) for key in ("fit", "refit"))
            yield [f"`{method}`", ours["fit"], ours["refit"], peer["fit"], peer["refit"], *gains, memory([ours, peer])]

    def methods(self) -> Iterator[list]:
        """These have no peer here. Their baseline is `cloze`."""
        yield ["Method, s", "Fit", "Predict", "Fit over `cloze`'s", "Predict over `cloze`'s", "GB"]
        settings = {"cotrain": {"method": f"cotrain:small_model={SMALL_MODEL},rounds=1"}}
        settings["ensemble"] = {"template": [TEMPLATE, "{text} So {mask}!"]}
        settings["auto"] = {"template": None, "model": None}
        found = {}
        for method in ["cloze", *OTHERS]:
            steps = {"steps": 16, "train_layers": 3}
            if method in ("in-context", "ordered", "pero", "auto", "warp", "offsets"):
                steps = {"steps": 16} if method in ("warp", "offsets") else {}
            work = {"model": SMALL_MODEL, "train": self.train, "texts": self.tweets[:32]}
            work["options"] = {"method": method} | steps | settings.get(method, {})
            work["unlabeled"] = self.tweets[100:164] if method in ("pet", "cotrain") else None
            own = found[method] = self.side(f"method {method}", "jaxprompt", work)
            ratios = (f"{own[key] / found['cloze'][key]:.1f}" for key in ("fit", "predict"))
            yield [f"`{method}`", own["fit"], own["predict"], *ratios, memory([own])]

    def tasks(self) -> Iterator[list]:
        """Their baseline is the same task on a tenth of the rows."""
        tuning, facts = {"steps": 16, "train_layers": 3}, records("lama-trex/P39/train.jsonl")
        e2e = [{"text": row["mr"], "target": row["ref"]} for row in records("e2e/devset.csv")]
        wnut = records("wnut17/emerging.dev.conll")
        kinds = {
            "relation": (SMALL_MODEL, records("semeval/val.txt"), 200, tuning),
            "typing": (SMALL_MODEL, records("fewnerd/supervised/train_sample.txt"), 100, tuning),
            "probe": (SMALL_MODEL, facts, 200, {"template": ["[X] is a [Y] .", "[X] has the position of [Y] ."]}),
            "generator": ("google/flan-t5-small", e2e, 100, tuning | {"template": "Describe: {text}"}),
            "ner": ("facebook/bart-base", [row for row in wnut if len(row["tokens"]) == 12], 10, tuning),
        }
        yield ["Kind, s", "Rows", "Fit", "Predict", "A tenth of them", "Ratio", "GB"]
        for kind, (model, rows, count, options) in kinds.items():
            rows = some(rows, len(rows))
            work = {"kind": kind, "model": model, "train": rows[-32:], "texts": rows[: count // 10], "times": 10}
            own = self.side(kind, "jaxprompt", work | {"options": {"template": None, "words": None} | options})
            ratio = f"{own['more'] / own['predict']:.1f}"
            yield [f"`{kind}`", count, own["fit"], own["more"], own["predict"], ratio, memory([own])]


def single_tokens(words: list[str]) -> list[str]:
    from jaxprompt.models import locate
    from jaxprompt.prompts.tokenizer import Tokenizer

    spellings = Tokenizer(locate(MODEL)).encode([f" {word}" for word in words])
    return [word for word, ids in zip(words, spellings, strict=True) if len(ids) == 1]


def gain(seconds: list[float]) -> str:
    """Of the first over the fastest of the others."""
    return f"{min(seconds[1:]) / seconds[0]:.2f}x"


def memory(sides: list[dict]) -> str:
    return ", ".join(f"{side['gigabytes']:.1f}" for side in sides)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tables", nargs="*", default=["predict", "start", "fit", "methods", "tasks"])
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--torch-python", default=sys.executable)
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    bench = Bench(arguments.out.resolve(), arguments.torch_python)
    for table in arguments.tables:
        for number, row in enumerate(getattr(bench, table)()):
            print("| " + " | ".join(f"{own:.3g}" if isinstance(own, float) else str(own) for own in row) + " |")
            print("|---" * len(row) + "|\n" if number == 0 else "", end="", flush=True)
        print()
