"""Location-scale regression, for a continuous child."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from .._model.serialization import check_loaded, check_loaded_array, stored
from .._model.types import Floats
from .density import STANDARD_NORMAL, NormalMixture, Warp, WarpedDensity
from .features import LINEAR, FeatureMap, LinearHead, make_linear_terms
from .regression import CONTINUOUS, ContinuousRegression, LinearGaussian
from .softmax import SoftmaxRegression


@stored(
    "LocationScaleRegression",
    "features",
    "warp",
    "location",
    "log_scale",
    "log_scale_range",
    "residual",
    "rounding_std",
    "optimism",
    "point_masses",
    "gate",
)
@dataclass(frozen=True, eq=False)
class LocationScaleRegression(ContinuousRegression):
    """warp(child) = location(parents) + exp(log_scale(parents)) * residual.

    With point masses it is a hurdle model, in which `gate` selects either that
    continuous part (state 0) or a point mass.
    """

    features: FeatureMap
    warp: Warp
    location: LinearHead
    log_scale: LinearHead
    #: The log scale is clipped to this (minimum, maximum), so it does not extrapolate.
    log_scale_range: Floats
    residual: NormalMixture = STANDARD_NORMAL
    #: The child's rounding error, which a fit adds so that no scale collapses to 0.
    rounding_std: float = 0.0
    #: The ratio of held-out to training residuals that the hidden units cause.
    optimism: float = 1.0
    point_masses: Floats = field(default_factory=lambda: np.empty(0))
    gate: SoftmaxRegression | None = None

    @cached_property
    def parent_sizes(self) -> tuple[int, ...]:
        return self.features.parent_sizes

    @property
    def size(self) -> int:
        return CONTINUOUS

    @cached_property
    def kind(self) -> str:
        return self.features.kind

    @cached_property
    def has_posterior(self) -> bool:
        return self.location.precision is not None

    @cached_property
    def is_linear_gaussian(self) -> bool:
        """Whether `to_linear_gaussian` returns a result."""
        scale_types = self.features.layout[0, : self.log_scale.weights.shape[1]]
        return (
            self.kind == "linear"
            and LINEAR not in scale_types
            and len(self.residual.counts) == 1
            and not len(self.warp.bounds)
            and self.gate is None
        )

    def predict_density(self, parents: Sequence[Floats], n_rows: int) -> WarpedDensity:
        heads = self.location, self.log_scale
        weights = np.vstack([h.pad_weights(self.features.n_features) for h in heads])
        location, log_scale = self.features.apply_weights(weights, parents, n_rows)
        return WarpedDensity(
            self.warp,
            self.residual,
            location,
            log_scale.clip(*self.log_scale_range),
            self.point_masses,
            self.gate.predict_log_proba(parents, n_rows)
            if self.gate
            else np.zeros((1, 1)),
        )

    def log_prob(self, family: Sequence[Floats]) -> Floats:
        return self.predict_density(family[:-1], len(family[-1])).log_prob(family[-1])

    def to_linear_gaussian(
        self, discrete_parents: Sequence[Floats], n_rows: int
    ) -> LinearGaussian | None:
        if not self.is_linear_gaussian:
            return None
        codes, zeros = iter(discrete_parents), np.zeros(n_rows)
        parents = [next(codes) if size else zeros for size in self.parent_sizes]
        density = self.predict_density(parents, n_rows)
        types, indices = self.features.layout
        scales = [self.features.encodings[i][1] for i in indices[types == LINEAR]]
        slopes = self.location.weights[0, types == LINEAR] * self.warp.scale / scales
        return LinearGaussian(
            density.compute_mean(),
            slopes[:, None] + zeros,
            np.exp(density.log_scale) * self.residual.stds * self.warp.scale,
        )

    def sample_posterior(self, rng: np.random.Generator) -> Self:
        return replace(
            self,
            location=self.location.sample_posterior(rng),
            log_scale=self.log_scale.sample_posterior(rng),
            gate=self.gate and self.gate.sample_posterior(rng),
        )

    def describe(self) -> dict[str, Any]:
        """Return "intercept", "coefficients", "std", "point_masses" and "bounds".

        Unless the node is linear Gaussian, the first three are a linear approximation
        of the continuous part, at the parents' centers and first states.
        """
        pairs = zip(self.parent_sizes, self.features.encodings, strict=True)
        origin = [np.zeros(1) if size else encoding[:1] for size, encoding in pairs]
        density, mixture = self.predict_density(origin, 1), self.residual
        scale = np.exp(density.log_scale)
        warped = density.location + scale * (mixture.proportions @ mixture.means)
        value = self.warp.invert(warped)
        derivative = np.exp(-self.warp.transform(value)[1]).item()
        weights = self.location.weights[0] * derivative
        weights[0] += (value - density.location * derivative).item()
        bounds = np.array([-np.inf, np.inf])
        for limit, width in self.warp.bounds:
            bounds[int(width < 0)] = limit
        return self.features.describe(weights) | {
            "std": (scale * np.sqrt(mixture.variance) * derivative)[0],
            "point_masses": self.point_masses,
            "bounds": bounds,
        }

    def validate(self) -> None:
        """Raise `ValueError` unless the parts match each other."""
        n_features = self.features.n_features
        check_loaded_array(self.location.weights, (1, n_features), "location")
        shape = 1, min(self.log_scale.weights.shape[1], n_features)
        check_loaded_array(self.log_scale.weights, shape, "log_scale")
        check_loaded_array(self.log_scale_range, (2,), "log_scale_range")
        check_loaded_array(np.array(self.rounding_std), (), "rounding_std", 0)
        check_loaded_array(np.array(self.optimism), (), "optimism", 1)
        n_masses = self.gate.size - 1 if self.gate else 0
        check_loaded_array(self.point_masses, (n_masses,), "point_masses")
        check_loaded(
            self.gate is None or self.gate.parent_sizes == self.parent_sizes,
            f"The parent sizes of gate must be {self.parent_sizes}.",
        )


def make_linear_gaussian(
    intercept: float,
    coefficients: Sequence[Any],
    std: float,
    parent_sizes: Sequence[int],
) -> LocationScaleRegression:
    """Return the linear Gaussian distribution with the given parameters.

    An entry of `coefficients` is a slope for a continuous parent, and otherwise has an
    offset for each state.
    """
    if np.ndim(std) or not 0 < std < np.inf:
        raise ValueError(f"std must be a positive, finite number; got {std!r}.")
    features, head = make_linear_terms(
        np.array(float(intercept)), coefficients, parent_sizes
    )
    return LocationScaleRegression(
        features,
        Warp(np.empty((0, 2)), scale=float(std)),
        replace(head, weights=head.weights / std),
        LinearHead(np.zeros((1, 1)), np.zeros((1, 1))),
        np.zeros(2),
    )
