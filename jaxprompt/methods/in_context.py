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
"""Among a scorer's changes: the stored examples that a search chose, from the one next to the row."""
_RIGHT, _WRONG = "Correct example:\n", "Wrong example:\n"


@dataclass(frozen=True)
class InContext(Component):
    name = "in-context"
    needs_mask = needs_words = keeps_examples = freezes_backbone = True
    needs_weights = False

    shots: int = 4
    """Demonstrations in each prompt."""
    select: Literal["random", "nearest"] = "random"
    """One draw for all rows, even over the classes; or each row's most similar examples (KATE, Liu et al. 2022)."""
    order: Literal["nearest-last", "nearest-first", "random"] = "nearest-last"
    """Where the first one selected stands. The last place is next to the row."""
    instruction: str = ""
    """Text that opens the prompt."""
    negatives: int | None = None
    """Further examples that are shown with a wrong answer, and marked as wrong (Mishra et al. 2022)."""
    separator: str = "\n\n"
    encoder: str = DEFAULT_ENCODER
    """What measures similarity."""
    encoder_revision: str | None = None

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
        """Best first. A row is never shown itself, nor a copy of itself."""
        memory, texts, wanted = (
            predictor.remembered(),
            [row_text(row) for row in rows],
            self.shots + (self.negatives or 0),
        )
        self.require(not self.negatives or wanted <= len(memory.rows), f"shots and negatives need {wanted} rows")
        copies = [memory.places_by_text.get(text, set()) for text in texts]
        if self.select == "nearest":
            queries, keys = embed_with_memory(self.encoder, self.encoder_revision, memory, texts)
            ranked = np.asarray(knn_search(queries, keys, wanted + max(map(len, copies)), metric="cosine")[1]).tolist()
        else:
            if self.name not in predictor.cache:
                predictor.cache[self.name] = _preferred_order(predictor)
            ranked = [predictor.cache[self.name]] * len(rows)
        return [
            list(islice((at for at in places if at not in own), wanted))
            for places, own in zip(ranked, copies, strict=True)
        ]

    def present(self, predictor: PredictorLike, places: Sequence[int]) -> list[Answered]:
        """Wrong examples come first. A negative place keeps its rank, and is not shown."""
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
    """Others make up for chosen examples that have since been removed."""
    memory = predictor.remembered()
    places = {own: at for at, own in enumerate(memory.ids.tolist())}
    chosen = [places[own] for own in np.asarray(predictor.trained_params.get(CHOSEN_IDS, [])).tolist() if own in places]
    return list(dict.fromkeys([*chosen, *even_order(memory, predictor.task.seed)]))
