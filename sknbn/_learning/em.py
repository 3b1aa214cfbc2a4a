"""Parameter estimation: by counting, and by EM for missing and latent values."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from tqdm import tqdm

from .._distributions.network import Network
from .._inference.policy import InferencePolicy
from .._model.configurations import normalize_rows
from .._model.random import make_numpy_generator
from .._model.records import Records, Rows
from .._model.types import Floats, Seed
from .estimate import ParameterEstimate
from .gibbs import impute_records
from .missingness import MissingnessModel
from .priors import DirichletPrior, Prior
from .statistics import (
    add_statistics,
    count_rows_and_cases,
    infer_complete_rows,
    infer_incomplete_rows,
)

MAX_ITER, TOL, N_INIT = 2000, 1e-6, 5
# The steps under the pooled prior itself, after convergence under a Dirichlet prior.
MAX_POOLED_STEPS = 6
# Added to initial parameters whose zeros contradict the data, as EM preserves zeros.
INITIAL_SMOOTHING = 1e-6


class _Iterate(NamedTuple):
    """Parameters, and the result of an E-step under them."""

    network: Network
    counts: list[Floats]
    #: The log-likelihood plus the log-prior.
    objective: float


@dataclass(frozen=True)
class ParameterEstimator:
    """Fits a network's parameters; the options are `BayesianNetworkEstimator`'s."""

    prior: Prior
    #: Read only if EM is random, as None advances NumPy's global generator.
    random_state: Seed
    policy: InferencePolicy = field(default_factory=InferencePolicy)
    max_iter: int = MAX_ITER
    tol: float = TOL
    n_init: int = N_INIT
    verbose: bool = False

    def fit(
        self, template: Network, rows: Rows, with_posterior: bool = False
    ) -> ParameterEstimate:
        """Fit by exact EM, which for complete rows and CPTs is just counting.

        `template` gives the graph and the type of each distribution. If
        `with_posterior`, the result keeps what posterior sampling needs after EM.
        """
        return self._fit(template, rows, None, with_posterior)

    def update(self, previous: ParameterEstimate, rows: Rows) -> ParameterEstimate:
        """Add a batch by incremental EM: earlier expected counts stay fixed."""
        estimate = self._fit(previous.network, rows, previous.counts, False)
        if not (previous.complete_case_counts or estimate.complete_case_counts):
            return estimate
        return estimate.with_complete_cases(rows, previous)

    def fit_stochastic(self, template: Network, records: Records) -> ParameterEstimate:
        """Fit to imputations from stochastic EM, whose cost ignores the treewidth."""
        rng = make_numpy_generator(self.random_state)
        prior = self.prior.get_em_prior()
        imputed = impute_records(records, template.graph, rng, prior)
        return self.fit(template, imputed).with_complete_cases(records)

    def _fit(
        self,
        template: Network,
        rows: Rows,
        previous: Sequence[Floats] | None,
        with_posterior: bool,
    ) -> ParameterEstimate:
        count = partial(count_rows_and_cases, template)
        (complete_weight, *complete), incomplete = rows.split_complete_rows(count)
        fixed = add_statistics(complete, previous) if previous else complete
        if incomplete is None and not template.has_latent_variables:
            return ParameterEstimate(_m_step(self.prior, template, fixed), fixed, 1)

        incomplete_weight, complete_cases = 0.0, complete
        if incomplete is not None:
            total, *counts = incomplete.sum_statistics(count)
            incomplete_weight = float(total)
            complete_cases = add_statistics(complete, counts)
        weight = float(complete_weight) + incomplete_weight
        observed = (
            add_statistics(complete_cases, previous) if previous else complete_cases
        )

        with tqdm(desc="EM", unit="step", disable=not self.verbose) as progress:
            em = _EM(rows, incomplete, fixed, self.prior, self.policy, progress)
            runs = (
                em.run_until_converged(start, self.tol * weight, self.max_iter)
                for start in self._initialize(template, observed)
            )
            best, n_iter = max(runs, key=lambda run: run[0].objective)
            max_steps = min(MAX_POOLED_STEPS, self.max_iter - n_iter)
            for iterate in islice(
                em.iterate_pooled(best, self.tol * weight), max_steps
            ):
                best, n_iter = iterate, n_iter + 1

        network = _m_step(self.prior, best.network, best.counts)
        estimate = ParameterEstimate(network, best.counts, n_iter, complete_cases)
        if not with_posterior:
            return estimate
        missingness = MissingnessModel.fit(
            network.graph, rows, weight, incomplete, incomplete_weight
        )
        return replace(estimate, missing_data=missingness)

    def _initialize(
        self, template: Network, observed: Sequence[Floats]
    ) -> Iterator[Network]:
        """Yield the starting points of EM.

        A distribution starts from its prior's table if there is one, or else from the
        `observed` counts. If neither distinguishes the states of a latent parent, it
        starts at random to break the symmetry, `n_init` times.
        """
        parents, distributions = template.graph.parents, template.distributions
        starts = [
            d.parameters if d.has_latent_variables else counts + 1
            for d, counts in zip(distributions, observed, strict=True)
        ]
        identified = set[int]()
        for v, pseudocounts in enumerate(self.prior.get_em_prior().counts):
            if isinstance(pseudocounts, np.ndarray) and pseudocounts.ndim == 2:
                starts[v] = normalize_rows(pseudocounts)
                if np.ptp(starts[v], axis=0).max() > 1e-9:
                    identified.update(parents[v])
        is_unobserved = [
            not (counts.any() or d.has_latent_variables)
            for d, counts in zip(distributions, observed, strict=True)
        ]
        is_random = [
            any(
                is_unobserved[u]
                for u in (parents[v] if d.has_latent_variables else [v])
            )
            and not identified.issuperset(parents[v])
            for v, d in enumerate(distributions)
        ]
        rng = make_numpy_generator(self.random_state if any(is_random) else 0)
        for _ in range(self.n_init if any(is_random) else 1):
            yield template.with_distributions(
                [
                    d.m_step(rng.gamma(2, size=start.shape) if random else start)
                    for d, start, random in zip(
                        distributions, starts, is_random, strict=True
                    )
                ]
            )


@dataclass(frozen=True)
class _EM:
    """Expectation-maximization on one data set."""

    rows: Rows
    incomplete_rows: Rows | None
    #: The counts that no E-step changes: of complete rows and of earlier batches.
    fixed_counts: list[Floats]
    prior: Prior
    policy: InferencePolicy
    progress: tqdm

    def run_until_converged(
        self, start: Network, tolerance: float, max_iter: int
    ) -> tuple[_Iterate, int]:
        """Return the last iterate and the number of E-steps, at most `max_iter`."""
        steps = islice(self._iterate_squarem(start, tolerance), max_iter)
        for n_iter, (iterate, has_converged) in enumerate(steps, 1):
            if has_converged:
                return iterate, n_iter
        warnings.warn(
            f"EM did not converge in max_iter={max_iter} steps; raise max_iter or tol.",
            ConvergenceWarning,
            stacklevel=2,
        )
        return iterate, max_iter

    def iterate_pooled(self, current: _Iterate, tolerance: float) -> Iterator[_Iterate]:
        """Yield plain EM steps under the prior itself, if it is not Dirichlet."""
        while self.prior.get_em_prior() is not self.prior:
            network = _m_step(self.prior, current.network, current.counts)
            previous, current = current, self._e_step(network)
            yield current
            if _compute_max_count_change(previous, current) <= tolerance:
                return

    def _iterate_squarem(
        self, start: Network, tolerance: float
    ) -> Iterator[tuple[_Iterate, bool]]:
        """Yield the best iterate after each E-step, and whether it has converged.

        SQUAREM (Varadhan and Roland, 2008) extrapolates from two EM steps, and falls
        back to the second of them if that lowers the objective.
        """
        m_step = partial(_m_step, self.prior.get_em_prior(), start)
        first = self._e_step(start)
        if first.objective == -np.inf:
            smoothed = [normalize_rows(p + INITIAL_SMOOTHING) for p in start.parameters]
            first = self._e_step(start.with_parameters(smoothed))
        while True:
            yield first, False
            second = self._e_step(m_step(first.counts))
            yield second, _compute_max_count_change(first, second) <= tolerance
            third = m_step(second.counts)
            extrapolated = self._e_step(_extrapolate(first, second, third))
            if extrapolated.objective >= second.objective:
                yield extrapolated, False
                first = self._e_step(m_step(extrapolated.counts))
            else:
                yield second, False
                first = self._e_step(third)

    def _e_step(self, network: Network) -> _Iterate:
        self.progress.update()
        terms = []
        if self.incomplete_rows is not None:
            infer = partial(infer_incomplete_rows, self.policy, network)
            terms.append(self.incomplete_rows.sum_statistics(infer))
        if network.has_latent_variables:
            terms.append(
                self.rows.sum_statistics(partial(infer_complete_rows, network))
            )
        counts, objective = self.fixed_counts, 0.0
        for log_likelihood, *expected in terms:
            counts = add_statistics(counts, expected)
            objective += float(log_likelihood)
        # Fixed counts enter the objective exactly as pseudocounts do.
        pseudocounts = add_statistics(
            self.fixed_counts, self.prior.get_em_prior().counts
        )
        objective += DirichletPrior(pseudocounts).compute_log_density(
            network.parameters
        )
        return _Iterate(network, counts, objective)


def _m_step(prior: Prior, template: Network, counts: Sequence[Floats]) -> Network:
    return template.with_distributions(
        prior.fit_distributions(template.distributions, counts)
    )


def _extrapolate(first: _Iterate, second: _Iterate, third: Network) -> Network:
    """Extrapolate along the parabola through three successive parameter vectors.

    Square roots keep the result positive, and with each row weighted by its count
    their Euclidean distance is the Fisher metric.
    """
    a, b, c = (
        [np.sqrt(rows) for rows in network.parameters]
        for network in (first.network, second.network, third)
    )
    velocities = [y - x for x, y in zip(a, b, strict=True)]
    accelerations = [z - 2 * y + x for x, y, z in zip(a, b, c, strict=True)]
    velocity, acceleration = (
        sum(
            counts.sum(1) @ np.square(difference).sum(1)
            for counts, difference in zip(second.counts, differences, strict=True)
        )
        for differences in (velocities, accelerations)
    )
    step = np.sqrt(velocity / acceleration) if velocity > acceleration > 0 else 1.0
    return third.with_parameters(
        [
            normalize_rows(np.square(x + 2 * step * r + step**2 * v))
            for x, r, v in zip(a, velocities, accelerations, strict=True)
        ]
    )


def _compute_max_count_change(a: _Iterate, b: _Iterate) -> float:
    """Return the largest difference in any expected count."""
    return max(np.abs(x - y).max() for x, y in zip(a.counts, b.counts, strict=True))
