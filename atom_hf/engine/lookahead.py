"""Whether a lone sequence's pass asks for its weights ahead of use, which only a trial can tell.

A Zen 5's own prefetcher does not run far enough ahead. On a Zen 4, asking costs up to a quarter of
the speed. No result depends on it.
"""

from statistics import median

DISTANCES = (0, 4096)  # bytes
TURN, PASSES = 8, 96  # the caches take a few passes to settle after each change


class Lookahead:
    def __init__(self) -> None:
        self.distance, self.on_trial = DISTANCES[0], True
        self._seconds: dict[int, list[float]] = {distance: [] for distance in DISTANCES}

    def record(self, distance: int, seconds: float) -> None:
        self._seconds[distance].append(seconds)
        passes = sum(map(len, self._seconds.values()))
        if passes < PASSES:
            self.distance = DISTANCES[passes // TURN % len(DISTANCES)]
        else:
            self.distance = min(DISTANCES, key=lambda one: median(self._seconds[one] or [0]))
            self.on_trial = False
