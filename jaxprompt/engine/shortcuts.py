"""Two ways to shrink a training problem without changing its answer. Both renumber the prompts' tokens."""

from collections.abc import Hashable, Sequence
from dataclasses import replace

import jax.numpy as jnp
import numpy as np

from jaxprompt.engine import prediction
from jaxprompt.engine.network import CACHED_STATES, WORD_IDS, Network
from jaxprompt.engine.recipe import Recipe, Shortcuts
from jaxprompt.models import Params
from jaxprompt.models.encoder import VOCABULARY_TABLES
from jaxprompt.prompts.encoding import Example, Prompt
from jaxprompt.prompts.packing import bucket

_CACHE_BYTES = 2**30
Groups = Sequence[Sequence[Example]]


def shrink(
    network: Network, params: Params, groups: Groups, recipe: Recipe, allowed: Shortcuts
) -> tuple[Network, Params, Groups, np.ndarray | None]:
    """Take whichever shortcut is valid. `groups` holds every example that the fit will run, as often as it will.

    The last result lists the tokens kept, if the vocabulary was cut down.
    """
    uses = [prompt for group in groups for example in group for prompt in example]
    distinct = {_identity(prompt): prompt for prompt in uses}
    prompts, kept = list(distinct.values()), None
    if recipe.train_layers == "all":
        reads_all = network.head.needs_vocabulary or any(plugin.needs_vocabulary for plugin in network.plugins)
        if reads_all or not allowed.active_rows:
            return network, params, groups, None
        params, new_ids, kept = _keep_active_rows(params, prompts)
    elif recipe.frozen_dropout:
        return network, params, groups, None
    else:
        network = replace(network, quiet_layers=network.config.depth - recipe.train_layers)
        fits = 4 * sum(len(prompt.ids) for prompt in prompts) * network.config.width <= _CACHE_BYTES
        valid = not any(plugin.changes_input for plugin in network.plugins)
        if not (allowed.cache_frozen and valid and fits and len(uses) > 1.1 * len(prompts)):
            return network, params, groups, None
        params, new_ids = _cache_quiet_layers(network, params, prompts)
        network = replace(network, cached=True)
    ids = dict(zip(distinct, new_ids, strict=True))
    renumbered = [
        [tuple(part._replace(ids=ids[_identity(part)]) for part in example) for example in group] for group in groups
    ]
    return network, params, renumbered, kept


def _identity(prompt: Prompt) -> Hashable:
    return tuple(prompt.ids), prompt.second_type_from


def _keep_active_rows(params: Params, prompts: list[Prompt]) -> tuple[Params, list[list[int]], np.ndarray]:
    """Cut the vocabulary down to the tokens that occur. Adam never moves a row that gets no gradient."""
    word_ids = np.asarray(params.get(WORD_IDS, np.zeros(0, np.int32)))
    kept = np.unique(np.concatenate([word_ids, *(prompt.ids for prompt in prompts)]))
    kept = kept[kept >= 0]
    padded = np.resize(kept, bucket(max(len(kept), 1024), 1))
    small = {name: array[padded] if name in VOCABULARY_TABLES else array for name, array in params.items()}
    if WORD_IDS in params:
        small[WORD_IDS] = jnp.asarray(np.searchsorted(kept, word_ids))
    every = (np.array(prompt.ids) for prompt in prompts)
    return small, [np.where(ids < 0, ids, np.searchsorted(kept, ids)).tolist() for ids in every], kept


def _cache_quiet_layers(network: Network, params: Params, prompts: list[Prompt]) -> tuple[Params, list[list[int]]]:
    """Run the frozen layers once, and number each token by its row in their output."""
    # Sequence n starts at row starts[n]. Padding is sequence 0, and shares row 0.
    starts = np.cumsum([0, 1, *(len(prompt.ids) for prompt in prompts)])
    states = np.zeros((bucket(max(int(starts[-1]), 4096), 1), network.config.width), np.float32)
    alone = [(prompt._replace(reads=[0]),) for prompt in prompts]
    for batch, output in prediction.run(network, params, alone, Network.states):
        states[starts[batch.tokens.sequences] + batch.tokens.positions] = output
    return params | {CACHED_STATES: jnp.asarray(states)}, list(map(list, map(range, starts[1:], starts[2:])))
