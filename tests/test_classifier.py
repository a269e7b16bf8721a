import pickle

import jax
import numpy as np
import pandas as pd
import pytest
from conftest import LABELS, QUICK, TEMPLATE, TEXTS, TINY, WORDS
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.numpy import load_file, save_file
from scipy.special import softmax
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from jaxprompt import JaxpromptError, PromptClassifier, models, prompts
from jaxprompt.engine.prediction import prediction_step
from jaxprompt.methods import Finetune
from jaxprompt.predictors import prompt_model
from jaxprompt.prompts.tokenizer import Tokenizer


def zero_shot(**options):
    return PromptClassifier(**{"template": TEMPLATE, "words": WORDS} | QUICK | options)


def test_zero_shot_scores_long_words_by_their_mean_log_probability():
    words = {"b": ["great", "splendid"], "a": ["bad"], "c": ["so so"]}
    apply, params = models.load(TINY)
    tokenizer = Tokenizer(models.locate(TINY))

    def score(word):
        ids = tokenizer.encode([" " + word])[0]
        tokens = prompts.encode(TINY, TEMPLATE.replace("{mask}", "{mask}" * len(ids)), ["a fun ride"])
        return jax.nn.log_softmax(apply(params, tokens)[0])[np.arange(len(ids)), np.array(ids)].mean()

    classifier = zero_shot(words=words)
    assert classifier.classes_.tolist() == ["a", "b", "c"]
    expected = softmax([np.mean([score(word) for word in words[label]]) for label in "abc"])
    assert_allclose(classifier.predict_proba(["a fun ride"])[0], expected, atol=1e-5)


def test_odd_rows_each_get_a_prediction():
    rows = ["", " ", None, float("nan"), "NA", "<mask> </s> {mask}", "word " * 300_000]
    probabilities = zero_shot().predict_proba(rows)
    assert_allclose(probabilities.sum(axis=1), np.ones(len(rows)))
    assert_allclose(probabilities[:4], probabilities[[0] * 4], atol=1e-6)
    assert np.abs(probabilities[4] - probabilities[0]).max() > 1e-4
    assert zero_shot().predict([]).shape == (0,)


def test_zero_shot_follows_new_options():
    classifier = zero_shot()
    before = classifier.predict_proba(TEXTS)
    classifier.set_params(words={"negative": "great", "positive": "terrible"})
    assert_allclose(classifier.predict_proba(TEXTS), before[:, ::-1], atol=1e-6)


@pytest.mark.parametrize(
    "options",
    [
        {"words": WORDS},
        {"words": {"negative": "awfully bad", "positive": ["great", "fine"]}, "train_layers": "all"},
        {"template": "{mask}: {text}"},
        {},
        {"method": "finetune"},
        {"train_layers": 0},
        {"method": [Finetune()], "template": TEMPLATE, "words": WORDS, "recipe": "paper"},
    ],
)
def test_each_set_up_learns_and_survives_saving(options, tmp_path):
    classifier = PromptClassifier(**QUICK | options).fit(TEXTS, LABELS)
    assert classifier.predict(TEXTS).tolist() == LABELS
    assert classifier.history_.losses[-1] < classifier.history_.losses[0]
    classifier.save(tmp_path / "model")
    loaded = PromptClassifier.load(tmp_path / "model")
    assert_array_equal(loaded.predict_proba(TEXTS), classifier.predict_proba(TEXTS))
    assert_array_equal(clone(loaded).fit(TEXTS, LABELS).predict_proba(TEXTS), classifier.predict_proba(TEXTS))


@pytest.mark.parametrize("method", ["cloze", "finetune"])
def test_pairs_need_no_template(method):
    frame = pd.DataFrame({"premise": "the same box", "hypothesis": TEXTS, "label": LABELS})
    classifier = PromptClassifier(method=method, **QUICK).fit(frame)
    assert classifier.predict(frame.drop(columns="label")).tolist() == LABELS


def test_finetune_needs_no_mlm_head(backbone_copy):
    path = backbone_copy / "model.safetensors"
    save_file({key: value for key, value in load_file(path).items() if "lm_head" not in key}, path)
    assert (
        PromptClassifier(**QUICK | {"model": backbone_copy}, method="finetune").fit(TEXTS, LABELS).score(TEXTS, LABELS)
        == 1
    )


@pytest.mark.parametrize("pair", [(0, 1), (False, True), ("007", "7"), ("NA", "null"), (0.5, 2.0), np.array([3, 10])])
def test_labels_come_back_as_given(pair, tmp_path):
    labels = list(pair) * 4
    PromptClassifier(**QUICK).fit(TEXTS, labels).save(tmp_path / "model")
    predicted, expected = PromptClassifier.load(tmp_path / "model").predict(TEXTS).tolist(), np.array(labels).tolist()
    assert (predicted, list(map(type, predicted))) == (expected, list(map(type, expected)))


def test_words_match_labels_of_another_type_and_may_add_a_class():
    classifier = zero_shot(words={"10": "great", "2": "terrible", 5: "good"}).fit(TEXTS, [2, 10] * 4)
    assert classifier.classes_.tolist() == [2, 5, 10]
    assert classifier.predictor_.task.words == (("terrible",), ("good",), ("great",))


def test_refitting_restarts_and_a_failed_fit_loses_nothing(fitted):
    classifier = clone(fitted).fit(TEXTS, LABELS[::-1]).fit(TEXTS, LABELS)
    with pytest.raises(JaxpromptError, match="finite"):
        classifier.set_params(learning_rate=1e30).fit(TEXTS, LABELS)
    assert_array_equal(classifier.predict_proba(TEXTS), fitted.predict_proba(TEXTS))


def test_dev_chooses_the_checkpoint(fitted):
    classifier = clone(fitted).fit(TEXTS, LABELS, dev=(TEXTS, LABELS[::-1]))
    assert classifier.history_.kept_step < QUICK["steps"]
    assert classifier.score(TEXTS, LABELS[::-1]) == max(classifier.history_.dev_accuracy.values())


def test_scikit_learn(fitted):
    assert not hasattr(clone(fitted), "predictor_")
    assert cross_val_score(fitted, TEXTS * 2, LABELS * 2, cv=2, scoring="roc_auc").tolist() == [1, 1]
    search = GridSearchCV(fitted, {"learning_rate": [1e-9, 3e-3]}, cv=2, scoring="neg_log_loss").fit(
        TEXTS * 2, LABELS * 2
    )
    assert search.best_params_ == {"learning_rate": 3e-3}
    pipeline = make_pipeline(FunctionTransformer(np.char.lower), clone(fitted)).fit(np.char.upper(TEXTS), LABELS)
    assert pipeline.predict(np.char.upper(TEXTS)).tolist() == LABELS
    assert_array_equal(pickle.loads(pickle.dumps(fitted)).predict_proba(["<mask>"]), fitted.predict_proba(["<mask>"]))
    with pytest.raises(NotFittedError, match="words"):
        PromptClassifier(TINY).predict(TEXTS)


@pytest.mark.parametrize(
    ("options", "data", "message"),
    [
        ({"method": "finetuen"}, {}, "Did you mean 'finetune'"),
        ({"method": ["cloze", "finetune"]}, {}, "'cloze' and 'finetune' cannot be combined"),
        ({"learning_rte": 1}, {}, "Did you mean 'learning_rate'"),
        ({"recipe": "papers"}, {}, "Did you mean 'paper'"),
        ({"steps": 0}, {}, "steps must be"),
        ({"learning_rate": float("nan")}, {}, "learning_rate must be"),
        ({"train_layers": 4}, {}, "has 3 layers"),
        ({"max_length": 999}, {}, "more than the 256 tokens"),
        ({"template": "{text} It was <mask>."}, {}, r"no \{mask\}"),
        ({"template": "{txet} {mask}"}, {"X": [{"text": text} for text in TEXTS]}, "Did you mean 'text'"),
        ({"words": {"negative": "bad", "positive": "bad"}}, {}, "collide"),
        ({"words": {"negative": "bad", "positive": ""}}, {}, "'positive' needs a word"),
        ({}, {"y": [*LABELS[:7], "postive"]}, "row 8: the label 'postive' has no word.*Did you mean 'positive'"),
        ({}, {"y": [None] * 8}, "the label is missing in every row"),
        ({}, {"y": [*LABELS[:7], "Positive"]}, "row 8.*only by letter case"),
        ({}, {"y": ["negative"] * 8}, "only the class 'negative'"),
        ({}, {"y": LABELS[:5]}, "8 rows but 5 labels"),
        ({}, {"y": None}, "no label column"),
        ({}, {"X": "a fun ride"}, "put it in a list"),
        ({}, {"dev": (["a"], ["neutral"])}, "'neutral' is not among the training classes"),
    ],
)
def test_mistakes_are_caught_before_the_weights_load(options, data, message, monkeypatch):
    monkeypatch.setattr(prompt_model, "read_backbone", lambda *args, **kwargs: pytest.fail("the weights were loaded"))
    with pytest.raises(JaxpromptError, match=message):
        zero_shot(**options).fit(**{"X": TEXTS, "y": LABELS} | data)


def test_evaluate(fitted, tmp_path):
    labels = ["Negative", "negative", "$other^", *LABELS[3:]]
    report = fitted.evaluate(TEXTS, labels, plot=tmp_path / "confusion.png")
    assert (report["n"], report["accuracy"], report["unseen_labels"]) == (8, 0.75, {"$other^": 1})
    assert report["confusion"] == {
        "labels": ["negative", "positive", "$other^"],
        "matrix": [[3, 1, 0], [0, 3, 0], [1, 0, 0]],
    }
    assert report["per_class"]["positive"] == {"precision": 0.75, "recall": 1, "f1": pytest.approx(6 / 7), "n": 3}
    assert report["macro_f1"] == pytest.approx((0.75 + 6 / 7) / 3)
    assert {mistake["row"] for mistake in report["mistakes"]} == {2, 3}
    assert report["mistakes"][0]["confidence"] >= report["mistakes"][1]["confidence"]
    assert (tmp_path / "confusion.png").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(JaxpromptError, match="no label in common"):
        fitted.evaluate(TEXTS, [0, 1] * 4)


def test_inspect():
    (report,) = zero_shot(max_length=9).inspect(["No red green blue bad good"], top_words=3)
    apply, params = models.load(TINY)
    shares = softmax(
        np.asarray(apply(params, prompts.encode(TINY, TEMPLATE, ["No red green blue bad good"], max_length=9))[0, 0])
    )
    assert report["tokens"][-4:] == ["Ġwas", "<mask>", ".", "</s>"]
    assert len(report["tokens"]) == 9
    kept = report["prompt"].removeprefix("<s>").removesuffix(" It was<mask>.</s>")
    assert kept + report["truncated"]["text"]["text"] == "No red green blue bad good"
    assert_allclose([share for _, share in report["top_words"][0]], np.sort(shares)[::-1][:3], atol=1e-6)


def test_int8_predicts_and_does_not_train(saved, run, train_csv):
    model = PromptClassifier.load(saved)
    exact = model.predict_proba(TEXTS)
    assert 0 < np.abs(model.set_params(precision="int8").predict_proba(TEXTS) - exact).max() < 0.02
    assert '"accuracy": 1.0' in run("evaluate", train_csv, "--model", saved, "--precision", "int8", "--json")[1]
    with pytest.raises(JaxpromptError, match="int8 is for prediction"):
        model.fit(TEXTS, LABELS)


def test_single_rows_compile_nothing_after_a_warm_up(shallow):
    model = PromptClassifier(shallow, words=WORDS, max_length=80, verbose=False).warm_up()
    compiled = prediction_step._cache_size()
    found = [model.predict_proba(["red " * length])[0, 0] for length in range(0, 90, 3)]
    assert len(set(found)) > 10
    assert prediction_step._cache_size() == compiled


def test_a_stray_space_or_capital_changes_no_class_and_no_score(capsys):
    labels = [LABELS[0] + " ", *LABELS[1:-1], "postive"]
    model = PromptClassifier(method="finetune", **QUICK | {"verbose": True}).fit(TEXTS, labels)
    assert list(model.classes_) == [*WORDS, "postive"]
    assert "Only one row has the label 'postive'" in capsys.readouterr().err
    titled = [label.title() for label in labels]
    assert model.score(TEXTS, titled) == model.evaluate(TEXTS, titled)["accuracy"] > 0.5


def test_a_later_precision_is_saved(saved, tmp_path):
    model = PromptClassifier.load(saved).set_params(precision="int8")
    model.save(tmp_path / "int8")
    assert_array_equal(PromptClassifier.load(tmp_path / "int8").predict_proba(TEXTS), model.predict_proba(TEXTS))


def test_the_text_column_never_replaces_a_field_that_has_its_own():
    model = PromptClassifier(TINY, "{title} {mask}", WORDS, verbose=False)
    assert model.predict([{"body": "red", "id": "one"}], columns={"text": "body"})[0] in WORDS
    assert model.predict([{"body": "red", "title": "blue"}], columns={"text": "title"})[0] in WORDS
    with pytest.raises(JaxpromptError, match="not a field here"):
        model.predict([{"body": "red", "title": "blue"}], columns={"text": "body"})


def test_a_score_takes_ones_for_true_and_skips_missing_labels():
    model = PromptClassifier(TINY, TEMPLATE, {False: "terrible", True: "great"}, verbose=False)
    assert model.score(TEXTS, model.predict(TEXTS).astype(int)) == 1
    assert model.score(TEXTS[:2], [model.predict(TEXTS)[0], None]) == 1


def test_prediction_goes_on_where_no_thread_can_start(fitted, monkeypatch):
    expected = fitted.predict_proba(TEXTS)
    monkeypatch.setattr("concurrent.futures.thread._shutdown", True)
    assert_array_equal(fitted.predict_proba(TEXTS), expected)


def test_each_expected_name_is_listed_once():
    names = PromptClassifier(template=TEMPLATE).expected_names({"text": "Subject,Body", "label": -1})
    assert names == ["text", "Subject,Body", "Subject", "Body"]
