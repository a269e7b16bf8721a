"""Prompt-based few-shot learning on JAX and Flax.

The estimators and subpackages are imported on first use, so importing `jaxprompt.functional` is as quick as importing
JAX.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from jaxprompt.errors import JaxpromptError

if TYPE_CHECKING:
    from jaxprompt.estimators.classifier import PromptClassifier
    from jaxprompt.estimators.generator import PromptGenerator
    from jaxprompt.estimators.mentions import EntityTyper, RelationExtractor
    from jaxprompt.estimators.probe import FactProbe
    from jaxprompt.estimators.tagger import EntityTagger

__version__ = "0.7.0"
__all__ = [
    "EntityTagger",
    "EntityTyper",
    "FactProbe",
    "JaxpromptError",
    "PromptClassifier",
    "PromptGenerator",
    "RelationExtractor",
]

KINDS = {
    "classifier": "PromptClassifier",
    "generator": "PromptGenerator",
    "relation": "RelationExtractor",
    "typing": "EntityTyper",
    "ner": "EntityTagger",
    "probe": "FactProbe",
}
"""The name of the estimator class for each value of `--kind`."""
_ESTIMATORS = {
    "PromptClassifier": "classifier",
    "PromptGenerator": "generator",
    "RelationExtractor": "mentions",
    "EntityTyper": "mentions",
    "EntityTagger": "tagger",
    "FactProbe": "probe",
}
_SUBPACKAGES = ("functional", "models", "prompts", "data", "engine", "methods", "predictors", "strategies", "sweep")


def __getattr__(name: str) -> Any:
    if name in _ESTIMATORS:
        return getattr(import_module(f"jaxprompt.estimators.{_ESTIMATORS[name]}"), name)
    if name in _SUBPACKAGES:
        return import_module(f"jaxprompt.{name}")
    raise AttributeError(f"module 'jaxprompt' has no attribute {name!r}")
