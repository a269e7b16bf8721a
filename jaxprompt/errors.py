"""Errors that the user can fix, and helpers for their messages. The command line prints them without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches


class JaxpromptError(ValueError):
    """A mistake in an input or an option. The message says what is wrong and how to fix it."""


class TrainingDiverged(JaxpromptError):
    """The loss or its gradient became NaN or infinite during training."""


def listing(items: Iterable[object], limit: int = 12) -> str:
    """Return `items` quoted and separated by commas. Long items are shortened, and at most `limit` are shown."""
    quoted = [repr(item) for item in items]
    shown = [text if len(text) <= 60 else text[:57] + "..." for text in quoted[:limit]]
    return ", ".join(shown) + (f" and {len(quoted) - limit} more" if len(quoted) > limit else "")


def suggest(name: object, choices: Iterable[object]) -> str:
    """Return a sentence that suggests the choice closest to `name`, or lists the choices if none is close."""
    names = [str(choice) for choice in choices]
    by_folded = {choice.casefold(): choice for choice in names}
    nearest = get_close_matches(str(name).casefold(), by_folded, n=1)
    return f"Did you mean {by_folded[nearest[0]]!r}?" if nearest else f"Choose from {listing(names)}."
