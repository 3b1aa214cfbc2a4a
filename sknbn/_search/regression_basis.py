"""The basis functions that represent each variable in the regression score."""

from typing import NamedTuple

import numpy as np
from scipy.special import entr, ndtri

from .._learning.initial_imputation import TAIL_FRACTION, clip_outliers
from .._model.types import Floats

# The quantiles at which a smooth function of a parent may change its slope.
KNOT_LEVELS = (0.5, 0.2, 0.8, 0.05, 0.95, 0.35, 0.65)
# The first basis functions after the linear one, which are selected as one block.
N_COARSE_FUNCTIONS = 3
# Values with heavier tails give spurious gains, so only their ranks are a response.
MAX_KURTOSIS = 6
# A function is redundant if the earlier ones explain all but this part of its variance.
COLLINEARITY_TOLERANCE = 1e-8


class Basis(NamedTuple):
    """Centered functions of one variable, each shaped (functions, rows)."""

    #: Its orthonormal features as a parent.
    features: Floats
    #: The block of each feature, ascending. A regression may omit any block but 0.
    blocks: list[int]
    #: Its standardized responses as a child: alternative scales of a number, or
    #: contrasts of each state with the less frequent ones.
    responses: Floats
    #: The entropy of each contrast in nats per row, or None for a continuous variable.
    entropies: Floats | None


def make_continuous_basis(values: Floats, weights: Floats, max_features: int) -> Basis:
    """Return linear and smooth features, and the values and their normal scores."""
    _, inverse = np.unique(values, return_inverse=True)
    frequencies = np.bincount(inverse, weights) / weights.sum()
    levels = (frequencies.cumsum() - frequencies / 2)[inverse]
    if frequencies.max() > 1 - 2 * TAIL_FRACTION:
        # Other functions of a nearly constant variable would single out a few rows.
        features = _orthonormalize_functions(levels[None], weights)
        return Basis(features, [0] * len(features), features, None)
    linear, scores = clip_outliers(values), ndtri(levels)
    knots = np.quantile(linear, KNOT_LEVELS, weights=weights, method="inverted_cdf")
    hinges = np.maximum(linear - knots[:, None], 0)
    functions = np.vstack([linear, scores, scores**2, levels, hinges])[:max_features]
    features = _orthonormalize_functions(functions, weights)
    blocks = [(i > 0) + (i > N_COARSE_FUNCTIONS) for i in range(len(features))]
    responses = _orthonormalize_functions(scores[None], weights)
    if np.average(features[:1] ** 4, 1, weights).sum() < MAX_KURTOSIS:
        responses = np.vstack([features[:1], responses])
    return Basis(features, blocks, responses, None)


def make_discrete_basis(
    codes: Floats, weights: Floats, max_features: int, is_ordinal: bool
) -> Basis:
    """Return Helmert contrasts of the states, after a linear trend if `is_ordinal`."""
    counts = np.bincount(codes.astype(np.intp), weights) / weights.sum()
    states = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
    selected = states[:-1][:max_features]
    contrasts = _orthonormalize_functions(
        (codes == selected[:, None]).astype(float), weights
    )
    tails = counts[states][::-1].cumsum()[::-1]
    entropies = entr(counts[states[:-1]]) + np.diff(entr(tails))
    entropies = entropies[: len(contrasts)]
    if not is_ordinal:
        return Basis(contrasts, [0] * len(contrasts), contrasts, entropies)
    features = _orthonormalize_functions(np.vstack([codes, contrasts]), weights)
    blocks = [int(i > 0) for i in range(len(features))]
    return Basis(features, blocks, contrasts, entropies)


def _orthonormalize_functions(functions: Floats, weights: Floats) -> Floats:
    """Apply Gram-Schmidt to the centered functions, and drop the redundant ones."""
    weights = weights / weights.sum()
    basis, size = np.ones((len(functions) + 1, len(weights))), 1
    for function in functions:
        residual = function - basis[:size] @ (function * weights) @ basis[:size]
        variance = weights @ residual**2
        if variance > COLLINEARITY_TOLERANCE * (weights @ function**2):
            basis[size] = residual / np.sqrt(variance)
            size += 1
    return basis[1:size]
