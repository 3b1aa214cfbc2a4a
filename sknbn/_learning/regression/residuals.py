"""The shape of a continuous child: its point masses, warp and residual mixture."""

import numpy as np

from ..._distributions.density import (
    STANDARD_NORMAL,
    NormalMixture,
    Warp,
    sum_log_terms,
)
from ..._model.types import Floats
from .features import round_down
from .rows import Rows, compute_center_and_scale, compute_residuals
from .solver import MIN_LOG_BAYES_FACTOR

MAX_POINT_MASSES = 8
MIN_POINT_MASS = 0.02
# A point mass has this many times the weight that its neighbors' density implies.
MIN_SPIKE_RATIO = 3
N_NEIGHBORS = 3
# Quantiles of the distance to a bound, which are the candidate widths of the warp.
WIDTH_LEVELS = (0.1, 0.5, 0.9, 1.0)
#: The numbers of mixture components to try. Only a root tries the last.
COMPONENT_COUNTS = (1, 2, 4, 10)
N_EM_STEPS = 40
# The prior of the last mixture component, which explains outliers.
TAIL_STD = 8.0
TAIL_PSEUDOCOUNT = 0.03
# Residuals are clipped to this, which limits an outlier's effect on the mean.
MAX_RESIDUAL = TAIL_STD**2
# Residuals are binned at this resolution on an arcsinh scale before EM.
BIN_WIDTH = 0.02


def estimate_resolution(values: Floats) -> float:
    """Return the typical smallest spacing of the values, or 0 if few of them repeat."""
    distinct = np.unique(values)
    if not 2 < len(distinct) < 0.9 * len(values):
        return 0.0
    return float(np.quantile(np.diff(distinct), 0.1, method="lower"))


def find_point_masses(rows: Rows) -> Floats:
    """Return the values that are far more frequent than the values around them."""
    values, inverse = np.unique(rows.child, return_inverse=True)
    counts = np.bincount(inverse, rows.weights)
    if len(values) < 2:
        return np.empty(0)
    resolution, median_spacing = np.quantile(
        np.diff(values), [0.1, 0.5], method="lower"
    )
    # The weight of one record. Off a grid, many values do not repeat by chance, so
    # their weights are copies or survey weights, and no large one is a point mass.
    is_off_grid = len(values) * MIN_POINT_MASS > 1 and median_spacing > 2 * resolution
    is_count = not is_off_grid and not (rows.weights % 1).any()
    unit = np.quantile(rows.weights, 0 if is_count else 0.9)
    frequent = np.argsort(-counts, kind="stable")[: 2 * MAX_POINT_MASSES]
    frequent = frequent[counts[frequent] >= MIN_POINT_MASS * counts.sum()]
    # A point mass at an extreme value is also a bound, so even a small one matters.
    extremes, spikes = (0, len(values) - 1), []
    for i in dict.fromkeys([*extremes, *frequent]):
        window = np.arange(len(values))[max(i - N_NEIGHBORS, 0) : i + N_NEIGHBORS + 1]
        spacing = np.ptp(values[window]) / (len(window) - 1)
        neighbors = counts[window[window != i]]
        # At an extreme value, a monotone density alone makes the count the largest.
        expected = neighbors.max() if i in extremes else np.median(neighbors)
        expected *= min(resolution / spacing, 1)
        noise = np.sqrt(max(expected, unit) * unit)
        if counts[i] > max(MIN_SPIKE_RATIO * (expected + 2 * noise), 1):
            spikes.append(values[i])
    return np.sort(np.array(spikes[:MAX_POINT_MASSES], float))


def select_warp(
    rows: Rows, matrix: Floats, point_masses: Floats, resolution: float
) -> tuple[Warp, bool]:
    """Return the warp under which a regression on `matrix` has the best likelihood.

    The bounds are 0 for a nonnegative child, and point masses at its extremes. The
    flag says whether the warp fits better than a linear one.
    """
    values, weights = rows.child, rows.weights
    center, scale = compute_center_and_scale(values, weights)
    lower = point_masses[:1][point_masses[:1] < values.min()]
    upper = point_masses[-1:][point_masses[-1:] > values.max()]
    if not len(lower) and values.min() >= 0 and values.max() > 0:
        margin = 0 if values.min() else round_down(values[values > 0].min() / 2)
        lower = np.array([0.0 - margin])

    def evaluate(candidates: list[Floats]) -> tuple[list[Warp], Floats, Floats]:
        """Return the standardized warps, their log-likelihoods and residual SDs."""
        warps = []
        for bounds in candidates:
            warped = Warp(bounds, center, scale).transform(values)[0]
            shift, factor = compute_center_and_scale(warped, weights)
            warps.append(Warp(bounds, center + shift * scale, factor * scale))
        targets, derivatives = zip(*(w.transform(values) for w in warps), strict=True)
        residuals = compute_residuals(matrix, np.array(targets), weights)
        stds = np.sqrt(np.average(residuals**2, 1, weights) + np.finfo(float).eps)
        jacobians = [(weights * derivative).sum() for derivative in derivatives]
        return warps, jacobians - weights.sum() * np.log(stds), stds

    (warp,), (linear_score,), (std,) = evaluate([np.empty((0, 2))])
    min_width, score = max(std * warp.scale, resolution) / 2, linear_score
    max_width = (upper - lower)[0] if len(lower) and len(upper) else np.inf
    for limits, sign, levels in (upper, -1, WIDTH_LEVELS[:1]), (lower, 1, WIDTH_LEVELS):
        for limit in limits:
            distances = np.quantile(abs(values - limit), levels)
            # Rounded up to a multiple of `min_width`, which is no row's value.
            factors = [0.5, *map(round_down, distances / min_width)]
            widths = 2 * min_width * np.array(factors)
            widths = np.minimum(widths, max_width / (1 if sign > 0 else 2))
            warps, scores, _ = evaluate(
                [np.vstack([warp.bounds, (limit, sign * width)]) for width in widths]
            )
            scores[1:] -= MIN_LOG_BAYES_FACTOR
            best = scores.argmax()
            warp, score, max_width = warps[best], scores[best], max_width - widths[best]
    return warp, score > linear_score + MIN_LOG_BAYES_FACTOR


def select_mixture(
    residuals: Floats,
    variances: Floats,
    weights: Floats,
    is_root: bool,
    prefers_normal: bool,
) -> NormalMixture:
    """Return the mixture with the best BIC; `variances` are from rounding.

    Only with `prefers_normal` is `STANDARD_NORMAL`, which has no tail, a candidate.
    """
    bins = _bin_residuals(
        residuals.clip(-MAX_RESIDUAL, MAX_RESIDUAL), variances, weights
    )
    best, best_score = STANDARD_NORMAL, -np.inf
    if prefers_normal:
        best_score = _score_mixture(best, *bins) + MIN_LOG_BAYES_FACTOR
    for n_components in COMPONENT_COUNTS[: None if is_root else -1]:
        # Components at the quantiles, and a wide one for outliers.
        levels = (np.arange(n_components) + 0.5) / n_components
        means = np.interp(levels, bins[2].cumsum() / bins[2].sum(), bins[0])
        stds = np.gradient(means) * 0.7 + BIN_WIDTH if n_components > 1 else np.ones(1)
        counts = np.r_[np.ones(n_components), TAIL_PSEUDOCOUNT]
        mixture = NormalMixture(counts, np.r_[means, 0], np.r_[stds, TAIL_STD])
        mixture = _run_em(mixture, *bins, N_EM_STEPS, None)
        if (score := _score_mixture(mixture, *bins)) > best_score:
            best, best_score = mixture, score
        elif score < best_score - 2 * MIN_LOG_BAYES_FACTOR and n_components > 2:
            break
    return best


def refit_mixture(
    mixture: NormalMixture,
    residuals: Floats,
    variances: Floats,
    weights: Floats,
    prior: NormalMixture | None,
) -> NormalMixture:
    """Run EM from `mixture`, adding the sufficient statistics of `prior`."""
    if prior is None:
        residuals = residuals.clip(-MAX_RESIDUAL, MAX_RESIDUAL)
    bins = _bin_residuals(residuals, variances, weights)
    return _run_em(mixture, *bins, N_EM_STEPS // 4, prior)


def _bin_residuals(
    residuals: Floats, variances: Floats, weights: Floats
) -> tuple[Floats, Floats, Floats]:
    """Return the mean, variance and weight of each nonempty bin."""
    indices = (np.arcsinh(residuals) // BIN_WIDTH).astype(np.intp)
    counts, sums, squares = (
        np.bincount(indices - indices.min(), weights * terms)
        for terms in (1, residuals, residuals**2 + variances)
    )
    counts, sums, squares = counts[counts > 0], sums[counts > 0], squares[counts > 0]
    means = sums / counts
    return means, (squares / counts - means**2).clip(0), counts.astype(float)


def _score_mixture(
    mixture: NormalMixture, residuals: Floats, variances: Floats, weights: Floats
) -> float:
    log_density = sum_log_terms(mixture.compute_log_joint(residuals, variances))
    n_parameters = 3 * max(len(mixture.counts) - 1, 1)
    return weights @ log_density - n_parameters * np.log1p(weights.sum()) / 2


def _run_em(
    mixture: NormalMixture,
    residuals: Floats,
    variances: Floats,
    weights: Floats,
    n_steps: int,
    prior: NormalMixture | None,
) -> NormalMixture:
    moments = weights * [np.ones(len(weights)), residuals, residuals**2 + variances]
    # By default, a pseudocount keeps a component from collapsing onto one row.
    if prior is None:
        is_tail = np.arange(len(mixture.counts))[::-1] == 0
        counts, stds = np.where(is_tail, [[TAIL_PSEUDOCOUNT], [TAIL_STD]], 0.5)
        prior = NormalMixture(counts, np.zeros(len(counts)), stds)
    prior_moments = prior.counts * np.array(
        [np.ones(len(prior.means)), prior.means, prior.means**2 + prior.stds**2]
    )
    for _ in range(n_steps):
        log_joint = mixture.compute_log_joint(residuals, variances)
        joint = np.exp(log_joint - log_joint.max(0))
        counts, sums, squares = moments @ (joint / joint.sum(0)).T + prior_moments
        means = sums / counts
        mixture = NormalMixture(counts, means, np.sqrt(squares / counts - means**2))
    return mixture
