"""Division of each row's missing variables into conditionally independent groups.

A group is a connected set of nodes. Each is *latent* (missing, and so enumerated,
integrated or sampled), observed with a latent parent, or a *leaf* (missing without a
relevant child, so that its own distribution gives its posterior).
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from ..._distributions.hybrid import HybridNetwork
from ..._model.types import Floats, Integers, Mask
from .nodes import add_ancestors, compute_log_prob, find_children, predict_density
from .observations import Observations

#: The number of array elements to hold at once.
MAX_CELLS = 2**20


@dataclass(frozen=True)
class Groups:
    """Groups from any rows, with equally many latent variables.

    Their particles are shaped (latent variables, groups, particles). The first axis,
    the *slot*, lists each group's latent variables in topological order.
    """

    observations: Observations
    rows: Integers
    #: Shaped (variables, groups), as is `is_latent`.
    is_member: Mask
    is_latent: Mask

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def network(self) -> HybridNetwork:
        """The network of the `observations`."""
        return self.observations.network

    @cached_property
    def slots(self) -> Integers:
        """Each latent variable's slot, shaped (variables, groups)."""
        order, slots = self.network.graph.order, np.empty(self.is_latent.shape, np.intp)
        slots[order] = self.is_latent[order].cumsum(0) - 1
        return slots

    @cached_property
    def variables(self) -> Integers:
        """Each slot's variable, shaped (slots, groups)."""
        order = np.array(self.network.graph.order)
        return order[self.is_latent[order].T.nonzero()[1]].reshape(len(self), -1).T

    @cached_property
    def state_counts(self) -> Integers:
        """Each slot's number of states, shaped (slots, groups); 0 if continuous."""
        return np.array([d.size for d in self.network.distributions])[self.variables]

    @cached_property
    def is_barren(self) -> Mask:
        """Which slots have no evidence on or below them, shaped (slots, groups)."""
        return self.observations.is_barren[self.variables, self.rows]

    def take(self, indices: Integers | slice) -> Self:
        """Select groups."""
        masks = self.is_member[:, indices], self.is_latent[:, indices]
        return type(self)(self.observations, self.rows[indices], *masks)

    def iterate_nodes(self, mask: Mask) -> Iterator[tuple[int, Integers]]:
        """Yield each variable in `mask` and its groups, in topological order."""
        is_used = np.any(mask, axis=1).tolist()
        for v in self.network.graph.order:
            if is_used[v]:
                yield v, np.flatnonzero(mask[v])

    def get_values(self, variable: int, indices: Integers, particles: Floats) -> Floats:
        """Return a variable's values in some groups, flat, with particles fastest."""
        known = self.observations.values[variable, self.rows[indices]]
        values = known[:, None].repeat(particles.shape[2], axis=1)
        latent = indices[is_latent := self.is_latent[variable, indices]]
        values[is_latent] = particles[self.slots[variable, latent], latent]
        return values.ravel()

    def get_parents(
        self, variable: int, indices: Integers, particles: Floats
    ) -> list[Floats]:
        """Return `get_values` for each parent of a variable."""
        parents = self.network.graph.parents[variable]
        return [self.get_values(u, indices, particles) for u in parents]

    def evaluate_node(
        self, variable: int, indices: Integers, particles: Floats
    ) -> Floats:
        """Return the log factor of a node that is latent or observed in each group."""
        values = self.get_values(variable, indices, particles)
        family = [*self.get_parents(variable, indices, particles), values]
        log_prob = compute_log_prob(self.network, variable, family)
        return log_prob.reshape(len(indices), -1)

    def integrate_leaf(
        self, variable: int, indices: Integers, particles: Floats
    ) -> Floats:
        """Return the log factor of a continuous leaf with soft evidence."""
        rows = self.rows[indices].repeat(particles.shape[2])
        parents = self.get_parents(variable, indices, particles)
        density = predict_density(self.network, variable, parents, len(rows))
        log_mass = self.observations.integrate_soft_evidence(variable, rows, density)
        return log_mass.reshape(len(indices), -1)

    def compute_log_likelihood(self, particles: Floats) -> Floats:
        """Return log P(evidence | particle), shaped (groups, particles)."""
        observations, total = self.observations, np.zeros(particles.shape[1:])
        is_observed = self.is_member & ~np.isnan(observations.values[:, self.rows])
        is_soft = self.is_member & observations.is_soft[:, self.rows]
        for v, indices in self.iterate_nodes(is_observed):
            total[indices] += self.evaluate_node(v, indices, particles)
        for v, indices in self.iterate_nodes(is_soft & ~self.is_latent):
            total[indices] += self.integrate_leaf(v, indices, particles)
        for v, indices in self.iterate_nodes(is_soft & self.is_latent):
            values = particles[self.slots[v, indices], indices]
            total[indices] += observations.evaluate_soft_evidence(
                v, self.rows[indices], values
            )
        return total


class Partition:
    """The groups that the evidence and the targets depend on, in every row.

    Arguments and masks are shaped (variables, rows). `is_gaussian` has one column, and
    marks the linear Gaussian nodes. `keeps_targets` makes every target latent.
    """

    def __init__(
        self,
        observations: Observations,
        is_target: Mask,
        is_gaussian: Mask,
        keeps_targets: bool = False,
    ) -> None:
        graph, is_soft = observations.network.graph, observations.is_soft
        sizes = np.array([[d.size] for d in observations.network.distributions])
        is_missing, is_continuous = np.isnan(observations.values), sizes == 0
        is_relevant = ~observations.is_barren | add_ancestors(graph, is_target)
        is_unknown = is_missing & is_relevant
        has_child = np.zeros_like(is_missing)
        for v, parents in enumerate(graph.parents):
            has_child[list(parents)] |= is_relevant[v]
        needs_integral = find_children(graph, is_unknown & is_continuous)
        is_latent = is_unknown & (
            has_child
            | (is_soft & (is_target | ~is_continuous))
            | (needs_integral & (is_gaussian | is_soft))
            | (is_target & keeps_targets)
        )
        needs_integral |= is_latent & is_continuous
        self.observations, self.is_latent = observations, is_latent
        #: The nodes that belong to a group; other observed nodes are constant factors.
        self.is_member = is_relevant & (is_missing | find_children(graph, is_latent))
        #: Each member's group, and -1 elsewhere.
        self.labels = self._label_groups()
        self._cell_labels = self.labels[self.is_member]
        #: By group, as are the remaining attributes.
        self.rows = np.empty(self._cell_labels.max(initial=-1) + 1, np.intp)
        self.rows[self._cell_labels] = self.is_member.nonzero()[1]
        self.n_latent = self.sum_by_group(is_latent).astype(np.intp)
        self.n_members = np.bincount(self._cell_labels)
        self.is_discrete = self.sum_by_group(is_latent & is_continuous) == 0
        is_nonlinear = needs_integral & (is_soft | ~is_gaussian)
        self.is_conditional_gaussian = self.sum_by_group(is_nonlinear) == 0
        self.log2_configurations = self.sum_by_group(is_latent * np.log2(sizes.clip(1)))

    def sum_by_group(self, cells: Floats | Mask) -> Floats:
        """Sum an array over the members of each group."""
        weights = np.broadcast_to(cells, self.is_member.shape)[self.is_member]
        return np.bincount(self._cell_labels, weights, len(self.rows)).astype(float)

    def iterate_batches(self, labels: Integers, width: int) -> Iterator[Groups]:
        """Yield these groups in batches; a latent variable takes `width` elements."""
        for n_latent in np.unique(self.n_latent[labels]):
            selected = labels[self.n_latent[labels] == n_latent]
            step = max(MAX_CELLS // ((n_latent + 1) * width + len(self.labels)), 1)
            for batch in np.split(selected, range(step, len(selected), step)):
                rows = self.rows[batch]
                is_member = self.labels[:, rows] == batch
                is_latent = is_member & self.is_latent[:, rows]
                yield Groups(self.observations, rows, is_member, is_latent)

    def _label_groups(self) -> Integers:
        labels = np.full(self.is_member.shape, -1)
        labels[self.is_member] = np.arange(n_cells := np.count_nonzero(self.is_member))
        links = [np.empty((2, 0), np.intp)]
        for u, v in self.observations.network.graph.edges:
            rows = np.flatnonzero(self.is_latent[u] & self.is_member[v])
            links.append(np.array([labels[u, rows], labels[v, rows]]))
        ends = np.hstack(links)
        adjacency = coo_array((np.ones(ends.shape[1]), tuple(ends)), (n_cells, n_cells))
        labels[self.is_member] = connected_components(adjacency, directed=False)[1]
        return labels
