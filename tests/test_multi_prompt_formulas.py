from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxprompt import functional as F

MEMBERS = np.log([[0.7, 0.2, 0.1], [0.6, 0.3, 0.1], [0.01, 0.59, 0.4]])
WEIGHTS = [0.5, 0.3, 0.2]
close = partial(assert_allclose, atol=5e-6, rtol=1e-5)


@pytest.fixture(autouse=True)
def _no_silent_broadcasting():
    with jax.numpy_rank_promotion("raise"):
        yield


def test_the_mixture():
    close(np.exp(F.mix_log_probs(MEMBERS)), [0.436667, 0.363333, 0.2])
    close(np.exp(F.mix_log_probs(MEMBERS, WEIGHTS)), [0.532, 0.308, 0.16])
    close(np.exp(F.mix_log_probs(np.log([[0.6, 0.3, 0.1], [0.1, 0.5, 0.4]]))), [0.35, 0.4, 0.25])
    assert np.isnan(F.mix_log_probs(MEMBERS, [1, -1, 1])).all()


@pytest.mark.parametrize(
    ("form", "loss", "gradient"),
    [("mixture", 1.012435, [0.149847, 0.058104, -0.207951]), ("log-linear", 0.680481, [0.165583, 0.086082, -0.251665])],
)
def test_learned_weights(form, loss, gradient):
    padded, options = np.stack([MEMBERS, MEMBERS * np.nan], axis=1), {"form": form, "where": [True, False]}
    found = jax.value_and_grad(F.ensemble_loss)(jnp.zeros(3), padded, [1, -1], **options)
    close(found[0], loss)
    close(found[1], gradient)
    weights = F.learn_weights(padded, [1, -1], **options)
    assert F.ensemble_loss(np.log(weights), padded, [1, -1], **options) < -np.log(0.59) + 0.02


def test_one_step_of_em():
    shares = F.input_weights(np.ones(3) / 3, np.log([[0.2, 0.3, 0.59], [0.7, 0.6, 0.01]]).T)
    close(shares.mean(axis=1), [0.358919, 0.366622, 0.274459])


def test_weights_that_depend_on_the_input():
    weights = F.input_weights(WEIGHTS, np.log([[0.01], [0.02], [0.07]]))
    close(weights.ravel(), [0.2, 0.24, 0.56])
    close(np.exp(F.mix_log_probs(MEMBERS[:, None], weights)), [[0.2896, 0.4424, 0.268]])


def test_votes_and_their_ties():
    members = np.log([[0.51, 0.49], [0.51, 0.49], [0.01, 0.99]])
    close(np.exp(F.mix_log_probs(members)), [0.343333, 0.656667])
    assert [F.vote_log_probs(own).argmax() for own in (members, members[1:])] == [0, 1]
    close(np.exp(F.vote_log_probs(members)).sum(), 1)


def test_weights_from_accuracies():
    close(F.top_k_weights([0.2, 0.9, 0.2], 2), [0.5, 0.5, 0])
    close(F.top_k_weights([0.2, 0.9], 5), [0.5, 0.5])
    close(F.accuracy_weights([0, 0]), [0.5, 0.5])


def test_distillation():
    teachers = F.average_log_probs([[[2, 0]], [[0, 1]]], F.accuracy_weights([0.75, 0.5]))
    close(jax.nn.softmax(teachers / 2), [[0.598688, 0.401312]])
    close(F.distillation_loss([[0, 0.5]], teachers), [0.208285])


def test_rescoring_and_bartscore():
    def scores(probabilities):
        return F.token_log_probs(np.log([[own, 1 - own] for own in probabilities]), [0] * len(probabilities))

    each = [scores(own).mean() for own in ([0.5, 0.25, 0.8], [0.4, 0.5, 0.5, 0.9])]
    close([*each, np.mean(each)], [-0.767528, -0.601986, -0.684757])
    close(np.exp(F.average_log_probs([[-1, -2.5], [-5, -2.5]])), [0.377541, 0.622459])


def test_a_template_is_decoded_from_its_examples_mean_logits():
    close(F.average_log_probs([[2, 0, 0], [0, 1, 0]]), [-0.680270, -1.180270, -1.680270])


def test_the_two_entropies_disagree():
    first, second = np.log(
        [[[0.9, 0.1], [0.2, 0.8], [0.7, 0.3], [0.1, 0.9]], [[0.6, 0.4], [0.55, 0.45], [0.7, 0.3], [0.45, 0.55]]]
    )
    close([F.global_entropy(first), F.local_entropy(first)], [0.693147, 0.440358])
    close([F.global_entropy(second), F.local_entropy(second)], [0.562335, 0.665038])


def test_autoprompts_candidates():
    close(F.hotflip_scores([[1, 0], [0, 1], [-1, 1], [1, -2]], [0.5, -1]), [-0.5, 1, 1.5, -2.5])


@pytest.mark.parametrize(
    "loss",
    [
        lambda x, keep: F.distillation_loss(x, x[:, ::-1], where=keep),
        lambda x, keep: F.local_entropy(x, where=keep),
        lambda x, keep: F.word_set_loss(x, jnp.array([[0, -1], [-1, -1]]), where=keep),
        lambda x, keep: F.token_log_probs(x, jnp.where(keep, 1, -1)),
    ],
)
def test_padded_rows_get_no_gradient_under_transforms(loss):
    gradient = jax.jit(jax.vmap(jax.grad(lambda x: loss(x, jnp.array([True, False])).sum())))
    (found,) = gradient(jnp.array([[[0, 1], [jnp.nan, jnp.inf]]]))
    assert np.isfinite(found).all()
    assert found[0].any()
    assert not found[1].any()
