"""Functions that combine the predictions of several prompts, which are the members of an ensemble."""

from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxprompt.functional._numerics import as_float, row_mask, safe_log
from jaxprompt.functional.verbalizing import verbalizer_loss

# The log of float32's smallest normal number: a probability of zero from one member must not rule out a class.
_LOG_PROB_FLOOR = -87.0
_RATE, _MOST_PASSES, _PATIENCE, _LEAST_GAIN = 0.1, 500, 10, 1e-3

Form = Literal["log-linear", "mixture"]


def average_log_probs(log_probs: ArrayLike, weights: ArrayLike | None = None) -> Array:
    """Return the log-linear ensemble: the weighted mean of the members' log-probabilities, renormalised.

    Args:
        log_probs: `[K, ..., C]` log-probabilities from K members. Logits give the same result. Minus infinity counts as
            a log-probability of -87, or lower if another class is about that unlikely.
        weights: `[K]` member weights, or `[K, ...]` to weight each input separately. They are scaled to sum to 1, and
            are uniform by default. Negative or all-zero weights give NaN.

    Returns:
        `[..., C]` log-probabilities.

    >>> print(jnp.exp(average_log_probs([[4, 0], [0, 1.5], [0, 1.5]])).round(2))
    [0.58 0.42]
    """
    floored, shares = _members(log_probs, weights)
    return jax.nn.log_softmax(jnp.sum(shares * floored, axis=0))


def mix_log_probs(log_probs: ArrayLike, weights: ArrayLike | None = None) -> Array:
    """Return the mixture ensemble: the weighted mean of the members' probabilities.

    Args:
        log_probs: `[K, ..., C]` log-probabilities or logits from K members.
        weights: `[K]` or `[K, ...]` member weights, as in `average_log_probs`. They are uniform by default.

    Returns:
        `[..., C]` log-probabilities.

    >>> print(jnp.exp(mix_log_probs(jnp.log(jnp.array([[0.9, 0.1], [0.6, 0.4]])))).round(2))
    [0.75 0.25]
    """
    floored, shares = _members(log_probs, weights)
    return jax.nn.logsumexp(jax.nn.log_softmax(floored) + safe_log(shares), axis=0)


FORMS = {"log-linear": average_log_probs, "mixture": mix_log_probs}


def vote_log_probs(log_probs: ArrayLike) -> Array:
    """Combine the members' predictions by majority vote.

    To break ties, the members' mean probabilities count as one more vote that is split among the classes. This extra
    vote never overturns a lead.

    Args:
        log_probs: `[K, ..., C]` log-probabilities or logits from K members.

    Returns:
        `[..., C]` logarithms of each class's share of the votes.

    >>> print(vote_log_probs(jnp.log(jnp.array([[0.51, 0.49], [0.51, 0.49], [0.01, 0.99]]))).argmax())
    0
    """
    floored, _ = _members(log_probs, None)
    votes = jax.nn.one_hot(floored.argmax(axis=-1), floored.shape[-1], dtype=floored.dtype).sum(axis=0)
    return safe_log((votes + jnp.exp(mix_log_probs(floored))) / (len(floored) + 1))


def top_k_weights(scores: ArrayLike, k: ArrayLike) -> Array:
    """Give equal weight to the `k` members with the highest scores, and zero to the rest (Jiang et al. 2020).

    Args:
        scores: `[K]` member scores, such as accuracies. Ties go to the earlier member.
        k: the number of members to keep.

    Returns:
        `[K]` weights that sum to 1.

    >>> print(top_k_weights([0.5, 0.9, 0.5], 2))
    [0.5 0.5 0. ]
    """
    kept = (jnp.argsort(jnp.argsort(-as_float(scores))) < k).astype(jnp.float32)
    return kept / kept.sum()


def accuracy_weights(accuracies: ArrayLike) -> Array:
    """Weight each member in proportion to its accuracy, as PET does (Schick and Schütze 2021).

    Args:
        accuracies: `[K]` member accuracies.

    Returns:
        `[K]` weights that sum to 1. They are uniform if every accuracy is 0.

    >>> print(accuracy_weights([0.75, 0.25]))
    [0.75 0.25]
    """
    accuracies = as_float(accuracies)
    usable = jnp.where(accuracies.any(), accuracies, 1.0)
    return usable / usable.sum()


def input_weights(weights: ArrayLike, log_likelihoods: ArrayLike, *, temperature: ArrayLike = 1.0) -> Array:
    """Reweight the prompts for each input, favouring those under which the input is likely (Qin and Eisner 2021).

    Args:
        weights: `[K]` prior weights of the prompts.
        log_likelihoods: `[K, N]` log-likelihoods of each input's tokens under each prompt. If you pass the gold labels'
            log-probabilities instead, the result is EM's responsibilities, whose mean over the inputs is the next
            `weights`.
        temperature: the number that divides the log-likelihoods.

    Returns:
        `[K, N]` weights that sum to 1 for each input.

    >>> print(input_weights([0.5, 0.5], jnp.log(jnp.array([[0.01], [0.03]]))).ravel().round(2))
    [0.25 0.75]
    """
    weights, log_likelihoods = as_float(weights), as_float(log_likelihoods)
    if log_likelihoods.ndim != 2 or weights.shape != log_likelihoods.shape[:1]:
        raise ValueError(
            f"Expected weights [K] and likelihoods [K, N], got {weights.shape} and {log_likelihoods.shape}."
        )
    return jax.nn.softmax(safe_log(weights)[:, None] + log_likelihoods / temperature, axis=0)


def ensemble_loss(
    weight_logits: ArrayLike,
    log_probs: ArrayLike,
    labels: ArrayLike,
    *,
    form: Form = "log-linear",
    where: ArrayLike | None = None,
) -> Array:
    """Return the mean cross-entropy of an ensemble whose weights are `softmax(weight_logits)`.

    Args:
        weight_logits: `[K]` logits of the member weights.
        log_probs: `[K, N, C]` log-probabilities from K members for N examples.
        labels: `[N]` class indices.
        form: "log-linear" to combine the members with `average_log_probs`, or "mixture" for `mix_log_probs`.
        where: a `[N]` boolean mask. Examples marked False are left out.

    Returns:
        The scalar mean loss.

    >>> print(f"{ensemble_loss([0, 0], jnp.log(jnp.array([[[0.9, 0.1]], [[0.1, 0.9]]])), [1]):.4f}")
    0.6931
    """
    log_probs, labels = as_float(log_probs), jnp.asarray(labels)
    keep = row_mask(where, len(labels))
    combined = FORMS[form](jnp.where(keep[None, :, None], log_probs, 0.0), jax.nn.softmax(as_float(weight_logits)))
    return verbalizer_loss(combined, None, labels, where=keep).sum() / jnp.maximum(keep.sum(), 1)


def learn_weights(
    log_probs: ArrayLike, labels: ArrayLike, *, form: Form = "log-linear", where: ArrayLike | None = None
) -> Array:
    """Learn the member weights that minimise `ensemble_loss` (Jiang et al. 2020).

    Full-batch Adam starts from equal weights, with a learning rate of 0.1. It stops after 500 steps, or after 10 steps
    in a row that do not improve the best loss by 0.001.

    Args:
        log_probs: `[K, N, C]` log-probabilities from K members for N examples.
        labels: `[N]` class indices.
        form: "log-linear" or "mixture", as in `ensemble_loss`.
        where: a `[N]` boolean mask. Examples marked False are left out.

    Returns:
        `[K]` weights that sum to 1. No gradient flows through them.

    >>> print(learn_weights(jnp.log(jnp.array([[[0.9, 0.1]], [[0.1, 0.9]]])), [1]).round(1))
    [0. 1.]
    """
    import optax

    log_probs, adam = lax.stop_gradient(as_float(log_probs)), optax.adam(_RATE)

    def take_pass(state: tuple) -> tuple:
        logits, moments, best, waited, done = state
        loss, gradient = jax.value_and_grad(ensemble_loss)(logits, log_probs, labels, form=form, where=where)
        update, moments = adam.update(gradient, moments)
        gained = loss < best - _LEAST_GAIN
        return logits + update, moments, jnp.where(gained, loss, best), jnp.where(gained, 0, waited + 1), done + 1

    # Computing the initial logits from the inputs makes them NaN if a label is out of range.
    # Under `shard_map`, it also makes them vary over the same axes as the inputs.
    zeros = jnp.zeros(len(log_probs), log_probs.dtype)
    start = zeros * ensemble_loss(zeros, log_probs, labels, form=form, where=where)
    state = take_pass((start, adam.init(start), jnp.array(jnp.inf, start.dtype), 0, 0))
    return jax.nn.softmax(
        lax.while_loop(lambda state: (state[3] < _PATIENCE) & (state[4] < _MOST_PASSES), take_pass, state)[0]
    )


def distillation_loss(
    logits: ArrayLike, teacher_logits: ArrayLike, *, temperature: ArrayLike = 2.0, where: ArrayLike | None = None
) -> Array:
    """Return the distillation loss, `temperature**2 * KL(teacher || student)`, for each example.

    Args:
        logits: `[B, C]` student logits.
        teacher_logits: `[B, C]` teacher logits.
        temperature: the number that divides both sets of logits before the softmax.
        where: a `[B]` boolean mask. A row marked False has zero loss and zero gradient.

    Returns:
        `[B]` losses.

    >>> print(f"{distillation_loss([[0, 0.5]], [[1.2, 0.4]])[0]:.4f}")
    0.2083
    """
    logits, teacher_logits = as_float(logits), as_float(teacher_logits)
    if logits.ndim != 2 or logits.shape != teacher_logits.shape:
        raise ValueError(f"Expected two arrays [B, C], got {logits.shape} and {teacher_logits.shape}.")
    keep = row_mask(where, len(logits))[:, None]
    student, target = (
        jax.nn.log_softmax(jnp.where(keep, _floored(side), 0.0) / temperature) for side in (logits, teacher_logits)
    )
    return temperature**2 * jnp.sum(jnp.exp(target) * (target - student), axis=1)


def _floored(log_probs: Array) -> Array:
    """Replace minus infinity with a finite logit whose probability is negligible and below every other class's."""
    impossible = jnp.isneginf(log_probs)
    total = jax.nn.logsumexp(lax.stop_gradient(log_probs), axis=-1, keepdims=True)
    lowest = jnp.min(lax.stop_gradient(log_probs), axis=-1, keepdims=True, where=~impossible, initial=jnp.inf)
    floor = jnp.minimum(total + _LOG_PROB_FLOOR, lowest - 20)
    return jnp.where(impossible, jnp.where(jnp.isfinite(floor), floor, 0.0), log_probs)


def _members(log_probs: ArrayLike, weights: ArrayLike | None) -> tuple[Array, Array]:
    """Return finite log-probabilities, and normalised member weights that broadcast against them."""
    log_probs = as_float(log_probs)
    if log_probs.ndim < 2:
        raise ValueError(f"Expected log_probs [K, ..., C], got {log_probs.shape}.")
    weights = jnp.ones(len(log_probs), log_probs.dtype) if weights is None else as_float(weights)
    if weights.shape not in (log_probs.shape[:1], log_probs.shape[:-1]):
        raise ValueError(f"Expected one weight per member of {log_probs.shape}, got {weights.shape}.")
    shares = jnp.where(weights < 0, jnp.nan, weights / weights.sum(axis=0, keepdims=True))
    return _floored(log_probs), jnp.expand_dims(shares, tuple(range(shares.ndim, log_probs.ndim)))
