"""Contrastive losses."""

from collections.abc import Hashable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxprompt.functional._numerics import (
    VERY_NEGATIVE,
    as_float,
    inner_products,
    linear,
    replicated,
    row_mask,
    unit_length,
)


def supcon_features(hidden: ArrayLike, weight: ArrayLike, bias: ArrayLike) -> Array:
    """Project hidden states to features for `supcon_loss`: `tanh(hidden @ weight.T + bias)`, scaled to length 1.

    Args:
        hidden: `[N, D]` hidden states at the mask token.
        weight: the `[F, D]` projection matrix.
        bias: the `[F]` projection bias.

    Returns:
        `[N, F]` features of unit length.

    >>> print(supcon_features([[1, 2]], [[0, 0], [0, 1]], [0, 0]).round(3))
    [[0. 1.]]
    """
    return unit_length(jnp.tanh(linear(hidden, weight, bias)))


def supcon_loss(
    features: ArrayLike,
    labels: ArrayLike,
    *,
    temperature: ArrayLike = 0.07,
    where: ArrayLike | None = None,
    axis_name: Hashable | None = None,
) -> Array:
    """Return the supervised contrastive loss (Khosla et al. 2020).

    Jian, Gao and Vosoughi (2022) apply this loss to prompts. Every row is an anchor, and the other rows with the same
    label are its positives. Anchors with no positive are left out of the mean. To get SimCLR's loss, use one distinct
    label for the views of each example.

    Args:
        features: `[N, D]` features, with all views stacked. This function normalises them.
        labels: `[N]` class labels.
        temperature: the number that divides the cosine similarities. It does not rescale the loss.
        where: a `[N]` boolean mask. A row marked False is not used as an anchor, a positive or a negative.
        axis_name: the name of a mapped axis. The rows of all its devices form one batch, and every device gets that
            batch's loss. Under `pmap`, reduce parameter gradients with `lax.pmean`. Under `shard_map`, take the
            gradient outside the mapped function and do not reduce it.

    Returns:
        The scalar mean loss.

    >>> print(f"{supcon_loss([[1, 0], [0, 1], [3, 4], [4, 3], [-3, 4], [1, 1]], [0, 1, 0, 0, 1, 0]):.4f}")
    1.4515
    """
    features, labels = as_float(features), jnp.asarray(labels)
    if features.ndim != 2 or labels.shape != features.shape[:1]:
        raise ValueError(f"Expected features [N, D] and labels [N], got {features.shape} and {labels.shape}.")
    keep = row_mask(where, len(labels))
    anchors = unit_length(jnp.where(keep[:, None], features, 0.0))
    anchor_index = jnp.arange(len(labels))

    others, other_labels, other_keep = map(replicated, (anchors, labels, keep))
    if axis_name is not None:
        others, other_labels, other_keep = lax.all_gather((anchors, labels, keep), axis_name, tiled=True)
        anchor_index += lax.axis_index(axis_name) * len(labels)

    compared = keep[:, None] & other_keep[None] & (anchor_index[:, None] != jnp.arange(len(others))[None])
    positive = compared & (labels[:, None] == other_labels[None])
    similarity = inner_products(anchors, others) / temperature
    log_probs = jax.nn.log_softmax(jnp.where(compared, similarity, VERY_NEGATIVE))
    positives = positive.sum(axis=1, dtype=features.dtype)
    total = jnp.sum(jnp.where(positive, -log_probs, 0.0).sum(axis=1) / jnp.maximum(positives, 1))
    count = jnp.sum(positives > 0, dtype=features.dtype)
    if axis_name is not None:
        total, count = lax.psum((total, count), axis_name)
    return total / jnp.maximum(count, 1)
