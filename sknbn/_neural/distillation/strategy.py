"""Training on a teacher's samples, with its exact posteriors as soft targets."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, nn

from ..._distributions.network import Network
from ..._inference.exact.engine import ExactInference
from ..._inference.exact.sampling import AncestralSampler
from ..._inference.policy import can_distill_exactly
from ..._model.configurations import normalize_rows
from ..._model.evidence import Evidence
from ..strategies.plain import CrossEntropy, PlainStrategy, TrainingBatch

TEMPERATURE = 4
L1_WEIGHT = 0.2


class DistillationLoss(CrossEntropy):
    """Cross-entropy against soft targets, plus `L1_WEIGHT` times the absolute error.

    Without that term, a few large errors would outweigh many exact predictions.
    """

    def forward(self, log_probabilities: Tensor, targets: Tensor) -> Tensor:
        targets, loss_weights = targets.chunk(2, dim=1)
        error = (loss_weights * log_probabilities.exp() - targets).abs().sum()
        return super().forward(log_probabilities, targets) + L1_WEIGHT * error


@dataclass
class DistillationStrategy(PlainStrategy):
    """Uses exact posteriors as targets if they are fast, and else sampled states."""

    teacher: ExactInference

    @cached_property
    def has_soft_targets(self) -> bool:
        """Whether the targets are the teacher's exact posteriors."""
        return can_distill_exactly(self.teacher)

    def sample_rows(self, n_rows: int) -> Tensor:
        """Sample training rows; with soft targets, half from the tempered teacher.

        A sampled state is an unbiased target only in a row from the teacher itself.
        """
        if not self.has_soft_targets:
            return self.sample_typical_rows(n_rows)
        rare = self._tempered_sampler(-(-n_rows // 2), self.masks.generator)
        pairs = torch.stack([self.sample_typical_rows(rare.shape[1]), rare], dim=2)
        return pairs.flatten(1)[:, :n_rows]

    def sample_typical_rows(self, n_rows: int) -> Tensor:
        """Sample rows from the teacher."""
        return self._sampler(n_rows, self.masks.generator)

    def make_criterion(self) -> nn.Module:
        return DistillationLoss() if self.has_soft_targets else CrossEntropy()

    def make_validation_batch(self, rows: Tensor) -> TrainingBatch:
        if not self.has_soft_targets:
            return super().make_validation_batch(rows)
        states, (evidence, weights) = self.states, self.mask_rows(rows)
        posteriors = self.teacher.compute_marginals(
            Evidence(evidence.cpu().numpy()), states.order
        )
        weights = states.broadcast_to_states(weights)
        targets = weights * torch.from_numpy(posteriors).to(weights)
        return TrainingBatch([states.encode_codes(evidence)], [targets, weights])

    @cached_property
    def _sampler(self) -> AncestralSampler:
        return AncestralSampler(self.teacher.network, self.teacher.device)

    @cached_property
    def _tempered_sampler(self) -> AncestralSampler:
        network = temper_network(self.teacher.network)
        return AncestralSampler(network, self.teacher.device)


def temper_network(network: Network) -> Network:
    """Flatten the distributions, so that rare states are frequent. Zeros remain."""
    return network.with_parameters(
        [normalize_rows(p ** (1 / TEMPERATURE)) for p in network.parameters]
    )
