"""The density of a continuous child: point masses and a warped normal mixture."""

from dataclasses import dataclass

import numpy as np
from scipy.special import log_ndtr, ndtr, ndtri

from .._model.serialization import check_loaded, check_loaded_array, stored
from .._model.types import Floats
from .features import MAX_MAGNITUDE
from .regression import Density

LOG_SQRT_2PI = np.log(2 * np.pi) / 2
#: The smallest relative distance to a bound, or uniform number, that is resolved.
EPSILON = 1e-15


@stored("Warp", "bounds", "center", "scale")
@dataclass(frozen=True, eq=False)
class Warp:
    """A smooth increasing map from a variable's support to the real line.

    Within `width` of a bound it is logarithmic in the distance to that bound, and
    elsewhere it is linear. A width above all values therefore gives a log transform
    that extrapolates linearly. Beyond a bound it is finite and very steep.
    """

    #: Rows of (limit, width); the width of an upper bound is negative.
    bounds: Floats
    #: The standardization that is applied last.
    center: float = 0.0
    scale: float = 1.0

    def transform(self, values: Floats) -> tuple[Floats, Floats | float]:
        """Return the warped values and the logarithm of the derivative."""
        warped, log_derivative = values, -np.log(self.scale)
        with np.errstate(over="ignore"):
            for limit, width in self.bounds:
                distances = (values - limit) / width
                clipped = distances.clip(EPSILON, 1)
                logarithms = np.log(clipped)
                near_bound = limit + width * (logarithms + distances / clipped)
                warped = np.where(distances < 1, near_bound, warped)
                log_derivative = log_derivative - logarithms
            warped = (warped - self.center) / self.scale
        return warped.clip(-MAX_MAGNITUDE, MAX_MAGNITUDE), log_derivative

    def invert(self, warped: Floats) -> Floats:
        """Return the values, within the bounds, that `transform` maps to `warped`."""
        values = linear = warped * self.scale + self.center
        for limit, width in self.bounds:
            exponents = (linear - limit) / width - 1
            distances = np.exp(exponents.clip(np.log(EPSILON), 0))
            values = np.where(exponents < 0, limit + width * distances, values)
        return values

    def compute_mean(self, means: Floats, stds: Floats) -> Floats:
        """Return the expectation of `invert` under normal distributions."""
        result = means = means * self.scale + self.center
        for limit, width in self.bounds:
            # Add E[exp(v) - 1 - v; v < 0] for the exponent v ~ N(mean, std^2).
            mean, std = (means - limit) / width - 1, stds * (self.scale / abs(width))
            z = (mean / std).clip(-MAX_MAGNITUDE, MAX_MAGNITUDE)
            exponential = np.exp(np.minimum(mean + std**2 / 2 + log_ndtr(-z - std), 0))
            linear = (1 + mean) * ndtr(-z) - std * np.exp(-(z**2) / 2 - LOG_SQRT_2PI)
            result = result + width * (exponential - linear)
        return result

    def validate(self) -> None:
        """Raise `ValueError` unless the map is finite and increasing."""
        check_loaded_array(self.bounds, (len(self.bounds), 2), "bounds")
        check_loaded(
            np.isfinite(self.center) and 0 < self.scale < np.inf,
            f"center must be finite and scale positive; got {self.center} and "
            f"{self.scale}.",
        )
        check_loaded(self.bounds[:, 1].all(), "The width of a bound must not be 0.")


@stored("NormalMixture", "counts", "means", "stds")
@dataclass(frozen=True, eq=False)
class NormalMixture:
    """The distribution of a standardized residual."""

    #: The weight of the rows in each component.
    counts: Floats
    means: Floats
    stds: Floats

    @property
    def proportions(self) -> Floats:
        """The probability of each component."""
        return self.counts / self.counts.sum()

    @property
    def variance(self) -> float:
        """The variance of the mixture."""
        deviations = self.means - self.proportions @ self.means
        return float(self.proportions @ (self.stds**2 + deviations**2))

    def compute_log_joint(self, residuals: Floats, variances: Floats | None) -> Floats:
        """Return log p(component, residual), with the components on a new first axis.

        With `variances`, it is the expectation over noise added to the residuals.
        """
        column = (slice(None),) + (None,) * residuals.ndim
        terms = residuals - self.means[column]
        terms *= terms
        if variances is not None:
            terms += variances
        terms *= (-0.5 / self.stds**2)[column]
        terms += (np.log(self.proportions / self.stds) - LOG_SQRT_2PI)[column]
        return terms

    def validate(self) -> None:
        """Raise `ValueError` unless the counts and standard deviations are positive."""
        shape = (max(len(self.counts), 1),)
        check_loaded_array(self.counts, shape, "counts", 1 / MAX_MAGNITUDE)
        check_loaded_array(self.means, shape, "means")
        check_loaded_array(self.stds, shape, "stds", 1 / MAX_MAGNITUDE)


STANDARD_NORMAL = NormalMixture(np.ones(1), np.zeros(1), np.ones(1))


def sum_log_terms(terms: Floats) -> Floats:
    """Return log-sum-exp along the first axis, overwriting `terms`."""
    if len(terms) == 1:
        return terms[0]
    maxima = terms.max(0)
    terms -= maxima
    # The exponential is much slower where it underflows.
    terms.clip(np.log(EPSILON**2), 0, out=terms)
    return maxima + np.log(np.exp(terms, out=terms).sum(0))


@dataclass(frozen=True, eq=False)
class WarpedDensity(Density):
    """warp(value) = location + exp(log_scale) * residual, except at point masses."""

    warp: Warp
    residual: NormalMixture
    location: Floats
    log_scale: Floats
    point_masses: Floats
    #: The log probability of the continuous part and then of each point mass, shaped
    #: (1 + point masses, rows).
    log_proba: Floats

    def log_prob(self, values: Floats) -> Floats:
        residuals, log_derivative = self._standardize_values(values)
        result = sum_log_terms(self.residual.compute_log_joint(residuals, None))
        result += log_derivative - self.log_scale + self.log_proba[0]
        for value, log_proba in zip(self.point_masses, self.log_proba[1:], strict=True):
            result = np.where(values == value, log_proba, result)
        return result

    def compute_cdf(self, values: Floats) -> Floats:
        residuals = self._standardize_values(values)[0][..., None]
        mixture, proba = self.residual, np.exp(self.log_proba)
        cdf = ndtr((residuals - mixture.means) / mixture.stds) @ mixture.proportions
        for limit, width in self.warp.bounds:
            is_outside = values <= limit if width > 0 else values >= limit
            cdf = np.where(is_outside, width < 0, cdf)
        is_counted = values[..., None, :] >= self.point_masses[:, None]
        return np.minimum(proba[0] * cdf + (proba[1:] * is_counted).sum(-2), 1)

    def compute_mean(self) -> Floats:
        mixture, proba = self.residual, np.exp(self.log_proba)
        scale = np.exp(self.log_scale)
        means = self.warp.compute_mean(
            self.location + np.outer(mixture.means, scale),
            np.outer(mixture.stds, scale),
        )
        return proba[0] * (mixture.proportions @ means) + self.point_masses @ proba[1:]

    def sample(self, uniforms: Floats) -> Floats:
        mixture, proba = self.residual, np.exp(self.log_proba)
        # The first number selects a mixture component or, after those, a point mass.
        component = np.zeros(uniforms.shape[1:], np.intp)
        for threshold in mixture.proportions.cumsum()[:-1]:
            component += uniforms[0] >= threshold * proba[0]
        noise = ndtri(uniforms[1].clip(EPSILON, 1 - EPSILON))
        residuals = mixture.means[component] + mixture.stds[component] * noise
        values = self.warp.invert(self.location + np.exp(self.log_scale) * residuals)
        for value, threshold in zip(self.point_masses, proba.cumsum(0), strict=False):
            values = np.where(uniforms[0] >= threshold, value, values)
        return values

    def _standardize_values(self, values: Floats) -> tuple[Floats, Floats | float]:
        warped, log_derivative = self.warp.transform(values)
        residuals = (warped - self.location) * np.exp(-self.log_scale)
        return residuals, log_derivative
