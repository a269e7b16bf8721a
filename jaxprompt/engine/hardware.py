"""Settings that depend on the hardware."""

from functools import cache
from pathlib import Path
from typing import Literal

import jax

from jaxprompt.models import Precision


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


@cache
def fastest_precision() -> Precision:
    """Return "bfloat16" if the hardware multiplies it natively. Otherwise return "float32", which is then faster."""
    if on_cpu():
        flags = Path("/proc/cpuinfo")
        native = flags.exists() and "avx512_bf16" in flags.read_text()
    else:
        capability = str(getattr(jax.local_devices()[0], "compute_capability", ""))
        native = not capability.startswith(("5.", "6.", "7."))  # NVIDIA's cards before Ampere
    return "bfloat16" if native else "float32"


def attention_kernel() -> Literal["cudnn"] | None:
    """Return "cudnn" on NVIDIA GPUs from Ampere on, and None elsewhere, where JAX has no fused attention kernel."""
    on_cuda = "cuda" in jax.local_devices()[0].client.platform_version.lower()
    return "cudnn" if on_cuda and fastest_precision() == "bfloat16" else None


def local_devices() -> list[jax.Device]:
    return jax.local_devices()


def device_bytes() -> int | None:
    """Return the memory limit of one accelerator in bytes, or None for a CPU, which reports no limit."""
    return (local_devices()[0].memory_stats() or {}).get("bytes_limit")


def tokens_per_prediction_batch() -> int:
    return 768 if on_cpu() else 16384


def gains_from_threads(devices: int) -> bool:
    """Return whether calling compiled functions from several threads is both faster and safe.

    A CPU runs one thread's calls in order and idles between their kernels, so threads help there. They are not used
    with several devices, which need the calls in order, or with JAX's debugging settings, which are thread-local.
    """
    debugging = jax.config.values["jax_disable_jit"] or jax.config.values["jax_debug_nans"]
    return on_cpu() and devices == 1 and not debugging


def texts_written_at_once() -> int:
    """Return how many texts to decode at once. Each step reads every weight, so small batches are wasteful."""
    return 64 if on_cpu() else 512


def decoding_bytes() -> int:
    """Return the memory budget, in bytes, for the KV cache on one device."""
    return (device_bytes() or 2**33) // 8


def shapes_per_doubling() -> int:
    """Return how many padded lengths to allow between one power of two and the next.

    On a CPU, padding costs more than compiling another shape. On an accelerator, compiling costs more.
    """
    return 8 if on_cpu() else 1
