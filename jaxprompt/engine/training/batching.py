"""Drawing and packing the batch of each training step. All the batches have one shape."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from jaxprompt.engine import hardware
from jaxprompt.engine.placement import Placement
from jaxprompt.engine.training.recipe import Recipe
from jaxprompt.prompts.encoding import Example
from jaxprompt.prompts.packing import (
    Batch,
    Shape,
    cheapest_row_length,
    most_outputs_in_a_row,
    output_columns,
    pack,
    place,
)


def draw_batches(
    examples: Sequence[Example], recipe: Recipe, seed: int, weights: np.ndarray | None = None
) -> list[list[int]]:
    """Return each batch's example indices. Every epoch is a new shuffle, and visits each example once.

    With `weights`, an epoch visits each example in proportion to its weight. The expected gradient is that of a
    weighted loss, but it varies less, because a rare class is in most batches instead of dominating a few.
    """
    random, count = np.random.default_rng(seed), recipe.steps * recipe.optimizer.accumulation
    sizes = np.array([sum(_lengths([example])) for example in examples])
    steps: list[list[int]] = []
    while len(steps) < count:
        order = random.permutation(len(examples))
        if weights is not None:  # systematic resampling, which rounds each expected count up or down
            ends = np.cumsum(weights[order]) * (len(order) / weights.sum())
            order = random.permutation(order[np.searchsorted(ends[:-1], np.arange(len(order)) + random.random())])
        if recipe.balance_lengths:
            steps += _balance(order, sizes, recipe.batch_size)
        else:
            steps += [order[at : at + recipe.batch_size].tolist() for at in range(0, len(order), recipe.batch_size)]
    return steps[:count]


def _balance(order: np.ndarray, sizes: np.ndarray, batch_size: int) -> list[list[int]]:
    """Split one epoch into batches that have about the same number of tokens.

    The examples are split into groups ("hands") that have one example for each batch. Each group is then reassigned so
    that its longest example goes to the batch with the fewest tokens.
    """
    count = -(-len(order) // batch_size)
    hands = np.pad(order, (0, -len(order) % count), constant_values=-1).reshape(-1, count)
    sizes = np.append(sizes, 0)
    totals = sizes[hands].sum(axis=0)
    for hand in [*hands, *hands]:
        totals -= sizes[hand]
        hand[np.argsort(totals, kind="stable")] = hand[np.argsort(-sizes[hand], kind="stable")]
        totals += sizes[hand]
    return [batch[batch >= 0].tolist() for batch in hands.T]


def by_step[Item](order: list[list[int]], visited: Sequence[Item]) -> list[Sequence[Item]]:
    """Split the flat sequence `visited` into batches of the same sizes as those in `order`."""
    return [visited[start:stop] for start, stop in pairwise(np.cumsum([0, *map(len, order)]).tolist())]


def step_shape(steps: Sequence[Sequence[Example]], share_rows: bool, placement: Placement) -> Shape:
    """Return one shape that is large enough for every batch in `steps`, so that training compiles only once."""
    groups = [_lengths(examples) for examples in steps]
    if share_rows:
        fullest = [*sorted(groups, key=sum)[-256:], max(groups, key=max)]
        length = cheapest_row_length(fullest, hardware.shapes_per_doubling(), placement.size, training=True)
    else:
        length = max(map(max, groups))
    rows = [_rows(group, length, share_rows) for group in groups]
    output_positions = max(map(most_outputs_in_a_row, steps, rows))
    return Shape(
        placement.whole_rows(max(map(max, rows)) + 1), length, output_columns(output_positions, 1), max(map(len, steps))
    )


class StepPacker:
    """Packs the examples of each training step into a batch, on demand."""

    def __init__(
        self, order: list[list[int]], visited: Sequence[Example], targets: Any, shape: Shape, share_rows: bool
    ) -> None:
        self.steps = list(zip(order, by_step(order, visited), by_step(order, targets), strict=True))
        self.shape, self.share_rows = shape, share_rows

    def pack(self, step: int) -> tuple[Batch, np.ndarray]:
        """Return the packed batch for `step`, and its targets padded to the same number of examples."""
        indices, examples, targets = self.steps[step]
        batch = pack(examples, indices, _rows(_lengths(examples), self.shape.length, self.share_rows), self.shape)
        return batch, np.resize(targets, (self.shape.examples, *np.shape(targets)[1:]))


def _rows(lengths: list[int], row_length: int, share_rows: bool) -> list[int]:
    return place(lengths, row_length) if share_rows else list(range(len(lengths)))


def _lengths(examples: Sequence[Example]) -> list[int]:
    return [len(prompt.ids) for example in examples for prompt in example]
