"""Score SetFit on the benchmark's draws. Run it with a Python that has SetFit, and again to resume.

    python experiments/unfamiliar/setfit_peer.py --shots 8 --seeds 13 21

It uses SetFit's defaults, except that it computes in bfloat16 on a CPU that has it, tunes on the first 128 tokens of a
text, and takes at most `--most-steps` steps. Without a cap, one fit on CLINC150 at 8 shots takes 90,000 steps.
"""

import argparse
import json
import math
import tempfile
from collections import Counter
from itertools import product

import torch
from datasets import Dataset
from setfit import SetFitModel, Trainer, TrainingArguments
from sklearn.metrics import f1_score
from tasks import GROUPS, RESULTS, SEEDS, SHOTS, TASKS, draw, part

BODY = "sentence-transformers/paraphrase-mpnet-base-v2"
MULTILINGUAL_BODY = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
HAS_BFLOAT16 = torch.cpu._is_avx512_bf16_supported()


def default_steps(labels: list) -> int:
    """Return the steps of one pass over all pairs of rows, with the rarer kind of pair repeated to match the other."""
    alike = sum(count * (count + 1) // 2 for count in Counter(labels).values())
    return math.ceil(2 * max(alike, len(labels) * (len(labels) + 1) // 2 - alike) / TrainingArguments.batch_size[0])


def fit(body: str, texts: list[str], labels: list, steps: int, bfloat16: bool = HAS_BFLOAT16) -> SetFitModel:
    model = SetFitModel.from_pretrained(body)
    longest = model.model_body.max_seq_length
    with tempfile.TemporaryDirectory() as scratch:
        arguments = TrainingArguments(
            output_dir=scratch,
            save_strategy="no",
            report_to="none",
            show_progress_bar=False,
            max_steps=steps if steps < default_steps(labels) else -1,
        )
        trainer = Trainer(model, arguments, Dataset.from_dict({"text": texts, "label": labels}))
        model.model_body.max_seq_length = min(longest, 128)
        with torch.autocast("cpu", torch.bfloat16, bfloat16, cache_enabled=False):  # a cache would keep stale weights
            trainer.train_embeddings(texts, labels, args=arguments)
    model.model_body.max_seq_length = longest
    model.model_body.to(torch.bfloat16 if bfloat16 else torch.float32)
    model.model_head.fit(model.model_body.encode(texts), labels)
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS)
    parser.add_argument("--shots", nargs="+", type=int, default=SHOTS)
    parser.add_argument("--seeds", nargs="+", type=int, default=SEEDS)
    parser.add_argument("--most-steps", type=int, default=40)
    arguments = parser.parse_args()
    (out := RESULTS / "unfamiliar-setfit.jsonl").touch()
    for seed, shots, task in product(arguments.seeds, arguments.shots, arguments.tasks):
        cell = {"system": "SetFit", "task": task, "shots": shots, "seed": seed}
        if any(cell.items() <= json.loads(line).items() for line in out.read_text().splitlines()):
            continue
        train, test = draw(task, shots, seed), part(task, "test")
        labels, body = train.label.tolist(), MULTILINGUAL_BODY if task in GROUPS["Other languages"] else BODY
        steps = min(default_steps(labels), arguments.most_steps)
        model = fit(body, train.text.tolist(), labels, steps)
        guesses = model.model_head.predict(model.model_body.encode(test.text.tolist()))
        score = f1_score(test.label, guesses, average="macro")
        with out.open("a") as file:
            how = {"steps": steps, "default_steps": default_steps(labels), "bfloat16": HAS_BFLOAT16}
            print(json.dumps(cell | {"macro_f1": score} | how), file=file)


if __name__ == "__main__":
    main()
