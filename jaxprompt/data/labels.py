"""Comparing and sorting labels. Labels keep the type that they were given in, and are compared as text."""

import re
import unicodedata
from collections.abc import Iterable, Mapping

type Label = str | int | float | bool


def as_seen(text: str) -> str:
    """Return `text` in Unicode NFC form, with invisible characters removed and whitespace collapsed."""
    if not text.isascii():
        text = "".join(letter for letter in unicodedata.normalize("NFC", text) if unicodedata.category(letter) != "Cf")
    return " ".join(text.split())


def spelling(label: Label) -> str:
    """Return a label as text: `1`, `1.0`, `"1"` and `"1.0"` all give "1", and True gives "true". "007" is unchanged."""
    if isinstance(label, bool):
        return str(label).lower()
    text = as_seen(str(label))
    return text.partition(".")[0] if re.fullmatch(r"-?\d+\.0", text) else text


def label_key(label: Label) -> str:
    """Return the case-insensitive key that matches labels from different sources, such as `words` and a file."""
    return spelling(label).casefold()


def sort_labels(labels: Iterable[Label]) -> list[Label]:
    return sorted(labels, key=lambda label: (isinstance(label, str), label))


FLAGS = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}
"""The values that a yes/no label column may hold, keyed by `label_key`."""


def is_no_relation(label: object) -> bool:
    return re.sub(r"[\W_]", "", str(label).casefold()) in ("other", "norelation", "na", "none")


def text_key(row: Mapping[str, str]) -> str:
    """Return the key by which two rows count as the same text, whatever their spacing."""
    return "\n".join(as_seen(row[field]) for field in sorted(row))
