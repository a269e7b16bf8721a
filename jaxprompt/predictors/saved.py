"""The contents of a saved folder, as a predictor needs them to restore itself."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from jaxprompt.errors import JaxpromptError
from jaxprompt.models import Params, Source, locate
from jaxprompt.options import Options
from jaxprompt.predictors.task import Task

MANIFEST = "jaxprompt.json"
BEHIND_AN_API = "api"
"""The fingerprint of a model whose weights are not available."""
_CURE = "Pass --backbone with the folder or name of the original (in Python, load(..., backbone=))."


class _LocalModel(Protocol):
    """A model that can be placed on devices, and whose backbone has a fingerprint."""

    def place(self, options: Options) -> None: ...
    def fingerprint(self) -> str: ...


@dataclass(frozen=True)
class SavedModel:
    """The contents of a saved folder, which are passed to `Predictor.restore`."""

    folder: Path
    manifest: Mapping[str, Any]
    """The contents of jaxprompt.json, migrated to the current format."""
    task: Task
    trained_params: Params
    moved: Sequence[Source]
    """The backbones that the user has pointed to, because the originals have moved."""
    machine: Options
    """The options that say where the model is to run."""

    def on_backbone[Made: _LocalModel](
        self, make: Callable[[Source], Made], entry: Mapping[str, Any] | None = None, only: bool = True
    ) -> Made:
        """Find a backbone, build a model on it with `make`, and check that it is the backbone that was trained from.

        `entry` is the manifest's description of the backbone, by default the main one. Pass `only=False` if the model
        has several backbones, since each one in `moved` may then be one of the others.
        """
        entry = entry or self.manifest["backbone"]

        def checked(source: Source) -> Made:
            model = make(source)
            model.place(self.machine)
            if model.fingerprint() != entry["fingerprint"]:
                raise JaxpromptError(
                    f"The weights, config or vocabulary of {source.name} are not those "
                    f"that {self.folder} was trained from. {_CURE}"
                )
            return model

        if self.moved and only:
            return checked(self.moved[-1])
        for source in self.moved:
            with suppress(JaxpromptError):
                return checked(source)
        name, revision = entry["name"], entry["revision"]
        if revision is None and not os.path.isdir(name):
            raise JaxpromptError(
                f"{self.folder} was trained from the backbone in {name}, which is no longer there. {_CURE}"
            )
        return checked(locate(name, revision))
