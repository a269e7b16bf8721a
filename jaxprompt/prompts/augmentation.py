"""Easy Data Augmentation (EDA; Wei and Zou 2019), with the rules that the SupCon paper's ablation uses.

The four edits are synonym replacement (sr), random insertion (ri), random swap (rs) and random deletion (rd).
"""

import re
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

from numpy.random import Generator

from jaxprompt.errors import JaxpromptError

Synonyms = Callable[[str], Sequence[str]]
EDITS = {"sr": ("sr",), "ri": ("ri",), "rs": ("rs",), "rd": ("rd",), "eda": ("sr", "ri", "rs", "rd")}
_INSERTION_TRIES = 10
_SENSES = 3
_WORDNET_LOCK = threading.Lock()  # the threads of a sweep share WordNet's open files


def clean(text: str) -> list[str]:
    """Return the text's words in lower case, keeping only the letters a to z."""
    return re.findall("[a-z]+", re.sub("['\u2019]", "", text.lower()))


@cache
def wordnet_synonyms(word: str) -> tuple[str, ...]:
    with _wordnet() as wordnet:
        names = {" ".join(clean(name)) for sense in wordnet.synsets(word) for name in sense.lemma_names()}
    return tuple(sorted(names - {word, ""}))


def wordnet_relatives(name: str) -> list[str]:
    """Return words that WordNet relates to a class name.

    They are the synonyms, derived forms, similar words, hyponyms and topic terms of each word's first few senses.
    """
    with _wordnet() as wordnet:
        senses = [sense for word in clean(name) for sense in wordnet.synsets(word)[:_SENSES]]
        lemmas = [lemma for sense in senses for lemma in sense.lemmas()]
        derived = [form for lemma in lemmas for form in lemma.derivationally_related_forms()]
        near = [
            synset
            for sense in senses
            for synset in (*sense.similar_tos(), *sense.hyponyms(), *sense.in_topic_domains())
        ]
        words = [lemma.name() for lemma in (*lemmas, *derived)] + sorted(synset.lemma_names()[0] for synset in near)
    return [word for word in dict.fromkeys(words) if word.isalpha()]


@contextmanager
def _wordnet() -> Iterator[Any]:
    try:
        from nltk.corpus import wordnet

        with _WORDNET_LOCK:
            yield wordnet
    except (ImportError, LookupError):
        raise JaxpromptError(
            "This needs WordNet: install jaxprompt's 'wordnet' extra, then run `python -m nltk.downloader wordnet`."
        ) from None


def augment(text: str, edit: str, rate: float, random: Generator, synonyms: Synonyms = wordnet_synonyms) -> str:
    """Apply one of `EDITS` to a fraction `rate` of the words. A text with no letters a to z is returned unchanged."""
    words = clean(text)
    if not words:
        return text
    for name in EDITS[edit]:
        count = max(1, int(rate * len(words)))
        if name == "sr":
            words = _replace(words, count, random, synonyms)
        elif name == "ri":
            words = _insert(words, count, random, synonyms)
        elif name == "rs":
            words = _swap(words, count, random)
        else:
            words = [word for word in words if random.random() >= rate] or [words[random.integers(len(words))]]
        words = " ".join(words).split()  # a synonym may be several words
    return " ".join(words)


def _replace(words: list[str], count: int, random: Generator, synonyms: Synonyms) -> list[str]:
    from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

    chosen: dict[str, str] = {}
    for word in random.permutation(sorted(set(words) - ENGLISH_STOP_WORDS)).tolist():
        if len(chosen) < count and (options := synonyms(word)):
            chosen[word] = options[int(random.integers(len(options)))]
    return [chosen.get(word, word) for word in words]


def _insert(words: list[str], count: int, random: Generator, synonyms: Synonyms) -> list[str]:
    words = list(words)
    for _ in range(count):
        drawn = (synonyms(words[at]) for at in random.integers(len(words), size=_INSERTION_TRIES))
        if options := next(filter(None, drawn), None):
            words.insert(random.integers(len(words)), options[0])
    return words


def _swap(words: list[str], count: int, random: Generator) -> list[str]:
    words = list(words)
    for _ in range(count if len(words) > 1 else 0):
        first, second = random.choice(len(words), 2, replace=False)
        words[first], words[second] = words[second], words[first]
    return words
