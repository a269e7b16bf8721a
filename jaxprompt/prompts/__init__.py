"""Turning text into model inputs: templates, label words and the packing of prompts into arrays."""

import os
from collections.abc import Mapping, Sequence
from functools import lru_cache

import numpy as np

from jaxprompt.errors import JaxpromptError, listing
from jaxprompt.models import locate
from jaxprompt.models.config import ModelInputs
from jaxprompt.prompts.encoding import Row
from jaxprompt.prompts.generative import new_template_encoder
from jaxprompt.prompts.packing import one_example_a_row
from jaxprompt.prompts.template import parse_template
from jaxprompt.prompts.tokenizer import Tokenizer
from jaxprompt.prompts.verbalizer import Verbalizer, build_verbalizer

__all__ = ["encode", "make_verbalizer", "word_ids"]


def encode(
    model: str | os.PathLike[str],
    template: str,
    rows: Sequence[str | Sequence[str] | Row],
    *,
    max_length: int | None = None,
    verbalizer: Verbalizer | None = None,
) -> ModelInputs:
    """Fill a template with some rows, and tokenize the prompts.

    Args:
        model: the Hugging Face name or folder of a masked, causal or encoder-decoder model.
        template: the prompt template, such as "{text} It was {mask}."
        rows: texts, pairs of texts in the order of the template's fields, or dictionaries of those fields.
        max_length: the number of tokens that each prompt is cut to. It also fixes the arrays' shapes.
        verbalizer: the result of `make_verbalizer`. It is needed if a label word has several tokens.

    Returns:
        A tuple of NumPy arrays with one leading entry for each row, which `jax.tree.map` can slice or reshape.

    Example:
        `encode("google/flan-t5-base", "{premise} Does that mean {hypothesis}? {mask}", [("It rains", "it is wet")])`
    """
    tokenizer, longest = _tokenizer(os.fspath(model))
    parsed = parse_template(template)
    if parsed.soft:
        raise JaxpromptError("{soft} needs a method that trains it, such as 'p-tuning' in PromptClassifier.")
    if isinstance(rows, str) or not len(rows):
        raise JaxpromptError("rows must be a list of at least one text, pair or dictionary.")
    if max_length is not None and max_length > longest:
        raise JaxpromptError(f"max_length={max_length} is more than the {longest} tokens that {model} accepts.")
    passes, branches = (verbalizer.passes, verbalizer.branches) if verbalizer else (((1,) * parsed.masks,), ())
    if len(passes[0]) != parsed.masks:
        raise JaxpromptError("The verbalizer was made for a template with another number of masks. Make a new one.")
    encoder = new_template_encoder(parsed, tokenizer, max_length or longest, branches=branches)
    examples = encoder.examples([_named(row, parsed.fields, number) for number, row in enumerate(rows, 1)], passes)
    if max_length is None:
        return one_example_a_row(examples)
    answers = sum(map(len, branches))
    if tokenizer.kind != "encoder-decoder":
        return one_example_a_row(examples, len(passes) * max_length + answers)
    decoded = answers + (2 if tokenizer.fills_spans else 1 + max_length)  # BART writes the text out before its answer
    return one_example_a_row(examples, max_length + decoded, decoded)


def _named(row: str | Sequence[str] | Row, fields: Sequence[str], number: int) -> Row:
    if not isinstance(row, Mapping):
        texts = [row] if isinstance(row, str) else list(row)
        if len(texts) > len(fields):
            raise JaxpromptError(f"Row {number} has {len(texts)} texts, and the template has only {listing(fields)}.")
        row = dict(zip(fields, texts, strict=False))
    if missing := [field for field in fields if field not in row]:
        raise JaxpromptError(f"Row {number} has no {listing(missing)}, which the template names.")
    return row


def make_verbalizer(model: str | os.PathLike[str], template: str, words: Sequence[str | Sequence[str]]) -> Verbalizer:
    """Prepare label words of any number of tokens, to be scored as `PromptClassifier` scores them.

    Args:
        model: a Hugging Face name or folder.
        template: the template that the words will fill.
        words: for each class, a word or a list of words.

    Returns:
        A `Verbalizer`. Pass it to `encode`, and call its `class_logits` on the model's output.

    Example:
        `verbalizer.class_logits(transformer(encode(name, template, texts, verbalizer=verbalizer)))`
    """
    if isinstance(words, str | Mapping):
        raise JaxpromptError("words must be a list with an entry for each class, such as ['terrible', 'great'].")
    parsed = parse_template(template).require_mask()
    classes = {at: [choices] if isinstance(choices, str) else choices for at, choices in enumerate(words)}
    return build_verbalizer(
        [classes], _tokenizer(os.fspath(model))[0], parsed.masks, adjacent=parsed.masks_are_adjacent
    )


def word_ids(model: str | os.PathLike[str], words: Sequence[str]) -> np.ndarray:
    """Look up label words that are one token each.

    Args:
        model: a Hugging Face name or folder.
        words: one word for each class.

    Returns:
        Their token ids, for `verbalizer_loss` or a model's `word_ids`.

    Example:
        `word_ids("FacebookAI/roberta-base", ["terrible", "great"])`
    """
    if isinstance(words, str | Mapping):
        raise JaxpromptError("words must be a list with one word for each class, such as ['terrible', 'great'].")
    tokenizer, _ = _tokenizer(os.fspath(model))
    verbalizer = build_verbalizer([{index: [word] for index, word in enumerate(words)}], tokenizer)
    if verbalizer.passes != ((1,),) or verbalizer.branches:
        long = [word for word, (tokens,) in zip(words, verbalizer.answers, strict=True) if len(tokens) > 1]
        raise JaxpromptError(
            f"For {model}, {listing(long)} is more than one token. Choose a shorter word, or use make_verbalizer."
        )
    return verbalizer.word_ids


@lru_cache(maxsize=4)
def _tokenizer(model: str) -> tuple[Tokenizer, int]:
    source = locate(model)
    return Tokenizer(source), source.config.max_length
