"""Two ways to shrink a training problem without changing its answer. Both renumber the examples' tokens."""

from collections.abc import Sequence
from dataclasses import replace

import jax.numpy as jnp
import numpy as np

from jaxprompt.engine import prediction
from jaxprompt.engine.network import CACHED_STATES, WORD_IDS, Network
from jaxprompt.models import Params
from jaxprompt.models.encoder import VOCABULARY_TABLES
from jaxprompt.prompts.encoding import Example
from jaxprompt.prompts.packing import bucket

_CACHE_BYTES = 2**30


def keep_active_rows(params: Params, examples: Sequence[Example]) -> tuple[Params, list[Example], np.ndarray]:
    """Cut the vocabulary down to the tokens that occur. Adam never moves a row that gets no gradient.

    Returns the smaller parameters, the renumbered examples, and the tokens kept.
    """
    word_ids = np.asarray(params.get(WORD_IDS, np.zeros(0, np.int32)))
    kept = np.unique(np.concatenate([word_ids, *(prompt.ids for example in examples for prompt in example)]))
    padded = np.resize(kept, bucket(max(len(kept), 1024), 1))
    small = {name: array[padded] if name in VOCABULARY_TABLES else array for name, array in params.items()}
    if WORD_IDS in params:
        small[WORD_IDS] = jnp.asarray(np.searchsorted(kept, word_ids))
    renumbered = [
        tuple(prompt._replace(ids=np.searchsorted(kept, prompt.ids).tolist()) for prompt in example)
        for example in examples
    ]
    return small, renumbered, kept


def worth_caching(network: Network, examples: Sequence[Example], visits: int) -> bool:
    tokens = sum(len(prompt.ids) for example in examples for prompt in example)
    return visits > len(examples) and 4 * tokens * network.config.width <= _CACHE_BYTES


def cache_quiet_layers(
    network: Network, params: Params, examples: Sequence[Example]
) -> tuple[Network, Params, list[Example]]:
    """Run the frozen layers once, and number each token by its row in their output."""
    prompts = [prompt for example in examples for prompt in example]
    # Sequence n starts at row starts[n]. Padding is sequence 0, and shares row 0.
    starts = np.cumsum([0, 1, *(len(prompt.ids) for prompt in prompts)])
    states = np.zeros((bucket(max(int(starts[-1]), 4096), 1), network.config.width), np.float32)
    for batch, output in prediction.run(network, params, examples, Network.lower_states):
        states[starts[batch.tokens.sequences] + batch.tokens.positions] = output
    spans = map(range, starts[1:], starts[2:])
    renumbered = [tuple(prompt._replace(ids=list(next(spans))) for prompt in example) for example in examples]
    return replace(network, cached=True), {**params, CACHED_STATES: jnp.asarray(states)}, renumbered
