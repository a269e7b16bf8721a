"""How several labels are spelled in one cell: as a written list, or with a mark between them."""

import ast
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any

from jaxprompt.data.labels import Label, label_key
from jaxprompt.errors import JaxpromptError

_SEPARATORS = "|;,"
_ITEM = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|-?\d++\.?\d*+"""
_LONGEST_LIST = 100_000


def unwritten(cell: Any) -> Any:
    """The labels that text such as `["a", "b"]` spells, which is how pandas writes a list, a set or an array."""
    text = cell.strip() if isinstance(cell, str) else ""
    if text[:1] + text[-1:] in ("[]", "()", "{}") and len(text) < _LONGEST_LIST:
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            items = re.fullmatch(rf"[\s,]*((?:{_ITEM})(?:[\s,]+(?:{_ITEM}))*+)?[\s,]*", text[1:-1])
            if items and (text[0] == "[" or "," in text or not text[1:-1].isdigit()):  # "(1)" is a name
                return [ast.literal_eval(item) for item in re.findall(_ITEM, text)]
    return cell


def find_separator(labels: Collection[Label], classes: Sequence[Label], surely: bool) -> str:
    """Unless there `surely` are sets, a mark counts only if it joins labels that also stand alone."""
    unknown = set(map(label_key, labels)) - set(map(label_key, classes))
    for mark in _SEPARATORS:
        marked = [text for text in unknown if mark in text]
        alone = {label_key(str(label).strip(f"{mark} ")) for label in labels}
        joined = ({label_key(part) for part in text.split(mark)} - {""} for text in marked)
        if marked and surely:
            return mark
        if any(len(parts) > 1 and parts <= alone for parts in joined):
            if mark == "," and all(re.fullmatch(r"-?\d+,\d+", text) for text in marked):
                raise _ambiguous(min(marked), "one number")
            return mark
    return ""


def refuse_intervals(lists: Mapping[str, list[Any]]) -> None:
    """Classes such as `[0, 5]` are spelled as lists are. Rows of flags, such as `[0, 1]`, are lists."""
    numbers = all(len(own) == 2 and not any(isinstance(end, str) for end in own) for own in lists.values())
    if numbers and any({*own} - {0, 1} for own in lists.values()) and all(low <= high for low, high in lists.values()):
        raise _ambiguous(min(lists), "an interval")


def _ambiguous(label: str, otherwise: str) -> JaxpromptError:
    return JaxpromptError(
        f"A label such as {label!r} may be {otherwise}, or two labels. "
        "Say which, with the method auto:multi_label=false or auto:multi_label=true."
    )
