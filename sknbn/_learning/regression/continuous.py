"""The selection of a location-scale regression's form, and its refits."""

from dataclasses import replace

import numpy as np
from scipy.special import ndtr

from ..._distributions.density import STANDARD_NORMAL, Warp
from ..._distributions.features import DISCRETE, FeatureMap
from ..._distributions.location_scale import LocationScaleRegression
from ..._model.types import Floats, Integers
from .discrete import fit_softmax, refit_softmax
from .features import add_splines, select_validation_rows, train_hidden_units
from .location_scale import (
    MIN_STD,
    Fit,
    ResidualLikelihood,
    run_coordinate_ascent,
    update_posterior,
)
from .residuals import (
    estimate_resolution,
    find_point_masses,
    select_mixture,
    select_warp,
)
from .rows import (
    MIN_FLEXIBLE_ROWS,
    TAIL_FRACTION,
    Rows,
    compute_center_and_scale,
    compute_residuals,
    find_outliers,
)
from .solver import (
    INITIAL_PENALTY,
    MAX_ITERATIONS,
    MIN_LOG_BAYES_FACTOR,
    HeadSolver,
    extend_head,
    make_head,
)

# Below this relative residual SD the child inherits its frequent values from its
# parents, and they are not point masses.
DETERMINISTIC_STD = 0.05
# A linear Gaussian model may put this much probability below 0 for a positive child.
MAX_MASS_OUTSIDE = 0.003
N_ROUNDS = 4
HUBER_DELTA = 2.0
NO_BOUNDS = np.empty((0, 2))


def fit_location_scale(
    rows: Rows, features: FeatureMap, kind: str
) -> LocationScaleRegression:
    """Fit a linear Gaussian model, and extend it where the data support that."""
    matrix = features.transform(rows.parents, rows.n_rows)
    warp = Warp(NO_BOUNDS, *compute_center_and_scale(rows.child, rows.weights))
    residuals = compute_residuals(matrix, warp.transform(rows.child)[0], rows.weights)
    design_effect = rows.estimate_design_effect(matrix, residuals)
    is_flexible = kind != "linear" and residuals.std() > 10 * MIN_STD
    resolution, point_masses, gate = estimate_resolution(rows.child), np.empty(0), None
    if is_flexible and residuals.std() > DETERMINISTIC_STD:
        point_masses = find_point_masses(rows)
    if len(point_masses):
        gate_rows = _encode_point_masses(rows, point_masses)
        # Hidden units cost too much for a gate with many outputs.
        gate_kind = kind if len(point_masses) <= 2 else "additive"
        gate = fit_softmax(gate_rows, features, len(point_masses) + 1, False, gate_kind)
        if (is_continuous := gate_rows.child == 0).any():
            rows, matrix = rows.select(is_continuous), matrix[:, is_continuous]
    rows = rows._replace(weights=rows.weights / design_effect)
    if is_flexible and np.ptp(rows.child):
        model = _select_model(rows, features, point_masses, resolution, kind)
    else:
        model, solver = (
            _make_model(features, warp, 0),
            HeadSolver(matrix, features.layout),
        )
        model = run_coordinate_ascent(model, rows, solver, MAX_ITERATIONS).model
    return replace(
        model,
        location=model.location.scale_precision(design_effect),
        log_scale=model.log_scale.scale_precision(design_effect),
        residual=replace(model.residual, counts=model.residual.counts * design_effect),
        point_masses=point_masses,
        gate=gate,
    )


def refit_location_scale(
    model: LocationScaleRegression, rows: Rows, is_update: bool
) -> LocationScaleRegression:
    """Fit the weights again, under the ridge prior or else the current posterior."""
    if model.gate:
        gate_rows = _encode_point_masses(rows, model.point_masses)
        model = replace(model, gate=refit_softmax(model.gate, gate_rows, is_update))
        rows = rows.select(gate_rows.child == 0)
    # A bound that many rows violate is removed. Otherwise those rows are outliers.
    limits, widths = model.warp.bounds.T
    is_outside = (rows.child[:, None] - limits) / widths <= 0
    is_kept = rows.weights @ is_outside <= TAIL_FRACTION * rows.weights.sum()
    model = replace(model, warp=replace(model.warp, bounds=model.warp.bounds[is_kept]))
    rows = rows.select(~is_outside[:, is_kept].any(1))
    if not rows.n_rows:
        return model
    solver = HeadSolver(model.features.transform(rows.parents, rows.n_rows))
    if len(model.residual.counts) == 1:
        # Unlike a mixture, a normal residual is not robust to outliers.
        errors = (
            model.warp.transform(rows.child)[0]
            - model.location.weights[0] @ solver.features
        )
        is_inlier = ~find_outliers(errors)
        rows, solver = rows.select(is_inlier), HeadSolver(solver.features[:, is_inlier])
    if is_update:
        return update_posterior(model, rows, solver, N_ROUNDS)
    return run_coordinate_ascent(model, rows, solver, 2).model


def _encode_point_masses(rows: Rows, point_masses: Floats) -> Rows:
    """Replace the child with the state of the gate."""
    codes = (rows.child[:, None] == point_masses) @ np.arange(1, len(point_masses) + 1)
    return rows._replace(family=np.vstack([rows.family[:-1], codes]))


def _make_model(
    features: FeatureMap, warp: Warp, resolution: float
) -> LocationScaleRegression:
    location = make_head(features.layout, 1)
    log_scale = make_head(features.layout[:, :1], 1)
    rounding_std = resolution / np.sqrt(12).item()
    return LocationScaleRegression(
        features, warp, location, log_scale, np.zeros(2), rounding_std=rounding_std
    )


def _select_model(
    rows: Rows, features: FeatureMap, point_masses: Floats, resolution: float, kind: str
) -> LocationScaleRegression:
    """Select the warp, splines, scale features, hidden units and mixture in turn."""
    is_large = rows.n_rows >= MIN_FLEXIBLE_ROWS
    additive = add_splines(features, rows) if is_large else features
    all_rows, matrix = rows, additive.transform(rows.parents, rows.n_rows)
    # With few rows the splines would interpolate, and hide the effect of the warp.
    n_columns = len(matrix) if rows.n_rows > 4 * len(matrix) else features.n_features
    warp, is_warped = select_warp(rows, matrix[:n_columns], point_masses, resolution)
    targets = warp.transform(rows.child)[0]
    residuals = compute_residuals(matrix[: features.n_features], targets, rows.weights)
    if (is_outlier := find_outliers(residuals)).any():
        rows, matrix = rows.select(~is_outlier), matrix[:, ~is_outlier]
        warp, is_warped = select_warp(
            rows, matrix[:n_columns], point_masses, resolution
        )

    def fit_model(model: LocationScaleRegression, n_rounds: int = N_ROUNDS) -> Fit:
        solver = HeadSolver(matrix, model.features.layout)
        return run_coordinate_ascent(model, rows, solver, n_rounds)

    def select_fit(fit: Fit, candidate: LocationScaleRegression) -> Fit:
        new_fit = fit_model(candidate)
        gain = new_fit.log_evidence - fit.log_evidence
        return new_fit if gain > MIN_LOG_BAYES_FACTOR else fit

    fit = fit_model(_make_model(features, warp, resolution), MAX_ITERATIONS)
    if additive.kind != "linear":
        fit = select_fit(fit, _extend_features(fit.model, additive))
    # The scale depends on the discrete parents only, or on all features.
    n_discrete = int((features.layout[0] <= DISCRETE).sum())
    candidates = {n_discrete, fit.model.features.n_features} - {1} if is_large else ()
    for n_features in sorted(candidates):
        log_scale = extend_head(fit.model.log_scale, n_features, INITIAL_PENALTY)
        fit = select_fit(fit, replace(fit.model, log_scale=log_scale))
    model = fit.model
    if kind == "auto" and (interacting := _add_hidden_units(model, rows, matrix)):
        solver = HeadSolver(interacting.features.transform(rows.parents, rows.n_rows))
        model = run_coordinate_ascent(interacting, rows, solver, 1).model

    # The outliers that the earlier stages omitted determine the tail of the mixture.
    rows, matrix = all_rows, model.features.transform(all_rows.parents, all_rows.n_rows)
    unbounded = replace(model, warp=replace(warp, bounds=NO_BOUNDS), rounding_std=0.0)
    is_simple = unbounded.is_linear_gaussian and not is_warped and not len(point_masses)
    likelihood = ResidualLikelihood.from_model(model, rows, matrix)
    residuals, variances, _ = likelihood.standardize(likelihood.outputs)
    if is_large:
        residuals, is_root = residuals * model.optimism, not features.parent_sizes
        mixture = select_mixture(residuals, variances, rows.weights, is_root, is_simple)
        if mixture is not STANDARD_NORMAL:
            return fit_model(replace(model, residual=mixture), 2).model
    # A bound that the model hardly reaches is dropped, which allows closed forms.
    locations, log_scales = likelihood.outputs
    z = (unbounded.warp.transform(warp.bounds[:, :1])[0] - locations) / np.exp(
        log_scales
    )
    if is_simple and ndtr(z).sum() <= MAX_MASS_OUTSIDE * rows.n_rows:
        return fit_model(unbounded).model
    return model


def _extend_features(
    model: LocationScaleRegression, features: FeatureMap
) -> LocationScaleRegression:
    """Return the same distribution, with zero location weights on added features."""
    penalty = INITIAL_PENALTY * np.exp(-2 * model.log_scale.weights[0, 0])
    location = extend_head(model.location, features.n_features, penalty)
    return replace(model, features=features, location=location)


def _add_hidden_units(
    model: LocationScaleRegression, rows: Rows, matrix: Floats
) -> LocationScaleRegression | None:
    """Return the model with hidden units, if they improve it."""
    if (is_validation := select_validation_rows(rows)) is None:
        return None
    matrix = matrix[: model.features.n_features]
    training = rows._replace(weights=rows.weights * ~is_validation)
    model = run_coordinate_ascent(model, training, HeadSolver(matrix), 1).model
    likelihood = ResidualLikelihood.from_model(model, rows, matrix)
    residuals, _, inverse_scales = likelihood.standardize(likelihood.outputs)
    # The network's output is in units of the typical scale.
    unit = np.exp(likelihood.outputs[1].mean())
    slopes = unit * inverse_scales

    def compute_loss(outputs: Floats, indices: Integers) -> tuple[Floats, Floats]:
        """Return the pseudo-Huber loss, so that no few rows dominate."""
        errors = outputs * slopes[indices] - residuals[indices]
        roots, weights = np.sqrt(errors**2 + HUBER_DELTA**2), rows.weights[indices]
        return weights * roots[0], weights * slopes[indices] * errors / roots

    layers = train_hidden_units(
        model.features, matrix, rows, is_validation, compute_loss, 1
    )
    if layers is None:
        return None
    features, weights = layers
    errors = abs(
        features.apply_weights(weights, rows.parents, rows.n_rows)[0] * slopes
        - residuals
    )
    optimism = float(errors[is_validation].mean() / errors[~is_validation].mean())
    log_scale = model.log_scale
    if log_scale.weights.size == len(matrix):
        log_scale = extend_head(log_scale, features.n_features, INITIAL_PENALTY)
    model = _extend_features(model, features)
    location = replace(model.location, weights=model.location.weights + weights * unit)
    return replace(
        model, location=location, log_scale=log_scale, optimism=max(optimism, 1.0)
    )
