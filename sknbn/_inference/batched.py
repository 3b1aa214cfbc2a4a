"""Exact inference on many parameter draws of one network at once.

The index of the draw becomes one more variable, a parent of all the others. A row that
observes it is evaluated under that draw, so exact inference needs no change.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from .._distributions.network import Network
from .._model.evidence import Evidence, get_code_dtype, make_batch_slices
from .._model.graph import Graph
from .._model.types import Floats
from .exact.engine import ExactInference

BATCH_CELLS = 2**25


@dataclass(frozen=True)
class BatchedNetworks:
    """Networks that differ only in their parameters."""

    #: Its parameters have a leading axis of draws.
    draws: Network
    #: On the joint network: the factorized variables, then the index of the draw.
    exact: ExactInference

    @classmethod
    def from_parameters(
        cls, template: ExactInference, parameters: Sequence[Floats]
    ) -> Self:
        """Batch the network of `template`; each array is (draws, rows, states)."""
        draws = template.network.with_parameters(parameters)
        graph, tables = draws.list_factors()
        graph = Graph((*((*parents, len(graph)) for parents in graph.parents), ()))
        joint = Network.from_tables(graph, _interleave_draws(tables))
        return cls(draws, replace(template, network=joint))

    def __len__(self) -> int:
        return self.exact.sizes[-1]

    def __iter__(self) -> Iterator[Network]:
        for parameters in zip(*self.draws.parameters, strict=True):
            yield self.draws.with_parameters([rows.copy() for rows in parameters])

    def with_parameters(self, parameters: Sequence[Floats]) -> Self:
        """Return equally many other draws, which share the cached plans."""
        draws = self.draws.with_parameters(parameters)
        tables = _interleave_draws(draws.list_factors()[1])
        joint = self.exact.network.with_parameters(tables)
        return type(self)(draws, replace(self.exact, network=joint))

    def intervene(self, states: Mapping[int, int]) -> Self:
        """Apply the do-operator to every draw."""
        if not states:
            return self
        network = self.draws.intervene(states)
        parameters = [
            np.broadcast_to(rows, (len(self), *rows.shape[-2:]))
            for rows in network.parameters
        ]
        return self.from_parameters(replace(self.exact, network=network), parameters)

    def repeat_evidence(self, evidence: Evidence) -> Evidence:
        """Return evidence for the joint network: each row once for each draw."""
        dtype, n_draws = get_code_dtype(self.exact.sizes), len(self)
        codes = self.draws.extend_evidence(evidence).codes.astype(dtype)
        indices = np.tile(np.arange(n_draws, dtype=dtype), len(evidence))
        return Evidence(
            np.vstack([codes.repeat(n_draws, axis=1), indices]),
            {v: x.repeat(n_draws, axis=1) for v, x in evidence.likelihoods.items()},
        )

    def collect_statistics(
        self, counts: Sequence[Floats], rng: np.random.Generator
    ) -> list[Floats]:
        """Convert the joint network's integer counts to statistics for each draw."""
        by_draw = [
            table.reshape(-1, len(self), table.shape[1]).swapaxes(0, 1)
            for table in counts[:-1]
        ]
        if self.draws.is_tabular:
            return by_draw
        statistics = (
            network.collect_factor_statistics(factor_counts, rng)
            for network, *factor_counts in zip(self, *by_draw, strict=True)
        )
        return [*map(np.stack, zip(*statistics, strict=True))]

    def compute_marginals(self, evidence: Evidence, targets: Sequence[int]) -> Floats:
        """Return posteriors, shaped (states of the targets, rows, draws)."""
        max_rows = BATCH_CELLS // (len(self) * len(self.exact.sizes))
        batches = map(evidence.take, make_batch_slices(len(evidence), max_rows))
        marginals = [
            self.exact.compute_marginals(self.repeat_evidence(batch), targets)
            for batch in batches
        ]
        return np.hstack(marginals).reshape(-1, len(evidence), len(self))

    def compute_joint(self, variables: Sequence[int]) -> Floats:
        """Return the distribution of `variables`, shaped (draws, configurations)."""
        sizes = self.exact.sizes
        variables = [len(sizes) - 1, *variables]
        joint = self.exact.compute_joint(Evidence.make_empty(sizes), variables)
        return joint.reshape(len(self), -1) * len(self)


def _interleave_draws(tables: Sequence[Floats]) -> list[Floats]:
    """Make the draw each CPT's last parent, and append its own uniform CPT."""
    n_draws = len(tables[0])
    joint = [table.swapaxes(0, 1).reshape(-1, table.shape[2]) for table in tables]
    return [*joint, np.full((1, n_draws), 1 / n_draws)]
