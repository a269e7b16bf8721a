"""The ensemble strategy: train a member for each template, and then choose the members' weights."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy.special import log_softmax

from jaxprompt import functional as F
from jaxprompt.data.labels import Label
from jaxprompt.engine.training.batch_plan import Metric
from jaxprompt.engine.training.history import History
from jaxprompt.engine.training.objective import Objective, soft_target_loss
from jaxprompt.engine.training.recipe import Recipe
from jaxprompt.errors import JaxpromptError
from jaxprompt.methods.core.component import EXAMPLES_SLOT
from jaxprompt.methods.core.composition import compose
from jaxprompt.methods.core.memory import LabelledRows
from jaxprompt.methods.core.method import FitContext
from jaxprompt.methods.dart import Offsets
from jaxprompt.methods.soft_prompts import SOFT_SLOT
from jaxprompt.options import Options
from jaxprompt.predictors.coverage import check_training_rows
from jaxprompt.predictors.ensemble import EnsemblePredictor
from jaxprompt.predictors.ensemble_rules import EnsembleRule
from jaxprompt.predictors.prompt_model import PromptModel, local_models
from jaxprompt.predictors.saved_probabilities import read_header
from jaxprompt.predictors.task import Member
from jaxprompt.progress import progress_bar, say, summary
from jaxprompt.prompts.template import fill_soft, parse_template
from jaxprompt.strategies import planning, preparation, prompting, training
from jaxprompt.strategies.base import Strategy
from jaxprompt.strategies.runtime import Runtime
from jaxprompt.strategies.training import TrainingJob
from jaxprompt.strategies.training_data import TrainingData
from jaxprompt.strategies.tuning import rows_to_train_on

_MOST_ROWS_JUDGED = 512
_EM_ROUNDS = 4
Reshape = Callable[[PromptModel, Objective], Objective]


@dataclass(frozen=True)
class Ensemble(EnsembleRule, Strategy):
    """Combine the predictions of several templates. This strategy is the default when a list of templates is given."""

    takes_weights = True

    def takes_unlabelled(self, options: Options, labelled: bool) -> bool:
        return False

    def fit(self, data: TrainingData, runtime: Runtime) -> EnsemblePredictor:
        options = runtime.options
        if data.train is None:
            planning.require_zero_shot(options, unlabelled=False)
        ensemble = new_ensemble(options, data.fields, data.classes, data.words, labelled=data.train is not None)
        if data.train is not None:
            check_training_rows(options.verbose, ensemble, data.train.rows)
            fit_members(ensemble, runtime, rows_to_train_on(ensemble, data), data.dev, data.metric)
        return ensemble


def is_ensemble(options: Options) -> bool:
    """Return whether the options name the method `ensemble`, or give several templates or sets of words."""
    return len(prompting.member_options(options)) > 1 or compose(options.method).find(Ensemble) is not None


def new_ensemble(
    options: Options, fields: Sequence[str], classes: Sequence[Label], words: prompting.Words | None, labelled: bool
) -> EnsemblePredictor:
    """Return an untrained ensemble with a member for each template or set of label words."""
    method = compose(options.method)
    settings = (method.find(Ensemble) or Ensemble()).settled(FitContext(labelled, words is not None, False))
    parts = list(method)
    for part in parts:
        part.require(not part.supplies_words, "only one template is allowed, so it cannot be used in an ensemble")
    if settings.rule == "soft":
        settings.require({part.name for part in parts} <= {"cloze", "offsets"}, "the rule 'soft' takes no other method")
        settings.require(not options.train_layers, "the rule 'soft' keeps the backbone frozen. Leave out train_layers")
        parts = [method.filling(SOFT_SLOT) or Offsets()]
    compose([*parts, settings])
    each = prompting.member_options(replace(options, method=parts))
    model = planning.new_predictor(each[0], fields, classes, words, labelled)
    prompts = []
    for member in each:
        spelled = words and prompting.in_class_order(prompting.given_words(member) or words, classes)
        template = model.task.method.framing.template(prompting.given_template(member), fields)
        prompts.append(Member(template, tuple(spelled.values()) if spelled else None))
    if options.probabilities:
        settings.require(len(each) == 1, "saved probabilities already have their prompts, so give one template at most")
        prompts *= len(read_header(options.probabilities).content_free)
    can_share = bool(local_models(model)) and len({template.masks for template, _ in prompts}) == 1
    can_share &= not any(map(model.task.method.filling, (SOFT_SLOT, EXAMPLES_SLOT)))
    settings.require(
        can_share or not settings.shared,
        "templates can share a model only if it is local, they have the same number of masks, and the method has no "
        "soft tokens or stored examples. Leave out shared",
    )
    return EnsemblePredictor(model, replace(settings, shared=can_share and settings.shared is not False), prompts)


def fit_members(
    ensemble: EnsemblePredictor,
    runtime: Runtime,
    data: LabelledRows,
    dev: LabelledRows | None,
    metric: Metric | None,
    reshape: Reshape | None = None,
) -> None:
    """Train the members and choose their weights.

    `reshape` changes the objective of each member that is trained separately.
    """
    settings, models = ensemble.settings, ensemble.models
    if not dev and ensemble.task.words is None:
        settings.require(settings.rule != "top-k", "the rule 'top-k' needs label words or a dev set")
    settings.require(
        ensemble.task.words is not None or settings.rule != "accuracy", "the rule 'accuracy' needs label words"
    )
    options, weights, before = replace(runtime.options, method=list(ensemble.members[0].task.method)), None, None
    if models:
        recipe = planning.ready_to_train(options, ensemble, len(data.rows))
        if preparation.has_weights_to_train(models[0], recipe) and (settings.rule == "accuracy" or not dev):
            before = _untuned_accuracies(ensemble, _sample(data), options.verbose)
        if settings.shared:
            training.fit_one(TrainingJob(models[0], data, recipe, dev, metric, sharing=models[1:]), runtime)
            say(options.verbose, summary(models[0].history))
        elif settings.rule == "soft":
            weights = _fit_mixture(models, data, recipe, runtime)
        else:
            jobs = [
                TrainingJob(model, data, recipe, dev, metric, reshape=reshape and partial(reshape, model))
                for model in models
            ]
            deque(training.fit_many(jobs, runtime), maxlen=0)
        ensemble.history = models[0].history
    else:
        if not (dev or settings.learns or any(part.keeps_examples for part in ensemble.task.method)):
            raise JaxpromptError(
                "This model has no weights to train. Use the method 'in-context', or an ensemble rule that learns "
                "the members' weights."
            )
        for member in ensemble.members:
            training.fit_frozen(member, data, dev)
    ensemble.gather()
    _weigh(ensemble, data, dev, before, weights, bool(ensemble.history.losses) or before is not None, options)
    say(options.verbose, _describe(ensemble, dev is not None))


def _fit_mixture(models: Sequence[PromptModel], data: LabelledRows, recipe: Recipe, runtime: Runtime) -> np.ndarray:
    """Train by EM (Qin and Eisner 2021), in which each member learns most from the rows that it explains best.

    Returns the members' weights.
    """
    steps, rows = -(-recipe.steps // _EM_ROUNDS), np.arange(len(data.rows))
    recipe = replace(recipe, steps=steps, check_every=steps)
    weights, history = np.full(len(models), 1 / len(models), np.float32), History()

    def responsibilities() -> np.ndarray:
        gold = [log_softmax(model.logits(data.rows), axis=1)[rows, data.labels] for model in models]
        return np.asarray(F.input_weights(weights, np.stack(gold)))

    for model in models:
        objective, _ = preparation.choose_objective(model, data, None)
        params, objective = preparation.add_parameters(model, data, objective, recipe)
        model.set_state({name: params[name] for name in objective.added}, model.memory)
    right = np.eye(len(models[0].task.classes), dtype=np.float32)[data.labels]
    for _ in range(_EM_ROUNDS):
        shares = responsibilities()
        weights = shares.mean(axis=1)
        targets = [partial(preparation.with_targets, soft_target_loss, share[:, None] * right) for share in shares]
        jobs = [
            TrainingJob(model, data, recipe, reshape=reshape, start=model.trained_params)
            for model, reshape in zip(models, targets, strict=True)
        ]
        history.extend(dict(training.fit_many(jobs, runtime))[0].history)
    models[0].history = history
    return responsibilities().mean(axis=1)


def accuracies(ensemble: EnsemblePredictor, data: LabelledRows, verbose: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return each member's accuracy on `data`, and the members' `[members, N, C]` logits."""
    with progress_bar(verbose, "Scoring", len(data.rows) * ensemble.prompts_per_row(), "prompt") as bar:
        logits = ensemble.member_logits(data.rows, bar.update)
    return (logits.argmax(axis=2) == data.labels).mean(axis=1), logits


def _weigh(
    ensemble: EnsemblePredictor,
    data: LabelledRows,
    dev: LabelledRows | None,
    before: np.ndarray | None,
    weights: np.ndarray | None,
    tuned: bool,
    options: Options,
) -> None:
    """Score the members, and set their weights in the ensemble.

    Tuned members get every training row right. So if there is no dev set, their scores are `before`, the accuracies
    that were measured before tuning.
    """
    settings, rows, scores, logits = ensemble.settings, dev or _sample(data), before, None
    paid, verbose = options.endpoint is not None, options.verbose
    if dev or settings.rule in ("learned", "input") or not (tuned or (paid and not settings.learns)):
        found, logits = accuracies(ensemble, rows, verbose)
        scores = before if tuned and not dev else found
    if settings.rule == "accuracy":
        basis = before if tuned else accuracies(ensemble, _sample(data), verbose)[0] if dev else scores
    else:
        basis = scores
    if weights is None and settings.learns:
        weights = settings.choose_weights(basis, logits, rows.labels)
    ensemble.gather(weights, scores)


def _untuned_accuracies(ensemble: EnsemblePredictor, data: LabelledRows, verbose: bool) -> np.ndarray | None:
    """Return each member's zero-shot accuracy on `data`, or None if there are no label words."""
    if ensemble.task.words is None:
        return None
    prompts = [
        Member(parse_template(fill_soft(member.task.template.text)), member.task.words) for member in ensemble.members
    ]
    first = ensemble.members[0]
    task = replace(first.task, method=compose("cloze"), template=prompts[0].template, shared_words=())
    shared = len({template.masks for template, _ in prompts}) == 1
    return accuracies(EnsemblePredictor(first.for_task(task), Ensemble(shared=shared), prompts), data, verbose)[0]


def _sample(data: LabelledRows) -> LabelledRows:
    return data.only(np.sort(np.random.default_rng(0).permutation(len(data.rows))[:_MOST_ROWS_JUDGED]))


def _describe(ensemble: EnsemblePredictor, on_dev: bool) -> str:
    """Return a table of the members' weights, accuracies and templates."""
    lines = [f"weight  {'dev accuracy' if on_dev else 'untuned accuracy':>16}  template"]
    for member in ensemble.describe_members():
        score = "" if member["score"] is None else f"{member['score']:.3f}"
        lines.append(f"{member['weight']:6.3f}  {score:>16}  {member['template']!r}")
    return "\n".join(lines)
