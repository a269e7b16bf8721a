"""ROUGE (Lin 2004), on lower-case words of any script, with no stemming."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence

# Chinese and Japanese have no spaces, so each of their characters counts as a word.
_UNSPACED = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]")


def rouge(text: str, references: Sequence[str]) -> dict[str, float]:
    """The F-measures `rouge1`, `rouge2` and `rougeL`, each against the reference that suits it best."""
    own, others = _words(text), list(map(_words, references))
    scores = {
        f"rouge{size}": max(_overlap(_runs(own, size), _runs(other, size)) for other in others) for size in (1, 2)
    }
    return scores | {"rougeL": max(2 * _common_subsequence(own, other) / max(len(own + other), 1) for other in others)}


def _words(text: str) -> list[str]:
    """Runs of letters, digits and the marks that combine with them."""
    spaced = _UNSPACED.sub(r" \g<0> ", unicodedata.normalize("NFC", text.lower()))
    return "".join(own if unicodedata.category(own)[0] in "LMN" else " " for own in spaced).split()


def _runs(words: list[str], size: int) -> Counter[tuple[str, ...]]:
    return Counter(zip(*(words[start:] for start in range(size)), strict=False))


def _overlap(first: Counter, second: Counter) -> float:
    return 2 * (first & second).total() / max(first.total() + second.total(), 1)


def _common_subsequence(first: list[str], second: list[str]) -> int:
    """The longest one's length, with a row of the usual table as the bits of one integer (Hyyrö 2004)."""
    places: dict[str, int] = {}
    for at, word in enumerate(first):
        places[word] = places.get(word, 0) | 1 << at
    row = every = (1 << len(first)) - 1
    for word in second:
        matched = row & places.get(word, 0)
        row = ((row + matched) | (row - matched)) & every
    return len(first) - row.bit_count()
