"""Additive statistics of rows under a network, as `StatisticFunction` requires."""

from collections.abc import Sequence

import numpy as np

from .._distributions.network import Network
from .._inference.policy import InferencePolicy
from .._model.evidence import Evidence
from .._model.records import Records
from .._model.types import Floats
from .counts import count_states


def count_complete_cases(network: Network, records: Records) -> list[Floats]:
    """Count each family in the rows that observe all of it.

    A distribution with latent variables gets zeros, since no row observes those.
    """
    return [
        np.zeros(d.parameters.shape)
        if d.has_latent_variables
        else count_states(records, network.graph.get_family(v)).reshape(-1, d.size)
        for v, d in enumerate(network.distributions)
    ]


def count_rows_and_cases(network: Network, records: Records) -> list[Floats]:
    """Return the total weight, followed by `count_complete_cases`."""
    return [np.asarray(records.weights.sum()), *count_complete_cases(network, records)]


def infer_incomplete_rows(
    policy: InferencePolicy, network: Network, records: Records
) -> list[Floats]:
    """Return the log-likelihood, followed by each variable's expected statistics."""
    statistics, log_likelihoods = policy.make_exact(network).compute_expected_counts(
        Evidence(records.codes), records.weights
    )
    return [np.asarray(log_likelihoods @ records.weights), *statistics]


def infer_complete_rows(network: Network, records: Records) -> list[Floats]:
    """Return the complete rows' log-likelihood, followed by their expected statistics.

    Both cover only the distributions with latent variables. The others get 0.
    """
    complete = records.filter_rows(records.find_complete_rows())
    log_likelihood, statistics = 0.0, [np.zeros(())] * len(network.graph)
    for v, distribution in enumerate(network.distributions):
        if distribution.has_latent_variables:
            family = network.select_family(complete.codes, v)
            log_likelihood += float(distribution.log_prob(family) @ complete.weights)
            statistics[v] = distribution.collect_statistics(family, complete.weights)
    return [np.asarray(log_likelihood), *statistics]


def add_statistics(a: Sequence[Floats], b: Sequence[Floats | float]) -> list[Floats]:
    """Add two lists of arrays, element by element."""
    return [x + y for x, y in zip(a, b, strict=True)]
