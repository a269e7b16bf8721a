"""Progress bars and messages, which are printed on standard error."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from tqdm.auto import tqdm

if TYPE_CHECKING:  # the command line imports this file before it needs JAX
    from jaxprompt.engine.training.history import History


def say(verbose: bool, message: str) -> None:
    if verbose:
        print(message, file=sys.stderr)


def progress_bar(verbose: bool, name: str, total: int, unit: str, **options: float) -> tqdm:
    """Return a tqdm progress bar that appears only after the work has taken one second."""
    return tqdm(
        desc=name, total=total, unit=unit, disable=not verbose, delay=1, mininterval=0.5, leave=False, **options
    )


@contextmanager
def training_progress(verbose: bool, steps: int) -> Iterator[Callable[["History"], None]]:
    """Show a progress bar for training, and yield a callback that updates it from the `History` so far."""
    with progress_bar(verbose, "Training", steps, "step") as bar:

        def show(history: "History") -> None:
            dev = {"dev": f"{max(history.dev_accuracy.values()):.3f}"} if history.dev_accuracy else {}
            bar.set_postfix({"loss": f"{history.losses[-1]:.3f}", **dev}, refresh=False)
            bar.update(len(history.losses) - bar.n)

        yield show


def summary(history: "History") -> str:
    """Return a short message that says how many steps were trained and which checkpoint was kept."""
    text = (
        f"Trained for {len(history.losses)} steps."
        if history.losses
        else "The backbone is frozen, so none of its weights was trained."
    )
    if history.dev_accuracy:
        text += f" Kept step {history.kept_step}, with dev accuracy {history.dev_accuracy[history.kept_step]:.3f}."
    elif history.dev_loss is not None:
        text += f" Kept step {history.kept_step}, with dev loss {history.dev_loss:.3f}."
    return text
