"""The commands that help a person to label rows."""

from dataclasses import dataclass
from typing import Annotated

import tyro
from tyro.conf import Positional

from jaxprompt.cli.arguments import FILE_ARGUMENT, DescriptionsFile, LabelledFiles, Reading
from jaxprompt.cli.hosts import Flag
from jaxprompt.cli.using import Using
from jaxprompt.errors import JaxpromptError
from jaxprompt.options import SUGGESTED_ROWS
from jaxprompt.progress import say


@dataclass(kw_only=True)
class _Listing(Reading):
    """The options of a command that writes some of a file's rows."""

    out: str = "-"
    """The .xlsx, .csv, .tsv, .jsonl or .parquet file to write. By default, JSON Lines go to standard output."""
    overwrite: Flag = False
    """Let --out replace any file. Otherwise it replaces only an unedited earlier output."""


@dataclass(kw_only=True)
class Suggest(Using, _Listing):
    """Write the rows that are most worth labelling next, with an empty label to fill in."""

    data: Annotated[Positional[str], FILE_ARGUMENT]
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

    data: LabelledFiles
    rows: int | None = None
    """The number of rows to write, besides other copies of their texts. By default, all are written."""
    descriptions: DescriptionsFile = None
    method: Annotated[str, tyro.conf.arg(metavar="auto:SETTING=VALUE")] = "auto"
    """The settings of the method auto, such as auto:fast=true."""
    verbose: bool = True
    """Print progress and a summary on standard error."""

    def run(self) -> None:
        from jaxprompt import PromptClassifier

        model = PromptClassifier(method=self.method, descriptions=self.descriptions, verbose=self.verbose)
        if not self.data:
            raise JaxpromptError("Name a file of labelled rows to review.")
        tables = [self.table(name, model, "train") for name in self.data]
        model.review(tables, out=self.out, rows=self.rows, columns=self.column_map, overwrite=self.overwrite)
