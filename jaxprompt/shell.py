"""Conversion between Python options and command-line arguments."""

import re
import shlex
from collections.abc import Mapping
from typing import Any

from jaxprompt.data.labels import Label, spelling
from jaxprompt.errors import JaxpromptError


def as_arguments(options: Mapping[str, Any]) -> str:
    """Return the command-line arguments that are equivalent to `options`, quoted for a shell."""
    parts = []
    for name, value in options.items():
        if name == "words":
            pairs = (f"{label_argument(label)}={','.join(map(_escaped, words))}" for label, words in value.items())
            parts.append(f"--words {' '.join(map(_quoted, pairs))}")
        elif isinstance(value, Mapping):
            parts += [f"--{name.replace('_', '-')}", *(_quoted(f"{key}={item}") for key, item in value.items())]
        else:
            parts.append(f"--{name.replace('_', '-')}={_quoted(str(value))}")
    return " ".join(parts)


def parse_words(pair: str) -> tuple[str, list[str]]:
    r"""Parse `label=word,word` into the label and its list of words.

    Inside a word, `\,` is a comma, `\=` is an equals sign and `\\` is a backslash.
    """
    match = re.fullmatch(r"(.*?)=((?:\\.|[^=])+)", pair, re.DOTALL)
    if not match or not match[1]:
        raise JaxpromptError(
            f"--words takes pairs, as in --words negative=terrible positive=great,superb, not {pair!r}."
        )
    return match[1], [re.sub(r"\\([,=\\])", r"\1", word) for word in re.findall(r"(?:\\.|[^,])+", match[2], re.DOTALL)]


def _escaped(word: str) -> str:
    return re.sub(r"[,=\\]", r"\\\g<0>", word)


def _quoted(text: str) -> str:
    """Quote `text` for a shell. Line breaks and control characters become escapes that bash and zsh understand."""
    if text.isprintable():
        return shlex.quote(text)
    letters = (
        character
        if character.isprintable() and character not in "'\\"
        else "".join(f"\\x{byte:02x}" for byte in character.encode(errors="replace"))
        for character in text
    )
    return f"$'{''.join(letters)}'"


def label_argument(label: Label) -> str:
    return label if isinstance(label, str) else spelling(label)
