"""The saved-model folder: a JSON manifest, and the safetensors file that it names. docs/saved-models.md has the format.

The weights file is named after its checksum and the manifest is replaced last, so a save that is killed
at any moment leaves either the old model or the new one.
"""

import hashlib
import json
import os
import re
from pathlib import Path
from typing import Any

import numpy as np

from jaxprompt.data.atomic import PARTIAL_PREFIX, replacing, require_writable
from jaxprompt.errors import JaxpromptError, listing

FORMAT = 1
MANIFEST = "jaxprompt.json"
_WEIGHTS = re.compile(r"weights-[0-9a-f]{16}\.safetensors")
_DESKTOP_LITTER = (".DS_Store", "Thumbs.db", "desktop.ini")


def check_destination(folder: Path, overwrite: bool) -> None:
    if os.path.lexists(folder) and not folder.is_dir():
        raise JaxpromptError(f"{folder} is a file, and a model is saved as a folder. Choose another name.")
    entries = list(folder.iterdir()) if folder.is_dir() else []
    if others := sorted(entry.name for entry in entries if not _is_ours(entry) and entry.name not in _DESKTOP_LITTER):
        raise JaxpromptError(f"{folder} holds other files ({listing(others, 3)}). Save into a new or empty folder.")
    if (folder / MANIFEST).exists() and not overwrite:
        raise JaxpromptError(f"{folder} holds a model. Replace it with --overwrite (in Python, overwrite=True).")
    require_writable(folder)


def write_folder(folder: Path, manifest: dict[str, Any], arrays: dict[str, Any], overwrite: bool) -> None:
    from safetensors.numpy import save

    check_destination(folder, overwrite)
    folder.mkdir(parents=True, exist_ok=True)
    earlier = [entry for entry in folder.iterdir() if _is_ours(entry)]
    content = save({name: np.asarray(array) for name, array in arrays.items()})
    checksum = hashlib.sha256(content).hexdigest()
    text = json.dumps({"format": FORMAT, **manifest, "weights_sha256": checksum}, indent=2) + "\n"
    for name, data in ((_weights_name(checksum), content), (MANIFEST, text.encode())):
        with replacing(folder / name) as partial:
            partial.write_bytes(data)
    for entry in earlier:
        if entry.name not in (MANIFEST, _weights_name(checksum)):
            entry.unlink(missing_ok=True)


def read_folder(folder: Path) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    from safetensors.numpy import load

    if not (folder / MANIFEST).is_file():
        problem = f"it has no {MANIFEST}" if folder.is_dir() else "there is no such folder"
        raise JaxpromptError(f"{folder} is not a saved classifier: {problem}.")
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        newer, checksum = manifest["format"] > FORMAT, str(manifest.get("weights_sha256"))
    except (ValueError, KeyError, TypeError):
        raise damaged(folder, f"{MANIFEST} cannot be read") from None
    if newer:
        raise JaxpromptError(
            f"{folder} is in format {manifest['format']}, and this version reads up to {FORMAT}. Upgrade jaxprompt."
        )
    name = _weights_name(checksum)
    if not _WEIGHTS.fullmatch(name) or not (folder / name).is_file():
        raise damaged(folder, f"{name} is missing")
    content = (folder / name).read_bytes()
    if hashlib.sha256(content).hexdigest() != checksum:
        raise damaged(folder, f"{name} does not match its checksum")
    return manifest, load(content)


def damaged(folder: Path, problem: str) -> JaxpromptError:
    return JaxpromptError(f"The model in {folder} is damaged: {problem}. Restore it from a copy, or fit it again.")


def _weights_name(checksum: str) -> str:
    return f"weights-{checksum[:16]}.safetensors"


def _is_ours(entry: Path) -> bool:
    named = entry.name == MANIFEST or _WEIGHTS.fullmatch(entry.name) or entry.name.startswith(PARTIAL_PREFIX)
    return bool(named) and entry.is_file()
