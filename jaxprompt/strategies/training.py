"""Training a learner: its components say what to add and what to minimise, and the engine does the rest."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxprompt.engine.network import Network
from jaxprompt.engine.placement import to_host
from jaxprompt.engine.prediction import no_progress, predict
from jaxprompt.engine.training.batch_plan import Metric
from jaxprompt.engine.training.loop import train
from jaxprompt.engine.training.objective import Labelled, Objective, Visit
from jaxprompt.engine.training.recipe import Recipe
from jaxprompt.engine.training.run import History
from jaxprompt.engine.training.shortcuts import StateCache
from jaxprompt.functional import class_mean_weights
from jaxprompt.methods.core.component import Component
from jaxprompt.methods.core.heads import CLASS_BIASES, CLASS_VECTORS, VectorHead
from jaxprompt.methods.core.memory import LabelledRows, new_memory
from jaxprompt.models import Params
from jaxprompt.predictors.base import Predictor
from jaxprompt.predictors.prompt_model import PromptModel
from jaxprompt.prompts.encoding import Row
from jaxprompt.prompts.packing import Batch

_ROWS_PER_CLASS_MEAN = 16


def fit(
    model: PromptModel,
    data: LabelledRows,
    dev: LabelledRows | None,
    recipe: Recipe,
    progress: Callable[[History], object],
    metric: Metric | None = None,
    stored: LabelledRows | None = None,
    states: StateCache | None = None,
) -> History:
    """`stored` is what the method shows as demonstrations, if not `data`."""
    if not has_weights_to_train(model, recipe):
        fit_frozen(model, stored or data, dev)
        return History()
    objective, checking = choose_objective(model, data, dev, stored)
    params, objective = add_parameters(model, data, objective, recipe)
    trained_params, history = train(
        model.network,
        params,
        objective,
        recipe,
        model.task.seed,
        checking,
        progress=progress,
        metric=metric,
        states=states,
    )
    conclude(model, trained_params, dev)
    return history


def fit_frozen(predictor: Predictor, data: LabelledRows, dev: LabelledRows | None = None) -> None:
    """The whole of a fit that trains no weights."""
    _store(predictor, data)
    conclude(predictor, {}, dev)


def has_weights_to_train(model: PromptModel, recipe: Recipe) -> bool:
    adds = any(part.needs_weights and not part.needs_frozen_backbone for part in model.task.method)
    return adds or recipe.train_layers != 0 or model.verbalizer is None


def _store(predictor: Predictor, data: LabelledRows) -> None:
    """Start afresh, with the rows that the method keeps, if it keeps any."""
    keeps = any(part.keeps_examples for part in predictor.task.method)
    predictor.set_state({}, new_memory(data) if keeps else None)
    if predictor.preamble:
        predictor.choose(data.rows[:1])  # refuses settings that these rows cannot meet


def choose_objective(
    model: PromptModel, data: LabelledRows, dev: LabelledRows | None, stored: LabelledRows | None = None
) -> tuple[Objective, Labelled | None]:
    """What to minimise, and the dev set's prompts. This reads no weights."""
    method = model.task.method
    _store(model, stored or data)
    training = Labelled(model.examples(data.rows), data.labels)
    checking = dev and Labelled(model.examples(dev.rows, model.draws(dev=True)), dev.labels)
    objective = Objective.classifying(training, partial(_redraw, model, data) if method.filling("context") else None)
    for part in method:
        objective = part.shape_objective(model, data, objective)
    return objective, checking


def rate_of(part: Component, recipe: Recipe) -> float:
    """The learning rate of the parameters that `part` adds."""
    return recipe.learning_rate if recipe.one_rate or part.prompt_rate is None else part.prompt_rate


def add_parameters(
    model: PromptModel, data: LabelledRows, objective: Objective, recipe: Recipe, others: Sequence[PromptModel] = ()
) -> tuple[Params, Objective]:
    """The parameters to start from, and the objective with the rates of those that the method adds.

    `others` share the learner's weights, under their own templates.
    """
    method, random = model.task.method, np.random.default_rng([model.task.seed, 2])
    own_rates = {part: rate_of(part, recipe) for part in method}
    params = model.params()
    rates: dict[str, float] = {}

    def add(arrays: Params, rate: float) -> None:
        params.update(model.placement.put({name: to_host(array).astype(np.float32) for name, array in arrays.items()}))
        rates.update(dict.fromkeys(arrays, rate))

    for part, rate in own_rates.items():
        add(part.prepare(model, model.support or data.rows, no_progress), 0.0)
        add(part.initial_params(model, random), rate)
    if isinstance(model.head, VectorHead):
        rate = next((own_rates[part] for part in method if part.soft_verbalizer), recipe.learning_rate)
        examples = [objective.examples, *(other.examples(data.rows) for other in others)]
        each = [_class_vectors(model, params, Labelled(own, data.labels)) for own in examples]
        add({name: np.concatenate([to_host(own[name]) for own in each]) for name in each[0]}, rate)
    return params, replace(objective, added=rates)


def conclude(predictor: Predictor, trained_params: Params, dev: LabelledRows | None) -> None:
    """Give the scorer what training made, and let its method settle what depends on that."""
    for part in predictor.task.method:
        trained_params = part.finish(trained_params)
    predictor.set_state(trained_params, predictor.memory)
    for part in predictor.task.method:
        predictor.set_state(trained_params := trained_params | part.arrange(predictor, dev), predictor.memory)
    if predictor.memory is not None:
        predictor.set_state(
            trained_params, replace(predictor.memory, arrays=predictor.arrays_for(predictor.memory.rows))
        )


def fit_unlabelled(model: Any, rows: Sequence[Row], progress: Callable[[int], object]) -> None:
    for part in model.task.method:
        part.learn_unlabelled(model, rows, progress)


def _redraw(model: PromptModel, data: LabelledRows, visits: Sequence[Visit]) -> Labelled:
    chosen = [visit.example for visit in visits]
    rows = [data.rows[at] for at in chosen]
    shown = model.demonstrations(rows, model.visit_randoms(visits))
    return Labelled(model.template_encoder.examples(rows, model.passes, shown), data.labels[chosen])


def _class_vectors(model: PromptModel, params: Params, data: Labelled) -> Params:
    """Start from the label words' mean output embeddings or, with no words, as the nearest-mean classifier.

    A random start would make the first steps bend the layers to fit it.
    """
    if model.verbalizer is not None:
        shares, ids = model.verbalizer.weights.sum(axis=0).T, model.verbalizer.word_ids
        vectors, biases = (shares @ to_host(part[ids]) for part in model.network.transformer(params).decoder())
    else:
        classes = len(model.task.classes)
        chosen = [
            at
            for label in range(classes)
            for at in np.flatnonzero(data.labels == label)[:_ROWS_PER_CLASS_MEAN].tolist()
        ]
        features = predict(model.network, params, [data.examples[at] for at in chosen], _head_features)
        vectors, biases = jax.jit(class_mean_weights, static_argnums=2)(features, data.labels[chosen], classes)
    return {CLASS_VECTORS: vectors, CLASS_BIASES: biases}


def _head_features(network: Network, params: Params, batch: Batch) -> Array:
    return network.read(params, batch).mean(axis=1)
