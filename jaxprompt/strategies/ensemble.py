"""From a classifier's options to an ensemble, and its fit: the members first, and then their weights."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from jaxprompt.data.labels import Label
from jaxprompt.engine.training.batch_plan import Metric
from jaxprompt.engine.training.objective import Objective
from jaxprompt.engine.training.run import History
from jaxprompt.errors import JaxpromptError
from jaxprompt.methods.core.component import ENSEMBLE_SLOT, EXAMPLES_SLOT, FitContext
from jaxprompt.methods.core.composition import compose
from jaxprompt.methods.core.memory import LabelledRows
from jaxprompt.methods.dart import Offsets
from jaxprompt.methods.soft_prompts import SOFT_SLOT
from jaxprompt.options import Options
from jaxprompt.predictors.api import ApiPredictor
from jaxprompt.predictors.base import Predictor
from jaxprompt.predictors.ensemble import EnsemblePredictor, Member
from jaxprompt.predictors.ensemble_rules import Ensemble
from jaxprompt.predictors.prompt_model import PromptModel
from jaxprompt.predictors.saved_probabilities import SavedProbabilities
from jaxprompt.progress import progress_bar, say, summary, training_progress
from jaxprompt.prompts.template import fill_soft, parse_template
from jaxprompt.strategies import joint_training as joint_fitting
from jaxprompt.strategies import planning, prompting
from jaxprompt.strategies import training as fitting

_MOST_ROWS_JUDGED = 512
Reshape = Callable[[PromptModel, Objective], Objective]


def is_ensemble(options: Options) -> bool:
    return len(prompting.member_options(options)) > 1 or any(
        isinstance(part, Ensemble) for part in compose(options.method)
    )


def new_predictor(
    options: Options, fields: Sequence[str], classes: Sequence[Label], words: prompting.Words | None, labelled: bool
) -> Predictor:
    """`planning.new_predictor`, or several as an ensemble."""
    make = new_ensemble if is_ensemble(options) else planning.new_predictor
    return make(options, fields, classes, words, labelled)


def new_ensemble(
    options: Options, fields: Sequence[str], classes: Sequence[Label], words: prompting.Words | None, labelled: bool
) -> EnsemblePredictor:
    method = compose(options.method)
    settings = method.filling(ENSEMBLE_SLOT) or Ensemble()
    assert isinstance(settings, Ensemble), "co-training refuses several templates"
    settings, parts = (
        settings.settled(FitContext(labelled, words is not None, False)),
        list(method.without(ENSEMBLE_SLOT)),
    )
    for part in parts:
        part.require(not part.supplies_words, "there is one template, and no ensemble")
    if settings.rule == "soft":
        settings.require({part.name for part in parts} <= {"cloze", "offsets"}, "the rule 'soft' takes no other method")
        settings.require(not options.train_layers, "the rule 'soft' keeps the backbone frozen. Leave out train_layers")
        parts = [method.filling(SOFT_SLOT) or Offsets()]
    compose([*parts, settings])
    each = prompting.member_options(replace(options, method=parts))
    model = planning.new_predictor(each[0], fields, classes, words, labelled)
    prompts = []
    for own in each:
        spelled = words and prompting.words_in_order(prompting.given_words(own) or words, classes)
        template = model.task.method.framing.template(prompting.given_template(own), fields)
        prompts.append(Member(template, tuple(spelled.values()) if spelled else None))
    if isinstance(model, SavedProbabilities):
        settings.require(len(each) == 1, "saved probabilities bring their own prompts, so give one template at most")
        prompts *= len(model.priors())
    can_share = isinstance(model, PromptModel) and len({template.masks for template, _ in prompts}) == 1
    can_share &= not any(map(model.task.method.filling, (SOFT_SLOT, EXAMPLES_SLOT)))
    settings.require(
        can_share or not settings.shared,
        "templates share a model only if it runs here, they have as many masks, and the method keeps nothing for each",
    )
    return EnsemblePredictor(model, replace(settings, shared=can_share and settings.shared is not False), prompts)


def fit(
    ensemble: EnsemblePredictor,
    options: Options,
    data: LabelledRows,
    dev: LabelledRows | None,
    metric: Metric | None,
    reshape: Reshape | None = None,
) -> History:
    """`reshape` adds to the objective of members that are tuned apart. The history is the first member's."""
    settings, models, history = ensemble.settings, ensemble.models, History()
    if not dev and ensemble.task.words is None:
        settings.require(settings.rule != "top-k", "the rule 'top-k' needs label words or a dev set")
    settings.require(
        ensemble.task.words is not None or settings.rule != "accuracy", "the rule 'accuracy' needs label words"
    )
    options, weights, before = replace(options, method=list(ensemble.members[0].task.method)), None, None
    if models:
        recipe = planning.ready_to_train(options, ensemble, len(data.rows))
        if fitting.has_weights_to_train(models[0], recipe) and (settings.rule == "accuracy" or not dev):
            before = _untuned_accuracies(ensemble, _sample(data), options.verbose)
        with training_progress(options.verbose, recipe.steps) as watch:
            if settings.shared:
                history = joint_fitting.fit_shared(models, data, dev, recipe, watch, metric)
            elif settings.rule == "soft":
                weights, history = joint_fitting.fit_mixture(models, data, recipe, watch)
            else:
                lessons = [joint_fitting.Lesson(own, data) for own in models]
                if reshape:
                    lessons = [own._replace(reshape=partial(reshape, own.model)) for own in lessons]
                history = dict(joint_fitting.fit_apart(lessons, dev, recipe, watch, metric))[0]
        say(options.verbose and bool(settings.shared), summary(history))
    else:
        if not (dev or settings.learns or any(part.keeps_examples for part in ensemble.task.method)):
            raise JaxpromptError(
                "This model has no weights to train. Use the method 'in-context', or a rule that learns."
            )
        for member in ensemble.members:
            fitting.fit_frozen(member, data, dev)
    ensemble.gather()
    _weigh(ensemble, data, dev, before, weights, bool(history.losses) or before is not None, options.verbose)
    say(options.verbose, _describe(ensemble, dev is not None))
    return history


def accuracies(ensemble: EnsemblePredictor, data: LabelledRows, verbose: bool) -> tuple[np.ndarray, np.ndarray]:
    """Each member's, and the logits behind them."""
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
    verbose: bool,
) -> None:
    """Tuned members get every training row right, so without dev their scores are those from `before` tuning."""
    settings, rows, scores, logits = ensemble.settings, dev or _sample(data), before, None
    paid = isinstance(ensemble.members[0], ApiPredictor)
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
    if ensemble.task.words is None:
        return None
    prompts = [Member(parse_template(fill_soft(own.task.template.text)), own.task.words) for own in ensemble.members]
    first = ensemble.members[0]
    task = replace(first.task, method=compose("cloze"), template=prompts[0].template, shared_words=())
    shared = len({template.masks for template, _ in prompts}) == 1
    return accuracies(EnsemblePredictor(first.for_task(task), Ensemble(shared=shared), prompts), data, verbose)[0]


def _sample(data: LabelledRows) -> LabelledRows:
    return data.only(np.sort(np.random.default_rng(0).permutation(len(data.rows))[:_MOST_ROWS_JUDGED]))


def _describe(ensemble: EnsemblePredictor, on_dev: bool) -> str:
    lines = [f"weight  {'dev accuracy' if on_dev else 'untuned accuracy':>16}  template"]
    for member in ensemble.describe():
        score = "" if member["score"] is None else f"{member['score']:.3f}"
        lines.append(f"{member['weight']:6.3f}  {score:>16}  {member['template']!r}")
    return "\n".join(lines)
