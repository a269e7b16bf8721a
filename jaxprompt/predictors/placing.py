"""From the options to the devices and the precision that a scorer runs with."""

import jax

from jaxprompt.engine import hardware
from jaxprompt.engine.placement import Placement
from jaxprompt.engine.training.footprint import footprint
from jaxprompt.engine.training.recipe import Layers
from jaxprompt.errors import JaxpromptError
from jaxprompt.models.config import PredictionPrecision
from jaxprompt.options import Options, check_options
from jaxprompt.predictors.base import Predictor
from jaxprompt.predictors.prompt_model import PromptModel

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


def choose_placement(options: Options, model: PromptModel, layers: Layers = 0) -> Placement:
    """`layers` are those about to be trained."""
    ids, sharded = choose_devices(options), options.shard
    if sharded is None:
        stages, limit = 2 if model.task.method.filling("second loss") else 1, hardware.device_bytes()
        sharded = limit is not None and footprint(model.network, layers, stages).total() > _STATE_SHARE * limit
    return Placement(ids, sharded and len(ids) > 1)


def place(options: Options, predictor: Predictor, layers: Layers = 0) -> None:
    """Give every member that runs here the devices and the precision that the options ask for."""
    if models := [member for member in predictor.members if isinstance(member, PromptModel)]:
        predictor.placement = choose_placement(options, models[0], layers)
        for model in models:
            model.placement, model.precision = predictor.placement, choose_precision(options)
