"""Coordinate assignment and edge routing: the last steps of the Sugiyama layout.

`_model.layers` assigns the layers and their order. An edge crosses a layer vertically,
at its dummy node, and curves only between layers, so it never intersects a box.
Coordinates are in points, and the y axis points down.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import networkx as nx
import numpy as np
from matplotlib.path import Path
from matplotlib.transforms import Bbox
from scipy import sparse
from scipy.optimize import linprog

from .._model.layers import Layers, Pairs, arrange_layers, make_difference_matrix
from .._model.types import Floats, Name

NODE_SPACING = 14
#: Between parallel edges; also the straight length that an edge has for its arrowhead.
EDGE_SPACING = 9
MIN_LAYER_SPACING = 28
MAX_LAYER_SPACING = 90


@dataclass(frozen=True)
class Layout:
    """A box for each node, a path for each edge, and their bounding box."""

    boxes: dict[Name, Bbox]
    paths: dict[tuple[Name, Name], Path]
    extent: Bbox

    @classmethod
    def from_dag(
        cls, dag: nx.DiGraph, sizes: Mapping[Name, tuple[float, float]]
    ) -> Self:
        """Lay out a graph whose nodes have these widths and heights."""
        indices = {name: v for v, name in enumerate(dag)}
        edges = [(indices[parent], indices[child]) for parent, child in dag.edges]
        layers, routes = arrange_layers(len(dag), edges)
        segments = [pair for route in routes for pair in pairwise(route)]

        widths, heights = np.zeros((2, sum(map(len, layers))))
        widths[: len(dag)], heights[: len(dag)] = zip(*map(sizes.get, dag), strict=True)
        x = _compute_x_coordinates(layers, segments, widths)
        top, bottom = _compute_layer_bounds(layers, segments, x, heights)
        corners = x - widths / 2, (top + bottom - heights) / 2
        boxes = list(map(Bbox.from_bounds, *corners, widths, heights))
        exits = _compute_ports(segments, x, widths)
        entries = _compute_ports([(v, u) for u, v in segments], x, widths)

        def make_path(route: list[int]) -> Path:
            points = [(exits[route[0], route[1]], boxes[route[0]].y1)]
            for u, v in pairwise(route):
                start, end = bottom[u], top[v] - EDGE_SPACING * (v == route[-1])
                middle, x0, x1 = (start + end) / 2, exits[u, v], entries[v, u]
                points += [(x0, start), (x0, middle), (x1, middle), (x1, end)]
            points.append((x1, boxes[route[-1]].y0))
            commands = [Path.LINETO, *[Path.CURVE4] * 3] * (len(route) - 1)
            return Path(points, [Path.MOVETO, *commands, Path.LINETO])

        return cls(
            dict(zip(dag, boxes, strict=False)),
            dict(zip(dag.edges, map(make_path, routes), strict=True)),
            Bbox.union(boxes),
        )


def _compute_x_coordinates(layers: Layers, segments: Pairs, widths: Floats) -> Floats:
    """Minimize the horizontal length of the edges, keeping each layer's order.

    This is a linear program, as in Gansner et al. (1993).
    """
    n, is_dummy = len(widths), widths == 0
    offsets = make_difference_matrix(segments, n)
    # Segments of long edges weigh more. A smaller term breaks ties, by centring each
    # node on its parents and on its children.
    segment_weights = 2.0 ** (abs(offsets) @ is_dummy)
    incidence = sparse.vstack([offsets.T > 0, offsets.T < 0])
    terms = sparse.vstack([offsets, incidence @ offsets])
    costs = np.concatenate([segment_weights, 0.4 / incidence.sum(1).clip(1)])

    adjacent_pairs = [pair for layer in layers for pair in pairwise(layer)]
    spacings = make_difference_matrix(adjacent_pairs, n)
    padded_widths = widths + np.where(is_dummy, EDGE_SPACING, NODE_SPACING)
    min_spacings = abs(spacings) @ padded_widths / 2
    # Each absolute value is replaced by a slack variable that bounds it from above.
    slack = sparse.eye_array(len(costs))
    x = linprog(
        np.concatenate([np.full(n, 1e-4), costs]),
        sparse.block_array([[terms, -slack], [-terms, -slack], [-spacings, None]]),
        np.concatenate([np.zeros(2 * len(costs)), -min_spacings]),
        bounds=[(width / 2, None) for width in widths] + [(0, None)] * len(costs),
    ).x
    return x[:n]


def _compute_layer_bounds(
    layers: Layers, segments: Pairs, x: Floats, heights: Floats
) -> tuple[Floats, Floats]:
    """Return the top and the bottom of each node's layer."""
    horizontal_spans = np.zeros(len(x))
    for u, v in segments:
        horizontal_spans[u] = max(horizontal_spans[u], abs(x[v] - x[u]))
    top, bottom = np.empty((2, len(x)))
    y = 0.0
    for layer in layers:
        top[layer], bottom[layer] = y, y + heights[layer].max()
        # Edges with a long horizontal span need more space, or they overlap.
        spacing = MIN_LAYER_SPACING + horizontal_spans[layer].max() / 10
        y = bottom[layer[0]] + min(spacing, MAX_LAYER_SPACING)
    return top, bottom


def _compute_ports(
    segments: Pairs, x: Floats, widths: Floats
) -> dict[tuple[int, int], float]:
    """Return the x at which each segment leaves its box, ordered to avoid crossings."""
    ports = {}
    for u, neighbors in nx.DiGraph(segments).adjacency():
        step = min(EDGE_SPACING, widths[u] / (len(neighbors) + 1))
        for i, v in enumerate(sorted(neighbors, key=x.__getitem__)):
            ports[u, v] = x[u] + step * (i - (len(neighbors) - 1) / 2)
    return ports
