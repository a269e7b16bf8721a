"""Timing that both sides of the benchmark share."""

import time
from collections.abc import Callable


def best_time(action: Callable[[], object], patience: float = 20.0, least: int = 1) -> float:
    """The quickest of up to four runs. Slow work, whose warm-up is lost in its length, runs fewer times."""
    times: list[float] = []
    while len(times) < least or (len(times) < 4 and sum(times) < patience):
        began = time.perf_counter()
        action()
        times.append(time.perf_counter() - began)
    return min(times)
