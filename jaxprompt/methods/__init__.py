"""The published methods, each a small component of the one engine."""

from jaxprompt.methods.cloze import Cloze
from jaxprompt.methods.component import Component
from jaxprompt.methods.dart import Dart
from jaxprompt.methods.demonstrations import Demonstrations
from jaxprompt.methods.finetune import Finetune
from jaxprompt.methods.prefix import Prefix
from jaxprompt.methods.retrieval import Retrieval
from jaxprompt.methods.soft_prompts import PTuning, SoftPrompt, Warp
from jaxprompt.methods.supcon import SupCon

__all__ = [
    "Cloze",
    "Component",
    "Dart",
    "Demonstrations",
    "Finetune",
    "PTuning",
    "Prefix",
    "Retrieval",
    "SoftPrompt",
    "SupCon",
    "Warp",
]
