"""The budgets that select between exact and approximate inference.

Each choice compares the predicted cost of an exact plan with a budget below. No choice
depends on a clock, so the same call always takes the same method. Costs are in
multiply-adds, of which one core does about a billion a second.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TypeVar

import numpy as np
import torch

from .._distributions.hybrid import HybridNetwork
from .._distributions.network import Network
from .._model.errors import IntractableError
from .._model.evidence import Evidence
from .._model.records import Records
from .._model.types import Codes, Floats
from .approximate.engine import ApproximateInference
from .base import Inference
from .exact.engine import MEMORY_LIMIT, TIME_LIMIT, ExactInference
from .hybrid.engine import HybridInference

# The predicted time of exact inference for one row of a query.
QUERY_SECONDS = 1.0
# The predicted time of exact sampling for one row; beyond it, particles are faster.
SAMPLING_SECONDS = 0.01
# For one row of bulk predictions, and for one of the millions of rows of distillation.
BULK_COST, TRAINING_COST = 500_000, 100_000
# For one E-step on a graph that the user gave, and on a learned one.
GIVEN_GRAPH_COST, LEARNED_GRAPH_COST = 1e9, 2e7
# An E-step is also within budget if it costs at most this for each cell of the data.
COST_PER_DATA_CELL = 50

Result = TypeVar("Result")


@dataclass(frozen=True)
class InferencePolicy:
    """An estimator's inference options."""

    allows_approximation: bool = False
    device: torch.device = field(default=torch.device("cpu"))
    memory_limit: int = MEMORY_LIMIT
    time_limit: float = TIME_LIMIT
    seed: int = 0
    max_particles: int | None = None

    def make_exact(self, network: Network, n_networks: int = 1) -> ExactInference:
        """Return exact inference; `n_networks` share the memory for cached passes."""
        return ExactInference(
            network, self.device, self.memory_limit, self.time_limit, n_networks
        )

    def make_inference(self, network: Network | HybridNetwork) -> Inference:
        """Return the method that answers queries."""
        if isinstance(network, HybridNetwork):
            return HybridInference(network, self.seed, self.max_particles)
        exact = self.make_exact(network)
        if self.allows_approximation:
            return select_inference(exact, self.seed, self.max_particles)
        return exact

    def select_em(
        self, requested: str, network: Network, records: Records, dag_is_given: bool
    ) -> str:
        """Return "exact" or "stochastic" EM, given either of those or "auto"."""
        # The Gibbs sampler of stochastic EM estimates full CPTs.
        if requested == "exact" or not network.is_tabular:
            return "exact"
        incomplete = records.filter_rows(~records.find_complete_rows())
        if not incomplete.weights.size:
            return "exact"
        if requested == "stochastic":
            return requested
        evidence = Evidence(incomplete.merge_duplicates().codes)
        row_cost = self.make_exact(network).estimate_cost(evidence, "counts")
        budget = GIVEN_GRAPH_COST if dag_is_given else LEARNED_GRAPH_COST
        budget = max(budget, COST_PER_DATA_CELL * records.codes.size)
        return "exact" if row_cost * len(evidence) <= budget else "stochastic"


def select_inference(
    exact: ExactInference, seed: int, max_particles: int | None = None
) -> "AdaptiveInference":
    """Return inference that is exact within `QUERY_SECONDS`, and else approximate."""
    time_limited = _limit_time(exact, QUERY_SECONDS)
    return AdaptiveInference(
        exact, ApproximateInference(time_limited, seed, max_particles)
    )


def is_exact_fast(exact: ExactInference) -> bool:
    """Return whether all marginals, under any evidence, are within `BULK_COST`."""
    return exact.estimate_worst_cost() <= BULK_COST


def can_distill_exactly(exact: ExactInference) -> bool:
    """Return whether all marginals, under any evidence, are within `TRAINING_COST`."""
    return exact.estimate_worst_cost() <= TRAINING_COST


def can_check_evidence(exact: ExactInference, evidence: Evidence) -> bool:
    """Return whether testing `evidence` for impossible rows is within `BULK_COST`."""
    return exact.estimate_cost(evidence, "marginals") <= BULK_COST


def can_count_exactly(exact: ExactInference, evidence: Evidence) -> bool:
    """Return whether expected statistics for `evidence` are within the limits."""
    return exact.estimate_cost(evidence, "counts") < math.inf


@dataclass(frozen=True)
class AdaptiveInference(Inference):
    """Exact inference if the network allows it, and else approximate inference.

    Only `sample` also considers the evidence. The other methods' result for a row is
    therefore independent of its batch.
    """

    exact: ExactInference
    approximate: ApproximateInference

    @property
    def sizes(self) -> Sequence[int]:
        return self.exact.sizes

    @cached_property
    def is_exact(self) -> bool:
        """Whether exact inference is within `QUERY_SECONDS` under any evidence."""
        return self.approximate.exact.estimate_worst_cost() < math.inf

    def compute_marginals(self, evidence: Evidence, targets: Sequence[int]) -> Floats:
        return self._run(lambda method: method.compute_marginals(evidence, targets))

    def log_likelihood(
        self, evidence: Evidence, given: Evidence | None = None
    ) -> Floats:
        return self._run(lambda method: method.log_likelihood(evidence, given))

    def sample(self, evidence: Evidence, n: int, rng: np.random.Generator) -> Codes:
        # Samples are random, so the batch may decide: often little is observed.
        exact = _limit_time(self.exact, SAMPLING_SECONDS)
        is_fast = bool(len(evidence)) and (
            exact.estimate_cost(evidence, "likelihood") < math.inf
        )
        return self._run(lambda method: method.sample(evidence, n, rng), is_fast)

    def compute_map(self, evidence: Evidence, targets: Sequence[int]) -> Codes:
        return self._run(lambda method: method.compute_map(evidence, targets))

    def compute_joint(self, evidence: Evidence, variables: Sequence[int]) -> Floats:
        return self._run(lambda method: method.compute_joint(evidence, variables))

    def _run(
        self, call: Callable[[Inference], Result], is_fast: bool = False
    ) -> Result:
        if is_fast or self.is_exact:
            # Marginal MAP can be intractable although the marginals are not.
            with suppress(IntractableError):
                return call(self.exact)
        return call(self.approximate)


def _limit_time(exact: ExactInference, seconds: float) -> ExactInference:
    return replace(exact, time_limit=min(exact.time_limit, seconds))
