"""Reading a list of classes, with or without a description of each."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from statistics import median
from typing import Any

from jaxprompt.data import limits, names
from jaxprompt.data.io.objects import as_list
from jaxprompt.data.io.reading import read
from jaxprompt.data.labels import Label, label_key, sort_labels
from jaxprompt.data.table import Record, Table, is_blank
from jaxprompt.errors import JaxpromptError, listing

type Descriptions = dict[Label, str]
"""The description of each class, which is empty if the class has only a name."""

_LABELS = (
    "label",
    "labels",
    "labelname",
    "class",
    "classes",
    "classname",
    "category",
    "categories",
    "intent",
    "intents",
)
_MAYBE_LABELS = ("name", "names", "topic", "topics", "tag", "tags", "index")  # a class could be called one of these
_DESCRIPTIONS = ("description", "descriptions", "definition", "explanation", "meaning", "text")
_MOST_CHARACTERS, _MOST_TITLE_ROWS = 10_000, 20


def read_descriptions(source: Any) -> Descriptions:
    """Return the sorted classes of a dictionary, a list of names, a table or a file, with their descriptions."""
    is_file = isinstance(source, str | os.PathLike)
    name = os.fspath(source) if is_file else "descriptions"
    if is_file and name.lower().endswith(".json"):
        source = _json_object(name) or source
    elif hasattr(source, "iloc") and source.index.inferred_type == "string":  # pandas, with the labels as the index
        source = source.to_dict() if source.ndim == 1 else source.reset_index()
    if isinstance(source, Mapping):
        return _checked(
            name, ((name, *entry) for entry in zip(as_list(list(source), name), source.values(), strict=True))
        )
    return _checked(name, _entries(read(source, header=False)))


def _json_object(name: str) -> dict[str, Any] | None:
    """Return the object from labels to descriptions in a JSON file, or None if the file is to be read as a table."""
    try:
        with open(os.path.expanduser(name), "rb") as file:
            found = json.loads(file.read(limits.JSON_DOCUMENT_BYTES))
    except (OSError, ValueError, RecursionError):  # `read` says what is wrong
        return None
    if isinstance(found, dict) and len(found) == 1:  # the classes are under one key
        (found,) = found.values()
    return found if isinstance(found, dict) else None


def _entries(table: Table) -> Iterator[tuple[str, Any, Any]]:
    """Yield the place, the label and the description of each class in a table."""
    # A list that was copied from a chat may be in a Markdown code block.
    filled = (
        row for row in table.records() if not (all(map(is_blank, row.cells)) or _text(row.cells).startswith("```"))
    )
    rows = list(islice(filled, limits.CLASSES + _MOST_TITLE_ROWS + 2))
    header: Sequence[Any] = table.columns if table.named else ()
    for at, row in enumerate(() if header else rows[:_MOST_TITLE_ROWS]):
        if _is_header(row.cells, len(table.columns)):
            header, rows = row.cells, rows[at + 1 :]
            break
    if not header:
        _require_a_class_first(table, rows)
    order = _choose_columns(table, header, rows)
    for number, cells in rows:
        if not all(map(is_blank, cells[len(header or table.columns) :])):
            raise table.fault(
                number, "it has too many cells. Put quotes around a description that holds the separator."
            )
        label, description, *_ = [*(cells[at] if at < len(cells) else None for at in order), None]
        yield f"{table.name}, row {number}", label.strip() if isinstance(label, str) else label, description


def _is_header(cells: Sequence[Any], width: int) -> bool:
    found = [names.plain(cell) for cell in cells if not is_blank(cell)]
    if len(found) == 1:
        return found[0] in _LABELS and len(cells) >= width
    is_short = all(len(str(cell).split()) <= 2 for cell in cells)
    known = {*_LABELS, *_MAYBE_LABELS, *_DESCRIPTIONS, *names.IDS}
    return is_short and (not set(found).isdisjoint(_LABELS) or len(known.intersection(found)) > 1)


def _require_a_class_first(table: Table, rows: Sequence[Record]) -> None:
    """Raise an error if the first row of a table with no known header could be a header or a title."""
    if len(rows) < 2 or table.file is None:
        return
    first, *others = (0 if is_blank(row.cells[-1]) else len(str(row.cells[-1]).split()) for row in rows)
    if len(table.columns) == 1:
        is_doubtful = names.plain(rows[0].cells[0]) in _MAYBE_LABELS
    else:
        is_doubtful = len(rows[0].cells) == 1 or (first <= 2 and median(others) >= 2 * max(first, 1))
    if is_doubtful:
        raise JaxpromptError(
            f"{table.name}: it is unclear whether its first row ({listing(rows[0].cells)}) is a class or a header. "
            f"Give it the header {'label' if len(table.columns) == 1 else 'label,description'}."
        )


def _choose_columns(table: Table, header: Sequence[Any], rows: Sequence[Record]) -> list[int]:
    """Return the index of the labels' column, followed by that of the descriptions' column if there is one."""
    plain, every = [names.plain(cell) for cell in header], range(len(header or table.columns))
    labels, descriptions = (
        [plain.index(choice) for choice in choices if choice in plain]
        for choices in (_LABELS + _MAYBE_LABELS, _DESCRIPTIONS)
    )
    label = next((at for at in (*labels, *every) if at not in descriptions[:1]), 0)
    with_words = [
        at for at in every if at != label and any(letter.isalpha() for row in rows for letter in _text(row.cells[at:]))
    ]
    if with_words[1:] and not (labels and descriptions):
        raise JaxpromptError(f"{table.name} has more than two columns. Call two of them label and description.")
    return [label, *(descriptions or with_words)[:1]]


def _text(cells: Sequence[Any]) -> str:
    return cells[0] if cells and isinstance(cells[0], str) else ""


def _checked(name: str, entries: Iterable[tuple[str, Any, Any]]) -> Descriptions:
    found: Descriptions = {}
    keys = set[str]()
    for place, label, description in entries:
        if is_blank(label) or not isinstance(label, str | int | float):
            raise JaxpromptError(f"{place}: each class needs one name or number, not {listing([label])}.")
        if not (is_blank(description) or (isinstance(description, str) and len(description) <= _MOST_CHARACTERS)):
            raise JaxpromptError(
                f"{place}: the description of {label!r} must be one text of at most {_MOST_CHARACTERS:,} characters."
            )
        if label_key(label) in keys:
            raise JaxpromptError(f"{place}: the class {label!r} is listed twice. Remove one of them.")
        if len(keys) == limits.CLASSES:
            raise JaxpromptError(f"{name} has more than {limits.CLASSES:,} classes, which is the limit.")
        keys.add(label_key(label))
        found[label] = "" if is_blank(description) else " ".join(description.split())
    if len(found) < 2:
        raise JaxpromptError(f"{name} must list at least two classes.")
    return {label: found[label] for label in sort_labels(found)}
