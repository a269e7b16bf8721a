"""ROUGE (Lin 2004), on lower-case words of any script, with no stemming."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence

# Chinese and Japanese have no spaces, so each of their characters counts as a word.
_UNSPACED = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]")


def rouge(text: str, references: Sequence[str]) -> dict[str, float]:
    """Return the F-measures `rouge1`, `rouge2` and `rougeL`. Each is the maximum over the references."""
    words, others = _words(text), list(map(_words, references))
    scores = {
        f"rouge{size}": max(_overlap(_runs(words, size), _runs(other, size)) for other in others) for size in (1, 2)
    }
    return scores | {
        "rougeL": max(2 * _common_subsequence(words, other) / max(len(words + other), 1) for other in others)
    }


def _words(text: str) -> list[str]:
    """Split a text into lower-case words, which are runs of letters, digits and combining marks."""
    spaced = _UNSPACED.sub(r" \g<0> ", unicodedata.normalize("NFC", text.lower()))
    return "".join(char if unicodedata.category(char)[0] in "LMN" else " " for char in spaced).split()


def _runs(words: list[str], size: int) -> Counter[tuple[str, ...]]:
    return Counter(zip(*(words[start:] for start in range(size)), strict=False))


def _overlap(first: Counter, second: Counter) -> float:
    return 2 * (first & second).total() / max(first.total() + second.total(), 1)


def _common_subsequence(first: list[str], second: list[str]) -> int:
    """Return the length of the longest common subsequence, using the bit-parallel algorithm of Hyyrö (2004)."""
    positions: dict[str, int] = {}
    for at, word in enumerate(first):
        positions[word] = positions.get(word, 0) | 1 << at
    row = every = (1 << len(first)) - 1
    for word in second:
        matched = row & positions.get(word, 0)
        row = ((row + matched) | (row - matched)) & every
    return len(first) - row.bit_count()
