"""Softmax regression with an offset and a Gaussian prior (ridge penalty).

SciPy's trust-region Newton-CG method finds the posterior mode. scikit-learn's logistic
regression cannot be used, since it takes no offset. All cross-validation folds are
solved as one problem, so that each product with the features serves every fold.
"""

from collections.abc import Mapping
from functools import lru_cache
from operator import matmul
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.linalg import helmert
from scipy.optimize import minimize
from scipy.special import log_softmax

from .._model.types import Floats, Integers
from .features import MAX_CONTINUOUS_FEATURES, Blocks
from .folds import Folds

# The whitened Hessian's eigenvalues are at least 1, so at this gradient norm the loss
# is within half a nat of its minimum.
GRADIENT_TOLERANCE, MAX_ITERATIONS = 1.0, 50


class RegressionResult(NamedTuple):
    """The regressions of all folds under one prior."""

    #: By block, the prior's standard deviations, shaped (features, folds or 1).
    prior_scales: Mapping[str, Floats]
    #: By block, shaped (features, folds, states).
    coefficients: dict[str, Floats]
    #: Without the offsets, shaped (states, rows, folds).
    logits: Floats
    #: The held-out log-likelihood, relative to that of the offsets alone.
    gain: float


class DesignMatrix:
    """An intercept and the non-constant feature blocks, centred where appropriate."""

    def __init__(self, blocks: Blocks) -> None:
        n_rows, n_dense = blocks["dense"].shape
        # Word counts and embeddings are not centred, so that a text that is orthogonal
        # to all training texts gets only the intercept.
        centred = (
            {"fourier", "dense"} if n_dense <= MAX_CONTINUOUS_FEATURES else {"fourier"}
        )
        self.means = {name: blocks[name].mean(0) for name in centred & blocks.keys()}
        self.blocks: Blocks = {"intercept": np.ones((n_rows, 1))}
        self.variances = {}
        for name, block in blocks.items():
            mean_squares = (block * block).mean(0)
            if name in centred:
                block = block - self.means[name]
            variances = (block * block).mean(0) - block.mean(0) ** 2
            # A variance at the level of rounding errors must not be scaled up to 1.
            variances = variances * (variances > 1e-12 * mean_squares + 1e-24)
            if variances.any():
                self.variances[name], self.blocks[name] = variances, block

    def compute_unit_scales(
        self, name: str, relative_variances: Floats | None
    ) -> Floats:
        """Return prior standard deviations that give a block's logits a variance of 1.

        The coefficients' prior variances are proportional to `relative_variances`,
        shaped (features, folds), or equal if that is None.
        """
        if relative_variances is None:
            relative_variances = np.ones((len(self.variances[name]), 1))
        total = self.variances[name] @ relative_variances
        return np.sqrt(relative_variances / np.where(total > 0, total, np.inf))

    def extract_coefficients(
        self, result: RegressionResult
    ) -> tuple[dict[str, Floats], Floats]:
        """Return the slopes and intercept fitted to all rows, for uncentred blocks."""
        slopes = {name: by_fold[:, -1] for name, by_fold in result.coefficients.items()}
        shift = sum(self.means[n] @ slopes[n] for n in slopes if n in self.means)
        return slopes, slopes.pop("intercept")[0] - shift


def fit_softmax_regression(
    design: DesignMatrix,
    row_indices: Integers,
    folds: Folds,
    prior_scales: Mapping[str, Floats],
    initial_coefficients: Mapping[str, Floats],
) -> RegressionResult:
    """Fit the blocks named in `prior_scales`, starting from `initial_coefficients`.

    `row_indices` has each label's row in `design`. The optimizer's parameters are the
    coefficients of the states' Helmert contrasts (softmax ignores a common shift),
    divided by `prior_scales`, so their prior is standard normal.
    """
    weights, n_states = folds.training_weights, len(folds.offsets)
    contrasts, n_folds = helmert(n_states), weights.shape[1]
    one_hot = (folds.labels == np.arange(n_states)[:, None])[..., None]
    blocks = [design.blocks[name] for name in prior_scales]
    transposed = [block.T for block in blocks]
    block_ends = np.cumsum([block.shape[1] for block in blocks])[:-1]
    scatter = sparse.eye_array(blocks[0].shape[0], format="csr")[row_indices].T
    scales = np.vstack(
        [
            np.broadcast_to(scale[..., None], (len(scale), n_folds, len(contrasts)))
            for scale in prior_scales.values()
        ]
    ).copy("C")
    shape = scales.shape

    def compute_logits(parameters: Floats) -> Floats:
        slopes = (parameters.reshape(shape) * scales).reshape(len(scales), -1)
        total: Any = sum(map(matmul, blocks, np.split(slopes, block_ends)))
        return np.tensordot(
            contrasts, total[row_indices].reshape(-1, *shape[1:]), (0, 2)
        )

    def apply_transpose(residuals: Floats) -> Floats:
        """Apply the transpose of `compute_logits` to the weighted `residuals`."""
        by_label = np.tensordot(residuals * weights, contrasts, (0, 1))
        by_design_row = scatter @ by_label.reshape(len(row_indices), -1)
        slopes = np.vstack([block @ by_design_row for block in transposed])
        return (slopes.reshape(shape) * scales).ravel()

    @lru_cache(1)  # conjugate gradients need many Hessian products at one point
    def compute_probabilities(parameters: bytes) -> tuple[Floats, Floats]:
        logits = folds.offsets[..., None] + compute_logits(np.frombuffer(parameters))
        return (log_p := log_softmax(logits, axis=0)), np.exp(log_p)

    def compute_loss_and_gradient(parameters: Floats) -> tuple[float, Floats]:
        log_p, p = compute_probabilities(parameters.tobytes())
        loss = parameters @ parameters / 2 - (weights * one_hot * log_p).sum()
        return loss, parameters + apply_transpose(p - one_hot)

    def multiply_by_hessian(parameters: Floats, direction: Floats) -> Floats:
        _, p = compute_probabilities(parameters.tobytes())
        change = compute_logits(direction)
        return direction + apply_transpose(p * (change - (p * change).sum(0)))

    start = np.zeros(shape)
    for name, part in zip(prior_scales, np.split(start, block_ends), strict=True):
        if name in initial_coefficients:
            part[:] = initial_coefficients[name] @ contrasts.T
    solution = minimize(
        compute_loss_and_gradient,
        np.divide(start, scales, np.zeros(shape), where=scales > 0).ravel(),
        method="trust-ncg",
        jac=True,
        hessp=multiply_by_hessian,
        options={
            "gtol": GRADIENT_TOLERANCE,
            "maxiter": MAX_ITERATIONS,
            "initial_trust_radius": 10,
        },
    ).x
    slopes = np.split(solution.reshape(shape) * scales @ contrasts, block_ends)
    coefficients = dict(zip(prior_scales, slopes, strict=True))
    logits = compute_logits(solution)
    return RegressionResult(
        prior_scales, coefficients, logits, folds.compute_gain(logits)
    )
