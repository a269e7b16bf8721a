"""Finding the header of a grid of cells: below a title, or not there at all."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import islice
from statistics import median
from typing import Any

from jaxprompt.data.names import plain
from jaxprompt.data.table import SAMPLE_ROWS, Record, Table, column_names, is_blank
from jaxprompt.errors import JaxpromptError, listing

_MOST_TITLE_ROWS = 20
_Rows = Sequence[Sequence[Any]]


def table_of_grid(
    name: str, grid: Callable[[], Iterator[Record]], known: Collection[str], header: bool | None
) -> Table:
    """`known` holds the plain column names that mark a header. `header` is the user's word on whether there is one."""
    sample = list(islice((record for record in grid() if _filled(record.cells)), SAMPLE_ROWS))
    if not sample:
        raise JaxpromptError(f"{name} is empty.")
    rows = [record.cells for record in sample]
    at = None if header is False else _find_header(name, rows, known, bool(header))
    names = [None] * usual_width(rows) if at is None else list(rows[at])
    # Spreadsheets pad every row to the widest. Cells under no name must still count as too many.
    del names[max(len(_trimmed(row[: len(names)], 1)) for row in (rows if at is None else [names])) :]
    last_skipped, width = 0 if at is None else sample[at].number, len(names)

    def records() -> Iterator[Record]:
        for number, cells in grid():
            if len(cells) > width:
                cells = _trimmed(cells, width)
            # In a single column, a blank cell is a blank text. Files joined end to end repeat their header.
            empty = not cells if width == 1 else not _filled(cells) or list(cells) == names
            if number > last_skipped and not empty:
                yield Record(number, cells)

    table = Table(name, column_names(names, name), records, named=at is not None)
    if at is None:
        table.notes.append("no header")
    elif at:
        table.notes.append(f"header in row {last_skipped}")
    return table


def usual_width(rows: _Rows) -> int:
    """The commonest number of cells in a row; the larger on a tie."""
    counts = Counter(map(len, rows))
    return max(counts, key=lambda width: (counts[width], width))


def _find_header(name: str, rows: _Rows, known: Collection[str], promised: bool) -> int | None:
    width, usually_filled = usual_width(rows), median(map(_filled, rows))
    candidates, titled = [], False
    for at, row in enumerate(rows[:_MOST_TITLE_ROWS]):
        below = _columns([other for other in rows[at + 1 :] if other != row], len(row))
        names = [plain(cell) in known for cell in row if not is_blank(cell)]
        if not (all(names) and len(names) >= min(width, 2)) and not promised and any(map(_belongs, row, below)):
            break
        if _filled(row) == 1 and usually_filled > 1 and (len(row) < width or not is_blank(row[0])):
            titled = titled or at == 0
        elif any(names) and (len(row) >= width or sum(names) > 1):  # a title may hold a comma and a known name
            return at
        elif len(row) >= width and _filled(row) >= usually_filled - 1:
            candidates.append((at, row, below))
    if candidates and (promised or _stands_apart(name, *candidates[0][1:])):
        return candidates[0][0]
    if titled and not promised:
        raise JaxpromptError(
            f"{name} has no header, and its first row ({listing(rows[0], 4)}) is a title or lacks a cell. "
            "Remove or complete that row, or add a header."
        )
    return 0 if promised else None


def _stands_apart(name: str, row: Sequence[Any], below: list[list[Any]]) -> bool:
    """Whether a row of unknown names is a header, judging by the columns below it."""
    filled = [(cell, column) for cell, column in zip(row, below, strict=True) if column and not is_blank(cell)]
    over_numbers = any(all(map(_is_number, column)) for _, column in filled)
    over_labels = any(len(set(map(str, column))) <= len(column) / 2 for _, column in filled)
    over_texts = any(2 * _words(cell) <= median(map(_words, column)) for cell, column in filled)
    short = all(_words(cell) <= 3 and not str(cell).rstrip().endswith((".", "!")) for cell, _ in filled)
    if short and (over_numbers or (over_labels and over_texts)):
        return True
    if over_numbers or over_labels or (over_texts and short):
        raise JaxpromptError(
            f"{name}: it is unclear whether its first row ({listing(row, 4)}) is a header. "
            "Pass --header or --no-header (in Python, jaxprompt.data.read(..., header=True))."
        )
    return False


def _belongs(cell: Any, column: list[Any]) -> bool:
    """Whether `cell` is one more value of `column`."""
    return not is_blank(cell) and bool(column) and (cell in column or all(map(_is_number, [cell, *column])))


def _columns(rows: _Rows, width: int) -> list[list[Any]]:
    return [[row[at] for row in rows if at < len(row) and not is_blank(row[at])] for at in range(width)]


def _trimmed(cells: Sequence[Any], least: int) -> Sequence[Any]:
    """`cells` without the blank ones at their end, beyond the first `least`."""
    return cells[: next((end for end in range(len(cells), least, -1) if not is_blank(cells[end - 1])), least)]


def _filled(cells: Sequence[Any]) -> int:
    return sum(not is_blank(cell) for cell in cells)


def _is_number(cell: Any) -> bool:
    return bool(re.fullmatch(r"\s*[-+]?\d+([.,]\d+)?\s*", str(cell)))


def _words(cell: Any) -> int:
    return len(str(cell).split(maxsplit=100))
