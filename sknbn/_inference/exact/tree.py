"""Contraction trees: binary orders in which to multiply factors.

A contraction tree is a binary junction tree, whose separators are the scopes of its
nodes. A scope is a factor's set of axes. Contracting two factors multiplies them and
sums out every axis that no other factor has.
"""

import copy
import heapq
import math
import random
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

import numpy as np

from ..._model.types import Floats

#: The axis over rows of evidence. It is last in `sizes`, as it is in memory.
ROW = -1

Scope: TypeAlias = frozenset[int]

# A factor over more variables cannot fit in memory, so its fill-in is not computed.
MAX_SCORED_DEGREE = 40
# Sizes are capped within the range of floats.
MAX_SIZE = 2**900
# Annealing cools linearly to 0. A short run cannot recover from a high temperature, so
# the initial one, in log cost, grows with the cube root of the number of moves.
TEMPERATURE_SCALE, MAX_TEMPERATURE, MOVES_PER_STEP, MAX_STEPS = 0.01, 0.3, 256, 32


def estimate_product_cost(moved: int, terms: int, shared: bool) -> float:
    """Estimate the time of a contraction as a matrix product.

    The unit is one elementwise multiply-add, of which the contraction has `terms`. The
    operands and the result have `moved` cells, which must be transposed if both
    operands have a row axis (`shared`).
    """
    return moved * (4 if shared else 1) + terms / 8


class ContractionTree:
    """A forest of contractions, with a root for each connected set of factors.

    Nodes are numbered, the given factors first. The `maximised` variables are
    eliminated after all others, since a maximum does not commute with a sum.
    """

    def __init__(
        self,
        scopes: Sequence[Scope],
        sizes: Sequence[int],
        maximised: Scope = frozenset(),
    ) -> None:
        self.maximised = maximised
        self.scopes = list(scopes)
        self.children: dict[int, tuple[int, int]] = {}
        self._sizes = [*sizes, 1]
        self._eliminate_variables()
        joined = {child for pair in self.children.values() for child in pair}
        self.roots = [node for node in range(len(self.scopes)) if node not in joined]

    def count_cells(self, scope: Scope) -> int:
        """Return the number of cells of `scope`, for one row."""
        return min(math.prod(map(self._sizes.__getitem__, scope)), MAX_SIZE)

    def iterate_steps(self) -> Iterator[tuple[int, int, int]]:
        """Yield (node, left, right), depth first and children before parents."""
        stack, visited = list(self.roots), []
        while stack:
            if (node := stack.pop()) in self.children:
                visited.append((node, *self.children[node]))
                stack += self.children[node]
        return reversed(visited)

    def estimate_cost(self) -> float:
        """Estimate the time that one row takes, in elementwise multiply-adds."""
        return sum(
            self._estimate_node_costs([*map(self.count_cells, self.scopes)]).values()
        )

    def estimate_savings(self) -> Floats:
        """Estimate the cost that `remove_axis` would save, for each variable."""
        axis_costs = [0.0] * len(self._sizes)
        for node, cost in self._estimate_node_costs(
            [*map(self.count_cells, self.scopes)]
        ).items():
            left, right = self.children[node]
            for axis in self.scopes[left] | self.scopes[right]:
                axis_costs[axis] += cost
        return (axis_costs * (1 - 1 / np.array(self._sizes)))[:ROW]

    def remove_axis(self, variable: int) -> "ContractionTree":
        """Return the tree with `variable` observed in every row, and so not an axis."""
        tree, removed = self._copy_tree(), {variable}
        tree.scopes = [s - removed | {ROW} if variable in s else s for s in self.scopes]
        for node, left, right in self.iterate_steps():
            if ROW in tree.scopes[left] or ROW in tree.scopes[right]:
                tree.scopes[node] |= {ROW}
        return tree

    def anneal_tree(self, n_moves: int) -> "ContractionTree":
        """Return a cheaper tree, by simulated annealing over ((a b) c) -> ((a c) b).

        Such a rotation changes one scope only, so each move is quick (Kalachev et al.,
        2021). Most are tried at the costly nodes, of which a large tree has few.
        """
        rng, tree, best = random.Random(n_moves), self._copy_tree(), self
        sizes = [*map(self.count_cells, self.scopes)]
        best_cost = sum((costs := self._estimate_node_costs(sizes)).values())
        n_steps = min(math.ceil(n_moves / MOVES_PER_STEP), MAX_STEPS)
        initial_temperature = min(
            TEMPERATURE_SCALE * n_moves ** (1 / 3), MAX_TEMPERATURE
        )
        for step in range(n_steps if costs else 0):
            temperature = initial_temperature * (1 - step / n_steps)
            weights = [
                math.sqrt(costs[node] + costs.get(left, 0) + costs.get(right, 0))
                for node, (left, right) in tree.children.items()
            ]
            for top in rng.choices(list(costs), weights, k=n_moves // n_steps):
                tree._try_rotation(top, sizes, costs, temperature, rng.random)
            if (total := sum(costs.values())) < best_cost:
                best_cost, best = total, tree._copy_tree()
        return best

    def _try_rotation(
        self,
        top: int,
        sizes: list[int],
        costs: dict[int, float],
        temperature: float,
        uniform: Callable[[], float],
    ) -> None:
        """Try one rotation by the Metropolis rule, updating `sizes` and `costs`."""
        scopes, children = self.scopes, self.children
        inner, c = children[top]
        if inner not in children or (c in children and uniform() < 0.5):
            inner, c = c, inner
        if inner not in children:
            return
        a, b = children[inner][:: 1 if uniform() < 0.5 else -1]
        A, B, C = scopes[a], scopes[b], scopes[c]
        if self.maximised and not self.maximised | {ROW} >= A | B | C:
            return
        size = self.count_cells(AC := (A | C) & (B | scopes[top]))
        lower = self._estimate_node_cost(A, C, sizes[a], sizes[c], size)
        upper = self._estimate_node_cost(AC, B, size, sizes[b], sizes[top])
        threshold = (costs[inner] + costs[top]) / (1 - uniform()) ** temperature
        if lower + upper <= threshold:
            children[top], children[inner] = (inner, b), (a, c)
            scopes[inner], sizes[inner] = AC, size
            costs[top], costs[inner] = upper, lower

    def _copy_tree(self) -> "ContractionTree":
        tree = copy.copy(self)
        tree.scopes, tree.children = list(self.scopes), dict(self.children)
        return tree

    def _estimate_node_costs(self, sizes: Sequence[int]) -> dict[int, float]:
        scopes = self.scopes
        return {
            node: self._estimate_node_cost(
                scopes[a], scopes[b], sizes[a], sizes[b], sizes[node]
            )
            for node, (a, b) in self.children.items()
        }

    def _estimate_node_cost(
        self, x: Scope, y: Scope, x_size: int, y_size: int, size: int
    ) -> float:
        """Estimate one contraction, from its operands and the size of its result."""
        terms, x_rows, y_rows = self.count_cells(x | y), ROW in x, ROW in y
        if not (x_rows or y_rows):
            return terms / 64  # done once for a chunk of rows
        if self.maximised:  # a maximum cannot use a matrix product
            return 2 * terms - size / 2
        moved = x_size * x_rows + y_size * y_rows + size
        return (
            min(terms, estimate_product_cost(moved, terms, x_rows and y_rows))
            + size / 2
        )

    def _eliminate_variables(self) -> None:
        """Build the tree of variable elimination, the smallest factors first."""
        scopes = self.scopes
        nodes_by_axis: dict[int, set[int]] = defaultdict(set)
        for node, scope in enumerate(scopes):
            for axis in scope:
                nodes_by_axis[axis].add(node)
        for variable in find_elimination_order(scopes, self._sizes, self.maximised):
            bucket = [
                (self.count_cells(scopes[node]), node)
                for node in nodes_by_axis[variable]
            ]
            heapq.heapify(bucket)
            while len(bucket) > 1:
                pair = heapq.heappop(bucket)[1], heapq.heappop(bucket)[1]
                axes = scopes[pair[0]] | scopes[pair[1]]
                for axis in axes:
                    nodes_by_axis[axis].difference_update(pair)
                node = len(scopes)
                scopes.append(
                    frozenset(a for a in axes if a == ROW or nodes_by_axis[a])
                )
                self.children[node] = pair
                for axis in scopes[node]:
                    nodes_by_axis[axis].add(node)
                heapq.heappush(bucket, (self.count_cells(scopes[node]), node))


def find_elimination_order(
    scopes: Sequence[Scope], sizes: Sequence[int], last: Scope = frozenset()
) -> list[int]:
    """Return the greedy min-fill order, with ties broken by the smallest factor."""
    neighbours: dict[int, set[int]] = defaultdict(set)
    for scope in scopes:
        for v in scope - {ROW}:
            neighbours[v] |= scope - {v, ROW}

    def score(v: int) -> tuple[bool, float, int, int]:
        adjacent = neighbours[v]
        if len(adjacent) > MAX_SCORED_DEGREE:
            return v in last, math.inf, len(adjacent), v
        fill = sum(len(adjacent - neighbours[u]) - 1 for u in adjacent)
        return v in last, fill, math.prod(sizes[u] for u in adjacent), v

    scores = {v: score(v) for v in neighbours}
    heap, order = sorted(scores.values()), []
    while scores:
        entry = heapq.heappop(heap)
        if scores.get(v := entry[-1]) != entry:
            continue
        del scores[v]
        order.append(v)
        adjacent = neighbours.pop(v)
        for u in adjacent:
            neighbours[u] |= adjacent
            neighbours[u] -= {u, v}
        stale = set(adjacent)
        if 0 < entry[1] < math.inf:  # fill edges change second neighbours' scores
            n_common = Counter(w for u in adjacent for w in neighbours[u])
            stale.update(w for w, count in n_common.items() if count > 1)
        for u in stale:
            scores[u] = score(u)
            heapq.heappush(heap, scores[u])
    return order
