"""The solver for a linear head: Fisher scoring with a Laplace approximation."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import combinations_with_replacement
from typing import NamedTuple, Protocol

import numpy as np
from scipy.linalg import lapack

from ..._distributions.features import INTERCEPT, LINEAR, LinearHead
from ..._model.types import Floats, Integers

# L-BFGS stops when a step gains less than this, in nats.
TOLERANCE = 0.01
#: Rounds of `HeadSolver.improve` stop when the log evidence changes by less than this.
EVIDENCE_TOLERANCE = 0.5
#: The initial prior precision of the weight of a nonlinear feature.
INITIAL_PENALTY = 30.0
#: The log Bayes factor by which a more flexible form must win.
MIN_LOG_BAYES_FACTOR = 4.0
MAX_ITERATIONS = 8
# The weight of a feature type's shared penalty in each parent's, in parameters.
POOLING = 4
# With more weights, the precision matrix omits the covariance between outputs.
MAX_JOINT_WEIGHTS = 100
# The prior precision of an intercept. It also regularizes the sum of squared linear
# weights, so that their prior cannot collapse to 0.
WEAK_PENALTY = 0.01
# The relative amount added to a precision matrix's diagonal, for collinear features.
JITTER = 1e-11


class Likelihood(Protocol):
    """The weighted likelihood of a head's outputs, shaped (outputs, rows)."""

    def compute_loss(self, outputs: Floats) -> tuple[Floats, Floats]:
        """Return each row's negative log-likelihood, and its gradient."""

    def compute_information(self, outputs: Floats) -> Callable[[int, int], Floats]:
        """Return a function that gives each row's Fisher information of two outputs."""


class HeadFit(NamedTuple):
    """A fitted head and its statistics."""

    head: LinearHead
    #: The negative log-likelihood.
    loss: float
    #: The negative log of the Occam factor.
    complexity: float
    #: The effective number of parameters.
    n_parameters: float

    @property
    def log_evidence(self) -> float:
        """The Laplace approximation to the log marginal likelihood."""
        return -self.loss - self.complexity


def make_head(layout: Integers, n_outputs: int) -> LinearHead:
    """Return zero weights for the features of `layout`."""
    penalties = np.where(layout[0] == INTERCEPT, WEAK_PENALTY, 1.0)
    penalties = np.tile(penalties, (n_outputs, 1))
    return LinearHead(np.zeros(penalties.shape), penalties)


def extend_head(head: LinearHead, n_features: int, penalty: float) -> LinearHead:
    """Append zero weights, up to `n_features`."""
    penalties = np.full((len(head.weights), n_features), float(penalty))
    penalties[:, : head.weights.shape[1]] = head.penalties
    return LinearHead(head.pad_weights(n_features), penalties)


@dataclass(frozen=True)
class HeadSolver:
    """Improves heads on one feature matrix."""

    #: Shaped (features, rows).
    features: Floats
    #: If given, `FeatureMap.layout`, and the penalties are learned.
    layout: Integers | None = None
    #: Whether each output has its own penalties.
    has_output_penalties: bool = False

    def improve(
        self, head: LinearHead, likelihood: Likelihood, prior: LinearHead | None = None
    ) -> HeadFit:
        """Update the information matrix and the penalties once, and then the weights.

        The posterior of `prior`, if given, replaces the ridge prior.
        """
        features = self.features[: head.weights.shape[1]]
        outputs = head.weights @ features
        information = _sum_information(features, likelihood, outputs)
        shape = information.shape[:2]
        if self.layout is not None and head.precision is not None:
            head = replace(head, penalties=self._update_penalties(head, information))
        prior_mean: Floats | float
        if prior is None or prior.precision is None:
            prior_mean, prior_precision = 0.0, _make_diagonal(head.penalties, shape)
        else:
            prior_mean, prior_precision = prior.weights, prior.precision
        precision, covariance, log_determinant = _invert(information + prior_precision)

        def multiply(blocks: Floats, vector: Floats) -> Floats:
            return (blocks @ vector.reshape(*shape, 1)).reshape(vector.shape)

        def compute_objective(weights: Floats) -> tuple[float, Floats]:
            losses, gradient = likelihood.compute_loss(weights @ features)
            shrinkage = multiply(prior_precision, weights - prior_mean)
            value = losses.sum() + np.vdot(shrinkage, weights - prior_mean) / 2
            return value, gradient @ features.T + shrinkage

        weights, objective = _minimize(
            compute_objective, head.weights, lambda g: multiply(covariance, g)
        )
        deviations = weights - prior_mean
        penalty = np.vdot(multiply(prior_precision, deviations), deviations) / 2
        return HeadFit(
            LinearHead(weights, head.penalties, precision),
            objective - penalty,
            penalty + (log_determinant - np.log(head.penalties).sum()) / 2,
            float(np.vdot(covariance, information)),
        )

    def _update_penalties(self, head: LinearHead, information: Floats) -> Floats:
        """Apply the fixed-point update of the evidence framework (MacKay, 1992).

        Each parent's features of one type share a penalty, whose hyperprior is centered
        on the penalty that all features of that type would share.
        """
        assert self.layout is not None
        types, parents = self.layout[:, : head.weights.shape[1]]
        prior_precision = _make_diagonal(head.penalties, information.shape[:2])
        variances = _invert(information + prior_precision)[1].diagonal(0, 1, 2)
        determined = 1 - head.penalties * variances.reshape(head.weights.shape)
        statistics = np.stack([determined.clip(JITTER), head.weights**2])
        if not self.has_output_penalties:
            statistics = statistics.sum(1, keepdims=True)
        is_same_type = types[:, None] == types
        counts, squares = statistics @ is_same_type
        floor = np.where(types <= LINEAR, WEAK_PENALTY, JITTER * counts)
        type_variances = (squares + floor) / counts
        counts, squares = statistics @ (is_same_type & (parents[:, None] == parents))
        penalties = (counts + POOLING) / (squares + POOLING * type_variances)
        penalties = penalties.clip(WEAK_PENALTY / 100, 1 / JITTER)
        return np.where(types == INTERCEPT, head.penalties, penalties)


def _sum_information(
    features: Floats, likelihood: Likelihood, outputs: Floats
) -> Floats:
    """Return the diagonal blocks of the weights' Fisher information."""
    get_row_information = likelihood.compute_information(outputs)
    n_outputs, n_features = len(outputs), len(features)
    blocks = np.empty((n_outputs, n_features, n_features))
    for i in range(n_outputs):
        scaled = features * np.sqrt(get_row_information(i, i).clip(0))
        blocks[i] = scaled @ scaled.T
    if n_outputs == 1 or n_outputs * n_features > MAX_JOINT_WEIGHTS:
        return blocks
    joint = np.empty((n_outputs, n_features, n_outputs, n_features))
    for i, j in combinations_with_replacement(range(n_outputs), 2):
        joint[i, :, j] = joint[j, :, i] = (
            blocks[i] if i == j else features * get_row_information(i, j) @ features.T
        )
    return joint.reshape(1, n_outputs * n_features, -1)


def _make_diagonal(values: Floats, shape: tuple[int, ...]) -> Floats:
    return values.reshape(*shape, 1) * np.eye(shape[1])


def _invert(blocks: Floats) -> tuple[Floats, Floats, float]:
    """Return the blocks with jitter, their inverses and their total log-determinant."""
    blocks = blocks * (1 + JITTER * np.eye(blocks.shape[1]))
    factors = np.linalg.cholesky(blocks)
    inverses = [lapack.dtrtri(factor, lower=True)[0] for factor in factors]
    log_determinant = 2 * np.log(factors.diagonal(0, 1, 2)).sum()
    return blocks, np.array([a.T @ a for a in inverses]), log_determinant


def _minimize(
    compute_objective: Callable[[Floats], tuple[float, Floats]],
    point: Floats,
    precondition: Callable[[Floats], Floats],
) -> tuple[Floats, float]:
    """Run preconditioned L-BFGS, and return the last point and its objective."""
    value, gradient = compute_objective(point)
    history: list[tuple[Floats, Floats, float]] = []
    for _ in range(MAX_ITERATIONS):
        direction, coefficients = -gradient, []
        for step, change, curvature in reversed(history):
            coefficients.append(np.vdot(step, direction) / curvature)
            direction = direction - coefficients[-1] * change
        direction = precondition(direction)
        for step, change, curvature in history:
            correction = coefficients.pop() - np.vdot(change, direction) / curvature
            direction = direction + correction * step
        # Backtrack until the step gains a quarter of its first-order prediction.
        while True:
            expected_gain = -np.vdot(gradient, direction)
            if not expected_gain > TOLERANCE**2:
                return point, value
            new_value, new_gradient = compute_objective(point + direction)
            if new_value <= value - expected_gain / 4:
                break
            direction = direction / 3
        change = new_gradient - gradient
        if (curvature := float(np.vdot(direction, change))) > 0:
            history.append((direction, change, curvature))
        point, value, gradient = point + direction, new_value, new_gradient
        if expected_gain < TOLERANCE:
            break
    return point, value
