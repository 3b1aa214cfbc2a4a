"""Layer assignment and crossing minimization: the first steps of the Sugiyama layout.

Nodes are numbered from zero. An edge that skips layers gets a dummy node in each of
them, numbered after the real nodes. A segment joins two nodes in adjacent layers, and
an edge's route is the list of nodes on it. See Sugiyama, Tagawa and Toda (1981).
"""

import math
from bisect import bisect, insort
from collections.abc import Sequence
from itertools import count, pairwise
from statistics import fmean

import networkx as nx
import numpy as np
from scipy import sparse
from scipy.optimize import linprog

from .types import Floats

N_SWEEPS = 8
MAX_STARTS = 30
#: Limits random starts times segments, so that large graphs get fewer starts.
MAX_TOTAL_SEGMENTS = 3000

Pairs = Sequence[tuple[int, int]]
Layers = list[list[int]]


def arrange_layers(
    n_nodes: int, edges: Pairs, max_starts: int = MAX_STARTS
) -> tuple[Layers, list[list[int]]]:
    """Return each layer's nodes from left to right, and each edge's route."""
    layer_indices = _assign_layers(n_nodes, edges)
    routes, dummy_nodes = [], count(n_nodes)
    for parent, child in edges:
        skipped = range(layer_indices[parent] + 1, layer_indices[child])
        routes.append([parent, *(next(dummy_nodes) for _ in skipped), child])
        layer_indices.extend(skipped)
    segments = nx.DiGraph(pair for route in routes for pair in pairwise(route))
    layers = _minimize_crossings(segments, layer_indices, max_starts) if edges else []

    # Isolated nodes fill separate rows, which keeps the drawing narrow.
    isolated = [v for v in range(n_nodes) if v not in segments]
    row_length = max([math.isqrt(len(isolated)) + 1, *map(len, layers)])
    layers += [
        isolated[i : i + row_length] for i in range(0, len(isolated), row_length)
    ]
    return layers, routes


def compute_grid_positions(n_nodes: int, edges: Pairs) -> list[tuple[float, int]]:
    """Return a (column, row) for each node, for file formats that store positions.

    Crossings are minimized only among edges between adjacent layers, and only if there
    are at most `MAX_TOTAL_SEGMENTS` of them.
    """
    layer_indices = _assign_layers(n_nodes, edges)
    short_edges = [(u, v) for u, v in edges if layer_indices[v] == layer_indices[u] + 1]
    max_starts = int(len(short_edges) <= MAX_TOTAL_SEGMENTS)
    layers, _ = arrange_layers(n_nodes, short_edges, max_starts)
    width = max(map(len, layers))
    positions = {
        v: ((width - len(layer)) / 2 + column, row)
        for row, layer in enumerate(layers)
        for column, v in enumerate(layer)
    }
    return [positions[v] for v in range(n_nodes)]


def make_difference_matrix(pairs: Pairs, n: int) -> sparse.csr_array:
    """Return the matrix that maps x to x[v] - x[u], for each pair (u, v)."""
    first, second = np.array(pairs, np.intp).reshape(-1, 2).T
    identity = sparse.eye_array(n, format="csr")
    return identity[second] - identity[first]


def _assign_layers(n_nodes: int, edges: Pairs) -> list[int]:
    """Return layer indices that put children below parents and minimize edge length."""
    lengths = make_difference_matrix(edges, n_nodes)
    # The matrix is totally unimodular, so the simplex method's solution is integral.
    solution: Floats = linprog(
        lengths.sum(0) + 0.5 / n_nodes**2,
        -lengths,
        -np.ones(len(edges)),
        method="highs-ds",
    ).x
    return solution.round().astype(int).tolist()


def _minimize_crossings(
    segments: nx.DiGraph, layer_indices: list[int], max_starts: int
) -> Layers:
    """Return the order with the fewest crossings over several random starts."""
    layers: Layers = [[] for _ in range(max(layer_indices) + 1)]
    # A depth-first order separates the components, and has no crossings for a tree.
    for v in nx.dfs_preorder_nodes(segments.to_undirected()):
        layers[layer_indices[v]].append(v)
    best_layers, min_crossings = layers, _count_crossings(segments, layers)
    rng = np.random.default_rng(0)
    for _ in range(min(max_starts, MAX_TOTAL_SEGMENTS // segments.size() + 1)):
        for sweep in range(N_SWEEPS):
            if not min_crossings:
                return best_layers
            layers = _sweep_layers(segments, layers, downward=sweep % 2 == 0)
            if (n_crossings := _count_crossings(segments, layers)) < min_crossings:
                best_layers, min_crossings = layers, n_crossings
        layers = [rng.permutation(layer).tolist() for layer in layers]
    return best_layers


def _sweep_layers(segments: nx.DiGraph, layers: Layers, downward: bool) -> Layers:
    """Sort each layer by the barycentre heuristic, then improve each by sifting."""
    layers = [list(layer) for layer in layers]
    position = {v: i / len(layer) for layer in layers for i, v in enumerate(layer)}
    neighbors = segments.pred if downward else segments.succ
    for layer in layers if downward else layers[::-1]:
        layer.sort(key=lambda v: fmean([position[u] for u in neighbors[v] or [v]]))
        position.update((v, i / len(layer)) for i, v in enumerate(layer))
    for i, layer in enumerate(layers):
        if len(layer) > 1:
            adjacent_layers = layers[max(i - 1, 0) : i] + layers[i + 1 : i + 2]
            layers[i] = _reorder_layer(segments, layer, adjacent_layers)
    return layers


def _reorder_layer(
    segments: nx.DiGraph, layer: list[int], adjacent_layers: Layers
) -> list[int]:
    """Move each node in turn to the position with the fewest crossings (sifting)."""
    # Entry (a, b) counts the crossings of their segments when a is left of b.
    crossings = np.zeros((len(layer), len(layer)))
    for adjacent_layer in adjacent_layers:
        position = {u: i for i, u in enumerate(adjacent_layer)}
        adjacency = np.zeros((len(layer), len(adjacent_layer)))
        for a, v in enumerate(layer):
            neighbors = nx.all_neighbors(segments, v)
            adjacency[a, [position[u] for u in neighbors if u in position]] = 1
        crossings += adjacency @ (adjacency.cumsum(1) - adjacency).T
    swap_costs, order = crossings - crossings.T, list(range(len(layer)))
    for a in range(len(layer)):
        order.remove(a)
        costs = np.append(0, swap_costs[order, a]).cumsum()
        order.insert(costs.argmin(), a)
    return [layer[a] for a in order]


def _count_crossings(segments: nx.DiGraph, layers: Layers) -> int:
    position = {v: i for layer in layers for i, v in enumerate(layer)}
    total = 0
    for layer in layers:
        ends: list[int] = []
        for v in layer:
            for end in sorted(position[u] for u in segments.succ[v]):
                total += len(ends) - bisect(ends, end)
                insort(ends, end)
    return total
