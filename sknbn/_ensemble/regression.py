"""Bayesian regressions that estimate the ensemble weights from held-out predictions.

The opinion pool is a conditional logit model. Each variable's weights have a normal
prior around weights that all variables have in common. Marginal likelihood, by
Laplace's approximation, selects that prior's variance, and decides whether to use the
ensemble at all.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax

from .._model.types import Floats, Integers
from .weights import NETWORK_ONLY_WEIGHTS

#: The prior mean of a target's weights. The last row is for the trees, whose weight is
#: 0 if none of their features is observed.
TARGET_PRIOR_WEIGHTS = np.array([[1 / 3, 1 / 4]] * 3 + [[0, 1 / 4]])
# If the graph was given, these prior log-odds favour the teacher alone. If it was
# learned, they favour the ensemble.
PRIOR_LOG_ODDS = 5.0
# Prior standard deviations: of the common weights; of a variable's weights around them,
# with two candidates; and of the weights for a continuous value around equal weights.
COMMON_STD, VARIABLE_STDS, REGRESSION_STD = 0.5, (0.1, 0.3), 0.2
# The optimizer stops at this gradient norm, in units of the prior standard deviation.
GRADIENT_TOLERANCE = 0.3


class LogitData(NamedTuple):
    """The held-out values of one variable, as data for a conditional logit model."""

    #: What each weight multiplies, of shape (weights, states, samples).
    features: Floats
    #: The log-frequencies, of shape (states, samples).
    offsets: Floats
    labels: Integers
    sample_weights: Floats

    def predict_log_proba(self, weights: Floats) -> Floats:
        """Return the pooled log-probabilities, of shape (states, samples)."""
        logits = self.offsets + np.tensordot(weights, self.features, 1)
        return log_softmax(logits, axis=0)

    def compute_log_likelihood(self, weights: Floats) -> float:
        """Return the weighted log-likelihood of `labels`."""
        log_proba, samples = self.predict_log_proba(weights), range(len(self.labels))
        return float(log_proba[self.labels, samples] @ self.sample_weights)

    def compute_derivatives(self, weights: Floats) -> tuple[float, Floats, Floats]:
        """Return the negative log-likelihood, its gradient and its Hessian."""
        log_proba = self.predict_log_proba(weights)
        p, samples = np.exp(log_proba), np.arange(len(self.labels))
        centered = self.features - np.einsum("wsn,sn->wn", self.features, p)[:, None]
        scaled = (centered * np.sqrt(p * self.sample_weights)).reshape(len(weights), -1)
        return (
            -float(log_proba[self.labels, samples] @ self.sample_weights),
            -centered[:, self.labels, samples] @ self.sample_weights,
            scaled @ scaled.T,
        )


class LaplaceFit(NamedTuple):
    """A posterior mode, and Laplace's approximation of the log marginal likelihood."""

    weights: Floats
    log_marginal: float


def fit_ensemble_weights(datasets: Sequence[LogitData], dag_is_given: bool) -> Floats:
    """Return each variable's weights, or `NETWORK_ONLY_WEIGHTS` if more probable."""
    baseline, n_variables = NETWORK_ONLY_WEIGHTS.ravel(), len(datasets)
    common = _fit_laplace(datasets, baseline, COMMON_STD)
    at_common = sum(data.compute_log_likelihood(common.weights) for data in datasets)
    best = LaplaceFit(np.tile(common.weights, (n_variables, 1)), at_common)
    for std in VARIABLE_STDS:
        fits = [_fit_laplace([data], common.weights, std) for data in datasets]
        if (total := sum(fit.log_marginal for fit in fits)) > best.log_marginal:
            best = LaplaceFit(np.array([fit.weights for fit in fits]), total)
    # The first two terms are the Occam factor of the common weights.
    log_marginal = common.log_marginal - at_common + best.log_marginal
    at_baseline = sum(data.compute_log_likelihood(baseline) for data in datasets)
    if _prefers_ensemble(log_marginal - at_baseline, dag_is_given):
        return best.weights
    return np.tile(baseline, (n_variables, 1))


def fit_target_weights(data: LogitData, dag_is_given: bool) -> Floats | None:
    """Return the target's weights, or None if the teacher alone is more probable."""
    fit = _fit_laplace([data], TARGET_PRIOR_WEIGHTS.ravel(), max(VARIABLE_STDS))
    at_baseline = data.compute_log_likelihood(np.append(NETWORK_ONLY_WEIGHTS, [0, 0]))
    if _prefers_ensemble(fit.log_marginal - at_baseline, dag_is_given):
        return fit.weights.reshape(TARGET_PRIOR_WEIGHTS.shape)
    return None


def fit_regression_weights(x: Floats, y: Floats, sample_weights: Floats) -> Floats:
    """Regress `y` on `x`, of shape (experts, samples), shrinking to equal weights.

    A sample is ignored if `y` is NaN, as for a value of which only the bin is known.
    """
    if len(y) and np.isnan(y).all():  # the experts had no value to train on either
        return np.zeros(len(x))
    y, sample_weights = np.nan_to_num(y), sample_weights * ~np.isnan(y)
    prior_mean = np.full(len(x), 1 / (1 + len(x)))
    residuals = y - prior_mean @ x
    variance = (1 + sample_weights @ residuals**2) / (1 + sample_weights.sum())
    gram = (x * sample_weights) @ x.T + np.eye(len(x)) * variance / REGRESSION_STD**2
    return prior_mean + np.linalg.solve(gram, x @ (sample_weights * residuals))


def _prefers_ensemble(log_bayes_factor: float, dag_is_given: bool) -> bool:
    return log_bayes_factor >= (PRIOR_LOG_ODDS if dag_is_given else -PRIOR_LOG_ODDS)


def _fit_laplace(datasets: Sequence[LogitData], mean: Floats, std: float) -> LaplaceFit:
    """Fit one weight vector to all `datasets`, under the prior N(`mean`, `std`²)."""

    # One pass over the data serves the optimizer's calls for all three results.
    @lru_cache(1)
    def compute_objective(*standardized: float) -> tuple[float, Any, Any]:
        z = np.array(standardized)
        terms = (data.compute_derivatives(mean + std * z) for data in datasets)
        loss, gradient, hessian = map(sum, zip(*terms, strict=True))
        return loss + z @ z / 2, std * gradient + z, std**2 * hessian + np.eye(len(z))

    result = minimize(
        lambda z: compute_objective(*z)[:2],
        np.zeros(len(mean)),
        method="dogleg",
        jac=True,
        hess=lambda z: compute_objective(*z)[2],
        options={"gtol": GRADIENT_TOLERANCE, "initial_trust_radius": len(mean)},
    )
    log_marginal = -result.fun - np.linalg.slogdet(result.hess)[1] / 2
    return LaplaceFit(mean + std * result.x, log_marginal)
