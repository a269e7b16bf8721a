"""The options of a classifier, defined once for Python and the command line. Importing this is cheap."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any, Literal

from jaxprompt.errors import JaxpromptError, suggest

_MOST_STEPS = 1_000_000


@dataclass(eq=False, repr=False)
class Inference:
    """The options that prediction has as well as training."""

    model: str | os.PathLike[str] = "FacebookAI/roberta-base"
    """A language model's hub name or folder, or its name at `endpoint`. To predict, a saved classifier too."""
    template: str | None = None
    """Such as '{text} It was {mask}.' By default, a generic one."""
    words: Mapping[Any, str | Sequence[str]] | None = None
    """Each class's label word or words. By default, class vectors are learned instead."""
    max_length: int | None = None
    """The most tokens in a prompt; texts lose their tails to fit. By default 512, or the model's limit if lower."""
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """Of the matrix products. 'auto' is bfloat16 where the hardware is faster with it."""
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
    """A method's name, a configured method, or a list of them. By default 'cloze'."""
    views: Sequence[str] | None = None
    """Other templates of the same fields, for the second views of 'supcon'. By default, generic ones."""
    recipe: Literal["short", "paper"] = "short"
    """Where the next four options get their defaults. 'paper' is LM-BFF's 1000 steps on all layers."""
    steps: int | None = None
    """Optimiser steps. Giving a number also turns off stopping when the loss is flat."""
    learning_rate: float | None = None
    """Adam's peak rate."""
    batch_size: int | None = None
    """Examples per step."""
    train_layers: int | Literal["all"] | None = None
    """Train the top N layers, or 'all' of them and the embeddings. 0 freezes the backbone."""
    seed: int = 0
    """Fixes the order of the examples and the dropout."""


MACHINE_OPTIONS = ("verbose", "devices", "shard", "endpoint", "concurrency", "probabilities")
"""They say where the work runs, and are never saved."""


def check_options(options: Options) -> None:
    check_count("seed", options.seed, 0, 2**32 - 1)
    for name, most in (("steps", _MOST_STEPS), ("batch_size", 65_536), ("max_length", math.inf)):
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
    for name, choices in (("precision", ("auto", "float32", "bfloat16")), ("recipe", ("short", "paper"))):
        if (value := getattr(options, name)) not in choices:
            raise JaxpromptError(f"Unknown {name} {value!r}. {suggest(value, choices)}")
    if not isinstance(options.model, str | os.PathLike):
        raise JaxpromptError(f"model must be a hub name or a folder, not {options.model!r}.")


def check_count(name: str, value: Any, least: int, most: float = math.inf) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) <= most:
        span = f"of at least {least}" if most == math.inf else f"from {least} to {most:,}"
        raise JaxpromptError(f"{name} must be a whole number {span}, not {value!r}.")
