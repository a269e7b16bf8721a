"""Predictors take rows and return scores. Each kind can save and restore itself."""

from jaxprompt.predictors.api import ApiPredictor
from jaxprompt.predictors.base import Predictor
from jaxprompt.predictors.ensemble import EnsemblePredictor
from jaxprompt.predictors.fact_ranker import FactRanker
from jaxprompt.predictors.prompt_model import PromptModel
from jaxprompt.predictors.span_tagger import SpanTagger
from jaxprompt.predictors.stacked.probe import StackedProbe
from jaxprompt.predictors.text_generator import TextGenerator

__all__ = [
    "ApiPredictor",
    "EnsemblePredictor",
    "FactRanker",
    "Predictor",
    "PromptModel",
    "SpanTagger",
    "StackedProbe",
    "TextGenerator",
]
