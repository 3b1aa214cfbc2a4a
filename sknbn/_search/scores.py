"""The K2, BDeu and BIC family scores, each computed for a batch of count tables."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np
from scipy.special import gammaln

from .._learning.sparse_counts import SparseCountBatch
from .._model.types import Floats

#: Maps the counts of some families to one score for each; higher is better.
ScoreFunction: TypeAlias = Callable[[SparseCountBatch], Floats]


def compute_k2_scores(batch: SparseCountBatch, pseudocount: float = 1) -> Floats:
    """Return the log marginal likelihood with `pseudocount` in every cell."""
    pseudocounts = np.full(len(batch.shapes), float(pseudocount))
    return _compute_dirichlet_scores(batch, pseudocounts)


def compute_bdeu_scores(
    batch: SparseCountBatch, equivalent_sample_size: float
) -> Floats:
    """Return the log marginal likelihood under the BDeu prior."""
    n_cells = batch.n_configurations * batch.n_states
    return _compute_dirichlet_scores(batch, equivalent_sample_size / n_cells)


def compute_bic_scores(batch: SparseCountBatch) -> Floats:
    """Return the maximum log-likelihood, less log(n_rows) / 2 per free parameter."""
    counts, totals = batch.counts, batch.totals
    log_likelihoods = batch.sum_by_table(
        counts * np.log(counts), -totals * np.log(totals)
    )
    n_rows = np.maximum(np.bincount(batch.row_tables, totals), 2)
    return log_likelihoods - np.log(n_rows) / 2 * batch.n_configurations * (
        batch.n_states - 1
    )


def _compute_dirichlet_scores(batch: SparseCountBatch, pseudocounts: Floats) -> Floats:
    """Return Dirichlet-multinomial log likelihoods, given one pseudocount per table."""
    cell_priors = pseudocounts[batch.cell_tables]
    total_priors = (pseudocounts * batch.n_states)[batch.row_tables]
    return batch.sum_by_table(
        gammaln(cell_priors + batch.counts) - gammaln(cell_priors),
        gammaln(total_priors) - gammaln(total_priors + batch.totals),
    )
