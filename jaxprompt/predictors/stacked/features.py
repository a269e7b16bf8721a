"""The features that a frozen model (a reader) gives for a row, which are two vectors concatenated.

A prompted model gives the vector from which it predicts the word at the mask, and the mean of its last hidden states. A
sentence encoder gives its embedding, and the mean of its hidden states at two thirds of its depth, which keep more of
the text's surface form.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxprompt.engine.network import Network, mean_states, pooled_states
from jaxprompt.engine.placement import to_host
from jaxprompt.engine.prediction import Progress, no_progress, predict
from jaxprompt.functional._numerics import unit_length
from jaxprompt.models import Params
from jaxprompt.models.blocks import at_outputs
from jaxprompt.models.config import ENCODED
from jaxprompt.models.sentence_modules import SentenceModules
from jaxprompt.predictors.base import require_finite
from jaxprompt.predictors.prompt_model import PromptModel
from jaxprompt.prompts.encoding import Row
from jaxprompt.prompts.packing import Batch

_ROWS_ASKED = 256


def is_prompted(reader: PromptModel) -> bool:
    """Return whether the reader is a prompted model, rather than a sentence encoder."""
    return reader.task.method.framing.uses_mask


def read_features(
    readers: Sequence[PromptModel], rows: Sequence[Row], progress: Progress = no_progress
) -> list[np.ndarray]:
    """Return the `[N, D]` features of each reader. Readers of the same model share batches, and so compile once."""
    groups: dict[tuple[str, int], list[PromptModel]] = {}
    for reader in readers:
        groups.setdefault((reader.source.name, reader.task.template.masks), []).append(reader)
    found: dict[PromptModel, np.ndarray] = {}
    for group in groups.values():
        examples = [example for reader in group for example in reader.examples(rows)]
        modules = group[0].sentence_modules or SentenceModules()
        together = predict(
            group[0].network, group[0].prediction_params(), examples, _Features(modules.pooling), progress
        )
        require_finite(together)
        if not is_prompted(group[0]):
            pooled, middle = split_features(group[0], together)
            together = np.concatenate([modules.project(pooled), middle], axis=1)
        found |= zip(group, np.split(together, len(group)), strict=True)
    return [found[reader] for reader in readers]


def split_features(reader: PromptModel, features: np.ndarray) -> list[np.ndarray]:
    """Split a reader's features into its two vectors. The second is as wide as the model."""
    return np.split(features, [features.shape[1] - reader.source.config.width], axis=1)


def vector_widths(reader: PromptModel) -> tuple[int, int]:
    """Return the sizes of a reader's two vectors."""
    width, modules = reader.source.config.width, reader.sentence_modules or SentenceModules()
    return len(modules.layers[-1].bias) if modules.layers else len(modules.pooling) * width, width


def word_vectors(reader: PromptModel, words: Sequence[str]) -> np.ndarray:
    """Return the `[W, D]` mean output embedding of each word's tokens, for a prompted reader."""
    spellings = [ids or [reader.tokenizer.mask] for ids in reader.tokenizer.encode([f" {word}" for word in words])]
    vectors = to_host(_decoder(reader)[0][np.concatenate(spellings)])
    return np.stack(
        [token_vectors.mean(axis=0) for token_vectors in np.split(vectors, np.cumsum(list(map(len, spellings)))[:-1])]
    )


def likeliest_answers(reader: PromptModel, features: np.ndarray, count: int) -> tuple[list[str], np.ndarray, float]:
    """Return a prompted reader's `count` likeliest answer tokens, their vectors, and their total mean probability."""
    table, biases = _decoder(reader)
    asked = features[:: len(features) // _ROWS_ASKED + 1, : table.shape[1]]
    shares, ids, vectors = map(to_host, _likeliest(asked, table, biases, int(count)))
    return [reader.tokenizer.decode([token]).strip() for token in ids.tolist()], vectors, float(shares.sum())


def middle_layer(depth: int) -> int:
    """Return the number of the layer at two thirds of `depth`, counting from 1."""
    return max(1, 2 * depth // 3)


def _decoder(reader: PromptModel) -> tuple[Array, Array]:
    return reader.network.transformer(reader.backbone.params).decoder()


@partial(jax.jit, static_argnums=3)
def _likeliest(features: Array, table: Array, biases: Array, count: int) -> tuple[Array, Array, Array]:
    logits = jnp.einsum("nd,vd->nv", features, table, precision="highest") + biases
    shares, ids = jax.lax.top_k(jax.nn.softmax(logits).mean(axis=0), count)
    return shares, ids, table[ids]


@dataclass(frozen=True)
class _Features:
    """An output function that computes a reader's two vectors for each example, and concatenates them."""

    pooling: tuple[str, ...]

    def __call__(self, network: Network, params: Params, batch: Batch) -> Array:
        config, states = network.config, network.every_state(params, batch)
        read = jnp.asarray(batch.tokens.types) == ENCODED if config.kind == "encoder-decoder" else True
        last = mean_states(batch, states[-1], read)
        if not config.mlm_head:
            pooled = last if self.pooling == ("mean",) else pooled_states(batch, states[-1], self.pooling)
            return jnp.concatenate(
                [pooled, unit_length(mean_states(batch, states[middle_layer(config.depth)]))], axis=1
            )
        hidden = network.by_example(at_outputs(states[-1], batch.tokens), batch)
        answer = network.transformer(params).word_features(hidden, network.precision).mean(axis=1)
        return jnp.concatenate([answer, unit_length(last)], axis=1)
