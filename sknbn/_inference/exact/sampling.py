"""Ancestral sampling: each variable from its distribution, after its parents."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..._distributions.network import Network
from ..._model.types import MISSING

CHUNK_CELLS = 2**17


@dataclass(frozen=True)
class AncestralSampler:
    """Samples a network on a device."""

    network: Network
    device: torch.device

    def __call__(self, n_rows: int, generator: torch.Generator) -> Tensor:
        """Return new rows, shaped (variables, rows)."""
        shape = len(self.network.sizes), n_rows
        codes = torch.full(shape, MISSING, dtype=torch.long, device=self.device)
        self.fill_missing(codes, generator)
        return codes

    def fill_missing(self, codes: Tensor, generator: torch.Generator) -> None:
        """Sample missing codes in place; exact if none has an observed descendant."""
        graph, sizes = self.network.graph, self.network.sizes
        # On narrow integers, aminmax is several times slower than these two calls.
        minima, maxima = codes.amin(1).tolist(), codes.amax(1).tolist()
        for v in graph.order:
            if sizes[v] == 1:
                codes[v] = 0
            elif minima[v] == MISSING:
                for chunk in codes.split(max(CHUNK_CELLS // sizes[v], 1), dim=1):
                    parents = [chunk[u] for u in graph.parents[v]]
                    distribution = self.network.distributions[v]
                    states = distribution.sample(parents, chunk.shape[1], generator)
                    if maxima[v] != MISSING:
                        states = states.where(chunk[v] == MISSING, chunk[v])
                    chunk[v] = states
