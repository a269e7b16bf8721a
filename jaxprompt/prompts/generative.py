"""Prompts for models that write their answer. The prompt appears once, and each longer answer branches from its end."""

from collections.abc import Sequence

from jaxprompt.errors import JaxpromptError
from jaxprompt.prompts.encoding import Preamble, Prompt, TemplateEncoder
from jaxprompt.prompts.template import Field, Marker, Soft, Template
from jaxprompt.prompts.tokenizer import Tokenizer


def new_template_encoder(
    template: Template,
    tokenizer: Tokenizer,
    max_length: int,
    tail: Sequence[int] = (),
    preamble: Preamble | None = None,
    branches: Sequence[Sequence[int]] = (),
) -> TemplateEncoder:
    """Of the kind that the tokenizer's model needs."""
    if tokenizer.kind == "masked":
        return TemplateEncoder(template, tokenizer, max_length, tail, preamble)
    return GenerativeTemplateEncoder(template, tokenizer, max_length, preamble, branches)


def require_answer_last(template: Template) -> None:
    """For a model that sees only what comes before its answer."""
    after = template.pieces[template.pieces.index(Marker.MASK) :] if template.masks else ()
    if template.masks > 1 or any(isinstance(piece, Field) for piece in after):
        raise JaxpromptError(
            f"This model reads only what comes before its answer, so the template {template.text!r} needs one "
            "{mask}, after every field, as in 'Review: {text} Sentiment: {mask}'."
        )


class GenerativeTemplateEncoder(TemplateEncoder):
    def __init__(
        self,
        template: Template,
        tokenizer: Tokenizer,
        max_length: int,
        preamble: Preamble | None,
        branches: Sequence[Sequence[int]],
    ) -> None:
        """`branches` are the answers of several tokens, each without its last."""
        if tokenizer.kind == "causal":
            require_answer_last(template)
        elif template.masks > 1:
            raise JaxpromptError(f"This model gives one answer, so the template {template.text!r} needs one {{mask}}.")
        super().__init__(template, tokenizer, max_length, (), preamble)
        self.branches = branches
        self._fixed_length += max(map(len, branches), default=0)

    def join(self, fields: Sequence[list[int]], answers: Sequence[list[int]], shown: Sequence[int] = ()) -> Prompt:
        """The first read predicts every answer's first token, and each branch's reads the rest of its answer."""
        encoded, trunk = self._halves(fields, shown)
        ids = [*encoded, *trunk]
        output_positions, parts = [len(ids) - 1], [(len(encoded), 0)]
        for branch in self.branches:
            parts.append((len(ids), len(trunk)))
            output_positions += range(len(ids), len(ids) + len(branch))
            ids += branch
        return Prompt(ids, output_positions, parts=tuple(parts), member=self.member)

    def _halves(self, fields: Sequence[list[int]], shown: Sequence[int]) -> tuple[list[int], list[int]]:
        """What an encoder reads, and what the answer continues."""
        tokenizer, template = self.tokenizer, self.template
        ids, (mask_at,), *_ = self.fill(fields, [[tokenizer.mask]], before=[*self.instruction, *shown])
        if tokenizer.kind == "causal":
            return [], (ids[:mask_at] if template.masks else ids) or [tokenizer.answer_start]
        if not template.masks:
            return ids, [tokenizer.answer_start]
        if not tokenizer.fills_spans:  # BART writes the whole text out again
            return ids, [tokenizer.answer_start, *ids[:mask_at]]
        if [piece for piece in template.pieces if not isinstance(piece, Soft)][-1] is Marker.MASK:  # an instruction
            return ids[:mask_at] + ids[mask_at + 1 :], [tokenizer.answer_start]
        return ids, [tokenizer.answer_start, tokenizer.mask]
