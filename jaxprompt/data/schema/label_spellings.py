"""Parsing cells that hold several labels, written as a list or with a separator between them."""

import ast
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any

from jaxprompt.data.labels import Label, label_key
from jaxprompt.errors import JaxpromptError

_SEPARATORS, _DOUBTFUL_SEPARATORS = "|;\n,", "/+&"
_ITEM = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|-?\d++\.?\d*+"""
_LONGEST_LIST = 100_000


def parse_lists(texts: Collection[str], surely: bool) -> dict[str, list[Any]]:
    """Parse the texts that are lists, such as `["a", "b"]`, and return a map from each such text to its items.

    An unquoted `[a]` counts as one class name, unless `surely` is true or another text looks like `[a, b]`.
    """
    bracketed = {
        text: text.strip()[1:-1] for text in texts if text.strip()[:1] + text.strip()[-1:] in ("[]", "()", "{}")
    }
    lists = {}
    for text, inside in bracketed.items():
        with suppress(ValueError, SyntaxError):
            quoted = len(text) < _LONGEST_LIST and re.fullmatch(
                rf"[\s,]*((?:{_ITEM})(?:[\s,]+(?:{_ITEM}))*+)?[\s,]*", inside
            )
            if quoted and ("[" in text or not inside.isdigit()):  # "(1)" is a name
                lists[text] = [ast.literal_eval(item) for item in re.findall(_ITEM, text)]
    bare = {text: re.split(r"[,;|]", inside) for text, inside in bracketed.items() if text not in lists}
    return lists | bare if surely or any(len(parts) > 1 for parts in bare.values()) else lists


def find_separators(labels: Collection[Label], classes: Sequence[Label], surely: bool) -> str:
    """Return the characters that separate the labels within a cell.

    Unless the data is `surely` multi-label, at least one separator must join labels that also occur alone.
    """
    known = set(map(label_key, classes))
    unknown, found = {str(label) for label in labels if label_key(label) not in known}, ""
    for mark in _SEPARATORS + _DOUBTFUL_SEPARATORS:
        alone = {label_key(part.strip(f"{mark} ")) for label in labels for part in split(str(label), found)}
        joined = {
            text: list(map(label_key, split(text, mark)))
            for whole in unknown
            for text in split(whole, found)
            if mark in text
        }
        proven = [text for text, parts in joined.items() if len(parts) > 1 and set(parts) <= alone]
        likely = [text for text, parts in joined.items() if len(parts) > 1 and not alone.isdisjoint(parts)]
        firsts, lasts = ({parts[end] for parts in joined.values() if parts[1:]} for end in (0, -1))
        if mark in _DOUBTFUL_SEPARATORS:
            if proven and not (surely or found):
                raise _ambiguous(min(proven), "one class")
            found += mark * bool(proven)
        elif proven and not surely and all(re.fullmatch(r"-?\d+,\d+", text) for text in joined):
            raise _ambiguous(min(joined), "one number")
        elif proven or (joined and (surely or found) and not (found and mark == ",")):
            found += mark
        elif not found and (len(likely) > (mark == ",") or firsts & lasts):
            raise _ambiguous(min(likely or joined), "one class")
    return found


def split(text: str, marks: str) -> list[str]:
    parts = re.split(f"[{re.escape(marks)}]", text) if marks else [text]
    return [part.strip() for part in parts if part.strip()]


def refuse_intervals(lists: Mapping[str, list[Any]]) -> None:
    """Raise an error if the lists could be intervals, such as `[0, 5]`. Lists of only 0 and 1 are accepted."""
    numbers = all(len(ends) == 2 and not any(isinstance(end, str) for end in ends) for ends in lists.values())
    if (
        numbers
        and any({*ends} - {0, 1} for ends in lists.values())
        and all(low <= high for low, high in lists.values())
    ):
        raise _ambiguous(min(lists), "an interval")


def _ambiguous(label: str, otherwise: str) -> JaxpromptError:
    return JaxpromptError(
        f"A label such as {label!r} may be {otherwise}, or two labels. "
        "Say which, with the method auto:multi_label=false or auto:multi_label=true."
    )
