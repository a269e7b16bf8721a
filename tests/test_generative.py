"""The generative families and DeBERTa beside PyTorch, and the methods that run on them."""

import json
from functools import partial

import numpy as np
import pytest
from conftest import FIXTURES, LABELS, QUICK, TEXTS, WORDS
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax

from jaxprompt import JaxpromptError, PromptClassifier
from jaxprompt.engine.network import Network
from jaxprompt.engine.training.recipe import Shortcuts
from jaxprompt.strategies import training

REFERENCES = json.loads((FIXTURES / "families/references.json").read_text())
GENERATIVE = ["gpt2", "llama", "t5", "bart"]
LONG_WORDS = {"negative": "not very good", "positive": "great"}


def assert_matches_pytorch(model, expected, tolerance):
    rows = [{"text": text} for text in REFERENCES["texts"]]
    for ending, scores in expected.items():
        words = dict(enumerate(REFERENCES["words"]))
        classifier = PromptClassifier(model, "{text} It was {mask}" + ending, words, precision="float32")
        prompt_model = classifier._predictor(["text"])
        assert_allclose(prompt_model.logits(rows), scores, atol=tolerance)
        if prompt_model.source.config.kind == "causal":  # it never sees the ending
            break


@pytest.mark.parametrize("name", GENERATIVE)
def test_answers_of_several_tokens_match_pytorch(name, family):
    assert_matches_pytorch(family(name), REFERENCES[name], 1e-4)


@pytest.mark.real
@pytest.mark.parametrize(
    "name",
    [name if "flan" in name else pytest.param(name, marks=pytest.mark.thorough) for name in REFERENCES if "/" in name],
)
def test_real_models_match_pytorch(name):
    assert_matches_pytorch(name, REFERENCES[name], 1e-3)


@pytest.mark.parametrize("name", ["deberta", "deberta-v3"])
def test_deberta_matches_pytorch(name, family):
    classifier = PromptClassifier(**QUICK | {"model": family(name), "steps": 1}, method="finetune", train_layers=0)
    model = classifier.fit(TEXTS, LABELS).predictor_
    hidden = model.run(model.examples([{"text": text} for text in REFERENCES["texts"]]), Network.hidden)
    assert_allclose(hidden[:, 0], REFERENCES[name], atol=1e-4)
    with pytest.raises(JaxpromptError, match="'finetune'"):
        PromptClassifier(family(name), words=WORDS).predict(["a"])


@pytest.mark.parametrize(
    ("name", "method", "layers"),
    [
        ("gpt2", "soft-prompt", 0),
        ("llama", "prefix", 0),
        ("t5", "prefix", 0),
        ("bart", "soft-prompt", 0),
        ("llama", "cloze", 1),
    ],
)
def test_training_lowers_the_loss_and_survives_saving(name, method, layers, family, tmp_path):
    options = {
        "model": family(name),
        "learning_rate": 1e-3 if method == "prefix" else 3e-2,
        "train_layers": layers,
        "steps": 40,
    }
    classifier = PromptClassifier(**QUICK | options, method=method, words=LONG_WORDS).fit(TEXTS, LABELS)
    assert np.mean(classifier.history_.losses[-5:]) < np.mean(classifier.history_.losses[:5])
    classifier.save(tmp_path / "model")
    assert_array_equal(PromptClassifier.load(tmp_path / "model").predict_proba(TEXTS), classifier.predict_proba(TEXTS))


@pytest.mark.parametrize(("name", "layers"), [("t5", 2), ("gpt2", 1)])
def test_shortcuts_leave_the_result_unchanged(name, layers, family, monkeypatch):
    options = QUICK | {"model": family(name), "steps": 5, "train_layers": layers, "words": LONG_WORDS}
    fast = PromptClassifier(**options).fit(TEXTS, LABELS)
    monkeypatch.setattr(training, "plan_layout", partial(training.plan_layout, allowed=Shortcuts(False, False, False)))
    plain = PromptClassifier(**options).fit(TEXTS, LABELS)
    assert_allclose(fast.history_.losses, plain.history_.losses, atol=1e-4)


def test_one_token_words_and_an_empty_prompt(family):
    one, longer = (
        PromptClassifier(family("gpt2"), "{text}{mask}", words, precision="float32")
        for words in (WORDS, WORDS | {"z": "not good"})
    )
    assert_allclose(
        one.predict_proba(["", "red"]), softmax(np.log(longer.predict_proba(["", "red"])[:, :2]), 1), atol=1e-5
    )
    assert longer.inspect(["red"])[0]["prompt"] == "<s>red"


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("gpt2", {"template": "{mask}: {text}"}, "after every field"),
        ("t5", {"template": "{mask} {text} {mask}"}, "one answer"),
        ("llama", {"method": "supcon"}, "needs a masked language model"),
    ],
)
def test_mistakes(name, options, message, family):
    with pytest.raises(JaxpromptError, match=message):
        PromptClassifier(family(name), words=WORDS, **options).fit(TEXTS, LABELS)
