"""The parameter ``distributions``: the family of each conditional distribution."""

import math
from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np

from .._distributions.base import ConditionalDistribution
from .._distributions.network import Network
from .._distributions.tabular import TabularDistribution
from .._learning.missingness import subsample_rows
from .._learning.noisy_max import initialize_noisy_max
from .._model.configurations import check_table_size
from .._model.graph import Graph
from .._model.messages import check_option, format_items
from .._model.records import Rows
from .._model.types import Floats, Integers, Name
from .priors import PriorNetwork
from .schema import Schema

#: For each regression family, the most flexible form that its fit may select.
REGRESSION_KINDS = {"linear": "linear", "additive": "additive", "regression": "auto"}
FAMILIES = "table", "noisy_max", *REGRESSION_KINDS


def has_regressions(distributions: Any) -> bool:
    """Return whether `distributions` asks for a network with regression nodes."""
    is_mapping = isinstance(distributions, Mapping)
    families = distributions.values() if is_mapping else [distributions]
    return any(isinstance(x, str) and x in REGRESSION_KINDS for x in families)


def read_families(distributions: Any, schema: Schema) -> dict[int, str]:
    """Return the family that the user chose for some variables."""
    if distributions is None or (
        isinstance(distributions, str) and has_regressions(distributions)
    ):
        return {}
    if not isinstance(distributions, Mapping):
        raise TypeError(
            f"distributions must be one of {format_items(REGRESSION_KINDS)}, or a dict "
            f"such as {{'fever': 'noisy_max'}}; got {distributions!r}."
        )
    for name, family in distributions.items():
        check_option(f"distributions[{name!r}]", family, FAMILIES)
    return {schema.get_index(name): family for name, family in distributions.items()}


def select_regressions(
    distributions: Any, schema: Schema, graph: Graph, n_rows: float
) -> dict[int, str]:
    """Return the variables that are fitted as regressions, each with its kind.

    A variable is one by default if its family has a continuous member, or if its CPT
    would have more cells than there are rows.
    """
    families, kinds = read_families(distributions, schema), {}
    default = distributions if isinstance(distributions, str) else "regression"
    for v, name in enumerate(schema.names):
        members = graph.get_family(v)
        continuous = [schema.names[u] for u in members if u in schema.continuous]
        is_large = math.prod(schema.sizes[u] for u in members) > n_rows
        needs_regression = continuous or (is_large and graph.parents[v])
        family = families.get(v, default if needs_regression else "table")
        if family in REGRESSION_KINDS:
            kinds[v] = REGRESSION_KINDS[family]
        elif continuous:
            raise ValueError(
                f"distributions[{name!r}] is {family!r}, but a network with regression "
                f"nodes does not bin {format_items(continuous)}. Choose one of "
                f"{format_items(REGRESSION_KINDS)}, or bin the column with pandas.cut."
            )
    return kinds


def make_template(
    families: Mapping[int, str],
    schema: Schema,
    graph: Graph,
    rows: Rows,
    expert: PriorNetwork | None,
) -> Network:
    """Return a network of the right families, for `ParameterEstimator` to fit.

    A variable of a prior network keeps its family unless `families` overrides it.
    """
    inherited = expert.reindex(schema).distributions if expert else []
    distributions: list[ConditionalDistribution] = []
    sample = None
    for v, (name, size) in enumerate(zip(schema.names, schema.sizes, strict=True)):
        if v < len(inherited):
            distributions.append(inherited[v])
        elif families.get(v) == "noisy_max":
            sample = sample or subsample_rows(rows)
            orders = _list_orders(schema, name)
            distributions.append(
                initialize_noisy_max(sample, graph.get_family(v), orders)
            )
        else:
            parent_sizes = [schema.sizes[p] for p in graph.parents[v]]
            check_table_size(parent_sizes, size, f"The table of {name!r}")
            distributions.append(TabularDistribution.make_uniform(parent_sizes, size))
    return Network(graph, distributions)


def convert_prior_families(
    distributions: Any, schema: Schema, network: Network, support: list[Floats] | None
) -> tuple[Network, list[Floats] | None]:
    """Expand those distributions of a prior network that are to be fitted as CPTs.

    Also returns its `support`, in which the rows of an expanded one count as untested.
    """
    converted, support = list(network.distributions), support and list(support)
    for v, (name, d) in enumerate(zip(schema.names, converted, strict=True)):
        family = distributions.get(name) if isinstance(distributions, Mapping) else None
        if family == "table" and not isinstance(d, TabularDistribution):
            converted[v] = TabularDistribution(d.to_table(), d.parent_sizes)
            if support:
                support[v] = np.zeros(converted[v].parameters.shape)
        elif family == "noisy_max" and isinstance(d, TabularDistribution):
            raise ValueError(
                f"distributions[{name!r}] is 'noisy_max', but the prior network has a "
                "table there. Give the prior a sknbn.tables.noisy_max instead."
            )
    return Network(network.graph, converted), support


def check_reindexed_sizes(network: Network, schema: Schema) -> None:
    """Raise `IntractableError` if the states of `schema` make a CPT too large."""
    for v, name in enumerate(schema.names):
        if isinstance(network.distributions[v], TabularDistribution):
            *parent_sizes, size = (schema.sizes[u] for u in network.graph.get_family(v))
            check_table_size(parent_sizes, size, f"The table of {name!r}")


def _list_orders(schema: Schema, name: Name) -> list[Integers]:
    """Return the possible orders of a noisy-MAX variable's codes, the lowest first."""
    labels = schema.states[name]
    codes = np.arange(len(labels))
    if name in schema.ordered:
        return [codes]
    if all(isinstance(label, Real) for label in labels):
        return [np.argsort(labels)]
    if len(labels) <= 2:
        return [codes, codes[::-1].copy()]
    raise ValueError(
        f"distributions[{name!r}] is 'noisy_max', which needs ordered states; got "
        f"{format_items(labels)}. Declare the column as pandas.Categorical(..., "
        "ordered=True), from the lowest state to the highest."
    )
