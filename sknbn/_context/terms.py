"""Model selection for a term: the logits that one context column adds for a variable.

Dense and sparse features each get a ridge regression, whose blocks and penalties are
chosen by cross-validation. If both help, they are combined by stacking (Wolpert, 1992).
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize

from .._model.serialization import stored
from .._model.types import Floats, Integers
from .features import Blocks
from .folds import Folds
from .regression import DesignMatrix, RegressionResult, fit_softmax_regression

# The regularization path: prior standard deviations of a block's logits.
LOGIT_SCALES = 0.25 * 2.0 ** np.arange(9)
# The prior standard deviations of an intercept and of a stacking weight.
INTERCEPT_SCALE, STACKING_WEIGHT_SCALE = 3.0, 0.25
# The held-out nats by which a more complex model must beat a simpler one.
MIN_IMPROVEMENT = 1.0
# With n distinct values, the prior stacking weights (dense : sparse) are n : n + this.
SPARSE_PRIOR_COUNT = 6


@stored("Term", "coefficients", "intercept")
class Term(NamedTuple):
    """Logits that are linear in some blocks of features."""

    #: By block, each shaped (features, states).
    coefficients: dict[str, Floats]
    intercept: Floats

    def compute_logits(self, blocks: Blocks) -> Floats:
        """Return the logits, shaped (states, rows)."""
        parts = (blocks[name] @ slopes for name, slopes in self.coefficients.items())
        return sum(parts, np.tile(self.intercept, (blocks["dense"].shape[0], 1))).T


@dataclass(frozen=True)
class RidgeSelector:
    """Selects the regression of one variable on one column's features."""

    design: DesignMatrix
    #: Each label's row in `design`.
    row_indices: Integers
    folds: Folds

    def fit(self) -> tuple[RegressionResult, RegressionResult]:
        """Return the null model, which has only an intercept, and the best model."""
        prior = {"intercept": np.full((1, 1), INTERCEPT_SCALE)}
        null = fit_softmax_regression(
            self.design, self.row_indices, self.folds, prior, {}
        )
        dense, sparse = self._fit_dense(null), self._fit_sparse(null)
        if dense is null or sparse is null:
            return null, sparse if dense is null else dense
        return null, self._stack_models(null, dense, sparse)

    def _fit_dense(self, null: RegressionResult) -> RegressionResult:
        """Select among no effect, a linear one, and a nonlinear (Fourier) one."""
        linear = _select_model(null, self._add_block(null, "dense"))
        return _select_model(linear, self._add_block(null, "fourier"))

    def _fit_sparse(self, null: RegressionResult) -> RegressionResult:
        """Fit the indicator block by adaptive ridge, and then add the sparse block.

        An indicator's prior variance is proportional to its squared coefficient in a
        pilot fit. That finds a single informative word even from few positive rows.
        """
        if (pilot := self._add_block(null, "sparse")) is null:
            return null
        variances = np.square(pilot.coefficients["sparse"]).sum(2)
        adaptive = _select_model(null, self._add_block(null, "indicator", variances))
        return _select_model(adaptive, self._add_block(adaptive, "sparse"))

    def _add_block(
        self,
        best: RegressionResult,
        name: str,
        relative_variances: Floats | None = None,
    ) -> RegressionResult:
        """Add block `name`, and weaken its penalty while the held-out gain rises."""
        if name not in self.design.blocks:
            return best
        unit_scales = self.design.compute_unit_scales(name, relative_variances)
        for scale in LOGIT_SCALES:
            prior = {**best.prior_scales, name: scale * unit_scales}
            result = fit_softmax_regression(
                self.design, self.row_indices, self.folds, prior, best.coefficients
            )
            if result.gain <= best.gain:
                break
            best = result
        return best

    def _stack_models(
        self, null: RegressionResult, dense: RegressionResult, sparse: RegressionResult
    ) -> RegressionResult:
        """Add `dense` and `sparse` to `null`, with the best non-negative weights.

        The weights need not sum to 1: redundant models are averaged, and complementary
        ones are summed.
        """
        changes = np.array([dense.logits - null.logits, sparse.logits - null.logits])
        # Only an embedding extrapolates to unseen words. A few distinct texts cannot
        # validate that, however often they occur, so they favour the sparse model.
        odds = len(np.unique(self.row_indices)) + np.array([0, SPARSE_PRIOR_COUNT])
        prior_mean = odds / odds.sum()

        def compute_logits(weights: Floats) -> Floats:
            return null.logits + np.tensordot(weights, changes, 1)

        def compute_loss(weights: Floats) -> float:
            penalty = (
                np.square((weights - prior_mean) / STACKING_WEIGHT_SCALE).sum() / 2
            )
            return penalty - self.folds.compute_gain(compute_logits(weights))

        weights = minimize(compute_loss, prior_mean, bounds=[(0, None)] * 2).x
        stacked: dict[str, Floats] = {}
        for weight, model in zip(
            [*weights, 1 - weights.sum()], [dense, sparse, null], strict=True
        ):
            for name, coefficients in model.coefficients.items():
                stacked[name] = stacked.get(name, 0) + weight * coefficients
        logits = compute_logits(weights)
        return RegressionResult({}, stacked, logits, self.folds.compute_gain(logits))


def _select_model(
    simpler: RegressionResult, larger: RegressionResult
) -> RegressionResult:
    return larger if larger.gain > simpler.gain + MIN_IMPROVEMENT else simpler
