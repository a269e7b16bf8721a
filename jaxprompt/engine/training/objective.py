"""The objective that training minimises, and the standard losses."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxprompt.engine.network import Network
from jaxprompt.engine.prediction import Output
from jaxprompt.engine.training.recipe import Decay
from jaxprompt.functional import verbalizer_loss
from jaxprompt.models import Params
from jaxprompt.prompts.encoding import Example
from jaxprompt.prompts.packing import Batch

type Loss = Callable[[Network, Params, Batch, Array, Array], Array]
"""A hashable function from a network, its parameters, a batch, the targets and a dropout key to a scalar loss."""


class Visit(NamedTuple):
    """One use of one example in one training step. Seed any random choice for that use from these two numbers."""

    step: int
    example: int


class Labelled(NamedTuple):
    """Encoded examples and their labels."""

    examples: Sequence[Example]
    labels: np.ndarray

    def visit(self, visits: Sequence[Visit]) -> "Labelled":
        """Return the example and the label for each visit."""
        chosen = [visit.example for visit in visits]
        return Labelled([self.examples[at] for at in chosen], self.labels[chosen])


class Term(NamedTuple):
    """One term of the loss, with the function that provides its data."""

    loss: Loss
    draw: Callable[[Sequence[Visit]], Labelled]
    """A function that returns the prompts and the target for each visit."""
    name: str = ""
    """The term's key in `History.loss_terms`. By default it is the name of `loss`."""


class Stage(NamedTuple):
    """One optimizer update on the sum of some loss terms. Each stage has separate optimizer state."""

    terms: tuple[Term, ...]
    rate_factor: float = 1.0
    decay: Decay | None = None
    """The stage's learning-rate decay. If it is None, the recipe's decay is used."""


class Refresh(NamedTuple):
    """A parameter that is recomputed from `examples`, without gradients, before training and at each check."""

    name: str
    examples: Sequence[Example]
    output: Output


@dataclass(frozen=True)
class Objective:
    """The training data, the loss terms, and any extra parameters to train."""

    examples: Sequence[Example]
    """The training examples. Their lengths are used to balance the batches."""
    stages: tuple[Stage, ...]
    """The stages that each batch goes through in order. The last term of the last stage is the main task's loss."""
    added: Mapping[str, float] = field(default_factory=dict)
    """The learning rate of each trained parameter that is not part of the backbone."""
    refresh: Refresh | None = None
    writes: bool = False
    """Whether the task is text generation. If so, validation uses only the dev loss."""
    weights: np.ndarray | None = None
    """How often to visit each example, relative to the others. If it is None, each is visited once in an epoch."""

    @classmethod
    def classifying(cls, data: Labelled, draw: Callable[[Sequence[Visit]], Labelled] | None = None) -> Self:
        """Return an objective whose only term is the classification loss on `data`."""
        return cls(data.examples, (Stage((Term(classification_loss, draw or data.visit, "classification"),)),))

    @property
    def terms(self) -> list[Term]:
        return [term for stage in self.stages for term in stage.terms]

    @property
    def term_names(self) -> list[str]:
        """A distinct name for each term."""
        names = [term.name or getattr(term.loss, "__name__", type(term.loss).__name__) for term in self.terms]
        return [f"{name} {at + 1}" if names.count(name) > 1 else name for at, name in enumerate(names)]

    def with_task(self, term: Term) -> "Objective":
        """Return a copy in which `term` replaces the main task's loss."""
        *earlier, last = self.stages
        return replace(self, stages=(*earlier, last._replace(terms=(*last.terms[:-1], term))))

    def plus(self, term: Term) -> "Objective":
        """Return a copy in which `term` is added to the main task's loss."""
        *earlier, last = self.stages
        return replace(self, stages=(*earlier, last._replace(terms=(term, *last.terms))))


def interleave(objectives: Sequence[Objective], seed: int) -> Objective:
    """Merge objectives that differ only in their prompts. Each visit draws from one of them at random."""

    def mixed(terms: Sequence[Term]) -> Term:
        def draw(visits: Sequence[Visit]) -> Labelled:
            picks = np.array([np.random.default_rng([seed, 8, *visit]).integers(len(terms)) for visit in visits])
            indices_by_pick = {pick: np.flatnonzero(picks == pick) for pick in np.unique(picks).tolist()}
            parts = [
                terms[pick].draw([visits[at] for at in indices.tolist()]) for pick, indices in indices_by_pick.items()
            ]
            examples, order = (
                [one for part in parts for one in part.examples],
                np.argsort(np.concatenate([*indices_by_pick.values()])),
            )
            return Labelled([examples[at] for at in order], np.concatenate([part.labels for part in parts])[order])

        return terms[0]._replace(draw=draw)

    stages = (
        alike[0]._replace(terms=tuple(map(mixed, zip(*(stage.terms for stage in alike), strict=True))))
        for alike in zip(*(objective.stages for objective in objectives), strict=True)
    )
    return replace(objectives[0], stages=tuple(stages))


def classification_loss(network: Network, params: Params, batch: Batch, labels: Array, key: Array) -> Array:
    """Run the network with dropout, and return the batch's mean cross-entropy."""
    return weighed_loss(network, params, batch, network.hidden(params, batch, key), labels)


def weighed_loss(network: Network, params: Params, batch: Batch, hidden: Array, labels: Array) -> Array:
    """Return the mean cross-entropy for the given hidden states, after each plugin's `weigh` hook."""
    real = jnp.asarray(batch.indices) >= 0
    losses = verbalizer_loss(network.classify(params, hidden, batch), None, labels, where=real)
    for plugin in network.plugins:
        losses = plugin.weigh(network, params, batch, hidden, labels, losses)
    return losses.mean(where=real)


def soft_target_loss(network: Network, params: Params, batch: Batch, targets: Array, key: Array) -> Array:
    """Return the mean cross-entropy against `[B, C]` target probabilities."""
    log_probs = jax.nn.log_softmax(network.classify(params, network.hidden(params, batch, key), batch))
    return -jnp.sum(targets * log_probs, axis=1).mean(where=jnp.asarray(batch.indices) >= 0)


@dataclass(frozen=True)
class TextLoss:
    """The mean negative log-probability of a batch's `Prompt.scored` tokens."""

    weight: float = 1.0

    def __call__(self, network: Network, params: Params, batch: Batch, targets: Array, key: Array) -> Array:
        total, count = network.text_log_probs(params, batch, key).sum(axis=0)
        return -self.weight * total / jnp.maximum(count, 1)
