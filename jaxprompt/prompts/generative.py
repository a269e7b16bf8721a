"""Prompts for causal and encoder-decoder models.

The prompt is encoded once, as a shared trunk, and each multi-token answer is a branch that continues the trunk.
"""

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
    """Return the type of template encoder that the tokenizer's model needs."""
    if tokenizer.kind == "masked":
        return TemplateEncoder(template, tokenizer, max_length, tail, preamble)
    return GenerativeTemplateEncoder(template, tokenizer, max_length, preamble, branches)


def require_answer_last(template: Template) -> None:
    """Raise an error if the template has several masks or a field after its mask, which a causal model cannot see."""
    after = template.pieces[template.pieces.index(Marker.MASK) :] if template.masks else ()
    if template.masks > 1 or any(isinstance(piece, Field) for piece in after):
        raise JaxpromptError(
            f"This model reads only what comes before its answer, so the template {template.text!r} needs one "
            "{mask}, after every field, as in 'Review: {text} Sentiment: {mask}'."
        )


class GenerativeTemplateEncoder(TemplateEncoder):
    """A template encoder for causal and encoder-decoder models, which scores all answers in one sequence."""

    def __init__(
        self,
        template: Template,
        tokenizer: Tokenizer,
        max_length: int,
        preamble: Preamble | None,
        branches: Sequence[Sequence[int]],
    ) -> None:
        """`branches` holds the token ids of each multi-token answer, without the answer's last token."""
        if tokenizer.kind == "causal":
            require_answer_last(template)
        elif template.masks > 1:
            raise JaxpromptError(f"This model gives one answer, so the template {template.text!r} needs one {{mask}}.")
        super().__init__(template, tokenizer, max_length, (), preamble)
        self.branches = branches
        self._fixed_length += max(map(len, branches), default=0)

    def join(self, fields: Sequence[list[int]], answers: Sequence[list[int]], shown: Sequence[int] = ()) -> Prompt:
        """Return the prompt followed by the branches.

        The first output position predicts every answer's first token. The positions in a branch predict the remaining
        tokens of that branch's answer.
        """
        encoded, trunk = self._halves(fields, shown)
        ids = [*encoded, *trunk]
        output_positions, parts = [len(ids) - 1], [(len(encoded), 0)]
        for branch in self.branches:
            parts.append((len(ids), len(trunk)))
            output_positions += range(len(ids), len(ids) + len(branch))
            ids += branch
        return Prompt(ids, output_positions, parts=tuple(parts), member=self.member)

    def _halves(self, fields: Sequence[list[int]], shown: Sequence[int]) -> tuple[list[int], list[int]]:
        """Return the encoder's input, which is empty for a causal model, and the tokens that the answer continues."""
        tokenizer, template = self.tokenizer, self.template
        ids, (mask_at,), *_ = self.fill(fields, [[tokenizer.mask]], before=[*self.instruction, *shown])
        if tokenizer.kind == "causal":
            return [], (ids[:mask_at] if template.masks else ids) or [tokenizer.answer_start]
        if not template.masks:
            return ids, [tokenizer.answer_start]
        if not tokenizer.fills_spans:  # BART's decoder repeats the text that comes before the mask
            return ids, [tokenizer.answer_start, *ids[:mask_at]]
        # A template that ends in its mask is an instruction, which T5 answers without a sentinel token.
        if [piece for piece in template.pieces if not isinstance(piece, Soft)][-1] is Marker.MASK:
            return ids[:mask_at] + ids[mask_at + 1 :], [tokenizer.answer_start]
        return ids, [tokenizer.answer_start, tokenizer.mask]
