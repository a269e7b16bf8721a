"""The one place that trains models. Every strategy and every sweep describes its work as jobs, and runs them here."""

import hashlib
import re
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import asdict, dataclass, is_dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import jax

from jaxprompt.engine.network import Network
from jaxprompt.engine.placement import to_host
from jaxprompt.engine.training.batch_plan import BatchPlan, Layout, Metric, plan_batches, plan_layout
from jaxprompt.engine.training.footprint import footprint
from jaxprompt.engine.training.loop import train_together
from jaxprompt.engine.training.objective import Labelled, Objective, interleave
from jaxprompt.engine.training.optimizer import Optimizer
from jaxprompt.engine.training.recipe import Recipe
from jaxprompt.engine.training.run import Trial
from jaxprompt.engine.training.shortcuts import StateCache
from jaxprompt.engine.training.trained_params import followed_by
from jaxprompt.errors import JaxpromptError, TrainingDiverged
from jaxprompt.methods.core.memory import LabelledRows
from jaxprompt.methods.core.source_code import code_digest
from jaxprompt.methods.soft_prompts import soft_count
from jaxprompt.models import Params
from jaxprompt.predictors.base import Predictor
from jaxprompt.predictors.prompt_model import PromptModel
from jaxprompt.progress import say, training_progress
from jaxprompt.strategies import preparation
from jaxprompt.strategies.runtime import Runtime

if TYPE_CHECKING:
    from jaxprompt.engine.training.checkpoints import Checkpoints


@dataclass(frozen=True, eq=False)
class TrainingJob:
    """One model to train, and what to train it on."""

    model: PromptModel
    data: LabelledRows
    recipe: Recipe
    dev: LabelledRows | None = None
    metric: Metric | None = None
    """The score on `dev` that selects the best weights. The default is accuracy."""
    objective: tuple[Objective, Labelled | None] | None = None
    """A custom objective and its encoded dev set, to use instead of classifying `data` and `dev`."""
    reshape: Callable[[Objective], Objective] | None = None
    """A function that changes the objective, for example by adding a loss term."""
    stored: LabelledRows | None = None
    """The rows to show as demonstrations, if they are not `data`."""
    sharing: Sequence[PromptModel] = ()
    """Models with other templates that share these weights. Each time a row is used, its template is random."""
    start: Params | None = None
    """Starting values for some of the parameters that the method adds, which replace their initial values."""
    continues: bool = False
    """Whether to continue from the model's trained weights. If so, `objective` must list the added parameters."""
    plan_key: Hashable = None
    """Jobs with the same key differ only in their learning rate, so their batches are drawn once."""


class PlannedJob(NamedTuple):
    """A training job's objective, and all of its batches."""

    model: PromptModel
    """The model whose stored examples the batches were drawn with."""
    objective: Objective
    plan: BatchPlan


def fit_one(job: TrainingJob, runtime: Runtime, states: StateCache | None = None) -> PromptModel:
    """Train the job's model in place, and return it. Its `history` has the losses."""
    ((_, model),) = fit_many([job], runtime, states)
    return model


def fit_many(
    jobs: Sequence[TrainingJob], runtime: Runtime, states: StateCache | None = None
) -> Iterator[tuple[int, PromptModel]]:
    """Train the jobs' models in place, and yield `(index, model)` as each finishes.

    All the jobs must have the same backbone. Jobs with the same shapes share a compilation, and train in parallel under
    `vmap` if the device has enough memory.
    """
    groups: dict[Hashable, list[int]] = {}
    for at, job in enumerate(jobs):
        groups.setdefault(_compilation_key(job), []).append(at)
    states = states or StateCache()
    with training_progress(runtime.options.verbose, jobs[0].recipe.steps) as show:
        watching = replace(runtime, tick=lambda history: (show(history), runtime.tick()))
        for indices in groups.values():
            group = JobGroup([jobs[at] for at in indices])
            width = group.room()
            for start in range(0, len(indices), width):
                for at, model in group.train(range(start, min(start + width, len(indices))), watching, width, states):
                    if isinstance(model, TrainingDiverged):
                        raise model
                    yield indices[at], model


def fit_frozen(predictor: Predictor, data: LabelledRows, dev: LabelledRows | None = None) -> None:
    """Fit a predictor without training any weights: store the rows, and run the hooks that follow training."""
    if data.weights is not None:
        raise JaxpromptError("This method trains no weights, so class_weight and sample_weight would have no effect.")
    preparation.store_examples(predictor, data)
    preparation.conclude(predictor, {}, dev)


def plan_job(job: TrainingJob) -> PlannedJob:
    """Build the job's objective and draw all of its batches, without loading any weights."""
    if job.objective:
        objective, dev = job.objective
    else:
        each = [
            preparation.choose_objective(model, job.data, job.dev, job.stored) for model in (job.model, *job.sharing)
        ]
        objective, dev = each[0]
        if job.sharing:
            objective = interleave([objective for objective, _ in each], job.model.task.seed)
            dev = dev and Labelled([example for _, part in each if part for example in part.examples], dev.labels)
        objective = replace(objective, weights=job.data.weights)
    objective = job.reshape(objective) if job.reshape else objective
    return PlannedJob(job.model, objective, plan_batches(objective, job.recipe, job.model.task.seed, dev))


class JobGroup:
    """Jobs that differ only in their rows, seeds and learning rates, and so share one compiled training step."""

    def __init__(self, jobs: Sequence[TrainingJob]) -> None:
        self.jobs, self._lock = jobs, threading.Lock()
        self._planned: tuple[list[PlannedJob], Layout] | None = None
        first = jobs[0]
        self.trains_weights = bool(first.objective) or preparation.has_weights_to_train(first.model, first.recipe)

    def planned(self, network: Network) -> tuple[list[PlannedJob], Layout]:
        """Return each job's batches, and the array shapes that fit all of them. The first call draws the batches."""
        with self._lock:
            if self._planned is None:
                keys, first = [job.plan_key or job for job in self.jobs], self.jobs[0]
                drawn = {key: plan_job(job) for key, job in dict(zip(keys, self.jobs, strict=True)).items()}
                plans = [planned.plan for planned in drawn.values()]
                self._planned = (
                    [drawn[key] for key in keys],
                    plan_layout(network, plans, first.recipe, first.model.label_tokens),
                )
            return self._planned

    def release(self) -> None:
        """Free the batches."""
        self._planned = None

    def room(self) -> int:
        """Return how many of the jobs can train in parallel in their device's memory."""
        model, layers = self.jobs[0].model, self.jobs[0].recipe.train_layers
        if len(self.jobs) == 1 or model.placement.size > 1 or not self.trains_weights:
            return 1
        planned, layout = self.planned(model.network)
        return min(len(self.jobs), footprint(model.network, layers, len(planned[0].objective.stages), layout).room())

    def train(
        self,
        indices: Sequence[int],
        runtime: Runtime,
        width: int,
        states: StateCache,
        on_device: Callable[[PromptModel], PromptModel] = lambda model: model,
        checkpoints: "Callable[[int, Layout], Checkpoints] | None" = None,
    ) -> Iterator[tuple[int, PromptModel | TrainingDiverged]]:
        """Train the jobs at `indices` in parallel, and yield each index with its model or its divergence error.

        The number of jobs is padded to `width`. `on_device` maps a job's model to the model that is really trained.
        `checkpoints`, if given, returns each job's checkpoint manager, which otherwise comes from `runtime`.
        """
        models = {at: on_device(self.jobs[at].model) for at in indices}
        if not self.trains_weights:
            for at, model in models.items():
                fit_frozen(model, self.jobs[at].stored or self.jobs[at].data, self.jobs[at].dev)
                yield at, model
            return
        network = models[indices[0]].network
        planned, layout = self.planned(network)
        trials = [_trial(self.jobs[at], models[at], planned[at]) for at in indices]
        trials = [
            trial._replace(
                checkpoints=checkpoints(at, layout)
                if checkpoints
                else _checkpoints(models[at], self.jobs[at], trial, layout, runtime)
            )
            for at, trial in zip(indices, trials, strict=True)
        ]
        outcomes = train_together(
            network,
            trials,
            layout,
            width=width,
            states=states,
            checkpoint_seconds=runtime.checkpoint_seconds,
            progress=runtime.tick,
        )
        for trial in trials:
            if trial.checkpoints and (step := trial.checkpoints.resumed_step):
                say(runtime.options.verbose, f"Training was resumed from the checkpoint at step {step}.")
        for at in indices:  # popping lets each result be freed as soon as the caller has used it
            job, model, outcome = self.jobs[at], models.pop(at), outcomes.pop(0)
            if isinstance(outcome, TrainingDiverged):
                yield at, outcome
                continue
            trained, model.history = outcome
            if job.continues:
                trained = followed_by(model.backbone.params, model.trained_params, trained)
            preparation.conclude(model, trained, job.dev)
            yield at, model


def _trial(job: TrainingJob, model: PromptModel, planned: PlannedJob) -> Trial:
    """Return the engine's description of a job, which includes its initial parameters."""
    objective = planned.objective
    if job.continues:
        params = model.params()
    else:
        model.set_state({}, planned.model.memory)
        params, objective = preparation.add_parameters(model, job.data, objective, job.recipe, job.sharing)
    return Trial(params | (job.start or {}), objective, job.recipe, planned.plan, job.metric)


def _compilation_key(job: TrainingJob) -> Hashable:
    """Return a key that is equal for jobs that can share a compiled training step."""
    model = job.model
    words = str(model.passes), model.label_tokens, model.verbalizer and model.verbalizer.weights.shape
    return model.network, words, soft_count(model), len(job.data.rows), replace(job.recipe, learning_rate=0)


def _checkpoints(
    model: PromptModel, job: TrainingJob, trial: Trial, layout: Layout, runtime: Runtime
) -> "Checkpoints | None":
    """Return a checkpoint manager whose folder is named by a hash of everything that the result depends on."""

    def identity() -> Any:
        plan, optimizer = trial.plan, trial.recipe.optimizer
        trained = {name: trial.params[name] for name in trial.peak_rates(model.network)}
        parts = [*plan.drawn, *([plan.dev] if plan.dev else [])]
        # Arrays that a method computes may differ by rounding between runs, so only those that were passed in count.
        earlier = job.start or (model.trained_params if job.continues else {})
        return [
            model.source.version(),
            model.precision,
            _without_addresses(repr(job.metric)),
            [(part.name, asdict(part), code_digest(type(part))) for part in model.task.method],
            [model.task.words, model.support, plan.seed, plan.order, layout.shortcut, layout.table_rows],
            [(part.examples, part.labels.tolist()) for part in parts],
            {name: hashlib.sha256(to_host(array).tobytes()).hexdigest() for name, array in earlier.items()},
            [trial.objective.term_names, [term.loss for term in trial.objective.terms if is_dataclass(term.loss)]],
            replace(trial.recipe, optimizer=replace(optimizer, rule=_traced(optimizer, trained))),
        ]

    if runtime.options.checkpoint is not None and model.placement.spans_hosts:
        raise JaxpromptError("A fit that spans several hosts cannot keep checkpoints. Leave out checkpoint.")
    return runtime.checkpoints(identity)


def _traced(optimizer: Optimizer, params: Params) -> str:
    """Return the optimizer's name or, for a custom optimizer, the jaxpr of its update, which shows its settings."""
    if not optimizer.is_custom:
        return str(optimizer.rule)
    rule = optimizer.transformation()

    def update(params: Params) -> Any:
        return rule.update(params, rule.init(params), params, value=0.0, grad=params, value_fn=lambda _: 0.0)

    traced = jax.make_jaxpr(update)(params)
    return _without_addresses(f"{traced} {traced.consts}")


def _without_addresses(text: str) -> str:
    return re.sub(r"0x[0-9a-f]+", "", text)
