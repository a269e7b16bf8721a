"""Few-shot splits, drawn as LM-BFF (Gao, Fisch and Chen 2021) draws them."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple, Self

import numpy as np

from jaxprompt.data.labels import Label, label_key
from jaxprompt.data.schema.columns import LABEL
from jaxprompt.data.schema.dataset import Dataset
from jaxprompt.data.table import Record, Table
from jaxprompt.errors import JaxpromptError

SPLIT_SEEDS = (13, 21, 42, 87, 100)
type Shots = int | Literal["all"]

_MOST_DEV_ROWS = 250  # per class, when shots="all"


class _Checked(Dataset):
    def _needed_fields(self) -> set[str]:
        """Require no field: the file was already validated, and the text after an entity may be blank in every row."""
        return set()


@dataclass(frozen=True, eq=False)
class Rows:
    """Labelled rows in memory. Each record holds its fields and then its label, and keeps its original row number."""

    name: str
    fields: tuple[str, ...]
    records: Sequence[Record]

    @classmethod
    def of(cls, data: Dataset) -> Self:
        records = [Record(item.number, (*item.fields.values(), item.label)) for item in data.items()]
        return cls(data.table.name, data.fields, records)

    @property
    def table(self) -> Table:
        return Table(self.name, [*self.fields, LABEL], self.records.__iter__)

    def dataset(self, fields: Sequence[str] | None) -> Dataset:
        return _Checked(self.table, fields, labelled=True)

    def texts(self, fields: Sequence[str]) -> list[dict[str, str]]:
        """Return each row's fields, without its label."""
        return [item.fields for item in _Checked(self.table, fields).items()]

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(json.dumps([record.cells for record in self.records]).encode()).hexdigest()

    def take(self, indices: Iterable[int]) -> Self:
        return replace(self, records=[self.records[at] for at in indices])

    def sample(self, size: int | None, seed: int = 0) -> Self:
        if size is None or size >= len(self.records):
            return self
        return self.take(np.random.default_rng(seed).permutation(len(self.records))[:size].tolist())

    def unused_by(self, others: Iterable["Rows"]) -> Self:
        """Return the rows whose first text occurs in none of `others`, in a fixed random order."""
        used = {record.cells[0].strip() for rows in others for record in rows.records}
        shuffled = np.random.default_rng(0).permutation(len(self.records)).tolist()
        return self.take(at for at in shuffled if self.records[at].cells[0].strip() not in used)


class Drawn(NamedTuple):
    train: list[int]
    dev: list[int]


def draw_split(labels: Sequence[Label], shots: Shots, seed: int, dev: bool = True, exact: bool = True) -> Drawn:
    """Shuffle the rows, and return the indices of `shots` training rows per class and, if `dev`, as many dev rows.

    With `shots="all"`, the dev rows are a fifth of each class (at most 250 rows), and the rest are training rows. A
    class with too few rows is an error if `exact` is true.

    >>> draw_split([0, 1, 0, 1, 1, 0, 0, 1, 1, 0], 2, 42)
    Drawn(train=[8, 1, 5, 0], dev=[7, 4, 2, 9])
    """
    by_class: dict[str, list[int]] = {}
    for at in np.random.RandomState(seed).permutation(len(labels)).tolist():
        by_class.setdefault(label_key(labels[at]), []).append(at)
    drawn = Drawn([], [])
    for indices in by_class.values():
        if shots == "all":
            checked = dev * min(-(-len(indices) // 5), _MOST_DEV_ROWS)
            trained = max(1, len(indices) - checked)
        else:
            trained, checked = shots, dev * shots
        if exact and trained + checked > len(indices):
            raise JaxpromptError(
                f"the class {labels[indices[0]]!r} has {len(indices)} rows, and shots={shots!r} needs "
                f"{trained + checked}"
                f"{', with those for dev' if dev else ''}. Use fewer shots, or 'all', or add rows."
            )
        drawn.train.extend(indices[:trained])
        drawn.dev.extend(indices[trained : trained + checked])
    return drawn
