"""The computations that `doctor` checks. Each runs a part of the engine on a small model with random weights."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from jaxprompt.engine import hardware
from jaxprompt.engine.decoding import Decoding, decode, new_vocabulary
from jaxprompt.engine.network import WORD_IDS, Network
from jaxprompt.engine.placement import STORE_KEYS, Placement
from jaxprompt.engine.prediction import for_prediction, predict
from jaxprompt.engine.training.batch_plan import plan_batches, plan_layout
from jaxprompt.engine.training.loop import train_together
from jaxprompt.engine.training.objective import Labelled, Objective
from jaxprompt.engine.training.recipe import Recipe
from jaxprompt.engine.training.run import Trial
from jaxprompt.errors import TrainingDiverged
from jaxprompt.functional import knn_search
from jaxprompt.methods.core.heads import WORD_WEIGHTS, WordHead
from jaxprompt.models import Config, Params, random_params
from jaxprompt.models.config import PredictionPrecision
from jaxprompt.prompts.encoding import Example, Prompt

MODEL = Config(vocabulary=4096, depth=2)
"""Two layers of roberta-base's size, which use the same kernels as the whole model."""
_CLASSES, _ROWS, _STEPS, _NEW_TOKENS = 4, 64, 8, 16
_QUERIES, _KEYS, _NEIGHBOURS = 64, 16384, 8


class Setup(NamedTuple):
    """The devices and the precision that a check runs with."""

    placement: Placement
    precision: PredictionPrecision = "float32"
    copies: int = 1
    """The number of times to repeat the rows of a prediction, so that an accelerator has enough work to be timed."""
    fused: bool = False
    """Whether attention uses a fused kernel."""
    together: bool = False
    """Whether several trials train under `vmap`, rather than one after another."""


class Work(NamedTuple):
    """A computation that is ready to run."""

    run: Callable[[], np.ndarray]
    """The function that does the work. It returns numbers that can be compared with those of another `Setup`."""
    amount: int
    unit: str


def prediction(setup: Setup, lengths: range = range(10, 50)) -> Work:
    """Classify rows of the given lengths."""
    network, params = _model(MODEL, setup)
    params, examples = for_prediction(params, setup.precision), _examples(lengths) * setup.copies

    def run() -> np.ndarray:
        logits = predict(network, params, examples).reshape(setup.copies, _ROWS, -1)
        return logits - logits.mean(axis=1, keepdims=True)  # only the part that depends on the text

    return Work(run, len(examples), "rows")


long_prediction = partial(prediction, lengths=range(120, 129))
"""Classify rows that are long enough for a fused attention kernel."""


def training(setup: Setup, trials: int = 1) -> Work:
    """Tune every weight, with dropout. The result is how far the biases moved, which every gradient affects."""
    network, params = _model(MODEL, setup)
    objective = Objective.classifying(Labelled(_examples(range(10, 50)), np.arange(_ROWS) % _CLASSES))
    recipe = Recipe(_STEPS, learning_rate=1e-4)
    plans = [plan_batches(objective, recipe, seed, None) for seed in range(trials)]
    layout, every = plan_layout(network, plans, recipe, _CLASSES), [Trial(params, objective, recipe, p) for p in plans]
    # A key's bias has no gradient but rounding noise, which Adam would magnify.
    biases = [name for name in params if name.startswith("layers.") and name.endswith("bias") and ".key." not in name]

    def run() -> np.ndarray:
        moves = []
        for group in [every] if setup.together else [[trial] for trial in every]:
            for outcome in train_together(network, group, layout):
                if isinstance(outcome, TrainingDiverged):
                    raise outcome
                moves += [np.subtract(*jax.device_get((outcome.trained_params[name], params[name]))) for name in biases]
        return np.concatenate(moves)

    return Work(run, trials * _STEPS, "steps")


def decoding(setup: Setup) -> Work:
    """Continue prompts by beam search with a causal model. The result is each beam's log-probability."""
    llama = {"pre_norm": True, "rms_norm": True, "gated": True, "bias": False, "tied_decoder": False}
    config = replace(MODEL, kind="causal", positions="rotary", token_types=0, key_heads=MODEL.heads // 2, **llama)  # type: ignore[arg-type]
    network, params = _model(config, setup)
    prompts = [(Prompt(prompt.ids, [len(prompt.ids) - 1], parts=((0, 0),)),) for (prompt,) in _examples(range(10, 16))]
    settings, vocabulary = Decoding(_NEW_TOKENS, width=2), new_vocabulary(network, ends=())

    def run() -> np.ndarray:
        written = decode(network, params, prompts[:8], settings, vocabulary)
        scores = np.array([[beam.log_probability for beam in beams] for beams in written])
        return scores - scores.mean()

    return Work(run, 8 * _NEW_TOKENS, "tokens")


def neighbours(setup: Setup) -> Work:
    """Search a store that is divided among the devices. The result is the neighbours' scores and indices."""
    random = np.random.default_rng(0)
    queries, keys = (random.standard_normal((rows, MODEL.width), np.float32) for rows in (_QUERIES, _KEYS))
    stored = setup.placement.put_array(STORE_KEYS, keys)

    def run() -> np.ndarray:
        scores, found = jax.device_get(_nearest(setup.placement, queries, stored))
        return np.stack([scores, 100 * found / _KEYS])

    return Work(run, _QUERIES, "queries")


@partial(jax.jit, static_argnums=0)
def _nearest(placement: Placement, queries: Array, keys: Array) -> tuple[Array, Array]:
    return placement.over_rows(partial(knn_search, k=_NEIGHBOURS), queries, keys)


def _model(config: Config, setup: Setup) -> tuple[Network, Params]:
    head = {WORD_IDS: np.arange(_CLASSES, dtype=np.int32), WORD_WEIGHTS: np.eye(_CLASSES, dtype=np.float32)[None]}
    params = setup.placement.put(_weights(config) | head)
    if setup.fused:
        config = replace(config, fused_attention=hardware.attention_kernel() or "xla")
    precision = hardware.fastest_precision() if setup.precision == "int8" else setup.precision
    return Network(config, WordHead(), precision, placement=setup.placement), params


@cache
def _weights(config: Config) -> Params:
    return jax.device_get(random_params(config, scale=config.width**-0.5))


def _examples(lengths: range) -> list[Example]:
    random = np.random.default_rng(0)
    return [
        (Prompt(random.integers(MODEL.vocabulary, size=length).tolist(), [length - 2]),)
        for length in random.choice(lengths, _ROWS).tolist()
    ]
