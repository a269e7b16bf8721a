"""Cloze tuning (Schick and Schütze 2021; Gao, Fisch and Chen 2021): the model fills a mask with a label word."""

from collections.abc import Sequence
from dataclasses import dataclass

from jaxprompt.methods.core.component import Framing
from jaxprompt.prompts.template import Template, parse_template

_GENERIC = {1: "{text} It was {mask}.", 2: "{text|drop_punctuation}? {mask}, {text_pair|lower_first}"}


@dataclass(frozen=True)
class Cloze(Framing):
    """The default framing, in which the row is put into a template and the label words are scored at its mask."""

    name = "cloze"
    uses_mask = writes = True
    needs_weights = False

    def template(self, given: Template | None, fields: Sequence[str]) -> Template:
        return (given or parse_template(_GENERIC[len(fields)])).require_mask()
