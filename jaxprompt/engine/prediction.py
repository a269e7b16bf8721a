"""The prediction loop, which packs examples into batches and runs the network on them."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxprompt.engine import hardware
from jaxprompt.engine.compilation import engine_settings, releasable
from jaxprompt.engine.network import Network
from jaxprompt.models import Params
from jaxprompt.models.config import PredictionPrecision
from jaxprompt.models.quantized import quantize
from jaxprompt.prompts.encoding import Example
from jaxprompt.prompts.packing import (
    Batch,
    Shape,
    bucket,
    cheapest_row_length,
    most_outputs_in_a_row,
    output_columns,
    pack,
    place,
)

Output = Callable[[Network, Params, Batch], Array]
Progress = Callable[[int], object]
"""A callback that receives the number of prompts that have finished since its last call."""

# Longer prompts are batched separately, so that a few long texts do not slow down attention for all the others.
_SHORT = 128
# This many examples are probably one chunk of a stream. Coarser shapes let its chunks share their compilations.
_MANY = 2048
_SHORTEST_SINGLE = 32
_BATCHES_IN_FLIGHT = 2
_CALL_TOKENS = 30  # the fixed cost of one call on a CPU, which reads all the weights, measured in tokens
_MOST_SCORED = 4096
_FUSED_HEADS = (16, 32, 64, 128)


def no_progress(done: int) -> None:
    pass


@releasable
@partial(jax.jit, static_argnames=("output", "network"))
def prediction_step(output: Output, network: Network, params: Params, batch: Batch) -> Array:
    return network.placement.everywhere(output(network, params, batch))


def predict(
    network: Network,
    params: Params,
    examples: Sequence[Example],
    output: Output = Network.logits,
    progress: Progress = no_progress,
) -> np.ndarray:
    """Return the result of `output` for each example, in order. `examples` must not be empty."""
    can_fuse = (
        network.precision == "bfloat16" and network.placement.size == 1 and network.config.head_size in _FUSED_HEADS
    )
    if can_fuse and (kernel := hardware.attention_kernel()):
        network = replace(network, config=replace(network.config, fused_attention=kernel))
    indices, values = [], []
    for batch, result in run(network, params, examples, output):
        real = np.asarray(batch.indices) >= 0
        indices.append(batch.indices[real])
        values.append(result[real])
        progress(len(indices[-1]))
    return np.concatenate(values)[np.argsort(np.concatenate(indices))]


def run(
    network: Network, params: Params, examples: Sequence[Example], output: Output
) -> Iterator[tuple[Batch, np.ndarray]]:
    """Yield each packed batch with the result of `output`. The host packs the next batches while the device works."""
    step, threads = partial(prediction_step, output, network, params), ThreadPoolExecutor(_BATCHES_IN_FLIGHT)
    threaded = len(examples) > 1 and hardware.gains_from_threads(network.placement.size)

    def start(batch: Batch) -> Callable[[], np.ndarray]:
        if threaded:
            with suppress(RuntimeError):  # once the main thread has ended, a pool takes no work
                return threads.submit(lambda: np.asarray(step(batch))).result
        return partial(np.asarray, step(batch))

    running: deque[tuple[Batch, Callable[[], np.ndarray]]] = deque()
    with engine_settings(), threads:
        for batch in batches(examples, network.config.width, network.placement.size):
            running.append((batch, start(batch)))
            if len(running) > _BATCHES_IN_FLIGHT:
                done, result = running.popleft()
                yield done, result()
        for done, result in running:
            yield done, result()


def batches(examples: Sequence[Example], width: int, devices: int = 1) -> Iterator[Batch]:
    """Pack the examples into batches, for a model whose hidden size is `width`."""
    lengths = np.array([max(len(prompt.ids) for prompt in example) for example in examples])
    budget = hardware.tokens_per_prediction_batch() * max(1, 768 // width) * devices
    if examples[0][0].scored:  # any token may need logits for the whole vocabulary
        budget = min(budget, _MOST_SCORED * devices)
    short = lengths <= _SHORT
    # A handful of short texts are better used to fill the gaps between long ones.
    tiers = [short, ~short] if lengths[short].sum() > lengths[~short].sum() / 4 else [lengths >= 0]
    for tier in tiers:
        if tier.any():
            yield from _batches_of_one_shape(examples, np.flatnonzero(tier), lengths[tier].tolist(), budget, devices)


def _batches_of_one_shape(
    examples: Sequence[Example], indices: np.ndarray, lengths: list[int], budget: int, devices: int
) -> Iterator[Batch]:
    """Pack the examples at `indices` into batches that all have the same shape.

    All prompts of an example must be in one batch. So the examples are packed by their longest prompt, and that
    arrangement of rows is repeated for each of their prompts.
    """
    tight = hardware.on_cpu() and len(examples) < _MANY
    sample = sorted(lengths, reverse=True)[:: len(lengths) // 1024 + 1]
    if len(examples) == 1:  # use few shapes, so that repeated single predictions soon stop compiling
        length = max(_SHORTEST_SINGLE, bucket(lengths[0]))
    else:
        length = cheapest_row_length([sample], 8 if tight else 2, devices)
    rows = np.array(place(lengths, length))
    lanes, needed = len(examples[0]), int(rows.max()) + 1
    most = max(1, budget // (length * lanes))
    if tight:  # smaller batches may leave the last one fuller
        sizes = range(min(most, needed), min(most, needed) // 3, -1)
        rows_per_lane = min(sizes, key=lambda size: -(-needed // size) * (size * length * lanes + _CALL_TOKENS))
    else:
        rows_per_lane = min(most, bucket(needed, 1))
    step = devices // math.gcd(devices, lanes)  # the devices share the rows equally
    rows_per_lane = -(-rows_per_lane // step) * step
    order = np.argsort(rows, kind="stable")
    groups = []
    for members in np.split(order, np.flatnonzero(np.diff(rows[order] // rows_per_lane)) + 1):
        prompt_rows = (rows[members, None] % rows_per_lane + np.arange(lanes) * rows_per_lane).ravel().tolist()
        groups.append(([examples[index] for index in indices[members]], indices[members].tolist(), prompt_rows))
    output_positions = max(most_outputs_in_a_row(group, prompt_rows) for group, _, prompt_rows in groups)
    shape = Shape(
        rows_per_lane * lanes,
        length,
        output_columns(output_positions, 2 if tight else 1),
        bucket(max(len(group[0]) for group in groups), 1),
    )
    return (pack(*group, shape) for group in groups)


def for_prediction(params: Params, precision: PredictionPrecision) -> Params:
    """Return `params` with the layers' matrices converted to `precision`, so that no batch has to convert them."""
    if precision == "float32":
        return params
    rounded = quantize if precision == "int8" else lambda array: array.astype(jnp.bfloat16)
    return {
        name: rounded(array) if name.startswith("layers.") and array.ndim == 2 else array
        for name, array in params.items()
    }
