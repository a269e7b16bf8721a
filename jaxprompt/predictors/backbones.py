"""How a saved model names its backbones, and finds them again."""

import hashlib
import json
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from jaxprompt.engine.placement import to_host
from jaxprompt.errors import JaxpromptError
from jaxprompt.models import Source, locate
from jaxprompt.options import Options
from jaxprompt.predictors.placing import choose_placement
from jaxprompt.predictors.prompt_model import PromptModel

Made = TypeVar("Made", bound=PromptModel)
_CURE = "Pass --backbone with the folder or name of the original (in Python, load(..., backbone=))."


def pin(model: PromptModel) -> dict[str, Any]:
    return {"name": model.source.name, "revision": model.source.revision, "fingerprint": _fingerprint(model)}


def find_again(
    folder: Path,
    pinned: Mapping[str, Any],
    moved: Sequence[Source],
    make: Callable[[Source], Made],
    machine: Options,
    alone: bool = True,
) -> Made:
    """What `make` builds on the pinned backbone. If it is not `alone`, those that have `moved` may be the others."""

    def checked(source: Source) -> Made:
        model = make(source)
        model.placement = choose_placement(machine, model)
        if _fingerprint(model) != pinned["fingerprint"]:
            raise JaxpromptError(
                f"The weights, config or vocabulary of {source.name} are not those "
                f"that {folder} was trained from. {_CURE}"
            )
        return model

    if moved and alone:
        return checked(moved[-1])
    for source in moved:
        with suppress(JaxpromptError):
            return checked(source)
    name, revision = pinned["name"], pinned["revision"]
    if revision is None and not os.path.isdir(name):
        raise JaxpromptError(f"{folder} was trained from the backbone in {name}, which is no longer there. {_CURE}")
    return checked(locate(name, revision))


def _fingerprint(model: PromptModel) -> str:
    """A digest of what the backbone's arithmetic depends on, with a sample of its vocabulary and of every weight."""
    config = model.backbone.config
    vocabulary = model.tokenizer.spell(range(0, config.vocabulary, 7))
    settings = [config.heads, config.epsilon, config.activation, config.position_offset]
    digest = hashlib.sha256(json.dumps([settings, vocabulary]).encode())
    for _, array in sorted(model.backbone.params.items()):
        digest.update(to_host(array).ravel()[:: array.size // 1021 + 1].tobytes())
    return digest.hexdigest()
