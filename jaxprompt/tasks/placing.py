"""From the options to the devices and the precision that a scorer runs with."""

import jax

from jaxprompt.engine import hardware
from jaxprompt.engine.footprint import footprint
from jaxprompt.engine.placement import Placement
from jaxprompt.engine.recipe import Layers
from jaxprompt.errors import JaxpromptError
from jaxprompt.methods.learner import Learner
from jaxprompt.methods.scorer import Scorer
from jaxprompt.models.config import PredictionPrecision
from jaxprompt.tasks.options import Options, check_options

_STATE_SHARE = 0.6  # of a device's memory; batches need the rest


def choose_precision(options: Options) -> PredictionPrecision:
    check_options(options)
    return hardware.fastest_precision() if options.precision == "auto" else options.precision


def choose_devices(options: Options) -> tuple[int, ...]:
    check_options(options)
    if options.devices == "all":
        return tuple(device.id for device in jax.devices())
    local = hardware.local_devices()
    if (options.devices or 0) > len(local):
        raise JaxpromptError(
            f"devices={options.devices}, but JAX finds {len(local)} on this host ({local[0].device_kind}). "
            "Ask for fewer, or leave it out."
        )
    return tuple(device.id for device in local[: options.devices])


def choose_placement(options: Options, learner: Learner, layers: Layers = 0) -> Placement:
    """`layers` are those about to be trained."""
    ids, sharded = choose_devices(options), options.shard
    if sharded is None:
        stages, limit = 2 if learner.task.method.filling("second loss") else 1, hardware.device_bytes()
        sharded = limit is not None and footprint(learner.network, layers, stages).total() > _STATE_SHARE * limit
    return Placement(ids, sharded and len(ids) > 1)


def place(options: Options, scorer: Scorer, layers: Layers = 0) -> None:
    """Give every member that runs here the devices and the precision that the options ask for."""
    if learners := [member for member in scorer.members if isinstance(member, Learner)]:
        scorer.placement = choose_placement(options, learners[0], layers)
        for learner in learners:
            learner.placement, learner.precision = scorer.placement, choose_precision(options)
