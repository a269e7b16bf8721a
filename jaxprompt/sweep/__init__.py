"""Many trials from one file, and their table. docs/sweeps.md has the file's form.

Names load on first use, so that a report needs no JAX.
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
