"""Prediction and sampling at any kind of node. Values are as in `HybridNetwork`."""

from collections.abc import Sequence

import numpy as np

from ..._distributions.hybrid import HybridNetwork
from ..._distributions.regression import (
    ContinuousRegression,
    Density,
    DiscreteRegression,
    RegressionDistribution,
)
from ..._model.graph import Graph
from ..._model.types import Floats, Integers, Mask


def predict_density(
    network: HybridNetwork, variable: int, parents: Sequence[Floats], n_rows: int
) -> Density:
    """Return a continuous variable's distribution given its parents."""
    distribution = network.distributions[variable]
    assert isinstance(distribution, ContinuousRegression)
    return distribution.predict_density(parents, n_rows)


def predict_probabilities(
    network: HybridNetwork, variable: int, parents: Sequence[Floats], n_rows: int
) -> Floats:
    """Return a discrete variable's distribution, shaped (states, rows)."""
    distribution = network.distributions[variable]
    if isinstance(distribution, DiscreteRegression):
        return np.exp(distribution.predict_log_proba(parents, n_rows))
    families = ([*parents, np.full(n_rows, s)] for s in range(distribution.size))
    return np.exp([compute_log_prob(network, variable, f) for f in families])


def compute_log_prob(
    network: HybridNetwork, variable: int, family: Sequence[Floats]
) -> Floats:
    """Return log P(variable | parents); the variable's values come last."""
    distribution = network.distributions[variable]
    if isinstance(distribution, RegressionDistribution):
        return distribution.log_prob(family)
    return distribution.log_prob([codes.astype(np.intp) for codes in family])


def find_point_masses(network: HybridNetwork, variable: int, values: Floats) -> Mask:
    """Return which values of a continuous variable are point masses."""
    distribution = network.distributions[variable]
    assert isinstance(distribution, ContinuousRegression)
    return np.isin(values, distribution.point_masses)


def select_states(weights: Floats, uniforms: Floats) -> Integers:
    """Invert the CDF of `weights`, whose first axis is the states."""
    cumulative = weights.cumsum(0)
    return (cumulative[:-1] <= uniforms * cumulative[-1]).sum(0)


def sample_node(
    network: HybridNetwork,
    variable: int,
    parents: Sequence[Floats],
    n_rows: int,
    rng: np.random.Generator,
) -> Floats:
    """Sample a variable given its parents."""
    if variable in network.bin_edges:
        density = predict_density(network, variable, parents, n_rows)
        return density.sample(rng.random((2, n_rows)))
    probabilities = predict_probabilities(network, variable, parents, n_rows)
    return select_states(probabilities, rng.random((n_rows,))).astype(float)


def sample_forward(
    network: HybridNetwork, values: Floats, mask: Mask, rng: np.random.Generator
) -> None:
    """Overwrite the cells of `values` in `mask` by ancestral sampling."""
    for v in network.graph.order:
        if n_rows := len(rows := np.flatnonzero(mask[v])):
            parents = [values[u, rows] for u in network.graph.parents[v]]
            values[v, rows] = sample_node(network, v, parents, n_rows, rng)


def add_ancestors(graph: Graph, mask: Mask) -> Mask:
    """Extend `mask`, shaped (variables, rows), to all ancestors in each row."""
    mask = mask.copy()
    for v in reversed(graph.order):
        mask[list(graph.parents[v])] |= mask[v]
    return mask


def find_children(graph: Graph, mask: Mask) -> Mask:
    """Return which variables have a parent in `mask`, in each row."""
    return np.array([mask[list(parents)].any(0) for parents in graph.parents])
