"""The states of all variables, concatenated along one axis."""

from collections.abc import Iterable, Sequence
from itertools import groupby

import torch
from torch import Tensor, nn

from ..._model.evidence import Evidence
from ..._model.types import MISSING


class StateLayout(nn.Module):
    """Converts between tensors shaped (variables, rows) and (states, rows).

    Variables of equal size are adjacent, so that one kernel normalises them all.

    Attributes
    ----------
    order : list of int
        The variables, in layout order.
    sizes : Tensor of shape (variables,)
    owner : Tensor of shape (states,)
        The variable of each state.
    codes : Tensor of shape (states, 1)
        The code of each state, as a float.
    """

    def __init__(self, sizes: Sequence[int]) -> None:
        super().__init__()
        self.order = sorted(range(len(sizes)), key=sizes.__getitem__)
        self._groups = {size: sum(group) for size, group in groupby(sorted(sizes))}
        self._indices: dict[int, range] = {}
        owner: list[int] = []
        for v in self.order:
            self._indices[v] = range(len(owner), len(owner) + sizes[v])
            owner += [v] * sizes[v]
        codes = [[float(code)] for v in self.order for code in range(sizes[v])]
        self.sizes = nn.Buffer(torch.tensor(sizes), persistent=False)
        self.state_variables = nn.Buffer(torch.tensor(owner), persistent=False)
        self.codes = nn.Buffer(torch.tensor(codes).float(), persistent=False)

    def __len__(self) -> int:
        return len(self.state_variables)

    def get_state_indices(self, variables: Iterable[int]) -> list[int]:
        """Return the indices of all states of `variables`."""
        return [index for v in variables for index in self._indices[v]]

    def broadcast_to_states(self, values: Tensor) -> Tensor:
        """Broadcast each variable's value to its states."""
        return values.index_select(0, self.state_variables)

    def encode_codes(self, codes: Tensor) -> Tensor:
        """Return 1 for an observed state, -1 for the others, and 0 if unobserved."""
        state_codes = self.broadcast_to_states(codes.float())
        matches = torch.eq(state_codes, self.codes, out=torch.empty_like(state_codes))
        return matches.mul_(2).sub_(state_codes.ne_(MISSING))

    def encode_likelihoods(self, evidence: Evidence) -> Tensor:
        """Return the evidence likelihood of each state in each row, as float64."""
        codes = torch.from_numpy(evidence.codes).to(self.state_variables.device)
        weights = (self.encode_codes(codes) >= 0).double()
        for v, likelihood in evidence.likelihoods.items():
            start, device = self._indices[v].start, codes.device
            weights[start : start + len(likelihood)] *= torch.tensor(
                likelihood, device=device
            )
        return weights

    def sum_by_variable(self, values: Tensor) -> Tensor:
        """Return, for each state, the sum over the states of its variable."""
        groups = self.split_by_size(values.contiguous())
        return torch.cat(
            [g.sum(1, keepdim=True).expand_as(g).flatten(0, 1) for g in groups]
        )

    def normalize_weights(self, weights: Tensor) -> Tensor:
        """Scale each variable's weights to sum to 1."""
        return weights / self.sum_by_variable(weights)

    def split_by_size(self, values: Tensor) -> list[Tensor]:
        """Return a view shaped (variables, states, rows) for each variable size."""
        groups = values.split_with_sizes(list(self._groups.values()))
        return [
            group.view(n // size, size, values.shape[1])
            for (size, n), group in zip(self._groups.items(), groups, strict=True)
        ]

    def log_softmax(self, logits: Tensor) -> Tensor:
        """Normalise each variable's logits."""
        parts = [
            group.log_softmax(1).flatten(0, 1) for group in self.split_by_size(logits)
        ]
        return parts[0] if len(parts) == 1 else torch.cat(parts)
