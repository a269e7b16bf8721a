"""Running `doctor`'s checks, comparing their results with float32 on the CPU, and printing the report."""

import platform
import time
from collections import Counter
from collections.abc import Callable
from functools import cache, partial
from importlib.metadata import distributions

import jax
import numpy as np

from jaxprompt import __version__
from jaxprompt.doctor import checks
from jaxprompt.doctor.checks import Setup, Work
from jaxprompt.engine import hardware
from jaxprompt.engine.placement import Placement

Check = Callable[[Setup], Work]

_LIBRARIES = ("jax", "libtpu", "flax", "optax", "numpy", "transformers", "tokenizers")
# The largest relative errors that rounding explains. A wrong kernel gives an error near 1.
_TOLERANCES = {"float32": 0.002, "bfloat16": 0.1, "int8": 0.15}
_COPIES_ON_AN_ACCELERATOR = 64


def examine() -> bool:
    """Print the devices, the versions and a line for each check. Return whether every check passed."""
    print(*_machine(), "", f"{'Check':<28}{'Result':<8}{'Error':>8}{'Limit':>8}  Speed", sep="\n", flush=True)
    failed, reference = [], cache(_on_the_cpu)
    for name, (check, setup) in plan().items():
        limit = _TOLERANCES["bfloat16" if setup.fused else setup.precision]
        try:
            error, speed = _measure(check(setup), reference(check))
        except Exception as failure:  # one broken kernel must not hide the other results
            error, speed = np.nan, f"{type(failure).__name__}: {failure}"
        if not error <= limit:
            failed.append(name)
        print(f"{name:<28}{'FAILED' if name in failed else 'ok':<8}{error:>8.0e}{limit:>8.0e}  {speed}", flush=True)
    if failed:
        print(f"\nThese checks failed: {'; '.join(failed)}. Please include all of this output in a bug report.")
    else:
        print("\nEvery check agrees with float32 on the CPU. The speeds are for a model with two layers.")
    return not failed


def plan() -> dict[str, tuple[Check, Setup]]:
    """Return the checks that apply to this machine, by name."""
    devices, precision = tuple(device.id for device in hardware.local_devices()), hardware.fastest_precision()
    copies = 1 if hardware.on_cpu() else _COPIES_ON_AN_ACCELERATOR
    one, every = Setup(Placement(), copies=copies), Setup(Placement(devices), copies=copies)
    found: dict[str, tuple[Check, Setup]] = {
        "Prediction, float32": (checks.prediction, every),
        "Prediction, bfloat16": (checks.prediction, every._replace(precision="bfloat16")),
        "Prediction, int8": (checks.prediction, every._replace(precision="int8")),
        "Fused attention": (checks.long_prediction, one._replace(precision=precision, fused=True)),
        "Training, float32": (checks.training, every),
        "Training, bfloat16": (checks.training, every._replace(precision="bfloat16")),
        "Batched trials": (partial(checks.training, trials=2), one._replace(precision=precision, together=True)),
        "Decoding": (checks.decoding, every),
        "Nearest neighbours": (checks.neighbours, every),
    }
    if len(devices) > 1:
        found["Sharded training"] = checks.training, Setup(Placement(devices, sharded=True), precision)
    return found


def _on_the_cpu(check: Check) -> np.ndarray:
    with jax.default_device(jax.local_devices(backend="cpu")[0]):
        return check(Setup(Placement())).run()


def _measure(work: Work, expected: np.ndarray) -> tuple[float, str]:
    """Return the work's relative error, and its speed on a second run, when nothing is left to compile."""
    found = work.run()
    began = time.perf_counter()
    work.run()
    speed = work.amount / (time.perf_counter() - began)
    return float(np.sqrt(np.mean((found - expected) ** 2) / np.mean(expected**2))), f"{speed:,.0f} {work.unit} a second"


def _machine() -> list[str]:
    versions = sorted({f"{lib.name} {lib.version}" for lib in distributions() if _is_relevant(lib.name)})
    kinds = Counter(device.device_kind for device in hardware.local_devices())
    memory = f", with {size / 2**30:.0f} GiB usable on each" if (size := hardware.device_bytes()) else ""
    return [
        f"jaxprompt {__version__}, Python {platform.python_version()}, {platform.system()} on {platform.machine()}",
        f"Libraries: {', '.join(versions)}",
        f"Devices: {', '.join(f'{count} x {kind}' for kind, count in kinds.items())}{memory}",
        f"Default precision: {hardware.fastest_precision()}",
    ]


def _is_relevant(library: str) -> bool:
    return library in _LIBRARIES or library.replace("_", "-").startswith(("jaxlib", "jax-cuda", "nvidia-cudnn"))
