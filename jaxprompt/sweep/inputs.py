"""Loads the data and locates the backbone for each grid point. Points that use the same inputs share them."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jaxprompt.data import Dataset, read
from jaxprompt.data.benchmarks.corpora import Corpus, PresetCorpus
from jaxprompt.data.benchmarks.presets import Preset
from jaxprompt.data.benchmarks.splits import Rows
from jaxprompt.data.labels import Label
from jaxprompt.data.names import without_positions
from jaxprompt.errors import JaxpromptError
from jaxprompt.methods.core.memory import LabelledRows
from jaxprompt.models import Source, locate
from jaxprompt.strategies.training_data import labelled_rows
from jaxprompt.sweep.grid import DEFAULT_SHOTS, Point

_DATA = "JAXPROMPT_DATA"


class TrialRows(NamedTuple):
    """The rows of one trial."""

    train: Rows | None
    """The training rows. With `shots = 0`, these are texts that a method may use without their labels."""
    dev: Rows | None
    test: Rows
    unlabeled: Rows | None = None


class Inputs:
    """A cache of the data and models that a sweep's trials use. Relative paths start from `folder`."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._made: dict[tuple, Any] = {}

    def once[Made](self, key: tuple, make: Callable[[], Made]) -> Made:
        """Return the value cached under `key`, calling `make` the first time."""
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    def model(self, name: Any) -> Any:
        """Return a model's name, or its path if it is a folder beside the sweep file."""
        if not isinstance(model := self.path(name), str | os.PathLike | None):
            raise JaxpromptError(f"model must be a hub name or a folder, not {model!r}.")
        return model

    def backbone(self, model: str | os.PathLike[str]) -> tuple[Source, str]:
        """Locate a model, and return it with its version."""
        return self.once(("model", model), lambda: (source := locate(model), source.version()))

    def corpus(
        self,
        settings: Mapping[str, Any],
        preset: Preset | None,
        fields: Sequence[str] | None,
        left_out: Sequence[str] = (),
    ) -> Corpus:
        """Return the task's rows. The fields in `left_out` are not read, even if `columns` names them."""
        task = settings["task"]
        if preset:
            if misplaced := [key for key in ("dev", "columns", "kind") if key in settings]:
                raise JaxpromptError(f"[tasks.{task}] has {misplaced[0]}, so it needs train and test too.")
            return self.once(("preset", task), lambda: PresetCorpus(preset))
        if not isinstance(columns := settings.get("columns", {}), Mapping):
            raise JaxpromptError('columns must be a table, as in columns = { text = "sentence", label = 2 }.')
        columns = {role: column for role, column in columns.items() if role not in left_out}
        sources = {part: self.path(settings[part]) for part in ("train", "dev", "test") if part in settings}
        kind = settings.get("kind", "classifier")
        return self.once(
            ("corpus", task, fields, left_out),
            lambda: Corpus(task, sources, fields, columns, kind, **_reading(settings)),
        )

    def data(self, corpus: Corpus, point: Point, unlabelled: bool) -> TrialRows:
        """Return a grid point's training, dev and test rows.

        With `shots = 0`, there are training rows only if `unlabelled` is true.
        """
        settings, seed = point
        shots, most, size = settings.get("shots", DEFAULT_SHOTS), settings.get("train_rows"), settings.get("test_rows")

        def find() -> TrialRows:
            train, dev = corpus.split(shots, seed) if shots else (corpus.pool if unlabelled else None, None)
            dev = dev if dev and dev.records else None
            if train and shots in (0, "all"):
                train = train.sample(most, seed)
            if settings.get("score_on") == "held-out":
                # With no shots, a method that needs no texts is scored on the same rows as one that does.
                used = (
                    [corpus.pool.sample(most, seed)] if most and not shots else [rows for rows in (train, dev) if rows]
                )
                return TrialRows(train, dev, corpus.held_out(used, shots, size))
            return TrialRows(train, dev, self.once(("test", corpus, size), lambda: corpus.test.sample(size)))

        return self.once(("data", corpus, shots, seed, most, size, settings.get("score_on"), unlabelled), find)

    def unlabelled_file(self, settings: Mapping[str, Any], fields: Sequence[str]) -> Rows:
        """Read the task's `unlabeled` file. It may name its columns as the task's other files do."""

        def load() -> Rows:
            columns = {role: column for role, column in settings.get("columns", {}).items() if role in fields}
            names = without_positions([*fields, *columns.values()])
            table = read(self.path(settings["unlabeled"]), expect=names, split="train", **_reading(settings))
            return Rows.of(Dataset(table, fields, columns=columns if len(table.columns) > 1 else {}))

        return self.once(("unlabeled", settings["task"], fields), load)

    def unused_rows(self, corpus: Corpus, data: TrialRows, point: Point) -> Rows:
        """Return a sample of the training file's rows that the trial neither trains on nor is scored on."""
        most = point.settings.get("train_rows")
        return self.once(
            ("unused", data, most, point.split_seed),
            lambda: corpus.pool.unused_by(filter(None, data)).sample(most, point.split_seed),
        )

    def seen_test_rows(self, data: TrialRows) -> int:
        """Return the number of test rows whose text also appears in the training or dev rows."""

        def count() -> int:
            seen = {
                tuple(row.cells[: len(data.test.fields)])
                for rows in (data.train, data.dev)
                if rows
                for row in rows.records
            }
            return sum(tuple(row.cells[:-1]) in seen for row in data.test.records)

        return self.once(("seen", *data), count)

    def dataset(self, rows: Rows, fields: Sequence[str] | None) -> Dataset:
        return self.once(("dataset", rows, fields), lambda: rows.dataset(fields))

    def labelled(self, rows: Rows, fields: Sequence[str], classes: Sequence[Label], open_classes: bool) -> LabelledRows:
        key = "labelled", rows, fields, tuple(classes)
        return self.once(key, lambda: labelled_rows(self.dataset(rows, fields), classes, open_classes))

    def path(self, source: Any) -> Any:
        """Resolve a name relative to the sweep file if such a file or folder exists, and otherwise return it as is.

        A leading `$JAXPROMPT_DATA/` is expanded.
        """
        if isinstance(source, str) and source.startswith(f"${_DATA}/"):
            if not os.environ.get(_DATA):
                raise JaxpromptError(f"Set {_DATA} to the folder that holds {source.partition('/')[2]}.")
            return os.environ[_DATA] + source[len(_DATA) + 1 :]
        if isinstance(source, str | os.PathLike) and os.path.exists(
            beside := self._folder / os.path.expanduser(source)
        ):
            return str(beside)
        return source


def _reading(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return a task's arguments for `read`."""
    return {key: settings.get(key) for key in ("encoding", "delimiter")}
