"""In-context learning (Brown et al. 2020): answered examples come before the prompt, and nothing is trained."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Literal, Self

import numpy as np
from numpy.random import Generator

from jaxprompt.functional import knn_search
from jaxprompt.methods.core.component import Component
from jaxprompt.methods.core.memory import even_order, row_text
from jaxprompt.methods.core.method import FitContext
from jaxprompt.methods.core.protocols import PredictorLike
from jaxprompt.methods.core.sentence_encoder import DEFAULT_ENCODER, embed_with_memory, with_pinned_encoder
from jaxprompt.prompts.encoding import Answered, Preamble, Row

CHOSEN_IDS = "demonstrations.ids"
"""The key, in `trained_params`, of the ids of the demonstrations that a search chose. The first is next to the row."""
_RIGHT, _WRONG = "Correct example:\n", "Wrong example:\n"


@dataclass(frozen=True)
class InContext(Component):
    """In-context learning, which puts stored examples and their answers before each row's prompt."""

    name = "in-context"
    needs_mask = needs_words = keeps_examples = freezes_backbone = True
    needs_weights = False

    shots: int = 4
    """The number of demonstrations in each prompt."""
    select: Literal["random", "nearest"] = "random"
    """How the demonstrations are selected.

    "random" draws one class-balanced set for all rows. "nearest" takes each row's most similar examples (KATE, Liu et
    al. 2022).
    """
    order: Literal["nearest-last", "nearest-first", "random"] = "nearest-last"
    """The order of the demonstrations. "nearest-last" puts the first one selected last, next to the row."""
    instruction: str = ""
    """The text that opens the prompt, before the demonstrations."""
    negatives: int | None = None
    """The number of extra examples that are shown with a wrong answer, and marked as wrong (Mishra et al. 2022)."""
    separator: str = "\n\n"
    """The text that follows the instruction and each demonstration."""
    encoder: str = DEFAULT_ENCODER
    """The sentence encoder that measures similarity when `select` is "nearest"."""
    encoder_revision: str | None = None
    """The encoder's commit on the hub. Fitting fills this in, so that a saved model keeps its encoder."""

    @property
    def slots(self) -> set[str]:
        return {"context"}

    @property
    def preamble(self) -> Preamble:
        return Preamble(self.instruction, self.separator)

    def settled(self, context: FitContext) -> Self:
        return with_pinned_encoder(self) if self.select == "nearest" else self

    def demonstrate(
        self, predictor: PredictorLike, rows: Sequence[Row], randoms: Sequence[Generator]
    ) -> list[list[int]]:
        """Return the indices of each row's demonstrations, best first. A row never gets itself or a duplicate."""
        memory, texts, wanted = (
            predictor.remembered(),
            [row_text(row) for row in rows],
            self.shots + (self.negatives or 0),
        )
        self.require(
            not self.negatives or wanted <= len(memory.rows),
            f"shots and negatives need {wanted} rows. Lower them, or give more labelled rows",
        )
        copies = [memory.places_by_text.get(text, set()) for text in texts]
        if self.select == "nearest":
            queries, keys = embed_with_memory(self.encoder, self.encoder_revision, memory, texts)
            ranked = np.asarray(knn_search(queries, keys, wanted + max(map(len, copies)), metric="cosine")[1]).tolist()
        else:
            if self.name not in predictor.cache:
                predictor.cache[self.name] = _preferred_order(predictor)
            ranked = [predictor.cache[self.name]] * len(rows)
        return [
            list(islice((at for at in places if at not in duplicates), wanted))
            for places, duplicates in zip(ranked, copies, strict=True)
        ]

    def present(self, predictor: PredictorLike, places: Sequence[int]) -> list[Answered]:
        """Return the demonstrations in prompt order, with the wrong examples first.

        A negative index marks a dropped demonstration, which keeps its rank but is not shown.
        """
        memory, right, wrong = predictor.remembered(), [], []
        for rank, at in enumerate(places):
            if rank < self.shots:
                right.append(
                    Answered(
                        memory.rows[at], predictor.answers[memory.labels[at]], _RIGHT if self.negatives else "", rank
                    )
                )
            else:
                other = (memory.labels[at] + 1 + at % (len(predictor.answers) - 1)) % len(predictor.answers)
                wrong.append(Answered(memory.rows[at], predictor.answers[other], _WRONG, rank))
        if self.order == "random":
            right = [right[at] for at in np.random.default_rng([predictor.task.seed, 4]).permutation(len(right))]
        ordered = [*wrong, *(reversed(right) if self.order == "nearest-last" else right)]
        return [item for item in ordered if places[item.rank] >= 0]


def _preferred_order(predictor: PredictorLike) -> list[int]:
    """Return all the stored rows' indices: first those that a search chose, then the rest, balanced by class.

    The rest stand in for any chosen examples that have been removed from the memory.
    """
    memory = predictor.remembered()
    places = {row_id: at for at, row_id in enumerate(memory.ids.tolist())}
    chosen = [
        places[row_id]
        for row_id in np.asarray(predictor.trained_params.get(CHOSEN_IDS, [])).tolist()
        if row_id in places
    ]
    return list(dict.fromkeys([*chosen, *even_order(memory, predictor.task.seed)]))
