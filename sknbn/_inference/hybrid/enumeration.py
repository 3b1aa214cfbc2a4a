"""Exact posteriors of groups with few discrete configurations.

Given a configuration, any continuous latent variables must be jointly normal, as in a
conditional linear Gaussian network (Lauritzen, 1992).
"""

import numpy as np

from ..._distributions.regression import ContinuousRegression
from ..._model.types import Floats, Integers
from .groups import Groups
from .posterior import Particles, normalize_weights


def enumerate_posterior(groups: Groups, n_particles: int) -> Particles:
    """Return a particle for each configuration, padded with weights of zero."""
    radix = groups.state_counts.clip(1)
    values = enumerate_codes(radix, n_particles)
    log_weights = np.where(np.arange(n_particles) < radix.prod(0)[:, None], 0, -np.inf)
    roots = None
    if (groups.state_counts == 0).any():
        roots, log_volume = _condition_gaussians(groups, values)
        log_weights += log_volume
    for v, indices in groups.iterate_nodes(groups.is_latent):
        log_weights[indices] += groups.evaluate_node(v, indices, values)
    log_weights += groups.compute_log_likelihood(values)
    weights, log_evidence = normalize_weights(log_weights)
    return Particles(groups, log_evidence, values, weights, roots)


def enumerate_codes(radix: Integers, n_particles: int) -> Floats:
    """Return the digits of each particle's index; `radix` is shaped (slots, groups)."""
    strides = radix.prod(0) // radix.cumprod(0)
    codes = np.arange(n_particles) // strides[:, :, None] % radix[:, :, None]
    return codes.astype(float)


def _condition_gaussians(groups: Groups, values: Floats) -> tuple[Floats, Floats]:
    """Replace the zeros in the continuous slots of `values` by posterior means.

    Return square roots of the covariances, and the log of the ratio of the joint
    density's integral to its peak. Each node is one equation of a least-squares
    problem, whose QR factorization stays accurate for nearly deterministic nodes.
    """
    network, (n_slots, n_groups, n_particles) = groups.network, values.shape
    equations = groups.is_member.cumsum(0) - 1
    system = np.zeros((n_groups, n_particles, equations.max() + 1, n_slots + 1))
    is_known = ~np.isnan(groups.observations.values[:, groups.rows])
    for v, indices in groups.iterate_nodes(
        groups.is_member & (groups.is_latent | is_known)
    ):
        distribution, parents = network.distributions[v], network.graph.parents[v]
        shape, gaussian = (len(indices), n_particles), None
        inputs = dict(zip(parents, groups.get_parents(v, indices, values), strict=True))
        if isinstance(distribution, ContinuousRegression):
            codes = [inputs[u] for u in parents if u not in network.bin_edges]
            gaussian = distribution.to_linear_gaussian(
                codes, len(indices) * n_particles
            )
        if gaussian is None:
            # A discrete slot gets an independent placeholder, to keep the full rank.
            latent = indices[groups.is_latent[v, indices]]
            system[latent, :, equations[v, latent], groups.slots[v, latent]] = 1
            continue
        inputs[v] = groups.get_values(v, indices, values)
        continuous = [u for u in inputs if u in network.bin_edges]
        residual = gaussian.intercept / gaussian.std
        for u, slope in zip(continuous, [*-gaussian.coefficients, 1], strict=True):
            residual = residual - slope / gaussian.std * inputs[u]
            latent = indices[is_latent := groups.is_latent[u, indices]]
            entries = (slope / gaussian.std).reshape(shape)[is_latent]
            system[latent, :, equations[v, latent], groups.slots[u, latent]] = entries
        system[indices, :, equations[v, indices], -1] = residual.reshape(shape)
    triangle = np.asarray(np.linalg.qr(system, "r"))[:, :, :n_slots]
    is_continuous = groups.state_counts == 0
    roots = np.linalg.inv(triangle[..., :-1]) * is_continuous.T[:, None, :, None]
    values += np.einsum("gpij,gpj->igp", roots, triangle[..., -1])
    log_determinant = np.log(np.abs(triangle.diagonal(0, 2, 3))).sum(2)
    return roots, is_continuous.sum(0)[:, None] * np.log(
        2 * np.pi
    ) / 2 - log_determinant
