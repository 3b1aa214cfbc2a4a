"""Removal of states that have zero probability under any evidence.

Expert networks have many, and removing one shrinks every factor with its variable.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from ..._distributions.network import Network
from ..._model.evidence import Evidence
from ..._model.types import MISSING, Codes, Integers


@dataclass(frozen=True)
class Support:
    """The reduced network, and the remaining states of each reduced variable."""

    network: Network
    kept: Mapping[int, Integers]

    @classmethod
    def from_network(cls, network: Network) -> "Support":
        """Propagate the zeros of the CPTs in topological order."""
        kept: dict[int, Integers] = {}
        tables = list(network.tables)
        for v in network.graph.order if network.variables_with_zeros else ():
            for i, parent in enumerate(parents := network.graph.parents[v]):
                if parent in kept:
                    inner = math.prod(network.sizes[u] for u in (*parents[i + 1 :], v))
                    by_parent = tables[v].reshape(-1, network.sizes[parent], inner)
                    tables[v] = by_parent[:, kept[parent]].reshape(-1, network.sizes[v])
            if (
                v in network.variables_with_zeros
                and not (reached := tables[v].any(0)).all()
            ):
                kept[v], tables[v] = np.flatnonzero(reached), tables[v][:, reached]
        return cls(
            Network.from_tables(network.graph, tables) if kept else network, kept
        )

    def encode_states(self, evidence: Evidence) -> Evidence:
        """Convert to reduced codes; an observed removed state gets weight zero."""
        if not self.kept:
            return evidence
        codes, likelihoods = evidence.codes.copy(), dict(evidence.likelihoods)
        for v, states in self.kept.items():
            if v in likelihoods:
                likelihoods[v] = likelihoods[v][states]
            indices = states.searchsorted(codes[v]).clip(max=len(states) - 1)
            is_observed = codes[v] != MISSING
            if not (allowed := ~is_observed | (states[indices] == codes[v])).all():
                ones = np.ones((len(states), 1))
                likelihoods[v] = likelihoods.get(v, ones) * allowed
            np.copyto(codes[v], indices, casting="unsafe", where=is_observed)
        return Evidence(codes, likelihoods, evidence.index)

    def decode_states(self, codes: Codes) -> None:
        """Convert reduced codes back to the original ones, in place."""
        for v, states in self.kept.items():
            if v < len(codes):  # auxiliary variables may have been removed
                codes[v] = np.where(codes[v] == MISSING, MISSING, states[codes[v]])
