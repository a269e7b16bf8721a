"""Turns a row into model inputs with the template in `prompt.json`, in the same way as jaxprompt."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer

Row = str | dict[str, str]
FILTERS: dict[str, Callable[[str], str]] = {
    "lower": str.lower,
    "lower_first": lambda text: text[:1].lower() + text[1:],
    "upper_first": lambda text: text[:1].upper() + text[1:],
    "drop_last": lambda text: text[:-1],
    "drop_punctuation": lambda text: text.rstrip(" .,;:!?…。，！？"),  # noqa: RUF001
}


class ExportedPrompt:
    """The template and the tokenizer of an exported model."""

    def __init__(self, folder: Path) -> None:
        self.facts = json.loads((folder / "prompt.json").read_text())
        self.pieces = self.facts["pieces"]
        self.has_mask = any("mask" in piece for piece in self.pieces)
        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self.tokenizer.encode_special_tokens = True  # so that a user's text never becomes a special token

    def inputs(self, row: Row, masks: list[int], config: Any) -> tuple[dict[str, torch.Tensor], list[int]]:
        """Return the model's inputs for a row, and the positions of the mask tokens (or `[0]` if there are none).

        `masks` has the number of mask tokens to write for each mask of the template.
        """
        ids: list[int] = []
        reads: list[int] = []
        second_type_from, next_field, next_count = None, iter(self._fields(row)), iter(masks)
        for piece in self.pieces:
            if "mask" in piece:
                count = next(next_count)
                reads += range(len(ids), len(ids) + count)
                ids += [piece["mask"]] * count
            else:
                ids += piece["ids"] if "ids" in piece else next(next_field)
            if piece.get("separator"):
                second_type_from = second_type_from or len(ids)
        inputs = {"input_ids": torch.tensor([ids])}
        if second_type_from and getattr(config, "type_vocab_size", 0) > 1:
            inputs["token_type_ids"] = (torch.arange(len(ids)) >= second_type_from).long()[None]
        return inputs, reads or [0]

    def by_field(self, row: Row) -> dict[str, str]:
        """Return the text of each of the template's fields."""
        names = [piece["field"] for piece in self.pieces if "field" in piece]
        if not isinstance(row, str) and not all(name in row for name in names):
            raise ValueError(f"A row is one text, or a dictionary with the keys {sorted(set(names))}.")
        return {name: row if isinstance(row, str) else row[name] for name in names}

    def _fields(self, row: Row) -> list[list[int]]:
        """Return the token ids of each field, truncated so that the whole prompt fits."""
        texts = self.by_field(row)
        fields = [self._tokens(piece, texts[piece["field"]]) for piece in self.pieces if "field" in piece]
        room = self.facts["room"]
        for done, ids in enumerate(sorted(fields, key=len)):  # the longest fields are truncated at the end
            del ids[room // (len(fields) - done) :]
            room -= len(ids)
        return fields

    def _tokens(self, field: dict[str, Any], text: str) -> list[int]:
        text = text.strip()
        for name in field["filters"]:
            text = FILTERS[name](text)
        spaced = " " + text if field["space"] and text else text
        ids = self.tokenizer.encode(spaced, add_special_tokens=False).ids
        return [token for index in ids for token in self.facts["spelled"].get(str(index), [index])][
            : field["max_tokens"]
        ]
