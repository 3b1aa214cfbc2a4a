"""The default student: loopy belief propagation with a learned correction."""

import torch
from torch import Tensor, nn

from ..._distributions.network import Network
from ..._inference.approximate.propagation import MAX_ROUNDS, BeliefPropagation
from ..._inference.approximate.states import StateLayout
from ..._inference.expansion import expand_small_distributions
from ..modules import PerceptronModule


class PropagationLayer(nn.Module):
    """`n_rounds` of belief propagation, from encoded evidence to log-beliefs.

    Large noisy-MAX nodes are factorized, and their auxiliary variables are unobserved.
    """

    def __init__(self, network: Network, n_rounds: int = MAX_ROUNDS) -> None:
        super().__init__()
        self.states = StateLayout(network.sizes)
        network = expand_small_distributions(network)
        #: The number of auxiliary variables in the longest chain.
        self.chain_length = max(d.n_auxiliary_variables for d in network.distributions)
        self.inner = BeliefPropagation(network.factorized)
        self.inner.n_rounds = n_rounds
        indices = self.inner.states.get_state_indices(self.states.order)
        self.indices = nn.Buffer(torch.tensor(indices), persistent=False)

    @property
    def n_rounds(self) -> int:
        """The number of rounds in a forward pass."""
        return self.inner.n_rounds

    def forward(self, evidence: Tensor) -> Tensor:
        if len(self.inner.states) == len(self.states):
            return self.inner(evidence)
        return self.inner(self._extend_evidence(evidence))[self.indices]

    def count_rounds_to_converge(self, evidence: Tensor, tolerance: float) -> int:
        """Return the rounds after which the mean error is below `tolerance`."""
        return self.inner.count_required_rounds(
            self._extend_evidence(evidence), tolerance
        )

    def _extend_evidence(self, evidence: Tensor) -> Tensor:
        extended = evidence.new_zeros(len(self.inner.states), evidence.shape[1])
        return extended.index_copy_(0, self.indices, evidence)


class ResidualBeliefPropagation(PerceptronModule):
    r"""Beliefs :math:`b` from the teacher's graph, corrected by an MLP :math:`f`.

    .. math:: \hat p = \mathrm{softmax}(\log b + f(b + e))

    An MLP is slow to learn products of many CPTs. Here it learns only the error that
    loops cause. Adding the encoded evidence :math:`e` distinguishes an observed
    variable from one whose belief is 1.
    """

    saved_name = "wired"  # fixed by the file format

    def __init__(
        self, propagation: PropagationLayer, width: int, generator: torch.Generator
    ) -> None:
        super().__init__(propagation.states.sizes.tolist(), width, generator)
        self.propagation = propagation

    def forward(self, evidence: Tensor) -> Tensor:
        log_beliefs = self.propagation(evidence)
        correction = self.perceptron(log_beliefs.exp().add_(evidence))
        return self.states.log_softmax(correction.add_(log_beliefs))

    def estimate_row_elements(self) -> int:
        return super().estimate_row_elements() + self.propagation.inner.cells
