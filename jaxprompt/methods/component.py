"""What a method is: a component that fills some of the engine's slots."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from jaxprompt.prompts.template import Template


@dataclass(frozen=True)
class Component:
    """Its fields are its settings. Two components compose unless they claim the same slot."""

    name: ClassVar[str]
    slots: ClassVar[frozenset[str]]


@dataclass(frozen=True)
class Framing(Component):
    """Decides how a row is put to the model. Every method has exactly one."""

    slots = frozenset({"framing"})
    uses_mask: ClassVar[bool]

    def template(self, given: Template | None, fields: Sequence[str]) -> Template:
        """The template to run, from the user's if there is one."""
        raise NotImplementedError
