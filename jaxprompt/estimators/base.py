"""The base class of all estimators, which handles options, devices, saving and loading."""

import os
from collections import deque
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import fields
from pathlib import Path
from typing import Any, ClassVar, Literal, Self, get_args, get_origin

from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError

from jaxprompt.data import Dataset
from jaxprompt.data.names import without_positions
from jaxprompt.data.schema.columns import Columns
from jaxprompt.data.writing import Chunks, Writer
from jaxprompt.engine.training.history import History
from jaxprompt.errors import JaxpromptError, suggest
from jaxprompt.options import Options, given_options
from jaxprompt.persistence import manifest
from jaxprompt.persistence.folder import read_settled, write_folder
from jaxprompt.predictors.base import Predictor
from jaxprompt.progress import say
from jaxprompt.strategies import prompting

PathLike = str | os.PathLike[str]


class UnknownOption(JaxpromptError, TypeError):
    """A keyword argument that the estimator does not accept."""


class NeedsTraining(JaxpromptError, NotFittedError):
    """The call needs a fitted estimator, but `fit` has not been called or did not use a suitable method."""


def settings_of(kind: Any, given: dict[str, Any]) -> Any:
    """Build `kind`, a dataclass from `options.py`, from keyword arguments.

    A single string is accepted for a field that takes a tuple of strings.
    """
    known = {field.name: field for field in fields(kind)}
    settings = {}
    for name, value in given.items():
        if name not in known:
            raise UnknownOption(f"Unknown option {name!r}. {suggest(name, known)}")
        if get_origin(known[name].type) is Literal and value not in (choices := get_args(known[name].type)):
            raise JaxpromptError(f"Unknown {name} {value!r}. {suggest(value, choices)}")
        settings[name] = (value,) if isinstance(value, str) and known[name].default == () else value
    return kind(**settings)


def split_dev(dev: Any) -> tuple[Any, Any]:
    """Split the `dev` argument into `(rows, labels)`. The labels are None unless `dev` is such a pair."""
    return dev if isinstance(dev, tuple) and len(dev) == 2 else (dev, None)


def is_empty(X: Any) -> bool:
    return not isinstance(X, str) and hasattr(X, "__len__") and not len(X)


class Estimator(BaseEstimator, Options):
    """The base class of all estimators. Its constructor's parameters are the fields of `Options`."""

    _kind: ClassVar[str]
    _annotated: ClassVar[bool] = False
    """Whether this estimator also reads files in the CoNLL and SemEval formats."""
    _has_classes: ClassVar[bool] = False
    predictor_: Predictor
    history_: History
    columns_: dict[str, str]
    options_: dict[str, Any]

    def __new__(cls, *args: Any, **options: Any) -> Self:
        for name in options.keys() - set(known := cls._get_param_names()):
            raise UnknownOption(f"Unknown option {name!r}. {suggest(name, known)}")
        return super().__new__(cls)

    def save(self, folder: PathLike, *, overwrite: bool = False) -> None:
        """Save the trained weights, and the backbone's name and revision, in a folder.

        Args:
            folder: the folder to write.
            overwrite: replace a model that is already in the folder.

        Returns:
            None.

        Example:
            `classifier.save("model/")`
        """
        model = self._to_save()
        description, parts = manifest.describe(
            self._kind, model, self._options_to_save(), getattr(self, "columns_", {})
        )
        if not model.placement.writes_files:
            return
        write_folder(Path(os.path.expanduser(folder)), description, parts, overwrite)
        if model.memory is not None:
            say(
                self.verbose,
                f"{folder} contains {len(model.memory.rows):,} training texts, which its method predicts with.",
            )

    @classmethod
    def load(
        cls,
        folder: PathLike,
        *,
        backbone: PathLike | Sequence[PathLike] | None = None,
        mmap: bool = False,
        devices: int | Literal["all"] | None = None,
        shard: bool | None = None,
        endpoint: str | None = None,
        concurrency: int = Options.concurrency,
    ) -> Self:
        """Load a model that `save` wrote.

        Args:
            folder: the saved model's folder.
            backbone: the backbone's new location if it has moved, or a list of locations if several backbones have.
            mmap: memory-map the keys of a retrieval store, so that they are read from disk as they are searched.
            devices: the number of this host's devices to use (by default all), or "all" for those of every host.
            shard: shard the weights across the devices. By default, this is done if they do not fit on one.
            endpoint: the server's URL, for a model that uses an API. You must give it again, so that a saved folder can
                never decide where your texts are sent.
            concurrency: the maximum number of simultaneous requests to the endpoint.

        Returns:
            A fitted estimator.

        Example:
            `PromptClassifier.load("model/").predict(["A fine film."])`
        """
        machine: dict[str, Any] = {"devices": devices, "shard": shard, "endpoint": endpoint, "concurrency": concurrency}
        moved = [backbone] if isinstance(backbone, str | os.PathLike) else backbone or []
        path = Path(os.path.expanduser(folder))
        model, options, columns = read_settled(
            path, lambda: manifest.restore(path, moved, mmap, Options(**machine), cls._kind)
        )
        estimator = cls(**options, **machine)  # options that are newer than the folder get their defaults
        return estimator._fitted(model, estimator.get_params(deep=False), columns)

    def expected_names(self, columns: Columns | None = None) -> list[str]:
        """Return the column names by which this estimator recognises a file's header row.

        Args:
            columns: the `columns` argument that you will pass with the data, if any.

        Returns:
            A list of names, to pass as `expect` to `jaxprompt.data.read`.

        Example:
            `read("reviews.csv", expect=estimator.expected_names())`
        """
        names = [*(self._fields() or ()), *(columns or {}).values(), *getattr(self, "columns_", {}).values()]
        parts = [part for name in names for part in (name if isinstance(name, list | tuple) else str(name).split(","))]
        return without_positions([*names, *parts])

    def _fitted(self, predictor: Predictor, options: dict[str, Any], columns: dict[str, str]) -> Self:
        """Store a fitted predictor and the options that describe it, and free any cached zero-shot predictor."""
        self.predictor_, self.options_, self.columns_ = predictor, deepcopy(options), columns
        self.history_ = predictor.history
        for name in ("_zero_shot", "_zero_shot_key"):
            self.__dict__.pop(name, None)
        return self

    def _fields(self) -> Sequence[str] | None:
        return self.predictor_.fields if hasattr(self, "predictor_") else prompting.given_fields(self._options())

    def _announced[Data: Dataset](self, data: Data) -> Data:
        """Print how the data was read, unless that is obvious, and return the data."""
        say(
            self.verbose and (data.table.file is not None or len(data.table.columns) > 1 or data.blank_labels > 0),
            data.describe(),
        )
        return data

    def _write(self, predictor: Predictor, writer: Writer, chunks: Chunks) -> None:
        """Compute the chunks on every host, and write them on the first host only."""
        if predictor.placement.writes_files:
            writer.write(chunks)
        else:
            deque(chunks, maxlen=0)

    def _untrained[Made: Predictor](self, key: Any, make: Callable[[], Made]) -> Made:
        """Return the cached zero-shot predictor, calling `make` for a new one if the options in `key` have changed."""
        if getattr(self, "_zero_shot_key", None) != repr(key):
            self._zero_shot: Any = make()
            self._zero_shot_key = repr(key)
        return self._zero_shot

    def _options_to_save(self) -> dict[str, Any]:
        if not (options := getattr(self, "options_", None)):
            options = self.get_params(deep=False) | {"descriptions": prompting.given_descriptions(self._options())}
        return options | {"precision": self.precision}

    def _to_save(self) -> Predictor:
        raise NotImplementedError

    def _options(self, **changes: Any) -> Options:
        for name in () if self._has_classes else given_options(self, ("class_weight", "descriptions")):
            raise JaxpromptError(f"{name} is only for classifiers. Leave it out.")
        return Options(**{field.name: getattr(self, field.name) for field in fields(Options)} | changes)

    def _bring_up_to_date(self, predictor: Predictor) -> None:
        """Apply the current device and precision options, which may have changed since `predictor` was built."""
        # Weights that had to be sharded for training stay sharded, which avoids copying them.
        shard = True if self.shard is None and predictor.placement.sharded else self.shard
        predictor.place(self._options(shard=shard))
