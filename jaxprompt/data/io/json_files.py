"""Readers for JSON Lines, and for the common layouts of a table in one JSON document."""

import json
from collections.abc import Collection, Iterator
from itertools import islice, starmap
from typing import Any

from jaxprompt.data import limits
from jaxprompt.data.io.objects import table_of_columns
from jaxprompt.data.io.text import TextFile
from jaxprompt.data.names import IDS, plain
from jaxprompt.data.table import Record, Table, column_names, table_of_items
from jaxprompt.errors import JaxpromptError


def read_json(file: TextFile, known: Collection[str]) -> Table:
    """Read JSON or JSON Lines. The content decides which, because JSON Lines is often saved as `.json` too."""
    first = list(islice((line for line in file.lines() if line.strip()), 2))
    if not first:
        raise JaxpromptError(f"{file.name} is empty.")
    if len(first) == 2 and _is_json(first[0]):
        return table_of_items(file.name, lambda: _json_lines(file))
    if file.path.stat().st_size > limits.JSON_DOCUMENT_BYTES:
        raise JaxpromptError(
            f"{file.name} is one JSON document of over {limits.JSON_DOCUMENT_BYTES:,} bytes, which is the limit. "
            "Save it as JSON Lines, which has no size limit."
        )
    return _table_of_document(file.name, _parse(file.name, 1, "".join(file.lines())), known)


def looks_like_json(file: TextFile) -> bool:
    first = next((line.strip() for line in file.lines() if line.strip()), "")
    return first in ("[", "{") or first.replace(" ", "").startswith(('{"', "[{", '["', '[["'))


def _table_of_document(name: str, document: Any, known: Collection[str]) -> Table:
    is_record = isinstance(document, dict) and any(
        isinstance(value, str) and plain(key) in known and plain(key) not in IDS for key, value in document.items()
    )
    if isinstance(document, dict) and document and not is_record:
        values = list(document.values())
        tables = [value for value in values if _all_are(dict, value)]
        if len(tables) > 1:
            raise JaxpromptError(f"{name} holds several lists of records. Save the list you want as a separate file.")
        if tables:
            document = tables[0]
        elif isinstance(document.get("columns"), list) and _all_are(list, document.get("data")):  # pandas' "split"
            rows = document["data"]
            return Table(name, column_names(document["columns"], name), lambda: starmap(Record, enumerate(rows, 1)))
        elif _all_are(list, values):
            return table_of_columns(name, document)
        elif _all_are(dict, values) and all(key.isdigit() for key in values[0]):  # pandas' "columns"
            return table_of_columns(
                name, {key: [column.get(row) for row in values[0]] for key, column in document.items()}
            )
        elif _all_are(dict, values):
            document = [{"id": key} | record for key, record in document.items()]
    items = document if isinstance(document, list) else [document]
    return table_of_items(name, lambda: enumerate(items, 1))


def _all_are(kind: type, values: Any) -> bool:
    return isinstance(values, list) and bool(values) and all(isinstance(value, kind) for value in values)


def _json_lines(file: TextFile) -> Iterator[tuple[int, Any]]:
    return ((number, _parse(file.name, number, line)) for number, line in enumerate(file.lines(), 1) if line.strip())


def _parse(name: str, first_line: int, text: str) -> Any:
    try:
        return json.loads(text.rstrip())
    except json.JSONDecodeError as error:
        raise JaxpromptError(
            f"{name}, row {first_line + error.lineno - 1}: this is not valid JSON ({error.msg}, column {error.colno})."
        ) from None
    except (RecursionError, ValueError):
        raise JaxpromptError(
            f"{name}, row {first_line}: the JSON is nested too deeply, or has a huge number."
        ) from None


def _is_json(line: str) -> bool:
    try:
        _parse("", 1, line)
    except JaxpromptError:
        return False
    return True
