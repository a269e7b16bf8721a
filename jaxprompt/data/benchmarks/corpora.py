"""A task's labelled rows, wherever they are kept, and its splits. Each file is read once."""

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
    """One of a preset's splits. Its tables have the columns `text`, `text_pair` if it needs one, and `label`."""
    corpus = PresetCorpus(find_preset(task))
    train, dev = corpus.split(shots, seed)
    return Split(train.table, dev.table, corpus.test.table)


class Corpus:
    """From the user's own files, or anything else that `read` takes."""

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
        """The names of those of its sets that are not the official ones."""

    @cached_property
    def pool(self) -> Rows:
        return self._read("train")

    @cached_property
    def test(self) -> Rows:
        return self._read("test")

    @cached_property
    def _dev(self) -> Rows | None:
        return self._read("dev") if "dev" in self._sources else None

    def split(self, shots: Shots, seed: int) -> tuple[Rows, Rows]:
        """Rows to train on, and rows to choose with."""
        if (shots, seed) not in self._splits:
            self._splits[shots, seed] = self._draw(shots, seed)
        return self._splits[shots, seed]

    def held_out(self, used: Sequence[Rows], shots: Shots, size: int | None) -> Rows:
        """Rows of the pool that are not in `used`, nor in any of the five usual splits of that many shots."""
        usual = [rows for seed in SPLIT_SEEDS if shots not in (0, "all") for rows in self.split(shots, seed)]
        unused = self.pool.unused_by([*used, *usual])
        if not unused.records:
            raise JaxpromptError(f"The splits use all of {self.pool.name}, so none of it can be held out.")
        return replace(unused, records=unused.records[: size or _HELD_OUT_ROWS])

    def _draw(self, shots: Shots, seed: int) -> tuple[Rows, Rows]:
        labels, dev = [record.cells[-1] for record in self.pool.records], self._dev
        try:
            drawn = draw_split(labels, shots, seed, dev=dev is None, exact=self._kind == "classifier")
        except JaxpromptError as error:
            raise JaxpromptError(f"In {self.pool.name}, {error}") from None
        return self.pool.take(drawn.train), dev or self.pool.take(drawn.dev)

    def _read(self, part: str) -> Rows:
        if part not in self._sources:
            raise JaxpromptError(f"The task {self._name!r} needs a {part} file. Name one with {part} = FILE.")
        fields = self.pool.fields if part != "train" and "train" in self._sources else self._fields
        names = map(str, [*(fields or ()), *self._columns.values(), *self._remembered.values()])
        expect = [name for name in names if not name.lstrip("-").isdigit()]
        annotated, split = self._kind != "classifier", "validation" if part == "dev" else part
        expect += mentions.column_names() * annotated
        table = read(self._sources[part], expect=expect, split=split, annotated=annotated, **self._reading)
        data = (partial(mentions.Mentions, self._kind) if annotated else Dataset)(
            table, fields, labelled=True, columns=self._columns, remembered=self._remembered
        )
        self._remembered = self._remembered or data.column_names()
        return Rows.of(data)


class PresetCorpus(Corpus):
    """From `JAXPROMPT_DATA` if that has the task's folder, and otherwise from TFDS."""

    def __init__(self, preset: Preset) -> None:
        super().__init__(preset.folder, {}, preset.fields, {})
        self.preset = preset
        root = os.environ.get("JAXPROMPT_DATA")
        self._root = Path(os.path.expanduser(root)) if root else None
        self._folder = self._root / preset.folder if self._root and (self._root / preset.folder).is_dir() else None

    def searched_views(self, seed: int) -> list[str]:
        """The best of the templates that LM-BFF generated for a split, which SupCon's second views are drawn from."""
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
        """The first of these files that exists, or else a stand-in."""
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
        if part == "train":  # its rows are in another order, so the splits differ from the published ones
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
    """Its slots stand between stars, and an underscore is a space."""
    pieces = re.split(rf"\*({'|'.join(map(re.escape, _LMBFF_SLOTS))})\*", template)
    return "".join(
        _LMBFF_SLOTS[piece] if at % 2 else piece.replace("_", " ").replace("{", "{{").replace("}", "}}")
        for at, piece in enumerate(pieces)
    )
