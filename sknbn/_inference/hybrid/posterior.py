"""The posterior of a batch of groups, as a weighted mixture."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr

from ..._distributions.regression import Density
from ..._model.types import Floats, Integers, Mask
from .groups import Groups
from .nodes import predict_density, predict_probabilities


class Normal(NamedTuple):
    """Normal distributions; without `std`, point masses."""

    mean: Floats
    std: Floats | None = None

    def compute_mean(self) -> Floats:
        """Return each row's mean."""
        return self.mean

    def compute_cdf(self, values: Floats) -> Floats:
        """Return P(variable <= values)."""
        if self.std is None:
            return (self.mean <= values).astype(float)
        return ndtr((values - self.mean) / self.std)


class Mixture(NamedTuple):
    """A continuous variable's posterior in each of some groups."""

    #: Shaped (groups, components).
    weights: Floats
    #: One row for each weight.
    components: Density | Normal

    def compute_mean(self) -> Floats:
        """Return the means, shaped (1, groups)."""
        return self._average_components(self.components.compute_mean())[None]

    def compute_bin_probabilities(self, edges: Floats) -> Floats:
        """Return the probabilities, shaped (bins, groups)."""
        zeros = np.zeros(len(self.weights))
        cdf = [self._compute_cdf(zeros + edge) for edge in (*edges, np.inf)]
        return np.diff([zeros, *cdf], axis=0).clip(0)

    def compute_quantiles(self, levels: Floats) -> Floats:
        """Return the quantiles, shaped (levels, groups).

        This is a binary search on the bits of a float, so it needs no initial bracket
        and finds a point mass exactly.
        """
        quantiles = np.empty((len(levels), len(self.weights)))
        for i, level in enumerate(levels.clip(1e-12, 1 - 1e-12)):
            is_negative = self._compute_cdf(np.zeros(len(self.weights))) >= level
            sign, bits = np.where(is_negative, -1, 1), np.zeros(len(is_negative), "i8")
            for bit in reversed(range(63)):
                trial = bits | (1 << bit)
                cdf = self._compute_cdf(sign * trial.view(np.float64))
                bits = np.where(
                    np.where(is_negative, cdf >= level, cdf < level), trial, bits
                )
            quantiles[i] = sign * (bits + ~is_negative).view(np.float64) + 0.0
        return quantiles

    def _compute_cdf(self, values: Floats) -> Floats:
        repeated = values.repeat(self.weights.shape[1])
        return self._average_components(self.components.compute_cdf(repeated))

    def _average_components(self, values: Floats) -> Floats:
        products = self.weights * values.reshape(self.weights.shape)
        return np.where(self.weights == 0, 0, products).sum(1)


class Posterior(ABC):
    """The distribution of the missing variables in each of some groups."""

    groups: Groups
    #: Each group's log P(evidence).
    log_evidence: Floats

    @abstractmethod
    def select_particles(self, variable: int, indices: Integers) -> "Particles":
        """Return particles for some groups that are right for one missing variable."""

    @abstractmethod
    def sample(self, n: int, rng: np.random.Generator) -> Floats:
        """Sample the latent variables, shaped (slots, groups, n)."""

    @abstractmethod
    def find_map(self, is_target: Mask) -> Floats:
        """Return values, shaped (slots, groups), with the targets' MAP codes."""


@dataclass(frozen=True)
class Particles(Posterior):
    """Weighted values of the latent variables, or means of normal distributions."""

    groups: Groups
    log_evidence: Floats
    #: Shaped (slots, groups, particles).
    values: Floats
    #: Shaped (groups, particles). They sum to 1, unless the evidence is impossible.
    weights: Floats
    #: Square roots of covariance matrices, shaped (groups, particles, slots, slots).
    roots: Floats | None = None
    #: For Monte Carlo estimates, which groups have reached the tolerance.
    is_converged: Mask | None = None

    def select_particles(self, variable: int, indices: Integers) -> "Particles":
        return Particles(
            self.groups.take(indices),
            self.log_evidence[indices],
            self.values[:, indices],
            self.weights[indices],
            None if self.roots is None else self.roots[indices],
        )

    def get_mixture(self, variable: int) -> Mixture:
        """Return the posterior of a variable that is latent in all groups or none."""
        groups, indices = self.groups, np.arange(len(self.groups))
        if not groups.is_latent[variable, 0]:
            parents = groups.get_parents(variable, indices, self.values)
            density = predict_density(
                groups.network, variable, parents, self.weights.size
            )
            return Mixture(self.weights, density)
        means = groups.get_values(variable, indices, self.values)
        if self.roots is None:
            return Mixture(self.weights, Normal(means))
        std = np.linalg.norm(self.roots[indices, :, groups.slots[variable]], axis=-1)
        return Mixture(self.weights, Normal(means, std.ravel()))

    def compute_probabilities(self, variable: int) -> Floats:
        """Return P(state or bin), shaped (states, groups), as for `get_mixture`."""
        groups, indices = self.groups, np.arange(len(self.groups))
        network, size = groups.network, groups.network.sizes[variable]
        if variable in network.bin_edges:
            edges = network.bin_edges[variable]
            return self.get_mixture(variable).compute_bin_probabilities(edges)
        if groups.is_latent[variable, 0]:
            codes = self.values[groups.slots[variable], indices]
            return sum_by_code(codes, self.weights, size).T
        parents = groups.get_parents(variable, indices, self.values)
        table = predict_probabilities(network, variable, parents, self.weights.size)
        return (table.reshape(size, *self.weights.shape) * self.weights).sum(2)

    def sample(self, n: int, rng: np.random.Generator) -> Floats:
        n_groups, n_particles = self.weights.shape
        indices = np.arange(n_groups)[:, None]
        uniforms = rng.random((n_groups, n))
        if self.is_converged is not None:
            # Systematic resampling draws few particles twice.
            uniforms = rng.permuted((np.arange(n) + uniforms[:, :1]) / n, axis=1)
        cdf = np.nan_to_num(self.weights).cumsum(1).clip(max=1) + indices
        chosen = cdf.ravel().searchsorted(uniforms + indices, "right")
        chosen = (chosen - indices * n_particles).clip(0, n_particles - 1)
        values = self.values[:, indices, chosen]
        if self.roots is not None:
            noise = rng.standard_normal(values.shape)
            values += np.einsum("gnij,jgn->ign", self.roots[indices, chosen], noise)
        return values

    def find_map(self, is_target: Mask) -> Floats:
        # Number the distinct configurations of the targets in each group.
        targets = np.where(is_target[:, :, None], self.values, 0).astype(np.intp)
        keys = np.zeros(self.weights.shape, np.intp)
        for codes in targets:
            keys = keys * (codes.max() + 1) + codes
            if keys.max() > np.iinfo(np.int32).max:
                keys = _rank_keys(keys)
        ranks = _rank_keys(keys)
        scores = _total_by_code(ranks, self.weights)
        if self.is_converged is not None:
            # Few particles share a configuration of many targets. Within the sampling
            # error, the product of the marginals is then the better estimate.
            product = np.prod([_total_by_code(c, self.weights) for c in targets], 0)
            error = 2 * np.sqrt(_total_by_code(ranks, self.weights**2))
            scores = product.clip(scores - error, scores + error)
        # Single precision keeps floating-point error from breaking ties.
        scores = np.log(scores).astype(np.float32)
        return self.values[:, np.arange(len(scores)), scores.argmax(1)]


def sum_by_code(codes: Floats | Integers, weights: Floats, size: int) -> Floats:
    """Sum each row of `weights` by its `codes`; the result is shaped (rows, size)."""
    cells = codes.astype(np.intp) + size * np.arange(len(codes))[:, None]
    totals = np.bincount(cells.ravel(), weights.ravel(), size * len(codes))
    return totals.reshape(len(codes), size).astype(float)


def normalize_weights(log_weights: Floats) -> tuple[Floats, Floats]:
    """Return each row's softmax and the log of its sum; NaN and -inf for zeros."""
    peak = log_weights.max(1, keepdims=True)
    weights = np.exp(log_weights - np.where(peak > -np.inf, peak, 0))
    totals = weights.sum(1, keepdims=True)
    return weights / totals, (np.log(totals) + peak)[:, 0]


def _total_by_code(codes: Integers, weights: Floats) -> Floats:
    """Return, for each particle, the total weight of its code in its row."""
    return np.take_along_axis(sum_by_code(codes, weights, codes.max() + 1), codes, 1)


def _rank_keys(keys: Integers) -> Integers:
    """Replace each key by its dense rank within its row."""
    order, ranks = keys.argsort(1), np.empty_like(keys)
    ordered = np.take_along_axis(keys, order, 1)
    is_new = np.diff(ordered, axis=1, prepend=ordered[:, :1]) > 0
    np.put_along_axis(ranks, order, is_new.cumsum(1), 1)
    return ranks
