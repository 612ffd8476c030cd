"""Repeats a measurement, since the machine's speed wavers."""

import time
from collections.abc import Callable, Mapping
from statistics import median

TURN_SECONDS = 0.2


def typical(run: Callable[[], float], seconds: float = 0.7) -> float:
    """The median of as many runs as fit the time, and at least one."""
    results: list[float] = []
    began = time.perf_counter()
    while not results or time.perf_counter() - began < seconds:
        results.append(run())
    return median(results)


def in_turns(contestants: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, float]:
    """Each one's median. They take turns, so that a slow spell falls on all alike."""
    results = [{name: run() for name, run in contestants.items()} for _ in range(rounds)]
    return {name: median(result[name] for result in results) for name in contestants}
