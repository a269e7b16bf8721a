"""The settings of co-training."""

from dataclasses import dataclass
from typing import Literal

from jaxprompt.methods.core.method import ENSEMBLE_SLOT, STRATEGY_SLOT, Method


@dataclass(frozen=True)
class CoTrainSettings(Method):
    """The settings of the method `cotrain`, which docs/cotraining.md describes."""

    name = "cotrain"
    needs_mask = needs_unlabelled = True
    needs_labels = False

    small_model: str = "FacebookAI/roberta-base"
    """The backbone of the small model, which classifies the texts with no prompt."""
    rounds: int = 5
    """The number of rounds. Each round trains the small model and then the prompted model."""
    coverage: float = 0.5
    """The share of the texts that the first round trains on."""
    growth: float = 0.1
    """The amount by which `coverage` grows in each round."""
    select: Literal["auto", "cut", "confidence"] = "auto"
    """How to select the texts to train on: by the cut statistic or by confidence.

    "auto" uses the cut statistic, except for a label model, which has no features and so uses its confidence. With
    "cut", a label model uses the small model's features.
    """
    neighbours: int = 20
    """The number of nearest neighbours in the cut statistic."""
    epochs: int = 4
    """The number of epochs each time that a language model is trained."""
    small_layers: int = 6
    """How many of the small model's top layers are trained, if it has that many."""
    small_rate: float | None = None
    """The small model's learning rate. By default the recipe decides."""
    prompts: int = 4
    """The maximum number of labelled rows to turn into one-shot prompts for a model behind an API."""
    distill: bool = False
    """Whether to stop as soon as the small model has learned from the prompted model."""
    keep: Literal["small", "prompted"] = "small"
    """Which of the two models the classifier predicts with and saves."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require(0 < self.coverage <= 1, "coverage must be above 0 and at most 1")

    @property
    def slots(self) -> set[str]:
        return {STRATEGY_SLOT, ENSEMBLE_SLOT}
