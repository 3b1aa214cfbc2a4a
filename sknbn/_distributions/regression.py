"""The interface of a conditional distribution that is a regression on its parents.

Its size is linear in the number of parents, and any of them may be continuous. Values
are one-dimensional float arrays of equal length: a continuous variable's numbers, or a
discrete variable's codes. None is missing.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from .._model.types import Floats

#: The size of a continuous variable, in place of a number of states.
CONTINUOUS = 0


class Density(ABC):
    """The distribution of a continuous variable in each of some rows.

    It has a probability at each point mass, and a density elsewhere. An argument has
    the rows on its last axis, and may have further axes before it.
    """

    @abstractmethod
    def log_prob(self, values: Floats) -> Floats:
        """Return the log probability at a point mass, and otherwise the log density."""

    @abstractmethod
    def compute_cdf(self, values: Floats) -> Floats:
        """Return P(variable <= values); `values` may be infinite."""

    @abstractmethod
    def compute_mean(self) -> Floats:
        """Return each row's mean."""

    @abstractmethod
    def sample(self, uniforms: Floats) -> Floats:
        """Map uniform numbers, shaped (2, rows), to a value for each row."""


class LinearGaussian(NamedTuple):
    """A normal distribution whose mean is linear in the continuous parents."""

    #: Shaped (rows,). Like the other fields, it may depend on the discrete parents.
    intercept: Floats
    #: Shaped (continuous parents, rows).
    coefficients: Floats
    #: Shaped (rows,).
    std: Floats


class RegressionDistribution(ABC):
    """P(child | parents), with a normal approximation to its parameters' posterior."""

    @property
    @abstractmethod
    def parent_sizes(self) -> tuple[int, ...]:
        """Each parent's number of states, or `CONTINUOUS`."""

    @property
    @abstractmethod
    def kind(self) -> str:
        """The form of the regression: "linear", "additive" or "interacting"."""

    @property
    @abstractmethod
    def has_posterior(self) -> bool:
        """Whether the parameters were fitted, as opposed to given."""

    @property
    @abstractmethod
    def size(self) -> int:
        """The child's number of states, or `CONTINUOUS`."""

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """Return the parameters by name, in the data's units."""

    @abstractmethod
    def log_prob(self, family: Sequence[Floats]) -> Floats:
        """Return each row's log P(child | parents); the child's values come last."""

    @abstractmethod
    def sample_posterior(self, rng: np.random.Generator) -> Self:
        """Return the distribution with parameters drawn from their posterior."""


class DiscreteRegression(RegressionDistribution):
    """A regression for a discrete child."""

    @abstractmethod
    def predict_log_proba(self, parents: Sequence[Floats], n_rows: int) -> Floats:
        """Return the log-probabilities, shaped (states, rows)."""


class ContinuousRegression(RegressionDistribution):
    """A regression for a continuous child."""

    #: The values that have a positive probability, in ascending order.
    point_masses: Floats

    @abstractmethod
    def predict_density(self, parents: Sequence[Floats], n_rows: int) -> Density:
        """Return the child's distribution in each row."""

    @abstractmethod
    def to_linear_gaussian(
        self, discrete_parents: Sequence[Floats], n_rows: int
    ) -> LinearGaussian | None:
        """Return the distribution in that form, or None if it does not have it."""
