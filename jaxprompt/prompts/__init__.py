"""From text to arrays: templates, label words and packing."""

import os
from collections.abc import Mapping, Sequence
from functools import lru_cache

import numpy as np

from jaxprompt.errors import JaxpromptError, listing
from jaxprompt.models import Tokens, locate
from jaxprompt.prompts.encoding import Row
from jaxprompt.prompts.generative import new_template_encoder
from jaxprompt.prompts.packing import Shape, bucket, pack
from jaxprompt.prompts.template import parse_template
from jaxprompt.prompts.tokenizer import Tokenizer
from jaxprompt.prompts.verbalizer import build_verbalizer

__all__ = ["encode", "word_ids"]


def encode(
    model: str | os.PathLike[str], template: str, rows: Sequence[str | Row], *, max_length: int | None = None
) -> Tokens:
    """Fill `template` with `rows`, for the `apply` of `jaxprompt.models.load`.

    The result is a tuple of NumPy arrays with one leading entry per row, so it can be sliced, sharded or reshaped
    for `pmap` with `jax.tree.map`. With `max_length`, every row is cut or padded to exactly that many tokens.
    """
    tokenizer, longest = _tokenizer(os.fspath(model))
    parsed = parse_template(template)
    if tokenizer.kind == "encoder-decoder":
        raise JaxpromptError(f"encode is for masked and causal models, and {model} has an encoder and a decoder.")
    if parsed.soft:
        raise JaxpromptError("{soft} needs a method that trains it, such as 'p-tuning' in PromptClassifier.")
    if isinstance(rows, str) or not len(rows):
        raise JaxpromptError("rows must be a list of at least one text or dictionary.")
    if max_length is not None and max_length > longest:
        raise JaxpromptError(f"max_length={max_length} is more than the {longest} tokens that {model} reads.")
    named = [{parsed.fields[0]: row} if isinstance(row, str) else row for row in rows]
    for number, row in enumerate(named, 1):
        if missing := [field for field in parsed.fields if field not in row]:
            raise JaxpromptError(f"Row {number} has no {listing(missing)}, which the template names.")
    examples = new_template_encoder(parsed, tokenizer, max_length or longest).examples(named, [[1] * parsed.masks])
    length = max_length or bucket(max(len(prompt.ids) for (prompt,) in examples))
    every = range(len(examples))
    return pack(examples, every, every, Shape(len(every), length, max(parsed.masks, 1), len(every))).tokens


def word_ids(model: str | os.PathLike[str], words: Sequence[str]) -> np.ndarray:
    """The token id of each label word, for `verbalizer_loss`. Each word must be one token."""
    if isinstance(words, str | Mapping):
        raise JaxpromptError("words must be a list with one word for each class, such as ['terrible', 'great'].")
    tokenizer, _ = _tokenizer(os.fspath(model))
    verbalizer = build_verbalizer([{index: [word] for index, word in enumerate(words)}], tokenizer)
    if verbalizer.passes != ((1,),) or verbalizer.branches:
        long = [word for word, (tokens,) in zip(words, verbalizer.answers, strict=True) if len(tokens) > 1]
        raise JaxpromptError(f"To {model}, {listing(long)} is more than one token. Choose a shorter word.")
    return verbalizer.word_ids


@lru_cache(maxsize=4)
def _tokenizer(model: str) -> tuple[Tokenizer, int]:
    source = locate(model)
    return Tokenizer(source), source.config.max_length
