"""Multi-label data, whose labels are given as lists, as text such as `a|b`, or as columns of 0 and 1."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any

import numpy as np

from jaxprompt.data.io.objects import as_list
from jaxprompt.data.labels import FLAGS, Label, label_key
from jaxprompt.data.schema.columns import LABEL, Columns, choose_columns, recalled_columns, several_columns
from jaxprompt.data.schema.dataset import Dataset, Item
from jaxprompt.data.schema.label_spellings import find_separators, parse_lists, refuse_intervals, split
from jaxprompt.data.table import Record, Table, is_blank
from jaxprompt.errors import JaxpromptError, listing

_COLLECTIONS = (list, tuple, set, frozenset)


@dataclass(frozen=True)
class SetRule:
    """The rule that turns class probabilities into a set of labels for each row."""

    never_empty: bool
    """Whether each row gets at least its most probable label. This is true if every training row had a label."""
    as_matrix: bool = False
    """Whether the labels were given as a 0/1 matrix. Predictions are then a matrix with the same column order."""

    def chosen(self, probabilities: np.ndarray, threshold: float = 0.0) -> np.ndarray:
        """Return `[N, C]` booleans that mark the predicted labels.

        A label is chosen if its probability is at least 0.5, or if it is the row's likeliest and `never_empty` is set.
        With a nonzero `threshold`, only the labels with at least that probability are chosen.
        """
        if threshold:
            return probabilities >= threshold
        likeliest = probabilities.argmax(axis=1)[:, None] == np.arange(probabilities.shape[1])
        return (probabilities >= 0.5) | (likeliest & self.never_empty)


class LabelSets(Dataset):
    """A multi-label data set, in which each item's label is a tuple of labels."""

    def __init__(self, table: Table, fields: Sequence[str] | None, spelled: Mapping[str, list], **given: Any) -> None:
        """`spelled` maps each text in the label column to the list of labels that the text stands for."""
        self._spelled, self.matrix_columns = spelled, list[Label]()
        super().__init__(table, fields, labelled=True, **given)

    def describe(self) -> str:
        return f"{super().describe()}, several labels a row"

    def _given_labels(self, labels: Any) -> list[Any]:
        return list(labels)

    def _label(self, number: int, cell: Any) -> Any:
        listed = self._spelled[cell] if isinstance(cell, str) else cell if isinstance(cell, _COLLECTIONS) else [cell]
        one = super()._label
        return tuple(dict.fromkeys(one(number, label) for label in listed if not is_blank(label)))

    def _note_label(self, item: Item, kinds: set[bool]) -> None:
        for label in item.label:
            super()._note_label(item._replace(label=label), kinds)


def open_labelled(
    table: Table,
    fields: Sequence[str] | None,
    labels: Any,
    columns: Columns,
    remembered: Columns,
    several: bool | None,
    classes: Sequence[Label] = (),
) -> Dataset:
    """Return `LabelSets` if the data is multi-label, and otherwise a plain `Dataset`.

    `several` says whether the data is multi-label, or is None to detect that. `classes` are the classes known so far.
    """
    if several is False or not isinstance(columns, Mapping):
        return Dataset(table, fields, labelled=True, labels=labels, columns=columns, remembered=remembered)
    flagged, named = list[Label](), None
    if labels is not None:
        named = list(labels.columns) if hasattr(labels, "columns") else None
        labels = as_list(labels.toarray() if hasattr(labels, "toarray") else labels, "The labels")
        cells = dict(enumerate(labels, 1))
        found = any(
            isinstance(cell, _COLLECTIONS) and not (isinstance(cell, list) and len(cell) == 1) for cell in labels
        )
    else:
        if (
            flags := several_columns(table, columns[LABEL])
            if LABEL in columns
            else recalled_columns(table, remembered.get(LABEL) if several else None)
        ):
            table, flagged = with_flags_joined(table, flags), [table.columns[at] for at in flags]
            columns = {**columns, LABEL: len(table.columns)}
        at = choose_columns(table, fields, True, columns, remembered)[LABEL]
        cells = {number: row[at] for number, row in table.records() if at < len(row)}
        found = any(isinstance(cell, _COLLECTIONS) for cell in cells.values())
    single = {cell for cell in cells.values() if isinstance(cell, str | int | float) and not is_blank(cell)}
    lists = parse_lists({cell for cell in single if isinstance(cell, str) and cell not in classes}, bool(several))
    if several is None and not found:
        refuse_intervals(lists)
    separators = find_separators(single - lists.keys(), classes, surely=bool(several or found or lists))
    if not (several or found or separators or lists):
        return open_labelled(table, fields, labels, columns, remembered, False)
    texts = {cell for cell in cells.values() if isinstance(cell, str)}
    spelled = {text: [text] if text in classes else split(text, separators) for text in texts}
    spelled |= {
        text: [part.strip() if isinstance(part, str) else part for part in parts] for text, parts in lists.items()
    }
    if not (several or found):
        _refuse_rare_sets(table, cells, spelled, lists)
    values = [lists.get(cell, cell) if isinstance(cell, str) else cell for cell in cells.values()]
    names, rows = ([], values) if flagged else _from_matrix(values, named, classes)
    if names:
        columns, labels = columns if labels is not None else {**columns, LABEL: at + (at >= 0)}, rows
    data = LabelSets(table, fields, spelled, labels=labels, columns=columns, remembered=remembered)
    data.matrix_columns = names
    if not classes:  # a column that is all 0 is still a class
        data.first_rows = {name: data.first_rows.get(name, 1) for name in names or flagged} or data.first_rows
    return data


def _refuse_rare_sets(table: Table, cells: Mapping[int, Any], spelled: Mapping[str, list], lists: Container) -> None:
    """Raise an error if very few rows have several labels, since those rows are probably mistakes."""
    numbers = [number for number, cell in cells.items() if cell in lists or len(spelled.get(cell, ())) > 1]
    if len(cells) >= 10 and len(numbers) <= max(1, len(cells) / 20):
        raise table.fault(
            numbers[0],
            f"{cells[numbers[0]]!r} is several labels, and only {len(numbers)} of {len(cells):,} rows have several. "
            "Choose one label for each, or allow several with the method auto:multi_label=true.",
        )


def without_flags(table: Table, columns: Columns | None) -> Columns | None:
    """Return `columns` without a `label` entry that names several 0/1 columns, for use when labels are not needed."""
    label = columns.get(LABEL) if isinstance(columns, Mapping) else None
    if columns and (isinstance(label, list | tuple) or ("," in str(label) and label not in table.columns)):
        return {role: column for role, column in columns.items() if role != LABEL}
    return columns


def _from_matrix(rows: list[Any], named: list[Label] | None, classes: Sequence[Label]) -> tuple[list[Label], list[Any]]:
    """Return the class names and each row's labels if `rows` is a 0/1 matrix. Otherwise return [] and `rows`."""
    width = len(rows[0]) if rows and isinstance(rows[0], list | tuple) else 0
    if width < 2 or not all(isinstance(row, list | tuple) and len(row) == width for row in rows):
        return [], rows
    flags = [list(map(_flag, row)) for row in rows]
    if wrong := next((number for number, row in enumerate(flags, 1) if None in row), None):
        if named:
            raise JaxpromptError(f"The labels, row {wrong}: each column is a label, so a cell must be 0 or 1.")
        return [], rows
    if classes and not named and width != len(classes):
        raise JaxpromptError(f"The labels are a matrix of {width} columns, and there are {len(classes)} classes.")
    names = named or list(classes or range(width))
    return names, [list(compress(names, row)) for row in flags]


def _flag(cell: Any) -> bool | None:
    """Return a cell such as 1, "yes" or "false" as a boolean. A blank cell gives False, and any other gives None."""
    return False if is_blank(cell) else FLAGS.get(label_key(cell))


def with_flags_joined(table: Table, flags: Sequence[int]) -> Table:
    """Return the table with an extra last column, which lists the names of the `flags` columns that are true."""

    def joined(record: Record) -> Record:
        number, cells = record
        if len(cells) != len(table.columns):
            raise table.fault(number, f"it has {len(cells)} cells, and not {len(table.columns)}. Fix the row.")
        values = {table.columns[at]: _flag(cells[at]) for at in flags}
        if wrong := [name for name, value in values.items() if value is None]:
            raise table.fault(number, f"{listing(wrong)} must be 0 or 1, true or false, or yes or no.")
        return Record(number, [*cells, [name for name, value in values.items() if value]])

    name = ",".join(table.columns[at] for at in flags)
    return replace(
        table, columns=[*table.columns, name], records=lambda: map(joined, table.records()), arrow_schema=None
    )
