"""Reads and writes a sweep's folder, on a disk or in a bucket. docs/sweeps.md describes the format."""

import json
import os
import secrets
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from etils import epath
from etils.epath.backend import fsspec_backend

from jaxprompt.data.io.atomic import replacing, require_writable
from jaxprompt.errors import JaxpromptError

FORMAT = 1
PLAN, RESULTS, _TRIALS, _CHECKPOINTS = "sweep.json", "results.jsonl", "trials", "checkpoints"
_HISTORIES = "histories"
_KIND = "jaxprompt sweep"


class SweepFolder:
    """The folder that holds a sweep's plan, results, training histories and checkpoints."""

    def __init__(self, place: str | os.PathLike[str]) -> None:
        name = os.fspath(place)
        self._remote = "://" in name
        if self._remote and not name.startswith("gs://"):
            raise JaxpromptError(f"{name} cannot hold a sweep. Name a folder, or a gs:// path.")
        self.path = epath.Path(name if self._remote else os.path.abspath(os.path.expanduser(name)))

    def check_destination(self) -> None:
        """Raise an error if a sweep cannot be written here, or would overwrite files that no sweep wrote."""
        if not self._remote:
            if os.path.lexists(self.path) and not self.path.is_dir():
                raise JaxpromptError(f"{self.path} is a file, and a sweep needs a folder. Choose another name.")
            require_writable(Path(self.path))
        # Look for the plan last, because another host may be writing here, and it always writes the plan first.
        others = [name for name in (RESULTS, _TRIALS, _CHECKPOINTS) if (self.path / name).exists()]
        if (self.path / PLAN).exists():
            self.plan()
        elif others:
            raise JaxpromptError(f"{self.path} has a {others[0]} that no sweep wrote. Choose another folder.")

    def plan(self) -> dict[str, Any]:
        """Return the plan of the latest sweep that was started in this folder."""
        plan = self._read(self.path / PLAN)
        if plan is None or plan.get("kind") != _KIND:
            raise JaxpromptError(f"{self.path} is not a sweep's folder: it has no {PLAN} that jaxprompt wrote.")
        if plan["format"] > FORMAT:
            raise JaxpromptError(
                f"{self.path} is in format {plan['format']}, and this version reads up to {FORMAT}. Upgrade jaxprompt."
            )
        return plan

    def begin(self, plan: dict[str, Any]) -> None:
        """Write the plan, and delete results.jsonl, which may belong to another grid. Each trial's file is kept."""
        self._write(self.path / PLAN, json.dumps({"kind": _KIND, "format": FORMAT, **plan}))
        (self.path / RESULTS).unlink(missing_ok=True)

    def holds(self, lines: list[dict[str, Any]]) -> bool:
        """Return whether the latest plan in this folder has exactly the trials of `lines`."""
        self._forget_listings()
        theirs = (self._read(self.path / PLAN) or {}).get("lines", [])
        return [line["trial"] for line in theirs] == [line["trial"] for line in lines]

    def results(self, trials: Iterable[str]) -> dict[str, dict[str, Any]]:
        """Return the saved result of each of `trials` that has ended, by trial id."""
        folder = self.path / _TRIALS
        self._forget_listings()
        present = {path.name for path in folder.iterdir()} if folder.exists() else set()
        ended = [trial for trial in dict.fromkeys(trials) if f"{trial}.json" in present]
        with ThreadPoolExecutor(16) as pool:  # each read from a bucket is slow
            found = pool.map(self._read, (folder / f"{trial}.json" for trial in ended))
        return {trial: result for trial, result in zip(ended, found, strict=True) if result}

    def record(self, trial: str, result: dict[str, Any]) -> None:
        self._write(self.path / _TRIALS / f"{trial}.json", json.dumps(result, default=int))

    def record_history(self, trial: str, history: dict[str, Any]) -> None:
        self._write(self.path / _HISTORIES / f"{trial}.json", json.dumps(history))

    def history(self, trial: str) -> dict[str, Any] | None:
        return self._read(self.path / _HISTORIES / f"{trial}.json")

    def gather(self, lines: Iterable[dict[str, Any]]) -> None:
        """Write all the lines to results.jsonl."""
        self._write(self.path / RESULTS, "".join(json.dumps(line) + "\n" for line in lines))

    def checkpoints(self, trial: str) -> epath.Path:
        return self.path / _CHECKPOINTS / trial

    def damaged(self, trial: str) -> epath.Path:
        """Return a new path to which a checkpoint can be moved if it cannot be restored."""
        return self.path / _CHECKPOINTS / f"{trial}-damaged-{secrets.token_hex(4)}"

    def drop_checkpoints(self, trials: set[str]) -> None:
        folder = self.path / _CHECKPOINTS
        for path in list(folder.iterdir()) if folder.exists() else []:
            if path.name in trials:
                path.rmtree()

    def _forget_listings(self) -> None:
        """Clear the cached listings of a bucket, which would hide files that other hosts have written."""
        if self._remote:
            fsspec_backend.fs(self.path).invalidate_cache()

    def _read(self, path: epath.Path) -> dict[str, Any] | None:
        """Return the contents of a JSON file, or None if the file is missing or damaged."""
        try:
            return dict(json.loads(path.read_bytes()))
        except (FileNotFoundError, NotADirectoryError, ValueError, TypeError):
            return None

    def _write(self, path: epath.Path, text: str) -> None:
        if self._remote:  # writes to a bucket are already atomic
            path.write_text(text)
        else:
            with replacing(Path(path)) as partial:
                partial.write_text(text, encoding="utf-8")
