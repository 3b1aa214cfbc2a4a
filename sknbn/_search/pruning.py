"""Pruning a learned graph until exact inference on it is tractable.

The cost of inference is measured by the sizes, in cells, of the intermediate factors of
variable elimination. First, a second search with a penalty on CPT size may replace the
graph. Then, as in Kruskal's algorithm, edges are added in descending order of score
gain, and an edge that would exceed the limit on cost is skipped.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import chain
from operator import itemgetter

import networkx as nx
import numpy as np

from .._inference.exact.tree import ContractionTree
from .._model.graph import Graph
from .constraints import Edge, Family, Parents, add_parent, remove_parent
from .order_search import OrderBasedSearch
from .scorer import Scorer

# The default limit on one factor. A total of this many cells is always acceptable.
DEFAULT_MAX_CELLS = 2**16
# An edge that gains less per row, in nats, is weak. By default, all the weak edges
# together may at most double the total cells of the factors.
WEAK_GAIN_PER_ROW = 0.02
# The number of cost evaluations, times the number of variables.
COST_EVALUATION_BUDGET = 250_000
# The second search's penalty per CPT cell and row, in nats.
CELL_PENALTY = 2e-6
# Its result is accepted if it loses less than this fraction of the score gain.
MAX_REDUCTION_LOSS = 0.01


def prune_edges(graph: Graph, scorer: Scorer, max_cells: int | None) -> Graph:
    """Remove edges until inference makes no factor of over `max_cells` cells.

    With None, the limit is `DEFAULT_MAX_CELLS`, the cost of weak edges is limited too,
    and edges may be reversed to make CPTs smaller.
    """
    sizes, required = scorer.constraints.sizes, scorer.constraints.required
    if max_cells is None:
        graph = _reduce_table_sizes(graph, scorer)
        if sum(compute_factor_sizes(graph, sizes)) <= DEFAULT_MAX_CELLS:
            return graph
    elif max(compute_factor_sizes(graph, sizes)) <= max_cells:
        return graph
    # Required edges stay, even if they exceed the limit.
    limit = max(max_cells or DEFAULT_MAX_CELLS, *compute_factor_sizes(required, sizes))
    gains = compute_edge_gains(graph, scorer)
    ranked = list(gains)
    min_gain = WEAK_GAIN_PER_ROW * scorer.records.weights.sum()
    n_strong = len(ranked) if max_cells else sum(g >= min_gain for g in gains.values())

    def make_cost_check(max_total: float) -> Callable[[Graph], bool]:
        return lambda trial: (
            max(cells := compute_factor_sizes(trial, sizes)) <= limit
            and sum(cells) <= max_total
        )

    graph = add_feasible_edges(required, ranked[:n_strong], make_cost_check(math.inf))
    max_total = max(DEFAULT_MAX_CELLS, 2 * sum(compute_factor_sizes(graph, sizes)))
    return add_feasible_edges(graph, ranked[n_strong:], make_cost_check(max_total))


def compute_lost_fraction(original: Graph, pruned: Graph, scorer: Scorer) -> float:
    """Return the fraction of `original`'s gain over the empty graph that is lost."""
    if original == pruned:
        return 0.0
    graphs = original, pruned, Graph(((),) * len(original))
    before, after, empty = map(scorer.score_graph, graphs)
    return (before - after) / (before - min(empty, after)) if before > after else 0.0


def compute_factor_sizes(graph: Graph, sizes: Sequence[int]) -> list[int]:
    """Return the size of each intermediate factor of exact inference.

    The list starts with an extra 0, so that its maximum is always defined.
    """
    scopes = [frozenset(graph.get_family(v)) for v in range(len(graph))]
    tree = ContractionTree(scopes, sizes)
    return [0, *map(tree.count_cells, tree.scopes[len(scopes) :])]


def compute_edge_gains(graph: Graph, scorer: Scorer) -> dict[Edge, float]:
    """Return each removable edge's score gain, given its family's stronger edges.

    Parents are removed one at a time, the weakest first (backward elimination). Given
    all the other parents instead, two redundant ones would both appear to gain nothing.
    The result is in descending order of gain.
    """
    parents, gains, max_gains = list(graph.parents), {}, dict[int, float]()
    while losses := scorer.compute_removal_losses(parents):
        reduced_children = set()
        for u, v in sorted(losses, key=losses.__getitem__):
            if v not in reduced_children:
                reduced_children.add(v)
                parents[v] = remove_parent(parents[v], u)
                # The gain of a parent removed earlier may depend on u, as in an XOR.
                gain = max(losses[u, v], max_gains.get(v, -math.inf))
                gains[u, v] = max_gains[v] = gain
    # Among equal gains, the edge that was removed last comes first.
    return dict(sorted(gains.items(), key=itemgetter(1))[::-1])


def add_feasible_edges(
    graph: Graph, edges: list[Edge], is_feasible: Callable[[Graph], bool]
) -> Graph:
    """Add `edges` in order, skipping those that make the graph infeasible.

    To save calls of `is_feasible`, edges are tried in batches, whose size doubles after
    a success and halves after a failure.
    """
    n_evaluations, batch_size = COST_EVALUATION_BUDGET // len(graph), len(edges)
    while edges:
        n_evaluations -= 1
        # This exceeds 1 if too few evaluations remain to try each edge separately.
        min_batch_size = 1 + 2 * len(edges) // max(n_evaluations, 1)
        batch = edges[: max(batch_size, min_batch_size)]
        if is_feasible(trial := _add_edges(graph, batch)):
            graph, edges, batch_size = trial, edges[len(batch) :], 2 * len(batch)
        elif len(batch) > min_batch_size:
            batch_size = len(batch) // 2
        else:
            if len(batch) > 1:
                trial = _add_edges(graph, _find_bridges(graph, batch))
                graph = trial if is_feasible(trial) else graph
            edges, batch_size = edges[len(batch) :], 1
    return graph


class _CellPenaltyScorer(Scorer):
    """Wraps a scorer to penalize CPT cells, and to allow only a graph's skeleton."""

    def __init__(self, scorer: Scorer, graph: Graph) -> None:
        nonadjacent = np.ones_like(scorer.constraints.forbidden)
        for u, v in graph.edges:
            nonadjacent[u, v] = nonadjacent[v, u] = False
        forbidden = scorer.constraints.forbidden | nonadjacent
        self.constraints = replace(scorer.constraints, forbidden=forbidden)
        self.records, self._scorer = scorer.records, scorer
        self._n_scored_before = scorer.n_scored
        self._cell_penalty = CELL_PENALTY * scorer.records.weights.sum()

    @property
    def n_scored(self) -> int:
        return self._scorer.n_scored - self._n_scored_before

    def filter_addable(
        self, child: int, parents: Parents, candidates: Iterable[int]
    ) -> list[int]:
        adjacent = (u for u in candidates if self.constraints.permitted[u, child])
        return self._scorer.filter_addable(child, parents, adjacent)

    def score_families(self, families: Sequence[Family]) -> list[float]:
        scores = self._scorer.score_families(families)
        return [
            score - self._cell_penalty * self.constraints.count_cells(*family)
            for family, score in zip(families, scores, strict=True)
        ]


def _reduce_table_sizes(graph: Graph, scorer: Scorer) -> Graph:
    """Search again with a penalty per CPT cell, and accept a result that loses little.

    With many rows, the score barely penalizes large CPTs. A search may then keep a
    wrongly oriented edge and compensate with extra parents, which no subgraph undoes.
    """
    constraints = scorer.constraints
    n_cells = sum(
        constraints.count_cells(*family) for family in enumerate(graph.parents)
    )
    if n_cells <= DEFAULT_MAX_CELLS:
        return graph
    penalized = _CellPenaltyScorer(scorer, graph)
    search = OrderBasedSearch(penalized, 0, np.random.default_rng(0), lambda: None)
    smaller = search.find_graph(constraints.required, n_iter_no_change=2)
    loss = compute_lost_fraction(graph, smaller, scorer)
    return smaller if loss < MAX_REDUCTION_LOSS else graph


def _add_edges(graph: Graph, edges: Sequence[Edge]) -> Graph:
    parents = list(graph.parents)
    for u, v in edges:
        parents[v] = add_parent(parents[v], u)
    return Graph(tuple(parents))


def _find_bridges(graph: Graph, edges: Sequence[Edge]) -> list[Edge]:
    """Return the `edges` that close no undirected cycle, and so add little cost."""
    components, bridges = nx.utils.UnionFind(), set()
    for u, v in chain(graph.edges, edges):
        if components[u] != components[v]:
            components.union(u, v)
            bridges.add((u, v))
    return [edge for edge in edges if edge in bridges]
