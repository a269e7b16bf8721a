"""Runs the classifier in this folder with PyTorch: `classify("a text")` gives each label's probability."""

from pathlib import Path
from runpy import run_path
from typing import Any

import torch
from safetensors.torch import load_file
from transformers import AutoModel, AutoModelForMaskedLM

FOLDER = Path(__file__).parent
# prompting.py is loaded by its path, so that this folder need not be on sys.path.
prompt = run_path(str(FOLDER / "prompting.py"))["ExportedPrompt"](FOLDER)
model = (AutoModelForMaskedLM if prompt.has_mask else AutoModel).from_pretrained(FOLDER).eval()
head = load_file(FOLDER / "head.safetensors")


@torch.no_grad()
def classify(row: str | dict[str, str]) -> dict[Any, float]:
    """Return each label's probability for a text, or for a dictionary of fields."""
    filled = (prompt.inputs(row, masks, model.config) for masks in prompt.facts["passes"])
    run = model if prompt.facts["words"] else model.base_model
    outputs = torch.cat([run(**inputs)[0][0, reads] for inputs, reads in filled])
    if prompt.facts["words"]:
        logits = torch.einsum("mu,muc->c", outputs.log_softmax(-1)[:, head["word_ids"]], head["word_weights"])
    else:
        logits = head["class_vectors"] @ outputs.mean(0) + head["class_biases"]
    return dict(zip(prompt.facts["classes"], logits.softmax(-1).tolist(), strict=True))
