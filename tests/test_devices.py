"""The number of devices, and how arrays lie on them, changes no result."""

import json
import pickle
from functools import cache, partial

import jax
import numpy as np
import pytest
from conftest import QUICK, TEMPLATE, WORDS, on_two_hosts, write_csv
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_allclose, assert_array_equal

from jaxprompt import JaxpromptError, PromptClassifier
from jaxprompt import functional as F
from jaxprompt.engine import hardware
from jaxprompt.engine.placement import AXIS, STORE_KEYS, Placement

pytestmark = pytest.mark.usefixtures("all_devices")

# Eleven rows in batches of eight: the last batch is short, and neither it nor the store divides among the devices.
TEXTS = [f"{('red', 'blue')[at % 2]} {'and the box ' * (at % 5)}{at}" for at in range(11)]
LABELS = [("negative", "positive")[at % 2] for at in range(11)]
OPTIONS = QUICK | {"template": TEMPLATE, "words": WORDS, "steps": 5, "learning_rate": 1e-3, "train_layers": 1}
RETRIEVAL = "retrieval:beta=0.1,k=3,temperature=5"


@pytest.fixture(scope="module")
def fit(shallow):
    @cache
    def fit(method, **options):
        return PromptClassifier(method=method, **OPTIONS | {"model": shallow} | options).fit(TEXTS, LABELS)

    return fit


@pytest.mark.parametrize(
    ("method", "options", "placement"),
    [
        ("cloze", {}, {"devices": 3}),
        ("cloze", {"train_layers": "all"}, {"shard": True}),
        ("supcon", {}, {"devices": 3}),
        pytest.param("supcon", {}, {}, marks=pytest.mark.thorough),
        pytest.param(RETRIEVAL, {}, {}, marks=pytest.mark.thorough),
        (f"{RETRIEVAL},neural=true", {}, {"devices": 3, "shard": True}),
    ],
)
def test_results_do_not_depend_on_the_devices(method, options, placement, fit):
    alone, spread = fit(method, devices=1, **options), fit(method, **options, **placement)
    assert spread.predictor_.placement.size == placement.get("devices", 8)
    assert_allclose(spread.history_.losses, alone.history_.losses, atol=1e-4)
    assert_allclose(spread.predict_proba(TEXTS[:7]), alone.predict_proba(TEXTS[:7]), atol=1e-4)


def test_a_sharded_model_is_divided_and_opens_on_one_device(fit, tmp_path):
    classifier = fit("cloze", train_layers="all", shard=True)
    for params in (classifier.predictor_.backbone.params, classifier.predictor_.trained_params):
        weight = params["layers.0.expand.weight"]
        assert {shard.data.size for shard in weight.addressable_shards} == {weight.size // 8}
    classifier.save(tmp_path / "model")
    expected = classifier.predict_proba(TEXTS[:7])
    assert_allclose(PromptClassifier.load(tmp_path / "model", devices=1).predict_proba(TEXTS[:7]), expected, atol=1e-5)
    assert_allclose(pickle.loads(pickle.dumps(classifier)).predict_proba(TEXTS[:7]), expected, atol=1e-5)


def test_each_device_searches_its_part_of_the_store(fit):
    classifier = fit(RETRIEVAL)
    assert {shard.data.shape for shard in classifier.predictor_.params()[STORE_KEYS].addressable_shards} == {(2, 32)}
    found, expected = (
        [near["id"] for near in each.store.neighbours(TEXTS[:1])[0]] for each in (classifier, fit(RETRIEVAL, devices=1))
    )
    assert found == expected


def test_weights_are_sharded_when_one_device_cannot_hold_their_state(fit, shallow, monkeypatch):
    weights = sum(array.nbytes for array in fit("cloze", devices=1).predictor_.backbone.params.values())
    monkeypatch.setattr(hardware, "device_bytes", lambda: 3 * weights)
    classifier = PromptClassifier(**OPTIONS | {"model": shallow, "train_layers": "all"})
    assert not classifier._predictor(["text"]).placement.sharded
    assert classifier.fit(TEXTS, LABELS).predictor_.placement.sharded


def test_knn_search_over_a_mapped_axis():
    random = np.random.default_rng(0)
    queries, keys = random.normal(size=(5, 4)), np.repeat(random.normal(size=(12, 4)), 2, axis=0)  # ties too
    exclude, where = np.array([-1, 0, 7, 23, 12]), random.random(24) < 0.7
    for k in (2, 20, 30):
        expected = F.knn_search(queries, keys, k, exclude=exclude, where=where)
        search = partial(F.knn_search, queries, k=k, exclude=exclude, axis_name=AXIS)
        mesh = Placement(tuple(range(8))).mesh
        found = jax.jit(
            jax.shard_map(
                lambda keys, where, search=search: search(keys, where=where),
                mesh=mesh,
                in_specs=P(AXIS),
                out_specs=P(),
                check_vma=False,
            )
        )(keys, where)
        assert_allclose(found[0], expected[0], atol=1e-5)
        assert_array_equal(found[1], expected[1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"devices": 9}, "JAX finds 8"),
        ({"devices": 0}, "at least 1"),
        ({"devices": "gpu"}, "'all'"),
        ({"shard": "x"}, "shard"),
    ],
)
def test_devices_that_are_not_there(options, message):
    with pytest.raises(JaxpromptError, match=message):
        PromptClassifier(**OPTIONS | options).fit(TEXTS, LABELS)


@pytest.mark.thorough
def test_two_hosts_fit_one_model(fit, shallow, tmp_path):
    train = write_csv(tmp_path / "train.csv", [["text", "label"], *zip(TEXTS, LABELS, strict=True)])
    prompt = ["--template", TEMPLATE, "--words", *(f"{label}={word}" for label, word in WORDS.items())]
    recipe = ["--steps", 5, "--learning-rate", 1e-3, "--train-layers", 1, "--method", "supcon", RETRIEVAL]
    shared = ["--precision", "float32", "--shard", "True"]
    on_two_hosts("fit", train, "--model", shallow, "--out", tmp_path / "model", *prompt, *recipe, *shared)
    first, second = on_two_hosts("predict", train, "--model", tmp_path / "model", *shared)
    found = [list(json.loads(line)["probabilities"].values()) for line in first.splitlines() if line.startswith("{")]
    assert_allclose(found, fit(("supcon", RETRIEVAL), devices=1).predict_proba(TEXTS), atol=1e-4)
    assert "prediction" not in second
