"""GenPET (Schick and Schütze 2021): prompted teachers write targets, and a student learns from them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from numpy.random import Generator
from scipy.special import softmax

from jaxprompt.methods.core.component import PROCEDURE_SLOT, Component

if TYPE_CHECKING:
    pass


@dataclass(frozen=True)
class GenPet(Component):
    name = "genpet"
    writes = True

    samples: int = 2
    """Texts drawn for each unlabelled input, from its candidates."""
    drop: float = 0.2
    """The share of all candidates, the least likely, that is never drawn."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require(self.drop < 1, "drop must be below 1")

    @property
    def slots(self) -> set[str]:
        return {PROCEDURE_SLOT}

    def draw_targets(self, candidates: Sequence[dict[str, float]], random: Generator) -> list[list[str]]:
        """For each input, from its candidates' scores."""
        scores = sorted(score for own in candidates for score in own.values())
        least = scores[int(self.drop * len(scores))]
        kept = [{text: score for text, score in own.items() if score >= least} for own in candidates]
        return [
            [list(own)[at] for at in random.choice(len(own), self.samples, p=softmax(list(own.values())))]
            if own
            else []
            for own in kept
        ]
