"""Runs a grid of trials from one sweep file, and reports the results. docs/sweeps.md describes the file format.

The functions are imported on first use, so that making a report does not import JAX.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxprompt.sweep.reporting import report
    from jaxprompt.sweep.results import histories, load
    from jaxprompt.sweep.running import run
    from jaxprompt.sweep.summary import summarize

__all__ = ["histories", "load", "report", "run", "summarize"]

_MODULES = {"histories": "results", "load": "results", "report": "reporting", "run": "running", "summarize": "summary"}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
