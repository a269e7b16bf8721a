"""A view of a table as the inputs and target texts of text generation."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

from jaxprompt.data import names
from jaxprompt.data.io.objects import as_list
from jaxprompt.data.schema.columns import LABEL, Columns, is_prose
from jaxprompt.data.schema.dataset import Dataset, Item
from jaxprompt.data.table import SAMPLE_ROWS, Table, is_blank
from jaxprompt.errors import JaxpromptError, listing

TARGET = "target"


class TextPairs(Dataset):
    """A data set whose labels are tuples of target texts. An input that is a list of sentences is joined."""

    def __init__(
        self, table: Table, fields: Sequence[str], wanted: bool, targets: Any, columns: Columns, remembered: Columns
    ) -> None:
        """Take the targets from `targets` if it is given, or else from a column if `wanted` is true."""
        self._given = None if targets is None else as_list(targets, "The targets")
        self._wanted, in_table = wanted, wanted and targets is None
        roles = [*fields, *[TARGET] * in_table]
        if not isinstance(columns, Mapping) or LABEL in columns:
            raise JaxpromptError(
                f"A generator's columns must be a dictionary for {listing([*fields, TARGET])}, not {columns!r}."
            )
        given = {fields[0] if role == "text" and len(fields) == 1 else role: column for role, column in columns.items()}
        given = {role: column for role, column in given.items() if in_table or role != TARGET}
        guessed = _guess_columns(table, fields, given, remembered, in_table)
        if in_table and TARGET not in guessed | given:
            raise JaxpromptError(
                f"{table.name}: it is unclear which column is the target, of {listing(table.columns)}. "
                "Say which, as in --columns target=COLUMN (in Python, columns={'target': COLUMN})."
            )
        super().__init__(table, roles, columns={role: guessed[role] for role in roles if role in guessed} | given)
        if wanted and self.blank_fields and self.size > 1:
            raise self._all_blank()
        self.fields = tuple(fields)
        if self._given is not None and len(self._given) != self.size:
            raise JaxpromptError(f"There are {self.size} rows but {len(self._given)} targets.")

    def all_items(self) -> Iterator[Item]:
        given = iter(self._given or ())
        for item in super().all_items():
            if self._wanted:
                cell = self._cell(item.number, item.cells, TARGET) if self._given is None else next(given, "surplus")
                texts = [self._text(item.number, TARGET, target) for target in (cell if _is_list(cell) else [cell])]
                item = item._replace(label=tuple(text for text in texts if not is_blank(text)))
                if not item.label:
                    raise self.table.fault(item.number, "the target is missing. Fill it in, or remove the row.")
            yield item

    def _note_label(self, item: Item, kinds: set[bool]) -> None:
        """Do nothing, because target texts are not classes."""

    def _text(self, number: int, field: str, cell: Any) -> str:
        return super()._text(number, field, " ".join(part.strip() for part in cell) if _is_list(cell) else cell)


def _is_list(cell: Any) -> bool:
    return isinstance(cell, list | tuple) and all(isinstance(part, str) for part in cell)


def _guess_columns(
    table: Table, fields: Sequence[str], given: Columns, remembered: Columns, needs_target: bool
) -> dict[str, int]:
    """Return the column position (from 1) of each role that is unambiguous. `choose_columns` finds the others."""
    width, plain = len(table.columns), list(map(names.plain, table.columns))
    if not table.named:
        in_order = [*sorted(fields, key="text_pair".__eq__), TARGET]
        return {} if given or width != len(in_order) else {role: at for at, role in enumerate(in_order, 1)}
    sample = [record.cells for record in islice(table.records(), SAMPLE_ROWS)]
    taken = {*map(names.plain, given.values()), *map(names.plain, set(fields) - {"text"})}
    free = [
        at
        for at in range(width)
        if plain[at] not in taken and {at + 1, at - width}.isdisjoint(map(_position, given.values()))
    ]
    found: dict[str, int] = {}

    def cells(at: int) -> list[Any]:
        values = (row[at] for row in sample if at < len(row))
        return [" ".join(cell) if _is_list(cell) else cell for cell in values if not is_blank(cell)]

    def take(role: str, choices: list[int]) -> None:
        if role not in found and role not in given and len(choices) == 1:
            found[role] = choices[0] + 1
            free.remove(choices[0])

    def named(usual: Sequence[str]) -> list[int]:
        return [at for at in free if plain[at] in usual]

    for role, column in remembered.items():
        take(role, named([names.plain(column)]))
    take(TARGET, named([TARGET]))
    take(TARGET, named(names.TARGETS))
    worded = [at for at in free if not plain[at].endswith("id") and any(map(_has_words, cells(at)))]
    if "text" in fields:
        prose = [at for at in worded if is_prose(cells(at))]
        take("text", named(["text"]))
        take("text", [at for at in named(names.SOURCES) if at in (prose or worded)])
        if TARGET in found or TARGET in given:
            take("text", [at for at in prose or worded if at in free])
        if not needs_target and "text" not in found | dict(given) and TARGET in found and not worded:
            found["text"] = found.pop(TARGET)  # the only text column has a name like "summary", so it is the input
    if needs_target and ("text" not in fields or "text" in found or "text" in given):
        take(TARGET, [at for at in worded if at in free])
    return found


def _position(column: str | int) -> int | None:
    return int(column) if str(column).lstrip("-").isdecimal() else None


def _has_words(cell: Any) -> bool:
    return isinstance(cell, str) and any(letter.isalpha() for letter in cell[:200])
