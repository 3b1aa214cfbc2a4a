"""The hyperparameters and the optimizer that all strategies have in common."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from .._model.random import make_torch_generator
from .batches import BatchLoader
from .callbacks import StepProgressBar, TrapezoidalSchedule
from .modules import MaskedModule, PaperModule, PerceptronModule
from .net import SkorchNet
from .strategies.plain import MaskSampler


@dataclass(frozen=True)
class Trainer:
    """Validated parameters of `NeuralBNUnderstudy`. None selects a default."""

    architecture: str
    hidden_size: int | None
    max_steps: int | None
    max_epochs: int | None
    batch_size: int | None
    learning_rate: float | None
    schedule: bool
    #: Each variable's probability of being masked.
    target_share: float | None
    validation_fraction: float
    alpha: float
    callbacks: Sequence[Any]
    device: torch.device
    verbose: bool
    rng: np.random.Generator

    def make_module(self, sizes: Sequence[int], width: int) -> MaskedModule:
        """Return an untrained module of the class that `architecture` names."""
        cls = PaperModule if self.architecture == "paper" else PerceptronModule
        return cls(sizes, width, make_torch_generator(self.rng)).to(self.device)

    def make_mask_sampler(self, power: float = 1) -> MaskSampler:
        """Return a mask sampler with a new generator on the device."""
        generator = make_torch_generator(self.rng, self.device)
        return MaskSampler(generator, self.target_share, power)

    def count_steps(self, steps_per_pass: int, default: int) -> tuple[int, int]:
        """Return the steps per epoch and in total, given the `default` total."""
        if self.max_epochs:
            n_steps = self.max_epochs * steps_per_pass
            return steps_per_pass, min(n_steps, self.max_steps or n_steps)
        return min(max(2 * steps_per_pass, 16), 256), self.max_steps or default

    def fit_net(
        self,
        module: MaskedModule,
        loader: BatchLoader,
        default_learning_rate: float,
        callbacks: Sequence[Any] = (),
        **net_params: Any,
    ) -> SkorchNet:
        """Train `module` with AdamW. `callbacks` run before the user's."""
        net = SkorchNet(
            module,
            criterion=loader.strategy.make_criterion(),
            optimizer=torch.optim.AdamW,
            optimizer__fused=True,
            lr=self.learning_rate or default_learning_rate,
            batch_size=loader.batch_size,
            max_epochs=math.ceil(loader.remaining_steps / loader.steps_per_epoch),
            callbacks=[
                *[TrapezoidalSchedule()] * self.schedule,
                *callbacks,
                *[StepProgressBar()] * self.verbose,
                *self.callbacks,
            ],
            device=str(self.device),
            verbose=0,
            **{"optimizer__weight_decay": 0} | net_params,
        )
        return net.fit(loader)


def round_size(size: float, minimum: int, maximum: int) -> int:
    """Round to a multiple of 16, and clip."""
    return min(max(16 * round(size / 16), minimum), maximum)
