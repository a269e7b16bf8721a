"""The pure functions behind the methods, and the word-level edits."""

from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import expit
from test_functional import KEYS, VALUES, close

from jaxprompt import JaxpromptError
from jaxprompt import functional as F
from jaxprompt.methods import Demonstrations
from jaxprompt.prompts.augmentation import augment, clean, wordnet_synonyms


@pytest.mark.parametrize(
    ("standardise", "expected"),
    [(False, [[0.929131, -0.070869], [0.311230, 0.688770]]), (True, [[0.960886, -0.039114], [0.402215, 0.597785]])],
)
def test_neural_demonstration_values(standardise, expected):
    scores, found = F.knn_search_by_class([[2, 1]], KEYS, VALUES, 2, 2)
    close(F.neural_demonstrations(scores, KEYS[found], standardise=standardise)[0], expected)


@pytest.mark.parametrize("standardise", [False, True])
def test_neural_demonstrations_of_tied_lone_and_empty_classes(standardise):
    scores, neighbours = jnp.array([[[1, 1], [2, -jnp.inf], [-jnp.inf, -jnp.inf]]]), np.tile(np.eye(2), (1, 3, 1, 1))
    close(F.neural_demonstrations(scores, neighbours, standardise=standardise)[0], [[0.5, 0.5], [1, 0], [0, 0]])
    gradient = jax.grad(lambda x: F.neural_demonstrations(x, neighbours, standardise=standardise)[..., 0].sum())(scores)
    assert np.isfinite(gradient).all()


def test_knn_guided_loss():
    votes = jnp.log(jnp.array([[0.9, 0.1], [0.75, 0.25]]))
    close(F.knn_guided_loss([0.2, 1], votes, [0, 1], beta=0.5).mean(), 0.951842)
    close(F.knn_guided_loss([2.0], [[0, -np.inf]], [1], beta=0.5), [102])
    close(jax.grad(lambda votes: F.knn_guided_loss([0.2, 1], votes, [0, 1], beta=0.5).sum())(votes), np.zeros((2, 2)))


def test_warp_value():
    close(jax.nn.softmax(F.soft_verbalizer_logits([[1, 2]], [[1, 0], [0.5, 1]], [0, -1])), [[0.377541, 0.622459]])


def test_fluency_loss_is_binary_cross_entropy():
    logits = jnp.log(jnp.array([[[0.2, 0.8], [0.6, 0.4]]] * 2))
    close(F.fluency_loss(logits, [[0, 1], [0, -1]], [True, False]), [-np.log(0.2 * 0.4) / 2, -np.log(0.8)])
    assert np.isnan(F.fluency_loss(logits, [[0, 2], [0, 2]], [True, False])).all()


def test_the_lstm_matches_a_plain_loop():
    random = np.random.default_rng(0)

    def layer(outputs, inputs):
        return random.normal(size=(outputs, inputs)), random.normal(size=outputs)

    def run(inputs, weight, bias):
        state = cell = np.zeros(2)
        for x in inputs:
            i, f, g, o = np.split(weight @ np.append(x, state) + bias, 4)
            cell = expit(f) * cell + expit(i) * np.tanh(g)
            yield (state := expit(o) * np.tanh(cell))

    x = embeddings = random.normal(size=(3, 4))
    lstm, inner, outer = [(layer(8, 6), layer(8, 6)) for _ in range(2)], layer(4, 4), layer(4, 4)
    for forward, backward in lstm:
        x = np.hstack([list(run(x, *forward)), list(run(x[::-1], *backward))[::-1]])
    close(
        F.lstm_prompt(embeddings, lstm, inner, outer), np.maximum(x @ inner[0].T + inner[1], 0) @ outer[0].T + outer[1]
    )


def test_the_similarity_filter_keeps_lm_bffs_counts():
    kept = Demonstrations(similar_share=0.5).kept_per_class
    assert [kept(32, 2), kept(31, 2), kept(3, 2)] == [8, 7, 1]


def is_subsequence(part, whole):
    rest = iter(whole)
    return all(word in rest for word in part)


@settings(max_examples=50, deadline=None, derandomize=True)
@given(
    st.lists(st.sampled_from(["the", "film", "good", "not", "dull", "ride"]), min_size=1, max_size=30),
    st.integers(0, 99),
)
def test_word_edits(words, seed):
    def edited(edit, synonyms=lambda word: [f"x{word}", f"y{word}"], rate=0.1):
        return augment(" ".join(words), edit, rate, np.random.default_rng(seed), synonyms).split()

    count = max(1, len(words) // 10)
    assert Counter(edited("rs")) == Counter(words)
    assert edited("rd", rate=0.9)
    assert is_subsequence(edited("rd", rate=0.9), words)
    assert is_subsequence(words, edited("ri"))
    assert len(edited("ri")) == len(words) + count
    replaced = {old for old, new in zip(words, edited("sr"), strict=True) if old != new}
    assert len(replaced) == min(count, len(set(words) - {"the", "not"}))
    assert not replaced & {"the", "not", *edited("sr")}
    assert edited("sr", lambda word: []) == edited("ri", lambda word: []) == words
    assert edited("eda")


def test_cleaning():
    assert clean("It's a 5-star film!") == ["its", "a", "star", "film"]
    assert augment("5 / 5", "eda", 0.1, np.random.default_rng(0)) == "5 / 5"


def test_real_wordnet():
    try:
        synonyms = wordnet_synonyms("film")
    except JaxpromptError as error:
        pytest.skip(str(error))
    assert {"movie", "motion picture"} <= set(synonyms)
    assert "film" not in synonyms
    assert augment("the film", "sr", 0.1, np.random.default_rng(0)).removeprefix("the ") in synonyms
