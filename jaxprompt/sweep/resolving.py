"""Works out the strategy, options and training data of one grid point."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from jaxprompt.data.benchmarks.corpora import Corpus
from jaxprompt.data.benchmarks.presets import Preset
from jaxprompt.data.schema.descriptions import read_descriptions
from jaxprompt.errors import JaxpromptError, listing
from jaxprompt.estimators.mentions import options_for
from jaxprompt.methods.core.composition import compose
from jaxprompt.methods.core.method import Method
from jaxprompt.metrics.scores import score
from jaxprompt.options import MASKED_MODEL, Options, check_options
from jaxprompt.strategies import prompting
from jaxprompt.strategies.base import Strategy
from jaxprompt.strategies.selection import choose_strategy, require_data
from jaxprompt.strategies.training_data import TrainingData, classes_to_learn, refuse_joined_labels, without_rows
from jaxprompt.strategies.weighting import require_weights_are_used, with_weights
from jaxprompt.sweep.grid import DEFAULT_SHOTS, OPTIONS, Point
from jaxprompt.sweep.inputs import Inputs, TrialRows


def trial_options(inputs: Inputs, settings: Mapping[str, Any], preset: Preset | None) -> tuple[Strategy, Options]:
    """Return a trial's strategy and options. A preset supplies the default prompt and maximum length."""
    method = compose([_configured(part, settings) for part in compose(settings.get("method")).parts])
    given = {key: settings[key] for key in OPTIONS if key in settings}
    given |= {"model": inputs.model(settings.get("model")), "method": list(method.parts), "verbose": False}
    if "descriptions" in given:
        given["descriptions"] = read_descriptions(inputs.path(given["descriptions"]))
    if not isinstance(given.get("optimizer"), str | None):
        raise JaxpromptError("In a sweep, optimizer is a name such as 'adamw', so that each trial can be identified.")
    strategy = choose_strategy(Options(**given), labelled=True)
    unused = [*strategy.unused_options, *["views"] * (not any(part.uses_views for part in method))]
    given = {key: value for key, value in given.items() if key not in unused}
    if preset and strategy.writes_prompts:
        given = {"words": preset.words} | given
    elif preset:
        length = preset.max_length_with_demonstrations if method.filling("context") else preset.max_length
        longest = inputs.backbone(given["model"] or MASKED_MODEL)[0].config.max_length
        given = {"template": preset.template, "words": preset.words, "max_length": min(length, longest)} | given
    check_options(options := Options(**given))
    if (kind := settings.get("kind", "classifier")) != "classifier":
        options = options_for(kind, options)
    prompting.given_words(options)
    return strategy, options


def trial_rows(
    inputs: Inputs, point: Point, preset: Preset | None, strategy: Strategy, options: Options
) -> tuple[Corpus, TrialRows]:
    """Find a trial's rows. With no shots, `TrialRows.train` has the texts to learn from without their labels."""
    settings, extra = point.settings, strategy.training_fields
    labelled = settings.get("shots", DEFAULT_SHOTS) != 0
    corpus = inputs.corpus(settings, preset, prompting.given_fields(options), extra)
    named = "unlabeled" in settings and strategy.takes_unlabelled(options, labelled)
    # Calibration also works with no texts, and gets them only if the task names some.
    learns = any(part.learns_unlabelled and part.name != "calibrate" for part in compose(options.method))
    data = inputs.data(corpus, point, not named and (learns or strategy.needs_unlabelled))
    if extra and labelled:
        if preset:
            raise JaxpromptError(f"The method {strategy.name!r} needs the column {listing(extra)}, which presets lack.")
        train, dev = inputs.corpus(settings, None, (*data.test.fields, *extra)).split(
            settings.get("shots", DEFAULT_SHOTS), point.split_seed
        )
        if settings.get("shots") == "all":
            train = train.sample(settings.get("train_rows"), point.split_seed)
        data = data._replace(train=train, dev=dev if dev.records else None)
    if named:
        return corpus, data._replace(unlabeled=inputs.unlabelled_file(settings, data.test.fields))
    if labelled and strategy.needs_unlabelled:
        return corpus, data._replace(unlabeled=inputs.unused_rows(corpus, data, point))
    return corpus, data


def training_data(
    inputs: Inputs, settings: Mapping[str, Any], strategy: Strategy, options: Options, data: TrialRows, dev_metric: str
) -> TrainingData:
    labelled, kind = settings.get("shots", DEFAULT_SHOTS) != 0, settings.get("kind", "classifier")
    fields, words = inputs.dataset(data.test, prompting.given_fields(options)).fields, prompting.given_words(options)
    texts = data.unlabeled if labelled else data.unlabeled or data.train
    unlabelled = inputs.once(("texts", texts, fields), lambda: texts.texts(fields)) if texts else []
    require_data(strategy, options, labelled, bool(unlabelled))
    if not (labelled and data.train):
        if (found := without_rows(options, fields)) is None:
            raise JaxpromptError("With shots = 0, each class needs a label word, and the method needs a mask.")
        return found._replace(unlabelled=unlabelled)
    fields, open_classes = (*fields, *strategy.training_fields), kind != "classifier"
    classes = classes_to_learn(inputs.dataset(data.train, fields), words, options.descriptions)
    if strategy.several_labels:
        raise JaxpromptError("A sweep supports only one label per row. Leave out multi_label.")
    if strategy.several_labels is None:
        refuse_joined_labels(inputs.dataset(data.train, fields), classes, "a sweep cannot score")
    train = inputs.labelled(data.train, fields, classes, open_classes)
    dev = inputs.labelled(data.dev, fields, classes, open_classes) if data.dev and strategy.takes_dev else None
    dev = dev.only(np.flatnonzero(dev.labels < len(classes))) if dev and open_classes else dev
    metric = partial(score, dev_metric, classes=classes if kind == "relation" else ())
    found = TrainingData(fields, classes, words, {}, train, dev, None, metric, unlabelled, options.descriptions)
    found = found.in_class_order()
    require_weights_are_used(strategy, found := with_weights(found, options.class_weight))
    return found


def _configured(part: Method, settings: Mapping[str, Any]) -> Method:
    """Return the method `part` with the sweep's settings for it applied, such as `supcon.temperature`."""
    prefix = f"{part.name}."
    overrides = {key.removeprefix(prefix): value for key, value in settings.items() if key.startswith(prefix)}
    for name in overrides:
        if getattr(part, name) != getattr(type(part), name):
            raise JaxpromptError(f"{prefix}{name} is set in two places: by itself, and in method. Keep one.")
    return replace(part, **overrides)
