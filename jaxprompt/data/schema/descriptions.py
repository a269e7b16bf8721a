"""Reading a list of classes, with or without a description of each."""

import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from jaxprompt.data import limits, names
from jaxprompt.data.io.objects import as_list
from jaxprompt.data.io.reading import read
from jaxprompt.data.labels import Label, label_key, sort_labels
from jaxprompt.data.table import Table, is_blank
from jaxprompt.errors import JaxpromptError, listing

Descriptions = dict[Label, str]
"""The description of each class, which is empty if the class has only a name."""

_LABELS = ("label", "labels", "class", "classes", "classname", "category", "categories", "intent", "topic", "name")
_DESCRIPTIONS = ("description", "descriptions", "definition", "meaning", "text")
_MOST_CHARACTERS = 10_000


def read_descriptions(source: Any) -> Descriptions:
    """Return the sorted classes of a dictionary, a list of names, a table or a file, with their descriptions."""
    if isinstance(source, Mapping):
        name, entries = "descriptions", zip(as_list(list(source), "descriptions"), source.values(), strict=True)
        return _checked(name, ((name, *entry) for entry in entries))
    table = read(source, expect=(*_LABELS, *_DESCRIPTIONS))
    if isinstance(source, str | os.PathLike) and table.named and not _columns(table, _LABELS + _DESCRIPTIONS):
        if len(table.columns) > 1:
            _refuse_a_class_as_header(table)
        else:  # a class such as "question" looks like the name of a column
            table = read(source, header=False)
    return _checked(table.name, _entries(table))


def _columns(table: Table, choices: tuple[str, ...]) -> list[int]:
    """Return the columns that have one of the names in `choices`, in that order."""
    plain = list(map(names.plain, table.columns)) if table.named else []
    return [plain.index(choice) for choice in choices if choice in plain]


def _refuse_a_class_as_header(table: Table) -> None:
    if sum(1 for _ in table.records()) > 1:
        raise JaxpromptError(
            f"{table.name}: it is unclear whether its first row ({listing(table.columns)}) is a class or a header. "
            "Give it the header label,description."
        )


def _entries(table: Table) -> Iterator[tuple[str, Any, Any]]:
    """Yield the place, the label and the description of each class in a table."""
    labels, descriptions = _columns(table, _LABELS), _columns(table, _DESCRIPTIONS)
    first_two = [cells for _, (_, cells) in zip(range(2), table.records(), strict=False)]
    if table.named and len(first_two) == 1 and table.columns[1:] and not (labels and descriptions):  # a JSON object
        yield from ((table.name, *entry) for entry in zip(table.columns, first_two[0], strict=False))
        return
    others = [at for at in range(len(table.columns)) if at not in labels[:1] + descriptions[:1]]
    if len(table.columns) > 2 and not (labels and descriptions):
        raise JaxpromptError(
            f"{table.name} has the columns {listing(table.columns)}. Call two of them label and description."
        )
    order = [*(labels[:1] or others[:1]), *(descriptions[:1] or others[not labels :])]
    for number, cells in table.records():
        if len(cells) > len(table.columns):
            raise table.fault(
                number, "it has too many cells. Put quotes around a description that holds the separator."
            )
        label, description, *_ = [*(cells[at] if at < len(cells) else None for at in order), None]
        if not (is_blank(label) and is_blank(description)):
            yield f"{table.name}, row {number}", label.strip() if isinstance(label, str) else label, description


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
        found[label] = "" if is_blank(description) else description.strip()
    if len(found) < 2:
        raise JaxpromptError(f"{name} must list at least two classes.")
    return {label: found[label] for label in sort_labels(found)}
