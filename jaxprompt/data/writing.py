"""Writing an output file that holds the input rows and their results."""

import codecs
import csv
import io
import json
import math
import os
import re
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import date, time, timedelta
from functools import cache
from itertools import zip_longest
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, TextIO

from jaxprompt.data.io.atomic import PARTIAL_PREFIX, is_unedited, replacing, require_writable
from jaxprompt.data.io.text import non_ascii_block
from jaxprompt.data.results import Results
from jaxprompt.data.schema.dataset import Dataset, Item
from jaxprompt.data.table import Gap, Record, is_blank
from jaxprompt.errors import JaxpromptError, listing

if TYPE_CHECKING:
    import pandas

_SHEET_ROWS, _SHEET_COLUMNS, _SHEET_CELL = 1_048_576, 16_384, 32_767
_DATE_FORMATS, _DATE_AND_TIME = {date: "yyyy-mm-dd", time: "hh:mm:ss", timedelta: "[h]:mm:ss"}, "yyyy-mm-dd hh:mm:ss"


Chunks = Iterable[Sequence[tuple[Item, Any]]]


class Writer:
    """Writes rows and results to `out`, or to standard output if `out` is None or "-".

    The constructor checks the destination, so that a bad path is reported before anything is predicted. Pass
    `every_row=False` if only some rows will be written, with `write_selection`.
    """

    def __init__(
        self,
        out: str | os.PathLike[str] | None,
        data: Dataset,
        results: Results,
        overwrite: bool,
        every_row: bool = True,
    ) -> None:
        self.path = None if out is None or out == "-" else Path(os.path.expanduser(out))
        self.data, self.results, self.flat_results = data, results, results.flat_names
        extra = [f"column_{at + 1}" for at in range(len(data.table.columns), data.width)]
        self.columns = _keep_apart([*data.table.columns, *extra], {*results.reserved, *self.flat_results})
        self._formats: dict[str, Callable[[Path, Chunks], None]] = {
            ".jsonl": self._jsonl,
            ".csv": lambda path, chunks: self._delimited(path, chunks, ","),
            ".tsv": lambda path, chunks: self._delimited(path, chunks, "\t"),
            ".parquet": self._parquet,
            ".xlsx": self._workbook,
        }
        if self.path is not None:
            self._check(self.path, overwrite)
        self._number_formats = _in_order((data.table.number_formats or list)() if self._is_workbook else ())
        if every_row:
            self._check_sheet(data, data.size)

    def write_selection(self, rows: Sequence[tuple[Item, Any]]) -> None:
        """Write some of the rows, in any order."""
        self._check_sheet((item for item, _ in rows), len(rows))
        if self._is_workbook:
            numbers = sorted(item.number for item, _ in rows)
            self._number_formats = dict(zip(numbers, map(self._number_formats, numbers), strict=True)).__getitem__
        self.write([rows] if rows else [])

    def frame(self, chunks: Chunks, source: Any) -> "pandas.DataFrame":
        """Return the rows and results as a DataFrame. If `source` is a pandas object, the rows keep its index."""
        import pandas

        header, *rows = self._flat_rows(chunks)
        cells = [[None if cell is Gap.ABSENT else cell for cell in row.cells] for row in rows]
        index = source.index[[row.number - 1 for row in rows]] if hasattr(source, "iloc") else None
        return pandas.DataFrame(cells, index, header.cells)

    def write(self, chunks: Chunks) -> None:
        if self.path is None:
            self._json_lines(sys.stdout, chunks, ascii_only=(sys.stdout.encoding or "").lower() != "utf-8")
            return
        from xlsxwriter.exceptions import FileCreateError

        with replacing(self.path.resolve(), replaceable=True) as partial:
            try:
                self._formats[self.path.suffix.lower()](partial, chunks)
            except (OSError, FileCreateError) as error:
                raise JaxpromptError(f"{self.path} was not written: {error}") from None

    def _check(self, path: Path, overwrite: bool) -> None:
        if path.is_dir() or path.suffix.lower() not in self._formats:
            raise JaxpromptError(f"Cannot write {path}: the output must be a file ending in {listing(self._formats)}.")
        if path.exists():
            if any(os.path.samestat(path.stat(), source) for source in self.data.table.files):
                raise JaxpromptError(f"The output {path} is the input. Choose another name.")
            if not overwrite and path.stat().st_size and not is_unedited(path):
                raise JaxpromptError(
                    f"{path} exists, and is not an unedited earlier output. Choose another name, or pass --overwrite."
                )
        require_writable(path.parent)

    @property
    def _is_workbook(self) -> bool:
        return self.path is not None and self.path.suffix.lower() == ".xlsx"

    def _check_sheet(self, items: Iterable[Item], count: int) -> None:
        """Raise an error if the output is a workbook that cannot hold these rows."""
        if not self._is_workbook:
            return
        if count >= _SHEET_ROWS or len(self.columns) + len(self.flat_results) > _SHEET_COLUMNS:
            raise JaxpromptError("The rows do not fit in an Excel sheet. Write .csv, .jsonl or .parquet.")
        for item in items:
            if any(len(_as_text(cell)) > _SHEET_CELL for cell in item.cells):
                raise self.data.table.fault(
                    item.number, f"an Excel cell holds only {_SHEET_CELL:,} characters. Write .csv, .jsonl or .parquet."
                )

    def _cells(self, item: Item) -> list[Any]:
        return [*item.cells, *[Gap.ABSENT] * (len(self.columns) - len(item.cells))]

    def _flat_rows(self, chunks: Chunks) -> Iterator[Record]:
        yield Record(0, [*self.columns, *self.flat_results])
        for chunk in chunks:
            yield from (Record(item.number, [*self._cells(item), *self.results.flat(found)]) for item, found in chunk)

    def _jsonl(self, path: Path, chunks: Chunks) -> None:
        # An unpaired surrogate cannot be encoded as UTF-8, but its backslash escape is valid JSON.
        with path.open("w", encoding="utf-8", errors="backslashreplace") as file:
            self._json_lines(file, chunks, ascii_only=False)

    def _json_lines(self, file: TextIO, chunks: Chunks, ascii_only: bool) -> None:
        encode = json.JSONEncoder(ensure_ascii=ascii_only, default=str).encode
        for chunk in chunks:
            for item, result in chunk:
                row = {
                    name: cell if isinstance(cell, str) else _finite(cell)
                    for name, cell in zip(self.columns, item.cells, strict=False)
                    if cell is not Gap.ABSENT
                }
                file.write(encode(row | self.results.nested(result)) + "\n")

    def _delimited(self, path: Path, chunks: Chunks, separator: str) -> None:
        with path.open("w", encoding="utf-8", errors="replace", newline="") as file:
            csv.writer(file, delimiter=separator).writerows(map(inert, row) for _, row in self._flat_rows(chunks))
        if non_ascii_block(path):  # without a byte-order mark, Excel would read it in the local code page
            with replacing(path) as marked, marked.open("wb") as target, path.open("rb") as source:
                target.write(codecs.BOM_UTF8)
                shutil.copyfileobj(source, target)

    def _workbook(self, path: Path, chunks: Chunks) -> None:
        from xlsxwriter import Workbook

        # XlsxWriter leaves a half-written archive open if the disk is full, so the archive is made in memory.
        with (
            TemporaryDirectory(prefix=PARTIAL_PREFIX, dir=path.parent) as scratch,
            Workbook(archive := io.BytesIO(), {"constant_memory": True, "tmpdir": scratch}) as book,
        ):
            sheet, style = book.add_worksheet("predictions"), cache(lambda code: book.add_format({"num_format": code}))
            for row, (number, cells) in enumerate(self._flat_rows(chunks)):
                formats = self._number_formats(number) if number else []
                for column, (cell, code) in enumerate(zip_longest(cells, formats[: len(self.columns)])):
                    if isinstance(cell, date | time | timedelta) and not getattr(cell, "tzinfo", None):
                        sheet.write_datetime(
                            row, column, cell, style(code or _DATE_FORMATS.get(type(cell), _DATE_AND_TIME))
                        )
                    elif isinstance(cell, int | float) and abs(cell) < 1e15:  # Excel keeps 15 digits
                        sheet.write(row, column, cell, style(code or "General"))
                    elif text := _as_text(cell):
                        sheet.write_string(
                            row, column, text.encode(errors="replace").decode(), style(code or "General")
                        )
        path.write_bytes(archive.getbuffer())

    def _parquet(self, path: Path, chunks: Chunks) -> None:
        import pyarrow as pa
        from pyarrow.parquet import ParquetWriter

        results = self.results.arrow_fields(lambda values: _arrow_type(values, pa.null()))
        schema = pa.schema([*zip(self.columns, self._arrow_types(), strict=True), *results])
        with ParquetWriter(path, schema) as writer:
            for chunk in chunks:
                rows = ([*self._cells(item), *self.results.nested(found).values()] for item, found in chunk)
                columns = zip(zip(*rows, strict=True), schema.types, strict=False)
                writer.write_table(
                    pa.table([pa.array(_fit(values, kind), kind) for values, kind in columns], schema=schema)
                )

    def _arrow_types(self) -> list[Any]:
        """Return the columns' Arrow types. Parquet needs them first, so a source with no schema is read again."""
        import pyarrow as pa

        if self.data.table.arrow_schema is not None:
            return self.data.table.arrow_schema.types
        types = [pa.null()] * len(self.columns)
        exact = set()  # columns with a whole number that a float would round
        for chunk in self.data.chunks():
            columns = list(zip(*map(self._cells, chunk), strict=True))
            types = list(map(_arrow_type, columns, types))
            exact |= {
                at for at, cells in enumerate(columns) if any(type(cell) is int and abs(cell) > 2**53 for cell in cells)
            }
        return [pa.string() if at in exact and pa.types.is_floating(kind) else kind for at, kind in enumerate(types)]


def _in_order(by_row: Iterable[list[str | None]]) -> Callable[[int], list[str | None]]:
    """Return a function that gives the number formats of a row. It must be called with increasing row numbers."""
    numbered = enumerate(by_row, 1)
    return lambda number: next((found for at, found in numbered if at == number), [])


def _arrow_type(values: Sequence[Any], so_far: Any) -> Any:
    """Return an Arrow type that holds both `values` and the type `so_far`, or the string type if no other does."""
    import pyarrow as pa

    try:
        kind = pa.array([None if value is Gap.ABSENT else value for value in values]).type
        schemas = [pa.schema([("cell", each)]) for each in (so_far, kind)]
        common = pa.unify_schemas(schemas, promote_options="permissive").types[0]
        return pa.string() if "struct<>" in str(common) else common
    except (pa.ArrowException, OverflowError, UnicodeError):
        return pa.string()


def _fit(values: Sequence[Any], kind: Any) -> list[Any]:
    present = [None if value is Gap.ABSENT else value for value in values]
    if str(kind) != "string":
        return present
    return [None if value is None else _as_text(value).encode(errors="replace") for value in present]


def _finite(cell: Any) -> Any:
    """Return the cell with NaN and infinity replaced by None, because JSON cannot represent them."""
    if isinstance(cell, dict):
        return {key: _finite(value) for key, value in cell.items()}
    if isinstance(cell, list | tuple):
        return list(map(_finite, cell))
    return None if isinstance(cell, float) and not math.isfinite(cell) else cell


def _as_text(cell: Any) -> str:
    if isinstance(cell, str):
        return cell
    if isinstance(cell, list | dict):
        return json.dumps(cell, ensure_ascii=False, default=str)
    return "" if is_blank(cell) else cell.isoformat() if isinstance(cell, date | time) else str(cell)


def inert(cell: Any) -> str:
    """Return a cell as text, with a leading apostrophe if a spreadsheet would otherwise run it as a formula."""
    text = _as_text(cell)
    risky = text.startswith(("\t", "\r")) or text.lstrip().startswith(("=", "+", "-", "@"))
    return "'" + text if risky and not re.fullmatch(r"[-+]?\d+(\.\d+)?([eE][-+]?\d+)?", text) else text


def without_guard(cell: Any) -> Any:
    """Undo `inert`."""
    return cell[1:] if isinstance(cell, str) and cell.startswith("'") and inert(cell[1:]) == cell else cell


def _keep_apart(columns: list[str], results: set[str]) -> list[str]:
    """Rename the input columns that clash with result columns, so that `prediction` becomes `input_prediction`."""
    taken, renamed = results | set(columns), []
    for name in columns:
        if name in results:
            while name in taken:
                name = f"input_{name}"
            taken.add(name)
        renamed.append(name)
    return renamed
