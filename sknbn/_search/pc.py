"""The order-independent PC algorithm, PC-stable (Colombo and Maathuis, 2014)."""

from dataclasses import dataclass
from itertools import combinations, islice

import networkx as nx
import numpy as np

from .._model.graph import Graph
from .._model.types import Floats
from .constraints import Edge, Parents, StructureConstraints, remove_parent
from .selection_bias import IndependenceTester

# The limit per variable and set size. An edge of a hub is also tested from its other
# endpoint, which has fewer neighbours.
MAX_CONDITIONING_SETS = 500
# A conditional test is skipped for low power if its available cases show no marginal
# dependence, and have under this fraction of the G² of all the pair's rows.
MIN_G2_RATIO = 0.2


@dataclass(frozen=True)
class Skeleton:
    """The undirected edges that no test removed, and the separating sets."""

    graph: nx.Graph
    #: For each pair, the minimum over its tests of G² as a z-score.
    strengths: Floats
    #: For a removed edge, the largest p-value and its conditioning set, unless empty.
    separating_sets: dict[frozenset[int], tuple[float, Parents]]


def find_skeleton(
    tester: IndependenceTester,
    constraints: StructureConstraints,
    alpha: float,
    max_conditions: int,
) -> Skeleton:
    """Remove each edge whose endpoints are independent given some neighbours.

    Adjacencies are updated only between sizes of the conditioning set, so that the
    result does not depend on the order of the tests.
    """
    shape, varying = (len(constraints.sizes),) * 2, constraints.varying_variables
    adjacent, required = np.zeros((2, *shape), bool)
    adjacent[np.ix_(varying, varying)] = True
    np.fill_diagonal(adjacent, False)
    for u, v in constraints.required.edges:
        required[u, v] = required[v, u] = True
    strengths, marginal_g2 = np.full(shape, np.inf), np.zeros(shape)
    separating_sets: dict[frozenset[int], tuple[float, Parents]] = {}
    for size in range(max_conditions + 1):
        removed = np.zeros_like(adjacent)
        ranked = np.argsort(-strengths, kind="stable")
        for v in np.flatnonzero(adjacent.sum(1) > size).tolist():
            # Marginal tests all use one list, so that the counter's cache is reused.
            others = ranked[v, adjacent[v, ranked[v]]].tolist() if size else varying
            for given in islice(combinations(others, size), MAX_CONDITIONING_SETS):
                results = tester.run_tests(v, given, others)
                is_valid = np.array([u not in given for u in others])
                if not given:
                    marginal_g2[v, others] = results.g2
                elif tester.incomplete_variables.intersection(given):
                    marginal = tester.run_tests(v, given, others, stratify=False)
                    is_weak = marginal.g2 < MIN_G2_RATIO * marginal_g2[v, others]
                    is_valid &= ~is_weak | (marginal.p_values <= alpha)
                z = (results.corrected_g2 - results.dof) / np.sqrt(2 * results.dof + 1)
                np.minimum.at(strengths[v], others, np.where(is_valid, z, np.inf))
                p_values = results.p_values
                independent = np.flatnonzero(is_valid & (p_values > alpha))
                removed[v, np.take(others, independent)] = True
                for i in independent.tolist() if given else ():
                    pair, entry = frozenset((v, others[i])), (p_values[i], given)
                    separating_sets[pair] = max(separating_sets.get(pair, entry), entry)
        adjacent &= ~(removed | removed.T) | required
        strengths = np.minimum(strengths, strengths.T).round(6)
    graph = nx.from_numpy_array(adjacent | required)
    return Skeleton(graph, strengths, separating_sets)


def orient_skeleton(skeleton: Skeleton, constraints: StructureConstraints) -> Graph:
    """Orient every edge, and drop the weakest parents of a family over the limits.

    This is Dor and Tarsi's (1992) extension of a partially directed graph, which
    removes one sink at a time. If the tests contradict each other so that no consistent
    extension exists, it takes the sink that creates the fewest new v-structures.
    """
    oriented = _orient_v_structures(skeleton, constraints)
    remaining, parents = skeleton.graph.copy(), dict[int, Parents]()

    def count_new_v_structures(sink: int) -> int:
        return sum(
            not (remaining.has_edge(a, b) or {a, b} <= oriented.pred[sink].keys())
            for a, b in combinations(remaining[sink], 2)
        )

    costs = {v: count_new_v_structures(v) for v in remaining}
    while costs:
        v = min((v for v in costs if not oriented.succ[v]), key=costs.__getitem__)
        neighbours = sorted(remaining[v])
        parents[v] = tuple(u for u in neighbours if not constraints.forbidden[u, v])
        removable = constraints.get_removable_parents(v, parents[v])
        removable.sort(key=skeleton.strengths[v].item)
        while not constraints.is_within_limits(v, parents[v]):
            parents[v] = remove_parent(parents[v], removable.pop(0))
        remaining.remove_node(v)
        oriented.remove_node(v)
        del costs[v]
        costs.update((u, count_new_v_structures(u)) for u in neighbours)
    return Graph(tuple(parents[v] for v in sorted(parents)))


def _orient_v_structures(
    skeleton: Skeleton, constraints: StructureConstraints
) -> nx.DiGraph:
    """Orient the constrained edges, then the v-structures from the strongest down.

    An orientation is skipped if it is forbidden or would close a cycle.
    """
    graph, strengths = skeleton.graph, skeleton.strengths
    v_structures = sorted(
        (-min(strengths[a, v], strengths[b, v]), a, b, v)
        for v in graph
        for a, b in combinations(graph[v], 2)
        if not graph.has_edge(a, b)
        and v not in skeleton.separating_sets.get(frozenset((a, b)), (0, ()))[1]
    )
    orientation_candidates = [[edge] for edge in constraints.required.edges]
    orientation_candidates += [
        [(v, u)]
        for u, v in sorted(graph.to_directed().edges)
        if constraints.forbidden[u, v]
    ]
    orientation_candidates += [[(a, v), (b, v)] for _, a, b, v in v_structures]
    oriented = nx.empty_graph(len(graph), nx.DiGraph)
    for edges in orientation_candidates:
        if not any(
            constraints.forbidden[u, v] or nx.has_path(oriented, v, u) for u, v in edges
        ):
            oriented.add_edges_from(edges)
    return oriented


def find_reversible_edges(graph: Graph) -> list[Edge]:
    """Return the edges that are undirected in the CPDAG (Chickering, 1995)."""
    positions = {v: position for position, v in enumerate(graph.order)}
    compelled: dict[int, set[int]] = {}
    for v in graph.order:
        compelled[v] = parents = set(graph.parents[v])
        if parents:
            last = max(parents, key=positions.__getitem__)
            if compelled[last] <= parents <= set(graph.get_family(last)):
                compelled[v] = compelled[last]
    return [(u, v) for u, v in graph.edges if u not in compelled[v]]
