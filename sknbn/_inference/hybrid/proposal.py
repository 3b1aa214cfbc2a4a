"""A sequential proposal for importance sampling, and its fit to weighted particles.

Each latent variable is drawn, in topological order, from a defensive mixture
(Hesterberg, 1995) of its own conditional distribution and a fitted one. The fitted one
is a histogram for a discrete variable. For a continuous one it is a t
distribution within the bounds of the evidence, whose location is linear in the earlier
variables and in the node's conditional mean, which carries any nonlinear relation.
For a barren variable its own distribution is optimal, and is used alone.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from ..._model.types import Floats, Integers, Mask
from .groups import Groups
from .nodes import (
    find_point_masses,
    predict_density,
    predict_probabilities,
    select_states,
)
from .posterior import sum_by_code

# The minimum weight of either part of a mixture, and of a histogram's uniform part.
DEFENSIVE_WEIGHT = 0.1
# Relative to the variance of a feature.
RIDGE = 1e-8
# The scale of the t distribution that fits a normal one best, in standard deviations.
T_SCALE = 0.85


class Draws(NamedTuple):
    """Particles. Each field is shaped (slots, groups, particles)."""

    values: Floats
    #: The conditional mean of each continuous value.
    means: Floats
    #: The conditional probability or density of each value; inf at a point mass.
    densities: Floats


@dataclass(frozen=True)
class Proposal:
    """Parameters for each slot and group, which are the first two axes."""

    groups: Groups
    #: The weight of the node's own distribution.
    prior_weights: Floats
    intercepts: Floats
    #: Slot j has one for each earlier slot, and then one for its conditional mean.
    coefficients: Floats
    #: NaN stands for the spread of the node's own distribution.
    scales: Floats
    histograms: Floats

    @classmethod
    def make_initial(cls, groups: Groups) -> Self:
        """Return a proposal that is close to ancestral sampling."""
        counts = groups.state_counts[:, :, None]
        n_slots, shape = len(counts), counts.shape[:2]
        is_soft = groups.observations.is_soft[groups.variables, groups.rows]
        return cls(
            groups,
            np.select([groups.is_barren, is_soft], [1, 0.5], 1 - DEFENSIVE_WEIGHT),
            np.zeros(shape),
            np.eye(n_slots)[:, None].repeat(len(groups), axis=1),
            np.full(shape, np.nan),
            (np.arange(counts.max()) < counts) / counts.clip(1),
        )

    @classmethod
    def fit(cls, groups: Groups, draws: Draws, weights: Floats) -> Self:
        """Fit to particles; each row of `weights` sums to 1."""
        proposal, is_linked = cls.make_initial(groups), _find_dependencies(groups)
        for slot, counts in enumerate(groups.state_counts):
            fitted, is_barren = np.ones(weights.shape), groups.is_barren[slot]
            if len(indices := np.flatnonzero(counts > 0)):
                codes = draws.values[slot, indices].astype(np.intp)
                histograms = DEFENSIVE_WEIGHT * proposal.histograms[slot, indices]
                frequencies = sum_by_code(codes, weights[indices], histograms.shape[1])
                histograms += (1 - DEFENSIVE_WEIGHT) * frequencies
                proposal.histograms[slot, indices] = histograms
                fitted[indices] = np.take_along_axis(histograms, codes, 1)
            if len(indices := np.flatnonzero((counts == 0) & ~is_barren)):
                fitted[indices] = proposal._fit_regression(
                    slot, indices, draws, weights[indices], is_linked[indices, slot]
                )
            # EM for the weight of the mixture.
            ratios = np.nan_to_num(fitted / draws.densities[slot], nan=1, posinf=np.inf)
            weight = np.full((len(groups), 1), 0.5)
            for _ in range(3):
                responsibilities = weights / (1 + (1 / weight - 1) * ratios)
                weight = responsibilities.sum(1, keepdims=True)
                weight = weight.clip(DEFENSIVE_WEIGHT, 1 - DEFENSIVE_WEIGHT)
            proposal.prior_weights[slot] = np.where(is_barren, 1, weight[:, 0])
        return proposal

    def draw_particles(self, uniforms: Floats) -> tuple[Draws, Floats]:
        """Return particles and their log importance weights.

        `uniforms` is shaped (2, slots, groups, particles).
        """
        groups = self.groups
        draws = Draws(*np.zeros((3, *uniforms.shape[1:])))
        log_weights = np.zeros(uniforms.shape[2:])
        for v, indices in groups.iterate_nodes(groups.is_latent):
            cells = groups.slots[v, indices], indices
            is_continuous = v in groups.network.bin_edges
            draw_node = self._draw_numbers if is_continuous else self._draw_codes
            log_weights[indices] += draw_node(v, cells, uniforms[:, *cells], draws)
        log_weights += groups.compute_log_likelihood(draws.values)
        return draws, np.where(np.isnan(log_weights), -np.inf, log_weights)

    def _draw_codes(
        self,
        variable: int,
        cells: tuple[Integers, Integers],
        uniforms: Floats,
        out: Draws,
    ) -> Floats:
        network, shape = self.groups.network, uniforms.shape[1:]
        parents = self.groups.get_parents(variable, cells[1], out.values)
        prior = predict_probabilities(network, variable, parents, uniforms[0].size)
        prior, weight = prior.reshape(-1, *shape), self.prior_weights[cells][:, None]
        histograms = self.histograms[cells].T[: len(prior), :, None]
        mixture = weight * prior + (1 - weight) * histograms
        codes = select_states(mixture, uniforms[1])[None]
        out.values[cells] = codes[0]
        out.densities[cells] = np.take_along_axis(prior, codes, 0)[0]
        return np.log(out.densities[cells] / np.take_along_axis(mixture, codes, 0)[0])

    def _draw_numbers(
        self,
        variable: int,
        cells: tuple[Integers, Integers],
        uniforms: Floats,
        out: Draws,
    ) -> Floats:
        groups, (slots, indices), shape = self.groups, cells, uniforms.shape[1:]
        parents = groups.get_parents(variable, indices, out.values)
        density = predict_density(groups.network, variable, parents, uniforms[0].size)
        lower, upper = -np.inf, np.inf
        if variable in (bounds := groups.observations.bounds):
            lower, upper = bounds[variable][:, groups.rows[indices], None]
        # A range of one value can only be a point mass.
        is_point = np.nextafter(lower, np.inf) == upper
        weight = np.where(is_point, 1, self.prior_weights[cells][:, None])
        is_prior = uniforms[0] < weight
        uniforms[0] = np.where(is_prior, uniforms[0] / weight, uniforms[0])
        prior_values = density.sample(uniforms.reshape(2, -1)).reshape(shape)
        out.means[cells] = means = density.compute_mean().reshape(shape)

        # The slot holds the conditional mean until its value is drawn.
        out.values[cells] = means
        n_features = slots.max() + 1
        location = self.intercepts[cells][:, None] + np.einsum(
            "gj,jgp->gp",
            self.coefficients[cells][:, :n_features],
            out.values[:n_features, indices],
        )
        scale = self.scales[cells][:, None]
        if np.isnan(scale).any():
            scale = np.where(np.isnan(scale), _measure_spread(prior_values), scale)
        # Inside the bounds, the location cannot make their probability underflow.
        location = location.clip(lower, upper)
        start = _compute_t_cdf((lower - location) / scale)
        mass = _compute_t_cdf((upper - location) / scale) - start
        fitted_values = location + scale * _compute_t_quantile(
            start + mass * uniforms[1]
        )

        out.values[cells] = values = np.where(is_prior, prior_values, fitted_values)
        log_prior = density.log_prob(values.ravel()).reshape(shape)
        is_point_mass = find_point_masses(groups.network, variable, values)
        out.densities[cells] = np.where(is_point_mass, np.inf, np.exp(log_prior))
        fitted = _compute_t_density(values - location, scale) / mass
        fitted[is_point_mass] = 0
        # Far from the training data, `log_prior` is finite but its exponential is 0.
        log_fitted = np.log((1 - weight) * fitted)
        return log_prior - np.logaddexp(np.log(weight) + log_prior, log_fitted)

    def _fit_regression(
        self,
        slot: int,
        indices: Integers,
        draws: Draws,
        weights: Floats,
        is_linked: Mask,
    ) -> Floats:
        """Fit a continuous slot by least squares, and return the fitted densities."""
        weights = weights * np.isfinite(draws.densities[slot, indices]) + 1e-30
        weights /= weights.sum(1, keepdims=True)
        columns = np.empty((len(indices), slot + 2, weights.shape[1]))
        columns[:, :slot] = draws.values[:slot, indices].swapaxes(0, 1)
        columns[:, slot] = draws.means[slot, indices]
        columns[:, -1] = draws.values[slot, indices]
        spread = _measure_spread(columns[:, -1])[:, 0]
        # Subtracting one particle first makes a constant column exactly zero.
        origin = columns[:, :, :1].copy()
        columns -= origin
        columns[:, :slot] *= is_linked[:, :slot, None]
        ridge = RIDGE * (columns[:, :-1] ** 2).mean(2)
        center = columns @ weights[:, :, None]
        columns -= center
        gram = (columns * weights[:, None]) @ columns.swapaxes(1, 2)
        gram[:, range(slot + 1), range(slot + 1)] += np.where(ridge > 0, ridge, 1)
        slopes = np.linalg.solve(gram[:, :-1, :-1], gram[:, :-1, -1:]).swapaxes(1, 2)
        residuals = columns[:, -1] - (slopes @ columns[:, :-1])[:, 0]
        # The predictive variance allows for the error of the fitted parameters.
        n_effective, n_parameters = 1 / (weights**2).sum(1), (ridge > 0).sum(1) + 1
        variance = (weights * residuals**2).sum(1) * (n_effective + n_parameters)
        variance /= n_effective - n_parameters
        is_fitted = (n_effective > n_parameters + 1) & (variance > 0)
        scale = np.where(is_fitted, T_SCALE * np.sqrt(variance), spread)
        center += origin
        intercepts = center[:, -1, 0] - (slopes @ center[:, :-1])[:, 0, 0]
        self.intercepts[slot, indices], self.scales[slot, indices] = intercepts, scale
        self.coefficients[slot, indices, : slot + 1] = slopes[:, 0]
        return _compute_t_density(residuals, scale[:, None])


def _measure_spread(values: Floats) -> Floats:
    """Return each row's standard deviation, or 1 if its values are equal."""
    spread = (values - values[:, :1]).std(1, keepdims=True)
    return np.where(spread > 0, spread, 1)


def _compute_t_density(residuals: Floats, scale: Floats) -> Floats:
    """Return the density of a scaled t distribution with 4 degrees of freedom."""
    base = 1 + (residuals / scale) ** 2 / 4
    return 3 / (8 * scale * base**2 * np.sqrt(base))


def _compute_t_cdf(values: Floats) -> Floats:
    sine = np.tanh(np.arcsinh(values / 2))
    return 1 / 2 + sine * (3 - sine**2) / 4


def _compute_t_quantile(levels: Floats) -> Floats:
    sine = 2 * np.sin(np.arcsin(2 * levels - 1) / 3)
    return 2 * sine / np.sqrt(1 - sine**2)


def _find_dependencies(groups: Groups) -> Mask:
    """Return the earlier slots that each slot depends on, given the evidence.

    This is the moral graph, filled in by eliminating the slots from last to first. The
    result is shaped (groups, slots, slots).
    """
    n_slots = len(groups.variables)
    is_linked = np.zeros((len(groups), n_slots, n_slots), bool)
    for v, indices in groups.iterate_nodes(groups.is_member):
        is_family = np.zeros(len(groups.is_member), bool)
        is_family[list(groups.network.graph.get_family(v))] = True
        scope = is_family[groups.variables[:, indices].T]
        is_linked[indices] |= scope[:, :, None] & scope[:, None]
    for slot in reversed(range(n_slots)):
        scope = is_linked[:, slot, :slot]
        is_linked[:, :slot, :slot] |= scope[:, :, None] & scope[:, None]
    return is_linked
