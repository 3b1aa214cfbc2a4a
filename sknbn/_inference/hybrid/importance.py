"""Adaptive importance sampling with quasi-random points.

Each round fits a `Proposal` to all earlier particles, with the largest weights clipped
so that it narrows gradually (Koblents and Miguez, 2015). Rounds are pooled in
proportion to their effective sample sizes. In one or two dimensions the Sobol points
make this a quadrature rule, whose error is well below the Monte Carlo bound.

The fitted proposal has one mode in each continuous variable. A minor mode that is
narrow and far from the main one can be lost, which the effective size does not show.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.stats import qmc

from ..._model.types import Floats, Integers
from .groups import MAX_CELLS, Groups
from .posterior import Particles, normalize_weights
from .proposal import Draws, Proposal

# The number of weights to clip, as a fraction of the first round. Fewer narrow the
# proposal faster, and lose minor modes more often.
CLIPPED_FRACTION = 0.25


class Pool(NamedTuple):
    """The particles of all rounds so far."""

    draws: Draws
    #: Shaped (groups, particles); each round's are scaled to its effective sample size.
    log_weights: Floats
    #: The sum of those sizes, for each group.
    total_size: Floats

    def take(self, indices: Integers | slice) -> "Pool":
        """Select groups."""
        draws = Draws(*(field[:, indices] for field in self.draws))
        return Pool(draws, self.log_weights[indices], self.total_size[indices])


@dataclass(frozen=True)
class ImportanceSampler:
    """Adds particles to each group until it reaches `min_effective_size`."""

    min_effective_size: float
    max_particles: int
    seed: int
    #: Makes groups independent. By default they have common random numbers.
    rng: np.random.Generator | None = None

    @property
    def initial_particles(self) -> int:
        """The size of the first rounds."""
        return _floor_power_of_two(min(self.min_effective_size, self.max_particles))

    def estimate_posteriors(
        self, groups: Groups, pool: Pool | None = None
    ) -> Iterator[Particles]:
        """Yield the posteriors of subsets of `groups`, as they finish."""
        pool = self._add_round(groups, pool)
        weights, log_total = normalize_weights(pool.log_weights)
        is_converged = 1 / (weights**2).sum(1) >= self.min_effective_size
        is_finished = is_converged | (weights.shape[1] >= self.max_particles)
        if len(indices := np.flatnonzero(is_finished)):
            yield Particles(
                groups.take(indices),
                (log_total - np.log(pool.total_size))[indices],
                pool.draws.values[:, indices],
                weights[indices],
                is_converged=is_converged[indices],
            )
        indices = np.flatnonzero(~is_finished)
        step = max(MAX_CELLS // (2 * pool.draws.values[:, 0].size), 1)
        batches = [indices[i : i + step] for i in range(0, len(indices), step)]
        pending = [(groups.take(batch), pool.take(batch)) for batch in batches]
        del pool, weights
        while pending:
            yield from self.estimate_posteriors(*pending.pop())

    def _add_round(self, groups: Groups, pool: Pool | None) -> Pool:
        if pool is None:
            n_earlier, proposal = 0, Proposal.make_initial(groups)
        else:
            n_earlier = pool.log_weights.shape[1]
            n_clipped = int(CLIPPED_FRACTION * self.initial_particles)
            weights = _clip_weights(pool.log_weights, n_clipped + len(groups.variables))
            proposal = Proposal.fit(groups, pool.draws, weights)
        n_particles = _floor_power_of_two(max(self.initial_particles, n_earlier / 2))
        shape = 2, len(groups.variables), len(groups), n_particles
        uniforms = _make_points(shape[1], n_particles, self.seed, n_earlier)
        if self.rng is not None:
            uniforms = (uniforms + self.rng.random((*shape[:3], 1))) % 1
        draws, log_weights = proposal.draw_particles(np.broadcast_to(uniforms, shape))
        size = np.nan_to_num(1 / (normalize_weights(log_weights)[0] ** 2).sum(1), nan=1)
        log_weights += np.log(size / n_particles)[:, None]
        if pool is None:
            return Pool(draws, log_weights, size)
        return Pool(
            Draws(*map(np.dstack, zip(pool.draws, draws, strict=True))),
            np.hstack([pool.log_weights, log_weights]),
            pool.total_size + size,
        )


def _floor_power_of_two(number: float) -> int:
    return 2 ** int(math.log2(number))


def _make_points(n_slots: int, n_points: int, seed: int, offset: int) -> Floats:
    """Return scrambled Sobol points in (0, 1), shaped (2, slots, 1, points)."""
    sobol = qmc.Sobol(2 * n_slots, seed=np.random.default_rng([seed, offset]))
    points = sobol.random(n_points).T + 0.5 / 2**sobol.bits
    # The first dimensions are the most uniform, so they decide the values.
    return points.reshape(2, n_slots, 1, n_points)[::-1]


def _clip_weights(log_weights: Floats, n_clipped: int) -> Floats:
    """Return normalized weights, of which the largest `n_clipped` are made equal."""
    n_particles = log_weights.shape[1]
    rank = max(n_particles - n_clipped, 0)
    limit = np.partition(log_weights, rank, axis=1)[:, rank, None]
    clipped = np.where(
        log_weights > -np.inf, (log_weights - limit).clip(max=0), -np.inf
    )
    return np.nan_to_num(normalize_weights(clipped)[0], nan=1 / n_particles)
