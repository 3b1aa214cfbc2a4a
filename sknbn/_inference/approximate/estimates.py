"""Running particle estimates for a batch of rows, with their standard errors."""

import math

import numpy as np
import torch
from torch import Tensor

from ..._model.evidence import Evidence
from ..._model.types import MISSING
from .lookahead import LOG_ZERO
from .particles import N_ISLANDS, N_STRATA, ParticleFilter

# The fastest number of particles per run on a CPU (also a row's maximum) and a GPU.
CPU_PARTICLES, DEVICE_PARTICLES = 2**14, 2**22
# Cell indices are int32.
MAX_CELLS = 2**31
# A probability's error bound is the smaller of `Z_SCORE` standard errors, and its
# distance from the propagated belief plus `Z_SCORE_WITH_BP` standard errors.
Z_SCORE, Z_SCORE_WITH_BP = 4.0, 2.0


class Estimates:
    """Pools runs of a particle filter; each run doubles a row's particle count.

    An island's runs are weighted by their total weight, which is a consistent
    estimator. With an integer `seed`, all rows use common random numbers, so a row's
    estimates are independent of its batch. With a generator, rows are sampled
    independently.

    Attributes
    ----------
    propagated : PropagationResult
        The result of belief propagation.
    counts : Tensor of shape (rows,)
        The number of particles so far.
    draws : Tensor of shape (variables, rows, n_draws)
        Resampled from all particles by weight.
    """

    def __init__(
        self,
        smc: ParticleFilter,
        evidence: Evidence,
        max_cells: int,
        seed: int | np.random.Generator,
        n_draws: int = 0,
    ) -> None:
        self._smc, self._seed = smc, seed
        self._max_cells = min(max_cells, MAX_CELLS)
        self.likelihoods = smc.states.encode_likelihoods(evidence)
        self.propagated = smc.propagation.run_until_converged(self.likelihoods)
        n_states, n_rows = self.likelihoods.shape
        self._log_masses = self.likelihoods.new_full((n_rows, N_ISLANDS), -math.inf)
        self._means = self.likelihoods.new_zeros(n_rows, N_ISLANDS, n_states)
        self.counts = self.likelihoods.new_zeros(n_rows)
        self.draws = torch.full(
            (len(evidence.codes), n_rows, n_draws), MISSING, device=smc.device
        )

    @staticmethod
    def estimate_row_cells(smc: ParticleFilter, n_draws: int) -> int:
        """Return the approximate number of array elements kept for one row."""
        per_state = 4 * N_ISLANDS + 6 * n_draws
        return 2 * smc.propagation.cells + per_state * len(smc.states)

    def add_particles(self, rows: Tensor) -> None:
        """Add particles to `rows`, which must have equal `counts`."""
        smc, n_previous = self._smc, int(self.counts[rows[0]])
        max_particles = (self._max_cells - smc.row_cells) // smc.particle_cells
        multiple = N_ISLANDS * N_STRATA
        n = multiple * max(min(n_previous, CPU_PARTICLES, max_particles) // multiple, 1)
        run_size = CPU_PARTICLES if rows.device.type == "cpu" else DEVICE_PARTICLES
        max_rows = self._max_cells // (smc.row_cells + n * smc.particle_cells)
        for batch in rows.split(max(min(run_size // n, max_rows), 1)):
            self._run_filter(batch, n, n_previous)
        self.counts[rows] += n

    def log_likelihood(self) -> Tensor:
        """Return log P(evidence), or minus infinity if all weights are zero."""
        logs = self._log_masses.logsumexp(1) - self.counts.log()
        return logs.masked_fill_(logs < LOG_ZERO / 2, -math.inf)

    def estimate_marginals(
        self, rows: Tensor | slice = slice(None)
    ) -> tuple[Tensor, Tensor]:
        """Return the estimates and their variances, shaped (states, rows)."""
        weights, means = self._log_masses[rows, :, None].softmax(1), self._means[rows]
        pooled = (weights * means).sum(1, keepdim=True)
        return pooled[:, 0].T, _estimate_variance((means - pooled).mul_(weights)).T

    def shrink_marginals(self) -> Tensor:
        """Shrink the particle estimates towards the beliefs, by signal-to-noise ratio.

        A state that is too rare for any particle thus keeps its small probability.
        """
        states, allowed = self._smc.states, self.likelihoods > 0
        beliefs = states.normalize_weights(self.propagated.log_beliefs.exp() * allowed)
        means, variances = self.estimate_marginals()
        signal = states.sum_by_variable((means - beliefs).square_())
        noise = states.sum_by_variable(variances + self.counts**-2)
        weight = (signal / (signal + noise)).mul_(self.log_likelihood().isfinite())
        return states.normalize_weights(beliefs.lerp(means, weight).mul_(allowed))

    def compute_standard_error(self, rows: Tensor) -> Tensor:
        """Return the standard error of the log-likelihood; infinity if undefined."""
        deviations = self._log_masses[rows].softmax(1) - 1 / N_ISLANDS
        errors = _estimate_variance(deviations).sqrt_()
        return errors.masked_fill_(self.log_likelihood()[rows].isinf(), math.inf)

    def compute_error_bound(self, rows: Tensor) -> Tensor:
        """Return a confidence bound on each row's largest error in a probability."""
        means, variances = self.estimate_marginals(rows)
        errors, beliefs = variances.sqrt_(), self.propagated.log_beliefs[:, rows].exp_()
        bp_bound = means.sub_(beliefs).abs_().add_(errors, alpha=Z_SCORE_WITH_BP)
        return bp_bound.minimum(Z_SCORE * errors).amax(0)

    def _compute_guides(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Return look-ahead ratios, and the column for each island of each row.

        If a belief collapsed, half of the islands use the initial messages. If either
        half misses a posterior mode, the halves disagree and the row does not converge.
        """
        propagated = self.propagated
        columns = torch.arange(len(rows), device=rows.device)
        collapsed_rows = rows[(collapsed := propagated.collapsed[rows])]
        columns = columns[:, None].repeat(1, N_ISLANDS)
        columns[collapsed, ::2] = (
            len(rows) + columns[: len(collapsed_rows), 1:2].clone()
        )
        messages = (
            propagated.messages[:, rows],
            propagated.initial_messages[:, collapsed_rows],
        )
        likelihoods = self.likelihoods[:, torch.cat([rows, collapsed_rows])]
        return self._smc.look_ahead(likelihoods, torch.cat(messages, 1)), columns

    def _run_filter(self, rows: Tensor, n: int, n_previous: int) -> None:
        smc, seed = self._smc, self._seed
        shared = not isinstance(seed, np.random.Generator)
        rng = np.random.default_rng(
            [seed, n_previous] if isinstance(seed, int) else seed
        )
        likelihoods = self.likelihoods[:, rows]
        particles = smc.sample_particles(
            *self._compute_guides(rows), n // N_ISLANDS, rng, shared
        )
        new = (particles.bits * math.log(2)).logsumexp(2)
        self._log_masses[rows] = pooled = self._log_masses[rows].logaddexp(new)
        weights = (new - pooled).exp_()[..., None]
        self._means[rows] = self._means[rows].lerp_(
            smc.estimate_marginals(particles, likelihoods), weights
        )
        if n_draws := self.draws.shape[2]:
            shape = len(self.draws) + 2, 1 if shared else len(rows), n_draws
            points = torch.from_numpy(rng.random(shape)).to(rows.device)
            points = points.expand(-1, len(rows), -1)
            new_fraction = (new.logsumexp(1) - pooled.logsumexp(1)).exp_()[:, None]
            drawn = smc.sample_codes(particles, likelihoods, points[1:])
            self.draws[:, rows] = drawn.where(
                points[0] < new_fraction, self.draws[:, rows]
            )


def _estimate_variance(terms: Tensor) -> Tensor:
    """Estimate the variance of a sum over the islands, from its centred terms."""
    return terms.square_().sum(1) * (N_ISLANDS / (N_ISLANDS - 1))
