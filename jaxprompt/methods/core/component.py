"""A component adds something to one model's input, parameters, loss or logits. See docs/new-method.md."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import (
    ClassVar,
    Self,
)

import numpy as np
from numpy.random import Generator

from jaxprompt.data.labels import Label
from jaxprompt.engine.network import Head, Plugin
from jaxprompt.engine.prediction import Progress
from jaxprompt.engine.training.objective import Objective
from jaxprompt.methods.core.memory import LabelledRows
from jaxprompt.methods.core.method import FitContext, Method
from jaxprompt.methods.core.protocols import Chosen, ClassWords, ModelLike, PredictorLike
from jaxprompt.models import Params
from jaxprompt.prompts.encoding import Answered, Preamble, Row
from jaxprompt.prompts.template import Template
from jaxprompt.prompts.tokenizer import Tokenizer

EXAMPLES_SLOT, CORRECTION_SLOT = "use of the stored examples", "correction of the scores"
WORDS_SLOT = "label words"


@dataclass(frozen=True)
class Component(Method, Plugin):
    """Its fields are its settings. Every hook does nothing by default; `Plugin` has those that run on the device."""

    needs_words: ClassVar[bool] = False
    keeps_examples: ClassVar[bool] = False
    """Prediction uses the training rows, so they are saved with the model."""
    freezes_backbone: ClassVar[bool] = False
    """Unless `train_layers` is given."""
    only_trains: ClassVar[bool] = False
    """Prediction is the same without it, so the model can be exported."""
    reads_features: ClassVar[bool] = False
    """It needs a first pass with one token at each mask, whatever the label words' lengths."""
    soft_verbalizer: ClassVar[bool] = False
    """Label words only start off class vectors, which are then trained."""
    learns_unlabelled: ClassVar[bool] = False
    uses_views: ClassVar[bool] = False
    needs_weights: ClassVar[bool] = True
    """It cannot work with a model that only reports probabilities."""
    needs_masked_model: ClassVar[bool] = False
    needs_frozen_backbone: ClassVar[bool] = False
    supplies_words: ClassVar[bool] = False
    """It has `label_words`."""
    first_tokens: ClassVar[bool] = False
    """A label word stands for its first token."""
    takes_support: ClassVar[bool] = False
    """It can `prepare` on unlabelled texts, and then train on labelled ones."""

    @property
    def prompt_rate(self) -> float | None:
        """The learning rate of the parameters that it adds; None for the backbone's."""
        return None

    @property
    def preamble(self) -> Preamble | None:
        """What puts demonstrations before the prompt."""
        return None

    @property
    def head(self) -> Head | None:
        """What scores the label words, if not their mean."""
        return None

    def label_words(self, classes: Sequence[Label], given: ClassWords | None, tokenizer: Tokenizer) -> ClassWords:
        raise NotImplementedError

    def draws(self, dev: bool) -> int:
        """How many random prompts a prediction averages over."""
        return 1

    def settled(self, context: FitContext) -> Self:
        """A copy with every setting decided."""
        return self

    def soften(self, template: Template, tokenizer: Tokenizer) -> Template:
        """Add trained tokens to the template."""
        return template

    def tail(self, answers: Sequence[Sequence[list[int]]]) -> list[int]:
        """Tokens to follow the whole prompt, given each class's label word."""
        return []

    def demonstrate(
        self, predictor: PredictorLike, rows: Sequence[Row], randoms: Sequence[Generator]
    ) -> list[list[int]]:
        """For each row, the places in `predictor.memory` of the examples to show with it."""
        raise NotImplementedError

    def present(self, predictor: PredictorLike, places: Sequence[int]) -> list[Answered]:
        """Those examples, as they are to appear."""
        memory = predictor.remembered()
        return [Answered(memory.rows[at], predictor.answers[memory.labels[at]]) for at in places]

    def correct(self, predictor: PredictorLike, rows: Sequence[Row], chosen: Chosen, logits: np.ndarray) -> np.ndarray:
        """Change a prediction's logits on the host, for any kind of scorer."""
        return logits

    def initial_params(self, model: ModelLike, random: Generator) -> Params:
        """The parameters that it adds and trains."""
        return {}

    def prepare(self, model: ModelLike, rows: Sequence[Row], progress: Progress) -> Params:
        """Arrays that it works out from some texts with the untrained model, and that are then fixed."""
        return {}

    def learn_unlabelled(self, model: ModelLike, rows: Sequence[Row], progress: Progress) -> None:
        """The whole of a fit that has no labels."""

    def shape_objective(self, model: ModelLike, data: LabelledRows, objective: Objective) -> Objective:
        """Add losses or stages."""
        return objective

    def finish(self, trained_params: Params) -> Params:
        """Drop what only training needed."""
        return trained_params

    def arrange(self, predictor: PredictorLike, dev: LabelledRows | None) -> Params:
        """After training, search among the stored examples. The result is saved with what was trained."""
        return {}

    def remember(self, model: ModelLike, rows: Sequence[Row]) -> Params:
        """Arrays with one entry per row, to be kept beside the stored examples."""
        return {}


@dataclass(frozen=True)
class Framing(Component):
    """Decides how a row is put to the model. Every method has exactly one."""

    uses_mask: ClassVar[bool]
    only_trains = True
    needs_labels = False

    @property
    def slots(self) -> set[str]:
        return {"framing"}

    def template(self, given: Template | None, fields: Sequence[str]) -> Template:
        """The template to run, from the user's if there is one."""
        raise NotImplementedError
