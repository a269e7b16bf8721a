"""Running trials on one device, or on one group of devices."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxprompt.engine.compilation import release_crowded_programs
from jaxprompt.engine.placement import Placement
from jaxprompt.engine.training.checkpoints import Checkpoints
from jaxprompt.engine.training.loop import train_together
from jaxprompt.engine.training.run import History, Trial
from jaxprompt.engine.training.shortcuts import StateCache
from jaxprompt.errors import JaxpromptError, TrainingDiverged
from jaxprompt.methods.core.memory import LabelledRows
from jaxprompt.metrics.scores import SCORES, score
from jaxprompt.models import Backbone
from jaxprompt.predictors.prompt_model import PromptModel, Rewrite
from jaxprompt.strategies import training as fitting
from jaxprompt.sweep.folder import SweepFolder
from jaxprompt.sweep.scheduling import Job
from jaxprompt.sweep.specs import Spec

Result = dict[str, Any]


class Worker:
    """It keeps the backbone, and the frozen layers' output, from one trial to the next."""

    def __init__(
        self, placement: Placement, folder: SweepFolder, checkpoint_seconds: float, tick: Callable[..., object]
    ) -> None:
        """`tick` is called between pieces of work, and stops it by raising what is not an `Exception`."""
        self.placement, self.folder, self.checkpoint_seconds, self.tick = placement, folder, checkpoint_seconds, tick
        self._backbone: Backbone | None = None
        self._states = StateCache()

    def run(self, job: Job, together: int) -> Iterator[tuple[str, Result]]:
        """Each trial's result, as it ends. Trials that fail side by side, perhaps for memory, are tried alone."""
        release_crowded_programs()
        left = list(job.trials)
        try:
            # Small operations would otherwise queue behind another worker's steps, on the first device.
            with jax.default_device(self.placement.mesh.devices[0]):
                for trial, result in self._results(job, together):
                    left.remove(trial)
                    yield trial, result
        except Exception as error:
            if together == 1:
                yield left.pop(), failure(error)
        for trial in left:
            yield from self.run(job._replace(trials=[trial]), 1)

    def _results(self, job: Job, together: int) -> Iterator[tuple[str, Result]]:
        specs, began = [job.family.specs[trial] for trial in job.trials], time.perf_counter()
        first = self._on_devices(specs[0].model)
        if specs[0].recipe is None:
            if specs[0].train:
                first.rewrite = self._rewrite(specs[0])
                fitting.fit_unlabelled(first, specs[0].train.rows, self.tick)
            yield job.trials[0], self._scores(specs[0], first, None) | {"seconds": time.perf_counter() - began}
            return

        lessons, layout = job.family.lessons(first.network)
        models, trials = [], []
        for trial, spec in zip(job.trials, specs, strict=True):
            assert spec.train and spec.recipe
            lesson = lessons[spec.plan]
            models.append(self._on_devices(lesson.model))
            params, objective = fitting.add_parameters(models[-1], spec.train, lesson.objective, spec.recipe)
            checkpoints = Checkpoints(self.folder.checkpoints(trial, layout.table_rows), self.folder.damaged(trial))
            trials.append(
                Trial(
                    params,
                    objective,
                    spec.recipe,
                    lesson.plan,
                    partial(score, spec.dev_metric, classes=spec.relations),
                    checkpoints,
                )
            )
        outcomes = train_together(
            first.network,
            trials,
            layout,
            width=together,
            states=self._states,
            checkpoint_seconds=self.checkpoint_seconds,
            progress=self.tick,
        )
        training_seconds = (time.perf_counter() - began) / len(specs)
        for trial, spec, planned in zip(job.trials, specs, trials, strict=True):
            began, model, outcome = time.perf_counter(), models.pop(0), outcomes.pop(0)
            if isinstance(outcome, TrainingDiverged):
                self.folder.drop_checkpoints({trial})
                yield trial, failure(outcome)
                continue
            assert planned.checkpoints
            fitting.conclude(model, outcome.trained_params, spec.dev)
            result = self._scores(spec, model, outcome.history)
            seconds = training_seconds + time.perf_counter() - began
            yield trial, result | {"seconds": seconds, "resumed_from_step": planned.checkpoints.resumed_step}

    def _on_devices(self, model: PromptModel) -> PromptModel:
        prompt_model = model.untrained_copy(model.task.seed, model.task.views)
        prompt_model.placement = self.placement
        if self._backbone and (self._backbone.source, self._backbone.config) == (
            prompt_model.source,
            prompt_model.network.config,
        ):
            prompt_model.backbone = self._backbone
        else:
            self._backbone, self._states = None, StateCache()  # frees the old weights before the new are read
            self._backbone = prompt_model.backbone
        return prompt_model

    def _rewrite(self, spec: Spec) -> Rewrite | None:
        """Every trial that scores the same prompts can share the frozen layers' work on them."""
        trained = spec.recipe.train_layers if spec.recipe else 0
        if trained == "all" or spec.model.task.method.filling("context"):
            return None
        return partial(self._states.above, spec.model.source.config.depth - trained)

    def _scores(self, spec: Spec, model: PromptModel, history: History | None) -> Result:
        def guesses(data: LabelledRows, rewrite: Rewrite | None) -> np.ndarray:
            model.rewrite = rewrite
            logits = model.logits(data.rows, self.tick)
            if not np.isfinite(logits.max(axis=1)).all():
                raise TrainingDiverged("The model's output is not finite. Lower the learning rate.")
            return logits.argmax(axis=1)

        dev_score = history and history.dev_score
        # Checkpoints are chosen without the store's vote, and settings with it.
        if spec.dev and (dev_score is None or model.task.method.filling("store")):
            dev_score = score(spec.dev_metric, spec.dev.labels, guesses(spec.dev, None), spec.relations)
        predicted = guesses(spec.test, self._rewrite(spec))
        wanted = {
            "f1": len(model.task.classes) == 2 and spec.test.labels.max() < 2,
            "micro_f1": spec.metric == "micro_f1",
        }
        metrics = [metric for metric in SCORES if wanted.get(metric, True)]
        scores = {metric: score(metric, spec.test.labels, predicted, spec.relations) for metric in metrics}
        return {
            "status": "done",
            "dev_score": dev_score,
            "test_score": scores[spec.metric],
            "test_metrics": {"n": len(predicted), **scores},
            "steps_taken": len(history.losses) if history else 0,
            "kept_step": history.kept_step if history else 0,
            "last_loss": history.losses[-1] if history and history.losses else None,
        }


def failure(error: Exception) -> Result:
    cause = str(error) if isinstance(error, JaxpromptError) else f"{type(error).__name__}: {error}"
    return {"status": "failed", "error": cause}
