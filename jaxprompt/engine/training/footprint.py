"""Estimating, from shapes alone, how much device memory a training run needs."""

import math
from typing import NamedTuple

from jaxprompt.engine import hardware
from jaxprompt.engine.network import Network
from jaxprompt.engine.training.batch_plan import Layout
from jaxprompt.engine.training.recipe import Layers
from jaxprompt.engine.training.trained_params import tuned_names
from jaxprompt.models import Config
from jaxprompt.models.transformer import VOCABULARY_TABLES, parameter_shapes

USABLE_MEMORY = 0.7  # the estimate is rough
_MOST_TOGETHER = 32


class Footprint(NamedTuple):
    """An estimate of device memory use, in bytes."""

    shared: int
    """The size of the backbone, which trials that are batched together share."""
    each: int
    """The memory that each trial adds."""

    def total(self, trials: int = 1) -> int:
        return self.shared + trials * self.each

    def room(self) -> int:
        """Return how many trials to run at once on a device. On a CPU it is 1, since one trial keeps a CPU busy."""
        if (limit := hardware.device_bytes()) is None:
            return 1
        return int(min(max((USABLE_MEMORY * limit - self.shared) // max(self.each, 1), 1), _MOST_TOGETHER))


def footprint(network: Network, layers: Layers, stages: int, layout: Layout | None = None) -> Footprint:
    """Estimate the memory that training needs. Without a `layout`, activations are not counted."""
    config = network.config
    sizes = {name: math.prod(shape) for name, shape in parameter_shapes(config).items()}
    backbone, table = sum(sizes.values()), 0
    if layout and layout.shortcut == "active rows":
        sizes |= {
            name: sizes[name] // config.vocabulary * layout.table_rows for name in VOCABULARY_TABLES if name in sizes
        }
    elif layout:
        table = 2 * layout.table_rows * config.width  # the trial's table, and its copy in the stacked trials
    trained = sum(sizes[name] for name in tuned_names(network, sizes, layers))
    through = config.depth if layers == "all" or any(plugin.changes_input for plugin in network.plugins) else layers
    kept = sum(rows * length * _kept_per_token(config, length) for rows, length, *_ in layout.shapes) if layout else 0
    # Each trained weight needs its value, its gradient, its best value so far, and two Adam moments per stage.
    return Footprint(4 * backbone, 4 * (trained * (3 + 2 * stages) + table + through * kept))


def _kept_per_token(config: Config, row_length: int) -> int:
    """Return the number of activations per token that one layer keeps for the backward pass."""
    return 10 * config.width + 3 * config.mlp_width + 3 * config.heads * row_length
