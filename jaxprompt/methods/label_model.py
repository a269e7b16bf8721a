"""Co-training's label model: a small trained layer over several prompts' next-token probabilities."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jax import Array

from jaxprompt import functional as F
from jaxprompt.engine.network import Network
from jaxprompt.engine.objective import Labelled, Objective, Stage, Term, classification_loss
from jaxprompt.engine.prediction import Progress, no_progress
from jaxprompt.engine.recipe import Recipe
from jaxprompt.engine.training import train
from jaxprompt.methods.cotrain import Pseudo, balanced_accuracy
from jaxprompt.methods.scorer import ProbabilityScorer, Scorer
from jaxprompt.models import Config, Params, Precision
from jaxprompt.models.encoder import Encoder
from jaxprompt.prompts.encoding import Prompt, Row

_NAMES = ("label_model.weights", "label_model.biases", "label_model.mixture")
_RATE, _BATCH_SIZE, _EPOCHS = 0.1, 64, 40


class LabelModel(Scorer):
    """Untrained, it calibrates each prompt and adds up their votes."""

    def __init__(self, scorer: ProbabilityScorer, tokens: int) -> None:
        super().__init__(scorer.task)
        self.scorer = scorer
        self.adopt(dict(zip(_NAMES, F.label_model_start(scorer.priors(), tokens), strict=True)), None)

    def logits(self, rows: Sequence[Row], progress: Progress = no_progress) -> np.ndarray:
        return self.from_views(self.scorer.views(rows, progress))

    def from_views(self, views: np.ndarray) -> np.ndarray:
        return np.asarray(F.label_model_logits(views, *map(self.changes.__getitem__, _NAMES)))

    def inspect(self, rows: Sequence[Row], top_words: int) -> list[dict[str, Any]]:
        return self.scorer.inspect(rows, top_words)


class LabelModelStudent:
    """The engine trains it as a network with no layers, which embeds "token" n as the nth text's probabilities."""

    def __init__(self, scorer: ProbabilityScorer, rows: Sequence[Row], progress: Progress) -> None:
        self.scorer, self.views = scorer, scorer.views(rows, progress).astype(np.float32)

    def untrained(self) -> LabelModel:
        return LabelModel(self.scorer, self.views.shape[2])

    def learn(self, pseudo: Pseudo, check: Pseudo | None) -> LabelModel:
        def labelled(part: Pseudo) -> Labelled:
            return Labelled([(Prompt([place], [0]),) for place in part.places], np.array(part.labels))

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
        changes, _ = train(
            Network(bare, _Head(), reads_only=False),
            {"embeddings.words": table} | model.changes,
            objective,
            recipe,
            self.scorer.task.seed,
            check and labelled(check),
            metric=balanced_accuracy,
        )
        model.adopt(changes, None)
        return model

    def look(self, model: LabelModel) -> tuple[np.ndarray, None]:
        return model.from_views(self.views), None


@dataclass(frozen=True)
class _Head:
    needs_vocabulary = uses_mlm = False

    def __call__(self, encoder: Encoder, params: Params, hidden: Array, precision: Precision) -> Array:
        weights, biases, mixture = (params[name] for name in _NAMES)
        return F.label_model_logits(hidden.reshape(len(hidden), len(mixture), -1), weights, biases, mixture)
