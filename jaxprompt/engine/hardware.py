"""The choices that depend on the machine."""

from functools import cache
from pathlib import Path
from typing import Literal

import jax

from jaxprompt.models import Precision


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


@cache
def fastest_precision() -> Precision:
    """bfloat16 where the hardware multiplies it natively. Elsewhere it is slower than float32."""
    if on_cpu():
        flags = Path("/proc/cpuinfo")
        native = flags.exists() and "avx512_bf16" in flags.read_text()
    else:
        capability = str(getattr(jax.local_devices()[0], "compute_capability", ""))
        native = not capability.startswith(("5.", "6.", "7."))  # NVIDIA's cards before Ampere
    return "bfloat16" if native else "float32"


def attention_kernel() -> Literal["cudnn"] | None:
    """JAX has a fused kernel only for NVIDIA's cards from Ampere on. Elsewhere it is left to the compiler."""
    on_cuda = "cuda" in jax.local_devices()[0].client.platform_version.lower()
    return "cudnn" if on_cuda and fastest_precision() == "bfloat16" else None


def local_devices() -> list[jax.Device]:
    return jax.local_devices()


def device_bytes() -> int | None:
    """What one accelerator can hold. CPU devices share the host's memory, and report none."""
    return (local_devices()[0].memory_stats() or {}).get("bytes_limit")


def tokens_per_prediction_batch() -> int:
    return 768 if on_cpu() else 16384


def gains_from_threads(devices: int) -> bool:
    """A CPU runs one thread's calls in turn, and idles between their kernels. Several devices need that order.

    JAX's debugging settings hold only in the thread that made them.
    """
    debugging = jax.config.values["jax_disable_jit"] or jax.config.values["jax_debug_nans"]
    return on_cpu() and devices == 1 and not debugging


def texts_written_at_once() -> int:
    """Each step of decoding reads every weight, however few the texts."""
    return 64 if on_cpu() else 512


def decoding_bytes() -> int:
    """The most that one device's cache of keys and values should take."""
    return (device_bytes() or 2**33) // 8


def shapes_per_doubling() -> int:
    """A CPU pays for padding more than for compiling another shape. An accelerator is the reverse."""
    return 8 if on_cpu() else 1
