"""Formats a sweep's results as a Markdown, LaTeX or CSV table. Names from the sweep file are escaped."""

import csv
import io
import os
import re
from collections.abc import Callable
from typing import Any, Literal

import pandas as pd

from jaxprompt.data.writing import inert
from jaxprompt.errors import JaxpromptError, suggest
from jaxprompt.metrics.figures import plot_destination
from jaxprompt.sweep.plotting import plot_summary
from jaxprompt.sweep.results import Runs
from jaxprompt.sweep.summary import Cell, Spread, Summary, as_frame, build_summary

Format = Literal["markdown", "latex", "csv"]
Grid = list[list[str]]

_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "]": "{]}", "*": "{*}"}
_LATEX |= {letter: "\\" + letter for letter in "&%$#_{}"}


def report(
    runs: Runs,
    *,
    format: Format = "markdown",
    column: str | None = None,
    baseline: Any = None,
    plot: str | os.PathLike[str] | None = None,
) -> str:
    """Format a sweep's results as a table.

    Each cell shows the mean and standard deviation of the test score over the splits. The paired differences from a
    baseline are shown too.

    Args:
        runs: a sweep's folder (finished or not), its results.jsonl, or the DataFrame that `run` returned.
        format: "markdown" and "latex" show scores out of 100. "csv" has one row for each cell, with fractions.
        column: the compared setting whose values are the table's columns. The default is the last one.
        baseline: the value of that setting from which differences are taken. The default is the first one.
        plot: a PNG, SVG or PDF file to plot the results in.

    Returns:
        The table, as text.

    Example:
        `print(sweep.report("runs/", baseline="finetune"))`
    """
    if format not in _FORMATS:
        raise JaxpromptError(f"Unknown format {format!r}. {suggest(format, _FORMATS)}")
    picture = None if plot is None else plot_destination(plot)
    summary = build_summary(runs, column, baseline)
    if picture is not None:
        plot_summary(summary, picture)
    return _FORMATS[format](summary)


def _tables(summary: Summary) -> list[tuple[str, Grid]]:
    """Return the caption and cells of the table of scores, and of the table of differences if there are any."""

    def grid(columns: list[Any], show: Callable[[Cell], str]) -> Grid:
        names = [
            value if summary.column_key in ("method", "task", "metric") else f"{summary.column_key}={value}"
            for value in columns
        ]
        body = [
            [
                *row,
                *(
                    []
                    if metrics == {"accuracy"}
                    else [", ".join(dict.fromkeys(cell.metric for cell in cells.values()))]
                ),
            ]
            + [show(cells[value]) if value in cells else "-" for value in columns]
            for row, cells in summary.rows.items()
        ]
        header = [*summary.row_keys, *([] if metrics == {"accuracy"} else ["metric"]), *names]
        return [[" ".join(str(cell).split()) for cell in row] for row in (header, *body)]

    cells = [cell for row_cells in summary.rows.values() for cell in row_cells.values()]
    metrics = {cell.metric for cell in cells}
    counts = {cell.expected for cell in cells if cell.score} or {1}
    runs = f": mean (standard deviation) of {'up to ' * (len(counts) > 1)}{max(counts)} runs" if max(counts) > 1 else ""
    measure = "Accuracy" if metrics == {"accuracy"} else "Score"
    caption = " ".join([f"{measure} out of 100{runs}.", *summary.notes])
    tables = [(caption, grid(summary.columns, lambda cell: _figure(cell.score, cell.expected, "")))]
    if any(cell.difference for cell in cells):
        others = [value for value in summary.columns if value != summary.baseline]
        caption = f"Paired difference from {summary.column_key}={summary.baseline}."
        tables.append((caption, grid(others, lambda cell: _figure(cell.difference, cell.expected, "+"))))
    return tables


def _figure(spread: Spread | None, expected: int, sign: str) -> str:
    if spread is None:
        return "-"
    text = f"{100 * spread.mean:{sign}z.1f}" + (f" ({100 * spread.std:.1f})" if spread.n > 1 else "")
    return text + (f", {spread.n} of {expected}" if spread.n < expected else "")


def _markdown(summary: Summary) -> str:
    def escape(text: str) -> str:
        # An underscore inside a word is not emphasis.
        return re.sub(r"[\\`*\[\]<>|&~$#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))

    sections = []
    for caption, (header, *body) in _tables(summary):
        rows = [f"| {' | '.join(map(escape, row))} |" for row in (header, *body)]
        sections.append("\n".join([escape(caption), "", rows[0], "|---" * len(header) + "|", *rows[1:]]))
    return "\n\n".join(sections) + "\n"


def _latex(summary: Summary) -> str:
    def escape(text: str) -> str:
        return " ".join(text.split()).translate(str.maketrans(_LATEX))

    lines, labels = [], len(summary.row_keys)
    for caption, (header, *body) in _tables(summary):
        first, *rest = (" & ".join(map(escape, row)) + r" \\" for row in (header, *body))
        lines += [
            r"\begin{table}",
            r"\centering",
            rf"\begin{{tabular}}{{{'l' * labels}{'r' * (len(header) - labels)}}}",
        ]
        lines += [r"\hline", first, r"\hline", *rest, r"\hline", r"\end{tabular}"]
        lines += [rf"\caption{{{escape(caption)}}}", r"\end{table}"]
    return "\n".join(lines) + "\n"


def _csv(summary: Summary) -> str:
    table, text = as_frame(summary).assign(notes=" ".join(summary.notes)), io.StringIO()
    rows = [table.columns, *table.itertuples(index=False)]
    csv.writer(text, lineterminator="\n").writerows(
        ["" if pd.isna(cell) else inert(cell) for cell in row] for row in rows
    )
    return text.getvalue()


_FORMATS = {"markdown": _markdown, "latex": _latex, "csv": _csv}
