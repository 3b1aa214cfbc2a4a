"""Predictions of a model with continuous variables. Observed values are kept."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from .._base import MAX_BATCH_ELEMENTS
from .._inference.base import Inference
from .._model.binning import BinnedVariable, clip_to_range
from .._model.evidence import Evidence, make_batch_slices
from .._model.types import Floats

Variables = Mapping[int, BinnedVariable]


def compute_posterior_means(
    inference: Inference, evidence: Evidence, variables: Variables
) -> dict[int, Floats]:
    """Return each variable's observed value, or else its posterior mean, by row."""
    return _fill_unobserved(inference.compute_means, (), inference, evidence, variables)


def compute_posterior_quantiles(
    inference: Inference, evidence: Evidence, variables: Variables, levels: Floats
) -> dict[int, Floats]:
    """Return each variable's observed value or quantiles, shaped (levels, rows)."""

    def compute_quantiles(rows: Evidence, targets: Variables) -> Floats:
        return inference.compute_quantiles(rows, targets, levels)

    return _fill_unobserved(
        compute_quantiles, levels.shape, inference, evidence, variables
    )


def read_quantile_levels(quantiles: Any) -> Floats:
    """Validate the parameter `quantiles`, and return it as a 1-D array."""
    try:
        levels = np.array(quantiles, np.float64, ndmin=1)
    except (TypeError, ValueError):
        levels = np.empty(0)
    if levels.ndim > 1 or not levels.size or not ((levels > 0) & (levels < 1)).all():
        raise ValueError(
            "quantiles must be one or more numbers strictly between 0 and 1, such as "
            f"(0.05, 0.5, 0.95); got {quantiles!r}."
        )
    return levels


def _fill_unobserved(
    compute_statistics: Callable[[Evidence, Variables], Floats],
    shape: tuple[int, ...],
    inference: Inference,
    evidence: Evidence,
    variables: Variables,
) -> dict[int, Floats]:
    """Return arrays shaped (*shape, rows): observed values, or else the statistics."""
    all_missing = np.full(len(evidence), np.nan)
    observed = {v: evidence.numbers.get(v, all_missing) for v in variables}
    values = {v: np.tile(numbers, (*shape, 1)) for v, numbers in observed.items()}
    targets = {v: x for v, x in variables.items() if np.isnan(observed[v]).any()}
    if not targets:
        return values
    incomplete_rows = np.flatnonzero(np.isnan([observed[v] for v in targets]).any(0))
    row_size = (sum(inference.sizes) + len(targets)) * max(shape, default=1)
    for batch in make_batch_slices(
        len(incomplete_rows), MAX_BATCH_ELEMENTS // row_size
    ):
        rows = incomplete_rows[batch]
        statistics = compute_statistics(evidence.take(rows), targets)
        for v, result in zip(targets, statistics, strict=True):
            numbers = observed[v][rows]
            values[v][..., rows] = np.where(np.isnan(numbers), result, numbers)
    for v in evidence.ranges.keys() & targets.keys():
        values[v] = clip_to_range(values[v], evidence.ranges[v])
    return values
