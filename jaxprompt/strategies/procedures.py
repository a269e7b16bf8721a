"""The settings of methods that need a scorer of their own kind."""

from dataclasses import dataclass, replace

from jaxprompt.methods.core.component import PROCEDURE_SLOT, Component


@dataclass(frozen=True)
class _Whole(Component):
    stands_alone = True

    @property
    def slots(self) -> set[str]:
        return {PROCEDURE_SLOT}


@dataclass(frozen=True)
class Spans(_Whole):
    """Template-based NER. See `span_scorer.py`."""

    name = "spans"

    longest: int | None = None
    """The most words in an entity. By default as many as in the longest training entity, from 8 to 32."""
    negatives: float = 1.5
    """For each entity, how many other spans are trained on. A sentence has one at least."""

    def covering(self, words: int) -> "Spans":
        """A copy with `longest` decided, given the number of words in the longest training entity."""
        return replace(self, longest=self.longest or min(max(words, 8), 32))


@dataclass(frozen=True)
class Pada(_Whole):
    """A prompt written for each text. See `pada.py`."""

    name = "pada"

    features: int = 5
    """How many of its domain's words a prompt has."""
    writing: float = 0.2
    """The share of the training examples that teach it to write the prompt."""
    beams: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require(self.writing <= 0.9, "writing must be at most 0.9")
