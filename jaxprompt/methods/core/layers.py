"""Helpers that keep a component's small linear layers in the flat dictionary of parameters."""

from collections.abc import Mapping

from numpy.random import Generator

from jaxprompt.functional.prompt_encoders import Layer
from jaxprompt.models import Params


def new_layers(group: str, shapes: Mapping[str, tuple[int, int]], random: Generator) -> Params:
    """Return a weight and a bias for each `(outputs, inputs)` in `shapes`, uniform within `1 / sqrt(inputs)` of 0."""
    return {
        f"{group}.{name}.{part}": random.uniform(-1, 1, shape) * inputs**-0.5
        for name, (outputs, inputs) in shapes.items()
        for part, shape in (("weight", (outputs, inputs)), ("bias", (outputs,)))
    }


def layer(params: Params, group: str, name: str) -> Layer:
    """Return the weight and the bias of a layer that `new_layers` made."""
    return params[f"{group}.{name}.weight"], params[f"{group}.{name}.bias"]


def without(group: str, params: Params) -> Params:
    """Return `params` without the entries of `group`."""
    return {name: array for name, array in params.items() if not name.startswith(f"{group}.")}
