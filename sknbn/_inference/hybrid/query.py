"""The steps of one query: divide the rows, solve their groups, and read the results."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from ..._distributions.base import ConditionalDistribution
from ..._distributions.hybrid import HybridNetwork
from ..._distributions.regression import ContinuousRegression
from ..._model.evidence import Evidence, make_batch_slices
from ..._model.types import Codes, Floats, Mask
from .groups import MAX_CELLS, Partition
from .importance import ImportanceSampler
from .nodes import compute_log_prob, sample_forward
from .observations import Observations
from .posterior import Particles, Posterior
from .solver import solve_groups


class Query:
    """One query, answered for a block of rows at a time."""

    def __init__(
        self, network: HybridNetwork, evidence: Evidence, sampler: ImportanceSampler
    ) -> None:
        self._network, self._evidence, self._sampler = network, evidence, sampler
        nodes = network.distributions
        self._is_gaussian = np.array([[_is_linear_gaussian(node)] for node in nodes])
        # Only these nodes can make evidence impossible.
        self._has_zeros = np.array([[_has_zeros(node)] for node in nodes])
        self._is_unconverged = np.zeros(len(evidence), bool)
        self._block = slice(0)

    @np.errstate(all="ignore")
    def summarize_targets(
        self,
        targets: Sequence[int],
        widths: Sequence[int],
        summarize_posterior: Callable[[Particles, int], Floats],
        summarize_value: Callable[[int, Floats], Floats] = lambda _, values: values,
    ) -> Floats:
        """Return `widths` numbers for each target, stacked; NaN if impossible."""
        out = np.empty((sum(widths), len(self._evidence)))

        def read(parts: dict[int, Floats], pending: Mask, posterior: Posterior) -> None:
            groups = posterior.groups
            mask = groups.is_member & pending[:, groups.rows]
            for role in groups.is_latent, ~groups.is_latent:
                for v, indices in groups.iterate_nodes(mask & role):
                    summary = summarize_posterior(
                        posterior.select_particles(v, indices), v
                    )
                    parts[v][:, groups.rows[indices]] = summary
                    pending[v, groups.rows[indices]] = False

        for block, observations in self._iterate_blocks():
            views = np.split(out[:, block], np.cumsum(widths))
            parts = dict(zip(targets, views, strict=False))
            for v, part in parts.items():
                part[:] = summarize_value(v, observations.values[v])
            pending = self._mark_targets(observations, targets)
            read_block = partial(read, parts, pending)
            log_evidence = observations.log_constant.copy()
            # Barren targets must not make the posteriors of the others approximate.
            if (is_deferred := pending & _find_deferred(observations)).any():
                is_target = pending & ~is_deferred
                log_evidence += self._solve_groups(
                    observations, is_target, read_block, exact_only=True
                )
            log_evidence += self._solve_groups(observations, pending.copy(), read_block)
            for v, view in zip(targets, views, strict=False):
                view[:] = np.where(log_evidence > -np.inf, parts[v], np.nan)
        return out

    @np.errstate(all="ignore")
    def compute_log_evidence(self) -> Floats:
        """Return each row's log P(evidence)."""
        out = np.empty(len(self._evidence))
        for block, observations in self._iterate_blocks():
            is_target = self._mark_targets(observations, ())
            out[block] = self._solve_groups(
                observations, is_target, lambda _: None, needs_total=True
            )
        return out

    @np.errstate(all="ignore")
    def sample(self, n: int, rng: np.random.Generator) -> Floats:
        """Return `n` completions of each row, shaped (variables, rows, n)."""
        out = np.empty((*self._evidence.codes.shape, n))

        def read(values: Floats, posterior: Posterior) -> None:
            groups = posterior.groups
            values[groups.variables, groups.rows] = posterior.sample(n, rng)

        for block, observations in self._iterate_blocks(n):
            values = observations.values[:, :, None].repeat(n, axis=2)
            is_target = np.isnan(observations.values) & ~observations.is_barren
            log_evidence = self._solve_groups(
                observations, is_target, partial(read, values)
            )
            is_possible = log_evidence > -np.inf
            values[:, ~is_possible] = observations.values[:, ~is_possible, None]
            is_barren = (observations.is_barren & is_possible).repeat(n, axis=1)
            sample_forward(
                self._network, values.reshape(len(values), -1), is_barren, rng
            )
            out[:, block] = values
        return out

    @np.errstate(all="ignore")
    def find_map(self, targets: Sequence[int]) -> Codes:
        """Return the codes, with the marginal MAP states of discrete `targets`."""
        out = self._evidence.codes.copy()

        def read(values: Floats, is_target: Mask, posterior: Posterior) -> None:
            cells = posterior.groups.variables, posterior.groups.rows
            if is_target[cells].any():
                values[cells] = posterior.find_map(is_target[cells])

        for block, observations in self._iterate_blocks():
            values = observations.values.copy()
            is_target = self._mark_targets(observations, targets)
            read_block = partial(read, values, is_target)
            log_evidence = self._solve_groups(
                observations, is_target, read_block, keeps_targets=True
            )
            for v in targets:
                out[v, block] = np.where(
                    log_evidence > -np.inf, values[v], out[v, block]
                )
        return out

    def _iterate_blocks(self, n_draws: int = 1) -> Iterator[tuple[slice, Observations]]:
        """Yield blocks of rows, and finally warn of unconverged rows."""
        evidence = self._evidence
        step = MAX_CELLS // max(len(evidence.codes) * n_draws, 1)
        for self._block in make_batch_slices(len(evidence), step):
            batch = evidence.take(self._block)
            yield self._block, Observations.from_evidence(self._network, batch)
        if self._is_unconverged.any():
            warnings.warn(
                f"The rows with index {evidence.format_rows(self._is_unconverged)} "
                f"have not converged after {self._sampler.max_particles:,} particles "
                "each, so their results may be inaccurate. Raise max_particles, or "
                "observe more variables.",
                ConvergenceWarning,
                stacklevel=2,
            )

    def _mark_targets(self, observations: Observations, targets: Sequence[int]) -> Mask:
        is_target = np.isin(np.arange(len(observations.values)), targets)
        return is_target[:, None] & np.isnan(observations.values)

    def _solve_groups(
        self,
        observations: Observations,
        is_target: Mask,
        read: Callable[[Posterior], None],
        *,
        exact_only: bool = False,
        keeps_targets: bool = False,
        needs_total: bool = False,
    ) -> Floats:
        """Pass posteriors to `read`, and return log P(evidence).

        Unless `needs_total`, that only shows whether the evidence is possible.
        """
        network, values = self._network, observations.values
        partition = Partition(observations, is_target, self._is_gaussian, keeps_targets)
        total, is_checked = (
            observations.log_constant.copy(),
            self._has_zeros | needs_total,
        )
        is_constant = is_checked & ~partition.is_member & ~np.isnan(values)
        for v in np.flatnonzero(is_constant.any(1)).tolist():
            if v not in network.fixed_values:
                rows = np.flatnonzero(is_constant[v])
                family = [values[u, rows] for u in network.graph.get_family(v)]
                total[rows] += compute_log_prob(network, v, family)
        is_selected = partition.sum_by_group(is_target | is_checked) > 0
        is_selected &= total[partition.rows] > -np.inf
        sampler = None if exact_only else self._sampler
        for posterior in solve_groups(partition, is_selected, read, sampler):
            rows = posterior.groups.rows
            np.add.at(total, rows, posterior.log_evidence)
            if isinstance(posterior, Particles) and posterior.is_converged is not None:
                self._is_unconverged[self._block][rows[~posterior.is_converged]] = True
        return total


def _find_deferred(observations: Observations) -> Mask:
    """Return the barren variables that descend from a missing continuous variable."""
    network, is_missing = observations.network, np.isnan(observations.values)
    is_deferred = np.zeros_like(is_missing)
    for v in network.graph.order:
        for u in network.graph.parents[v]:
            is_deferred[v] |= (
                is_missing[u] if u in network.bin_edges else is_deferred[u]
            )
        is_deferred[v] &= observations.is_barren[v]
    return is_deferred


def _is_linear_gaussian(distribution: object) -> bool:
    if not isinstance(distribution, ContinuousRegression):
        return False
    codes = [np.zeros(1) for size in distribution.parent_sizes if size]
    return distribution.to_linear_gaussian(codes, 1) is not None


def _has_zeros(distribution: object) -> bool:
    return (
        isinstance(distribution, ConditionalDistribution)
        and not distribution.parameters.all()
    )
