r"""Fitting the soft evidence that context columns give about each variable.

The features :math:`\phi` of a context column act as a noisy observation of each
variable (Pearl's virtual evidence), which inference propagates to the others:

.. math:: P(x \mid \phi) \propto P(x) \prod_v \exp(w_{v, x_v} \cdot \phi + b_{v, x_v})

Each exponent is a term. In topological order, the factor
:math:`P(x_v \mid x_{<v}, \phi)` of the chain rule involves only the terms of :math:`v`
and of later variables, so one pass in reverse order fits them all. Each is a softmax
regression whose offset is the network's log posterior. A term is kept only if it
improves the cross-validated log-likelihood.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from .._inference.base import Inference
from .._model.evidence import Evidence
from .._model.records import group_rows
from .._model.types import MISSING, Codes, Floats, Integers, Mask
from .covariance import TermCovariance
from .features import Basis
from .folds import Folds, count_independent_records
from .regression import DesignMatrix
from .terms import RidgeSelector, Term

# The held-out nats that a term must gain, before correcting for multiple comparisons.
MIN_GAIN = 4.0
# Its exponential is positive in float64, so context never makes evidence impossible.
MIN_LOGIT = -300.0
# Caps a row's number of records, so that their sum fits in an integer.
MAX_RECORDS = 1e9


class ColumnFeatures(NamedTuple):
    """The transformed training values of a context column."""

    basis: Basis
    matrix: Any
    #: Each training row's row in `matrix`, or `MISSING`. Equal values have one index.
    row_indices: Integers


class TermFit(NamedTuple):
    """A term, and its logits on the training rows: (states, rows), 0 where missing."""

    term: Term
    logits: Floats
    out_of_fold_logits: Floats
    #: The intercept of the null model: what the column says by not being missing.
    presence: Floats
    #: Each row's weight in the regression.
    weights: Floats


@dataclass(frozen=True)
class TermLearner:
    """Fits terms to the distinct training rows, given the network's `inference`."""

    inference: Inference
    topological_order: Sequence[int]
    codes: Codes
    weights: Floats
    #: For each row: the records that it represents, and the input rows merged into it.
    counts: Integers
    n_duplicates: Integers

    def fit_column(self, column: ColumnFeatures, seed: int) -> dict[int, TermFit]:
        """Fit one column's terms, ignoring other columns, which a query may lack."""
        blocks = column.basis.make_blocks(column.matrix)
        is_present = column.row_indices != MISSING
        design, fits = DesignMatrix(blocks), dict[int, TermFit]()
        # Bonferroni's correction for the number of variables.
        min_gain = MIN_GAIN + np.log(len(self.codes))
        for v in reversed(self.topological_order):
            later_logits = {u: fit.logits for u, fit in fits.items()}
            rows, offsets = self._compute_offsets(v, later_logits, is_present)
            if len(offsets) == 1 or not len(rows):
                continue
            indices, labels = column.row_indices[rows], self.codes[v, rows]
            n_records = count_independent_records(
                indices,
                self.counts[rows],
                self.n_duplicates[rows],
                column.basis.is_continuous,
            )
            folds = Folds.split_rows(
                offsets, labels, self.weights[rows], n_records, seed
            )
            null, best = RidgeSelector(design, indices, folds).fit()
            if best.gain > min_gain:
                term = Term(*design.extract_coefficients(best))
                logits = term.compute_logits(blocks)[:, column.row_indices] * is_present
                out_of_fold, weights = np.zeros_like(logits), np.zeros(len(is_present))
                out_of_fold[:, rows] = folds.compute_out_of_fold_logits(best.logits)
                weights[rows] = folds.training_weights[:, -1]
                _, presence = design.extract_coefficients(null)
                fits[v] = TermFit(term, logits, out_of_fold, presence, weights)
        return fits

    def fit_covariances(
        self, columns: Sequence[Mapping[int, TermFit]]
    ) -> dict[int, TermCovariance]:
        """Fit a covariance for each variable that has terms from several columns."""
        covariances, later_logits = {}, dict[int, Floats]()
        for v in reversed(self.topological_order):
            if not (fits := [column[v] for column in columns if v in column]):
                continue
            if len(fits) > 1:
                weights = np.max([fit.weights for fit in fits], axis=0)
                rows, offsets = self._compute_offsets(v, later_logits, weights > 0)
                covariances[v] = TermCovariance.fit(
                    logits=np.array([fit.out_of_fold_logits[:, rows] for fit in fits]),
                    presence=np.array([fit.presence for fit in fits]),
                    offsets=offsets,
                    labels=self.codes[v, rows],
                    weights=weights[rows],
                )
            logits = np.array([fit.logits for fit in fits])
            later_logits[v] = combine_terms(logits, covariances.get(v))
        return covariances

    def _compute_offsets(
        self, v: int, later_logits: Mapping[int, Floats], row_mask: Mask
    ) -> tuple[Integers, Floats]:
        """Return the usable rows of `row_mask`, and the log posterior of `v` in them.

        The evidence is the values of earlier variables and the terms of later ones. A
        row is usable if its value of `v` is observed and has a positive probability.
        """
        rows = np.flatnonzero(row_mask & (self.codes[v] != MISSING))
        codes, order = self.codes.take(rows, axis=1), self.topological_order
        codes[list(order[order.index(v) :])] = MISSING
        likelihoods = {
            u: to_likelihoods(logits[:, rows]) for u, logits in later_logits.items()
        }
        marginals = self.inference.compute_marginals(Evidence(codes, likelihoods), [v])
        possible = marginals[self.codes[v, rows], np.arange(len(rows))] > 0
        return rows[possible], np.log(marginals[:, possible] + np.exp(MIN_LOGIT))


def fit_terms(
    inference: Inference,
    topological_order: Sequence[int],
    codes: Codes,
    weights: Floats,
    columns: Sequence[ColumnFeatures],
    seed: int,
) -> tuple[list[dict[int, Term]], dict[int, TermCovariance]]:
    """Return each column's terms, and the terms' covariances, by variable."""
    first, groups = group_rows(np.vstack([codes, *(c.row_indices for c in columns)]))
    # The distinct rows keep their input order.
    rows, inverse = np.sort(first), first.argsort().argsort()[groups]
    # An integer weight is a number of records; any other weight is one record.
    counts = np.where(weights % 1, 1, weights.clip(max=MAX_RECORDS))
    learner = TermLearner(
        inference,
        topological_order,
        codes[:, rows],
        weights=np.bincount(inverse, weights).astype(float),
        counts=np.bincount(inverse, counts).astype(int),
        n_duplicates=np.bincount(inverse),
    )
    fits = [
        learner.fit_column(column._replace(row_indices=column.row_indices[rows]), seed)
        for column in columns
    ]
    terms = [{v: fit.term for v, fit in column.items()} for column in fits]
    return terms, learner.fit_covariances(fits)


def combine_terms(logits: Floats, covariance: TermCovariance | None) -> Floats:
    """Combine a variable's logits, shaped (terms, states, rows) and 0 where missing."""
    return covariance.combine_logits(logits) if covariance else logits.sum(0)


def to_likelihoods(logits: Floats) -> Floats:
    """Convert logits shaped (states, rows) to positive likelihoods of at most 1."""
    return np.exp(np.maximum(logits - logits.max(0), MIN_LOGIT))
