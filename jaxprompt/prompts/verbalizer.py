"""The verbalizer, which maps the tokens of label words to classes."""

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
"""The token ids of a label word at each `{mask}`."""


@dataclass(frozen=True)
class Verbalizer:
    """The label words of each class, and the weights that turn their log-probabilities into class scores.

    A masked model scores a word of n tokens by its mean log-probability at n masks, and a generative model by its
    summed log-probability. A class's score is the mean of its words' scores.
    """

    passes: tuple[tuple[int, ...], ...]
    """The number of mask tokens at each `{mask}`, for each forward pass. Each distinct word length needs a pass."""
    word_ids: np.ndarray
    """`[U]` the ids of the U distinct tokens in the label words."""
    weights: np.ndarray
    """`[M, U, C]` the weight of each token's log-probability, at each of M output positions, in each class's score."""
    answers: list[list[list[int]]]
    """For each class, the token ids of its first label word at each `{mask}`."""
    branches: tuple[tuple[int, ...], ...] = ()
    """For a generative model, each multi-token word without its last token. All continue the prompt in one pass."""

    def class_logits(self, logits: Array) -> Array:
        """Turn a model's `[rows, masks, vocabulary]` logits into `[rows, classes]` logits."""
        log_probs = jax.nn.log_softmax(logits)[..., self.word_ids]
        return jnp.einsum("...mu,muc->...c", log_probs, self.weights, precision="highest")

    @property
    def needs_vocabulary(self) -> bool:
        """Whether the scores need a softmax over the whole vocabulary.

        They do not if all classes give each mask the same total weight, because the normaliser then cancels.
        """
        return bool(np.ptp(self.weights.sum(axis=1), axis=1).max() > 1e-6)


def build_verbalizer(
    members: Sequence[Words],
    tokenizer: Tokenizer,
    masks: int = 1,
    single_first: bool = False,
    first_tokens: bool = False,
    adjacent: bool = False,
) -> Verbalizer:
    """Return the verbalizer for one or more sets of label words.

    Each of `members` maps the classes, in order, to their words. The members' class scores are concatenated.
    `single_first` ensures that the first pass has one token at each mask. With `first_tokens`, only a word's first
    token is scored. If the masks are `adjacent`, a word with as many tokens as there are masks is spread over them.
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
        passes = sorted({tuple(map(len, word)) for word in spellings} | ({(1,) * masks} if single_first else set()))
        first_output = dict(zip(passes, np.cumsum([0, *map(sum, passes)]), strict=False))
        output_positions = {
            word: first_output[tuple(map(len, word))] + np.arange(sum(map(len, word))) for word in spellings
        }
        count = sum(map(sum, passes))
    else:
        passes, stems = [(1,)], list(dict.fromkeys(word[0][:-1] for word in spellings if len(word[0]) > 1))
        branches = dict(zip(stems, np.cumsum([1, *map(len, stems)]), strict=False))
        output_positions = {
            word: np.array([0, *(branches.get(word[0][:-1], 0) + np.arange(len(word[0]) - 1))]) for word in spellings
        }
        count = 1 + sum(map(len, stems))
    weights = np.zeros((count, len(word_ids), len(columns)), np.float32)
    for at, column in enumerate(columns):
        for spelling in column:
            tokens = [word_ids.index(token) for part in spelling for token in part]
            # In generation, a word's later tokens are nearly certain, so a mean would favour long words.
            per_token = 1 / len(tokens) if tokenizer.kind == "masked" else 1
            weights[output_positions[spelling], tokens, at] += per_token / len(column)
    answers = [list(map(list, column[0])) for column in columns]
    return Verbalizer(tuple(passes), np.array(word_ids, np.int32), weights, answers, tuple(branches))


def _spell_classes(
    words: Words, tokenizer: Tokenizer, masks: int, first_tokens: bool, adjacent: bool
) -> list[list[_Spelling]]:
    """Return the token ids of each class's distinct words. Raise an error if two classes share a tokenised word."""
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
        raise JaxpromptError(
            f"This model cannot spell the label word {word!r} of class {label!r}: "
            "it is empty or has an unknown token. Choose another word."
        )
    if adjacent and len(word.split()) == 1 and len(spelling[0]) == masks:
        return tuple((token,) for token in spelling[0])
    return spelling
