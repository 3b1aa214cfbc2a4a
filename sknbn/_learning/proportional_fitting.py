"""A fast approximation of the pooled prior, which scores many CPTs in one batch.

Each CPT row is ``Dirichlet(concentration * mean)``, where the mean is one of:

- marginal: the child's marginal distribution, for every parent configuration;
- log-linear: that marginal times one effect (a vector over the child's states) for the
  state of each parent, normalized.

The rows are integrated out exactly, for a few concentrations. The effects are fitted by
iterative proportional fitting (IPF; Deming and Stephan, 1940), and each is integrated
out with the others fixed. `pooled` runs IPF again for every hyperparameter, on counts
that are discounted for the rows' own variation, which is more accurate and slower. Here
IPF runs once, on the raw counts.

Structure search uses this model for its score. It also fits the CPTs that `pooled`
skips, and supplies the concentrations of `posterior`.
"""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np
from scipy.special import softmax

from .._model.configurations import normalize_rows
from .._model.segments import expand_segments
from .._model.types import Floats, Integers
from .sparse_counts import SparseCountBatch

#: The concentrations of the score: around the marginal mean, and the log-linear mean.
MARGINAL_CONCENTRATIONS = np.array([0.7, 10, 140])
LOGLINEAR_CONCENTRATIONS = np.array([60.0])
#: A finer grid for fitting a CPT, which happens far less often than scoring one.
CPT_CONCENTRATIONS = np.geomspace(0.1, 1000, 9)
#: The pseudocounts that shrink an effect towards 1: in IPF, and in integrating it out.
IPF_SHRINKAGE, INTEGRATION_SHRINKAGES = 4.0, np.array([2.5, 30])
N_SWEEPS = 2
#: The power of the marginal likelihoods that weight alternative models. Every model is
#: misspecified, so a power of 1 puts too much weight on the best. `fit_ipf_table` and
#: the grid of concentrations in `smooth` are not tempered.
LIKELIHOOD_TEMPERING = 0.5
# The score omits the log-linear mean if the observed rows have more cells than this
# (it is slow), or more observations per cell (it makes little difference).
MAX_LOGLINEAR_CELLS, MAX_COUNT_PER_CELL = 1500, 50


def compute_pooled_scores(cells: SparseCountBatch) -> Floats:
    """Return each CPT's log marginal likelihood, given its child's marginal.

    Estimating the marginal is not penalized, since it is the same for all parent sets.
    """
    marginals = _estimate_child_marginals(cells)
    means = marginals[cells.cell_tables, cells.states]
    scores = compute_log_marginals(cells, means)
    n_parents = np.array([len(shape) - 1 for shape in cells.shapes])
    if not n_parents.all():
        root_scores = np.bincount(cells.cell_tables, cells.counts * np.log(means))
        scores = np.where(n_parents, scores, root_scores)
    n_cells = np.bincount(cells.row_tables) * cells.n_states
    well_sampled = (
        np.bincount(cells.row_tables, cells.totals) > MAX_COUNT_PER_CELL * n_cells
    )
    n_parents[well_sampled | (n_cells > MAX_LOGLINEAR_CELLS)] = 0
    # With one parent, the two means give the same model.
    for n in np.unique(n_parents[n_parents > 1]).tolist():
        selected = n_parents == n
        _, loglinear_scores = _fit_loglinear_means(
            cells.select_tables(selected), marginals[selected], LOGLINEAR_CONCENTRATIONS
        )
        both = np.array([scores[selected], _log_mean_exp(loglinear_scores)])
        scores[selected] = _log_mean_exp(both)
    return scores


def compute_log_marginals(cells: SparseCountBatch, means: Floats) -> Floats:
    """Return each CPT's log marginal likelihood, given each cell's prior mean."""
    return _log_mean_exp(_integrate_rows(cells, means, MARGINAL_CONCENTRATIONS))


def fit_ipf_table(counts: Floats, parent_sizes: Sequence[int]) -> Floats:
    """Return one CPT's posterior mean, averaged over means and concentrations."""
    if not counts.any():
        return np.full(counts.shape, 1 / counts.shape[1])
    means, scores = _fit_means(counts, parent_sizes)
    inverse_totals = 1 / (counts.sum(1, keepdims=True) + CPT_CONCENTRATIONS)
    weights = softmax(scores)
    table = counts * (inverse_totals @ weights.sum(0))[:, None]
    for mean, mean_weights in zip(means, weights, strict=True):
        table += mean * (inverse_totals * CPT_CONCENTRATIONS @ mean_weights)[:, None]
    return table


def sample_pseudocounts(
    counts: Floats, parent_sizes: Sequence[int], rng: np.random.Generator
) -> Floats:
    """Sample ``concentration * mean`` from its posterior under the score's model."""
    grids = MARGINAL_CONCENTRATIONS, LOGLINEAR_CONCENTRATIONS
    means, scores = _fit_means(counts, parent_sizes, *grids)
    candidates = [
        (concentration * mean, score - math.log(len(grid)))
        for mean, grid_scores, grid in zip(means, scores, grids, strict=False)
        for score, concentration in zip(grid_scores, grid, strict=True)
    ]
    pseudocounts, log_weights = zip(*candidates, strict=True)
    return pseudocounts[rng.choice(len(log_weights), p=softmax(log_weights))]


def estimate_concentrations(counts: Floats, parent_sizes: Sequence[int]) -> Floats:
    """Return one concentration for each CPT row, shaped (rows, 1).

    A row's counts have the weight ``total / (total + concentration)``. The result makes
    that weight equal to its posterior mean over `CPT_CONCENTRATIONS`.
    """
    totals, weights = counts.sum(1, keepdims=True), np.ones(len(CPT_CONCENTRATIONS))
    if counts.any():
        _, scores = _fit_means(counts, parent_sizes)
        weights = softmax(LIKELIHOOD_TEMPERING * np.array(scores)).sum(0)
    row_weights = weights / (totals + CPT_CONCENTRATIONS)
    return row_weights @ CPT_CONCENTRATIONS[:, None] / row_weights.sum(1, keepdims=True)


def _fit_means(
    counts: Floats,
    parent_sizes: Sequence[int],
    marginal_concentrations: Floats = CPT_CONCENTRATIONS,
    loglinear_concentrations: Floats = CPT_CONCENTRATIONS,
) -> tuple[list[Floats], list[Floats]]:
    """Return one CPT's means, and each mean's log marginal likelihood by concentration.

    The marginal mean comes first. The log-linear mean needs at least two parents.
    """
    n_states = counts.shape[1]
    shape = *(size for size in parent_sizes if size > 1), n_states
    cells = SparseCountBatch.from_tables([(shape, counts.ravel())])
    means = [marginal := _estimate_child_marginals(cells)]
    scores = [
        _integrate_rows(cells, marginal[0, cells.states], marginal_concentrations)
    ]
    if len(shape) > 2:
        effects, loglinear_scores = _fit_loglinear_means(
            cells, marginal, loglinear_concentrations
        )
        mean = marginal
        for effect in effects:
            mean = (mean[:, None] * effect.reshape(-1, n_states)).reshape(-1, n_states)
        means.append(normalize_rows(mean))
        scores.append(loglinear_scores)
    return means, [batch_scores[:, 0] for batch_scores in scores]


def _fit_loglinear_means(
    cells: SparseCountBatch, marginals: Floats, concentrations: Floats
) -> tuple[list[Floats], Floats]:
    """Run IPF on CPTs that have the same number of parents.

    Returns each parent's effects, flat over (CPTs, parent states, child states), and
    the log marginal likelihoods, shaped (concentrations, CPTs).
    """
    # IPF needs every cell of the observed rows, including those with a count of 0.
    rows, states, row_starts = expand_segments(cells.n_states[cells.row_tables])
    nonzero = row_starts[cells.cell_rows] + cells.states
    fitted_counts = marginals[cells.row_tables[rows], states]

    margins, margin_indices = _count_margins(cells, rows, states, nonzero)
    n_tables, n_parents = len(cells.shapes), len(margin_indices)
    # Each parent's margins, for all CPTs, are one slice of the margins' cells.
    bounds = np.searchsorted(margins.cell_tables, np.arange(n_parents + 1) * n_tables)
    slices = list(map(slice, bounds, bounds[1:]))
    smoothed_totals = (margins.totals + IPF_SHRINKAGE)[margins.cell_rows]
    effects, ratios, baselines = np.ones((3, len(margins.counts)))
    for indices, part in list(zip(margin_indices, slices, strict=True)) * N_SWEEPS:
        fitted_counts *= (cells.totals / np.bincount(rows, fitted_counts))[rows]
        # The baseline is the fitted P(child | parent) with this parent's effects at 1.
        fitted_margin = np.bincount(indices, fitted_counts, part.stop)[part]
        expected = fitted_margin / effects[part] + 1e-100
        margin_rows = margins.cell_rows[part]
        baselines[part] = expected / np.bincount(margin_rows, expected)[margin_rows]
        # baseline * effect is the posterior mean under Dirichlet(shrinkage * baseline).
        updated = margins.counts[part] / baselines[part] + IPF_SHRINKAGE
        updated /= smoothed_totals[part]
        ratios[part], effects[part] = updated / effects[part], updated
        fitted_counts *= ratios[indices]
    # The Occam factor: a margin's marginal likelihood over its fitted likelihood.
    log_occam = _log_mean_exp(
        _integrate_rows(margins, baselines, INTEGRATION_SHRINKAGES)
    )
    log_occam -= np.bincount(
        margins.cell_tables, margins.counts * np.log(baselines * effects)
    )
    means = fitted_counts[nonzero] / np.bincount(rows, fitted_counts)[cells.cell_rows]
    scores = _integrate_rows(cells, means, concentrations)
    scores += log_occam.reshape(-1, n_tables).sum(0)
    return [effects[part] for part in slices], scores


def _count_margins(
    cells: SparseCountBatch, rows: Integers, states: Integers, nonzero: Integers
) -> tuple[SparseCountBatch, Integers]:
    """Return the (parent, child) margins: all CPTs' first parents, then the second...

    `rows` and `states` list every cell of the observed rows, and `nonzero` indexes the
    cells that have a count. The margins keep their zero cells. The second result,
    shaped (parents, listed cells), has each listed cell's index in the margins.
    """
    sizes = np.array(cells.shapes).T[:-1]
    strides = sizes[::-1].cumprod(0)[::-1] // sizes
    margin_tables, parent_states, first_rows = expand_segments(sizes.ravel())
    margin_rows, child_states, first_cells = expand_segments(
        cells.n_states[margin_tables % sizes.shape[1]]
    )
    first_rows = first_rows.reshape(sizes.shape)
    first_rows, sizes, strides = (
        by_table.take(cells.row_tables, axis=1).astype(np.int32)
        for by_table in (first_rows, sizes, strides)
    )
    target_rows = first_rows + cells.configurations // strides % sizes
    indices = first_cells.take(target_rows).take(rows, axis=1) + states
    counts: Any = np.bincount(
        indices.take(nonzero, axis=1).ravel(),
        np.tile(cells.counts, len(sizes)),
        len(margin_rows),
    )
    totals: Any = np.bincount(margin_rows, counts)
    margins = SparseCountBatch(
        (), margin_tables, parent_states, totals, margin_rows, child_states, counts
    )
    return margins, indices


def _estimate_child_marginals(cells: SparseCountBatch) -> Floats:
    """Return each child's frequencies, smoothed with a total pseudocount of 1."""
    shape = len(cells.shapes), cells.n_states.max()
    indices = cells.cell_tables * shape[1] + cells.states
    counts = np.bincount(indices, cells.counts, math.prod(shape)).reshape(shape)
    return (counts + 1 / cells.n_states[:, None]) / (counts.sum(1, keepdims=True) + 1)


def _integrate_rows(
    cells: SparseCountBatch, means: Floats, concentrations: Floats
) -> Floats:
    """Return Dirichlet-multinomial log likelihoods, shaped (concentrations, CPTs)."""
    ones = np.ones(len(cells.totals))
    return _sum_log_rising_factorials(
        cells.counts, means, cells.cell_tables, concentrations
    ) - _sum_log_rising_factorials(cells.totals, ones, cells.row_tables, concentrations)


def _sum_log_rising_factorials(
    counts: Floats, means: Floats, tables: Integers, concentrations: Floats
) -> Floats:
    """Sum log(a (a + 1) ... (a + count - 1)) by CPT, for a = concentration * mean.

    `tables` has each count's CPT index, in ascending order. As in
    `pooled.compute_log_rising_factorial`, a count below 1 gives ``count * log(a)``.
    """
    first = np.minimum(counts, 1)
    starts = np.searchsorted(tables, np.arange(tables[-1] + 1))
    sums = np.log(concentrations)[:, None] * np.add.reduceat(first, starts)
    # `first - counts` cancels the linear term of `_approximate_log_gamma` below.
    sums += np.add.reduceat(first * np.log(means) + first - counts, starts)
    # Only counts above 1 have further factors, and a sparse CPT has few of them.
    has_more_factors = counts > 1
    has_more_factors[starts] = True  # `reduceat` cannot sum an empty segment
    kept = has_more_factors.nonzero()[0]
    counts, means = np.maximum(counts[kept], 1), means[kept]
    starts = np.searchsorted(kept, starts)
    for table_sums, concentration in zip(sums, concentrations, strict=True):
        alpha = concentration * means
        terms = _approximate_log_gamma(alpha + counts)
        terms -= _approximate_log_gamma(alpha + 1)
        table_sums += np.add.reduceat(terms, starts)
    return sums


def _approximate_log_gamma(x: Floats) -> Floats:
    """Return log Γ(x) + x up to a constant, by Stirling's series.

    For x >= 1 the error is below 0.0003. SciPy's `gammaln` is several times slower.
    """
    result = np.log(x)
    result *= x - 0.5
    result += (1 / 12) / (x + 0.028)
    return result


def _log_mean_exp(log_values: Floats) -> Floats:
    return reduce(np.logaddexp, log_values) - math.log(len(log_values))
