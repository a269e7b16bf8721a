"""The base class of all predictors: rows go in, and class logits come out."""

from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from jax import Array
from numpy.random import Generator
from scipy.special import expit, softmax

from jaxprompt.engine.placement import Placement
from jaxprompt.engine.prediction import Progress, no_progress
from jaxprompt.engine.training.history import History
from jaxprompt.engine.training.recipe import Layers
from jaxprompt.errors import JaxpromptError
from jaxprompt.functional import average_log_probs
from jaxprompt.methods.core.memory import Memory, row_mark
from jaxprompt.methods.core.protocols import Chosen
from jaxprompt.models import Params
from jaxprompt.models.config import PredictionPrecision
from jaxprompt.options import Options
from jaxprompt.predictors.saved import SavedModel
from jaxprompt.predictors.task import Task
from jaxprompt.prompts.encoding import Answered, Preamble, Row

FLOOR = 1e-12
"""The least probability whose logarithm is taken."""
DROPPED = -1
"""Stands for one that did not fit."""


class PureFunction(NamedTuple):
    apply: Callable[..., Array]
    """`apply(params, inputs, dropout_key=None)` returns `[N, C]` logits."""
    params: Params
    encode: Callable[[Sequence[Row]], Any]
    """Turns rows into the `inputs` of `apply`."""


def require_finite(output: np.ndarray | float) -> None:
    if not np.isfinite(output).all():
        raise JaxpromptError("The model's output is not finite: its weights are damaged, or training diverged.")


PREDICTORS: dict[str, type["Predictor"]] = {}
"""Every subclass of `Predictor` that has a `name`, which a saved folder refers to it by."""


class Predictor:
    """Anything that gives class logits for rows: a model on this machine, an API, an ensemble, or probes on features.

    A subclass implements `logits`, or `score` if components such as demonstrations are to work with it. To be saved, it
    also has a `name`, and implements `describe` and `restore`.
    """

    name: ClassVar[str]
    explanation: dict[str, Any] | None = None
    """How the predictor was chosen, if its strategy explains itself."""

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            PREDICTORS[cls.name] = cls

    def __init__(self, task: Task) -> None:
        self.task, self.history = task, History()
        self.options: Options | None = None
        """The options that describe it, if they differ from the estimator's, as those of a distilled student do."""
        self.precision: PredictionPrecision = "float32"
        self.placement = Placement()
        self.preamble: Preamble | None = next(filter(None, (part.preamble for part in task.method)), None)
        self.answers: Sequence[Sequence[Any]] = []
        """For each class, what stands at each mask of a demonstration."""
        self.set_state({}, None)

    @property
    def fields(self) -> tuple[str, ...]:
        return self.task.template.fields

    @property
    def members(self) -> Sequence["Predictor"]:
        """Those that do its work."""
        return [self]

    @property
    def model_name(self) -> str | None:
        """The value of the `model` option for an estimator that has loaded this predictor."""
        return None if self.members[0] is self else self.members[0].model_name

    def describe(self) -> dict[str, Any]:
        """Return this predictor's own entries for the manifest. The task, arrays and stored rows are saved for it."""
        raise JaxpromptError(
            "Saved probabilities and label models cannot be saved. Co-train a small model, and save that."
        )

    @classmethod
    def restore(cls, saved: SavedModel) -> "Predictor":
        """Build the predictor that `describe` described. Its arrays and stored rows are then given to `set_state`."""
        raise NotImplementedError

    def place(self, options: Options, layers: Layers = 0) -> None:
        """Apply the options that say where it runs. `layers` are the layers that are about to be trained."""
        for member in self.members:
            if member is not self:
                member.place(options, layers)
        self.placement = self.members[0].placement

    def describe_members(self) -> list[dict[str, Any]]:
        """Return each member's `template`, `words`, `weight` and `score`, or nothing if this is not an ensemble."""
        return []

    def logits_by_member(self, rows: Sequence[Row], progress: Progress) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the `[N, C]` logits and, for an ensemble, also the `[members, N, C]` logits of its members."""
        return self.logits(rows, progress), None

    def as_function(self) -> PureFunction:
        """Return the predictor as a pure function of its parameters."""
        raise JaxpromptError(
            "Only one model on this machine, or the result of 'auto', can be a pure function. "
            "To turn an ensemble or an API into one model, use the method 'pet'."
        )

    def with_params(self, params: Params) -> "Predictor":
        """Return a copy that uses `params`, which have the names and shapes that `as_function` gives."""
        raise NotImplementedError

    def for_task(self, task: Task) -> Self:
        """The same model, untrained, under another prompt."""
        raise NotImplementedError

    def score(
        self, rows: Sequence[Row], chosen: Chosen, progress: Progress, whole_vocabulary: bool = False
    ) -> np.ndarray:
        """`[N, C]` logits for one prompt a row. With `whole_vocabulary` they are the label words' log-probabilities."""
        raise NotImplementedError

    def fitting_ranks(self, rows: Sequence[Row], shown: Sequence[Sequence[Answered]]) -> Iterable[Container[int]]:
        """For each row, the ranks of the demonstrations that there is room for before it."""
        raise NotImplementedError

    def truncates(self, rows: Sequence[Row]) -> list[bool]:
        """For each row, whether it loses text to fit `max_length`."""
        return [False] * len(rows)

    def inspect(self, rows: Sequence[Row], top_words: int) -> list[dict[str, Any]]:
        """Each row's `prompt`, its `tokens`, what was `truncated`, and the `top_words` at each mask."""
        raise NotImplementedError

    def logits(self, rows: Sequence[Row], progress: Progress = no_progress) -> np.ndarray:
        chosen = self.choose(rows, draws=self.draws())
        return self.concluded(rows, chosen, self.score(list(rows) * self.draws(), chosen, progress))

    def probabilities(self, logits: np.ndarray) -> np.ndarray:
        require_finite(logits.max(axis=1))
        return expit(logits.astype(np.float64)) if self.task.sets else softmax(logits.astype(np.float64), axis=1)

    def concluded(self, rows: Sequence[Row], chosen: Chosen, scores: np.ndarray) -> np.ndarray:
        """From the scores of every draw to one prediction a row."""
        draws = self.draws()
        logits = self.corrected(list(rows) * draws, chosen, scores)
        return logits if draws == 1 else np.asarray(average_log_probs(logits.reshape(draws, len(rows), -1)))

    def corrected(self, rows: Sequence[Row], chosen: Chosen, logits: np.ndarray) -> np.ndarray:
        for part in self.task.method:
            logits = part.correct(self, rows, chosen, logits)
        return logits

    def set_state(self, trained_params: Params, memory: Memory | None) -> None:
        """`trained_params` is what training made."""
        self.trained_params, self.memory = trained_params, memory
        self.cache: dict[Any, Any] = {}
        """What has been worked out from these two, and holds until they change."""

    def remembered(self) -> Memory:
        assert self.memory is not None, "no component of this method keeps examples"
        return self.memory

    def draws(self, dev: bool = False) -> int:
        return max(part.draws(dev) for part in self.task.method)

    def prompts_per_row(self) -> int:
        return self.draws()

    def choose(self, rows: Sequence[Row], randoms: Sequence[Generator] | None = None, draws: int = 1) -> Chosen:
        """For each of `rows`, repeated `draws` times. Without `randoms`, a row's text decides."""
        if (context := self.task.method.filling("context")) is None:
            return [()] * (len(rows) * draws)
        if randoms is None:
            marks = list(map(row_mark, rows))
            randoms = [
                np.random.default_rng([self.task.seed, 1, draw, mark]) for draw in range(draws) for mark in marks
            ]
        return context.demonstrate(self, list(rows) * draws, randoms)

    def as_fitted(self, rows: Sequence[Row], chosen: Chosen) -> Chosen:
        """`chosen`, as the rows' prompts really have it."""
        if not (self.preamble and any(chosen)):
            return chosen
        return [
            [at if rank in kept else DROPPED for rank, at in enumerate(places)]
            for places, kept in zip(chosen, self.fitting_ranks(rows, self.present(chosen)), strict=True)
        ]

    def present(self, chosen: Chosen) -> list[list[Answered]]:
        context = self.task.method.filling("context")
        return [context.present(self, places) for places in chosen] if context else []

    def demonstrations(self, rows: Sequence[Row], randoms: Sequence[Generator] | None = None) -> list[list[Answered]]:
        return self.present(self.choose(rows, randoms))

    def arrays_for(self, rows: Sequence[Row]) -> Params:
        """What the components keep beside each of these rows."""
        return {}


class ProbabilityPredictor(Predictor):
    """For a label model, it also gives several prompts' probabilities: of the label words, then of other tokens."""

    def views(self, rows: Sequence[Row], progress: Progress) -> np.ndarray:
        """`[N, K, V]`. The first call fixes the set of tokens."""
        raise NotImplementedError

    def priors(self) -> np.ndarray:
        """`[K, C]` each prompt's content-free probabilities."""
        raise NotImplementedError
