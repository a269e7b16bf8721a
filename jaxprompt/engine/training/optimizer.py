"""The optimizer for training, which is either the name of an optax optimizer or a user's optax transformation."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax

_MAX_GRADIENT_NORM = 1.0
_BY_NAME: dict[str, Callable[..., optax.GradientTransformation]] = {
    "adam": optax.adam,
    "adamw": optax.adam,  # weight decay is added below, in the same way for every name
    "sgd": partial(optax.sgd, momentum=0.9),
    "lion": partial(optax.lion, weight_decay=0.0),
    "rmsprop": optax.rmsprop,
    "adagrad": optax.adagrad,
    "adafactor": partial(optax.adafactor, multiply_by_parameter_scale=False),
}


@dataclass(frozen=True)
class Optimizer:
    """The settings that decide how gradients become updates. Each distinct value compiles its own training step."""

    rule: str | optax.GradientTransformation = "adam"
    weight_decay: float = 0.0
    """The strength of decoupled weight decay, as in AdamW. Biases and norms are not decayed."""
    accumulation: int = 1
    """The number of batches whose gradients are averaged for one update."""

    @property
    def is_custom(self) -> bool:
        """Whether the rule is a user's transformation, which then sets the learning rate, schedule and clipping."""
        return not isinstance(self.rule, str)

    @property
    def leaves_unused_rows(self) -> bool:
        """Whether embedding rows that get no gradient neither change nor affect the other rows."""
        return not (self.is_custom or self.weight_decay or self.rule == "adafactor")

    def transformation(self) -> optax.GradientTransformationExtraArgs:
        """Build the transformation. A named rule has a learning rate of 1, and the training step scales its updates."""
        rule: Any = self.rule
        if isinstance(rule, str):
            decay = [optax.add_decayed_weights(-self.weight_decay, _matrices)] if self.weight_decay else []
            rule = optax.chain(optax.stateless(_clipped), _BY_NAME[rule](1.0), *decay)
        rule = optax.with_extra_args_support(rule)
        if self.accumulation == 1:
            return rule
        accumulating: Any = optax.MultiSteps(rule, self.accumulation)
        return optax.GradientTransformationExtraArgs(accumulating.init, accumulating.update)


def _clipped(gradients: optax.Updates, params: optax.Params | None) -> optax.Updates:
    return optax.tree.scale(_MAX_GRADIENT_NORM / jnp.maximum(optax.tree.norm(gradients), _MAX_GRADIENT_NORM), gradients)


def _matrices(params: optax.Params) -> Any:
    return jax.tree.map(lambda array: array.ndim > 1, params)
