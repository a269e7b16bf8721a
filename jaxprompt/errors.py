"""The errors that a user can cure. The command line prints them without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches


class JaxpromptError(ValueError):
    """A mistake in an input or an option. The message names the cause and the cure."""


class TrainingDiverged(JaxpromptError):
    """The loss or its gradient stopped being finite."""


def listing(items: Iterable[object], limit: int = 12) -> str:
    """Quote `items` for a message, cutting long lists and long items."""
    quoted = [repr(item) for item in items]
    shown = [text if len(text) <= 60 else text[:57] + "..." for text in quoted[:limit]]
    return ", ".join(shown) + (f" and {len(quoted) - limit} more" if len(quoted) > limit else "")


def suggest(name: object, choices: Iterable[object]) -> str:
    """A sentence offering the choice nearest to `name`, or all of them."""
    names = [str(choice) for choice in choices]
    by_folded = {choice.casefold(): choice for choice in names}
    nearest = get_close_matches(str(name).casefold(), by_folded, n=1)
    return f"Did you mean {by_folded[nearest[0]]!r}?" if nearest else f"Choose from {listing(names)}."
