"""Sampling of weighted rows, and the minibatches that are made from them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import TensorDataset

from .._model.random import sample_uniform
from .._model.types import Floats, Integers
from .strategies.plain import PlainStrategy, TrainingBatch

#: Inputs and targets.
Minibatch = tuple[Tensor, Tensor]
#: Returns the next n rows.
RowSource = Callable[[int], Tensor]

# Minibatches are prepared in blocks of at most this size.
BLOCK_ELEMENTS, MAX_BLOCK_ROWS = 2**21, 8192
# Sample weights are expanded to at most this many repeated rows.
MAX_REPEATS = 2**20
VALIDATION_ROWS = 2048


def count_repeats(weights: Floats) -> Integers:
    """Return the number of identical rows that each sample weight represents."""
    return np.clip(weights.round(), 1, MAX_REPEATS).astype(np.int64)


def count_pass_rows(weights: Floats) -> int:
    """Return the number of rows in one pass over weighted rows."""
    return max(min(round(weights.sum()), MAX_REPEATS), int((weights > 0).sum()))


class RowSampler:
    """A `RowSource` of shuffled passes, with each row in proportion to its weight."""

    def __init__(self, rows: Any, weights: Floats, generator: torch.Generator) -> None:
        device = generator.device
        self._rows = torch.from_numpy(rows).to(device)
        self._cdf = torch.from_numpy(weights.cumsum() / weights.sum())[:-1].to(device)
        self._pass_rows, self._generator = count_pass_rows(weights), generator
        self._queue = torch.empty(0, dtype=torch.long, device=device)

    def __call__(self, n_rows: int) -> Tensor:
        """Return the next rows."""
        generator, pass_rows = self._generator, self._pass_rows
        if (n_passes := -((len(self._queue) - n_rows) // pass_rows)) > 0:
            # Systematic resampling, in a random order.
            points = sample_uniform(generator, n_passes, pass_rows).argsort(1)
            shift = sample_uniform(generator, n_passes, 1, dtype=torch.float64)
            passes = torch.bucketize(
                (points + shift) / pass_rows, self._cdf, right=True
            )
            self._queue = torch.cat([self._queue, passes.flatten()])
        indices, self._queue = self._queue[:n_rows], self._queue[n_rows:]
        return self._rows[:, indices]


@dataclass
class BatchLoader:
    """The dataset that skorch receives. Each iteration over it is the next epoch."""

    strategy: PlainStrategy
    source: RowSource
    batch_size: int
    steps_per_epoch: int
    remaining_steps: int
    validation: TensorDataset | None = None
    #: Replaces `source` in `start_refit`; it includes the validation rows.
    refit_source: RowSource | None = None
    _queue: list[Minibatch] = field(default_factory=list, init=False)

    def __iter__(self) -> Iterator[Minibatch]:
        for _ in range(len(self) // self.batch_size):
            self._queue = self._queue or self._prepare_block()
            self.remaining_steps -= 1
            yield self._queue.pop(0)

    def __len__(self) -> int:
        """Return the number of rows in the next epoch, as skorch expects."""
        return min(self.steps_per_epoch, self.remaining_steps) * self.batch_size

    def start_refit(self, max_steps: int) -> None:
        """Switch to `refit_source`, for at most `max_steps` more steps."""
        self.source, self.refit_source = self.refit_source or self.source, None
        self.remaining_steps, self._queue = min(self.remaining_steps, max_steps), []

    def _prepare_block(self) -> list[Minibatch]:
        n_rows = min(BLOCK_ELEMENTS // len(self.strategy.states), MAX_BLOCK_ROWS)
        n_batches = max(min(n_rows // self.batch_size, self.remaining_steps), 1)
        rows = self.source(n_batches * self.batch_size)
        return split_batch(self.strategy.make_training_batch(rows), self.batch_size)


def split_batch(batch: TrainingBatch, batch_size: int) -> list[Minibatch]:
    """Return minibatches, with targets scaled so that the loss is a mean over rows."""
    inputs, targets = (
        torch.cat(
            [t.unflatten(1, (-1, batch_size)).transpose(0, 1) for t in tensors], 2
        ).contiguous()
        for tensors in batch
    )
    return list(zip(inputs, targets / batch_size, strict=True))


def make_validation_set(
    strategy: PlainStrategy, source: RowSource, n_rows: int = VALIDATION_ROWS
) -> TensorDataset:
    """Return a dataset whose only item is a minibatch of `n_rows` rows."""
    (batch,) = split_batch(strategy.make_validation_batch(source(n_rows)), n_rows)
    return TensorDataset(*(tensor[None] for tensor in batch))
