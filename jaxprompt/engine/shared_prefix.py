"""Prediction with a causal model, in which the tokens that open most of the prompts are run once."""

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
_STEP = 4  # texts may start alike by chance, and each length of prefix compiles anew


class SharedPrefix:
    """It keeps the latest prefix's keys and values, and so belongs to one set of weights."""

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
        """As `prediction.predict`."""
        openings = [prompt.ids[: prompt.output_positions[0]] for (prompt,) in examples]
        sharing = self._sharing(openings)
        if 2 * len(sharing) <= len(openings):
            self._choose(network, params, openings + self._latest)
            sharing = self._sharing(openings)
        self._latest = openings[-1:]  # so that rows which come one at a time share a prefix too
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
        """The prefix that saves the most tokens. Some prompts may have lost demonstrations to make room."""
        ids: list[int] = []
        ordered, best = sorted(openings), 0
        for count in {max(2, int(share * len(ordered))) for share in _SHARES}:
            # Prompts that share a prefix are neighbours once sorted.
            longest: list[int] = max(map(_common_start, ordered, ordered[count - 1 :]), key=len, default=[])
            best, ids = max((best, ids), (count * (length := len(longest) // _STEP * _STEP), longest[:length]))
        if len(ids) >= _SHORTEST:
            shape = Shape(network.placement.size, len(ids), 1, 1)
            batch = pack([(Prompt(ids, [0], parts=((0, 0),)),)], [0], [0], shape)
            own = prediction_step(Network.keys_and_values, network, params, batch)
            self._ids = ids
            self._keys_and_values = jnp.concatenate([params[PREFIXES], own], axis=2) if PREFIXES in params else own


def _common_start(first: list[int], second: list[int]) -> list[int]:
    return [token for token, _ in takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))]


def _without(prompt: Prompt, count: int) -> Prompt:
    branches = ((column - count, position) for column, position in prompt.parts[1:])
    return prompt._replace(
        ids=prompt.ids[count:],
        output_positions=[read - count for read in prompt.output_positions],
        parts=((0, count), *branches),
        scored=tuple((place - count, token) for place, token in prompt.scored),
    )
