"""Local search over variable orders, among parent sets that are already scored.

Given an order, each variable takes its best parent set among its predecessors, so the
graph is acyclic (Teyssier and Koller, 2005). Moving one variable reverses many edges
at once, and so escapes local maxima of single-edge hill climbing.
"""

import math
from bisect import bisect
from collections.abc import Mapping, Sequence

import numpy as np

from .._model.graph import Graph
from .constraints import Parents

# Positions whose scores differ by less than this are tied.
TIE_TOLERANCE = 1e-6


class ParentSetIndex:
    """One variable's scored parent sets, indexed to find the best that an order allows.

    An order is summarized in one Python integer, the `state`, which has one byte per
    parent set, with the best set in the most significant byte. A byte is 128 less the
    number of the set's parents that follow the child, so its high bit is set exactly if
    the order allows the set. Moving variable u before the child adds `masks[u]`. The
    best allowed set has index ``(state & high_bits).bit_length() >> 3``, an expression
    that callers inline for speed. Index 0 means that no set is allowed.
    """

    def __init__(self, scores: Mapping[Parents, float]) -> None:
        # Ties go to the set with the lowest variable indices.
        ranked = sorted(sorted(scores, reverse=True), key=scores.__getitem__)
        self.parent_sets = [(), *ranked]
        self.scores = [-math.inf, *map(scores.__getitem__, ranked)]
        self.high_bits = int.from_bytes(b"\x80" * len(ranked))
        #: For each variable, a 1 in the byte of each set that contains it.
        self.masks: dict[int, int] = {}
        for i, parents in enumerate(ranked):
            for u in parents:
                self.masks[u] = self.masks.get(u, 0) | 1 << 8 * i
        #: The state when the child is first in the order.
        self.initial_state = self.high_bits - sum(self.masks.values())


class VariableOrder:
    """A mutable order of the variables, stored as a real-valued rank for each."""

    def __init__(
        self, indexes: Sequence[ParentSetIndex], start: Graph, rng: np.random.Generator
    ) -> None:
        """Start from a random topological order of `start`."""
        self._indexes, self._rng = indexes, rng
        self._ranks = ranks = rng.exponential(size=len(start)).tolist()
        for v in start.order:
            ranks[v] += max([ranks[u] for u in start.parents[v]], default=0)
        self._states = [
            index.initial_state
            + sum(mask for u, mask in index.masks.items() if ranks[u] < rank)
            for index, rank in zip(indexes, ranks, strict=True)
        ]
        # A variable's neighbours are its possible parents and children. Only its
        # position relative to them affects the score.
        neighbours = [set(index.masks) for index in indexes]
        for v, index in enumerate(indexes):
            for u in index.masks:
                neighbours[u].add(v)
        self._neighbours = list(map(sorted, neighbours))

    def get_best_graph(self) -> Graph:
        """Return the best graph that is consistent with the order."""
        return Graph(
            tuple(
                index.parent_sets[(state & index.high_bits).bit_length() >> 3]
                for index, state in zip(self._indexes, self._states, strict=True)
            )
        )

    def run_sweep(self, temperature: float) -> None:
        """Move each variable once, by threshold accepting.

        Its new position is uniform among those that score within a threshold of the
        best position. The threshold is uniform between 0 and `temperature`.
        """
        n_variables = len(self._ranks)
        self._ranks = np.argsort(np.argsort(self._ranks)).tolist()
        variables = self._rng.permutation(n_variables).tolist()
        uniforms = self._rng.random((n_variables, 3)).tolist()
        for v, (threshold, choice, offset) in zip(variables, uniforms, strict=True):
            if self._neighbours[v]:
                self._neighbours[v].sort(key=self._ranks.__getitem__)
                scores = self._score_positions(v)
                min_score = max(scores) - temperature * threshold - TIE_TOLERANCE
                accepted = [i for i, score in enumerate(scores) if score >= min_score]
                self._move_variable(v, accepted[int(choice * len(accepted))], offset)

    def _score_positions(self, v: int) -> list[float]:
        """Return the score, up to a constant, with v after 0, 1, ... neighbours."""
        ranks, states, indexes = self._ranks, self._states, self._indexes
        index, rank = indexes[v], ranks[v]
        state, children_score = index.initial_state, 0.0
        family_score = index.scores[(state & index.high_bits).bit_length() >> 3]
        totals = [family_score]
        for u in self._neighbours[v]:
            # As v moves past u, u loses v as a possible parent, and v gains u.
            if mask := (other := indexes[u]).masks.get(v):
                with_v = states[u] + mask if ranks[u] < rank else states[u]
                scores, high_bits = other.scores, other.high_bits
                children_score += scores[(with_v - mask & high_bits).bit_length() >> 3]
                children_score -= scores[(with_v & high_bits).bit_length() >> 3]
            if mask := index.masks.get(u):
                state += mask
                family_score = index.scores[(state & index.high_bits).bit_length() >> 3]
            totals.append(children_score + family_score)
        return totals

    def _move_variable(self, v: int, position: int, offset: float) -> None:
        """Put v after `position` neighbours, a fraction `offset` towards the next."""
        ranks, states, indexes = self._ranks, self._states, self._indexes
        neighbours = self._neighbours[v]
        current = bisect(neighbours, ranks[v], key=ranks.__getitem__)
        sign = 1 if position > current else -1
        for u in neighbours[min(current, position) : max(current, position)]:
            states[v] += sign * indexes[v].masks.get(u, 0)
            states[u] -= sign * indexes[u].masks.get(v, 0)
        is_first, is_last = position == 0, position == len(neighbours)
        low = (
            min(ranks[neighbours[0]] - 1, 0)
            if is_first
            else ranks[neighbours[position - 1]]
        )
        high = max(low + 1, len(ranks)) if is_last else ranks[neighbours[position]]
        # The margins keep ranks distinct in floating point.
        ranks[v] = low + (high - low) * (0.1 + 0.8 * offset)
