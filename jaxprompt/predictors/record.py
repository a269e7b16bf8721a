"""What a classifier remembers of its labelled rows, so that `suggest` can ask for different ones."""

import zlib
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from jaxprompt.data.labels import text_key
from jaxprompt.methods.core.memory import LabelledRows
from jaxprompt.prompts.encoding import Row


class TrainingRecord(NamedTuple):
    """The size of each class, and checksums that recognise the labelled texts without holding them."""

    counts: np.ndarray
    checksums: np.ndarray

    @classmethod
    def of(cls, classes: int, train: LabelledRows | None, dev: LabelledRows | None) -> "TrainingRecord":
        labels = np.zeros(0, int) if train is None else train.labels
        counts = labels.sum(axis=0) if labels.ndim == 2 else np.bincount(labels, minlength=classes)
        return cls(counts, np.unique(checksums(row for part in (train, dev) if part for row in part.rows)))


def checksums(rows: Iterable[Row]) -> np.ndarray:
    """Return a 32-bit checksum of each row's text."""
    return np.fromiter((zlib.crc32(text_key(row).encode(errors="replace")) for row in rows), np.uint32)
