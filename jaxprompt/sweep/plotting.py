"""Plots a sweep's results, with a curve or a row of points in one panel for each task."""

import textwrap
from pathlib import Path
from typing import Any

import numpy as np

from jaxprompt.errors import JaxpromptError
from jaxprompt.metrics.figures import drawing
from jaxprompt.sweep.summary import Summary

_PANELS_ACROSS, _MOST_PANELS = 4, 64


def plot_summary(summary: Summary, path: Path) -> None:
    """Save a plot of the summary. Error bars show one standard deviation.

    Each value of the first row setting gets a panel, and the other row settings define the series in that panel.
    """
    panels = list(dict.fromkeys(row[0] for row in summary.rows))
    if len(panels) > _MOST_PANELS:
        raise JaxpromptError(f"That plot would have {len(panels)} panels, and the limit is {_MOST_PANELS}.")
    across = min(len(panels), _PANELS_ACROSS)
    down, width = -(-len(panels) // across), max(4.0 * across, 6.0)
    with drawing(path, (width, 3.4 * down + 0.5)) as figure:
        for number, panel in enumerate(panels, 1):
            _draw_panel(figure.add_subplot(down, across, number), summary, panel)
        figure.suptitle(textwrap.fill(" ".join(summary.notes), int(14 * width)), fontsize=8)


def _draw_panel(axes: Any, summary: Summary, panel: Any) -> None:
    """Draw one panel. The x values are evenly spaced, because rates and counts are usually tried in multiples."""
    curve = all(isinstance(value, int | float) and not isinstance(value, bool) for value in summary.columns)
    columns = sorted(summary.columns) if curve else summary.columns
    series = {row[1:]: cells for row, cells in summary.rows.items() if row[0] == panel}
    for nth, (rest, cells) in enumerate(series.items()):
        spreads = [cells[value].score if value in cells else None for value in columns]
        means, deviations = 100 * np.array([spread[:2] if spread else (np.nan, np.nan) for spread in spreads]).T
        places = np.arange(len(columns)) + 0.3 * (nth - (len(series) - 1) / 2) / len(series)
        name = ", ".join(f"{key}={value}" for key, value in zip(summary.row_keys[1:], rest, strict=True))
        axes.errorbar(places, means, deviations, fmt="o-" if curve else "o", capsize=3, label=name)
    names = [str(value)[:80].replace("+", "\n+") if not curve else f"{value:g}" for value in columns]
    axes.set_xticks(range(len(columns)), names, fontsize=9, **{} if curve else {"rotation": 20, "ha": "right"})
    metrics = dict.fromkeys(cell.metric for cells in series.values() for cell in cells.values())
    axes.set(title=str(panel), xlabel=summary.column_key, ylabel=", ".join(metrics), xlim=(-0.5, len(columns) - 0.5))
    axes.grid(axis="y", alpha=0.3)
    if len(summary.row_keys) > 1:
        axes.legend(fontsize=8)
