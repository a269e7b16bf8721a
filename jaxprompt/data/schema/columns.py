"""Choosing the columns that hold a template's fields and the label."""

import heapq
import random
import re
import shlex
from collections.abc import Mapping, Sequence
from itertools import islice
from statistics import mean
from typing import Any

from jaxprompt.data import names
from jaxprompt.data.labels import FLAGS, label_key
from jaxprompt.data.names import GENERIC_FIELDS, plain
from jaxprompt.data.table import SAMPLE_ROWS, Table, is_blank
from jaxprompt.errors import JaxpromptError, listing, suggest

LABEL = "label"
Columns = Mapping[str, Any]
"""A map from each role (a template field or `label`) to one or more column names or positions (from 1; -1 is last)."""
JOINED = "|"
"""When several columns are joined into the field `text`, the later ones get the roles `text|1`, `text|2` and so on."""


def choose_columns(
    table: Table, fields: Sequence[str] | None, labelled: bool, given: Columns, remembered: Columns
) -> dict[str, int]:
    """Return the column index of each template field, and of `label` if `labelled` is true.

    If `fields` is None, the table's columns decide between one text and a pair. `given` holds the user's choices.
    `remembered` holds the column names that were chosen in training, and is used where this table has them too.
    """
    # Unlabelled tuples from Python hold only texts, even if their values are short or repeated.
    chooser = _Chooser(table, all_are_texts=table.file is None and not labelled)
    allowed = [*(fields or GENERIC_FIELDS), LABEL]
    for role, column in given.items():
        places = several_columns(table, column) or [locate_column(table, column)]
        if role == "text" and fields and len(fields) == 1:
            namesake = chooser.named([plain(fields[0])])
            role = fields[0] if not namesake or any(at % len(table.columns) in namesake for at in places) else role
        if role not in allowed:
            raise JaxpromptError(f"--columns names {role!r}, which is not a field here. {suggest(role, allowed)}")
        if role == LABEL and places[1:] and labelled:
            raise JaxpromptError("Only the method 'auto' takes several label columns. Use it, or name one column.")
        chooser.assign(role, *places)
    for role, column in remembered.items():
        if role not in (LABEL, *chooser.chosen) and (places := recalled_columns(table, column)):
            chooser.assign(role, *places)
        chooser.assign_by_name(role, [plain(column)])
    for field in fields or ():
        chooser.assign_by_name(field, [plain(field)])
    for tier in names.LABELS:
        chooser.assign_by_name(LABEL, tier, strict=labelled)
    fields = chooser.assign_texts(fields)
    if labelled and LABEL not in chooser.chosen:
        chooser.assign_label()
    wanted = [*fields, *[LABEL] * labelled]
    return {role: at for name in wanted for role, at in chooser.chosen.items() if role.partition(JOINED)[0] == name}


def column_settings(cells: Mapping[str, int], names: Sequence[Any]) -> dict[str, Any]:
    """Return each role's entry of `names`, given the result of `choose_columns`. Joined columns get commas between."""
    groups: dict[str, list[Any]] = {}
    for role, at in cells.items():
        groups.setdefault(role.partition(JOINED)[0], []).append(names[at])
    return {role: group[0] if len(group) == 1 else ",".join(map(str, group)) for role, group in groups.items()}


def locate_column(table: Table, column: str | int) -> int:
    """Return the index of a column that is given by name or by position. A negative position stays negative."""
    columns, text = table.columns, str(column)
    if isinstance(column, str) and column in columns:
        return columns.index(column)
    if re.fullmatch(r"-?\d+", text):
        if not 0 < abs(int(text)) <= len(columns):
            raise JaxpromptError(f"{table.name} has no column {text}. Count from 1 to {len(columns)}; -1 is the last.")
        return int(text) - (int(text) > 0)
    found = [at for at, name in enumerate(columns) if plain(name) == plain(text)]
    if len(found) != 1:
        raise JaxpromptError(f"{table.name} has no column {text!r}. {suggest(text, columns)}")
    return found[0]


def several_columns(table: Table, given: Any) -> list[int]:
    """Return the indices of columns that are given as a list or separated by commas, or [] for a single column."""
    if isinstance(given, str) and "," in given and given not in table.columns:
        given = [name.strip() for name in given.split(",")]
    if not isinstance(given, list | tuple):
        return []
    return list(dict.fromkeys(locate_column(table, column) % len(table.columns) for column in given))


def recalled_columns(table: Table, remembered: Any) -> list[int]:
    """Return the indices of a group of columns that was used in training, or [] if this table lacks any of them."""
    try:
        return several_columns(table, remembered)
    except JaxpromptError:
        return []


class _Chooser:
    """Assigns columns to roles, using the column names and a sample of the rows."""

    def __init__(self, table: Table, all_are_texts: bool) -> None:
        self.table, self.all_are_texts = table, all_are_texts
        self.sample = [record.cells for record in islice(table.records(), SAMPLE_ROWS)]
        if not self.sample:
            raise JaxpromptError(f"{table.name} has no rows.")
        self.chosen: dict[str, int] = {}

    def assign(self, role: str, *places: int) -> None:
        for nth, at in enumerate(places):
            if at % len(self.table.columns) not in self.free():
                raise JaxpromptError(
                    f"--columns uses the column {self.table.columns[at]!r} of {self.table.name} twice."
                )
            self.chosen[f"{role}{JOINED}{nth}" if nth else role] = at

    def free(self) -> list[int]:
        taken = {index % len(self.table.columns) for index in self.chosen.values()}
        return [at for at in range(len(self.table.columns)) if at not in taken]

    def named(self, choices: Sequence[str]) -> list[int]:
        return [at for at in self.free() if self.table.named and plain(self.table.columns[at]) in choices]

    def assign_by_name(self, role: str, choices: Sequence[str], strict: bool = True) -> None:
        found = [] if role in self.chosen else self.named(choices)
        if len(found) == 1:
            self.assign(role, found[0])
        elif found and strict:
            raise self.unclear(f"which column is the {role}", {role: found[0]})

    def assign_texts(self, fields: Sequence[str] | None) -> Sequence[str]:
        if fields is None:
            is_pair = "text_pair" in self.chosen or ("text" not in self.chosen and self.pair())
            fields = GENERIC_FIELDS if is_pair else ("text",)
        # Unnamed columns fill the fields in the template's order, except that text always comes before text_pair.
        missing = sorted((field for field in fields if field not in self.chosen), key="text_pair".__eq__)
        for field in missing:
            if self.table.named and field not in GENERIC_FIELDS:
                raise JaxpromptError(
                    f"{self.table.name} has no column for the template's field {{{field}}}. "
                    f"{suggest(field, self.table.columns)} Correct the template, or pass --columns {field}=COLUMN."
                )
        if not missing:
            return fields
        texts, free = self.text_columns(), self.free()
        only_ids = all(self.holds_ids(at) and plain(self.table.columns[at]) not in missing for at in free)
        if free and only_ids and len(self.table.columns) > 1 and not self.all_are_texts:
            raise self.unclear(
                "which column holds the text, since none has words", dict(zip(missing, free, strict=False))
            )
        if len(missing) == 2 and (pair := self.pair()) and set(missing) == set(GENERIC_FIELDS):
            self.chosen |= dict(zip(GENERIC_FIELDS, pair, strict=True))
        elif len(fields) == 1 and (found := self.known_text(texts)):
            self.chosen[fields[0]] = found[0]
        elif not self.table.named and len(self.free()) == len(missing):
            self.chosen |= dict(zip(missing, self.free(), strict=True))
        elif len(texts) == len(missing) and (len(texts) == 1 or not self.table.named):
            self.chosen |= dict(zip(missing, texts, strict=True))
        elif len(self.free()) < len(missing):
            raise JaxpromptError(
                f"{self.table.name} has too few columns for {listing(missing)}: only {listing(self.table.columns)}."
            )
        else:
            longest = sorted(texts or free, key=lambda at: -sum(len(str(value)) for value in self.values(at)))
            guess = dict(
                zip(missing, [*longest, *free] if len(missing) == 1 else dict.fromkeys([*texts, *free]), strict=False)
            )
            joined = shlex.quote(f"{missing[0]}={','.join(self.table.columns[at] for at in texts)}")
            hint = f"\nTo join several into one text, write {joined}." * (
                len(texts) > len(missing) and self.table.named
            )
            raise JaxpromptError(f"{self.unclear(f'which column holds {listing(missing)}', guess)}{hint}")
        return fields

    def holds_ids(self, at: int) -> bool:
        """Return whether the column has no words, but only numbers, dates or codes such as `T-1001`."""
        values = self.values(at)
        return bool(values) and not any(
            isinstance(value, str | list)
            and re.search(r"(?<!\S)(?=\S*[^\W\d])[^\s\d]+(?!\S)|[^\0-\x7f]", str(value)[:200])
            for value in values
        )

    def pair(self) -> list[int]:
        for pair in names.PAIRS:
            found = [self.named([name]) for name in pair]
            if all(len(side) == 1 for side in found):
                return [side[0] for side in found]
        free = self.free()
        if self.table.named or len(free) != 2:
            return []
        return free if self.all_are_texts or self.text_columns() == free else []

    def known_text(self, texts: list[int]) -> list[int]:
        """Return the column called `text`, or else one with a name like `review` if no other column holds prose."""
        exact, similar = (self.named(tier) for tier in names.TEXTS)
        if exact:
            return exact if len(exact) == 1 else []
        return similar if len(similar) == 1 and set(texts) <= set(similar) else []

    def text_columns(self) -> list[int]:
        free = self.free()
        if len(free) == 1:
            return free
        return [at for at in free if is_prose(self.values(at)) and at not in self.named(names.RESULTS)]

    def assign_label(self) -> None:
        free = self.free()
        if not free:
            raise JaxpromptError(
                f"{self.table.name} has no label column: its columns are {listing(self.table.columns)}."
            )
        if len(self.sample) == SAMPLE_ROWS:  # files are often sorted by label, so the first rows may have only one
            draw = random.Random(0).random
            self.sample = [
                cells for _, cells in heapq.nlargest(SAMPLE_ROWS, self.table.records(), key=lambda _: draw())
            ]
        repeating = [at for at in free if _repeats(self.values(at)) and at not in self.named(names.RESULTS)]
        likely = [at for at in repeating if len(self.values(at)) > 0.9 * len(self.sample)]
        only_other = len(self.table.columns) == len(self.chosen) + 1 and not self.named(
            (*names.IDS, "column1", "unnamed0")
        )
        if only_other and len(set(map(str, self.values(free[0])))) <= max(20, 0.75 * len(self.sample)):
            self.assign(LABEL, free[0])
        elif len(likely) == 1 and len(repeating) == 1:
            self.assign(LABEL, likely[0])
        else:
            ranked = sorted(likely or free, key=lambda at: len(set(map(str, self.values(at)))))
            error = self.unclear("which column is the label", {LABEL: ranked[0]})
            flags = [self.table.columns[at] for at in free if set(map(label_key, self.values(at))) <= FLAGS.keys()]
            hint = (
                f"\nIf each is a label that a row may have, pass --columns {shlex.quote('label=' + ','.join(flags))}."
            )
            raise JaxpromptError(f"{error}{hint * (len(flags) > 1 and self.table.named)}")

    def values(self, at: int) -> list[Any]:
        return [cells[at] for cells in self.sample if at < len(cells) and not is_blank(cells[at])]

    def unclear(self, question: str, guess: dict[str, int]) -> JaxpromptError:
        """Return an error that shows sample values of each column and suggests a `--columns` option."""
        columns, roles = self.table.columns, guess | self.chosen
        shown = "".join(
            f"\n  {at + 1}. {columns[at]}: {listing(map(str, self.values(at)[:3]))}"
            for at in sorted({*range(min(len(columns), 20)), *guess.values()})
        )
        settings = column_settings(roles, columns if self.table.named else range(1, len(columns) + 1))
        flags = " ".join(shlex.quote(f"{role}={column}") for role, column in settings.items())
        return JaxpromptError(
            f"{self.table.name}: it is unclear {question}.{shown}\n"
            f"Say which, as in --columns {flags} (in Python, columns={settings})."
        )


def is_prose(values: list[Any]) -> bool:
    """Return whether the values are mostly distinct strings of several words, or of a script that has no spaces."""
    texts = [value[:200] for value in values if isinstance(value, str)]
    if not texts or len(texts) < len(values) / 2 or (len(set(texts)) <= len(texts) / 2 and mean(map(len, texts)) < 40):
        return False
    if not any(letter.isalpha() for text in texts for letter in text):
        return False
    return (
        mean(len(text.split()) for text in texts) >= 1.5 or mean(len(text.encode()) - len(text) for text in texts) > 8
    )


def _repeats(values: list[Any]) -> bool:
    distinct = len(set(map(str, values)))
    return 1 < distinct < len(values) and distinct <= 0.75 * len(values)
