"""The estimators' options, defined once for Python and the command line. This module does not import JAX."""

import math
import os
from collections.abc import Mapping, Sequence, Sized
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any, Literal, get_args

from jaxprompt.errors import JaxpromptError, listing, suggest

MOST_STEPS = 1_000_000
TARGET_ACCURACY, SUGGESTED_ROWS = 0.95, 40
MASKED_MODEL, GENERATOR = "FacebookAI/roberta-base", "google/flan-t5-base"
PrecisionName = Literal["auto", "float32", "bfloat16", "int8"]
OptimizerName = Literal["adam", "adamw", "sgd", "lion", "rmsprop", "adagrad", "adafactor"]
ScheduleName = Literal["linear", "cosine", "constant"]
LabelWords = Mapping[Any, str | Sequence[str]]


@dataclass(eq=False, repr=False)
class Inference:
    """The options that apply to both prediction and training."""

    model: str | os.PathLike[str] | None = None
    """A language model's Hugging Face name or folder, or its name at `endpoint`. Commands that predict also accept the
    folder of a saved model. The default is FacebookAI/roberta-base, or the models that the method 'auto' chooses."""
    template: str | Sequence[str] | None = None
    """The prompt template, such as '{text} It was {mask}.' Several templates make an ensemble. By default, one is
    chosen for you."""
    words: LabelWords | Sequence[LabelWords] | None = None
    """The label word or words of each class, given once for all templates or once for each. They are optional when you
    train."""
    max_length: int | None = None
    """The maximum number of tokens in a prompt. Longer texts are truncated at the end. The default is 512, or the
    model's limit if that is lower. By default the method 'auto' reads longer texts too, in several windows."""
    precision: PrecisionName = "auto"
    """The precision of matrix products. 'auto' uses bfloat16 on hardware where that is faster. 'int8' is for prediction
    only."""
    verbose: bool = True
    """Print progress, and which columns were chosen, on standard error."""
    devices: int | Literal["all"] | None = field(default=None, kw_only=True)
    """The number of this host's devices to use. By default, all are used. 'all' also uses those of the other hosts."""
    shard: bool | None = field(default=None, kw_only=True)
    """Shard the weights and the optimizer state across the devices. By default, they are sharded only if they do not
    fit on one device."""
    endpoint: str | None = field(default=None, kw_only=True)
    """The URL of an OpenAI-compatible server to send the prompts to, such as http://127.0.0.1:8080/v1."""
    concurrency: int = field(default=8, kw_only=True)
    """The maximum number of simultaneous requests to the endpoint."""
    probabilities: Sequence[str] | None = field(default=None, kw_only=True)
    """Files of saved class probabilities to use instead of running a model."""
    descriptions: Any = field(default=None, kw_only=True)
    """The classes, as a dictionary from each label to a description, a list of names, or a file of either. With these,
    the method 'auto' needs no labelled rows."""


@dataclass(eq=False, repr=False)
class Options(Inference):
    """The options that every estimator takes: those of `Inference`, and those for training."""

    method: Any = None
    """A method's name, a configured method object, or a list of these. The default is 'auto'. If you pass `model` or a
    training option such as `steps`, the default is to fine-tune with 'cloze'."""
    views: Sequence[str] | None = None
    """Alternative templates with the same fields, from which 'supcon' builds each example's second view. By default,
    generic templates are used."""
    recipe: Literal["short", "paper"] = "short"
    """The set of defaults for the number of steps, learning rate, batch size and trained layers. 'paper' follows
    LM-BFF, and trains all layers for 1000 steps."""
    steps: int | None = None
    """The number of optimizer steps. Setting it also turns off early stopping when the loss plateaus."""
    learning_rate: float | None = None
    """The peak learning rate."""
    batch_size: int | None = None
    """The number of examples in a batch."""
    train_layers: int | Literal["all"] | None = None
    """The number of top layers to train. 'all' trains every layer and the embeddings, and 0 freezes the backbone."""
    seed: int = 0
    """The random seed for the order of the examples and for dropout."""
    optimizer: Any = field(default=None, kw_only=True)
    """The optimizer: 'adam' (the default), 'adamw', 'sgd', 'lion', 'rmsprop', 'adagrad', 'adafactor', or an optax
    transformation."""
    weight_decay: float | None = field(default=None, kw_only=True)
    """The decoupled weight decay, as in AdamW. The default is 0, or 0.01 for 'adamw'."""
    warmup: float | None = field(default=None, kw_only=True)
    """The fraction of the steps over which the learning rate rises. The recipe sets the default."""
    schedule: ScheduleName | None = field(default=None, kw_only=True)
    """How the learning rate decays after the warm-up. The default is 'linear'."""
    check_every: int | None = field(default=None, kw_only=True)
    """The number of steps between evaluations on the dev set. The recipe sets the default."""
    gradient_accumulation: int | None = field(default=None, kw_only=True)
    """The number of batches whose gradients are averaged for each step. The default is 1."""
    class_weight: Any = field(default=None, kw_only=True)
    """How much each class's training rows count. 'balanced' makes every class count equally, and a dictionary gives
    each label's weight. By default, every row counts equally."""
    checkpoint: str | os.PathLike[str] | None = field(default=None, kw_only=True)
    """A folder for checkpoints. If the same fit was interrupted earlier, it resumes from there."""


@dataclass(eq=False, repr=False, kw_only=True)
class Writing:
    """The decoding options of a generator."""

    max_new_tokens: int | None = None
    """The maximum number of tokens to generate. The default is 64."""
    beams: int | None = None
    """The number of beams for beam search. By default, decoding is greedy."""
    temperature: float | None = None
    """The sampling temperature. Tokens are sampled only if it is above 0."""
    top_k: int | None = None
    """Sample only from this number of the most likely tokens."""
    top_p: float | None = None
    """Sample only from the most likely tokens whose probabilities add up to this value (nucleus sampling)."""
    no_repeat: int | None = None
    """Never generate the same n-gram of this many tokens twice."""
    stop: str | None = None
    r"""End the generated text just before this string, such as a line break (in a shell, $'\n')."""
    combine: Literal["tokens", "rescore"] | None = None
    """How several templates are combined. 'tokens' (the default) averages their probabilities for each token. With
    'rescore', each template generates a text, and all templates score those texts."""


@dataclass(eq=False, repr=False)
class GeneratorOptions(Options, Writing):
    """The options of a generator: the common options, the decoding options, and a different default model."""

    model: str | os.PathLike[str] | None = GENERATOR


@dataclass(eq=False, repr=False, kw_only=True)
class Searching:
    """The options of a search for prompts."""

    find: tuple[Literal["words", "templates", "triggers"], ...] = ()
    """What to search for. By default, the search finds whichever of the label words and the template you did not give.
    If you gave both, it finds templates."""
    candidates: int = 16
    """The number of templates that T5 generates for each layout of text and mask, and the number of label word sets
    kept for each template."""
    finalists: int = 6
    """The number of found prompts that are fine-tuned and ranked on the dev set."""
    writer: str = "google-t5/t5-base"
    """The T5 model that generates templates."""
    near: bool = False
    """Search for label words only among the nearest neighbours of the given words."""
    triggers: int = 3
    """The number of trigger words to put before the mask, unless the template marks their positions with {soft}."""
    iterations: int = 12
    """The number of iterations of the search for trigger words."""


@dataclass(eq=False, repr=False, kw_only=True)
class Scoring:
    """The options of BARTScore."""

    direction: Literal["forward", "backward", "both"] = "forward"
    """'forward' scores the target given the text, 'backward' scores the text given the target, and 'both' averages the
    two."""
    phrases: tuple[str, ...] = ()
    """Prompt phrases such as 'In brief'. Each in turn is put before the scored text and is scored with it."""
    references: Literal["mean", "max"] = "mean"
    """How the scores are combined when a row has several targets."""


MACHINE_OPTIONS = ("verbose", "devices", "shard", "endpoint", "concurrency", "probabilities", "checkpoint")
"""The options that control where and how the work runs. They are never saved with a model."""
OPTIMIZER_OPTIONS = ("optimizer", "weight_decay", "warmup", "schedule")
TRAINING_OPTIONS = (
    *("steps", "learning_rate", "batch_size", "train_layers", "check_every", "gradient_accumulation"),
    *OPTIMIZER_OPTIONS,
)
"""The options that only apply when weights are trained."""
CUSTOM_OPTIMIZER = "custom"
"""What a saved model records in place of an optax transformation."""


def given_options(options: Options, names: Sequence[str]) -> list[str]:
    """Return those of `names` whose value in `options` is neither None nor empty."""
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
        raise JaxpromptError("endpoint must be a single URL, and cannot be used together with probabilities.")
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
    _check_class_weight(options.class_weight)


def _check_class_weight(class_weight: Any) -> None:
    if not isinstance(class_weight, Mapping):
        if not (class_weight is None or (isinstance(class_weight, str) and class_weight == "balanced")):
            raise JaxpromptError(f"class_weight must be 'balanced' or a weight for each label, not {class_weight!r}.")
        return
    for label, weight in class_weight.items():
        if not (isinstance(weight, Real) and 0 <= float(weight) < math.inf):
            raise JaxpromptError(f"The class_weight of {label!r} must be a number of at least 0, not {weight!r}.")


def _check_optimizer(options: Options) -> None:
    for name, limit in (("weight_decay", math.inf), ("warmup", 1)):
        if (value := getattr(options, name)) is not None and not (
            isinstance(value, Real) and 0 <= float(value) < limit
        ):
            raise JaxpromptError(
                f"{name} must be a number {'from 0 to below 1' if limit == 1 else 'of at least 0'}, not {value!r}."
            )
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
        raise JaxpromptError(f"temperature must be a number of at least 0, not {temperature!r}.")
    if top_p is not None and not (isinstance(top_p, Real) and 0 < float(top_p) <= 1):
        raise JaxpromptError(f"top_p must be above 0 and at most 1, not {top_p!r}.")
    if temperature and (options.beams or 1) > 1:
        raise JaxpromptError("Beam search does not sample. Give beams or a temperature, not both.")
    if temperature is None and (options.top_k or top_p):
        raise JaxpromptError("top_k and top_p apply only to sampling. Give a temperature too, such as 1.")
    if options.stop is not None and not isinstance(options.stop, str):
        raise JaxpromptError(f"stop must be one string, not {options.stop!r}.")
    if options.combine not in (None, "tokens", "rescore"):
        raise JaxpromptError(f"Unknown combine {options.combine!r}. {suggest(options.combine, ('tokens', 'rescore'))}")


def check_count(name: str, value: Any, least: int, most: float = math.inf) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) <= most:
        span = f"of at least {least}" if most == math.inf else f"from {least} to {most:,}"
        raise JaxpromptError(f"{name} must be a whole number {span}, not {value!r}.")


def check_share(name: str, value: Any) -> None:
    if not (isinstance(value, Real) and 0 <= float(value) <= 1):
        raise JaxpromptError(f"{name} must be from 0 to 1, not {value!r}.")
