"""Exact inference for any number of rows, within limits on memory and time."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

import numpy as np
import torch

from ..._distributions.network import MAX_CACHED_CELLS, Network
from ..._model.errors import IntractableError
from ..._model.evidence import Evidence, make_batch_slices
from ..._model.random import make_torch_generator
from ..._model.types import MISSING, Codes, Floats, Mask
from ..base import Inference
from ..expansion import expand_small_distributions
from .conditioning import CutsetExecutor
from .direct import compute_direct_marginal
from .execution import PlanExecutor, Selection
from .plan import Goal, make_query_signature
from .planner import SECONDS_PER_COST, Planner
from .sampling import AncestralSampler
from .support import Support

MEMORY_LIMIT, TIME_LIMIT = 2**31, 10.0
# The fraction of `memory_limit` for caching the recorded passes of earlier calls.
CACHE_FRACTION = 1 / 16

#: An executor, its evidence, and the indices of that evidence in the whole batch.
Job: TypeAlias = tuple[PlanExecutor, Evidence, Selection]


@dataclass(frozen=True)
class ExactInference(Inference):
    """Variable elimination on a network, for one chunk of rows at a time."""

    network: Network
    device: torch.device = field(default=torch.device("cpu"))
    #: In bytes.
    memory_limit: int = MEMORY_LIMIT
    #: In predicted seconds for one row.
    time_limit: float = TIME_LIMIT
    #: The number of networks that divide the memory for cached passes.
    n_networks: int = 1

    @property
    def sizes(self) -> Sequence[int]:
        return self.network.sizes

    def compute_marginals(self, evidence: Evidence, targets: Sequence[int]) -> Floats:
        if len(evidence) == len(targets) == 1:
            network = expand_small_distributions(self.network)
            extended = network.extend_evidence(evidence)
            marginal = compute_direct_marginal(network.factorized, extended, *targets)
            if marginal is not None:
                return marginal
        starts = np.cumsum([0, *(self.sizes[v] for v in targets)]).tolist()
        support, jobs = self._plan_jobs(evidence, "marginals", targets)
        state_indices = {
            v: start + support.kept.get(v, np.arange(self.sizes[v]))
            for v, start in zip(targets, starts, strict=False)
        }
        out = np.zeros((starts[-1], len(evidence)))
        with torch.inference_mode():
            for job, batch, rows in jobs:
                marginals = job.compute_marginals(batch)
                if marginals.shape == out.shape and isinstance(rows, slice):
                    return marginals
                row_indices = np.arange(len(evidence))[rows]
                indices = [state_indices[v] for v in job.plan.signature.targets]
                out[np.ix_(np.concatenate(indices), row_indices)] = marginals
                out[:, row_indices[np.isnan(marginals[0])]] = np.nan
        return out

    @torch.inference_mode()
    def log_likelihood(
        self, evidence: Evidence, given: Evidence | None = None
    ) -> Floats:
        if given is not None:
            return self._apply_bayes_rule(evidence, given)
        return self._compute_scores(evidence, "likelihood")

    @torch.inference_mode()
    def sample(self, evidence: Evidence, n: int, rng: np.random.Generator) -> Codes:
        """Backtrack for the ancestors of the evidence; sample the rest ancestrally."""
        generator = make_torch_generator(rng, self.device)
        scores = np.empty(len(evidence))
        codes = np.empty((len(self.sizes), len(evidence), n), evidence.codes.dtype)
        support, jobs = self._plan_jobs(evidence, "likelihood", n_draws=n)
        for job, batch, rows in jobs:
            draws = job.sample_codes(
                batch, n, generator, batch_scores := np.empty(len(batch))
            )
            draws = draws[: len(codes)].reshape(len(codes), len(batch), n)
            scores[rows] = batch_scores
            if isinstance(rows, slice):
                codes = draws
            else:
                codes[:, rows] = draws
        support.decode_states(codes)
        flat = codes.reshape(len(codes), -1)
        sampler = AncestralSampler(self.network, self.device)
        # A row needs its codes, and a few floats for each state of one variable.
        row_bytes = len(codes) * codes.itemsize + 32 * max(self.sizes)
        max_rows = self.memory_limit // (2 * row_bytes)
        for block in make_batch_slices(flat.shape[1], max_rows):
            filled = torch.from_numpy(flat[:, block]).to(self.device)
            sampler.fill_missing(filled, generator)
            flat[:, block] = filled.cpu().numpy()
        codes[:, scores == -np.inf] = evidence.codes[:, scores == -np.inf, None]
        return flat

    @torch.inference_mode()
    def compute_map(self, evidence: Evidence, targets: Sequence[int]) -> Codes:
        codes, scores = np.empty_like(evidence.codes), np.empty(len(evidence))
        support, jobs = self._plan_jobs(evidence, "maximum", targets)
        for job, batch, rows in jobs:
            filled = job.compute_map(batch, batch_scores := np.empty(len(batch)))
            codes[:, rows], scores[rows] = filled[: len(codes)], batch_scores
        codes[[v for v in targets if support.network.sizes[v] == 1]] = 0
        support.decode_states(codes)
        codes[:, scores == -np.inf] = evidence.codes[:, scores == -np.inf]
        return codes

    @torch.inference_mode()
    def compute_expected_counts(
        self, evidence: Evidence, weights: Floats
    ) -> tuple[list[Floats], Floats]:
        """Return each distribution's expected statistics, and each row's log P.

        A variable with no evidence on it or on a descendant in any row gets zeros.
        """
        counts = [np.zeros(table.shape) for table in self.network.factorized.tables]
        scores = np.empty(len(weights))
        for job, batch, rows in self._plan_jobs(evidence, "counts")[1]:
            scores[rows] = job.add_counts(batch, weights[rows], counts)
        return self.network.collect_factor_statistics(counts), scores

    @torch.inference_mode()
    def compute_derivatives(self, evidence: Evidence) -> tuple[list[Floats], Floats]:
        """Return log dP(evidence)/d(CPT entry) for each CPT, and log P(evidence).

        Each array is shaped (rows, *table.shape), and is valid at zero entries too.
        A CPT with no evidence on its variable or a descendant is the constant 1.
        """
        if not self.network.is_tabular:
            expanded = Network.from_tables(self.network.graph, self.network.tables)
            return replace(self, network=expanded).compute_derivatives(evidence)
        shapes = [(len(evidence), *table.shape) for table in self.network.tables]
        logs, scores = [*map(np.empty, shapes)], np.empty(len(evidence))
        for job, batch, rows in self._plan_jobs(evidence, "derivatives")[1]:
            parts = job.compute_derivatives(batch, batch_scores := np.empty(len(batch)))
            for out, part in zip([*logs, scores], [*parts, batch_scores], strict=True):
                out[rows] = part
        return logs, scores

    @torch.inference_mode()
    def find_possible_rows(self, evidence: Evidence) -> Mask:
        """Return which rows have positive probability, using only CPTs with zeros."""
        return self._compute_scores(evidence, "marginals") > -np.inf

    def estimate_cost(
        self, evidence: Evidence, goal: Goal, targets: Sequence[int] = ()
    ) -> float:
        """Return the multiply-adds per row of one plan; infinity over the limits."""
        network = self._select_network(goal)
        support, planner, evidence = self._make_planner(network, evidence, goal)
        signature = make_query_signature(support.network, evidence, goal, targets)
        plan = planner.choose_cutset(
            planner.optimize_plan(signature, 1, divisible=False)
        )
        if not planner.is_within_limits(plan):
            return math.inf
        return planner.estimate_seconds(plan) / SECONDS_PER_COST

    def estimate_worst_cost(self) -> float:
        """Return the cost of all marginals when any variable may be missing."""
        variables = range(len(self.sizes))
        codes = np.array([[0, MISSING]] * len(variables))
        network = self._select_network("marginals")
        network.factorized.get_derived(Support.from_network).decode_states(codes)
        return self.estimate_cost(Evidence(codes), "marginals", variables)

    def _select_network(self, goal: Goal) -> Network:
        # The sufficient statistics of a distribution are counts of its own factors.
        if goal == "counts":
            return self.network
        return expand_small_distributions(self.network)

    def _make_planner(
        self, network: Network, evidence: Evidence, goal: Goal
    ) -> tuple[Support, Planner, Evidence]:
        """Return the support of `network`, its planner, and `evidence` in its codes."""
        # Zeros change at every EM step, and derivatives are needed at zeros too.
        if goal in ("counts", "derivatives"):
            support = Support(network.factorized, {})
        else:
            support = network.factorized.get_derived(Support.from_network)
        max_cells = int(self.memory_limit * (1 - CACHE_FRACTION)) // 8
        planner = Planner(support.network, max_cells, self.time_limit)
        return (
            support,
            planner,
            support.encode_states(network.extend_evidence(evidence)),
        )

    def _compute_scores(self, evidence: Evidence, goal: Goal) -> Floats:
        scores = np.empty(len(evidence))
        for job, batch, rows in self._plan_jobs(evidence, goal)[1]:
            scores[rows] = job.compute_scores(batch)
        return scores

    def _plan_jobs(
        self,
        evidence: Evidence,
        goal: Goal,
        targets: Sequence[int] = (),
        n_draws: int = 0,
    ) -> tuple[Support, Iterator[Job]]:
        """Return jobs that cover all rows, and the support whose codes they use."""
        network = self._select_network(goal)
        support, planner, encoded = self._make_planner(network, evidence, goal)
        try:
            plans = planner.split_query(encoded, goal, targets, n_draws)
        except IntractableError:
            if network is self.network:
                raise
            # Only in factorized form does a negative finding decouple its causes.
            support, planner, encoded = self._make_planner(self.network, evidence, goal)
            plans = planner.split_query(encoded, goal, targets, n_draws)
        cache_cells = min(self.memory_limit // 8 - planner.max_cells, MAX_CACHED_CELLS)
        options = self.device, planner.max_cells, cache_cells // self.n_networks
        return support, (
            (
                (CutsetExecutor if plan.cutset else PlanExecutor)(
                    support.network, plan, *options
                ),
                encoded if rows is None else encoded.take(rows),
                slice(None) if rows is None else rows,
            )
            for plan, rows in plans
        )
