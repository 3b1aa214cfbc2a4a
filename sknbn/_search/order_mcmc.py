"""Order MCMC (Friedman and Koller, 2003), by collapsed Gibbs sampling.

Given an order, the variables choose their parents independently, so the sum over the
order's graphs is a product of sums over families. A family is *allowed* by an order if
all its parents precede its child. Each variable has a position in (0, 1), which is
resampled given the other positions, with the families summed out. Many chains run at
once, along the last axis of every array.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy import sparse

from .._model.graph import Graph
from .._model.random import sample_categorical
from .._model.types import Floats, Integers
from .constraints import Family, Parents

# Scores within a range of this width are exponentiated with one offset.
SCORE_BAND_WIDTH = 512
N_BURN_IN_SWEEPS = 2
# Up to this many variables, orders are sampled exactly, which is faster than MCMC.
MAX_EXACT_VARIABLES = 13
# The number of exact samples, times the number of families.
EXACT_SAMPLE_BUDGET = 2**19


class _GroupedLogSumExp:
    """Computes log-sum-exp of the scores of the allowed families in each group.

    The sums of all chains are one sparse matrix product. Scores span more than the
    range of exp, so a group is divided into bands, each with its own offset.
    """

    def __init__(
        self, scores: Floats, families: Integers, groups: Integers, log_zero: float
    ) -> None:
        """Assign `families` to `groups`, which are numbered from 0 and may be empty."""
        self._log_zero = log_zero
        order = np.lexsort((scores[families], groups))
        families, groups = families[order], groups[order]
        offsets = scores[families] // SCORE_BAND_WIDTH * SCORE_BAND_WIDTH
        band_starts = np.flatnonzero(
            np.diff(groups, prepend=-1) | (np.diff(offsets, prepend=0) != 0)
        )
        terms = np.exp(scores[families] - offsets)
        self._matrix = sparse.csr_array(
            (terms, families, np.append(band_starts, len(groups))),
            (len(band_starts), len(scores)),
        )
        self._offsets, self._groups = offsets[band_starts, None], groups[band_starts]

    def __call__(self, allowed: Floats, n_groups: int) -> Floats:
        sums = self._matrix @ allowed
        log_sums = np.where(sums, np.log(sums.clip(1)) + self._offsets, self._log_zero)
        totals = np.full((n_groups, allowed.shape[1]), self._log_zero)
        np.logaddexp.at(totals, self._groups, log_sums)
        return totals


class _CandidateChildren(NamedTuple):
    """The variables that have a family with some variable v as a parent."""

    #: Those variables, followed by v's other possible parents.
    neighbours: Integers
    #: The families with v as a parent, and the index of their children in `neighbours`.
    families: Integers
    child_indices: Integers
    #: Group 2i has the families of child i without v, and group 2i + 1 those with v.
    log_sum_exp: _GroupedLogSumExp


class OrderSampler:
    """Samples graphs in proportion to exp(score) times their number of orders."""

    def __init__(
        self, scores: Sequence[Mapping[Parents, float]], positions: Floats
    ) -> None:
        """Take each variable's scored parent sets, and the initial positions."""
        n = self._n_variables = len(scores)
        #: Sorted by child; `_slices` has the range of each child.
        self.families: list[Family] = [(v, p) for v in range(n) for p in scores[v]]
        self._slices = [
            slice(*bounds) for bounds in pairwise(np.cumsum([0, *map(len, scores)]))
        ]
        self._children = np.array([v for v, _ in self.families])
        self._scores = np.array([s for by_set in scores for s in by_set.values()])
        #: Stands for log 0. It is finite, so that differences are not NaN.
        self._log_zero = -1000 - 4 * sum(max(map(abs, s.values())) for s in scores)
        # Shaped (max parents, families), padded with a dummy variable n that is first.
        width = max(1, *(len(parents) for _, parents in self.families))
        self._parents = np.array(
            [(*parents, *[n] * (width - len(parents))) for _, parents in self.families]
        ).T
        self._log_sum_exp = _GroupedLogSumExp(
            self._scores, np.arange(len(self._scores)), self._children, self._log_zero
        )
        self._set_positions(positions)

    @property
    def positions(self) -> Floats:
        """The current positions, shaped (variables, chains)."""
        return self._positions[:-1]

    def run_sweeps(self, n_sweeps: int, rng: np.random.Generator) -> Iterator[Floats]:
        """Yield P(family | order) after each sweep, shaped (families, chains).

        Burn-in sweeps come first. With few variables there is instead one result, for
        a large number of exact samples.
        """
        if self._n_variables <= MAX_EXACT_VARIABLES:
            n_orders = EXACT_SAMPLE_BUDGET // len(self._scores) + 1
            self._set_positions(self._sample_exact_orders(n_orders, rng))
            yield self._compute_family_probabilities()
            return
        for sweep in range(-N_BURN_IN_SWEEPS, n_sweeps):
            for v in rng.permutation(self._n_variables).tolist():
                self._resample_position(v, rng)
            if sweep >= 0:
                yield self._compute_family_probabilities()

    def sample_graphs(
        self, probabilities: Floats, rng: np.random.Generator
    ) -> list[Graph]:
        """Sample one graph for each column of family probabilities."""
        family_indices = [
            families.start + sample_categorical(probabilities[families], rng)
            for families in self._slices
        ]
        parent_sets = [parents for _, parents in self.families]
        return [
            Graph(tuple(map(parent_sets.__getitem__, indices)))
            for indices in np.transpose(family_indices).tolist()
        ]

    @cached_property
    def _candidate_children(self) -> list[_CandidateChildren]:
        n = self._n_variables
        parents = [
            set(self._parents[:, s].ravel().tolist()) - {n} for s in self._slices
        ]
        children: list[list[int]] = [[] for _ in parents]
        for v, possible_parents in enumerate(parents):
            for u in possible_parents:
                children[u].append(v)
        return [*map(self._index_children, range(n), children, parents)]

    def _index_children(
        self, v: int, children: list[int], parents: set[int]
    ) -> _CandidateChildren:
        slices = [self._slices[u] for u in children]
        ranges = [np.arange(s.start, s.stop) for s in slices]
        families = np.concatenate([np.empty(0, int), *ranges])
        child_indices = np.arange(len(ranges)).repeat([*map(len, ranges)])
        neighbours = np.array([*children, *sorted(parents.difference(children))], int)
        has_v = (self._parents[:, families] == v).any(0)
        log_sum_exp = _GroupedLogSumExp(
            self._scores, families, 2 * child_indices + has_v, self._log_zero
        )
        return _CandidateChildren(
            neighbours, families[has_v], child_indices[has_v], log_sum_exp
        )

    def _set_positions(self, positions: Floats) -> None:
        self._positions = np.vstack([positions, np.full(positions.shape[1], -1.0)])
        #: For each family and chain, the number of parents that follow the child.
        self._n_violations = np.zeros((len(self._scores), positions.shape[1]), np.int8)
        child_positions = self._positions[self._children]
        for parents in self._parents:
            self._n_violations += self._positions[parents] > child_positions
        self._allowed = (self._n_violations == 0).astype(np.float64)

    def _set_violations(self, families: Integers | slice, counts: Integers) -> None:
        self._n_violations[families], self._allowed[families] = counts, counts == 0

    def _compute_family_probabilities(self) -> Floats:
        log_totals = self._log_sum_exp(self._allowed, self._n_variables)
        logits = self._scores[:, None] - log_totals[self._children]
        return np.exp(logits, where=self._n_violations == 0, out=np.zeros(logits.shape))

    def _sample_exact_orders(self, n_orders: int, rng: np.random.Generator) -> Floats:
        """Sample by dynamic programming over subsets (Koivisto and Sood, 2004).

        A subset is a bit mask. The forward pass sums over the orders of each subset,
        and the backward pass samples the variables from the last to the first.
        """
        n = self._n_variables
        subsets, bits = np.arange(2**n), 1 << np.arange(n)[:, None]
        # For each variable and set of predecessors, the log sum of allowed families.
        log_sums = np.full((n, 2**n), self._log_zero)
        log_sums[self._children, (1 << self._parents).sum(0) % 2**n] = self._scores
        for u in range(n):
            without_u, with_u = np.moveaxis(log_sums.reshape(-1, 2, 2**u), 1, 0)
            np.logaddexp(without_u, with_u, out=with_u)
        log_totals = np.zeros(2**n)

        def compute_last_logits(prefixes: Integers) -> Floats:
            """Return the log weight of each variable being last in each prefix."""
            rest = prefixes ^ bits
            logits = log_totals[rest] + np.take_along_axis(log_sums, rest, 1)
            return np.where(prefixes & bits, logits, -np.inf)

        for size in range(1, n + 1):
            prefixes = subsets[np.bitwise_count(subsets) == size]
            log_totals[prefixes] = np.logaddexp.reduce(compute_last_logits(prefixes))
        positions, prefixes = np.empty((n, n_orders)), np.full(n_orders, 2**n - 1)
        for rank in reversed(range(n)):
            probabilities = np.exp(compute_last_logits(prefixes) - log_totals[prefixes])
            last = sample_categorical(probabilities, rng)
            positions[last, np.arange(n_orders)] = (rank + 0.5) / n
            prefixes ^= 1 << last
        return positions

    def _resample_position(self, v: int, rng: np.random.Generator) -> None:
        """Sample an interval between v's neighbours, then a position within it."""
        neighbours, families, child_indices, log_sum_exp = self._candidate_children[v]
        positions, v_families = self._positions, self._slices[v]
        others, chains = positions[neighbours], np.arange(positions.shape[1])
        order = others.argsort(0)
        bounds = np.vstack([0 * chains, others[order, chains], 0 * chains + 1])

        # The children's term: each one that precedes v loses its families with v.
        is_v_after = (positions[v] > others)[child_indices]
        other_violations = self._n_violations[families] - is_v_after
        self._allowed[families] = other_violations == 0
        without_v, with_v = (
            log_sum_exp(self._allowed, 2 * len(neighbours))
            .reshape(len(neighbours), 2, len(chains))
            .swapaxes(0, 1)
        )
        losses = np.logaddexp(without_v, with_v) - without_v
        logits = np.zeros((len(neighbours) + 1, len(chains)))
        logits[1:] -= losses[order, chains].cumsum(0)

        # The term of v: a family is allowed in every interval after its last parent.
        next_intervals = np.zeros(positions.shape, np.int16)
        next_intervals[neighbours[order], chains] = np.arange(1, len(logits))[:, None]
        parent_intervals = next_intervals[self._parents[:, v_families]]
        log_sums = _log_sum_exp_by_bin(
            self._scores[v_families],
            parent_intervals.max(0),
            len(logits),
            self._log_zero,
        )
        logits += np.logaddexp.accumulate(log_sums)

        lengths = np.diff(bounds, axis=0)
        interval = sample_categorical(np.exp(logits - logits.max(0)) * lengths, rng)
        offsets = lengths[interval, chains] * rng.random(len(chains))
        positions[v] = bounds[interval, chains] + offsets
        is_v_after = (positions[v] > others)[child_indices]
        self._set_violations(families, other_violations + is_v_after)
        self._set_violations(v_families, (parent_intervals > interval).sum(0))


def sample_positions(graph: Graph, n_chains: int, rng: np.random.Generator) -> Floats:
    """Return the positions of random topological orders of `graph`."""
    depths = rng.exponential(size=(len(graph), n_chains))
    for v in graph.order:
        depths[v] += depths[list(graph.parents[v])].max(0, initial=0)
    return (depths.argsort(0).argsort(0) + 0.5) / len(graph)


def _log_sum_exp_by_bin(
    scores: Floats, bins: Integers, n_bins: int, log_zero: float
) -> Floats:
    """Reduce `scores` by `bins`, shaped (families, chains), to shape (bins, chains)."""
    shape = n_bins, bins.shape[1]
    cells = (bins * np.intp(shape[1]) + np.arange(shape[1])).ravel()
    scores = scores.repeat(shape[1])
    maxima = np.full(math.prod(shape), log_zero)
    np.maximum.at(maxima, cells, scores)
    terms = np.exp((scores - maxima[cells]).clip(-50), dtype=np.float32)
    sums = np.bincount(cells, terms, len(maxima))
    return (maxima + np.log(sums.clip(1))).reshape(shape)
