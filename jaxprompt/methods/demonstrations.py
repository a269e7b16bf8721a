"""LM-BFF's demonstrations (Gao, Fisch and Chen 2021): one answered example of each class follows the prompt."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.random import Generator

from jaxprompt.functional import knn_search
from jaxprompt.methods.component import Component
from jaxprompt.methods.memory import Memory, row_text
from jaxprompt.methods.sentence_encoder import embed_sentences
from jaxprompt.prompts.encoding import Row

if TYPE_CHECKING:
    from jaxprompt.methods.learner import Learner

_MOST_SIMILAR = 256  # per class, so that a large training set does not make every draw slow


@dataclass(frozen=True)
class Demonstrations(Component):
    name = "demonstrations"
    needs_mask = needs_words = keeps_examples = True

    samples: int = 4
    """Draws whose logits a prediction averages. Each costs one more pass."""
    dev_samples: int = 1
    """The same, when choosing the checkpoint."""
    similar_share: float = 1.0
    """Draw only from this share of each class, the most similar to the row. LM-BFF's filter is 0.5."""
    encoder: str = "sentence-transformers/all-MiniLM-L6-v2"
    """What measures similarity."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require(0 < self.similar_share <= 1, "similar_share must be above 0 and at most 1")

    @property
    def slots(self) -> set[str]:
        return {"context"}

    def draws(self, dev: bool) -> int:
        return self.dev_samples if dev else self.samples

    def demonstrate(self, learner: "Learner", rows: Sequence[Row], randoms: Sequence[Generator]) -> list[list[int]]:
        """A row is never shown itself, nor a copy of itself. A class with nothing else to show is left out."""
        memory, texts = learner.remembered(), [row_text(row) for row in rows]
        copies: dict[str, list[int]] = {}
        for at, row in enumerate(memory.rows):
            copies.setdefault(row_text(row), []).append(at)
        classes = [np.flatnonzero(memory.labels == label) for label in range(len(learner.task.classes))]
        ranked = self._ranked(memory, classes, texts) if self.similar_share < 1 else None
        shown = []
        for number, (text, random) in enumerate(zip(texts, randoms, strict=True)):
            own = copies.get(text, [])
            pools = classes if ranked is None else [nearest[number] for nearest in ranked]
            keep = None if ranked is None else self.kept_per_class(len(memory.rows) - len(own), len(classes))
            pools = [(pool[~np.isin(pool, own)] if own else pool)[:keep] for pool in pools]
            shown.append([int(pool[random.integers(len(pool))]) for pool in pools if len(pool)])
        return shown

    def kept_per_class(self, candidates: int, classes: int) -> int:
        return min(max(1, int(candidates // classes * self.similar_share)), _MOST_SIMILAR)

    def _ranked(self, memory: Memory, classes: list[np.ndarray], texts: list[str]) -> list[np.ndarray]:
        """For each class and text, the class's rows, most similar first."""
        if self.encoder not in memory.cache:
            memory.cache[self.encoder] = embed_sentences(self.encoder, [row_text(row) for row in memory.rows])
        queries, keys = embed_sentences(self.encoder, texts), memory.cache[self.encoder]
        return [
            pool[np.asarray(knn_search(queries, keys[pool], _MOST_SIMILAR + 1, metric="cosine")[1])]
            if len(pool)
            else np.zeros((len(texts), 0), int)
            for pool in classes
        ]
