"""What a family is: a config translation and a table of weight names."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from jaxprompt.models.config import Config


class Unsupported(Exception):
    """A config asks for something that is not built. The message names it."""


class Stack(NamedTuple):
    path: str
    names: Mapping[str, str]
    """Within a layer. One that starts with a slash is outside the layers."""


def _as_stored(name: str, stored: np.ndarray, config: Config) -> np.ndarray:
    return stored


@dataclass(frozen=True)
class Family:
    translate: Callable[[Mapping[str, Any]], Config]
    prefix: str
    stacks: tuple[Stack, ...]
    """The encoder's, then any decoder's."""
    embedding_names: Mapping[str, str]
    head_names: Mapping[str, str] | None
    """None if its language-model head is not built."""
    mask_token: str | None = None
    architecture: str | None = None
    """The transformers class to export as. None if its weights are rearranged as they are read."""
    extract: Callable[[str, np.ndarray, Config], np.ndarray] = _as_stored
    """Our parameter, from the array that holds it."""
    unused: str = ""
    """A pattern of stored names that are known, and not needed."""
    aliases: Mapping[str, str] = field(default_factory=dict)
    """Patterns in stored names, and the spelling that the tables use for each."""

    def checkpoint_name(self, name: str, config: Config) -> str:
        """Where transformers keeps our parameter `name`."""
        if match := re.fullmatch(r"layers\.(\d+)\.(.+)", name):
            decodes = config.decodes(index := int(match[1]))
            stack, index = self.stacks[decodes], index - decodes * config.encoder_depth
            inner = _rename(match[2], stack.names)
            return f"{self.prefix}.{inner[1:] if inner.startswith('/') else f'{stack.path}.{index}.{inner}'}"
        group, rest = name.split(".", 1)
        if group == "embeddings":
            return f"{self.prefix}.{_rename(rest, self.embedding_names)}"
        return _rename(rest, self.head_names or {})


def require(holds: bool, feature: str) -> None:
    if not holds:
        raise Unsupported(feature)


def _rename(name: str, table: Mapping[str, str]) -> str:
    module, _, leaf = name.rpartition(".")
    return table[name] if name in table else f"{table[module]}.{leaf}"
