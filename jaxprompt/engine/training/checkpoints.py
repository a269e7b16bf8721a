"""The state of an unfinished fit, kept with orbax so that it survives the process."""

import io
import json
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any
from zipfile import BadZipFile

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from jaxprompt.engine.training.run import Snapshot


class Checkpoints:
    """One host owns the folder, so it waits for no other. Arrays are kept whole, and so suit any devices."""

    def __init__(self, folder: epath.Path, if_damaged: epath.Path) -> None:
        self.folder, self.if_damaged = folder, if_damaged
        self.resumed_step: int | None = None

    def save(self, step: int, snapshot: Snapshot) -> None:
        """The earlier checkpoint goes only once this one is whole."""
        self.folder.mkdir(parents=True, exist_ok=True)
        with self._manager() as manager:
            manager.save(step, args=_Save(*snapshot))

    def restore(self) -> Snapshot | None:
        """None if there is no checkpoint, or a lost machine left it damaged."""
        if not self.folder.exists():
            return None
        try:
            with self._manager() as manager:
                if (step := manager.latest_step()) is None:
                    return None
                snapshot, self.resumed_step = manager.restore(step, args=_Restore()), step
                return snapshot
        except (EOFError, BadZipFile, ValueError, FileNotFoundError) as error:
            self.folder.rename(self.if_damaged)
            warnings.warn(
                f"A checkpoint could not be restored ({error}), so its training starts again. "
                f"It is now in {self.if_damaged}.",
                stacklevel=2,
            )
            return None

    def _manager(self) -> ocp.CheckpointManager:
        own = jax.process_index()
        options = ocp.CheckpointManagerOptions(
            max_to_keep=1,
            create=False,
            cleanup_tmp_directories=True,
            enable_async_checkpointing=False,
            multiprocessing_options=ocp.options.MultiprocessingOptions(primary_host=own, active_processes={own}),
        )
        return ocp.CheckpointManager(self.folder, options=options)


class _Handler(ocp.CheckpointHandler):
    """Orbax's own handlers take every array to be shared by all hosts, and write host arrays on the first alone."""

    def save(self, directory: epath.Path, args: "_Save") -> None:
        np.savez(content := io.BytesIO(), *args.arrays)  # a file in a bucket cannot seek
        (directory / "arrays.npz").write_bytes(content.getvalue())
        (directory / "notes.json").write_text(json.dumps(args.notes))

    def restore(self, directory: epath.Path, args: "_Restore") -> Snapshot:
        with np.load(io.BytesIO((directory / "arrays.npz").read_bytes())) as arrays:
            return Snapshot(list(arrays.values()), json.loads((directory / "notes.json").read_text()))


@ocp.args.register_with_handler(_Handler, for_save=True)
@dataclass
class _Save(ocp.args.CheckpointArgs):
    arrays: Sequence[Any]
    notes: dict[str, Any]


@ocp.args.register_with_handler(_Handler, for_restore=True)
@dataclass
class _Restore(ocp.args.CheckpointArgs):
    pass
