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
    """The method, prompt and classes that define what a predictor does."""

    method: Composition
    template: Template
    classes: tuple[Label, ...]
    words: ClassWords | None
    """Each class's label words, or None if the classes have trained vectors instead."""
    max_length: int
    seed: int = 0
    views: tuple[Template, ...] = ()
    """The alternative templates from which `supcon` makes second views."""
    member: int = 0
    """The predictor's index in its ensemble."""
    shared_words: tuple[ClassWords | None, ...] = ()
    """Every ensemble member's `words` if the members share one model, and otherwise empty."""
    sets: SetRule | None = None
    """The rule that picks a row's labels in a multi-label task, or None if each row has exactly one class."""


class Member(NamedTuple):
    """The prompt of one member of an ensemble."""

    template: Template
    words: ClassWords | None

    @classmethod
    def from_manifest(cls, entry: Mapping[str, Any]) -> Self:
        """Return the member that one entry of a saved manifest's `members` describes."""
        return cls(parse_template(entry["template"]), entry["words"] and tuple(map(tuple, entry["words"])))
