"""Spans of a text, given as character offsets or as token indices."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from jaxprompt.data import limits
from jaxprompt.data.labels import spelling
from jaxprompt.data.names import plain
from jaxprompt.data.table import Table, is_blank
from jaxprompt.errors import JaxpromptError, listing

TEXT_NAMES = ("tokens", "token", "words", "text", "sentence")


class Sentence(NamedTuple):
    text: str
    tokens: list[tuple[int, int]] | None = None
    """The start and end character offsets of each token, or None if the sentence was not given as tokens."""

    @classmethod
    def of(cls, cell: Any) -> "Sentence":
        if isinstance(cell, list | tuple) and all(isinstance(token, str) for token in cell):
            offsets, start = [], 0
            for token in cell:
                offsets.append((start, start + len(token)))
                start += len(token) + 1
            return cls(" ".join(cell), offsets)
        if not (isinstance(cell, str) or is_blank(cell)) or len(str(cell)) > limits.CELL_CHARACTERS:
            raise JaxpromptError(
                f"a sentence is a text of up to {limits.CELL_CHARACTERS:,} characters or a list of tokens, "
                f"not {listing([cell])}."
            )
        return cls(cell if isinstance(cell, str) else "")

    def characters(self, start: Any, end: Any) -> tuple[int, int]:
        """Return the character offsets of a half-open span, which counts tokens if the sentence was given as tokens."""
        size, unit = (len(self.text), "characters") if self.tokens is None else (len(self.tokens), "tokens")
        first, last = (int(text) if text.isdecimal() and len(text) < 12 else -1 for text in map(spelling, (start, end)))
        if not 0 <= first < last <= size:
            raise JaxpromptError(
                f"the span from {listing([start])} to {listing([end])} is not within its {size} {unit}."
            )
        return (first, last) if self.tokens is None else (self.tokens[first][0], self.tokens[last - 1][1])


def column_named(table: Table, names: Sequence[str]) -> int | None:
    """Return the index of the column with the first of `names` that the table has, or None if it has none of them."""
    columns = [plain(column) for column in table.columns] if table.named else []
    return next((columns.index(name) for name in names if name in columns), None)
