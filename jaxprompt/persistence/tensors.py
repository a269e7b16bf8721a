"""Safetensors files whose arrays JAX can use where they lie on disk."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save

from jaxprompt.engine.placement import to_host
from jaxprompt.models import Params

_ALIGNMENT = 64  # on a CPU, JAX copies an array that starts anywhere else


def to_safetensors(arrays: Params) -> bytes:
    """The header is padded with spaces, as the format allows, so that the data starts aligned."""
    content = save({name: to_host(array) for name, array in sorted(arrays.items())})
    end = 8 + int.from_bytes(content[:8], "little")
    padding = -end % _ALIGNMENT
    return b"".join(
        [(end - 8 + padding).to_bytes(8, "little"), content[8:end], b" " * padding, memoryview(content)[end:]]
    )


def memory_map(path: Path) -> dict[str, np.ndarray]:
    """The float32 arrays of a safetensors file, read from disk as they are used."""
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        start = file.tell()
    return {
        name: np.memmap(path, np.float32, "r", start + entry["data_offsets"][0], tuple(entry["shape"]))
        for name, entry in header.items()
    }
