"""Adaptive sampling: add particles until each row converges, else try exactly."""

import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from sklearn.exceptions import ConvergenceWarning
from torch import Tensor

from ..._distributions.network import Network
from ..._model.errors import IntractableError
from ..._model.evidence import Evidence, make_batch_slices
from ..exact.engine import ExactInference
from .constraints import is_refuted
from .estimates import Estimates
from .particles import ParticleFilter

# The default budget of a row, in `ParticleFilter.work` (one or two seconds), and its
# minimum in particles.
MAX_WORK, MIN_BUDGET = 2**29, 2**12
# The minimum particle count if a belief collapsed, so that suppressed modes are found.
MIN_PARTICLES_IF_COLLAPSED = 2**11
CPU_ROWS, DEVICE_ROWS = 256, 2**14
#: A lower `memory_limit` is raised to this many bytes.
MIN_MEMORY = 2**24


class Task(NamedTuple):
    """A quantity to estimate. The last axis of a result is the rows."""

    compute_exact: Callable[[ExactInference, Evidence], Any]
    read: Callable[[Estimates], Tensor]
    #: Returns a mask of the given rows that have not converged.
    find_unconverged: Callable[[Estimates, Tensor], Tensor]
    impossible_value: float
    n_draws: int = 0


@dataclass(frozen=True)
class AdaptiveParticleSampler:
    """Runs tasks with a particle budget for each row."""

    network: Network
    #: The particle filter for ``network.factorized``.
    smc: ParticleFilter
    #: The fallback for single rows. Its `memory_limit` also applies to the particles.
    exact: ExactInference
    #: As for `Estimates`.
    seed: int | np.random.Generator
    min_particles: int
    max_particles: int | None
    #: Whether to suppress the `ConvergenceWarning`.
    quiet: bool

    def run_task(self, task: Task, evidence: Evidence, out: Any) -> Any:
        """Write each row's result to `out`, and warn of unconverged rows."""
        is_unconverged = np.zeros(len(evidence), bool)
        target_rows = CPU_ROWS if self.exact.device.type == "cpu" else DEVICE_ROWS
        # Half of the memory is for a run, and half for what is kept between runs.
        cells = max(self.exact.memory_limit, MIN_MEMORY) // 16
        max_rows = cells // Estimates.estimate_row_cells(self.smc, task.n_draws)
        with torch.inference_mode():
            for block in make_batch_slices(len(evidence), min(target_rows, max_rows)):
                batch = evidence.take(block)
                extended = self.network.extend_evidence(batch)
                estimates = Estimates(
                    self.smc, extended, cells, self.seed, task.n_draws
                )
                exact_results, unconverged = self._sample_until_converged(
                    task, batch, estimates
                )
                out[..., block] = task.read(estimates).cpu().numpy()
                for row, result in exact_results.items():
                    out[..., block][..., [row]] = result
                is_unconverged[block][unconverged] = True
        if is_unconverged.any() and not self.quiet:
            warnings.warn(
                f"The rows with index {evidence.format_rows(is_unconverged)} have not "
                f"converged after {self._budget:,} particles each, so their results "
                "may be inaccurate. Raise max_particles, or observe more variables.",
                ConvergenceWarning,
                stacklevel=2,
            )
        return out

    @property
    def _budget(self) -> int:
        return self.max_particles or max(MAX_WORK // self.smc.work, MIN_BUDGET)

    def _sample_until_converged(
        self, task: Task, evidence: Evidence, estimates: Estimates
    ) -> tuple[dict[int, Any], list[int]]:
        """Add particles; return exact results by row, and the unconverged rows."""
        rows = torch.arange(len(evidence), device=self.exact.device)
        estimates.add_particles(rows)
        zero_weight_rows = rows[estimates.log_likelihood().isinf()].tolist()
        exact_results = self._try_exact_inference(
            task, evidence, zero_weight_rows, may_be_impossible=True
        )
        rows = rows[[row for row in range(len(rows)) if row not in exact_results]]
        while len(rows):
            if (count := int(estimates.counts[rows[0]])) >= self.min_particles:
                collapsed = estimates.propagated.collapsed[rows]
                needs_more = collapsed & (count < MIN_PARTICLES_IF_COLLAPSED)
                rows = rows[needs_more | task.find_unconverged(estimates, rows)]
                if not len(rows) or count >= self._budget:
                    break
            estimates.add_particles(rows)
        unconverged = set(rows.tolist())
        untried = sorted(unconverged.difference(zero_weight_rows))
        exact_results |= self._try_exact_inference(
            task, evidence, untried, may_be_impossible=False
        )
        return exact_results, [*unconverged - exact_results.keys()]

    def _try_exact_inference(
        self,
        task: Task,
        evidence: Evidence,
        rows: Iterable[int],
        may_be_impossible: bool,
    ) -> dict[int, Any]:
        """Return exact results for tractable rows, optionally testing feasibility."""
        exact = replace(self.exact, memory_limit=self.exact.memory_limit // 2)
        network = self.network
        exact_results: dict[int, Any] = {}
        for row in rows:
            row_evidence = evidence.take(slice(row, row + 1))
            with suppress(IntractableError):
                # The CPTs with zeros may be tractable when the whole network is not.
                if may_be_impossible and (
                    is_refuted(
                        network.factorized, network.extend_evidence(row_evidence)
                    )
                    or not exact.find_possible_rows(row_evidence)
                ):
                    exact_results[row] = task.impossible_value
                else:
                    exact_results[row] = task.compute_exact(exact, row_evidence)
        return exact_results
