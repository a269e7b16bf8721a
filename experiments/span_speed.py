"""Scoring every span of some WNUT sentences with an untuned bart-base, beside a batched PyTorch loop.

python experiments/span_speed.py --torch-python .venv-torch/bin/python

PyTorch encodes each sentence once too, and runs its texts through the decoder sorted by length.
"""

import argparse
import json
import subprocess
import sys
import time

MODEL = "facebook/bart-base"
TYPES = ("corporation", "creative work", "group", "location", "person", "product")


def torch_side() -> None:
    import torch
    from transformers import BartForConditionalGeneration

    model, work, found = BartForConditionalGeneration.from_pretrained(MODEL).eval(), json.load(sys.stdin), []
    torch.set_grad_enabled(False)
    began = time.perf_counter()
    for ids, opening, answers in work:
        encoded, scores = model.get_encoder()(torch.tensor([ids]))[0], torch.zeros(len(answers))
        for batch in torch.tensor(list(map(len, answers))).argsort().split(64):
            rows = [torch.tensor(opening + answers[at]) for at in batch]
            texts = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=1)
            logits = model(encoder_outputs=(encoded.expand(len(rows), -1, -1),), decoder_input_ids=texts[:, :-1]).logits
            own = logits.log_softmax(-1).gather(2, texts[:, 1:, None])[..., 0] * (texts[:, 1:] != 1)
            scores[batch] = own[:, len(opening) - 1 :].sum(1)
        found += scores.tolist()
    print(json.dumps({"seconds": time.perf_counter() - began, "scores": found}))


def main(torch_python: str, sentences: int) -> None:
    import numpy as np
    from structured import records, some

    from jaxprompt.engine.trees import answer_log_probs
    from jaxprompt.options import Options
    from jaxprompt.strategies.generation import new_generator

    generator = new_generator(Options(MODEL, precision="float32"))
    rows, template_encoder = some(records("wnut17/emerging.dev.conll"), sentences), generator.template_encoders[0]
    endings, answers = [*(f"is a {name}" for name in TYPES), "is not"], []
    for words in (row["tokens"] for row in rows):
        spans = [" ".join(words[at : at + size]) for size in range(1, 9) for at in range(len(words) - size + 1)]
        answers.append(
            list(map(tuple, template_encoder.encode_targets([f"{own} {end}" for own in spans for end in endings])))
        )
    prompts = template_encoder.openings(rows, 128)
    for _ in range(2):  # the first compiles
        began = time.perf_counter()
        ours = np.concatenate(answer_log_probs(generator.network, generator.prediction_params(), prompts, answers))
        seconds = time.perf_counter() - began
    work = [
        (own.ids[: own.parts[0][0]], own.ids[own.parts[0][0] :], texts)
        for own, texts in zip(prompts, answers, strict=True)
    ]
    done = subprocess.run([torch_python, __file__, "--side"], input=json.dumps(work), stdout=subprocess.PIPE, text=True)
    theirs = json.loads(done.stdout)
    print(f"{len(ours):,} texts: {seconds:.1f} s to {theirs['seconds']:.1f} s, or {theirs['seconds'] / seconds:.1f}x.")
    print(f"Largest difference in a score: {np.abs(ours - theirs['scores']).max():.1e}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--torch-python", default=sys.executable)
    parser.add_argument("--sentences", type=int, default=4)
    parser.add_argument("--side", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    torch_side() if arguments.side else main(arguments.torch_python, arguments.sentences)
