"""Runs the classifier in this folder with PyTorch: `classify("a text")` gives each label's probability."""

import json
from pathlib import Path
from runpy import run_path
from typing import Any

import torch
from safetensors.torch import load_file
from torch.nn.functional import normalize
from transformers import AutoModel, AutoModelForMaskedLM, AutoModelForSeq2SeqLM

FOLDER = Path(__file__).parent
FACTS = json.loads((FOLDER / "blend.json").read_text())
# These files are loaded by their paths, so that this folder need not be on sys.path.
ExportedPrompt = run_path(str(FOLDER / "prompting.py"))["ExportedPrompt"]
TEXT_PARTS = run_path(str(FOLDER / "text_parts.py"))


class Reader:
    """A frozen model, which turns a row into two feature vectors and concatenates them."""

    def __init__(self, folder: Path) -> None:
        self.prompt = prompt = ExportedPrompt(folder)
        self.steps, self.dense = (
            json.loads((folder / "embedding.json").read_text()),
            load_file(folder / "dense.safetensors"),
        )
        self.answers: torch.Tensor
        self.generative = prompt.facts["generative"]
        kind = AutoModelForSeq2SeqLM if self.generative else AutoModelForMaskedLM if prompt.has_mask else AutoModel
        self.model = kind.from_pretrained(folder, dtype=torch.float32).eval()
        if prompt.has_mask:  # capture the input of the output embeddings, from which the answer is predicted
            hook = self.model.get_output_embeddings().register_forward_pre_hook
            hook(lambda _, inputs: setattr(self, "answers", inputs[0][0]))

    def __call__(self, row: dict[str, str]) -> torch.Tensor:
        """Return the mean features of the row's windows, followed by those of its two edges if the model uses them."""
        if FACTS["windows"] == 1:
            return self._read(row)
        field, parts = TEXT_PARTS["split_row"](
            row, self.prompt.tokenizer, self.prompt.facts["room"], FACTS["windows"], FACTS["edges"]
        )
        whole = torch.stack([self._read(row | {field: window}) for window in parts.windows]).mean(0)
        edges = (parts.opening, parts.ending) if FACTS["edges"] else ()
        return torch.cat([whole, *(self._read(row | {field: edge}) for edge in edges)])

    def _read(self, row: dict[str, str]) -> torch.Tensor:
        inputs, reads = self.prompt.inputs(row, self.prompt.facts["passes"][0], self.model.config)
        if self.generative:
            ids, answer = inputs["input_ids"][0].tolist(), [self.model.config.decoder_start_token_id]
            if "mask" in self.prompt.pieces[-2]:  # a mask at the end only marks where the answer starts
                del ids[reads[0]]
            else:  # for a mask inside the text, T5 writes the mask token and then the answer
                answer.append(ids[reads[0]])
            output = self.model(input_ids=torch.tensor([ids]), decoder_input_ids=torch.tensor([answer]))
            return torch.cat([self.answers[-1], _pooled(output.encoder_last_hidden_state)])
        states = self.model(**inputs, output_hidden_states=True).hidden_states
        if self.prompt.has_mask:
            return torch.cat([self.answers[reads].mean(0), _pooled(states[-1])])
        return torch.cat([self._embedding(states[-1][0]), _pooled(states[self.prompt.facts["middle_layer"]])])

    def _embedding(self, states: torch.Tensor) -> torch.Tensor:
        """Return the normalised sentence embedding, after the encoder's pooling and dense layers."""
        pooled = {"cls": states[0], "mean": states.mean(0), "max": states.amax(0)}
        vector = torch.cat([pooled[mode] for mode in self.steps["pooling"]])
        for nth, activation in enumerate(self.steps["activations"]):
            vector = getattr(torch.nn, activation)()(self.dense[f"{nth}.weight"] @ vector + self.dense[f"{nth}.bias"])
        return normalize(vector, dim=0)


def _pooled(states: torch.Tensor) -> torch.Tensor:
    return normalize(states[0].mean(0), dim=0)


readers = [Reader(FOLDER / f"reader-{at}") for at in range(FACTS["readers"])]
head = load_file(FOLDER / "head.safetensors")


@torch.no_grad()
def classify(row: str | dict[str, str]) -> dict[Any, float]:
    """Return each label's probability for a text, or for a dictionary of fields."""
    fields = readers[0].prompt.by_field(row)
    features = [reader(fields) for reader in readers]
    if FACTS["ngrams"]:
        features.append(torch.from_numpy(TEXT_PARTS["ngram_features"](fields, FACTS["ngrams"])))
    logits = head["class_vectors"] @ torch.cat(features) + head["class_biases"]
    shares = logits.softmax(-1) if FACTS["exclusive"] else logits.sigmoid()
    return dict(zip(FACTS["classes"], shares.tolist(), strict=True))
