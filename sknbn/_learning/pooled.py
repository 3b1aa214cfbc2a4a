"""CPTs under the pooled prior, which shrinks each row towards a log-linear model.

For a variable with K states, the CPT row of the parent configuration ``x`` is::

    row(x)  ~ Dirichlet(concentration * mean(x) + uniform_count / K)
    mean(x) ∝ intercept * effect[1, x[1]] * ... * effect[P, x[P]]

    effect[j, s] ~ Dirichlet(shrinkage, ..., shrinkage)
    intercept    ~ Dirichlet(1, ..., 1)

The intercept and each effect are vectors over the K states. For each point of a grid
of hyperparameters (shrinkage, concentration, uniform_count):

1. The rows are integrated out, which leaves a Dirichlet-multinomial likelihood.
2. EM finds the effects at the posterior mode of their logits. The E-step computes the
   effective counts of MacKay and Peto (1995), and the M-step is one update of iterative
   proportional fitting (IPF) to their margins, for all parents at once (generalized
   iterative scaling; Darroch and Ratcliff, 1972).
3. Laplace's approximation integrates the effects out, giving a marginal likelihood.

The CPT is the posterior mean, averaged over the grid. The prior over the grid is shared
by the CPTs of a network, and estimated from them (empirical Bayes).
"""

from collections.abc import Collection, Sequence

import numpy as np
from scipy import sparse
from scipy.special import betaln, digamma, softmax

from .._model.evidence import make_batch_slices
from .._model.types import Floats
from .proportional_fitting import LIKELIHOOD_TEMPERING, fit_ipf_table
from .sparse_counts import BATCH_CELLS

#: Rows of (shrinkage, concentration, uniform_count). A concentration of 0 is plain
#: Dirichlet smoothing.
HYPERPARAMETER_GRID = np.array(
    [
        (shrinkage, *row_prior)
        for row_prior in [
            (0.3, 0.01), (3, 0.01), (10, 0.01), (10, 1), (30, 1), (100, 3), (300, 0.01)
        ]
        for shrinkage in (0.3, 0.7, 5)
    ]
    + [(1, 0, uniform_count) for uniform_count in (0.03, 1, 3, 10)]
)  # fmt: skip
# The weight of a uniform distribution in the prior over the grid, as a number of CPTs.
GRID_PRIOR_COUNT = 5
# The number of iterations of EM, and of the update of the grid weights. A convergence
# test would make the CPTs discontinuous in the counts.
N_ITERATIONS = 10
# As a multiple of the plain IPF update. Beyond 2, even one parent would diverge.
MAX_STEP_SIZE = 2
# A CPT with more effect parameters is too slow to fit at every grid point.
MAX_EFFECT_PARAMETERS = 2**13


def fit_pooled_tables(
    counts: Sequence[Floats],
    parent_sizes: Sequence[Sequence[int]],
    low_weight: Collection[int] = (),
) -> list[Floats]:
    """Estimate every CPT of a network under the pooled prior.

    Parameters
    ----------
    counts : sequence of arrays of shape (parent configurations, states)
        Non-negative, possibly fractional. The first parent varies slowest.
    parent_sizes : sequence of sequences of int
        The number of states of each parent of each variable.
    low_weight : collection of int, optional
        Indices of CPTs for which speed matters more than accuracy. Like very large
        CPTs, they are fitted separately by `fit_ipf_table`.

    Returns
    -------
    list of arrays
        Strictly positive, shaped like `counts`, with rows that sum to 1.

    Examples
    --------
    Either parent raises the odds, so the unobserved configuration of both does too:

    >>> counts = np.array([[90.0, 10.0], [50.0, 50.0], [50.0, 50.0], [0.0, 0.0]])
    >>> (table,) = fit_pooled_tables([counts], [[2, 2]])
    >>> table[:, 1].round(1)
    array([0.1, 0.5, 0.5, 0.7])
    """
    tables, models = [np.ones(cpt_counts.shape) for cpt_counts in counts], {}
    for i, (cpt_counts, sizes) in enumerate(zip(counts, parent_sizes, strict=True)):
        n_states, sizes = cpt_counts.shape[1], [size for size in sizes if size > 1]
        if i in low_weight or n_states * sum(sizes) > MAX_EFFECT_PARAMETERS:
            tables[i] = fit_ipf_table(cpt_counts, sizes)
        elif n_states > 1:
            models[i] = _PooledModel(cpt_counts, sizes)
    if models:
        log_marginals = np.array([model.log_marginals for model in models.values()])
        grid_weights = _compute_grid_weights(log_marginals)
        for (i, model), weights in zip(models.items(), grid_weights, strict=True):
            tables[i] = model.compute_posterior_mean(weights)
    return tables


def _compute_grid_weights(log_marginals: Floats) -> Floats:
    """Return each CPT's posterior over the grid, shaped (CPTs, grid points).

    The CPTs of a network tend to be alike (all noisy, or all nearly deterministic), so
    the prior of each is the sum of the others' posteriors, iterated to a fixed point.
    """
    weights = likelihoods = softmax(LIKELIHOOD_TEMPERING * log_marginals, axis=1)
    for _ in range(N_ITERATIONS):
        prior = weights.sum(0) - weights + GRID_PRIOR_COUNT / len(HYPERPARAMETER_GRID)
        weights = _normalize_axis_1(likelihoods * prior)
    return weights


class _PooledModel:
    """The model of one CPT, fitted at every grid point.

    The design matrix has a column for the intercept and for each state of each parent.
    It has a row for each observed parent configuration, and then a pseudo-row for each
    column: an effect's Dirichlet prior is the likelihood of pseudocounts in a row whose
    mean is that effect. Arrays are shaped (rows or columns, child states, grid points).
    """

    def __init__(self, counts: Floats, parent_sizes: Sequence[int]) -> None:
        # The intercept is the effect of a first parent that has one state.
        self._counts, self._sizes = counts, [1, *parent_sizes]
        self._starts = np.cumsum(self._sizes) - self._sizes
        observed = np.flatnonzero(counts.any(1))
        self._observed_counts, n_columns = counts[observed], sum(self._sizes)
        states = np.column_stack(np.unravel_index(observed, self._sizes))
        columns = np.append(states + self._starts, np.arange(n_columns))
        # A configuration's row has an entry for each parent, and a pseudo-row has one.
        row_starts = np.r_[
            : states.size : len(self._sizes), states.size : columns.size + 1
        ]
        self._design = sparse.csr_array((np.ones(len(columns)), columns, row_starts))
        self._transposed = self._design.T

        batches = _split_grid(self._design.shape[0] * counts.shape[1])
        fits = [self._fit_effects(HYPERPARAMETER_GRID[batch]) for batch in batches]
        #: The intercept and the effects, one for each column of the design matrix.
        self.effects = np.dstack([effects for effects, _ in fits])
        #: For each grid point, up to a constant.
        self.log_marginals = np.hstack([log_marginals for _, log_marginals in fits])

    def compute_posterior_mean(self, grid_weights: Floats) -> Floats:
        """Return the CPT, averaged over the grid with `grid_weights`."""
        counts, table = self._counts, np.zeros(self._counts.shape)
        totals = counts.sum(1, keepdims=True)
        for batch in _split_grid(counts.size):
            if grid_weights[batch].sum() < 1e-12:
                continue
            _, concentration, uniform_count = HYPERPARAMETER_GRID[batch].T
            # The unnormalized mean of every configuration, as an outer product.
            means, *effects = np.split(self.effects[..., batch], self._starts[1:])
            for effect in reversed(effects):
                means = (effect[:, None] * means).reshape(-1, *means.shape[1:])
            scales = grid_weights[batch] / (totals + concentration + uniform_count)
            table += counts * scales.sum(1, keepdims=True)
            table += scales @ uniform_count[:, None] / counts.shape[1]
            table += np.einsum(
                "rkg,rg->rk", means, scales * concentration / means.sum(1)
            )
        return _normalize_axis_1(table)

    def _fit_effects(self, grid: Floats) -> tuple[Floats, Floats]:
        """Return the effects and the log marginal likelihoods at the `grid` points."""
        shrinkage, concentration, uniform_count = grid.T
        n_observed, n_states = self._observed_counts.shape
        nonzero = np.nonzero(self._observed_counts)
        counts = self._observed_counts[nonzero][:, None]

        means = np.full((self._design.shape[0], n_states, len(grid)), 1 / n_states)
        effective_counts = np.zeros(means.shape)
        effective_counts[n_observed], effective_counts[n_observed + 1 :] = 1, shrinkage
        for _ in range(N_ITERATIONS):
            # E-step: the expected number of a cell's observations that were drawn from
            # `means`, in the Pólya urn that is equivalent to the row's Dirichlet prior.
            pooled = concentration * means[nonzero]
            effective_counts[nonzero] = pooled * _compute_first_derivative(
                pooled + uniform_count / n_states, counts
            )
            means = self._scale_to_margins(means, effective_counts)

        pooled = concentration * means[nonzero]
        alpha = pooled + uniform_count / n_states
        row_totals = self._observed_counts.sum(1, keepdims=True)
        log_likelihoods = compute_log_rising_factorial(alpha, counts).sum(0)
        log_likelihoods -= compute_log_rising_factorial(
            concentration + uniform_count, row_totals
        ).sum(0)
        variances = np.zeros(means.shape)
        variances[nonzero] = effective_counts[
            nonzero
        ] + pooled**2 * _compute_second_derivative(alpha, counts)
        log_occam = self._compute_log_occam_factors(means, effective_counts, variances)
        return means[n_observed:], log_likelihoods + log_occam

    def _scale_to_margins(self, means: Floats, counts: Floats) -> Floats:
        """M-step: move `means` towards the margins of `counts` by one IPF update."""
        totals = counts.sum(1, keepdims=True)
        observed_margins = _contract_first_axis(self._transposed, counts)
        # The intercept goes first, since every parent would also correct its error.
        rows = slice(len(self._observed_counts) + 1)
        ratios = observed_margins[0] / (totals[rows] * means[rows]).sum(0)
        means[rows] = _normalize_axis_1(means[rows] * ratios)

        # All effects are scaled at once, so that the parents' order is irrelevant.
        fitted_counts = totals * means
        fitted_margins = _contract_first_axis(self._transposed, fitted_counts)
        log_ratios = np.log(observed_margins / fitted_margins)
        logit_changes = _contract_first_axis(self._design, log_ratios)
        logit_changes -= (means * logit_changes).sum(1, keepdims=True)
        # Correlated parents would overshoot, so the step size is Newton's. Its lower
        # bound is the step of generalized iterative scaling, which never overshoots.
        slope = ((observed_margins - fitted_margins) * log_ratios).sum((0, 1))
        curvature = (fitted_counts * logit_changes**2).sum((0, 1)) + 1e-100
        step_size = np.clip(slope / curvature, 1 / len(self._sizes), MAX_STEP_SIZE)
        return _normalize_axis_1(means * np.exp(step_size * logit_changes))

    def _compute_log_occam_factors(
        self, means: Floats, counts: Floats, variances: Floats
    ) -> Floats:
        """Return log(marginal likelihood / likelihood), by Laplace's approximation.

        `counts` and `variances` are the posterior moments of the effective counts.
        """
        n_observed, n_states = self._observed_counts.shape
        # Louis (1982): the observed information is that of the expected counts minus
        # the variance of the score. Here it is summed over states, as a sample size.
        unit_information = means * (1 - means) + 1e-12
        trace, totals = (
            unit_information.sum(1, keepdims=True),
            counts.sum(1, keepdims=True),
        )
        score_variance = (variances * (2 - 2 * means - trace)).sum(1, keepdims=True)
        # The lower bound is needed because the likelihood is not concave everywhere.
        information = unit_information * np.maximum(
            totals - score_variance / trace, totals / 10
        )

        # Density and information are relative to the prior's at its mode, so that an
        # effect without data contributes 0.
        effects, pseudocounts = means[n_observed:], counts[n_observed:]
        log_prior = (pseudocounts * np.log(n_states * effects)).sum((0, 1))
        at_mode = pseudocounts * (1 - 1 / n_states)
        prior_precisions = information[n_observed:] / at_mode
        information[n_observed:] = 0
        data_precisions = _contract_first_axis(self._transposed, information) / at_mode
        log_determinants = _compute_log_determinants(
            np.split(data_precisions, self._starts[1:]),
            np.split(prior_precisions, self._starts[1:]),
        )
        # Each child state has its own determinant, but only K - 1 logits are free.
        return log_prior - (n_states - 1) / 2 * log_determinants.mean(0)


def _contract_first_axis(matrix: sparse.sparray, values: Floats) -> Floats:
    """Return ``matrix @ values``, contracting the first of the axes of `values`."""
    product = matrix @ values.reshape(len(values), -1)
    return np.reshape(product, (-1, *values.shape[1:]))


def _compute_log_determinants(
    data_precisions: Sequence[Floats], prior_precisions: Sequence[Floats]
) -> Floats:
    """Return the log determinant of the effects' Hessian, for each child state.

    The arguments are the diagonals of the likelihood's and the prior's Hessians: the
    intercept's, then each parent's. The result is exact if the parents are independent
    in the data, because their effects are then coupled only through the intercept.
    """
    intercept_prior = prior_precisions[0][0]
    intercept_precision = data_precisions[0][0] + intercept_prior
    log_determinants = np.zeros_like(intercept_prior)
    for data, prior in zip(data_precisions[1:], prior_precisions[1:], strict=True):
        data = data + 1e-100  # avoids 0 / 0 where there are no counts
        # The factor by which this parent's effects inflate the intercept's variance.
        inflation = data.sum(0) / (data * prior / (data + prior)).sum(0)
        log_determinants += np.log(data + prior).sum(0) - np.log(inflation)
        intercept_precision += intercept_prior * (inflation - 1)
    return log_determinants + np.log(intercept_precision)


def compute_log_rising_factorial(alpha: Floats, count: Floats) -> Floats:
    """Return log(alpha (alpha + 1) ... (alpha + count - 1)), up to a term in `count`.

    A count below 1 is read as the probability of one observation, and gives
    ``count * log(alpha)``. The gamma function would give a tiny expected count the
    influence of a whole observation when `alpha` is small.
    """
    # Unlike a difference of log-gammas, `betaln` stays precise for huge counts.
    clipped_count = np.maximum(count, 1)
    remainder: Floats = -betaln(alpha + 1, clipped_count) - np.log(
        alpha + clipped_count
    )
    return np.minimum(count, 1) * np.log(alpha) + remainder


def _compute_first_derivative(alpha: Floats, count: Floats) -> Floats:
    """Return the first derivative of `compute_log_rising_factorial` in `alpha`."""
    remainder: Floats = digamma(alpha + np.maximum(count, 1)) - digamma(alpha + 1)
    return np.minimum(count, 1) / alpha + remainder


def _compute_second_derivative(alpha: Floats, count: Floats) -> Floats:
    """Return the second derivative of `compute_log_rising_factorial` in `alpha`."""
    # trigamma(x) is within 2% of 1 / x^2 + 1 / (x + 1/2), and far slower.
    high, low = alpha + np.maximum(count, 1), alpha + 1
    remainder = high**-2 + 1 / (high + 0.5) - low**-2 - 1 / (low + 0.5)
    return remainder - np.minimum(count, 1) / alpha**2


def _split_grid(n_cells: int) -> list[slice]:
    """Return batches of grid points, given the number of array cells for each."""
    return make_batch_slices(len(HYPERPARAMETER_GRID), BATCH_CELLS // (n_cells + 1))


def _normalize_axis_1(values: Floats) -> Floats:
    """Unlike `normalize_rows`, skip the test for zero totals, which cannot occur."""
    return values / values.sum(1, keepdims=True)
