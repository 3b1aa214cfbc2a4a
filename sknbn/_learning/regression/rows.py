"""The training rows of a regression: duplicates, outliers and dependence."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from ..._distributions.regression import CONTINUOUS
from ..._model.types import Floats, Integers, Mask

#: With fewer distinct rows, a regression is linear and has no outliers.
MIN_FLEXIBLE_ROWS = 20
# A gross outlier is this many times farther out than all but `TAIL_FRACTION` of rows.
OUTLIER_FACTOR = 8
TAIL_FRACTION = 0.01
# A row with a larger weight stands for records that are equal by chance, not copies.
MAX_COPIES = 9


class Rows(NamedTuple):
    """Distinct rows with positive weights, in a pseudorandom order."""

    #: Shaped (parents + 1, rows).
    family: Floats
    weights: Floats
    #: Rows with the same index are dependent, and stay in one fold.
    groups: Integers

    @classmethod
    def merge_duplicates(
        cls, family: Sequence[Floats], weights: Floats, groups: Integers | None = None
    ) -> Self:
        """Return rows that do not depend on the order or repetition of the input."""
        values = np.array(family, float)[:, weights > 0]
        keys = values if groups is None else np.vstack([values, groups[weights > 0]])
        _, first, inverse = np.unique(
            _hash_columns(keys), return_index=True, return_inverse=True
        )
        # The ranks of the values, unlike their hashes, do not depend on the units.
        order = np.lexsort(keys[:, first])
        order = order[np.random.default_rng(0).permutation(len(order))]
        totals = np.bincount(inverse, weights[weights > 0])[order].astype(float)
        indices = np.arange(len(order)) if groups is None else keys[-1, first[order]]
        indices = np.unique(indices, return_inverse=True)[1]
        return cls(np.ascontiguousarray(values[:, first[order]]), totals, indices)

    @property
    def parents(self) -> list[Floats]:
        """The values of each parent."""
        return list(self.family[:-1])

    @property
    def child(self) -> Floats:
        """The values of the child."""
        return self.family[-1]

    @property
    def n_rows(self) -> int:
        """The number of distinct rows."""
        return len(self.weights)

    def select(self, index: Mask | slice) -> Self:
        """Return a subset of the rows."""
        family = np.ascontiguousarray(self.family[:, index])
        return type(self)(family, self.weights[index], self.groups[index])

    def drop_outliers(self, sizes: Sequence[int]) -> Self:
        """Drop the rows in which a continuous variable has a gross outlier."""
        is_outlier = np.zeros(self.n_rows, bool)
        for values, size in zip(self.family, sizes, strict=True):
            if size == CONTINUOUS:
                is_outlier |= find_outliers(values)
        return self if is_outlier.all() else self.select(~is_outlier)

    def estimate_design_effect(self, features: Floats, targets: Floats) -> float:
        """Return the factor by which groups and copies overstate the sample size.

        It is the ratio of the cluster-robust variance of the scores of a linear
        regression to their variance under independence (Kish, 1965).
        """
        if self.groups.max() + 1 == self.n_rows and self.weights.max() <= 1:
            return 1.0
        scores = compute_residuals(features, targets, self.weights)
        _, inverse, counts = np.unique(
            _hash_columns(self.family[:-1]), return_inverse=True, return_counts=True
        )
        by_chance = (counts[inverse] > 1) | (self.weights > MAX_COPIES)
        by_chance &= np.bincount(self.groups)[self.groups] == 1
        multipliers = np.where(by_chance, np.sqrt(self.weights), self.weights)
        centered = features - np.average(features, 1, self.weights)[:, None]
        centered[0] = 1
        ratios = [
            (np.bincount(self.groups, multipliers * terms) ** 2).sum() / variance
            for terms in centered * scores
            if (variance := self.weights @ terms**2) > 0
        ]
        return max(float(np.mean(ratios or 1)), 1.0)


def find_outliers(values: Floats) -> Mask:
    """Return which values are far outside the range of nearly all distinct values."""
    distinct = np.unique(values)
    if len(distinct) < MIN_FLEXIBLE_ROWS:
        return np.zeros(len(values), bool)
    n_tail = int(TAIL_FRACTION * len(distinct)) + 1
    lower, upper = distinct[n_tail], distinct[-1 - n_tail]
    return abs(values - (lower + upper) / 2) > OUTLIER_FACTOR * (upper - lower)


def compute_residuals(features: Floats, targets: Floats, weights: Floats) -> Floats:
    """Return the residuals of weighted least squares with a negligible ridge."""
    weighted = features * (weights / weights.mean())
    gram = weighted @ features.T + np.eye(len(features)) * TAIL_FRACTION**2
    return targets - np.linalg.solve(gram, weighted @ targets.T).T @ features


def compute_center_and_scale(values: Floats, weights: Floats) -> tuple[float, float]:
    """Return the mean and a positive standard deviation, without overflow."""
    center = values[0] + np.average(values - values[0], weights=weights)
    if not (extent := abs(values - center).max()):
        return float(center), float(abs(center)) or 1.0
    variance = np.average(((values - center) / extent) ** 2, weights=weights)
    return float(center), float(extent * np.sqrt(variance))


def _hash_columns(values: Floats) -> Integers:
    """Return a 64-bit hash of each column, with the multiplier of SplitMix64."""
    hashes = np.zeros(values.shape[1], np.uint64)
    for row in values:
        hashes ^= (row + 0.0).view(np.uint64)
        for _ in range(2):
            hashes ^= hashes >> np.uint64(32)
            hashes *= np.uint64(0xBF58476D1CE4E5B9)
    return hashes.view(np.int64)
