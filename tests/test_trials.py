"""Trials side by side, and trials resumed from a checkpoint, end as they would alone and uninterrupted."""

from dataclasses import replace

import numpy as np
import pytest
from conftest import TEMPLATE, WORDS
from etils import epath
from numpy.testing import assert_allclose, assert_array_equal

from jaxprompt.engine.training.batch_plan import plan_batches, plan_layout
from jaxprompt.engine.training.checkpoints import Checkpoints
from jaxprompt.engine.training.loop import train_together
from jaxprompt.engine.training.recipe import short_recipe
from jaxprompt.engine.training.run import Trial
from jaxprompt.errors import TrainingDiverged
from jaxprompt.methods.core.memory import LabelledRows
from jaxprompt.options import Options
from jaxprompt.strategies import planning, preparation, prompting

RETRIEVAL = "retrieval:beta=0.1,k=3,temperature=5"


def rows(start, size=11):
    texts = [
        {"text": f"{('red', 'blue')[at % 2]} {'and the box ' * (at % 5)}{at}"} for at in range(start, start + size)
    ]
    return LabelledRows(texts, np.arange(start, start + size) % 2)


def prepare(model, method, settings, layers=1, dev=None, **recipe_changes):
    """A network, a layout, and a trial for each (first row, seed, rate)."""
    options = Options(model, TEMPLATE, WORDS, precision="float32", method=method)
    base = planning.new_model(options, ["text"], list(WORDS), prompting.given_words(options), True)
    recipe, trials = replace(short_recipe(11, 1, train_layers=layers, steps=5), **recipe_changes), []
    for start, seed, rate in settings:
        prompt_model, own = base.untrained_copy(seed, ()), replace(recipe, learning_rate=rate)
        objective, checking = preparation.choose_objective(prompt_model, rows(start), dev)
        params, objective = preparation.add_parameters(prompt_model, rows(start), objective, own)
        trials.append(Trial(params, objective, own, plan_batches(objective, own, seed, checking)))
    return base.network, plan_layout(base.network, [trial.plan for trial in trials], recipe, 2), trials


@pytest.mark.parametrize(("method", "layers"), [("cloze", "all"), ("supcon", 1), (RETRIEVAL, 1)])
def test_batched_trials_equal_single_ones(method, layers, shallow):
    network, layout, trials = prepare(shallow, method, [(0, 0, 1e-3), (0, 1, 1e-3), (20, 0, 3e-4)], layers, rows(40, 6))
    together = train_together(network, trials, layout, width=4)
    assert len({outcome.history.losses[-1] for outcome in together}) == 3
    for trial, batched in zip(trials, together, strict=True):
        (alone,) = train_together(network, [trial], layout)
        assert_allclose(batched.history.losses, alone.history.losses, atol=1e-4)
        assert (batched.history.dev_accuracy, batched.history.kept_step) == (
            alone.history.dev_accuracy,
            alone.history.kept_step,
        )
        assert_allclose(batched.trained_params["mlm.dense.weight"], alone.trained_params["mlm.dense.weight"], atol=1e-4)


def test_each_trial_of_a_batch_ends_in_its_own_time(shallow):
    settings = [(0, 0, 1e30), (0, 0, 1e-2), (0, 0, 1e-9)]
    network, layout, trials = prepare(shallow, "cloze", settings, steps=60, check_every=4, flat_loss=0.3)
    diverged, quick, slow = train_together(network, trials, layout)
    assert isinstance(diverged, TrainingDiverged)
    assert len(quick.history.losses) < len(slow.history.losses) == 60
    (alone,) = train_together(network, trials[1:2], layout)
    assert len(alone.history.losses) == len(quick.history.losses)
    assert_allclose(quick.trained_params["mlm.dense.weight"], alone.trained_params["mlm.dense.weight"], atol=1e-3)


@pytest.mark.parametrize("width", [1, 4])
def test_a_resumed_trial_is_bit_identical(width, shallow, tmp_path):
    settings = [(0, 0, 1e-3), (0, 1, 1e-3), (20, 0, 3e-4)][:width]
    network, layout, trials = prepare(shallow, RETRIEVAL, settings, 1, rows(40, 6), check_every=2)
    expected = train_together(network, trials, layout, width=width)

    def stop_between_checks(history):
        if len(history.losses) >= 3:
            raise KeyboardInterrupt

    # The last trial of a batch has no checkpoint, and so runs out of step with the others.
    folder = epath.Path(tmp_path)
    kept = [
        trial._replace(checkpoints=Checkpoints(folder / str(at), folder / "damaged")) for at, trial in enumerate(trials)
    ]
    with pytest.raises(KeyboardInterrupt), pytest.MonkeyPatch.context() as patch:
        patch.setattr("jaxprompt.engine.training.loop._SECONDS_PER_CALL", 0)
        train_together(network, kept[:2], layout, width=width, checkpoint_seconds=0, progress=stop_between_checks)
    resumed = train_together(network, kept, layout, width=width)
    assert [trial.checkpoints.resumed_step for trial in kept] == [3, 3, None][:width]
    for found, wanted in zip(resumed, expected, strict=True):
        assert found.history == wanted.history
        for name, array in wanted.trained_params.items():
            assert_array_equal(found.trained_params[name], array)


def test_another_metric_chooses_the_checkpoint(shallow):
    network, layout, (trial,) = prepare(shallow, RETRIEVAL, [(0, 0, 1e-3)], 1, rows(40, 6))
    scores = iter([0.1, 0.2, 0.9, 0.3, 0.4])
    (outcome,) = train_together(network, [trial._replace(metric=lambda gold, guesses: next(scores))], layout)
    assert (outcome.history.kept_step, outcome.history.dev_score) == (3, 0.9)


def test_a_damaged_checkpoint_is_set_aside(tmp_path):
    (folder := tmp_path / "trial/3/default").mkdir(parents=True)
    (folder / "arrays.npz").write_text("cut off")
    with pytest.warns(UserWarning, match="It is now in .*aside"):
        assert Checkpoints(tmp_path / "trial", tmp_path / "aside").restore() is None
    assert (tmp_path / "aside/3/default/arrays.npz").read_text() == "cut off"
    assert not (tmp_path / "trial").exists()
