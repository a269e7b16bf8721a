"""PERO (Kumar and Talukdar 2021): a genetic search for demonstrations and their order, and a trained separator."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.random import Generator

from jaxprompt.engine.network import SOFT_VECTORS
from jaxprompt.engine.training.loop import train
from jaxprompt.engine.training.objective import Labelled, Objective
from jaxprompt.engine.training.recipe import Recipe
from jaxprompt.methods.core.memory import LabelledRows, even_order
from jaxprompt.methods.in_context import CHOSEN_IDS
from jaxprompt.methods.ordering import Order, SearchedContext, logits_in_order
from jaxprompt.methods.soft_prompts import SOFT_SLOT
from jaxprompt.metrics.scores import accuracy_and_loss
from jaxprompt.models import Params
from jaxprompt.prompts.encoding import Preamble
from jaxprompt.prompts.template import Template
from jaxprompt.prompts.tokenizer import Tokenizer

_PARENTS, _ELITE, _MUTATION = 0.25, 0.1, 0.1


@dataclass(frozen=True)
class Pero(SearchedContext):
    """PERO, which alternates a genetic search over ordered demonstrations with training the token between them."""

    name = "pero"
    needs_frozen_backbone = True

    population: int = 12
    """The number of orders in each generation. The paper uses 100, and 100 generations."""
    generations: int = 4
    rows: int = 10
    """How many stored rows the search draws demonstrations from and scores the orders on.

    It is raised, if necessary, to the number of classes and to `shots + 1`.
    """
    separator_steps: int = 4
    """The number of training steps for the separator between one generation and the next."""
    learning_rate: float = 1e-3
    """The learning rate of the separator."""

    @property
    def slots(self) -> set[str]:
        return super().slots | {SOFT_SLOT, "attention prefix", "second loss"}

    @property
    def changes_input(self) -> bool:
        return True

    @property
    def preamble(self) -> Preamble:
        return Preamble(self.instruction, None)

    def soften(self, template: Template, tokenizer: Tokenizer) -> Template:
        self.require(not template.soft, "the template cannot have {soft}, because only the separator is trained")
        return template

    def arrange(self, model: Any, dev: LabelledRows | None) -> Params:
        """Run the search, and return the best order's example ids and its separator.

        Each generation's best order is a candidate, with that generation's separator. The dev rows choose among the
        candidates. Without dev rows, the lowest loss on the stored rows wins.
        """
        memory, seed, tokenizer = model.remembered(), model.task.seed, model.tokenizer
        pool = even_order(memory, seed)[: max(self.rows, self.shots + 1, len(model.task.classes))]
        random, rows = np.random.default_rng([seed, 7]), [memory.rows[at] for at in pool]
        population = [tuple(random.permutation(pool)[: self.shots].tolist()) for _ in range(self.population)]
        first = [*tokenizer.end, *tokenizer.separator, tokenizer.answer_start][0]
        separator, candidates = {SOFT_VECTORS: model.backbone.params["embeddings.words"][np.array([first])]}, []
        for generation in range(self.generations):
            model.set_state(separator, memory)
            orders = list(dict.fromkeys(population))
            # A row is left out of its own prompt.
            chosen = [tuple(at for at in order if at != scored) for order in orders for scored in pool]
            each = np.split(logits_in_order(model, rows * len(orders), chosen), len(orders))
            losses = [accuracy_and_loss(logits, memory.labels[pool])[1] for logits in each]
            ranked, rank = [orders[at] for at in np.argsort(losses, kind="stable")], (0.0, min(losses))
            if dev:
                accuracy, loss = accuracy_and_loss(
                    logits_in_order(model, dev.rows, ranked[:1] * len(dev.rows)), dev.labels
                )
                rank = -accuracy, loss
            candidates.append((rank, separator | {CHOSEN_IDS: memory.ids[list(ranked[0])].astype(np.int32)}))
            if generation + 1 < self.generations:
                examples = model.template_encoder.examples(rows * len(orders), model.passes, model.present(chosen))
                objective = Objective.classifying(Labelled(examples, np.tile(memory.labels[pool], len(orders))))
                objective = replace(objective, added={SOFT_VECTORS: self.learning_rate})
                recipe = Recipe(self.separator_steps, self.learning_rate, train_layers=0, frozen_dropout=False)
                separator, _ = train(model.network, model.params(), objective, recipe, (seed + generation) % 2**32)
                population = next_generation(ranked, self.population, pool, random)
        return min(candidates, key=lambda candidate: candidate[0])[1]


def next_generation(ranked: Sequence[Order], size: int, pool: Sequence[int], random: Generator) -> list[Order]:
    """Return `size` orders: the best of `ranked` (which is sorted best first), then mutated children of good ones."""
    parents, population = ranked[: max(2, int(_PARENTS * size))], list(ranked[: max(1, int(_ELITE * size))])
    while len(population) < size:
        first, second = (parents[at] for at in random.choice(len(parents), 2, replace=len(parents) < 2).tolist())
        child = list(crossover(first, second, int(random.integers(1, max(len(first), 2))))[random.integers(4)])
        for place in np.flatnonzero(random.random(len(child)) < _MUTATION):
            if (new := int(random.choice(pool))) in child:
                child[child.index(new)] = child[place]
            child[place] = new
        population.append(tuple(child))
    return population


def crossover(first: Order, second: Order, cut: int) -> list[Order]:
    """Return four children: each parent's part before `cut`, then each one's part after, completed from the other."""
    heads, tails = [], []
    for parent, other in ((first, second), (second, first)):
        unused = [at for at in other if at not in parent[:cut]]
        heads.append((*parent[:cut], *unused[len(unused) - len(parent[cut:]) :]))
        tails.append((*[at for at in other if at not in parent[cut:]][:cut], *parent[cut:]))
    return [*heads, *tails]
