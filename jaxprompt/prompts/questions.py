"""Label words from class names, and the questions that `auto` may put to an instruction-tuned model."""

import re
from collections.abc import Sequence

_ABOUT_ONE_TEXT = ("What is the sentiment?", "What kind of text is this?")
_ABOUT_A_PAIR = (
    "{text} Does this mean that {text_pair|drop_punctuation}?",
    "{text} {text_pair} Do these two sentences have the same meaning?",
    "{text} {text_pair} Does the second answer the first?",
)
_MOST_WORDS_LISTED = 20
_BARE_ANSWERS = {"yes", "no", "true", "false"}


def words_from_names(classes: Sequence[object]) -> list[str] | None:
    """Each name as plain words, or None if the names do not tell the classes apart.

    >>> words_from_names(["lost_card", "TopUp"]), words_from_names(["LABEL_0", "LABEL_1"])
    (['lost card', 'top up'], None)
    """
    spaced = (re.sub(r"(?<=[a-z])(?=[A-Z])|[-_.,:;|/\\(){}\[\]<>=\s]+", " ", str(name)) for name in classes)
    names = [name.strip().lower()[:200] for name in spaced]
    meanings = {" ".join(re.findall(r"[^\W\d]{2,}|[^\x00-\x7f]", name)) for name in names} - {""} - _BARE_ANSWERS
    return [name or "other" for name in names] if len(meanings) > max(1, len(names) / 2) else None


def questions(fields: Sequence[str], words: Sequence[str] | None) -> list[str]:
    """Templates for one text or a pair. The first lists the `words`, if they are few."""
    asked = [f"{{text}} {question}" for question in _ABOUT_ONE_TEXT] if len(fields) == 1 else list(_ABOUT_A_PAIR)
    if words and len(" ".join(words).split()) <= _MOST_WORDS_LISTED:
        listed = ", ".join(words).replace("{", "{{").replace("}", "}}")
        asked.insert(0, " ".join(f"{{{field}}}" for field in fields) + f" Options: {listed}")
    return [f"{template} {{mask}}" for template in asked]
