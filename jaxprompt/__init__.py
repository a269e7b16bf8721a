"""Prompt-based few-shot learning on JAX and Flax.

Names load on first use, so that `jaxprompt.functional` costs no more to import than JAX.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from jaxprompt.errors import JaxpromptError

if TYPE_CHECKING:
    from jaxprompt.tasks.classifier import PromptClassifier

__version__ = "0.2.0"
__all__ = ["JaxpromptError", "PromptClassifier"]

_SUBPACKAGES = ("functional", "models", "prompts", "data", "engine", "methods", "sweep")


def __getattr__(name: str) -> Any:
    if name == "PromptClassifier":
        return import_module("jaxprompt.tasks.classifier").PromptClassifier
    if name in _SUBPACKAGES:
        return import_module(f"jaxprompt.{name}")
    raise AttributeError(f"module 'jaxprompt' has no attribute {name!r}")
