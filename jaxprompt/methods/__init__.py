"""The published methods, each a small component of the one engine."""

from jaxprompt.methods.auto import Auto
from jaxprompt.methods.calibrate import Calibrate
from jaxprompt.methods.cloze import Cloze
from jaxprompt.methods.component import Component
from jaxprompt.methods.composition import register
from jaxprompt.methods.cotrain import CoTrain
from jaxprompt.methods.dart import Dart, Offsets
from jaxprompt.methods.demonstrations import Demonstrations
from jaxprompt.methods.ensemble import Ensemble
from jaxprompt.methods.finetune import Finetune
from jaxprompt.methods.genpet import GenPet
from jaxprompt.methods.in_context import InContext
from jaxprompt.methods.knowprompt import KnowPrompt, VirtualWords
from jaxprompt.methods.kpt import Kpt
from jaxprompt.methods.lotclass import LotClass
from jaxprompt.methods.ordering import Ordered
from jaxprompt.methods.pero import Pero
from jaxprompt.methods.pet import Pet
from jaxprompt.methods.prefix import Prefix
from jaxprompt.methods.procedures import Pada, Spans
from jaxprompt.methods.ptr import Ptr
from jaxprompt.methods.retrieval import Retrieval
from jaxprompt.methods.soft_prompts import PTuning, SoftPrompt, Warp
from jaxprompt.methods.supcon import SupCon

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
