"""The question templates that the method `auto` may try on an instruction-tuned model."""

from collections.abc import Sequence

_ABOUT_ONE_TEXT = ("What is the sentiment?", "What kind of text is this?")
_ABOUT_A_PAIR = (
    "{text} Does this mean that {text_pair|drop_punctuation}?",
    "{text} {text_pair} Do these two sentences have the same meaning?",
    "{text} {text_pair} Does the second answer the first?",
)
_MOST_WORDS_LISTED = 20


def questions(fields: Sequence[str], words: Sequence[str] | None) -> list[str]:
    """Return question templates for one text or a pair. If there are few label `words`, the first lists them."""
    asked = [f"{{text}} {question}" for question in _ABOUT_ONE_TEXT] if len(fields) == 1 else list(_ABOUT_A_PAIR)
    if words and can_be_listed(words):
        listed = ", ".join(words).replace("{", "{{").replace("}", "}}")
        asked.insert(0, " ".join(f"{{{field}}}" for field in fields) + f" Options: {listed}")
    return [f"{template} {{mask}}" for template in asked]


def can_be_listed(words: Sequence[str] | None) -> bool:
    """Return whether there are label words, and few enough of them to list in a question."""
    return 0 < len(" ".join(words or ()).split()) <= _MOST_WORDS_LISTED
