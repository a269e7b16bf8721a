"""Optimizers, checkpoints and histories."""

import struct

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from conftest import LABELS, TEXTS, WORDS, edit_json
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from tensorboardX.proto.event_pb2 import Event

from jaxprompt import JaxpromptError, PromptClassifier, sweep
from jaxprompt.engine.training import loop
from jaxprompt.engine.training.recipe import Recipe
from jaxprompt.engine.training.run import Run
from jaxprompt.predictors.stacked import features


@pytest.fixture
def plain(backbone_copy):
    """With no dropout, so that a fit can be repeated by hand."""
    edit_json(backbone_copy / "config.json", hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
    return {"model": backbone_copy, "words": WORDS, "precision": "float32", "verbose": False, "train_layers": "all"}


def by_hand(classifier, optimizer, steps):
    (apply, params), inputs = classifier.as_function(), classifier.encode(TEXTS)
    labels, state = np.arange(len(TEXTS)) % 2, optimizer.init(params)
    gradient = jax.jit(
        jax.grad(lambda p: optax.softmax_cross_entropy_with_integer_labels(apply(p, inputs), labels).mean())
    )
    for _ in range(steps):
        updates, state = optimizer.update(gradient(params), state, params)
        params = optax.apply_updates(params, updates)
    return params


DECAYING = optax.chain(optax.add_decayed_weights(0.1), optax.sgd(optax.linear_schedule(0.1, 0.01, 3), momentum=0.5))
NAMED = {"optimizer": "sgd", "learning_rate": 0.1, "weight_decay": 0.5, "warmup": 0, "schedule": "constant"}
NAMED_BY_HAND = optax.chain(
    optax.clip_by_global_norm(1.0),
    optax.trace(0.9),
    optax.add_decayed_weights(0.5, lambda params: {name: array.ndim > 1 for name, array in params.items()}),
    optax.scale(-0.1),
)


@pytest.mark.parametrize(
    ("options", "optimizer"),
    [
        ({"optimizer": DECAYING}, DECAYING),
        (NAMED, NAMED_BY_HAND),
        (NAMED | {"batch_size": 2, "gradient_accumulation": 4}, NAMED_BY_HAND),
    ],
)
def test_a_fit_equals_a_plain_optax_loop(plain, options, optimizer):
    """Decay moves the embeddings of tokens that never occur, so training only the rows that do would be wrong."""
    fitted = PromptClassifier(**plain, **options, steps=3).fit(TEXTS, LABELS)
    assert len(fitted.history_.losses) == 3
    expected = by_hand(PromptClassifier(**plain), optimizer, 3)
    for name, array in fitted.as_function()[1].items():
        assert_allclose(array, expected[name], atol=2e-5, err_msg=name)


@pytest.mark.parametrize("optimizer", ["adamw", "lion", "rmsprop", "adagrad", "adafactor"])
def test_each_named_optimizer_learns(shallow, optimizer):
    fitted = PromptClassifier(shallow, words=WORDS, optimizer=optimizer, learning_rate=1e-2, steps=20, verbose=False)
    losses = fitted.fit(TEXTS, LABELS).history_.losses
    assert losses[-1] < losses[0] - 0.02


def test_schedules():
    assert Recipe(4, 1.0, warmup=0.25, decay="constant").schedule().tolist() == [0.5, 1, 1, 1]
    assert Recipe(2, 1.0, decay="cosine").schedule().tolist() == [1, 0.5]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"optimizer": "adan"}, "Did you mean 'adam'"),
        ({"optimizer": optax.adam}, "a name or a transformation"),
        ({"optimizer": optax.adam(1e-3), "learning_rate": 1e-4}, "'learning_rate' would have no effect"),
        ({"warmup": 10}, "warmup must be a number from 0 to below 1"),
        ({"method": "auto", "weight_decay": 0.1}, "tunes no weights"),
    ],
)
def test_mistakes(shallow, options, message):
    with pytest.raises(JaxpromptError, match=message):
        PromptClassifier(shallow, **options).fit(TEXTS, LABELS)


def test_a_saved_model_asks_for_its_transformation_before_another_fit(shallow, tmp_path):
    fitted = clone(PromptClassifier(shallow, optimizer=optax.adam(1e-2), steps=2)).fit(TEXTS, LABELS)
    fitted.save(tmp_path / "model")
    loaded = PromptClassifier.load(tmp_path / "model")
    assert_allclose(loaded.predict_proba(TEXTS), fitted.predict_proba(TEXTS))
    with pytest.raises(JaxpromptError, match="Pass it again"):
        clone(loaded).fit(TEXTS, LABELS)


def steps_taken(monkeypatch, stop_after=None):
    taken, record = [], Run.record

    def counting(run, losses, trained):
        if stop_after and len(taken) >= stop_after:
            raise KeyboardInterrupt
        taken.extend(losses)
        record(run, losses, trained)

    monkeypatch.setattr(Run, "record", counting)
    return taken


@pytest.mark.parametrize(
    ("options", "total"),
    [
        ({"method": ["supcon", "retrieval"], "gradient_accumulation": 2}, 12),
        ({"template": ["{text} It was {mask}.", "{text} This is {mask}."], "method": "ensemble:shared=false"}, 24),
        ({"optimizer": optax.adam(1e-2, mu_dtype=jnp.bfloat16)}, 12),
    ],
)
def test_an_interrupted_fit_resumes_and_ends_the_same(shallow, options, total, tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "_SECONDS_PER_CALL", 0)
    options = options | {"model": shallow, "words": WORDS, "steps": 12, "check_every": 4, "verbose": False}
    data = {"X": TEXTS, "y": LABELS, "dev": (TEXTS, LABELS)}
    expected, resumable = PromptClassifier(**options).fit(**data), PromptClassifier(**options, checkpoint=tmp_path)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        steps_taken(patch, total - 2)
        resumable.fit(**data)
    taken = steps_taken(monkeypatch)
    assert_array_equal(resumable.fit(**data).predict_proba(TEXTS), expected.predict_proba(TEXTS))
    assert (len(taken), resumable.history_) == (4, expected.history_)


def test_a_checkpoint_of_other_work_is_never_resumed(shallow, tmp_path, monkeypatch):
    taken = steps_taken(monkeypatch)
    for rate, labels in ((1e-2, LABELS), (2e-2, LABELS), (2e-2, LABELS[::-1]), (2e-2, LABELS)):
        PromptClassifier(shallow, steps=2, optimizer=optax.sgd(rate), checkpoint=tmp_path).fit(TEXTS, labels)
    assert len(taken) == 3 * 2


def test_auto_keeps_its_features(run, tiny_defaults, train_csv, tmp_path, monkeypatch):
    command = ["fit", train_csv, "--checkpoint", tmp_path / "ckpt", "--out"]
    read, sizes = features.read_features, []
    monkeypatch.setattr(features, "read_features", lambda *args: sizes.append(len(args[1])) or read(*args))
    assert run(*command, tmp_path / "first")[0] == 0
    assert (calls := len(sizes))
    assert run(*command, tmp_path / "second")[0] == 0
    assert len(sizes) == calls
    assert sorted(path.name for path in (tmp_path / "first").iterdir()) == sorted(
        path.name for path in (tmp_path / "second").iterdir()
    )


def scalars(folder):
    (path,), found = folder.iterdir(), {}
    content = path.read_bytes()
    while content:
        (size,) = struct.unpack("<Q", content[:8])
        event, content = Event.FromString(content[12 : 12 + size]), content[16 + size :]
        for value in event.summary.value:
            found.setdefault(value.tag, {})[event.step] = value.simple_value
    return found


def test_every_loss_and_dev_score_reaches_tensorboard(run, shallow, train_csv, tmp_path):
    options = ["--model", shallow, "--method", "supcon", "--steps", 4, "--check-every", 2, "--dev", train_csv]
    assert run("fit", train_csv, *options, "--out", tmp_path / "model", "--tensorboard", tmp_path / "fit")[0] == 0
    assert {tag: list(values) for tag, values in scalars(tmp_path / "fit").items()} == {
        **{f"loss/{name}": [1, 2, 3, 4] for name in ("supcon", "classification")},
        **{f"dev/{name}": [2, 4] for name in ("accuracy", "score", "loss")},
    }
    config = {"model": shallow, "steps": 4, "shots": 2, "split_seeds": [13], "optimizer": "adamw"}
    table = sweep.run(config | {"tasks": {"colours": {"train": train_csv, "test": train_csv}}}, tmp_path / "runs")
    assert run("report", tmp_path / "runs", "--tensorboard", tmp_path / "sweep")[0] == 0
    assert scalars(tmp_path / "sweep" / table.trial[0])["loss/classification"][4] == pytest.approx(table.last_loss[0])
