r"""The ensemble weights, and the terms that they multiply.

For a variable with marginal frequencies :math:`f`, the experts' predictions :math:`p_e`
are combined in a logarithmic opinion pool,

.. math:: \log p = \log f + \sum_e w_e (\log p_e - \log f) + \text{constant}.

The weights need not sum to 1, so they also calibrate overconfident experts. Each weight
is interpolated linearly between two values, by the fraction of variables observed.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from .._model.serialization import check_loaded, check_loaded_array, stored
from .._model.types import MISSING, Floats
from .trees import BoostedTrees

#: The experts of every variable. Only a target has a fourth, its boosted trees.
EXPERTS = "network", "perceptron", "linear"
#: The weights that reproduce the teacher's predictions.
NETWORK_ONLY_WEIGHTS = np.array([[1.0, 1], [0, 0], [0, 0]])
# Each expert's log-probabilities are clipped here.
MIN_LOG_PROBABILITY = -30.0


@stored("TargetPool", "trees", "weights")
@dataclass(frozen=True)
class TargetWeights:
    """The weights for the target variable, whose last expert is boosted trees."""

    trees: BoostedTrees
    #: Of shape (experts, 2): with none and with all of the trees' features observed.
    weights: Floats


@stored("Trust", "weights", regression_weights="shares", target="for_target")
@dataclass(frozen=True)
class EnsembleWeights:
    """The weights of the experts for all variables."""

    #: Of shape (variables, experts, 2): with no variable and with all observed.
    weights: Floats
    #: For each continuous variable, the weights of the MLP's and the linear model's
    #: predicted values. The pooled mean of the bins gets the remainder.
    regression_weights: Sequence[Floats]
    target: TargetWeights | None = None

    @property
    def uses_ensemble(self) -> bool:
        """Whether `weights` differ from `NETWORK_ONLY_WEIGHTS`."""
        return bool((self.weights != NETWORK_ONLY_WEIGHTS).any())

    @property
    def is_network_only(self) -> bool:
        """Whether every prediction is the teacher's; never if any is continuous."""
        return not (self.regression_weights or self.target or self.uses_ensemble)

    def check_shapes(self, sizes: tuple[int, ...], n_continuous: int) -> None:
        """Raise `ValueError` unless the weights match the model's variables."""
        n_experts, n_loaded = len(EXPERTS), len(self.regression_weights)
        check_loaded_array(self.weights, [len(sizes), n_experts, 2], "Ensemble weights")
        check_loaded(
            n_loaded == n_continuous,
            f"Expected regression weights for {n_continuous} continuous variables; "
            f"got {n_loaded}.",
        )
        for weights in self.regression_weights:
            check_loaded_array(weights, [n_experts - 1], "Regression weights")
        if target := self.target:
            target.trees.check_shapes(sizes)
            check_loaded_array(target.weights, [n_experts + 1, 2], "Target weights")


def compute_log_ratios(teacher: Tensor, experts: Tensor, offsets: Tensor) -> Tensor:
    """Return log p - log f for every expert, of shape (states, experts, rows)."""
    log_proba = torch.cat([teacher[:, None], experts], 1).nan_to_num_(0)
    return log_proba.clamp_(min=MIN_LOG_PROBABILITY).sub_(offsets[:, None])


def compute_interpolation_weights(
    codes: Tensor, importances: Floats | None = None
) -> Tensor:
    """Return each row's missing and observed fractions, of shape (2, rows).

    They interpolate between the two values of each ensemble weight.
    """
    is_missing = (codes == MISSING).float()
    if importances is None:
        missing = is_missing.mean(0)
    else:
        missing = is_missing.new_tensor(importances) @ is_missing
    return torch.stack([missing, 1 - missing])
