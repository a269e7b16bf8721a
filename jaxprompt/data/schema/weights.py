"""Reading the weight of each row, from an array or from a column."""

import math
from typing import Any

import numpy as np

from jaxprompt.data.schema.dataset import Dataset
from jaxprompt.errors import JaxpromptError, suggest


def sample_weights(data: Dataset, given: Any) -> np.ndarray:
    """Return the weight of each labelled row. `given` is a column's name, or one number for each row of the table."""
    if isinstance(given, str):
        names = [str(name).strip().casefold() for name in data.table.columns]
        if given.strip().casefold() not in names:
            raise JaxpromptError(f"{data.table.name} has no column {given!r}. {suggest(given, data.table.columns)}")
        column = names.index(given.strip().casefold())
        values = {item.number: item.cells[column] for item in data}
    else:
        numbers, weights = [row.number for row in data.table.records()], np.ravel(given).tolist()
        if len(weights) != len(numbers):
            raise JaxpromptError(f"sample_weight has {len(weights):,} weights, and there are {len(numbers):,} rows.")
        values = dict(zip(numbers, weights, strict=True))
    return np.array([_weight(data, item.number, values[item.number]) for item in data])


def _weight(data: Dataset, number: int, value: Any) -> float:
    try:
        weight = float(value)
    except (TypeError, ValueError):
        weight = math.nan
    if not 0 <= weight < math.inf:
        raise data.table.fault(number, f"the weight must be a number of at least 0, such as 2 or 0.5, not {value!r}.")
    return weight
