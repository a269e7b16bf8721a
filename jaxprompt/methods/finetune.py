"""Promptless fine-tuning: a new linear head on the first token."""

from collections.abc import Sequence
from dataclasses import dataclass

from jaxprompt.methods.core.component import Framing
from jaxprompt.prompts.template import Template, parse_template


@dataclass(frozen=True)
class Finetune(Framing):
    """Of a template it uses only the names of the fields, so that one set-up can compare it with `cloze`."""

    name = "finetune"
    uses_mask = False

    def template(self, given: Template | None, fields: Sequence[str]) -> Template:
        if given and not given.masks and any(getattr(piece, "keeps", None) == "all" for piece in given.pieces):
            return given  # the pieces of one sentence, around its entities
        return parse_template("{sep}".join(f"{{{field}}}" for field in fields))
