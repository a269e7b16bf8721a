"""Saving and restoring the state of an unfinished training run with orbax."""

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
"""The saved arrays, and the JSON metadata that was saved with them."""


class Checkpoints:
    """The orbax checkpoints of one training run. Arrays are saved unsharded, so they can be restored on any devices."""

    def __init__(self, folder: epath.Path, if_damaged: epath.Path, at_checks: bool = False) -> None:
        """Keep checkpoints in `folder`, and move any that cannot be restored to `if_damaged`.

        With `at_checks`, training saves a checkpoint at every validation check.
        """
        self.folder, self.if_damaged, self.at_checks = folder, if_damaged, at_checks
        self.resumed_step: int | None = None

    def save(self, step: int, arrays: Sequence[Any], notes: dict[str, Any]) -> None:
        """Save a checkpoint. The previous checkpoint is deleted only after the new one is complete."""
        self.folder.mkdir(parents=True, exist_ok=True)
        with self._manager() as manager:
            manager.save(step, args=_Save(arrays, notes))

    def restore(self) -> Snapshot | None:
        """Return the latest checkpoint, or None if there is none.

        A damaged one is moved aside with a warning, and None is returned.
        """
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
        process = jax.process_index()
        options = ocp.CheckpointManagerOptions(
            max_to_keep=1,
            create=False,
            cleanup_tmp_directories=True,
            enable_async_checkpointing=False,
            multiprocessing_options=ocp.options.MultiprocessingOptions(
                primary_host=process, active_processes={process}
            ),
        )
        return ocp.CheckpointManager(self.folder, options=options)


class _Handler(ocp.CheckpointHandler):
    """An orbax handler with which any host can save its arrays independently.

    Orbax's built-in handlers assume that all hosts share every array, and write NumPy arrays on the first host only.
    """

    def save(self, directory: epath.Path, args: "_Save") -> None:
        with (directory / "arrays.npz").open("wb") as file, ZipFile(file, "w") as archive:
            for number, array in enumerate(args.arrays):
                with archive.open(f"arr_{number}.npy", "w", force_zip64=True) as member:
                    # Without `copy`, JAX would keep the host copy for as long as the original array lives.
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
