"""A class for each method, such as `SupCon` or `Pet`, and what is needed to write one of your own.

The components are defined in this package, and the strategies in `jaxprompt.strategies`.
"""

from typing import Any

from jaxprompt.methods.core.component import Component
from jaxprompt.methods.core.registry import BUILT_IN, find_method, register

_NAMES = {place.partition(":")[2]: name for name, place in BUILT_IN.items()}
__all__ = ["Component", "register"]
__all__ += sorted(_NAMES)


def __getattr__(name: str) -> Any:
    if name not in _NAMES:
        raise AttributeError(f"module 'jaxprompt.methods' has no attribute {name!r}")
    return find_method(_NAMES[name])


def __dir__() -> list[str]:
    return __all__
