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
    name = "demonstrations"
    needs_mask = needs_masked_model = needs_words = keeps_examples = True

    samples: int = 4
    """Draws whose logits a prediction averages. Each costs one more pass."""
    dev_samples: int = 1
    """The same, when choosing the checkpoint."""
    similar_share: float = 1.0
    """Draw only from this share of each class, the most similar to the row. LM-BFF's filter is 0.5."""
    encoder: str = DEFAULT_ENCODER
    """What measures similarity."""
    encoder_revision: str | None = None
    """Its commit on the hub. Fitting fills this in, so that a saved model keeps its encoder."""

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
        """A row is never shown itself, nor a copy of itself. A class with nothing else to show is left out."""
        memory, texts = predictor.remembered(), [row_text(row) for row in rows]
        classes = memory.places_by_class
        ranked = self._ranked(memory, classes, texts) if self.similar_share < 1 else None
        shown = []
        for number, (text, random) in enumerate(zip(texts, randoms, strict=True)):
            own, pools = memory.places_by_text.get(text, set()), classes
            if ranked is not None:
                keep = self.kept_per_class(len(memory.rows) - len(own), len(predictor.task.classes))
                pools = [[at for at in nearest[number].tolist() if at not in own][:keep] for nearest in ranked]
            drawn = (_draw(pool, own, random) for pool in pools)
            shown.append([at for at in drawn if at is not None])
        return shown

    def kept_per_class(self, candidates: int, classes: int) -> int:
        return min(max(1, int(candidates // classes * self.similar_share)), _MOST_SIMILAR)

    def _ranked(self, memory: Memory, classes: list[list[int]], texts: list[str]) -> list[np.ndarray]:
        """For each class and text, the class's rows, most similar first."""
        queries, keys = embed_with_memory(self.encoder, self.encoder_revision, memory, texts)
        return [
            np.array(pool)[knn_search(queries, keys[pool], _MOST_SIMILAR + 1, metric="cosine")[1]] for pool in classes
        ]


def _draw(pool: list[int], own: set[int], random: Generator) -> int | None:
    """One of `pool` that is not in `own`, without reading a large pool through."""
    if len(pool) <= 2 * len(own):
        pool = [at for at in pool if at not in own]
    while pool:
        if (at := pool[int(random.integers(len(pool)))]) not in own:
            return at
    return None
