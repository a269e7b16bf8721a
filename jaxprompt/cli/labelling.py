"""The commands that help a person to label rows."""

from dataclasses import dataclass
from typing import Annotated

import tyro
from tyro.conf import Positional

from jaxprompt.cli.arguments import FILE_ARGUMENT, DescriptionsFile, Reading
from jaxprompt.cli.hosts import Flag
from jaxprompt.cli.using import Using
from jaxprompt.options import SUGGESTED_ROWS
from jaxprompt.progress import say


@dataclass(kw_only=True)
class _Listing(Reading):
    """The options of a command that writes some of a file's rows."""

    data: Annotated[Positional[str], FILE_ARGUMENT]
    out: str = "-"
    """The .xlsx, .csv, .tsv, .jsonl or .parquet file to write. By default, JSON Lines go to standard output."""
    overwrite: Flag = False
    """Let --out replace any file. Otherwise it replaces only an unedited earlier output."""


@dataclass(kw_only=True)
class Suggest(Using, _Listing):
    """Write the rows that are most worth labelling next, with an empty label to fill in."""

    rows: int = SUGGESTED_ROWS
    """The number of rows to choose."""

    def run(self) -> None:
        model = self.open("suggest")
        data = self.table(self.data, model, "train")
        model.suggest(data, self.out, rows=self.rows, columns=self.column_map, overwrite=self.overwrite)
        say(
            self.verbose and self.out != "-",
            f"Fill in the column 'label' of {self.out}, and give it to `jaxprompt fit` with your other labelled files.",
        )


@dataclass(kw_only=True)
class ReviewLabels(_Listing):
    """Write labelled rows with the likeliest wrong labels first, and name the classes that are hard to tell apart."""

    rows: int | None = None
    """The number of rows to write. By default, all are written."""
    descriptions: DescriptionsFile = None
    method: Annotated[str, tyro.conf.arg(metavar="auto:SETTING=VALUE")] = "auto"
    """The settings of the method auto, such as auto:fast=true."""
    verbose: bool = True
    """Print progress and a summary on standard error."""

    def run(self) -> None:
        from jaxprompt import PromptClassifier

        model = PromptClassifier(method=self.method, descriptions=self.descriptions, verbose=self.verbose)
        data = self.table(self.data, model, "train")
        model.review(data, out=self.out, rows=self.rows, columns=self.column_map, overwrite=self.overwrite)
