"""Facts, and the prompts of their relations, in LAMA's layout or as plain tables."""

import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

from jaxprompt.data.io.reading import read
from jaxprompt.data.schema.columns import LABEL, Columns, choose_columns
from jaxprompt.data.schema.dataset import Dataset
from jaxprompt.data.schema.spans import column_named
from jaxprompt.errors import JaxpromptError, listing

ANY_RELATION = ""
COLUMN_NAMES = {
    "subject": ("subject", "sublabel", "head", "text"),
    "relation": ("relation", "predicateid", "predicate"),
    LABEL: ("object", "objlabel", "tail", "label"),
}


class Facts(Dataset):
    """Its fields are the subject and, if a column has it, the relation. An item's label is the object."""

    def _choose(self, fields: Any, labelled: bool, given: Columns, remembered: Columns) -> tuple[dict[str, int], Any]:
        places = {role: column_named(self.table, names) for role, names in COLUMN_NAMES.items()}
        usual = {role: self.table.columns[at] for role, at in places.items() if at is not None}
        given = {LABEL if role == "object" else role: column for role, column in given.items()}
        known = usual | {role: own for role, own in remembered.items() if own in self.table.columns}
        fields = ("subject", "relation") if "relation" in known | given else ("subject",)
        return choose_columns(self.table, fields, labelled, given, known), fields

    def _note_label(self, item: Any, kinds: set[bool]) -> None:
        """Objects are not classes, so none is counted."""


def read_prompts(given: Any, relation: str = ANY_RELATION) -> dict[str, list[str]]:
    """By relation, from templates, files that have a column of them, or a dictionary of those."""
    if isinstance(given, Mapping):
        parts = [read_prompts(own, str(name)) for name, own in given.items()]
    elif isinstance(given, str) and re.search(r"\[[XY]\]|\{", given):
        return {relation: [_as_template(given)]}
    elif isinstance(given, str | os.PathLike):
        table = read(given, expect=["template"])
        at, named = column_named(table, ["template"]) or 0, column_named(table, COLUMN_NAMES["relation"])
        parts = []
        for number, cells in table.records():
            with table.in_row(number):
                parts.append({relation if named is None else str(cells[named]): [_as_template(str(cells[at]))]})
    elif isinstance(given, Iterable):
        parts = [read_prompts(own, relation) for own in given]
    else:
        raise JaxpromptError("A probe needs a template, such as '[X] was born in [Y] .', or a file of them.")
    merged: dict[str, dict[str, None]] = {}
    for name, templates in (item for part in parts for item in part.items()):
        merged.setdefault(name, {}).update(dict.fromkeys(templates))
    return {name: list(templates) for name, templates in merged.items()}


def _as_template(text: str) -> str:
    if "[X]" in text or "[Y]" in text:
        text = text.replace("{", "{{").replace("}", "}}").replace("[X]", "{subject}").replace("[Y]", "{mask}")
        text = re.sub(r" (?=[.,?!](\s|$))", "", text)  # LAMA's prompts are tokenised
    if "{subject" not in text or text.count("{mask}") != 1:
        raise JaxpromptError(f"The template {listing([text])} needs [X] or {{subject}}, and one [Y] or {{mask}}.")
    return text
