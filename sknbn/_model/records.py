"""Weighted rows of codes: the training data as the learning algorithms see it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, Self, TypeVar

import numpy as np

from .types import MISSING, Codes, Floats, Integers, Mask

#: Maps rows to additive statistics: those of a union are the sum of those of its parts.
StatisticFunction = Callable[["Records"], list[Floats]]


class Rows(Protocol):
    """Training rows, in memory or on a cluster."""

    @property
    def sizes(self) -> tuple[int, ...]:
        """Each variable's number of states."""

    def sum_statistics(self, function: StatisticFunction, /) -> list[Floats]:
        """Return the statistics of all rows."""

    def split_complete_rows(
        self, function: StatisticFunction, /
    ) -> tuple[list[Floats], Self | None]:
        """Return the statistics of the complete rows, and any incomplete rows."""

    def resample(self, fraction: float, /) -> Codes:
        """Return unweighted rows that represent this fraction of the total weight."""


@dataclass(frozen=True)
class Records:
    """Encoded training rows, each with a positive weight and an observed value."""

    sizes: tuple[int, ...]
    codes: Codes
    weights: Floats
    #: The values of each continuous variable; NaN where missing or only binned.
    numbers: Mapping[int, Floats] = field(default_factory=dict, kw_only=True)
    #: The variables whose order a structure score should use.
    ordered: frozenset[int] = field(default=frozenset(), kw_only=True)

    def sum_statistics(self, function: StatisticFunction) -> list[Floats]:
        """Return the statistics of all rows."""
        return function(self)

    def split_complete_rows(
        self, function: StatisticFunction
    ) -> tuple[list[Floats], Self | None]:
        """Return the statistics of the complete rows, and any others, deduplicated."""
        is_complete = self.find_complete_rows()
        statistics = function(self.filter_rows(is_complete))
        if is_complete.all():
            return statistics, None
        return statistics, self.filter_rows(~is_complete).merge_duplicates()

    def resample(self, fraction: float) -> Codes:
        """Return a systematic sample of this fraction of the total weight."""
        ends = (self.weights.cumsum() * fraction + 0.5).astype(int)
        indices = np.arange(len(ends)).repeat(np.diff(ends, prepend=0))
        return self.codes.take(indices, axis=1)

    def find_complete_rows(self) -> Mask:
        """Return which rows have no missing value."""
        return self.codes.min(0) != MISSING

    def drop_empty_rows(self) -> Self:
        """Remove the rows in which nothing is observed."""
        return self.filter_rows(self.codes.max(0) != MISSING)

    def filter_rows(self, mask: Mask) -> Self:
        """Return the rows for which `mask` is true."""
        if mask.all():
            return self
        codes = self.codes.compress(mask, axis=1)
        numbers = {v: values[mask] for v, values in self.numbers.items()}
        return replace(self, codes=codes, weights=self.weights[mask], numbers=numbers)

    def merge_duplicates(self) -> Self:
        """Merge rows with equal codes, in sorted order and without `numbers`."""
        first, groups = group_rows(self.codes)
        codes = self.codes.take(first, axis=1)
        weights = np.bincount(groups, self.weights).astype(np.float64)
        return replace(self, codes=codes, weights=weights, numbers={})


def group_rows(codes: np.ndarray[Any, Any]) -> tuple[Integers, Integers]:
    """Return the index of one row of each group of equal rows, and each row's group."""
    rows = np.ascontiguousarray(codes.T)
    # As opaque bytes, rows sort many times faster than with unique(axis=0).
    keys = rows.view(f"V{rows.shape[1] * rows.itemsize}").ravel()
    return np.unique(keys, return_index=True, return_inverse=True)[1:]


AnyRecords = TypeVar("AnyRecords", bound=Records)
