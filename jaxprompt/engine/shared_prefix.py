"""Prefix caching for causal models: the tokens that most prompts start with are run only once."""

from collections.abc import Callable, Sequence
from itertools import takewhile

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxprompt.engine.compilation import engine_settings
from jaxprompt.engine.network import PREFIXES, Network
from jaxprompt.engine.prediction import Output, predict, prediction_step
from jaxprompt.models import Params
from jaxprompt.prompts.encoding import Example, Prompt
from jaxprompt.prompts.packing import Shape, pack

_SHORTEST = 16
_SHARES = (1, 0.95, 0.8, 0.55)
_STEP = 4  # prefix lengths are rounded down, since texts may start alike by chance and each length recompiles


class SharedPrefix:
    """A cache of the keys and values of the latest shared prefix. It is valid for only one set of weights."""

    def __init__(self) -> None:
        self._ids: list[int] = []
        self._latest: list[list[int]] = []
        self._keys_and_values: Array | None = None

    def predict(
        self,
        network: Network,
        params: Params,
        examples: Sequence[Example],
        output: Output,
        progress: Callable[[int], object],
    ) -> np.ndarray:
        """Return the same result as `prediction.predict`, reusing the cached prefix for prompts that start with it."""
        openings = [prompt.ids[: prompt.output_positions[0]] for (prompt,) in examples]
        sharing = self._sharing(openings)
        if 2 * len(sharing) <= len(openings):
            self._choose(network, params, openings + self._latest)
            sharing = self._sharing(openings)
        self._latest = openings[-1:]  # kept so that examples predicted one at a time can also share a prefix
        if not sharing:
            return predict(network, params, examples, output, progress)
        shortened = [(_without(examples[at][0], len(self._ids)),) for at in sharing]
        found = [predict(network, params | {PREFIXES: self._keys_and_values}, shortened, output, progress)]
        if others := sorted(set(range(len(examples))) - set(sharing)):
            found.append(predict(network, params, [examples[at] for at in others], output, progress))
        return np.concatenate(found)[np.argsort([*sharing, *others])]

    def _sharing(self, openings: list[list[int]]) -> list[int]:
        return [at for at, ids in enumerate(openings) if self._ids and ids[: len(self._ids)] == self._ids]

    @engine_settings()
    def _choose(self, network: Network, params: Params, openings: list[list[int]]) -> None:
        """Find the prefix that saves the most tokens, and cache its keys and values if it is long enough.

        The prefix need not be common to all prompts, because long prompts may have had demonstrations removed to fit.
        """
        ids: list[int] = []
        ordered, best = sorted(openings), 0
        for count in {max(2, int(share * len(ordered))) for share in _SHARES}:
            # Prompts that share a prefix are neighbours once sorted.
            longest: list[int] = max(map(_common_start, ordered, ordered[count - 1 :]), key=len, default=[])
            best, ids = max((best, ids), (count * (length := len(longest) // _STEP * _STEP), longest[:length]))
        if len(ids) >= _SHORTEST:
            shape = Shape(network.placement.size, len(ids), 1, 1)
            batch = pack([(Prompt(ids, [0], parts=((0, 0),)),)], [0], [0], shape)
            computed = prediction_step(Network.keys_and_values, network, params, batch)
            self._ids = ids
            self._keys_and_values = (
                jnp.concatenate([params[PREFIXES], computed], axis=2) if PREFIXES in params else computed
            )


def _common_start(first: list[int], second: list[int]) -> list[int]:
    return [token for token, _ in takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))]


def _without(prompt: Prompt, count: int) -> Prompt:
    """Return the prompt without its first `count` tokens. The remaining tokens keep their positions."""
    branches = ((column - count, position) for column, position in prompt.parts[1:])
    return prompt._replace(
        ids=prompt.ids[count:],
        output_positions=[output - count for output in prompt.output_positions],
        parts=((0, count), *branches),
        scored=tuple((output_index - count, token) for output_index, token in prompt.scored),
    )
