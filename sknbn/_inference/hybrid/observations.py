"""Evidence and interventions, in the terms of a hybrid network."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from ..._distributions.hybrid import HybridNetwork
from ..._distributions.regression import Density
from ..._model.evidence import Evidence
from ..._model.types import MISSING, Floats, Integers, Mask
from .nodes import add_ancestors


@dataclass(frozen=True)
class Observations:
    """Known values, and soft evidence: a likelihood, a bin or a range."""

    network: HybridNetwork
    #: Shaped (variables, rows); NaN unless the value is known.
    values: Floats
    #: By variable, shaped (states or bins, rows).
    likelihoods: dict[int, Floats]
    #: By continuous variable, shaped (2, rows): ``lower < value <= upper``.
    bounds: dict[int, Floats]
    #: Which cells have an unknown value and soft evidence.
    is_soft: Mask
    #: The log-likelihood of soft evidence on known values; -inf for a contradiction.
    log_constant: Floats

    @classmethod
    def from_evidence(cls, network: HybridNetwork, evidence: Evidence) -> Self:
        """Convert `evidence`; an intervention becomes a known value."""
        values = np.where(evidence.codes == MISSING, np.nan, evidence.codes)
        likelihoods, bounds = dict(evidence.likelihoods), {}
        is_soft, log_constant = np.zeros(values.shape, bool), np.zeros(len(evidence))
        for v in network.bin_edges:
            values[v] = evidence.numbers.get(v, np.nan)
            is_bin = np.isnan(values[v]) & (evidence.codes[v] != MISSING)
            if is_bin.any() or v in likelihoods or v in evidence.ranges:
                likelihoods[v], bounds[v] = _read_bounds(network, evidence, v, is_bin)
                is_soft[v] = np.isfinite(bounds[v]).any(0)
                log_constant[bounds[v][0] >= bounds[v][1]] = -np.inf
        for v, value in network.fixed_values.items():
            log_constant[~np.isnan(values[v]) & (values[v] != value)] = -np.inf
            values[v] = value
        result = cls(network, values, likelihoods, bounds, is_soft, log_constant)
        for v, likelihood in likelihoods.items():
            rows = np.flatnonzero(~np.isnan(values[v]))
            log_constant[rows] += result.evaluate_soft_evidence(
                v, rows, values[v, rows, None]
            )[:, 0]
            log_constant[~likelihood.any(0)] = -np.inf
            is_soft[v] = (is_soft[v] | (likelihood != 1).any(0)) & np.isnan(values[v])
        return result

    @classmethod
    def from_values(cls, network: HybridNetwork, values: Floats) -> Self:
        """Return these known values, without soft evidence."""
        is_soft = np.zeros(values.shape, bool)
        return cls(network, values, {}, {}, is_soft, np.zeros(values.shape[1]))

    @cached_property
    def is_barren(self) -> Mask:
        """Which cells have no evidence on them or on a descendant."""
        return ~add_ancestors(self.network.graph, ~np.isnan(self.values) | self.is_soft)

    def evaluate_soft_evidence(
        self, variable: int, rows: Integers, values: Floats
    ) -> Floats:
        """Return the log-likelihood of soft evidence at `values`, (rows, particles)."""
        if variable not in self.likelihoods:
            return np.zeros(values.shape)
        likelihood = self.likelihoods[variable]
        if variable not in self.bounds:
            return np.log(likelihood[values.astype(np.intp), rows[:, None]])
        lower, upper = self.bounds[variable][:, rows, None]
        bins = self.network.bin_edges[variable].searchsorted(values)
        is_inside = (lower < values) & (values <= upper)
        return np.log(likelihood[bins, rows[:, None]] * is_inside)

    def integrate_soft_evidence(
        self, variable: int, rows: Integers, density: Density
    ) -> Floats:
        """Return the log of the soft evidence's expectation under `density`."""
        edges = _pad_edges(self.network.bin_edges[variable])
        cdf = density.compute_cdf(edges[:, None].clip(*self.bounds[variable][:, rows]))
        masses = np.diff(cdf, axis=0).clip(0)
        return np.log((masses * self.likelihoods[variable][:, rows]).sum(0))


def _pad_edges(edges: Floats) -> Floats:
    return np.concatenate([[-np.inf], edges, [np.inf]])


def _read_bounds(
    network: HybridNetwork, evidence: Evidence, variable: int, is_bin: Mask
) -> tuple[Floats, Floats]:
    """Return a likelihood over bins, and the narrowest bounds of the evidence."""
    size, n_rows = network.sizes[variable], len(evidence)
    lower, upper = evidence.ranges.get(variable, np.full((2, n_rows), np.nan))
    likelihood = evidence.likelihoods.get(variable, np.ones((size, n_rows)))
    # In a row with a range, the likelihood only approximates that range.
    likelihood = np.where(np.isnan(lower), likelihood, 1.0)
    likelihood *= ~is_bin | (evidence.codes[variable] == np.arange(size)[:, None])
    edges, is_allowed = _pad_edges(network.bin_edges[variable]), likelihood > 0
    lower = np.fmax(np.nextafter(lower, -np.inf), edges[is_allowed.argmax(0)])
    upper = np.fmin(upper, edges[size - is_allowed[::-1].argmax(0)])
    return likelihood, np.array([lower, upper])
