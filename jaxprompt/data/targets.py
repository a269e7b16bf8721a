"""A table seen as a generator's inputs and their target texts."""

from collections.abc import Iterator, Sequence
from typing import Any

from jaxprompt.data import names
from jaxprompt.data.columns import Columns
from jaxprompt.data.dataset import Dataset, Item
from jaxprompt.data.objects import as_list
from jaxprompt.data.table import Table, is_blank
from jaxprompt.errors import JaxpromptError

TARGET = "target"


class TextPairs(Dataset):
    """An item's label is its list of targets, if any are wanted. An input that is a list of sentences is joined."""

    def __init__(
        self, table: Table, fields: Sequence[str], wanted: bool, targets: Any, columns: Columns, remembered: Columns
    ) -> None:
        """Targets come from `targets` if it is given, or else from a column if they are `wanted`."""
        self._given = None if targets is None else as_list(targets, "The targets")
        self._wanted, in_table = wanted, wanted and targets is None
        roles = [*fields, *[TARGET] * in_table]
        guessed = _guess_columns(table, fields) | dict(remembered)
        if isinstance(columns, dict) and len(fields) == 1:
            columns = {fields[0] if role == "text" else role: column for role, column in columns.items()}
        if isinstance(columns, dict) and not in_table:
            columns = {role: column for role, column in columns.items() if role != TARGET}
        super().__init__(
            table, roles, columns=columns, remembered={role: guessed[role] for role in roles if role in guessed}
        )
        self.fields = tuple(fields)
        if self._given is not None and len(self._given) != self.size:
            raise JaxpromptError(f"There are {self.size} rows but {len(self._given)} targets.")

    def __iter__(self) -> Iterator[Item]:
        given = iter(self._given or ())
        for item in super().__iter__():
            if self._wanted:
                cell = item.cells[self._cells[TARGET]] if self._given is None else next(given, "surplus")
                texts = [self._text(item.number, TARGET, own) for own in (cell if _is_list(cell) else [cell])]
                item = item._replace(label=tuple(text for text in texts if not is_blank(text)))
                if not item.label:
                    raise self.table.fault(item.number, "the target is missing. Fill it in, or remove the row.")
            yield item

    def _note_label(self, item: Item, kinds: set[bool]) -> None:
        """Targets are not classes, so none is counted."""

    def _text(self, number: int, field: str, cell: Any) -> str:
        return super()._text(number, field, " ".join(part.strip() for part in cell) if _is_list(cell) else cell)


def _is_list(cell: Any) -> bool:
    return isinstance(cell, list | tuple) and all(isinstance(part, str) for part in cell)


def _guess_columns(table: Table, fields: Sequence[str]) -> dict[str, str]:
    """By their usual names. Of two columns, the other follows."""
    if not table.named:
        return {}
    others = {names.plain(column): column for column in table.columns}
    others = {name: column for name, column in others.items() if name not in map(names.plain, set(fields) - {"text"})}
    usual = {TARGET: names.TARGETS} | ({"text": names.SOURCES} if "text" in fields else {})
    found = {role: others[name] for role, choices in usual.items() for name in reversed(choices) if name in others}
    left = [column for name, column in others.items() if column not in found.values() and name not in names.IDS]
    if len(left) == 1 and len(missing := usual.keys() - found.keys()) == 1:
        found[missing.pop()] = left[0]
    return found
