"""AutoPrompt (Shin et al. 2020), which replaces a template's `{soft}` tokens with words chosen by gradients."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxprompt import functional as F
from jaxprompt.engine import prediction
from jaxprompt.engine.network import SOFT_VECTORS, Network
from jaxprompt.engine.placement import to_host
from jaxprompt.errors import JaxpromptError
from jaxprompt.methods.core.memory import LabelledRows
from jaxprompt.methods.soft_prompts import soft_count
from jaxprompt.models import Params
from jaxprompt.predictors.prompt_model import PromptModel
from jaxprompt.prompts.packing import Batch
from jaxprompt.prompts.template import fill_soft

_CANDIDATES = 10
_RIGHT_WORDS = "triggers.right_words"


def find_triggers(model: PromptModel, data: LabelledRows, iterations: int) -> Iterator[str | None]:
    """After each iteration, yield the template with its trigger words if the loss has improved, or else None.

    Triggers start as mask tokens. Any that are still masks are left out of the template.
    """
    tokenizer, network, random = model.tokenizer, model.network, np.random.default_rng([model.task.seed, 10])
    firsts = [
        [ids[0] for ids in tokenizer.encode([f" {word}" for word in choices])] for choices in model.task.words or ()
    ]
    if len({token for first_ids in firsts for token in first_ids}) < sum(len(set(first_ids)) for first_ids in firsts):
        raise JaxpromptError(
            "Triggers are judged on each label word's first token, which two classes share. Choose other words."
        )
    right = np.array([first_ids + [-1] * (max(map(len, firsts)) - len(first_ids)) for first_ids in firsts], np.int32)[
        data.labels
    ]
    words = tokenizer.whole_words
    allowed = np.array([token for token, word in words.items() if not word[0].isupper() and token not in right])
    table, params = to_host(model.backbone.params["embeddings.words"]), model.prediction_params()
    examples = model.template_encoder.examples(data.rows, [[1]])

    def with_triggers(triggers: np.ndarray) -> Params:
        return params | model.placement.put({SOFT_VECTORS: table[triggers], _RIGHT_WORDS: right})

    def loss(triggers: np.ndarray) -> float:
        return float(prediction.predict(network, with_triggers(triggers), examples, _losses).mean())

    triggers = np.full(soft_count(model), tokenizer.mask)
    least = loss(triggers)
    for position in np.concatenate([random.permutation(len(triggers)) for _ in range(iterations)])[:iterations]:
        gradient = np.sum(
            [part for _, part in prediction.run(network, with_triggers(triggers), examples, _gradient)], 0
        )
        ranked = allowed[np.argsort(-np.asarray(F.hotflip_scores(table, gradient[position]))[allowed])]
        tried = [np.where(np.arange(len(triggers)) == position, token, triggers) for token in ranked[:_CANDIDATES]]
        losses = list(map(loss, tried))
        if improved := min(losses) < least:
            least, triggers = min(losses), tried[np.argmin(losses)]
        yield fill_soft(model.task.template.text, map(words.get, triggers.tolist())) if improved else None


def _losses(network: Network, params: Params, batch: Batch) -> Array:
    logits = network.transformer(params).word_logits(network.read(params, batch)[:, :1], None, network.precision)
    return F.word_set_loss(logits[:, 0], params[_RIGHT_WORDS][batch.indices], where=jnp.asarray(batch.indices) >= 0)


def _gradient(network: Network, params: Params, batch: Batch) -> Array:
    return jax.grad(lambda vectors: _losses(network, params | {SOFT_VECTORS: vectors}, batch).sum())(
        params[SOFT_VECTORS]
    )
