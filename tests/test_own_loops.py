"""The model as a Flax module, and a classifier as a pure function."""

import jax
import numpy as np
import optax
import pytest
from conftest import LABELS, QUICK, TEMPLATE, TEXTS, TINY, WORDS
from flax import nnx
from numpy.testing import assert_allclose
from scipy.special import softmax

from jaxprompt import JaxpromptError, PromptClassifier, models, prompts
from jaxprompt.functional import verbalizer_loss

PLAIN = {"precision": "float32", "verbose": False}
LONG_WORDS = {"negative": ["terrible", "not good at all"], "positive": ["so very good"]}


@pytest.mark.parametrize("max_length", [None, 24])
@pytest.mark.parametrize("name", ["roberta", "modernbert", "gpt2", "llama", "t5", "bart"])
def test_every_family_scores_pairs_and_long_words_as_the_classifier_does(family, name, max_length):
    model, template = TINY if name == "roberta" else family(name), "{text} and {text_pair} It was {mask}"
    pairs = list(zip(TEXTS[:4], TEXTS[4:], strict=True))
    verbalizer = prompts.make_verbalizer(model, template, list(LONG_WORDS.values()))
    inputs = prompts.encode(model, template, pairs, max_length=max_length, verbalizer=verbalizer)
    logits = verbalizer.class_logits(nnx.jit(lambda net: net(inputs))(models.load_transformer(model)))
    expected = PromptClassifier(model, template, LONG_WORDS, max_length, **PLAIN).predict_proba(pairs)
    assert_allclose(softmax(logits, axis=1), expected, atol=1e-4)
    if max_length:
        other = prompts.encode(model, template, [("a " * 99, "b")] * 4, max_length=max_length, verbalizer=verbalizer)
        assert jax.tree.map(np.shape, other) == jax.tree.map(np.shape, inputs)


def test_a_model_with_no_head_gives_hidden_states(family):
    transformer = models.load_transformer(family("deberta"), lm_head=False)
    assert transformer(prompts.encode(family("deberta"), "{text}", TEXTS), hidden=True).shape[:2] == (len(TEXTS), 1)


def test_a_transformer_trained_with_nnx_is_saved_as_a_classifier(shallow, tmp_path):
    transformer, inputs = models.load_transformer(shallow), prompts.encode(shallow, TEMPLATE, TEXTS)
    word_ids, labels = prompts.word_ids(shallow, list(WORDS.values())), np.arange(len(TEXTS)) % 2
    optimizer = nnx.Optimizer(transformer, optax.adam(1e-2), wrt=nnx.Param)

    @nnx.jit
    def step(transformer, optimizer):
        loss = lambda net: verbalizer_loss(net(inputs, word_ids=word_ids)[:, 0], None, labels).mean()  # noqa: E731
        optimizer.update(transformer, nnx.grad(loss)(transformer))

    for _ in range(30):
        step(transformer, optimizer)
    graph, state = nnx.split(transformer)
    by_device = jax.tree.map(lambda array: array.reshape(2, -1, array.shape[1]), inputs)
    logits = jax.pmap(lambda state, rows: nnx.merge(graph, state)(rows, word_ids=word_ids), in_axes=(None, 0))(
        state, by_device
    )
    PromptClassifier(shallow, TEMPLATE, WORDS, **PLAIN).with_params(transformer).save(tmp_path / "model")
    loaded = PromptClassifier.load(tmp_path / "model")
    assert loaded.predict(TEXTS).tolist() == LABELS
    assert_allclose(loaded.predict_proba(TEXTS), softmax(np.asarray(logits).reshape(-1, 2), axis=1), atol=1e-4)


@pytest.mark.parametrize("method", ["cloze", "finetune", "soft-prompt", "retrieval:neural=true", "kpt", "auto"])
def test_a_classifier_is_a_pure_function_that_can_be_trained_further(method, shallow, tiny_defaults, tmp_path):
    options = PLAIN if method == "auto" else QUICK | {"model": shallow, "steps": 3, "train_layers": "all"}
    fitted = PromptClassifier(words=WORDS, method=method, **options).fit(TEXTS, LABELS)
    (apply, params), inputs, before = fitted.as_function(), fitted.encode(TEXTS), fitted.predict_proba(TEXTS)
    assert_allclose(softmax(jax.jit(apply)(params, inputs), axis=1), before, atol=1e-4)

    gradients = jax.jit(jax.grad(lambda params: jax.nn.log_softmax(apply(params, inputs))[:, 0].mean()))(params)
    params = jax.tree.map(lambda array, gradient: array + 1e-3 * np.sign(gradient), params, gradients)
    fitted.with_params(params).save(tmp_path / "model")
    loaded = PromptClassifier.load(tmp_path / "model")
    assert loaded.predict_proba(TEXTS)[:, 0].mean() > before[:, 0].mean()
    if "retrieval" not in method:  # its keys are computed again
        assert_allclose(loaded.predict_proba(TEXTS), softmax(apply(params, inputs), axis=1), atol=1e-4)
    assert_allclose(fitted.predict_proba(TEXTS), before)


def test_what_cannot_be_a_function_or_a_parameter_is_refused(fitted):
    with pytest.raises(JaxpromptError, match="computed outside the model"):
        PromptClassifier(TINY, words=WORDS, method="calibrate").as_function()
    with pytest.raises(JaxpromptError, match="use the method 'pet'"):
        PromptClassifier(TINY, [TEMPLATE] * 2, WORDS).as_function()
    with pytest.raises(JaxpromptError, match=r"no parameter 'mlm\.bias' of shape \(3,\)"):
        fitted.with_params({"mlm.bias": np.zeros(3)})
    with pytest.raises(JaxpromptError, match="not finite"):
        fitted.with_params({"mlm.bias": fitted.as_function()[1]["mlm.bias"] * np.nan})
