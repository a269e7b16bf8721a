"""Loading a task's labelled rows and drawing its few-shot splits. Each file is read once."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

from jaxprompt.data.benchmarks.presets import Preset, find_preset
from jaxprompt.data.benchmarks.splits import SPLIT_SEEDS, Rows, Shots, draw_split
from jaxprompt.data.io.reading import read
from jaxprompt.data.names import without_positions
from jaxprompt.data.schema import mentions
from jaxprompt.data.schema.columns import LABEL, Columns
from jaxprompt.data.schema.dataset import Dataset
from jaxprompt.data.table import Record, Table
from jaxprompt.errors import JaxpromptError

_HELD_OUT_ROWS = 500
_VIEWS = 20
_WHERE = (
    "Set JAXPROMPT_DATA to a folder that holds {files}. "
    "The data comes with LM-BFF, at github.com/princeton-nlp/LM-BFF; docs/sweeps.md shows the layout."
)


class Split(NamedTuple):
    train: Table
    dev: Table
    test: Table


def load_split(task: str, shots: Shots = 16, seed: int = 13) -> Split:
    """Load a few-shot split of one of the LM-BFF benchmark tasks.

    The data comes from the task's folder in `$JAXPROMPT_DATA` if that exists, and otherwise from TensorFlow Datasets.

    Args:
        task: the name of a preset task, such as "sst2", "trec" or "mnli".
        shots: the number of training rows, and of dev rows, for each class. "all" divides up the whole training set.
        seed: the random seed of the split. LM-BFF uses 13, 21, 42, 87 and 100.

    Returns:
        The `train`, `dev` and `test` tables. Their columns are `text`, `text_pair` (for pair tasks) and `label`.

    Example:
        `train, dev, test = load_split("sst2", shots=16, seed=13)`
    """
    corpus = PresetCorpus(find_preset(task))
    train, dev = corpus.split(shots, seed)
    return Split(train.table, dev.table, corpus.test.table)


class Corpus:
    """A task's training, dev and test rows, loaded from the user's files or any other source that `read` accepts."""

    def __init__(
        self,
        name: str,
        sources: Mapping[str, Any],
        fields: Sequence[str] | None,
        columns: Columns,
        kind: str = "classifier",
        **reading: Any,
    ) -> None:
        self._kind, self._reading = kind, reading
        self._name, self._sources, self._fields, self._columns = name, sources, fields, columns
        self._remembered: Columns = {}
        self._splits: dict[tuple[Shots, int], tuple[Rows, Rows]] = {}
        self.stand_ins: set[str] = set()
        """The names of the loaded sets that are substitutes for the official ones."""

    @cached_property
    def pool(self) -> Rows:
        """All labelled training rows, from which the few-shot splits are drawn."""
        return self._read("train")

    @cached_property
    def test(self) -> Rows:
        return self._read("test")

    @cached_property
    def _dev(self) -> Rows | None:
        return self._read("dev") if self._sources.get("dev", False) is not False else None

    def split(self, shots: Shots, seed: int) -> tuple[Rows, Rows]:
        """Return the training rows and the dev rows of a split.

        If the source of "dev" is False, there are no dev rows.
        """
        if (shots, seed) not in self._splits:
            self._splits[shots, seed] = self._draw(shots, seed)
        return self._splits[shots, seed]

    def held_out(self, used: Sequence[Rows], shots: Shots, size: int | None) -> Rows:
        """Return up to `size` rows of the pool that are in neither `used` nor the five standard splits for `shots`."""
        usual = [rows for seed in SPLIT_SEEDS if shots not in (0, "all") for rows in self.split(shots, seed)]
        unused = self.pool.unused_by([*used, *usual])
        if not unused.records:
            raise JaxpromptError(f"The splits use all of {self.pool.name}, so none of it can be held out.")
        return replace(unused, records=unused.records[: size or _HELD_OUT_ROWS])

    def _draw(self, shots: Shots, seed: int) -> tuple[Rows, Rows]:
        labels, dev = [record.cells[-1] for record in self.pool.records], self._dev
        try:
            exact = self._kind == "classifier" and self._sources.get("dev") is not False
            drawn = draw_split(labels, shots, seed, dev="dev" not in self._sources, exact=exact)
        except JaxpromptError as error:
            raise JaxpromptError(f"In {self.pool.name}, {error}") from None
        return self.pool.take(drawn.train), dev or self.pool.take(drawn.dev)

    def _read(self, part: str) -> Rows:
        if part not in self._sources:
            raise JaxpromptError(f"The task {self._name!r} needs a {part} file. Name one with {part} = FILE.")
        fields = self.pool.fields if part != "train" and "train" in self._sources else self._fields
        expect = without_positions([*(fields or ()), *self._columns.values(), *self._remembered.values()])
        annotated, split = self._kind != "classifier", "validation" if part == "dev" else part
        expect += mentions.column_names() * annotated
        table = read(self._sources[part], expect=expect, split=split, annotated=annotated, **self._reading)
        data = (partial(mentions.Mentions, self._kind) if annotated else Dataset)(
            table, fields, labelled=True, columns=self._columns, remembered=self._remembered
        )
        self._remembered = self._remembered or data.column_names()
        return Rows.of(data)


class PresetCorpus(Corpus):
    """A preset task's rows, loaded from the task's folder in `JAXPROMPT_DATA` if it exists, and otherwise from TFDS."""

    def __init__(self, preset: Preset) -> None:
        super().__init__(preset.folder, {}, preset.fields, {})
        self.preset = preset
        root = os.environ.get("JAXPROMPT_DATA")
        self._root = Path(os.path.expanduser(root)) if root else None
        self._folder = self._root / preset.folder if self._root and (self._root / preset.folder).is_dir() else None

    def searched_views(self, seed: int) -> list[str]:
        """Return the best templates that LM-BFF generated for a split. SupCon draws its second views from them."""
        name = f"lmbff-prompts/auto_template/{self.preset.folder}/16-{seed}.sort.txt"
        if self._root is None or not (self._root / name).is_file():
            raise JaxpromptError(f"LM-BFF's generated templates were not found. {_WHERE.format(files=name)}")
        return [_from_lmbff(line) for line in (self._root / name).read_text(encoding="utf-8").split()[:_VIEWS]]

    def _draw(self, shots: Shots, seed: int) -> tuple[Rows, Rows]:
        if self._folder and (self._folder / f"{shots}-{seed}").is_dir():
            return self._file(f"{shots}-{seed}/train"), self._file(f"{shots}-{seed}/{self.preset.dev_name}")
        return super()._draw(shots, seed)

    def _read(self, part: str) -> Rows:
        if self._folder is None:
            return self._from_tfds(part)
        if part == "train":  # GLUE's SST-2 is phrases, and LM-BFF draws from whole sentences
            return self._file("train_sentences", "train")
        return self._file(self.preset.test_name, f"16-{SPLIT_SEEDS[0]}/{self.preset.test_name}")

    def _file(self, *stems: str) -> Rows:
        """Return the rows of the first of these files that exists, or else of the preset's substitute file."""
        preset, stand_ins = (
            self.preset,
            [self.preset.stand_ins[stem] for stem in stems if stem in self.preset.stand_ins],
        )
        for stem in (*stems, *stand_ins):
            name = f"{preset.folder}/{stem}.{preset.suffix}"
            if self._root and (self._root / name).is_file():
                names = [column for column in preset.columns if isinstance(column, str)]
                table = read(self._root / name, header=bool(names), expect=names)
                columns = dict(zip((*preset.fields, LABEL), preset.columns, strict=True))
                self.stand_ins |= {name} if stem in stand_ins else set()
                return replace(Rows.of(Dataset(table, preset.fields, labelled=True, columns=columns)), name=name)
        wanted = " or ".join(f"{preset.folder}/{stem}.{preset.suffix}" for stem in stems)
        raise JaxpromptError(f"A file of the task is missing. {_WHERE.format(files=wanted)}")

    def _from_tfds(self, part: str) -> Rows:
        preset, tfds = self.preset, self.preset.tfds
        where = _WHERE.format(files=f"{preset.folder}/")
        if tfds is None:
            raise JaxpromptError(f"{preset.folder} was not found, and TFDS does not have it. {where}")
        try:
            table = read(f"tfds:{tfds.name}@{tfds.test_split if part == 'test' else part}")
        except JaxpromptError as error:
            raise JaxpromptError(
                f"{preset.folder} was not found. {where} TFDS has it too, but that failed. {error}"
            ) from None
        *texts, label = map(table.columns.index, tfds.columns)
        labels = dict(zip(tfds.classes, preset.words, strict=True))
        records = [
            Record(number, (*(cells[at] for at in texts), labels[cells[label]]))
            for number, cells in table.records()
            if cells[label] is not None  # SNLI's annotators did not always agree
        ]
        if part == "train":  # TFDS orders the rows differently, so the splits differ from the published ones
            self.stand_ins.add(table.name)
        return Rows(table.name, preset.fields, records)


_LMBFF_SLOTS = {
    "cls": "",
    "sep+": "",
    "mask": "{mask}",
    "sent_0": "{text}",
    "+sent_0": " {text}",
    "sent-_0": "{text|drop_last}",
    "+sentl_1": " {text_pair|lower_first}",
}


def _from_lmbff(template: str) -> str:
    """Convert a template from LM-BFF's syntax, in which slots stand between stars and an underscore is a space."""
    pieces = re.split(rf"\*({'|'.join(map(re.escape, _LMBFF_SLOTS))})\*", template)
    return "".join(
        _LMBFF_SLOTS[piece] if at % 2 else piece.replace("_", " ").replace("{", "{{").replace("}", "}}")
        for at, piece in enumerate(pieces)
    )
