"""Writing and memory-mapping safetensors files, aligned so that JAX can use their arrays without a copy."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save

from jaxprompt.engine.placement import to_host
from jaxprompt.models import Params

_ALIGNMENT = 64  # on a CPU, JAX copies any array whose address is not a multiple of this


def to_safetensors(arrays: Params) -> bytes:
    """Return the arrays as the bytes of a safetensors file.

    The header is padded with spaces, as the format allows, so that the data starts at an aligned offset.
    """
    content = save({name: to_host(array) for name, array in sorted(arrays.items())})
    end = 8 + int.from_bytes(content[:8], "little")
    padding = -end % _ALIGNMENT
    return b"".join(
        [(end - 8 + padding).to_bytes(8, "little"), content[8:end], b" " * padding, memoryview(content)[end:]]
    )


def memory_map(path: Path) -> dict[str, np.ndarray]:
    """Return the float32 arrays of a safetensors file as memory maps, which are read from disk on demand."""
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        start = file.tell()
    return {
        name: np.memmap(path, np.float32, "r", start + entry["data_offsets"][0], tuple(entry["shape"]))
        for name, entry in header.items()
    }
