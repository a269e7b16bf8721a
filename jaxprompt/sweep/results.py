"""Reads a sweep's results, with one line for each grid point, and selects the best trials on dev."""

import json
import os
from collections.abc import Iterable, Sequence
from typing import Any

import pandas as pd
from etils import epath

from jaxprompt.engine.training.history import History
from jaxprompt.errors import JaxpromptError
from jaxprompt.sweep.folder import SweepFolder

type Line = dict[str, Any]
type Runs = str | os.PathLike[str] | pd.DataFrame

_UNSCORED = {"status": "pending", "dev_score": None, "test_score": None, "error": None}
_NEEDED = {"compare", "tune", "task", "split_seed", "seed", "metric", "selected", *_UNSCORED}


def load(runs: str | os.PathLike[str]) -> pd.DataFrame:
    """Read the results of a sweep.

    Args:
        runs: a sweep's folder (finished or not), or its results.jsonl.

    Returns:
        A DataFrame with one row for each grid point: its settings, `status`, `dev_score` and `test_score`. The column
        `selected` marks the trials that were chosen on dev.

    Example:
        `sweep.load("runs/").query("selected")`
    """
    return pd.DataFrame(read_lines(runs))


def histories(runs: str | os.PathLike[str]) -> dict[str, History]:
    """Read the losses and dev scores of a sweep's finished trials.

    Args:
        runs: the sweep's folder.

    Returns:
        The `History` of each trial that trained weights, by the id in the `trial` column of `load`.

    Example:
        `histories("runs/")[trial].write_tensorboard(f"logs/{trial}")`
    """
    folder = SweepFolder(runs)
    saved = {line["trial"]: folder.history(line["trial"]) for line in folder.plan()["lines"]}
    return {trial: History.from_dict(history) for trial, history in saved.items() if history}


def read_lines(runs: Runs) -> list[Line]:
    if isinstance(runs, pd.DataFrame):
        lines = runs.astype(object).where(runs.notna(), None).to_dict("records")
    elif os.fspath(runs).lower().endswith(".jsonl"):
        try:
            text = epath.Path(os.path.expanduser(runs)).read_bytes()
            lines = [dict(json.loads(line)) for line in text.splitlines() if line.strip()]
        except (ValueError, TypeError) as error:
            raise JaxpromptError(f"{runs} is not a sweep's results: {error}") from None
    else:
        folder = SweepFolder(runs)
        return collect(folder, folder.plan())
    if not lines or not all(line.keys() >= _NEEDED for line in lines):
        raise JaxpromptError(
            "Those are not a sweep's results. Pass its folder, its results.jsonl, or what run returned."
        )
    if len({repr((line["compare"], line["tune"])) for line in lines}) > 1:
        raise JaxpromptError("Those results mix sweeps that vary different settings. Report each alone.")
    return _select(lines)


def collect(folder: SweepFolder, plan: dict[str, Any]) -> list[Line]:
    """Return the plan's lines, each merged with its trial's saved result if there is one."""
    ended = folder.results(line["trial"] for line in plan["lines"])
    return _select([line | _UNSCORED | ended.get(line["trial"], {}) | plan["common"] for line in plan["lines"]])


def repeat_keys(line: Line) -> list[str]:
    """Return the names of the seeds that a table cell's mean is taken over."""
    return ["split_seed", *(["seed"] if "seed" not in (*line["compare"], *line["tune"]) else [])]


def grouped(lines: Iterable[Line], keys: Sequence[str]) -> dict[tuple, list[Line]]:
    groups: dict[tuple, list[Line]] = {}
    for line in lines:
        groups.setdefault(tuple(line[key] for key in keys), []).append(line)
    return groups


def _select(lines: list[Line]) -> list[Line]:
    """Mark as `selected` the trial with the best dev score in each cell and split. The first one wins a tie.

    No trial is selected in a cell and split while any of its trials is pending.
    """
    for rivals in grouped(lines, [*lines[0]["compare"], *repeat_keys(lines[0])]).values():
        done = [line for line in rivals if line["status"] == "done"]
        settled = done and all(line["status"] != "pending" for line in rivals)
        best = max(done, key=lambda line: line["dev_score"] or 0.0) if settled else None
        for line in rivals:
            line["selected"] = line is best
    return lines
