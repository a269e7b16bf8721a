"""Two optimisations that make training cheaper without changing its result.

"Active rows" cuts the vocabulary down to the tokens that occur. "Cached states" runs the frozen layers only once. Both
renumber the token ids in the prompts.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from jax import Array

from jaxprompt.engine import prediction
from jaxprompt.engine.network import CACHED_STATES, WORD_IDS, Network
from jaxprompt.engine.placement import to_host
from jaxprompt.engine.prediction import Progress, no_progress
from jaxprompt.engine.training.batch_plan import (
    CACHE_BYTES,
    BatchPlan,
    Layout,
    can_cache,
    distinct_prompts,
    identity,
    state_rows,
)
from jaxprompt.engine.training.recipe import Recipe
from jaxprompt.models import Params
from jaxprompt.models.quantized import Quantized
from jaxprompt.models.transformer import VOCABULARY_TABLES
from jaxprompt.prompts.encoding import Example, Prompt

NewIds = Mapping[Hashable, list[int]]


class Shrunk(NamedTuple):
    """The network, parameters and batch plan after a shortcut has been applied."""

    network: Network
    params: Params
    plan: BatchPlan
    rows: np.ndarray | None
    """The original ids of the tokens that were kept, or None if the vocabulary was not cut down."""


class StateCache:
    """A cache of the frozen layers' output for recent sets of prompts. It is valid for only one backbone."""

    def __init__(self, exact_sizes: bool = True) -> None:
        """If `exact_sizes` is False, a table of another size may be reused, which can cost an extra compilation."""
        self._tables: dict[tuple[Hashable, int], tuple[Array, NewIds]] = {}
        self._exact_sizes, self._made = exact_sizes, 0

    def clear(self) -> None:
        self._tables.clear()

    def cached(
        self, network: Network, params: Params, prompts: Sequence[Prompt], rows: int, progress: Progress = no_progress
    ) -> tuple[Network, Params, NewIds]:
        """Run the layers without dropout on `prompts`, unless their output is already cached.

        Return a network and parameters that use the cached output, and each prompt's new token ids, which are row
        indices into that output.
        """
        distinct = distinct_prompts(prompts)
        int8 = any(isinstance(array, Quantized) for array in params.values())
        kind = network.placement, network.precision, int8, network.layers_without_dropout, rows * self._exact_sizes
        holding = (key for key, (_, ids) in self._tables.items() if key[0] == kind and ids.keys() >= distinct.keys())
        if key := next(holding, None):
            table, new_ids = self._tables.pop(key)
        else:
            table, new_ids = _run_frozen_layers(network, params, distinct, rows, progress)
        while self._tables and table.nbytes + sum(kept.nbytes for kept, _ in self._tables.values()) > CACHE_BYTES:
            del self._tables[next(iter(self._tables))]
        self._made += 1
        self._tables[kind, self._made] = table, new_ids
        return replace(network, cached=True), params | {CACHED_STATES: table}, new_ids

    def above(
        self,
        frozen_layers: int,
        network: Network,
        params: Params,
        examples: Sequence[Example],
        progress: Progress = no_progress,
    ) -> tuple[Network, Params, Sequence[Example]]:
        """Return a network, parameters and examples that give the same predictions from cached hidden states.

        The output of the bottom `frozen_layers` layers is cached, so other models that freeze them can reuse it.
        """
        prompts = [prompt for example in examples for prompt in example]
        tokens = sum(len(prompt.ids) for prompt in prompts)
        if not can_cache(network, tokens):
            return network, params, examples
        quiet = replace(network, layers_without_dropout=frozen_layers)
        network, params, new_ids = self.cached(quiet, params, prompts, state_rows(tokens), progress)
        return network, params, _renumber(examples, new_ids)


def _run_frozen_layers(
    network: Network, params: Params, distinct: Mapping[Hashable, Prompt], rows: int, progress: Progress
) -> tuple[Array, NewIds]:
    # Sequence n starts at row starts[n]. Padding is sequence 0, and reads row 0.
    starts = np.cumsum([0, 1, *(len(prompt.ids) for prompt in distinct.values())])
    states = np.zeros((rows, network.config.width), np.float32)
    alone = [
        (prompt._replace(output_positions=prompt.output_positions[:1], scored=()),) for prompt in distinct.values()
    ]
    for batch, output in prediction.run(network, params, alone, Network.states):
        # A generative model's positions can restart, so this relies on each sequence being contiguous and in order.
        real = np.asarray(batch.tokens.sequences) > 0
        sequences = batch.tokens.sequences[real]
        _, firsts, owners = np.unique(sequences, return_index=True, return_inverse=True)
        states[starts[sequences] + np.arange(len(sequences)) - firsts[owners]] = output[real]
        progress(len(firsts))
    new_ids = dict(zip(distinct, map(list, map(range, starts[1:], starts[2:])), strict=True))
    return network.placement.put_array(CACHED_STATES, states), new_ids


def shrink(
    network: Network, params: Params, plan: BatchPlan, recipe: Recipe, layout: Layout, states: StateCache
) -> Shrunk:
    """Apply the layout's shortcut, if it has one, to the network, the parameters and the batch plan."""
    kept = None
    if recipe.train_layers != "all" and not recipe.frozen_dropout:
        network = replace(network, layers_without_dropout=network.config.depth - recipe.train_layers)
    if layout.shortcut == "active rows":
        params, new_ids, kept = _keep_active_rows(params, plan.prompts(), layout.table_rows)
    elif layout.shortcut == "cached states":
        network, params, new_ids = states.cached(network, params, plan.prompts(), layout.table_rows)
    else:
        return Shrunk(network, params, plan, None)
    plan = plan._replace(
        drawn=[part._replace(examples=_renumber(part.examples, new_ids)) for part in plan.drawn],
        dev=plan.dev and plan.dev._replace(examples=_renumber(plan.dev.examples, new_ids)),
        refreshed=_renumber(plan.refreshed, new_ids),
    )
    return Shrunk(network, network.placement.put(params), plan, kept)


def _renumber(examples: Sequence[Example], new_ids: NewIds) -> list[Example]:
    return [tuple(prompt._replace(ids=new_ids[identity(prompt)]) for prompt in example) for example in examples]


def _keep_active_rows(params: Params, prompts: Sequence[Prompt], rows: int) -> tuple[Params, NewIds, np.ndarray]:
    """Cut the vocabulary down to the tokens that occur. Adam never moves a row that gets no gradient."""
    distinct = {key: np.array(prompt.ids) for key, prompt in distinct_prompts(prompts).items()}
    word_ids = to_host(params.get(WORD_IDS, np.zeros(0, np.int32)))
    kept = np.unique(np.concatenate([word_ids, *distinct.values()]))
    kept = kept[kept >= 0]
    padded = np.resize(kept, rows)
    small = {name: array[padded] if name in VOCABULARY_TABLES else array for name, array in params.items()}
    if WORD_IDS in params:
        small[WORD_IDS] = np.searchsorted(kept, word_ids).astype(np.int32)
    new_ids = {key: np.where(ids < 0, ids, np.searchsorted(kept, ids)).tolist() for key, ids in distinct.items()}
    return small, new_ids, kept
