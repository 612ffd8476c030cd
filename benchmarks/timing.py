"""Repeats a measurement, since the machine's speed wavers."""

import time
from collections.abc import Callable
from statistics import median


def typical(run: Callable[[], float], seconds: float = 0.7) -> float:
    """The median of as many runs as fit the time, and at least one."""
    results: list[float] = []
    began = time.perf_counter()
    while not results or time.perf_counter() - began < seconds:
        results.append(run())
    return median(results)
