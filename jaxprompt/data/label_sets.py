"""Rows that have any number of labels: as lists, as text such as `a|b`, or as columns of 0 and 1."""

import ast
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaxprompt.data.columns import LABEL, Columns, choose_columns, flag_columns
from jaxprompt.data.dataset import Dataset, Item
from jaxprompt.data.labels import FLAGS, Label, label_key
from jaxprompt.data.objects import as_list
from jaxprompt.data.table import Record, Table, is_blank
from jaxprompt.errors import JaxpromptError, listing

_SEPARATORS = "|;,"
_COLLECTIONS = (list, tuple, set, frozenset)
_LONGEST_LIST = 100_000


@dataclass(frozen=True)
class SetRule:
    """How probabilities become sets of labels."""

    never_empty: bool
    """Every training row had a label, so a row gets its likeliest one at least."""
    matrix_columns: Sequence[int] = ()
    """If the labels were given as a matrix of 0 and 1, the class of each column. They come back as one."""

    def in_given_order(self, classes: Sequence[Label]) -> Sequence[Label]:
        return [classes[at] for at in self.matrix_columns] or classes

    def chosen(self, probabilities: np.ndarray, threshold: float = 0.0) -> np.ndarray:
        """`[N, C]` booleans. A `threshold` replaces the whole rule."""
        if threshold:
            return probabilities >= threshold
        likeliest = probabilities.argmax(axis=1)[:, None] == np.arange(probabilities.shape[1])
        return (probabilities >= 0.5) | (likeliest & self.never_empty)


class LabelSets(Dataset):
    """Each item's label is a tuple."""

    def __init__(self, table: Table, fields: Sequence[str] | None, separator: str, **given: Any) -> None:
        self._separator, self.matrix_columns = separator, list[Label]()
        super().__init__(table, fields, labelled=True, **given)

    def rule(self, flags: np.ndarray, classes: Sequence[Label]) -> SetRule:
        """For a model that learns these rows, whose labels are `flags`."""
        return SetRule(bool(flags.any(axis=1).all()), [classes.index(name) for name in self.matrix_columns])

    def _given_labels(self, labels: Any) -> list[Any]:
        return list(labels)

    def _label(self, number: int, cell: Any) -> Any:
        if isinstance(cell := _unwritten(cell), str):
            cell = [part.strip() for part in cell.split(self._separator)] if self._separator else [cell]
        one = super()._label
        listed = cell if isinstance(cell, _COLLECTIONS) else [cell]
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
    """`LabelSets` if `several`, or if that is None and the labels look so. `classes` are those already known."""
    names = list[Label]()
    if several is False or not isinstance(columns, Mapping):
        return Dataset(table, fields, labelled=True, labels=labels, columns=columns, remembered=remembered)
    if labels is not None:
        values, names = _python_labels(labels, classes)
        found = several or names or any(isinstance(own, _COLLECTIONS) and len(own) != 1 for own in values)
    else:
        flags = flag_columns(table, columns.get(LABEL))
        if several and LABEL not in columns:
            with suppress(JaxpromptError):  # this file may hold its labels in another way
                flags = flag_columns(table, remembered.get(LABEL))
        if flags:
            table, names = _with_flags_joined(table, flags), [table.columns[at] for at in flags]
            columns = {**columns, LABEL: len(table.columns)}
        at = choose_columns(table, fields, True, columns, remembered)[LABEL]
        values = [cells[at] for _, cells in table.records() if at < len(cells)]
        found = several or any(isinstance(own, _COLLECTIONS) for own in values)
    texts = {own for own in values if isinstance(own, str) and own.strip()}
    lists = {text for text in texts if _unwritten(text) is not text}
    separator = _separator(texts - lists, classes, surely=bool(several))
    if not (found or separator or (lists and lists == texts)):
        return open_labelled(table, fields, labels, columns, remembered, False)
    given = {"labels": None if labels is None else values, "columns": columns, "remembered": remembered}
    data = LabelSets(table, fields, separator, **given)
    data.matrix_columns = [] if labels is None else names
    if not classes:  # a column that is all 0 is still a class
        data.first_rows = {name: data.first_rows.get(name, 1) for name in names} or data.first_rows
    return data


def without_flags(table: Table, columns: Columns | None) -> Columns | None:
    """For rows whose labels are not wanted, though `columns` may name them."""
    if isinstance(columns, Mapping) and flag_columns(table, columns.get(LABEL)):
        return {role: column for role, column in columns.items() if role != LABEL}
    return columns


def _python_labels(labels: Any, classes: Sequence[Label]) -> tuple[list[Any], list[Label]]:
    """Each row's labels and, if they came as a matrix of 0 and 1, its columns' classes."""
    named = list(labels.columns) if hasattr(labels, "columns") else None
    rows = as_list(labels.toarray() if hasattr(labels, "toarray") else labels, "The labels")
    width = len(rows[0]) if rows and isinstance(rows[0], list | tuple) else 0
    flags = all(isinstance(row, list | tuple) and len(row) == width and all(x in (0, 1) for x in row) for row in rows)
    if width < 2 or not flags or (classes and not named and width != len(classes)):
        return rows, []
    names = named or list(classes or range(width))
    return [[name for name, flag in zip(names, row, strict=True) if flag] for row in rows], names


def _with_flags_joined(table: Table, flags: Sequence[int]) -> Table:
    """With a last column, which lists the names of those that are set."""

    def joined(record: Record) -> Record:
        number, cells = record
        if len(cells) != len(table.columns):
            raise table.fault(number, f"it has {len(cells)} cells, and not {len(table.columns)}.")
        values = {table.columns[at]: 0 if is_blank(cells[at]) else FLAGS.get(label_key(cells[at])) for at in flags}
        if wrong := [name for name, value in values.items() if value is None]:
            raise table.fault(number, f"{listing(wrong)} must be 0 or 1, true or false, or yes or no.")
        return Record(number, [*cells, [name for name, value in values.items() if value]])

    name = ",".join(table.columns[at] for at in flags)
    return replace(table, columns=[*table.columns, name], records=lambda: map(joined, table.records()))


def _unwritten(cell: Any) -> Any:
    """The list that text such as `["a", "b"]` spells, which is how pandas writes one into a CSV file."""
    if isinstance(cell, str) and cell.strip()[:1] + cell.strip()[-1:] == "[]" and len(cell) < _LONGEST_LIST:
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return ast.literal_eval(cell.strip())
    return cell


def _separator(texts: Collection[str], classes: Sequence[Label], surely: bool) -> str:
    """Unless there `surely` are sets, a mark counts only if it joins labels that also stand alone."""
    alone = set(map(label_key, texts))
    unknown = alone - set(map(label_key, classes))
    for mark in _SEPARATORS:
        joined = ({label_key(part) for part in text.split(mark)} for text in unknown if mark in text)
        if any(surely or (len(parts) > 1 and parts <= alone) for parts in joined):
            return mark
    return ""
