"""Splitting a text into windows and character n-grams. An exported model has a copy of this file."""

import re
from collections.abc import Mapping
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from tokenizers import Tokenizer

_EDGE_TOKENS, _SHORTEST_ENDING = 48, 6
_SENTENCE_END = re.compile(r"[.!?]\s+|[\n\u3002\uff01\uff1f]\s*")
_SPARE_TOKENS = 4  # a window that starts inside a word may be tokenised a little differently
_CHARACTERS_PER_TOKEN = 64  # more than any token has, so that a huge text is never tokenised whole
_NGRAM_SIZES = (2, 3, 4)
_MOST_NGRAM_CHARACTERS = 100_000
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


class Parts(NamedTuple):
    """The parts of one text that a model reads separately."""

    windows: list[str]
    """Consecutive pieces of equal length, which each fit in the model."""
    opening: str
    ending: str
    """The last sentence, or the last few dozen tokens if that sentence is longer."""
    is_cut: bool = False
    """Whether the text goes on after the last window."""


def split_row(
    row: Mapping[str, str], tokenizer: Tokenizer, room: int, most_windows: int, edges: bool
) -> tuple[str, Parts]:
    """Return the name of the row's longest field, and the parts of that field. Other fields go with every part.

    `room` is the number of tokens that the model has for all the fields. `edges` says whether the opening and the
    ending are needed.
    """
    *others, longest = sorted(row, key=lambda field: (len(row[field]), field))
    texts = {field: text.encode(errors="replace") for field, text in row.items()}
    taken = sum(len(_token_starts(texts[field].decode()[: room * 8], tokenizer)) for field in others)
    room = max(room // 2, room - taken)
    if len(texts[longest]) + 2 <= (min(room, _EDGE_TOKENS) if edges else room):  # a token has at least one byte
        return longest, Parts([row[longest]], row[longest], row[longest])
    return longest, _split(texts[longest].decode(), tokenizer, room, most_windows)


def _split(text: str, tokenizer: Tokenizer, room: int, most_windows: int) -> Parts:
    size = max(1, room - _SPARE_TOKENS)
    most, edge = size * most_windows, min(size, _EDGE_TOKENS)
    starts = _token_starts(read := text[: most * _CHARACTERS_PER_TOKEN], tokenizer)
    bounds, tokens = [0, *starts[1:], len(read)], min(len(starts), most)
    if len(starts) <= edge:
        return Parts([read], read, read, len(read) < len(text))
    count = -(-tokens // size)
    windows = [read[start:stop] for start, stop in pairwise(bounds[tokens * at // count] for at in range(count + 1))]
    ending = _ending(text[-edge * _CHARACTERS_PER_TOKEN :], tokenizer, edge)
    return Parts(windows, text[: bounds[edge]], ending, len(starts) > most or len(read) < len(text))


def _ending(tail: str, tokenizer: Tokenizer, most_tokens: int) -> str:
    starts = [0, *_token_starts(tail, tokenizer)][-most_tokens:]
    latest = starts[-_SHORTEST_ENDING:][0]
    return tail[max([starts[0], *(end.end() for end in _SENTENCE_END.finditer(tail, starts[0], latest))]) :]


def _token_starts(text: str, tokenizer: Tokenizer) -> list[int]:
    return [start for start, _ in tokenizer.encode(text, add_special_tokens=False).offsets]


def ngram_features(row: Mapping[str, str], size: int) -> np.ndarray:
    """Return a unit vector of `size` numbers, which are the damped and hashed counts of a row's character n-grams."""
    words = [word for field in sorted(row) for word in row[field][:_MOST_NGRAM_CHARACTERS].lower().split()]
    codes = np.frombuffer(f" {' '.join(words)} ".encode("utf-32-le", errors="replace"), "<u4").astype(np.uint64)
    counts, hashes = np.zeros(size), codes * _HASH_MULTIPLIER
    for length in _NGRAM_SIZES:
        hashes = (hashes[:-1] + codes[length - 1 :]) * _HASH_MULTIPLIER
        signs = 1 - 2 * (hashes >> 63).astype(int)  # so that collisions cancel on average
        counts += np.bincount((hashes >> 32).astype(int) % size, signs, size)
    damped = np.sign(counts) * np.log1p(np.abs(counts))
    return (damped / (np.linalg.norm(damped) or 1)).astype(np.float32)
