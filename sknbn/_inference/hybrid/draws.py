"""Inference on parameter draws of a hybrid network, as `BatchedNetworks` gives it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from ..._distributions.hybrid import HybridNetwork
from ..._model.evidence import Evidence
from ..._model.types import Floats
from ..base import Inference


@dataclass(frozen=True)
class HybridDraws:
    """Queries each draw in turn, with common random numbers."""

    networks: Sequence[HybridNetwork]
    make_inference: Callable[[HybridNetwork], Inference]

    def __iter__(self) -> Iterator[HybridNetwork]:
        return iter(self.networks)

    def intervene(self, values: Mapping[int, float]) -> Self:
        """Apply the do-operator to every draw."""
        return replace(self, networks=[network.intervene(values) for network in self])

    def compute_marginals(self, evidence: Evidence, targets: Sequence[int]) -> Floats:
        """Return posteriors, shaped (states of the targets, rows, draws)."""
        methods = map(self.make_inference, self)
        return np.dstack([m.compute_marginals(evidence, targets) for m in methods])
