import numpy as np
import pytest
from conftest import LABELS, QUICK, TEMPLATE, TEXTS, write_csv
from numpy.testing import assert_allclose
from scipy.special import softmax

from jaxprompt import JaxpromptError, PromptClassifier
from jaxprompt import functional as F
from jaxprompt.methods.core.memory import LabelledRows
from jaxprompt.methods.kpt import KEPT, PRIOR, WEIGHTS
from jaxprompt.predictors.text_generator import Pairs
from jaxprompt.prompts.augmentation import wordnet_relatives
from jaxprompt.strategies.pada import domain_features

PLAIN = {"precision": "float32", "verbose": False}
LISTS = {"negative": ["red", "the", "way"], "positive": ["blue", "the", "it"]}


def test_the_formulas():
    members = np.repeat(np.eye(2), 2, axis=0)
    logits = F.kpt_logits(np.log([[0.4, 0.1, 0.3, 0.2]]), np.log([0.5, 0.1, 0.1, 0.3]), members)
    assert_allclose(logits, [[-1.810241, -1.352095]], atol=2e-6)
    assert_allclose(softmax(logits), [[0.387426, 0.612574]], atol=2e-6)
    targets = F.sharpened_targets([[0.8, 0.2], [0.6, 0.4], [0.3, 0.7]])
    assert_allclose(targets, [[0.924444, 0.075556], [0.632432, 0.367568], [0.123158, 0.876842]], atol=2e-6)


def test_relevance_against_the_plain_formula():
    logits, owners = np.random.default_rng(0).normal(size=(20, 5)), [0, 1, 2, 0, 2]
    cosines, power = np.corrcoef(logits.T)[:, :3], 10 / 1.01 + 1
    others = [
        np.mean(np.abs(np.delete(row, own)) ** power) ** (1 / power) for row, own in zip(cosines, owners, strict=True)
    ]
    assert_allclose(F.word_relevance(logits, owners, [0, 1, 2]), cosines[range(5), owners] / others, rtol=1e-3)


def test_kpt_with_no_labels_and_with_a_few(shallow, tmp_path):
    (path := tmp_path / "words.txt").write_text("red,on\nPositive, and\n")
    method = f"kpt:file={path},rare=0,relevance=0"
    model = PromptClassifier(shallow, TEMPLATE, LISTS, method=method, **PLAIN).fit(unlabeled=TEXTS)
    assert model.predictor_.task.words == (("red", "way", "on"), ("blue", "it", "and"))
    odds = np.log(model.predict_proba(TEXTS)) @ [1, -1]
    assert abs(odds.mean()) < 1e-4 < odds.std()
    model.save(tmp_path / "model")
    path.unlink()
    assert_allclose(
        PromptClassifier.load(tmp_path / "model").predict_proba(TEXTS), model.predict_proba(TEXTS), atol=1e-2
    )

    strict = PromptClassifier(shallow, TEMPLATE, LISTS, method="kpt:rare=0.999", **PLAIN).fit(unlabeled=TEXTS)
    assert np.asarray(strict.predictor_.trained_params[KEPT]).tolist() == [1, 0, 1, 0]
    tuned = PromptClassifier(**QUICK | {"model": shallow}, words=LISTS, method="kpt:rare=0,relevance=0")
    assert tuned.fit(TEXTS[:4], LABELS[:4], unlabeled=TEXTS).score(TEXTS[:4], LABELS[:4]) == 1
    assert_allclose(tuned.predictor_.trained_params[PRIOR], strict.predictor_.trained_params[PRIOR], atol=1e-5)
    assert np.ptp(tuned.predictor_.trained_params[WEIGHTS]) > 0


def test_kpt_tells_apart_names_that_start_alike(shallow):
    model = PromptClassifier(**QUICK | {"model": shallow, "steps": 1}, method="kpt")
    assert model.fit(TEXTS, ["the-way", "the-office"] * 4).predictor_.task.words == (("office",), ("way",))


def test_wordnet_relatives():
    try:
        assert {"athletics", "rowing"} <= set(wordnet_relatives("sports"))
    except JaxpromptError as error:
        pytest.skip(str(error))


def test_lotclass_learns_from_names(shallow, tmp_path):
    texts = [f"{text} {at}" for at in range(3) for text in TEXTS]
    options = QUICK | {"model": shallow, "words": {"negative": "red", "positive": "blue"}, "train_layers": "all"}
    model = PromptClassifier(**options, method="lotclass").fit(unlabeled=texts)
    assert len(model.history_.losses) == 30 + 3
    assert model.history_.losses[29] < 0.2
    model.save(tmp_path / "model")
    loaded = PromptClassifier.load(tmp_path / "model").set_params(precision="float32")
    assert_allclose(loaded.predict_proba(TEXTS), model.predict_proba(TEXTS), atol=1e-5)
    with pytest.raises(JaxpromptError, match="only 4 texts have a word for the class 'negative'"):
        PromptClassifier(**options, method="lotclass:matches=50").fit(unlabeled=TEXTS)


def test_a_domains_features():
    texts = ["the film was long", "the film ended", "the soup was hot", "the soup", "the hot soup"]
    features = domain_features(texts, ["films", "films", "food", "food", "food"])
    assert features["films"][0] == "film"
    assert features["food"][:2] == ["soup", "hot"]
    assert "soup" not in features["films"]


def test_pada_writes_a_prompt_and_needs_no_domain_to_predict(run, family, tmp_path):
    rows = zip(TEXTS, ["bad", "good"] * 4, ["box"] * 4 + ["way"] * 4, strict=True)
    path = write_csv(tmp_path / "a.csv", [["text", "label", "genre"], *rows])
    tuning = "--model", family("bart"), "--steps", 4, "--train-layers", 1, "--precision", "float32"
    assert (
        run("fit", path, "--out", tmp_path / "model", *tuning, "--method", "pada", "--columns", "domain=genre")[0] == 0
    )
    classifier = PromptClassifier.load(tmp_path / "model").set_params(**PLAIN)
    prompter, rows = classifier.predictor_, [{"text": text} for text in TEXTS[:4]]
    features = {"box": ["box", "red"], "way": ["way"]}
    inputs, targets = prompter.pairs(LabelledRows(rows, np.array([0, 1, 0, 1])), ["way"] * 4, features, writing=True)
    assert (inputs[0]["text"], targets[0], targets[4:]) == ("way - way: red red", "bad", ["way - way"])
    assert inputs[4]["text"].startswith("domain: ")

    (prompted,) = prompter._with_prompts(rows[:1], lambda count: None)
    alone = prompter.log_probs(Pairs([{"text": prompted}] * 2, ["bad", "good"]))[0, :, 0]
    assert_allclose(classifier.predict_proba(TEXTS[:1])[0], softmax(alone), atol=1e-4)
