"""From a grid's points to trials with every default decided and every row found. No weight is read."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from jaxprompt.data.benchmarks.corpora import PresetCorpus
from jaxprompt.data.benchmarks.presets import Preset, find_preset
from jaxprompt.data.labels import Label, is_no_relation
from jaxprompt.engine.training.recipe import Recipe
from jaxprompt.errors import JaxpromptError
from jaxprompt.estimators.mentions import options_for
from jaxprompt.methods.calibrate import Calibrate
from jaxprompt.methods.core.component import PROCEDURE_SLOT, Component
from jaxprompt.methods.core.composition import compose
from jaxprompt.methods.core.memory import LabelledRows
from jaxprompt.methods.core.source_code import code_digest
from jaxprompt.models import Source
from jaxprompt.options import Options, check_options
from jaxprompt.predictors.coverage import require_readable
from jaxprompt.predictors.prompt_model import PromptModel
from jaxprompt.strategies import planning, prompting
from jaxprompt.strategies import training_data as examples
from jaxprompt.strategies.ensemble import is_ensemble
from jaxprompt.strategies.training import rate_of
from jaxprompt.sweep.grid import DEFAULT_SHOTS, OPTIONS, Grid, Point, label
from jaxprompt.sweep.inputs import Data, Inputs

_SEARCHED_VIEWS = "lm-bff"


@dataclass(frozen=True, eq=False)
class Spec:
    """A trial that is ready to run."""

    model: PromptModel
    """Untrained, and with no weights read."""
    options: Options
    recipe: Recipe | None
    """None with no shots."""
    train: LabelledRows | None
    dev: LabelledRows | None
    test: LabelledRows
    metric: str
    dev_metric: str
    relations: tuple[Label, ...]
    """The classes, if they are relations. Micro-F1 leaves out the one that means no relation."""
    family: str
    """Trials of one family differ only in their split, seed and rate."""
    plan: str
    """Trials of one course differ only in their rate."""


class Entry(NamedTuple):
    """A point of the grid."""

    line: dict[str, Any]
    """What results.jsonl says of it before it has run."""
    config: dict[str, Any]
    spec: Spec | JaxpromptError


def resolve(grid: Grid) -> list[Entry]:
    """A mistake in the file or the data is raised. Settings that do not suit a model fail only their own trials."""
    inputs = Inputs(grid.folder)
    entries = [_entry(grid, inputs, point) for point in grid.points]
    choices: dict[str, str] = {}
    for line, _, spec in entries:
        if isinstance(spec, Spec) and spec.dev is None:
            group = repr([line[key] for key in (*grid.compare, "split_seed")])
            if choices.setdefault(group, line["trial"]) != line["trial"]:
                raise JaxpromptError("With shots = 0 there is no dev set to choose on. Move [tune] to [compare].")
    methods = {part.name for point in grid.points for part in compose(point.settings.get("method"))}
    for key in {key for point in grid.points for key in point.settings if "." in key}:
        if (name := key.partition(".")[0]) not in methods:
            raise JaxpromptError(f"{key} is set, but no trial has the method {name!r}. Add it to method.")
    return entries


def _entry(grid: Grid, inputs: Inputs, point: Point) -> Entry:
    settings, kind = point.settings, point.settings.get("kind", "classifier")
    preset = None if "train" in settings or "test" in settings else find_preset(settings["task"])
    source, version = inputs.backbone(settings)
    options = _options(settings, preset, source)
    corpus = inputs.corpus(settings, preset, prompting.given_fields(options))
    if options.views == _SEARCHED_VIEWS:
        if not isinstance(corpus, PresetCorpus):
            raise JaxpromptError(f"views = {_SEARCHED_VIEWS!r} is for presets. List the task's own templates.")
        options.views = corpus.searched_views(point.split_seed)
    data = inputs.data(corpus, point, any(part.learns_unlabelled and part != Calibrate() for part in options.method))
    metric = settings.get("metric", preset.metric if preset else "micro_f1" if kind == "relation" else "accuracy")
    dev_metric = settings.get("dev_metric") or ("metric" not in settings and preset and preset.dev_metric) or metric
    shots = settings.get("shots", DEFAULT_SHOTS)

    # Files are known by their content, so that moving one loses no result and editing one reuses none.
    identity = {
        "model": version,
        "data": {part: rows and rows.digest for part, rows in data._asdict().items()},
        "metric": metric,
        "dev_metric": dev_metric,
    }
    spec: Spec | JaxpromptError
    try:
        spec, decided = _spec(inputs, settings["task"], options, data, shots != 0, identity, kind)
    except JaxpromptError as error:
        spec, decided = error, {key: label(key, getattr(options, key)) for key in OPTIONS if key != "model"}
    line = {
        "trial": _digest(identity | decided),
        "task": settings["task"],
        "method": label("method", settings.get("method") or "cloze"),
        "shots": shots,
        "split_seed": point.split_seed,
        "seed": options.seed,
        "learning_rate": _rate(spec) if isinstance(spec, Spec) else None,
        **{key: label(key, settings[key]) for key in (*grid.compare, *grid.tune)},
        "metric": metric,
        "scored_on": settings.get("score_on", "test"),
        "stand_ins": sorted({rows.name for rows in data if rows} & corpus.stand_ins),
    }
    if shots and (seen := inputs.seen_test_rows(data)):
        line["seen_test_rows"] = seen
    named = {
        "model": {"name": source.name, "version": version},
        "data": {
            part: rows and {"name": rows.name, "rows": len(rows.records), "sha256": rows.digest}
            for part, rows in data._asdict().items()
        },
    }
    return Entry(line, identity | named | decided, spec)


def _rate(spec: Spec) -> float | None:
    """The backbone's or, if that is frozen, the prompt's."""
    if (recipe := spec.recipe) is None:
        return None
    prompts = [part for part in spec.model.task.method if part.prompt_rate is not None and not recipe.train_layers]
    return rate_of(prompts[0], recipe) if prompts else recipe.learning_rate


def _options(settings: Mapping[str, Any], preset: Preset | None, source: Source) -> Options:
    method = compose([_configured(part, settings) for part in compose(settings.get("method"))])
    if procedure := method.filling(PROCEDURE_SLOT):
        raise JaxpromptError(f"The method {procedure.name!r} is a loop of fits, and cannot be one trial of a sweep.")
    given: dict[str, Any] = {}
    if preset:
        length = preset.max_length_with_demonstrations if method.filling("context") else preset.max_length
        given = {
            "template": preset.template,
            "words": preset.words,
            "max_length": min(length, source.config.max_length),
        }
    given |= {key: settings[key] for key in OPTIONS if key in settings} | {"model": source.name, "method": list(method)}
    if not any(part.uses_views for part in method):
        given.pop("views", None)
    check_options(options := Options(**given))
    if (kind := settings.get("kind", "classifier")) != "classifier":
        options = options_for(kind, options)
    prompting.given_words(options)
    if is_ensemble(options):
        raise JaxpromptError(
            "An ensemble cannot be one trial of a sweep. To compare templates, list them under [compare]."
        )
    return options


def _spec(
    inputs: Inputs,
    task_name: str,
    options: Options,
    data: Data,
    labelled: bool,
    identity: dict[str, Any],
    kind: str,
) -> tuple[Spec, dict[str, Any]]:
    """The trial, and whatever decides its result apart from `identity`."""
    open_classes = kind != "classifier"
    fields, words = inputs.dataset(data.test, prompting.given_fields(options)).fields, prompting.given_words(options)
    if labelled and data.train:
        classes, words = examples.classes_to_learn(inputs.dataset(data.train, fields), words)
    elif words is None:
        raise JaxpromptError("With shots = 0, each class needs a label word, and the method needs a mask.")
    else:
        planning.require_zero_shot(options, unlabelled=data.train is not None)
        classes = list(words)
    if "f1" in (identity["metric"], identity["dev_metric"]) and len(classes) != 2:
        raise JaxpromptError(f"The metric 'f1' is for two classes, and there are {len(classes)}. Use 'macro_f1'.")

    siblings: list[PromptModel] = inputs.once(("learners", options.model), list)
    common = repr([value for key, value in vars(options).items() if key not in ("seed", "learning_rate", "views")])
    base = inputs.once(
        ("learner", common, fields, tuple(classes), labelled),
        lambda: planning.new_model(options, fields, classes, words, labelled, *siblings),
    )
    siblings[:] = [base]
    model = base.untrained_copy(options.seed, prompting.given_views(options, base.task.template))
    train, dev = (
        inputs.labelled(rows, fields, classes, open_classes) if rows else None for rows in (data.train, data.dev)
    )
    dev = dev.only(np.flatnonzero(dev.labels < len(classes))) if dev and open_classes else dev
    size = len(train.rows) if train else 0
    if train:
        inputs.once(("readable", options.model, data.train), lambda: require_readable(model, train.rows))
    recipe = planning.choose_recipe(options, size, model.source.config.depth) if labelled else None

    task = model.task
    decided = {
        "method": {part.name: asdict(part) for part in task.method},
        "template": task.template.text,
        "classes": list(task.classes),
        "words": task.words,
        "max_length": task.max_length,
        "precision": model.precision,
        "views": [view.text for view in task.views],
        "recipe": recipe and asdict(recipe),
        "seed": options.seed if labelled else None,
    }
    test = inputs.labelled(data.test, fields, classes, open_classes=True)
    # These keys exist only where they apply, so that other trials keep their ids.
    if code := [code_digest(type(part)) for part in task.method if not type(part).__module__.startswith("jaxprompt.")]:
        decided["code"] = code
    drops_other = (
        kind != "relation"
        and any(map(is_no_relation, classes))
        and "micro_f1" in (identity["metric"], identity["dev_metric"])
    )
    if drops_other or test.labels.max() > len(classes) or (train and not labelled):
        decided["revision"] = 2
    plan = identity | decided | {"recipe": recipe and asdict(replace(recipe, learning_rate=0))}
    family = plan | {"seed": None, "views": None, "data": [task_name, size], "shard": options.shard}
    metrics = identity["metric"], identity["dev_metric"], tuple(classes) if kind == "relation" else ()
    return Spec(model, options, recipe, train, dev, test, *metrics, _digest(family), _digest(plan)), decided


def _configured(part: Component, settings: Mapping[str, Any]) -> Component:
    prefix = f"{part.name}."
    own = {key.removeprefix(prefix): value for key, value in settings.items() if key.startswith(prefix)}
    for name in own:
        if getattr(part, name) != getattr(type(part), name):
            raise JaxpromptError(f"{prefix}{name} is set in two places: by itself, and in method. Keep one.")
    return replace(part, **own)


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=int).encode()).hexdigest()[:16]
