"""The settings of `auto`, the method that needs no prompt. `tasks/choosing.py` carries it out."""

from dataclasses import dataclass

from jaxprompt.methods.core.component import PROCEDURE_SLOT, Framing

NO_ENCODERS = "none"


@dataclass(frozen=True)
class Auto(Framing):
    """Frozen models read each row, and cross-validation weighs what they make of it."""

    name = "auto"
    uses_mask = needs_labels = stands_alone = True

    fast: bool = False
    """One small model reads the rows."""
    encoders: str = ""
    """Sentence encoders' names or folders, with commas between, or "none". By default they are chosen."""
    prompt: bool | None = None
    """Whether a language model reads a prompt as well. By default this is chosen."""
    multi_label: bool | None = None
    """Whether a row may have several labels. By default the labels decide."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require(self.prompt is not False or self.encoders != NO_ENCODERS, "some model must read the rows")

    @property
    def slots(self) -> set[str]:
        return {*super().slots, PROCEDURE_SLOT}
