"""What a method is: a component that fills some of the engine's slots. docs/new-method.md shows how to write one."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from difflib import get_close_matches
from functools import cache
from inspect import get_annotations
from numbers import Integral, Real
from typing import (
    TYPE_CHECKING,
    Any,
    ClassVar,
    Literal,
    NamedTuple,
    Self,
    TypeAlias,
    get_args,
    get_origin,
    get_type_hints,
)

import numpy as np
from numpy.random import Generator

from jaxprompt.data.labels import Label
from jaxprompt.engine.network import Head, Plugin
from jaxprompt.engine.prediction import Progress
from jaxprompt.engine.training.objective import Objective
from jaxprompt.errors import JaxpromptError, listing
from jaxprompt.methods.core.source_code import code_objects
from jaxprompt.models import Params
from jaxprompt.prompts.encoding import Answered, Preamble, Row
from jaxprompt.prompts.template import Template
from jaxprompt.prompts.tokenizer import Tokenizer

if TYPE_CHECKING:
    from jaxprompt.methods.core.memory import LabelledRows
    from jaxprompt.predictors.base import Chosen, Predictor
    from jaxprompt.predictors.prompt_model import PromptModel

PROCEDURE_SLOT, ENSEMBLE_SLOT, EXAMPLES_SLOT = "procedure", "way to combine prompts", "use of the stored examples"
WORDS_SLOT = "label words"
_type_hints: Callable[[type], dict[str, Any]] = cache(get_type_hints)
ClassWords: TypeAlias = tuple[tuple[str, ...], ...]


class FitContext(NamedTuple):
    """What a component may choose its defaults by."""

    labelled: bool
    has_words: bool
    tunes_all_layers: bool


@dataclass(frozen=True)
class Component(Plugin):
    """Its fields are its settings. Every hook does nothing by default; `Plugin` has those that run on the device."""

    name: ClassVar[str]
    needs_mask: ClassVar[bool] = False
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
    needs_labels: ClassVar[bool] = True
    needs_weights: ClassVar[bool] = True
    """It cannot work with a model that only reports probabilities."""
    needs_masked_model: ClassVar[bool] = False
    needs_frozen_backbone: ClassVar[bool] = False
    stands_alone: ClassVar[bool] = False
    """It composes with no other method."""
    supplies_words: ClassVar[bool] = False
    """It has `label_words`."""
    first_tokens: ClassVar[bool] = False
    """A label word stands for its first token."""
    takes_support: ClassVar[bool] = False
    """It can `prepare` on unlabelled texts, and then train on labelled ones."""
    writes: ClassVar[bool] = False
    """It works in a generator."""

    def __post_init__(self) -> None:
        check_hooks(type(self))
        for name, kind in setting_types(type(self)).items():
            default = getattr(type(self), name, None)
            object.__setattr__(self, name, _checked(self.name, name, getattr(self, name), kind, default))

    @property
    def slots(self) -> set[str]:
        """What it decides. Two components compose unless they share a slot."""
        raise NotImplementedError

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

    def demonstrate(self, predictor: "Predictor", rows: Sequence[Row], randoms: Sequence[Generator]) -> list[list[int]]:
        """For each row, the places in `predictor.memory` of the examples to show with it."""
        raise NotImplementedError

    def present(self, predictor: "Predictor", places: Sequence[int]) -> list[Answered]:
        """Those examples, as they are to appear."""
        memory = predictor.remembered()
        return [Answered(memory.rows[at], predictor.answers[memory.labels[at]]) for at in places]

    def correct(self, predictor: "Predictor", rows: Sequence[Row], chosen: "Chosen", logits: np.ndarray) -> np.ndarray:
        """Change a prediction's logits on the host, for any kind of scorer."""
        return logits

    def initial_params(self, model: "PromptModel", random: Generator) -> Params:
        """The parameters that it adds and trains."""
        return {}

    def prepare(self, model: "PromptModel", rows: Sequence[Row], progress: Progress) -> Params:
        """Arrays that it works out from some texts with the untrained model, and that are then fixed."""
        return {}

    def learn_unlabelled(self, model: "PromptModel", rows: Sequence[Row], progress: Progress) -> None:
        """The whole of a fit that has no labels."""

    def shape_objective(self, model: "PromptModel", data: "LabelledRows", objective: Objective) -> Objective:
        """Add losses or stages."""
        return objective

    def finish(self, trained_params: Params) -> Params:
        """Drop what only training needed."""
        return trained_params

    def arrange(self, predictor: "Predictor", dev: "LabelledRows | None") -> Params:
        """After training, search among the stored examples. The result is saved with what was trained."""
        return {}

    def remember(self, model: "PromptModel", rows: Sequence[Row]) -> Params:
        """Arrays with one entry per row, to be kept beside the stored examples."""
        return {}

    def require(self, holds: bool, rule: str) -> None:
        if not holds:
            raise JaxpromptError(f"In the method {self.name!r}, {rule}.")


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


def check_hooks(kind: type) -> None:
    """Refuse a name that nothing uses and that is nearly a hook's, since its code would never run."""
    if kind.__module__.startswith("jaxprompt."):
        return
    hooks = [name for name in dir(Component) if not name.startswith("_")]
    members = {
        name: value
        for base in kind.__mro__
        if not base.__module__.startswith(("jaxprompt.", "builtins"))
        for name, value in vars(base).items()
    }
    inherited = {name for base in kind.__mro__ if base.__module__.startswith("jaxprompt.") for name in vars(base)}
    used = {name for value in members.values() for code in code_objects(value) for name in code.co_names}
    for name in members.keys() - inherited - used - get_annotations(kind).keys():
        nearest = get_close_matches(name, [hook for hook in hooks if hook not in members], n=1, cutoff=0.7)
        if nearest and not name.startswith("_"):
            raise JaxpromptError(
                f"{kind.__name__}.{name} is not a hook, and nothing uses it. Did you mean {nearest[0]!r}?"
            )


def setting_types(kind: type) -> dict[str, Any]:
    """Each setting of a component, and its type."""
    hints = _type_hints(kind)
    return {field.name: hints[field.name] for field in fields(kind)}


def _checked(method: str, setting: str, value: Any, annotation: Any, default: Any) -> Any:
    """`value` as a plain value of its annotated type. Counts start at 1 and numbers at 0, unless `default` is less."""
    kinds = [annotation] if get_origin(annotation) in (None, Literal) else get_args(annotation)
    least: dict[type, float] = {int: 1, float: 0}
    if isinstance(default, int | float):
        least = {kind: min(own, default if default >= 0 else -math.inf) for kind, own in least.items()}
    for kind in kinds:
        if get_origin(kind) is Literal:
            if value in get_args(kind):
                return value
        elif kind in (int, float):
            number = isinstance(value, Integral if kind is int else Real) and not isinstance(value, bool)
            if number and abs(value) < math.inf and value >= least[kind]:
                return kind(value)
        elif isinstance(value, kind):
            return value
    names = {int: f"a whole number from {least[int]:g}", float: f"a number from {least[float]:g}"}
    names |= {bool: "true or false", str: "a name"}
    expected = listing(get_args(kinds[0])) if get_origin(kinds[0]) is Literal else names.get(kinds[0], kinds[0])
    raise JaxpromptError(f"In the method {method!r}, {setting} cannot be {value!r}. It takes {expected}.")
