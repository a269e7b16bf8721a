import subprocess
import sys
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from conftest import TINY
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from jaxprompt import models
from jaxprompt.engine import hardware, prediction
from jaxprompt.engine.network import WORD_IDS, Network
from jaxprompt.engine.prediction import batches, for_prediction, predict, prediction_step
from jaxprompt.engine.training import loop
from jaxprompt.engine.training.batching import StepPacker, by_step, draw_batches, step_shape
from jaxprompt.engine.training.loop import train
from jaxprompt.engine.training.objective import Labelled, Objective, classification_loss
from jaxprompt.engine.training.recipe import Recipe, Shortcuts, paper_recipe
from jaxprompt.engine.training.shortcuts import StateCache
from jaxprompt.engine.training.step import Steps, initial_state, training_steps
from jaxprompt.engine.training.trained_params import with_trained_params
from jaxprompt.errors import TrainingDiverged
from jaxprompt.functional import verbalizer_loss
from jaxprompt.methods.core.heads import WORD_WEIGHTS, WordHead
from jaxprompt.models.quantized import quantize, quantized_product
from jaxprompt.prompts.encoding import Prompt
from jaxprompt.prompts.packing import Shape, pack

BACKBONE = models.read_backbone(models.locate(TINY))
NETWORK = Network(BACKBONE.config, WordHead())
PARAMS = BACKBONE.params | {WORD_IDS: jnp.array([300, 17]), WORD_WEIGHTS: jnp.eye(2)[None]}
ALL = Recipe(steps=5, learning_rate=1e-3, batch_size=4)
TOP = replace(ALL, train_layers=2, frozen_dropout=False, balance_lengths=True)
PLAIN = Shortcuts(pack=False, active_rows=False, cache_frozen=False)


def labelled(size, seed):
    random = np.random.default_rng(seed)
    labels = np.arange(size) % 2
    lengths = random.integers(1, 30, size)
    examples = [
        (Prompt([0, *random.integers(10 + 5 * label, 15 + 5 * label, n).tolist(), 4, 2], [n + 1]),)
        for label, n in zip(labels, lengths, strict=True)
    ]
    return Labelled(examples, labels)


DATA, UNSEEN = labelled(10, 0), labelled(9, 1)


def fit(recipe, seed=0, network=NETWORK, **options):
    return train(network, PARAMS, Objective.classifying(DATA), recipe, seed, **options)


def logits(changes):
    return predict(NETWORK, with_trained_params(PARAMS, changes), UNSEEN.examples)


def test_packed_prediction_equals_one_example_at_a_time():
    plain = replace(NETWORK, outputs_only=False)
    alone = [
        prediction_step(Network.logits, plain, PARAMS, pack([example], [0], [0], Shape(1, 40, 1, 1)))[0]
        for example in UNSEEN.examples
    ]
    assert_allclose(logits({}), alone, atol=1e-5)


@pytest.mark.parametrize("recipe", [ALL, TOP, replace(TOP, frozen_dropout=True)])
def test_shortcuts_leave_the_result_unchanged(recipe):
    fast, fast_history = fit(recipe)
    plain, plain_history = fit(recipe, network=replace(NETWORK, outputs_only=False), shortcuts=PLAIN)
    assert_allclose(fast_history.losses, plain_history.losses, atol=1e-4)
    assert_allclose(logits(fast), logits(plain), atol=1e-4)
    assert np.abs(logits(fast) - logits({})).max() > 0.01


def test_the_loop_equals_textbook_adam_with_clipping():
    network = replace(
        NETWORK, config=replace(NETWORK.config, dropout=0, attention_dropout=0, attention_output_dropout=0)
    )
    optimiser = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(optax.linear_schedule(1e-3, 0, 5)))

    @jax.jit
    def step(weights, state, batch):
        def loss(weights):
            losses = verbalizer_loss(
                network.logits(PARAMS | weights, batch), None, jnp.asarray(DATA.labels)[batch.indices]
            )
            return losses.mean(where=batch.indices >= 0)

        updates, state = optimiser.update(jax.grad(loss)(weights), state)
        return optax.apply_updates(weights, updates), state

    weights, state = BACKBONE.params, optimiser.init(BACKBONE.params)
    for indices in draw_batches(DATA.examples, ALL, 0):
        batch = pack([DATA.examples[at] for at in indices], indices, range(4), Shape(4, 40, 1, 4))
        weights, state = step(weights, state, batch)
    assert_allclose(logits(fit(ALL, network=network)[0]), logits(weights), atol=1e-4)


def test_only_what_was_trained_comes_back():
    assert {name.rsplit(".", 2)[0][:8] for name in fit(TOP)[0]} == {"layers.1", "layers.2", "mlm"}
    changes, _ = fit(ALL)
    assert changes["embeddings.words.rows"].tolist() == [0, 2, 4, *range(10, 20), 300]
    assert changes["embeddings.words"].shape == (14, 32)


def test_a_full_vocabulary_head_trains_every_row():
    changes, _ = fit(ALL, network=replace(NETWORK, head=WordHead(needs_vocabulary=True)))
    assert changes["embeddings.words"].shape == PARAMS["embeddings.words"].shape


def test_the_seed_decides_the_result_and_call_sizes_do_not(monkeypatch):
    first = logits(fit(TOP)[0])
    assert np.abs(logits(fit(TOP, seed=1)[0]) - first).max() > 1e-3
    monkeypatch.setattr(loop, "_SECONDS_PER_CALL", 0)
    assert_array_equal(logits(fit(TOP)[0]), first)


def test_dropout_is_on_and_changes_with_the_step():
    losses = fit(replace(ALL, batch_size=10, learning_rate=1e-12))[1].losses
    assert np.abs(np.diff(losses)).min() > 1e-4


def test_new_rates_and_lengths_of_training_do_not_recompile():
    fit(replace(TOP, batch_size=10))
    compiled = training_steps._cache_size()
    fit(replace(TOP, batch_size=10, learning_rate=3e-4, steps=70), seed=5)
    assert training_steps._cache_size() == compiled


def test_the_best_checkpoint_on_dev_is_kept():
    misleading = UNSEEN._replace(labels=1 - UNSEEN.labels)
    changes, history = fit(replace(TOP, steps=30, check_every=1), dev=misleading)
    scores = history.dev_accuracy
    assert history.kept_step == max(scores, key=scores.get) < 30
    assert np.mean(logits(changes).argmax(1) == misleading.labels) == scores[history.kept_step] > scores[30]


def test_training_stops_when_the_loss_is_flat():
    history = fit(replace(TOP, steps=500, learning_rate=5e-3, check_every=10, flat_loss=0.05))[1]
    assert history.kept_step == len(history.losses) < 500
    assert np.mean(history.losses[-10:]) < 0.05 <= np.mean(history.losses[-20:-10])


@pytest.mark.parametrize("steps", [1, 5])
def test_a_loss_that_is_not_finite_is_an_error(steps):
    with pytest.raises(TrainingDiverged, match=r"step \d.*learning rate"):
        fit(replace(ALL, learning_rate=1e30, steps=steps))


def test_bfloat16_follows_float32():
    rounded = replace(NETWORK, precision="bfloat16")
    difference = np.abs(predict(rounded, for_prediction(PARAMS, "bfloat16"), UNSEEN.examples) - logits({})).max()
    assert 1e-5 < difference < 0.05
    assert_allclose(fit(TOP, network=rounded)[1].losses, fit(TOP)[1].losses, atol=0.03)


def test_fused_attention_follows_the_plain_kind(monkeypatch):
    calls, fuse, rounded = [], jax.nn.dot_product_attention, replace(NETWORK, precision="bfloat16")
    examples = [(Prompt([0, *range(10, 10 + n), 4, 2], [n + 1]),) for n in (61, 30, 28)]
    plain = predict(rounded, PARAMS, examples)
    monkeypatch.setattr(hardware, "attention_kernel", lambda: "xla")
    monkeypatch.setattr(prediction, "_FUSED_HEADS", (NETWORK.config.head_size,))
    monkeypatch.setattr(jax.nn, "dot_product_attention", lambda *parts, **own: calls.append(1) or fuse(*parts, **own))
    assert_allclose(predict(rounded, PARAMS, examples), plain, atol=0.02)
    assert calls


def test_int8_follows_float32_whatever_the_batch():
    rounded = for_prediction(PARAMS, "int8")
    found = predict(NETWORK, rounded, UNSEEN.examples)
    assert 1e-5 < np.abs(found - logits({})).max() < 0.05
    assert_allclose(predict(NETWORK, rounded, UNSEEN.examples[:1]), found[:1], atol=1e-3)


def test_an_outlying_feature_does_not_take_int8s_whole_range():
    x, weight = np.random.default_rng(0).normal(size=(2, 16, 96)).astype(np.float32)
    x[:, 5], weight[:, 5] = 100, 0
    error = quantized_product(x, quantize(weight)) - x @ weight.T
    assert error.std() < 0.08 * (x @ weight.T).std()  # 0.23 with no rotation
    assert not np.asarray(quantized_product(0 * x, quantize(weight))).any()


def test_the_paper_recipe():
    recipe = paper_recipe(32, 12)
    assert (recipe.steps, recipe.check_every, recipe.train_layers, recipe.flat_loss) == (1000, 100, "all", 0)
    assert_allclose(recipe.learning_rate * recipe.schedule()[[0, 250, 999]], [1e-5, 7.5e-6, 1e-8], rtol=1e-5)
    assert_allclose(recipe.schedule("cosine")[251], 0.852441, rtol=1e-5)
    assert list(map(len, draw_batches(DATA.examples, recipe, 0)[:4])) == [8, 2, 8, 2]


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(st.integers(3, 200), min_size=1, max_size=50), st.integers(1, 12), st.booleans())
def test_an_epoch_visits_each_example_once(lengths, batch_size, balance):
    examples = [(Prompt([7] * length, [0]),) for length in lengths]
    recipe = Recipe(-(-len(lengths) // batch_size), 1e-3, batch_size, balance_lengths=balance)
    order = draw_batches(examples, recipe, 0)
    assert sorted(at for step in order for at in step) == list(range(len(lengths)))
    assert all(0 < len(step) <= batch_size for step in order)
    visited = [examples[at] for step in order for at in step]
    shape = step_shape(by_step(order, visited), True, NETWORK.placement)
    packer = StepPacker(order, visited, np.concatenate(order), shape, share_rows=True)
    packed = [packer.pack(step) for step in range(len(order))]
    assert all((batch.indices == targets)[batch.indices >= 0].all() for batch, targets in packed)
    assert sum((batch.tokens.ids == 7).sum() for batch, _ in packed) == sum(lengths)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("platform", ["tpu", "cuda"])
def test_steps_lower_for_accelerators(platform, precision):
    network, batch = replace(NETWORK, precision=precision), next(batches(DATA.examples, 32))
    steps = loop._stack_steps([Steps(0, np.ones(1, np.float32), ((batch, DATA.labels[batch.indices]),))])
    state, rates = initial_state(BACKBONE.params, 1, network.placement), dict.fromkeys(BACKBONE.params, 1e-3)
    for function, arguments in (
        (prediction_step, (Network.logits, network, PARAMS, batch)),
        (training_steps, (network, ((classification_loss,),), state, PARAMS, rates, steps, 1, np.zeros(2, np.uint32))),
    ):
        exported = jax.export.export(function, platforms=[platform])(*arguments)
        assert exported.platforms == (platform,)
        assert ("bf16" in exported.mlir_module()) == (precision == "bfloat16")


def test_the_engine_needs_none_of_the_command_lines_libraries():
    others = {"clevercsv", "huggingface_hub", "safetensors", "sklearn", "tokenizers", "tqdm", "transformers", "tyro"}
    code = f"import sys, jaxprompt.engine.training.loop, jaxprompt.methods; print(*{others} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.strip() == ""


def test_cached_states_are_not_shared_with_int8():
    cache, rounded = StateCache(), for_prediction(PARAMS, "int8")
    exact, found = (
        predict(*cache.above(NETWORK.config.depth, NETWORK, own, UNSEEN.examples)) for own in (PARAMS, rounded)
    )
    assert np.abs(exact - found).max() > 1e-5


@pytest.mark.parametrize("tokens", [1, 2, 32])
def test_few_int8_tokens_get_what_many_do(tokens):
    x, weight = np.random.default_rng(0).normal(size=(2, 40, 96)).astype(np.float32)
    rounded = quantize(weight)
    assert_allclose(quantized_product(x[:tokens], rounded), quantized_product(x, rounded)[:tokens], atol=1e-4)
