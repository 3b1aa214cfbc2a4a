"""The `Inference` interface, implemented by a particle filter."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from ..._distributions.network import Network
from ..._model.configurations import enumerate_states
from ..._model.evidence import Evidence, make_batch_slices
from ..._model.types import MISSING, Codes, Floats
from ..base import MAX_BATCH_CELLS, Inference, normalize_log_weights
from ..exact.engine import ExactInference
from ..expansion import expand_small_distributions
from .adaptive import AdaptiveParticleSampler, Task
from .estimates import Estimates
from .lookahead import TINY
from .particles import ParticleFilter

#: A row has converged once the error bound of every probability is below this.
TOLERANCE = 0.1
# The maximum standard error of the log-likelihood: when it is the result, and when it
# only shows that the islands' weights are even enough for a variance estimate.
LIKELIHOOD_ERROR, WEIGHT_ERROR = 0.05, 0.15
# The draws from one set of particles, at which sampling error matches particle error;
# and the particles per draw, which keeps duplicates rare.
DRAWS_PER_ROW, PARTICLES_PER_DRAW = 256, 4
# MAP candidates are sampled from the CPTs raised to this power.
SHARPNESS, N_CANDIDATES = 4, 32


@dataclass(frozen=True)
class ApproximateInference(Inference):
    """Loopy belief propagation, corrected by sequential Monte Carlo."""

    #: Tried on single rows that do not converge, so its time limit should be short.
    exact: ExactInference
    seed: int
    max_particles: int | None = None
    min_particles: int = 0
    quiet: bool = False

    @property
    def sizes(self) -> Sequence[int]:
        return self.exact.sizes

    def compute_marginals(self, evidence: Evidence, targets: Sequence[int]) -> Floats:
        sampler = self._make_sampler()
        indices = sampler.smc.states.get_state_indices(targets)
        task = Task(
            compute_exact=lambda exact, row: exact.compute_marginals(row, targets),
            read=lambda estimates: estimates.shrink_marginals()[indices],
            find_unconverged=_find_unconverged_marginals,
            impossible_value=np.nan,
        )
        return sampler.run_task(task, evidence, np.empty((len(indices), len(evidence))))

    def log_likelihood(
        self, evidence: Evidence, given: Evidence | None = None
    ) -> Floats:
        if given is not None:
            return self._apply_bayes_rule(evidence, given)
        out, is_incomplete = np.empty(len(evidence)), (evidence.codes == MISSING).any(0)
        if (rows := np.flatnonzero(~is_incomplete)).size:
            out[rows] = self._score_complete_rows(evidence.take(rows))
        if (rows := np.flatnonzero(is_incomplete)).size:
            task = Task(
                compute_exact=ExactInference.log_likelihood,
                read=Estimates.log_likelihood,
                find_unconverged=_find_unconverged_likelihoods,
                impossible_value=-np.inf,
            )
            out[rows] = self._make_sampler().run_task(
                task, evidence.take(rows), out[rows]
            )
        return out

    def sample(self, evidence: Evidence, n: int, rng: np.random.Generator) -> Codes:
        n_copies = math.ceil(n / DRAWS_PER_ROW)
        n_per_copy = math.ceil(n / max(n_copies, 1))
        copies = evidence.take(np.arange(len(evidence)).repeat(n_copies))
        min_particles = max(self.min_particles, PARTICLES_PER_DRAW * n_per_copy)
        sampler = replace(self._make_sampler(), seed=rng, min_particles=min_particles)
        draws = _sample_codes(sampler, copies, n_per_copy, _find_unconverged_marginals)
        draws = draws.reshape(len(draws), len(evidence), n_copies * n_per_copy)
        return draws[..., :n].reshape(len(draws), -1)

    def compute_map(self, evidence: Evidence, targets: Sequence[int]) -> Codes:
        """Return the more probable of two candidates; it need not be the optimum."""
        codes, best = evidence.codes.copy(), np.full(len(evidence), -np.inf)
        is_target = np.isin(np.arange(len(codes)), targets)[:, None] & (
            codes == MISSING
        )
        for candidate in (
            self._find_marginal_modes(evidence),
            self._sample_map_candidates(evidence),
        ):
            filled = np.where(is_target, candidate.clip(0), evidence.codes)
            # Round so that floating-point error does not break ties.
            scores = self.log_likelihood(evidence.with_codes(filled)).round(9)
            codes[:, scores > best] = filled[:, scores > best]
            best = np.maximum(scores, best)
        return codes

    def compute_joint(self, evidence: Evidence, variables: Sequence[int]) -> Floats:
        """Score each configuration as a row, since a belief is never exactly zero."""
        if len(variables) < 2:
            return super().compute_joint(evidence, variables)
        states = enumerate_states(self.sizes[v] for v in variables)
        observed = evidence.codes[list(variables)]
        agree = ((observed == states) | (observed == MISSING)).all(0)
        rows = evidence.take(np.zeros(agree.sum(), np.intp))
        rows.codes[list(variables)] = states[:, agree]
        scores = np.full(len(agree), -np.inf)
        scores[agree] = self.log_likelihood(rows)
        return normalize_log_weights(scores)

    def measure_particle_use(self, evidence: Evidence) -> tuple[int, int]:
        """Return the largest particle count of any row, and one particle's work."""
        task = Task(
            compute_exact=lambda *_: self.max_particles or 0,
            read=lambda estimates: estimates.counts,
            find_unconverged=_find_unconverged_marginals,
            impossible_value=0,
        )
        sampler = self._make_sampler()
        counts = sampler.run_task(task, evidence, np.empty(len(evidence)))
        return int(counts.max()), sampler.smc.work

    def _score_complete_rows(self, complete: Evidence) -> Floats:
        """Return the log-probability of complete rows, which needs no inference."""
        total, rows = self.exact.network.log_prob(complete.codes), range(len(complete))
        with np.errstate(divide="ignore"):
            for v, likelihood in complete.likelihoods.items():
                total += np.log(likelihood[complete.codes[v], rows])
        return total

    def _make_sampler(self, sharp: bool = False) -> AdaptiveParticleSampler:
        """Return a sampler for the network, or for its sharpened CPTs."""
        network = expand_small_distributions(self.exact.network)
        smc = network.get_derived(_make_particle_filter, self.exact.device, sharp)
        limits = self.min_particles, self.max_particles
        return AdaptiveParticleSampler(
            network, smc, self.exact, self.seed, *limits, self.quiet
        )

    def _find_marginal_modes(self, evidence: Evidence) -> Codes:
        """Return each marginal's mode; together they may be impossible."""
        beliefs = self.compute_marginals(evidence, range(len(self.sizes))).round(6)
        parts = np.split(beliefs, np.cumsum(self.sizes)[:-1])
        return np.array([part.argmax(0) for part in parts], evidence.codes.dtype)

    def _sample_map_candidates(self, evidence: Evidence) -> Codes:
        """Return the most probable of `N_CANDIDATES` draws from sharpened CPTs."""
        best, sampler = evidence.codes.copy(), self._make_sampler(sharp=True)
        max_rows = MAX_BATCH_CELLS // N_CANDIDATES // len(best)
        for block in make_batch_slices(len(evidence), max_rows):
            batch = evidence.take(block)
            weights = {
                v: _sharpen_weights(values) for v, values in batch.likelihoods.items()
            }
            sharp = replace(batch, likelihoods=weights)
            draws = _sample_codes(sampler, sharp, N_CANDIDATES, _find_zero_weight_rows)
            rows, codes = np.arange(len(batch)), draws.clip(0).reshape(len(best), -1)
            candidates = batch.take(rows.repeat(N_CANDIDATES)).with_codes(codes)
            scores = self.log_likelihood(candidates).reshape(len(rows), -1)
            best[:, block] = draws[:, rows, scores.round(9).argmax(1)]
        return best


def _make_particle_filter(
    network: Network, device: torch.device, sharp: bool
) -> ParticleFilter:
    n_variables, network = len(network.sizes), network.factorized
    if sharp:
        network = network.with_parameters([*map(_sharpen_weights, network.tables)])
    return ParticleFilter(network, device, len(network.sizes) - n_variables)


def _sample_codes(
    sampler: AdaptiveParticleSampler,
    evidence: Evidence,
    n: int,
    find_unconverged: Callable[[Estimates, Tensor], Tensor],
) -> Codes:
    """Return codes shaped (variables, rows, n); impossible rows are not filled."""

    def compute_exact(exact: ExactInference, row: Evidence) -> Codes:
        return exact.sample(row, n, np.random.default_rng(sampler.seed))[..., None]

    def read(estimates: Estimates) -> Tensor:
        has_zero_weight = estimates.log_likelihood().isinf()
        return estimates.draws[: len(evidence.codes)].mT.masked_fill(
            has_zero_weight, MISSING
        )

    task = Task(
        compute_exact, read, find_unconverged, impossible_value=MISSING, n_draws=n
    )
    draws = sampler.run_task(task, evidence, evidence.codes[:, None].repeat(n, axis=1))
    return np.maximum(draws.swapaxes(1, 2), evidence.codes[..., None])


def _sharpen_weights(weights: Floats) -> Floats:
    return np.maximum(weights**SHARPNESS, TINY * (weights > 0))


def _find_unconverged_marginals(estimates: Estimates, rows: Tensor) -> Tensor:
    is_uneven = estimates.compute_standard_error(rows) > WEIGHT_ERROR
    return is_uneven | (estimates.compute_error_bound(rows) > TOLERANCE)


def _find_unconverged_likelihoods(estimates: Estimates, rows: Tensor) -> Tensor:
    return estimates.compute_standard_error(rows) > LIKELIHOOD_ERROR


def _find_zero_weight_rows(estimates: Estimates, rows: Tensor) -> Tensor:
    return estimates.log_likelihood()[rows].isinf()
