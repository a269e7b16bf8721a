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
    """The folder of a saved generator, or a generative model's Hugging Face name or folder."""
    template: Templates = ()
    max_length: int | None = None
    """The maximum number of tokens in a prompt. Longer texts are truncated at the end. The default is 512."""
    out: str | None = None
    """The .jsonl, .csv, .tsv, .parquet or .xlsx file to write. By default, JSON Lines go to standard output."""
    overwrite: Flag = False
    """Let --out replace any file. Otherwise it replaces only an unedited earlier output."""
    backbone: str | None = None
    """The new location of a saved generator's backbone, if it has moved."""
    precision: Precision = None
    devices: int | Literal["all"] | None = None
    """The number of this host's devices to use. By default, all are used."""
    shard: bool | None = None
    """Shard the weights across the devices. By default, they are sharded only if they do not fit on one device."""
    verbose: bool = True
    """Print progress, and which columns were chosen, on standard error."""


@dataclass(kw_only=True)
class Generate(Writing, _Generating):
    """Write each row with a generated text."""

    seed: int | None = None
    """The random seed for sampling. What is sampled for a row depends on this seed and the row's text."""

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
    """Load the saved generator that the command names, or build a zero-shot one.

    A saved generator keeps its decoding options, except those that the command sets.
    """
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
