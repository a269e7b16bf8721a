"""Reads a sweep file and expands it into the points of its grid."""

import json
import math
import os
import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxprompt.data.benchmarks.splits import SPLIT_SEEDS
from jaxprompt.errors import JaxpromptError, listing, suggest
from jaxprompt.methods.core.registry import find_method, method_names
from jaxprompt.metrics.scores import SCORES
from jaxprompt.options import MACHINE_OPTIONS, Options, check_count

MOST_TRIALS = 100_000
DEFAULT_SHOTS = 16
OPTIONS = tuple(field.name for field in fields(Options) if field.name == "shard" or field.name not in MACHINE_OPTIONS)
_DATA_KEYS = ("task", "kind", "shots", "score_on", "test_rows", "train_rows", "metric", "dev_metric")
_FILE_KEYS = ("train", "dev", "test", "unlabeled", "columns", "encoding", "delimiter")
_SWEEP_KEYS = ("note", "split_seeds", "devices", "compare", "tune", "tasks")
_LISTS = ("method", "views", "template")  # for these settings, a single value may itself be a list


class Point(NamedTuple):
    """One combination of settings, and the seed of the data split that it runs on."""

    settings: dict[str, Any]
    split_seed: int


@dataclass(frozen=True)
class Grid:
    """A parsed sweep file. `compare` and `tune` list the names of the settings in those two sections."""

    points: list[Point]
    compare: list[str]
    tune: list[str]
    note: str | None
    devices: Any
    folder: Path
    """The folder that relative paths start from."""


def read_grid(config: str | os.PathLike[str] | Mapping[str, Any]) -> Grid:
    """Read the grid from a TOML file, or from a dictionary with the same structure."""
    if isinstance(config, Mapping):
        return _grid(config, Path())
    path = Path(os.path.expanduser(config))
    if not path.is_file():
        raise JaxpromptError(f"There is no sweep file {path}.")
    try:
        return _grid(tomllib.loads(path.read_text(encoding="utf-8-sig")), path.parent)
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise JaxpromptError(f"{path} is not a UTF-8 TOML file: {error}") from None
    except JaxpromptError as error:
        raise JaxpromptError(f"In {path}: {error}") from None


def label(key: str, value: Any) -> Any:
    """Return a setting's value as a string or scalar that fits in one table cell."""
    if key == "method" and isinstance(value, list | tuple):
        return "+".join(label(key, part) for part in value)
    if isinstance(value, str | int | float | None):
        return value
    return json.dumps(value, default=str) if isinstance(value, Mapping | list | tuple) else str(value)


def _grid(config: Mapping[str, Any], folder: Path) -> Grid:
    top = _section(config, "the top level", (*_SWEEP_KEYS, *_settings()))
    if isinstance(top.get("task"), Mapping):
        raise JaxpromptError("A task's own settings go under [tasks.NAME], with an s.")
    compare, tune = (_section(top.pop(name, {}), f"[{name}]", _settings()) for name in ("compare", "tune"))
    tasks = {
        name: _section(table, f"[tasks.{name}]", tuple(key for key in (*_settings(), *_FILE_KEYS) if key != "task"))
        for name, table in _section(top.pop("tasks", {}), "[tasks]").items()
    }
    note, devices = top.pop("note", None), top.pop("devices", None)
    axes = {key: _values(key, values) for key, values in (compare | tune).items()}
    if isinstance(top.get("seed"), list | tuple | range):  # results are averaged over seeds, as over splits
        axes["seed"] = _values("seed", top.pop("seed"))
    if twice := [*(compare.keys() & tune), *(key for table in (top, *tasks.values()) for key in table if key in axes)]:
        raise JaxpromptError(f"{twice[0]} is set in two places. Keep one.")
    if unfair := [key for key in tune if key in _DATA_KEYS]:
        raise JaxpromptError(f"{unfair[0]} changes what is scored, so dev cannot choose it. Move it to [compare].")
    split_seeds = _values("split_seeds", top.pop("split_seeds", SPLIT_SEEDS))
    for seed in split_seeds:
        check_count("Each of split_seeds", seed, 0, 2**32 - 1)
    for key, value in (item for table in (top, *tasks.values()) for item in table.items()):
        if isinstance(value, list | tuple) and key not in (*_LISTS, *_FILE_KEYS, "words"):
            raise JaxpromptError(f"{key} takes one value here. To try several, move it to [compare] or [tune].")
    if "task" not in top | axes:
        if len(tasks) != 1:
            raise JaxpromptError('No task is named. Write task = "sst2", or a list of tasks in [compare].')
        top["task"] = next(iter(tasks))
    if unused := tasks.keys() - set(map(str, axes.get("task") or [top["task"]])):
        raise JaxpromptError(f"[tasks.{min(unused)}] is not among the tasks to run. List it in task, spelled the same.")
    if (count := len(split_seeds) * math.prod(map(len, axes.values()))) > MOST_TRIALS:
        raise JaxpromptError(f"The sweep has {count:,} trials, and the limit is {MOST_TRIALS:,}. List fewer values.")

    def points() -> Iterator[Point]:
        inner = [key for key in axes if key not in compare]
        for cell in product(*(axes[key] for key in compare)):
            outer = top | dict(zip(compare, cell, strict=True))
            outer |= tasks.get(str(outer["task"]), {})
            _check_data_keys(outer)
            for split_seed, *values in product(split_seeds, *(axes[key] for key in inner)):
                yield Point(outer | dict(zip(inner, values, strict=True)), split_seed)

    return Grid(list(points()), list(compare), list(tune), note and str(note), devices, folder)


def _section(table: Any, name: str, known: tuple[str, ...] | None = None) -> dict[str, Any]:
    """Check one section of the sweep file against the `known` keys, and return it as a flat dictionary.

    TOML reads `supcon.temperature = 0.1` as a nested table, which is turned back into a dotted key here.
    """
    if not isinstance(table, Mapping):
        raise JaxpromptError(f"{name} must be a table of settings, not {listing([table])}.")
    if known is None:
        return dict(table)
    flat: dict[str, Any] = {}
    for key, value in table.items():
        nested = key in method_names() and isinstance(value, Mapping)
        flat |= {f"{key}.{inner}": item for inner, item in value.items()} if nested else {key: value}
    for key in flat:
        if key not in known:
            misplaced = key in (*_SWEEP_KEYS, *_FILE_KEYS)
            cure = "It belongs " + ("at the top of the file." if key in _SWEEP_KEYS else "under [tasks.NAME].")
            raise JaxpromptError(f"{name} has no setting {key!r}. {cure if misplaced else _hint(key, known)}")
    return {key: value.tolist() if isinstance(value, np.generic | np.ndarray) else value for key, value in flat.items()}


def _hint(key: str, known: tuple[str, ...]) -> str:
    if key == "seeds":
        return "Use split_seeds or seed: split_seeds draws the training rows, and seed sets batch order and dropout."
    return suggest("learning_rate" if key == "lr" else key, known)


def _values(key: str, values: Any) -> list[Any]:
    if not isinstance(values, list | tuple | range) or not 0 < len(values) <= MOST_TRIALS:
        raise JaxpromptError(f"{key} needs a list of 1 to {MOST_TRIALS:,} values in [ ], not {listing([values])}.")
    plain = [value.tolist() if isinstance(value, np.generic) else value for value in values]
    if len({label(key, value) for value in plain}) < len(plain):
        raise JaxpromptError(f"{key} lists a value twice.")
    return plain


def _check_data_keys(settings: dict[str, Any]) -> None:
    if not isinstance(settings["task"], str):
        raise JaxpromptError(f"task must be a name such as 'sst2', not {settings['task']!r}.")
    if settings.get("shots") != "all":
        check_count("shots, if it is not 'all',", settings.get("shots", 0), 0)
    for key in ("test_rows", "train_rows"):
        check_count(key, settings.get(key, 1), 1)
    for key, choices in (
        ("kind", ("classifier", "relation", "typing")),
        ("score_on", ("test", "held-out")),
        ("metric", SCORES),
        ("dev_metric", SCORES),
    ):
        if settings.get(key, choices[0]) not in choices:
            raise JaxpromptError(f"Unknown {key} {settings[key]!r}. {suggest(settings[key], choices)}")


def _settings() -> tuple[str, ...]:
    """Return the name of every setting. It is not a constant, because methods can be registered at any time."""
    of_methods = (f"{name}.{field.name}" for name in method_names() for field in fields(find_method(name)))
    return (*OPTIONS, *_DATA_KEYS, *of_methods)
