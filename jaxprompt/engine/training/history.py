"""The losses and dev scores of one training run."""

import os
from dataclasses import asdict, dataclass, field
from typing import Any, Self

from jaxprompt.errors import JaxpromptError

_BY_STEP = ("dev_accuracy", "dev_scores", "dev_losses")


@dataclass
class History:
    """The losses and dev scores of a training run. Steps are optimizer steps, counted from 1."""

    losses: list[float] = field(default_factory=list)
    """The main task's loss at each step, without any auxiliary terms."""
    dev_accuracy: dict[int, float] = field(default_factory=dict)
    """The dev accuracy at each step that was checked."""
    kept_step: int = 0
    """The step whose weights were kept."""
    dev_score: float | None = None
    """The entry of `dev_scores` at `kept_step`."""
    dev_loss: float | None = None
    """The entry of `dev_losses` at `kept_step`."""
    loss_terms: dict[str, list[float]] = field(default_factory=dict)
    """Every term of the loss at each step, by its name, such as "classification" or "supcon"."""
    dev_scores: dict[int, float] = field(default_factory=dict)
    """The metric that selects the weights, at each check. For a generator it is the mean token log-probability."""
    dev_losses: dict[int, float] = field(default_factory=dict)
    """The dev loss at each check."""

    def extend(self, later: "History") -> None:
        """Append the losses of `later`, a run that continued this one and kept the weights of its last step."""
        self.losses += later.losses
        for name, values in later.loss_terms.items():
            self.loss_terms.setdefault(name, []).extend(values)
        self.kept_step = len(self.losses)

    def to_dict(self) -> dict[str, Any]:
        """Return the history as values that JSON can hold. Scores become lists of `[step, value]` pairs."""
        return asdict(self) | {name: list(getattr(self, name).items()) for name in _BY_STEP}

    @classmethod
    def from_dict(cls, saved: dict[str, Any]) -> Self:
        """Rebuild a history from the result of `to_dict`. Other keys are ignored."""
        names = saved.keys() & vars(cls())
        values: dict[str, Any] = {name: dict(saved[name]) if name in _BY_STEP else saved[name] for name in names}
        return cls(**values)

    def write_tensorboard(self, folder: str | os.PathLike[str]) -> None:
        """Write every loss term and dev score as TensorBoard scalars. This needs the `tensorboard` extra.

        Args:
            folder: the log folder. It is created if needed, and gets one new event file.

        Example:
            `classifier.history_.write_tensorboard("logs/run-1")`
        """
        curves = {f"loss/{name}": dict(enumerate(values, 1)) for name, values in self.loss_terms.items()}
        curves |= {"dev/accuracy": self.dev_accuracy, "dev/score": self.dev_scores, "dev/loss": self.dev_losses}
        with summary_writer()(os.path.expanduser(folder)) as writer:
            for tag, values in curves.items():
                for step, value in values.items():
                    writer.add_scalar(tag, value, step)


def summary_writer() -> Any:
    """Return tensorboardX's writer class, or raise an error that says how to install it."""
    try:
        from tensorboardX import SummaryWriter
    except ImportError:
        raise JaxpromptError(
            "TensorBoard logging needs an extra package. Run: pip install 'jaxprompt[tensorboard]'"
        ) from None
    return SummaryWriter
