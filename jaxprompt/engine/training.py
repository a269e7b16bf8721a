"""The one training loop."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np

from jaxprompt.engine.batching import StepPacker, draw_batches
from jaxprompt.engine.network import Network
from jaxprompt.engine.objective import Labelled, Objective, Visit
from jaxprompt.engine.prediction import predict
from jaxprompt.engine.recipe import Recipe, Shortcuts
from jaxprompt.engine.shortcuts import shrink
from jaxprompt.engine.step import Steps, initial_state, training_steps
from jaxprompt.errors import TrainingDiverged
from jaxprompt.functional import verbalizer_loss
from jaxprompt.models import Params
from jaxprompt.models.encoder import VOCABULARY_TABLES

ROWS_SUFFIX = ".rows"
"""Beside a vocabulary table that holds only the trained rows, the entry that lists them."""

_MOST_STEPS_PER_CALL = 32
_SECONDS_PER_CALL = 5.0  # each call maps its working memory afresh, and progress waits for it


@dataclass
class History:
    losses: list[float] = field(default_factory=list)
    dev_accuracy: dict[int, float] = field(default_factory=dict)
    """By step."""
    kept_step: int = 0


def train(
    network: Network,
    params: Params,
    objective: Objective,
    recipe: Recipe,
    seed: int,
    dev: Labelled | None = None,
    shortcuts: Shortcuts = Shortcuts(),  # noqa: B008 (it is frozen)
    progress: Callable[[History], object] = lambda history: None,
) -> tuple[Params, History]:
    """Train the recipe's layers and the objective's added parameters. Returns what changed: see `apply_changes`."""
    peaks, history = _peak_rates(network, params, objective, recipe), History()
    if not peaks:
        return {}, history
    stages, refresh = objective.stages, objective.refresh
    order = draw_batches(objective.examples, recipe, seed)
    drawn = [
        term.draw([Visit(step, at) for step, chosen in enumerate(order) for at in chosen]) for term in objective.terms
    ]
    groups = [dev.examples if dev else [], refresh.examples if refresh else [], *(part.examples for part in drawn)]
    network, params, renumbered, rows = shrink(network, params, groups, recipe, shortcuts)
    dev_examples, refresh_examples, *visited = renumbered
    packers = [
        StepPacker(order, examples, part.labels, shortcuts.pack) for examples, part in zip(visited, drawn, strict=True)
    ]

    frozen = {name: array for name, array in params.items() if name not in peaks}
    state = initial_state({name: params[name] for name in peaks}, len(stages))
    losses_by_stage = tuple(tuple(term.loss for term in stage.terms) for stage in stages)
    factors = np.stack([stage.rate_factor * recipe.schedule(stage.decay) for stage in stages], axis=1)
    key, best, best_score = jax.random.key(seed), None, None
    epoch = -(-len(objective.examples) // recipe.batch_size)

    def refreshed() -> Params:
        if refresh is None:
            return frozen
        return frozen | {
            refresh.name: jnp.asarray(predict(network, frozen | state.trained, refresh_examples, refresh.output))
        }

    frozen = refreshed()
    for span in _spans(recipe):
        steps = _stack([Steps(n, factors[n], tuple(packer.pack(n) for packer in packers)) for n in span])
        state, losses = training_steps(network, losses_by_stage, state, frozen, peaks, steps, len(span), key)
        history.losses += np.asarray(losses)[: len(span)].tolist()
        for step in span:
            _require_finite(history.losses[step], step + 1)
        last = span.stop == recipe.steps
        at_check = last or span.stop % recipe.check_every == 0
        if at_check and (dev or not last):
            frozen = refreshed()
        if at_check and dev:
            accuracy, loss = _score(predict(network, frozen | state.trained, dev_examples), dev.labels)
            _require_finite(loss, span.stop)
            history.dev_accuracy[span.stop] = accuracy
            score = (accuracy, -loss if recipe.dev_loss_breaks_ties else 0.0)
            if best_score is None or score > best_score:
                best = None  # frees the old copy before the new one is made
                best, best_score, history.kept_step = _copy(state.trained), score, span.stop
        progress(history)
        window = max(recipe.check_every, epoch)
        if at_check and span.stop >= window and np.mean(history.losses[-window:]) < recipe.flat_loss:
            break

    if best is None:
        best, history.kept_step = state.trained, len(history.losses)
        _require_finite(predict(network, frozen | best, visited[-1][:1]), span.stop)  # no loss has seen the last step
    return (best if rows is None else _with_rows(best, rows)), history


def apply_changes(params: Params, changes: Params) -> Params:
    """The backbone's `params` with the result of `train` written over them."""
    merged = params | {name: array for name, array in changes.items() if not name.endswith(ROWS_SUFFIX)}
    for name in VOCABULARY_TABLES:
        if name + ROWS_SUFFIX in changes:
            merged[name] = params[name].at[changes[name + ROWS_SUFFIX]].set(changes[name])
    return merged


def _with_rows(trained: Params, rows: np.ndarray) -> Params:
    changes = dict(trained)
    for name in trained.keys() & VOCABULARY_TABLES:
        changes[name], changes[name + ROWS_SUFFIX] = trained[name][: len(rows)], jnp.asarray(rows, jnp.int32)
    return changes


def _peak_rates(network: Network, params: Params, objective: Objective, recipe: Recipe) -> dict[str, np.float32]:
    """The learning rate of each parameter that is trained."""

    def is_tuned(name: str) -> bool:
        group, _, rest = name.partition(".")
        if group == "mlm" and not network.head.uses_mlm:
            return False
        if recipe.train_layers == "all":
            return group in ("embeddings", "layers", "mlm")
        if group == "layers":
            return int(rest.partition(".")[0]) >= network.config.depth - recipe.train_layers
        return group == "mlm" and name not in VOCABULARY_TABLES and recipe.train_layers > 0

    rates = {**dict.fromkeys(filter(is_tuned, params), recipe.learning_rate), **objective.added}
    return {name: np.float32(rate) for name, rate in rates.items()}


def _spans(recipe: Recipe) -> Iterator[range]:
    """The steps of each call: as many as take a few seconds, and never past a check."""
    start, count = 0, 1
    while start < recipe.steps:
        next_check = (start // recipe.check_every + 1) * recipe.check_every
        span = range(start, min(start + count, next_check, recipe.steps))
        began = time.perf_counter()
        yield span
        per_step = (time.perf_counter() - began) / len(span)
        start, count = span.stop, int(np.clip(_SECONDS_PER_CALL / per_step, 1, _MOST_STEPS_PER_CALL))


def _stack(steps: list[Steps]) -> Steps:
    return jax.tree.map(lambda *parts: np.stack(parts), *steps, *steps[:1] * (_MOST_STEPS_PER_CALL - len(steps)))


def _require_finite(values: float | np.ndarray, step: int) -> None:
    if not np.isfinite(values).all():
        raise TrainingDiverged(
            f"The loss stopped being finite at step {step}, so no model was kept. Lower the learning rate."
        )


def _score(logits: np.ndarray, labels: np.ndarray) -> tuple[float, float]:
    logits = logits.reshape(-1, len(labels), logits.shape[-1]).mean(axis=0)  # the dev set may come in several draws
    return float(np.mean(logits.argmax(axis=1) == labels)), float(_losses(logits, None, labels).mean())


_losses = jax.jit(verbalizer_loss)
_copy = jax.jit(lambda tree: jax.tree.map(jnp.copy, tree))
