"""Exact posteriors of large discrete groups, by `ExactInference`."""

import math
from collections.abc import Iterator

import numpy as np

from ..._distributions.base import ConditionalDistribution
from ..._distributions.network import Network
from ..._distributions.tabular import TabularDistribution
from ..._model.errors import IntractableError
from ..._model.evidence import Evidence
from ..._model.graph import Graph
from ..._model.types import Floats, Integers, Mask
from ..base import MAX_ENUMERATED
from ..exact.engine import ExactInference
from .enumeration import enumerate_codes
from .groups import Groups
from .posterior import Particles, Posterior, normalize_weights


def split_by_pattern(groups: Groups) -> Iterator[Groups]:
    """Yield the subsets of `groups` whose nodes have the same roles."""
    observations = groups.observations
    is_missing = np.isnan(observations.values[:, groups.rows])
    masks = True, groups.is_latent, is_missing, observations.is_soft[:, groups.rows]
    keys = np.packbits(np.vstack([groups.is_member & mask for mask in masks]), axis=0)
    patterns = np.unique(keys, axis=1, return_inverse=True)[1].ravel()
    for pattern in range(patterns.max() + 1):
        yield groups.take(np.flatnonzero(patterns == pattern))


class EliminationPosterior(Posterior):
    """Groups of one pattern, as evidence in a discrete network.

    CPTs and noisy-MAX nodes are kept, and other variables become uniform roots. A
    regression node or a leaf adds an auxiliary variable, whose state is the
    configuration of the node's latent family and whose likelihood is its factor.
    """

    def __init__(self, groups: Groups) -> None:
        self.groups, network, rows = groups, groups.network, groups.rows
        observations, is_latent = groups.observations, groups.is_latent[:, 0]
        is_known = ~np.isnan(observations.values[:, rows[0]])
        members = np.flatnonzero(groups.is_member[:, 0]).tolist()
        kept = {
            v: d
            for v in members
            if isinstance(d := network.distributions[v], ConditionalDistribution)
            and (is_latent[v] or is_known[v])
        }
        used = {u for v in kept for u in network.graph.get_family(v)}
        variables = sorted(used.union(groups.variables[:, 0].tolist()))
        self._indices = {v: i for i, v in enumerate(variables)}
        self._scopes = {
            v: [u for u in sorted(network.graph.get_family(v)) if is_latent[u]]
            for v in members
            if v not in kept
        }
        parents = [network.graph.parents[v] if v in kept else () for v in variables]
        sizes = [network.sizes[v] for v in variables]
        distributions = [
            kept.get(v) or TabularDistribution(np.full((1, size), 1 / size), ())
            for v, size in zip(variables, sizes, strict=True)
        ]
        roots = [v for v in variables if v not in kept]
        log_scale = np.log([network.sizes[v] for v in roots]).sum()
        likelihoods = {
            self._indices[v]: likelihood[:, rows]
            for v, likelihood in observations.likelihoods.items()
            if is_latent[v]
        }
        self._auxiliaries = {v: len(sizes) + i for i, v in enumerate(self._scopes)}
        for v, scope in self._scopes.items():
            particles = self._enumerate_scope(scope, len(groups))
            parents.append(tuple(scope))
            sizes.append(particles.shape[2])
            scope_sizes = tuple(network.sizes[u] for u in scope)
            distributions.append(TabularDistribution(np.eye(sizes[-1]), scope_sizes))
            if is_latent[v] or is_known[v]:
                logs = groups.evaluate_node(v, np.arange(len(rows)), particles)
            elif observations.is_soft[v, rows[0]]:
                logs = groups.integrate_leaf(v, np.arange(len(rows)), particles)
            else:
                continue
            weights, log_total = normalize_weights(logs)
            likelihoods[self._auxiliaries[v]] = np.nan_to_num(weights.T.copy())
            log_scale += log_total
        graph = Graph(tuple(tuple(self._indices[u] for u in p) for p in parents))
        codes = Evidence.make_empty(sizes, len(rows)).codes
        for v in variables:
            if is_known[v]:
                codes[self._indices[v]] = observations.values[v, rows]
        self._exact = ExactInference(Network(graph, distributions))
        self._evidence = Evidence(codes, likelihoods)
        self._slots = np.array([self._indices[v] for v in groups.variables[:, 0]])
        self.log_evidence = self._exact.log_likelihood(self._evidence) + log_scale
        self._marginals: list[Floats] = []

    def select_particles(self, variable: int, indices: Integers) -> Particles:
        sizes = self._exact.sizes
        if not self._marginals:
            flat = self._exact.compute_marginals(self._evidence, range(len(sizes)))
            self._marginals = np.split(flat, np.cumsum(sizes)[:-1])
        if self.groups.is_latent[variable, 0]:
            scope, index = [variable], self._indices[variable]
        else:
            scope, index = self._scopes[variable], self._auxiliaries[variable]
        return Particles(
            self.groups.take(indices),
            self.log_evidence[indices],
            self._enumerate_scope(scope, len(indices)),
            self._marginals[index].T[indices],
        )

    def sample(self, n: int, rng: np.random.Generator) -> Floats:
        codes = self._exact.sample(self._evidence, n, rng)[self._slots]
        return codes.reshape(len(codes), -1, n).astype(float)

    def find_map(self, is_target: Mask) -> Floats:
        targets = self._slots[is_target.any(1)].tolist()
        return self._exact.compute_map(self._evidence, targets)[self._slots].astype(
            float
        )

    def _enumerate_scope(self, scope: list[int], n_groups: int) -> Floats:
        """Return particles with each configuration of `scope`, and zeros elsewhere."""
        sizes = [self.groups.network.sizes[v] for v in scope]
        if (n_particles := math.prod(sizes)) > MAX_ENUMERATED:
            raise IntractableError(
                f"A node's missing family has {n_particles:,} configurations; the "
                f"limit for exact inference is {MAX_ENUMERATED:,}."
            )
        values = np.zeros((len(self.groups.variables), 1, n_particles))
        codes = enumerate_codes(np.array(sizes)[:, None], n_particles)
        values[self.groups.slots[scope, 0]] = codes
        return np.broadcast_to(values, (len(values), n_groups, n_particles))
