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
from jaxprompt.methods.learner import Learner
from jaxprompt.models import Source, locate
from jaxprompt.tasks.options import Options
from jaxprompt.tasks.placing import choose_placement

Made = TypeVar("Made", bound=Learner)
_CURE = "Pass --backbone with the folder or name of the original (in Python, load(..., backbone=))."


def pin(learner: Learner) -> dict[str, Any]:
    return {"name": learner.source.name, "revision": learner.source.revision, "fingerprint": _fingerprint(learner)}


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
        learner = make(source)
        learner.placement = choose_placement(machine, learner)
        if _fingerprint(learner) != pinned["fingerprint"]:
            raise JaxpromptError(
                f"The weights, config or vocabulary of {source.name} are not those "
                f"that {folder} was trained from. {_CURE}"
            )
        return learner

    if moved and alone:
        return checked(moved[-1])
    for source in moved:
        with suppress(JaxpromptError):
            return checked(source)
    name, revision = pinned["name"], pinned["revision"]
    if revision is None and not os.path.isdir(name):
        raise JaxpromptError(f"{folder} was trained from the backbone in {name}, which is no longer there. {_CURE}")
    return checked(locate(name, revision))


def _fingerprint(learner: Learner) -> str:
    """A digest of what the backbone's arithmetic depends on, with a sample of its vocabulary and of every weight."""
    config = learner.backbone.config
    vocabulary = learner.tokenizer.spell(range(0, config.vocabulary, 7))
    settings = [config.heads, config.epsilon, config.activation, config.position_offset]
    digest = hashlib.sha256(json.dumps([settings, vocabulary]).encode())
    for _, array in sorted(learner.backbone.params.items()):
        digest.update(to_host(array).ravel()[:: array.size // 1021 + 1].tobytes())
    return digest.hexdigest()
