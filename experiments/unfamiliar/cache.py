"""Importing this module keeps the frozen models' features on disk, so that `auto` reads each text only once.

The cache is for accuracy experiments. Delete `runs/unfamiliar/features.sqlite` if the features' code changes.
"""

import hashlib
import json
import sqlite3
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path

import numpy as np

from jaxprompt.engine.prediction import no_progress
from jaxprompt.models.sentence_modules import read_sentence_modules
from jaxprompt.options import Options
from jaxprompt.predictors.stacked import features
from jaxprompt.prompts.template import parse_template
from jaxprompt.strategies import planning

_FILE = Path(__file__).resolve().parents[2] / "runs/unfamiliar/features.sqlite"
_compute, _build, _readers = features.read_features, planning.new_reader, {}


def read_features(readers, rows, progress=no_progress) -> list[np.ndarray]:
    with closing(sqlite3.connect(_FILE, timeout=600)) as table:
        table.execute("CREATE TABLE IF NOT EXISTS features (key BLOB PRIMARY KEY, vector BLOB)")
        return [_read(table, reader, rows) for reader in readers]


def _read(table: sqlite3.Connection, reader, rows) -> np.ndarray:
    prompt = reader.source.name, reader.task.template.text, reader.task.max_length
    keys = [hashlib.sha256(json.dumps([prompt, row]).encode()).digest() for row in rows]
    found = {key: table.execute("SELECT vector FROM features WHERE key = ?", (key,)).fetchone() for key in keys}
    if new := {key: row for key, row in zip(keys, rows, strict=True) if found[key] is None}:
        (vectors,) = _compute([reader], list(new.values()))
        found |= {key: (vector.tobytes(),) for key, vector in zip(new, vectors, strict=True)}
        with table:
            table.executemany("INSERT OR IGNORE INTO features VALUES (?, ?)", [(key, *found[key]) for key in new])
    return np.stack([np.frombuffer(found[key][0], np.float32) for key in keys])


def new_reader(options, template, classes, sibling):
    """Reuse a recent model, so that its tokenizer and weights are not loaded for every fit."""
    key = options.model, options.method, options.max_length, template.text, tuple(classes)
    _readers[key] = _readers.pop(key, None) or _build(options, template, classes, sibling)
    if len(_readers) > 8:
        del _readers[next(iter(_readers))]
    return _readers[key]


def embed(model: str, texts: Iterable[str]) -> np.ndarray:
    """Return a sentence encoder's embeddings, for the peers that use nothing else."""
    reader = new_reader(Options(model, method="finetune", verbose=False), parse_template("{text}"), (0, 1), None)
    reader.sentence_modules = reader.sentence_modules or read_sentence_modules(reader.source)
    (found,) = read_features([reader], [{"text": text} for text in texts])
    return features.split_features(reader, found)[0]


features.read_features, planning.new_reader = read_features, new_reader
