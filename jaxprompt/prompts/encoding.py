"""Filling a template with rows, as token ids."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice, zip_longest
from typing import NamedTuple, TypeAlias

from jaxprompt.errors import JaxpromptError
from jaxprompt.prompts.template import Field, Marker, Soft, Template
from jaxprompt.prompts.tokenizer import Tokenizer

Row: TypeAlias = Mapping[str, str]
Passes: TypeAlias = Sequence[Sequence[int]]
"""For each pass over a row, how many mask tokens stand at each `{mask}`."""

# Text beyond this many characters per token of room is cut before it is tokenised, so that huge texts cost nothing.
_CHARACTERS_PER_TOKEN = 64


class Prompt(NamedTuple):
    """One sequence for the model."""

    ids: list[int]
    """Negative ids stand for vectors that a method supplies."""
    reads: list[int]
    """The places whose output is wanted: the masks, or the first token if there is no mask."""
    second_type_from: int | None = None
    """The place just after the first `{sep}`."""


Example: TypeAlias = tuple[Prompt, ...]
"""All the sequences that one prediction needs. Their reads are taken in order."""


class Answered(NamedTuple):
    """A demonstration."""

    row: Row
    answers: Sequence[list[int]]
    """The tokens that stand at each `{mask}`."""


class Filler:
    """A template whose literal text has been tokenised."""

    def __init__(self, template: Template, tokenizer: Tokenizer, max_length: int, tail: Sequence[int] = ()) -> None:
        """`tail` follows the closing token."""
        self.template, self.tokenizer, self.max_length, self.tail = template, tokenizer, max_length, list(tail)
        self.fields = [piece for piece in template.pieces if isinstance(piece, Field)]
        self.literals = {piece: tokenizer.encode_literal(piece) for piece in template.pieces if isinstance(piece, str)}
        self._fixed_length = len(self.join([[] for _ in self.fields], [[]] * template.masks).ids)

    def examples(self, rows: Sequence[Row], passes: Passes, shown: Sequence[Sequence[Answered]] = ()) -> list[Example]:
        """One prompt per row and pass. `shown` has each row's demonstrations."""
        answers = [[[self.tokenizer.mask] * count for count in counts] for counts in passes]
        fitted = self.fit(rows, passes, shown)
        return [tuple(self.join(fields, answer, context) for answer in answers) for fields, context in fitted]

    def fit(
        self, rows: Sequence[Row], passes: Passes, shown: Sequence[Sequence[Answered]] = ()
    ) -> Iterator[tuple[Sequence[list[int]], list[int]]]:
        """Each row's fields and its demonstrations' tokens, cut so that its longest pass fits."""
        room, width = self.room(max(map(sum, passes))), len(self.fields)
        shown_fields = iter(self.tokenize([item.row for items in shown for item in items]))
        for fields, items in zip_longest(self.tokenize(rows), shown):
            if not items:
                yield shorten(fields, room), []
                continue
            left = room - sum(len(self.fill([[]] * width, item.answers, opening=False).ids) for item in items)
            if left < 2 * width * len(items):
                raise JaxpromptError(
                    f"{len(items)} demonstrations, one for each class, do not fit in max_length={self.max_length}. "
                    "Raise it, or leave out the method 'demonstrations'."
                )
            # The row itself may always have half of the room.
            theirs = [field for _ in items for field in next(shown_fields)]
            own = shorten(fields, max(left // 2, left - sum(map(len, theirs))))
            kept = iter(shorten(theirs, left - sum(map(len, own))))
            filled = [self.fill(list(islice(kept, width)), item.answers, opening=False) for item in items]
            yield own, [token for prompt in filled for token in prompt.ids]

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

    def join(self, fields: Sequence[list[int]], answers: Sequence[list[int]], shown: Sequence[int] = ()) -> Prompt:
        """A whole prompt: the filled template, then the demonstrations `shown`."""
        prompt = self.fill(fields, answers)
        return prompt._replace(ids=[*prompt.ids, *shown, *self.tail]) if shown or self.tail else prompt

    def fill(self, fields: Sequence[list[int]], answers: Sequence[list[int]], opening: bool = True) -> Prompt:
        """Put tokenised `fields` and, at each `{mask}`, the tokens of `answers` into the template."""
        ids, second_type_from, soft_used = list(self.tokenizer.start) if opening else [], None, 0
        reads: list[int] = []
        next_field, next_answer = iter(fields), iter(answers)
        for piece in self.template.pieces:
            if isinstance(piece, str):
                ids += self.literals[piece]
            elif isinstance(piece, Field):
                ids += next(next_field)
            elif isinstance(piece, Soft):
                if opening or not piece.leads:
                    ids += range(-1 - soft_used, -1 - soft_used - piece.count, -1)
                soft_used += piece.count
            elif piece is Marker.MASK:
                answer = next(next_answer)
                reads += range(len(ids), len(ids) + len(answer))
                ids += answer
            else:
                ids += self.tokenizer.separator
                second_type_from = second_type_from or len(ids)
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
