"""The parameter ``prior``: reading it, and keeping it with the fitted model."""

import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from typing import Any, Self

import numpy as np
import pandas as pd

from .._distributions.network import Network
from .._inference.exact.engine import ExactInference
from .._learning.expert import NetworkPseudocounts, compute_row_probabilities
from .._learning.priors import DirichletPrior, PooledPrior, Prior
from .._learning.statistics import add_statistics, count_complete_cases
from .._model.configurations import get_table_shapes
from .._model.graph import Graph
from .._model.messages import check_option
from .._model.records import Rows
from .._model.serialization import check_loaded, check_loaded_array, stored
from .._model.types import Floats, Name
from .schema import Schema

DEFAULT_BDEU_SAMPLE_SIZE = 5


@stored("PriorNetwork", "schema", "network", "row_weights", "support", "latent")
@dataclass(frozen=True, eq=False)
class PriorNetwork:
    """A snapshot of a fitted estimator that is used as a prior."""

    schema: Schema
    network: Network
    #: As for `NetworkPseudocounts`.
    row_weights: Sequence[Floats]
    #: Its own complete-case counts; None if it was given without any.
    support: Sequence[Floats] | None
    #: The variables that it never observed.
    latent: Sequence[Name]

    def reindex(self, schema: Schema) -> Network:
        """Return the network with the codes of `schema`, and zeros for new states."""
        return self.network.reindex(schema.get_state_indices(self.schema), schema.sizes)

    def make_pseudocounts(self, schema: Schema) -> NetworkPseudocounts:
        """Return the pseudocounts for a model whose variables begin with these."""
        indices = schema.get_state_indices(self.schema)
        return NetworkPseudocounts(
            self.network, self.row_weights, indices, schema.sizes
        )

    def validate(self) -> None:
        """Raise `ValueError` unless the fields match the network."""
        check_loaded(
            self.network.sizes == self.schema.sizes,
            f"The prior's sizes must be {self.schema.sizes}; got {self.network.sizes}.",
        )
        for v, rows in enumerate(self.network.parameters):
            check_loaded_array(self.row_weights[v], [len(rows)], "row_weights", 0)
            if self.support is not None:
                check_loaded_array(self.support[v], rows.shape, "support", 0)


@stored("PriorSettings", "source", "sample_size", "learned_weight")
@dataclass(frozen=True, eq=False)
class PriorSettings:
    """The prior that a model was fitted with, independent of its parameters."""

    #: A name, a number, a dict of pseudocounts, or a `PriorNetwork`.
    source: Any
    #: `equivalent_sample_size`; None for "auto".
    sample_size: float | None
    #: The weight of a `PriorNetwork`, if it was learned.
    learned_weight: float | None = None

    def __post_init__(self) -> None:
        if isinstance(self.source, Mapping):
            object.__setattr__(self, "source", copy.deepcopy(dict(self.source)))

    @classmethod
    def from_network(
        cls,
        schema: Schema,
        exact: ExactInference,
        support: Sequence[Floats] | None,
        latent: Sequence[Name],
        sample_size: float | None,
    ) -> Self:
        """Return the settings for the prior network of `exact`.

        A given sample size is spread over each distribution's rows by their
        probabilities. A learned weight is the same for every row.
        """
        if sample_size is None:
            row_weights = [np.ones(len(rows)) for rows in exact.network.parameters]
        else:
            row_weights = compute_row_probabilities(exact)
        source = PriorNetwork(schema, exact.network, row_weights, support, list(latent))
        return cls(source, sample_size)

    @property
    def expert(self) -> PriorNetwork | None:
        """The source, if it is a network."""
        return self.source if isinstance(self.source, PriorNetwork) else None

    def learn_weight(
        self,
        schema: Schema,
        template: Network,
        rows: Rows,
        previous: Sequence[Floats] | None = None,
    ) -> Self:
        """Return the settings with a network's weight fitted, if none was given."""
        if self.expert is None or self.sample_size is not None:
            return self
        counts = rows.sum_statistics(partial(count_complete_cases, template))
        counts = add_statistics(counts, previous) if previous else counts
        weight = self.expert.make_pseudocounts(schema).estimate_weight(counts)
        return replace(self, learned_weight=weight)

    def make_prior(
        self,
        schema: Schema,
        network: Network,
        observed_counts: Sequence[Floats] | None = None,
    ) -> Prior:
        """Return the prior of `network`; give `observed_counts` for its posterior."""
        if self.expert is None:
            sample_size = self.sample_size or DEFAULT_BDEU_SAMPLE_SIZE
            shapes = [rows.shape for rows in network.parameters]
            return read_prior(self.source, schema, network.graph, sample_size, shapes)
        pseudocounts = self.expert.make_pseudocounts(schema)
        if self.learned_weight is None:
            return pseudocounts.make_prior(self.sample_size or 0)
        return pseudocounts.make_learned_prior(self.learned_weight, observed_counts)

    def add_support(self, schema: Schema, support: list[Floats]) -> list[Floats] | None:
        """Add a prior network's counts; None if it has none and so supports all."""
        if (expert := self.expert) is None:
            return support
        if expert.support is None:
            return None
        indices = schema.get_state_indices(expert.schema)
        counts = expert.network.reindex_statistics(
            expert.support, indices, schema.sizes
        )
        return [*map(np.add, support, counts), *support[len(counts) :]]


def read_prior(
    prior: Any,
    schema: Schema,
    graph: Graph,
    equivalent_sample_size: float,
    shapes: Sequence[tuple[int, ...]] | None = None,
) -> Prior:
    """Return the prior for a name, a number or a dict of pseudocounts.

    `shapes` are those of each variable's parameters; by default, those of its CPT.
    """
    shapes = shapes or get_table_shapes(graph, schema.sizes)
    if isinstance(prior, Real):
        prior = dict.fromkeys(schema.names, prior)
    if isinstance(prior, Mapping):
        counts: list[Floats | float] = [1.0] * len(graph)
        for name, given in prior.items():
            v = schema.get_index(name)
            counts[v] = _read_pseudocounts(given, schema, graph, v, shapes[v])
        return DirichletPrior(counts)
    check_option("prior", prior, ("pooled", "k2", "bdeu", "mle"))
    if prior == "pooled":
        sizes = [[schema.sizes[p] for p in parents] for parents in graph.parents]
        ordered = {
            v: [u in schema.ordinal for u in graph.get_family(v)]
            for v in range(len(graph))
            if not schema.ordinal.isdisjoint(graph.get_family(v))
        }
        return PooledPrior(sizes, ordered)
    if prior == "bdeu":
        return DirichletPrior([equivalent_sample_size / math.prod(s) for s in shapes])
    return DirichletPrior([1.0 if prior == "k2" else 0.0] * len(graph))


def _read_pseudocounts(
    given: Any, schema: Schema, graph: Graph, v: int, shape: tuple[int, ...]
) -> Floats:
    """Return one variable's pseudocounts; labelled ones are matched by label."""
    name, parents = schema.names[v], [schema.names[p] for p in graph.parents[v]]
    states = schema.states[name]
    is_table = shape[0] == math.prod(schema.sizes[p] for p in graph.parents[v])
    if isinstance(given, Mapping | pd.Series):
        given = pd.Series(given).reindex(states)
    elif is_table and hasattr(given, "reindex"):
        if len(parents) > 1 and set(given.index.names) == set(parents):
            given = given.reorder_levels(parents)
        rows = schema.make_product_index(graph.parents[v]) if parents else None
        given = given.reindex(index=rows, columns=states)
    counts = np.asarray(given, dtype=np.float64)
    has_shape = counts.shape in ((), shape[1:]) or (is_table and counts.shape == shape)
    if not (has_shape and np.isfinite(counts).all() and (counts >= 0).all()):
        raise ValueError(
            f"The prior counts of {name!r} must be finite and not negative: a number, "
            f"one for each of the states {states}, or, for a CPT, a table of shape "
            f"{shape} laid out like cpts_, over the parents {parents}. Got {given!r}."
        )
    return counts
