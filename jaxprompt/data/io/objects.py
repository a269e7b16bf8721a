"""Readers for data that is already in Python: lists, arrays, DataFrames and Hugging Face data sets."""

from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from typing import Any

import numpy as np

from jaxprompt.data.table import Record, Table, column_names, table_of_items
from jaxprompt.errors import JaxpromptError, listing


def read_object(data: Any, name: str) -> Table:
    """Return the table of a Python object. Types are recognised by their attributes, so no library is imported."""
    if getattr(data, "features", None) and hasattr(data, "column_names"):
        return table_of_examples(name, data, {key: getattr(kind, "names", None) for key, kind in data.features.items()})
    if hasattr(data, "iloc") and data.ndim == 2:
        columns = [as_list(data.iloc[:, at], name) for at in range(data.shape[1])]
        if list(data.columns) == list(range(len(columns))):
            return table_of_items(name, lambda: enumerate(zip(*columns, strict=True), 1))
        return table_of_columns(name, dict(zip(column_names(data.columns, name), columns, strict=True)))
    if hasattr(data, "to_pylist"):
        data = data.to_pylist()
    elif hasattr(data, "to_dicts"):
        data = data.to_dicts()
    elif isinstance(data, Mapping):
        if any(hasattr(split, "features") for split in data.values()):
            raise JaxpromptError(f"{name} has the splits {listing(data)}. Pass one of them.")
        return table_of_columns(name, data)
    elif isinstance(data, np.ndarray) and data.dtype.names:
        return table_of_columns(name, {key: data[key] for key in data.dtype.names})
    items = as_list(data, name)
    return table_of_items(name, lambda: enumerate(items, 1))


def as_list(values: Any, name: str) -> list[Any]:
    """Return `values` as a list of plain Python values, with None for each value that pandas marks as missing."""
    if hasattr(values, "isna"):
        values = values.astype(object).where(~values.isna(), None).to_numpy()
    if isinstance(values, str | bytes | Set | Mapping) or (
        not isinstance(values, Iterable) and not hasattr(values, "__getitem__")
    ):
        raise JaxpromptError(f"{name} must be a list with one entry per row, not {listing([values])}.")
    return [value.tolist() if hasattr(value, "tolist") else value for value in values]


def as_labels(labels: Any) -> list[Any]:
    """Return the labels as a flat list. They may be given as a table with one column."""
    values = as_list(labels, "The labels")
    return [value[0] if isinstance(value, list) and len(value) == 1 else value for value in values]


def table_of_columns(name: str, columns: Mapping[Any, Any]) -> Table:
    values = [as_list(column, f"The column {key!r} of {name}") for key, column in columns.items()]
    if len(set(map(len, values))) > 1:
        raise JaxpromptError(f"The columns of {name} differ in length: {listing(map(len, values))}.")

    def records() -> Iterator[Record]:
        return (Record(number, cells) for number, cells in enumerate(zip(*values, strict=True), 1))

    return Table(name, column_names(columns, name), records)


def table_of_examples(
    name: str, examples: Iterable[Mapping[str, Any]], classes: Mapping[str, Sequence[str] | None]
) -> Table:
    """Return a table of examples with class names in place of class numbers, which vary between sources.

    `classes` maps every column to its class names, or to None if the column does not hold classes.
    """

    def cell(value: Any, names: Sequence[str] | None) -> Any:
        value = value.tolist() if hasattr(value, "tolist") else value
        if names and isinstance(value, int):
            return names[value] if value >= 0 else None  # unlabelled test sets hold -1
        return value.decode() if isinstance(value, bytes) else value

    def records() -> Iterator[Record]:
        for number, example in enumerate(examples, 1):
            yield Record(number, [cell(example[key], names) for key, names in classes.items()])

    return Table(name, column_names(classes, name), records)
