"""Reading back the tables that `suggest` and `review` wrote, after a person has filled them in."""

from collections.abc import Iterator
from dataclasses import replace

from jaxprompt.data.schema.columns import LABEL, Columns
from jaxprompt.data.table import Record, Table, is_blank
from jaxprompt.data.writing import without_guard
from jaxprompt.errors import JaxpromptError


def is_from_suggest(table: Table) -> bool:
    has_probabilities = any(name.startswith("probabilit") for name in table.columns)  # as the output of `predict` has
    return {LABEL, "prediction", "novelty"} <= set(table.columns) and not has_probabilities


def as_filled_in(table: Table, columns: Columns | None) -> tuple[Table, Columns | None]:
    """Return a table's labelled rows and its columns, if jaxprompt wrote it. Any other table is returned unchanged.

    The apostrophes that guard a CSV file's cells are removed. In the output of `suggest`, the label is in the column
    `label`, and a row where that is blank has not been labelled yet.
    """
    suggested = is_from_suggest(table)
    if not (suggested or {"prediction", "label_probability"} <= set(table.columns)):
        return table, columns

    def records() -> Iterator[Record]:
        for number, cells in table.records():
            if not (suggested and all(map(is_blank, cells[table.columns.index(LABEL) :][:1]))):
                yield Record(number, list(map(without_guard, cells)))

    if suggested and next(records(), None) is None:
        raise JaxpromptError(f"In {table.name}, the label is missing in every row. Fill in the column 'label'.")
    return replace(table, records=records), {**(columns or {}), LABEL: LABEL} if suggested else columns
