"""Packing prompts of many lengths into rows of one length, with little padding and few distinct shapes."""

from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import count
from typing import NamedTuple

import numpy as np

from jaxprompt.models.config import TRUNK, AnyArray, ModelInputs, Tokens
from jaxprompt.prompts.encoding import Example

# At these row lengths, attention makes a token cost twice as much as it does in a very short row.
# The length is lower in training, where attention's dropout and gradient add to its cost.
_ATTENTION_PARITY, _TRAINING_PARITY = 2000, 800
_LONGEST_SHARED_ROW = 768
_FEW_OUTPUTS = 32


class Shape(NamedTuple):
    """The dimensions of a batch: R rows of L tokens, with Q output positions per row and B examples in all."""

    rows: int
    length: int
    outputs_per_row: int
    examples: int


class Batch(NamedTuple):
    """Examples packed into rows. `Shape` defines B, R, L and Q, and M is the number of outputs of one example."""

    tokens: Tokens
    slots: AnyArray
    """`[B, M]` the index of each of an example's outputs in the flattened `[R * Q]` `tokens.output_positions`."""
    indices: AnyArray
    """`[B]` the index of each example in its data set, or -1 for padding."""
    owners: AnyArray
    """`[R, L]` the index in the batch of the example that each token belongs to."""
    members: AnyArray
    """`[B]` the index of each example's template, from `Prompt.member`."""
    targets: AnyArray
    """`[R, Q]` the token id whose log-probability is needed at each output position, or -1 for none."""


def bucket(size: int, steps_per_doubling: int = 2) -> int:
    """Round `size` up to one of a few values, so that similar inputs share a compilation."""
    step = max(1, (1 << max(size - 1, 1).bit_length() - 1) // steps_per_doubling)
    return -(-size // step) * step


def place(lengths: Sequence[int], row_length: int) -> list[int]:
    """Return the row that each item is packed into, using best-fit decreasing bin packing."""
    rows = [0] * len(lengths)
    rows_with_space: list[list[int]] = [[] for _ in range(row_length + 1)]
    spaces: list[int] = []
    opened = 0
    for item in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        at = bisect_left(spaces, lengths[item])
        if at == len(spaces):
            space, rows[item] = row_length, opened
            opened += 1
        else:
            space = spaces[at]
            rows[item] = rows_with_space[space].pop()
            if not rows_with_space[space]:
                del spaces[at]
        left = space - lengths[item]
        if not rows_with_space[left]:
            insort(spaces, left)
        rows_with_space[left].append(rows[item])
    return rows


def cheapest_row_length(
    groups: Sequence[Sequence[int]], steps_per_doubling: int, devices: int = 1, training: bool = False
) -> int:
    """Return the row length that minimises the estimated cost per device of the group that needs the most rows.

    Each of `groups` lists the prompt lengths of one batch.
    """
    longest, total = max(map(max, groups)), max(map(sum, groups))
    sizes = range(max(longest, 16), max(longest, 16, min(total, _LONGEST_SHARED_ROW)) + 1)
    best_cost, best_length = np.inf, 0
    for length in sorted({-(-bucket(size, steps_per_doubling) // 8) * 8 for size in sizes}):
        per_token = 1 + length / (_TRAINING_PARITY if training else _ATTENTION_PARITY)
        if total / devices * per_token >= best_cost:
            break
        cost = (max(max(place(group, length)) for group in groups) // devices + 1) * length * per_token
        if cost < best_cost:
            best_cost, best_length = cost, length
    return best_length


def output_columns(output_positions: int, steps_per_doubling: int) -> int:
    """Round up the number of output positions in a row, so that similar batches share a compilation.

    Large counts use four steps per doubling, because each padded position may cost a projection onto the vocabulary.
    """
    return bucket(output_positions, steps_per_doubling if output_positions <= _FEW_OUTPUTS else 4)


def most_outputs_in_a_row(examples: Sequence[Example], rows: Sequence[int]) -> int:
    return int(np.bincount(rows, [len(prompt.computed) for example in examples for prompt in example]).max())


def pack(examples: Sequence[Example], indices: Sequence[int], rows: Sequence[int], shape: Shape) -> Batch:
    """Return a batch that holds the examples' prompts. `rows` gives the row of each prompt, in order."""
    ids, types, positions, sequences, owners = np.zeros((5, shape.rows, shape.length), np.int32)
    output_positions = np.zeros((shape.rows, shape.outputs_per_row), np.int32)
    targets, members = np.full_like(output_positions, -1), np.zeros(shape.examples, np.int32)
    slots = np.zeros((shape.examples, sum(len(prompt.output_positions) for prompt in examples[0])), np.int32)
    tokens_used, outputs_used = [0] * shape.rows, [0] * shape.rows
    counting, next_row = np.arange(shape.length), iter(rows)
    for number, (example, index) in enumerate(zip(examples, _distinct(indices), strict=True)):
        example_slots = []
        for nth, prompt in enumerate(example):
            row = next(next_row)
            start = tokens_used[row]
            stop = tokens_used[row] = start + len(prompt.ids)
            ids[row, start:stop] = prompt.ids
            positions[row, start:stop] = counting[: stop - start]
            sequences[row, start:stop] = index * len(example) + nth + 1
            owners[row, start:stop] = number
            if prompt.second_type_from:
                types[row, start + prompt.second_type_from : stop] = 1
            for kind, (column, position) in enumerate(prompt.parts, TRUNK):
                types[row, start + column : stop] = kind
                positions[row, start + column : stop] = position + counting[: stop - start - column]
            computed, first = prompt.computed, outputs_used[row]
            outputs_used[row] += len(computed)
            output_positions[row, first : outputs_used[row]] = [start + at for at in computed]
            example_slots += [
                row * shape.outputs_per_row + first + computed.index(output) for output in prompt.output_positions
            ]
            if prompt.scored:
                wanted = dict(prompt.scored)
                targets[row, first : outputs_used[row]] = [wanted.get(at, -1) for at in computed]
        slots[number], members[number] = example_slots, example[0].member
    padded_indices = np.array([*indices, *[-1] * (shape.examples - len(indices))], np.int32)
    return Batch(
        Tokens(ids, types, positions, sequences, output_positions), slots, padded_indices, owners, members, targets
    )


def _distinct(indices: Sequence[int]) -> Sequence[int]:
    """Give a new index to each repeat of an example, so that two copies in one row do not attend to each other."""
    if len(set(indices)) == len(indices):
        return indices
    copies, stride = defaultdict[int, Iterator[int]](count), max(indices) + 1
    return [index + stride * next(copies[index]) for index in indices]


def one_example_a_row(
    examples: Sequence[Example], length: int | None = None, outputs: int | None = None
) -> ModelInputs:
    """Pack each example into a separate row, so that users can slice and shard the rows.

    `length` and `outputs` fix the number of tokens and of output positions in a row. By default they are chosen to fit
    the examples.
    """
    rows = [at for at, example in enumerate(examples) for _ in example]
    length = length or bucket(max(sum(len(prompt.ids) for prompt in example) for example in examples))
    outputs = outputs or most_outputs_in_a_row(examples, rows)
    batch = pack(examples, range(len(examples)), rows, Shape(len(examples), length, outputs, len(examples)))
    return ModelInputs(*batch.tokens, batch.slots % outputs)


def as_batch(inputs: ModelInputs) -> Batch:
    """Convert the result of `one_example_a_row` into the `Batch` that the engine takes. This also works in `jit`."""
    (rows, length), outputs = inputs.ids.shape, inputs.output_positions.shape[1]
    numbers = np.arange(rows, dtype=np.int32)
    owners, no_targets = np.repeat(numbers[:, None], length, axis=1), np.full((rows, outputs), -1, np.int32)
    return Batch(inputs.tokens, inputs.outputs + outputs * numbers[:, None], numbers, owners, 0 * numbers, no_targets)
