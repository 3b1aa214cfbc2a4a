"""An ordinal log-linear CPT, whose logits change smoothly between adjacent states.

The CPT row of the parent configuration ``x`` is modelled as::

    row(x)     ~ Dirichlet(concentration * mean(x) + marginal_count * marginal)
    mean(x)[k] ∝ marginal[k] * exp(sum of coefficient[j, a, b] f[j, a](x[j]) g[b](k))

where ``marginal`` is the child's marginal distribution, and ``f[j]`` and ``g`` are the
contrasts of parent j and of the child. An ordinal variable's contrasts have increasing
degree (linear, quadratic, then cosines), and the prior variance of a coefficient falls
with the degree. The lowest term is the linear-by-linear association, which approximates
a binned bivariate normal distribution.

Newton's method fits the coefficients, and Laplace's approximation integrates them out,
with prior variances learned as in MacKay (1992). The rows are integrated out exactly,
over a grid of concentrations and marginal counts.
"""

import math
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np
from scipy.special import gammaln, log_softmax, logsumexp, softmax

from .._model.binning import compute_normal_scores
from .._model.types import Floats, Integers
from .pooled import compute_log_rising_factorial

# The highest degree of a contrast, and of a product of a parent's and the child's.
MAX_DEGREE, MAX_DEGREE_PRODUCT = 15, 8
# Initial prior variances: of the intercept, of a linear term, and of a quadratic term.
INTERCEPT_VARIANCE, LINEAR_VARIANCE, NONLINEAR_VARIANCE = 4.0, 0.06, 0.02
CONCENTRATIONS, MARGINAL_COUNTS = np.reshape(
    np.meshgrid(np.geomspace(1, 3000, 8), [0.01, 0.3]), (2, -1)
)
MAX_STEPS, MAX_HALVINGS = 25, 20
# Convergence tolerances: on the Newton decrement, and on the change in a log variance.
TOLERANCE, VARIANCE_TOLERANCE = 0.01, 0.1


class _Terms(NamedTuple):
    """For each coefficient: the columns of its two contrasts, and its prior."""

    parent: Integers
    child: Integers
    #: A coefficient's prior variance is its group's variance times its `scale`.
    group: Integers
    scale: Floats
    #: For each group, the initial variance, which is also its hyperprior's mode.
    initial_variances: Floats


def fit_loglinear_table(
    counts: Floats, is_ordinal: Sequence[bool]
) -> tuple[Floats, float]:
    """Return the posterior mean and the log marginal likelihood.

    The counts and the table have an axis for each parent, and then the child's.
    """
    axes = range(counts.ndim)
    margins = [counts.sum(tuple(a for a in axes if a != j)) + 0.5 for j in axes]
    margins = [margin / margin.sum() for margin in margins]
    *parents, child = map(make_contrasts, margins, is_ordinal)
    terms = _make_terms([*map(_get_degrees, counts.shape, is_ordinal)])

    observed, offset = np.nonzero(counts.any(-1)), np.log(margins[-1])
    blocks = (
        contrasts[states] for contrasts, states in zip(parents, observed, strict=True)
    )
    design = np.hstack([np.ones((len(observed[0]), 1)), *blocks])
    coefficients, log_occam = _fit_coefficients(
        counts[observed], design, child, offset, terms
    )
    starts = np.cumsum([1, *(contrasts.shape[1] for contrasts in parents)])[:-1]
    intercept, *slopes = np.split(coefficients @ child.T, starts)
    logits = reduce(
        lambda total, effect: total[..., None, :] + effect,
        map(np.matmul, parents, slopes),
        offset + intercept[0],
    )
    table, log_marginal = _shrink_rows(counts, softmax(logits, axis=-1), margins[-1])
    return table, log_marginal + log_occam


def count_coefficients(shape: Sequence[int], is_ordinal: Sequence[bool]) -> int:
    """Return the number of coefficients in the model of a CPT with this `shape`."""
    return len(_make_terms([*map(_get_degrees, shape, is_ordinal)]).group)


def make_contrasts(probabilities: Floats, is_ordinal: bool) -> Floats:
    """Return columns with mean 0 under `probabilities`; if ordinal, linear first."""
    size = len(probabilities)
    if not is_ordinal:
        basis = np.linalg.qr(np.eye(size) - 1 / size)[0][:, :-1] * math.sqrt(2)
        return basis - probabilities @ basis
    degrees, root = (
        np.append(0, _get_degrees(size, is_ordinal)),
        np.sqrt(probabilities)[:, None],
    )
    cosines = np.cos(np.pi * np.outer((np.arange(size) + 0.5) / size, degrees))
    cosines[:, :3] = compute_normal_scores(probabilities)[:, None] ** degrees[:3]
    return np.linalg.qr(root * cosines)[0][:, 1:] / root


def _get_degrees(size: int, is_ordinal: bool) -> Integers:
    return np.arange(1, size)[:MAX_DEGREE] if is_ordinal else np.ones(size - 1, int)


def _make_terms(degrees: Sequence[Integers]) -> _Terms:
    """Pair contrasts. Each parent has one linear group and one nonlinear group."""
    *parents, child = degrees
    variables = np.arange(len(degrees)).repeat([1, *map(len, parents)])
    products = np.outer(np.concatenate([[1], *parents]), child)
    # The child's quadratic term counts as linear: it must offset a steep linear effect.
    products[0] = np.maximum(child - 1, 1)
    a, b = np.nonzero((products <= MAX_DEGREE_PRODUCT) | (variables == 0)[:, None])
    is_nonlinear = products[a, b] > 1
    initial_variances = np.array(
        [
            INTERCEPT_VARIANCE,
            NONLINEAR_VARIANCE,
            *[LINEAR_VARIANCE, NONLINEAR_VARIANCE] * len(parents),
        ]
    )
    scale = np.where(is_nonlinear, 2 / products[a, b], 1) ** 2
    return _Terms(a, b, 2 * variables[a] + is_nonlinear, scale, initial_variances)


def _fit_coefficients(
    counts: Floats, design: Floats, child: Floats, offset: Floats, terms: _Terms
) -> tuple[Floats, float]:
    """Return the MAP coefficients, by Newton's method, and their log Occam factor."""
    a, b, group, scale, initial_variances = terms
    totals, matrix = counts.sum(1), np.zeros((design.shape[1], child.shape[1]))

    def compute_log_means(coefficients: Floats) -> Floats:
        matrix[a, b] = coefficients
        return log_softmax(offset + design @ (matrix @ child.T), axis=1)

    coefficients, variances = np.zeros(len(a)), initial_variances
    log_means = compute_log_means(coefficients)
    for _ in range(MAX_STEPS):
        precisions, means = 1 / (variances[group] * scale), np.exp(log_means)
        residuals = counts - totals[:, None] * means
        gradient = (design.T @ residuals @ child)[a, b] - precisions * coefficients
        hessian = _compute_information(totals, means, design, child, terms)
        hessian += np.diag(precisions)
        covariance = np.linalg.inv(hessian)
        step = covariance @ gradient
        objective = np.vdot(counts, log_means) - precisions @ coefficients**2 / 2
        for _ in range(MAX_HALVINGS):
            log_means = compute_log_means(candidate := coefficients + step)
            if np.vdot(counts, log_means) - precisions @ candidate**2 / 2 >= objective:
                break
            step /= 2
        # MacKay's update, with one pseudo-coefficient of the initial variance.
        coefficients, previous_variances = candidate, variances
        effective_sizes = np.bincount(
            group, 1 - precisions * covariance.diagonal(), len(previous_variances)
        )
        squares = np.bincount(group, coefficients**2 / scale, len(previous_variances))
        variances = (squares + initial_variances) / (effective_sizes + 1)
        converged = (
            np.abs(np.log(variances / previous_variances)).max() < VARIANCE_TOLERANCE
        )
        if converged and gradient @ step < TOLERANCE:
            break
    log_hyperprior = (
        np.log(initial_variances / previous_variances)
        - initial_variances / previous_variances
        + 1
    ).sum()
    log_volume = np.log(precisions).sum() - np.linalg.slogdet(hessian)[1]
    return matrix, (log_hyperprior + log_volume - precisions @ coefficients**2) / 2


def _compute_information(
    totals: Floats, means: Floats, design: Floats, child: Floats, terms: _Terms
) -> Floats:
    """Return the Fisher information of the coefficients."""
    a, b = terms.parent, terms.child
    centres = design[:, a] * (means @ child)[:, b] * np.sqrt(totals)[:, None]
    information, pairs = -centres.T @ centres, np.ix_(a, a)
    for expected, contrasts in zip(means.T * totals, child[:, b], strict=True):
        information += ((design.T * expected) @ design)[pairs] * np.outer(
            contrasts, contrasts
        )
    return information


def _shrink_rows(
    counts: Floats, means: Floats, probabilities: Floats
) -> tuple[Floats, float]:
    """Return the rows' posterior means, and the log marginal likelihood."""
    cells, totals = np.nonzero(counts), counts.sum(-1, keepdims=True)
    cell_counts, row_totals = counts[cells], totals[totals > 0]
    log_likelihoods = [
        compute_log_rising_factorial(
            concentration * means[cells] + marginal_count * probabilities[cells[-1]],
            cell_counts,
        ).sum()
        - compute_log_rising_factorial(concentration + marginal_count, row_totals).sum()
        for concentration, marginal_count in zip(
            CONCENTRATIONS, MARGINAL_COUNTS, strict=True
        )
    ]
    scales = softmax(log_likelihoods) / (totals + CONCENTRATIONS + MARGINAL_COUNTS)
    count_weight, mean_weight, marginal_weight = (
        scales.sum(-1),
        scales @ CONCENTRATIONS,
        scales @ MARGINAL_COUNTS,
    )
    table = counts * count_weight[..., None] + means * mean_weight[..., None]
    count_terms = gammaln(cell_counts.clip(1)).sum() - gammaln(row_totals.clip(1)).sum()
    log_marginal = (
        logsumexp(log_likelihoods) - math.log(len(log_likelihoods)) + count_terms
    )
    return table + probabilities * marginal_weight[..., None], log_marginal
