"""LM-BFF's demonstrations (Gao, Fisch and Chen 2021): one answered example of each class follows the prompt."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.random import Generator

from jaxprompt.functional import knn_search
from jaxprompt.methods.core.component import Component
from jaxprompt.methods.core.memory import Memory, row_text
from jaxprompt.methods.core.method import FitContext
from jaxprompt.methods.core.protocols import PredictorLike
from jaxprompt.methods.core.sentence_encoder import DEFAULT_ENCODER, embed_with_memory, with_pinned_encoder
from jaxprompt.prompts.encoding import Row

_MOST_SIMILAR = 256  # per class, so that a large training set does not make every draw slow


@dataclass(frozen=True)
class Demonstrations(Component):
    """Appends one randomly drawn training example of each class, with its label word, to every prompt."""

    name = "demonstrations"
    needs_mask = needs_masked_model = needs_words = keeps_examples = True

    samples: int = 4
    """The number of draws of demonstrations that a prediction averages over. Each costs one forward pass."""
    dev_samples: int = 1
    """The number of draws during validation, when the best checkpoint is chosen."""
    similar_share: float = 1.0
    """The fraction of each class to draw from, taking the examples most similar to the row. LM-BFF uses 0.5."""
    encoder: str = DEFAULT_ENCODER
    """The sentence encoder that measures similarity when `similar_share` is below 1."""
    encoder_revision: str | None = None
    """The encoder's commit on the hub. Fitting fills this in, so that a saved model keeps its encoder."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require(0 < self.similar_share <= 1, "similar_share must be above 0 and at most 1")

    @property
    def slots(self) -> set[str]:
        return {"context"}

    def settled(self, context: FitContext) -> Self:
        return self if self.similar_share == 1 else with_pinned_encoder(self)

    def draws(self, dev: bool) -> int:
        return self.dev_samples if dev else self.samples

    def demonstrate(
        self, predictor: PredictorLike, rows: Sequence[Row], randoms: Sequence[Generator]
    ) -> list[list[int]]:
        """Return, for each row, the index of one stored example of each class.

        A row never gets itself or a duplicate, and a class that has no other example is left out.
        """
        memory, texts = predictor.remembered(), [row_text(row) for row in rows]
        classes = memory.places_by_class
        ranked = self._ranked(memory, classes, texts) if self.similar_share < 1 else None
        shown = []
        for number, (text, random) in enumerate(zip(texts, randoms, strict=True)):
            excluded, pools = memory.places_by_text.get(text, set()), classes
            if ranked is not None:
                keep = self.kept_per_class(len(memory.rows) - len(excluded), len(predictor.task.classes))
                pools = [[at for at in nearest[number].tolist() if at not in excluded][:keep] for nearest in ranked]
            drawn = (_draw(pool, excluded, random) for pool in pools)
            shown.append([at for at in drawn if at is not None])
        return shown

    def kept_per_class(self, candidates: int, classes: int) -> int:
        """Return how many of each class's most similar examples a demonstration is drawn from."""
        return min(max(1, int(candidates // classes * self.similar_share)), _MOST_SIMILAR)

    def _ranked(self, memory: Memory, classes: list[list[int]], texts: list[str]) -> list[np.ndarray]:
        """Return, for each class and each text, the indices of that class's rows, most similar first."""
        queries, keys = embed_with_memory(self.encoder, self.encoder_revision, memory, texts)
        return [
            np.array(pool)[knn_search(queries, keys[pool], _MOST_SIMILAR + 1, metric="cosine")[1]] for pool in classes
        ]


def _draw(pool: list[int], excluded: set[int], random: Generator) -> int | None:
    """Return a random index from `pool` that is not in `excluded`, or None. A large pool is sampled, not scanned."""
    if len(pool) <= 2 * len(excluded):
        pool = [at for at in pool if at not in excluded]
    while pool:
        if (at := pool[int(random.integers(len(pool)))]) not in excluded:
            return at
    return None
