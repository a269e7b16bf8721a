"""Filling a template with rows, as token ids."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

from jaxprompt.errors import JaxpromptError
from jaxprompt.prompts.template import Field, Marker, Template
from jaxprompt.prompts.tokenizer import Tokenizer

Row: TypeAlias = Mapping[str, str]

# Text beyond this many characters per token of room is cut before it is tokenised, so that huge texts cost nothing.
_CHARACTERS_PER_TOKEN = 64


class Prompt(NamedTuple):
    """One sequence for the model."""

    ids: list[int]
    reads: list[int]
    """The places whose output is wanted: the masks, or the first token if there is no mask."""
    second_type_from: int | None = None
    """The place just after the first `{sep}`."""


Example: TypeAlias = tuple[Prompt, ...]
"""All the sequences that one prediction needs. Their reads are taken in order."""


class Filler:
    """A template whose literal text has been tokenised."""

    def __init__(self, template: Template, tokenizer: Tokenizer, max_length: int) -> None:
        self.template, self.tokenizer, self.max_length = template, tokenizer, max_length
        self.fields = [piece for piece in template.pieces if isinstance(piece, Field)]
        self.literals = {piece: tokenizer.encode_literal(piece) for piece in template.pieces if isinstance(piece, str)}
        self._fixed_length = len(self.join([[] for _ in self.fields], [[]] * template.masks).ids)

    def examples(self, rows: Sequence[Row], passes: Sequence[Sequence[int]]) -> list[Example]:
        """One prompt per row and pass. A pass says how many mask tokens stand at each `{mask}`."""
        answers = [[[self.tokenizer.mask] * count for count in counts] for counts in passes]
        room = self.room(max(map(sum, passes)))
        kept = (shorten(fields, room) for fields in self.tokenize(rows))
        return [tuple(self.join(fields, answer) for answer in answers) for fields in kept]

    def room(self, mask_tokens: int) -> int:
        """How many tokens the fields may share."""
        room = self.max_length - self._fixed_length - mask_tokens
        if room < len(self.fields):
            raise JaxpromptError(
                f"The template {self.template.text!r} takes {self.max_length - room} tokens, which leaves no room for "
                f"text within max_length={self.max_length}. Shorten the template or raise max_length."
            )
        return room

    def tokenize(self, rows: Sequence[Row]) -> list[tuple[list[int], ...]]:
        """Each row's fields, in the template's order."""
        cut = self.max_length * _CHARACTERS_PER_TOKEN
        columns = [
            [
                ids[: field.max_tokens]
                for ids in self.tokenizer.encode([field.render(row[field.name])[:cut] for row in rows])
            ]
            for field in self.fields
        ]
        return list(zip(*columns, strict=True))

    def join(self, fields: Sequence[list[int]], answers: Sequence[list[int]]) -> Prompt:
        """Put tokenised `fields` and, at each `{mask}`, the tokens of `answers` into the template."""
        ids, second_type_from = list(self.tokenizer.start), None
        reads: list[int] = []
        next_field, next_answer = iter(fields), iter(answers)
        for piece in self.template.pieces:
            if isinstance(piece, str):
                ids += self.literals[piece]
            elif piece is Marker.MASK:
                answer = next(next_answer)
                reads += range(len(ids), len(ids) + len(answer))
                ids += answer
            elif piece is Marker.SEPARATOR:
                ids += self.tokenizer.separator
                second_type_from = second_type_from or len(ids)
            else:
                ids += next(next_field)
        return Prompt(ids + self.tokenizer.end, reads or [0], second_type_from)


def shorten(fields: Sequence[list[int]], room: int) -> Sequence[list[int]]:
    """Cut the tails of the longest fields until all fit in `room` tokens."""
    if sum(map(len, fields)) <= room:
        return fields
    kept = list(fields)
    for done, index in enumerate(sorted(range(len(fields)), key=lambda index: len(fields[index]))):
        kept[index] = fields[index][: room // (len(fields) - done)]
        room -= len(kept[index])
    return kept
