"""The compiled part of training, which takes several optimizer steps in one call."""

from collections.abc import Callable, Sequence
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
from jaxprompt.engine.training.optimizer import Optimizer
from jaxprompt.models import Params
from jaxprompt.prompts.packing import Batch

_ADAM = Optimizer()
_KEYS_PER_TERM = 2**20  # exceeds the number of steps, so that no two terms share a dropout key


class State(NamedTuple):
    """The trained parameters and the optimizer state."""

    trained: Params
    optimizer_states: list[optax.OptState]
    """The optimizer state of each stage."""


class Steps(NamedTuple):
    """The inputs of one step, or of several steps stacked. Rates are arrays, so changing them never recompiles."""

    number: Any
    rate_factors: Any
    """The fraction of the peak learning rate that each stage uses."""
    batches: tuple[tuple[Batch, Any], ...]
    """The batch and the targets for each term of the loss."""


@releasable
@partial(jax.jit, static_argnames=("stages", "placement", "optimizer"))
def initial_state(trained: Params, stages: int, placement: Placement, optimizer: Optimizer = _ADAM) -> State:
    """Start the optimizer for each stage. The weights are copied, because steps overwrite them in place."""
    states = [optimizer.transformation().init(trained) for _ in range(stages)]
    return placement.as_weights(jax.tree.map(jnp.copy, State(trained, states)))


@releasable
@partial(jax.jit, static_argnames=("network", "stages", "optimizer"), donate_argnames="state")
def training_steps(
    network: Network,
    stages: tuple[tuple[Loss, ...], ...],
    state: State,
    frozen: Params,
    peak_rates: Params,
    steps: Steps,
    count: Array,
    key_data: Array,
    optimizer: Optimizer = _ADAM,
) -> tuple[State, Array]:
    """Take the first `count` of `steps`, and return the new state and the `[steps, terms]` losses.

    A step's losses are NaN if any of its gradients was not finite. `key_data` is the dropout key as plain integers, so
    that every host can pass it.
    """
    placement, key, update = network.placement, jax.random.wrap_key_data(key_data), optimizer.transformation().update

    def total_loss(trained: Params, losses: Sequence[Loss], inputs: Sequence[tuple]) -> tuple[Array, Array]:
        values = [loss(network, frozen | trained, *arguments) for loss, arguments in zip(losses, inputs, strict=True)]
        return sum(values[:-1], values[-1]), jnp.stack(values)

    def take_step(at: Array, carry: tuple[State, Array]) -> tuple[State, Array]:
        (trained, old_states), reported = carry
        step = jax.tree.map(lambda stacked: stacked[at], steps)
        inputs = [
            (batch, targets, jax.random.fold_in(key, step.number + (len(step.batches) - nth) * _KEYS_PER_TERM))
            for nth, (batch, targets) in enumerate(step.batches, 1)
        ]
        states, terms, finite = [], [], jnp.array(True)
        for losses, factor, stage_state in zip(stages, step.rate_factors, old_states, strict=True):
            stage_loss = partial(total_loss, losses=losses, inputs=[inputs.pop(0) for _ in losses])
            (loss, values), gradients = jax.value_and_grad(stage_loss, has_aux=True)(trained)
            gradients = placement.as_weights(gradients)
            # Line searches and plateau schedules need `value`, `grad` and `value_fn`.
            updates, stage_state = update(
                gradients, stage_state, trained, value=loss, grad=gradients, value_fn=partial(_first, stage_loss)
            )
            trained = {name: array + (factor * peak_rates[name]) * updates[name] for name, array in trained.items()}
            states.append(stage_state)
            terms.append(values)
            finite &= jnp.isfinite(optax.tree.norm(gradients))
        reported = reported.at[at].set(jnp.where(finite, jnp.concatenate(terms), jnp.nan))
        return placement.as_weights(State(trained, states)), reported

    no_losses = jnp.zeros((len(steps.number), len(steps.batches)), jnp.float32)
    state, reported = lax.fori_loop(0, count, take_step, (state, no_losses))
    return placement.as_weights(state), placement.everywhere(reported)


def _first(function: Callable[[Params], tuple[Array, Array]], params: Params) -> Array:
    return function(params)[0]


@releasable
@partial(jax.jit, static_argnames=("network", "stages", "optimizer"), donate_argnames="state")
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
    optimizer: Optimizer = _ADAM,
) -> tuple[State, Array]:
    """Run `training_steps` for several trials at once.

    Every array except `shared` and `count` has a leading axis with one entry per trial.
    """

    def one_trial(
        state: State, frozen: Params, peak_rates: Params, steps: Steps, key_data: Array
    ) -> tuple[State, Array]:
        return training_steps(network, stages, state, shared | frozen, peak_rates, steps, count, key_data, optimizer)

    return jax.vmap(one_trial)(state, frozen, peak_rates, steps, key_data)
