"""The commands that run a generator."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from tyro.conf import Positional

from jaxprompt.cli.arguments import FILE_ARGUMENT, Precision, Reading, Templates, options_of
from jaxprompt.cli.hosts import Flag, Hosts
from jaxprompt.cli.imports import Imports
from jaxprompt.errors import JaxpromptError
from jaxprompt.options import GENERATOR, GeneratorOptions, Scoring, Writing

if TYPE_CHECKING:
    from jaxprompt.estimators.generator import PromptGenerator


@dataclass(kw_only=True)
class _Generating(Reading, Hosts, Imports):
    data: Annotated[Positional[str], FILE_ARGUMENT]
    model: str = GENERATOR
    """A saved generator, or a generative model's hub name or folder."""
    template: Templates = ()
    max_length: int | None = None
    """The most tokens in a prompt; texts lose their tails to fit. By default 512."""
    out: str | None = None
    """A .jsonl, .csv, .tsv, .parquet or .xlsx file. By default, JSON Lines go to standard output."""
    overwrite: Flag = False
    """Let --out replace any file. Otherwise it replaces only an unedited earlier output."""
    backbone: str | None = None
    """Where a saved generator's backbone is, if it has moved."""
    precision: Precision = None
    devices: int | Literal["all"] | None = None
    shard: bool | None = None
    verbose: bool = True


@dataclass(kw_only=True)
class Generate(Writing, _Generating):
    """Write each row with a generated text."""

    seed: int | None = None
    """With a row's text, it fixes what is sampled."""

    def run(self) -> None:
        generator = open_generator(self)
        data = self.table(self.data, generator, "test")
        generator.generate_file(data, self.out, columns=self.column_map, overwrite=self.overwrite)


@dataclass(kw_only=True)
class Score(Scoring, _Generating):
    """Write each row with its BARTScore: how likely the model finds its target, given its text."""

    def run(self) -> None:
        generator, settings = open_generator(self), options_of(self, Scoring)
        data = self.table(self.data, generator, "test")
        generator.score_file(data, self.out, columns=self.column_map, overwrite=self.overwrite, **settings)


def open_generator(command: Any) -> "PromptGenerator":
    """A saved one keeps the way of writing that it was fitted with, but for the options that the command gives."""
    from jaxprompt import PromptGenerator
    from jaxprompt.persistence.folder import saved_kind

    folder, command.devices = Path(os.path.expanduser(command.model)), command.connect(command.devices)
    given = {name: value for name, value in options_of(command, GeneratorOptions).items() if value is not None}
    if saved_kind(folder) is None:
        return PromptGenerator(**given)
    if given.keys() & {"template", "max_length"}:
        raise JaxpromptError(f"{command.model} has its own prompt. Leave out --template and --max-length.")
    del given["model"]
    saved = PromptGenerator.load(folder, backbone=command.backbone, devices=command.devices, shard=command.shard)
    return saved.set_params(**given)
