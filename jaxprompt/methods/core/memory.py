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
    rows: Sequence[Row]
    labels: np.ndarray

    def only(self, places: np.ndarray) -> "LabelledRows":
        return LabelledRows([self.rows[at] for at in places.tolist()], self.labels[places])


@dataclass(frozen=True)
class Memory:
    rows: Sequence[Row]
    labels: np.ndarray
    ids: np.ndarray
    """What users call the rows by. An id is never used again."""
    next_id: int
    arrays: Params = field(default_factory=dict)
    """What components computed from the rows, with one entry per row."""
    cache: dict[str, np.ndarray] = field(default_factory=dict, init=False, compare=False)
    """Like `arrays`, but not saved, and dropped by an edit."""

    @cached_property
    def places_by_class(self) -> list[list[int]]:
        """For the classes that have rows, in order."""
        return [np.flatnonzero(self.labels == label).tolist() for label in np.unique(self.labels)]

    @cached_property
    def places_by_text(self) -> dict[str, set[int]]:
        places: dict[str, set[int]] = {}
        for at, row in enumerate(self.rows):
            places.setdefault(row_text(row), set()).add(at)
        return places

    def params(self) -> Params:
        return self.arrays | {STORE_LABELS: self.labels}

    def plus(self, data: LabelledRows, arrays: Params) -> "Memory":
        stop = self.next_id + len(data.rows)
        return Memory(
            [*self.rows, *data.rows],
            np.concatenate([self.labels, data.labels]),
            np.concatenate([self.ids, np.arange(self.next_id, stop)]),
            stop,
            {name: np.concatenate([self.arrays[name], array]) for name, array in arrays.items()},
        )

    def only(self, places: np.ndarray) -> "Memory":
        arrays = {name: np.asarray(array)[places] for name, array in self.arrays.items()}
        return Memory(
            [self.rows[at] for at in places.tolist()], self.labels[places], self.ids[places], self.next_id, arrays
        )


def new_memory(data: LabelledRows) -> Memory:
    return Memory(data.rows, data.labels, np.arange(1, len(data.rows) + 1), len(data.rows) + 1)


def row_mark(row: Row) -> int:
    """What is random about a row's prediction follows from this, and not from its place in a file."""
    return zlib.crc32(row_text(row).encode(errors="replace"))


def row_text(row: Row) -> str:
    """A row's fields as one text, for telling rows apart and for sentence encoders."""
    return " ".join(value.strip() for value in row.values())


def even_order(memory: Memory, seed: int) -> list[int]:
    """Every place, shuffled so that each round holds one of each class that has any left."""
    random = np.random.default_rng([seed, 3])
    rounds = zip_longest(*(random.permutation(places).tolist() for places in memory.places_by_class))
    return [at for hand in rounds for at in random.permutation([at for at in hand if at is not None]).tolist()]
