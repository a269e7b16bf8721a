"""The data sets and prompts that the experiments use."""

import os
from pathlib import Path
from typing import NamedTuple

MODEL = "FacebookAI/roberta-base"
SPLITS = (13, 21, 42, 87, 100)


class Task(NamedTuple):
    suffix: str
    template: str
    words: dict[str, str]
    pool: str
    """The file that the k-shot splits were drawn from."""


TASKS = {
    "SST-2": Task("tsv", "{text} It was {mask}.", {"0": "terrible", "1": "great"}, "train_sentences.tsv"),
    "mr": Task("csv", "{text} It was {mask}.", {"0": "terrible", "1": "great"}, "train.csv"),
    "RTE": Task(
        "tsv",
        "{sentence1|tokens:240|drop_last}? {mask}, {sentence2|lower_first}",
        {"entailment": "Yes", "not_entailment": "No"},
        "train.tsv",
    ),
    "trec": Task(
        "csv",
        "{mask}: {text}",
        dict(zip("012345", ["Description", "Entity", "Expression", "Human", "Location", "Number"], strict=True)),
        "train.csv",
    ),
}


def data_folder() -> Path:
    folder = os.environ.get("JAXPROMPT_DATA")
    if not folder or not Path(folder).is_dir():
        raise SystemExit("Skipped: JAXPROMPT_DATA does not name the folder of real data sets.")
    return Path(folder)
