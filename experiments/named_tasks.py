"""The eight tasks of the comparison with SetFit, as a user would have them: texts, and the names of their classes."""

import csv

from common import data_folder

_POLARITY = ("negative", "positive")
_PRESETS = {
    "sst2": _POLARITY,
    "sst5": ("very negative", "negative", "neutral", "positive", "very positive"),
    "cr": _POLARITY,
    "subj": ("subjective", "objective"),
    "trec": ("description", "entity", "abbreviation", "human", "location", "number"),
    "rte": (),
}
TASKS = ("sst2", "sst5", "cr", "subj", "trec", "emotion", "banking77", "rte")
Labelled = list[tuple[list[str], str]]


def named_rows(task: str, shots: int, seed: int) -> tuple[Labelled, Labelled]:
    """Training rows and the whole test set. A preset's training rows are the first of its published 16 a class."""
    from jaxprompt.data.benchmarks.corpora import PresetCorpus
    from jaxprompt.data.benchmarks.presets import find_preset
    from jaxprompt.data.benchmarks.splits import draw_split

    if task in _PRESETS:
        corpus, names = PresetCorpus(find_preset(task)), _PRESETS[task]
        pool, test = (
            [(list(texts), names[int(label)] if names else label) for _, (*texts, label) in rows.records]
            for rows in (corpus.split(16, seed)[0], corpus.test)
        )
    else:
        pool, test = map({"emotion": _emotion, "banking77": _banking}[task], ("train", "test"))
        pool = [pool[at] for at in draw_split([label for _, label in pool], 16, seed, dev=False).train]
    labels = [label for _, label in pool]
    return [row for at, row in enumerate(pool) if labels[:at].count(row[1]) < shots], test


def _emotion(part: str) -> Labelled:
    folder = data_folder() / "tweeteval-emotion"
    names = dict(line.split() for line in (folder / "mapping.txt").read_text().splitlines())
    texts = (folder / f"{part}_text.txt").read_text().rstrip("\n").split("\n")
    labels = (folder / f"{part}_labels.txt").read_text().split()
    return [([text], names[label]) for text, label in zip(texts, labels, strict=True)]


def _banking(part: str) -> Labelled:
    with (data_folder() / f"banking77/{part}.csv").open(newline="") as file:
        return [([row["text"]], row["category"]) for row in csv.DictReader(file)]
