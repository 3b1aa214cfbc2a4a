"""G² (likelihood-ratio) tests of conditional independence.

A stratum is one configuration of the conditioning variables.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import chdtrc, xlogy

from .._learning.proportional_fitting import compute_log_marginals
from .._learning.sparse_counts import SparseCountBatch
from .._model.configurations import normalize_rows
from .._model.types import Floats
from .constraints import Parents
from .contingency import ContingencyCounter

# Expected counts are clipped to this in Williams's correction, which diverges as they
# fall to 0. Otherwise one rare state in each variable would mask any dependence.
MIN_EXPECTED_COUNT = 0.25
# With fewer rows per degree of freedom, G² has low power and a Bayes factor is added.
MIN_ROWS_PER_DOF = 10


class G2Results(NamedTuple):
    """The tests of one variable against several others, with one element for each."""

    g2: Floats
    #: Degrees of freedom, excluding the states that do not occur in a stratum.
    dof: Floats
    #: G² after Williams's correction, without which sparse tables reject too often.
    corrected_g2: Floats
    n_rows: Floats
    #: For dependence against independence, in sparse tables; elsewhere 0.
    log_bayes_factor: Floats

    @property
    def p_values(self) -> Floats:
        """The chi-squared p-values, capped by the inverse Bayes factor; 1 if no dof."""
        asymptotic = chdtrc(np.maximum(self.dof, 1), self.corrected_g2)
        bound = np.exp(-np.maximum(self.log_bayes_factor, 0))
        return np.where(self.dof > 0, np.minimum(asymptotic, bound), 1)


def run_g2_tests(
    counter: ContingencyCounter,
    variable: int,
    given: Parents,
    others: Sequence[int],
    *,
    stratify: bool = True,
) -> G2Results:
    """Test `variable` against each of `others`, conditional on `given`.

    Each test uses the rows that observe all its variables. With `stratify=False` it is
    a marginal test on those same rows.
    """
    results = np.zeros((len(G2Results._fields), len(others)))
    for indices, counts, sizes, offsets in counter.iter_batches(
        variable, given, others
    ):
        if not stratify:
            counts = counts.sum(1, keepdims=True)
        # Shaped (others, strata, states of `variable`) and (states of others, strata).
        variable_counts, other_counts = np.add.reduceat(counts, offsets), counts.sum(2)
        # The statistics are shaped (others, strata).
        n_rows = variable_counts.sum(2)
        saturated = np.add.reduceat(_compute_log_likelihood(counts), offsets)
        g2 = np.maximum(2 * (saturated - _compute_log_likelihood(variable_counts)), 0)
        dof = np.maximum((variable_counts > 0).sum(2) - 1, 0) * (
            np.add.reduceat(other_counts > 0, offsets, dtype=int) - 1
        )
        bias = _compute_g2_bias(variable_counts.repeat(sizes, axis=0), other_counts)
        corrected_g2 = g2 / (1 + np.add.reduceat(bias, offsets) / np.maximum(dof, 1))
        results[:-1, indices] = np.sum([g2, dof, corrected_g2, n_rows], axis=2)
        for i in np.flatnonzero(dof.sum(1) * MIN_ROWS_PER_DOF > n_rows.sum(1)):
            table = counts[offsets[i] :][: sizes[i]]
            results[-1, indices[i]] = _compute_log_bayes_factor(table)
    return G2Results(*results)


def adjust_holm(p_values: Floats) -> Floats:
    """Adjust p-values by Holm's method, which controls the family-wise error rate."""
    order = np.argsort(p_values, kind="stable")
    adjusted = np.empty_like(p_values)
    adjusted[order] = np.maximum.accumulate(p_values[order] * range(len(order), 0, -1))
    return np.minimum(adjusted, 1)


def _compute_log_bayes_factor(counts: Floats) -> float:
    """Compare a Dirichlet-multinomial model of dependence with independence.

    `counts` is shaped (states of the other variable, strata, states). Under
    independence the factor's mean is at most 1, however sparse the counts are, so by
    Markov's inequality its inverse is a valid p-value.
    """
    batch = SparseCountBatch.from_tables([(counts.shape, counts.ravel())])
    strata = batch.configurations[batch.cell_rows] % counts.shape[1]
    means = normalize_rows(counts.sum(0))[strata, batch.states]
    return float(compute_log_marginals(batch, means)[0] - batch.counts @ np.log(means))


def _compute_g2_bias(column_totals: Floats, row_totals: Floats) -> Floats:
    """Return each contingency row's term in E[G²] - dof, by Williams's formula."""
    totals = _sum_last_axis(column_totals)
    inverse = np.divide(1, totals, out=np.zeros_like(totals), where=totals > 0)
    p, q = column_totals * inverse[..., None], row_totals * inverse
    expected = np.maximum(column_totals * q[..., None], MIN_EXPECTED_COUNT)
    terms = (column_totals > 0) * (1 - p**2) / expected
    return _sum_last_axis(terms) * (row_totals > 0) * (1 - q**2) / 6


def _compute_log_likelihood(counts: Floats) -> Floats:
    """Return the maximum multinomial log-likelihood of counts along the last axis."""
    totals = _sum_last_axis(counts)
    return _sum_last_axis(xlogy(counts, counts)) - xlogy(totals, totals)


def _sum_last_axis(array: Floats) -> Floats:
    # Along a short axis, einsum is many times faster than sum.
    return np.einsum("...i->...", array)
