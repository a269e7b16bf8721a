"""Data for entity typing and relation classification, where each row marks one or two entities in a sentence."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from jaxprompt.data.io.annotated_files import tag_spans
from jaxprompt.data.schema.columns import LABEL, Columns, choose_columns, locate_column
from jaxprompt.data.schema.dataset import Dataset, Item
from jaxprompt.data.schema.spans import TEXT_NAMES, Sentence, column_named
from jaxprompt.data.schema.tagged import TAG_NAMES, checked_tags
from jaxprompt.data.table import Record, Table
from jaxprompt.errors import JaxpromptError, listing, suggest

ROLES = {"relation": ("subject", "object"), "typing": ("entity",)}
SENTENCE = {
    "relation": "{before|keep:end} {first|keep:all} {between|keep:ends} {second|keep:all} {after}",
    "typing": "{before|keep:end} {first|keep:all} {after}",
}
"""What `{text}` expands to in a template, so that truncation removes the words farthest from the entities."""
_SPELLINGS = {
    "subject": ("subject", "subj", "head", "h", "e1", "entity1"),
    "object": ("object", "obj", "tail", "t", "e2", "entity2"),
    "entity": ("entity", "mention", "e", "e1", ""),
}
_MARKS = {"subject": "@", "object": "#", "entity": ""}
_LABEL_NAMES = ("label", "relation", "type")
_TAG = re.compile(r"[<\[](/?)(\w+)[>\]]")
Span = tuple[int, int]


def column_names() -> list[str]:
    """Return the column names that identify a header row in a file of entity mentions."""
    roles = (name + side for names in _SPELLINGS.values() for name in names for side in ("", "start", "end"))
    return [*TEXT_NAMES, *_LABEL_NAMES, *(name for name in roles if len(name) > 2)]


def field_names(kind: str) -> list[str]:
    return [*ROLES[kind], *re.findall(r"\{(\w+)", SENTENCE[kind])]


class Mentions(Dataset):
    """A data set whose fields are the marked entities and the pieces of the sentence around them."""

    open_classes = True

    def __init__(self, kind: str, table: Table, fields: Sequence[str] | None, **given: Any) -> None:
        self._kind, self._roles = kind, ROLES[kind]
        if kind == "typing" and (tags := column_named(table, TAG_NAMES)) is not None:
            table = _one_row_a_mention(table, tags)
        super().__init__(table, fields or field_names(kind), **given)

    def _choose(self, fields: Any, labelled: bool, given: Columns, remembered: Columns) -> tuple[dict[str, int], Any]:
        table, places = self.table, [role + side for role in self._roles for side in ("", "_start", "_end")]
        for role in given.keys() - {"text", LABEL, *places}:
            raise JaxpromptError(f"--columns names {role!r}, which is not a field here. {suggest(role, places)}")
        usual = {"text": column_named(table, TEXT_NAMES), LABEL: column_named(table, _LABEL_NAMES)}
        usual_names = {role: table.columns[at] for role, at in usual.items() if at is not None}
        plain = {role: column for role, column in given.items() if role not in places}
        recalled = {
            role: column for role, column in remembered.items() if role not in places and column in table.columns
        }
        cells = choose_columns(table, ["text"], labelled, plain, usual_names | recalled)
        for place in places:
            role, _, side = place.partition("_")
            named = given.get(place) or (remembered.get(place) if remembered.get(place) in table.columns else None)
            at = (
                locate_column(table, named)
                if named
                else column_named(table, [name + side for name in _SPELLINGS[role]])
            )
            cells |= {} if at is None else {place: at}
        return cells, tuple(fields)

    def _needed_fields(self) -> set[str]:
        return set()

    def _item(self, number: int, cells: Sequence[Any], label: Any) -> Item:
        with self.table.in_row(number):
            sentence = Sentence.of(self._cell(number, cells, "text"))
            text, spans = self._unmarked(sentence.text)
            pieces = _pieces(text, spans or {role: self._span(role, sentence, cells) for role in self._roles})
        return Item(number, cells, {field: pieces[field] for field in self.fields}, label)

    def _unmarked(self, text: str) -> tuple[str, dict[str, Span]]:
        """Return the text without tags such as `<e1>` and `[/E1]`, and the span that each role's tags marked."""
        offsets, kept, size, done = dict[str, list[tuple[str, int]]](), [], 0, 0
        has_offsets = any(f"{role}_start" in self._cells for role in self._roles)
        for tag in () if has_offsets else _TAG.finditer(text):
            if role := next((name for name in self._roles if tag[2].lower() in _SPELLINGS[name]), None):
                kept.append(text[done : tag.start()])
                size, done = size + len(kept[-1]), tag.end()
                offsets.setdefault(role, []).append((tag[1], size))
        if not any(slash for tags in offsets.values() for slash, _ in tags):
            return text, {}
        for role in self._roles:
            if [slash for slash, _ in offsets.get(role, ())] != ["", "/"]:
                raise JaxpromptError(f"the {role} must be marked once, as in {self._example()}.")
        return "".join([*kept, text[done:]]), {role: (tags[0][1], tags[1][1]) for role, tags in offsets.items()}

    def _span(self, role: str, sentence: Sentence, cells: Sequence[Any]) -> Span:
        if {f"{role}_start", f"{role}_end"} <= self._cells.keys():
            start, end = (cells[self._cells[f"{role}_{side}"]] for side in ("start", "end"))
            # TACRED's end index is inclusive.
            closed = sentence.tokens and self.table.columns[self._cells[f"{role}_end"]] in ("subj_end", "obj_end")
            return sentence.characters(start, end + 1 if closed and isinstance(end, int) else end)
        given = cells[self._cells[role]] if role in self._cells else None
        given = given.get("pos", [given.get("start"), given.get("end")]) if isinstance(given, dict) else given
        if isinstance(given, list | tuple) and len(given) == 2:
            return sentence.characters(*given)
        if not isinstance(given, str) or not given.strip():
            raise JaxpromptError(
                f"the {role} is not given. Mark it, as in {self._example()}, or add the column {role!r}, "
                f"or the columns '{role}_start' and '{role}_end'."
            )
        name = re.escape(given.strip())
        found = list(re.finditer(rf"(?<!\w){name}(?!\w)", sentence.text)) or list(re.finditer(name, sentence.text))
        if len(found) != 1:
            raise JaxpromptError(
                f"the {role} {listing([given])} is in the text {len(found)} times. Mark it, as in {self._example()}."
            )
        return found[0].span()

    def _example(self) -> str:
        return "'<e1>Ada</e1> lives in <e2>Rome</e2>'" if self._roles[1:] else "'They live in <e>Rome</e>'"


def _pieces(text: str, spans: dict[str, Span]) -> dict[str, str]:
    """Return the text of each entity, and the pieces of the sentence that the templates in `SENTENCE` use."""
    pieces, done = {role: text[start:end].strip() for role, (start, end) in spans.items()}, 0
    in_order = sorted(spans, key=spans.__getitem__)
    for role, gap, place in zip(in_order, ("before", "between"), ("first", "second"), strict=False):
        start, end = spans[role]
        if start < done or not pieces[role]:
            raise JaxpromptError(f"the {role} {'overlaps the other entity' if pieces[role] else 'is empty'}.")
        pieces |= {gap: text[done:start], place: f"{_MARKS[role]} {pieces[role]} {_MARKS[role]}".strip()}
        done = end
    return pieces | {"after": text[done:]}


def _one_row_a_mention(table: Table, tags_at: int) -> Table:
    """Convert a table of tagged sentences into a table with one row for each entity mention."""
    tokens_at = column_named(table, TEXT_NAMES)
    if tokens_at is None:
        raise JaxpromptError(f"{table.name} has tags, and no column 'tokens'. Add one that lists each row's tokens.")

    def records() -> Iterator[Record]:
        for number, cells in table.records():
            with table.in_row(number):
                sentence = Sentence.of(cells[tokens_at])
                spans = tag_spans(checked_tags(cells[tags_at], sentence))
            for first, last, kind in spans:
                start, end = sentence.characters(first, last)
                yield Record(number, [sentence.text, sentence.text[start:end], start, end, kind])

    return replace(
        table,
        columns=["text", "entity", "start", "end", LABEL],
        records=records,
        arrow_schema=None,
        number_formats=None,
    )
