"""The state of an unfinished fit, kept with orbax so that it survives the process."""

import json
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any
from zipfile import BadZipFile, ZipFile

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from jaxprompt.engine.placement import to_host

Snapshot = tuple[list[np.ndarray], dict[str, Any]]
"""The saved arrays, and the notes that were saved with them."""


class Checkpoints:
    """The orbax checkpoints of one training run. Arrays are saved unsharded, so they can be restored on any devices."""

    def __init__(self, folder: epath.Path, if_damaged: epath.Path, at_checks: bool = False) -> None:
        """A checkpoint that cannot be restored is moved to `if_damaged`. `at_checks` asks for one at every check."""
        self.folder, self.if_damaged, self.at_checks = folder, if_damaged, at_checks
        self.resumed_step: int | None = None

    def save(self, step: int, arrays: Sequence[Any], notes: dict[str, Any]) -> None:
        """The earlier checkpoint goes only once this one is whole."""
        self.folder.mkdir(parents=True, exist_ok=True)
        with self._manager() as manager:
            manager.save(step, args=_Save(arrays, notes))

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
        with (directory / "arrays.npz").open("wb") as file, ZipFile(file, "w") as archive:
            for number, array in enumerate(args.arrays):
                with archive.open(f"arr_{number}.npy", "w", force_zip64=True) as member:
                    # JAX would keep a host copy for as long as the array itself lives.
                    np.lib.format.write_array(member, to_host(array.copy()), allow_pickle=False)
        (directory / "notes.json").write_text(json.dumps(args.notes))

    def restore(self, directory: epath.Path, args: "_Restore") -> Snapshot:
        with (directory / "arrays.npz").open("rb") as file, np.load(file) as arrays:
            return list(arrays.values()), json.loads((directory / "notes.json").read_text())


@ocp.args.register_with_handler(_Handler, for_save=True)
@dataclass
class _Save(ocp.args.CheckpointArgs):
    arrays: Sequence[Any]
    notes: dict[str, Any]


@ocp.args.register_with_handler(_Handler, for_restore=True)
@dataclass
class _Restore(ocp.args.CheckpointArgs):
    pass
