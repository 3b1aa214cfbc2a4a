"""The steps from `BayesianNetworkEstimator`'s options and rows to its fitted state."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from .._data.families import (
    check_reindexed_sizes,
    has_regressions,
    make_template,
    read_families,
    select_regressions,
)
from .._data.priors import PriorSettings
from .._data.schema import Schema
from .._data.tables import EncodedTable
from .._distributions.network import Network
from .._inference.policy import InferencePolicy
from .._learning.counts import count_observed
from .._learning.em import ParameterEstimator
from .._learning.estimate import ParameterEstimate
from .._learning.hybrid import HybridEstimate, HybridEstimator
from .._learning.regression.rows import find_outliers
from .._model.graph import Graph
from .._model.messages import format_items
from .._model.records import Rows
from .._model.types import Name, Seed


class LearningResult(NamedTuple):
    """The fitted state of a network."""

    estimate: ParameterEstimate | HybridEstimate
    #: None if the network was given.
    prior: PriorSettings | None = None
    #: The variables that neither the rows nor a prior network observed.
    latent: Sequence[Name] = ()
    used_stochastic_em: bool = False


@dataclass(frozen=True)
class Learner:
    """Learns parameters; the fields are the estimator's validated options."""

    distributions: Any
    policy: InferencePolicy
    random_state: Seed
    max_iter: int
    tol: float
    n_init: int
    verbose: bool

    def fit(
        self,
        rows: Rows,
        schema: Schema,
        graph: Graph,
        prior: PriorSettings,
        em_method: str,
        dag_is_given: bool,
    ) -> LearningResult:
        """Fit `graph`; `em_method` is "exact", "stochastic" or "auto"."""
        if has_regressions(self.distributions):
            assert isinstance(rows, EncodedTable)
            return self._fit_hybrid(rows, graph, prior)
        families = read_families(self.distributions, schema)
        template = make_template(families, schema, graph, rows, prior.expert)
        prior = prior.learn_weight(schema, template, rows)
        estimator = self._make_estimator(prior, schema, template)
        is_stochastic = False
        if isinstance(rows, EncodedTable) and (
            is_stochastic := self.policy.select_em(
                em_method, template, rows, dag_is_given
            )
            == "stochastic"
        ):
            estimate = estimator.fit_stochastic(template, rows)
        else:
            # A learned graph has no intervals, so it needs no posterior.
            estimate = estimator.fit(template, rows, with_posterior=dag_is_given)
        latent = _find_latent(rows, schema, estimate, prior, schema.names)
        return LearningResult(estimate, prior, latent, is_stochastic)

    def update(
        self,
        table: EncodedTable,
        previous: LearningResult,
        previous_schema: Schema,
        previous_scale: float,
    ) -> LearningResult:
        """Add a batch to `previous`, whose counts are scaled by `previous_scale`."""
        schema, prior = table.schema, previous.prior
        assert prior is not None
        if isinstance(previous.estimate, HybridEstimate):
            _check_can_update_hybrid(schema, previous_schema, previous_scale)
            _warn_of_outliers(table)
            template, graph = (
                previous.estimate.count_based.network,
                previous.estimate.network.graph,
            )
            estimator = self._make_hybrid_estimator(prior, schema, template, graph)
            return LearningResult(estimator.update(previous.estimate, table), prior)
        check_reindexed_sizes(previous.estimate.network, schema)
        state_indices = schema.get_state_indices(previous_schema)
        start = previous.estimate.reindex(state_indices, schema.sizes, previous_scale)
        counts = start.get_observed_counts()
        prior = prior.learn_weight(schema, start.network, table, counts)
        estimate = self._make_estimator(prior, schema, start.network).update(
            start, table
        )
        latent = _find_latent(table, schema, estimate, prior, previous.latent)
        return LearningResult(estimate, prior, latent)

    def _fit_hybrid(
        self, table: EncodedTable, graph: Graph, prior: PriorSettings
    ) -> LearningResult:
        schema = table.schema
        (n_observed,) = table.sum_statistics(count_observed)
        if latent := [schema.names[v] for v, n in enumerate(n_observed) if not n]:
            raise ValueError(
                "A network with regression nodes cannot have latent variables, but "
                f"{format_items(latent)} has no observed value."
            )
        _warn_of_outliers(table)
        kinds = select_regressions(
            self.distributions, schema, graph, table.weights.sum()
        )
        parents = tuple(() if v in kinds else p for v, p in enumerate(graph.parents))
        families = read_families(self.distributions, schema)
        template = make_template(families, schema, Graph(parents), table, None)
        estimator = self._make_hybrid_estimator(prior, schema, template, graph)
        return LearningResult(estimator.fit(template, kinds, table), prior)

    def _make_hybrid_estimator(
        self, prior: PriorSettings, schema: Schema, template: Network, graph: Graph
    ) -> HybridEstimator:
        bin_edges = {v: x.bin_edges for v, x in schema.continuous.items()}
        ordinal = schema.ordinal | {*map(schema.get_index, schema.numeric)}
        count_estimator = self._make_estimator(prior, schema, template)
        return HybridEstimator(count_estimator, graph, bin_edges, ordinal)

    def _make_estimator(
        self, prior: PriorSettings, schema: Schema, template: Network
    ) -> ParameterEstimator:
        return ParameterEstimator(
            prior.make_prior(schema, template),
            self.random_state,
            self.policy,
            self.max_iter,
            self.tol,
            self.n_init,
            self.verbose,
        )


def _warn_of_outliers(table: EncodedTable) -> None:
    """Name the values that `fit_regression` leaves out."""
    for v, numbers in table.numbers.items():
        observed, name = numbers[~np.isnan(numbers)], table.schema.names[v]
        if (outliers := observed[find_outliers(observed)]).size:
            values = table.schema.decode_numbers(name, outliers).tolist()
            warnings.warn(
                f"Column {name!r} has values far outside the range of its others: "
                f"{format_items(values)}. The regressions that involve it leave out "
                "those rows. Correct the values, or transform the column.",
                stacklevel=2,
            )


def _check_can_update_hybrid(
    schema: Schema, previous_schema: Schema, previous_scale: float
) -> None:
    """Raise `ValueError` if a batch changes what the regressions have fixed."""
    states = previous_schema.states
    if changed := [
        name for name in schema.names if schema.states[name] != states[name]
    ]:
        raise ValueError(
            f"This batch has new states of {format_items(changed)}, but the first "
            "batch fixes those of a network with regression nodes. Declare all the "
            "states there, with pandas.Categorical(..., categories=...)."
        )
    if previous_scale != 1:
        raise ValueError(
            "This batch's sample_weight would rescale the earlier batches, which "
            "regression nodes do not allow. Pass weights with a mean of at least 1."
        )


def _find_latent(
    rows: Rows,
    schema: Schema,
    estimate: ParameterEstimate,
    prior: PriorSettings,
    candidates: Sequence[Name],
) -> list[Name]:
    """Return the candidates that neither `rows` nor a prior network observes."""
    if not estimate.complete_case_counts:
        return []
    expert = prior.expert
    known = set(expert.schema.names).difference(expert.latent) if expert else ()
    (n_observed,) = rows.sum_statistics(count_observed)
    return [
        name
        for name in candidates
        if not (n_observed[schema.get_index(name)] or name in known)
    ]
