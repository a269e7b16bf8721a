"""Training settings."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

import numpy as np

from jaxprompt.engine.training.optimizer import Optimizer

type Layers = int | Literal["all"]
type Decay = Literal["linear", "cosine", "constant"]


@dataclass(frozen=True)
class Recipe:
    """The hyperparameters of one training run."""

    steps: int
    learning_rate: float
    batch_size: int = 8
    train_layers: Layers = "all"
    """The number of top layers to train, or "all" to train every layer and the embeddings."""
    one_rate: bool = False
    """Whether parameters that a method adds also use `learning_rate`, even if the method sets a rate for them."""
    warmup: float = 0.0
    """The fraction of the steps over which the learning rate rises to its peak."""
    check_every: int = 100
    """The number of steps between checks, at which the dev set is evaluated and early stopping is considered."""
    flat_loss: float = 0.0
    """Training stops at a check if the mean training loss is below this value.

    The mean is taken over `check_every` steps or one epoch, whichever is longer.
    """
    balance_lengths: bool = False
    """Whether to give every batch about the same number of tokens, so that one shape fits all with little padding."""
    frozen_dropout: bool = True
    """Whether frozen layers use dropout. Without dropout, their output can be computed once and cached."""
    dev_loss_breaks_ties: bool = False
    """Whether, among checkpoints with equal dev scores, to keep the one with the lowest dev loss, not the earliest."""
    decay: Decay = "linear"
    """The shape of the learning-rate decay after the warm-up."""
    optimizer: Optimizer = field(default_factory=Optimizer)

    @property
    def rows_per_step(self) -> int:
        return self.batch_size * self.optimizer.accumulation

    def schedule(self, decay: Decay | None = None) -> np.ndarray:
        """Return the fraction of the peak learning rate that each step uses. `decay` overrules the recipe's own."""
        if self.optimizer.is_custom:
            return np.ones(self.steps, np.float32)
        step, rising = np.arange(self.steps), int(self.warmup * self.steps)
        left = np.minimum((self.steps - step) / (self.steps - rising), 1)
        falling = {"linear": left, "cosine": (1 - np.cos(np.pi * left)) / 2, "constant": np.ones(self.steps)}
        return np.minimum((step + 1) / (rising + 1), falling[decay or self.decay]).astype(np.float32)

    def describe(self) -> dict[str, Any]:
        """Return the settings that a sweep's trial id is made from. The default decay and optimizer are left out."""
        defaults = {"decay": Recipe.decay, "optimizer": asdict(Optimizer())}
        return {name: value for name, value in asdict(self).items() if (name, value) not in defaults.items()}


@dataclass(frozen=True)
class Shortcuts:
    """Switches for optimisations that do not change the result. Tests turn them off to check that."""

    pack: bool = True
    active_rows: bool = True
    cache_frozen: bool = True


def paper_recipe(
    rows: int, depth: int, batch_size: int | None = None, train_layers: Layers | None = None, steps: int | None = None
) -> Recipe:
    """Return LM-BFF's training settings, with the learning rate and batch size that it uses without a grid search."""
    return Recipe(steps or 1000, 1e-5, batch_size or 8, "all" if train_layers is None else train_layers)


def short_recipe(
    rows: int, depth: int, batch_size: int | None = None, train_layers: Layers | None = None, steps: int | None = None
) -> Recipe:
    """Return settings that train the top layers for a few epochs. See docs/results.md for the experiments."""
    batch_size = batch_size or 8
    layers = min(6, depth) if train_layers is None else train_layers
    epoch = -(-rows // batch_size)
    total = steps or max(40, min((10 if layers else 25) * epoch, 500), epoch)
    return Recipe(
        steps=total,
        learning_rate=2e-5 if layers == "all" else 4e-5 if layers else 1e-3,
        batch_size=batch_size,
        train_layers=layers,
        warmup=0.1,
        check_every=-(-total // 5),
        flat_loss=0.0 if steps else 0.01,
        balance_lengths=True,
        frozen_dropout=False,
        dev_loss_breaks_ties=True,
    )


RECIPES = {"short": short_recipe, "paper": paper_recipe}
