"""The teacher's posterior marginals, for many rows at a time."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from .._distributions.network import Network
from .._inference.exact.engine import ExactInference
from .._inference.policy import is_exact_fast
from .._model.evidence import Evidence, get_code_dtype
from .._model.types import MISSING
from .._neural.distillation.module import PropagationLayer
from .._neural.targets import Targets

# Belief propagation that has not converged by then usually oscillates.
PROPAGATION_ROUNDS = 12


@dataclass(frozen=True)
class TeacherMarginals:
    """Exact marginals if they are fast, and else loopy belief propagation.

    Stacking uses the same method, so the ensemble weights account for its errors.
    """

    exact: ExactInference

    @cached_property
    def is_exact(self) -> bool:
        """Whether every marginal is exact."""
        return is_exact_fast(self.exact)

    def predict_log_proba(self, codes: Tensor, targets: Targets) -> Tensor:
        """Return the targets' log-probabilities; NaN if a row is found impossible."""
        variables = targets.variables
        if self.is_exact:
            return self._compute_exact(codes, variables)
        shape = len(targets.states), codes.shape[1]
        log_proba = codes.new_empty(shape, dtype=torch.float32)
        pending = torch.ones_like(codes[0], dtype=torch.bool)
        if len(variables) == 1:
            for separator, rows in self._find_separating_sets(codes, *variables):
                if (rows := rows & pending).any():
                    reduced = torch.full_like(codes[:, rows], MISSING)
                    reduced[separator] = codes[:, rows][separator]
                    log_proba[:, rows] = self._compute_exact(reduced, variables)
                    pending &= ~rows
        if pending.any():
            layer = self.exact.network.get_derived(_make_propagation, self.exact.device)
            log_beliefs = layer(layer.states.encode_codes(codes[:, pending]))
            log_proba[:, pending] = log_beliefs[targets.state_indices]
        return log_proba

    def _find_separating_sets(
        self, codes: Tensor, target: int
    ) -> list[tuple[list[int], Tensor]]:
        """Return sets that d-separate `target` from other evidence, and in which rows.

        They are the Markov blanket, and the parents if nothing later in topological
        order is observed. Given either, exact inference needs only a few CPTs.
        """
        network, is_observed = self.exact.network, codes != MISSING
        families = (scope for scope in network.scopes if target in scope)
        blanket = sorted(set().union(*families) - {target})
        parents, order = list(network.graph.parents[target]), network.graph.order
        has_later_evidence = is_observed[order[order.index(target) :]].any(0)
        return [
            (blanket, is_observed[blanket].all(0)),
            (parents, is_observed[parents].all(0) & ~has_later_evidence),
        ]

    def _compute_exact(self, codes: Tensor, targets: Sequence[int]) -> Tensor:
        dtype = get_code_dtype(self.exact.sizes)
        evidence = Evidence(codes.cpu().numpy().astype(dtype))
        posteriors = torch.from_numpy(self.exact.compute_marginals(evidence, targets))
        return posteriors.log_().to(codes.device, torch.float32)


def _make_propagation(network: Network, device: torch.device) -> PropagationLayer:
    layer = PropagationLayer(network)
    # Messages also have to cross the longest chain of auxiliary variables.
    layer.inner.n_rounds = PROPAGATION_ROUNDS + layer.chain_length
    return layer.to(device)
