"""The constraints on the graph that a search returns."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

import numpy as np

from .._model.configurations import MAX_TABLE_CELLS
from .._model.graph import Graph
from .._model.types import Mask

#: A variable's parents, in ascending order.
Parents: TypeAlias = tuple[int, ...]
#: (child, parents).
Family: TypeAlias = tuple[int, Parents]
#: (parent, child).
Edge: TypeAlias = tuple[int, int]


@dataclass(frozen=True, eq=False)
class StructureConstraints:
    """Required and forbidden edges, and the limits on the size of a family."""

    sizes: Sequence[int]
    required: Graph
    #: Shaped (parents, children).
    forbidden: Mask
    max_parents: float
    #: Variables with at most one observed state. They get only required edges.
    constant_variables: frozenset[int]
    #: The variable to be predicted, whose edges have higher prior odds.
    target: int | None = None
    #: Whether every family must fit a CPT, which is not so with regression nodes.
    requires_tables: bool = True

    @cached_property
    def varying_variables(self) -> list[int]:
        """The variables that are not constant."""
        return [v for v in range(len(self.sizes)) if v not in self.constant_variables]

    @cached_property
    def permitted(self) -> Mask:
        """The edges that a search may add, shaped (parents, children)."""
        permitted = ~(self.forbidden | np.eye(len(self.sizes), dtype=bool))
        constant = list(self.constant_variables)
        permitted[constant] = permitted[:, constant] = False
        return permitted

    def count_cells(self, child: int, parents: Parents) -> int:
        """Return the number of cells in a family's CPT."""
        return math.prod([self.sizes[v] for v in (*parents, child)])

    def is_within_limits(self, child: int, parents: Parents) -> bool:
        """Return whether a family meets `max_parents` and the limit on CPT size."""
        return (
            len(parents) <= self.max_parents
            and self.count_cells(child, parents) <= MAX_TABLE_CELLS
        )

    def get_removable_parents(self, child: int, parents: Parents) -> list[int]:
        """Return the parents that are not required."""
        return [u for u in parents if u not in self.required.parents[child]]


def add_parent(parents: Parents, parent: int) -> Parents:
    """Return `parents` with `parent` inserted in order."""
    return tuple(sorted((*parents, parent)))


def remove_parent(parents: Parents, parent: int) -> Parents:
    """Return `parents` without `parent`."""
    index = parents.index(parent)
    return parents[:index] + parents[index + 1 :]
