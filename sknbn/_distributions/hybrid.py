"""A Bayesian network with regression nodes, and so perhaps continuous variables."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np

from .._model.graph import Graph
from .._model.serialization import check_loaded, check_loaded_array, stored
from .._model.types import Floats
from .base import ConditionalDistribution
from .network import Network
from .regression import CONTINUOUS, RegressionDistribution


@stored("HybridNetwork", "graph", "distributions", "bin_edges", "fixed_values")
@dataclass(frozen=True, eq=False)
class HybridNetwork:
    """An immutable network. Its rows are floats, shaped (variables, rows).

    A `ConditionalDistribution` has a discrete child and discrete parents.
    """

    graph: Graph
    distributions: Sequence[ConditionalDistribution | RegressionDistribution]
    #: For each continuous variable, the inner edges of the bins that report it.
    bin_edges: Mapping[int, Floats]
    #: The value of each variable that an intervention has set. It has no parents, and
    #: its distribution is not used.
    fixed_values: Mapping[int, float] = field(default_factory=dict)

    @cached_property
    def sizes(self) -> tuple[int, ...]:
        """Each variable's number of states, or of bins."""
        return tuple(
            len(self.bin_edges[v]) + 1 if v in self.bin_edges else distribution.size
            for v, distribution in enumerate(self.distributions)
        )

    @cached_property
    def regressions(self) -> dict[int, RegressionDistribution]:
        """The regression nodes, by variable."""
        items = enumerate(self.distributions)
        return {v: d for v, d in items if isinstance(d, RegressionDistribution)}

    @property
    def n_cells(self) -> int:
        """The size of the network, as that of a table for each variable and edge."""
        edge_cells = sum(self.sizes[u] * self.sizes[v] for u, v in self.graph.edges)
        return sum(self.sizes) + edge_cells

    def with_parts(
        self, count_based: Network, regressions: Mapping[int, RegressionDistribution]
    ) -> Self:
        """Return the graph with `regressions`, and otherwise those of `count_based`."""
        items = enumerate(count_based.distributions)
        return replace(self, distributions=[regressions.get(v, d) for v, d in items])

    def with_parameters(self, parameters: Sequence[Floats]) -> Self:
        """Replace the parameters of all distributions but the regressions."""
        distributions = [
            d.with_parameters(rows) if isinstance(d, ConditionalDistribution) else d
            for d, rows in zip(self.distributions, parameters, strict=True)
        ]
        return replace(self, distributions=distributions)

    def validate(self) -> None:
        """Raise `ValueError` unless the distributions match the graph."""
        sizes = [d.size for d in self.distributions]
        for parents, d in zip(self.graph.parents, self.distributions, strict=True):
            expected = tuple(sizes[p] for p in parents)
            check_loaded(
                tuple(d.parent_sizes) == expected,
                f"parent_sizes must be {expected}; got {d.parent_sizes}.",
            )
        continuous = {v for v, size in enumerate(sizes) if size == CONTINUOUS}
        check_loaded(
            self.bin_edges.keys() == continuous,
            f"bin_edges must have the keys {continuous}; got {set(self.bin_edges)}.",
        )
        for edges in self.bin_edges.values():
            check_loaded_array(edges, [len(edges)], "bin_edges")

    def log_prob(self, variable: int, values: Floats) -> Floats:
        """Return each row's log P(variable | parents)."""
        if variable in self.fixed_values:
            return np.where(values[variable] == self.fixed_values[variable], 0, -np.inf)
        distribution = self.distributions[variable]
        family = [values[u] for u in self.graph.get_family(variable)]
        if isinstance(distribution, ConditionalDistribution):
            return distribution.log_prob([codes.astype(np.intp) for codes in family])
        return distribution.log_prob(family)

    def intervene(self, values: Mapping[int, float]) -> Self:
        """Apply the do-operator: fix these variables, and remove their parents."""
        parents = tuple(
            () if v in values else p for v, p in enumerate(self.graph.parents)
        )
        fixed_values = {**self.fixed_values, **values}
        return replace(self, graph=Graph(parents), fixed_values=fixed_values)
