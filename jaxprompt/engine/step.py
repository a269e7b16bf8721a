"""The compiled part of training: several optimiser steps in one call."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from jaxprompt.engine.network import Network
from jaxprompt.functional import verbalizer_loss
from jaxprompt.models import Params
from jaxprompt.models.config import AnyArray
from jaxprompt.prompts.packing import Batch

_MAX_GRADIENT_NORM = 1.0
_ADAM = optax.scale_by_adam()


class State(NamedTuple):
    trained: Params
    moments: optax.OptState


class Steps(NamedTuple):
    """The inputs of consecutive steps, stacked. Rates are arrays, so that a new one never recompiles."""

    number: AnyArray
    rate: AnyArray
    batch: Batch
    labels: AnyArray


@jax.jit
def initial_state(trained: Params) -> State:
    """The weights are copied, because steps overwrite them in place."""
    return State(jax.tree.map(jnp.copy, trained), _ADAM.init(trained))


@partial(jax.jit, static_argnames="network", donate_argnames="state")
def training_steps(
    network: Network, state: State, frozen: Params, steps: Steps, count: Array, key: Array
) -> tuple[State, Array]:
    """Take the first `count` of `steps`, and return their losses: NaN where a gradient was not finite."""

    def mean_loss(trained: Params, step: Steps) -> Array:
        real = jnp.asarray(step.batch.indices) >= 0
        logits = network.logits(frozen | trained, step.batch, jax.random.fold_in(key, step.number))
        return verbalizer_loss(logits, None, step.labels, where=real).sum() / real.sum()

    def take_step(at: Array, carry: tuple[State, Array]) -> tuple[State, Array]:
        (trained, moments), losses = carry
        step = jax.tree.map(lambda stacked: stacked[at], steps)
        loss, gradients = jax.value_and_grad(mean_loss)(trained, step)
        norm = optax.tree.norm(gradients)
        updates, moments = _ADAM.update(
            optax.tree.scale(_MAX_GRADIENT_NORM / jnp.maximum(norm, _MAX_GRADIENT_NORM), gradients), moments
        )
        trained = optax.tree.add_scale(trained, -step.rate, updates)
        return State(trained, moments), losses.at[at].set(jnp.where(jnp.isfinite(norm), loss, jnp.nan))

    return lax.fori_loop(0, count, take_step, (state, jnp.zeros(len(steps.rate), jnp.float32)))
