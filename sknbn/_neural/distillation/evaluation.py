"""A student's error against its teacher, on typical and on difficult queries."""

from dataclasses import replace

import numpy as np

from ..._inference.base import Inference
from ..._inference.exact.engine import ExactInference
from ..._inference.policy import AdaptiveInference
from ..._model.evidence import Evidence
from ..._model.types import MISSING, Codes, Floats
from ..result import ApproximationError
from .strategy import temper_network

# The operations to spend on each set of queries, which take up to about a second.
MAX_OPERATIONS = 3e8
MIN_QUERIES, MAX_QUERIES = 4, 2000
# A reference run has this many times the particles that a difficult query needs.
PARTICLE_RATIO, MIN_REFERENCE_PARTICLES = 4, 2**12
MAX_RARE_OBSERVATIONS = 3


def measure_errors(
    student: Inference, teacher: AdaptiveInference, rng: np.random.Generator
) -> dict[str, ApproximationError]:
    """Return the errors of `student` ("bare") and of `teacher` itself ("refined").

    The file format fixes these keys. The reference is exact inference, or else a longer
    run of the particle filter with another seed.
    """
    query_sets = _sample_queries(teacher.exact, rng)
    approximate = replace(teacher.approximate, quiet=True)
    if teacher.is_exact:
        reference: Inference = teacher
        query_cost = max(approximate.exact.estimate_worst_cost(), 1)
    else:
        max_particles = PARTICLE_RATIO * MIN_REFERENCE_PARTICLES
        pilot = replace(approximate, max_particles=max_particles)
        n_used, particle_cost = pilot.measure_particle_use(
            Evidence(query_sets[1][:, :MIN_QUERIES])
        )
        n_particles = max(PARTICLE_RATIO * n_used, MIN_REFERENCE_PARTICLES)
        reference = replace(
            approximate, seed=approximate.seed + 1, min_particles=n_particles
        )
        query_cost = n_particles * particle_cost
    n_queries = max(int(MAX_OPERATIONS / query_cost), MIN_QUERIES)
    queries = [Evidence(codes[:, :n_queries]) for codes in query_sets]
    sizes, is_target = np.array(student.sizes), queries[0].codes == MISSING
    # The mean is over states, then over a query's targets, then over queries.
    target_weights = is_target / is_target.sum(0).clip(1)
    state_weights = (target_weights / sizes[:, None]).repeat(sizes, axis=0)

    def compute_marginals(model: Inference) -> list[Floats]:
        return [model.compute_marginals(rows, range(len(sizes))) for rows in queries]

    def compute_error(model: Inference) -> ApproximationError:
        pairs = zip(compute_marginals(model), expected, strict=True)
        errors = [abs(a - b) for a, b in pairs]
        mean = (errors[0] * state_weights).sum() / max(target_weights.sum(), 1)
        return ApproximationError(float(mean), float(np.hstack(errors).max()))

    expected, zero = compute_marginals(reference), ApproximationError(0.0, 0.0)
    return {
        "bare": compute_error(student),
        "refined": zero if teacher.is_exact else compute_error(approximate),
    }


def _sample_queries(teacher: ExactInference, rng: np.random.Generator) -> list[Codes]:
    """Sample rows that observe half of the variables, all leaves, and rare states."""
    network, empty = teacher.network, Evidence.make_empty(teacher.sizes)
    typical = teacher.sample(empty, MAX_QUERIES, rng)
    tempered = replace(teacher, network=temper_network(network))
    rare = tempered.sample(empty, MAX_QUERIES, rng)
    counts = [
        np.bincount(typical[v], minlength=size)[rare[v]]
        for v, size in enumerate(network.sizes)
    ]
    # Without the noise, every row would observe the same states.
    ranks = (np.log1p(counts) + rng.normal(size=rare.shape)).argsort(0).argsort(0)
    n_observed = 1 + np.arange(MAX_QUERIES) % MAX_RARE_OBSERVATIONS
    is_parent = np.isin(np.arange(len(rare)), [u for u, _ in network.graph.edges])
    return [
        np.where(rng.random(typical.shape) < 0.5, MISSING, typical),
        np.where(is_parent[:, None], MISSING, typical),
        np.where(ranks < n_observed, rare, MISSING),
    ]
