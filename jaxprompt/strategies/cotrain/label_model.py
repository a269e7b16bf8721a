"""Co-training's label model: a small trained layer over several prompts' next-token probabilities."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jax import Array

from jaxprompt import functional as F
from jaxprompt.engine.network import Network
from jaxprompt.engine.prediction import Progress, no_progress
from jaxprompt.engine.training.loop import train
from jaxprompt.engine.training.objective import Labelled, Objective, Stage, Term, classification_loss
from jaxprompt.engine.training.recipe import Layers, Recipe
from jaxprompt.models import Config, Params, Precision
from jaxprompt.models.transformer import Transformer
from jaxprompt.options import Options
from jaxprompt.predictors.base import Predictor, ProbabilityPredictor
from jaxprompt.prompts.encoding import Prompt, Row
from jaxprompt.strategies.cotrain.loop import PseudoLabels, balanced_accuracy

_NAMES = ("label_model.weights", "label_model.biases", "label_model.mixture")
_RATE, _BATCH_SIZE, _EPOCHS = 0.1, 64, 40


class LabelModel(Predictor):
    """A trainable layer that combines several prompts' probabilities.

    Before training, it calibrates each prompt and adds up their votes.
    """

    def __init__(self, predictor: ProbabilityPredictor, tokens: int) -> None:
        super().__init__(predictor.task)
        self.predictor = predictor
        self.set_state(dict(zip(_NAMES, F.label_model_start(predictor.priors(), tokens), strict=True)), None)

    def logits(self, rows: Sequence[Row], progress: Progress = no_progress) -> np.ndarray:
        return self.from_views(self.predictor.views(rows, progress))

    def place(self, options: Options, layers: Layers = 0) -> None:
        self.predictor.place(options)

    def from_views(self, views: np.ndarray) -> np.ndarray:
        """Return the `[N, C]` logits for the prompts' `[N, K, V]` next-token probabilities."""
        return np.asarray(F.label_model_logits(views, *map(self.trained_params.__getitem__, _NAMES)))

    def inspect(self, rows: Sequence[Row], top_words: int) -> list[dict[str, Any]]:
        return self.predictor.inspect(rows, top_words)


class LabelModelStudent:
    """Trains and runs a label model for co-training.

    To reuse the training engine, the label model is treated as a network with no layers, whose embedding of token n is
    the prompts' probabilities for text n.
    """

    def __init__(self, predictor: ProbabilityPredictor, rows: Sequence[Row], progress: Progress) -> None:
        self.predictor, self.views = predictor, predictor.views(rows, progress).astype(np.float32)

    def untrained(self) -> LabelModel:
        return LabelModel(self.predictor, self.views.shape[2])

    def learn(self, pseudo: PseudoLabels, check: PseudoLabels | None) -> LabelModel:
        def labelled(part: PseudoLabels) -> Labelled:
            return Labelled([(Prompt([index], [0]),) for index in part.places], np.array(part.labels))

        model, table, data = self.untrained(), self.views.reshape(len(self.views), -1), labelled(pseudo)
        bare = Config(
            *table.shape, depth=0, token_types=0, dropout=0.0, mlm_head=False, pre_norm=True, positions="rotary"
        )
        objective = Objective(
            data.examples, (Stage((Term(classification_loss, data.visit),)),), dict.fromkeys(_NAMES, _RATE)
        )
        epoch = -(-len(data.labels) // _BATCH_SIZE)
        recipe = Recipe(
            _EPOCHS * epoch, _RATE, _BATCH_SIZE, train_layers=0, check_every=epoch, dev_loss_breaks_ties=True
        )
        trained_params, _ = train(
            Network(bare, _Head(), outputs_only=False),
            {"embeddings.words": table} | model.trained_params,
            objective,
            recipe,
            self.predictor.task.seed,
            check and labelled(check),
            metric=balanced_accuracy,
        )
        model.set_state(trained_params, None)
        return model

    def look(self, model: LabelModel) -> tuple[np.ndarray, None]:
        return model.from_views(self.views), None


@dataclass(frozen=True)
class _Head:
    """The label model, as the classification head of that network with no layers."""

    needs_vocabulary = uses_mlm = False

    def __call__(self, transformer: Transformer, params: Params, hidden: Array, precision: Precision) -> Array:
        weights, biases, mixture = (params[name] for name in _NAMES)
        return F.label_model_logits(hidden.reshape(len(hidden), len(mixture), -1), weights, biases, mixture)
