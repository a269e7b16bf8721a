"""Facts for knowledge probing, and the templates of their relations, in LAMA's format or as plain tables."""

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
    """Facts, whose fields are the subject and, if a column holds it, the relation. The label is the object."""

    def _choose(self, fields: Any, labelled: bool, given: Columns, remembered: Columns) -> tuple[dict[str, int], Any]:
        places = {role: column_named(self.table, names) for role, names in COLUMN_NAMES.items()}
        usual = {role: self.table.columns[at] for role, at in places.items() if at is not None}
        given = {LABEL if role == "object" else role: column for role, column in given.items()}
        known = usual | {role: column for role, column in remembered.items() if column in self.table.columns}
        fields = ("subject", "relation") if "relation" in known | given else ("subject",)
        return choose_columns(self.table, fields, labelled, given, known), fields

    def _note_label(self, item: Any, kinds: set[bool]) -> None:
        """Do nothing, because the objects of facts are not classes."""


def read_prompts(given: Any, relation: str = ANY_RELATION) -> dict[str, list[str]]:
    """Return each relation's templates. `given` is a template, a file of templates, or a list or dict of those."""
    if isinstance(given, Mapping):
        parts = [read_prompts(prompts, str(name)) for name, prompts in given.items()]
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
        parts = [read_prompts(prompts, relation) for prompts in given]
    else:
        raise JaxpromptError("A probe needs a template, such as '[X] was born in [Y] .', or a file of them.")
    merged: dict[str, dict[str, None]] = {}
    for name, templates in (item for part in parts for item in part.items()):
        merged.setdefault(name, {}).update(dict.fromkeys(templates))
    return {name: list(templates) for name, templates in merged.items()}


def _as_template(text: str) -> str:
    if "[X]" in text or "[Y]" in text:
        text = text.replace("{", "{{").replace("}", "}}").replace("[X]", "{subject}").replace("[Y]", "{mask}")
        text = re.sub(r" (?=[.,?!](\s|$))", "", text)  # LAMA's templates have a space before punctuation
    if "{subject" not in text or text.count("{mask}") != 1:
        raise JaxpromptError(f"The template {listing([text])} needs [X] or {{subject}}, and one [Y] or {{mask}}.")
    return text
