"""The options of a classifier, defined once for Python and the command line. Importing this is cheap."""

import math
import os
from collections.abc import Mapping, Sequence, Sized
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any, Literal, get_args

from jaxprompt.errors import JaxpromptError, listing, suggest

MOST_STEPS = 1_000_000
MASKED_MODEL, GENERATOR = "FacebookAI/roberta-base", "google/flan-t5-base"
PrecisionName = Literal["auto", "float32", "bfloat16", "int8"]
OptimizerName = Literal["adam", "adamw", "sgd", "lion", "rmsprop", "adagrad", "adafactor"]
ScheduleName = Literal["linear", "cosine", "constant"]
LabelWords = Mapping[Any, str | Sequence[str]]


@dataclass(eq=False, repr=False)
class Inference:
    """The options that prediction has as well as training."""

    model: str | os.PathLike[str] | None = None
    """A language model's hub name or folder, or its name at `endpoint`. To predict, a saved classifier too.
    By default FacebookAI/roberta-base, or what 'auto' chooses."""
    template: str | Sequence[str] | None = None
    """Such as '{text} It was {mask}.' Several make an ensemble. By default, one is chosen."""
    words: LabelWords | Sequence[LabelWords] | None = None
    """Each class's label word or words, for all templates or for each. Training needs none."""
    max_length: int | None = None
    """The most tokens in a prompt; texts lose their tails to fit. By default 512, or the model's limit if lower."""
    precision: PrecisionName = "auto"
    """Of the matrix products. 'auto' is bfloat16 where the hardware is faster with it. 'int8' only predicts."""
    verbose: bool = True
    """Show progress, and the columns chosen, on standard error."""
    devices: int | Literal["all"] | None = field(default=None, kw_only=True)
    """How many of this host's devices to use; by default all of them. 'all' adds those of the other hosts."""
    shard: bool | None = field(default=None, kw_only=True)
    """Divide the weights and the optimiser's state among the devices. By default, when one cannot hold them."""
    endpoint: str | None = field(default=None, kw_only=True)
    """An OpenAI-compatible server to send the prompts to, such as http://127.0.0.1:8080/v1."""
    concurrency: int = field(default=8, kw_only=True)
    """The most requests to have open at once."""
    probabilities: Sequence[str] | None = field(default=None, kw_only=True)
    """Files of saved probabilities, which stand in for a model."""


@dataclass(eq=False, repr=False)
class Options(Inference):
    method: Any = None
    """A method's name, a configured method, or a list of them. By default 'auto' or, to tune a model, 'cloze'."""
    views: Sequence[str] | None = None
    """Other templates of the same fields, for the second views of 'supcon'. By default, generic ones."""
    recipe: Literal["short", "paper"] = "short"
    """Where the next four options get their defaults. 'paper' is LM-BFF's 1000 steps on all layers."""
    steps: int | None = None
    """Optimiser steps. Giving a number also turns off stopping when the loss is flat."""
    learning_rate: float | None = None
    """The peak learning rate."""
    batch_size: int | None = None
    """The number of examples in a batch."""
    train_layers: int | Literal["all"] | None = None
    """Train the top N layers, or 'all' of them and the embeddings. 0 freezes the backbone."""
    seed: int = 0
    """Fixes the order of the examples and the dropout."""
    optimizer: Any = field(default=None, kw_only=True)
    """'adam' (the default), 'adamw', 'sgd', 'lion', 'rmsprop', 'adagrad', 'adafactor', or an optax transformation."""
    weight_decay: float | None = field(default=None, kw_only=True)
    """Decoupled weight decay, as in AdamW. By default 0, or 0.01 for 'adamw'."""
    warmup: float | None = field(default=None, kw_only=True)
    """The fraction of the steps over which the learning rate rises. By default the recipe's."""
    schedule: ScheduleName | None = field(default=None, kw_only=True)
    """How the learning rate falls after the warm-up. By default 'linear'."""
    check_every: int | None = field(default=None, kw_only=True)
    """The number of steps between checks on the dev rows. By default the recipe's."""
    gradient_accumulation: int | None = field(default=None, kw_only=True)
    """The number of batches whose gradients are averaged for each step. By default 1."""
    checkpoint: str | os.PathLike[str] | None = field(default=None, kw_only=True)
    """A folder for checkpoints. If the same fit was interrupted earlier, it resumes from there."""


@dataclass(eq=False, repr=False, kw_only=True)
class Writing:
    """How a generator chooses its tokens."""

    max_new_tokens: int | None = None
    """The most tokens to write. By default 64."""
    beams: int | None = None
    """More than 1 is beam search. By default the likeliest token is taken."""
    temperature: float | None = None
    """Above 0, tokens are sampled."""
    top_k: int | None = None
    """Sample among this many of the likeliest tokens."""
    top_p: float | None = None
    """Sample among the likeliest tokens that make up this much probability."""
    no_repeat: int | None = None
    """Write no run of this many tokens twice."""
    stop: str | None = None
    """The text ends before this, such as a line break (in a shell, $'\\n')."""
    combine: Literal["tokens", "rescore"] | None = None
    """Several templates average each token's probabilities (the default), or each writes and all score the texts."""


@dataclass(eq=False, repr=False)
class GeneratorOptions(Options, Writing):
    model: str | os.PathLike[str] | None = GENERATOR


@dataclass(eq=False, repr=False, kw_only=True)
class Searching:
    """The options of a search for prompts."""

    find: tuple[Literal["words", "templates", "triggers"], ...] = ()
    """By default, whichever of the words and the template is not given; with both, templates."""
    candidates: int = 16
    """Templates that T5 writes in each form, and sets of words kept for each template."""
    finalists: int = 6
    """Of the prompts found, how many are tuned and ranked on dev."""
    writer: str = "google-t5/t5-base"
    """The T5 model that writes templates."""
    near: bool = False
    """Look for words only among those nearest to the words given."""
    triggers: int = 3
    """How many trigger words go before the mask, unless the template places them with {soft}."""
    iterations: int = 12
    """Of the search for triggers."""


@dataclass(eq=False, repr=False, kw_only=True)
class Scoring:
    """The options of BARTScore."""

    direction: Literal["forward", "backward", "both"] = "forward"
    """The target given the text, the text given the target, or the mean of the two."""
    phrases: tuple[str, ...] = ()
    """Each in turn opens what is scored, and is scored with it, as 'In brief' does."""
    references: Literal["mean", "max"] = "mean"
    """What to make of a row's several targets."""


MACHINE_OPTIONS = ("verbose", "devices", "shard", "endpoint", "concurrency", "probabilities", "checkpoint")
"""The options that say where the work runs. They are never saved with a model."""
OPTIMIZER_OPTIONS = ("optimizer", "weight_decay", "warmup", "schedule")
TRAINING_OPTIONS = (
    *("steps", "learning_rate", "batch_size", "train_layers", "check_every", "gradient_accumulation"),
    *OPTIMIZER_OPTIONS,
)
"""The options that only apply when weights are trained."""
CUSTOM_OPTIMIZER = "custom"
"""What a saved model records in place of an optax transformation."""


def given_options(options: Options, names: Sequence[str]) -> list[str]:
    """Return those of `names` that have been set."""
    values = {name: getattr(options, name) for name in names}
    return [
        name
        for name, value in values.items()
        if value is not None and not (isinstance(value, Sized) and not len(value))
    ]


def check_options(options: Options) -> None:
    check_count("seed", options.seed, 0, 2**32 - 1)
    for name, most in (
        ("steps", MOST_STEPS),
        ("batch_size", 65_536),
        ("max_length", math.inf),
        ("check_every", math.inf),
        ("gradient_accumulation", 4096),
    ):
        if (value := getattr(options, name)) is not None:
            check_count(name, value, 1, most)
    if options.train_layers not in (None, "all"):
        check_count("train_layers, if it is not 'all',", options.train_layers, 0)
    if options.devices not in (None, "all"):
        check_count("devices, if it is not 'all',", options.devices, 1)
    if options.shard not in (None, True, False):
        raise JaxpromptError(f"shard must be true, false or None, not {options.shard!r}.")
    check_count("concurrency", options.concurrency, 1, 1024)
    if options.endpoint is not None and (options.probabilities or not isinstance(options.endpoint, str)):
        raise JaxpromptError("endpoint is one address, and cannot be given with probabilities.")
    rate = options.learning_rate
    if rate is not None and not (isinstance(rate, Real) and 0 < float(rate) < math.inf):
        raise JaxpromptError(f"learning_rate must be a number above 0, not {rate!r}.")
    for name, choices in (("precision", get_args(PrecisionName)), ("recipe", ("short", "paper"))):
        if (value := getattr(options, name)) not in choices:
            raise JaxpromptError(f"Unknown {name} {value!r}. {suggest(value, choices)}")
    if not isinstance(options.model, str | os.PathLike | None):
        raise JaxpromptError(f"model must be a hub name or a folder, not {options.model!r}.")
    if not isinstance(options.checkpoint, str | os.PathLike | None):
        raise JaxpromptError(f"checkpoint must be the name of a folder, not {options.checkpoint!r}.")
    _check_optimizer(options)


def _check_optimizer(options: Options) -> None:
    for name, limit in (("weight_decay", math.inf), ("warmup", 1)):
        if (value := getattr(options, name)) is not None and not (
            isinstance(value, Real) and 0 <= float(value) < limit
        ):
            raise JaxpromptError(f"{name} must be a number from 0{' to below 1' * (limit == 1)}, not {value!r}.")
    if options.schedule not in (None, *get_args(ScheduleName)):
        raise JaxpromptError(
            f"Unknown schedule {options.schedule!r}. {suggest(options.schedule, get_args(ScheduleName))}"
        )
    optimizer, names = options.optimizer, get_args(OptimizerName)
    if isinstance(optimizer, str | None):
        if optimizer not in (None, CUSTOM_OPTIMIZER, *names):
            raise JaxpromptError(f"Unknown optimizer {optimizer!r}. {suggest(optimizer, names)}")
    elif not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise JaxpromptError(
            f"optimizer must be a name or a transformation such as optax.adamw(1e-5), not {optimizer!r}."
        )
    elif ignored := given_options(options, ("learning_rate", "weight_decay", "warmup", "schedule")):
        raise JaxpromptError(
            f"An optax transformation is used exactly as it is, so {listing(ignored)} would have no effect. "
            "Set that in the transformation, or give optimizer as a name."
        )


def check_trainable(options: Options) -> None:
    if options.optimizer == CUSTOM_OPTIMIZER:
        raise JaxpromptError(
            "This model was trained with an optax transformation, which a saved folder cannot hold. "
            "Pass it again with set_params(optimizer=...)."
        )
    if options.precision == "int8":
        raise JaxpromptError(
            "int8 is for prediction. Fit without it, and then predict with --precision int8 "
            "(in Python, set_params(precision='int8'))."
        )


def check_writing(options: Writing) -> None:
    for name, most in (("max_new_tokens", 8192), ("beams", 256), ("top_k", math.inf), ("no_repeat", 64)):
        if (value := getattr(options, name)) is not None:
            check_count(name, value, 1, most)
    temperature, top_p = options.temperature, options.top_p
    if temperature is not None and not (isinstance(temperature, Real) and 0 <= float(temperature) < math.inf):
        raise JaxpromptError(f"temperature must be a number from 0, not {temperature!r}.")
    if top_p is not None and not (isinstance(top_p, Real) and 0 < float(top_p) <= 1):
        raise JaxpromptError(f"top_p must be above 0 and at most 1, not {top_p!r}.")
    if temperature and (options.beams or 1) > 1:
        raise JaxpromptError("Beam search does not sample. Give beams or a temperature, not both.")
    if temperature is None and (options.top_k or top_p):
        raise JaxpromptError("top_k and top_p narrow sampling. Give a temperature too, such as 1.")
    if options.stop is not None and not isinstance(options.stop, str):
        raise JaxpromptError(f"stop is one string, not {options.stop!r}.")
    if options.combine not in (None, "tokens", "rescore"):
        raise JaxpromptError(f"Unknown combine {options.combine!r}. {suggest(options.combine, ('tokens', 'rescore'))}")


def check_count(name: str, value: Any, least: int, most: float = math.inf) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) <= most:
        span = f"of at least {least}" if most == math.inf else f"from {least} to {most:,}"
        raise JaxpromptError(f"{name} must be a whole number {span}, not {value!r}.")
