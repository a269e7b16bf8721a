"""Data for named entity recognition, with the entities given as one tag per token or as a list of spans."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from jaxprompt.data.io.annotated_files import UNKNOWN_TAG, tag_spans, unknown_tags
from jaxprompt.data.io.objects import as_list
from jaxprompt.data.schema.columns import LABEL, Columns, choose_columns
from jaxprompt.data.schema.dataset import Dataset, Item
from jaxprompt.data.schema.spans import TEXT_NAMES, Sentence, column_named
from jaxprompt.data.table import is_blank
from jaxprompt.errors import JaxpromptError, listing

TAG_NAMES = ("tags", "nertags", "ner")
ENTITY_NAMES = (*TAG_NAMES, "entities", "spans", "labels", "label")
_UNSPACED = r"\u3040-\u30ff\u3400-\u9fff"  # in these scripts, each character is a word
_WORD = re.compile(rf"[^\W{_UNSPACED}]+|\S")


class Entity(NamedTuple):
    start: int
    end: int
    """The offset just after the entity's last character."""
    label: str


class Tagged(Dataset):
    """A data set of sentences, in which each item's label is a tuple of entities."""

    def words(self, item: Item) -> list[tuple[int, int]]:
        """Return the character span of each word. An entity may start and end only at these boundaries."""
        sentence = Sentence.of(self._cell(item.number, item.cells, "text"))
        return sentence.tokens or [word.span() for word in _WORD.finditer(sentence.text)]

    def _item(self, number: int, cells: Sequence[Any], label: Any) -> Item:
        with self.table.in_row(number):
            sentence = Sentence.of(self._cell(number, cells, "text"))
            return Item(number, cells, {"text": sentence.text}, None if label is None else _entities(label, sentence))

    def _choose(self, fields: Any, labelled: bool, given: Columns, remembered: Columns) -> tuple[dict[str, int], Any]:
        table, labels_at = self.table, column_named(self.table, ENTITY_NAMES)
        tagged = labels_at is None or labels_at == column_named(table, TAG_NAMES) or "text" not in table.columns
        usual = {"text": column_named(table, TEXT_NAMES if tagged else ["text"]), LABEL: labels_at}
        names = {role: table.columns[at] for role, at in usual.items() if at is not None}
        return choose_columns(table, ["text"], labelled, given, dict(remembered) | names), ("text",)

    def _given_labels(self, labels: Any) -> list[Any]:
        return as_list(labels, "The entities")

    def _label(self, number: int, cell: Any) -> Any:
        if isinstance(cell, str):  # a table's cell holds a list as JSON
            with suppress(ValueError, RecursionError):
                cell = json.loads(cell)
        return [] if is_blank(cell) else cell

    def _note_label(self, item: Item, kinds: set[bool]) -> None:
        for entity in item.label:
            super()._note_label(item._replace(label=entity.label), kinds)


def checked_tags(tags: Any, sentence: Sentence) -> Sequence[str]:
    if not isinstance(tags, list | tuple) or not all(isinstance(tag, str) and tag.strip() for tag in tags):
        raise JaxpromptError(f"tags are a list of names, such as ['B-person', 'O'], not {listing([tags])}.")
    if sentence.tokens is None or len(tags) != len(sentence.tokens):
        raise JaxpromptError(f"there are {len(tags)} tags for {len(sentence.tokens or ())} tokens. Give one per token.")
    if unknown := unknown_tags(tags):
        raise JaxpromptError(UNKNOWN_TAG.format(listing(unknown[:1])))
    return tags


def _entities(given: Any, sentence: Sentence) -> tuple[Entity, ...]:
    if not isinstance(given, list | tuple) or any(isinstance(entry, str | int) for entry in given):
        spans: Any = tag_spans(checked_tags(given, sentence))
    else:
        spans = [
            (entry.get("start"), entry.get("end"), entry.get("label", entry.get("type")))
            if isinstance(entry, Mapping)
            else entry
            for entry in given
        ]
    for span in spans:
        if not (isinstance(span, list | tuple) and len(span) == 3 and isinstance(span[2], str) and span[2].strip()):
            raise JaxpromptError(f"an entity has a start, an end and a label, and {listing([span])} does not.")
    return tuple(dict.fromkeys(Entity(*sentence.characters(start, end), label) for start, end, label in spans))
