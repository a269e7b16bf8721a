"""Choosing the order of demonstrations with no labels, by entropy (Lu et al. 2022)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import permutations
from typing import Any, Literal

import numpy as np
from numpy.random import Generator

from jaxprompt import functional as F
from jaxprompt.engine.decoding import Decoding, decode, new_vocabulary
from jaxprompt.engine.prediction import no_progress
from jaxprompt.methods.core.component import EXAMPLES_SLOT, Component
from jaxprompt.methods.core.memory import LabelledRows, even_order
from jaxprompt.methods.core.protocols import ModelLike, PredictorLike
from jaxprompt.methods.in_context import CHOSEN_IDS, InContext
from jaxprompt.models import Params
from jaxprompt.prompts.encoding import Answered, Preamble, Prompt, Row
from jaxprompt.prompts.template import Field

Order = tuple[int, ...]
"""The indices of some stored examples, starting with the demonstration next to the row."""
_PROBING = Decoding(most_tokens=32, temperature=2.0, top_k=20, no_repeat=3)
_MARK = 2**30  # above any token id


@dataclass(frozen=True)
class SearchedContext(Component):
    """The base class of in-context methods whose `arrange` hook searches for the demonstrations and their order."""

    needs_mask = needs_words = keeps_examples = freezes_backbone = True

    shots: int = 4
    """The number of demonstrations in each prompt."""
    instruction: str = ""
    """The text that opens the prompt, before the demonstrations."""

    @property
    def slots(self) -> set[str]:
        return {"context", EXAMPLES_SLOT}

    def demonstrate(
        self, predictor: PredictorLike, rows: Sequence[Row], randoms: Sequence[Generator]
    ) -> list[list[int]]:
        return InContext(self.shots).demonstrate(predictor, rows, randoms)

    def present(self, predictor: PredictorLike, places: Sequence[int]) -> list[Answered]:
        return InContext(self.shots).present(predictor, places)


def logits_in_order(predictor: PredictorLike, rows: Sequence[Row], chosen: Sequence[Order]) -> np.ndarray:
    """Return the corrected `[N, C]` logits of `rows`, each with its demonstrations from `chosen`."""
    return predictor.corrected(rows, chosen, predictor.score(rows, chosen, no_progress))


@dataclass(frozen=True)
class Ordered(SearchedContext):
    """In-context learning with the order of demonstrations whose predictions on probe texts have the most entropy."""

    name = "ordered"
    needs_weights = False

    by: Literal["global", "local"] = "global"
    """The entropy that ranks the orders.

    The other one breaks ties. "global" is the entropy of the predicted labels' counts, and "local" is the mean entropy
    of the predictions.
    """
    orders: int = 24
    """The maximum number of orders to try."""
    probes: int = 48
    """The number of probe texts that each order is tried on."""
    probe: Literal["auto", "generated", "stored"] = "auto"
    """Where the probe texts come from: the model generates them, or they are other stored rows.

    "auto" generates them if the model is causal and runs on this machine.
    """
    separator: str = "\n\n"

    @property
    def preamble(self) -> Preamble:
        return Preamble(self.instruction, self.separator)

    def arrange(self, predictor: PredictorLike, dev: LabelledRows | None) -> Params:
        entropies = self.entropies(predictor)
        best = max(entropies, key=lambda order: entropies[order][:: 1 if self.by == "global" else -1])
        return {CHOSEN_IDS: predictor.remembered().ids[list(best)].astype(np.int32)}

    def entropies(self, predictor: Any) -> dict[Order, tuple[float, float]]:
        """Return the paper's GlobalE and LocalE scores for each order that is tried."""
        memory, random = predictor.remembered(), np.random.default_rng([predictor.task.seed, 6])
        places = even_order(memory, predictor.task.seed)
        shown, others = places[: self.shots], places[self.shots :]
        orders = dict.fromkeys(permutations(shown)) if math.factorial(len(shown)) <= self.orders else {}
        while len(orders) < min(self.orders, math.factorial(len(shown))):
            orders[tuple(random.permutation(shown).tolist())] = None
        causal = hasattr(predictor, "source") and predictor.source.config.kind == "causal"
        if self.probe == "generated" or (causal and self.probe == "auto"):
            self.require(causal, "only a causal model on this machine can generate the probes. Set probe=stored")
            rows = _generated_rows(predictor, [list(orders)[at % len(orders)] for at in range(self.probes)], random)
        else:
            self.require(
                bool(others), f"the orders are tried on other rows, so it needs more than {self.shots} labelled rows"
            )
            rows = [memory.rows[at] for at in others[: self.probes]]
        each = {order: logits_in_order(predictor, rows, [order] * len(rows)) for order in orders}
        return {
            order: (round(float(F.global_entropy(logits)), 6), float(F.local_entropy(logits)))
            for order, logits in each.items()
        }


def _generated_rows(model: ModelLike, orders: Sequence[Order], random: Generator) -> list[Row]:
    """Return one row for each order, which the model generates field by field after those demonstrations."""
    template_encoder, tokenizer, pieces = (
        model.template_encoder,
        model.tokenizer,
        model.template_encoder.template.pieces,
    )
    rows = [dict.fromkeys(model.fields, "") for _ in orders]
    shown, room = model.present(orders), model.source.config.max_length - _PROBING.most_tokens
    following = [after for piece, after in zip(pieces, [*pieces[1:], ""], strict=True) if isinstance(piece, Field)]
    for number, (field, after) in enumerate(zip(template_encoder.fields, following, strict=True)):
        prompts = []
        for fields, context in template_encoder.fit(rows, model.passes, shown):
            ids = template_encoder.join(
                [*fields[:number], [_MARK], *fields[number + 1 :]], [[tokenizer.mask]], context
            ).ids
            ids = ids[: ids.index(_MARK)][-room:] or [tokenizer.answer_start]
            prompts.append((Prompt(ids, [len(ids) - 1], parts=((0, 0),)),))
        breaks = [token for token, text in enumerate(tokenizer.token_texts) if "\n" in text]
        ends = {*breaks, *tokenizer.answer_ends, *template_encoder.literals.get(str(after), [])[:1]}
        vocabulary, seeds = new_vocabulary(model.network, ends), random.integers(2**32, size=len(rows)).tolist()
        written = decode(model.network, model.prediction_params(), prompts, _PROBING, vocabulary, seeds)
        for row, ((tokens, _),) in zip(rows, written, strict=True):
            row[field.name] = tokenizer.decode([token for token in tokens if token not in ends])
    return list(rows)
