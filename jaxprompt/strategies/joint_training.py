"""Training several learners of one backbone: as one model, as trials side by side, or as a mixture."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import log_softmax

from jaxprompt import functional as F
from jaxprompt.engine.network import Network
from jaxprompt.engine.training.batch_plan import Metric, plan_batches, plan_layout
from jaxprompt.engine.training.footprint import footprint
from jaxprompt.engine.training.loop import train, train_together
from jaxprompt.engine.training.objective import Labelled, Objective, Term, Visit, interleave, soft_target_loss
from jaxprompt.engine.training.recipe import Recipe
from jaxprompt.engine.training.run import History, Trial
from jaxprompt.engine.training.shortcuts import StateCache
from jaxprompt.errors import TrainingDiverged
from jaxprompt.methods.core.memory import LabelledRows
from jaxprompt.methods.soft_prompts import soft_count
from jaxprompt.models import Params
from jaxprompt.predictors.prompt_model import PromptModel
from jaxprompt.prompts.packing import Batch
from jaxprompt.strategies import training as fitting

Watch = Callable[[History], object]
_EM_ROUNDS = 4


class Lesson(NamedTuple):
    model: PromptModel
    data: LabelledRows
    reshape: Callable[[Objective], Objective] = lambda objective: objective
    start: Params | None = None
    """A trained prompt to go on from."""


def fit_shared(
    models: Sequence[PromptModel],
    data: LabelledRows,
    dev: LabelledRows | None,
    recipe: Recipe,
    watch: Watch,
    metric: Metric | None = None,
) -> History:
    """Each visit to an example takes one of the templates at random. The first learner gets the result."""
    lead = models[0]
    if not fitting.has_weights_to_train(lead, recipe):
        return fitting.fit(lead, data, dev, recipe, watch)
    objectives, checks = zip(*(fitting.choose_objective(model, data, dev) for model in models), strict=True)
    params, objective = fitting.add_parameters(lead, data, interleave(objectives, lead.task.seed), recipe, models[1:])
    checking = dev and Labelled([example for own in checks for example in own.examples], dev.labels)
    trained_params, history = train(
        lead.network, params, objective, recipe, lead.task.seed, checking, progress=watch, metric=metric
    )
    fitting.conclude(lead, trained_params, dev)
    return history


def fit_apart(
    lessons: Sequence[Lesson], dev: LabelledRows | None, recipe: Recipe, watch: Watch, metric: Metric | None = None
) -> Iterator[tuple[int, History]]:
    """Each lesson's place and history, as it ends. Those alike share a compilation, and a device if it has room."""
    groups: dict[Hashable, list[int]] = {}
    for at, (model, data, *_) in enumerate(lessons):
        if fitting.has_weights_to_train(model, recipe):
            kind = model.network, str(model.passes), model.label_tokens, soft_count(model), len(data.rows)
            groups.setdefault((kind, model.verbalizer and model.verbalizer.weights.shape), []).append(at)
        else:
            yield at, fitting.fit(model, data, dev, recipe, watch)
    states = StateCache()
    for group in groups.values():
        first, drawn = lessons[group[0]].model, {}
        for at in group:
            model, data, reshape, _ = lessons[at]
            objective, checking = fitting.choose_objective(model, data, dev)
            objective = reshape(objective)
            drawn[at] = objective, plan_batches(objective, recipe, model.task.seed, checking)
        layout = plan_layout(first.network, [plan for _, plan in drawn.values()], recipe, first.label_tokens)
        room = footprint(first.network, recipe.train_layers, len(objective.stages), layout).room()
        width = min(len(group), room) if first.placement.size == 1 else 1
        for batch in (group[start : start + width] for start in range(0, len(group), width)):
            trials = []
            for at in batch:
                model, data, _, start = lessons[at]
                params, objective = fitting.add_parameters(model, data, drawn[at][0], recipe)
                trials.append(Trial(params | (start or {}), objective, recipe, drawn[at][1], metric))
            outcomes = train_together(first.network, trials, layout, width=width, states=states, progress=watch)
            for at, outcome in zip(batch, outcomes, strict=True):
                if isinstance(outcome, TrainingDiverged):
                    raise outcome
                fitting.conclude(lessons[at].model, outcome.trained_params, dev)
                yield at, outcome.history


def fit_mixture(
    models: Sequence[PromptModel], data: LabelledRows, recipe: Recipe, watch: Watch
) -> tuple[np.ndarray, History]:
    """EM (Qin and Eisner 2021): each member learns most from the rows it explains best. Returns their weights."""
    steps, rows = -(-recipe.steps // _EM_ROUNDS), np.arange(len(data.rows))
    recipe = replace(recipe, steps=steps, check_every=steps)
    weights, history = np.full(len(models), 1 / len(models), np.float32), History()

    def responsibilities() -> np.ndarray:
        gold = [log_softmax(model.logits(data.rows), axis=1)[rows, data.labels] for model in models]
        return np.asarray(F.input_weights(weights, np.stack(gold)))

    for model in models:
        params, objective = fitting.add_parameters(model, data, fitting.choose_objective(model, data, None)[0], recipe)
        model.set_state({name: params[name] for name in objective.added}, model.memory)
    right = np.eye(len(models[0].task.classes), dtype=np.float32)[data.labels]
    for _ in range(_EM_ROUNDS):
        shares = responsibilities()
        weights = shares.mean(axis=1)
        lessons = [
            Lesson(model, data, partial(with_targets, soft_target_loss, own[:, None] * right), model.trained_params)
            for model, own in zip(models, shares, strict=True)
        ]
        history.losses += dict(fit_apart(lessons, None, recipe, watch))[0].losses
    history.kept_step = len(history.losses)
    return responsibilities().mean(axis=1), history


def with_targets(loss: Any, targets: np.ndarray, objective: Objective) -> Objective:
    """Train towards a row of `targets` for each example, and not its label."""
    draw = objective.terms[-1].draw

    def draw_targets(visits: Sequence[Visit]) -> Labelled:
        return Labelled(draw(visits).examples, targets[[visit.example for visit in visits]])

    return objective.with_task(Term(loss, draw_targets))


@dataclass(frozen=True)
class Distillation:
    temperature: float

    def __call__(self, network: Network, params: Params, batch: Batch, teacher_logits: Array, key: Array) -> Array:
        real, logits = (
            jnp.asarray(batch.indices) >= 0,
            network.classify(params, network.hidden(params, batch, key), batch),
        )
        return F.distillation_loss(logits, teacher_logits, temperature=self.temperature, where=real).mean(where=real)
