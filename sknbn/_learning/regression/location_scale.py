"""The parameter updates of a location-scale regression of a given form."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np

from ..._distributions.density import NormalMixture
from ..._distributions.features import LinearHead
from ..._distributions.location_scale import LocationScaleRegression
from ..._model.types import Floats
from .residuals import refit_mixture
from .rows import MIN_FLEXIBLE_ROWS, Rows
from .solver import EVIDENCE_TOLERANCE, HeadSolver

#: The smallest residual SD, relative to the SD of the child.
MIN_STD = 1e-6
# The room for posterior draws on each side of the training range of the log scale.
LOG_SCALE_MARGIN = 0.5
QUADRATURE = np.polynomial.hermite_e.hermegauss(20)


class Fit(NamedTuple):
    """A model and the log evidence of its warped targets."""

    model: LocationScaleRegression
    log_evidence: float


class ResidualLikelihood(NamedTuple):
    """The likelihood of the location (`output` 0) or the log scale, given the other."""

    mixture: NormalMixture
    targets: Floats
    #: The variance of each target's rounding error.
    variances: Floats
    weights: Floats
    #: The location and the log scale, shaped (2, rows).
    outputs: Floats
    output: int = 0
    #: The ratio of the residual SD to the smaller one in the training rows.
    inflation: float = 1.0

    @classmethod
    def from_model(
        cls, model: LocationScaleRegression, rows: Rows, matrix: Floats
    ) -> Self:
        """Return the likelihood of `rows`, whose feature matrix is `matrix`."""
        targets, log_derivative = model.warp.transform(rows.child)
        stds = np.minimum(model.rounding_std * np.exp(log_derivative), 1)
        variances = np.zeros(rows.n_rows) + stds**2 + MIN_STD**2
        heads = model.location, model.log_scale
        outputs = np.vstack([head.compute_outputs(matrix) for head in heads])
        outputs[1] = outputs[1].clip(*model.log_scale_range)
        return cls(model.residual, targets, variances, rows.weights, outputs)

    def standardize(self, outputs: Floats) -> tuple[Floats, Floats, Floats]:
        """Return the residuals, their rounding variances and the inverse scales."""
        inverse_scales = np.exp(-outputs[1].clip(2 * np.log(MIN_STD)))
        residuals = (self.targets - outputs[0]) * inverse_scales * self.inflation
        return residuals, self.variances * inverse_scales**2, inverse_scales

    def compute_joint_loss(self, outputs: Floats) -> tuple[Floats, Floats]:
        """Return each row's loss, and its gradient with respect to both outputs."""
        residuals, variances, inverse_scales = self.standardize(outputs)
        terms = self.mixture.compute_log_joint(residuals, variances)
        precisions = self.mixture.stds**-2
        moments = np.array([precisions, precisions * self.mixture.means])
        log_density = terms.max(0)
        if len(terms) > 1:
            terms = np.exp((terms - log_density).clip(2 * np.log(MIN_STD), 0))
            totals = terms.sum(0)
            log_density, moments = (
                log_density + np.log(totals),
                moments @ terms / totals,
            )
        scores = moments[0] * residuals - moments[1]
        gradient = [
            -scores * inverse_scales,
            1 - scores * residuals - moments[0] * variances,
        ]
        return self.weights * (outputs[1] - log_density), self.weights * gradient

    def compute_loss(self, outputs: Floats) -> tuple[Floats, Floats]:
        both = self.outputs.copy()
        both[self.output] = outputs[0]
        losses, gradient = self.compute_joint_loss(both)
        return losses, gradient[self.output, None]

    def compute_information(self, outputs: Floats) -> Callable[[int, int], Floats]:
        # The expectation of the squared score, by quadrature over each component.
        nodes, node_weights = QUADRATURE
        mixture = self.mixture
        grid = (mixture.means[:, None] + np.outer(mixture.stds, nodes)).ravel()
        zeros = np.zeros((2, len(grid)))
        standard = ResidualLikelihood(mixture, grid, zeros[0], zeros[0] + 1, zeros)
        scores = standard.compute_joint_loss(zeros)[1][self.output]
        information = np.kron(mixture.proportions, node_weights) @ scores**2
        weights = self.weights * information / node_weights.sum()
        if self.output == 0:
            weights = weights * self.standardize(self.outputs)[2] ** 2
        return lambda i, j: weights


def run_coordinate_ascent(
    model: LocationScaleRegression,
    rows: Rows,
    solver: HeadSolver,
    n_rounds: int,
    prior: LocationScaleRegression | None = None,
) -> Fit:
    """Update the location, the scale and the residual mixture in turn.

    The posterior of `prior`, if given, replaces the ridge priors.
    """
    likelihood = ResidualLikelihood.from_model(model, rows, solver.features)
    outputs, total, objective = likelihood.outputs, rows.weights.sum(), np.inf
    location, log_scale, mixture = model.location, model.log_scale, model.residual
    inflation = 1.0 if prior else model.optimism
    for _ in range(n_rounds):
        # The mixture describes the inflated residuals, so here it is deflated.
        means, stds = mixture.means / inflation, mixture.stds / inflation
        deflated = likelihood._replace(
            mixture=NormalMixture(mixture.counts, means, stds),
            weights=rows.weights / inflation**2,
        )
        location_fit = solver.improve(
            location, deflated, prior.location if prior else None
        )
        location = location_fit.head
        outputs[0] = location.compute_outputs(solver.features)
        if prior is None:
            n_free = max(total - location_fit.n_parameters, total / MIN_FLEXIBLE_ROWS)
            inflation = max(np.sqrt(total / n_free), model.optimism)
        inflated = likelihood._replace(output=1, inflation=inflation)
        if _is_conjugate(model):
            residuals, variances, _ = inflated.standardize(outputs)
            ratio = np.average(residuals**2 + variances, weights=rows.weights)
            weights = outputs[1:, :1] + np.log(ratio) / 2
            log_scale = LinearHead(
                weights, log_scale.penalties, np.full((1, 1, 1), 2 * total)
            )
            complexity = np.log(2 * total / log_scale.penalties.item()) / 2
        else:
            scale_fit = solver.improve(
                log_scale, inflated, prior.log_scale if prior else None
            )
            log_scale, complexity = scale_fit.head, scale_fit.complexity
        outputs[1] = log_scale.compute_outputs(solver.features)
        if len(mixture.counts) > 1:
            residuals, variances, _ = inflated.standardize(outputs)
            mixture = refit_mixture(
                mixture,
                residuals,
                variances,
                rows.weights,
                prior.residual if prior else None,
            )
            likelihood = likelihood._replace(mixture=mixture)
        previous, objective = objective, likelihood.compute_joint_loss(outputs)[0].sum()
        objective += location_fit.complexity + complexity
        if abs(previous - objective) < EVIDENCE_TOLERANCE:
            break
    extremes = np.r_[
        outputs[1].min() - LOG_SCALE_MARGIN,
        outputs[1].max() + LOG_SCALE_MARGIN,
        prior.log_scale_range if prior else [],
    ]
    model = replace(
        model,
        location=location,
        log_scale=log_scale,
        log_scale_range=np.array([extremes.min(), extremes.max()]),
        residual=mixture,
    )
    return Fit(model, -objective)


def update_posterior(
    model: LocationScaleRegression, rows: Rows, solver: HeadSolver, n_rounds: int
) -> LocationScaleRegression:
    """Add `rows` to the posterior of `model`."""
    if not _is_conjugate(model) and model.parent_sizes:
        return run_coordinate_ascent(model, rows, solver, n_rounds, model).model
    likelihood = ResidualLikelihood.from_model(model, rows, solver.features)
    location, log_scale, outputs = model.location, model.log_scale, likelihood.outputs
    assert location.precision is not None
    assert log_scale.precision is not None
    if not _is_conjugate(model):
        # A root's mixture alone follows any shift between batches, by incremental EM.
        residuals, variances, _ = likelihood.standardize(outputs)
        prior = model.residual
        mixture = refit_mixture(prior, residuals, variances, rows.weights, prior)
        growth = mixture.counts.sum() / prior.counts.sum()
        precision = location.precision * growth * prior.variance / mixture.variance
        return replace(
            model,
            location=replace(location, precision=precision),
            log_scale=replace(log_scale, precision=log_scale.precision * growth),
            residual=mixture,
        )
    # The normal-inverse-gamma update, which is exact for any order of the batches.
    head = solver.improve(location, likelihood, location).head
    assert head.precision is not None
    outputs[0] = head.compute_outputs(solver.features)
    residuals, variances, _ = likelihood.standardize(outputs)
    change, count = (head.weights - location.weights)[0], log_scale.precision.item() / 2
    squares = count + change @ location.precision[0] @ change
    squares += rows.weights @ (residuals**2 + variances)
    count += rows.weights.sum()
    shift = np.log(squares / count) / 2
    return replace(
        model,
        location=replace(head, precision=head.precision * count / squares),
        log_scale=replace(
            log_scale,
            weights=log_scale.weights + shift,
            precision=np.full((1, 1, 1), 2 * count),
        ),
        log_scale_range=model.log_scale_range + shift,
    )


def _is_conjugate(model: LocationScaleRegression) -> bool:
    """Return whether the residuals are normal, with a constant scale."""
    return model.log_scale.weights.size == 1 and len(model.residual.counts) == 1
