"""Checking a plot's destination and saving the figure."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from jaxprompt.data.io.atomic import is_unedited, replacing, require_writable
from jaxprompt.errors import JaxpromptError, listing

_FORMATS = (".png", ".svg", ".pdf")


def plot_destination(out: str | os.PathLike[str]) -> Path:
    """Return `out` as a path, after checking that a plot can be written there without replacing a user's file."""
    path = Path(os.path.expanduser(out))
    if path.suffix.lower() not in _FORMATS or path.is_dir():
        raise JaxpromptError(f"Cannot draw {path}: the plot must be a file ending in {listing(_FORMATS)}.")
    if path.exists() and not is_unedited(path):
        raise JaxpromptError(f"{path} exists and is not an earlier plot, or has been edited. Choose another name.")
    require_writable(path.parent)
    return path


@contextmanager
def drawing(path: Path, inches: tuple[float, float]) -> Iterator[Any]:
    """Yield a Matplotlib figure, and save it to `path` if the block finishes without an error."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    with rc_context({"text.parse_math": False}), replacing(path, replaceable=True) as partial:  # a label may hold a $
        figure = Figure(figsize=inches, layout="constrained")
        yield figure
        figure.savefig(partial, format=path.suffix[1:].lower())
