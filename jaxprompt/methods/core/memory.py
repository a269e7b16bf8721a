"""The labelled rows that a method keeps for prediction."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import zip_longest
from typing import NamedTuple

import numpy as np

from jaxprompt.models import Params
from jaxprompt.prompts.encoding import Row

STORE_LABELS = "store.labels"


class LabelledRows(NamedTuple):
    """Rows, which are dictionaries of text fields, and the class index of each row."""

    rows: Sequence[Row]
    labels: np.ndarray
    weights: np.ndarray | None = None
    """The positive weight of each row, or None if the rows count equally."""

    def only(self, places: np.ndarray) -> "LabelledRows":
        """Return the rows at the indices `places`, with their labels and weights."""
        weights = None if self.weights is None else self.weights[places]
        return LabelledRows([self.rows[at] for at in places.tolist()], self.labels[places], weights)


@dataclass(frozen=True)
class Memory:
    """The labelled examples that are stored with a predictor, to serve as demonstrations or for retrieval."""

    rows: Sequence[Row]
    labels: np.ndarray
    ids: np.ndarray
    """The ids by which users refer to the rows. The id of a removed row is never reused."""
    next_id: int
    arrays: Params = field(default_factory=dict)
    """The arrays that components computed from the rows, each with one entry for each row."""
    cache: dict[str, np.ndarray] = field(default_factory=dict, init=False, compare=False)
    """Further arrays computed from the rows. They are not saved, and are dropped when rows are added or removed."""

    @cached_property
    def places_by_class(self) -> list[list[int]]:
        """The indices of each class's rows, in class order. Classes that have no rows are left out."""
        return [np.flatnonzero(self.labels == label).tolist() for label in np.unique(self.labels)]

    @cached_property
    def places_by_text(self) -> dict[str, set[int]]:
        """The indices of the rows that have each distinct text."""
        places: dict[str, set[int]] = {}
        for at, row in enumerate(self.rows):
            places.setdefault(row_text(row), set()).add(at)
        return places

    def params(self) -> Params:
        """Return the arrays and the labels as entries for the model's parameters."""
        return self.arrays | {STORE_LABELS: self.labels}

    def plus(self, data: LabelledRows, arrays: Params) -> "Memory":
        """Return a copy with the rows of `data` appended. `arrays` has the array entries of the new rows."""
        stop = self.next_id + len(data.rows)
        return Memory(
            [*self.rows, *data.rows],
            np.concatenate([self.labels, data.labels]),
            np.concatenate([self.ids, np.arange(self.next_id, stop)]),
            stop,
            {name: np.concatenate([self.arrays[name], array]) for name, array in arrays.items()},
        )

    def only(self, places: np.ndarray) -> "Memory":
        """Return a copy that has only the rows at the indices `places`."""
        arrays = {name: np.asarray(array)[places] for name, array in self.arrays.items()}
        return Memory(
            [self.rows[at] for at in places.tolist()], self.labels[places], self.ids[places], self.next_id, arrays
        )


def new_memory(data: LabelledRows) -> Memory:
    """Return a memory of `data`, with ids that start at 1."""
    return Memory(data.rows, data.labels, np.arange(1, len(data.rows) + 1), len(data.rows) + 1)


def row_mark(row: Row) -> int:
    """Return a hash of a row's text. Predictions are seeded with it, so they do not depend on the order of rows."""
    return zlib.crc32(row_text(row).encode(errors="replace"))


def row_text(row: Row) -> str:
    """Return a row's fields joined into one text, for comparing rows and for sentence encoders."""
    return " ".join(value.strip() for value in row.values())


def even_order(memory: Memory, seed: int) -> list[int]:
    """Return all the stored rows' indices, shuffled in rounds that take one row from each class that has any left."""
    random = np.random.default_rng([seed, 3])
    rounds = zip_longest(*(random.permutation(places).tolist() for places in memory.places_by_class))
    return [at for hand in rounds for at in random.permutation([at for at in hand if at is not None]).tolist()]
