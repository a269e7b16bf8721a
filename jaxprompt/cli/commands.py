"""Each command is a dataclass of its options, and one call on `PromptClassifier`.

JAX is imported only inside `run`, so that help and mistyped options answer at once.
"""

import json
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import tyro
from tyro.conf import Positional

from jaxprompt.cli import display
from jaxprompt.cli.hosts import Flag, Hosts
from jaxprompt.cli.sweeps import Report, Sweep
from jaxprompt.errors import JaxpromptError
from jaxprompt.tasks.options import Inference, Options
from jaxprompt.tasks.progress import say

if TYPE_CHECKING:
    from jaxprompt.data import Table
    from jaxprompt.tasks.classifier import PromptClassifier


@dataclass(kw_only=True)
class _Reading:
    """The options of a command that reads a file."""

    columns: Annotated[tuple[str, ...], tyro.conf.arg(metavar="FIELD=COLUMN ...")] = ()
    """Such as text=sentence label=2: a name, or a position from 1 (-1 is the last)."""
    header: Flag = False
    """The file has a header. By default this is worked out."""
    no_header: Flag = False
    """The file has no header."""
    sheet: str | None = None
    """The sheet to read, of a workbook that has several."""

    def table(self, source: str, classifier: "PromptClassifier", split: str) -> "Table":
        from jaxprompt.data import read

        if self.header and self.no_header:
            raise JaxpromptError("Pass --header or --no-header, not both.")
        header = True if self.header else False if self.no_header else None
        return read(
            source, header=header, sheet=self.sheet, expect=classifier.expected_names(self.column_map), split=split
        )

    @property
    def column_map(self) -> dict[str, str]:
        return _pairs("--columns", self.columns, "text=sentence label=2")


_FILE = tyro.conf.arg(
    metavar="FILE", help="CSV, TSV, JSON, JSONL, Parquet, xlsx, one text a line, - for standard input, or tfds:NAME."
)
_Files = Annotated[
    tuple[str, ...], tyro.conf.arg(metavar="FILE ...", help="Saved probabilities, which stand in for a model.")
]
_Words = Annotated[
    tuple[str, ...],
    tyro.conf.arg(metavar="LABEL=WORDS ...", help="Label words, such as negative=terrible positive=great,superb."),
]


@dataclass(kw_only=True)
class Fit(Options, _Reading, Hosts):
    """Train a classifier and save it."""

    data: Annotated[Positional[str | None], _FILE] = None
    out: Path
    """The folder to save the model in."""
    dev: str | None = None
    """Labelled rows on which to choose the best checkpoint."""
    unlabeled: str | None = None
    """Texts with no labels, for --method cotrain, or in place of FILE for retrieval."""
    overwrite: Flag = False
    """Replace a model that is already in --out."""
    model: str = str(Options.model)
    words: _Words = ()  # type: ignore[assignment]
    method: Annotated[tuple[str, ...], tyro.conf.arg(metavar="NAME ...")] = ()
    """Any of cloze (the default), finetune, demonstrations, supcon, retrieval, soft-prompt, prefix, p-tuning, warp,
    dart, calibrate, in-context and cotrain. Settings follow a colon, as in supcon:temperature=0.1,summed=true."""
    probabilities: _Files = ()
    views: Annotated[tuple[str, ...], tyro.conf.arg(metavar="TEMPLATE ...")] = ()
    """Other templates of the same fields, for the second views of supcon. By default, generic ones."""

    def run(self) -> None:
        from jaxprompt.tasks.saving import check_destination

        check_destination(Path(os.path.expanduser(self.out)), self.overwrite)
        self.devices = self.connect(self.devices)
        classifier = _new_classifier(self, Options)
        sources = ((self.data, "train"), (self.dev, "validation"), (self.unlabeled, "train"))
        data, dev, unlabeled = (
            None if name is None else self.table(name, classifier, split) for name, split in sources
        )
        classifier.fit(data, dev=dev, unlabeled=unlabeled, columns=self.column_map)
        classifier.save(self.out, overwrite=self.overwrite)
        say(self.verbose, f"Saved the model in {self.out}.")


@dataclass(kw_only=True)
class _Using(Inference, Hosts):
    """The options of a command that runs a saved classifier, or a backbone zero-shot."""

    model: str = str(Options.model)
    words: _Words = ()  # type: ignore[assignment]
    backbone: str | None = None
    """Where a saved classifier's backbone is, if it has moved."""
    calibrate: Flag = False
    """Zero-shot, remove the prompt's own leaning towards some classes."""
    probabilities: _Files = ()

    def classifier(self) -> "PromptClassifier":
        from jaxprompt.tasks.classifier import PromptClassifier
        from jaxprompt.tasks.saving import MANIFEST

        folder, self.devices = Path(os.path.expanduser(self.model)), self.connect(self.devices)
        if not (folder / MANIFEST).exists():
            if self.words or self.probabilities:
                return _new_classifier(self, Inference).set_params(method="calibrate" if self.calibrate else None)
            raise JaxpromptError(
                f"{self.model} is not a saved classifier. Pass --model with a folder that `jaxprompt fit` wrote, "
                "or predict zero-shot with --words, as in --words negative=terrible positive=great."
            )
        if (
            self.words
            or self.probabilities
            or self.calibrate
            or self.template is not None
            or self.max_length is not None
        ):
            raise JaxpromptError(
                f"{self.model} has its own prompt. "
                "Leave out --template, --words, --max-length, --calibrate and --probabilities."
            )
        return PromptClassifier.load(
            folder,
            backbone=self.backbone,
            mmap=True,
            devices=self.devices,
            shard=self.shard,
            endpoint=self.endpoint,
            concurrency=self.concurrency,
        ).set_params(precision=self.precision, verbose=self.verbose)


@dataclass(kw_only=True)
class Predict(_Using, _Reading):
    """Write each row with its prediction and probabilities."""

    data: Annotated[Positional[str], _FILE]
    out: str | None = None
    """A .jsonl, .csv, .tsv, .parquet or .xlsx file. By default, JSON Lines go to standard output."""
    top_k: int = 0
    """Also list this many of the likeliest labels."""
    min_confidence: float = 0.0
    """Leave the prediction empty when its probability is below this."""
    overwrite: Flag = False
    """Let --out replace a file that holds more than earlier predictions."""

    def run(self) -> None:
        classifier = self.classifier()
        classifier.predict_file(
            self.table(self.data, classifier, "test"),
            self.out,
            columns=self.column_map,
            top_k=self.top_k,
            min_confidence=self.min_confidence,
            overwrite=self.overwrite,
        )


@dataclass(kw_only=True)
class Evaluate(_Using, _Reading):
    """Score a classifier on labelled rows, and show where it is wrong."""

    data: Annotated[Positional[str], _FILE]
    json: Flag = False
    """Print one JSON object."""
    mistakes: int = 10
    """How many of the most confident mistakes to list."""
    plot: Path | None = None
    """Draw the confusion matrix in this .png, .svg or .pdf file."""

    def run(self) -> None:
        classifier = self.classifier()
        data = self.table(self.data, classifier, "test")
        report = classifier.evaluate(data, columns=self.column_map, mistakes=self.mistakes, plot=self.plot)
        print(json.dumps(report) if self.json else display.evaluation(report))


@dataclass(kw_only=True)
class Inspect(_Using, _Reading):
    """Show prompts as tokens, what was truncated, and the model's top words at the mask."""

    data: Annotated[Positional[str], _FILE]
    rows: int = 5
    """How many of the first rows to show."""
    top_words: int = 5
    """How many words to show at each mask."""
    json: Flag = False
    """Print one JSON list."""

    def run(self) -> None:
        classifier = self.classifier()
        data = self.table(self.data, classifier, "test")
        reports = classifier.inspect(data, columns=self.column_map, rows=self.rows, top_words=self.top_words)
        print(json.dumps(reports) if self.json else "\n\n".join(map(display.inspection, reports)))


@dataclass(kw_only=True)
class Export(_Using):
    """Write a classifier as a folder that PyTorch's transformers loads."""

    out: Path
    """A new or empty folder."""

    def run(self) -> None:
        self.classifier().export(self.out)
        say(self.verbose, f"Exported to {self.out}. Its README.md shows how to use it.")


@dataclass(kw_only=True)
class EditStore(_Reading):
    """List the examples stored in a saved classifier, or edit them in place without retraining."""

    model: Path
    """A classifier fitted with retrieval, demonstrations or in-context."""
    add: str | None = None
    """A file of labelled rows to store."""
    relabel: Annotated[tuple[str, ...], tyro.conf.arg(metavar="ID=LABEL ...")] = ()
    """Such as 12=positive."""
    remove: Annotated[tuple[int, ...], tyro.conf.arg(metavar="ID ...")] = ()
    """The examples to forget."""
    backbone: str | None = None
    """Where the classifier's backbone is, if it has moved."""
    endpoint: str | None = None
    """The address of its model, if that is behind an API."""

    def run(self) -> None:
        from jaxprompt.tasks.classifier import PromptClassifier

        labels = _pairs("--relabel", self.relabel, "12=positive")
        if not all(key.isdecimal() for key in labels):
            raise JaxpromptError("--relabel takes an id and a label, as in --relabel 12=positive.")
        classifier = PromptClassifier.load(self.model, backbone=self.backbone, endpoint=self.endpoint)
        store = classifier.store
        if not (self.add or labels or self.remove):
            print(*map(json.dumps, store), sep="\n")
            return
        if self.add:
            store.add(self.table(self.add, classifier, "train"), columns=self.column_map)
        store.relabel({int(key): label for key, label in labels.items()})
        store.remove(self.remove)
        classifier.save(self.model, overwrite=True)


COMMANDS: dict[str, Callable[..., Any]] = {
    "fit": Fit,
    "predict": Predict,
    "evaluate": Evaluate,
    "inspect": Inspect,
    "export": Export,
    "store": EditStore,
    "sweep": Sweep,
    "report": Report,
}


def _new_classifier(command: Fit | _Using, kind: type[Inference]) -> "PromptClassifier":
    from jaxprompt.tasks.classifier import PromptClassifier

    options = {field.name: getattr(command, field.name) for field in fields(kind)}
    words = _pairs("--words", command.words, "negative=terrible positive=great,superb")
    options["words"] = {label: choices.split(",") for label, choices in words.items()} or None
    return PromptClassifier(**options)


def _pairs(option: str, items: Sequence[str], example: str) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for item in items:
        key, _, value = item.rpartition("=") if option == "--words" else item.partition("=")
        if not key or not value:
            raise JaxpromptError(f"{option} takes pairs, as in {option} {example}, not {item!r}.")
        if key in pairs:
            raise JaxpromptError(f"{option} names {key!r} twice.")
        pairs[key] = value
    return pairs
