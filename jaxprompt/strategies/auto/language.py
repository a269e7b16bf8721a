"""Telling whether a task's texts are in English, which decides the models that `auto` reads them with."""

from collections.abc import Sequence
from typing import Literal

type Language = Literal["English", "mixed", "other"]

_MOST_TEXTS, _MOST_CHARACTERS = 500, 400
# English phrases of two or three words can favour another language by a few nats. Foreign ones do so by 20 or more.
_DECISIVE_NATS = 12
_FEW_FOREIGN, _MOSTLY_FOREIGN = 0.1, 2 / 3


def language_mix(texts: Sequence[str]) -> Language:
    """Return whether the texts are nearly all in English, mostly in other languages, or a mixture."""
    share = foreign_share(texts) if texts else 0
    return "English" if share < _FEW_FOREIGN else "mixed" if share < _MOSTLY_FOREIGN else "other"


def foreign_share(texts: Sequence[str]) -> float:
    """Return the share of the texts that are clearly not in English, judging by an evenly spaced sample."""
    import py3langid

    def is_foreign(text: str) -> bool:
        # Numbers, links, handles and emoji belong to no language.
        words = [word for word in text[:_MOST_CHARACTERS].lower().split() if _is_prose(word)]
        scores = dict(py3langid.rank(" ".join(words))) if words else {"en": 0.0}
        return max(scores.values()) - scores["en"] > _DECISIVE_NATS

    sample = texts[:: len(texts) // _MOST_TEXTS + 1]
    found = sum(map(is_foreign, sample))
    return found / len(sample) if found > (len(sample) > 3) else 0.0  # one odd row among many does not make a language


def _is_prose(word: str) -> bool:
    is_code = word.isascii() and any(character in "0123456789@/_=\\" for character in word)
    return not is_code and sum(map(str.isalpha, word)) > word.isascii()  # a lone ASCII letter says nothing
