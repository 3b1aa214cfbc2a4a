"""The back-door criterion: adjustment sets that remove confounding."""

from collections.abc import Iterable, Mapping
from typing import Any

import networkx as nx

from .._model.types import Name
from ._graph import (
    check_treatment_and_outcome,
    copy_graph,
    find_ancestors,
    find_descendants,
    hide_outgoing_edges,
    read_nodes,
)


def is_adjustment_set(
    dag: Any, treatment: Name, outcome: Name, covariates: Any
) -> bool:
    """Test whether adjusting for `covariates` identifies the treatment's effect.

    This is the back-door criterion (Pearl, 2009), tested in six steps:

    1. No covariate may be a descendant of the treatment.
    2. Keep the treatment, the outcome, the covariates and their ancestors.
    3. Delete the edges that leave the treatment.
    4. Moralize: connect the parents of each node.
    5. Make the edges undirected.
    6. Remove the covariates: the treatment and the outcome must be disconnected.

    Parameters
    ----------
    dag : edge list, networkx.DiGraph or pgmpy DAG
        The causal graph.
    treatment, outcome : name
        Two distinct nodes of `dag`.
    covariates : name or collection of names
        The variables to adjust for. The treatment and the outcome never qualify.

    Returns
    -------
    bool

    Examples
    --------
    >>> from sknbn.causal import is_adjustment_set
    >>> dag = [("age", "drug"), ("age", "cure"), ("drug", "level"), ("level", "cure")]
    >>> is_adjustment_set(dag, "drug", "cure", ["age"])
    True
    >>> is_adjustment_set(dag, "drug", "cure", ["age", "level"])
    False
    """
    graph = copy_graph(dag)
    check_treatment_and_outcome(graph, treatment, outcome)
    adjusted = read_nodes(graph, "covariates", covariates)
    if outcome in adjusted or adjusted & find_descendants(graph, [treatment]):
        return False
    moral_graph = _make_back_door_moral_graph(graph, treatment, [outcome, *adjusted])
    moral_graph.remove_nodes_from(adjusted)
    return not nx.has_path(moral_graph, treatment, outcome)


def find_adjustment_set(
    dag: Any, treatment: Name, outcome: Name, hidden: Any = ()
) -> set[Name] | None:
    """Find a minimum adjustment set that satisfies the back-door criterion.

    Parameters
    ----------
    dag : edge list, networkx.DiGraph or pgmpy DAG
        The causal graph.
    treatment, outcome : name
        Two distinct nodes of `dag`.
    hidden : name or collection of names, optional
        Latent (unobserved) variables, which cannot be adjusted for.

    Returns
    -------
    set or None
        Of the smallest sets, the one nearest to the outcome. The empty set means
        that no adjustment is needed; None means that no valid set exists.

    Examples
    --------
    >>> from sknbn.causal import find_adjustment_set
    >>> dag = [("age", "drug"), ("age", "cure"), ("drug", "cure")]
    >>> find_adjustment_set(dag, "drug", "cure")
    {'age'}
    >>> find_adjustment_set(dag, "age", "cure")
    set()
    >>> find_adjustment_set(dag, "drug", "cure", hidden=["age"]) is None
    True
    """
    graph = copy_graph(dag)
    check_treatment_and_outcome(graph, treatment, outcome)
    observed = set(graph) - read_nodes(graph, "hidden", hidden)
    return find_min_cost_adjustment_set(
        graph, treatment, outcome, dict.fromkeys(observed, 1)
    )


def find_min_cost_adjustment_set(
    graph: nx.DiGraph, treatment: Name, outcome: Name, costs: Mapping[Name, int]
) -> set[Name] | None:
    """Find the adjustment set of minimum total cost, among the keys of `costs`.

    A minimal set contains only ancestors of the treatment and the outcome, so it is a
    vertex cut of one moral graph. networkx returns the minimum cut nearest to the sink,
    which is unique and constrains the treatment least.
    """
    moral_graph = _make_back_door_moral_graph(graph, treatment, [outcome])
    allowed = costs.keys() - find_descendants(graph, [treatment]) - {outcome}
    # Split each node into an edge from "in" to "out". The default capacity is infinite.
    flow_network = nx.DiGraph()
    for node in moral_graph:
        capacity = {"capacity": costs[node]} if node in allowed else {}
        flow_network.add_edge((node, "in"), (node, "out"), **capacity)
        flow_network.add_edges_from(
            ((node, "out"), (neighbor, "in")) for neighbor in moral_graph[node]
        )
    try:
        _, (source_side, sink_side) = nx.minimum_cut(
            flow_network,
            (treatment, "out"),
            (outcome, "in"),
            flow_func=nx.flow.edmonds_karp,
        )
    except nx.NetworkXUnbounded:
        return None
    return {
        node
        for node in allowed
        if (node, "in") in source_side and (node, "out") in sink_side
    }


def _make_back_door_moral_graph(
    graph: nx.DiGraph, treatment: Name, nodes: Iterable[Name]
) -> nx.Graph:
    """Apply steps 2 to 5 of `is_adjustment_set`."""
    ancestral = graph.subgraph(find_ancestors(graph, [treatment, *nodes]))
    return nx.moral_graph(hide_outgoing_edges(ancestral, [treatment]))
