"""Promptless fine-tuning: a new linear head on the first token."""

from collections.abc import Sequence
from dataclasses import dataclass

from jaxprompt.methods.core.component import Framing
from jaxprompt.prompts.template import Template, parse_template


@dataclass(frozen=True)
class Finetune(Framing):
    """Standard fine-tuning, with no prompt.

    Only the field names of a template are used, so the same options can be run with `cloze` for comparison.
    """

    name = "finetune"
    uses_mask = False

    def template(self, given: Template | None, fields: Sequence[str]) -> Template:
        if given and not given.masks and any(getattr(piece, "keeps", None) == "all" for piece in given.pieces):
            return given  # These fields are the pieces of one sentence around its entities, so no {sep} is added.
        return parse_template("{sep}".join(f"{{{field}}}" for field in fields))
