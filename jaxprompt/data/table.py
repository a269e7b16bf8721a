"""The one form that every input takes: named columns, and rows that can be streamed more than once."""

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
"""How many leading rows decide the header and the columns."""


class Gap(Enum):
    ABSENT = "absent"
    """The cell of a key that this record does not have, which differs from a key that holds null."""


class Record(NamedTuple):
    number: int
    """The line or row, from 1, as the user's editor shows it."""
    cells: Sequence[Any]


@dataclass
class Table:
    name: str
    columns: list[str]
    records: Callable[[], Iterator[Record]]
    named: bool = True
    """False when there is no header, and the columns were named here."""
    notes: list[str] = field(default_factory=list)
    """What was decided or skipped, for the user to see."""
    arrow_schema: Any = None
    """The columns' exact types, where the source states them."""
    number_formats: Callable[[], Iterator[list[str | None]]] | None = None
    """For a workbook, the Excel format of each cell, for every row of the sheet from the first."""
    file: os.stat_result | None = None
    """The file that it comes from, so that no output replaces it."""

    def fault(self, number: int, problem: str) -> JaxpromptError:
        return JaxpromptError(f"{self.name}, row {number}: {problem}")

    @contextmanager
    def in_row(self, number: int) -> Iterator[None]:
        """Add the file and the row to the message of an error in the block."""
        try:
            yield
        except (JaxpromptError, IndexError) as error:
            raise self.fault(number, str(error)) from None


def is_blank(cell: Any) -> bool:
    if isinstance(cell, str):
        return not cell.strip()
    return cell is None or cell is Gap.ABSENT or (isinstance(cell, float) and cell != cell)


def column_names(cells: Iterable[Any], name: str) -> list[str]:
    """A distinct name for each header cell, blank and repeated ones included."""
    names, seen = [], Counter[str]()
    for position, cell in enumerate(cells, 1):
        text = f"column_{position}" if is_blank(cell) else str(cell).strip()
        seen[text] += 1
        names.append(text if seen[text] == 1 else f"{text} ({seen[text]})")
    if len(names) > limits.COLUMNS:
        raise JaxpromptError(f"{name} has more than {limits.COLUMNS:,} columns, which is the limit.")
    return names


def table_of_items(name: str, items: Callable[[], Iterable[tuple[int, Any]]]) -> Table:
    """Numbered items that are all mappings, all lists, or all texts."""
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
