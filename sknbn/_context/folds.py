"""Cross-validation folds for weighted rows in which duplicates have been merged.

Duplicates are either copies of one record, as in a bootstrap sample, or independent
records that happen to be equal. Copies must count once and stay in one fold, or they
would leak into validation. Independent records are spread over the folds.
"""

from typing import NamedTuple, Self

import numpy as np
from scipy.special import log_softmax

from .._model.types import Floats, Integers

N_FOLDS = 5
# A column with at most this many distinct values is treated as categorical.
MAX_CATEGORIES = 20
# A bootstrap sample almost never has more copies of a record.
MAX_COPIES = 9
# If dividing a small table of counts by their common factor leaves at most this many
# records, the counts are taken to be round numbers, not copies.
MAX_ROUNDED_RECORDS = 100


class Folds(NamedTuple):
    """The regression targets of one variable, split for cross-validation.

    An extra last fold holds nothing out, so fitting it gives the final model.
    """

    #: The network's logits, shaped (states, rows).
    offsets: Floats
    labels: Integers
    #: The weight that each fold holds out, shaped (rows, folds + 1).
    validation_weights: Floats

    @classmethod
    def split_rows(
        cls,
        offsets: Floats,
        labels: Integers,
        weights: Floats,
        n_records: Integers,
        seed: int,
    ) -> Self:
        """Assign each row's `n_records` independent records to folds.

        The first is stratified by label, and the others are assigned at random.
        """
        rng = np.random.default_rng(seed)
        ranks = np.lexsort((rng.random(len(labels)), labels)).argsort()
        counts = rng.multinomial(n_records - 1, np.full(N_FOLDS, 1 / N_FOLDS))
        counts[np.arange(len(labels)), ranks % N_FOLDS] += 1
        # The total weight, which is the sample size, is at most the number of records.
        record_weights = weights / n_records * min(n_records.sum() / weights.sum(), 1)
        fold_weights = record_weights[:, None] * counts
        return cls(offsets, labels, np.pad(fold_weights, [(0, 0), (0, 1)]))

    @property
    def training_weights(self) -> Floats:
        """The weight that each fold is fitted to, shaped (rows, folds + 1)."""
        return self.validation_weights.sum(1, keepdims=True) - self.validation_weights

    def compute_out_of_fold_logits(self, logits: Floats) -> Floats:
        """Average (states, rows, folds) `logits` over the folds that hold a row out."""
        weights = self.validation_weights
        return (logits * weights).sum(2) / weights.sum(1)

    def compute_gain(self, logits: Floats) -> float:
        """Return the held-out log-likelihood gained by adding `logits` to `offsets`."""
        offsets = self.offsets[..., None]
        gains = log_softmax(offsets + logits, axis=0) - log_softmax(offsets, axis=0)
        label_gains = gains[self.labels, np.arange(len(self.labels))]
        return np.vdot(label_gains, self.validation_weights)


def count_independent_records(
    values: Integers, counts: Integers, n_duplicates: Integers, is_continuous: bool
) -> Integers:
    """Estimate the number of independent records in each merged row.

    Row i has the context value `values[i]`. It was merged from `n_duplicates[i]` input
    rows, whose weights represent `counts[i]` records. The result is that count where
    duplicates are plausible by chance, and 1 elsewhere.
    """
    # If every record was copied equally often, the counts have a common factor.
    reduced = counts // np.gcd.reduce(counts)
    if len(counts) > MAX_CATEGORIES or reduced.sum() > MAX_ROUNDED_RECORDS:
        counts = reduced
    _, inverse, n_rows = np.unique(values, return_inverse=True, return_counts=True)
    # Most texts may be boilerplate, but most values of a continuous column are rare, so
    # there the median measures how often rows were copied.
    is_frequent = n_duplicates > MAX_COPIES * (
        np.median(n_duplicates) if is_continuous else 1
    )
    by_chance = is_frequent | (n_rows[inverse] > 1) | (len(n_rows) <= MAX_CATEGORIES)
    return np.where(by_chance, counts, 1)
