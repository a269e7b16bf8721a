"""Common column names, which are used to find the texts and labels in a table."""

import re
from collections.abc import Iterable
from typing import Any

GENERIC_FIELDS = ("text", "text_pair")

# A name in an earlier group is preferred. Two columns with names from the same group are ambiguous.
LABELS = (
    ("label", "labels", "goldlabel"),
    ("class", "category", "target", "intent", "sentiment", "topic", "isduplicate", "quality", "y"),
)
TEXTS = (
    ("text",),
    (
        "texts",
        "sentence",
        "review",
        "content",
        "body",
        "message",
        "comment",
        "tweet",
        "utterance",
        "document",
        "question",
    ),
)
PAIRS = (
    ("text", "textpair"),
    ("text1", "text2"),
    ("texta", "textb"),
    ("sentence1", "sentence2"),
    ("premise", "hypothesis"),
    ("question1", "question2"),
    ("question", "sentence"),
    ("passage", "question"),
    ("1string", "2string"),
)
# These name the input and target columns of text generation.
SOURCES = ("text", "source", "input", "prompt", "instruction", "article", "document", "question")
TARGETS = ("target", "targets", "output", "summary", "reference", "references", "ref", "completion", "answer")
IDS = ("id", "idx", "index")
RESULTS = ("prediction", "labelprobability", "nearest", "inputfile")
"""The columns that `suggest` and `review` add which could be mistaken for a row's text or label."""
KNOWN = frozenset(name for group in (*LABELS, *TEXTS, *PAIRS, IDS) for name in group)


def plain(name: Any) -> str:
    """Return a column name in lower case, without punctuation, spaces or the number that marks a repeated name."""
    return re.sub(r" \(\d+\)$|[\W_]", "", str(name).casefold()) or str(name)


def without_positions(columns: Iterable[Any]) -> list[str]:
    """Return the distinct names among `columns`, leaving out positions such as 2 and -1."""
    return [name for name in dict.fromkeys(map(str, columns)) if not name.lstrip("-").isdigit()]
