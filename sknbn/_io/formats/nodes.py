"""The writers' representation of a network: text labels and node positions."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import product

from ..._data.schema import Schema
from ..._distributions.network import Network
from ..._model.layers import compute_grid_positions
from ..._model.types import Floats

#: A node's size in pixels, and the grid spacing as a multiple of that size.
NODE_WIDTH, NODE_HEIGHT, COLUMN_SPACING, ROW_SPACING = 100, 40, 1.4, 2.5


@dataclass
class Node:
    """A variable and its CPT. `x` and `y` are its center, from the top left."""

    name: str
    states: list[str]
    table: Floats
    x: int
    y: int
    parents: list["Node"] = field(default_factory=list)

    def format_rows(
        self, separator: str = " "
    ) -> Iterator[tuple[tuple[str, ...], str]]:
        """Yield each parent configuration, the last fastest, and its formatted row."""
        configurations = product(*(parent.states for parent in self.parents))
        for labels, row in zip(configurations, self.table, strict=True):
            yield labels, separator.join(map(repr, row.tolist()))


def make_nodes(schema: Schema, network: Network) -> list[Node]:
    """Return the nodes, in the order of the variables."""
    graph, nodes = network.graph, []
    for (name, labels), table, (column, row) in zip(
        schema.states.items(),
        network.tables,
        compute_grid_positions(len(graph), graph.edges),
        strict=True,
    ):
        x, y = (
            round(NODE_WIDTH * (1 + COLUMN_SPACING * column)),
            round(NODE_HEIGHT * (1 + ROW_SPACING * row)),
        )
        nodes.append(Node(str(name), [*map(str, labels)], table, x, y))
    for parent, child in graph.edges:
        nodes[child].parents.append(nodes[parent])
    return nodes
