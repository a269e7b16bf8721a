"""Joining several labelled files into one table, although their columns may have different names."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from jaxprompt.data import names
from jaxprompt.data.labels import text_key
from jaxprompt.data.schema.columns import LABEL, Columns, column_settings, locate_column, several_columns
from jaxprompt.data.schema.dataset import Dataset, Item
from jaxprompt.data.schema.label_sets import with_flags_joined
from jaxprompt.data.schema.sheets import as_filled_in, is_from_suggest
from jaxprompt.data.schema.weights import sample_weights
from jaxprompt.data.table import Record, Table, is_blank
from jaxprompt.errors import JaxpromptError

WEIGHT = "sample weight"


@dataclass
class Joined(Table):
    """A table with a column for each field, then `label`, and perhaps `WEIGHT`."""

    origins: list[tuple[Table, int]] = field(default_factory=list)
    parts: Sequence[Table] = ()
    fields: Sequence[str] = ()
    column_names: dict[str, str] = field(default_factory=dict)
    """The column that each role has in the first file."""

    @property
    def files(self) -> list[os.stat_result]:
        return [status for part in self.parts for status in part.files]

    def origin(self, number: int) -> tuple[str, int]:
        table, original = self.origins[number - 1]
        return table.origin(original)


class _Part(Dataset):
    """One of the files. Its labels stay as they are written, because their form is detected once all are joined."""

    def _label(self, number: int, cell: Any) -> Any:
        return None if is_blank(cell) else cell

    def _note_label(self, item: Item, kinds: set[bool]) -> None:
        pass

    def settings(self) -> dict[str, str]:
        """Return the name of each role's column, even if the names are generated."""
        return column_settings(self._cells, self.table.columns)


def is_several(source: Any) -> bool:
    """Return whether `source` is a list of files or tables. It must have no separate labels, as texts would."""
    return (
        isinstance(source, list | tuple)
        and bool(source)
        and all(
            isinstance(part, os.PathLike | Table)
            or hasattr(part, "columns")
            or (isinstance(part, str) and os.path.splitext(part)[1][1:].isalnum() and "\n" not in part)
            for part in source
        )
    )


def join(tables: Sequence[Table], fields: Sequence[str] | None, given: Columns, weight_column: str | None) -> Joined:
    """Return the rows of all the tables. `given` has the user's choice of columns, for the tables that have them.

    If a text is labelled in several tables, only the last one's rows are kept, so a later file can correct a label.
    """
    parts: list[_Part] = []
    for table in tables:
        parts.append(_open(table, parts[0].fields if parts else fields, _columns(table, tables, given, parts), parts))
    last = {text_key(item.fields): at for at, part in enumerate(parts) for item in part}
    rows, origins, replaced = list[list[Any]](), list[tuple[Table, int]](), 0
    for at, part in enumerate(parts):
        weights = iter(sample_weights(part, weight_column).tolist()) if weight_column else None
        for item in part.all_items():
            weight = [next(weights) if item.label is not None else 1] if weights else []
            if last.get(text_key(item.fields), at) != at:
                replaced += 1
                continue
            rows.append([*item.fields.values(), item.label, *weight])
            origins.append((part.table, item.number))
    return Joined(
        f"the {len(parts)} files",
        [*parts[0].fields, LABEL, *[WEIGHT] * bool(weight_column)],
        lambda: map(Record, range(1, len(rows) + 1), rows),
        notes=[f"{replaced:,} repeated texts take their label from the last file that has one"] * bool(replaced),
        origins=origins,
        parts=tables,
        fields=parts[0].fields,
        column_names=parts[0].column_names(),
    )


def _open(table: Table, fields: Sequence[str] | None, given: Columns, earlier: Sequence[_Part]) -> _Part:
    table, found = as_filled_in(table, given)
    columns = dict(found or {})
    if flags := several_columns(table, columns.get(LABEL)):
        table = with_flags_joined(table, flags)
        columns[LABEL] = len(table.columns)
    return _Part(table, fields, labelled=True, columns=columns, remembered=earlier[0].column_names() if earlier else {})


def _columns(table: Table, tables: Sequence[Table], given: Columns, earlier: Sequence[_Part]) -> Columns:
    """Return the choices of columns that apply to one table. The others are left to be detected."""
    for part in earlier if "label_probability" in table.columns else ():
        if table.columns[: len(part.table.columns)] == part.table.columns:  # `review` added columns to that file
            return part.settings()
    # A position means nothing in a table of another layout. A name that no table has is kept, so that it is reported.
    is_alike = table.columns == next((other for other in tables if not is_from_suggest(other)), tables[0]).columns
    usable = {role: column for role, column in given.items() if is_alike or names.without_positions([column])}
    return {
        role: column
        for role, column in usable.items()
        if _has(table, column) or not any(_has(other, column) for other in tables)
    }


def _has(table: Table, column: Any) -> bool:
    try:
        return bool(several_columns(table, column) or [locate_column(table, column)])
    except JaxpromptError:
        return False
