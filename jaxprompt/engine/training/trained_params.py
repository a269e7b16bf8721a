"""Choosing the parameters to train, and merging the trained parameters back into the backbone."""

from collections.abc import Iterable

import numpy as np

from jaxprompt.engine.network import Network
from jaxprompt.engine.training.recipe import Layers
from jaxprompt.models import Params
from jaxprompt.models.transformer import BACKBONE_GROUPS, VOCABULARY_TABLES

ROWS_SUFFIX = ".rows"
"""If a vocabulary table holds only its trained rows, their token ids are stored under its name plus this suffix."""


def tuned_names(network: Network, names: Iterable[str], layers: Layers) -> list[str]:
    """Return the backbone parameters among `names` that are trained when `layers` is the recipe's `train_layers`."""

    def is_tuned(name: str) -> bool:
        group, _, rest = name.partition(".")
        if group == "mlm" and not network.head.uses_mlm:
            return False
        if layers == "all":
            return group in BACKBONE_GROUPS
        if group == "layers":
            return int(rest.partition(".")[0]) >= network.config.depth - layers
        return group == "mlm" and name not in VOCABULARY_TABLES and layers > 0

    return list(filter(is_tuned, names))


def with_rows(trained: Params, rows: np.ndarray) -> Params:
    """Return the trained parameters of a run whose vocabulary was cut down to `rows`, with those token ids recorded."""
    trained_params = dict(trained)
    for name in filter(trained.__contains__, VOCABULARY_TABLES):
        trained_params[name], trained_params[name + ROWS_SUFFIX] = trained[name][: len(rows)], rows.astype(np.int32)
    return trained_params


def with_trained_params(params: Params, trained_params: Params) -> Params:
    """Return the backbone's `params` with the trained parameters written over them."""
    merged = params | {name: array for name, array in trained_params.items() if not name.endswith(ROWS_SUFFIX)}
    for name in VOCABULARY_TABLES:
        if name + ROWS_SUFFIX in trained_params:
            merged[name] = params[name].at[trained_params[name + ROWS_SUFFIX]].set(trained_params[name])
    return merged


def followed_by(params: Params, earlier: Params, later: Params) -> Params:
    """Merge the trained parameters of two consecutive runs that trained the same layers.

    The runs may have trained different rows of a vocabulary table.
    """
    trained_params, tables = dict(later), with_trained_params(with_trained_params(params, earlier), later)
    for name in VOCABULARY_TABLES:
        if name + ROWS_SUFFIX in later:
            rows = np.union1d(earlier[name + ROWS_SUFFIX], later[name + ROWS_SUFFIX])
            trained_params[name], trained_params[name + ROWS_SUFFIX] = tables[name][rows], rows
    return trained_params
