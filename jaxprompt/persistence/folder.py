"""The saved-model folder: a JSON manifest, and the files that it names. docs/saved-models.md has the format.

Each file is named after its checksum and the manifest is replaced last, so a save that is killed
at any moment leaves either the old model or the new one.
"""

import hashlib
import json
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock

from jaxprompt.data.io.atomic import PARTIAL_PREFIX, replacing, require_writable
from jaxprompt.errors import JaxpromptError, listing
from jaxprompt.predictors.saved import MANIFEST

FORMAT = 3
_LOCK = ".jaxprompt-lock"
_SUFFIXES = {"weights": "safetensors", "store": "safetensors", "examples": "json", "labelled": "safetensors"}
_PART = re.compile("|".join(rf"{part}-[0-9a-f]{{16}}\.{suffix}" for part, suffix in _SUFFIXES.items()))
_DESKTOP_LITTER = (".DS_Store", "Thumbs.db", "desktop.ini")


def check_destination(folder: Path, overwrite: bool) -> None:
    """Raise an error unless a model can be saved in `folder` without replacing files that should be kept."""
    if os.path.lexists(folder) and not folder.is_dir():
        raise JaxpromptError(f"{folder} is a file, and a model is saved as a folder. Choose another name.")
    entries = list(folder.iterdir()) if folder.is_dir() else []
    if others := sorted(
        entry.name for entry in entries if not _is_ours(entry) and entry.name not in (_LOCK, *_DESKTOP_LITTER)
    ):
        raise JaxpromptError(f"{folder} holds other files ({listing(others, 3)}). Save into a new or empty folder.")
    if (folder / MANIFEST).exists() and not overwrite:
        raise JaxpromptError(f"{folder} holds a model. Replace it with --overwrite (in Python, overwrite=True).")
    require_writable(folder)


def write_folder(folder: Path, manifest: dict[str, Any], parts: dict[str, bytes], overwrite: bool) -> None:
    """Write the manifest and the files in `parts` into `folder`, and delete the files of any earlier model."""
    check_destination(folder, overwrite)
    folder.mkdir(parents=True, exist_ok=True)
    checksums = {part: hashlib.sha256(content).hexdigest() for part, content in parts.items()}
    files = {_file_name(part, checksums[part]): content for part, content in parts.items()}
    files[MANIFEST] = (json.dumps({"format": FORMAT, **manifest, "sha256": checksums}, indent=2) + "\n").encode()
    with _locked(folder):  # another save would delete these files as leftovers
        check_destination(folder, overwrite)
        for name, content in files.items():
            with replacing(folder / name) as partial:
                partial.write_bytes(content)
        for entry in folder.iterdir():
            if _is_ours(entry) and entry.name not in files:
                entry.unlink(missing_ok=True)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    with FileLock(folder / _LOCK):
        try:
            yield
        finally:
            with suppress(OSError):  # filelock tries again if it has locked a file that is gone
                (folder / _LOCK).unlink()


def read_settled[Result](folder: Path, read: Callable[[], Result]) -> Result:
    """Return `read()`, and retry if it failed because another save replaced the model during the call."""

    def version() -> int | None:
        return (folder / MANIFEST).stat().st_mtime_ns if (folder / MANIFEST).exists() else None

    while True:
        before = version()
        try:
            return read()
        except (JaxpromptError, OSError):
            if version() == before:
                raise


def read_folder(folder: Path) -> tuple[dict[str, Any], dict[str, Path]]:
    """Return the manifest and the path of each file that it names, after verifying their checksums."""
    if not (folder / MANIFEST).is_file():
        problem = f"it has no {MANIFEST}" if folder.is_dir() else "there is no such folder"
        raise JaxpromptError(f"{folder} is not a saved model: {problem}.")
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        newer = manifest["format"] > FORMAT
        paths = (
            {} if newer else {part: folder / _file_name(part, digest) for part, digest in manifest["sha256"].items()}
        )
    except (ValueError, KeyError, TypeError, AttributeError):
        raise damaged(folder, f"{MANIFEST} cannot be read") from None
    if newer:
        raise JaxpromptError(
            f"{folder} is in format {manifest['format']}, and this version reads up to {FORMAT}. Upgrade jaxprompt."
        )
    for part, path in paths.items():
        if not (_is_ours(path) and path.is_file()):
            raise damaged(folder, f"{path.name} is missing")
        with path.open("rb") as file:
            if hashlib.file_digest(file, "sha256").hexdigest() != manifest["sha256"][part]:
                raise damaged(folder, f"{path.name} does not match its checksum")
    return manifest, paths


def saved_kind(folder: Path) -> str | None:
    """Return the kind of model in `folder`, or None if it is not a saved model.

    A damaged manifest gives "classifier", so that the classifier's `load` reports what is wrong.
    """
    try:
        return str(json.loads((folder / MANIFEST).read_bytes())["kind"]) if (folder / MANIFEST).exists() else None
    except (ValueError, KeyError, TypeError):
        return "classifier"


def damaged(folder: Path, problem: str) -> JaxpromptError:
    """Return the error to raise for a damaged model folder."""
    return JaxpromptError(f"The model in {folder} is damaged: {problem}. Restore it from a copy, or fit it again.")


def _file_name(part: str, checksum: str) -> str:
    return f"{part}-{checksum[:16]}.{_SUFFIXES[part]}"


def _is_ours(entry: Path) -> bool:
    """Return whether `entry` is a file that saving a model writes."""
    named = entry.name == MANIFEST or _PART.fullmatch(entry.name) or entry.name.startswith(PARTIAL_PREFIX)
    return bool(named) and not entry.is_dir()
