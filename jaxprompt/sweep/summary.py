"""Computes the numbers in a sweep's table. Each cell summarizes the test scores of the trials selected on dev."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxprompt.errors import JaxpromptError, suggest
from jaxprompt.sweep.results import Line, Runs, grouped, read_lines, repeat_keys


class Spread(NamedTuple):
    """The mean and standard deviation of `n` scores. As in the papers, it is the population standard deviation."""

    mean: float
    std: float
    n: int


class Cell(NamedTuple):
    score: Spread | None
    difference: Spread | None
    """The difference from the baseline's cell in the same row, paired by split and seed."""
    expected: int
    """The number of scores that the cell will have once all its trials have run."""
    metric: str


@dataclass(frozen=True)
class Summary:
    row_keys: list[str]
    column_key: str
    rows: dict[tuple, dict[Any, Cell]]
    columns: list[Any]
    baseline: Any
    notes: list[str]


def summarize(runs: Runs, *, column: str | None = None, baseline: Any = None) -> pd.DataFrame:
    """Summarize a sweep's test scores over its splits and seeds.

    Args:
        runs: a sweep's folder (finished or not), its results.jsonl, or the DataFrame that `run` returned.
        column: the compared setting along which differences are taken. The default is the last one.
        baseline: the value of that setting from which differences are taken. The default is the first one.

    Returns:
        A DataFrame with one row for each cell of the table. It has the `mean` and `std` of `n` scores, and their paired
        `difference` from the baseline, as fractions rather than percentages.

    Example:
        `sweep.summarize("runs/", baseline="finetune")`
    """
    return as_frame(build_summary(runs, column, baseline))


def as_frame(summary: Summary) -> pd.DataFrame:
    return pd.DataFrame(
        {
            **dict(zip(summary.row_keys, row, strict=True)),
            summary.column_key: column,
            "metric": cell.metric,
            **(cell.score or Spread(np.nan, np.nan, 0))._asdict(),
            "expected": cell.expected,
            "difference": cell.difference.mean if cell.difference else np.nan,
            "difference_std": cell.difference.std if cell.difference else np.nan,
        }
        for row, cells in summary.rows.items()
        for column, cell in cells.items()
    )


def build_summary(runs: Runs, column: str | None, baseline: Any) -> Summary:
    """Arrange the results as a table whose columns are the values of the setting `column`.

    By default, `column` is the last compared setting other than the task.
    """
    lines = read_lines(runs)
    axes = list(dict.fromkeys(["task", *lines[0]["compare"]]))
    if len(axes) == 1:
        axes.append("method" if "method" not in lines[0]["tune"] else "metric")
    column = axes[-1] if column is None else column
    if column not in axes:
        raise JaxpromptError(f"The sweep does not compare {column!r}. {suggest(column, axes)}")
    columns = list(dict.fromkeys(line[column] for line in lines))
    named = [value for value in columns if baseline is None or _spelled(baseline) == _spelled(value)]
    if not named:
        raise JaxpromptError(f"No trial has {column} = {baseline!r}. {suggest(baseline, columns)}")

    row_keys = [key for key in axes if key != column]
    rows = {row: _cells(row_lines, column, named[0]) for row, row_lines in grouped(lines, row_keys).items()}
    return Summary(row_keys, column, rows, columns, named[0], _notes(lines))


def _cells(row: list[Line], column: str, baseline: Any) -> dict[Any, Cell]:
    """Return the cells of one table row, keyed by their value of the setting `column`."""
    repeats, members = (
        repeat_keys(row[0]),
        {value: cell_lines for (value,), cell_lines in grouped(row, [column]).items()},
    )
    scores = {
        value: {
            (*map(line.get, repeats), _test_rows(line)): line["test_score"] for line in cell_lines if line["selected"]
        }
        for value, cell_lines in members.items()
    }
    # Scores on different tasks, or in different metrics, cannot be compared.
    base = scores.get(baseline, {}) if len({(line["task"], line["metric"]) for line in row}) == 1 else {}
    # A zero-shot trial that does not depend on the split is one run, however many splits there are.
    runs = {
        value: min(len(grouped(cell_lines, repeats)), len({line.get("trial", id(line)) for line in cell_lines}))
        for value, cell_lines in members.items()
    }
    cells = {}
    for value, found in scores.items():
        differences = [found[key] - base[key] for key in found if key in base and value != baseline]
        paired = _spread(differences[: max(runs[value], runs.get(baseline, 0))])
        score = _spread(list(found.values())[: runs[value]])
        cells[value] = Cell(score, paired, runs[value], members[value][0]["metric"])
    return cells


def _spelled(value: Any) -> str | float:
    """Normalize a value, so that a baseline typed as text matches a number or a name in another case."""
    try:
        return float(value)
    except (TypeError, ValueError):
        return str(value).casefold()


def _test_rows(line: Line) -> str | None:
    """Return the digest of a trial's test rows. Two scores are paired only if their digests match."""
    return (line.get("config") or {}).get("data", {}).get("test", {}).get("sha256")


def _spread(values: list[float]) -> Spread | None:
    return Spread(float(np.mean(values)), float(np.std(values)), len(values)) if values else None


def _notes(lines: list[Line]) -> list[str]:
    notes = list(dict.fromkeys(line["note"] for line in lines if line.get("note")))
    if (tuned := lines[0]["tune"]) and any(line.get("shots") != 0 for line in lines):
        notes.append(f"Chosen on dev, for each split: {', '.join(tuned)}.")
    held_out = dict.fromkeys(line["task"] for line in lines if line.get("scored_on") == "held-out")
    if held_out and "score_on" not in lines[0]["compare"]:
        notes.append(f"Scored on held-out training rows, and not on the test set: {', '.join(held_out)}.")
    if stand_ins := sorted({name for line in lines for name in line.get("stand_ins") or ()}):
        notes.append(f"Not the published data: {', '.join(stand_ins)}.")
    for (task,), task_lines in grouped(lines, ["task"]).items():
        if seen := max(line.get("seen_test_rows") or 0 for line in task_lines):
            notes.append(f"In {task}, up to {int(seen):,} test rows are also in a split's training or dev rows.")
    for status, phrase in (("pending", "have not run"), ("failed", "failed")):
        if count := sum(line["status"] == status for line in lines):
            notes.append(f"{count} of {len(lines)} trials {phrase}.")
    return notes
