"""95% confidence intervals."""

import math

import numpy as np

RESAMPLES = 2000
Z = 1.959964


def ratio_interval(numerators: np.ndarray, denominators: np.ndarray) -> list[float] | None:
    """Of sum(numerators) / sum(denominators), by a seeded bootstrap. None for a single item."""
    if (count := len(numerators)) < 2:
        return None
    draws = np.random.default_rng(0)
    resamples = (draws.integers(count, size=count) for _ in range(RESAMPLES))
    ratios = [numerators[chosen].sum() / max(1, denominators[chosen].sum()) for chosen in resamples]
    return [float(bound) for bound in np.quantile(ratios, [0.025, 0.975])]


def share_interval(successes: int, count: int) -> list[float]:
    """Wilson's, which unlike a bootstrap does not shrink to a point at 0% or 100%."""
    centre = successes + Z**2 / 2
    spread = Z * math.sqrt(successes * (count - successes) / count + Z**2 / 4)
    return [min(1, max(0, (centre + sign * spread) / (count + Z**2))) for sign in (-1, 1)]
