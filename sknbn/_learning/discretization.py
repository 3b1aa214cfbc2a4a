"""Bin edges that preserve a continuous variable's values and its dependencies.

Dynamic programming merges adjacent cells of a fine quantile grid into bins. A bin's
score is the sum of squares that its mean explains, of the values and of their normal
scores, plus the log marginal likelihood within it of the most dependent variables. The
first term spaces the edges like a Lloyd-Max quantizer; the second moves an edge onto
any threshold at which another variable changes.
"""

import math
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import gammaln

from .._model.binning import (
    QUANTILE_LEVELS,
    BinnedVariable,
    assign_bins,
    compute_edges_at_levels,
    compute_normal_scores,
    compute_quantile_edges,
    sum_weights_by_value,
)
from .._model.records import Records
from .._model.types import MISSING, Codes, Floats, Integers

# As in a histogram, the number of bins grows with the cube root of the rows.
BINS_PER_CUBE_ROOT, MIN_BINS, MAX_BINS = 1.2, 4, 16
# For a given graph, bin counts are reduced to keep each CPT within this many cells.
MAX_BINNED_TABLE_CELLS = 2**18
# A bin with fewer rows gives unreliable estimates.
MIN_BIN_ROWS = 5
# Dependence is measured on about `MAX_ROWS` rows, in variables of at most `MAX_STATES`.
MAX_ROWS, MAX_STATES = 2**15, 32
# The number of variables scored, and the nats that each must gain from a single edge.
N_DEPENDENT_VARIABLES, MIN_GAIN = 3, 5
# In a wide data set, candidates are first screened by correlation with the quartiles,
# using an indicator matrix of at most `MAX_INDICATORS` cells.
N_CANDIDATES, MAX_INDICATORS = 64, 2**26
# The concentration of a dependent variable's Dirichlet prior within a bin.
BIN_CONCENTRATION = 10
# The weight of one nat of log marginal likelihood, in units of variance. A much larger
# weight makes the edges fit noise.
LIKELIHOOD_WEIGHT = 0.15


def choose_bin_counts(
    n_rows: Sequence[float], families: Iterable[tuple[Collection[int], int]]
) -> list[int]:
    """Choose each continuous variable's number of bins from its number of rows.

    A family is a pair: the indices of its continuous variables, and the number of joint
    states of its discrete variables.
    """
    initial_sizes = (round(BINS_PER_CUBE_ROOT * n ** (1 / 3)) for n in n_rows)
    sizes = [min(max(size, MIN_BINS), MAX_BINS) for size in initial_sizes]
    for members, n_states in sorted(families, key=lambda f: (-len(f[0]), -f[1])):
        max_bins = max((sizes[v] for v in members), default=0)
        while max_bins > 2 and (
            n_states * math.prod(min(sizes[v], max_bins) for v in members)
            > MAX_BINNED_TABLE_CELLS
        ):
            max_bins -= 1
        for v in members:
            sizes[v] = min(sizes[v], max_bins)
    return sizes


def fit_bins(
    numbers: Sequence[Floats], sizes: Sequence[int], labelled: Records
) -> list[BinnedVariable]:
    """Split `numbers[i]` into at most `sizes[i]` bins; `labelled` is discrete data."""
    n_rows = len(labelled.weights)
    rows = np.random.default_rng(0).random(n_rows) < MAX_ROWS / n_rows
    sampled, weights = [x[rows] for x in numbers], labelled.weights[rows]
    labels = [codes[rows] for codes in labelled.codes if 0 < codes.max() < MAX_STATES]
    quartiles = [
        assign_bins(x, compute_quantile_edges(*sum_weights_by_value(x, weights), 4))
        for x in sampled
    ]
    columns, binned = [*quartiles, *labels], []
    candidates = _screen_candidates(columns, len(sizes), weights)
    for i, size in enumerate(sizes):
        values, value_weights = sum_weights_by_value(numbers[i], labelled.weights)
        edges = compute_edges_at_levels(values, value_weights, QUANTILE_LEVELS)
        if len(edges) >= size:
            spans = _Spans.enumerate_all(len(edges) + 1)
            others = [columns[j] for j in candidates[i]]
            log_marginals = _score_dependent_variables(
                spans, assign_bins(sampled[i], edges), others, weights
            )
            span_scores = _compute_explained_squares(
                spans, values, value_weights, edges
            )
            span_scores += LIKELIHOOD_WEIGHT * log_marginals * n_rows / len(weights)
            edges = edges[_find_best_partition(spans, span_scores, size)]
        binned.append(BinnedVariable.from_values(values, value_weights, edges))
    return binned


def _screen_candidates(
    columns: Sequence[Codes], n: int, weights: Floats
) -> list[Integers]:
    """Return the most correlated other columns, for each of the first `n` columns."""
    indices = np.arange(len(columns))
    if len(columns) <= N_CANDIDATES + 1:
        return [np.delete(indices, i) for i in range(n)]
    widths = np.array([max(int(codes.max()), 0) + 1 for codes in columns])
    rows = slice(None, None, 1 + len(weights) * widths.sum() // MAX_INDICATORS)
    roots, blocks = np.sqrt(weights[rows]), []
    for codes, width in zip(columns, widths, strict=True):
        observed = roots * (codes[rows] != MISSING)
        block = (codes[rows] == np.arange(width)[:, None]) * roots
        block -= np.outer(block @ observed / (observed @ observed + 1e-9), observed)
        blocks.append(block / (np.linalg.norm(block, axis=1, keepdims=True) + 1e-9))
    indicators, starts = np.vstack(blocks, dtype=np.float32), widths.cumsum() - widths
    candidates = []
    for i in range(n):
        correlations = indicators[starts[i] : starts[i] + widths[i]] @ indicators.T
        scores = np.add.reduceat(np.square(correlations).sum(0), starts) / widths
        scores[i] = -1
        candidates.append(np.argsort(-scores, kind="stable")[:N_CANDIDATES])
    return candidates


class _Spans(NamedTuple):
    """Ranges of adjacent grid cells, which are the candidate bins."""

    n_cells: int
    starts: Integers
    stops: Integers

    @classmethod
    def enumerate_all(cls, n_cells: int) -> "_Spans":
        return cls(n_cells, *np.triu_indices(n_cells + 1, 1))

    def sum_cells(self, cells: Floats) -> Floats:
        sums = np.insert(cells, 0, 0, axis=0).cumsum(0)
        return sums[self.stops] - sums[self.starts]


def _compute_explained_squares(
    spans: _Spans, values: Floats, value_weights: Floats, edges: Floats
) -> Floats:
    """Return the sum of squares that each span's mean accounts for."""
    starts, total = (
        np.append(0, values.searchsorted(edges, "right")),
        value_weights.sum(),
    )
    n_rows = spans.sum_cells(np.add.reduceat(value_weights, starts))
    standardized = values / np.abs(values).max()
    standardized -= standardized @ value_weights / total
    standardized /= math.sqrt(standardized**2 @ value_weights / total)
    squares = sum(
        spans.sum_cells(np.add.reduceat(scores * value_weights, starts)) ** 2
        for scores in (standardized, compute_normal_scores(value_weights))
    )
    is_large_enough = n_rows >= min(MIN_BIN_ROWS, total / MAX_BINS)
    return np.where(
        is_large_enough, squares / (2 * np.where(is_large_enough, n_rows, 1)), -np.inf
    )


def _score_dependent_variables(
    spans: _Spans, cells: Codes, others: Iterable[Codes], weights: Floats
) -> Floats:
    """Return the log marginal likelihood of the most dependent `others`, by span."""
    n = spans.n_cells
    inner = np.arange(1, n)
    halves = _Spans(n, np.r_[0, 0 * inner, inner], np.r_[n, inner, 0 * inner + n])
    candidates = []
    for other in others:
        if (width := int(other.max()) + 1) > 1:
            joint_weights = weights * ((cells != MISSING) & (other != MISSING))
            indices = (cells * width + other).clip(0)
            counts = (
                np.bincount(indices, joint_weights, n * width)
                .astype(float)
                .reshape(n, -1)
            )
            unsplit, left, right = np.split(
                _compute_log_marginals(halves, counts), [1, n]
            )
            if (gain := (left + right - unsplit).max()) > MIN_GAIN:
                candidates.append((gain, counts))
    candidates.sort(key=lambda candidate: -candidate[0])
    scores = (
        _compute_log_marginals(spans, counts)
        for _, counts in candidates[:N_DEPENDENT_VARIABLES]
    )
    return sum(scores, np.zeros(len(spans.starts)))


def _compute_log_marginals(spans: _Spans, counts: Floats) -> Floats:
    prior = (
        BIN_CONCENTRATION * (counts.sum(0) + 1 / counts.shape[1]) / (counts.sum() + 1)
    )
    sums = spans.sum_cells(counts)
    numerator = (gammaln(sums + prior) - gammaln(prior)).sum(1)
    return (
        numerator
        - gammaln(sums.sum(1) + BIN_CONCENTRATION)
        + gammaln(BIN_CONCENTRATION)
    )


def _find_best_partition(spans: _Spans, span_scores: Floats, max_bins: int) -> Integers:
    """Return the inner edges of the best partition into at most `max_bins` spans."""
    steps = np.full((spans.n_cells + 1, spans.n_cells + 1), -np.inf)
    # Rounded, so that the order in which weights were added breaks no tie.
    steps[spans.starts, spans.stops] = span_scores.round(6)
    np.fill_diagonal(steps, 0)
    best, starts = steps[0], []
    for _ in range(max_bins - 1):
        extended = best[:, None] + steps
        best = extended.max(0)
        starts.append(extended.argmax(0))
    ends = [spans.n_cells]
    for start in reversed(starts):
        ends.append(start[ends[-1]])
    return np.setdiff1d(ends, [0, spans.n_cells]) - 1
