"""How much of an interventional query rests on parent states without training rows."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from .._model.evidence import Evidence, make_batch_slices
from .._model.graph import Graph, find_reachable
from .._model.separation import find_d_connected
from .._model.types import MISSING, Floats, Mask
from .base import Inference
from .batched import BATCH_CELLS


@dataclass(frozen=True)
class PositivityCheck:
    """Finds the probability mass on parameter rows that no training row supports."""

    #: A `Network` or a `HybridNetwork`, whose regressions count as supported.
    network: Any
    make_inference: Callable[[Any], Inference]
    #: The variables that are intervened on.
    treatments: Collection[int]
    #: For each variable, which parameter rows have training rows.
    is_supported: Sequence[Mask]

    def compute_unsupported_mass(
        self, evidence: Evidence, targets: Sequence[int]
    ) -> Mapping[int, Floats]:
        """Return, by variable, each row's probability of using an unsupported row.

        Only descendants of the treatments count, and only if they affect a target.
        """
        graph = self.network.graph
        observed = np.flatnonzero(evidence.codes.max(1, initial=MISSING) != MISSING)
        queried = {*targets, *evidence.likelihoods, *observed.tolist()}
        ancestors = find_reachable(queried, graph.parents.__getitem__)
        descendants = graph.find_descendants(self.treatments)
        variables = [
            v
            for v in sorted(ancestors & descendants - set(self.treatments))
            if not self.is_supported[v].all()
        ]
        if not variables:
            return {}
        masses = np.nan_to_num(self._infer_indicators(evidence, variables))
        return {
            v: mass * self._find_affected_rows(v, evidence, targets, mass > 0)
            for v, mass in zip(variables, masses, strict=True)
        }

    def list_unsupported_strata(
        self, row: Evidence, variable: int
    ) -> Iterator[tuple[list[int], Floats]]:
        """Yield parents, and the unsupported mass of each of their configurations."""
        inference = self.make_inference(self.network)
        is_unsupported = ~self.is_supported[variable]
        for block in self.network.distributions[variable].get_parameter_blocks():
            mask, is_unsupported = np.split(is_unsupported, [len(block.configurations)])
            if mask.any():
                all_parents = self.network.graph.parents[variable]
                parents = [all_parents[i] for i in block.parents]
                joint = inference.compute_joint(row, parents)
                masses, unsupported = np.zeros_like(joint), block.configurations[mask]
                masses[unsupported] = joint[unsupported]
                yield parents, masses

    def _infer_indicators(self, evidence: Evidence, variables: Sequence[int]) -> Floats:
        """Add to each variable a sibling that indicates an unsupported row."""
        parents, distributions = self.network.graph.parents, self.network.distributions
        graph = Graph((*parents, *(parents[v] for v in variables)))
        indicators = [
            distributions[v].make_indicator(~self.is_supported[v]) for v in variables
        ]
        inference = self.make_inference(
            replace(
                self.network, graph=graph, distributions=[*distributions, *indicators]
            )
        )
        padding = [(0, len(variables)), (0, 0)]
        codes = np.pad(evidence.codes, padding, constant_values=MISSING)
        targets = range(len(parents), len(graph))
        return inference.compute_marginals(evidence.with_codes(codes), targets)[1::2]

    def _find_affected_rows(
        self, variable: int, evidence: Evidence, targets: Sequence[int], rows: Mask
    ) -> Mask:
        """Return in which of `rows` the variable's parameters affect a target.

        They do if an added parent of the variable is d-connected to an unobserved
        target. Soft evidence acts as an observed child.
        """
        parents, added_parent = (
            list(self.network.graph.parents),
            len(self.network.graph),
        )
        parents[variable] += (added_parent,)
        graph = Graph((*parents, (), *((v,) for v in evidence.likelihoods)))
        is_affected, indices = np.zeros(len(evidence), bool), np.flatnonzero(rows)
        for batch in make_batch_slices(len(indices), BATCH_CELLS // len(graph)):
            subset = evidence.take(indices[batch])
            is_soft = [np.ptp(x, axis=0) > 0 for x in subset.likelihoods.values()]
            observed = np.vstack(
                [subset.codes != MISSING, [False] * len(subset), *is_soft]
            )
            observed[list(self.treatments)] = True
            sources = np.full(len(subset), added_parent)
            connected = find_d_connected(graph, sources, observed) & ~observed
            is_affected[indices[batch]] = connected[list(targets)].any(0)
        return is_affected
