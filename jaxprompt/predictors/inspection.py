"""Reports of the prompts that a model is given, and of the words that it predicts at their masks."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxprompt.engine.network import Network
from jaxprompt.methods.core.protocols import ModelLike
from jaxprompt.models import Params
from jaxprompt.prompts.encoding import Row
from jaxprompt.prompts.packing import Batch


def inspect_rows(model: ModelLike, rows: Sequence[Row], top_words: int) -> list[dict[str, Any]]:
    """Return a report for each row: its prompt with one token at each mask, and the likeliest words at the masks."""
    template_encoder, tokenizer, masks = model.template_encoder, model.tokenizer, model.template_encoder.template.masks
    reports: list[dict[str, Any]] = []
    examples = []
    for row, (kept, shown) in zip(
        rows, template_encoder.fit(rows, model.passes, model.demonstrations(rows)), strict=True
    ):
        prompt = template_encoder.join(kept, [[tokenizer.mask]] * masks, shown)
        whole = tokenizer.encode([field.render(row[field.name]) for field in template_encoder.fields])
        truncated = {
            field.name: {
                "tokens": len(ids) - len(part),
                "text": tokenizer.decode(ids[field.kept_from_start(len(part)) :][: len(ids) - len(part)]),
            }
            for field, ids, part in zip(template_encoder.fields, whole, kept, strict=True)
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
        probabilities = model.run(examples, _word_probabilities)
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
    return jax.nn.softmax(network.transformer(params).word_logits(hidden, None, network.precision))
