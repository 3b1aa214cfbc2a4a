"""MCMC sweeps over missing values, for stochastic EM."""

import numpy as np

from ..._distributions.hybrid import HybridNetwork
from ..._model.evidence import make_batch_slices
from ..._model.types import Floats, Mask
from .groups import MAX_CELLS, Groups, Partition
from .nodes import (
    compute_log_prob,
    find_point_masses,
    predict_density,
    predict_probabilities,
    sample_forward,
    sample_node,
    select_states,
)
from .observations import Observations
from .posterior import normalize_weights

# The steps of a random walk, relative to the spread of the node's own distribution. A
# child may determine the value much more precisely than the parents do.
STEP_SIZES = 0.5, 0.1
# The number of joint values that a group chooses among.
N_CANDIDATES = 16


@np.errstate(all="ignore")
def resample_missing(
    network: HybridNetwork,
    values: Floats,
    is_missing: Mask,
    rng: np.random.Generator,
    n_sweeps: int,
) -> Floats:
    """Return a new completion, by moves that leave each row's posterior invariant.

    `values` is a completion, shaped (variables, rows) like `is_missing`. Variables
    without an observed descendant are summed out, and then sampled exactly.
    """
    graph, values, is_missing = network.graph, values.copy(), is_missing.copy()
    for v, value in network.fixed_values.items():
        values[v], is_missing[v] = value, False
    for block in make_batch_slices(values.shape[1], MAX_CELLS // len(values)):
        current, missing = values[:, block], is_missing[:, block]
        observations = Observations.from_values(
            network, np.where(missing, np.nan, current)
        )
        is_relevant = ~observations.is_barren
        no_targets = np.zeros_like(missing)
        partition = Partition(observations, no_targets, no_targets[:, :1])
        labels = np.flatnonzero(partition.n_latent > 1)
        for _ in range(n_sweeps):
            for groups in partition.iterate_batches(labels, N_CANDIDATES):
                _move_groups(groups, current, rng)
            for v in graph.order:
                if len(rows := np.flatnonzero(partition.is_latent[v])):
                    move = _move_number if v in network.bin_edges else _move_code
                    current[v, rows] = move(
                        network, v, current[:, rows], is_relevant[:, rows], rng
                    )
        sample_forward(network, current, ~is_relevant, rng)
    return values


def _move_groups(groups: Groups, values: Floats, rng: np.random.Generator) -> None:
    """Choose among each group's current values and ancestral samples, by likelihood.

    This is iterated importance resampling (Andrieu et al., 2010). It moves tightly
    related variables together, which moves of single variables cannot.
    """
    cells = groups.variables, groups.rows
    particles = values[cells][:, :, None].repeat(N_CANDIDATES, axis=2)
    candidates = particles[:, :, 1:]
    for v, indices in groups.iterate_nodes(groups.is_latent):
        parents = groups.get_parents(v, indices, candidates)
        draws = sample_node(
            groups.network, v, parents, candidates[0, indices].size, rng
        )
        candidates[groups.slots[v, indices], indices] = draws.reshape(len(indices), -1)
    weights = normalize_weights(groups.compute_log_likelihood(particles))[0]
    chosen = select_states(weights.T, rng.random(groups.rows.shape))
    values[cells] = particles[:, np.arange(len(groups)), chosen]


def _score_children(
    network: HybridNetwork,
    variable: int,
    values: Floats,
    is_relevant: Mask,
    candidates: Floats,
) -> Floats:
    """Return the children's log-likelihood at `candidates`, shaped (any, rows)."""
    total = np.zeros(candidates.shape)
    for child, parents in enumerate(network.graph.parents):
        if variable in parents and len(rows := np.flatnonzero(is_relevant[child])):
            family = [
                candidates[:, rows].ravel()
                if u == variable
                else np.tile(values[u, rows], len(total))
                for u in (*parents, child)
            ]
            total[:, rows] += compute_log_prob(network, child, family).reshape(
                len(total), -1
            )
    return total


def _move_code(
    network: HybridNetwork,
    variable: int,
    values: Floats,
    is_relevant: Mask,
    rng: np.random.Generator,
) -> Floats:
    """Sample a discrete variable given its Markov blanket."""
    n_rows, parents = (
        values.shape[1],
        [values[u] for u in network.graph.parents[variable]],
    )
    scores = np.log(predict_probabilities(network, variable, parents, n_rows))
    states = np.indices(scores.shape, float)[0]
    scores += _score_children(network, variable, values, is_relevant, states)
    peak = scores.max(0)
    codes = select_states(np.exp(scores - peak), rng.random(peak.shape))
    return np.where(peak > -np.inf, codes, values[variable])


def _move_number(
    network: HybridNetwork,
    variable: int,
    values: Floats,
    is_relevant: Mask,
    rng: np.random.Generator,
) -> Floats:
    """Propose from the node's own distribution, and then by random walks."""
    n_rows, parents = (
        values.shape[1],
        [values[u] for u in network.graph.parents[variable]],
    )
    density = predict_density(network, variable, parents, n_rows)

    def score(numbers: Floats) -> Floats:
        return _score_children(network, variable, values, is_relevant, numbers[None])[0]

    def draw_values() -> Floats:
        return density.sample(rng.random((2, n_rows)))

    current, current_score = values[variable], score(values[variable])
    for step_size in None, *STEP_SIZES:
        if step_size is None:
            proposed, log_ratio = draw_values(), np.zeros(n_rows)
        else:
            # The difference of two draws is symmetric, and has the node's scale.
            noise = (draw_values() - draw_values()) * rng.standard_normal(n_rows)
            proposed = current + step_size * noise
            log_ratio = density.log_prob(proposed) - density.log_prob(current)
            log_ratio[find_point_masses(network, variable, current)] = -np.inf
        proposed_score = score(proposed)
        log_ratio += proposed_score - current_score
        is_accepted = np.log(rng.random(n_rows)) < log_ratio
        current = np.where(is_accepted, proposed, current)
        current_score = np.where(is_accepted, proposed_score, current_score)
    return current
