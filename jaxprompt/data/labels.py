"""Labels keep the type they were given in, and are compared by their spelling."""

import re
import unicodedata
from collections.abc import Iterable
from typing import TypeAlias

Label: TypeAlias = str | int | float | bool


def as_seen(text: str) -> str:
    """`text` without the differences that nobody can see: invisible characters, kinds of space, split accents."""
    if not text.isascii():
        text = "".join(letter for letter in unicodedata.normalize("NFC", text) if unicodedata.category(letter) != "Cf")
    return " ".join(text.split())


def spelling(label: Label) -> str:
    """`1`, `1.0`, `"1"` and `"1.0"` are all "1", and True is "true". `"007"` is not 7."""
    if isinstance(label, bool):
        return str(label).lower()
    text = as_seen(str(label))
    return text.partition(".")[0] if re.fullmatch(r"-?\d+\.0", text) else text


def label_key(label: Label) -> str:
    """What labels from two places, such as `words` and a file, must share to be the same class."""
    return spelling(label).casefold()


def sort_labels(labels: Iterable[Label]) -> list[Label]:
    return sorted(labels, key=lambda label: (isinstance(label, str), label))


FLAGS = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}
"""By `label_key`, what a column that says whether a row has one label may hold."""


def is_no_relation(label: object) -> bool:
    return re.sub(r"[\W_]", "", str(label).casefold()) in ("other", "norelation", "na", "none")
