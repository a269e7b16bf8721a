"""The `read` function, through which every command and Python call loads its data."""

import atexit
import os
import shutil
import sys
import tempfile
from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from jaxprompt.data import names
from jaxprompt.data.io.annotated_files import read_annotated
from jaxprompt.data.io.binary_files import read_parquet, read_workbook
from jaxprompt.data.io.delimited import read_delimited
from jaxprompt.data.io.header import with_first_row_as_header
from jaxprompt.data.io.json_files import looks_like_json, read_json
from jaxprompt.data.io.objects import read_object
from jaxprompt.data.io.text import TextFile
from jaxprompt.data.io.tfds import read_tfds
from jaxprompt.data.table import Table
from jaxprompt.errors import JaxpromptError, suggest

_UNREADABLE = {
    b"\xd0\xcf\x11\xe0": "an old or encrypted Excel workbook. Save it as .xlsx or .csv",
    b"\x1f\x8b": "compressed. Unpack it first",
}


def read(
    source: Any,
    *,
    header: bool | None = None,
    sheet: str | None = None,
    encoding: str | None = None,
    delimiter: str | None = None,
    expect: Iterable[str] = (),
    split: str = "train",
    annotated: bool = False,
) -> Table:
    """Open a data source as a table, whose rows are streamed on demand.

    Args:
        source: a file's path, `-` for standard input, `tfds:NAME`, or Python data such as a list or a DataFrame.
            A `Table` is returned unchanged.
        header: whether a CSV file or a sheet has a header row. By default this is detected.
        sheet: the name of the sheet to read, if an Excel workbook has several.
        encoding: the encoding of a text file, such as `cp1250`. By default this is detected.
        delimiter: the character between a text file's columns, `tab`, or `none` for one text per line.
        expect: column names that identify a header row, in addition to common ones such as `text` and `label`.
        split: the TFDS split to use if the name does not end in `@SPLIT`.
        annotated: whether a text file may be in the CoNLL or SemEval format.

    Returns:
        A `Table`, which you can pass to an estimator's `fit`, `predict` or `evaluate`.

    Example:
        `classifier.fit(read("reviews.xlsx", sheet="January", header=True))`
    """
    if isinstance(source, Table):
        return source
    known = names.KNOWN | set(map(names.plain, expect))
    if not isinstance(source, str | os.PathLike):
        return with_first_row_as_header(read_object(source, "the data"), known, header)
    name = os.fspath(source)
    if name.startswith("tfds:"):
        return read_tfds(name, split)
    path = Path(os.path.expanduser(name))
    if os.path.isdir(path):
        raise JaxpromptError(f"{name} is a folder. Name a file.")
    if name != "-" and not os.path.exists(path):
        raise JaxpromptError(_not_found(path, name))
    status, suffix = os.fstat(0) if name == "-" else path.stat(), path.suffix.lower()
    if name == "-" or not path.is_file():  # a pipe can be read only once, and a table is read several times
        with tempfile.NamedTemporaryFile(prefix="jaxprompt-", delete=False) as copy:
            atexit.register(os.unlink, copy.name)
            with nullcontext(sys.stdin.buffer) if name == "-" else path.open("rb") as pipe:
                shutil.copyfileobj(pipe, copy)
        path, name = Path(copy.name), "standard input" if name == "-" else name
    with path.open("rb") as file:
        start = file.read(4)
    for signature, problem in _UNREADABLE.items():
        if start.startswith(signature):
            raise JaxpromptError(f"{name} is {problem}.")
    if start in (b"PAR1", b"PK\x03\x04"):
        table = read_parquet(path, name) if start == b"PAR1" else read_workbook(path, name, known, header, sheet)
        return replace(table, file=status)
    text = TextFile(path, name, encoding)
    if delimiter is None and (suffix in (".json", ".jsonl", ".ndjson") or looks_like_json(text)):
        table = with_first_row_as_header(read_json(text, known), known, header)
    elif annotated and (found := read_annotated(text)):
        table = found
    else:
        table = read_delimited(text, known, header, delimiter, suffix in (".csv", ".tsv", ".tab", ".psv"))
    notes = [] if text.encoding.lower().startswith("utf") else [f"read as {text.encoding}"]
    return replace(table, file=status, notes=table.notes + notes)


def _not_found(path: Path, name: str) -> str:
    if not path.suffix[1:].isalnum() and " " in name:
        return f"There is no file {name[:80]!r}. To pass one text, put it in a list, or in a .txt file for a command."
    nearby = os.listdir(path.parent) if os.path.isdir(path.parent) else []
    hint = suggest(path.name, nearby)
    return f"There is no file {name}." + (f" {hint}" if hint.startswith("Did") else "")
