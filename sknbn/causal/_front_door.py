"""The front-door criterion: mediators that identify an effect despite confounding."""

from collections.abc import Iterable

import networkx as nx

from .._model.types import Name
from ._graph import find_ancestors, find_descendants, hide_outgoing_edges


def find_mediators(
    graph: nx.DiGraph, treatment: Name, outcome: Name, observed: Iterable[Name]
) -> set[Name] | None:
    """Find a set that satisfies the front-door criterion (Pearl, 2009), or None.

    1. It intercepts every directed path from the treatment to the outcome.
    2. No back-door path from the treatment to it is open.
    3. The treatment blocks every back-door path from it to the outcome.

    If any set satisfies all three, so does the maximal set that satisfies 2 and 3. That
    set is then pruned, because each mediator multiplies the number of strata.
    """
    back_door_graph = hide_outgoing_edges(graph, [treatment])
    mediators = set(observed) - _find_d_connected(back_door_graph, treatment)
    mediators.discard(outcome)
    # Removing a mediator restores its outgoing edges, which may confound others.
    while confounded := mediators & _find_d_connected(
        hide_outgoing_edges(back_door_graph, mediators), outcome
    ):
        mediators -= confounded

    if treatment in find_ancestors(hide_outgoing_edges(graph, mediators), [outcome]):
        return None

    # Keep the last mediator on each path to the outcome, if it is a descendant of the
    # treatment or is connected to one through common ancestors.
    blocked_graph = hide_outgoing_edges(back_door_graph, mediators)
    unblocked = find_ancestors(blocked_graph, [outcome])
    last_mediators = {v for v in mediators if not unblocked.isdisjoint(graph[v])}
    ancestors = find_ancestors(back_door_graph, last_mediators)
    skeleton = back_door_graph.subgraph(ancestors).to_undirected()
    affected = last_mediators & find_descendants(graph, [treatment])
    return last_mediators & find_descendants(skeleton, affected)


def _find_d_connected(graph: nx.DiGraph, node: Name) -> set[Name]:
    """Return the nodes that are d-connected to `node` given the empty set."""
    return find_descendants(graph, find_ancestors(graph, [node]))
