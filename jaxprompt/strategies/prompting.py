"""Reading and checking the templates, fields, label words and views that the options give."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from jaxprompt.data.labels import Label, label_key, sort_labels
from jaxprompt.data.schema.descriptions import Descriptions, read_descriptions
from jaxprompt.errors import JaxpromptError, listing
from jaxprompt.methods.core.composition import compose
from jaxprompt.options import Options, check_options
from jaxprompt.predictors.saved_probabilities import read_header
from jaxprompt.prompts.template import Template, parse_template

MOST_MEMBERS = 1000
Words = dict[Label, tuple[str, ...]]


def member_options(options: Options) -> list[Options]:
    """Return the options of each ensemble member, with one template and one set of label words each.

    If the options describe no ensemble, the list has one item.
    """
    templates, words = _listed(options.template), _listed(options.words)
    count = max(len(templates), len(words))
    if not {len(templates), len(words)} <= {1, count} - {0}:
        raise JaxpromptError(
            f"There are {len(templates)} templates and {len(words)} sets of words. Give one set, or one for each."
        )
    if count > MOST_MEMBERS:
        raise JaxpromptError(f"An ensemble has at most {MOST_MEMBERS:,} members, and this one has {count:,}.")
    return [
        replace(options, template=templates[at % len(templates)], words=words[at % len(words)]) for at in range(count)
    ]


def _listed(given: Any) -> list[Any]:
    return list(given) if isinstance(given, Iterable) and not isinstance(given, str | Mapping) else [given]


def given_template(options: Options) -> Template | None:
    """Return the parsed template from the options, or None. If there are several templates, return the first."""
    check_options(options)
    text: Any = member_options(options)[0].template
    template = None if text is None else parse_template(text)
    if template and "label" in map(str.lower, template.fields):
        raise JaxpromptError("A template cannot have a field {label}. Write {mask} where the label word goes.")
    return template


def given_layout(options: Options) -> str | None:
    """Return the template's text if it has no mask, or else None.

    Such a template only says how to join a row's fields into one text.
    """
    template = given_template(options)
    return template.text if template and not template.masks else None


def given_fields(options: Options) -> Sequence[str] | None:
    """Return the fields that the templates use, or None if they name none and the data must decide."""
    templates = filter(None, map(given_template, member_options(options)))
    return tuple(dict.fromkeys(field for template in templates for field in template.fields)) or None


def given_words(options: Options) -> Words | None:
    """Return each class's label words, sorted by class, or None if none are given or the method uses none.

    For an ensemble, return the first member's words, after checking that all members have the same classes.
    """
    first, *others = map(_member_words, member_options(options))
    for other in others:
        if set(map(label_key, other or ())) != set(map(label_key, first or ())):
            raise JaxpromptError(
                f"All sets of words need the same classes, not {listing(first or ())} and {listing(other or ())}."
            )
    return first


def given_descriptions(options: Options) -> Descriptions | None:
    """Return each class's description, sorted by class, or None if the options have none."""
    if options.descriptions is None:
        return None
    descriptions, words = read_descriptions(options.descriptions), given_words(options)
    if words and set(map(label_key, words)) != set(map(label_key, descriptions)):
        raise JaxpromptError(
            f"words and descriptions need the same classes, not {listing(words)} and {listing(descriptions)}."
        )
    return descriptions


def in_class_order[Value](by_label: Mapping[Label, Value], classes: Sequence[Label]) -> dict[Label, Value]:
    """Return `by_label` with its keys spelled and ordered as in `classes`."""
    by_key = {label_key(label): value for label, value in by_label.items()}
    return {label: by_key[label_key(label)] for label in classes}


def _member_words(options: Options) -> Words | None:
    if options.probabilities and options.words is None:
        return {label: (str(label),) for label in sort_labels(read_header(options.probabilities).classes)}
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
        for word in (word for word in choices if re.search(r"\{[^{}]+\}", word)):
            raise JaxpromptError(
                f"The label word {word!r} has a field in braces, and label words cannot name columns. "
                "Put the columns in the template, and give each class a fixed word, such as 'first' or 'second'."
            )
        if not isinstance(label := label.item() if isinstance(label, np.generic) else label, str | int | float):
            raise JaxpromptError(f"Each class in words must be one name or number, not {label!r}.")
        if label_key(label) in map(label_key, words):
            raise JaxpromptError(f"words names the class {label!r} twice. Remove one of them.")
        words[label] = choices
    return {label: words[label] for label in sort_labels(words)}


def given_views(options: Options, template: Template) -> tuple[Template, ...]:
    """Return the parsed view templates, after checking that they use only the fields of `template`."""
    listed = isinstance(options.views, Iterable) and not isinstance(options.views, str)
    texts: Any = () if options.views is None else options.views if listed else [options.views]
    views = tuple(parse_template(text).require_mask() for text in texts)
    for view in views:
        if view.soft or not set(view.fields) <= set(template.fields):
            raise JaxpromptError(
                f"The view {view.text!r} may use only {{mask}}, {{sep}} and the fields {listing(template.fields)}."
            )
    return views
