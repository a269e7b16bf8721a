"""The one training loop."""

import time
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxprompt.engine import shortcuts as shrink
from jaxprompt.engine.batching import StepPacker, draw_batches
from jaxprompt.engine.network import WORD_IDS, Network
from jaxprompt.engine.prediction import predict
from jaxprompt.engine.recipe import Recipe, Shortcuts
from jaxprompt.engine.step import Steps, initial_state, training_steps
from jaxprompt.errors import TrainingDiverged
from jaxprompt.functional import verbalizer_loss
from jaxprompt.models import Params
from jaxprompt.models.encoder import VOCABULARY_TABLES
from jaxprompt.prompts.encoding import Example

ROWS_SUFFIX = ".rows"
"""Beside a vocabulary table that holds only the trained rows, the entry that lists them."""

_MOST_STEPS_PER_CALL = 32
_SECONDS_PER_CALL = 3.0  # the longest that progress and Ctrl-C should wait


class Labelled(NamedTuple):
    examples: Sequence[Example]
    labels: np.ndarray


@dataclass
class History:
    losses: list[float] = field(default_factory=list)
    dev_accuracy: dict[int, float] = field(default_factory=dict)
    """By step."""
    kept_step: int = 0


def train(
    network: Network,
    params: Params,
    added: Collection[str],
    data: Labelled,
    recipe: Recipe,
    seed: int,
    dev: Labelled | None = None,
    shortcuts: Shortcuts = Shortcuts(),  # noqa: B008 (it is frozen)
    progress: Callable[[History], object] = lambda history: None,
) -> tuple[Params, History]:
    """Train the recipe's layers and the `added` parameters. Returns only what changed: see `apply_changes`."""
    order = draw_batches(data.examples, recipe, seed)
    examples, size, rows = [*data.examples, *(dev.examples if dev else ())], len(data.examples), None
    if recipe.train_layers == "all":
        if shortcuts.active_rows and not network.head.needs_vocabulary:
            params, examples, rows = shrink.keep_active_rows(params, examples)
    elif not recipe.frozen_dropout:
        network = replace(network, quiet_layers=network.config.depth - recipe.train_layers)
        if shortcuts.cache_frozen and shrink.worth_caching(network, examples, sum(map(len, order))):
            network, params, examples = shrink.cache_quiet_layers(network, params, examples)

    used = [name for name in params if WORD_IDS in params or not name.startswith("mlm.")]
    names = {name for name in used if name in added or _is_trained(name, recipe, network.config.depth)}
    frozen = {name: array for name, array in params.items() if name not in names}
    state = initial_state({name: params[name] for name in names})
    packer = StepPacker([[examples[index] for index in indices] for indices in order], shortcuts.pack)
    rates, key, history = recipe.rates(), jax.random.key(seed), History()
    best, best_score = None, None

    for span in _spans(recipe):
        steps = _stack([(n, rates[n], packer.pack(n, order[n])) for n in span], data.labels)
        state, losses = training_steps(network, state, frozen, steps, len(span), key)
        history.losses += np.asarray(losses)[: len(span)].tolist()
        _require_finite(history.losses, span)
        at_check = span.stop % recipe.check_every == 0 or span.stop == recipe.steps
        if at_check and dev:
            accuracy, loss = _score(predict(network, frozen | state.trained, examples[size:]), dev.labels)
            history.dev_accuracy[span.stop] = accuracy
            score = (accuracy, -loss if recipe.dev_loss_breaks_ties else 0.0)
            if best_score is None or score > best_score:
                best = None  # frees the old copy before the new one is made
                best, best_score, history.kept_step = _copy(state.trained), score, span.stop
        progress(history)
        window = max(recipe.check_every, -(-size // recipe.batch_size))
        if at_check and span.stop >= window and np.mean(history.losses[-window:]) < recipe.flat_loss:
            break

    if best is None:
        best, history.kept_step = state.trained, len(history.losses)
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


def _is_trained(name: str, recipe: Recipe, depth: int) -> bool:
    group, _, rest = name.partition(".")
    if recipe.train_layers == "all":
        return group in ("embeddings", "layers", "mlm")
    if group == "layers":
        return int(rest.partition(".")[0]) >= depth - recipe.train_layers
    return group == "mlm" and name not in VOCABULARY_TABLES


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


def _stack(steps: list[tuple], labels: np.ndarray) -> Steps:
    padded = steps + steps[:1] * (_MOST_STEPS_PER_CALL - len(steps))
    numbers, rates, batch = jax.tree.map(lambda *parts: np.stack(parts), *padded)
    return Steps(numbers, rates, batch, labels[batch.indices])


def _require_finite(losses: list[float], span: range) -> None:
    for step in span:
        if not np.isfinite(losses[step]):
            raise TrainingDiverged(
                f"The loss stopped being finite at step {step + 1}, so no model was kept. Lower the learning rate."
            )


def _score(logits: np.ndarray, labels: np.ndarray) -> tuple[float, float]:
    return float(np.mean(logits.argmax(axis=1) == labels)), float(_losses(logits, None, labels).mean())


_losses = jax.jit(verbalizer_loss)
_copy = jax.jit(lambda tree: jax.tree.map(jnp.copy, tree))
