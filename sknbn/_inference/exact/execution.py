"""Execution of one plan over many rows, in chunks."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from ..._distributions.network import Network
from ..._model.evidence import Evidence, make_batch_slices
from ..._model.types import Codes, Floats, Integers
from .backtrack import backtrack_states
from .forward_backward import ForwardBackwardPass
from .plan import Plan

# A CPU is fastest on chunks that fit its cache but have enough rows for SIMD.
CACHED_CELLS, MIN_ROWS, MAX_ROWS = 2**21, 64, 8192
# Plans with many small factors need larger chunks to amortise the call overhead.
FACTOR_CELLS, MAX_CHUNK_CELLS = 2**14, 2**24

MAX_DRAWS = 2**15

#: Rows of a batch: a slice if they are consecutive, otherwise their indices.
Selection: TypeAlias = slice | Integers


@dataclass(frozen=True)
class PlanExecutor:
    """Runs a plan on a device in `max_cells`, caching passes in `cache_cells`.

    A `scores` argument receives each row's log P(evidence), which is minus infinity for
    an impossible row.
    """

    network: Network
    plan: Plan
    device: torch.device
    max_cells: int
    cache_cells: int

    def compute_marginals(
        self, evidence: Evidence, scores: Floats | None = None
    ) -> Floats:
        """Return the posteriors of the plan's targets."""
        n_states = sum(self.network.sizes[v] for v in self.plan.signature.targets)
        out = np.empty((n_states, len(evidence)))
        for chunk, n, tree_pass in self._run_chunks(evidence, scores):
            if tree_pass.log:
                tree_pass.marginals.masked_fill_(~tree_pass.is_valid, torch.nan)
            out[:, chunk] = _to_numpy(tree_pass.marginals, n)
        return out

    def compute_scores(self, evidence: Evidence) -> Floats:
        """Return each row's log P(evidence)."""
        for _ in self._run_chunks(evidence, scores := np.empty(len(evidence))):
            pass
        return scores

    def sample_codes(
        self, evidence: Evidence, n: int, generator: torch.Generator, scores: Floats
    ) -> Codes:
        """Repeat each row `n` times, and sample the variables of the plan."""
        codes, row_indices = evidence.codes.repeat(n, axis=1), np.arange(len(evidence))
        for chunk, n_rows, tree_pass in self._run_chunks(evidence, scores):
            n_draws = n_rows * n * any(leaf.free for leaf in self.plan.leaves)
            # A draw holds a state for each variable, and a few copies of its terms.
            max_draws = self.max_cells // self.plan.row_cells // 2
            for block in make_batch_slices(n_draws, min(max_draws, MAX_DRAWS)):
                rows, draw_indices = np.divmod(np.arange(*block.indices(n_draws)), n)
                states = backtrack_states(
                    tree_pass, torch.from_numpy(rows).to(self.device), generator
                )
                indices: Any = row_indices[chunk][rows] * n + draw_indices
                if isinstance(chunk, slice):  # a slice is several times faster
                    indices = slice(indices[0], indices[-1] + 1)
                _write_states(codes, indices, states)
        return codes

    def compute_map(self, evidence: Evidence, scores: Floats) -> Codes:
        """Return the codes with MAP states for the maximised variables."""
        codes = evidence.codes.copy()
        for chunk, n, tree_pass in self._run_chunks(evidence, scores):
            rows = torch.arange(n, device=self.device)
            _write_states(codes, chunk, backtrack_states(tree_pass, rows))
        return codes

    def add_counts(
        self, evidence: Evidence, weights: Floats, counts: Sequence[Floats]
    ) -> Floats:
        """Add to each table's expected counts, and return the scores."""
        scores = np.empty(len(evidence))
        for _ in self._run_chunks(evidence, scores, weights, counts):
            pass
        return scores

    def compute_derivatives(self, evidence: Evidence, scores: Floats) -> list[Floats]:
        """Return each row's log dP(evidence)/d(CPT entry), for each CPT."""
        network, row_indices = self.network, np.arange(len(evidence))
        logs = [np.full((len(evidence), *t.shape), -np.inf) for t in network.tables]
        # A row that underflows is run again in log space, and overwritten.
        for chunk, n, tree_pass in self._run_chunks(evidence, scores):
            for leaf, values in tree_pass.compute_derivatives():
                v, rows = leaf.variable, row_indices[chunk]
                axes = [1 + network.scopes[v].index(u) for u in leaf.sliced + leaf.free]
                view = logs[v].reshape(-1, *network.arrays[v].shape).transpose(0, *axes)
                codes = (evidence.codes[u, rows] for u in leaf.sliced)
                view[rows, *codes] = values[:n].cpu().numpy()
        return logs

    def _run_chunks(
        self,
        evidence: Evidence,
        scores: Floats | None,
        weights: Floats | None = None,
        counts: Sequence[Floats] = (),
    ) -> Iterator[tuple[Selection, int, ForwardBackwardPass]]:
        """Yield a pass for each chunk; repeat underflowed rows in log space."""
        evidence, rows = Evidence(evidence.codes, evidence.likelihoods), None
        for log in (True,) if self.plan.signature.goal == "maximum" else (False, True):
            n_rows = len(evidence if rows is None else rows)
            size = math.ceil(n_rows / math.ceil(n_rows / self._get_max_rows()))
            is_valid = np.empty(n_rows, bool)
            with self._acquire_pass(size, log, n_rows) as tree_pass:
                for block in make_batch_slices(n_rows, size):
                    chunk = block if rows is None else rows[block]
                    n = len(batch := evidence.take(chunk))
                    tree_pass.run_chunk(
                        batch, None if weights is None else weights[chunk]
                    )
                    is_valid[block] = _to_numpy(tree_pass.is_valid, n)
                    if scores is not None:
                        scores[chunk] = _to_numpy(tree_pass.log_likelihood(), n)
                    yield chunk, n, tree_pass
                if counts:
                    tree_pass.add_counts(counts)
            if is_valid.all():
                return
            rows = np.flatnonzero(~is_valid) if rows is None else rows[~is_valid]

    @contextmanager
    def _acquire_pass(
        self, size: int, log: bool, n_rows: int
    ) -> Iterator[ForwardBackwardPass]:
        """Yield a cached or new pass, then cache it or free its memory."""
        cache, plan = self.network.sweeps, self.plan
        key = plan, size, self.device, log
        # The Python objects take about a thousand cells per leaf.
        cells = plan.auxiliary_cells * size + plan.table_cells + 1024 * len(plan.leaves)
        is_cached = cells + plan.working_set * size <= self.cache_cells
        is_cached &= plan.signature.goal != "counts"
        tree_pass = cache.take(key) or ForwardBackwardPass(
            self.network, *key, is_cached or n_rows > size
        )
        yield tree_pass
        if is_cached:
            cache.put(key, tree_pass, cells + tree_pass.tape.n_cells, self.cache_cells)
        else:
            tree_pass.close()

    def _get_max_rows(self) -> int:
        plan = self.plan
        max_rows = (self.max_cells - plan.table_cells) // plan.row_cells
        if plan.signature.goal in ("likelihood", "maximum"):  # leave room to backtrack
            max_rows = max(max_rows // 2, 1)
        if self.device.type == "cpu":
            cells = plan.working_set + sum(
                self.network.sizes[v] for v in plan.signature.targets
            )
            amortized = min(FACTOR_CELLS * len(plan.tree.scopes), MAX_CHUNK_CELLS)
            max_rows = min(
                max_rows, max(max(CACHED_CELLS, amortized) // cells, MIN_ROWS), MAX_ROWS
            )
        return max_rows


def _to_numpy(values: Tensor, n_rows: int) -> Any:
    return values.cpu().numpy()[..., :n_rows]


def _write_states(codes: Codes, rows: Selection, states: Mapping[int, Tensor]) -> None:
    for v, values in states.items():
        codes[v, rows] = values.cpu().numpy()
