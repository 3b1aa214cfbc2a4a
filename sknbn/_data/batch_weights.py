"""Sample weights across the batches of `partial_fit`.

Weights that sum to at most 1 are fractions of the rows, not counts. Whether they do
depends on all the batches together, so their running total is kept while it is that
small.
"""

from typing import TypeAlias

import numpy as np

from .._model.types import Floats
from .tables import compute_weight_scale

#: The sum of the weights, and the number that are positive.
WeightTotals: TypeAlias = tuple[float, int]


def sum_fractional_weights(
    weights: Floats, previous: WeightTotals = (0.0, 0)
) -> WeightTotals | None:
    """Return the totals, or None once they are too large for fractions."""
    total = previous[0] + float(weights.sum())
    n_rows = previous[1] + int(np.count_nonzero(weights))
    return (total, n_rows) if compute_weight_scale(total, 2) != 1 else None


def accumulate_weights(
    previous: WeightTotals | None, weights: Floats
) -> tuple[WeightTotals | None, float, float]:
    """Return the new totals, and factors for the earlier counts and for this batch's.

    Each was scaled by its own total. The factors put both on the scale of one `fit`.
    """
    batch_scale = compute_weight_scale(weights.sum(), int(np.count_nonzero(weights)))
    if previous is None:
        return None, 1.0, 1 / batch_scale
    totals = sum_fractional_weights(weights, previous)
    if totals is None and batch_scale != 1:
        raise ValueError(
            f"sample_weight sums to {weights.sum():.3g} in this batch and to "
            f"{previous[0]:.3g} in the earlier ones, so it is neither counts of rows "
            "nor fractions of all the rows. Scale the weights of all batches together, "
            "to a mean of 1."
        )
    scale = 1.0 if totals is None else compute_weight_scale(*totals)
    return totals, scale / compute_weight_scale(*previous), scale / batch_scale
