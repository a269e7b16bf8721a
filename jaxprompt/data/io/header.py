"""Finding the header row in a grid of cells. The header may be below a title, or missing."""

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
    """Return the table in a grid. If `header` is None, a header is detected with the help of the `known` names."""
    sample = list(islice((record for record in grid() if _filled(record.cells)), SAMPLE_ROWS))
    if not sample:
        raise JaxpromptError(f"{name} is empty.")
    rows = [record.cells for record in sample]
    # pandas writes 0, 1 and so on above columns that have no names.
    counting = [str(cell) for cell in rows[0] if not is_blank(cell)]
    numbered = header is None and len(counting) > 1 and counting == list(map(str, range(len(counting))))
    at = None if header is False or numbered else _find_header(name, sample, known, bool(header))
    names = [None] * usual_width(rows) if at is None else list(rows[at])
    # Spreadsheets pad every row to the widest. Drop the header's padding, so that overlong rows are still detected.
    del names[max(len(_trimmed(row[: len(names)], 1)) for row in (rows if at is None else [names])) :]
    last_skipped, width = sample[at or 0].number if numbered or at is not None else 0, len(names)

    def records() -> Iterator[Record]:
        for number, cells in grid():
            if len(cells) > width:
                cells = _trimmed(cells, width)
            # In a single column, a blank cell is a blank text. Concatenated files repeat their header.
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
    """Return the most common number of cells in a row. On a tie, return the larger number."""
    counts = Counter(map(len, rows))
    return max(counts, key=lambda width: (counts[width], width))


def with_first_row_as_header(table: Table, known: Collection[str], header: bool | None) -> Table:
    """Make the first row of a list of lists the header, if `header` is true or the row has several `known` names."""
    first = None if table.named or header is False else next(table.records(), None)
    if first is None or not (header or sum(plain(cell) in known for cell in first.cells if isinstance(cell, str)) > 1):
        return table
    return Table(table.name, column_names(first.cells, table.name), lambda: islice(table.records(), 1, None))


def _find_header(name: str, sample: Sequence[Record], known: Collection[str], promised: bool) -> int | None:
    """Return the header's index in `sample`, or None if there is no header. `promised` means that there must be one."""
    rows = [record.cells for record in sample]
    width, usually_filled = usual_width(rows), median(map(_filled, rows))
    candidates: list[tuple[int, bool | None]] = []
    titled = False
    for at, row in enumerate(rows[:_MOST_TITLE_ROWS]):
        below = _columns([other for other in rows[at + 1 :] if other != row], len(row))
        # A known name that occurs again in its column is a label, not a column name.
        names = [
            (cell, column)
            for cell, column in zip(row, below, strict=True)
            if plain(cell) in known and cell not in column
        ]
        if len(names) > 1:
            return at
        if width == 1 and at:  # with one column, only a blank line can separate a title from the header
            if names and at < 4 and sample[at].number > sample[at - 1].number + 1 and row not in rows[at + 1 :]:
                return at
            continue
        if _filled(row) == 1 and usually_filled > 1 and (len(row) < width or not is_blank(row[0])):
            if any(map(_belongs, row, below)):
                break
            titled = titled or at == 0
        elif (
            any(map(_belongs, row, below))
            and not any(_is_over_texts(*pair) for pair in names)
            and (candidates or not promised)
        ):
            break
        elif names and len(row) >= width and not candidates:
            return at
        elif len(row) >= width and _filled(row) >= usually_filled - 1:
            candidates.append((at, _stands_apart(row, below)))

    if len(candidates) > 1 and candidates[1][1]:
        raise JaxpromptError(
            f"{name}: rows {sample[candidates[0][0]].number} and {sample[candidates[1][0]].number} could each be the "
            "header. Remove what stands above the header, or name the columns text and label."
        )
    at, verdict = candidates[0] if candidates else (0, False)
    if promised or verdict:
        return at
    if verdict is None:
        raise JaxpromptError(
            f"{name}: it is unclear whether its first row ({listing(rows[at], 4)}) is a header. "
            "Pass --header or --no-header (in Python, jaxprompt.data.read(..., header=True))."
        )
    if titled:
        raise JaxpromptError(
            f"{name} has no header, and its first row ({listing(rows[0], 4)}) is a title or lacks a cell. "
            "Remove or complete that row, or add a header."
        )
    return None


def _stands_apart(row: Sequence[Any], below: list[list[Any]]) -> bool | None:
    """Return whether a row of unknown names is a header, judging by the columns below it, or None if unclear."""
    filled = [(cell, column) for cell, column in zip(row, below, strict=True) if column and not is_blank(cell)]
    over_numbers = any(all(map(_is_number, column)) for _, column in filled)
    over_labels = any(len(set(map(str, column))) <= len(column) / 2 for _, column in filled)
    over_texts = any(_is_over_texts(*pair) for pair in filled)
    short = all(_words(cell) <= 3 and not str(cell).rstrip().endswith((".", "!")) for cell, _ in filled)
    if short and (over_numbers or (over_labels and over_texts)):
        return True
    return None if over_numbers or over_labels or (over_texts and short) else False


def _is_over_texts(cell: Any, column: list[Any]) -> bool:
    return bool(column) and 2 * _words(cell) <= median(map(_words, column))


def _belongs(cell: Any, column: list[Any]) -> bool:
    """Return whether `cell` looks like another value of `column`, rather than its name."""
    return not is_blank(cell) and bool(column) and (cell in column or all(map(_is_number, [cell, *column])))


def _columns(rows: _Rows, width: int) -> list[list[Any]]:
    return [[row[at] for row in rows if at < len(row) and not is_blank(row[at])] for at in range(width)]


def _trimmed(cells: Sequence[Any], least: int) -> Sequence[Any]:
    """Return `cells` without trailing blank cells, but keep at least `least` cells."""
    return cells[: next((end for end in range(len(cells), least, -1) if not is_blank(cells[end - 1])), least)]


def _filled(cells: Sequence[Any]) -> int:
    return sum(not is_blank(cell) for cell in cells)


def _is_number(cell: Any) -> bool:
    return bool(re.fullmatch(r"\s*[-+]?\d+([.,]\d+)?\s*", str(cell)))


def _words(cell: Any) -> int:
    return len(str(cell).split(maxsplit=100))
