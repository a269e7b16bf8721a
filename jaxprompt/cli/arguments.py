"""The options that several commands share, and their conversion to the estimators' Python options."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, fields
from inspect import signature
from typing import TYPE_CHECKING, Annotated, Any, Literal

import tyro

from jaxprompt.cli.hosts import Flag
from jaxprompt.errors import JaxpromptError, listing
from jaxprompt.options import PrecisionName
from jaxprompt.shell import parse_words

if TYPE_CHECKING:
    from jaxprompt.data import Table
    from jaxprompt.estimators.base import Estimator


@dataclass(kw_only=True)
class Reading:
    """The options of a command that reads a file."""

    columns: Annotated[tuple[str, ...], tyro.conf.arg(metavar="FIELD=COLUMN ...")] = ()
    """The column of each field, such as text=sentence label=2. Give a name, or a position counted from 1 (-1 is the
    last). text=Subject,Body joins two columns."""
    header: Flag = False
    """Treat the first row as a header. By default, this is detected."""
    no_header: Flag = False
    """Treat the first row as data."""
    sheet: str | None = None
    """The sheet to read, if the workbook has several."""
    encoding: str | None = None
    """The encoding of a text file, such as cp1250. By default this is detected."""
    delimiter: str | None = None
    """The character between columns, or 'tab', or 'none' for one text per line. By default, this is detected."""

    def table(self, source: str, model: "Estimator", split: str) -> "Table":
        from jaxprompt.data import read

        if self.header and self.no_header:
            raise JaxpromptError("Pass --header or --no-header, not both.")
        header = True if self.header else False if self.no_header else None
        return read(
            source,
            header=header,
            sheet=self.sheet,
            encoding=self.encoding,
            delimiter=self.delimiter,
            expect=model.expected_names(self.column_map),
            split=split,
            annotated=model._annotated,
        )

    @property
    def column_map(self) -> dict[str, str]:
        return pairs_of("--columns", self.columns, "text=sentence label=2")


FILE_ARGUMENT = tyro.conf.arg(
    metavar="FILE",
    help="The data: a CSV, TSV, JSON, JSONL, Parquet or xlsx file, a file with one text per line, "
    "- for standard input, or tfds:NAME.",
)
LabelledFiles = Annotated[
    tyro.conf.Positional[tuple[str, ...]],
    tyro.conf.arg(
        metavar="FILE ...",
        help="The labelled rows: CSV, TSV, JSON, JSONL, Parquet or xlsx files, - for standard input, or tfds:NAME. "
        "If a text is in several files, the last file's label is used.",
    ),
]
Kind = Literal["classifier", "generator", "relation", "typing", "ner", "probe"]
Precision = Annotated[
    PrecisionName | None,
    tyro.conf.arg(help="The precision of matrix products. The default is the saved model's precision, or else auto."),
]
Files = Annotated[
    tuple[str, ...],
    tyro.conf.arg(metavar="FILE ...", help="Files of saved class probabilities to use instead of running a model."),
]
DescriptionsFile = Annotated[
    str | None,
    tyro.conf.arg(
        metavar="FILE",
        help="The classes: a table of label and description, a JSON object, or one name on each line. "
        "With these, no labelled rows are needed.",
    ),
]
Words = Annotated[
    tuple[tuple[str, ...], ...],
    tyro.conf.UseAppendAction,
    tyro.conf.arg(
        metavar="LABEL=WORDS ...",
        help="The label words, such as negative=terrible positive=great,superb. "
        "Write \\, for a comma inside a word. Repeat the option to give each template different words.",
    ),
]
Templates = Annotated[
    tuple[str, ...],
    tyro.conf.UseAppendAction,
    tyro.conf.arg(
        metavar="TEMPLATE",
        help="The prompt template, such as '{text} It was {mask}.' Repeat the option for an ensemble.",
    ),
]


def options_of(command: Any, kind: Any) -> dict[str, Any]:
    """Return the command's values for the fields of the dataclass `kind`.

    A single template, or a single set of label words, is returned by itself rather than in a list.
    """
    options = {field.name: getattr(command, field.name) for field in fields(kind) if hasattr(command, field.name)}
    if options.get("precision", "") is None:
        del options["precision"]
    if "class_weight" in options:
        options["class_weight"] = _class_weight(command.class_weight)
    if "words" in options:
        options["words"] = [_unique("--words", map(parse_words, pairs)) for pairs in command.words if pairs]
    for name in options.keys() & {"template", "words"}:
        options[name] = list(options[name]) if options[name][1:] else next(iter(options[name]), None)
    return options


def _class_weight(items: Sequence[str]) -> str | dict[str, float] | None:
    if list(items) in ([], ["balanced"]):
        return items[0] if items else None
    try:
        return _unique("--class-weight", [(item[: item.rindex("=")], float(item.rpartition("=")[2])) for item in items])
    except ValueError:
        raise JaxpromptError(
            f"--class-weight takes balanced, or pairs as in --class-weight spam=3 ham=1, not {listing(items)}."
        ) from None


def pairs_of(option: str, items: Sequence[str], example: str) -> dict[str, str]:
    """Parse an option's KEY=VALUE arguments into a dictionary. `example` is shown in the error message."""
    for item in items:
        if not all(item.partition("=")):
            raise JaxpromptError(f"{option} takes pairs, as in {option} {example}, not {item!r}.")
    return _unique(option, (item.partition("=")[::2] for item in items))


def _unique(option: str, pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise JaxpromptError(f"{option} names {key!r} twice.")
        found[key] = value
    return found


def taken_by(call: Callable[..., Any], kind: str, **given: tuple[Any, Any]) -> dict[str, Any]:
    """Return the options that differ from their defaults, given each as `(value, default)`.

    Raise an error if `call` does not accept one of those options.
    """
    parameters = signature(call).parameters
    chosen = {name: value for name, (value, default) in given.items() if value != default}
    for name in chosen.keys() - parameters.keys() if "settings" not in parameters else ():
        raise JaxpromptError(f"--{name.replace('_', '-')} is not for --kind {kind}. Leave it out.")
    return chosen
