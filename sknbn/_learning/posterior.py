"""Samplers for the posterior of one CPT, from which credible intervals are computed.

With missing values, each draw is conditioned on one imputation. That is passed as count
deviations: the imputation's counts minus the expected counts. Deviations and draws are
shaped (draws, parent configurations, states).
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from .._model.configurations import enumerate_states
from .._model.types import Floats
from .proportional_fitting import estimate_concentrations
from .smooth import make_contrasts

# An ordinal parent has a linear contrast and two nonlinear ones.
N_CONTRASTS = 3
# If the effects' covariance needs more array cells, CPT rows are sampled independently.
MAX_DESIGN_CELLS = 2**24
# A smaller sampled probability could underflow, and make valid evidence impossible.
MIN_LOG_PROBABILITY = -90


def sample_dirichlet(counts: Floats, rng: np.random.Generator) -> Floats:
    """Sample Dirichlet(`counts`) along the last axis; a count of 0 gives 0."""
    # Gamma(a) is Gamma(a + 1) U^(1/a), whose logarithm does not underflow for small a.
    with np.errstate(divide="ignore", over="ignore"):
        log_weights = -rng.standard_exponential(counts.shape) / counts
    log_weights += np.log(rng.standard_gamma(counts + 1))
    log_weights -= log_weights.max(-1, keepdims=True)
    weights = np.exp(log_weights.clip(MIN_LOG_PROBABILITY)) * (counts > 0)
    return weights / weights.sum(-1, keepdims=True)


@dataclass(frozen=True)
class DirichletPosterior:
    """Independent Dirichlet rows, given the counts and the prior's pseudocounts.

    A row without pseudocounts gets 1 / K for each of its K states (Perks, 1947).
    Otherwise a state that is unobserved in the row would be impossible in every draw.
    """

    counts: Floats
    prior: Floats | float

    def sample_parameters(self, deviations: Floats, rng: np.random.Generator) -> Floats:
        """Sample one CPT for each array of count deviations."""
        prior = np.broadcast_to(self.prior, self.counts.shape)
        prior = np.where(prior.any(1, keepdims=True), prior, 1 / prior.shape[1])
        return sample_dirichlet(prior + (self.counts + deviations).clip(0), rng)


class PooledPosterior:
    """CPT rows that are correlated through the uncertain effects of the parents.

    Nothing is refitted. Around the fitted `table`, a row with total count n is::

        row(x)  ~ Dirichlet(n(x) table(x) + concentration(x) mean(x))
        mean(x) ∝ table(x) exp(intercept + effect[1, x[1]] + ... + effect[P, x[P]])

    The effects have standard normal priors, and their covariance is that of Laplace's
    approximation at 0. If rows were sampled independently, a query that averages over
    many of them would get far too narrow an interval.

    Parameters
    ----------
    counts : array of shape (parent configurations, states)
        The counts that `table` was fitted to; expected counts if values are missing.
    complete_case_counts : array of shape (parent configurations, states)
        The counts of the records that observe the whole family.
    table : array of shape (parent configurations, states)
        The fitted CPT.
    parent_sizes : sequence of int
        The number of states of each parent.
    ordered : sequence of bool
        Whether each parent is ordinal.
    """

    def __init__(
        self,
        counts: Floats,
        complete_case_counts: Floats,
        table: Floats,
        parent_sizes: Sequence[int],
        ordered: Sequence[bool],
    ) -> None:
        self._table, self._totals = table, counts.sum(1, keepdims=True)
        n_effects = 1 + sum(
            min(size - 1, N_CONTRASTS) if is_ordinal else size
            for size, is_ordinal in zip(parent_sizes, ordered, strict=True)
        )
        if n_effects * (n_effects * table.shape[1] + table.size) > MAX_DESIGN_CELLS:
            self._concentrations, design = np.ones_like(self._totals), table[:, :0]
        else:
            # Expected counts understate how far the rows deviate from their means.
            self._concentrations = estimate_concentrations(
                complete_case_counts, parent_sizes
            )
            design = _make_design_matrix(self._totals, parent_sizes, ordered)
        #: The inverse of each row's Dirichlet-multinomial overdispersion: the fraction
        #: of its count that is informative about the effects.
        self._row_weights = np.minimum(
            (self._concentrations + 1) / (self._concentrations + self._totals), 1
        )
        information = (self._row_weights * self._totals * table).T[:, None]
        precisions = information * design.T @ design + np.eye(design.shape[1])
        #: Maps standard normals to logits; shaped (states, effects, configurations).
        self._loadings = np.linalg.inv(np.linalg.cholesky(precisions)) @ design.T

    def sample_parameters(self, deviations: Floats, rng: np.random.Generator) -> Floats:
        """Sample one CPT for each array of count deviations."""
        table, loadings = self._table, self._loadings
        n_states, n_effects, _ = loadings.shape
        normals = rng.standard_normal((n_states, len(deviations), n_effects))
        # Subtracting half the variance keeps the log-normal mean of a rare state.
        logits = normals @ loadings - np.square(loadings).sum(1, keepdims=True) / 2
        # The effects take one Newton step towards the deviations. It is damped, so that
        # a rare state's probability grows linearly in its count, not exponentially.
        residuals = deviations - deviations.sum(2, keepdims=True) * table
        steps = (
            (self._row_weights * residuals).transpose(2, 0, 1) @ loadings.mT @ loadings
        )
        logits += np.sign(steps) * np.log1p(np.abs(steps))
        pseudocounts = table * np.exp(logits - logits.max(0)).transpose(1, 2, 0)
        pseudocounts *= self._concentrations / pseudocounts.sum(2, keepdims=True)
        counts = (self._totals * table + deviations).clip(0)
        return sample_dirichlet(counts + pseudocounts, rng)


def _make_design_matrix(
    totals: Floats, parent_sizes: Sequence[int], ordered: Sequence[bool]
) -> Floats:
    """Encode the parent configurations: an intercept, then one-hot or contrasts."""
    columns = [np.ones((math.prod(parent_sizes), 1))]
    for states, size, is_ordinal in zip(
        enumerate_states(parent_sizes), parent_sizes, ordered, strict=True
    ):
        if is_ordinal:
            margin = np.bincount(states, totals[:, 0]) + 0.5
            contrasts = make_contrasts(margin / margin.sum(), True)
            columns.append(contrasts[states, :N_CONTRASTS])
        else:
            columns.append(np.eye(size)[states])
    return np.hstack(columns)


TablePosterior = DirichletPosterior | PooledPosterior
