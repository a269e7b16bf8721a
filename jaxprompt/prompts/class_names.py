"""Deriving label words from the names of classes, relations and entity types."""

import re
from collections.abc import Sequence

_BARE_ANSWERS = {"yes", "no", "true", "false"}
_SHORT_FORMS = {"per": "person", "org": "organization", "loc": "location", "gpe": "country", "misc": "other"}


def plain_words(name: object) -> str:
    """Return a class name as lower-case words separated by spaces.

    >>> plain_words("lost_card"), plain_words("TopUp")
    ('lost card', 'top up')
    """
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[-_.,:;|/\\(){}\[\]<>=\s]+", " ", str(name)).strip().lower()[:200] or "other"


def words_from_names(classes: Sequence[object]) -> list[str] | None:
    """Return each class name as plain words, or None if the names are uninformative, like `LABEL_0` and `LABEL_1`."""
    names = list(map(plain_words, classes))
    meanings = {" ".join(re.findall(r"[^\W\d]{2,}|[^\x00-\x7f]", name)) for name in names} - {""} - _BARE_ANSWERS
    return names if len(meanings) > max(1, len(names) / 2) else None


def type_words(name: object) -> list[str]:
    """Return the words in the name of an entity type or a relation. They are reversed if it ends in `(e2,e1)`.

    >>> type_words("per:title"), type_words("Cause-Effect(e2,e1)"), type_words("person-other")
    (['person', 'title'], ['effect', 'cause'], ['person'])
    """
    bare = re.sub(r"\(e[12], ?e[12]\)$", "", str(name))
    first, *rest = (_SHORT_FORMS.get(word, word) for word in plain_words(bare).split())
    words = [first, *(word for word in rest if word != "other")]
    return words[::-1] if str(name)[len(bare) :].startswith("(e2") else words


def sub_prompt_words(relation: object) -> list[str]:
    """Return PTR's five label words for a relation: the subject's type, three linking words and the object's type.

    >>> sub_prompt_words("org:founded_by"), sub_prompt_words("Cause-Effect(e1,e2)")
    (['organization', 'is', 'founded', 'by', 'entity'], ['cause', 'is', 'related', 'to', 'effect'])
    """
    words = type_words(relation)
    if str(relation).endswith(")") and len(words) == 2:
        return [words[0], "is", "related", "to", words[1]]
    subject, link = (words[0], words[1:]) if ":" in str(relation) and words[1:] else ("entity", words)
    three = ["has", link[0], "as"] if len(link) == 1 else ["is", *link] if len(link) == 2 else [*link[:2], link[-1]]
    return [subject, *three, "entity"]
