"""What happens before and after the engine trains a model: building its objective and parameters, and keeping the
result.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxprompt.engine.network import Network
from jaxprompt.engine.placement import to_host
from jaxprompt.engine.prediction import no_progress, predict
from jaxprompt.engine.training.objective import Labelled, Objective, Term, Visit
from jaxprompt.engine.training.recipe import Recipe
from jaxprompt.functional.verbalizing import class_mean_weights
from jaxprompt.methods.core.component import Component
from jaxprompt.methods.core.heads import CLASS_BIASES, CLASS_VECTORS, VectorHead
from jaxprompt.methods.core.memory import LabelledRows, new_memory
from jaxprompt.models import Params
from jaxprompt.predictors.base import Predictor
from jaxprompt.predictors.prompt_model import PromptModel
from jaxprompt.prompts.packing import Batch

_ROWS_PER_CLASS_MEAN = 16


def has_weights_to_train(model: PromptModel, recipe: Recipe) -> bool:
    adds = any(part.needs_weights and not part.needs_frozen_backbone for part in model.task.method)
    return adds or recipe.train_layers != 0 or model.verbalizer is None


def store_examples(predictor: Predictor, data: LabelledRows) -> None:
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
    store_examples(model, stored or data)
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


def with_targets(loss: Any, targets: np.ndarray, objective: Objective) -> Objective:
    """Train towards a row of `targets` for each example, and not its label."""
    draw = objective.terms[-1].draw

    def draw_targets(visits: Sequence[Visit]) -> Labelled:
        return Labelled(draw(visits).examples, targets[[visit.example for visit in visits]])

    return objective.with_task(Term(loss, draw_targets))
