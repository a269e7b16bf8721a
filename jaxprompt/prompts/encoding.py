"""Filling a template with rows to produce token ids."""

from collections.abc import Container, Iterator, Mapping, Sequence
from itertools import count, islice, pairwise, zip_longest
from typing import Any, NamedTuple

from jaxprompt.errors import JaxpromptError
from jaxprompt.prompts.template import Field, Marker, Soft, Template
from jaxprompt.prompts.tokenizer import Tokenizer

type Row = Mapping[str, str]
type Passes = Sequence[Sequence[int]]
"""For each forward pass over a row, the number of mask tokens at each `{mask}`."""

# Text beyond this many characters per token of `max_length` is cut before tokenisation, which keeps huge texts cheap.
MOST_CHARACTERS_PER_TOKEN = 64
_FIRST_MARK = 2**30  # above any token id


class Prompt(NamedTuple):
    """One input sequence for the model."""

    ids: list[int]
    """The token ids. A negative id stands for a vector that a method supplies, such as a soft prompt embedding."""
    output_positions: list[int]
    """The positions whose output is needed: the masks, or the first token if there is no mask."""
    second_type_from: int | None = None
    """The position just after the first `{sep}`, where BERT's second segment starts."""
    parts: tuple[tuple[int, int], ...] = ()
    """For a generative model, the `(index in ids, position id)` at which the trunk and then each branch starts.

    The trunk is the sequence that all answers continue. A branch is the continuation for one multi-token answer.
    """
    member: int = 0
    """The index of the prompt's template, when several templates share one model."""
    scored: tuple[tuple[int, int], ...] = ()
    """The `(position, token id)` pairs whose log-probabilities are needed."""

    @property
    def computed(self) -> Sequence[int]:
        """The positions that the last layer must compute. For an encoder-decoder, these are all decoder positions."""
        if self.parts and self.parts[0][0]:
            return range(self.parts[0][0], len(self.ids))
        return (
            sorted({*self.output_positions, *(position for position, _ in self.scored)})
            if self.scored
            else self.output_positions
        )


type Example = tuple[Prompt, ...]
"""All the prompts that one prediction needs. Their outputs are concatenated in order."""


class Answered(NamedTuple):
    """A demonstration: a row together with its answer."""

    row: Row
    answers: Sequence[Any]
    """The token ids that fill each `{mask}`, or the answer's text for a model behind an API."""
    heading: str = ""
    """Text that comes just before this demonstration."""
    rank: int = 0
    """The demonstration's priority. When whole demonstrations must be dropped, a lower rank is kept first."""


class Preamble(NamedTuple):
    """The instruction and separator for in-context learning.

    With a preamble, demonstrations come before the prompt, and each one is either kept whole or dropped.
    """

    instruction: str
    separator: str | None
    """The text after the instruction and after each demonstration, or None for one trained soft token."""


class TemplateEncoder:
    """Turns rows into prompts: it tokenises their fields, truncates them to `max_length` and fills the template."""

    def __init__(
        self,
        template: Template,
        tokenizer: Tokenizer,
        max_length: int,
        tail: Sequence[int] = (),
        preamble: Preamble | None = None,
    ) -> None:
        """Tokenise the template's literal text. `tail` holds token ids to append after the end-of-sequence token."""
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
        """Return an example for each row, with one prompt per pass. `shown` holds each row's demonstrations."""
        answers = [[[self.tokenizer.mask] * size for size in counts] for counts in passes]
        fitted = self.fit(rows, passes, shown)
        return [tuple(self.join(fields, answer, context) for answer in answers) for fields, context in fitted]

    def fit(
        self, rows: Sequence[Row], passes: Passes, shown: Sequence[Sequence[Answered]] = ()
    ) -> Iterator[tuple[Sequence[list[int]], list[int]]]:
        """Yield the token ids of each row's fields and of its demonstrations, cut so that the longest pass fits."""
        room, width = self.room(max(map(sum, passes))), len(self.fields)
        if self.preamble and shown:
            for row_fields, bodies in self.fit_before(rows, passes, shown):
                yield row_fields, [token for body in bodies.values() for token in body]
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
                    "Raise max_length, or leave out the method 'demonstrations'."
                )
            # The row being predicted may always use at least half of the available tokens.
            demo_fields = [field for _ in items for field in next(shown_fields)]
            row_fields = shorten(fields, max(left // 2, left - sum(map(len, demo_fields))), self.fields)
            kept = iter(shorten(demo_fields, left - sum(map(len, row_fields)), self.fields * len(items)))
            filled = [self.fill(list(islice(kept, width)), item.answers, opening=False) for item in items]
            yield row_fields, [token for prompt in filled for token in prompt.ids]

    def fit_before(
        self, rows: Sequence[Row], passes: Passes, shown: Sequence[Sequence[Answered]]
    ) -> Iterator[tuple[Sequence[list[int]], dict[int, list[int]]]]:
        """Yield each row's tokenised fields, and the tokens of the demonstrations that fit before it, keyed by rank.

        A demonstration that several rows share is tokenised only once.
        """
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
            row_fields = shorten(fields, room, self.fields)
            yield (
                row_fields,
                fit_whole(
                    [bodies[id(item.row), item.heading] for item in items], items, room - sum(map(len, row_fields))
                ),
            )

    def room(self, mask_tokens: int) -> int:
        """Return the number of tokens left for the fields, after the template's text and `mask_tokens` masks."""
        room = self.max_length - self._fixed_length - mask_tokens
        if room < len(self.fields):
            raise JaxpromptError(
                f"The template {self.template.text!r} takes {self.max_length - room} tokens, which leaves no room for "
                f"text within max_length={self.max_length}. Shorten the template or raise max_length."
            )
        return room

    def truncates(self, rows: Sequence[Row], passes: Passes) -> list[bool]:
        """Return whether each row is too long for a prompt.

        A token covers at least one byte, so only rows with more bytes than there is room for are tokenised.
        """
        room, found = self.room(max(map(sum, passes))), [False] * len(rows)
        sizes = (sum(len(row[field.name].encode(errors="replace")) + 2 for field in self.fields) for row in rows)
        long = [at for at, size in enumerate(sizes) if size > room]
        for at, fields in zip(long, self.tokenize([rows[at] for at in long]), strict=True):
            found[at] = sum(map(len, fields)) > room
        return found

    def tokenize(self, rows: Sequence[Row]) -> list[tuple[list[int], ...]]:
        """Return the token ids of each row's fields, in the template's order."""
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
        """Return a complete prompt: the filled template, with the demonstration tokens `shown` before or after it."""
        before, after = ([*self.instruction, *shown], ()) if self.preamble else ((), shown)
        prompt = self.fill(fields, answers, before=before)
        return prompt._replace(ids=[*prompt.ids, *after, *self.tail]) if after or self.tail else prompt

    def hiding(self, fields: Sequence[list[int]], hidden: Container[int]) -> Prompt:
        """Return a prompt for a language modelling loss, in which the `hidden` tokens of the fields are predicted.

        `hidden` holds indices into the concatenated fields. A masked model sees mask tokens at those indices.
        """
        tokens, numbers = [token for field in fields for token in field], count(_FIRST_MARK)
        prompt = self.join(
            [list(islice(numbers, len(field))) for field in fields], [[self.tokenizer.mask]] * self.template.masks
        )
        if self.tokenizer.kind == "causal":  # without a start token, the prompt's first token could not be predicted
            ids = [
                *(() if self.tokenizer.start else [self.tokenizer.answer_start]),
                *prompt.ids[: prompt.output_positions[0] + 1],
            ]
            prompt = Prompt(ids, [len(ids) - 1], parts=((0, 0),))
        masked, ids, scored = self.tokenizer.kind == "masked", list(prompt.ids), []
        for position, mark in enumerate(prompt.ids):
            if mark >= _FIRST_MARK:
                ids[position] = token = tokens[mark - _FIRST_MARK]
                if mark - _FIRST_MARK in hidden and masked:
                    ids[position] = self.tokenizer.mask
                    scored.append((position, token))
                elif mark - _FIRST_MARK in hidden:
                    scored.append((position - 1, token))
        first = min([prompt.output_positions[0], *(position for position, _ in scored)])
        return prompt._replace(ids=ids, output_positions=[first], scored=tuple(scored))

    def fill(
        self,
        fields: Sequence[list[int]],
        answers: Sequence[list[int]],
        opening: bool = True,
        closing: bool = True,
        before: Sequence[int] = (),
    ) -> Prompt:
        """Return the template filled with the tokenised `fields`, and with the tokens of `answers` at each `{mask}`.

        `opening` and `closing` add the special tokens at the start and the end. `before` holds token ids to insert
        ahead of the template's text, after any leading soft tokens.
        """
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


def fit_whole[Text: (str, list[int])](texts: Sequence[Text], items: Sequence[Answered], room: int) -> dict[int, Text]:
    """Choose the `texts` that fit in `room`, lowest rank first. Return them in the given order, keyed by rank."""
    kept = set()
    for at in sorted(range(len(items)), key=lambda at: items[at].rank):
        if len(texts[at]) <= room:
            kept.add(at)
            room -= len(texts[at])
    return {items[at].rank: text for at, text in enumerate(texts) if at in kept}


def shorten(fields: Sequence[list[int]], room: int, rules: Sequence[Field] = ()) -> Sequence[list[int]]:
    """Truncate the longest fields until all fit in `room` tokens. Their ends are cut, unless `rules` say otherwise."""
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
