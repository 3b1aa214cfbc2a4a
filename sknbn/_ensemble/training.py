"""Training a `FoldEnsemble` to predict masked values, continuous ones included."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .._model.random import make_torch_generator
from .._neural.batches import (
    VALIDATION_ROWS,
    BatchLoader,
    count_pass_rows,
    make_validation_set,
)
from .._neural.net import SkorchNet
from .._neural.strategies.plain import CrossEntropy, PlainStrategy, TrainingBatch
from .._neural.trainer import Trainer, round_size
from .folds import Folds, interleave_folds
from .module import MAX_Z_SCORE, FoldEnsemble

STEPS_PER_DISTINCT_ROW = 3
# The steps are limited by their work, in weights times rows, of which one core does
# about 6e9 a second. The limit grows with the square of the rows past SMALL_DATA_ROWS.
MIN_WORK, MAX_WORK, SMALL_DATA_ROWS = 1.6e10, 4.5e11, 2800
# Longer runs get a lower learning rate, which reduces gradient noise.
MAX_FULL_RATE_STEPS = 2000
# Weight decay is a Gaussian prior, so it is this constant over the number of rows.
PRIOR_ROWS, MAX_WEIGHT_DECAY = 300, 10
# Most queries have much evidence, so on small data a third of the values are masked.
MASK_POWER = 2


class ExpertLoss(CrossEntropy):
    """The sum over experts of cross-entropy and half the squared error of z-scores."""

    def __init__(self, n_states: int) -> None:
        super().__init__()
        self.n_states = n_states

    def forward(self, outputs: Tensor, targets: Tensor) -> Tensor:
        n_states, n_continuous = self.n_states, len(outputs) - self.n_states
        log_proba, z_scores = outputs.split_with_sizes([n_states, n_continuous])
        state_targets, weighted_targets, weights = targets[:, None].split_with_sizes(
            [n_states, n_continuous, n_continuous]
        )
        # weights * (z_scores - targets)**2 / 2, without its constant term.
        squared_error = (z_scores * (weights * z_scores / 2 - weighted_targets)).sum()
        return super().forward(log_proba, state_targets) + squared_error


@dataclass
class EnsembleStrategy(PlainStrategy):
    """The plain strategy, on the inputs of a `FoldEnsemble` instead of codes."""

    module: FoldEnsemble

    def make_criterion(self) -> nn.Module:
        return ExpertLoss(len(self.states))

    def make_validation_batch(self, rows: Tensor) -> TrainingBatch:
        codes, normal, z_scores = self.module.split_inputs(rows)
        evidence, weights = self.mask_rows(codes)
        state_targets = self.encode_targets(codes, weights)
        z_weights = weights[self.module.continuous] * ~z_scores.isnan()
        z_targets = z_weights * z_scores.nan_to_num().clamp(-MAX_Z_SCORE, MAX_Z_SCORE)
        return TrainingBatch(
            [self.module.compute_features(torch.cat([evidence, normal, z_scores]))],
            [torch.cat([state_targets, z_targets, z_weights])],
        )


def train_fold_ensemble(
    folds: Folds[Any], inputs: Any, continuous: Sequence[int], trainer: Trainer
) -> SkorchNet:
    """Train each member on its fold's training rows, given the `inputs` of all rows.

    There is no early stopping: weight decay regularizes, and stacking calibrates.
    """
    n_rows, n_members = count_pass_rows(folds.rows.weights), len(folds)
    n_distinct = len(folds.rows.weights)
    width = trainer.hidden_size or round_size(
        8 * (n_distinct * sum(folds.rows.sizes)) ** 0.25,
        64,
        256 if n_members == 1 else 128,
    )
    module = FoldEnsemble.from_folds(
        folds, continuous, width, make_torch_generator(trainer.rng)
    ).to(trainer.device)
    masks = trainer.make_mask_sampler(MASK_POWER if n_members > 1 else 1)
    strategy = EnsembleStrategy(module.states, masks, module)

    member_rows = trainer.batch_size or round_size(n_rows / 32, 64, 512 // n_members)
    step_work = member_rows * sum(weight.numel() for weight in module.parameters())
    max_work = min(MIN_WORK * max(n_rows / SMALL_DATA_ROWS, 1) ** 2, MAX_WORK)
    default_steps = min(STEPS_PER_DISTINCT_ROW * n_distinct, max_work / step_work)
    steps_per_epoch, n_steps = trainer.count_steps(
        math.ceil(n_rows / member_rows), round_size(default_steps, 400, 5120)
    )
    # Only callbacks use the validation loss, so it gets half of the usual rows.
    validation = make_validation_set(
        strategy,
        interleave_folds(inputs, folds.validation_weights, masks.generator),
        VALIDATION_ROWS // 2 // n_members * n_members,
    )
    source = interleave_folds(inputs, folds.train_weights, masks.generator)
    batch_size = member_rows * n_members
    return trainer.fit_net(
        module,
        BatchLoader(strategy, source, batch_size, steps_per_epoch, n_steps, validation),
        1.28 / max(width, 128) * min(MAX_FULL_RATE_STEPS / n_steps, 1),
        optimizer__betas=(0.9, 0.99),
        optimizer__weight_decay=min(PRIOR_ROWS / n_rows, MAX_WEIGHT_DECAY),
        optimizer__param_groups=[("*bias", {"weight_decay": 0})],
    )
