"""Sentence embeddings from a frozen encoder of a supported family, as sentence-transformers computes them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np
from jax import Array

from jaxprompt.engine.network import Network, pooled_states
from jaxprompt.engine.prediction import predict
from jaxprompt.errors import JaxpromptError
from jaxprompt.methods.core.heads import VectorHead
from jaxprompt.methods.core.memory import Memory, row_text
from jaxprompt.models import Backbone, Params, locate, read_backbone
from jaxprompt.models.sentence_modules import SentenceModules, read_sentence_modules
from jaxprompt.prompts.encoding import TemplateEncoder
from jaxprompt.prompts.packing import Batch
from jaxprompt.prompts.template import parse_template
from jaxprompt.prompts.tokenizer import Tokenizer

DEFAULT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
_MAX_LENGTH = 256


def with_pinned_encoder(component: Any) -> Any:
    """Return a copy of the component with `encoder_revision` filled in, so that a saved model keeps its encoder."""
    source = locate(component.encoder, component.encoder_revision)
    return replace(component, encoder=source.name, encoder_revision=source.revision)


def embed_with_memory(
    model: str, revision: str | None, memory: Memory, texts: Sequence[str]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the embeddings of `texts` and those of the stored rows. The latter are cached in `memory`."""
    if model not in memory.cache:
        memory.cache[model] = embed_sentences(model, revision, [row_text(row) for row in memory.rows])
    return embed_sentences(model, revision, texts), memory.cache[model]


def embed_sentences(model: str, revision: str | None, texts: Sequence[str]) -> np.ndarray:
    """Return the `[N, D]` embeddings of `texts`, normalised to unit length."""
    backbone, template_encoder, modules = _load(model, revision)
    places = {text: at for at, text in enumerate(dict.fromkeys(texts))}
    examples = template_encoder.examples([{"text": modules.prefix + text.strip()} for text in places], [[]])
    pooled = predict(Network(backbone.config, VectorHead()), backbone.params, examples, _Pooled(modules.pooling))
    return modules.project(pooled)[[places[text] for text in texts]]


@lru_cache(maxsize=1)
def _load(model: str, revision: str | None) -> tuple[Backbone, TemplateEncoder, SentenceModules]:
    source = locate(model, revision)
    if source.config.kind != "masked":
        raise JaxpromptError(f"{model} is generative, and cannot be the encoder that measures similarity.")
    template_encoder = TemplateEncoder(
        parse_template("{text}"), Tokenizer(source), min(_MAX_LENGTH, source.config.max_length)
    )
    return read_backbone(source, mlm_head=False), template_encoder, read_sentence_modules(source)


@dataclass(frozen=True)
class _Pooled:
    """An output function that pools each example's last hidden states into a sentence embedding."""

    modes: tuple[str, ...]

    def __call__(self, network: Network, params: Params, batch: Batch) -> Array:
        return pooled_states(batch, network.states(params, batch), self.modes)
