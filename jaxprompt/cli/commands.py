"""The commands. Each is a dataclass of its options, with a `run` method that calls an estimator.

JAX is imported only inside `run`, so that help and errors about mistyped options appear at once.
"""

import json
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import tyro
from tyro.conf import Positional

from jaxprompt.cli import display
from jaxprompt.cli.arguments import (
    FILE_ARGUMENT,
    DescriptionsFile,
    Files,
    Kind,
    LabelledFiles,
    Reading,
    Templates,
    Words,
    options_of,
    pairs_of,
    taken_by,
)
from jaxprompt.cli.generating import Generate, Score, open_generator
from jaxprompt.cli.hosts import Flag, Hosts
from jaxprompt.cli.imports import Imports
from jaxprompt.cli.labelling import ReviewLabels, Suggest
from jaxprompt.cli.sweeps import Report, Sweep
from jaxprompt.cli.using import Using, estimator_class
from jaxprompt.errors import JaxpromptError
from jaxprompt.options import (
    GENERATOR,
    TARGET_ACCURACY,
    GeneratorOptions,
    OptimizerName,
    Options,
    Searching,
    Writing,
)
from jaxprompt.progress import say


@dataclass(kw_only=True)
class _Training(Options, Reading, Hosts, Imports):
    """The options of a command that trains."""

    dev: str | None = None
    """A file of labelled rows on which checkpoints and prompts are chosen."""
    model: str | None = None
    template: Templates = ()
    words: Words = ()  # type: ignore[assignment]
    method: Annotated[tuple[str, ...], tyro.conf.arg(metavar="NAME ...")] = ()
    """The method or methods to use. The default is auto. If you pass --model or a training option such as --steps, the
    default is to fine-tune with cloze. The others are finetune, demonstrations, supcon, retrieval, soft-prompt, prefix,
    p-tuning, warp, dart, offsets, calibrate, in-context, ordered, pero, ensemble, pet, genpet, cotrain, kpt, lotclass,
    pada, ptr, knowprompt and virtual-words. Settings follow a colon, as in supcon:temperature=0.1,summed=true."""
    probabilities: Files = ()
    descriptions: DescriptionsFile = None
    optimizer: OptimizerName | None = None
    """The optax optimizer to use. The default is adam."""
    class_weight: Annotated[tuple[str, ...], tyro.conf.arg(metavar="balanced | LABEL=WEIGHT ...")] = ()
    """How much each class's training rows count. With balanced, every class counts equally. Or give weights, such as
    spam=3. By default, every row counts equally."""
    checkpoint: str | None = None
    """A folder for checkpoints. If the same command was interrupted earlier, it resumes from there."""
    views: Annotated[tuple[str, ...], tyro.conf.arg(metavar="TEMPLATE ...")] = ()
    """Alternative templates with the same fields, from which supcon builds each example's second view. By default,
    generic templates are used."""


@dataclass(kw_only=True)
class Fit(Writing, _Training):
    """Train a model, and save it."""

    data: LabelledFiles = ()
    out: Path
    """The folder to save the model in."""
    kind: Kind = "classifier"
    """The task: text classification, text generation, relation extraction, entity typing, named-entity recognition or
    fact probing."""
    unlabeled: str | None = None
    """A file of unlabelled texts, for the methods that learn from them. Give it with FILE or instead of FILE."""
    sample_weight: Annotated[str | None, tyro.conf.arg(metavar="COLUMN")] = None
    """The column that says how much each row counts."""
    overwrite: Flag = False
    """Replace a model that is already in --out."""
    tensorboard: Path | None = None
    """A folder to write the losses and dev scores in, for TensorBoard."""

    def run(self) -> None:
        from jaxprompt.persistence.folder import check_destination

        check_destination(Path(os.path.expanduser(self.out)), self.overwrite)
        self.devices = self.connect(self.devices)
        if self.tensorboard:
            from jaxprompt.engine.training.history import summary_writer

            summary_writer()  # so that a missing extra is reported before any training
        if self.kind == "generator":
            self.model = self.model or GENERATOR
        else:
            _refuse_writing(self)
        model = estimator_class(self.kind)(
            **options_of(self, GeneratorOptions if self.kind == "generator" else Options)
        )
        if self.data[1:] and self.kind in ("generator", "ner", "probe"):
            raise JaxpromptError(f"--kind {self.kind} takes one file. Join the files into one.")
        tables = [self.table(name, model, "train") for name in self.data]
        sources = ((self.dev, "validation"), (self.unlabeled, "train"))
        dev, unlabeled = (None if name is None else self.table(name, model, split) for name, split in sources)
        model.fit(
            tables if tables[1:] else next(iter(tables), None),
            columns=self.column_map,
            **taken_by(
                model.fit,
                self.kind,
                dev=(dev, None),
                unlabeled=(unlabeled, None),
                sample_weight=(self.sample_weight, None),
            ),
        )
        model.save(self.out, overwrite=self.overwrite)
        say(self.verbose, f"Saved the model in {self.out}.")
        if self.tensorboard and model.predictor_.placement.writes_files:
            model.history_.write_tensorboard(self.tensorboard)


@dataclass(kw_only=True)
class Search(Searching, _Training):
    """Search for label words, templates or trigger words, and rank them on the dev set."""

    data: Annotated[Positional[str], FILE_ARGUMENT]
    near: Flag = False
    """Search for label words only among the nearest neighbours of --words."""
    json: Flag = False
    """Print the results as one JSON list."""

    def run(self) -> None:
        from jaxprompt import PromptClassifier

        self.devices = self.connect(self.devices)
        classifier = PromptClassifier(**options_of(self, Options))
        data, dev = (
            self.table(self.data, classifier, "train"),
            self.dev and self.table(self.dev, classifier, "validation"),
        )
        table = classifier.search(data, dev=dev, columns=self.column_map, **options_of(self, Searching))
        lines = table.to_dict("records")
        print(json.dumps(lines) if self.json else display.prompts(lines))


@dataclass(kw_only=True)
class Predict(Using, Reading):
    """Write each row with its prediction, confidence, novelty and probabilities."""

    data: Annotated[Positional[str], FILE_ARGUMENT]
    out: str | None = None
    """The .jsonl, .csv, .tsv, .parquet or .xlsx file to write. By default, JSON Lines go to standard output."""
    top_k: int = 0
    """Also list this number of the most likely labels."""
    min_confidence: float = 0.0
    """Leave the prediction empty when its probability is below this."""
    overwrite: Flag = False
    """Let --out replace any file. Otherwise it replaces only an unedited earlier output."""

    def run(self) -> None:
        model = self.open("predict_file")
        given = {"top_k": (self.top_k, 0), "min_confidence": (self.min_confidence, 0)}
        settings, data = taken_by(model.predict_file, self.chosen_kind(), **given), self.table(self.data, model, "test")
        model.predict_file(data, self.out, columns=self.column_map, overwrite=self.overwrite, **settings)


@dataclass(kw_only=True)
class Evaluate(Writing, Using, Reading):
    """Score a model on labelled rows, and show where a classifier is wrong."""

    data: Annotated[Positional[str], FILE_ARGUMENT]
    json: Flag = False
    """Print the results as one JSON object."""
    mistakes: int = 10
    """The number of most confident mistakes to list."""
    plot: Path | None = None
    """Draw the confusion matrix, and accuracy against coverage, in this .png, .svg or .pdf file."""
    target_accuracy: float = TARGET_ACCURACY
    """Find the --min-confidence above which predictions have this accuracy."""

    def run(self) -> None:
        if (kind := self.chosen_kind()) == "generator":
            if self.words or self.calibrate or self.plot or self.probabilities or self.endpoint:
                raise JaxpromptError(
                    "A generator takes no --words, --calibrate, --plot, --probabilities or --endpoint."
                )
            self.model = self.model or GENERATOR
            generator = open_generator(self)
            report = generator.evaluate(self.table(self.data, generator, "test"), columns=self.column_map)
            print(json.dumps(report) if self.json else display.rouge(report))
            return
        _refuse_writing(self)
        model = self.open("evaluate")
        settings = taken_by(
            model.evaluate,
            kind,
            mistakes=(self.mistakes, Evaluate.mistakes),
            plot=(self.plot, None),
            target_accuracy=(self.target_accuracy, TARGET_ACCURACY),
        )
        report = model.evaluate(self.table(self.data, model, "test"), columns=self.column_map, **settings)
        print(json.dumps(report) if self.json else (display.facts if kind == "probe" else display.evaluation)(report))


@dataclass(kw_only=True)
class Inspect(Using, Reading):
    """Show prompts as tokens, what was truncated, and the model's top words at the mask."""

    data: Annotated[Positional[str], FILE_ARGUMENT]
    rows: int = 5
    """The number of rows to show, from the start of the file."""
    top_words: int = 5
    """How many words to show at each mask."""
    json: Flag = False
    """Print the results as one JSON list."""

    def run(self) -> None:
        classifier = self.open("inspect")
        data = self.table(self.data, classifier, "test")
        reports = classifier.inspect(data, columns=self.column_map, rows=self.rows, top_words=self.top_words)
        print(json.dumps(reports) if self.json else "\n\n".join(map(display.inspection, reports)))


@dataclass(kw_only=True)
class Export(Using):
    """Write a classifier as a folder that PyTorch's transformers loads."""

    out: Path
    """The folder to write, which must be new or empty."""

    def run(self) -> None:
        self.open("export").export(self.out)
        say(self.verbose, f"Exported to {self.out}. Its README.md shows how to use it.")


@dataclass(kw_only=True)
class EditStore(Reading, Imports):
    """List the examples stored in a saved classifier, or edit them in place without retraining."""

    model: Path
    """The folder of a classifier that was fitted with retrieval, demonstrations or in-context."""
    add: str | None = None
    """A file of labelled rows to add to the store."""
    relabel: Annotated[tuple[str, ...], tyro.conf.arg(metavar="ID=LABEL ...")] = ()
    """New labels for stored examples, such as 12=positive."""
    remove: Annotated[tuple[int, ...], tyro.conf.arg(metavar="ID ...")] = ()
    """The ids of the examples to remove."""
    backbone: str | None = None
    """The new location of the classifier's backbone, if it has moved."""
    endpoint: str | None = None
    """The server's URL, if the classifier uses a model behind an API."""

    def run(self) -> None:
        from jaxprompt.persistence.folder import saved_kind

        labels = pairs_of("--relabel", self.relabel, "12=positive")
        if not all(key.isdecimal() for key in labels):
            raise JaxpromptError("--relabel takes an id and a label, as in --relabel 12=positive.")
        kind = saved_kind(Path(os.path.expanduser(self.model)))
        estimator = estimator_class(str(kind) if kind in ("relation", "typing") else "classifier")
        classifier = estimator.load(self.model, backbone=self.backbone, endpoint=self.endpoint)
        store = classifier.store
        if not (self.add or labels or self.remove):
            print(*map(json.dumps, store), sep="\n")
            return
        if self.add:
            store.add(self.table(self.add, classifier, "train"), columns=self.column_map)
        store.relabel({int(key): label for key, label in labels.items()})
        store.remove(self.remove)
        classifier.save(self.model, overwrite=True)


@dataclass
class Doctor:
    """Check the compiled code on this machine's devices against the CPU, and print the versions and speeds."""

    def run(self) -> None:
        from jaxprompt.doctor.report import examine

        if not examine():
            raise JaxpromptError("Some checks failed.")


COMMANDS: dict[str, Callable[..., Any]] = {
    "fit": Fit,
    "predict": Predict,
    "evaluate": Evaluate,
    "suggest": Suggest,
    "review": ReviewLabels,
    "inspect": Inspect,
    "search": Search,
    "generate": Generate,
    "score": Score,
    "export": Export,
    "store": EditStore,
    "sweep": Sweep,
    "report": Report,
    "doctor": Doctor,
}


def _refuse_writing(command: Writing) -> None:
    """Raise an error if a decoding option was given, since only a generator can use one."""
    for name, value in options_of(command, Writing).items():
        if value is not None:
            raise JaxpromptError(f"--{name.replace('_', '-')} applies only to --kind generator.")
