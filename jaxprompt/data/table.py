"""The `Table` class, to which every input is converted: named columns, and rows that can be streamed repeatedly."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, NamedTuple

from jaxprompt.data import limits
from jaxprompt.errors import JaxpromptError

SAMPLE_ROWS = 1000
"""The number of leading rows that are used to detect the header and choose the columns."""


class Gap(Enum):
    ABSENT = "absent"
    """The cell value for a key that a record lacks, as opposed to a key whose value is null."""


class Record(NamedTuple):
    number: int
    """The line or row number, counted from 1, as the user's editor shows it."""
    cells: Sequence[Any]


@dataclass
class Table:
    """Rows with named columns, as `read` returns them. Each call of `records()` streams the rows from the start."""

    name: str
    columns: list[str]
    records: Callable[[], Iterator[Record]]
    named: bool = True
    """Whether the source has a header. If it has none, the column names are generated."""
    notes: list[str] = field(default_factory=list)
    """Notes for the user on what was detected or skipped while reading."""
    arrow_schema: Any = None
    """The Arrow schema with the exact column types, if the source has one."""
    number_formats: Callable[[], Iterator[list[str | None]]] | None = None
    """For an Excel workbook, a function that yields the cells' number formats for every row of the sheet."""
    file: os.stat_result | None = None
    """The `os.stat` result of the source file, which is used to stop an output from overwriting that file."""

    @property
    def files(self) -> list[os.stat_result]:
        """The `os.stat` results of all the files that the rows come from."""
        return [] if self.file is None else [self.file]

    def origin(self, number: int) -> tuple[str, int]:
        """Return the name of the source that a record comes from, and its row number there."""
        return self.name, number

    def fault(self, number: int, problem: str) -> JaxpromptError:
        name, row = self.origin(number)
        return JaxpromptError(f"{name}, row {row}: {problem}")

    @contextmanager
    def in_row(self, number: int) -> Iterator[None]:
        """Add the table's name and the row number to the message of an error that is raised in the block."""
        try:
            yield
        except (JaxpromptError, IndexError) as error:
            raise self.fault(number, str(error)) from None


def is_blank(cell: Any) -> bool:
    if isinstance(cell, str):
        return not cell.strip()
    return cell is None or cell is Gap.ABSENT or (isinstance(cell, float) and cell != cell)


def column_names(cells: Iterable[Any], name: str) -> list[str]:
    """Return a distinct name for each header cell, including blank and repeated cells."""
    names, seen = [], Counter[str]()
    for position, cell in enumerate(cells, 1):
        text = f"column_{position}" if is_blank(cell) else str(cell).strip()
        seen[text] += 1
        names.append(text if seen[text] == 1 else f"{text} ({seen[text]})")
    if len(names) > limits.COLUMNS:
        raise JaxpromptError(f"{name} has more than {limits.COLUMNS:,} columns, which is the limit.")
    return names


def table_of_items(name: str, items: Callable[[], Iterable[tuple[int, Any]]]) -> Table:
    """Return a table of `(row number, item)` pairs, whose items are all mappings, all lists or all single values."""
    keys: dict[Any, None] = {}
    kinds: dict[str, int] = {}
    for number, item in items():
        kinds.setdefault(kind := _kind(item), number)
        if len(kinds) > 1:
            earlier = next(iter(kinds))
            raise JaxpromptError(f"{name}, row {number}: this is {kind}, but row {kinds[earlier]} is {earlier}.")
        if isinstance(item, Mapping):
            keys.update(dict.fromkeys(item))
            if len(keys) > limits.COLUMNS:
                break
        elif isinstance(item, list | tuple) and not keys:
            keys = dict.fromkeys(f"column_{position + 1}" for position in range(len(item)))

    def cells(item: Any) -> Sequence[Any]:
        if isinstance(item, Mapping):
            return [item.get(key, Gap.ABSENT) for key in keys]
        return item if isinstance(item, list | tuple) else [item]

    def records() -> Iterator[Record]:
        return (Record(number, cells(item)) for number, item in items())

    return Table(name, column_names(keys or ["text"], name), records, named="a record" in kinds)


def _kind(item: Any) -> str:
    return "a record" if isinstance(item, Mapping) else "a list" if isinstance(item, list | tuple) else "a single value"
