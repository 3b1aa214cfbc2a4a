"""Softmax regression, for a discrete child."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from .._model.serialization import check_loaded_array, stored
from .._model.types import Floats
from .features import FeatureMap, LinearHead, make_linear_terms
from .regression import DiscreteRegression


@stored("SoftmaxRegression", "features", "head", "contrasts")
@dataclass(frozen=True, eq=False)
class SoftmaxRegression(DiscreteRegression):
    """P(child | parents) = softmax(contrasts @ head.weights @ features(parents))."""

    features: FeatureMap
    head: LinearHead
    #: Shaped (states, outputs). For an ordinal child these are orthogonal polynomials,
    #: of which the linear one alone gives the adjacent-category logit model.
    contrasts: Floats

    @cached_property
    def parent_sizes(self) -> tuple[int, ...]:
        return self.features.parent_sizes

    @property
    def size(self) -> int:
        return len(self.contrasts)

    @cached_property
    def kind(self) -> str:
        return self.features.kind

    @cached_property
    def has_posterior(self) -> bool:
        return self.head.precision is not None

    def predict_log_proba(self, parents: Sequence[Floats], n_rows: int) -> Floats:
        weights = self.contrasts @ self.head.weights
        return normalize_logits(self.features.apply_weights(weights, parents, n_rows))

    def log_prob(self, family: Sequence[Floats]) -> Floats:
        codes = family[-1].astype(np.intp)
        log_proba = self.predict_log_proba(family[:-1], len(codes))
        return log_proba[codes, np.arange(len(codes))]

    def sample_posterior(self, rng: np.random.Generator) -> Self:
        return replace(self, head=self.head.sample_posterior(rng))

    def describe(self) -> dict[str, Any]:
        """Return "intercept" and "coefficients": log-odds against the first state."""
        weights = self.contrasts @ self.head.weights
        return self.features.describe(weights - weights[0])

    def validate(self) -> None:
        """Raise `ValueError` unless the head matches the features and contrasts."""
        shape = len(self.head.weights), self.features.n_features
        check_loaded_array(self.head.weights, shape, "weights")
        check_loaded_array(self.contrasts, (max(self.size, 1), shape[0]), "contrasts")


def normalize_logits(logits: Floats) -> Floats:
    """Apply log-softmax along the first axis, in place."""
    logits -= logits.max(0)
    logits -= np.log(np.exp(logits).sum(0))
    return logits


def make_logistic(
    intercepts: ArrayLike, coefficients: Sequence[Any], parent_sizes: Sequence[int]
) -> SoftmaxRegression:
    """Return a multinomial logistic regression with the given parameters.

    `intercepts` has a logit for each state of the child. An entry of `coefficients` is
    shaped (child states,) for a continuous parent, and otherwise (parent states, child
    states).
    """
    logits = np.asarray(intercepts, float)
    if logits.ndim != 1 or not logits.size:
        raise ValueError(
            f"intercepts must have one number for each state; got {intercepts!r}."
        )
    features, head = make_linear_terms(logits, coefficients, parent_sizes)
    return SoftmaxRegression(features, head, np.eye(len(logits)))
