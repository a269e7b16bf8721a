"""Training a learner: its components say what to add and what to minimise, and the engine does the rest."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxprompt.engine.course import Metric
from jaxprompt.engine.network import Network
from jaxprompt.engine.objective import Labelled, Objective, Visit
from jaxprompt.engine.placement import to_host
from jaxprompt.engine.prediction import no_progress, predict
from jaxprompt.engine.recipe import Recipe
from jaxprompt.engine.shortcuts import StateCache
from jaxprompt.engine.training import train
from jaxprompt.engine.trial import History
from jaxprompt.functional import class_mean_weights
from jaxprompt.methods.component import Component
from jaxprompt.methods.heads import CLASS_BIASES, CLASS_VECTORS, VectorHead
from jaxprompt.methods.learner import Learner
from jaxprompt.methods.memory import LabelledRows, new_memory
from jaxprompt.methods.scorer import Scorer
from jaxprompt.models import Params
from jaxprompt.prompts.encoding import Row
from jaxprompt.prompts.packing import Batch

_ROWS_PER_CLASS_MEAN = 16


def fit(
    learner: Learner,
    data: LabelledRows,
    dev: LabelledRows | None,
    recipe: Recipe,
    progress: Callable[[History], object],
    metric: Metric | None = None,
    stored: LabelledRows | None = None,
    states: StateCache | None = None,
) -> History:
    """`stored` is what the method shows as demonstrations, if not `data`."""
    if not has_weights_to_train(learner, recipe):
        fit_frozen(learner, stored or data, dev)
        return History()
    objective, checking = choose_objective(learner, data, dev, stored)
    params, objective = add_parameters(learner, data, objective, recipe)
    changes, history = train(
        learner.network,
        params,
        objective,
        recipe,
        learner.task.seed,
        checking,
        progress=progress,
        metric=metric,
        states=states,
    )
    conclude(learner, changes, dev)
    return history


def fit_frozen(scorer: Scorer, data: LabelledRows, dev: LabelledRows | None = None) -> None:
    """The whole of a fit that trains no weights."""
    _store(scorer, data)
    conclude(scorer, {}, dev)


def has_weights_to_train(learner: Learner, recipe: Recipe) -> bool:
    adds = any(part.needs_weights and not part.needs_frozen_backbone for part in learner.task.method)
    return adds or recipe.train_layers != 0 or learner.verbalizer is None


def _store(scorer: Scorer, data: LabelledRows) -> None:
    """Start afresh, with the rows that the method keeps, if it keeps any."""
    keeps = any(part.keeps_examples for part in scorer.task.method)
    scorer.adopt({}, new_memory(data) if keeps else None)
    if scorer.preamble:
        scorer.choose(data.rows[:1])  # refuses settings that these rows cannot meet


def choose_objective(
    learner: Learner, data: LabelledRows, dev: LabelledRows | None, stored: LabelledRows | None = None
) -> tuple[Objective, Labelled | None]:
    """What to minimise, and the dev set's prompts. This reads no weights."""
    method = learner.task.method
    _store(learner, stored or data)
    training = Labelled(learner.examples(data.rows), data.labels)
    checking = dev and Labelled(learner.examples(dev.rows, learner.draws(dev=True)), dev.labels)
    objective = Objective.classifying(training, partial(_redraw, learner, data) if method.filling("context") else None)
    for part in method:
        objective = part.shape_objective(learner, data, objective)
    return objective, checking


def rate_of(part: Component, recipe: Recipe) -> float:
    """The learning rate of the parameters that `part` adds."""
    return recipe.learning_rate if recipe.one_rate or part.prompt_rate is None else part.prompt_rate


def add_parameters(
    learner: Learner, data: LabelledRows, objective: Objective, recipe: Recipe, others: Sequence[Learner] = ()
) -> tuple[Params, Objective]:
    """The parameters to start from, and the objective with the rates of those that the method adds.

    `others` share the learner's weights, under their own templates.
    """
    method, random = learner.task.method, np.random.default_rng([learner.task.seed, 2])
    own_rates = {part: rate_of(part, recipe) for part in method}
    params = learner.params()
    rates: dict[str, float] = {}

    def add(arrays: Params, rate: float) -> None:
        params.update(
            learner.placement.put({name: to_host(array).astype(np.float32) for name, array in arrays.items()})
        )
        rates.update(dict.fromkeys(arrays, rate))

    for part, rate in own_rates.items():
        add(part.prepare(learner, learner.support or data.rows, no_progress), 0.0)
        add(part.initial_params(learner, random), rate)
    if isinstance(learner.head, VectorHead):
        rate = next((own_rates[part] for part in method if part.soft_verbalizer), recipe.learning_rate)
        examples = [objective.examples, *(other.examples(data.rows) for other in others)]
        each = [_class_vectors(learner, params, Labelled(own, data.labels)) for own in examples]
        add({name: np.concatenate([to_host(own[name]) for own in each]) for name in each[0]}, rate)
    return params, replace(objective, added=rates)


def conclude(scorer: Scorer, changes: Params, dev: LabelledRows | None) -> None:
    """Give the scorer what training made, and let its method settle what depends on that."""
    for part in scorer.task.method:
        changes = part.finish(changes)
    scorer.adopt(changes, scorer.memory)
    for part in scorer.task.method:
        scorer.adopt(changes := changes | part.arrange(scorer, dev), scorer.memory)
    if scorer.memory is not None:
        scorer.adopt(changes, replace(scorer.memory, arrays=scorer.arrays_for(scorer.memory.rows)))


def fit_unlabelled(learner: Any, rows: Sequence[Row], progress: Callable[[int], object]) -> None:
    for part in learner.task.method:
        part.learn_unlabelled(learner, rows, progress)


def _redraw(learner: Learner, data: LabelledRows, visits: Sequence[Visit]) -> Labelled:
    chosen = [visit.example for visit in visits]
    rows = [data.rows[at] for at in chosen]
    shown = learner.demonstrations(rows, learner.visit_randoms(visits))
    return Labelled(learner.filler.examples(rows, learner.passes, shown), data.labels[chosen])


def _class_vectors(learner: Learner, params: Params, data: Labelled) -> Params:
    """Start from the label words' mean output embeddings or, with no words, as the nearest-mean classifier.

    A random start would make the first steps bend the layers to fit it.
    """
    if learner.verbalizer is not None:
        shares, ids = learner.verbalizer.weights.sum(axis=0).T, learner.verbalizer.word_ids
        vectors, biases = (shares @ to_host(part[ids]) for part in learner.network.encoder(params).decoder())
    else:
        classes = len(learner.task.classes)
        chosen = [
            at
            for label in range(classes)
            for at in np.flatnonzero(data.labels == label)[:_ROWS_PER_CLASS_MEAN].tolist()
        ]
        features = predict(learner.network, params, [data.examples[at] for at in chosen], _head_features)
        vectors, biases = jax.jit(class_mean_weights, static_argnums=2)(features, data.labels[chosen], classes)
    return {CLASS_VECTORS: vectors, CLASS_BIASES: biases}


def _head_features(network: Network, params: Params, batch: Batch) -> Array:
    return network.read(params, batch).mean(axis=1)
