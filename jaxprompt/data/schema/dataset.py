"""A view of a table as texts and labels, with every row validated."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from jaxprompt.data import limits
from jaxprompt.data.io.objects import as_labels
from jaxprompt.data.labels import Label, as_seen, label_key, sort_labels, spelling
from jaxprompt.data.schema.columns import JOINED, LABEL, Columns, choose_columns, column_settings
from jaxprompt.data.table import Gap, Table, is_blank
from jaxprompt.errors import JaxpromptError, listing

_CHUNK_ROWS = 4096
_CHUNK_CHARACTERS = 8_000_000


class Item(NamedTuple):
    """One row of a data set: its row number, its raw cells, the text of each template field, and its label."""

    number: int
    cells: Sequence[Any]
    fields: dict[str, str]
    label: Any


class Dataset:
    """The texts and labels of a table. The constructor reads every row, so errors are found before any model loads."""

    open_classes = False
    """Whether the dev and test rows may have classes that the training rows lack."""

    def __init__(
        self,
        table: Table,
        fields: Sequence[str] | None = None,
        *,
        labelled: bool = False,
        labels: Any = None,
        columns: Columns | None = None,
        remembered: Columns | None = None,
    ) -> None:
        """Take the labels from `labels` if it is given, or else from a column if `labelled` is true."""
        self.table = table
        self._labels = None if labels is None else self._given_labels(labels)
        if not isinstance(columns or {}, Mapping):
            raise JaxpromptError(f"columns must be a dictionary, such as {{'text': 'sentence'}}, not {columns!r}.")
        self._cells, self.fields = self._choose(fields, labelled and labels is None, columns or {}, remembered or {})
        # A negative column position is how a user says that rows may be longer than the header.
        self._ragged = any(str(column).startswith("-") for column in (columns or {}).values())
        self._labelled = labelled or labels is not None
        self.size, self.blank_labels, self.width = 0, 0, len(table.columns)
        self.first_rows: dict[Label, int] = {}
        """The number of the first row in which each distinct label occurs."""
        blank, kinds = self._needed_fields(), set[bool]()
        for item in self.all_items():
            blank = {field for field in blank if is_blank(item.fields[field])}
            self.size, self.width = self.size + 1, max(self.width, len(item.cells))
            if item.label is not None:
                self._note_label(item, kinds)
            elif self._labelled:
                self.blank_labels += 1
        self.blank_fields = blank
        if blank and labelled and self.size > 1:
            raise self._all_blank()
        if self._labels is not None and len(self._labels) != self.size:
            raise JaxpromptError(f"There are {self.size} rows but {len(self._labels)} labels.")
        self.size -= self.blank_labels
        if not self.size:
            raise JaxpromptError(f"In {table.name}, the label is missing in every row.")

    def __iter__(self) -> Iterator[Item]:
        """Yield the rows in order. If labels were requested, rows with a blank label are skipped."""
        return (item for item in self.all_items() if item.label is not None or not self._labelled)

    def unlabelled_rows(self) -> list[dict[str, str]]:
        return [item.fields for item in self.all_items() if item.label is None] if self.blank_labels else []

    def all_items(self) -> Iterator[Item]:
        """Yield every row, even if its label is blank."""
        width, given = len(self.table.columns), iter(self._labels or ())
        for number, cells in self.table.records():
            if len(cells) != width and not (self._ragged and len(cells) > width):
                raise self._misshapen(number, len(cells))
            label = cells[self._cells[LABEL]] if LABEL in self._cells else next(given, None)
            yield self._item(number, cells, self._label(number, label) if self._labelled else None)

    def _item(self, number: int, cells: Sequence[Any], label: Any) -> Item:
        fields = {field: self._text(number, field, self._cell(number, cells, field)) for field in self.fields}
        return Item(number, cells, fields, label)

    def _cell(self, number: int, cells: Sequence[Any], role: str) -> Any:
        """Return the cell of a role. If the role has several columns, return their texts joined by spaces."""
        if f"{role}{JOINED}1" not in self._cells:
            return cells[self._cells[role]]
        parts = (cells[at] for name, at in self._cells.items() if name.partition(JOINED)[0] == role)
        return " ".join(self._text(number, role, part).strip() for part in parts if not is_blank(part))

    def chunks(self) -> Iterator[list[Item]]:
        """Yield the rows in order, in chunks that use a bounded amount of memory."""
        chunk, characters = [], 0
        for item in self:
            chunk.append(item)
            characters += sum(len(cell) for cell in item.cells if isinstance(cell, str))
            if len(chunk) == _CHUNK_ROWS or characters > _CHUNK_CHARACTERS:
                yield chunk
                chunk, characters = [], 0
        if chunk:
            yield chunk

    def items(self) -> list[Item]:
        """Return all rows in one list, for training."""
        if self.size > limits.TRAINING_ROWS:
            raise JaxpromptError(
                f"{self.table.name} has {self.size:,} rows, and the limit for training is {limits.TRAINING_ROWS:,}."
            )
        return list(self)

    def classes(self) -> list[Label]:
        """Return the distinct labels, sorted."""
        by_key: dict[str, Label] = {}
        for label, number in self.first_rows.items():
            other = by_key.setdefault(label_key(label), label)
            if spelling(other) != spelling(label) and not (isinstance(other, bool) or isinstance(label, bool)):
                name, row = self.table.origin(self.first_rows[other])
                place = f"row {row}" + f" of {name}" * (name != self.table.name)
                raise self.table.fault(
                    number,
                    f"the label {label!r} differs from {other!r} in {place} only by letter case. "
                    "Spell them alike, or rename one.",
                )
            if isinstance(other, str) and label == as_seen(other):  # a stray space must not rename a class
                by_key[label_key(label)] = label
        return sort_labels(by_key.values())

    def column_names(self) -> dict[str, str]:
        """Return the column name of each role, to be saved with a model."""
        named = {role: at for role, at in self._cells.items() if self.table.named and at >= 0}
        return column_settings(named, self.table.columns)

    def describe(self) -> str:
        positions = {role: f"column {at + (at >= 0)}" for role, at in self._cells.items() if JOINED not in role}
        choices = positions | {role: repr(name) for role, name in self.column_names().items()}
        notes = [*self.table.notes, *(f"{role} = {column}" for role, column in choices.items())]
        blank = f", and {self.blank_labels:,} more with a blank label" * bool(self.blank_labels)
        return f"{self.table.name}: {self.size:,} rows{blank}; {', '.join(notes)}"

    def _choose(
        self, fields: Sequence[str] | None, labelled: bool, given: Columns, remembered: Columns
    ) -> tuple[dict[str, int], tuple[str, ...]]:
        """Return the column index of each role, and the names of the fields."""
        cells = choose_columns(self.table, fields, labelled, given, remembered)
        return cells, tuple(role for role in cells if role != LABEL and JOINED not in role)

    def _needed_fields(self) -> set[str]:
        """Return the fields that must have text in at least one row."""
        return set(self.fields)

    def _given_labels(self, labels: Any) -> list[Any]:
        return as_labels(labels)

    def _all_blank(self) -> JaxpromptError:
        problem = f"In {self.table.name}, {listing(self.blank_fields)} is blank in every row."
        return JaxpromptError(f"{problem} Choose its column with --columns.")

    def _note_label(self, item: Item, kinds: set[bool]) -> None:
        self.first_rows.setdefault(item.label, item.number)
        if isinstance(item.label, int | float):  # True == 1, so a mix would merge two classes
            kinds.add(isinstance(item.label, bool))
            if len(kinds) > 1:
                raise self.table.fault(item.number, "the labels mix true and false with numbers. Use one kind.")
        if len(self.first_rows) > limits.CLASSES:
            raise self.table.fault(
                item.number,
                f"there are more than {limits.CLASSES:,} different labels, which is the limit. "
                "Is the label column right? Choose it with --columns label=COLUMN.",
            )

    def _text(self, number: int, field: str, cell: Any) -> str:
        if isinstance(cell, str):
            if len(cell) > limits.CELL_CHARACTERS:
                raise self.table.fault(number, f"the text is over the limit of {limits.CELL_CHARACTERS:,} characters.")
            return cell
        if cell is Gap.ABSENT:
            raise self.table.fault(
                number, f"there is no {self.table.columns[self._cells[field]]!r}. Add it to this row."
            )
        if isinstance(cell, list | tuple | dict | bytes):
            raise self.table.fault(number, f"{field} must be text, not {type(cell).__name__}: {listing([cell])}.")
        return "" if is_blank(cell) else str(cell)

    def _label(self, number: int, cell: Any) -> Any:
        if is_blank(cell) or not as_seen(str(cell)):
            return None
        if not isinstance(cell, str | int | float) or (isinstance(cell, float) and math.isinf(cell)):
            several = " Only the method 'auto' learns several labels per row." * isinstance(cell, list | tuple | set)
            raise self.table.fault(number, f"a label is one name or number, not {listing([cell])}.{several}")
        return cell.strip() if isinstance(cell, str) and self._labels is None else cell

    def _misshapen(self, number: int, cells: int) -> JaxpromptError:
        width = len(self.table.columns)
        problem = f"it has {cells} cells where {'the header has' if self.table.named else 'other rows have'} {width}."
        if cells < width:
            return self.table.fault(number, f"{problem} Complete the row, or quote the line break that splits it.")
        return self.table.fault(
            number,
            f"{problem} Name every column, and quote any text that holds the separator. "
            "If rows really vary in length and end in their label, pass --columns label=-1.",
        )
