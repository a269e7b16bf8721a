"""The published methods, each a small component of the one engine."""

from jaxprompt.methods.cloze import Cloze
from jaxprompt.methods.component import Component
from jaxprompt.methods.finetune import Finetune

__all__ = ["Cloze", "Component", "Finetune"]
