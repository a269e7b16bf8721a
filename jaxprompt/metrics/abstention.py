"""Accuracy against coverage, which shows what a model gains by leaving its least confident rows to a person."""

from collections.abc import Sequence
from typing import Any

import numpy as np

_POINTS = 20
_DIGITS = 6  # thresholds are rounded down to this many decimals, so that a printed one keeps exactly the same rows


def coverage_report(confidences: Sequence[float], right: np.ndarray, target_accuracy: float) -> dict[str, Any]:
    """Return the `coverage` curve, and the `threshold` that keeps the most rows at `target_accuracy` or better.

    Each point has a `min_confidence`, the share of rows that reach it (`coverage`), and their `accuracy`. The threshold
    is None if no point is accurate enough.
    """
    rounded = np.floor(np.array(confidences) * 10**_DIGITS) / 10**_DIGITS
    negated, groups, sizes = np.unique(-rounded, return_inverse=True, return_counts=True)
    kept = np.cumsum(sizes)
    accuracies = np.cumsum(np.bincount(groups, right)) / kept

    def point(at: int) -> dict[str, float]:
        return {
            "min_confidence": float(-negated[at]),
            "coverage": float(kept[at] / kept[-1]),
            "accuracy": float(accuracies[at]),
        }

    steps = np.unique(np.searchsorted(kept * _POINTS, np.arange(1, _POINTS + 1) * kept[-1]))
    enough = np.flatnonzero(accuracies >= target_accuracy)
    return {
        "coverage": list(map(point, steps.tolist())),
        "target_accuracy": target_accuracy,
        "threshold": point(int(enough[-1])) if len(enough) else None,
    }


def draw_coverage(axes: Any, report: dict[str, Any]) -> None:
    """Draw the result of `coverage_report` on Matplotlib axes."""
    points = sorted([*report["coverage"], *filter(None, [report["threshold"]])], key=lambda point: point["coverage"])
    axes.plot(*([point[key] for point in points] for key in ("coverage", "accuracy")), marker=".")
    axes.axhline(report["target_accuracy"], color="grey", linestyle=":")
    axes.set(xlabel="Share of rows answered", ylabel="Accuracy on those rows", xlim=(0, 1.02), box_aspect=1)
    if threshold := report["threshold"]:
        label = f"min_confidence {threshold['min_confidence']}"
        axes.plot(threshold["coverage"], threshold["accuracy"], "o", label=label)
        axes.legend()
