"""Heads, which turn the hidden states at the output positions into class logits."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from jaxprompt.engine.network import WORD_IDS, Network
from jaxprompt.functional import soft_verbalizer_logits
from jaxprompt.models import Params, Precision
from jaxprompt.models.transformer import Transformer
from jaxprompt.prompts.packing import Batch

WORD_WEIGHTS = "head.word_weights"
CLASS_VECTORS = "head.class_vectors"
CLASS_BIASES = "head.class_biases"


@dataclass(frozen=True)
class WordHead:
    """A head that scores the label words with the backbone's language-model head."""

    needs_vocabulary: bool = False
    """Whether the words' scores are log-probabilities over the whole vocabulary, rather than raw logits."""
    uses_mlm = True

    def __call__(self, transformer: Transformer, params: Params, hidden: Array, precision: Precision) -> Array:
        if self.needs_vocabulary:
            scores = jax.nn.log_softmax(transformer.word_logits(hidden, None, precision))[..., params[WORD_IDS]]
        else:
            scores = transformer.word_logits(hidden, params[WORD_IDS], precision)
        return jnp.einsum("bmu,muc->bc", scores, params[WORD_WEIGHTS], precision="highest")


@dataclass(frozen=True)
class VectorHead:
    """A linear head, with one trained vector for each class, on the mean over the output positions."""

    uses_mlm: bool = False
    """Whether the head's input is the MLM head's features, as for label words, rather than the last hidden states."""
    needs_vocabulary = False

    def __call__(self, transformer: Transformer, params: Params, hidden: Array, precision: Precision) -> Array:
        features = transformer.word_features(hidden, precision) if self.uses_mlm else hidden
        return soft_verbalizer_logits(features.mean(axis=1), params[CLASS_VECTORS], params[CLASS_BIASES])


def class_count(params: Params) -> int:
    """Return the number of classes, from the shape of the head's parameters."""
    return params[CLASS_BIASES if CLASS_BIASES in params else WORD_WEIGHTS].shape[-1]


def vocabulary_logits(network: Network, params: Params, batch: Batch) -> Array:
    """Return the `[B, V]` logits of the whole vocabulary at each example's first mask."""
    return network.transformer(params).word_logits(network.hidden(params, batch), None, network.precision)[:, 0]
