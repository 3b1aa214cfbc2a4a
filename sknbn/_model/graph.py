"""Directed acyclic graphs over numbered variables."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from graphlib import TopologicalSorter

import networkx as nx

from .messages import format_items
from .serialization import check_loaded, stored
from .types import Name


@stored("Graph", "parents")
@dataclass(frozen=True)
class Graph:
    """A DAG, as each variable's parents in ascending order."""

    parents: tuple[tuple[int, ...], ...]

    def to_networkx(self, names: Sequence[Name]) -> nx.DiGraph:
        """Return a networkx graph in which variable `v` is the node `names[v]`."""
        graph = nx.DiGraph()
        graph.add_nodes_from(names)
        graph.add_edges_from((names[u], names[v]) for u, v in self.edges)
        return graph

    def __len__(self) -> int:
        return len(self.parents)

    @property
    def edges(self) -> list[tuple[int, int]]:
        """The (parent, child) pairs."""
        return [(u, v) for v, parents in enumerate(self.parents) for u in parents]

    @cached_property
    def order(self) -> list[int]:
        """The variables in topological order."""
        return list(TopologicalSorter(dict(enumerate(self.parents))).static_order())

    def get_family(self, variable: int) -> tuple[int, ...]:
        """Return the axes of a variable's CPT: its parents, then the variable."""
        return (*self.parents[variable], variable)

    def find_descendants(self, variables: Collection[int]) -> set[int]:
        """Return `variables` and all their descendants."""
        descendants = set(variables)
        for v in self.order:
            if not descendants.isdisjoint(self.parents[v]):
                descendants.add(v)
        return descendants

    def validate(self) -> None:
        """Raise `ValueError` if parents are out of range, unsorted or form a cycle."""
        ascending = all(list(p) == sorted(set(p)) for p in self.parents)
        in_range = sorted(self.order) == list(range(len(self)))
        check_loaded(
            ascending and in_range,
            f"Graph.parents must be strictly ascending indices below {len(self)}; got "
            f"{format_items(self.parents)}.",
        )


def find_reachable(
    start: Collection[int], get_neighbors: Callable[[int], Iterable[int]]
) -> set[int]:
    """Return the nodes in `start` and all nodes that are reachable from them."""
    reached, stack = set(start), list(start)
    while stack:
        unvisited = set(get_neighbors(stack.pop())) - reached
        reached |= unvisited
        stack += unvisited
    return reached
