"""The weight that each kind of probe has before any row is seen.

With a few rows for each class, cross-validation alone weighs the probes badly. These weights were learned across
many tasks by `experiments/unfamiliar/design.py`, and cross-validation moves away from them as the rows allow.
"""

from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np
from scipy.special import log_softmax

from jaxprompt.strategies.auto.probes import Probe, Targets

LOG_FACTORS = {
    "embedding": 0.68,
    "answer state": 0.22,
    "mean states": -0.3,
    "character n-grams": 0.27,
    "label words": -0.64,
    "label words, for each doubling of the rows a class": -0.22,
    "label words, for each doubling of the classes": -0.2,
    "later encoder": -0.94,
}
"""A probe's weight is the product of the exponentials of these numbers, for the traits that the probe has."""
# Too few of those tasks have long texts, and none has pairs, so these two factors are set and not learned.
EDGE, INSTRUCTED_ANSWER = -1.0, 1.0
TOTAL = 2.5
ZERO_SHOT = {"zero-shot answer": 0.5, "zero-shot similarity": 10.0}
"""The total weight of each kind of zero-shot probe when there are no rows."""
ROWS_AT_HALF_WEIGHT, ROWS_A_CLASS_AT_HALF_WEIGHT = 8.0, 0.25
"""The zero-shot probes lose half of their weight at the first number of rows, plus the second for each class."""
_FEW_CLASSES = 12
# These are standard deviations of the logarithms of the weights: of each alone, of those that read one part of a long
# text, and of all together.
_PROBE_SPREAD, _PART_SPREAD, _SHARED_SPREAD = 0.9, 1.5, 1.0


class Prior(NamedTuple):
    """A Gaussian distribution over the logarithms of the probes' weights."""

    mean: np.ndarray
    covariance: np.ndarray


def traits(probes: Sequence[Probe], targets: Targets) -> list[dict[str, float]]:
    """Return how much each probe has of each trait in `LOG_FACTORS`."""
    rows, classes = targets.matrix.shape
    slopes = {
        "label words, for each doubling of the rows a class": float(np.log2(np.clip(rows / classes, 1, 64) / 8)),
        "label words, for each doubling of the classes": float(np.log2(classes / 4)),
    }
    return [dict.fromkeys(probe.traits, 1.0) | (slopes if "label words" in probe.traits else {}) for probe in probes]


def prior_over_weights(probes: Sequence[Probe], targets: Targets, rows: float) -> Prior:
    """Return the prior for these probes, when there are `rows` real rows.

    The weights of the probes that need rows have the same total for any set of probes. If there are also zero-shot
    probes, the weight moves from those to the others as the rows increase.
    """
    factors = LOG_FACTORS | {"opening": EDGE, "ending": EDGE, "instructed answer": INSTRUCTED_ANSWER}
    fitted, mean = np.array([probe.needs_rows for probe in probes]), np.zeros(len(probes))
    if fitted.any():
        each = traits(list(compress(probes, fitted)), targets)
        logs = [sum(factors[name] * size for name, size in found.items()) for found in each]
        mean[fitted] = log_softmax(np.array(logs, float)) + np.log(TOTAL)
    if not fitted.all():
        kinds, classes = [probe.name for probe in compress(probes, ~fitted)], targets.matrix.shape[1]
        half_way = ROWS_AT_HALF_WEIGHT + ROWS_A_CLASS_AT_HALF_WEIGHT * classes
        mean[fitted] += np.log(max(rows, 1e-3) / (rows + half_way))
        mean[~fitted] = np.log([ZERO_SHOT[kind] / kinds.count(kind) * half_way / (rows + half_way) for kind in kinds])
        mean += np.log(np.clip(classes / _FEW_CLASSES, 1, 16)) / 2  # with more rivals, a class needs a larger lead
    edges = np.array([[edge in probe.traits for edge in ("opening", "ending")] for probe in probes], float)
    covariance = _PROBE_SPREAD**2 * np.eye(len(probes)) + _PART_SPREAD**2 * edges @ edges.T + _SHARED_SPREAD**2
    return Prior(mean, covariance)
