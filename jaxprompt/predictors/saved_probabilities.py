"""A predictor that reads a model's saved probabilities from files. docs/models.md describes their format."""

import json
import os
from collections.abc import Sequence
from copy import copy
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from jaxprompt import functional as F
from jaxprompt.data import Dataset, read
from jaxprompt.data.labels import Label, label_key
from jaxprompt.engine.prediction import Progress, no_progress
from jaxprompt.errors import JaxpromptError, listing
from jaxprompt.methods.core.component import CORRECTION_SLOT
from jaxprompt.predictors.base import FLOOR, ProbabilityPredictor
from jaxprompt.predictors.task import Task
from jaxprompt.prompts.encoding import Row

Paths = Sequence[str | os.PathLike[str]]


class SavedHeader(NamedTuple):
    """The classes, each prompt's content-free probabilities, and the paths of the files that hold the rows."""

    classes: list[Label]
    content_free: np.ndarray
    row_files: list[Path]


def read_header(paths: Paths) -> SavedHeader:
    """Read the one .json file among `paths`, which describes the probabilities in the other files."""
    files = [Path(os.path.expanduser(path)) for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)]
    headers = [path for path in files if path.suffix.lower() == ".json"]
    form = 'one .json file, with "classes" and "content_free", and files of rows with "probs"'
    if len(headers) != 1 or len(files) < 2:
        raise JaxpromptError(f"The option probabilities needs {form}.")
    try:
        header = json.loads(headers[0].read_bytes())
        classes, priors = list(header["classes"]), np.array(header["content_free"], float)
    except FileNotFoundError:
        raise JaxpromptError(f"There is no file {headers[0]}.") from None
    except (ValueError, KeyError, TypeError):
        raise JaxpromptError(f"{headers[0]} cannot be read. The option probabilities needs {form}.") from None
    if priors.ndim != 2 or priors.shape[1] != len(classes) or not (priors > 0).all():
        raise JaxpromptError(f"In {headers[0]}, content_free needs a positive number for each prompt and class.")
    return SavedHeader(classes, priors, [path for path in files if path not in headers])


class SavedProbabilities(ProbabilityPredictor):
    """A predictor that looks up rows by their text in files of saved probabilities, and averages over the prompts.

    It cannot predict a row that is not in the files.
    """

    def __init__(self, task: Task, paths: Paths) -> None:
        super().__init__(task)
        header, self._known = read_header(paths), {}
        keys = list(map(label_key, header.classes))
        if sorted(keys) != sorted(map(label_key, task.classes)):
            raise JaxpromptError(
                f"The saved probabilities are of {listing(header.classes)}, and not of {listing(task.classes)}."
            )
        order, shape = [keys.index(label_key(label)) for label in task.classes], None
        self._priors = header.content_free[:, order]
        for table in map(read, header.row_files):
            if "probs" not in table.columns:
                raise JaxpromptError(f"{table.name} has no column 'probs'.")
            for item in Dataset(table, task.template.fields):
                try:
                    probs = np.array(item.cells[table.columns.index("probs")], np.float32)
                except (ValueError, TypeError):
                    probs = np.zeros(0, np.float32)
                shape = shape or (len(self._priors), max(probs.shape[-1] if probs.ndim else 0, len(order)))
                if probs.shape != shape or not ((probs >= 0) & (probs <= 1)).all():
                    raise table.fault(item.number, f"probs must be {shape[0]} lists of {shape[1]} probabilities.")
                self._known[_key(item.fields)] = np.concatenate([probs[:, order], probs[:, len(order) :]], axis=1)

    def for_task(self, task: Task) -> Self:
        """Return a copy that uses only the saved prompt with the index `task.member`."""
        other, member_slice = copy(self), slice(task.member, task.member + 1)
        other.task, other._priors = task, self._priors[member_slice]
        other._known = {key: probs[member_slice] for key, probs in self._known.items()}
        return other

    def views(self, rows: Sequence[Row], progress: Progress) -> np.ndarray:
        if unknown := [row for row in rows if _key(row) not in self._known]:
            raise JaxpromptError(
                f"No probabilities were saved for {listing(unknown[0].values())}. Add the file that has them."
            )
        progress(len(rows))
        return np.stack([self._known[_key(row)] for row in rows])

    def priors(self) -> np.ndarray:
        return self._priors

    def logits(self, rows: Sequence[Row], progress: Progress = no_progress) -> np.ndarray:
        scores = np.log(np.maximum(self.views(rows, progress)[..., : len(self.task.classes)], FLOOR))
        if self.task.method.filling(CORRECTION_SLOT):
            scores = np.asarray(F.calibrate(scores, np.log(self._priors)))
        return np.log(np.exp(scores).mean(axis=1))

    def inspect(self, rows: Sequence[Row], top_words: int) -> list[dict[str, Any]]:
        raise JaxpromptError("Saved probabilities have no prompt to inspect.")


def _key(row: Row) -> tuple[str, ...]:
    return tuple(text.strip() for text in row.values())
