"""Fits of a softmax regression."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..._distributions.features import FeatureMap, LinearHead
from ..._distributions.softmax import SoftmaxRegression, normalize_logits
from ..._model.types import Floats, Integers
from .features import add_splines, select_validation_rows, train_hidden_units
from .rows import MIN_FLEXIBLE_ROWS, Rows
from .solver import (
    EVIDENCE_TOLERANCE,
    INITIAL_PENALTY,
    MAX_ITERATIONS,
    MIN_LOG_BAYES_FACTOR,
    HeadFit,
    HeadSolver,
    extend_head,
    make_head,
)

# The weight that label smoothing adds to each state. It bounds the logits, and their
# posterior variance, for a state that is absent or perfectly separated.
PSEUDOCOUNT = 0.2


class SoftmaxLikelihood(NamedTuple):
    """The likelihood of `codes` under the logits ``contrasts @ outputs``."""

    contrasts: Floats
    codes: Integers
    weights: Floats
    #: The probability that label smoothing gives to every state.
    smoothing: float

    def compute_loss(self, outputs: Floats) -> tuple[Floats, Floats]:
        log_proba = normalize_logits(np.dot(self.contrasts, outputs))
        cells = self.codes, np.arange(len(self.codes))
        confidence = 1 - self.smoothing * len(log_proba)
        losses = -confidence * log_proba[cells] - self.smoothing * log_proba.sum(0)
        errors = np.exp(log_proba) - self.smoothing
        errors[cells] -= confidence
        gradient = self.contrasts.T @ errors * self.weights
        return self.weights * losses, gradient

    def compute_information(self, outputs: Floats) -> Callable[[int, int], Floats]:
        proba = np.exp(normalize_logits(np.dot(self.contrasts, outputs)))
        columns = self.contrasts.T
        means = columns @ proba
        return lambda i, j: (
            self.weights * ((columns[i] * columns[j]) @ proba - means[i] * means[j])
        )


def fit_softmax(
    rows: Rows, features: FeatureMap, size: int, is_ordinal: bool, kind: str
) -> SoftmaxRegression:
    """Fit a linear model, and add splines and hidden units if the data support them."""
    contrasts = _make_contrasts(size, is_ordinal)
    codes, n_outputs = rows.child.astype(np.intp), contrasts.shape[1]
    matrix = features.transform(rows.parents, rows.n_rows)
    counts = np.bincount(codes, rows.weights, size)
    targets = rows.child if is_ordinal else (codes == counts.argmax()) * 1.0
    design_effect = rows.estimate_design_effect(matrix, targets)
    weights = rows.weights / design_effect
    smoothing = PSEUDOCOUNT / (weights.sum() + size * PSEUDOCOUNT)
    likelihood = SoftmaxLikelihood(contrasts, codes, weights, smoothing)

    def fit_head(features: FeatureMap, matrix: Floats, head: LinearHead) -> HeadFit:
        solver = HeadSolver(matrix, features.layout, is_ordinal)
        head = extend_head(head, len(matrix), INITIAL_PENALTY)
        return _run_solver(solver, head, likelihood)

    head = make_head(features.layout, n_outputs)
    head.weights[:, 0] = np.linalg.pinv(contrasts) @ np.log(
        (counts + PSEUDOCOUNT) / size
    )
    fit = fit_head(features, matrix, head)
    if kind != "linear" and rows.n_rows >= MIN_FLEXIBLE_ROWS:
        additive = add_splines(features, rows)
        if additive.kind != "linear":
            matrix = additive.transform(rows.parents, rows.n_rows)
            new_fit = fit_head(additive, matrix, fit.head)
            if new_fit.log_evidence > fit.log_evidence + MIN_LOG_BAYES_FACTOR:
                features, fit = additive, new_fit
    matrix = matrix[: features.n_features]
    if kind == "auto" and (
        layers := _train_layers(rows, features, matrix, fit.head, likelihood)
    ):
        features = layers[0]
        matrix = features.transform(rows.parents, rows.n_rows)
        head = extend_head(fit.head, len(matrix), INITIAL_PENALTY)
        head = replace(head, weights=layers[1])
        fit = fit_head(features, matrix, head)
    return SoftmaxRegression(
        features, fit.head.scale_precision(design_effect), contrasts
    )


def refit_softmax(
    model: SoftmaxRegression, rows: Rows, is_update: bool
) -> SoftmaxRegression:
    """Fit the weights again, under the ridge prior or else the current posterior."""
    solver = HeadSolver(model.features.transform(rows.parents, rows.n_rows))
    codes = rows.child.astype(np.intp)
    pseudocount = 0 if is_update else PSEUDOCOUNT
    smoothing = pseudocount / (rows.weights.sum() + model.size * pseudocount)
    likelihood = SoftmaxLikelihood(model.contrasts, codes, rows.weights, smoothing)
    fit = _run_solver(solver, model.head, likelihood, model.head if is_update else None)
    return replace(model, head=fit.head)


def _make_contrasts(size: int, is_ordinal: bool) -> Floats:
    if size == 1 or (size > 2 and not is_ordinal):
        return np.eye(size)
    polynomials = np.polynomial.chebyshev.chebvander(np.linspace(-1, 1, size), size - 1)
    return np.linalg.qr(polynomials)[0][:, 1:]


def _run_solver(
    solver: HeadSolver,
    head: LinearHead,
    likelihood: SoftmaxLikelihood,
    prior: LinearHead | None = None,
) -> HeadFit:
    """Iterate until the log evidence converges."""
    previous = np.inf
    for _ in range(MAX_ITERATIONS):
        fit = solver.improve(head, likelihood, prior)
        head, objective = fit.head, fit.log_evidence
        if abs(previous - objective) < EVIDENCE_TOLERANCE:
            break
        previous = objective
    return fit


def _train_layers(
    rows: Rows,
    features: FeatureMap,
    matrix: Floats,
    head: LinearHead,
    likelihood: SoftmaxLikelihood,
) -> tuple[FeatureMap, Floats] | None:
    """Return features with hidden units, and weights, if they improve on `head`."""
    if (is_validation := select_validation_rows(rows)) is None:
        return None
    contrasts, codes, weights, smoothing = likelihood
    training = likelihood._replace(weights=weights * ~is_validation)
    head = HeadSolver(matrix).improve(head, training).head
    offsets = head.compute_outputs(matrix)

    def compute_loss(outputs: Floats, indices: Integers) -> tuple[Floats, Floats]:
        batch = SoftmaxLikelihood(
            contrasts, codes[indices], weights[indices], smoothing
        )
        return batch.compute_loss(outputs + offsets[:, indices])

    layers = train_hidden_units(
        features, matrix, rows, is_validation, compute_loss, len(offsets)
    )
    return layers and (layers[0], layers[1] + head.pad_weights(layers[1].shape[1]))
