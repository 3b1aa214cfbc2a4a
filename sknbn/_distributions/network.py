"""A Bayesian network: a graph with a conditional distribution at each node."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from typing import Any, TypeVar

import numpy as np

from .._model.cache import LRUCache
from .._model.evidence import Evidence
from .._model.graph import Graph
from .._model.serialization import check_loaded, stored
from .._model.types import Codes, Floats, Integers
from .base import ConditionalDistribution
from .tabular import TabularDistribution

MAX_CACHED_PLANS, MAX_CACHED_CELLS = 512, 2**24

Derived = TypeVar("Derived")


@stored("BayesianNetwork", "graph", "distributions")
@dataclass(frozen=True, eq=False)
class Network:
    """An immutable discrete Bayesian network, with caches for inference."""

    graph: Graph
    distributions: Sequence[ConditionalDistribution]
    #: Plans of exact inference. They hold no probabilities, so networks that differ
    #: only in their parameters share this cache.
    plans: LRUCache = field(
        default_factory=lambda: LRUCache(MAX_CACHED_PLANS), init=False, repr=False
    )
    #: Recorded passes of exact inference, weighted by their number of cells.
    sweeps: LRUCache = field(
        default_factory=lambda: LRUCache(MAX_CACHED_CELLS), init=False, repr=False
    )
    _derived: dict[Hashable, Any] = field(default_factory=dict, init=False, repr=False)

    @classmethod
    def from_tables(cls, graph: Graph, tables: Sequence[Floats]) -> "Network":
        """Return a network with a CPT for each variable."""
        sizes = [table.shape[1] for table in tables]
        distributions = [
            TabularDistribution(table, tuple([sizes[p] for p in parents]))
            for table, parents in zip(tables, graph.parents, strict=True)
        ]
        return cls(graph, distributions)

    @classmethod
    def make_uniform(cls, graph: Graph, sizes: Sequence[int]) -> "Network":
        """Return a network of uniform CPTs, which take no memory."""
        distributions = [
            TabularDistribution.make_uniform([sizes[p] for p in parents], size)
            for parents, size in zip(graph.parents, sizes, strict=True)
        ]
        return cls(graph, distributions)

    @cached_property
    def sizes(self) -> tuple[int, ...]:
        """Each variable's number of states."""
        return tuple([distribution.size for distribution in self.distributions])

    @cached_property
    def parameters(self) -> list[Floats]:
        """Each distribution's parameters."""
        return [distribution.parameters for distribution in self.distributions]

    @cached_property
    def is_tabular(self) -> bool:
        """Whether every distribution is a CPT."""
        return all(isinstance(d, TabularDistribution) for d in self.distributions)

    @cached_property
    def has_latent_variables(self) -> bool:
        """Whether any distribution needs EM even on complete rows."""
        return any(d.has_latent_variables for d in self.distributions)

    @cached_property
    def n_cells(self) -> int:
        """The number of cells in the CPTs of `factorized`."""
        return sum(table.size for table in self.factorized.tables)

    @property
    def variables_with_zeros(self) -> frozenset[int]:
        """The variables whose distributions may make evidence impossible."""
        return self.get_derived(_find_variables_with_zeros)

    def with_distributions(
        self, distributions: Sequence[ConditionalDistribution]
    ) -> "Network":
        """Return the network with other distributions of the same families."""
        network = Network(self.graph, distributions)
        object.__setattr__(network, "plans", self.plans)
        return network

    def with_parameters(self, parameters: Sequence[Floats]) -> "Network":
        """Return the network with other parameters."""
        pairs = zip(self.distributions, parameters, strict=True)
        return self.with_distributions([d.with_parameters(p) for d, p in pairs])

    def intervene(self, states: Mapping[int, int]) -> "Network":
        """Apply the do-operator: fix these variables, and remove their parents."""
        parents, distributions = list(self.graph.parents), list(self.distributions)
        for v, state in states.items():
            parents[v] = ()
            distributions[v] = TabularDistribution(np.eye(1, self.sizes[v], state), ())
        return Network(Graph(tuple(parents)), distributions)

    def reindex(
        self, state_indices: Sequence[Integers], sizes: Sequence[int]
    ) -> "Network":
        """Apply `ConditionalDistribution.reindex` to every variable."""
        families = map(self.graph.get_family, range(len(self.graph)))
        distributions = [
            d.reindex([state_indices[u] for u in family], [sizes[u] for u in family])
            for d, family in zip(self.distributions, families, strict=True)
        ]
        return Network(self.graph, distributions)

    def reindex_statistics(
        self,
        statistics: Sequence[Floats],
        state_indices: Sequence[Integers],
        sizes: Sequence[int],
    ) -> list[Floats]:
        """Reindex arrays that are laid out like the parameters."""
        return self.with_parameters(statistics).reindex(state_indices, sizes).parameters

    def select_family(self, codes: Codes, variable: int) -> list[Codes]:
        """Return the codes of a variable's parents and then its own, as views."""
        return [codes[u] for u in self.graph.get_family(variable)]

    def log_prob(self, codes: Codes) -> Floats:
        """Return the log-probability of each complete row."""
        total = np.zeros(codes.shape[1])
        for v, distribution in enumerate(self.distributions):
            total += distribution.log_prob(self.select_family(codes, v))
        return total

    # Inference runs on CPTs. These members convert to and from that form.

    @property
    def factorized(self) -> "Network":
        """An equivalent network of small CPTs, with any auxiliary variables last."""
        return self if self.is_tabular else self.get_derived(_factorize)

    def list_factors(self) -> tuple[Graph, list[Floats]]:
        """Return the graph and tables of `factorized`; parameters may be batched."""
        n_variables, children, auxiliaries = len(self.graph), [], list[Any]()
        for parents, d in zip(self.graph.parents, self.distributions, strict=True):
            factors, start = d.to_factors(), n_variables + len(auxiliaries)
            variables = [*parents, *range(start, start + len(factors) - 1)]
            *links, child = (
                (tuple([variables[i] for i in factor.parents]), factor.table)
                for factor in factors
            )
            children.append(child)
            auxiliaries += links
        all_parents, tables = zip(*children, *auxiliaries, strict=True)
        return Graph(all_parents), list(tables)

    def extend_evidence(self, evidence: Evidence) -> Evidence:
        """Add the auxiliary variables of `factorized`, with any implied states."""
        if self.is_tabular:
            return evidence
        auxiliaries = [
            codes
            for d, child in zip(self.distributions, evidence.codes, strict=True)
            for codes in d.infer_auxiliary_codes(child)
        ]
        codes = np.vstack([evidence.codes, *auxiliaries])
        return Evidence(codes, evidence.likelihoods, evidence.index, evidence.numbers)

    def collect_factor_statistics(
        self, counts: Sequence[Floats], rng: np.random.Generator | None = None
    ) -> list[Floats]:
        """Convert counts for the CPTs of `factorized` to sufficient statistics."""
        if self.is_tabular:
            return list(counts)
        auxiliaries, statistics = iter(counts[len(self.graph) :]), []
        for d, child_counts in zip(self.distributions, counts, strict=False):
            links = islice(auxiliaries, d.n_auxiliary_variables)
            statistics.append(d.collect_factor_statistics([*links, child_counts], rng))
        return statistics

    @cached_property
    def tables(self) -> list[Floats]:
        """Each variable's full CPT; `IntractableError` if one is too large."""
        return [distribution.to_table() for distribution in self.distributions]

    @cached_property
    def scopes(self) -> list[tuple[int, ...]]:
        """Each variable's family, without the variables that have only one state."""
        return [
            tuple(u for u in self.graph.get_family(v) if self.sizes[u] > 1 and size > 1)
            for v, size in enumerate(self.sizes)
        ]

    @cached_property
    def arrays(self) -> list[Floats]:
        """The `tables`, with an axis for each variable of their `scopes`."""
        return [
            table.reshape([self.sizes[u] for u in scope]) if scope else np.ones(())
            for table, scope in zip(self.tables, self.scopes, strict=True)
        ]

    def get_derived(self, function: Callable[..., Derived], *args: Hashable) -> Derived:
        """Return ``function(self, *args)``, memoized; a copy or pickle starts empty."""
        if (key := (function, *args)) not in self._derived:
            self._derived[key] = function(self, *args)
        return self._derived[key]

    def validate(self) -> None:
        """Raise `ValueError` unless the distributions match the graph."""
        for parents, d in zip(self.graph.parents, self.distributions, strict=True):
            expected = tuple(self.sizes[p] for p in parents)
            check_loaded(
                d.parent_sizes == expected,
                f"parent_sizes must be {expected}; got {d.parent_sizes}.",
            )
            d.validate()

    def __reduce__(self) -> tuple[Any, ...]:
        return Network, (self.graph, self.distributions)


def _factorize(network: Network) -> Network:
    factorized = Network.from_tables(*network.list_factors())
    object.__setattr__(factorized, "plans", network.plans)
    return factorized


def _find_variables_with_zeros(network: Network) -> frozenset[int]:
    return frozenset(v for v, rows in enumerate(network.parameters) if not rows.all())
