"""A fast first completion of the rows, which needs no graph.

It is chained linear regression with predictive mean matching (van Buuren, 2018, section
3.4): a missing value is copied from a donor row that has a similar prediction. Imputed
values therefore keep a column's states, point masses and resolution.
"""

import numpy as np

from .._model.records import Records
from .._model.types import MISSING, Floats, Mask

N_SWEEPS = 5
# A regression uses this many features, those most correlated with its response.
MAX_PREDICTORS = 32
# The number of donors on each side of a prediction.
N_DONORS = 3
# The fraction of each tail that is ignored when the range of a column is estimated.
TAIL_FRACTION = 0.05
# The minimum residual variance of a standardized response.
MIN_VARIANCE = 1e-6


def get_values(records: Records) -> Floats:
    """Return the numbers or codes, shaped (variables, rows), with NaN where missing."""
    values = np.where(records.codes == MISSING, np.nan, records.codes)
    for v, numbers in records.numbers.items():
        values[v] = numbers
    return values


def clip_outliers(values: Floats) -> Floats:
    """Clip to the values within three times the central range; scale to [-1, 1]."""
    low = np.quantile(values, TAIL_FRACTION, method="higher")
    high = np.quantile(values, 1 - TAIL_FRACTION, method="lower")
    if low < high:
        inliers = values[(values >= 2 * low - high) & (values <= 2 * high - low)]
        values = values.clip(inliers.min(), inliers.max())
    values = values - np.median(values)
    return values / (np.abs(values).max() or 1)


def impute_initial_values(records: Records, rng: np.random.Generator) -> Floats:
    """Return the numbers or codes, shaped (variables, rows), with none missing.

    A variable that is never observed is sampled independently of the others.
    """
    values, weights = get_values(records), records.weights
    is_missing = np.isnan(values)
    incomplete = []
    for v in np.flatnonzero(is_missing.any(1)).tolist():
        mask = is_missing[v]
        if not mask.all():
            incomplete.append(v)
            values[v, mask] = rng.choice(values[v, ~mask], mask.sum())
        elif v in records.numbers:
            values[v] = rng.normal(size=len(mask))
        else:
            values[v] = rng.integers(records.sizes[v], size=len(mask))
    if not incomplete:
        return values
    blocks = [_make_features(records, v, column) for v, column in enumerate(values)]
    variables = np.repeat(np.arange(len(blocks)), [len(block) for block in blocks])
    features = np.concatenate(blocks)
    for v in incomplete * N_SWEEPS:
        mask, is_response = is_missing[v], variables == v
        # A random projection reduces the indicators of a discrete variable to a number.
        direction = rng.normal(size=is_response.sum())
        response = (direction / np.linalg.norm(direction)) @ features[is_response]
        covariances = np.abs(features @ (response * weights * ~mask))
        ranked = np.argsort(-covariances, kind="stable")
        predictors = features[ranked[~is_response[ranked]][:MAX_PREDICTORS]]
        predictions, std = _predict_response(predictors, response, weights * ~mask)
        donors = _sample_donors(predictions, mask, weights, rng)
        values[v, mask] = values[v, donors]
        features[np.ix_(is_response, mask)] = features[np.ix_(is_response, donors)]
        if v in records.numbers and np.ptp(response[~mask]):
            # No donor is similar to a row whose prediction is far outside their range.
            observed = predictions[~mask]
            excess = predictions - predictions.clip(observed.min(), observed.max())
            excess[np.abs(excess) < std] = 0
            slope = _compute_scale(values[v, ~mask], response[~mask])
            values[v] += slope * excess
            features[is_response] += np.sign(direction) * excess
    return values


def _make_features(records: Records, v: int, values: Floats) -> Floats:
    """Return the standardized numbers, or indicators of the most frequent states."""
    if v in records.numbers or v in records.ordered:
        features = clip_outliers(values)[None]
    else:
        counts = np.bincount(values.astype(int), records.weights)
        states = np.argsort(-counts, kind="stable")[:MAX_PREDICTORS]
        features = (values == states[: max(len(counts) - 1, 1), None]).astype(float)
    features -= features.mean(1, keepdims=True)
    return features / (np.sqrt(features.var(1).sum()) or 1)


def _compute_scale(values: Floats, feature: Floats) -> float:
    """Return the slope of `values` in their winsorized `feature`, ignoring outliers."""
    levels, indices = np.unique(feature, return_index=True)
    return float(np.median(np.diff(values[indices]) / np.diff(levels)))


def _predict_response(
    predictors: Floats, response: Floats, weights: Floats
) -> tuple[Floats, float]:
    """Return a ridge regression's predictions, and its residual standard deviation."""
    total = weights.sum()
    predictors = predictors - (predictors @ weights / total)[:, None]
    residuals = response = response - response @ weights / total
    weighted = predictors * weights
    gram, moments = weighted @ predictors.T, weighted @ response
    # The penalty is that of a prior under which the predictors explain unit variance.
    for _ in range(N_SWEEPS):
        variance = max(weights @ residuals**2 / total, MIN_VARIANCE)
        penalty = len(gram) * variance * np.eye(len(gram))
        predictions = np.linalg.solve(gram + penalty, moments) @ predictors
        residuals = response - predictions
    return predictions, float(np.sqrt(variance))


def _sample_donors(
    predictions: Floats, is_missing: Mask, weights: Floats, rng: np.random.Generator
) -> np.ndarray:
    """Return for each missing row an observed one with an equal or near prediction."""
    donors = np.flatnonzero(~is_missing)
    donors = donors[predictions[donors].argsort(kind="stable")]
    cumulative = np.append(0, weights[donors].cumsum())
    first = predictions[donors].searchsorted(predictions[is_missing], "left")
    last = predictions[donors].searchsorted(predictions[is_missing], "right")
    margins = N_DONORS * (last - first < N_DONORS)
    low = cumulative.take(first - margins, mode="clip")
    high = cumulative.take(last + margins, mode="clip")
    indices = cumulative.searchsorted(rng.uniform(low, high), "right") - 1
    return donors.take(indices, mode="clip")
