"""Small networks that produce prompt vectors during training. Prediction needs only the vectors, not the networks."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxprompt.functional._numerics import as_float, linear

type Layer = tuple[ArrayLike, ArrayLike]
"""A dense layer, given as a weight `[outputs, inputs]` and a bias `[outputs]`."""


def mlp_prefixes(embeddings: ArrayLike, inner: Layer, outer: Layer) -> Array:
    """Compute prefix tuning's keys and values (Li and Liang 2021) as `outer(tanh(inner(embeddings)))`.

    Args:
        embeddings: `[P, D]` embeddings of the P prefix tokens.
        inner: the first dense layer, as a weight `[outputs, inputs]` and a bias `[outputs]`.
        outer: the second dense layer, in the same form. It has `layers * 2 * D` outputs.

    Returns:
        `[layers, 2, P, D]` keys and values for each transformer layer.

    >>> mlp_prefixes(jnp.ones((5, 8)), (jnp.ones((4, 8)), jnp.ones(4)), (jnp.ones((48, 4)), jnp.ones(48))).shape
    (3, 2, 5, 8)
    """
    length, width = as_float(embeddings).shape
    return linear(jnp.tanh(linear(embeddings, *inner)), *outer).reshape(length, -1, 2, width).transpose(1, 2, 0, 3)


def lstm_prompt(embeddings: ArrayLike, lstm: Sequence[tuple[Layer, Layer]], inner: Layer, outer: Layer) -> Array:
    """Compute P-tuning's pseudo-token embeddings (Liu et al. 2021) with a bidirectional LSTM and a ReLU MLP.

    Args:
        embeddings: `[P, D]` input embeddings of the P pseudo-tokens.
        lstm: a `(forward, backward)` pair of dense layers for each LSTM layer. Each dense layer maps the concatenated
            input and hidden state to the input, forget, cell and output gates, in that order.
        inner: the MLP's first dense layer, as a weight `[outputs, inputs]` and a bias `[outputs]`.
        outer: the MLP's second dense layer, in the same form.

    Returns:
        `[P, D]` embeddings to insert into the prompt.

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
