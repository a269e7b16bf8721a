"""Label words: which tokens stand for which class."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxprompt.errors import JaxpromptError
from jaxprompt.prompts.tokenizer import Tokenizer

Words = Mapping[Any, Sequence[str]]
_Spelling = tuple[tuple[int, ...], ...]
"""A word's tokens at each `{mask}`."""


@dataclass(frozen=True)
class Verbalizer:
    """A word of n tokens is scored at n masks by its mean log-probability, and a class by the mean of its words.

    A generative model scores a word by its summed log-probability.
    """

    passes: tuple[tuple[int, ...], ...]
    """One entry per distinct word length: how many mask tokens stand at each `{mask}`."""
    word_ids: np.ndarray
    """`[U]` every token used."""
    weights: np.ndarray
    """`[M, U, C]` the share of each token's log-probability, at each mask of each pass, in each class's score."""
    answers: list[list[list[int]]]
    """For each class, its first word's tokens at each `{mask}`."""
    branches: tuple[tuple[int, ...], ...] = ()
    """A generative model has one pass, in which each word of several tokens, less its last, continues the prompt."""

    def class_logits(self, logits: Array) -> Array:
        """Turn a model's `[rows, masks, vocabulary]` logits into `[rows, classes]` logits."""
        log_probs = jax.nn.log_softmax(logits)[..., self.word_ids]
        return jnp.einsum("...mu,muc->...c", log_probs, self.weights, precision="highest")

    @property
    def needs_vocabulary(self) -> bool:
        """False when every class leans on each mask equally, so that the softmax's normaliser cancels."""
        return bool(np.ptp(self.weights.sum(axis=1), axis=1).max() > 1e-6)


def build_verbalizer(
    members: Sequence[Words],
    tokenizer: Tokenizer,
    masks: int = 1,
    single_first: bool = False,
    first_tokens: bool = False,
    adjacent: bool = False,
) -> Verbalizer:
    """Each of `members` maps the classes, in order, to its words. Their columns follow one another.

    `single_first` ensures a first pass of one-token masks. With `first_tokens`, a word stands for its first token.
    If the masks are `adjacent`, a word with as many tokens as there are masks is spread over them.
    """
    if masks > 1 and tokenizer.kind != "masked":
        raise JaxpromptError("This model gives one answer, so its template needs one {mask}.")
    columns = [
        column for words in members for column in _spell_classes(words, tokenizer, masks, first_tokens, adjacent)
    ]
    spellings = list(dict.fromkeys(spelling for column in columns for spelling in column))
    word_ids = list(dict.fromkeys(token for spelling in spellings for part in spelling for token in part))
    branches = {}
    if tokenizer.kind == "masked":
        passes = sorted({tuple(map(len, own)) for own in spellings} | ({(1,) * masks} if single_first else set()))
        first_read = dict(zip(passes, np.cumsum([0, *map(sum, passes)]), strict=False))
        output_positions = {own: first_read[tuple(map(len, own))] + np.arange(sum(map(len, own))) for own in spellings}
        count = sum(map(sum, passes))
    else:
        passes, stems = [(1,)], list(dict.fromkeys(own[0][:-1] for own in spellings if len(own[0]) > 1))
        branches = dict(zip(stems, np.cumsum([1, *map(len, stems)]), strict=False))
        output_positions = {
            own: np.array([0, *(branches.get(own[0][:-1], 0) + np.arange(len(own[0]) - 1))]) for own in spellings
        }
        count = 1 + sum(map(len, stems))
    weights = np.zeros((count, len(word_ids), len(columns)), np.float32)
    for at, column in enumerate(columns):
        for spelling in column:
            tokens = [word_ids.index(token) for part in spelling for token in part]
            # Written one by one, a word's later tokens are nearly certain, and a mean would favour long words.
            per_token = 1 / len(tokens) if tokenizer.kind == "masked" else 1
            weights[output_positions[spelling], tokens, at] += per_token / len(column)
    answers = [list(map(list, column[0])) for column in columns]
    return Verbalizer(tuple(passes), np.array(word_ids, np.int32), weights, answers, tuple(branches))


def _spell_classes(
    words: Words, tokenizer: Tokenizer, masks: int, first_tokens: bool, adjacent: bool
) -> list[list[_Spelling]]:
    """Each class's distinct words."""
    owners: dict[_Spelling, tuple[Hashable, str]] = {}
    columns: dict[Hashable, list[_Spelling]] = {label: [] for label in words}
    for label, choices in words.items():
        for word in choices:
            spelling = tuple(
                part[: 1 if first_tokens else None] for part in _spell(word, label, tokenizer, masks, adjacent)
            )
            other_label, other_word = owners.setdefault(spelling, (label, word))
            if other_label != label:
                raise JaxpromptError(
                    f"The classes {other_label!r} and {label!r} collide: their words {other_word!r} and {word!r} "
                    "are the same tokens to this model. Give one of them another word."
                )
    for spelling, (label, _) in owners.items():
        columns[label].append(spelling)
    return list(columns.values())


def _spell(word: str, label: Hashable, tokenizer: Tokenizer, masks: int, adjacent: bool) -> _Spelling:
    parts = word.split()
    if masks == 1 or len(parts) <= 1:
        parts = [" ".join(parts)] * masks
    elif len(parts) != masks:
        raise JaxpromptError(
            f"The template has {masks} masks, so the label word {word!r} of class {label!r} must be one word, "
            f"which fills each of them, or {masks} words, one for each."
        )
    spelling = tuple(map(tuple, tokenizer.encode([" " + part for part in parts])))
    if not all(parts) or any(not part or tokenizer.unknown in part for part in spelling):
        raise JaxpromptError(f"This model cannot spell the label word {word!r} of class {label!r}. Choose another.")
    if adjacent and len(word.split()) == 1 and len(spelling[0]) == masks:
        return tuple((token,) for token in spelling[0])
    return spelling
