"""Turning options and data into a task and a recipe. Every mistake found here costs no model load."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from jaxprompt.data import Dataset
from jaxprompt.data.labels import Label, label_key, sort_labels
from jaxprompt.engine import hardware
from jaxprompt.engine.recipe import RECIPES, Recipe
from jaxprompt.errors import JaxpromptError, listing, suggest
from jaxprompt.methods.composition import compose
from jaxprompt.methods.learner import LabelledRows, Learner, Task
from jaxprompt.models import Precision, locate
from jaxprompt.prompts.template import Template, parse_template
from jaxprompt.tasks.options import Options, check_options
from jaxprompt.tasks.saving import MANIFEST

_DEFAULT_MAX_LENGTH = 512
Words = dict[Label, tuple[str, ...]]


def given_template(options: Options) -> Template | None:
    check_options(options)
    template = None if options.template is None else parse_template(options.template)
    if template and "label" in map(str.lower, template.fields):
        raise JaxpromptError("A template cannot have a field {label}. Write {mask} where the label word goes.")
    return template


def given_words(options: Options) -> Words | None:
    """The classes of `words` in sorted order, each with its words; None if the method uses none."""
    if options.words is None or not compose(options.method).framing.uses_mask:
        return None
    if not isinstance(options.words, Mapping) or len(options.words) < 2:
        raise JaxpromptError(
            "words must give at least two classes a word each, as in {'negative': 'terrible', 'positive': 'great'}."
        )
    words: Words = {}
    for label, value in options.words.items():
        choices = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
        if not choices or not all(isinstance(word, str) and word.strip() for word in choices):
            raise JaxpromptError(f"The class {label!r} needs a word or a list of words, not {value!r}.")
        if not isinstance(label := label.item() if isinstance(label, np.generic) else label, str | int | float):
            raise JaxpromptError(f"A label is one name or number, not {label!r}.")
        if label_key(label) in map(label_key, words):
            raise JaxpromptError(f"words names the class {label!r} twice.")
        words[label] = choices
    return {label: words[label] for label in sort_labels(words)}


def classes_to_learn(data: Dataset, words: Words | None) -> tuple[list[Label], Words | None]:
    """The classes, spelled as the data spells them. `words` may add classes that have no rows."""
    seen = data.classes()
    if len(seen) < 2:
        raise JaxpromptError(f"{data.table.name} has only the class {seen[0]!r}. Add rows of a second class.")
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
    return classes, {label: words[by_key[label_key(label)]] for label in classes}


def labelled_rows(data: Dataset, classes: Sequence[Label]) -> LabelledRows:
    index = {label_key(label): at for at, label in enumerate(classes)}
    for label, number in data.first_rows.items():
        if label_key(label) not in index:
            raise data.table.fault(
                number,
                f"the label {label!r} is not among the training classes, {listing(classes)}. Correct or remove it.",
            )
    items = data.items()
    return LabelledRows([item.fields for item in items], np.array([index[label_key(item.label)] for item in items]))


def new_learner(options: Options, fields: Sequence[str], classes: Sequence[Label], words: Words | None) -> Learner:
    method = compose(options.method)
    template = method.framing.template(given_template(options), fields)
    if (Path(options.model) / MANIFEST).is_file() and not (Path(options.model) / "config.json").exists():
        raise JaxpromptError(
            f"{options.model} is a saved classifier, and training starts from a backbone. "
            "Open it with PromptClassifier.load, or export it to use it as a backbone."
        )
    source = locate(options.model)
    longest = source.config.max_length
    if (options.max_length or 0) > longest:
        raise JaxpromptError(
            f"max_length={options.max_length} is more than the {longest} tokens that {options.model} reads."
        )
    max_length = int(options.max_length or min(longest, _DEFAULT_MAX_LENGTH))
    return Learner(source, Task(method, template, tuple(classes), tuple(words.values()) if words else None, max_length))


def choose_recipe(options: Options, rows: int, depth: int) -> Recipe:
    layers = options.train_layers
    if layers is not None and layers != "all" and layers > depth:
        raise JaxpromptError(f"train_layers={layers}, but {options.model} has {depth} layers. Use fewer, or 'all'.")
    recipe = RECIPES[options.recipe](
        rows, depth, batch_size=options.batch_size, train_layers=layers, steps=options.steps
    )
    return recipe if options.learning_rate is None else replace(recipe, learning_rate=float(options.learning_rate))


def choose_precision(options: Options) -> Precision:
    check_options(options)
    return hardware.fastest_precision() if options.precision == "auto" else options.precision
