"""In-context prediction with GPT-2 beside PyTorch, on the same token ids, in float32.

    python experiments/in_context.py --torch-python .venv-torch/bin/python

PyTorch has sorted batches and the head at the last token only, without and with a cache of the shared prefix.
"""

import argparse
import copy
import json
import os
import subprocess
import sys
from functools import partial

import numpy as np
from speed.timing import best_time

MODEL, ROWS, BATCH = "openai-community/gpt2", 64, 8


def torch_side(prompts: list[list[int]], word_ids: list[int]) -> dict:
    import torch
    from transformers import GPT2Model

    model, shared = GPT2Model.from_pretrained(MODEL).eval(), len(os.path.commonprefix(prompts))  # noqa: RUF071
    order = np.argsort(list(map(len, prompts)))

    @torch.inference_mode()
    def predict(skipped: int) -> np.ndarray:
        prefix, found = model(torch.tensor([prompts[0][:skipped]])).past_key_values if skipped else None, []
        for start in range(0, len(order), BATCH):
            rows, cache = [prompts[at][skipped:] for at in order[start : start + BATCH]], copy.deepcopy(prefix)
            if cache:
                cache.batch_repeat_interleave(len(rows))
            padded = torch.tensor([row + [0] * (len(rows[-1]) - len(row)) for row in rows])
            hidden = model(padded, past_key_values=cache, use_cache=bool(cache)).last_hidden_state
            found.append(hidden[range(len(rows)), [len(row) - 1 for row in rows]] @ model.wte.weight[word_ids].T)
        return torch.cat(found).numpy()[np.argsort(order)]

    plain, cached = (best_time(partial(predict, skipped), 6) for skipped in (0, shared))
    return {"plain": plain, "cached": cached, "logits": predict(shared).tolist(), "shared": shared}


def main(torch_python: str) -> None:
    from jaxprompt import PromptClassifier
    from jaxprompt.data import load_split

    train, _, test = load_split("sst2")
    prompt = {"template": "Review: {text}\nSentiment: {mask}", "words": {0: "Negative", 1: "Positive"}}
    model = (
        PromptClassifier(MODEL, method="in-context", precision="float32", verbose=False, **prompt).fit(train).predictor_
    )
    rows = [{"text": record.cells[0]} for record in test.records()][:ROWS]
    ours = best_time(partial(model.logits, rows))
    work = json.dumps([[prompt.ids for (prompt,) in model.examples(rows)], model.verbalizer.word_ids.tolist()])
    command = [torch_python, __file__, "--torch-side"]
    theirs = json.loads(subprocess.run(command, input=work, stdout=subprocess.PIPE, text=True, check=True).stdout)
    print(f"{ROWS} rows after {theirs['shared']} shared tokens: jaxprompt {ours:.2f} s")
    for name in ("plain", "cached"):
        print(f"PyTorch, {name}: {theirs[name]:.2f} s, {theirs[name] / ours:.2f}x")
    print(f"Largest difference in a logit: {np.abs(model.logits(rows) - theirs['logits']).max():.1e}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--torch-python", default=sys.executable, help="a Python with torch and transformers")
    parser.add_argument("--torch-side", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.torch_side:
        print(json.dumps(torch_side(*json.load(sys.stdin))))
    else:
        main(arguments.torch_python)
