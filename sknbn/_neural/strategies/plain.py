"""NN: predict a random subset of each row from the rest (section 3.1 of the paper)."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..._inference.approximate.states import StateLayout
from ..._model.random import sample_uniform
from ..._model.types import MISSING


class TrainingBatch(NamedTuple):
    """Inputs and targets for n rows, as lists of tensors of shape (features, n).

    A minibatch takes the same rows from every tensor of a list, and concatenates them
    along the last axis.
    """

    inputs: list[Tensor]
    #: Each state's target probability, times its variable's loss weight.
    targets: list[Tensor]


@dataclass(frozen=True)
class MaskSampler:
    """Randomly partitions each row's variables into evidence and targets."""

    generator: torch.Generator
    #: The probability of being a target. If None, it is sampled for each row.
    probability: float | None = None
    #: A sampled probability is uniform to this power; a higher one masks fewer values.
    power: float = 1

    def sample(self, n_variables: int, n_rows: int) -> Tensor:
        """Return a mask of shape (n_variables, n_rows) that is True for targets."""
        probability = (
            self.probability or sample_uniform(self.generator, n_rows) ** self.power
        )
        return sample_uniform(self.generator, n_variables, n_rows) < probability


class CrossEntropy(nn.Module):
    """Cross-entropy against targets that include their loss weights."""

    def forward(self, log_probabilities: Tensor, targets: Tensor) -> Tensor:
        return -(log_probabilities * targets).sum()


@dataclass
class PlainStrategy:
    """Complementary masks and cross-entropy; the base class of all strategies."""

    states: StateLayout
    masks: MaskSampler

    def make_criterion(self) -> nn.Module:
        """Return the loss function."""
        return CrossEntropy()

    def make_training_batch(self, rows: Tensor) -> TrainingBatch:
        """Prepare rows of codes for training."""
        return self.make_validation_batch(rows)

    def make_validation_batch(self, rows: Tensor) -> TrainingBatch:
        """Prepare rows of codes without regularization or augmentation."""
        evidence, loss_weights = self.mask_rows(rows)
        targets = self.encode_targets(rows, loss_weights)
        return TrainingBatch([self.states.encode_codes(evidence)], [targets])

    def encode_targets(self, rows: Tensor, loss_weights: Tensor) -> Tensor:
        """Return the one-hot states of `rows`, times each variable's loss weight."""
        one_hot = self.states.encode_codes(rows).relu()
        return self.states.broadcast_to_states(loss_weights) * one_hot

    def mask_rows(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Return the codes of the evidence, and loss weights that sum to 1 in a row.

        A missing value is neither evidence nor target.
        """
        is_target = self.masks.sample(*rows.shape) & (rows != MISSING)
        weights = is_target.float()
        evidence = rows.masked_fill(is_target, MISSING)
        return evidence, weights / weights.sum(0).clamp(min=1)
