"""Writing files atomically, and detecting whether a user has edited an earlier output."""

import hashlib
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from jaxprompt.cache import cache_folder
from jaxprompt.errors import JaxpromptError

PARTIAL_PREFIX = ".jaxprompt-partial-"


def partial_path(folder: Path) -> Path:
    return folder / f"{PARTIAL_PREFIX}{secrets.token_hex(8)}"


def require_writable(folder: Path) -> None:
    """Raise an error unless files can be created in `folder`, which need not exist yet. The check leaves no files."""
    existing = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    try:
        probe = partial_path(existing)
        probe.touch()
        probe.unlink(missing_ok=True)
    except OSError as error:
        raise JaxpromptError(f"Cannot write in {existing}: {error.strerror}. Choose another folder.") from None


@contextmanager
def replacing(path: Path, replaceable: bool = False) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` on success. `replaceable` saves a checksum for `is_unedited`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = partial_path(path.parent)
    try:
        partial.touch()
        if path.exists():
            shutil.copymode(path, partial)
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(path)
        if replaceable:
            with suppress(OSError), replacing(_receipt(path)) as receipt:  # --overwrite works without a checksum
                receipt.write_bytes(_digest(path))
    finally:
        partial.unlink(missing_ok=True)


def is_unedited(path: Path) -> bool:
    """Return whether `path` still holds exactly what jaxprompt last wrote there."""
    return _receipt(path).exists() and _receipt(path).read_bytes() == _digest(path)


def _receipt(path: Path) -> Path:
    return cache_folder() / "written" / hashlib.sha256(os.fsencode(path.resolve())).hexdigest()


def _digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
