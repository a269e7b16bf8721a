"""Readers for Parquet files and Excel workbooks."""

import zipfile
from collections.abc import Collection, Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from jaxprompt.data import limits
from jaxprompt.data.io.header import table_of_grid
from jaxprompt.data.names import plain
from jaxprompt.data.table import SAMPLE_ROWS, Record, Table, column_names, is_blank
from jaxprompt.errors import JaxpromptError, listing, suggest


@contextmanager
def _damage_reported(name: str, kind: str) -> Iterator[None]:
    try:
        yield
    except JaxpromptError:
        raise
    except Exception as error:  # PyArrow and openpyxl raise many types of exception
        raise JaxpromptError(f"{name} is not a whole {kind} file ({error}). Save it again.") from None


def read_parquet(path: Path, name: str) -> Table:
    from pyarrow.parquet import ParquetFile

    def records() -> Iterator[Record]:
        with _damage_reported(name, "Parquet"), ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            batches = ([column.to_pylist() for column in batch.columns] for batch in file.iter_batches(1024))
            rows = (cells for columns in batches for cells in zip(*columns, strict=True))
            yield from (Record(number, cells) for number, cells in enumerate(rows, 1) if not _is_empty(cells))

    with _damage_reported(name, "Parquet"), ParquetFile(path) as file:
        return Table(name, column_names(file.schema_arrow.names, name), records, arrow_schema=file.schema_arrow)


def _is_empty(cells: tuple[Any, ...]) -> bool:
    return len(cells) > 1 and all(cell is None for cell in cells)


def read_workbook(path: Path, name: str, known: Collection[str], header: bool | None, sheet: str | None) -> Table:
    with _damage_reported(name, "xlsx"):
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > limits.WORKBOOK_BYTES:
                raise JaxpromptError(f"{name} unpacks to over {limits.WORKBOOK_BYTES:,} bytes, which is the limit.")
        title = _choose_sheet(path, name, sheet, known)

    def rows() -> Iterator[list[Any]]:
        with _damage_reported(name, "xlsx"):
            yield from _values(path, title)

    width = max(map(len, islice(rows(), SAMPLE_ROWS)), default=0)

    def grid() -> Iterator[Record]:
        # A sheet does not store a row's trailing empty cells.
        return (Record(number, row and row + [None] * (width - len(row))) for number, row in enumerate(rows(), 1))

    def number_formats() -> Iterator[list[str | None]]:
        with _workbook(path) as book:
            yield from ([cell.number_format for cell in cells] for cells in book[title].rows)

    table = table_of_grid(name, grid, known, header)
    return replace(table, notes=[f"sheet {title!r}", *table.notes], number_formats=number_formats)


@contextmanager
def _workbook(path: Path, results: bool = False) -> Iterator[Any]:
    from openpyxl import load_workbook

    with path.open("rb") as file, closing(load_workbook(file, read_only=True, data_only=results)) as book:
        for sheet in book.worksheets:
            sheet.reset_dimensions()  # some programs record a wrong size, which would hide rows
        yield book


def _choose_sheet(path: Path, name: str, wanted: str | None, known: Collection[str]) -> str:
    """Return the name of the requested sheet, the only non-empty sheet, or the only sheet with a known header."""
    with _workbook(path) as book:
        if wanted is not None:
            if wanted not in book.sheetnames:
                raise JaxpromptError(f"{name} has no sheet {wanted!r}. {suggest(wanted, book.sheetnames)}")
            return wanted
        visible = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
        used = [sheet for sheet in visible if not all(is_blank(cell) for row in sheet.values for cell in row)]
        headed = [
            sheet for sheet in used if any(plain(cell) in known for row in islice(sheet.values, 20) for cell in row)
        ]
    if not used:
        raise JaxpromptError(f"{name} is empty.")
    if len(headed or used) > 1:
        raise JaxpromptError(
            f"{name} has several sheets: {listing(sheet.title for sheet in used)}. "
            "Pass --sheet NAME (in Python, jaxprompt.data.read(..., sheet=NAME))."
        )
    return (headed or used)[0].title


def _values(path: Path, title: str) -> Iterator[list[Any]]:
    """Yield each row's values. A formula gives its saved result, or the formula's text if no result was saved."""
    from openpyxl.utils.escape import unescape

    results = _results(path, title)  # opened only if there is a formula
    with _workbook(path) as book, closing(results):
        for number, cells in enumerate(book[title].rows):
            row = [cell.value for cell in cells]
            if any(cell.data_type == "f" for cell in cells):
                saved = next(found for at, found in results if at == number)
                row = [
                    result.value if result.value is not None or result.data_type == "str" else value
                    for value, result in zip(row, saved, strict=True)
                ]
            while row and row[-1] is None:
                row.pop()
            yield [unescape(cell).replace("\r\n", "\n") if isinstance(cell, str) else cell for cell in row]


def _results(path: Path, title: str) -> Generator[tuple[int, Any]]:
    with _workbook(path, results=True) as book:
        yield from enumerate(book[title].rows)
