"""Options, written as a command's arguments."""

import shlex
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from jaxprompt.data.labels import Label, spelling

if TYPE_CHECKING:
    pass


def as_arguments(options: Mapping[str, Any]) -> str:
    """Python's options as the command line's."""
    parts = []
    for name, value in options.items():
        if name == "words":
            parts.append(
                f"--words {' '.join(_quoted(_name(label) + '=' + ','.join(own)) for label, own in value.items())}"
            )
        else:
            parts.append(f"--{name.replace('_', '-')}={_quoted(str(value))}")
    return " ".join(parts)


def _quoted(text: str) -> str:
    """For a shell. A line break or a control character is spelled out, as bash and zsh read it."""
    if text.isprintable():
        return shlex.quote(text)
    letters = (
        own
        if own.isprintable() and own not in "'\\"
        else "".join(f"\\x{byte:02x}" for byte in own.encode(errors="replace"))
        for own in text
    )
    return f"$'{''.join(letters)}'"


def _name(label: Label) -> str:
    return label if isinstance(label, str) else spelling(label)
