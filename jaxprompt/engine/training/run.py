"""Validation, early stopping and checkpoints for one training run."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxprompt.engine.network import Network
from jaxprompt.engine.prediction import predict
from jaxprompt.engine.training.batch_plan import BatchPlan, Layout, Metric
from jaxprompt.engine.training.batching import StepPacker
from jaxprompt.engine.training.history import History
from jaxprompt.engine.training.objective import Labelled, Objective
from jaxprompt.engine.training.recipe import Recipe
from jaxprompt.engine.training.shortcuts import StateCache, shrink
from jaxprompt.engine.training.step import State, Steps, initial_state
from jaxprompt.engine.training.trained_params import tuned_names, with_rows
from jaxprompt.errors import TrainingDiverged
from jaxprompt.functional import verbalizer_loss
from jaxprompt.models import Params
from jaxprompt.prompts.encoding import Example

if TYPE_CHECKING:  # orbax is slow to import, and most fits do not need it
    from jaxprompt.engine.training.checkpoints import Checkpoints


class Trial(NamedTuple):
    """The inputs of one training run."""

    params: Params
    objective: Objective
    recipe: Recipe
    plan: BatchPlan
    metric: Metric | None = None
    """The dev metric that selects the best weights. If it is None, accuracy is used."""
    checkpoints: "Checkpoints | None" = None
    """The checkpoints that the run saves to and resumes from, if any."""

    def peak_rates(self, network: Network) -> dict[str, np.float32]:
        """Return the peak learning rate of each trained parameter."""
        tuned = dict.fromkeys(tuned_names(network, self.params, self.recipe.train_layers), self.recipe.learning_rate)
        custom = self.recipe.optimizer.is_custom  # a custom optimizer sets the rate, but 0 still freezes an array
        return {
            name: np.float32(rate > 0 if custom else rate) for name, rate in {**tuned, **self.objective.added}.items()
        }


class Outcome(NamedTuple):
    """The result of a training run."""

    trained_params: Params
    """The parameters that were trained. `with_trained_params` merges them into the backbone's parameters."""
    history: History


class Run:
    """A trial in progress. The training loop holds its weights and optimizer state, and passes them in when needed."""

    def __init__(self, network: Network, trial: Trial, layout: Layout, states: StateCache) -> None:
        self.trial, self.recipe, self.peaks = trial, trial.recipe, trial.peak_rates(network)
        self.network, params, self.plan, self._rows = shrink(
            network, network.placement.put(trial.params), trial.plan, trial.recipe, layout, states
        )
        self.frozen = {name: array for name, array in params.items() if name not in self.peaks}
        self.key = np.asarray(jax.random.key_data(jax.random.key(self.plan.seed)))
        self.history, self.ended = History(), False
        self.error: TrainingDiverged | None = None
        self._initial = {name: params[name] for name in self.peaks}
        self._best: Params = {}
        self._best_score = [-np.inf]
        self._packers = [
            StepPacker(self.plan.order, part.examples, part.labels, shape, layout.share_rows)
            for part, shape in zip(self.plan.drawn, layout.shapes, strict=True)
        ]
        stages = trial.objective.stages
        self._factors = np.stack([stage.rate_factor * self.recipe.schedule(stage.decay) for stage in stages], axis=1)

    @property
    def done(self) -> int:
        return len(self.history.losses)

    @property
    def steps_to_check(self) -> int:
        return min(self.recipe.check_every - self.done % self.recipe.check_every, self.recipe.steps - self.done)

    def start(self) -> State:
        """Return the initial training state, which is restored from a checkpoint if there is one."""
        placement = self.network.placement
        state = initial_state(self._initial, len(self.trial.objective.stages), placement, self.recipe.optimizer)
        if self.trial.checkpoints is None or (saved := self.trial.checkpoints.restore()) is None:
            self._refresh(state.trained)
            return state
        arrays, notes = saved
        structure = jax.tree.structure((state, self._initial if notes["has_best"] else {}, self._refreshed_names()))
        restored, best, refreshed = jax.tree.unflatten(structure, arrays)
        state = jax.tree.map(lambda new, array: array.view(new.dtype), state, restored)  # .npy drops bfloat16
        self._best, self.frozen = placement.put(best), self.frozen | placement.put(refreshed)
        self.history = History.from_dict(notes)
        self.ended, self._best_score = notes["ended"], notes["best_score"] or self._best_score
        return jax.tree.map(lambda array: placement.put_array("", array), state)

    def save(self, state: State) -> None:
        """Save a checkpoint with `state`, the best weights so far and the history."""
        assert self.trial.checkpoints is not None
        unpadded = len(self.plan.refreshed)
        refreshed = {name: np.asarray(self.frozen[name])[:unpadded] for name in self._refreshed_names()}
        notes = self.history.to_dict() | {
            "ended": self.ended,
            "has_best": bool(self._best),
            "best_score": self._best_score if self.history.dev_score is not None else None,
        }
        self.trial.checkpoints.save(self.done, jax.tree.leaves((state, self._best, refreshed)), notes)

    @property
    def is_at_check(self) -> bool:
        return self.done == self.recipe.steps or self.done % self.recipe.check_every == 0

    def next_batches(self, skipped: int, count: int) -> list[Steps]:
        """Pack `count` batches, starting `skipped` batches after the last recorded step.

        A run that has ended still occupies its slot among batched trials. It gets a dummy batch, whose results are
        discarded.
        """
        per_step = self.recipe.optimizer.accumulation
        first = self.done * per_step + skipped
        return [
            Steps(number, self._factors[number // per_step], tuple(packer.pack(number) for packer in self._packers))
            for number in ([0] if self.ended else range(first, first + count))
        ]

    def record(self, losses: np.ndarray, trained: Callable[[], Params]) -> None:
        """Record the `[steps, terms]` losses that were just computed, and run a check if one is due.

        If the loss is not finite, the run ends with an error.
        """
        names = self.trial.objective.term_names
        try:
            for terms in losses.tolist():
                self.history.losses.append(terms[-1])
                for name, loss in zip(names, terms, strict=True):
                    self.history.loss_terms.setdefault(name, []).append(loss)
                self._require_finite(terms[-1])
            if self.is_at_check:
                self._check(trained())
        except TrainingDiverged as error:
            self.error, self.ended = error.with_traceback(None), True  # a traceback would keep all weights alive

    def outcome(self) -> Outcome | TrainingDiverged:
        """Return the kept weights and the history, or the error if training diverged."""
        return self.error or Outcome(
            self._best if self._rows is None else with_rows(self._best, self._rows), self.history
        )

    def _check(self, trained: Params) -> None:
        recipe, history, dev = self.recipe, self.history, self.plan.dev
        window = max(recipe.check_every, -(-len(self.trial.objective.examples) // recipe.rows_per_step))
        flat = self.done >= window and np.mean(history.losses[-window:]) < recipe.flat_loss
        self.ended = bool(flat) or self.done == recipe.steps
        if dev or not self.ended:
            self._refresh(trained)
        if dev:
            score, loss = self._judge(trained, dev)
            self._require_finite(loss)
            history.dev_scores[self.done], history.dev_losses[self.done] = score, loss
            if (ranking := [score, -loss if recipe.dev_loss_breaks_ties else 0.0]) > self._best_score:
                self._best = {}  # frees the old copy before the new one is made
                self._best, self._best_score = _copy(trained), ranking
                history.kept_step, history.dev_score, history.dev_loss = self.done, score, loss
        elif self.ended:
            self._best, history.kept_step = trained, self.done
            # No loss was computed after the last update, so check that the final weights give finite output.
            self._require_finite(self._predict(trained, self.plan.drawn[-1].examples[:1]))

    def _predict(self, trained: Params, examples: Sequence[Example]) -> np.ndarray:
        output = Network.text_log_probs if self.trial.objective.writes else Network.logits
        return predict(self.network, self.frozen | trained, examples, output)

    def _judge(self, trained: Params, dev: Labelled) -> tuple[float, float]:
        """Return the score and the loss on the dev set."""
        found = self._predict(trained, dev.examples)
        if self.trial.objective.writes:
            score = float(found[:, 0].sum() / found[:, 1].sum())
            return score, -score
        logits = found.reshape(-1, len(dev.labels), found.shape[-1]).mean(axis=0)  # average over draws of the dev set
        guesses = logits.argmax(axis=1)
        score = self.history.dev_accuracy[self.done] = float(np.mean(guesses == dev.labels))
        if self.trial.metric:
            score = float(self.trial.metric(dev.labels, guesses))
        return score, float(np.mean(_losses(logits, None, dev.labels)))

    def _refreshed_names(self) -> dict[str, int]:
        return {refresh.name: 0} if (refresh := self.trial.objective.refresh) else {}

    def _refresh(self, trained: Params) -> None:
        if refresh := self.trial.objective.refresh:
            values = predict(self.network, self.frozen | trained, self.plan.refreshed, refresh.output)
            self.frozen |= self.network.placement.put({refresh.name: values})

    def _require_finite(self, values: float | np.ndarray) -> None:
        if not np.isfinite(values).all():
            raise TrainingDiverged(
                f"The loss stopped being finite at step {self.done}, so no model was kept. Lower the learning rate."
            )


_losses = jax.jit(verbalizer_loss)
_copy = jax.jit(lambda tree: jax.tree.map(jnp.copy, tree))
