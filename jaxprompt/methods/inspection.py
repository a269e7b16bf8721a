"""What the model is shown, and what it makes of it."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax import Array

from jaxprompt.engine.network import Network
from jaxprompt.models import Params
from jaxprompt.prompts.encoding import Row
from jaxprompt.prompts.packing import Batch

if TYPE_CHECKING:
    from jaxprompt.methods.learner import Learner


def inspect_rows(learner: "Learner", rows: Sequence[Row], top_words: int) -> list[dict[str, Any]]:
    """Each row's prompt, with one token at each mask, and the likeliest words there."""
    filler, tokenizer, masks = learner.filler, learner.tokenizer, learner.filler.template.masks
    reports: list[dict[str, Any]] = []
    examples = []
    for row, (kept, shown) in zip(rows, filler.fit(rows, learner.passes, learner.demonstrations(rows)), strict=True):
        prompt = filler.join(kept, [[tokenizer.mask]] * masks, shown)
        whole = tokenizer.encode([field.render(row[field.name]) for field in filler.fields])
        truncated = {
            field.name: {
                "tokens": len(ids) - len(part),
                "text": tokenizer.decode(ids[field.kept_from_start(len(part)) :][: len(ids) - len(part)]),
            }
            for field, ids, part in zip(filler.fields, whole, kept, strict=True)
            if len(ids) > len(part)
        }
        examples.append((prompt,))
        ids = prompt.ids[: prompt.parts[1][0]] if len(prompt.parts) > 1 else prompt.ids  # without the answers
        reports.append(
            {
                "prompt": tokenizer.decode(ids),
                "tokens": tokenizer.spell(ids),
                "truncated": truncated,
                "top_words": [],
            }
        )
    if masks:
        probabilities = learner.run(examples, _word_probabilities)
        for report, at_masks in zip(reports, probabilities, strict=True):
            report["top_words"] = [
                [
                    [tokenizer.decode([word]).strip(), float(shares[word])]
                    for word in np.argsort(-shares)[:top_words].tolist()
                ]
                for shares in at_masks[:masks]
            ]
    return reports


def _word_probabilities(network: Network, params: Params, batch: Batch) -> Array:
    hidden = network.hidden(params, batch)
    return jax.nn.softmax(network.encoder(params).word_logits(hidden, None, network.precision))
