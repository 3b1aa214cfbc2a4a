"""Cross-validation folds of weighted rows."""

import math
from dataclasses import dataclass, replace
from typing import Any, Generic, Self

import numpy as np
import torch

from .._model.records import AnyRecords, group_rows
from .._model.types import MISSING, Floats
from .._neural.batches import RowSampler, RowSource, count_repeats

MAX_FOLDS = 5
# This many held-out values suffice to estimate the ensemble weights.
MIN_HELD_OUT_VALUES = 25_000
MIN_FOLD_FRACTION = 0.04
# Larger data are subsampled, since training would not visit more rows.
MAX_ROWS = 2**17


@dataclass(frozen=True)
class Folds(Generic[AnyRecords]):
    """Distinct rows, and how much of each row's weight each fold holds out.

    Small data get `MAX_FOLDS`-fold cross-validation. Large data get only as many folds
    as it takes to hold out `MIN_HELD_OUT_VALUES`.
    """

    rows: AnyRecords
    #: Of shape (folds, rows).
    held_out_weights: Floats

    @classmethod
    def from_records(cls, records: AnyRecords, rng: np.random.Generator) -> Self:
        """Assign rows to folds; the repeats of a weighted row are independent."""
        rows = _subsample_rows(_merge_duplicates(records), rng)
        n_values = (rows.codes != MISSING).sum(0) @ rows.weights
        required_fraction = MIN_HELD_OUT_VALUES / n_values
        n_folds = min(math.ceil(required_fraction * MAX_FOLDS), MAX_FOLDS)
        fraction = min(max(required_fraction, MIN_FOLD_FRACTION), 1 / MAX_FOLDS)
        probabilities = [fraction] * n_folds + [max(1 - fraction * n_folds, 0)]
        repeats = count_repeats(rows.weights)
        counts = rng.multinomial(repeats, probabilities).T[:n_folds]
        return cls(rows, rows.weights * (counts / repeats))

    def __len__(self) -> int:
        return len(self.held_out_weights)

    @property
    def train_weights(self) -> Floats:
        """Each fold's training weights; all rows, if the fold holds out every row."""
        weights = self.rows.weights - self.held_out_weights
        return np.where(weights.any(1, keepdims=True), weights, self.rows.weights)

    @property
    def validation_weights(self) -> Floats:
        """Each fold's held-out weights; all rows, if the fold holds out none."""
        weights = self.held_out_weights
        return np.where(weights.any(1, keepdims=True), weights, 1.0)

    def get_train_rows(self, fold: int) -> AnyRecords:
        """Return the training rows of `fold`."""
        weights = self.train_weights[fold]
        return replace(self.rows, weights=weights).filter_rows(weights > 0)


def interleave_folds(
    rows: Any, fold_weights: Floats, generator: torch.Generator
) -> RowSource:
    """Return a source whose row i is sampled by the weights of fold i mod n_folds."""
    samplers = [RowSampler(rows, weights, generator) for weights in fold_weights]
    return lambda n_rows: torch.stack(
        [sampler(n_rows // len(samplers)) for sampler in samplers], dim=2
    ).flatten(1)


def _merge_duplicates(records: AnyRecords) -> AnyRecords:
    """Merge rows with equal codes and numbers, and sort them."""
    groups = group_rows(records.codes)[1]
    for values in records.numbers.values():
        if groups.max() + 1 < len(groups):
            ranks = np.unique(values, return_inverse=True)[1]
            groups = np.unique(groups * len(groups) + ranks, return_inverse=True)[1]
    first = np.unique(groups, return_index=True)[1]
    return replace(
        records,
        codes=records.codes.take(first, axis=1),
        weights=np.bincount(groups, records.weights).astype(np.float64),
        numbers={v: values[first] for v, values in records.numbers.items()},
    )


def _subsample_rows(records: AnyRecords, rng: np.random.Generator) -> AnyRecords:
    """Keep about `MAX_ROWS` rows, by Poisson sampling in proportion to weight."""
    n_rows = len(records.weights)
    if n_rows <= MAX_ROWS:
        return records
    inclusion = (MAX_ROWS * records.weights / records.weights.sum()).clip(max=1)
    weights = records.weights * (MAX_ROWS / n_rows) / inclusion
    return replace(records, weights=weights).filter_rows(rng.random(n_rows) < inclusion)
