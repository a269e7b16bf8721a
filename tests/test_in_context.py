"""In-context learning and calibration, on models that run here."""

import numpy as np
import pytest
from conftest import LABELS, TEMPLATE, TEXTS, TINY, WORDS
from numpy.testing import assert_allclose
from scipy.special import softmax

from jaxprompt import PromptClassifier, models, prompts
from jaxprompt.engine import prediction, shared_prefix
from jaxprompt.engine.network import Network
from jaxprompt.methods import InContext
from jaxprompt.methods.core.sentence_encoder import embed_sentences

COLOURS = ["red", "blue", "green", "red red", "blue blue", "green green"]


def fit(model, method, texts=COLOURS, **options):
    settings = {"template": TEMPLATE, "words": WORDS, "precision": "float32", "verbose": False} | options
    return PromptClassifier(model, method=method, **settings).fit(texts, LABELS[: len(texts)])


def shown(classifier, text):
    model = classifier.predictor_
    return model.tokenizer.decode(model.examples([{"text": text}])[0][0].ids)


def test_the_prompt(family):
    classifier = fit(family("gpt2"), "in-context:shots=1,negatives=1,instruction=Good, or bad?", ["red", "blue"])
    assert classifier.predictor_.trained_params == {}
    assert shown(classifier, "new") in [
        f"<s>Good, or bad?\n\nWrong example:\n{wrong} It was {word}.\n\n"
        f"Correct example:\n{right} It was {word}.\n\nnew It was"
        for wrong, right, word in (("red", "blue", "great"), ("blue", "red", "terrible"))
    ]


def test_one_draw_serves_every_row_and_is_even_over_the_classes():
    classifier = fit(TINY, "in-context")
    first, second = (shown(classifier, text).removesuffix(f"{text} It was<mask>.</s>") for text in ("new", "other"))
    assert first == second
    assert (first.count("great"), first.count("terrible")) == (2, 2)
    assert all(shown(classifier, text).count(" It was") == 5 for text in COLOURS)
    assert all(f"{text} It was" not in shown(classifier, text).rpartition("\n")[0] for text in COLOURS[3:])


@pytest.mark.parametrize("order", ["nearest-last", "nearest-first"])
def test_nearest_examples_in_order_and_the_farthest_dropped_whole(order):
    vectors = embed_sentences(TINY, None, ["red box", *COLOURS])
    cosines = vectors[1:] @ vectors[0] / np.linalg.norm(vectors[1:], axis=1)
    nearest = [COLOURS[at] for at in np.argsort(-cosines)[:3]]
    method = InContext(3, "nearest", order, encoder=TINY)

    def demonstrations(classifier):
        *parts, last = shown(classifier, "red box").removeprefix("<s>").split("\n\n")
        assert last == "red box It was<mask>.</s>"
        assert all(part.endswith((" great.", " terrible.")) for part in parts)
        return [part.partition(" It was")[0] for part in parts][:: -1 if order == "nearest-last" else 1]

    whole = fit(TINY, method)
    assert demonstrations(whole) == nearest
    length = len(whole.predictor_.examples([{"text": "red box"}])[0][0].ids)
    assert demonstrations(fit(TINY, method, max_length=length - 1)) == nearest[:2]


@pytest.mark.parametrize(("name", "method"), [("gpt2", "in-context"), ("llama", ["in-context", "prefix"])])
def test_a_shared_prefix_is_computed_once_and_changes_nothing(name, method, family, monkeypatch):
    words = {"negative": "not very good", "positive": "great"}
    classifier = fit(family(name), method, words=words, steps=1, max_length=100)
    model, texts, calls = classifier.predictor_, [*TEXTS[2:], "red " * 70], []
    monkeypatch.setattr(
        shared_prefix, "prediction_step", lambda *all: calls.append(1) or prediction.prediction_step(*all)
    )
    plain = prediction.predict(
        model.network, model.params(), model.examples([{"text": text} for text in texts]), Network.logits
    )
    assert_allclose(classifier.predict_proba(texts), softmax(plain, axis=1), atol=1e-5)
    assert_allclose(classifier.predict_proba(texts[:1]), softmax(plain[:1], axis=1), atol=1e-5)
    assert calls == [1]


@pytest.mark.parametrize("name", ["masked", "gpt2"])
def test_calibration_divides_by_the_mean_content_free_probabilities(name, family):
    model = TINY if name == "masked" else family(name)
    apply, params = models.load(model)
    logits = apply(params, prompts.encode(model, TEMPLATE, ["N/A", "", "[MASK]", "red", "blue box"]))[:, 0]
    raw = softmax(np.array(logits), axis=1)[:, prompts.word_ids(model, list(WORDS.values()))]
    expected = raw[3:] / raw[:3].mean(axis=0)
    found = PromptClassifier(model, TEMPLATE, WORDS, precision="float32", method="calibrate").predict_proba(
        ["red", "blue box"]
    )
    assert_allclose(found, expected / expected.sum(axis=1, keepdims=True), atol=1e-5)


def test_each_list_of_demonstrations_has_its_own_prior(family):
    plain, calibrated = (fit(family("gpt2"), ["in-context:shots=6", *more]) for more in ([], ["calibrate"]))
    # A stored row is not shown itself, so its prompt differs from a new row's.
    odds = [np.log(each.predict_proba(["new", "other", "red"])) @ [1, -1] for each in (plain, calibrated)]
    shifts = odds[1] - odds[0]
    assert shifts[0] == pytest.approx(shifts[1], abs=1e-4)
    assert abs(shifts[0] - shifts[2]) > 1e-3


def test_the_prior_is_that_of_the_demonstrations_that_fitted(family):
    long_text, options = "red " * 40, {"max_length": 48}
    zero_shot = PromptClassifier(family("gpt2"), TEMPLATE, WORDS, precision="float32", method="calibrate", **options)
    crowded_out = fit(family("gpt2"), ["in-context", "calibrate"], **options)
    assert "\n" in shown(crowded_out, "a")
    assert_allclose(crowded_out.predict_proba([long_text]), zero_shot.predict_proba([long_text]), atol=1e-5)


def test_the_command_line(run, train_csv, family, tmp_path):
    prompt = ["--model", family("gpt2"), "--words", "negative=terrible", "positive=great"]
    assert run("fit", train_csv, "--out", tmp_path / "model", *prompt, "--method", "in-context", "calibrate")[0] == 0
    assert run("predict", train_csv, "--model", tmp_path / "model")[1].count("prediction") == 8
    assert run("predict", train_csv, *prompt, "--calibrate")[1] != run("predict", train_csv, *prompt)[1]
