"""What a predictor is asked to do: its method, its prompt and its classes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from jaxprompt.data.labels import Label
from jaxprompt.data.schema.label_sets import SetRule
from jaxprompt.methods.core.composition import Composition
from jaxprompt.methods.core.protocols import ClassWords
from jaxprompt.prompts.template import Template, parse_template


@dataclass(frozen=True)
class Task:
    """What is asked of the model."""

    method: Composition
    template: Template
    classes: tuple[Label, ...]
    words: ClassWords | None
    """Each class's label words; None for learned class vectors."""
    max_length: int
    seed: int = 0
    views: tuple[Template, ...] = ()
    member: int = 0
    """Its place in an ensemble."""
    shared_words: tuple[ClassWords | None, ...] = ()
    """Every member's `words`, if they share one model."""
    sets: SetRule | None = None
    """None if each row has exactly one class."""


class Member(NamedTuple):
    """The prompt of one member of an ensemble."""

    template: Template
    words: ClassWords | None

    @classmethod
    def from_manifest(cls, entry: Mapping[str, Any]) -> Self:
        return cls(parse_template(entry["template"]), entry["words"] and tuple(map(tuple, entry["words"])))
