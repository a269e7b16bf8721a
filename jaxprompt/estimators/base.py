"""What every kind of model shares: their options, their devices, and their folder."""

import os
from collections import deque
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import fields
from pathlib import Path
from typing import Any, ClassVar, Literal, Self, TypeVar, get_args, get_origin

from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError

from jaxprompt.data import Dataset
from jaxprompt.data.schema.columns import Columns
from jaxprompt.data.writing import Chunks, Writer
from jaxprompt.engine.training.history import History
from jaxprompt.errors import JaxpromptError, suggest
from jaxprompt.options import Options
from jaxprompt.persistence import manifest
from jaxprompt.persistence.folder import read_settled, write_folder
from jaxprompt.predictors.base import Predictor
from jaxprompt.progress import say
from jaxprompt.strategies import prompting

PathLike = str | os.PathLike[str]
Made = TypeVar("Made", bound=Predictor)
Data = TypeVar("Data", bound=Dataset)


class UnknownOption(JaxpromptError, TypeError):
    """A keyword that the classifier does not take."""


class NeedsTraining(JaxpromptError, NotFittedError):
    """`fit` has not been called, and this cannot be done zero-shot."""


def settings_of(kind: Any, given: dict[str, Any]) -> Any:
    """One of the dataclasses in `options.py`, from keywords. One string stands for a list of one."""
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
    """Its rows, and its labels if they are given apart."""
    return dev if isinstance(dev, tuple) and len(dev) == 2 else (dev, None)


def is_empty(X: Any) -> bool:
    return not isinstance(X, str) and hasattr(X, "__len__") and not len(X)


class Estimator(BaseEstimator, Options):
    _kind: ClassVar[str]
    _annotated: ClassVar[bool] = False
    """Its files may be in CoNLL's or SemEval's layout."""
    predictor_: Predictor
    history_: History
    columns_: dict[str, str]
    options_: dict[str, Any]

    def __new__(cls, *args: Any, **options: Any) -> Self:
        for name in options.keys() - set(known := cls._get_param_names()):
            raise UnknownOption(f"Unknown option {name!r}. {suggest(name, known)}")
        return super().__new__(cls)

    def save(self, folder: PathLike, *, overwrite: bool = False) -> None:
        """Write what was trained, and the backbone's name and revision. `overwrite` replaces an earlier model."""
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
        """Open a saved model. `backbone` says where its backbone is, if that has moved; a list, if several have.

        `mmap` leaves the keys of a retrieval store on disk, to be read as they are searched. One made with an
        API needs its `endpoint` again: a folder never decides where texts are sent.
        """
        machine: dict[str, Any] = {"devices": devices, "shard": shard, "endpoint": endpoint, "concurrency": concurrency}
        moved = [backbone] if isinstance(backbone, str | os.PathLike) else backbone or []
        path = Path(os.path.expanduser(folder))
        model, options, columns = read_settled(
            path, lambda: manifest.restore(path, moved, mmap, Options(**machine), cls._kind)
        )
        return cls(**options, **machine)._fitted(model, options, columns)

    def expected_names(self, columns: Columns | None = None) -> list[str]:
        """The column names that mark a file's header, for the `expect` of `jaxprompt.data.read`."""
        names = [*(self._fields() or ()), *(columns or {}).values(), *getattr(self, "columns_", {}).values()]
        parts = [part for name in names for part in (name if isinstance(name, list | tuple) else str(name).split(","))]
        return [name for name in map(str, [*names, *parts]) if not name.lstrip("-").isdigit()]

    def _fitted(self, predictor: Predictor, options: dict[str, Any], columns: dict[str, str]) -> Self:
        """`options` are those that describe the scorer. A zero-shot one's weights are let go."""
        self.predictor_, self.options_, self.columns_ = predictor, deepcopy(options), columns
        self.history_ = predictor.history
        for name in ("_zero_shot", "_zero_shot_key"):
            self.__dict__.pop(name, None)
        return self

    def _fields(self) -> Sequence[str] | None:
        return self.predictor_.fields if hasattr(self, "predictor_") else prompting.given_fields(self._options())

    def _announced(self, data: Data) -> Data:
        say(
            self.verbose and (data.table.file is not None or len(data.table.columns) > 1 or data.blank_labels > 0),
            data.describe(),
        )
        return data

    def _write(self, predictor: Predictor, writer: Writer, chunks: Chunks) -> None:
        """Every host computes, and the first writes."""
        if predictor.placement.writes_files:
            writer.write(chunks)
        else:
            deque(chunks, maxlen=0)

    def _untrained(self, key: Any, make: Callable[[], Made]) -> Made:
        """A zero-shot scorer, which is kept until the options that make up `key` change."""
        if getattr(self, "_zero_shot_key", None) != repr(key):
            self._zero_shot: Any = make()
            self._zero_shot_key = repr(key)
        return self._zero_shot

    def _options_to_save(self) -> dict[str, Any]:
        return getattr(self, "options_", self.get_params(deep=False)) | {"precision": self.precision}

    def _to_save(self) -> Predictor:
        raise NotImplementedError

    def _options(self, **changes: Any) -> Options:
        return Options(**{field.name: getattr(self, field.name) for field in fields(Options)} | changes)

    def _bring_up_to_date(self, predictor: Predictor) -> None:
        """The options that say where the work runs may have changed since it was made."""
        # Weights that had to be sharded for training stay so, and are not copied.
        shard = True if self.shard is None and predictor.placement.sharded else self.shard
        predictor.place(self._options(shard=shard))
