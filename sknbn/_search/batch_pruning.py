"""Pruning many similar graphs, with one shared elimination order.

Finding an elimination order is much slower than evaluating one. So the cost of each
graph is evaluated under the order of a reference graph that is already tractable.
"""

import math
from collections.abc import Sequence
from functools import cache

from .._inference.exact.tree import ContractionTree
from .._model.graph import Graph
from .pruning import (
    DEFAULT_MAX_CELLS,
    add_feasible_edges,
    compute_edge_gains,
    compute_factor_sizes,
)
from .scorer import Scorer


def prune_graphs(
    reference: Graph, graphs: Sequence[Graph], scorer: Scorer, max_cells: int | None
) -> list[Graph]:
    """Prune each graph until inference makes no factor of over `max_cells` cells.

    With None, the limit is `DEFAULT_MAX_CELLS`, and the total cells may be at most that
    or twice those of `reference`, whichever is larger. Either limit on one factor is
    raised to the largest factor of `reference`.
    """
    sizes, required = scorer.constraints.sizes, scorer.constraints.required
    order = _EliminationOrder(reference, sizes)
    reference_cells = order.compute_message_sizes(reference)
    limit = max(max_cells or DEFAULT_MAX_CELLS, *reference_cells)
    default_total = max(DEFAULT_MAX_CELLS, 2 * sum(reference_cells))
    max_total = math.inf if max_cells else default_total

    def is_within_limits(cells: list[int]) -> bool:
        return max(cells) <= limit and sum(cells) <= max_total

    def is_feasible(graph: Graph) -> bool:
        return is_within_limits(order.compute_message_sizes(graph))

    def prune_graph(graph: Graph) -> Graph:
        if is_feasible(graph) or is_within_limits(compute_factor_sizes(graph, sizes)):
            return graph
        ranked = list(compute_edge_gains(graph, scorer))
        return add_feasible_edges(required, ranked, is_feasible)

    return [*map(prune_graph, graphs)]


class _EliminationOrder:
    """Simulates bucket elimination on scopes, each a bit mask of variables."""

    def __init__(self, reference: Graph, sizes: Sequence[int]) -> None:
        tree = ContractionTree(
            [frozenset(reference.get_family(v)) for v in range(len(reference))], sizes
        )
        scopes = tree.scopes
        eliminated = (
            v
            for result, left, right in sorted(tree.iterate_steps())
            for v in sorted((scopes[left] | scopes[right]) - scopes[result])
        )
        order = list(dict.fromkeys([*eliminated, *range(len(reference))]))
        #: Each variable's bit; the first to be eliminated has the highest.
        self._bits = {v: bit for bit, v in enumerate(reversed(order))}
        sizes_by_bit = [sizes[v] for v in reversed(order)]

        @cache
        def count_cells(scope: int) -> int:
            bit = scope.bit_length() - 1
            return sizes_by_bit[bit] * count_cells(scope ^ 1 << bit) if scope else 1

        self._count_cells = count_cells

    def compute_message_sizes(self, graph: Graph) -> list[int]:
        """Return the size of the factor that eliminating each variable leaves.

        These estimate `compute_factor_sizes`, without the search for an order.
        """
        buckets, sizes = [0] * (len(graph) + 1), []
        for v in range(len(graph)):
            scope = sum(1 << self._bits[u] for u in graph.get_family(v))
            buckets[scope.bit_length()] |= scope
        for bit in reversed(range(len(graph))):
            scope = buckets[bit + 1] & ~(1 << bit)
            buckets[scope.bit_length()] |= scope
            sizes.append(self._count_cells(scope) if scope.bit_count() < 64 else 2**64)
        return sizes
