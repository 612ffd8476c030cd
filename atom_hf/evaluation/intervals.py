"""95% confidence intervals, and a paired test."""

import math

import numpy as np

RESAMPLES = 2000
FEWEST_ITEMS = 5  # with fewer, a bootstrap's interval is far too narrow
Z = 1.959964
Interval = tuple[float, float]


def ratio_interval(numerators: np.ndarray, denominators: np.ndarray) -> Interval | None:
    """Of sum(numerators) / sum(denominators), by a percentile bootstrap. None for too few items."""
    if (count := len(numerators)) < FEWEST_ITEMS:
        return None
    rng = np.random.default_rng(0)
    resamples = (rng.integers(count, size=count) for _ in range(RESAMPLES))
    ratios = [numerators[chosen].sum() / max(1, denominators[chosen].sum()) for chosen in resamples]
    low, high = np.quantile(ratios, [0.025, 0.975])
    return float(low), float(high)


def share_interval(successes: int, count: int) -> Interval:
    """Wilson's, which unlike a bootstrap does not shrink to a point at 0% or 100%."""
    centre = successes + Z**2 / 2
    spread = Z * math.sqrt(successes * (count - successes) / count + Z**2 / 4)
    return max(0, centre - spread) / (count + Z**2), min(1, (centre + spread) / (count + Z**2))


def sign_test(wins: int, losses: int) -> float:
    """The exact two-sided p-value, if a win and a loss are equally likely."""
    count, term, tail = wins + losses, 1, 0
    for fewer in range(min(wins, losses) + 1):
        tail += term
        term = term * (count - fewer) // (fewer + 1)  # the next binomial coefficient
    return min(1.0, 2 * tail / 2**count)
