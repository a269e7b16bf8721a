"""The published methods, each a small component of the one engine."""

from jaxprompt.methods.calibrate import Calibrate
from jaxprompt.methods.cloze import Cloze
from jaxprompt.methods.core.component import Component
from jaxprompt.methods.core.composition import register
from jaxprompt.methods.dart import Dart, Offsets
from jaxprompt.methods.demonstrations import Demonstrations
from jaxprompt.methods.finetune import Finetune
from jaxprompt.methods.in_context import InContext
from jaxprompt.methods.knowprompt import KnowPrompt, VirtualWords
from jaxprompt.methods.kpt import Kpt
from jaxprompt.methods.ordering import Ordered
from jaxprompt.methods.pero import Pero
from jaxprompt.methods.prefix import Prefix
from jaxprompt.methods.ptr import Ptr
from jaxprompt.methods.retrieval import Retrieval
from jaxprompt.methods.soft_prompts import PTuning, SoftPrompt, Warp
from jaxprompt.methods.supcon import SupCon
from jaxprompt.predictors.ensemble_rules import Ensemble
from jaxprompt.strategies.auto.settings import Auto
from jaxprompt.strategies.cotrain.loop import CoTrain
from jaxprompt.strategies.genpet import GenPet
from jaxprompt.strategies.lotclass import LotClass
from jaxprompt.strategies.pet import Pet
from jaxprompt.strategies.procedures import Pada, Spans

__all__ = [
    "Auto",
    "Calibrate",
    "Cloze",
    "CoTrain",
    "Component",
    "Dart",
    "Demonstrations",
    "Ensemble",
    "Finetune",
    "GenPet",
    "InContext",
    "KnowPrompt",
    "Kpt",
    "LotClass",
    "Offsets",
    "Ordered",
    "PTuning",
    "Pada",
    "Pero",
    "Pet",
    "Prefix",
    "Ptr",
    "Retrieval",
    "SoftPrompt",
    "Spans",
    "SupCon",
    "VirtualWords",
    "Warp",
    "register",
]
