"""What a strategy is given besides its data: the user's options, and a place for checkpoints."""

import hashlib
import json
import os
import secrets
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from jaxprompt.options import Options
from jaxprompt.predictors.prompt_model import PromptModel

if TYPE_CHECKING:  # orbax is slow to import, and most fits do not need it
    from jaxprompt.engine.training.checkpoints import Checkpoints


@dataclass(frozen=True)
class Runtime:
    """The options, checkpoints and callbacks that a strategy uses during one fit."""

    options: Options
    """The estimator's options, or a sweep trial's."""
    checkpoint_seconds: float = 300.0
    """The longest time between two checkpoints, if `options.checkpoint` names a folder for them."""
    checkpoint_at_checks: bool = True
    """Whether a checkpoint is also saved at every check on the dev rows, and at the end of each training run."""
    tick: Callable[..., object] = lambda *_: None
    """A callback that is called regularly during the work. A sweep stops a trial by raising an exception from it."""
    model: PromptModel | None = None
    """An untrained model for these options, if the caller has already built one."""
    attributes: dict[str, Any] = field(default_factory=dict)
    """Extra results, such as `rounds_`, that become attributes of the estimator.

    A value that is a predictor is wrapped in a classifier.
    """

    def with_options(self, **changes: Any) -> Self:
        """Return a copy with some options replaced, for an inner fit."""
        return self.using(replace(self.options, **changes))

    def using(self, options: Options) -> Self:
        """Return a copy for an inner fit with other options. It keeps the same checkpoint folder."""
        return replace(self, options=replace(options, checkpoint=self.options.checkpoint), model=None)

    def checkpoints(self, identity: Callable[[], Any]) -> "Checkpoints | None":
        """Return the checkpoint manager for one computation, or None if the options ask for no checkpoints.

        `identity()` must return everything that the result depends on. Its hash names the folder, so that a different
        computation never resumes from these checkpoints.
        """
        if self.options.checkpoint is None:
            return None
        from etils import epath

        from jaxprompt.engine.training.checkpoints import Checkpoints

        place = os.fspath(self.options.checkpoint)
        root = epath.Path(place if "://" in place else os.path.abspath(os.path.expanduser(place)))
        name = hashlib.sha256(json.dumps(identity(), default=repr).encode()).hexdigest()[:16]
        return Checkpoints(root / name, root / f"{name}-damaged-{secrets.token_hex(4)}", self.checkpoint_at_checks)

    def resumable(self, identity: Callable[[], Any], compute: Callable[[], list[np.ndarray]]) -> list[np.ndarray]:
        """Return `compute()`, or its saved result if an earlier run of the same fit got this far."""
        if (checkpoints := self.checkpoints(identity)) is None:
            return compute()
        if saved := checkpoints.restore():
            return saved[0]
        checkpoints.save(0, arrays := compute(), {})
        return arrays
