"""The steps before and after training: building a model's objective and parameters, and storing the result."""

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
    """Return whether training would update anything: backbone layers, a new head or a component's parameters."""
    adds = any(part.needs_weights and not part.needs_frozen_backbone for part in model.task.method)
    return adds or recipe.train_layers != 0 or model.verbalizer is None


def store_examples(predictor: Predictor, data: LabelledRows) -> None:
    """Clear the predictor's trained parameters, and store the rows if its method keeps examples."""
    keeps = any(part.keeps_examples for part in predictor.task.method)
    predictor.set_state({}, new_memory(data) if keeps else None)
    if predictor.preamble:
        predictor.choose(data.rows[:1])  # raises now if these rows cannot supply the demonstrations


def choose_objective(
    model: PromptModel, data: LabelledRows, dev: LabelledRows | None, stored: LabelledRows | None = None
) -> tuple[Objective, Labelled | None]:
    """Return the training objective and the encoded dev set, without loading any weights.

    This also resets the model. If its method keeps examples, the model stores `stored`, or by default `data`.
    """
    method = model.task.method
    store_examples(model, stored or data)
    training = Labelled(model.examples(data.rows), data.labels)
    checking = dev and Labelled(model.examples(dev.rows, model.draws(dev=True)), dev.labels)
    objective = Objective.classifying(training, partial(_redraw, model, data) if method.filling("context") else None)
    for part in method:
        objective = part.shape_objective(model, data, objective)
    return objective, checking


def rate_of(part: Component, recipe: Recipe) -> float:
    """Return the learning rate of the parameters that the component `part` adds."""
    return recipe.learning_rate if recipe.one_rate or part.prompt_rate is None else part.prompt_rate


def add_parameters(
    model: PromptModel, data: LabelledRows, objective: Objective, recipe: Recipe, others: Sequence[PromptModel] = ()
) -> tuple[Params, Objective]:
    """Return the initial parameters, and the objective with a learning rate for each parameter that the method adds.

    `others` are models that share the weights of `model` and have different templates.
    """
    method, random = model.task.method, np.random.default_rng([model.task.seed, 2])
    component_rates = {part: rate_of(part, recipe) for part in method}
    params = model.params()
    rates: dict[str, float] = {}

    def add(arrays: Params, rate: float) -> None:
        params.update(model.placement.put({name: to_host(array).astype(np.float32) for name, array in arrays.items()}))
        rates.update(dict.fromkeys(arrays, rate))

    for part, rate in component_rates.items():
        add(part.prepare(model, model.support or data.rows, no_progress), 0.0)
        add(part.initial_params(model, random), rate)
    if isinstance(model.head, VectorHead):
        rate = next((component_rates[part] for part in method if part.soft_verbalizer), recipe.learning_rate)
        examples = [objective.examples, *(other.examples(data.rows) for other in others)]
        heads = [_class_vectors(model, params, Labelled(prompts, data.labels)) for prompts in examples]
        add({name: np.concatenate([to_host(head[name]) for head in heads]) for name in heads[0]}, rate)
    return params, replace(objective, added=rates)


def conclude(predictor: Predictor, trained_params: Params, dev: LabelledRows | None) -> None:
    """Store the trained parameters in the predictor, and run the components' hooks that follow training."""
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
    """Encode the rows of a training batch with newly drawn demonstrations."""
    chosen = [visit.example for visit in visits]
    rows = [data.rows[at] for at in chosen]
    shown = model.demonstrations(rows, model.visit_randoms(visits))
    return Labelled(model.template_encoder.examples(rows, model.passes, shown), data.labels[chosen])


def _class_vectors(model: PromptModel, params: Params, data: Labelled) -> Params:
    """Return the initial weights and biases of the classification head.

    They are the mean output embeddings of the label words or, with no label words, a nearest-mean classifier. With a
    random head, the first steps would distort the pretrained layers to fit it.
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
    """Return the objective with its task loss replaced by `loss`, which takes rows of `targets` instead of labels."""
    draw = objective.terms[-1].draw

    def draw_targets(visits: Sequence[Visit]) -> Labelled:
        return Labelled(draw(visits).examples, targets[[visit.example for visit in visits]])

    return objective.with_task(Term(loss, draw_targets))
