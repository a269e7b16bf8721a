"""Joining several labelled files into one table, although their columns may have different names."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from jaxprompt.data.labels import as_seen
from jaxprompt.data.schema.columns import LABEL
from jaxprompt.data.schema.dataset import Dataset, Item
from jaxprompt.data.schema.weights import sample_weights
from jaxprompt.data.table import Record, Table
from jaxprompt.errors import JaxpromptError

WEIGHT = "sample weight"


@dataclass
class _Joined(Table):
    """A table whose errors name the file and the row that a record came from."""

    origins: list[tuple[Table, int]] = field(default_factory=list)

    def fault(self, number: int, problem: str) -> JaxpromptError:
        table, original = self.origins[number - 1]
        return table.fault(original, problem)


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


def join(parts: Sequence[Dataset], weight_column: str | None = None) -> Table:
    """Return the fields and the label of every row, and the column `WEIGHT` if there is a `weight_column`.

    If a text is labelled in several parts, only the last part's rows are kept, so a later file can correct a label.
    """
    last = {_key(item): at for at, part in enumerate(parts) for item in part}
    rows, origins, replaced = list[list[Any]](), list[tuple[Table, int]](), 0
    for at, part in enumerate(parts):
        weights = iter(sample_weights(part, weight_column).tolist()) if weight_column else None
        for item in part.all_items():
            weight = [next(weights) if item.label is not None else None] if weights else []
            if last.get(_key(item), at) != at:
                replaced += 1
                continue
            rows.append([*item.fields.values(), item.label, *weight])
            origins.append((part.table, item.number))
    return _Joined(
        f"the {len(parts)} files",
        [*parts[0].fields, LABEL, *[WEIGHT] * bool(weight_column)],
        lambda: map(Record, range(1, len(rows) + 1), rows),
        notes=[f"{replaced:,} repeated texts take their label from the last file that has one"] * bool(replaced),
        origins=origins,
    )


def _key(item: Item) -> tuple[str, ...]:
    return tuple(as_seen(text).lstrip("'") for text in item.fields.values())  # a CSV output guards formulas with '
