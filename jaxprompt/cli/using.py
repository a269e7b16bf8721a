"""The options of the commands that run a classifier, and how they find their model."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import tyro

import jaxprompt
from jaxprompt.cli.arguments import (
    DescriptionsFile,
    Files,
    Kind,
    Precision,
    Templates,
    Words,
    options_of,
)
from jaxprompt.cli.hosts import Flag, Hosts
from jaxprompt.cli.imports import Imports
from jaxprompt.errors import JaxpromptError
from jaxprompt.options import Inference


@dataclass(kw_only=True)
class Using(Inference, Hosts, Imports):
    """The options of a command that runs a saved classifier, or a backbone zero-shot."""

    model: str | None = None
    template: Templates = ()
    words: Words = ()  # type: ignore[assignment]
    backbone: Annotated[tuple[str, ...], tyro.conf.UseAppendAction, tyro.conf.arg(metavar="FOLDER")] = ()
    """The new location of a saved model's backbone, if it has moved. Repeat the option if several have moved."""
    descriptions: DescriptionsFile = None
    precision: Precision = None  # type: ignore[assignment]
    calibrate: Flag = False
    """Correct the prompt's bias towards some classes. This applies to zero-shot prediction only."""
    probabilities: Files = ()
    kind: Kind | None = None
    """The task, when a backbone is used zero-shot. A saved model already records its task."""

    def saved_kind(self) -> str | None:
        from jaxprompt.persistence.folder import saved_kind

        return saved_kind(Path(os.path.expanduser(self.model))) if self.model else None

    def chosen_kind(self) -> str:
        return self.kind or self.saved_kind() or "classifier"

    def open(self, command: str) -> Any:
        """Load the saved model or build a zero-shot one, after checking that it has the method named `command`."""
        kind, self.devices = self.chosen_kind(), self.connect(self.devices)
        estimator = estimator_class("classifier" if kind == "generator" or kind not in jaxprompt.KINDS else kind)
        if not hasattr(estimator, command):
            raise JaxpromptError(f"A model of --kind {kind} does not support {command}.")
        if self.saved_kind() is None:
            if self.words or self.descriptions or self.probabilities or kind == "probe":
                return estimator(**options_of(self, Inference), method="calibrate" if self.calibrate else None)
            problem = f"{self.model} is not a saved classifier" if self.model else "There is no model"
            if self.model and not os.path.exists(os.path.expanduser(self.model)):
                problem += ": there is no such folder"
            raise JaxpromptError(
                f"{problem}. Pass --model with a folder that "
                "`jaxprompt fit` wrote, or predict zero-shot, with --descriptions classes.csv or as with "
                "--words negative=terrible positive=great."
            )
        if self.descriptions:
            raise JaxpromptError(f"{self.model} has its own classes. To change them, fit again with --descriptions.")
        if self.words or self.probabilities or self.calibrate or self.template or self.max_length is not None:
            raise JaxpromptError(
                f"{self.model} has its own prompt. "
                "Leave out --template, --words, --max-length, --calibrate and --probabilities."
            )
        saved = estimator.load(
            self.model,
            backbone=self.backbone,
            mmap=True,
            devices=self.devices,
            shard=self.shard,
            endpoint=self.endpoint,
            concurrency=self.concurrency,
        )
        return saved.set_params(precision=self.precision or saved.precision, verbose=self.verbose)


def estimator_class(kind: str) -> Any:
    return getattr(jaxprompt, jaxprompt.KINDS[kind])
