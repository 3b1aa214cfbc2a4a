"""Regression nodes with labels, as users write them and in `distributions_`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from .._distributions.hybrid import HybridNetwork
from .._distributions.location_scale import make_linear_gaussian
from .._distributions.network import Network
from .._distributions.regression import CONTINUOUS, RegressionDistribution
from .._distributions.softmax import make_logistic
from .._inference.hybrid.engine import HybridInference
from .._model.binning import (
    BinnedVariable,
    compute_quantile_edges,
    sum_weights_by_value,
)
from .._model.evidence import Evidence
from .._model.messages import format_items
from .._model.types import Floats, Label, Name
from .builder import make_graph
from .numbers import make_intervals
from .schema import Schema

# A written network has no rows, so its bins are quantiles of this many samples.
N_SAMPLES, N_BINS = 2**14, 16


@dataclass(frozen=True)
class LinearModel:
    """A linear Gaussian or logistic node, from `linear_gaussian` or `logistic`."""

    #: For each parent, a slope, or a dict with the effect of each state.
    coefficients: Mapping[Name, Any]
    intercept: float
    #: The residual standard deviation of a continuous variable, or else None.
    std: float | None
    #: The two states of a discrete variable; the logit is that of the second.
    states: Sequence[Label] = ()

    __module__ = "sknbn.tables"


class Regression:
    """A regression node, as a value of ``distributions_``.

    Examples
    --------
    >>> from sknbn import BayesianNetworkEstimator
    >>> from sknbn.tables import linear_gaussian
    >>> model = BayesianNetworkEstimator.from_tables({"x": linear_gaussian()})
    >>> model.distributions_["x"].kind
    'linear'
    """

    __module__ = "sknbn.tables"

    def __init__(
        self, schema: Schema, family: Sequence[int], encoded: RegressionDistribution
    ) -> None:
        self._schema, self._encoded = schema, encoded
        *self._parents, self._child = family

    @property
    def parents(self) -> list[Name]:
        """The names of the parents."""
        return [self._schema.names[v] for v in self._parents]

    @property
    def kind(self) -> str:
        """The form that was selected: "linear", "additive" or "interacting"."""
        return self._encoded.kind

    @property
    def parameters(self) -> pd.DataFrame:
        """The intercept, and the coefficients by (parent, state).

        A state's coefficient is relative to the first state. A discrete variable has
        a column of log-odds for each of its states, and a continuous one has its
        residual "std" too. A nonlinear regression is linearized at typical parents.
        """
        described, schema = self._encoded.describe(), self._schema
        rows: dict[tuple[Name, Label], Floats] = {
            ("intercept", ""): described["intercept"]
        }
        for name, values in zip(self.parents, described["coefficients"], strict=True):
            if name in schema.measurements:
                rows[name, ""] = values
            else:
                keys = [(name, state) for state in schema.states[name]]
                rows.update(zip(keys, values, strict=True))
        if self._encoded.size == CONTINUOUS:
            rows["std", ""] = described["std"]
            columns = pd.Index(["coefficient"])
        else:
            columns = schema.make_product_index([self._child])
        index = pd.MultiIndex.from_tuples(rows, names=["term", "state"])
        return pd.DataFrame(np.vstack([*rows.values()]), index, columns)

    def __repr__(self) -> str:
        header = (
            f"Regression(kind={self.kind!r}, parents=[{format_items(self.parents)}])"
        )
        return f"{header}\n{self.parameters!r}"


def attach_regressions(
    models: Mapping[Name, LinearModel], schema: Schema, network: Network
) -> tuple[Schema, HybridNetwork]:
    """Put `models` in place of the parentless placeholders in `network`."""
    continuous = {schema.get_index(name) for name, m in models.items() if not m.states}
    parent_lists = list(network.graph.parents)
    regressions: dict[int, RegressionDistribution] = {}
    for parent, child in network.graph.edges:
        if parent in continuous:
            raise ValueError(
                f"The table of {schema.names[child]!r} has the continuous parent "
                f"{schema.names[parent]!r}. Give it sknbn.tables.logistic instead."
            )
    for name, model in models.items():
        v = schema.get_index(name)
        parent_lists[v] = parents = tuple(
            sorted(map(schema.get_index, model.coefficients))
        )
        sizes = tuple(
            CONTINUOUS if u in continuous else schema.sizes[u] for u in parents
        )
        terms = [
            _read_term(name, model, schema, schema.names[u], u in continuous)
            for u in parents
        ]
        if model.std is None:
            logits = [np.multiply.outer(term, [0, 1]) for term in terms]
            regressions[v] = make_logistic(
                np.array([0, model.intercept]), logits, sizes
            )
        else:
            regressions[v] = make_linear_gaussian(
                model.intercept, terms, model.std, sizes
            )
    no_bins = {v: np.empty(0) for v in continuous}
    unbinned = HybridNetwork(make_graph(parent_lists, schema.names), [], no_bins)
    unbinned = unbinned.with_parts(network, regressions)

    empty, rng = Evidence.make_empty(unbinned.sizes), np.random.default_rng(0)
    samples = HybridInference(unbinned).sample_rows(empty, N_SAMPLES, rng)
    variables = {}
    for v in sorted(continuous):
        values, weights = sum_weights_by_value(samples[v], np.ones(N_SAMPLES))
        edges = compute_quantile_edges(values, weights, N_BINS)
        variables[v] = BinnedVariable.from_values(values, weights, edges)
    binned = {schema.names[v]: variable for v, variable in variables.items()}
    states = {name: make_intervals(x.bin_edges) for name, x in binned.items()}
    bin_edges = {v: variable.bin_edges for v, variable in variables.items()}
    return (
        Schema(schema.states | states, (), binned),
        HybridNetwork(unbinned.graph, unbinned.distributions, bin_edges),
    )


def _read_term(
    name: Name, model: LinearModel, schema: Schema, parent: Name, is_continuous: bool
) -> Floats:
    """Return a continuous parent's slope, or the effect of each state of another."""
    given = model.coefficients[parent]
    if is_continuous == isinstance(given, Mapping):
        expected = "a number" if is_continuous else "a dict with each state's effect"
        raise ValueError(
            f"The coefficient of {parent!r} in {name!r} must be {expected}; got "
            f"{given!r}."
        )
    if is_continuous:
        return np.asarray(given, np.float64)
    effects = np.zeros(len(schema.states[parent]))
    for label, effect in given.items():
        effects[schema.encode_parameter(parent, label, f"A state of {parent!r}")] = (
            effect
        )
    return effects
