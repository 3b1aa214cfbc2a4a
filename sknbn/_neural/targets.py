"""The target variables of a query, so that only their outputs are computed.

These are unrelated to the estimator's `target` parameter, which names a class variable.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from .._inference.approximate.states import StateLayout


@dataclass(frozen=True)
class Targets:
    """A subset of the variables, in the order of the full `StateLayout`."""

    variables: list[int]
    #: The layout of the subset, which numbers variables by position in `variables`.
    states: StateLayout
    #: The positions of the subset's states, and of its variables, in the full layout.
    state_indices: Tensor
    variable_indices: Tensor

    @classmethod
    def from_layout(cls, layout: StateLayout, variables: Iterable[int]) -> Self:
        """Select `variables` from the full `layout`."""
        selected, device = set(variables), layout.state_variables.device
        indices = [i for i, v in enumerate(layout.order) if v in selected]
        ordered = [layout.order[i] for i in indices]
        sizes = [len(layout.get_state_indices([v])) for v in ordered]
        return cls(
            ordered,
            StateLayout(sizes).to(device),
            torch.tensor(layout.get_state_indices(ordered), device=device),
            torch.tensor(indices, device=device),
        )

    def get_local_indices(self, variables: Iterable[int]) -> list[int]:
        """Return the positions of the states of `variables` in `states`."""
        positions = {v: i for i, v in enumerate(self.variables)}
        return self.states.get_state_indices(positions[v] for v in variables)
