"""Options, written as a command's arguments."""

import re
import shlex
from collections.abc import Mapping
from typing import Any

from jaxprompt.data.labels import Label, spelling
from jaxprompt.errors import JaxpromptError


def as_arguments(options: Mapping[str, Any]) -> str:
    """Python's options as the command line's."""
    parts = []
    for name, value in options.items():
        if name == "words":
            pairs = (f"{_name(label)}={','.join(map(_escaped, words))}" for label, words in value.items())
            parts.append(f"--words {' '.join(map(_quoted, pairs))}")
        else:
            parts.append(f"--{name.replace('_', '-')}={_quoted(str(value))}")
    return " ".join(parts)


def parse_words(pair: str) -> tuple[str, list[str]]:
    r"""From `label=word,word`. In a word, `\,` is a comma, `\=` an equals sign and `\\` a backslash."""
    match = re.fullmatch(r"(.*?)=((?:\\.|[^=])+)", pair, re.DOTALL)
    if not match or not match[1]:
        raise JaxpromptError(
            f"--words takes pairs, as in --words negative=terrible positive=great,superb, not {pair!r}."
        )
    return match[1], [re.sub(r"\\([,=\\])", r"\1", word) for word in re.findall(r"(?:\\.|[^,])+", match[2], re.DOTALL)]


def _escaped(word: str) -> str:
    return re.sub(r"[,=\\]", r"\\\g<0>", word)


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
