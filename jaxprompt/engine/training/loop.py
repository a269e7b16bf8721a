"""The training loop. It runs one trial, or several at once under `vmap`."""

import math
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxprompt.engine.compilation import engine_settings
from jaxprompt.engine.network import WORD_IDS, Network
from jaxprompt.engine.training.batch_plan import Layout, Metric, plan_batches, plan_layout
from jaxprompt.engine.training.history import History
from jaxprompt.engine.training.objective import Labelled, Objective
from jaxprompt.engine.training.recipe import Recipe, Shortcuts
from jaxprompt.engine.training.run import Outcome, Run, Trial
from jaxprompt.engine.training.shortcuts import StateCache
from jaxprompt.engine.training.step import State, Steps, batched_training_steps, training_steps
from jaxprompt.engine.training.trained_params import tuned_names
from jaxprompt.errors import TrainingDiverged
from jaxprompt.models import Params
from jaxprompt.models.transformer import VOCABULARY_TABLES, parameter_shapes

_MOST_STEPS_PER_CALL = 32
_SECONDS_PER_CALL = 5.0  # short calls reallocate working memory more often, and long calls delay progress reports


def train(
    network: Network,
    params: Params,
    objective: Objective,
    recipe: Recipe,
    seed: int,
    dev: Labelled | None = None,
    shortcuts: Shortcuts = Shortcuts(),  # noqa: B008 (it is frozen)
    progress: Callable[[History], object] = lambda history: None,
    metric: Metric | None = None,
) -> Outcome:
    """Train the layers that the recipe selects, and the parameters that the objective adds."""
    if not objective.added and not tuned_names(network, params, recipe.train_layers):
        return Outcome({}, History())
    plan = plan_batches(objective, recipe, seed, dev)
    layout = plan_layout(network, [plan], recipe, len(params.get(WORD_IDS, ())), shortcuts)
    trial = Trial(params, objective, recipe, plan, metric)
    (outcome,) = train_together(network, [trial], layout, progress=progress)
    if isinstance(outcome, TrainingDiverged):
        raise outcome
    return outcome


@engine_settings()
def train_together(
    network: Network,
    trials: Sequence[Trial],
    layout: Layout,
    *,
    width: int = 1,
    states: StateCache | None = None,
    checkpoint_seconds: float = math.inf,
    progress: Callable[[History], object] = lambda history: None,
) -> list[Outcome | TrainingDiverged]:
    """Train trials that differ only in their data, seeds and learning rates. Each gets the result it would get alone.

    If there are fewer than `width` trials, they are padded to that number, so that every group of trials shares one
    compilation.
    """
    if not trials[0].peak_rates(network):
        return [Outcome({}, History()) for _ in trials]
    states = states or StateCache()
    runs = [Run(network, trial, layout, states) for trial in trials]
    width = max(width, len(runs))
    team = _Alone(runs) if width == 1 else _Batched(runs, width, layout)
    pace, saved = 1, time.monotonic()
    while going := [(at, run) for at, run in enumerate(runs) if not run.ended]:
        count, began = min(pace, *(run.steps_to_check for _, run in going)), time.perf_counter()
        losses = team.advance(count)
        if network.placement.spans_hosts:  # all hosts must make the same calls, so timings cannot be used
            pace = _MOST_STEPS_PER_CALL
        else:
            pace = int(np.clip(_SECONDS_PER_CALL * count / (time.perf_counter() - began), 1, _MOST_STEPS_PER_CALL))
        for at, run in going:
            run.record(losses[at], partial(team.trained, at))
        is_due = time.monotonic() - saved >= checkpoint_seconds
        for at, run in enumerate(runs) if is_due else going:
            checkpoints = run.trial.checkpoints
            if checkpoints and not run.error and (is_due or (checkpoints.at_checks and run.is_at_check)):
                run.save(team.state_of(at))
        saved = time.monotonic() if is_due else saved
        for _, run in going:
            progress(run.history)
    return [run.outcome() for run in runs]


class _Alone:
    """Holds the weights and optimizer state of a single trial, and calls the compiled training steps."""

    def __init__(self, runs: list[Run]) -> None:
        self.runs = runs
        self.network = runs[0].network
        self.stages = tuple(tuple(term.loss for term in stage.terms) for stage in runs[0].trial.objective.stages)
        self.optimizer = runs[0].recipe.optimizer
        self.state = self._start()

    def _start(self) -> State:
        return self.runs[0].start()

    def advance(self, count: int) -> np.ndarray:
        """Take `count` optimizer steps, and return their `[trials, steps, terms]` losses."""
        batches = count * self.optimizer.accumulation
        starts = range(0, batches, _MOST_STEPS_PER_CALL)
        sizes = [min(_MOST_STEPS_PER_CALL, batches - start) for start in starts]
        losses = np.concatenate([self._call(*call)[:, : call[1]] for call in zip(starts, sizes, strict=True)], axis=1)
        return losses.reshape(len(losses), count, self.optimizer.accumulation, -1).mean(axis=2)

    def _call(self, skipped: int, count: int) -> np.ndarray:
        (run,) = self.runs
        steps = _stack_steps(run.next_batches(skipped, count))
        self.state, losses = training_steps(
            self.network, self.stages, self.state, run.frozen, run.peaks, steps, count, run.key, self.optimizer
        )
        return np.asarray(losses)[None]

    def state_of(self, at: int) -> State:
        return self.state

    def trained(self, at: int) -> Params:
        return self.state.trained


class _Batched(_Alone):
    """Trains several trials under `vmap`. They share the frozen backbone weights, and all other arrays are stacked."""

    def __init__(self, runs: list[Run], width: int, layout: Layout) -> None:
        self.width = width
        super().__init__(runs)
        cut = VOCABULARY_TABLES if layout.shortcut == "active rows" else ()
        backbone = parameter_shapes(self.network.config).keys() - cut
        self.shared = {name: array for name, array in runs[0].frozen.items() if name in backbone}

    def _start(self) -> State:
        state = _repeat(self.runs[0].start(), self.width)
        for at, run in enumerate(self.runs[1:], 1):
            state = _set_lane(state, at, run.start())
        return state

    def _call(self, skipped: int, count: int) -> np.ndarray:
        unshared = [{name: array for name, array in run.frozen.items() if name not in self.shared} for run in self.runs]
        inputs = [(run.peaks, _stack_steps(run.next_batches(skipped, count)), run.key) for run in self.runs]
        peaks, steps, keys = _stack(inputs, self.width, np.stack)
        self.state, losses = batched_training_steps(
            self.network,
            self.stages,
            self.state,
            self.shared,
            _stack(unshared, self.width, jnp.stack),
            peaks,
            steps,
            count,
            keys,
            self.optimizer,
        )
        return np.asarray(losses)

    def state_of(self, at: int) -> State:
        return _lane(self.state, at)

    def trained(self, at: int) -> Params:
        return _lane(self.state.trained, at)


def _stack(trees: list[Any], size: int, stack: Callable[..., Any]) -> Any:
    """Stack the pytrees along a new first axis, padded to `size` with copies of the first."""
    return jax.tree.map(lambda *parts: stack(parts), *trees, *trees[:1] * (size - len(trees)))


def _stack_steps(steps: list[Steps]) -> Steps:
    return _stack(steps, _MOST_STEPS_PER_CALL, np.stack)


@jax.jit
def _lane(tree: Any, at: int) -> Any:
    return jax.tree.map(lambda stacked: stacked[at], tree)


@partial(jax.jit, static_argnames="width")
def _repeat(state: State, width: int) -> State:
    return jax.tree.map(lambda array: jnp.repeat(array[None], width, axis=0), state)


@partial(jax.jit, donate_argnames="stacked")
def _set_lane(stacked: State, at: int, state: State) -> State:
    return jax.tree.map(lambda lanes, array: lanes.at[at].set(array), stacked, state)
