"""Turning options and data into a task and a recipe. Every mistake found here costs no model load."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxprompt.data import Dataset
from jaxprompt.data.label_sets import LabelSets, SetRule
from jaxprompt.data.labels import Label, label_key, sort_labels
from jaxprompt.engine import hardware
from jaxprompt.engine.course import Metric
from jaxprompt.engine.footprint import footprint
from jaxprompt.engine.placement import Placement
from jaxprompt.engine.recipe import RECIPES, Layers, Recipe
from jaxprompt.errors import JaxpromptError, listing, suggest
from jaxprompt.methods.api_scorer import ApiScorer
from jaxprompt.methods.component import PROCEDURE_SLOT, Situation
from jaxprompt.methods.composition import compose
from jaxprompt.methods.endpoint import Endpoint
from jaxprompt.methods.learner import Learner
from jaxprompt.methods.memory import LabelledRows
from jaxprompt.methods.saved_scorer import SavedScorer, read_header
from jaxprompt.methods.scorer import Scorer, Task
from jaxprompt.models import Source, locate
from jaxprompt.models.config import PredictionPrecision
from jaxprompt.prompts.template import Template, parse_template
from jaxprompt.prompts.tokenizer import Tokenizer
from jaxprompt.tasks.options import MASKED_MODEL, Options, check_options, check_trainable
from jaxprompt.tasks.saving import MANIFEST

MOST_MEMBERS = 1000
_DEFAULT_MAX_LENGTH = 512
_API_MAX_LENGTH = 2048
_STATE_SHARE = 0.6  # of a device's memory; batches need the rest
Words = dict[Label, tuple[str, ...]]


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


def member_options(options: Options) -> list[Options]:
    """One for each member of an ensemble, or one alone. None of them has a list of templates or of words."""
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
    """The first, if there are several."""
    check_options(options)
    text: Any = member_options(options)[0].template
    template = None if text is None else parse_template(text)
    if template and "label" in map(str.lower, template.fields):
        raise JaxpromptError("A template cannot have a field {label}. Write {mask} where the label word goes.")
    return template


def given_fields(options: Options) -> Sequence[str] | None:
    """None leaves it to the data."""
    templates = filter(None, map(given_template, member_options(options)))
    return tuple(dict.fromkeys(field for template in templates for field in template.fields)) or None


def given_words(options: Options) -> Words | None:
    """The classes of `words` in sorted order, each with its first member's words; None if the method uses none."""
    first, *others = map(_member_words, member_options(options))
    for other in others:
        if set(map(label_key, other or ())) != set(map(label_key, first or ())):
            raise JaxpromptError(
                f"All sets of words need the same classes, not {listing(first or ())} and {listing(other or ())}."
            )
    return first


def words_in_order(words: Words, classes: Sequence[Label]) -> Words:
    """With the classes spelled and ordered as given."""
    by_key = {label_key(label): own for label, own in words.items()}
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


def new_scorer(
    options: Options, fields: Sequence[str], classes: Sequence[Label], words: Words | None, labelled: bool
) -> Scorer:
    """Of whichever kind the options name."""
    if options.endpoint is None and not options.probabilities:
        return new_learner(options, fields, classes, words, labelled)
    method, kind = compose(options.method), "behind an API" if options.endpoint else "that is only saved probabilities"
    for part in method:
        if part.needs_weights or (part.keeps_examples and not options.endpoint):
            raise JaxpromptError(f"The method {part.name!r} cannot work with a model {kind}.")
    if words is None:
        raise JaxpromptError(f"A model {kind} needs words, which give each class a label word.")
    method = method.settled(Situation(labelled, True, False))
    template = method.framing.template(given_template(options), fields)
    max_length = int(options.max_length or _API_MAX_LENGTH)
    task = Task(method, template, tuple(classes), tuple(words.values()), max_length, int(options.seed))
    if options.probabilities:
        return SavedScorer(task, options.probabilities)
    if options.model is None:
        raise JaxpromptError("With endpoint, model must be the name that the server knows its model by.")
    return ApiScorer(task, Endpoint(str(options.endpoint), str(options.model), options.concurrency))


def new_learner(
    options: Options,
    fields: Sequence[str],
    classes: Sequence[Label],
    words: Words | None,
    labelled: bool,
    sibling: Learner | None = None,
) -> Learner:
    """A `sibling` has the same model, which then need not be located or its tokenizer read again."""
    layers = _train_layers(options)
    everything = layers == "all" or (layers is None and options.recipe == "paper")
    supplier = next((part for part in compose(options.method) if part.supplies_words), None)
    method = compose(options.method).settled(Situation(labelled, bool(words or supplier), everything))
    template = method.framing.template(given_template(options), fields)
    views = given_views(options, template)
    source, max_length = find_backbone(options, sibling)
    tokenizer, label_words = (
        sibling.tokenizer if sibling else Tokenizer(source),
        tuple(words.values()) if words else None,
    )
    if supplier:
        label_words = supplier.label_words(classes, label_words, tokenizer)
    task = Task(method, template, tuple(classes), label_words, max_length, int(options.seed), views)
    return _placed(options, Learner(source, task, tokenizer))


def new_reader(options: Options, template: Template, classes: Sequence[Label], sibling: Learner | None) -> Learner:
    """A model that stays frozen, and is given `template` as it is. It shares a `sibling`'s weights."""
    source, longest = find_backbone(replace(options, max_length=None), sibling)
    max_length = min(options.max_length, source.config.max_length) if options.max_length else longest
    task = Task(compose(options.method), template, tuple(classes), None, int(max_length), int(options.seed))
    return sibling.for_task(task) if sibling else _placed(options, Learner(source, task))


def _placed(options: Options, learner: Learner) -> Learner:
    learner.precision = choose_precision(options)
    learner.placement = choose_placement(options, learner)
    return learner


def find_backbone(options: Options, sibling: Learner | None = None) -> tuple[Source, int]:
    """With the most tokens that a prompt may have."""
    model = MASKED_MODEL if options.model is None else options.model
    if (Path(model) / MANIFEST).is_file() and not (Path(model) / "config.json").exists():
        raise JaxpromptError(
            f"{model} is a saved model, and training starts from a backbone. "
            "Open it with load, or export it to use it as a backbone."
        )
    source = sibling.source if sibling else locate(model)
    longest = source.config.max_length
    if (options.max_length or 0) > longest:
        raise JaxpromptError(f"max_length={options.max_length} is more than the {longest} tokens that {model} reads.")
    return source, int(options.max_length or min(longest, _DEFAULT_MAX_LENGTH))


def given_views(options: Options, template: Template) -> tuple[Template, ...]:
    listed = isinstance(options.views, Iterable) and not isinstance(options.views, str)
    texts: Any = () if options.views is None else options.views if listed else [options.views]
    views = tuple(parse_template(text).require_mask() for text in texts)
    for view in views:
        if view.soft or not set(view.fields) <= set(template.fields):
            raise JaxpromptError(
                f"The view {view.text!r} may use only {{mask}}, {{sep}} and the fields {listing(template.fields)}."
            )
    return views


def require_zero_shot(options: Options, unlabelled: bool) -> None:
    """Refuse a method that cannot do without labels."""
    method = compose(options.method)
    if (procedure := method.filling(PROCEDURE_SLOT)) and procedure.name not in ("auto", "pada"):
        raise JaxpromptError(
            f"The method {procedure.name!r} needs unlabelled texts. Fit it with --unlabeled (in Python, unlabeled=)."
        )
    for part in method:
        if part.needs_labels and not (unlabelled and part.learns_unlabelled):
            either = ", or unlabelled texts" * part.takes_support
            raise JaxpromptError(f"The method {part.name!r} needs labelled rows{either}. Fit it on some first.")
    if unlabelled and not any(part.learns_unlabelled for part in method):
        raise JaxpromptError(
            "Only 'retrieval', 'kpt', 'lotclass', 'cotrain' and 'pet' learn from unlabelled text. "
            "Name one, or give labels."
        )


def choose_recipe(options: Options, rows: int, depth: int) -> Recipe:
    check_trainable(options)
    layers = _train_layers(options)
    if layers is not None and layers != "all" and layers > depth:
        raise JaxpromptError(
            f"train_layers={layers}, but {options.model or MASKED_MODEL} has {depth} layers. Use fewer, or 'all'."
        )
    recipe = RECIPES[options.recipe](
        rows, depth, batch_size=options.batch_size, train_layers=layers, steps=options.steps
    )
    if options.learning_rate is None:
        return recipe
    # With the backbone frozen, the rate that a user gives is meant for the prompt.
    return replace(recipe, learning_rate=float(options.learning_rate), one_rate=layers == 0)


def _train_layers(options: Options) -> Layers | None:
    given = [name for name in ("train_layers", "learning_rate", "steps", "batch_size") if getattr(options, name)]
    for part in compose(options.method):
        rule = f"the backbone stays frozen, and only its own settings apply. Leave out {listing(given)}"
        part.require(not (part.needs_frozen_backbone and given), rule)
    frozen = options.train_layers is None and any(part.freezes_backbone for part in compose(options.method))
    return 0 if frozen else options.train_layers


def choose_precision(options: Options) -> PredictionPrecision:
    check_options(options)
    return hardware.fastest_precision() if options.precision == "auto" else options.precision


def choose_devices(options: Options) -> tuple[int, ...]:
    check_options(options)
    if options.devices == "all":
        return tuple(device.id for device in hardware.all_hosts_devices())
    local = hardware.local_devices()
    if (options.devices or 0) > len(local):
        raise JaxpromptError(
            f"devices={options.devices}, but JAX finds {len(local)} on this host ({local[0].device_kind}). "
            "Ask for fewer, or leave it out."
        )
    return tuple(device.id for device in local[: options.devices])


def choose_placement(options: Options, learner: Learner, layers: Layers = 0) -> Placement:
    """`layers` are those about to be trained."""
    ids, sharded = choose_devices(options), options.shard
    if sharded is None:
        stages, limit = 2 if learner.task.method.filling("second loss") else 1, hardware.device_bytes()
        sharded = limit is not None and footprint(learner.network, layers, stages).total() > _STATE_SHARE * limit
    return Placement(ids, sharded and len(ids) > 1)


def place(options: Options, scorer: Scorer, layers: Layers = 0) -> None:
    """Give every member that runs here the devices and the precision that the options ask for."""
    if learners := [member for member in scorer.members if isinstance(member, Learner)]:
        scorer.placement = choose_placement(options, learners[0], layers)
        for learner in learners:
            learner.placement, learner.precision = scorer.placement, choose_precision(options)
