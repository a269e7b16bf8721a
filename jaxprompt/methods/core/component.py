"""The base class of components, which add to one model's input, parameters, loss or logits. See docs/new-method.md."""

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
    """A method that adds to one model's input, parameters, loss or logits, and can be combined with others.

    The dataclass fields are the settings. A subclass overrides only the hooks and flags that it needs. The hooks below
    run on the host, and those inherited from `Plugin` run on the device.
    """

    needs_words: ClassVar[bool] = False
    """Whether every class must have a label word."""
    keeps_examples: ClassVar[bool] = False
    """Whether prediction uses the training rows, which are then saved with the model."""
    freezes_backbone: ClassVar[bool] = False
    """Whether the backbone stays frozen when the user does not set `train_layers`."""
    only_trains: ClassVar[bool] = False
    """Whether the component affects only training, so that the trained model can be exported without it."""
    reads_features: ClassVar[bool] = False
    """Whether the first forward pass must have one token at each mask, however long the label words are."""
    soft_verbalizer: ClassVar[bool] = False
    """Whether classes are scored by trained vectors, which the label words only initialise."""
    learns_unlabelled: ClassVar[bool] = False
    """Whether the component implements `learn_unlabelled`, and so can be fitted on unlabelled texts alone."""
    uses_views: ClassVar[bool] = False
    """Whether the component uses the alternative templates of the `views` option."""
    needs_weights: ClassVar[bool] = True
    """Whether the component needs the model's weights, and so cannot work with a model behind an API."""
    needs_masked_model: ClassVar[bool] = False
    """Whether the backbone must be a masked language model."""
    needs_frozen_backbone: ClassVar[bool] = False
    """Whether the backbone must stay frozen, so that it is an error to ask for its layers to be trained."""
    supplies_words: ClassVar[bool] = False
    """Whether the component implements `label_words`."""
    first_tokens: ClassVar[bool] = False
    """Whether each label word is scored by its first token only."""
    takes_support: ClassVar[bool] = False
    """Whether `prepare` can run on unlabelled texts before the model is trained on the labelled rows."""

    @property
    def prompt_rate(self) -> float | None:
        """The learning rate of the parameters that the component adds, or None to use the backbone's rate."""
        return None

    @property
    def preamble(self) -> Preamble | None:
        """The instruction and separator of a component that puts demonstrations before the prompt, or else None."""
        return None

    @property
    def head(self) -> Head | None:
        """The head that turns label-word logits into class logits, or None to average each class's words."""
        return None

    def label_words(self, classes: Sequence[Label], given: ClassWords | None, tokenizer: Tokenizer) -> ClassWords:
        """Return each class's label words. `given` holds the user's words, if there are any."""
        raise NotImplementedError

    def draws(self, dev: bool) -> int:
        """Return how many random prompts a prediction averages over. `dev` is true during validation."""
        return 1

    def settled(self, context: FitContext) -> Self:
        """Return a copy of the component, with the defaults that depend on the data filled in."""
        return self

    def soften(self, template: Template, tokenizer: Tokenizer) -> Template:
        """Return the template with the component's trained (soft) tokens added."""
        return template

    def tail(self, answers: Sequence[Sequence[list[int]]]) -> list[int]:
        """Return the token ids to put after the prompt, given the token ids of each class's label word at each mask."""
        return []

    def demonstrate(
        self, predictor: PredictorLike, rows: Sequence[Row], randoms: Sequence[Generator]
    ) -> list[list[int]]:
        """Return, for each row, the indices in `predictor.memory` of its demonstrations.

        `randoms` has one random generator for each row.
        """
        raise NotImplementedError

    def present(self, predictor: PredictorLike, places: Sequence[int]) -> list[Answered]:
        """Return the stored examples at the indices `places` with their answers, in the order to show them."""
        memory = predictor.remembered()
        return [Answered(memory.rows[at], predictor.answers[memory.labels[at]]) for at in places]

    def correct(self, predictor: PredictorLike, rows: Sequence[Row], chosen: Chosen, logits: np.ndarray) -> np.ndarray:
        """Return the `[N, C]` logits of a prediction, corrected on the host.

        This works with any kind of predictor. `chosen` has the indices of each row's demonstrations.
        """
        return logits

    def initial_params(self, model: ModelLike, random: Generator) -> Params:
        """Return the initial values of the parameters that the component adds and trains, by name."""
        return {}

    def prepare(self, model: ModelLike, rows: Sequence[Row], progress: Progress) -> Params:
        """Return arrays that are computed from `rows` with the untrained model, and stay fixed during training."""
        return {}

    def learn_unlabelled(self, model: ModelLike, rows: Sequence[Row], progress: Progress) -> None:
        """Fit `model` in place on unlabelled rows. This hook replaces training when there are no labels."""

    def shape_objective(self, model: ModelLike, data: LabelledRows, objective: Objective) -> Objective:
        """Return the training objective with the component's loss terms or optimizer stages added."""
        return objective

    def finish(self, trained_params: Params) -> Params:
        """Return the trained parameters, without those that only training needed."""
        return trained_params

    def arrange(self, predictor: PredictorLike, dev: LabelledRows | None) -> Params:
        """Search among the stored examples after training, and return arrays to save with the trained parameters."""
        return {}

    def remember(self, model: ModelLike, rows: Sequence[Row]) -> Params:
        """Return arrays that have one entry for each row, to be kept with the stored examples."""
        return {}


@dataclass(frozen=True)
class Framing(Component):
    """A component that decides how a row is shown to the model: `cloze` or `finetune`. Every fit has exactly one."""

    uses_mask: ClassVar[bool]
    """Whether the model answers at a `{mask}`, with its language-model head."""
    only_trains = True
    needs_labels = False

    @property
    def slots(self) -> set[str]:
        return {"framing"}

    def template(self, given: Template | None, fields: Sequence[str]) -> Template:
        """Return the template to use for rows with these fields. `given` is the user's template, if there is one."""
        raise NotImplementedError
