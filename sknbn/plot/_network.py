"""A layered drawing of a graph."""

from collections.abc import Collection, Iterable
from numbers import Real
from typing import Any

import networkx as nx
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from sklearn.base import BaseEstimator
from sklearn.utils import check_scalar

from .._data.graphs import as_digraph
from .._estimators.unwrap import unwrap_model
from .._model.messages import format_items
from .._model.types import Name
from ._canvas import draw_box, draw_edges, draw_text, measure_text_width, prepare_axes
from ._layout import Layout
from ._style import LINE_HEIGHT, PADDING, PRIMARY_COLOR, PRIMARY_FILL

#: An edge is drawn as an arrow if P(direction | adjacency) is at least this.
MIN_DIRECTION_PROBABILITY = 0.75


def plot_network(
    model: Any,
    *,
    highlight: Iterable[tuple[Name, Name]] | None = None,
    min_probability: float = 0.2,
    ax: Axes | None = None,
) -> Axes:
    """Draw a graph in layers, with parents above their children.

    Parameters
    ----------
    model : fitted estimator or search, edge list, networkx.DiGraph or pgmpy DAG
        The graph, or anything that has one as `dag_`. An edge that a DiGraph has in
        both directions, as in `PCSearch.cpdag_`, is drawn undirected. For
        `AveragedNetworks`, an edge's width is proportional to its posterior
        probability, and it is an arrow if one direction has at least 75% of that.
    highlight : edge list, optional
        Edges of the graph to draw thicker, in orange.
    min_probability : float, default=0.2
        For `AveragedNetworks`, less probable edges are omitted unless highlighted.
    ax : matplotlib.axes.Axes, optional
        The drawing, text included, is scaled to fit it. By default, a new figure
        that shows the graph at full size.

    Returns
    -------
    matplotlib.axes.Axes

    See Also
    --------
    plot_posteriors : The same graph, with posterior probabilities in its nodes.

    Examples
    --------
    >>> from sknbn.datasets import load_asia
    >>> from sknbn.plot import plot_network
    >>> ax = plot_network(load_asia(), highlight=[("smoke", "lung")])
    >>> [text.get_text() for text in ax.texts]
    ['asia', 'smoke', 'bronc', 'dysp', 'lung', 'tub', 'xray']
    """
    check_scalar(min_probability, "min_probability", Real, min_val=0, max_val=1)
    highlighted = _read_edges(() if highlight is None else highlight)
    probabilities = None
    # An undirected edge is laid out in one direction, and may be highlighted in either.
    both_directions = {*highlighted, *((v, u) for u, v in highlighted)}
    if isinstance(model, BaseEstimator):
        model = unwrap_model(model, "dag_").model
        if hasattr(model, "edge_probabilities_"):
            model = _make_consensus_graph(
                model.edge_probabilities_, min_probability, both_directions
            )
            probabilities = nx.get_edge_attributes(model, "probability")
        else:
            model = model.dag_
    graph = model if isinstance(model, nx.DiGraph) else as_digraph(model)
    dag, undirected = _orient_edges(graph)
    if not dag:
        raise ValueError("The graph has no nodes, so there is nothing to draw.")
    drawn_graph = graph if probabilities is None else graph.to_undirected(as_view=True)
    if unknown_edges := [e for e in highlighted if not drawn_graph.has_edge(*e)]:
        raise ValueError(
            "highlight has edges that are not in the graph: "
            f"{format_items(unknown_edges)}. Give each edge as (parent, child)."
        )

    height = LINE_HEIGHT + PADDING
    sizes = {name: (measure_text_width(name) + 3 * PADDING, height) for name in dag}
    layout = Layout.from_dag(dag, sizes)
    ax = prepare_axes(layout, ax)
    draw_edges(ax, layout, both_directions, undirected, probabilities)
    for name, box in layout.boxes.items():
        draw_box(ax, box, PRIMARY_FILL, PRIMARY_COLOR)
        draw_text(ax, box.intervalx.mean(), box.intervaly.mean(), name, ha="center")
    return ax


def _make_consensus_graph(
    edges: pd.DataFrame,
    min_probability: float,
    highlighted: Collection[tuple[Name, Name]],
) -> nx.DiGraph:
    """Return the graph of probable edges; an undirected edge has both directions."""
    names, directed = edges.index.tolist(), edges.to_numpy()
    adjacency, graph = directed + directed.T, nx.empty_graph(names, nx.DiGraph)
    directed_graph = graph.copy()
    pairs = zip(*np.nonzero((directed >= directed.T) & (adjacency > 0)), strict=True)
    for i, j in sorted(pairs, key=lambda pair: -directed[pair]):
        u, v = names[i], names[j]
        if adjacency[i, j] < min_probability and (u, v) not in highlighted:
            continue
        graph.add_edge(u, v, probability=adjacency[i, j])
        is_directed = directed[i, j] >= MIN_DIRECTION_PROBABILITY * adjacency[i, j]
        # Edges from different graphs may form a cycle, which cannot be layered.
        if is_directed and not nx.has_path(directed_graph, v, u):
            directed_graph.add_edge(u, v)
        else:
            graph.add_edge(v, u, probability=adjacency[i, j])
    return graph


def _orient_edges(graph: nx.DiGraph) -> tuple[nx.DiGraph, set[tuple[Name, Name]]]:
    """Return a DAG to lay out, and the edges that the graph has in both directions."""
    undirected = {(u, v) for u, v in graph.edges() if u != v and graph.has_edge(v, u)}
    dag = nx.DiGraph()
    dag.add_nodes_from(graph)
    dag.add_edges_from(edge for edge in graph.edges() if edge not in undirected)
    rank = {name: i for i, name in enumerate(nx.topological_sort(as_digraph(dag)))}
    dag.add_edges_from((u, v) for u, v in graph.edges() if rank[u] < rank[v])
    return dag, undirected


def _read_edges(edges: Any) -> list[tuple[Name, Name]]:
    """Parse edges one at a time, since both directions together would be a cycle."""
    if isinstance(edges, nx.DiGraph):
        edges = edges.edges()
    elif isinstance(edges, pd.DataFrame):
        edges = edges.to_numpy().tolist()
    return [pair for edge in edges for pair in as_digraph([edge]).edges]
