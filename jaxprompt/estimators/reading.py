"""Converts the arguments of a classifier's `fit` into the `TrainingData` that a strategy learns from."""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from jaxprompt.data import Dataset, read
from jaxprompt.data.labels import Label
from jaxprompt.data.names import without_positions
from jaxprompt.data.schema import joining
from jaxprompt.data.schema.columns import LABEL, Columns
from jaxprompt.data.schema.label_sets import LabelSets, SetRule
from jaxprompt.data.schema.weights import sample_weights
from jaxprompt.errors import JaxpromptError, listing
from jaxprompt.estimators.base import split_dev
from jaxprompt.methods.core.composition import compose
from jaxprompt.metrics.scores import score
from jaxprompt.options import Options
from jaxprompt.progress import say
from jaxprompt.strategies import prompting
from jaxprompt.strategies.auto.strategy import Auto
from jaxprompt.strategies.base import Strategy
from jaxprompt.strategies.selection import choose_strategy, require_data
from jaxprompt.strategies.training_data import (
    TrainingData,
    classes_to_learn,
    labelled_rows,
    refuse_joined_labels,
    without_rows,
)
from jaxprompt.strategies.weighting import require_weights_are_used, with_weights


class Given(NamedTuple):
    """The arguments of `fit`, with the estimator's kind and its function for opening a source of data."""

    open: Callable[..., Dataset]
    kind: str
    X: Any
    y: Any
    dev: Any
    unlabeled: Any
    columns: Columns | None
    sample_weight: Any = None


def read_training_data(options: Options, given: Given) -> tuple[Strategy, TrainingData]:
    """Choose the strategy, check that it accepts the given kinds of data, and return it with the data."""
    labelled = given.X is not None
    has_nothing = given.unlabeled is None and options.descriptions is None
    if not labelled and (given.y is not None or given.dev is not None or has_nothing):
        raise JaxpromptError(
            "Give labelled rows, descriptions of the classes or, for a method that learns from them, unlabelled texts "
            "alone."
        )
    strategy = choose_strategy(options, labelled, several_labels=True)
    require_data(strategy, options, labelled, unlabelled=True)
    if labelled:
        data = read_labelled(options, given, strategy.several_labels, _fields(options, given, strategy))
        strategy = choose_strategy(options, labelled, several_labels=data.sets is not None)
    elif found := without_rows(options, prompting.given_fields(options) or ("text",) * (given.unlabeled is None)):
        data = with_weights(found, options.class_weight, given.sample_weight)
    else:
        raise JaxpromptError(
            "There are no labelled rows, so list the classes with --descriptions, or give each class a label word "
            "with --words (in Python, descriptions= or words=)."
        )
    if given.unlabeled is not None and _takes_unlabelled(strategy, options, labelled):
        texts = given.open(given.unlabeled, data.fields or None, None, False, given.columns, data.columns, "train")
        rows = [*data.unlabelled, *(item.fields for item in texts.items())]
        data = data._replace(fields=texts.fields, columns=texts.column_names() | data.columns, unlabelled=rows)
    require_data(strategy, options, labelled, bool(data.unlabelled))
    require_weights_are_used(strategy, data)
    say(
        options.verbose and bool(data.descriptions), f"There are {len(data.classes):,} classes: {listing(data.classes)}"
    )
    columns = {role: name for role, name in data.columns.items() if role not in strategy.training_fields}
    return strategy, data._replace(columns=columns)


def _takes_unlabelled(strategy: Strategy, options: Options, labelled: bool) -> bool:
    """Return whether the unlabelled texts will be used. If they will not, raise an error or a warning."""
    if strategy.takes_unlabelled(options, labelled):
        return True
    if not labelled:
        raise JaxpromptError(
            "Only 'calibrate', 'retrieval', 'kpt', 'lotclass', 'cotrain' and 'pet' learn from unlabelled texts alone, "
            "and only 'pet' does so with several templates. Name one of them, or give labels."
        )
    problem = "Only 'auto', 'kpt', 'cotrain' and 'pet' take labelled rows and unlabelled texts together."
    if options.method:
        raise JaxpromptError(f"{problem} Name one of these methods, or leave out the unlabelled texts.")
    warnings.warn(f"The model is tuned with 'cloze', and the unlabelled texts are not used. {problem}", stacklevel=4)
    return False


def _fields(options: Options, given: Given, strategy: Strategy) -> Sequence[str] | None:
    """Return the fields to read, including any extra fields that the strategy trains on.

    A result of None means that the fields are inferred from the data.
    """
    fields = prompting.given_fields(options)
    if not strategy.training_fields:
        return fields
    columns = {role: column for role, column in (given.columns or {}).items() if role not in strategy.training_fields}
    source = given.X[0] if given.y is None and joining.is_several(given.X) else given.X
    return (*given.open(source, fields, None, False, columns, {}, "train").fields, *strategy.training_fields)


def read_labelled(
    options: Options, given: Given, several: bool | None = False, fields: Sequence[str] | None = None
) -> TrainingData:
    """Read the labelled training rows and the dev rows.

    `several` says whether a row may have several labels. If it is None, this is inferred from the data.
    """
    data, sample_weight, columns = open_training_rows(
        options, given, fields or prompting.given_fields(options), several
    )
    return as_training_data(options, given._replace(sample_weight=sample_weight), data, several, columns)


def open_training_rows(
    options: Options, given: Given, fields: Sequence[str] | None, several: bool | None
) -> tuple[Dataset, Any, dict[str, str]]:
    """Open the labelled rows, which may be in several files. Return them with their weights and their column names."""
    sources = given.X if given.y is None and joining.is_several(given.X) else [given.X]
    classes = list(prompting.given_descriptions(options) or ())
    if len(sources) == 1:
        data = given.open(sources[0], fields, given.y, True, given.columns, {}, "train", several, classes)
        return data, given.sample_weight, data.column_names()
    if given.kind != "classifier":
        raise JaxpromptError("Only a text classifier can be fitted on several files. Join them into one.")
    if not isinstance(given.sample_weight, str | None):
        raise JaxpromptError("With several files, sample_weight must be the name of a column that each of them has.")
    expected = without_positions([*(fields or ()), *(given.columns or {}).values()])
    table = joining.join(
        [read(part, expect=expected) for part in sources], fields, given.columns or {}, given.sample_weight
    )
    roles = {role: role for role in (*table.fields, LABEL)}
    data = given.open(table, table.fields, None, True, roles, {}, "train", several, classes)
    return data, given.sample_weight and joining.WEIGHT, table.column_names


def as_training_data(
    options: Options, given: Given, data: Dataset, several: bool | None, columns: dict[str, str]
) -> TrainingData:
    """Return the rows of `data`, with the dev rows and the weights of `given`."""
    words, descriptions = prompting.given_words(options), prompting.given_descriptions(options)
    classes = classes_to_learn(data, words, descriptions)
    if several is False and not (words or data.open_classes or compose(options.method).find(Auto)):
        refuse_joined_labels(data, classes)
    if matrix := getattr(data, "matrix_columns", None):
        classes = [*matrix, *(label for label in classes if label not in matrix)]
    train, checking = labelled_rows(data, classes), None
    sets = SetRule(bool(train.labels.any(axis=1).all()), bool(matrix)) if isinstance(data, LabelSets) else None
    if not (sets or data.open_classes or descriptions):
        _note_lone_rows(options, classes, train.labels)
    if (dev := given.dev) is not None:
        dev_X, dev_y = split_dev(dev)
        dev_data = given.open(
            dev_X, data.fields, dev_y, True, given.columns, columns, "validation", bool(sets), classes
        )
        checking = labelled_rows(dev_data, classes, data.open_classes)
        if data.open_classes:
            checking = checking.only(np.flatnonzero(checking.labels < len(classes)))
            if not checking.rows:
                raise JaxpromptError(f"{dev_data.table.name} has no label in common with the training rows.")
    metric = (
        partial(score, "micro_f1", classes=classes if given.kind == "relation" else ()) if data.open_classes else None
    )
    found = TrainingData(data.fields, classes, words, columns, train, checking, sets, metric, data.unlabelled_rows())
    found = found._replace(descriptions=descriptions).in_class_order()
    weights = None if given.sample_weight is None else sample_weights(data, given.sample_weight)
    return with_weights(found, options.class_weight, weights)


def _note_lone_rows(options: Options, classes: Sequence[Label], labels: np.ndarray) -> None:
    """Print a notice if any class has only one training row."""
    lone = [classes[at] for at in np.flatnonzero(np.bincount(labels) == 1).tolist()]
    say(
        options.verbose and bool(lone),
        f"Only one row has the label {listing(lone)}. Check its spelling, or add rows, "
        "because a single row cannot be held out for validation.",
    )
