"""PET (Schick and Schütze 2021): prompted teachers label texts, and a student learns from them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.random import Generator
from scipy.special import softmax

from jaxprompt import functional as F
from jaxprompt.engine.network import Network
from jaxprompt.engine.training.objective import Labelled, Objective, Term, TextLoss, Visit
from jaxprompt.methods.core.composition import compose
from jaxprompt.methods.core.memory import LabelledRows
from jaxprompt.models import Params
from jaxprompt.options import OPTIMIZER_OPTIONS, Options
from jaxprompt.predictors.coverage import check_training_rows
from jaxprompt.predictors.ensemble import EnsemblePredictor
from jaxprompt.predictors.prompt_model import PromptModel
from jaxprompt.progress import progress_bar, say, summary
from jaxprompt.prompts.encoding import Row
from jaxprompt.prompts.packing import Batch
from jaxprompt.strategies import planning, prompting, training
from jaxprompt.strategies.base import Strategy
from jaxprompt.strategies.ensemble import Ensemble, fit_members, new_ensemble
from jaxprompt.strategies.preparation import has_weights_to_train, with_targets
from jaxprompt.strategies.runtime import Runtime
from jaxprompt.strategies.training import TrainingJob
from jaxprompt.strategies.training_data import TrainingData

_MASKED_SHARE = 0.15
_FIRST_SIZE = 10


@dataclass(frozen=True)
class Pet(Strategy):
    """Tune an ensemble of prompted teachers, and distil their predictions on unlabelled texts into one model."""

    name = "pet"
    needs_mask = needs_unlabelled = True
    needs_labels = False

    repeats: int = 1
    """The number of teachers for each template. The paper uses 3."""
    temperature: float = 2.0
    """The softmax temperature of the distillation loss."""
    mlm: float = 0.0
    """The weight of the teachers' masked-language-model loss on the unlabelled texts. The paper's is 1e-4."""
    generations: int = 1
    """The number of generations of teachers. More than 1 is iPET, in which the teachers label texts for one another."""
    growth: int = 5
    """The factor by which the training set grows in each generation."""
    share: float = 0.25
    """The fraction of the other teachers that label the training texts for each teacher."""
    student_model: str | None = None
    """The student's backbone. By default it is the teachers' backbone, if that is a masked language model."""
    student_steps: int | None = None
    """The number of steps to train the student for. By default the recipe decides."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require(self.temperature > 0, "temperature must be above 0")
        self.require(self.share <= 1, "share must be at most 1")
        self.require(
            self.repeats <= 100 and self.generations <= 20, "repeats must be at most 100, and generations at most 20"
        )

    def backbones(self, options: Options) -> list[str]:
        return [*super().backbones(options), *filter(None, [self.student_model])]

    def fit(self, data: TrainingData, runtime: Runtime) -> PromptModel:
        teaching = runtime.using(_teacher_options(runtime.options, self, data))
        teachers, logits = _teach(self, data, teaching)
        runtime.attributes["teachers_"], teachers.options = teachers, teaching.options
        options = _student_options(runtime.options, self, data, teachers)
        student = planning.new_model(options, data.fields, data.classes, None, labelled=True)
        recipe, student.options = planning.ready_to_train(options, student, len(data.unlabelled)), options
        job = TrainingJob(
            student,
            LabelledRows(data.unlabelled, logits.argmax(axis=1)),
            recipe,
            data.dev,
            data.metric,
            reshape=partial(with_targets, _Distillation(self.temperature), logits),
        )
        say(options.verbose, f"The student: {summary(training.fit_one(job, runtime).history)}")
        return student

    def quotas(self, counts: np.ndarray, generation: int, pool: int) -> np.ndarray:
        """Return how many pseudo-labelled texts of each class a generation adds to the labelled rows.

        `counts` has the number of labelled rows in each class, and `pool` is the number of unlabelled texts.
        """
        labelled = int(counts.sum())
        if labelled:
            return min(labelled * (self.growth**generation - 1), pool) * counts // labelled
        return np.full(len(counts), max(1, min(_FIRST_SIZE * self.growth ** (generation - 1), pool) // len(counts)))

    def labellers(self, teacher: int, teachers: int, random: Generator) -> np.ndarray:
        """Return the indices of the randomly chosen teachers that label texts for the teacher at index `teacher`."""
        others = np.delete(np.arange(teachers), teacher) if teachers > 1 else np.array([teacher])
        return random.choice(others, max(1, round(self.share * len(others))), replace=False)

    def with_mlm(self, model: PromptModel, pool: Sequence[Row], objective: Objective) -> Objective:
        """Return the objective with a masked-language-model loss on `pool` added, unless `mlm` is 0."""

        def draw(visits: Sequence[Visit]) -> Labelled:
            randoms, examples = model.visit_randoms(visits, stream=3), []
            rows = [pool[int(random.integers(len(pool)))] for random in randoms]
            for random, (fields, _) in zip(randoms, model.template_encoder.fit(rows, model.passes), strict=True):
                tokens = sum(map(len, fields))
                hidden = random.permutation(tokens)[: max(1, round(_MASKED_SHARE * tokens))]
                examples.append((model.template_encoder.hiding(fields, set(hidden.tolist())),))
            return Labelled(examples, np.zeros(len(examples), int))

        return objective.plus(Term(TextLoss(self.mlm), draw, "mlm")) if self.mlm else objective


def draw_pseudo_labelled(logits: np.ndarray, quotas: np.ndarray, random: Generator) -> tuple[np.ndarray, np.ndarray]:
    """Sample `quotas[c]` texts that are predicted as each class c, and return their indices and labels.

    A class that is never predicted gets the texts for which its probability is highest.
    """
    shares, predicted, indices = softmax(logits.astype(np.float64), axis=1), logits.argmax(axis=1), []
    for label, quota in enumerate(quotas):
        candidates = np.flatnonzero(predicted == label)
        if not len(candidates):
            indices.append(np.resize(np.argsort(-shares[:, label], kind="stable"), quota))
            continue
        candidates = np.tile(candidates, max(1, -(-quota // len(candidates))))
        indices.append(
            random.choice(
                candidates, quota, replace=False, p=shares[candidates, label] / shares[candidates, label].sum()
            )
        )
    return np.concatenate(indices), np.repeat(np.arange(len(quotas)), quotas)


def _teacher_options(options: Options, settings: Pet, data: TrainingData) -> Options:
    """Return the options for an ensemble with a separate model for each template and repeat.

    By default, the members are weighted by accuracy as in PET, if there are labelled rows and label words.
    """
    method = compose(options.method)
    rule = method.find(Ensemble) or Ensemble("accuracy" if data.train and data.words else "uniform")
    settings.require(
        not rule.shared and rule.rule != "soft",
        "each teacher is tuned separately, so the ensemble cannot be shared or use the rule 'soft'",
    )
    parts = list(method)
    for part in parts:
        part.require(data.train is not None or not part.needs_labels, "some labelled rows are needed too")
        settings.require(settings.generations == 1 or not part.keeps_examples, f"{part.name!r} allows one generation")
    each = prompting.member_options(options) * (1 if options.probabilities else settings.repeats)
    template: Any = [member.template for member in each]
    words: Any = [member.words for member in each]
    return replace(options, method=[*parts, replace(rule, shared=False)], template=template, words=words)


def _teach(settings: Pet, data: TrainingData, runtime: Runtime) -> tuple[EnsemblePredictor, np.ndarray]:
    """Return the last generation of teachers, and their `[N, C]` logits for the unlabelled texts."""
    options, pool = runtime.options, data.unlabelled
    teachers = new_ensemble(options, data.fields, data.classes, data.words, data.train is not None)
    check_training_rows(options.verbose, teachers, [*(data.train.rows if data.train else ()), *pool])
    models = teachers.models
    config = models[0].source.config if models else None
    tuned = bool(config and has_weights_to_train(models[0], planning.choose_recipe(options, 1, config.depth)))
    settings.require(tuned or settings.generations == 1, "further generations need teachers with weights to tune")
    trains_masked = tuned and config and config.kind == "masked" and (data.train or settings.generations > 1)
    settings.require(
        bool(trains_masked) or not settings.mlm,
        "mlm needs teachers that are masked models and are tuned. Leave out mlm",
    )
    planning.find_backbone(_student_options(options, settings, data, teachers))  # report a wrong name before training

    def label() -> np.ndarray:
        with progress_bar(options.verbose, "Labelling", len(pool) * teachers.prompts_per_row(), "prompt") as bar:
            return teachers.member_logits(pool, bar.update)

    if data.train:
        fit_members(
            teachers,
            runtime,
            data.train,
            data.dev,
            data.metric,
            lambda model, objective: settings.with_mlm(model, pool, objective),
        )
    gold = data.train or LabelledRows([], np.zeros(0, int))
    for generation in range(1, settings.generations):
        quotas = settings.quotas(np.bincount(gold.labels, minlength=len(data.classes)), generation, len(pool))
        logits, weights, jobs = label(), teachers.weights, []
        for at, model in enumerate(models):
            random = np.random.default_rng([options.seed, 9, generation, at])
            others = settings.labellers(at, len(models), random)
            combined = np.asarray(F.average_log_probs(logits[others], F.accuracy_weights(weights[others])))
            indices, labels = draw_pseudo_labelled(combined, quotas, random)
            rows = LabelledRows(
                [*gold.rows, *(pool[index] for index in indices)], np.concatenate([gold.labels, labels])
            )
            recipe = planning.choose_recipe(options, len(rows.rows), model.source.config.depth)
            jobs.append(
                TrainingJob(model, rows, recipe, data.dev, data.metric, reshape=partial(settings.with_mlm, model, pool))
            )
        teachers.place(options, recipe.train_layers)
        scores = np.array([member["score"] for member in teachers.describe_members()], float)
        for at, teacher in training.fit_many(jobs, runtime):
            scores[at] = teacher.history.dev_accuracy.get(teacher.history.kept_step, scores[at])
        teachers.gather(weights, scores)
        say(options.verbose, f"Generation {generation + 1}: each teacher trained on {len(rows.rows):,} rows.")
    return teachers, teachers.combined(pool, label())


def _student_options(options: Options, settings: Pet, data: TrainingData, teachers: EnsemblePredictor) -> Options:
    """Return the student's options. A student with the teachers' backbone also inherits their training options."""
    model: Any
    kept = ["precision", "verbose", "devices", "shard", "seed", "batch_size", "gradient_accumulation", "recipe"]
    model, models = settings.student_model, teachers.models
    if models and models[0].source.config.kind == "masked" and settings.student_model is None:
        model = options.model
        tuned = options.train_layers != 0 and not any(part.freezes_backbone for part in teachers.task.method)
        kept += ["max_length", *["train_layers", "learning_rate", *OPTIMIZER_OPTIONS] * tuned]
    template: Any = prompting.given_fields(options) and "{sep}".join(f"{{{field}}}" for field in data.fields)
    student_options = Options(model, template, method="finetune", steps=settings.student_steps)
    return replace(student_options, **{name: getattr(options, name) for name in kept})


@dataclass(frozen=True)
class _Distillation:
    """The distillation loss between the student's logits and the teachers' logits."""

    __name__ = "distillation"
    temperature: float

    def __call__(self, network: Network, params: Params, batch: Batch, teacher_logits: Array, key: Array) -> Array:
        real, logits = (
            jnp.asarray(batch.indices) >= 0,
            network.classify(params, network.hidden(params, batch, key), batch),
        )
        return F.distillation_loss(logits, teacher_logits, temperature=self.temperature, where=real).mean(where=real)
