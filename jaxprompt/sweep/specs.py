"""Turns grid points into trials, with all defaults filled in and all rows loaded. No model weights are read."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

from jaxprompt.data import Dataset
from jaxprompt.data.benchmarks.corpora import PresetCorpus
from jaxprompt.data.benchmarks.presets import find_preset
from jaxprompt.data.labels import is_no_relation
from jaxprompt.errors import JaxpromptError
from jaxprompt.methods.core.composition import compose
from jaxprompt.methods.core.source_code import code_digest
from jaxprompt.metrics.evaluation import unseen_labels
from jaxprompt.options import Options, check_trainable, given_options
from jaxprompt.predictors.coverage import require_readable
from jaxprompt.predictors.placing import choose_precision
from jaxprompt.predictors.prompt_model import PromptModel
from jaxprompt.strategies import planning, prompting
from jaxprompt.strategies.base import Strategy
from jaxprompt.strategies.preparation import rate_of
from jaxprompt.strategies.training import TrainingJob
from jaxprompt.strategies.training_data import TrainingData
from jaxprompt.strategies.tuning import Tuning, training_job
from jaxprompt.sweep.grid import DEFAULT_SHOTS, OPTIONS, Grid, Point, label
from jaxprompt.sweep.inputs import Inputs, TrialRows
from jaxprompt.sweep.resolving import training_data, trial_options, trial_rows

_SEARCHED_VIEWS = "lm-bff"

# These options are part of a trial's id only if they are given, so that trials in older folders keep their ids.
_DECIDE_IF_GIVEN = ("class_weight", "descriptions")


@dataclass(frozen=True, eq=False)
class Spec:
    """A trial that is ready to run: one strategy's fit, and the rows to score it on."""

    strategy: Strategy
    options: Options
    data: TrainingData
    dev: Dataset | None
    test: Dataset
    metric: str
    dev_metric: str
    relations: bool
    """Whether the classes are relations, so that micro-F1 leaves out the one that means "no relation"."""
    group: str
    """Trials of one group differ only in their split, seed and learning rate, and can share a compilation."""
    model: PromptModel | None = None
    """The untrained model if the strategy is `Tuning`. Its weights have not been read yet."""
    job: TrainingJob | None = None
    """The job that trains `model`, if there are labelled rows."""


class Entry(NamedTuple):
    """A grid point, with its full configuration and its trial, or the error that prevents the trial from running."""

    line: dict[str, Any]
    """The point's line in results.jsonl, before any results are added."""
    config: dict[str, Any]
    spec: Spec | JaxpromptError


def resolve(grid: Grid) -> list[Entry]:
    """Return an entry for each grid point.

    A mistake in the sweep file or the data raises an error. Settings that do not suit a model fail only the trials that
    use them.
    """
    inputs = Inputs(grid.folder)
    entries = [_entry(grid, inputs, point) for point in grid.points]
    choices: dict[str, str] = {}
    for line, _, spec in entries:
        if isinstance(spec, Spec) and spec.dev is None:
            group = repr([line[key] for key in (*grid.compare, "split_seed")])
            if choices.setdefault(group, line["trial"]) != line["trial"]:
                raise JaxpromptError("These trials have no dev set to choose on. Move [tune] to [compare].")
    methods = {part.name for point in grid.points for part in compose(point.settings.get("method")).parts}
    for key in {key for point in grid.points for key in point.settings if "." in key}:
        if (name := key.partition(".")[0]) not in methods:
            raise JaxpromptError(f"{key} is set, but no trial has the method {name!r}. Add it to method.")
    return entries


def _entry(grid: Grid, inputs: Inputs, point: Point) -> Entry:
    settings = point.settings
    preset = None if "train" in settings or "test" in settings else find_preset(settings["task"])
    shots, kind = settings.get("shots", DEFAULT_SHOTS), settings.get("kind", "classifier")
    strategy, options = trial_options(inputs, settings, preset)
    unnamed_ensemble = strategy.name == "ensemble" and strategy not in options.method
    if unnamed_ensemble and "method" in grid.compare and "template" not in (*grid.compare, *grid.tune):
        raise JaxpromptError(
            f"With several templates, the method {label('method', settings['method'])!r} would be an ensemble too. "
            'To compare it with one, put template under [compare], as in template = ["A", ["A", "B"]].'
        )
    corpus, data = trial_rows(inputs, point, preset, strategy, options)
    if options.views == _SEARCHED_VIEWS:
        if not isinstance(corpus, PresetCorpus):
            raise JaxpromptError(f"views = {_SEARCHED_VIEWS!r} is for presets. List the task's own templates.")
        options.views = corpus.searched_views(point.split_seed)
    metric = settings.get("metric", preset.metric if preset else "micro_f1" if kind == "relation" else "accuracy")
    dev_metric = settings.get("dev_metric") or ("metric" not in settings and preset and preset.dev_metric) or metric

    # Files are identified by their content, so results are reused after a file is moved but not after it is edited.
    backbones = [inputs.backbone(name) for name in strategy.backbones(options)]
    parts = {part: rows for part, rows in data._asdict().items() if rows or part != "unlabeled"}
    identity = {
        "model": "+".join(version for _, version in backbones),
        "data": {part: rows and rows.digest for part, rows in parts.items()},
        "metric": metric,
        "dev_metric": dev_metric,
    }
    spec: Spec | JaxpromptError
    try:
        spec, decided = _spec(inputs, settings, strategy, options, data, identity)
    except JaxpromptError as error:
        spec, decided = error, {key: label(key, getattr(options, key)) for key in OPTIONS if key != "model"}
    line = {
        "trial": _digest(identity | decided),
        "task": settings["task"],
        "method": label("method", settings.get("method") or ("ensemble" if unnamed_ensemble else "cloze")),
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
        "model": {"name": "+".join(source.name for source, _ in backbones), "version": identity["model"]},
        "data": {
            part: rows and {"name": rows.name, "rows": len(rows.records), "sha256": rows.digest}
            for part, rows in parts.items()
        },
    }
    return Entry(line, identity | named | decided, spec)


def _rate(spec: Spec) -> float | None:
    """Return the backbone's learning rate or, if the backbone is frozen, the prompt's."""
    if spec.job is None:
        return spec.options.learning_rate if spec.model is None else None
    recipe = spec.job.recipe
    prompts = [part for part in spec.job.model.task.method if part.prompt_rate is not None and not recipe.train_layers]
    return rate_of(prompts[0], recipe) if prompts else recipe.learning_rate


def _spec(
    inputs: Inputs,
    settings: Mapping[str, Any],
    strategy: Strategy,
    options: Options,
    rows: TrialRows,
    identity: dict[str, Any],
) -> tuple[Spec, dict[str, Any]]:
    """Return the trial, and everything that decides its result apart from `identity`."""
    metrics, relations = (identity["metric"], identity["dev_metric"]), settings.get("kind") == "relation"
    data = training_data(inputs, settings, strategy, options, rows, identity["dev_metric"])
    fields = tuple(field for field in data.fields if field not in strategy.training_fields)
    test = inputs.dataset(rows.test, fields)
    unseen = unseen_labels(test, data.classes)
    if "f1" in metrics and (count := len(data.classes) + len(unseen)) != 2:
        raise JaxpromptError(f"The metric 'f1' is for two classes, and there are {count}. Use 'macro_f1'.")
    dev = inputs.dataset(rows.dev, fields) if rows.dev else None
    parts = compose(options.method).parts
    code = [code_digest(type(part)) for part in parts if not type(part).__module__.startswith("jaxprompt.")]
    decided: dict[str, Any] = {"code": code} if code else {}
    decided |= {key: getattr(options, key) for key in given_options(options, _DECIDE_IF_GIVEN)}
    if not isinstance(strategy, Tuning):
        decided |= {
            key: getattr(options, key)
            for key in OPTIONS
            if key not in ("model", "method", "words", "shard", *_DECIDE_IF_GIVEN)
        }
        decided |= {
            "method": {part.name: asdict(part) for part in parts},
            "words": [
                words and list(words.items()) for words in map(prompting.given_words, prompting.member_options(options))
            ],
            "precision": choose_precision(options),
            "model_was_named": options.model is not None,
        }
        check_trainable(options)
        return Spec(strategy, options, data, dev, test, *metrics, relations, _digest(identity | decided)), decided

    model = _untrained_model(inputs, options, data)
    if data.train is None:
        planning.require_zero_shot(options, unlabelled=bool(data.unlabelled))
    if texts := data.train.rows if data.train else data.unlabelled:
        inputs.once(("readable", options.model, rows), lambda: require_readable(model, texts))
    job, task = data.train and training_job(model, data, options), model.task
    decided |= {
        "method": {part.name: asdict(part) for part in task.method},
        "template": task.template.text,
        "classes": list(task.classes),
        "words": task.words,
        "max_length": task.max_length,
        "precision": model.precision,
        "views": [view.text for view in task.views],
        "recipe": job and job.recipe.describe(),
        "seed": options.seed if job else None,
    }
    # The revision changes the id of these kinds of trial, so that incorrect results from before 0.6 are not reused.
    drops_other = not relations and any(map(is_no_relation, data.classes)) and "micro_f1" in metrics
    adds_rows = job and data.train and len(job.data.rows) > len(data.train.rows)
    if drops_other or adds_rows or len(unseen) > 1 or (data.unlabelled and not job):
        decided["revision"] = 2
    plan = identity | decided | {"recipe": job and replace(job.recipe, learning_rate=0).describe()}
    size = len(job.data.rows) if job else 0
    group = plan | {"seed": None, "views": None, "data": [settings["task"], size], "shard": options.shard}
    job = job and replace(job, plan_key=_digest(plan))
    return Spec(strategy, options, data, dev, test, *metrics, relations, _digest(group), model, job), decided


def _untrained_model(inputs: Inputs, options: Options, data: TrainingData) -> PromptModel:
    """Trials that differ only in their seed, rate or views share one tokenizer and one parsed prompt."""
    siblings: list[PromptModel] = inputs.once(("models", options.model), list)
    common = repr([value for key, value in vars(options).items() if key not in ("seed", "learning_rate", "views")])
    labelled = data.train is not None
    base = inputs.once(
        ("prompt model", common, data.fields, tuple(data.classes), labelled),
        lambda: planning.new_model(options, data.fields, data.classes, data.words, labelled, *siblings),
    )
    siblings[:] = [base]
    return base.untrained_copy(options.seed, prompting.given_views(options, base.task.template))


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=int).encode()).hexdigest()[:16]
