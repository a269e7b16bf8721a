import subprocess
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_allclose, assert_array_equal

from jaxprompt import functional as F

VIEWS = np.array([[1, 0], [0, 1], [3, 4], [4, 3], [-3, 4], [1, 1]], np.float32)
VIEW_LABELS = np.array([0, 1, 0, 0, 1, 0])
KEYS = np.array([[1, 0], [0.5, 0.5], [0, 1], [-1, 0], [0.8, -0.2]], np.float32)
VALUES = np.array([0, 1, 1, 1, 0])
MEMBERS = np.log([[0.7, 0.2, 0.1], [0.6, 0.3, 0.1], [0.01, 0.59, 0.4]])
close = partial(assert_allclose, atol=5e-6, rtol=1e-5)


@pytest.fixture(autouse=True)
def _no_silent_broadcasting():
    with jax.numpy_rank_promotion("raise"):
        yield


def test_importing_it_loads_nothing_heavy():
    heavy = {"flax", "transformers", "orbax", "pandas", "sklearn"}
    code = f"import sys, jaxprompt.functional; print(*{heavy} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.strip() == ""


def test_verbalizer_loss_normalises_over_label_words_only():
    logits = [[2, 0.5, -1, 3, 1]]
    close(F.verbalizer_loss(logits, [1, 4], [1]), [0.474077])
    close(F.verbalizer_loss(logits, None, [4]), [2.472261])


@pytest.mark.parametrize(("word_ids", "label"), [([0, 1], 2), ([0, 1], -1), ([0, 3], 0), ([0, -1], 0)])
def test_verbalizer_loss_is_nan_out_of_range(word_ids, label):
    assert np.isnan(F.verbalizer_loss([[1.0, 2, 3]], word_ids, [label])).all()


def test_verbalizer_loss_ignores_whatever_a_padded_row_holds():
    def total(logits):
        return F.verbalizer_loss(logits, None, [0, -1], where=[True, False]).sum()

    loss, gradient = jax.value_and_grad(total)(jnp.array([[0, 0], [jnp.nan, jnp.inf]]))
    close(loss, np.log(2))
    close(gradient, [[-0.5, 0.5], [0, 0]])


@pytest.mark.parametrize(
    ("features", "labels", "temperature", "expected"),
    [
        (VIEWS, VIEW_LABELS, 0.07, 1.451492),
        (VIEWS, VIEW_LABELS, 0.5, 1.223485),
        (VIEWS, [0, 1, 2, 0, 1, 2], 0.5, 1.151742),
        (np.ones((6, 2)), VIEW_LABELS, 0.07, 1.609438),
        (VIEWS[:2], [0, 0], 0.07, 0),
    ],
)
def test_supcon_values(features, labels, temperature, expected):
    close(F.supcon_loss(features, labels, temperature=temperature), expected)


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.lists(st.integers(0, 3), min_size=7, max_size=7), st.lists(st.booleans(), min_size=7, max_size=7))
def test_supcon_matches_a_plain_loop_on_the_unpadded_rows(labels, where):
    features = np.random.default_rng(sum(labels)).normal(size=(7, 4))
    unit = features / np.linalg.norm(features, axis=1, keepdims=True)
    similarity, losses = unit @ unit.T / 0.07, []
    for i in np.flatnonzero(where):
        others = [j for j in np.flatnonzero(where) if j != i]
        if positives := [j for j in others if labels[j] == labels[i]]:
            losses.append(np.log(np.exp(similarity[i, others]).sum()) - similarity[i, positives].mean())
    features[~np.array(where)] = np.nan
    loss, gradient = jax.value_and_grad(F.supcon_loss)(features, np.array(labels), where=np.array(where))
    assert_allclose(loss, np.mean(losses) if losses else 0, atol=1e-4)
    assert np.isfinite(gradient).all()


def test_supcon_has_finite_gradients_at_zero_vectors():
    assert np.isfinite(jax.grad(F.supcon_loss)(np.zeros((4, 3), np.float32), np.array([0, 0, 1, 1]))).all()


def test_supcon_contrasts_across_devices():
    weight, where = jnp.array([[1.0, 0.3], [-0.2, 0.9]]), np.array([True] * 5 + [False])

    def loss(weight, views, labels, where, axis_name=None):
        return F.supcon_loss(views @ weight, labels, where=where, axis_name=axis_name)

    expected, expected_gradient = jax.value_and_grad(loss)(weight, VIEWS, VIEW_LABELS, where)

    @partial(jax.pmap, axis_name="batch")
    def mapped(*shard):
        value, gradient = jax.value_and_grad(loss)(weight, *shard, "batch")
        return value, jax.lax.pmean(gradient, "batch")

    values, gradients = map(np.asarray, mapped(VIEWS.reshape(2, 3, 2), VIEW_LABELS.reshape(2, 3), where.reshape(2, 3)))
    close(values, [expected] * 2)
    close(gradients[1], expected_gradient)

    mesh = jax.make_mesh((2,), ("batch",), axis_types=(AxisType.Auto,))
    sharded = jax.shard_map(
        partial(loss, axis_name="batch"), mesh=mesh, in_specs=(P(), *[P("batch")] * 3), out_specs=P()
    )
    value, gradient = jax.jit(jax.value_and_grad(sharded))(weight, VIEWS, VIEW_LABELS, where)
    close(value, expected)
    close(gradient, expected_gradient)


def test_average_log_probs_values():
    close(np.exp(F.average_log_probs(MEMBERS)), [0.248820, 0.506373, 0.244806])
    close(np.exp(F.average_log_probs(MEMBERS, [5, 3, 2])), [0.409313, 0.401682, 0.189005])
    close(np.exp(F.average_log_probs([[4, 0], [0, 1.5], [0, 1.5]])), [0.582570, 0.417430])
    gradient = jax.grad(lambda theta: -F.average_log_probs(MEMBERS, jax.nn.softmax(theta))[1])(jnp.zeros(3))
    close(gradient, [0.165583, 0.086082, -0.251665])


def test_average_log_probs_survives_zeros_and_rejects_bad_weights():
    close(np.exp(F.average_log_probs([[0, -np.inf], [-np.inf, 0]])), [0.5, 0.5])
    assert np.isnan(F.average_log_probs(MEMBERS, [1, -1, 1])).all()
    assert np.isnan(F.average_log_probs(MEMBERS, [0, 0, 0])).all()


def test_retroprompt_values():
    scores, indices = F.knn_search([[2, 1]], KEYS, 3)
    assert_array_equal(indices, [[0, 1, 4]])
    neighbours = F.knn_log_probs(scores, VALUES[indices], 2)
    close(np.exp(neighbours), [[0.718592, 0.281408]])
    model = jax.nn.log_softmax(jnp.array([[0.0, 1]]))
    close(np.exp(F.knn_interpolate(model, neighbours, 0.2)), [[0.358872, 0.641128]])
    close(np.exp(F.knn_interpolate(model, neighbours, 0.7)), [[0.583697, 0.416303]])


def test_knn_excludes_by_index_not_by_rank():
    scores, indices = F.knn_search(KEYS[[0, 0, 4]], KEYS, 3, exclude=[-1, 0, 4])
    close(np.exp(F.knn_log_probs(scores, VALUES[indices], 2))[:2], [[0.749911, 0.250089], [0.456590, 0.543410]])
    assert indices[2, 0] == 0
    assert 4 not in indices[2]


@pytest.mark.parametrize("metric", ["dot", "cosine", "l2"])
def test_knn_search_over_several_blocks_matches_a_full_sort(metric):
    random = np.random.default_rng(0)
    queries, keys, where = random.normal(size=(5, 8)), random.normal(size=(9001, 8)), random.random(9001) < 0.7
    full = {
        "dot": queries @ keys.T,
        "cosine": queries @ keys.T / np.outer(np.linalg.norm(queries, axis=1), np.linalg.norm(keys, axis=1)),
        "l2": -((queries[:, None] - keys[None]) ** 2).sum(-1),
    }[metric]
    full[:, ~where] = -np.inf
    scores, indices = F.knn_search(queries, keys, 12, metric=metric, where=where)
    assert_array_equal(indices, np.argsort(-full)[:, :12])
    assert_allclose(scores, -np.sort(-full)[:, :12], atol=1e-4)


def test_knn_with_too_few_keys():
    scores, indices = F.knn_search([[2, 1], [2, 1]], KEYS, 99, where=[True] + [False] * 4, exclude=[-1, 0])
    assert_array_equal(indices, [[0, -1, -1, -1, -1], [-1] * 5])
    close(np.exp(F.knn_log_probs(scores, VALUES[indices], 2)), [[1, 0], [0.5, 0.5]])


def test_knn_gradients_are_finite_when_a_class_has_no_neighbour():
    def loss(queries, weight):
        scores, indices = F.knn_search(queries, 300 * KEYS, 3, where=[True, False, False, False, True])
        neighbours = F.knn_log_probs(scores, jnp.asarray(VALUES)[indices], 2)
        return -F.knn_interpolate(jnp.log(jnp.array([[0.5, 0.5]])), neighbours, weight).sum()

    for weight in (0.0, 0.2):
        assert all(np.isfinite(part).all() for part in jax.grad(loss, (0, 1))(jnp.array([[2.0, 1]]), weight))


def test_knn_edge_values():
    close(F.knn_log_probs([[0, -300]], [[0, 1]], 2), [[0, -300]])
    assert np.isnan(F.knn_log_probs([[1, 2]], [[0, 2]], 2)).all()
    close(F.knn_interpolate([0, -200], [-np.inf, 0], 0.0), [0, -200])
    close(F.knn_interpolate([0, -200], [-np.inf, 0], 1.0), [-np.inf, 0])
    assert np.isnan(F.knn_interpolate([0.0], [0.0], 1.5)).all()


def test_class_mean_weights_pick_the_nearest_mean():
    random = np.random.default_rng(0)
    features, labels, new = 5 + random.normal(size=(30, 4)), np.arange(30) % 3, 5 + random.normal(size=(50, 4))
    weights, biases = map(np.asarray, F.class_mean_weights(features, labels, 3))
    means = np.stack([features[labels == label].mean(0) for label in range(3)])
    assert_array_equal((new @ weights.T + biases).argmax(1), ((new[:, None] - means) ** 2).sum(-1).argmin(1))


ON_A_MATRIX = {
    "verbalizer_loss": lambda x: F.verbalizer_loss(x, [1, 0], VIEW_LABELS),
    "supcon_loss": lambda x: F.supcon_loss(x, VIEW_LABELS, temperature=0.5),
    "average_log_probs": F.average_log_probs,
    "knn_search": lambda x: F.knn_search(x, KEYS, 2)[0],
    "knn_log_probs": lambda x: F.knn_log_probs(x, np.tile([0, 1], (6, 1)), 2),
    "knn_interpolate": lambda x: F.knn_interpolate(x, x[::-1], 0.3),
}


@pytest.mark.parametrize("name", ON_A_MATRIX)
def test_transformations_agree(name):
    function, inputs = ON_A_MATRIX[name], np.random.default_rng(1).normal(size=(2, 6, 2)).astype(np.float32)
    expected = np.stack([function(x) for x in inputs])
    mesh = jax.make_mesh((2,), ("x",), axis_types=(AxisType.Auto,))
    close(jax.jit(function)(inputs[0]), expected[0])
    close(jax.vmap(function)(inputs), expected)
    close(jax.pmap(function)(inputs), expected)
    close(jax.jit(jax.shard_map(jax.vmap(function), mesh=mesh, in_specs=P("x"), out_specs=P("x")))(inputs), expected)

    def total(x):
        return jnp.sin(function(x)).sum()

    direction = 1e-2 * inputs[1]
    difference = (total(inputs[0] + direction) - total(inputs[0] - direction)) / 2
    assert_allclose(np.vdot(jax.grad(total)(inputs[0]), direction), difference, atol=2e-5, rtol=1e-2)


def test_errors_quote_the_shapes():
    with pytest.raises(ValueError, match=r"\(6, 2\) and \(3,\)"):
        F.supcon_loss(VIEWS, [0, 1, 0])
    with pytest.raises(ValueError, match=r"\(1, 3\) and \(5, 2\)"):
        F.knn_search([[1, 2, 3]], KEYS, 1)


def test_distances_are_exact_far_from_the_origin():
    assert F.knn_search([[10000.0]], [[10001.5], [10000.0]], 1, metric="l2")[1].tolist() == [[1]]
    keys = [[-9000.5], [9000.25], [-9000.125], [9001.0]]
    scores, found = F.knn_search([[9000.0], [-9000.0]], keys, 2, metric="l2")
    assert (found.tolist(), scores.tolist()) == ([[1, 3], [2, 0]], [[-0.0625, -1], [-0.015625, -0.25]])


@pytest.mark.parametrize("metric", ["dot", "cosine", "l2"])
def test_a_key_that_is_not_a_number_is_never_found(metric):
    assert F.knn_search([[1.0]], [[np.nan], [2.0], [-1.0]], 3, metric=metric)[1].tolist() == [[1, 2, -1]]


@pytest.mark.parametrize("wrong", [-1, 3])
def test_ids_out_of_range_give_nan(wrong):
    x, labels, logits = np.eye(3), [0, 1, wrong], np.ones((1, 2, 3))
    results = [
        F.learn_weights(np.stack([x, -x]), labels),
        *F.class_mean_weights(x, labels, 3),
        F.cut_statistic(x, labels, 3, k=2),
        F.ptr_loss(logits, [[0, 1], [1, wrong]], [0]),
        F.ptr_loss(logits, [[0, 1], [1, 2]], [wrong]),
        F.word_relevance(x, labels, [0, 1, 2]),
    ]
    assert all(np.isnan(result).all() for result in results)


@pytest.mark.parametrize("combine", [F.average_log_probs, F.mix_log_probs])
def test_an_impossible_class_stays_below_unlikely_ones(combine):
    np.testing.assert_allclose(np.exp(combine([[-np.inf, -200, -201]])), [0, 0.731, 0.269], atol=1e-3)
