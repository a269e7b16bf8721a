"""Runs trials on one device, or on one group of devices."""

import os
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from jaxprompt.data import Dataset
from jaxprompt.engine.compilation import release_memory
from jaxprompt.engine.placement import Placement
from jaxprompt.engine.training.batch_plan import Layout
from jaxprompt.engine.training.checkpoints import Checkpoints
from jaxprompt.engine.training.shortcuts import StateCache
from jaxprompt.errors import JaxpromptError, TrainingDiverged
from jaxprompt.metrics.evaluation import evaluate, unseen_labels
from jaxprompt.metrics.scores import SCORES
from jaxprompt.models import Backbone
from jaxprompt.options import Options
from jaxprompt.predictors.base import Predictor
from jaxprompt.predictors.placing import confined_to
from jaxprompt.predictors.prompt_model import PromptModel, Rewrite, local_models
from jaxprompt.strategies.runtime import Runtime
from jaxprompt.sweep.folder import SweepFolder
from jaxprompt.sweep.scheduling import TrialBatch
from jaxprompt.sweep.specs import Spec

Result = dict[str, Any]


class Worker:
    """Runs trials on one placement, reusing the backbone and the frozen layers' outputs between trials."""

    def __init__(
        self, placement: Placement, folder: SweepFolder, checkpoint_seconds: float, tick: Callable[..., object]
    ) -> None:
        """`tick` is called regularly during a trial. It can stop the worker by raising a `BaseException` that is not an
        `Exception`, which is therefore not recorded as a failed trial."""
        self.placement, self.folder, self.checkpoint_seconds, self.tick = placement, folder, checkpoint_seconds, tick
        self._backbone: Backbone | None = None
        self._states = StateCache()

    def run(self, batch: TrialBatch, together: int) -> Iterator[tuple[str, Result]]:
        """Yield each trial's id and result as the trial ends.

        If trials that run side by side fail, perhaps for lack of memory, they are retried one at a time.
        """
        release_memory()
        left = list(batch.trials)
        try:
            with confined_to(self.placement):
                for trial, result in self._batched(batch, together) if batch.group.training else self._alone(batch):
                    left.remove(trial)
                    yield trial, result
        except Exception as error:
            if together == 1:
                yield left.pop(), failure(error)
        for trial in left:
            yield from self.run(batch._replace(trials=[trial]), 1)

    def _alone(self, batch: TrialBatch) -> Iterator[tuple[str, Result]]:
        """Call the strategy's `fit`, exactly as an estimator does."""
        (trial,), began = batch.trials, time.perf_counter()
        spec = batch.group.specs[trial]
        options = replace(spec.options, checkpoint=os.fspath(self.folder.checkpoints(trial)))
        runtime = self._runtime(options)
        if spec.model:
            runtime = replace(runtime, model=(model := self._on_devices(spec.model)))
            model.rewrite = self._rewrite(spec)
        result = self._scores(spec, spec.strategy.fit(spec.data, runtime))
        yield trial, result | {"seconds": time.perf_counter() - began}

    def _batched(self, batch: TrialBatch, together: int) -> Iterator[tuple[str, Result]]:
        """Run the training jobs of several `Tuning` fits side by side."""
        group, began = batch.group, time.perf_counter()
        assert group.training is not None
        ids, checkpoints = list(group.specs), dict[int, Checkpoints]()

        def checkpoints_for(at: int, layout: Layout) -> Checkpoints:
            folder = self.folder.checkpoints(ids[at]) / f"table-{layout.table_rows}"  # array shapes depend on this size
            return checkpoints.setdefault(at, Checkpoints(folder, self.folder.damaged(ids[at])))

        indices, runtime = list(map(ids.index, batch.trials)), self._runtime(group.specs[batch.trials[0]].options)
        training_seconds = None
        for at, model in group.training.train(
            indices, runtime, together, self._states, self._on_devices, checkpoints_for
        ):
            training_seconds = training_seconds or (time.perf_counter() - began) / len(indices)
            if isinstance(model, TrainingDiverged):
                self.folder.drop_checkpoints({ids[at]})
                yield ids[at], failure(model)
                continue
            scoring_began = time.perf_counter()
            result = self._scores(group.specs[ids[at]], model)
            result["resumed_from_step"] = checkpoints[at].resumed_step if at in checkpoints else None
            yield ids[at], result | {"seconds": training_seconds + time.perf_counter() - scoring_began}

    def _runtime(self, options: Options) -> Runtime:
        return Runtime(options, self.checkpoint_seconds, checkpoint_at_checks=False, tick=self.tick)

    def _on_devices(self, model: PromptModel) -> PromptModel:
        """Return an untrained copy of `model` on this worker's devices, reusing the loaded backbone if it matches."""
        prompt_model = model.untrained_copy(model.task.seed, model.task.views)
        prompt_model.placement = self.placement
        if self._backbone and (self._backbone.source, self._backbone.config) == (
            prompt_model.source,
            prompt_model.network.config,
        ):
            prompt_model.backbone = self._backbone
        else:
            self._backbone = None  # frees the old weights before the new are read
            self._states.clear()
            self._backbone = prompt_model.backbone
        return prompt_model

    def _rewrite(self, spec: Spec) -> Rewrite | None:
        """Return a hook that caches the frozen layers' outputs for trials that score the same prompts.

        The result is None if the trial cannot use such a cache.
        """
        trained = spec.job.recipe.train_layers if spec.job else 0
        if spec.model is None or trained == "all" or spec.model.task.method.filling("context"):
            return None
        return partial(self._states.above, spec.model.source.config.depth - trained)

    def _scores(self, spec: Spec, predictor: Predictor) -> Result:
        """Score a fitted predictor on the dev and test rows, and return the trial's result."""

        def report(data: Dataset, rewrite: Rewrite | None) -> dict[str, Any]:
            for model in local_models(predictor):
                model.rewrite = rewrite
            items, classes = data.items(), predictor.task.classes
            probabilities = predictor.probabilities(predictor.logits([item.fields for item in items], self.tick))
            return evaluate([(items, probabilities)], classes, unseen_labels(data, classes), 0, spec.relations)

        history = predictor.history
        # Reuse the dev score from training, unless a retrieval store changes the predictions after training.
        dev_score = history.dev_score if spec.job and not predictor.task.method.filling("store") else None
        if spec.dev and dev_score is None:
            dev_score = report(spec.dev, None)[spec.dev_metric]
        test = report(spec.test, self._rewrite(spec))
        return {
            "status": "done",
            "dev_score": dev_score,
            "test_score": test[spec.metric],
            "test_metrics": {name: test[name] for name in ("n", *SCORES, "calibration_error") if name in test},
            "steps_taken": len(history.losses),
            "kept_step": history.kept_step,
            "last_loss": history.losses[-1] if history.losses else None,
            "history": history.losses and history.to_dict(),
        }


def failure(error: Exception) -> Result:
    """Return the result to record for a trial that raised `error`."""
    cause = str(error) if isinstance(error, JaxpromptError) else f"{type(error).__name__}: {error}"
    return {"status": "failed", "error": cause}
