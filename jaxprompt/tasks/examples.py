"""From a data set's labels to the classes to learn, and its rows numbered by them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxprompt.data import Dataset
from jaxprompt.data.label_sets import LabelSets, SetRule
from jaxprompt.data.labels import Label, label_key, sort_labels
from jaxprompt.engine.course import Metric
from jaxprompt.errors import JaxpromptError, listing, suggest
from jaxprompt.methods.memory import LabelledRows
from jaxprompt.tasks.prompting import Words, words_in_order


class Examples(NamedTuple):
    """What the labelled rows, or else the options, say of a task."""

    fields: Sequence[str]
    classes: list[Label]
    words: Words | None
    columns: dict[str, str]
    train: LabelledRows | None
    dev: LabelledRows | None
    sets: SetRule | None = None
    """With one, the rows' labels are `[N, C]` booleans."""
    metric: Metric | None = None
    """What chooses the checkpoint, if not accuracy."""


def classes_to_learn(data: Dataset, words: Words | None) -> tuple[list[Label], Words | None]:
    """The classes, spelled as the data spells them. `words` may add classes that have no rows."""
    seen = data.classes()
    if len(seen) < 2:
        found = f"only the class {seen[0]!r}" if seen else "no labels"
        raise JaxpromptError(f"{data.table.name} has {found}. Add rows of a second class.")
    if words is None:
        return seen, None
    by_key = {label_key(label): label for label in words}
    for label in seen:
        if label_key(label) not in by_key:
            raise data.table.fault(
                data.first_rows[label],
                f"the label {label!r} has no word. Give it one in words, or correct it. {suggest(label, words)}",
            )
    as_in_data = by_key | {label_key(label): label for label in seen}
    classes = sort_labels(as_in_data.values())
    return classes, words_in_order(words, classes)


def labelled_rows(data: Dataset, classes: Sequence[Label], open_classes: bool = False) -> LabelledRows:
    """With `open_classes`, a label that is none of `classes` becomes -1."""
    index = {label_key(label): at for at, label in enumerate(classes)}
    for label, number in data.first_rows.items():
        if label_key(label) not in index and not open_classes:
            raise data.table.fault(
                number,
                f"the label {label!r} is not among the training classes, {listing(classes)}. Correct or remove it.",
            )
    items = data.items()
    if isinstance(data, LabelSets):
        flags = np.zeros((len(items), len(classes)), bool)
        for row, item in zip(flags, items, strict=True):
            row[[index[label_key(label)] for label in item.label]] = True
        return LabelledRows([item.fields for item in items], flags)
    return LabelledRows(
        [item.fields for item in items], np.array([index.get(label_key(item.label), -1) for item in items])
    )
