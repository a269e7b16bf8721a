"""The data that a strategy learns from, and the functions that turn a data set's labels into class indices."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import cycle, islice
from typing import NamedTuple

import numpy as np

from jaxprompt.data import Dataset
from jaxprompt.data.labels import Label, label_key, sort_labels, spelling
from jaxprompt.data.schema.descriptions import Descriptions
from jaxprompt.data.schema.label_sets import LabelSets, SetRule
from jaxprompt.data.schema.label_spellings import split
from jaxprompt.engine.training.batch_plan import Metric
from jaxprompt.errors import JaxpromptError, listing, suggest
from jaxprompt.methods.core.composition import compose
from jaxprompt.methods.core.memory import LabelledRows
from jaxprompt.options import Options
from jaxprompt.predictors.task import Task
from jaxprompt.prompts.encoding import Row
from jaxprompt.prompts.template import parse_template
from jaxprompt.strategies.prompting import Words, given_descriptions, given_words, in_class_order

_MOST_ROWS_FROM_WORDS = 16
_PLAIN_MAX_LENGTH = 512


class TrainingData(NamedTuple):
    """Everything that a strategy learns from.

    Labels are indices into `classes`, and rows are dictionaries of `fields`.
    """

    fields: Sequence[str]
    classes: list[Label]
    words: Words | None
    columns: dict[str, str]
    train: LabelledRows | None
    dev: LabelledRows | None
    sets: SetRule | None = None
    """The rule for multi-label data, or None. With a rule, the labels are `[N, C]` booleans."""
    metric: Metric | None = None
    """The score on the dev rows that selects the best weights. The default is accuracy."""
    unlabelled: Sequence[Row] = ()
    """The unlabelled texts, including training rows whose label is blank."""
    descriptions: Descriptions | None = None
    """The description of each class, in the order of `classes`, if the user gave descriptions."""
    language: str = "English"
    """The language of the texts to predict, if there are no rows to show it: "English", "mixed" or "other"."""

    def in_class_order(self) -> "TrainingData":
        """Return the data with the keys of `words` and `descriptions` spelled and ordered as in `classes`."""
        return self._replace(
            words=self.words and in_class_order(self.words, self.classes),
            descriptions=self.descriptions and in_class_order(self.descriptions, self.classes),
        )

    def plain_task(self) -> Task:
        """Return a task with these fields and classes and no prompt, which a new kind of predictor can be built on."""
        template = parse_template(" ".join(f"{{{field}}}" for field in self.fields))
        return Task(compose(None), template, tuple(self.classes), None, _PLAIN_MAX_LENGTH, sets=self.sets)


def without_rows(options: Options, fields: Sequence[str]) -> TrainingData | None:
    """Return the data of a task that has no labelled rows, or None if the options do not say what its classes are."""
    words, descriptions = given_words(options), given_descriptions(options)
    if not (classes := list(descriptions or words or ())):
        return None
    return TrainingData(fields, classes, words, {}, None, None, descriptions=descriptions).in_class_order()


def classes_to_learn(data: Dataset, words: Words | None, descriptions: Descriptions | None) -> list[Label]:
    """Return the classes, spelled as in any descriptions or else as in the data. `words` may add classes too."""
    seen = data.classes()
    if len(seen) < 2 and not descriptions:
        found = f"only the class {seen[0]!r}" if seen else "no labels"
        raise JaxpromptError(f"{data.table.name} has {found}. Add rows of a second class.")
    _refuse_scores(data, seen)
    if not (listed := descriptions or words):
        return seen
    by_key = {label_key(label): label for label in listed}
    problem = "is not in the descriptions. Add it there" if descriptions else "has no word. Give it one in words"
    for label in seen:
        if label_key(label) not in by_key:
            raise data.table.fault(
                data.first_rows[label],
                f"the label {label!r} {problem}, or correct it. {suggest(label, listed)}",
            )
    as_in_data = by_key | {label_key(label): label for label in seen}
    return list(descriptions) if descriptions else sort_labels(as_in_data.values())


def _refuse_scores(data: Dataset, labels: Sequence[Label]) -> None:
    """Raise an error if the labels look like continuous scores, which are decimal numbers that seldom repeat.

    Labels such as half-star ratings and section numbers do repeat, so they are accepted.
    """
    numbers = [re.fullmatch(r"[-+]?\d*([.,]\d+)?(e-?\d+)?", spelling(label)) for label in labels]
    if (
        len(labels) > 10
        and all(numbers)
        and any(match and match[1] for match in numbers)
        and not isinstance(data, LabelSets)
    ):
        counts = Counter(label_key(item.label) for item in data)
        if len(labels) > 100 or 4 * sum(count <= 2 for count in counts.values()) > len(labels):
            raise JaxpromptError(
                f"The {len(labels):,} different labels of {data.table.name}, such as {listing(labels[:3])}, look like "
                "scores and not like classes. Group them into a few named ranges, as with "
                "pandas.qcut(scores, 3, labels=['low', 'middle', 'high'])."
            )


def with_rows_from_words(data: TrainingData, joins_fields: bool = False) -> TrainingData:
    """Return the data with the label words as training rows for each class that has words but no rows.

    Otherwise the model would learn never to predict that class. A word cannot stand for a row of several fields, unless
    the model `joins_fields` into one text.
    """
    train, words = data.train, list((data.words or {}).values())
    if train is None or not words or (len(data.fields) > 1 and not joins_fields):
        return data
    counts = train.labels.sum(axis=0) if data.sets else np.bincount(train.labels, minlength=len(words))
    size = int(counts[counts > 0].min(initial=_MOST_ROWS_FROM_WORDS)) if counts.any() else 1
    added = [
        (label, word) for label in np.flatnonzero(counts == 0).tolist() for word in islice(cycle(words[label]), size)
    ]
    labels = np.array([label for label, _ in added], int)
    rows = [*train.rows, *(dict.fromkeys(data.fields, "") | {data.fields[0]: word} for _, word in added)]
    labels = np.concatenate([train.labels, np.eye(len(words), dtype=bool)[labels] if data.sets else labels])
    weights = None if train.weights is None else np.concatenate([train.weights, np.ones(len(added))])
    return data._replace(train=LabelledRows(rows, labels, weights))


def labelled_rows(data: Dataset, classes: Sequence[Label], open_classes: bool = False) -> LabelledRows:
    """Return the data set's rows, with their labels as indices into `classes` (or booleans, for multi-label data).

    A label that is not in `classes` is an error, unless `open_classes` is true. It then gets the next unused index.
    """
    index = {label_key(label): at for at, label in enumerate(classes)}
    for label, number in data.first_rows.items():
        if label_key(label) not in index and not open_classes:
            raise data.table.fault(
                number,
                f"the label {label!r} is not among the training classes, {listing(classes)}. Correct or remove it.",
            )
        index.setdefault(label_key(label), len(index))
    items = data.items()
    if isinstance(data, LabelSets):
        flags = np.zeros((len(items), len(classes)), bool)
        for row, item in zip(flags, items, strict=True):
            row[[index[label_key(label)] for label in item.label]] = True
        return LabelledRows([item.fields for item in items], flags)
    return LabelledRows([item.fields for item in items], np.array([index[label_key(item.label)] for item in items]))


def refuse_joined_labels(data: Dataset, classes: Sequence[Label], why: str = "only the method 'auto' learns") -> None:
    """Raise an error if a label is several other labels joined together, as in "billing;shipping"."""
    keys = set(map(label_key, classes))
    for label in classes:
        if len(parts := split(str(label).strip("[] "), "|;,")) > 1 and keys >= set(map(label_key, parts)):
            raise data.table.fault(
                data.first_rows[label],
                f"{label!r} is several labels, which {why}. If it is one class, rename it.",
            )
