"""From a classifier's options to an ensemble, and its fit: the members first, and then their weights."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from jaxprompt.data.labels import Label
from jaxprompt.engine.course import Metric
from jaxprompt.engine.objective import Objective
from jaxprompt.engine.trial import History
from jaxprompt.errors import JaxpromptError
from jaxprompt.methods import fitting, joint_fitting
from jaxprompt.methods.api_scorer import ApiScorer
from jaxprompt.methods.committee import Committee, Member
from jaxprompt.methods.component import ENSEMBLE_SLOT, EXAMPLES_SLOT, Situation
from jaxprompt.methods.composition import compose
from jaxprompt.methods.dart import Offsets
from jaxprompt.methods.ensemble import Ensemble
from jaxprompt.methods.learner import Learner
from jaxprompt.methods.memory import LabelledRows
from jaxprompt.methods.saved_scorer import SavedScorer
from jaxprompt.methods.scorer import Scorer
from jaxprompt.methods.soft_prompts import SOFT_SLOT
from jaxprompt.prompts.template import fill_soft, parse_template
from jaxprompt.tasks import planning, prompting
from jaxprompt.tasks.options import Options
from jaxprompt.tasks.progress import progress_bar, say, summary, training_progress

_MOST_ROWS_JUDGED = 512
Reshape = Callable[[Learner, Objective], Objective]


def is_ensemble(options: Options) -> bool:
    return len(prompting.member_options(options)) > 1 or any(
        isinstance(part, Ensemble) for part in compose(options.method)
    )


def new_scorer(
    options: Options, fields: Sequence[str], classes: Sequence[Label], words: prompting.Words | None, labelled: bool
) -> Scorer:
    """`planning.new_scorer`, or several as an ensemble."""
    make = new_committee if is_ensemble(options) else planning.new_scorer
    return make(options, fields, classes, words, labelled)


def new_committee(
    options: Options, fields: Sequence[str], classes: Sequence[Label], words: prompting.Words | None, labelled: bool
) -> Committee:
    method = compose(options.method)
    settings = method.filling(ENSEMBLE_SLOT) or Ensemble()
    assert isinstance(settings, Ensemble), "co-training refuses several templates"
    settings, parts = (
        settings.settled(Situation(labelled, words is not None, False)),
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
    model = planning.new_scorer(each[0], fields, classes, words, labelled)
    prompts = []
    for own in each:
        spelled = words and prompting.words_in_order(prompting.given_words(own) or words, classes)
        template = model.task.method.framing.template(prompting.given_template(own), fields)
        prompts.append(Member(template, tuple(spelled.values()) if spelled else None))
    if isinstance(model, SavedScorer):
        settings.require(len(each) == 1, "saved probabilities bring their own prompts, so give one template at most")
        prompts *= len(model.priors())
    can_share = isinstance(model, Learner) and len({template.masks for template, _ in prompts}) == 1
    can_share &= not any(map(model.task.method.filling, (SOFT_SLOT, EXAMPLES_SLOT)))
    settings.require(
        can_share or not settings.shared,
        "templates share a model only if it runs here, they have as many masks, and the method keeps nothing for each",
    )
    return Committee(model, replace(settings, shared=can_share and settings.shared is not False), prompts)


def fit(
    committee: Committee,
    options: Options,
    data: LabelledRows,
    dev: LabelledRows | None,
    metric: Metric | None,
    reshape: Reshape | None = None,
) -> History:
    """`reshape` adds to the objective of members that are tuned apart. The history is the first member's."""
    settings, learners, history = committee.settings, committee.learners, History()
    if not dev and committee.task.words is None:
        settings.require(settings.rule != "top-k", "the rule 'top-k' needs label words or a dev set")
    settings.require(
        committee.task.words is not None or settings.rule != "accuracy", "the rule 'accuracy' needs label words"
    )
    options, weights, before = replace(options, method=list(committee.members[0].task.method)), None, None
    if learners:
        recipe = planning.ready_to_train(options, committee, len(data.rows))
        if fitting.has_weights_to_train(learners[0], recipe) and (settings.rule == "accuracy" or not dev):
            before = _untuned_accuracies(committee, _sample(data), options.verbose)
        with training_progress(options.verbose, recipe.steps) as watch:
            if settings.shared:
                history = joint_fitting.fit_shared(learners, data, dev, recipe, watch, metric)
            elif settings.rule == "soft":
                weights, history = joint_fitting.fit_mixture(learners, data, recipe, watch)
            else:
                lessons = [joint_fitting.Lesson(own, data) for own in learners]
                if reshape:
                    lessons = [own._replace(reshape=partial(reshape, own.learner)) for own in lessons]
                history = dict(joint_fitting.fit_apart(lessons, dev, recipe, watch, metric))[0]
        say(options.verbose and bool(settings.shared), summary(history))
    else:
        if not (dev or settings.learns or any(part.keeps_examples for part in committee.task.method)):
            raise JaxpromptError(
                "This model has no weights to train. Use the method 'in-context', or a rule that learns."
            )
        for member in committee.members:
            fitting.fit_frozen(member, data, dev)
    committee.gather()
    _weigh(committee, data, dev, before, weights, bool(history.losses) or before is not None, options.verbose)
    say(options.verbose, _describe(committee, dev is not None))
    return history


def accuracies(committee: Committee, data: LabelledRows, verbose: bool) -> tuple[np.ndarray, np.ndarray]:
    """Each member's, and the logits behind them."""
    with progress_bar(verbose, "Scoring", len(data.rows) * committee.prompts_per_row(), "prompt") as bar:
        logits = committee.member_logits(data.rows, bar.update)
    return (logits.argmax(axis=2) == data.labels).mean(axis=1), logits


def _weigh(
    committee: Committee,
    data: LabelledRows,
    dev: LabelledRows | None,
    before: np.ndarray | None,
    weights: np.ndarray | None,
    tuned: bool,
    verbose: bool,
) -> None:
    """Tuned members get every training row right, so without dev their scores are those from `before` tuning."""
    settings, rows, scores, logits = committee.settings, dev or _sample(data), before, None
    paid = isinstance(committee.members[0], ApiScorer)
    if dev or settings.rule in ("learned", "input") or not (tuned or (paid and not settings.learns)):
        found, logits = accuracies(committee, rows, verbose)
        scores = before if tuned and not dev else found
    if settings.rule == "accuracy":
        basis = before if tuned else accuracies(committee, _sample(data), verbose)[0] if dev else scores
    else:
        basis = scores
    if weights is None and settings.learns:
        weights = settings.choose_weights(basis, logits, rows.labels)
    committee.gather(weights, scores)


def _untuned_accuracies(committee: Committee, data: LabelledRows, verbose: bool) -> np.ndarray | None:
    if committee.task.words is None:
        return None
    prompts = [Member(parse_template(fill_soft(own.task.template.text)), own.task.words) for own in committee.members]
    first = committee.members[0]
    task = replace(first.task, method=compose("cloze"), template=prompts[0].template, shared_words=())
    shared = len({template.masks for template, _ in prompts}) == 1
    return accuracies(Committee(first.for_task(task), Ensemble(shared=shared), prompts), data, verbose)[0]


def _sample(data: LabelledRows) -> LabelledRows:
    return data.only(np.sort(np.random.default_rng(0).permutation(len(data.rows))[:_MOST_ROWS_JUDGED]))


def _describe(committee: Committee, on_dev: bool) -> str:
    lines = [f"weight  {'dev accuracy' if on_dev else 'untuned accuracy':>16}  template"]
    for member in committee.describe():
        score = "" if member["score"] is None else f"{member['score']:.3f}"
        lines.append(f"{member['weight']:6.3f}  {score:>16}  {member['template']!r}")
    return "\n".join(lines)
