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
from jaxprompt.predictors.record import TrainingRecord
from jaxprompt.predictors.saved import SavedModel
from jaxprompt.predictors.task import Task
from jaxprompt.prompts.encoding import Answered, Preamble, Row

FLOOR = 1e-12
"""The smallest probability whose logarithm is taken. Smaller ones are raised to this value."""
DROPPED = -1
"""The index that replaces a demonstration which did not fit in the prompt."""


type PureFunction = tuple[Callable[..., Array], Params]
"""`(apply, params)`, where `apply(params, inputs, dropout_key=None)` returns `[N, C]` logits."""
_NOT_A_FUNCTION = (
    "Only one model on this machine, or the result of 'auto', can be a pure function. "
    "To turn an ensemble or an API into one model, use the method 'pet'."
)


def require_finite(output: np.ndarray | float) -> None:
    """Raise an error if a model's output contains NaN or infinity."""
    if not np.isfinite(output).all():
        raise JaxpromptError("The model's output is not finite: its weights are damaged, or training diverged.")


class Outputs(NamedTuple):
    """The results of running a predictor on N rows."""

    logits: np.ndarray
    member_logits: np.ndarray | None = None
    """The `[members, N, C]` logits of an ensemble's members."""
    embeddings: np.ndarray | None = None
    """`[N, D]` vectors that are close for similar texts."""
    novelty: np.ndarray | None = None
    """How unlike every class each row is."""


PREDICTORS: dict[str, type["Predictor"]] = {}
"""Every subclass of `Predictor` that has a `name`, by that name. A saved folder refers to its predictor by name."""


class Predictor:
    """Anything that gives class logits for rows: a model on this machine, an API, an ensemble, or probes on features.

    A subclass implements `logits`, or `score` if components such as demonstrations are to work with it. To be saved, it
    also has a `name`, and implements `describe` and `restore`.
    """

    name: ClassVar[str]
    explanation: dict[str, Any] | None = None
    """An account of how the predictor was chosen, if its strategy gives one."""
    labelled: TrainingRecord | None = None
    """What a classifier remembers of its labelled rows."""

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            PREDICTORS[cls.name] = cls

    def __init__(self, task: Task) -> None:
        self.task, self.history = task, History()
        self.options: Options | None = None
        """The predictor's options, if they differ from the estimator's, as those of a distilled student do."""
        self.precision: PredictionPrecision = "float32"
        self.placement = Placement()
        self.preamble: Preamble | None = next(filter(None, (part.preamble for part in task.method)), None)
        self.answers: Sequence[Sequence[Any]] = []
        """For each class, the token ids (or, for an API, the text) that fill each mask of a demonstration."""
        self.set_state({}, None)

    @property
    def fields(self) -> tuple[str, ...]:
        """The names of the text fields that each row must have."""
        return self.task.template.fields

    @property
    def members(self) -> Sequence["Predictor"]:
        """The predictors that this one is made of. A single model is its own only member."""
        return [self]

    @property
    def model_name(self) -> str | None:
        """The value of the `model` option for an estimator that has loaded this predictor."""
        return None if self.members[0] is self else self.members[0].model_name

    def describe(self) -> dict[str, Any]:
        """Return this predictor's entries for the manifest. The task, arrays and stored rows are saved separately."""
        raise JaxpromptError(
            f"A {type(self).__name__} cannot be saved. Train a model from it with 'cotrain' or 'pet', and save that."
        )

    @classmethod
    def restore(cls, saved: SavedModel) -> "Predictor":
        """Build the predictor that `describe` described. Its arrays and stored rows are then given to `set_state`."""
        raise NotImplementedError

    def place(self, options: Options, layers: Layers = 0) -> None:
        """Apply the options that say where the predictor runs. `layers` are the layers that are about to be trained."""
        for member in self.members:
            if member is not self:
                member.place(options, layers)
        self.placement = self.members[0].placement

    def describe_members(self) -> list[dict[str, Any]]:
        """Return each member's `template`, `words`, `weight` and `score`, or nothing if this is not an ensemble."""
        return []

    def outputs(self, rows: Sequence[Row], progress: Progress) -> Outputs:
        """Return the logits, and whatever else this predictor learns about the rows in the same pass."""
        return Outputs(self.logits(rows, progress))

    def as_function(self) -> PureFunction:
        """Return the predictor as a pure function of its parameters."""
        raise JaxpromptError(_NOT_A_FUNCTION)

    def encode(self, rows: Sequence[Row]) -> Any:
        """Turn rows into the inputs of the function that `as_function` returns."""
        raise JaxpromptError(_NOT_A_FUNCTION)

    def with_params(self, params: Params) -> "Predictor":
        """Return a copy that uses `params`, which have the names and shapes that `as_function` gives."""
        raise NotImplementedError

    def for_task(self, task: Task) -> Self:
        """Return an untrained predictor for `task` that uses the same underlying model."""
        raise NotImplementedError

    def score(
        self, rows: Sequence[Row], chosen: Chosen, progress: Progress, whole_vocabulary: bool = False
    ) -> np.ndarray:
        """Return uncorrected `[N, C]` logits from one prompt for each row, with the demonstrations in `chosen`.

        With `whole_vocabulary`, the logits are the label words' log-probabilities over the whole vocabulary.
        """
        raise NotImplementedError

    def fitting_ranks(self, rows: Sequence[Row], shown: Sequence[Sequence[Answered]]) -> Iterable[Container[int]]:
        """Return, for each row, the ranks of those demonstrations in `shown` that fit before its prompt."""
        raise NotImplementedError

    def truncates(self, rows: Sequence[Row]) -> list[bool]:
        """Return, for each row, whether its text is cut to fit `max_length`."""
        each = [member.truncates(rows) for member in self.members if member is not self]
        return np.any(each, axis=0).tolist() if each else [False] * len(rows)

    @property
    def most_tokens(self) -> int:
        """The number of tokens of a row that every member reads."""
        return min(member.task.max_length for member in self.members)

    def inspect(self, rows: Sequence[Row], top_words: int) -> list[dict[str, Any]]:
        """Return each row's `prompt`, its `tokens`, what was `truncated`, and the `top_words` at each mask."""
        raise NotImplementedError

    def logits(self, rows: Sequence[Row], progress: Progress = no_progress) -> np.ndarray:
        """Return the final `[N, C]` logits of `rows`, corrected and averaged over the draws of demonstrations."""
        chosen = self.choose(rows, draws=self.draws())
        return self.concluded(rows, chosen, self.score(list(rows) * self.draws(), chosen, progress))

    def probabilities(self, logits: np.ndarray) -> np.ndarray:
        """Return the `[N, C]` probabilities for `logits`: a softmax, or a sigmoid if the task is multi-label."""
        require_finite(logits.max(axis=1))
        return expit(logits.astype(np.float64)) if self.task.sets else softmax(logits.astype(np.float64), axis=1)

    def concluded(self, rows: Sequence[Row], chosen: Chosen, scores: np.ndarray) -> np.ndarray:
        """Return the final `[N, C]` logits, by correcting the `[draws * N, C]` scores and averaging over the draws."""
        draws = self.draws()
        logits = self.corrected(list(rows) * draws, chosen, scores)
        return logits if draws == 1 else np.asarray(average_log_probs(logits.reshape(draws, len(rows), -1)))

    def corrected(self, rows: Sequence[Row], chosen: Chosen, logits: np.ndarray) -> np.ndarray:
        """Return the `[N, C]` logits after every component's `correct` hook has been applied."""
        for part in self.task.method:
            logits = part.correct(self, rows, chosen, logits)
        return logits

    def set_state(self, trained_params: Params, memory: Memory | None) -> None:
        """Replace the trained parameters and the stored examples, and clear the cache."""
        self.trained_params, self.memory = trained_params, memory
        self.cache: dict[Any, Any] = {}
        """Values computed from the trained parameters and stored examples, which are valid until those change."""

    def remembered(self) -> Memory:
        """Return the stored examples. One of the components must have `keeps_examples` set."""
        assert self.memory is not None, "no component of this method keeps examples"
        return self.memory

    def draws(self, dev: bool = False) -> int:
        """Return how many random prompts a prediction averages over. `dev` is true during validation."""
        return max(part.draws(dev) for part in self.task.method)

    def prompts_per_row(self) -> int:
        """Return how many prompts are run to predict one row, for progress bars."""
        return self.draws()

    def choose(self, rows: Sequence[Row], randoms: Sequence[Generator] | None = None, draws: int = 1) -> Chosen:
        """Return the indices of the demonstrations for each row of `list(rows) * draws`.

        Without `randoms`, each choice is seeded by the task's seed, the number of the draw and the row's text.
        """
        if (context := self.task.method.filling("context")) is None:
            return [()] * (len(rows) * draws)
        if randoms is None:
            marks = list(map(row_mark, rows))
            randoms = [
                np.random.default_rng([self.task.seed, 1, draw, mark]) for draw in range(draws) for mark in marks
            ]
        return context.demonstrate(self, list(rows) * draws, randoms)

    def as_fitted(self, rows: Sequence[Row], chosen: Chosen) -> Chosen:
        """Return `chosen`, with `DROPPED` in place of each demonstration that does not fit in its row's prompt."""
        if not (self.preamble and any(chosen)):
            return chosen
        return [
            [at if rank in kept else DROPPED for rank, at in enumerate(places)]
            for places, kept in zip(chosen, self.fitting_ranks(rows, self.present(chosen)), strict=True)
        ]

    def present(self, chosen: Chosen) -> list[list[Answered]]:
        """Return the chosen examples with their answers, in prompt order, or `[]` if the method shows none."""
        context = self.task.method.filling("context")
        return [context.present(self, places) for places in chosen] if context else []

    def demonstrations(self, rows: Sequence[Row], randoms: Sequence[Generator] | None = None) -> list[list[Answered]]:
        """Choose each row's demonstrations and return them with their answers, or `[]` if the method shows none."""
        return self.present(self.choose(rows, randoms))

    def arrays_for(self, rows: Sequence[Row]) -> Params:
        """Return the arrays that the components store with these rows, each with one entry for each row."""
        return {}


class ProbabilityPredictor(Predictor):
    """A predictor that also gives the token probabilities of several prompts, for co-training's label model."""

    def views(self, rows: Sequence[Row], progress: Progress) -> np.ndarray:
        """Return the `[N, K, V]` probabilities of K prompts: first of each class's words, then of other tokens.

        The first call fixes the set of tokens.
        """
        raise NotImplementedError

    def priors(self) -> np.ndarray:
        """Return the `[K, C]` class probabilities that each prompt gives to content-free inputs."""
        raise NotImplementedError
