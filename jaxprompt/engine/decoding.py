"""The compiled decoding loop, with a KV cache, for greedy search, sampling and beam search.

A "problem" is one text to generate, from one prompt or from an ensemble of prompts. Its hypotheses share each prompt's
KV cache. Their tokens are appended to the cache side by side and never reordered, and an attention mask lets each
hypothesis see only its ancestors' tokens.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxprompt.engine import hardware
from jaxprompt.engine.compilation import engine_settings, releasable
from jaxprompt.engine.network import Network
from jaxprompt.engine.prediction import Progress, no_progress
from jaxprompt.functional.ensembling import FORMS, Form
from jaxprompt.models import Params, Tokens
from jaxprompt.models.blocks import KVCache
from jaxprompt.models.config import TRUNK
from jaxprompt.prompts.encoding import Example
from jaxprompt.prompts.packing import Batch, Shape, bucket, pack

_NEVER = -1e30


@dataclass(frozen=True)
class Decoding:
    """The settings for generating text."""

    most_tokens: int
    width: int = 1
    """The number of beams, or the number of independent samples if `temperature` is not 0."""
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    length_penalty: float = 1.0
    """Beams are ranked by `log_probability / length**length_penalty`."""
    no_repeat: int = 0
    """The size of the n-grams that may not be generated twice. With 0, any repeat is allowed."""
    form: Form = "mixture"
    """The way in which the next-token predictions of several prompts are combined."""


class Vocabulary(NamedTuple):
    """Boolean masks over the vocabulary that control decoding."""

    ends: np.ndarray
    """A `[V]` mask of the tokens that end a text."""
    banned: np.ndarray
    """A `[V]` mask of the tokens that are never generated."""


def new_vocabulary(network: Network, ends: Iterable[int], banned: Iterable[int] = ()) -> Vocabulary:
    """Build the vocabulary masks from the ids of the end tokens and the banned tokens."""
    tokens = np.arange(network.config.vocabulary)
    return Vocabulary(np.isin(tokens, list(ends)), np.isin(tokens, list(banned)))


class Written(NamedTuple):
    """One generated sequence and its log-probability."""

    tokens: list[int]
    """The generated token ids, including the end token if one was generated."""
    log_probability: float


class _Hypotheses(NamedTuple):
    """The state of W hypotheses for each of P problems. Arrays have shape `[P, W]` unless stated otherwise."""

    tokens: Array
    """The `[P, W, T]` token ids, where T is the maximum length."""
    lanes: Array
    """The `[P, W, T]` index, from 0 to W - 1, of the cache slot that holds each token at its step."""
    scores: Array
    lengths: Array
    ended: Array


@engine_settings()
def decode(
    network: Network,
    params: Params,
    problems: Sequence[Example],
    decoding: Decoding,
    vocabulary: Vocabulary,
    seeds: Sequence[int] | None = None,
    progress: Progress = no_progress,
) -> list[list[Written]]:
    """Generate and return the hypotheses of each problem, with the best beam first.

    The random numbers used to sample a problem depend only on its seed.
    """
    found: list[list[Written]] = [[] for _ in problems]
    all_seeds = np.array(seeds or [0] * len(problems), np.uint32)
    for chosen, batch in _batches(network, problems, decoding):
        batch_seeds = all_seeds[batch.indices[:: len(problems[0])]]
        result = jax.device_get(_decode(network, decoding, params, batch, vocabulary, batch_seeds))
        for at, tokens, scores, lengths in zip(chosen, *result, strict=False):
            found[at] = [
                Written(token_ids[:length].tolist(), float(score))
                for token_ids, score, length in zip(tokens, scores, lengths, strict=True)
                if not score < _NEVER / 2
            ]
        progress(len(chosen))
    return found


def _batches(network: Network, problems: Sequence[Example], decoding: Decoding) -> Iterator[tuple[list[int], Batch]]:
    """Yield batches of problems of similar length, with the problems' indices.

    Each row holds one prompt. All batches have the same number of rows, so that few shapes are compiled.
    """
    config, prompts = network.config, len(problems[0])
    lengths = [max(len(prompt.ids) for prompt in problem) for problem in problems]
    order = sorted(range(len(problems)), key=lengths.__getitem__)
    per_token = 8 * (config.depth - config.encoder_depth) * config.key_width
    per_row = (
        per_token * (max(lengths) + decoding.width * decoding.most_tokens) + 8 * decoding.width * config.vocabulary
    )
    rows = min(hardware.texts_written_at_once() // decoding.width, hardware.decoding_bytes() // per_row)
    most = max(1, rows * network.placement.size // prompts)
    size = network.placement.whole_rows(bucket(-(-len(order) // -(-len(order) // most)), 4))
    output_positions = bucket(max(len(prompt.computed) for problem in problems for prompt in problem), 1)
    for start in range(0, len(order), size):
        chosen = order[start : start + size]
        padded = [*chosen, *chosen[:1] * (size - len(chosen))]
        length = max(16, bucket(lengths[chosen[-1]], 4 if hardware.on_cpu() else 1))
        examples = [(prompt,) for at in padded for prompt in problems[at]]
        shape = Shape(len(examples), length, output_positions, len(examples))
        yield chosen, pack(examples, np.repeat(padded, prompts).tolist(), range(len(examples)), shape)


@releasable
@partial(jax.jit, static_argnames=("network", "decoding"))
def _decode(
    network: Network, decoding: Decoding, params: Params, batch: Batch, vocabulary: Vocabulary, seeds: Array
) -> tuple[Array, Array, Array]:
    tokens, width, steps = batch.tokens, decoding.width, decoding.most_tokens
    transformer, rows, problems = network.transformer(network.derived(params)), len(tokens.ids), len(seeds)
    last, caches, prompt_visible, encoded, next_position = network.begin(params, batch, steps * width)

    def by_row(x: Array) -> Array:
        return jnp.repeat(x, rows // problems, axis=0)

    def advance(hidden: Array, so_far: _Hypotheses, step: Array) -> _Hypotheses:
        logits = transformer.word_logits(hidden, None, network.precision).reshape(problems, rows // problems, width, -1)
        combined = logits[:, 0] if rows == problems else FORMS[decoding.form](logits.swapaxes(0, 1))
        return _extend(so_far, jax.nn.log_softmax(combined), step, decoding, vocabulary, seeds)

    def take_step(state: tuple[Array, _Hypotheses, list[KVCache]]) -> tuple[Array, _Hypotheses, list[KVCache]]:
        step, so_far, caches = state
        ancestors = (so_far.lanes[..., None] == jnp.arange(width)) & (jnp.arange(steps) <= step)[:, None]
        before = jnp.repeat(prompt_visible[:, None], width, axis=1)
        visible = jnp.concatenate([before, by_row(ancestors.reshape(problems, width, -1))], axis=2)
        ids = by_row(so_far.tokens[..., step])
        new = Tokens(ids, jnp.full_like(ids, TRUNK), jnp.zeros_like(ids) + next_position + step, ids, ids)
        write_index = prompt_visible.shape[1] + step * width
        hidden, caches = transformer.step(new, caches, write_index, visible, encoded, network.precision)
        return step + 1, advance(hidden, so_far, step + 1), caches

    # All beams start out identical, so only the first is extended at the first step.
    scores = jnp.zeros((problems, width)).at[:, 1:].set(0.0 if decoding.temperature else _NEVER)
    empty = jnp.zeros((problems, width, steps), jnp.int32)
    start = _Hypotheses(empty, empty, scores, empty[..., 0], jnp.zeros((problems, width), bool))
    first = advance(jnp.repeat(last, width, axis=1), start, jnp.int32(0))
    _, result, _ = lax.while_loop(
        lambda state: (state[0] + 1 < steps) & ~state[1].ended.all(), take_step, (jnp.int32(0), first, caches)
    )
    return jax.tree.map(network.placement.everywhere, (result.tokens, result.scores, result.lengths))


def _extend(
    so_far: _Hypotheses, log_probs: Array, step: Array, decoding: Decoding, vocabulary: Vocabulary, seeds: Array
) -> _Hypotheses:
    """Add a token to each hypothesis, given `[P, W, V]` log-probabilities.

    A finished hypothesis stays among the candidates with its score and length unchanged.
    """
    width, lanes = decoding.width, jnp.arange(decoding.width)
    log_probs = jnp.where(vocabulary.banned, _NEVER, log_probs)
    if decoding.no_repeat:
        log_probs = _without_repeats(log_probs, so_far.tokens, step, decoding.no_repeat)
    if decoding.temperature or width == 1:
        chosen = (
            _sample(log_probs, step, decoding, seeds) if decoding.temperature else lax.top_k(log_probs, 1)[1][..., 0]
        )
        gains = jnp.where(so_far.ended, 0.0, jnp.take_along_axis(log_probs, chosen[..., None], axis=2)[..., 0])
    else:
        gains, chosen = lax.top_k(log_probs, width)
        gains = jnp.where(so_far.ended[..., None], jnp.where(lanes == 0, 0.0, _NEVER), gains)
        lengths = (so_far.lengths + ~so_far.ended)[..., None]
        ranks = (so_far.scores[..., None] + gains) / lengths**decoding.length_penalty
        best = lax.top_k(ranks.reshape(len(ranks), -1), width)[1]
        pick = jax.vmap(lambda values, at: values[at])
        gains, chosen = (pick(part.reshape(len(part), -1), best) for part in (gains, chosen))
        so_far = jax.tree.map(lambda part: pick(part, best // width), so_far)
    return _Hypotheses(
        so_far.tokens.at[..., step].set(chosen),
        so_far.lanes.at[..., step].set(lanes),
        so_far.scores + gains,
        so_far.lengths + ~so_far.ended,
        so_far.ended | jnp.asarray(vocabulary.ends)[chosen],
    )


def _sample(log_probs: Array, step: Array, decoding: Decoding, seeds: Array) -> Array:
    logits, size = log_probs / decoding.temperature, log_probs.shape[-1]
    keys = jax.vmap(lambda seed: jax.random.fold_in(jax.random.key(seed), step))(seeds)
    if not decoding.top_k and decoding.top_p == 1:
        return jax.vmap(jax.random.categorical)(keys, logits)
    logits, tokens = lax.top_k(logits, min(decoding.top_k or size, size))
    shares = jax.nn.softmax(logits)
    logits = jnp.where(jnp.cumsum(shares, axis=-1) - shares < decoding.top_p, logits, -jnp.inf)
    return jnp.take_along_axis(tokens, jax.vmap(jax.random.categorical)(keys, logits)[..., None], axis=2)[..., 0]


def _without_repeats(log_probs: Array, tokens: Array, step: Array, run: int) -> Array:
    """Ban every token that would repeat an n-gram of `run` tokens that has already been generated."""
    positions = jnp.arange(tokens.shape[2])
    repeats = jnp.broadcast_to((positions >= run - 1) & (positions < step), tokens.shape)
    for back in range(1, run):
        repeats &= jnp.roll(tokens, back, axis=2) == tokens[..., step - back, None]
    ban = jax.vmap(jax.vmap(lambda row, banned: row.at[banned].set(_NEVER, mode="drop")))
    return ban(log_probs, jnp.where(repeats, tokens, log_probs.shape[2]))
