"""The batch plan of a training run, which is drawn in advance on the host, and the array shapes that it needs."""

from collections.abc import Callable, Hashable, Sequence
from typing import Literal, NamedTuple

import numpy as np

from jaxprompt.engine.network import Network
from jaxprompt.engine.training.batching import by_step, draw_batches, step_shape
from jaxprompt.engine.training.objective import Labelled, Objective, Visit
from jaxprompt.engine.training.recipe import Recipe, Shortcuts
from jaxprompt.prompts.encoding import Example, Prompt
from jaxprompt.prompts.packing import Shape, bucket

CACHE_BYTES = 2**30
"""The memory limit, in bytes, for the cached output of the frozen layers on one set of prompts."""

type Metric = Callable[[np.ndarray, np.ndarray], float]
"""A function from the true and the predicted classes to a score. A higher score is better."""


class BatchPlan(NamedTuple):
    """All the data that one training run will see, in order. Trials that differ only in learning rate share a plan."""

    seed: int
    order: list[list[int]]
    """The indices of the examples in each batch."""
    drawn: list[Labelled]
    """The prompts and targets for each term of the objective, with the batches of `order` concatenated."""
    dev: Labelled | None
    refreshed: Sequence[Example]

    def prompts(self) -> list[Prompt]:
        """Return every prompt in the plan, including repeats."""
        groups = [self.dev.examples if self.dev else [], self.refreshed, *(part.examples for part in self.drawn)]
        return [prompt for group in groups for example in group for prompt in example]


class Layout(NamedTuple):
    """The static shapes of a training run. Runs with the same network, objective and layout share one compiled step."""

    shapes: tuple[Shape, ...]
    """The batch shape for each term of the objective."""
    share_rows: bool
    shortcut: Literal["active rows", "cached states"] | None
    table_rows: int
    """The number of rows in the shortcut's table, which is the reduced vocabulary or the cached hidden states."""


def plan_batches(objective: Objective, recipe: Recipe, seed: int, dev: Labelled | None) -> BatchPlan:
    """Draw the batches of a whole training run, with the prompts and targets for each term of the objective."""
    order = draw_batches(objective.examples, recipe, seed, objective.weights)
    visits = [Visit(step, at) for step, chosen in enumerate(order) for at in chosen]
    refreshed = objective.refresh.examples if objective.refresh else []
    return BatchPlan(seed, order, [term.draw(visits) for term in objective.terms], dev, refreshed)


def plan_layout(
    network: Network,
    plans: Sequence[BatchPlan],
    recipe: Recipe,
    label_tokens: int,
    allowed: Shortcuts = Shortcuts(),  # noqa: B008 (it is frozen)
) -> Layout:
    """Return the smallest layout that holds all of `plans`, with a shortcut if one is valid for them all."""
    shapes = tuple(
        step_shape(
            [step for plan in plans for step in by_step(plan.order, plan.drawn[term].examples)],
            allowed.pack,
            network.placement,
        )
        for term in range(len(plans[0].drawn))
    )
    uses = [plan.prompts() for plan in plans]
    distinct = [distinct_prompts(prompts).values() for prompts in uses]
    if recipe.train_layers == "all":
        reads_all = network.head.needs_vocabulary or any(plugin.needs_vocabulary for plugin in network.plugins)
        valid = recipe.optimizer.leaves_unused_rows and not reads_all
        if allowed.active_rows and valid and not any(prompt.scored for group in uses for prompt in group):
            tokens = max(len({token for prompt in group for token in prompt.ids}) for group in distinct)
            return Layout(shapes, allowed.pack, "active rows", bucket(max(tokens + label_tokens, 1024), 1))
    elif allowed.cache_frozen and not recipe.frozen_dropout:
        tokens = max(sum(len(prompt.ids) for prompt in group) for group in distinct)
        if can_cache(network, tokens) and sum(map(len, uses)) > 1.1 * sum(map(len, distinct)):
            return Layout(shapes, allowed.pack, "cached states", state_rows(tokens))
    return Layout(shapes, allowed.pack, None, 0)


def can_cache(network: Network, tokens: int) -> bool:
    """Return whether the frozen layers' output for this many tokens stays constant and fits in the cache."""
    unchanged = not any(plugin.changes_input for plugin in network.plugins)
    return unchanged and 4 * tokens * network.config.width <= CACHE_BYTES


def state_rows(tokens: int) -> int:
    """Return the number of rows in a table of cached states for `tokens` tokens, with one extra row for padding."""
    return bucket(max(tokens + 1, 4096), 1)


def identity(prompt: Prompt) -> Hashable:
    """Return a hashable key that is equal for prompts that give the model the same input."""
    return tuple(prompt.ids), prompt.second_type_from, prompt.parts


def distinct_prompts(prompts: Sequence[Prompt]) -> dict[Hashable, Prompt]:
    return {identity(prompt): prompt for prompt in prompts}
