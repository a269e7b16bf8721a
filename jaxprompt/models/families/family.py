"""The description of a model family: how to translate its config, and what its weights are called."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from jaxprompt.models.config import Config


class Unsupported(Exception):
    """A config asks for a feature that is not implemented. The message names the feature."""


class Stack(NamedTuple):
    """The checkpoint names for one stack of layers. `path` is the part of each name before the layer number."""

    path: str
    names: Mapping[str, str]
    """A map from our names within a layer to the checkpoint's. A leading slash marks a name outside the layers."""


def _as_stored(name: str, stored: np.ndarray, config: Config) -> np.ndarray:
    return stored


@dataclass(frozen=True)
class Family:
    """The rules for loading the Hugging Face checkpoints of one architecture."""

    translate: Callable[[Mapping[str, Any]], Config]
    prefix: str
    stacks: tuple[Stack, ...]
    """The stacks of layers. An encoder-decoder model lists the encoder and then the decoder."""
    embedding_names: Mapping[str, str]
    head_names: Mapping[str, str] | None
    """The checkpoint names of the language-model head, or None if that head is not supported."""
    mask_token: str | None = None
    architecture: str | None = None
    """The transformers class to export the model as, or None if the family cannot be exported."""
    extract: Callable[[str, np.ndarray, Config], np.ndarray] = _as_stored
    """A function that returns our parameter, given its name, the stored array that holds it, and the config."""
    unused: str = ""
    """A regular expression for stored weights that are expected but not needed."""
    aliases: Mapping[str, str] = field(default_factory=dict)
    """A map from regular expressions in stored names to the spelling that the name tables use."""

    def checkpoint_name(self, name: str, config: Config) -> str:
        """Return the name under which transformers stores our parameter `name`."""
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
    """Raise `Unsupported(feature)` unless `holds` is true."""
    if not holds:
        raise Unsupported(feature)


def _rename(name: str, table: Mapping[str, str]) -> str:
    module, _, leaf = name.rpartition(".")
    return table[name] if name in table else f"{table[module]}.{leaf}"
