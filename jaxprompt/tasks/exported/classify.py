"""Runs the classifier in this folder with PyTorch: `classify("a text")` gives each label's probability."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from transformers import AutoModel, AutoModelForMaskedLM, AutoTokenizer

FOLDER = Path(__file__).parent
PROMPT = json.loads((FOLDER / "prompt.json").read_text())
FIELDS = [piece for piece in PROMPT["pieces"] if "field" in piece]
FILTERS: dict[str, Callable[[str], str]] = {
    "lower": str.lower,
    "lower_first": lambda text: text[:1].lower() + text[1:],
    "upper_first": lambda text: text[:1].upper() + text[1:],
    "drop_last": lambda text: text[:-1],
    "drop_punctuation": lambda text: text.rstrip(" .,;:!?…。，！？"),  # noqa: RUF001
}

tokenizer = AutoTokenizer.from_pretrained(FOLDER, split_special_tokens=True)
has_mask = any("mask" in piece for piece in PROMPT["pieces"])
model = (AutoModelForMaskedLM if has_mask else AutoModel).from_pretrained(FOLDER).eval()
head = load_file(FOLDER / "head.safetensors")


@torch.no_grad()
def classify(row: str | dict[str, str]) -> dict[Any, float]:
    fields = [_tokens(field, row if isinstance(row, str) else row[field["field"]]) for field in FIELDS]
    room = PROMPT["room"]
    for done, ids in enumerate(sorted(fields, key=len)):  # the longest fields lose their tails
        del ids[room // (len(fields) - done) :]
        room -= len(ids)
    outputs = torch.cat([_read(fields, masks) for masks in PROMPT["passes"]])
    if PROMPT["words"]:
        logits = torch.einsum("mu,muc->c", outputs.log_softmax(-1)[:, head["word_ids"]], head["word_weights"])
    else:
        logits = head["class_vectors"] @ outputs.mean(0) + head["class_biases"]
    return dict(zip(PROMPT["classes"], logits.softmax(-1).tolist(), strict=True))


def _tokens(field: dict[str, Any], text: str) -> list[int]:
    text = text.strip()
    for name in field["filters"]:
        text = FILTERS[name](text)
    ids = tokenizer.encode(" " + text if field["space"] and text else text, add_special_tokens=False, verbose=False)
    return [piece for index in ids for piece in PROMPT["spelled"].get(str(index), [index])][: field["max_tokens"]]


def _read(fields: list[list[int]], masks: list[int]) -> torch.Tensor:
    """The model's output at the masks, or at the first token if there are none."""
    ids: list[int] = []
    reads: list[int] = []
    second_type_from, next_field, next_count = None, iter(fields), iter(masks)
    for piece in PROMPT["pieces"]:
        if "mask" in piece:
            count = next(next_count)
            reads += range(len(ids), len(ids) + count)
            ids += [piece["mask"]] * count
        else:
            ids += piece["ids"] if "ids" in piece else next(next_field)
        if piece.get("separator"):
            second_type_from = second_type_from or len(ids)
    inputs = {"input_ids": torch.tensor([ids])}
    if second_type_from and getattr(model.config, "type_vocab_size", 0) > 1:
        inputs["token_type_ids"] = (torch.arange(len(ids)) >= second_type_from).long()[None]
    return (model if PROMPT["words"] else model.base_model)(**inputs)[0][0, reads or [0]]
