"""Masked networks, which map evidence to the log-probability of every state."""

from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor, nn

from .._inference.approximate.states import StateLayout
from .._model.random import sample_uniform


class MaskedModule(nn.Module):
    """The base class of the modules.

    The input is `StateLayout.encode_codes` of the evidence, of shape (states, rows).
    The output has the same shape. Outputs for observed variables are undefined.
    """

    #: Identifies the class in a saved model.
    saved_name: ClassVar[str]

    def __init__(self, sizes: Sequence[int]) -> None:
        super().__init__()
        self.states = StateLayout(sizes)

    def estimate_row_elements(self) -> int:
        """Return about how many floats a prediction holds in memory for each row."""
        n_activations = sum(p.shape[:-1].numel() for p in self.parameters())
        return 12 * len(self.states) + 2 * n_activations


class PaperModule(MaskedModule):
    r"""The network of section 3.1 of the paper.

    .. math:: \hat p = \mathrm{softmax}(W_3 \tanh(W_2 \tanh(W_1 v)))

    Here :math:`v` is one-hot for the evidence and :math:`v_0` for the targets, where
    :math:`v_0 = \mathrm{softmax}(W_3 h_0)` for a learned :math:`h_0`.
    """

    saved_name = "paper"

    def __init__(
        self, sizes: Sequence[int], width: int, generator: torch.Generator
    ) -> None:
        super().__init__(sizes)
        self.first = Linear(sum(sizes), width, generator, bias=False)
        self.second = Linear(width, width, generator)
        self.last = Linear(width, sum(sizes), generator)
        self.h0 = nn.Parameter(sample_uniform(generator, width, 1))

    def forward(self, evidence: Tensor) -> Tensor:
        v0 = self.states.log_softmax(self.last(self.h0)).exp()
        v = torch.where(evidence == 0, v0, evidence.relu())
        hidden = self.second(self.first(v).tanh()).tanh()
        return self.states.log_softmax(self.last(hidden))


class PerceptronModule(MaskedModule):
    r"""A multilayer perceptron (MLP) :math:`f` on the one-hot evidence :math:`v`.

    .. math:: \hat p = \mathrm{softmax}(f(v))

    It has two ReLU layers, and an output layer that is initialized to zero.
    """

    saved_name = "perceptron"

    def __init__(
        self, sizes: Sequence[int], width: int, generator: torch.Generator
    ) -> None:
        super().__init__(sizes)
        layers: list[nn.Module] = []
        for n_inputs in sum(sizes), width:
            layers += Linear(n_inputs, width, generator, 1.5), nn.ReLU(inplace=True)
        self.perceptron = nn.Sequential(
            *layers, Linear(width, sum(sizes), generator, gain=0)
        )

    def forward(self, evidence: Tensor) -> Tensor:
        return self.states.log_softmax(self.perceptron(evidence.relu()))


class Linear(nn.Module):
    """`torch.nn.Linear` for rows along the last axis, initialized from `generator`."""

    def __init__(
        self,
        n_inputs: int,
        n_outputs: int,
        generator: torch.Generator,
        gain: float = 1,
        bias: bool = True,
    ) -> None:
        super().__init__()
        bound = gain / n_inputs**0.5
        self.weight = make_parameter(generator, bound, n_outputs, n_inputs)
        self.bias = make_parameter(generator, bound, n_outputs, 1) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        return self.weight @ x if self.bias is None else self.bias.addmm(self.weight, x)


def make_parameter(
    generator: torch.Generator, bound: float, *shape: int
) -> nn.Parameter:
    """Return a parameter that is uniform between `-bound` and `bound`."""
    return nn.Parameter((2 * sample_uniform(generator, *shape) - 1) * bound)
