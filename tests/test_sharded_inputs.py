"""The pure functions on JAX's default meshes, whose axes are explicit, and under `shard_map`'s default checks."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from jaxprompt import functional as F

X, Y = np.random.default_rng(0).normal(size=(8, 4)).astype(np.float32), np.arange(8) % 2
OVER_ROWS = {
    "verbalizer_loss": lambda x, y: F.verbalizer_loss(x, [1, 2], y),
    "supcon_loss": lambda x, y: jax.value_and_grad(F.supcon_loss)(x, y),
    "class_mean_weights": lambda x, y: F.class_mean_weights(x, y, 2),
    "cut_statistic": lambda x, y: F.cut_statistic(x, y, 2, k=3),
    "select_confident": lambda x, y: F.select_confident(x[:, 0], y, 3),
    "learn_weights": lambda x, y: F.learn_weights(jnp.stack([x, -x]), y),
    "ptr_loss": lambda x, y: F.ptr_loss(jnp.stack([x, x], 1), [[0, 1], [1, 2]], y),
    "knn_search": lambda x, y: F.knn_search(x, X, 2, metric="l2", exclude=y),
}


def assert_close(found, expected):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), found, expected)


@pytest.fixture
def mesh():
    with jax.set_mesh(mesh := jax.make_mesh((4,), ("rows",))):
        yield mesh


def by_rows(mesh, *arrays):
    return jax.device_put(arrays, NamedSharding(mesh, P("rows")))


@pytest.mark.parametrize("name", OVER_ROWS)
def test_rows_may_be_sharded(name, mesh):
    function = jax.jit(OVER_ROWS[name])
    assert_close(function(*by_rows(mesh, X, Y)), function(X, Y))


def test_each_shard_learns_its_own_weights(mesh):
    learn = OVER_ROWS["learn_weights"]
    found = jax.jit(jax.shard_map(learn, in_specs=P("rows"), out_specs=P("rows")))(*by_rows(mesh, X, Y))
    assert_close(found, np.concatenate([learn(X[at : at + 2], Y[at : at + 2]) for at in range(0, 8, 2)]))


def test_a_search_over_shards_gives_one_result(mesh):
    search = jax.shard_map(lambda keys: F.knn_search(X, keys, 3, axis_name="rows"), in_specs=P("rows"), out_specs=P())
    assert_close(jax.jit(search)(*by_rows(mesh, X)), F.knn_search(X, X, 3))
