"""Greedy decoding beside transformers on PyTorch, on the same token ids, in float32.

    python experiments/decoding.py --torch-python .venv-torch/bin/python

PyTorch has its cache, sorted batches, and the better of two batch sizes. Neither side's first run is counted.
"""

import argparse
import json
import subprocess
import sys
from functools import partial

from common import data_folder
from speed.timing import best_time

MODELS = ("google/flan-t5-small", "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct", "facebook/bart-base")
NEW_TOKENS = 32


def torch_side(name: str, encoded: list[list[int]], openings: list[list[int]], ends: list[int]) -> dict:
    import torch
    from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, GenerationConfig

    causal = not encoded[0]
    model = (
        (AutoModelForCausalLM if causal else AutoModelForSeq2SeqLM).from_pretrained(name, dtype=torch.float32).eval()
    )
    model.generation_config = GenerationConfig(
        max_new_tokens=NEW_TOKENS, eos_token_id=ends, pad_token_id=ends[0], decoder_start_token_id=openings[0][0]
    )
    prompts = openings if causal else encoded
    order = sorted(range(len(prompts)), key=lambda at: len(prompts[at]))
    pad = partial(torch.nn.utils.rnn.pad_sequence, batch_first=True, padding_side="left" if causal else "right")

    @torch.inference_mode()
    def generate(size: int) -> list[list[int]]:
        found = {}
        for chosen in (order[start : start + size] for start in range(0, len(order), size)):
            rows = [torch.tensor(prompts[at]) for at in chosen]
            opening = {} if causal else {"decoder_input_ids": torch.tensor([openings[at] for at in chosen])}
            ids = model.generate(pad(rows), attention_mask=pad(list(map(torch.ones_like, rows))), **opening)
            for at, own in zip(chosen, ids[:, len(rows[-1]) if causal else len(openings[0]) :].tolist(), strict=True):
                found[at] = own[: next((place + 1 for place, token in enumerate(own) if token in ends), None)]
        return [found[at] for at in range(len(prompts))]

    tokens = generate(64)
    return {
        "tokens": tokens,
        "seconds": min(best_time(partial(generate, size), 3) for size in {min(16, len(order)), len(order)}),
    }


def compare(name: str, texts: list[str], torch_python: str) -> None:
    from jaxprompt import PromptGenerator
    from jaxprompt.engine.decoding import Decoding, decode, new_vocabulary

    generator = PromptGenerator(name, "Describe this restaurant. {text} It is", precision="float32")._generator()
    prompts, ends = (
        generator.template_encoders[0].openings([{"text": text} for text in texts], NEW_TOKENS),
        generator.template_encoders[0].ends,
    )
    network, problems = generator.network, [(prompt,) for prompt in prompts]
    write = partial(
        decode, network, generator.prediction_params(), problems, Decoding(NEW_TOKENS), new_vocabulary(network, ends)
    )
    tokens, ours = [own.tokens for (own,) in write()], best_time(write, 3)
    halves = [[own.ids[: own.parts[0][0]] for own in prompts], [own.ids[own.parts[0][0] :] for own in prompts]]
    command, work = [torch_python, __file__, "--torch-side"], json.dumps([name, *halves, ends])
    theirs = json.loads(subprocess.run(command, input=work, stdout=subprocess.PIPE, text=True, check=True).stdout)
    print(
        f"{name}, {len(texts)} rows, {sum(map(len, tokens))} tokens: {ours:.2f} s, PyTorch {theirs['seconds']:.2f} s, "
        f"{theirs['seconds'] / ours:.2f}x; {sum(map(list.__eq__, tokens, theirs['tokens']))} rows are the same",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--torch-python", default=sys.executable, help="a Python with torch and transformers")
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 32])
    parser.add_argument("--torch-side", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.torch_side:
        print(json.dumps(torch_side(*json.load(sys.stdin))))
    else:
        from jaxprompt.data import read

        inputs = list(
            dict.fromkeys(row.cells[0] for row in read(data_folder() / "e2e/devset.csv", header=True).records())
        )
        for model in arguments.models:
            for rows in arguments.rows:
                compare(model, inputs[:: len(inputs) // rows][:rows], arguments.torch_python)
