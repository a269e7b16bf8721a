import numpy as np
import pytest
from conftest import LABELS, QUICK, TEMPLATE, TEXTS, TINY, WORDS, write_csv
from numpy.testing import assert_allclose
from sklearn.base import clone
from sklearn.utils.class_weight import compute_sample_weight

from jaxprompt import JaxpromptError, PromptClassifier, PromptGenerator, sweep
from jaxprompt.engine.training.batching import draw_batches
from jaxprompt.engine.training.recipe import Recipe
from jaxprompt.methods.core.memory import LabelledRows
from jaxprompt.prompts.encoding import Prompt
from jaxprompt.prompts.packing import Shape, pack
from jaxprompt.strategies.training_data import TrainingData
from jaxprompt.strategies.weighting import with_weights

pytestmark = pytest.mark.usefixtures("tiny_defaults")
FAST = {"method": "auto:fast=true", "precision": "float32", "verbose": False}
# Every text is the same, so a model can learn only how common each class is.
SAME, SKEWED = ["the box"] * 8, ["negative"] * 6 + ["positive"] * 2


@pytest.mark.parametrize("class_weight", ["balanced", {0: 3, 2: 0.5}])
def test_class_weights_are_scikit_learns(class_weight):
    labels = np.array([0, 0, 0, 0, 1, 1, 2])
    data = TrainingData(("text",), [0, 1, 2], None, {}, LabelledRows([{"text": "a"}] * 7, labels), None)
    expected = compute_sample_weight(class_weight, labels)
    assert_allclose(with_weights(data, class_weight).train.weights, expected / expected.mean())


@pytest.mark.parametrize("balance_lengths", [False, True])
def test_a_row_is_visited_in_proportion_to_its_weight(balance_lengths):
    weights, examples = np.array([6, 1, 1, 0.25, 2, 1.75]), [(Prompt([5] * size, [0]),) for size in range(1, 7)]
    batches = draw_batches(examples, Recipe(1000, 1, 3, balance_lengths=balance_lengths), 0, weights)
    assert_allclose(np.bincount(np.concatenate(batches)) / 3000, weights / weights.sum(), atol=0.01)


def test_two_copies_of_a_row_do_not_attend_to_each_other():
    batch = pack([(Prompt([5, 6], [0]),)] * 4, [1, 0, 1, 1], [0] * 4, Shape(1, 8, 4, 4))
    assert len(np.unique(batch.tokens.sequences)) == 4
    assert batch.indices.tolist() == [1, 0, 1, 1]


@pytest.mark.parametrize("options", [FAST, QUICK | {"template": TEMPLATE, "words": WORDS, "steps": 60}])
def test_weights_set_the_class_shares(options):
    def positive(sample_weight=None, **more):
        return (
            PromptClassifier(**options, **more).fit(SAME, SKEWED, sample_weight=sample_weight).predict_proba(SAME)[0, 1]
        )

    assert positive() < 0.4
    assert positive(class_weight="balanced") == pytest.approx(0.5, abs=0.08)
    assert (heavy := positive(class_weight={"POSITIVE": 12})) > 0.6
    assert positive([1] * 6 + [12] * 2) == pytest.approx(heavy, abs=1e-5)


def test_a_weight_of_zero_removes_a_row_and_blank_labels_keep_their_places():
    texts, labels = ["it is", *TEXTS, "red red"], [None, *LABELS, "positive"]
    weighted = PromptClassifier(**FAST).fit(texts, labels, sample_weight=[9] + [2] * 8 + [0])
    plain = PromptClassifier(**FAST).fit(texts[:-1], labels[:-1])
    assert_allclose(weighted.predict_proba(TEXTS), plain.predict_proba(TEXTS), atol=1e-4)


def test_light_rows_count_less_within_their_class():
    texts, labels = [*TEXTS, *TEXTS], [*LABELS, *LABELS[::-1]]
    for weights, expected in (([1] * 8 + [0.01] * 8, LABELS), ([0.01] * 8 + [1] * 8, LABELS[::-1])):
        assert PromptClassifier(**FAST).fit(texts, labels, sample_weight=weights).predict(TEXTS).tolist() == expected


def test_weights_on_the_command_line_and_in_a_saved_model(run, tmp_path):
    rows = write_csv(
        tmp_path / "train.csv", [["text", "label", "Weight"], *zip(SAME, SKEWED, range(1, 9), strict=True)]
    )
    given = [
        "--method",
        "auto:fast=true",
        "--precision",
        "float32",
        "--class-weight",
        "positive=2",
        "--sample-weight",
        "weight",
    ]
    assert run("fit", rows, "--out", tmp_path / "model", *given)[0] == 0
    loaded = PromptClassifier.load(tmp_path / "model")
    assert loaded.class_weight == {"positive": 2}
    again = clone(loaded).fit(SAME, SKEWED, sample_weight=range(1, 9))
    assert_allclose(loaded.predict_proba(SAME), again.predict_proba(SAME), atol=1e-4)
    assert loaded.predict(SAME)[0] == "positive"
    assert "takes balanced, or pairs" in run("fit", rows, "--out", tmp_path / "other", "--class-weight", "positive")[2]


def test_a_sweep_compares_class_weights_without_dev_rows(tmp_path):
    train = write_csv(tmp_path / "train.csv", [["text", "label"], *zip(SAME, SKEWED, strict=True)])
    test = write_csv(tmp_path / "test.csv", [["text", "label"], ["the box", "positive"]])
    config = {
        "method": "auto:fast=true",
        "shots": 6,
        "split_seeds": [1],
        "tasks": {"mine": {"train": str(train), "test": str(test), "dev": False}},
    }
    config["compare"] = {"class_weight": [{"positive": 1}, {"positive": 20}]}
    assert sweep.run(config, tmp_path / "runs", verbose=False).test_score.tolist() == [0, 1]


@pytest.mark.parametrize(
    ("options", "weights", "message"),
    [
        ({"class_weight": "even"}, None, "must be 'balanced' or a weight for each label"),
        ({"class_weight": {"positive": -1}}, None, "must be a number of at least 0"),
        ({"class_weight": {"positiv": 2}}, None, "'positiv', which is not a class. Did you mean"),
        ({"class_weight": {"positive": 0}}, None, "Every row of 'positive' has a weight of 0"),
        ({}, [1, 2], "has 2 weights, and there are 8 rows"),
        ({}, [1] * 7 + [np.nan], "the weight must be a number of at least 0"),
        ({}, "weight", "has no column 'weight'"),
        ({"method": "pet", "model": TINY}, range(1, 9), "'pet' does not take class_weight or sample_weight"),
        ({"method": "cloze", "model": TINY, "words": WORDS, "train_layers": 0}, range(1, 9), "trains no weights"),
    ],
)
def test_refusals(options, weights, message):
    unlabeled = TEXTS if options.get("method") == "pet" else None
    with pytest.raises(JaxpromptError, match=message):
        PromptClassifier(**FAST | options).fit(TEXTS, LABELS, sample_weight=weights, unlabeled=unlabeled)


def test_only_classifiers_take_class_weight(family):
    with pytest.raises(JaxpromptError, match="only for classifiers"):
        PromptGenerator(family("t5"), class_weight="balanced").fit(TEXTS, LABELS)
