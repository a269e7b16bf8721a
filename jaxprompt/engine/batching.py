"""Which examples each training step sees, and the one shape that holds them all."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from jaxprompt.engine import hardware
from jaxprompt.engine.recipe import Recipe
from jaxprompt.prompts.encoding import Example
from jaxprompt.prompts.packing import Batch, Shape, bucket, cheapest_row_length, most_reads_in_a_row, pack, place


def draw_batches(examples: Sequence[Example], recipe: Recipe, seed: int) -> list[list[int]]:
    """The examples of each step. Every epoch is a new shuffle, and visits each example once."""
    random = np.random.default_rng(seed)
    sizes = np.array([sum(_lengths([example])) for example in examples])
    steps: list[list[int]] = []
    while len(steps) < recipe.steps:
        order = random.permutation(len(examples))
        if recipe.balance_lengths:
            steps += _balance(order, sizes, recipe.batch_size)
        else:
            steps += [order[at : at + recipe.batch_size].tolist() for at in range(0, len(order), recipe.batch_size)]
    return steps[: recipe.steps]


def _balance(order: np.ndarray, sizes: np.ndarray, batch_size: int) -> list[list[int]]:
    """Deal hands of one example per batch, then redeal each hand so that its longest goes to the lightest batch."""
    count = -(-len(order) // batch_size)
    hands = np.pad(order, (0, -len(order) % count), constant_values=-1).reshape(-1, count)
    sizes = np.append(sizes, 0)
    totals = sizes[hands].sum(axis=0)
    for hand in [*hands, *hands]:
        totals -= sizes[hand]
        hand[np.argsort(totals, kind="stable")] = hand[np.argsort(-sizes[hand], kind="stable")]
        totals += sizes[hand]
    return [batch[batch >= 0].tolist() for batch in hands.T]


class StepPacker:
    """Packs each step's examples into a shape that fits every step, so that a fit compiles once."""

    def __init__(
        self, order: list[list[int]], visited: Sequence[Example], targets: np.ndarray, share_rows: bool
    ) -> None:
        """`visited` and `targets` have one entry for each of `order`'s, step after step."""
        self.order, self.targets = order, targets
        self.starts = np.cumsum([0, *map(len, order)]).tolist()
        steps = [visited[start:stop] for start, stop in pairwise(self.starts)]
        groups = [_lengths(examples) for examples in steps]
        if share_rows:
            fullest = [*sorted(groups, key=sum)[-256:], max(groups, key=max)]
            length = cheapest_row_length(fullest, hardware.shapes_per_doubling())
            self.rows = [place(group, length) for group in groups]
        else:
            length = max(map(max, groups))
            self.rows = [list(range(len(group))) for group in groups]
        reads = max(map(most_reads_in_a_row, steps, self.rows))
        self.shape = Shape(max(map(max, self.rows)) + 1, length, bucket(reads, 1), max(map(len, steps)))
        self.steps = steps

    def pack(self, step: int) -> tuple[Batch, np.ndarray]:
        targets = self.targets[self.starts[step] : self.starts[step + 1]]
        batch = pack(self.steps[step], self.order[step], self.rows[step], self.shape)
        return batch, np.resize(targets, (self.shape.examples, *targets.shape[1:]))


def _lengths(examples: Sequence[Example]) -> list[int]:
    return [len(prompt.ids) for example in examples for prompt in example]
