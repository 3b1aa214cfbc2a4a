"""Division of a batch into plans, and the time spent on optimising each.

Costs are multiply-adds of the forward pass. Plans differ in floating-point rounding, so
for reproducibility no choice depends on a clock or on earlier calls.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..._distributions.network import Network
from ..._model.errors import IntractableError
from ..._model.evidence import Evidence
from ..._model.graph import find_reachable
from ..._model.messages import format_bytes
from ..._model.records import group_rows
from ..._model.types import MISSING, Codes, Integers
from .plan import (
    Goal,
    Plan,
    QuerySignature,
    find_required_tables,
    make_plan,
    make_query_signature,
)
from .tree import ROW

# Seconds per unit of cost on one core, including the backward pass.
SECONDS_PER_COST = 3e-9
# The cost of planning and recording a leaf, of its kernel calls, and of an annealing
# move.
LEAF_COST, CALL_COST, MOVE_COST = 60_000, 5000, 2500
# Each annealing stage has four times the moves of the previous one.
MIN_MOVES, MAX_MOVES = 2**9, 2**17
# A plan that exceeds `time_limit` by this factor is not worth annealing.
MAX_ANNEALING_GAIN = 1e4
# The number of groups into which a costly batch is split by missing-value pattern.
N_PARTS = 8
# Splitting off rows costs `COPY_COST` per leaf and row. It must save `SPLIT_PAYOFF`
# times the planning cost, since smaller chunks are slower.
COPY_COST, SPLIT_PAYOFF = 30, 3
# A generic plan, valid for any evidence, is reused up to these numbers of rows and
# variables and this cost, unless the query needs at most `MAX_TRIVIAL_TABLES` CPTs.
MAX_GENERIC_ROWS, MAX_GENERIC_VARIABLES, MAX_GENERIC_COST = 8, 100, 20_000
MAX_TRIVIAL_TABLES = 6
# A generic plan samples every variable by backtracking, which is slow for more draws.
MAX_GENERIC_DRAWS = 2**15


@dataclass(frozen=True)
class Planner:
    """Makes plans within `max_cells` of memory and `time_limit` seconds per row."""

    network: Network
    max_cells: int
    time_limit: float

    def split_query(
        self,
        evidence: Evidence,
        goal: Goal,
        targets: Sequence[int] = (),
        n_draws: int = 0,
    ) -> list[tuple[Plan, Integers | None]]:
        """Return plans and their rows (None for all), which cover the whole query.

        A subset of rows has more observed columns in common, and a subset of targets
        needs fewer CPTs.
        """
        jobs: list[tuple[Plan, Integers | None]] = []
        stack: list[Integers | None] = [None] * bool(len(evidence))
        while stack:
            batch = evidence if (rows := stack.pop()) is None else evidence.take(rows)
            signature = make_query_signature(self.network, batch, goal, targets)
            if n_draws <= MAX_GENERIC_DRAWS:
                signature = self._generalize_signature(signature, len(batch))
            plan = self.optimize_plan(signature, len(batch))
            if signature.sometimes_observed and (
                plan.cost > _estimate_overhead(plan) or not self.is_within_limits(plan)
            ):
                stack += [
                    part if rows is None else rows[part]
                    for part in _group_by_pattern(batch.codes)
                ]
            else:
                for part in self._enforce_limits(plan, len(batch)):
                    jobs += self._specialize_plan(part, evidence.codes, rows)
        return jobs

    def optimize_plan(
        self, signature: QuerySignature, n_rows: int, divisible: bool = True
    ) -> Plan:
        """Plan a query, annealing for a small fraction of its predicted time."""
        plan, n_moves = self._get_annealed_plan(signature, 0), MIN_MOVES
        while (
            n_moves <= MAX_MOVES
            and self.estimate_seconds(plan) < MAX_ANNEALING_GAIN * self.time_limit
        ):
            if divisible and signature.sometimes_observed:
                # The rows could be split instead.
                cost = min(plan.cost, _estimate_overhead(plan))
            else:  # cutset conditioning would repeat some of the work
                cost = plan.cost * max(plan.row_cells / max(self.max_cells, 1), 1)
            # Each temperature step also visits every node.
            if 8 * MOVE_COST * (n_moves + 2 * len(plan.leaves)) > cost * n_rows:
                break
            plan = self._get_annealed_plan(signature, n_moves, plan)
            n_moves *= 4
        return plan

    def choose_cutset(self, plan: Plan) -> Plan:
        """Move variables of the largest factors to the cutset until one row fits."""
        is_map = plan.signature.goal == "maximum"
        while (
            not self.fits_in_memory(plan)
            and self.estimate_seconds(plan) <= self.time_limit
        ):
            tree, cells = plan.tree, Counter[int]()
            for scope in tree.scopes:
                # Conditioning on a summed variable does not commute with the maximum.
                axes = scope & tree.maximised if is_map else scope
                cells.update(dict.fromkeys(axes - {ROW}, tree.count_cells(scope)))
            if not cells:
                break
            plan = plan.add_to_cutset(max(sorted(cells), key=cells.__getitem__))
        return plan

    def fits_in_memory(self, plan: Plan) -> bool:
        """Return whether a pass over one row is within `max_cells`."""
        return plan.row_cells + plan.table_cells <= self.max_cells

    def estimate_seconds(self, plan: Plan) -> float:
        """Predict the time of one row."""
        n_cases = math.prod(self.network.sizes[v] for v in plan.cutset)
        calls = CALL_COST * len(plan.leaves) * (n_cases - 1)
        return SECONDS_PER_COST * (plan.cost * n_cases + calls)

    def is_within_limits(self, plan: Plan) -> bool:
        """Return whether one row is within both `max_cells` and `time_limit`."""
        seconds = self.estimate_seconds(plan)
        return self.fits_in_memory(plan) and seconds <= self.time_limit

    def _specialize_plan(
        self, plan: Plan, codes: Codes, rows: Integers | None
    ) -> list[tuple[Plan, Integers | None]]:
        """Split off the rows that observe a variable of the costliest contractions."""
        n_rows = codes.shape[1] if rows is None else len(rows)
        min_gain = SPLIT_PAYOFF * _estimate_overhead(plan)
        if not plan.signature.sometimes_observed or plan.cost * n_rows <= min_gain:
            return [(plan, rows)]
        is_observed = (codes if rows is None else codes.take(rows, axis=1)) != MISSING
        n_observed = np.count_nonzero(is_observed, 1)
        gains = (plan.savings - COPY_COST * len(plan.leaves)) * n_observed
        if gains[v := int(gains.argmax())] <= min_gain:
            return [(plan, rows)]
        specialized = self.network.plans.take((plan, v)) or plan.observe_variable(v)
        self.network.plans.put((plan, v), specialized)
        if not self.fits_in_memory(specialized):
            return [(plan, rows)]
        row_indices = np.arange(n_rows) if rows is None else rows
        halves = (
            (specialized, row_indices[is_observed[v]]),
            (plan, row_indices[~is_observed[v]]),
        )
        return [
            job
            for part, indices in halves
            if len(indices)
            for job in self._specialize_plan(part, codes, indices)
        ]

    def _enforce_limits(self, plan: Plan, n_rows: int) -> list[Plan]:
        """Return plans within the limits, or raise `IntractableError`."""
        plans = [*map(self.choose_cutset, self._split_by_sink(plan, n_rows) or [plan])]
        seconds = sum(map(self.estimate_seconds, plans))
        if seconds <= self.time_limit and all(map(self.fits_in_memory, plans)):
            return plans
        needed = format_bytes(8 * (plan.row_cells + plan.table_cells))
        if self.estimate_seconds(plan) <= self.time_limit:
            cause = f"needs {needed} of memory for one row, far over memory_limit"
        else:
            cause = (
                f"would take about {self.estimate_seconds(plan):.2g} s and {needed} "
                f"of memory for one row; time_limit allows {self.time_limit:g} s"
            )
        raise IntractableError(
            f"Exact inference {cause}. Observe more variables, raise the limit, or "
            "use inference='approximate' or NeuralBNUnderstudy().distill(network)."
        )

    def _split_by_sink(self, plan: Plan, n_rows: int) -> list[Plan] | None:
        """Return a plan for each sink target and its ancestors, if that is cheaper.

        An unobserved child couples its parents only in the plan for its own marginal.
        """
        signature, overhead = plan.signature, _estimate_overhead(plan)
        seconds = self.estimate_seconds(plan)
        budget = seconds / SECONDS_PER_COST if self.fits_in_memory(plan) else math.inf
        if signature.goal != "marginals" or budget * n_rows < 2 * overhead:
            return None
        parents = self.network.scopes.__getitem__
        remaining, groups = set(signature.targets), []
        shared = find_reachable(signature.with_evidence, parents)
        for v in reversed(self.network.graph.order):
            if v in remaining and v not in shared:
                groups.append(remaining & (find_reachable([v], parents) | shared | {v}))
                remaining -= groups[-1]
        if len(groups) < 2 or len(groups) * overhead > budget * n_rows:
            return None
        plans = []
        for group in groups:
            targets = tuple(v for v in signature.targets if v in group)
            plans.append(
                self.optimize_plan(signature._replace(targets=targets), n_rows)
            )
            if sum(map(self.estimate_seconds, plans)) > min(seconds, self.time_limit):
                return None
        return plans

    def _generalize_signature(
        self, signature: QuerySignature, n_rows: int
    ) -> QuerySignature:
        """Return the generic signature if reusing its plan is faster than planning."""
        sizes = self.network.sizes
        if signature.goal in ("counts", "derivatives"):
            return signature
        if n_rows > MAX_GENERIC_ROWS or len(sizes) > MAX_GENERIC_VARIABLES:
            return signature
        if len(find_required_tables(self.network, signature)) <= MAX_TRIVIAL_TABLES:
            return signature
        varying = frozenset(v for v, size in enumerate(sizes) if size > 1)
        generic = signature._replace(
            always_observed=frozenset(), sometimes_observed=varying
        )
        plan = self.optimize_plan(generic, n_rows)
        cheap = plan.cost <= min(MAX_GENERIC_COST, _estimate_overhead(plan))
        return generic if cheap and self.is_within_limits(plan) else signature

    def _get_annealed_plan(
        self, signature: QuerySignature, n_moves: int, last: Plan | None = None
    ) -> Plan:
        """Return the cached or new plan from annealing `last` for `n_moves`."""
        key = signature, self.network.variables_with_zeros, n_moves
        plan = self.network.plans.take(key) or (
            replace(last, tree=last.tree.anneal_tree(n_moves))
            if last
            else make_plan(self.network, signature)
        )
        self.network.plans.put(key, plan)
        return plan


def _estimate_overhead(plan: Plan) -> float:
    """Return the cost of making and recording another such plan."""
    return LEAF_COST * len(plan.leaves)


def _group_by_pattern(codes: Codes) -> list[Integers]:
    """Group rows by number of missing values; equal patterns stay in one group."""
    first, patterns = group_rows(is_missing := codes == MISSING)
    ranks = np.argsort(np.argsort(is_missing[:, first].sum(0), kind="stable"))
    parts = ranks[patterns] * N_PARTS // len(first)
    return [np.flatnonzero(parts == part) for part in np.unique(parts)]
