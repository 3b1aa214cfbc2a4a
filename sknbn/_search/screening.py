"""Fast approximate tests that select the candidate parents worth scoring.

One matrix product tests a family against every other variable, or against every pair.
The tests only propose candidates, which the exact score then accepts or rejects, so
they use single precision, merged states and a subsample of the rows.
"""

import math
from collections.abc import Iterator
from itertools import cycle
from typing import Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.special import chdtri

from .._learning.counts import count_states
from .._model.configurations import ravel_codes
from .._model.graph import Graph
from .._model.records import Records
from .._model.types import MISSING, Floats, Integers
from .constraints import Parents

Floats32: TypeAlias = NDArray[np.float32]

# States are merged until a variable has at most this many.
MAX_STATES = 16
# Parent configurations are merged if a family has more cells than this.
MAX_FAMILY_CELLS = 256
# Rows are subsampled so that the one-hot matrix has at most this many elements.
MAX_ONE_HOT_ELEMENTS = 2**27
# The interaction test is cubic in the number of variables. With n variables it reads
# a fraction INTERACTION_BUDGET / n of the rows, which makes it quadratic.
INTERACTION_BUDGET = 32
MIN_INTERACTION_ROWS, MAX_INTERACTION_ROWS = 64, 2**14
# The significance level for each child, with Bonferroni's correction over the pairs.
INTERACTION_ALPHA = 0.05
# The number of random projections that the interaction test chooses from.
N_PROJECTIONS = 8


def merge_states(records: Records) -> Records:
    """Recode each state as its frequency rank modulo `MAX_STATES`."""
    sizes, codes = [], np.empty(records.codes.shape, np.int8)
    for v, column in enumerate(records.codes):
        counts = count_states(records, [v])
        ranks = np.argsort(np.argsort(-counts, kind="stable"))
        sizes.append(min(max(int(np.count_nonzero(counts)), 1), MAX_STATES))
        codes[v] = np.append(ranks % sizes[v], MISSING).astype(np.int8).take(column)
    return Records(tuple(sizes), codes, records.weights)


class Screen(Protocol):
    """The tests that a search uses to select candidate parents."""

    def compute_associations(self, child: int, parents: Parents) -> Floats:
        """Return a statistic for each variable; a positive one suggests dependence."""

    def find_interactions(
        self, graph: Graph, rng: np.random.Generator
    ) -> Iterator[tuple[int, int, int]]:
        """Yield (child, a, b) where a and b are associated with the child jointly."""


class ParentScreen:
    """Tests candidate parents on complete rows.

    The rows must be shuffled, because a subsample is a prefix of them.
    """

    def __init__(self, records: Records) -> None:
        merged = merge_states(records)
        self._records, self._sizes = records, merged.sizes
        n_rows = min(len(records.weights), MAX_ONE_HOT_ELEMENTS // sum(merged.sizes))
        self._codes = merged.codes[:, :n_rows]
        self._weights = records.weights[:n_rows].astype(np.float32)
        #: The first column of each variable in the one-hot matrix.
        self._offsets = np.cumsum(merged.sizes) - merged.sizes
        self._one_hot = np.zeros((n_rows, sum(merged.sizes)), np.float32)
        columns = self._codes.T + self._offsets.astype(np.int32)
        np.put_along_axis(self._one_hot, columns, 1, axis=1)

    def compute_associations(self, child: int, parents: Parents) -> Floats:
        """Return each variable's G² with `child` given `parents`, less a threshold.

        The threshold is dof + 2 sqrt(dof), so a positive value suggests dependence.
        """
        n_states, (n_rows, n_columns) = self._sizes[child], self._one_hot.shape
        cells = self._get_strata(child, parents) * n_states + self._codes[child]
        n_strata = cells.max() // n_states + 1
        family_one_hot = sparse.csc_array(
            (self._weights, cells, np.arange(n_rows + 1)), (n_strata * n_states, n_rows)
        )
        counts = (family_one_hot @ self._one_hot).reshape(n_strata, n_states, n_columns)
        other_counts = counts.sum(1)
        child_counts = counts[..., : self._sizes[0]].sum(2)
        log_likelihoods = np.add.reduceat(
            _sum_xlogx(counts) - _sum_xlogx(other_counts), self._offsets
        )
        g2 = 2 * (
            log_likelihoods
            - _sum_xlogx(child_counts).sum()
            + _sum_xlogx(child_counts.sum(1))
        )
        # States that do not occur in a stratum add no degrees of freedom.
        n_seen = np.add.reduceat(other_counts > 0, self._offsets, axis=1, dtype=int)
        dof = ((child_counts > 0).sum(1) - 1) @ (n_seen - 1)
        return (g2 - dof - 2 * np.sqrt(dof)).round(1)

    def find_interactions(
        self, graph: Graph, rng: np.random.Generator
    ) -> Iterator[tuple[int, int, int]]:
        """Yield (child, a, b) for each child's strongest significant interaction.

        This finds two parents that are associated with the child only jointly, as in
        an XOR. It is a score test of the a-by-b term in an adjacent-categories logit
        model of the child given its parents in `graph`. Each logit projects the states
        of a and b onto random numbers. One projection may cancel an interaction, but
        the three variables have several logits in all, with different projections.
        """
        n_variables, n_rows = self._codes.shape
        n_used = min(n_rows * INTERACTION_BUDGET // n_variables, MAX_INTERACTION_ROWS)
        if n_variables < 3 or n_used < min(n_rows, MIN_INTERACTION_ROWS):
            return
        n_used = min(n_used, n_rows)
        alpha = INTERACTION_ALPHA / math.comb(n_variables, 2)
        projections = cycle(self._sample_projections(n_used, rng))
        for child, size in enumerate(self._sizes):
            if size == 1:
                continue
            chi2 = np.zeros((n_variables, n_variables), np.float32)
            parents = graph.parents[child]
            for rows, terms in self._iter_residuals(child, parents, n_used):
                features = next(projections).take(rows, axis=0)
                chi2 += np.square(features.T @ (features * terms[:, None]))
            chi2[child] = chi2[:, child] = chi2.flat[:: n_variables + 1] = 0
            a, b = divmod(int(chi2.argmax()), n_variables)
            if chi2[a, b] > chdtri(size - 1, alpha):
                yield child, a, b

    def _iter_residuals(
        self, child: int, parents: Parents, n_rows: int
    ) -> Iterator[tuple[Integers, Floats32]]:
        """For each two adjacent states, yield the rows with either and their residuals.

        A residual is the indicator of the first state less its mean given `parents`.
        It is weighted, and scaled so that a sum over the rows has unit variance.
        """
        size, states = self._sizes[child], self._codes[child, :n_rows]
        if n_rows > MIN_INTERACTION_ROWS * size:
            # The rows of inner states are in two logits, so fewer fit the budget.
            n_uses = 1 + ((states > 0) & (states < size - 1)).mean()
            states = states[: int(n_rows / n_uses)]
        rows = states.argsort(kind="stable")
        strata = self._get_configurations(parents, len(rows))[rows]
        states, weights = states[rows], self._weights[rows]
        n_strata = strata.max() + 1
        cells = states * np.intp(n_strata) + strata
        counts = np.bincount(cells, weights, size * n_strata).reshape(size, -1)
        # Shaped (logits, strata).
        means = counts[:-1] / (counts[:-1] + counts[1:] + 1e-30)
        scales = ((means * counts[1:]).sum(1, keepdims=True) + 1) ** -0.5
        # Shaped (logits, first or second state, strata).
        residuals = np.stack([1 - means, -means], 1) * scales[:, None]
        bounds = np.searchsorted(states, np.arange(size + 1)).tolist()
        for state, table in enumerate(residuals.astype(np.float32)):
            block = slice(bounds[state], bounds[state + 2])
            terms = table.take(cells[block] - state * n_strata) * weights[block]
            yield rows[block], terms

    def _sample_projections(
        self, n_rows: int, rng: np.random.Generator
    ) -> list[Floats32]:
        """Map each state to a random number, standardized within its variable.

        Each projection is shaped (rows, variables).
        """
        weights = self._weights[:n_rows]
        frequencies = weights @ self._one_hot[:n_rows] / weights.sum()

        def sum_by_variable(terms: Floats) -> Floats:
            return np.add.reduceat(terms, self._offsets, axis=1).repeat(self._sizes, 1)

        values = rng.normal(size=(N_PROJECTIONS, len(frequencies)))
        values -= sum_by_variable(frequencies * values)
        # Smoothed frequencies keep rare states from becoming outliers.
        variances = sum_by_variable((frequencies + 0.02) * values**2)
        values /= np.sqrt(variances + 1e-30)
        columns = np.ascontiguousarray(self._codes[:, :n_rows].T + self._offsets)
        return [row.take(columns) for row in values.astype(np.float32)]

    def _get_strata(self, child: int, parents: Parents) -> Integers:
        """Return each row's parent configuration, or if too many, the child's mode."""
        strata = self._get_configurations(parents, len(self._weights))
        n_states = self._sizes[child]
        if (n_cells := (strata.max() + 1) * n_states) <= MAX_FAMILY_CELLS:
            return strata
        cells = strata * n_states + self._codes[child]
        counts = np.bincount(cells, self._weights, n_cells).reshape(-1, n_states)
        return _renumber_densely(counts.argmax(1))[strata]

    def _get_configurations(self, parents: Parents, n_rows: int) -> Integers:
        """Index the parent configurations that occur in the first `n_rows` rows."""
        codes, sizes = self._records.codes[:, :n_rows], self._records.sizes
        indices = ravel_codes(codes, parents, sizes, np.zeros(n_rows, int))
        return _renumber_densely(indices)


def _renumber_densely(indices: Integers) -> Integers:
    """Map the distinct indices to 0, 1, ..., in ascending order."""
    return ((np.bincount(indices) > 0).cumsum() - 1)[indices]


def _sum_xlogx(counts: Floats32) -> Floats:
    """Sum n log n over all axes but the last, or over the only axis."""
    terms = counts * np.log(counts + 1e-30)
    return terms.sum(tuple(range(max(counts.ndim - 1, 1))), np.float64)
