"""A particle filter over the variables, guided by belief propagation.

Each row has several independent islands of particles (Vergé et al., 2015), whose
variance estimates the error. The last axes of a tensor are (rows, islands, particles),
possibly flattened.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._distributions.network import Network
from ..._model.types import Floats
from .lookahead import TINY, LookAhead, Step
from .propagation import BeliefPropagation

N_ISLANDS = 8
#: Stratified sampling in groups of `N_STRATA` needs a third of the particles of
#: independent sampling. Each group takes one of `N_SHUFFLES` precomputed permutations.
N_STRATA, N_SHUFFLES = 16, 2**12
# Every `RESAMPLING_STEPS`, an island is resampled if its relative effective sample size
# is below `MIN_ESS_FRACTION`. No ratio of counts equals it, so rounding has no effect.
RESAMPLING_STEPS, MIN_ESS_FRACTION = 8, 0.45
# In a smaller island, resampling adds as much variance as it removes.
MIN_RESAMPLED_PARTICLES = 64
# The floor of relative log2 weights; exp2 is slow on smaller values.
MIN_BITS = -200
# The number of variables whose outcomes are gathered at once.
VARIABLES_PER_GATHER = 16
# `index_copy_` copies by element, and this dtype packs four int32 cells into one.
PACKED_DTYPE = torch.complex128


class Particles(NamedTuple):
    """Finished particles."""

    #: For each variable and particle, the index in `LookAhead.outcomes`.
    cells: Tensor
    #: The log2 weights. The mean weight estimates P(evidence).
    bits: Tensor


class ParticleFilter:
    """Sequential Monte Carlo for a network, on a device.

    The CPTs need not be normalised. It uses float64, since a draw that rounding changed
    would make a row's result depend on its batch. The last `n_auxiliary` variables are
    sampled in chain order; see `_find_sampling_order`.
    """

    def __init__(
        self, network: Network, device: torch.device, n_auxiliary: int
    ) -> None:
        self.propagation = BeliefPropagation(network, torch.float64).to(device)
        self.states, self.device = self.propagation.states, device
        self.look_ahead = LookAhead(
            network, self.states, self.propagation.get_message_indices(), n_auxiliary
        )
        steps, sizes = self.look_ahead.steps, self.states.sizes
        self._groups = [
            (variables, self._get_state_indices(variables))
            for size in sorted(set(network.sizes))
            for variables in torch.nonzero(sizes == size)[:, 0].split(
                VARIABLES_PER_GATHER
            )
        ]
        #: The number of ratios that one particle reads, which determines its time.
        self.work = sum(step.size * len(step.tables) for step in steps)
        #: The approximate number of array elements for a row, and for a particle.
        self.row_cells = 3 * (self.look_ahead.n_cells + self.propagation.cells)
        self.particle_cells = (
            3 * (len(sizes) + len(steps))
            + 3 * max(len(step.tables) for step in steps)
            + (3 + 2 * VARIABLES_PER_GATHER) * max(network.sizes)
        )

    def sample_particles(
        self,
        ratios: Tensor,
        columns: Tensor,
        n: int,
        rng: np.random.Generator,
        shared: bool,
    ) -> Particles:
        """Sample `n` particles per island; if `shared`, rows share random numbers.

        `columns`, shaped (rows, islands), is the column of `ratios` for each island.
        """
        look_ahead, n_rows = self.look_ahead, len(columns)
        bits = ratios.new_zeros(n_rows, N_ISLANDS * n)
        cells = look_ahead.first[:, None].repeat(1, bits.numel())
        guides = columns.int()[..., None].repeat(1, 1, n)
        shape = len(look_ahead.steps), 1 if shared else n_rows, N_ISLANDS * n
        points = torch.from_numpy(_sample_stratified(rng, shape)).to(self.device)
        offsets, history = rng.random(len(look_ahead.steps)), []
        for t, step in enumerate(look_ahead.steps):
            bits += self._sample_variable(step, ratios, cells, guides, points[t])
            if n >= MIN_RESAMPLED_PARTICLES and (t + 1) % RESAMPLING_STEPS == 0:
                islands, ancestors = _resample_islands(bits.view(-1, n), offsets[t])
                if len(islands):
                    are_open = (look_ahead.first_steps <= t) & (
                        look_ahead.last_steps > t
                    )
                    _copy_from_ancestors(cells, are_open, islands, ancestors)
                    history.append((t, islands, ancestors))
        self._trace_ancestors(cells, history, n)
        return Particles(cells, bits.view(n_rows, N_ISLANDS, n))

    def estimate_marginals(self, particles: Particles, likelihoods: Tensor) -> Tensor:
        """Return each island's estimates, shaped (rows, islands, states)."""
        weights = _to_relative_weights(particles.bits)
        weights /= weights.sum(2, keepdim=True)
        n_rows, n = weights.shape[::2]
        # An observed variable needs no particles, which may be most of them.
        is_observed = self.states.sum_by_variable(likelihoods.sign()) == 1
        means = likelihoods.sign()[..., None].repeat(1, 1, N_ISLANDS)
        soft = (likelihoods != 1) & ~is_observed
        for variables, indices in self._groups:
            if not is_observed[indices].all():
                soft_weights = likelihoods[indices] if soft[indices].any() else None
                outcomes = self._gather_outcomes(
                    particles.cells[variables], len(indices), soft_weights
                )
                estimates = (
                    outcomes.view(*indices.shape, n_rows, -1, n).mul_(weights).sum(4)
                )
                means[indices] = means[indices].where(
                    is_observed[indices, :, None], estimates
                )
        return means.permute(1, 2, 0)

    def sample_codes(
        self, particles: Particles, likelihoods: Tensor, points: Tensor
    ) -> Tensor:
        """Return codes shaped (variables, rows, draws), from uniform `points`.

        `points` is shaped like the codes, with an extra entry that selects the
        particle.
        """
        cdf = _to_relative_weights(particles.bits.flatten(1)).cumsum(1)
        selected = torch.searchsorted(cdf, points[-1] * cdf[:, -1:], right=True)
        cells = particles.cells.view(len(particles.cells), len(cdf), -1)
        cells = cells.gather(2, selected.expand(len(cells), -1, -1))
        codes = torch.empty_like(cells, dtype=torch.long)
        for variables, indices in self._groups:
            soft_weights = likelihoods[indices]
            outcomes = self._gather_outcomes(
                cells[variables], len(indices), soft_weights
            )
            cdf = outcomes.view(*indices.shape, *selected.shape).cumsum(0)
            codes[variables] = (cdf[:-1] <= points[variables] * cdf[-1]).sum(0)
        return codes

    def _gather_outcomes(
        self, cells: Tensor, size: int, likelihoods: Tensor | None
    ) -> Tensor:
        """Return distributions over states (the first axis) for the given `cells`."""
        table = self.look_ahead.outcomes
        outcomes = table.new_empty(size, cells.numel())
        for state, values in enumerate(outcomes):
            torch.index_select(table[state:], 0, cells.view(-1), out=values)
        if likelihoods is not None:
            outcomes = outcomes.view(*likelihoods.shape, -1)
            outcomes *= likelihoods[..., None]
            outcomes /= outcomes.sum(0).clamp_(min=TINY)
        return outcomes

    def _get_state_indices(self, variables: Tensor) -> Tensor:
        indices = self.states.get_state_indices(variables.tolist())
        return variables.new_tensor(indices).view(len(variables), -1).T

    def _sample_variable(
        self, step: Step, ratios: Tensor, cells: Tensor, guides: Tensor, points: Tensor
    ) -> Tensor:
        """Sample one variable by its ratios, and return the log2 weight increment."""
        step_cells = cells.index_select(0, step.tables)
        begun = step_cells[: len(step_cells) - len(step.initial_cells)]
        begun = torch.add(guides.view(-1), begun, alpha=ratios.shape[1])
        cdf = ratios.new_empty(step.size, guides.numel())
        for state, log_weights in enumerate(cdf):
            terms = ratios[state:].view(-1).index_select(0, begun.view(-1))
            torch.sum(terms.view_as(begun), 0, out=log_weights)
        initial_cells = ratios[step.initial_cells].sum(0)[:, guides[..., :1]]
        cdf = cdf.view(step.size, *guides.shape).add_(initial_cells).flatten(2)
        best = cdf.amax(0)
        cdf.sub_(best).clamp_(min=MIN_BITS).exp2_()
        for state in range(1, step.size):  # several times as fast as cumsum
            cdf[state] += cdf[state - 1]
        states = (cdf[:-1] <= points * cdf[-1]).sum(0, dtype=torch.int32).view(-1)
        step_cells.add_(states).mul_(step.scale).add_(step.shift)
        cells.view(PACKED_DTYPE).index_copy_(
            0, step.tables, step_cells.view(PACKED_DTYPE)
        )
        torch.mul(states, self.look_ahead.max_size, out=cells[step.variable])
        return best.add_(cdf[-1].log2_())

    def _trace_ancestors(
        self, cells: Tensor, history: list[tuple[int, Tensor, Tensor]], n: int
    ) -> None:
        """Copy the cells of CPTs completed before a resampling from the ancestors."""
        lineage = torch.arange(n, device=self.device).repeat(cells.shape[1] // n, 1)
        moved, last_steps = torch.zeros_like(lineage[:, 0]), self.look_ahead.last_steps
        while history:
            t, islands, ancestors = history.pop()
            lineage[islands] = ancestors.gather(1, lineage[islands])
            islands = torch.nonzero(moved.index_fill_(0, islands, 1))[:, 0]
            since = history[-1][0] if history else -1
            _copy_from_ancestors(
                cells,
                (last_steps > since) & (last_steps <= t),
                islands,
                lineage[islands],
            )


def _to_relative_weights(bits: Tensor) -> Tensor:
    """Return weights relative to the maximum along the last axis."""
    return (bits - bits.amax(-1, keepdim=True)).clamp_(min=MIN_BITS).exp2_()


def _resample_islands(bits: Tensor, offset: float) -> tuple[Tensor, Tensor]:
    """Resample degenerate islands systematically; return them and the ancestors."""
    weights, n = _to_relative_weights(bits), bits.shape[1]
    means = weights.mean(1)
    is_degenerate = means.square() < MIN_ESS_FRACTION * weights.square().mean(1)
    islands = torch.nonzero(is_degenerate)[:, 0]
    if not len(islands):
        return islands, islands
    means = means[islands, None]
    bits[islands] = bits[islands].amax(1, keepdim=True) + means.log2()
    points = (torch.arange(n).to(bits) + offset) * means
    ancestors = torch.searchsorted(weights[islands].cumsum(1), points)
    return islands, ancestors.clamp_(max=n - 1)


def _copy_from_ancestors(
    cells: Tensor, tables: Tensor, islands: Tensor, ancestors: Tensor
) -> None:
    """Copy the cells of the masked `tables` from `ancestors`, within `islands`."""
    cells = cells.view(len(cells), -1, ancestors.shape[1])
    index = torch.nonzero(tables), islands
    cells[index] = cells[index].gather(2, ancestors.expand(len(index[0]), -1, -1))


def _sample_stratified(rng: np.random.Generator, shape: tuple[int, ...]) -> Floats:
    """Sample [0, 1), stratified in groups of `N_STRATA` along the last axis."""
    runs = *shape[:-1], shape[-1] // N_STRATA
    points = _get_permutations().take(rng.integers(N_SHUFFLES, size=runs), axis=0)
    points += rng.random((*runs, 1)) / N_STRATA
    return points.reshape(shape)


@cache
def _get_permutations() -> Floats:
    """Return permutations of the strata; indexing is much faster than shuffling."""
    strata = np.tile(np.arange(N_STRATA) / N_STRATA, (N_SHUFFLES, 1))
    return np.random.default_rng(0).permuted(strata, axis=1)
