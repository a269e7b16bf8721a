"""Compilation settings and caches for the engine. They leave no lasting change in the user's JAX configuration."""

import ctypes
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax
from jax.experimental.compilation_cache import compilation_cache

from jaxprompt.cache import cache_folder

_releasable: list[Any] = []
_lock = threading.Lock()
_active = 0
_replaced: dict[str, Any] = {}


def releasable[Jitted: Callable[..., Any]](function: Jitted) -> Jitted:
    """Register a jitted function, so that `release_memory` may clear its compilation cache."""
    _releasable.append(function)
    return function


def release_memory() -> None:
    """Give back the memory that earlier fits left behind, so that a long series of fits does not crash.

    On a CPU each compiled program holds hundreds of memory mappings, so the programs are cleared when the process has
    used half of Linux's limit. glibc also keeps gigabytes of freed weights until it is asked to trim its heaps.
    """
    if _is_crowded():
        for function in _releasable:
            function.clear_cache()
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def _is_crowded() -> bool:
    maps, limit = Path("/proc/self/maps"), Path("/proc/sys/vm/max_map_count")
    return maps.exists() and limit.exists() and maps.read_bytes().count(b"\n") > int(limit.read_text()) // 2


@contextmanager
def engine_settings() -> Iterator[None]:
    """Apply the JAX settings that the engine compiles with, and restore the old ones when the last thread exits."""
    global _active, _replaced
    with _lock:
        if not _active:
            _replaced = _update(_wanted_settings())
        _active += 1
    try:
        yield
    finally:
        with _lock:
            _active -= 1
            if not _active:
                _update(_replaced)


def _wanted_settings() -> dict[str, Any]:
    if jax.process_count() > 1:
        # A program records the Python stack that traced it, and hosts whose programs differ deadlock.
        # Hosts also deadlock if only one finds a program in its persistent cache, so that cache is not turned on.
        return {"jax_traceback_in_locations_limit": 0}
    if jax.config.values["jax_compilation_cache_dir"] is not None:
        return {}
    return {"jax_compilation_cache_dir": str(cache_folder()), "jax_persistent_cache_min_compile_time_secs": 0.3}


def _update(settings: dict[str, Any]) -> dict[str, Any]:
    """Apply the JAX settings, and return the values that they replaced."""
    earlier = {name: getattr(jax.config, name) for name in settings}
    for name, value in settings.items():
        jax.config.update(name, value)
    if "jax_compilation_cache_dir" in settings:
        compilation_cache.reset_cache()
    return earlier
