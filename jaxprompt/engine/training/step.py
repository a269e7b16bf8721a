"""The compiled part of training: several optimiser steps in one call."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from jaxprompt.engine.compilation import releasable
from jaxprompt.engine.network import Network
from jaxprompt.engine.placement import Placement
from jaxprompt.engine.training.objective import Loss
from jaxprompt.models import Params
from jaxprompt.prompts.packing import Batch

_MAX_GRADIENT_NORM = 1.0
_ADAM = optax.scale_by_adam()
_KEYS_PER_TERM = 2**20  # more than the most steps, so that no two terms share their dropout


class State(NamedTuple):
    trained: Params
    moments: list[optax.OptState]
    """One per stage."""


class Steps(NamedTuple):
    """The inputs of one step, or of consecutive steps stacked. Rates are arrays, so that they never recompile."""

    number: Any
    rate_factors: Any
    """One per stage."""
    batches: tuple[tuple[Batch, Any], ...]
    """Each term's batch and targets."""


@releasable
@partial(jax.jit, static_argnames=("stages", "placement"))
def initial_state(trained: Params, stages: int, placement: Placement) -> State:
    """The weights are copied, because steps overwrite them in place."""
    return placement.as_weights(State(jax.tree.map(jnp.copy, trained), [_ADAM.init(trained) for _ in range(stages)]))


@releasable
@partial(jax.jit, static_argnames=("network", "stages"), donate_argnames="state")
def training_steps(
    network: Network,
    stages: tuple[tuple[Loss, ...], ...],
    state: State,
    frozen: Params,
    peak_rates: Params,
    steps: Steps,
    count: Array,
    key_data: Array,
) -> tuple[State, Array]:
    """Take the first `count` of `steps`. Returns the last term's losses: NaN where any gradient was not finite.

    `key_data` is the dropout key as plain numbers, which every host can pass.
    """
    placement, key = network.placement, jax.random.wrap_key_data(key_data)

    def total_loss(trained: Params, losses: Sequence[Loss], inputs: Sequence[tuple]) -> tuple[Array, Array]:
        values = [loss(network, frozen | trained, *own) for loss, own in zip(losses, inputs, strict=True)]
        return sum(values[:-1], values[-1]), values[-1]

    def take_step(at: Array, carry: tuple[State, Array]) -> tuple[State, Array]:
        (trained, old_moments), reported = carry
        step = jax.tree.map(lambda stacked: stacked[at], steps)
        inputs = [
            (batch, targets, jax.random.fold_in(key, step.number + (len(step.batches) - nth) * _KEYS_PER_TERM))
            for nth, (batch, targets) in enumerate(step.batches, 1)
        ]
        moments, finite = [], jnp.array(True)
        for losses, factor, own_moments in zip(stages, step.rate_factors, old_moments, strict=True):
            gradients, loss = jax.grad(total_loss, has_aux=True)(trained, losses, [inputs.pop(0) for _ in losses])
            gradients = placement.as_weights(gradients)
            norm = optax.tree.norm(gradients)
            clipped = optax.tree.scale(_MAX_GRADIENT_NORM / jnp.maximum(norm, _MAX_GRADIENT_NORM), gradients)
            updates, own_moments = _ADAM.update(clipped, own_moments)
            trained = {name: array - (factor * peak_rates[name]) * updates[name] for name, array in trained.items()}
            moments.append(own_moments)
            finite &= jnp.isfinite(norm)
        return placement.as_weights(State(trained, moments)), reported.at[at].set(jnp.where(finite, loss, jnp.nan))

    state, reported = lax.fori_loop(0, count, take_step, (state, jnp.zeros(len(steps.number), jnp.float32)))
    return placement.as_weights(state), placement.everywhere(reported)


@releasable
@partial(jax.jit, static_argnames=("network", "stages"), donate_argnames="state")
def batched_training_steps(
    network: Network,
    stages: tuple[tuple[Loss, ...], ...],
    state: State,
    shared: Params,
    frozen: Params,
    peak_rates: Params,
    steps: Steps,
    count: Array,
    key_data: Array,
) -> tuple[State, Array]:
    """`training_steps` for several trials. Every array but `shared` and `count` has them on its first axis."""

    def one_trial(
        state: State, frozen: Params, peak_rates: Params, steps: Steps, key_data: Array
    ) -> tuple[State, Array]:
        return training_steps(network, stages, state, shared | frozen, peak_rates, steps, count, key_data)

    return jax.vmap(one_trial)(state, frozen, peak_rates, steps, key_data)
