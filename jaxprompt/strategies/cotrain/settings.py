"""The settings of co-training."""

from dataclasses import dataclass
from typing import Literal

from jaxprompt.methods.core.method import ENSEMBLE_SLOT, STRATEGY_SLOT, Method


@dataclass(frozen=True)
class CoTrainSettings(Method):
    name = "cotrain"
    needs_mask = needs_unlabelled = True
    needs_labels = False

    small_model: str = "FacebookAI/roberta-base"
    """It reads the texts with no prompt."""
    rounds: int = 5
    coverage: float = 0.5
    """The share of the texts that the first round trains on."""
    growth: float = 0.1
    """What each round adds to it."""
    select: Literal["auto", "cut", "confidence"] = "auto"
    """How texts are chosen. A label model has no features: "auto" is its confidence, and "cut" takes the other's."""
    neighbours: int = 20
    """Of the cut statistic."""
    epochs: int = 4
    """Of each fit of a language model."""
    small_layers: int = 6
    """How many of the small model's top layers are trained, if it has that many."""
    small_rate: float | None = None
    """Its learning rate, if not the recipe's."""
    prompts: int = 4
    """The most labelled rows that each become a one-shot prompt for a model behind an API."""
    distill: bool = False
    """Stop once the small model has learned from the prompted one."""
    keep: Literal["small", "prompted"] = "small"

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require(0 < self.coverage <= 1, "coverage must be above 0 and at most 1")

    @property
    def slots(self) -> set[str]:
        return {STRATEGY_SLOT, ENSEMBLE_SLOT}
