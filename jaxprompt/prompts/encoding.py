"""Filling a template with rows, as token ids."""

from collections.abc import Container, Iterator, Mapping, Sequence
from itertools import count, islice, pairwise, zip_longest
from typing import Any, NamedTuple, TypeAlias, TypeVar

from jaxprompt.errors import JaxpromptError
from jaxprompt.prompts.template import Field, Marker, Soft, Template
from jaxprompt.prompts.tokenizer import Tokenizer

Row: TypeAlias = Mapping[str, str]
Passes: TypeAlias = Sequence[Sequence[int]]
"""For each pass over a row, how many mask tokens stand at each `{mask}`."""
Text = TypeVar("Text", str, list[int])

# Text beyond this many characters per token of room is cut before it is tokenised, so that huge texts cost nothing.
MOST_CHARACTERS_PER_TOKEN = 64
_FIRST_MARK = 2**30  # above any token id


class Prompt(NamedTuple):
    """One sequence for the model."""

    ids: list[int]
    """Negative ids stand for vectors that a method supplies."""
    output_positions: list[int]
    """The places whose output is wanted: the masks, or the first token if there is no mask."""
    second_type_from: int | None = None
    """The place just after the first `{sep}`."""
    parts: tuple[tuple[int, int], ...] = ()
    """For a generative model: the place and the position at which the trunk starts, and then each branch."""
    member: int = 0
    """Which of the templates that share a model it comes from."""
    scored: tuple[tuple[int, int], ...] = ()
    """Places, each with the token whose log-probability is wanted there."""

    @property
    def computed(self) -> Sequence[int]:
        """The places that the last layer runs on. A decoder that follows an encoder needs all of its own."""
        if self.parts and self.parts[0][0]:
            return range(self.parts[0][0], len(self.ids))
        return (
            sorted({*self.output_positions, *(place for place, _ in self.scored)})
            if self.scored
            else self.output_positions
        )


Example: TypeAlias = tuple[Prompt, ...]
"""All the sequences that one prediction needs. Their reads are taken in order."""


class Answered(NamedTuple):
    """A demonstration."""

    row: Row
    answers: Sequence[Any]
    """The tokens that stand at each `{mask}` or, for a model behind an API, the text."""
    heading: str = ""
    rank: int = 0
    """Where demonstrations are dropped whole, the highest rank goes first."""


class Preamble(NamedTuple):
    """With one, demonstrations come before the prompt, and each is kept whole or dropped."""

    instruction: str
    separator: str | None
    """None is one trained token."""


class TemplateEncoder:
    """A template whose literal text has been tokenised."""

    def __init__(
        self,
        template: Template,
        tokenizer: Tokenizer,
        max_length: int,
        tail: Sequence[int] = (),
        preamble: Preamble | None = None,
    ) -> None:
        """`tail` follows the closing token."""
        self.template, self.tokenizer, self.max_length, self.tail = template, tokenizer, max_length, list(tail)
        self.member = 0
        self.fields = [piece for piece in template.pieces if isinstance(piece, Field)]
        self.literals = {piece: tokenizer.encode_literal(piece) for piece in template.pieces if isinstance(piece, str)}
        for piece, following in pairwise(template.pieces):
            if tokenizer.kind != "masked" and isinstance(following, Field) and str(piece).endswith("\n"):
                self.literals[str(piece)] = tokenizer.encode_gap(str(piece))
        self.preamble, separator = preamble, preamble.separator if preamble else ""
        self._gap = [-1] if separator is None else tokenizer.encode_gap(separator) if separator else []
        self.instruction = (
            tokenizer.encode([preamble.instruction])[0] + self._gap if preamble and preamble.instruction else []
        )
        empty = self.fill([[] for _ in self.fields], [[]] * template.masks, before=self.instruction)
        self._fixed_length = len(empty.ids) + len(self.tail)

    def examples(self, rows: Sequence[Row], passes: Passes, shown: Sequence[Sequence[Answered]] = ()) -> list[Example]:
        """One prompt per row and pass. `shown` has each row's demonstrations."""
        answers = [[[self.tokenizer.mask] * size for size in counts] for counts in passes]
        fitted = self.fit(rows, passes, shown)
        return [tuple(self.join(fields, answer, context) for answer in answers) for fields, context in fitted]

    def fit(
        self, rows: Sequence[Row], passes: Passes, shown: Sequence[Sequence[Answered]] = ()
    ) -> Iterator[tuple[Sequence[list[int]], list[int]]]:
        """Each row's fields and its demonstrations' tokens, cut so that its longest pass fits."""
        room, width = self.room(max(map(sum, passes))), len(self.fields)
        if self.preamble and shown:
            for own, bodies in self.fit_before(rows, passes, shown):
                yield own, [token for body in bodies.values() for token in body]
            return
        shown_fields = iter(self.tokenize([item.row for items in shown for item in items]))
        for fields, items in zip_longest(self.tokenize(rows), shown):
            if not items:
                yield shorten(fields, room, self.fields), []
                continue
            left = room - sum(len(self.fill([[]] * width, item.answers, opening=False).ids) for item in items)
            if left < 2 * width * len(items):
                raise JaxpromptError(
                    f"{len(items)} demonstrations, one for each class, do not fit in max_length={self.max_length}. "
                    "Raise it, or leave out the method 'demonstrations'."
                )
            # The row itself may always have half of the room.
            theirs = [field for _ in items for field in next(shown_fields)]
            own = shorten(fields, max(left // 2, left - sum(map(len, theirs))), self.fields)
            kept = iter(shorten(theirs, left - sum(map(len, own)), self.fields * len(items)))
            filled = [self.fill(list(islice(kept, width)), item.answers, opening=False) for item in items]
            yield own, [token for prompt in filled for token in prompt.ids]

    def fit_before(
        self, rows: Sequence[Row], passes: Passes, shown: Sequence[Sequence[Answered]]
    ) -> Iterator[tuple[Sequence[list[int]], dict[int, list[int]]]]:
        """Each row's fields, and by rank the demonstrations that fit beside them. Each is tokenised once."""
        room = self.room(max(map(sum, passes)))
        distinct = {(id(item.row), item.heading): item for items in shown for item in items}
        headings = {heading: self.tokenizer.encode([heading])[0] for _, heading in distinct}
        bodies = {
            key: [
                *headings[item.heading],
                *self.fill(fields, item.answers, opening=False, closing=False).ids,
                *self._gap,
            ]
            for (key, item), fields in zip(
                distinct.items(), self.tokenize([item.row for item in distinct.values()]), strict=True
            )
        }
        for fields, items in zip(self.tokenize(rows), shown, strict=True):
            own = shorten(fields, room, self.fields)
            yield (
                own,
                fit_whole([bodies[id(item.row), item.heading] for item in items], items, room - sum(map(len, own))),
            )

    def room(self, mask_tokens: int) -> int:
        """How many tokens the fields may share."""
        room = self.max_length - self._fixed_length - mask_tokens
        if room < len(self.fields):
            raise JaxpromptError(
                f"The template {self.template.text!r} takes {self.max_length - room} tokens, which leaves no room for "
                f"text within max_length={self.max_length}. Shorten the template or raise max_length."
            )
        return room

    def truncates(self, rows: Sequence[Row], passes: Passes) -> list[bool]:
        """For each row, whether it is too long for a prompt. A token has at least a byte, so few need tokenising."""
        room, found = self.room(max(map(sum, passes))), [False] * len(rows)
        sizes = (sum(len(row[field.name].encode(errors="replace")) + 2 for field in self.fields) for row in rows)
        long = [at for at, size in enumerate(sizes) if size > room]
        for at, fields in zip(long, self.tokenize([rows[at] for at in long]), strict=True):
            found[at] = sum(map(len, fields)) > room
        return found

    def tokenize(self, rows: Sequence[Row]) -> list[tuple[list[int], ...]]:
        """Each row's fields, in the template's order."""
        cut = self.max_length * MOST_CHARACTERS_PER_TOKEN
        columns = [
            [
                ids[: field.max_tokens]
                for ids in self.tokenizer.encode([field.cut(field.render(row[field.name]), cut) for row in rows])
            ]
            for field in self.fields
        ]
        return list(zip(*columns, strict=True))

    def join(self, fields: Sequence[list[int]], answers: Sequence[list[int]], shown: Sequence[int] = ()) -> Prompt:
        """A whole prompt: the filled template, with the demonstrations `shown` before or after it."""
        before, after = ([*self.instruction, *shown], ()) if self.preamble else ((), shown)
        prompt = self.fill(fields, answers, before=before)
        return prompt._replace(ids=[*prompt.ids, *after, *self.tail]) if after or self.tail else prompt

    def hiding(self, fields: Sequence[list[int]], hidden: Container[int]) -> Prompt:
        """The prompt, with some of its fields' tokens to be predicted. They are numbered from 0, through all fields."""
        tokens, numbers = [token for field in fields for token in field], count(_FIRST_MARK)
        prompt = self.join(
            [list(islice(numbers, len(field))) for field in fields], [[self.tokenizer.mask]] * self.template.masks
        )
        if self.tokenizer.kind == "causal":  # with no start token, a field that opens the prompt would lose a token
            ids = [
                *(() if self.tokenizer.start else [self.tokenizer.answer_start]),
                *prompt.ids[: prompt.output_positions[0] + 1],
            ]
            prompt = Prompt(ids, [len(ids) - 1], parts=((0, 0),))
        masked, ids, scored = self.tokenizer.kind == "masked", list(prompt.ids), []
        for place, mark in enumerate(prompt.ids):
            if mark >= _FIRST_MARK:
                ids[place] = token = tokens[mark - _FIRST_MARK]
                if mark - _FIRST_MARK in hidden and masked:
                    ids[place] = self.tokenizer.mask
                    scored.append((place, token))
                elif mark - _FIRST_MARK in hidden:
                    scored.append((place - 1, token))
        first = min([prompt.output_positions[0], *(place for place, _ in scored)])
        return prompt._replace(ids=ids, output_positions=[first], scored=tuple(scored))

    def fill(
        self,
        fields: Sequence[list[int]],
        answers: Sequence[list[int]],
        opening: bool = True,
        closing: bool = True,
        before: Sequence[int] = (),
    ) -> Prompt:
        """Put tokenised `fields` and, at each `{mask}`, the tokens of `answers` into the template."""
        ids, second_type_from, soft_used = list(self.tokenizer.start) if opening else [], None, 0
        output_positions: list[int] = []
        next_field, next_answer = iter(fields), iter(answers)
        for piece in self.template.pieces:
            if before and not (isinstance(piece, Soft) and piece.leads):
                ids, before = [*ids, *before], ()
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
                output_positions += range(len(ids), len(ids) + len(answer))
                ids += answer
            else:
                ids += self.tokenizer.separator
                second_type_from = second_type_from or len(ids)
        return Prompt(ids + self.tokenizer.end * closing, output_positions or [0], second_type_from, member=self.member)


def fit_whole(texts: Sequence[Text], items: Sequence[Answered], room: int) -> dict[int, Text]:
    """By rank, the texts of the best-ranked `items` that fit in `room`, in the order given."""
    kept = set()
    for at in sorted(range(len(items)), key=lambda at: items[at].rank):
        if len(texts[at]) <= room:
            kept.add(at)
            room -= len(texts[at])
    return {items[at].rank: text for at, text in enumerate(texts) if at in kept}


def shorten(fields: Sequence[list[int]], room: int, rules: Sequence[Field] = ()) -> Sequence[list[int]]:
    """Cut the longest fields until all fit in `room` tokens. They lose their tails, unless `rules` say otherwise."""
    if sum(map(len, fields)) <= room:
        return fields
    kept, rules = list(fields), rules or [Field("")] * len(fields)
    loose = [at for at, rule in enumerate(rules) if rule.keeps != "all"]
    room -= (whole := sum(len(field) for field, rule in zip(fields, rules, strict=True) if rule.keeps == "all"))
    if room < 0:
        raise JaxpromptError(
            f"A row's entities, which are never cut, take {whole} tokens, and there is room for {room + whole}. "
            "Raise max_length, or correct their spans."
        )
    for done, at in enumerate(sorted(loose, key=lambda at: len(fields[at]))):
        kept[at] = rules[at].cut(fields[at], room // (len(loose) - done))
        room -= len(kept[at])
    return kept
