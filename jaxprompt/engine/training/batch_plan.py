"""Everything that a fit will see, drawn beforehand on the host, and the shapes that hold it."""

from collections.abc import Callable, Hashable, Sequence
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from jaxprompt.engine.network import Network
from jaxprompt.engine.training.batching import by_step, draw_batches, step_shape
from jaxprompt.engine.training.objective import Labelled, Objective, Visit
from jaxprompt.engine.training.recipe import Recipe, Shortcuts
from jaxprompt.prompts.encoding import Example, Prompt
from jaxprompt.prompts.packing import Shape, bucket

CACHE_BYTES = 2**30
"""The most that the frozen layers' output may take, for one set of prompts."""

Metric: TypeAlias = Callable[[np.ndarray, np.ndarray], float]
"""From true and predicted classes to a score. Higher is better."""


class BatchPlan(NamedTuple):
    """Trials that differ only in their rate share one."""

    seed: int
    order: list[list[int]]
    """The examples of each step."""
    drawn: list[Labelled]
    """For each term of the objective, the prompts and targets of `order`, step after step."""
    dev: Labelled | None
    refreshed: Sequence[Example]

    def prompts(self) -> list[Prompt]:
        """Each as often as it is listed."""
        groups = [self.dev.examples if self.dev else [], self.refreshed, *(part.examples for part in self.drawn)]
        return [prompt for group in groups for example in group for prompt in example]


class Layout(NamedTuple):
    """Fits of one network and objective that share a layout share one compiled step."""

    shapes: tuple[Shape, ...]
    """Of each term's batches."""
    share_rows: bool
    shortcut: Literal["active rows", "cached states"] | None
    table_rows: int
    """The size of the shortcut's table."""


def plan_batches(objective: Objective, recipe: Recipe, seed: int, dev: Labelled | None) -> BatchPlan:
    order = draw_batches(objective.examples, recipe, seed)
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
    """The smallest layout that holds all of `plans`, with whichever shortcut is valid for them all."""
    shapes = tuple(
        step_shape(
            [step for plan in plans for step in by_step(plan.order, plan.drawn[term].examples)],
            allowed.pack,
            network.placement,
        )
        for term in range(len(plans[0].drawn))
    )
    uses = [plan.prompts() for plan in plans]
    distinct = [distinct_prompts(own).values() for own in uses]
    if recipe.train_layers == "all":
        reads_all = network.head.needs_vocabulary or any(plugin.needs_vocabulary for plugin in network.plugins)
        valid = recipe.optimizer.leaves_unused_rows and not reads_all
        if allowed.active_rows and valid and not any(prompt.scored for own in uses for prompt in own):
            tokens = max(len({token for prompt in own for token in prompt.ids}) for own in distinct)
            return Layout(shapes, allowed.pack, "active rows", bucket(max(tokens + label_tokens, 1024), 1))
    elif allowed.cache_frozen and not recipe.frozen_dropout:
        tokens = max(sum(len(prompt.ids) for prompt in own) for own in distinct)
        if can_cache(network, tokens) and sum(map(len, uses)) > 1.1 * sum(map(len, distinct)):
            return Layout(shapes, allowed.pack, "cached states", state_rows(tokens))
    return Layout(shapes, allowed.pack, None, 0)


def can_cache(network: Network, tokens: int) -> bool:
    unchanged = not any(plugin.changes_input for plugin in network.plugins)
    return unchanged and 4 * tokens * network.config.width <= CACHE_BYTES


def state_rows(tokens: int) -> int:
    """Padding has a row too."""
    return bucket(max(tokens + 1, 4096), 1)


def identity(prompt: Prompt) -> Hashable:
    return tuple(prompt.ids), prompt.second_type_from, prompt.parts


def distinct_prompts(prompts: Sequence[Prompt]) -> dict[Hashable, Prompt]:
    return {identity(prompt): prompt for prompt in prompts}
