"""Choosing a predictor's devices and precision from the options."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import jax

from jaxprompt.engine import hardware
from jaxprompt.engine.network import Network
from jaxprompt.engine.placement import Placement
from jaxprompt.engine.training.footprint import footprint
from jaxprompt.engine.training.recipe import Layers
from jaxprompt.errors import JaxpromptError
from jaxprompt.models.config import PredictionPrecision
from jaxprompt.options import Options, check_options

_ASSIGNED: ContextVar[Placement | None] = ContextVar("placement", default=None)
_STATE_SHARE = 0.6  # the fraction of a device's memory for the training state; batches need the rest


def choose_precision(options: Options) -> PredictionPrecision:
    """Return the precision for prediction. "auto" means the fastest one on this hardware."""
    check_options(options)
    return hardware.fastest_precision() if options.precision == "auto" else options.precision


def choose_devices(options: Options) -> tuple[int, ...]:
    """Return the ids of the devices that the `devices` option asks for."""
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


def choose_placement(options: Options, network: Network, stages: int, layers: Layers) -> Placement:
    """Choose the devices, and whether to shard, for training `layers` with that many optimizer stages."""
    if assigned := _ASSIGNED.get():
        return assigned
    ids, sharded = choose_devices(options), options.shard
    if sharded is None:
        limit = hardware.device_bytes()
        sharded = limit is not None and footprint(network, layers, stages).total() > _STATE_SHARE * limit
    return Placement(ids, sharded and len(ids) > 1)


@contextmanager
def confined_to(placement: Placement) -> Iterator[None]:
    """Put every model that this thread builds on `placement`. A sweep gives each trial its own device in this way."""
    token = _ASSIGNED.set(placement)
    try:
        # Small operations would otherwise queue behind another thread's steps, on the first device.
        with jax.default_device(placement.mesh.devices[0]):
            yield
    finally:
        _ASSIGNED.reset(token)
