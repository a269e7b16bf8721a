"""Strategies are whole training algorithms. Each takes training data and returns a predictor."""

from jaxprompt.methods.core.memory import LabelledRows
from jaxprompt.strategies.auto.strategy import Auto
from jaxprompt.strategies.base import Strategy
from jaxprompt.strategies.cotrain.strategy import CoTrain
from jaxprompt.strategies.ensemble import Ensemble
from jaxprompt.strategies.lotclass import LotClass
from jaxprompt.strategies.pada import Pada
from jaxprompt.strategies.pet import Pet
from jaxprompt.strategies.runtime import Runtime
from jaxprompt.strategies.training_data import TrainingData
from jaxprompt.strategies.tuning import Tuning

__all__ = [
    "Auto",
    "CoTrain",
    "Ensemble",
    "LabelledRows",
    "LotClass",
    "Pada",
    "Pet",
    "Runtime",
    "Strategy",
    "TrainingData",
    "Tuning",
]
