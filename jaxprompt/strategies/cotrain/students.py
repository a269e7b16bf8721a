"""Training and running a local language model as one of the two models of co-training."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxprompt.engine.network import Network
from jaxprompt.engine.prediction import Output
from jaxprompt.engine.training.recipe import Layers
from jaxprompt.engine.training.shortcuts import StateCache
from jaxprompt.methods.core.memory import LabelledRows
from jaxprompt.models import Params
from jaxprompt.options import Options
from jaxprompt.predictors.base import Predictor
from jaxprompt.predictors.prompt_model import PromptModel, local_models
from jaxprompt.progress import progress_bar
from jaxprompt.prompts.encoding import Row
from jaxprompt.prompts.packing import Batch
from jaxprompt.strategies import planning, prompting, training
from jaxprompt.strategies.cotrain.loop import PseudoLabels, balanced_accuracy
from jaxprompt.strategies.cotrain.settings import CoTrainSettings
from jaxprompt.strategies.runtime import Runtime
from jaxprompt.strategies.training import TrainingJob

_FEWEST_STEPS = 40


class Texts(NamedTuple):
    """The label words, the unlabelled texts (`pool`) and the labelled rows of a co-training run."""

    words: prompting.Words
    pool: Sequence[Row]
    gold: LabelledRows | None
    """The labelled rows, if any. They become an API's one-shot prompts, and are added to every fit of a local model."""

    def predictor(self, options: Options) -> Predictor:
        """Return an untrained predictor for these classes and fields."""
        return planning.new_predictor(
            options, tuple(self.pool[0]), list(self.words), prompting.given_words(options) and self.words, True
        )


class TunedStudent:
    """Trains a language model from its pretrained weights in each round.

    The output of its frozen layers is cached, so they process each text only once.
    """

    def __init__(self, runtime: Runtime, settings: CoTrainSettings, texts: Texts) -> None:
        self.runtime, self.options = runtime, runtime.options
        self.model, self.epochs, self.pool = local_models(texts.predictor(self.options))[0], settings.epochs, texts.pool
        self.gold, self._states = texts.gold or LabelledRows([], np.zeros(0, int)), StateCache(exact_sizes=False)

    def sharing_weights(self, other: PromptModel) -> PromptModel:
        """Make `other` use this student's backbone weights and devices, and return it."""
        self.model.place(self.options, self._layers())
        other.placement, other.backbone = self.model.placement, self.model.backbone
        return other

    def learn(self, train: PseudoLabels, check: PseudoLabels | None) -> PromptModel:
        def rows(part: PseudoLabels) -> LabelledRows:
            return LabelledRows([self.pool[at] for at in part.places], np.array(part.labels, int))

        model = self.sharing_weights(self.model.untrained_copy(self.model.task.seed, self.model.task.views))
        data = LabelledRows(
            [*self.gold.rows, *rows(train).rows], np.concatenate([self.gold.labels, rows(train).labels])
        )
        recipe = planning.choose_recipe(self.options, len(data.rows), model.source.config.depth)
        if self.options.steps is None and self.options.recipe == "short":
            distinct = len(self.gold.rows) + len(set(train.places))
            steps = max(_FEWEST_STEPS, self.epochs * -(-distinct // recipe.rows_per_step))
            recipe = replace(recipe, steps=steps, check_every=self.options.check_every or -(-steps // 5))
        # Only the user's labelled rows are shown as demonstrations, but a retrieval store must hold every training row.
        stored = self.gold if self.gold.rows and not model.task.method.filling("store") else None
        if recipe.train_layers != "all" and not model.task.method.filling("context"):
            every = model.examples([*self.gold.rows, *self.pool])
            with progress_bar(self.options.verbose, "Reading", len(every) * len(model.passes), "prompt") as bar:
                frozen = model.source.config.depth - recipe.train_layers
                self._states.above(frozen, model.network, model.params(), every, bar.update)
        job = TrainingJob(model, data, recipe, check and rows(check), balanced_accuracy, stored=stored)
        return training.fit_one(job, self.runtime, self._states)

    def look(self, model: PromptModel) -> tuple[np.ndarray, np.ndarray]:
        logits, features = np.split(self._read_pool(model, _logits_and_features), [len(model.task.classes)], 1)
        return model.corrected(self.pool, model.choose(self.pool), logits), features

    def features(self, model: PromptModel | None) -> np.ndarray:
        return self._read_pool(model or self.sharing_weights(self.model), _features)

    def _read_pool(self, model: PromptModel, output: Output) -> np.ndarray:
        if (layers := self._layers()) != "all" and not model.preamble:
            model.rewrite = partial(self._states.above, model.source.config.depth - layers)
        with progress_bar(self.options.verbose, "Labelling", len(self.pool), "row") as bar:
            found = model.run(model.examples(self.pool), output, bar.update)
        model.rewrite = None
        return found

    def _layers(self) -> Layers:
        return planning.choose_recipe(self.options, 1, self.model.source.config.depth).train_layers


def _logits_and_features(network: Network, params: Params, batch: Batch) -> Array:
    hidden = network.hidden(params, batch)
    return jnp.concatenate([network.classify(params, hidden, batch), hidden[:, 0]], axis=1)


def _features(network: Network, params: Params, batch: Batch) -> Array:
    return network.hidden(params, batch)[:, 0]
