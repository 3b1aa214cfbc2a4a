"""NN+REG: penalize violations of conditional independence (section 3.2)."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from ..._model.graph import Graph
from ..._model.separation import sample_contrasts
from .plain import CrossEntropy, PlainStrategy, TrainingBatch


class RegularizedCrossEntropy(CrossEntropy):
    r"""Cross-entropy plus `alpha` times equation (1) of the paper.

    For a relation :math:`X \perp Y \mid A`, over the :math:`n` states of :math:`X`:

    .. math:: \frac1n \sum_j (\hat p(x_j \mid a, y) - \hat p(x_j \mid a, y'))^2
    """

    def __init__(self, alpha: float) -> None:
        super().__init__()
        self.alpha = alpha

    def forward(self, log_probabilities: Tensor, targets: Tensor) -> Tensor:
        if not self.training:
            return super().forward(log_probabilities, targets)
        predictions, given_y, given_other_y = log_probabilities.chunk(3, dim=1)
        targets, x_weights = targets.chunk(2, dim=1)
        violation = x_weights * (given_y.exp() - given_other_y.exp()).square()
        return super().forward(predictions, targets) + self.alpha * violation.sum()


@dataclass
class RegularizationStrategy(PlainStrategy):
    """Adds to each row two queries that differ only in the Y of one X ⊥ Y | A."""

    graph: Graph
    rng: np.random.Generator
    alpha: float

    def make_criterion(self) -> nn.Module:
        return RegularizedCrossEntropy(self.alpha)

    def make_training_batch(self, rows: Tensor) -> TrainingBatch:
        (inputs,), (targets,) = self.make_validation_batch(rows)
        states, sizes = self.states, self.states.sizes.tolist()
        is_conditioned = ~self.masks.sample(*rows.shape).cpu().numpy()
        contrasts = sample_contrasts(self.graph, sizes, is_conditioned, self.rng)
        if contrasts is None:  # a complete graph implies no independence
            return TrainingBatch([inputs] * 3, [targets, torch.zeros_like(targets)])
        x, *queries = (torch.from_numpy(array).to(rows.device) for array in contrasts)
        # 1/n for each state of X, and 0 for all other states.
        x_weights = (states.state_variables[:, None] == x).float() / states.sizes[x]
        return TrainingBatch(
            [inputs, *map(states.encode_codes, queries)], [targets, x_weights]
        )
