"""Credible intervals from posterior draws."""

import numpy as np

from .types import Floats

#: A bound within this fraction of the interval's width of a limit is set to that limit.
BOUNDARY_TOLERANCE = 0.01


def compute_credible_bounds(
    draws: Floats, estimates: Floats, coverage: float, minimum: float
) -> Floats:
    """Return lower and upper bounds, for a quantity in [`minimum`, 1].

    The interval is equal-tailed, but is widened to contain its estimate. If the draws
    concentrate at a limit of the range, it is extended to that limit, since a state
    that was never observed may have probability zero (Brown, Cai and DasGupta, 2001).
    `draws` is sorted in place along its last axis.
    """
    draws.sort()
    # A new draw is below the kth order statistic of n with probability k / (n + 1).
    n = draws.shape[-1]
    index, fraction = divmod(max((n + 1) * (1 - coverage) / 2 - 1, 0), 1)
    k, weights = int(index), [1 - fraction, fraction]
    lower = np.minimum(draws[..., [k, min(k + 1, n - 1)]] @ weights, estimates)
    upper = np.maximum(draws[..., [~k, max(~k - 1, -n)]] @ weights, estimates)
    tolerance = BOUNDARY_TOLERANCE * (upper - lower)
    lower[lower < minimum + tolerance], upper[upper > 1 - tolerance] = minimum, 1
    return np.stack([lower, upper])
