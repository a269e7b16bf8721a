"""What training minimises."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self, TypeAlias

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

Loss: TypeAlias = Callable[[Network, Params, Batch, Array, Array], Array]
"""From a batch, its targets and a dropout key to a scalar. It is hashable."""


class Visit(NamedTuple):
    """One step's use of one example. Whatever is random about it should follow from these two numbers."""

    step: int
    example: int


class Labelled(NamedTuple):
    examples: Sequence[Example]
    labels: np.ndarray

    def visit(self, visits: Sequence[Visit]) -> "Labelled":
        chosen = [visit.example for visit in visits]
        return Labelled([self.examples[at] for at in chosen], self.labels[chosen])


class Term(NamedTuple):
    loss: Loss
    draw: Callable[[Sequence[Visit]], Labelled]
    """Returns the prompts and the target of each visit."""
    name: str = ""
    """What `History.loss_terms` calls it. By default it is named after `loss`."""


class Stage(NamedTuple):
    """One optimiser step, on the sum of some terms. Each stage has Adam moments of its own."""

    terms: tuple[Term, ...]
    rate_factor: float = 1.0
    decay: Decay | None = None
    """How its learning rate falls. None follows the recipe."""


class Refresh(NamedTuple):
    """An entry of the parameters that is recomputed, with no gradient, at the start and at each check."""

    name: str
    examples: Sequence[Example]
    output: Output


@dataclass(frozen=True)
class Objective:
    examples: Sequence[Example]
    """The training set. Batches are balanced by these lengths."""
    stages: tuple[Stage, ...]
    """Each batch goes through these in turn. The very last term is the task's own loss."""
    added: Mapping[str, float] = field(default_factory=dict)
    """The learning rate of each trained parameter that is not the backbone's."""
    refresh: Refresh | None = None
    writes: bool = False
    """Its examples are texts to write, and not rows to classify. Dev is then judged by its loss alone."""

    @classmethod
    def classifying(cls, data: Labelled, draw: Callable[[Sequence[Visit]], Labelled] | None = None) -> Self:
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
        """Put `term` in place of the classification loss."""
        *earlier, last = self.stages
        return replace(self, stages=(*earlier, last._replace(terms=(*last.terms[:-1], term))))

    def plus(self, term: Term) -> "Objective":
        """Add `term` to the classification loss."""
        *earlier, last = self.stages
        return replace(self, stages=(*earlier, last._replace(terms=(term, *last.terms))))


def interleave(objectives: Sequence[Objective], seed: int) -> Objective:
    """Objectives that differ only in their prompts, as one. Each visit draws from one of them, at random."""

    def mixed(terms: Sequence[Term]) -> Term:
        def draw(visits: Sequence[Visit]) -> Labelled:
            picks = np.array([np.random.default_rng([seed, 8, *visit]).integers(len(terms)) for visit in visits])
            places = {pick: np.flatnonzero(picks == pick) for pick in np.unique(picks).tolist()}
            parts = [terms[pick].draw([visits[at] for at in own.tolist()]) for pick, own in places.items()]
            examples, order = (
                [one for part in parts for one in part.examples],
                np.argsort(np.concatenate([*places.values()])),
            )
            return Labelled([examples[at] for at in order], np.concatenate([part.labels for part in parts])[order])

        return terms[0]._replace(draw=draw)

    stages = (
        alike[0]._replace(terms=tuple(map(mixed, zip(*(stage.terms for stage in alike), strict=True))))
        for alike in zip(*(objective.stages for objective in objectives), strict=True)
    )
    return replace(objectives[0], stages=tuple(stages))


def classification_loss(network: Network, params: Params, batch: Batch, labels: Array, key: Array) -> Array:
    return weighed_loss(network, params, batch, network.hidden(params, batch, key), labels)


def weighed_loss(network: Network, params: Params, batch: Batch, hidden: Array, labels: Array) -> Array:
    """The mean cross-entropy, as the plugins would have it."""
    real = jnp.asarray(batch.indices) >= 0
    losses = verbalizer_loss(network.classify(params, hidden, batch), None, labels, where=real)
    for plugin in network.plugins:
        losses = plugin.weigh(network, params, batch, hidden, labels, losses)
    return losses.mean(where=real)


def soft_target_loss(network: Network, params: Params, batch: Batch, targets: Array, key: Array) -> Array:
    log_probs = jax.nn.log_softmax(network.classify(params, network.hidden(params, batch, key), batch))
    return -jnp.sum(targets * log_probs, axis=1).mean(where=jnp.asarray(batch.indices) >= 0)


@dataclass(frozen=True)
class TextLoss:
    """The mean negative log-probability of a batch's `Prompt.scored` tokens."""

    weight: float = 1.0

    def __call__(self, network: Network, params: Params, batch: Batch, targets: Array, key: Array) -> Array:
        total, count = network.text_log_probs(params, batch, key).sum(axis=0)
        return -self.weight * total / jnp.maximum(count, 1)
