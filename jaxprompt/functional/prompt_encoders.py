"""Small networks that produce prompt vectors during training. Their output is all that prediction needs."""

from collections.abc import Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxprompt.functional._numerics import as_float, linear

Layer: TypeAlias = tuple[ArrayLike, ArrayLike]
"""A weight `[outputs, inputs]` and a bias `[outputs]`."""


def mlp_prefixes(embeddings: ArrayLike, inner: Layer, outer: Layer) -> Array:
    """Prefix tuning's keys and values (Li and Liang 2021): `outer(tanh(inner(embeddings)))`.

    `embeddings` is `[P, D]`, and `outer` has `layers * 2 * D` outputs. Returns `[layers, 2, P, D]`.

    >>> mlp_prefixes(jnp.ones((5, 8)), (jnp.ones((4, 8)), jnp.ones(4)), (jnp.ones((48, 4)), jnp.ones(48))).shape
    (3, 2, 5, 8)
    """
    length, width = as_float(embeddings).shape
    return linear(jnp.tanh(linear(embeddings, *inner)), *outer).reshape(length, -1, 2, width).transpose(1, 2, 0, 3)


def lstm_prompt(embeddings: ArrayLike, lstm: Sequence[tuple[Layer, Layer]], inner: Layer, outer: Layer) -> Array:
    """P-tuning's pseudo-token embeddings (Liu et al. 2021): a bidirectional LSTM, then `outer(relu(inner(.)))`.

    `embeddings` is `[P, D]`. `lstm` has a forward and a backward layer per level. Each maps the input joined with
    its H-wide state to the input, forget, cell and output gates, in that order. Returns `[P, D]`.

    >>> gates, dense = (jnp.ones((8, 6)), jnp.ones(8)), (jnp.ones((4, 4)), jnp.ones(4))
    >>> lstm_prompt(jnp.ones((3, 4)), [(gates, gates)], dense, dense).shape
    (3, 4)
    """
    x = as_float(embeddings)
    for forward, backward in lstm:
        x = jnp.concatenate([_run_lstm(x, forward, reverse=False), _run_lstm(x, backward, reverse=True)], axis=1)
    return linear(jax.nn.relu(linear(x, *inner)), *outer)


def _run_lstm(inputs: Array, layer: Layer, reverse: bool) -> Array:
    def step(carry: tuple[Array, Array], x: Array) -> tuple[tuple[Array, Array], Array]:
        state, cell = carry
        enter, forget, fresh, leave = jnp.split(linear(jnp.concatenate([x, state])[None], *layer)[0], 4)
        cell = jax.nn.sigmoid(forget) * cell + jax.nn.sigmoid(enter) * jnp.tanh(fresh)
        state = jax.nn.sigmoid(leave) * jnp.tanh(cell)
        return (state, cell), state

    zeros = jnp.zeros_like(inputs, shape=len(as_float(layer[1])) // 4)
    return lax.scan(step, (zeros, zeros), inputs, reverse=reverse)[1]
