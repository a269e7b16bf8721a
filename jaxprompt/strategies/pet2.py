"""PET's steps, from a classifier's options: teachers, further generations of them, and the student."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from jaxprompt import functional as F
from jaxprompt.engine.training.run import History
from jaxprompt.methods.core.component import ENSEMBLE_SLOT, PROCEDURE_SLOT
from jaxprompt.methods.core.composition import compose
from jaxprompt.methods.core.memory import LabelledRows
from jaxprompt.options import Options
from jaxprompt.predictors.coverage import check_training_rows
from jaxprompt.predictors.ensemble import EnsemblePredictor
from jaxprompt.predictors.ensemble_rules import Ensemble
from jaxprompt.predictors.prompt_model import PromptModel
from jaxprompt.progress import progress_bar, say, summary, training_progress
from jaxprompt.prompts.encoding import Row
from jaxprompt.strategies import ensemble as ensembling
from jaxprompt.strategies import joint_training as joint_fitting
from jaxprompt.strategies import planning, prompting
from jaxprompt.strategies import training as fitting
from jaxprompt.strategies.joint_training import Distillation, Lesson
from jaxprompt.strategies.pet import Pet, draw_pseudo_labelled
from jaxprompt.strategies.training_data import TrainingData


def teacher_options(options: Options, settings: Pet, known: TrainingData) -> Options:
    """An ensemble of a model for each template and repeat, which by default has PET's accuracy weights."""
    method = compose(options.method)
    rule = method.filling(ENSEMBLE_SLOT) or Ensemble("accuracy" if known.train and known.words else "uniform")
    assert isinstance(rule, Ensemble)
    settings.require(not rule.shared and rule.rule != "soft", "each teacher is a model of its own, tuned by itself")
    parts = list(method.without(PROCEDURE_SLOT, ENSEMBLE_SLOT))
    for part in parts:
        part.require(known.train is not None or not part.needs_labels, "some labelled rows are needed too")
        settings.require(settings.generations == 1 or not part.keeps_examples, f"{part.name!r} allows one generation")
    each = prompting.member_options(options) * (1 if options.probabilities else settings.repeats)
    template: Any = [own.template for own in each]
    words: Any = [own.words for own in each]
    return replace(options, method=[*parts, replace(rule, shared=False)], template=template, words=words)


def teach(
    options: Options, settings: Pet, known: TrainingData, pool: Sequence[Row]
) -> tuple[EnsemblePredictor, np.ndarray]:
    """The last generation of teachers, and their `[N, C]` logits for the pool."""
    teachers = ensembling.new_ensemble(options, known.fields, known.classes, known.words, known.train is not None)
    check_training_rows(options.verbose, teachers, [*(known.train.rows if known.train else ()), *pool])
    models = teachers.models
    config = models[0].source.config if models else None
    tuned = bool(config and fitting.has_weights_to_train(models[0], planning.choose_recipe(options, 1, config.depth)))
    settings.require(tuned or settings.generations == 1, "further generations need teachers with weights to tune")
    trains_masked = tuned and config and config.kind == "masked" and (known.train or settings.generations > 1)
    settings.require(
        bool(trains_masked) or not settings.mlm, "mlm needs teachers that are masked models, and are tuned"
    )
    planning.find_backbone(_student_options(options, settings, known, teachers))  # a wrong name should cost no training

    def label() -> np.ndarray:
        with progress_bar(options.verbose, "Labelling", len(pool) * teachers.prompts_per_row(), "prompt") as bar:
            return teachers.member_logits(pool, bar.update)

    if known.train:
        ensembling.fit(
            teachers,
            options,
            known.train,
            known.dev,
            known.metric,
            lambda own, goal: settings.with_mlm(own, pool, goal),
        )
    gold = known.train or LabelledRows([], np.zeros(0, int))
    for generation in range(1, settings.generations):
        quotas = settings.quotas(np.bincount(gold.labels, minlength=len(known.classes)), generation, len(pool))
        logits, weights, lessons = label(), teachers.weights, []
        for at, model in enumerate(models):
            random = np.random.default_rng([options.seed, 9, generation, at])
            others = settings.labellers(at, len(models), random)
            combined = np.asarray(F.average_log_probs(logits[others], F.accuracy_weights(weights[others])))
            places, labels = draw_pseudo_labelled(combined, quotas, random)
            data = LabelledRows([*gold.rows, *(pool[own] for own in places)], np.concatenate([gold.labels, labels]))
            lessons.append(Lesson(model, data, partial(settings.with_mlm, model, pool)))
        recipe = planning.ready_to_train(options, teachers, len(data.rows))
        scores = np.array([member["score"] for member in teachers.describe()], float)
        with training_progress(options.verbose, recipe.steps) as watch:
            for at, history in joint_fitting.fit_apart(lessons, known.dev, recipe, watch):
                scores[at] = history.dev_accuracy.get(history.kept_step, scores[at])
        teachers.gather(weights, scores)
        say(options.verbose, f"Generation {generation + 1}: each teacher trained on {len(data.rows):,} rows.")
    return teachers, teachers.combined(pool, label())


def distil(
    options: Options,
    settings: Pet,
    known: TrainingData,
    pool: Sequence[Row],
    teachers: EnsemblePredictor,
    logits: np.ndarray,
) -> tuple[PromptModel, Options, History]:
    options = _student_options(options, settings, known, teachers)
    student = planning.new_model(options, known.fields, known.classes, None, labelled=True)
    recipe = planning.ready_to_train(options, student, len(pool))
    soft = partial(joint_fitting.with_targets, Distillation(settings.temperature), logits)
    lesson = Lesson(student, LabelledRows(pool, logits.argmax(axis=1)), soft)
    with training_progress(options.verbose, recipe.steps) as watch:
        ((_, history),) = joint_fitting.fit_apart([lesson], known.dev, recipe, watch)
    say(options.verbose, f"The student: {summary(history)}")
    return student, options, history


def _student_options(options: Options, settings: Pet, known: TrainingData, teachers: EnsemblePredictor) -> Options:
    """A student that is the teachers' own model is tuned as they were."""
    model: Any
    kept = ["precision", "verbose", "devices", "shard", "seed", "batch_size", "recipe"]
    model, models = settings.student_model, teachers.models
    if models and models[0].source.config.kind == "masked" and settings.student_model is None:
        model = options.model
        tuned = options.train_layers != 0 and not any(part.freezes_backbone for part in teachers.task.method)
        kept += ["max_length", *["train_layers", "learning_rate"] * tuned]
    template: Any = prompting.given_fields(options) and "{sep}".join(f"{{{field}}}" for field in known.fields)
    own = Options(model, template, method="finetune", steps=settings.student_steps)
    return replace(own, **{name: getattr(options, name) for name in kept})
