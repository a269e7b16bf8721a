"""Writing a file so that it is either whole or not there."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from jaxprompt.errors import JaxpromptError

PARTIAL_PREFIX = ".jaxprompt-partial-"


def partial_path(folder: Path) -> Path:
    return folder / f"{PARTIAL_PREFIX}{secrets.token_hex(8)}"


def require_writable(folder: Path) -> None:
    """Check, leaving nothing behind, that files can be made in `folder` once it exists."""
    existing = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    try:
        probe = partial_path(existing)
        probe.touch()
        probe.unlink()
    except OSError as error:
        raise JaxpromptError(f"Cannot write in {existing}: {error.strerror}. Choose another place.") from None


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A temporary file that becomes `path` if the block finishes."""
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
    finally:
        partial.unlink(missing_ok=True)
