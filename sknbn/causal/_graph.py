"""Validation and traversal of causal graphs."""

from collections.abc import Iterable
from itertools import chain
from typing import Any

import networkx as nx

from .._data.graphs import as_digraph
from .._model.messages import suggest_name
from .._model.types import Name


def copy_graph(dag: Any) -> nx.DiGraph:
    """Return a mutable `DiGraph` with the nodes and edges of `dag`."""
    source, graph = as_digraph(dag), nx.DiGraph()
    graph.add_nodes_from(source)
    graph.add_edges_from(source.edges())
    return graph


def check_treatment_and_outcome(
    graph: nx.DiGraph, treatment: Name, outcome: Name
) -> None:
    """Raise `ValueError` unless `treatment` and `outcome` are distinct nodes."""
    _check_node(graph, "treatment", treatment)
    _check_node(graph, "outcome", outcome)
    if treatment == outcome:
        raise ValueError(
            f"treatment and outcome are both {treatment!r}. Pass two different nodes."
        )


def read_nodes(graph: nx.DiGraph, parameter: str, names: Any) -> set[Name]:
    """Convert `names`, which is a node, a collection of nodes or None, to a set."""
    if names is None:
        return set()
    is_single_node = (
        names in graph or isinstance(names, str) or not isinstance(names, Iterable)
    )
    nodes = [names] if is_single_node else list(names)
    for node in nodes:
        _check_node(graph, parameter, node)
    return set(nodes)


def find_ancestors(graph: nx.DiGraph, nodes: Iterable[Name]) -> set[Name]:
    """Return `nodes` and their ancestors."""
    return find_descendants(graph.reverse(copy=False), nodes)


def find_descendants(graph: nx.DiGraph, nodes: Iterable[Name]) -> set[Name]:
    """Return `nodes` and their descendants."""
    return set(chain.from_iterable(nx.bfs_layers(graph, list(nodes))))


def hide_outgoing_edges(graph: nx.DiGraph, nodes: Iterable[Name]) -> nx.DiGraph:
    """Return a view of `graph` without the edges that leave `nodes`."""
    return nx.restricted_view(graph, [], list(graph.out_edges(list(nodes))))


def _check_node(graph: nx.DiGraph, parameter: str, name: Name) -> None:
    if name not in graph:
        hint = (
            suggest_name(name, graph) if graph else "The dag is empty; add its edges."
        )
        raise ValueError(
            f"{parameter} names {name!r}, which is not a node of the dag. {hint}"
        )
