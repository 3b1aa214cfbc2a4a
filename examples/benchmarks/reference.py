"""A reference MCMC sampler for binary networks, independent of the package.

It is Metropolis sampling with parallel tempering on the evidence. A move flips one
variable, and its unobserved descendants either keep their states or are resampled with
common random numbers. Variables are in topological order. Run this file to check it
against enumeration.
"""

# ruff: noqa: NPY002  (numba has only the global generator)
import itertools

import numpy as np
from numba import njit

# Each hotter chain raises the evidence likelihood, plus `LEAK`, to this power.
COOLING, LEAK = 0.62, 1e-3


def estimate_posteriors(parents, tables, rows, is_observed, n_sweeps, n_chains=1):
    """Return P(state 1) from each half of a run, shaped (halves, rows, variables).

    The rows are draws from the network, so a chain that starts there needs no burn-in.
    """
    n = len(parents)
    ones = np.zeros((n, max(map(len, tables))))
    strides = np.zeros((n, n), int)
    for v, table in enumerate(tables):
        ones[v, : len(table)] = table[:, 1]
        strides[list(parents[v]), v] = 2 ** np.arange(len(parents[v]))[::-1]
    tails, children = np.nonzero(strides)
    graph = tails.searchsorted(np.arange(n + 1)), children, strides[tails, children]
    is_deterministic = np.array([(table.max(1) == 1).all() for table in tables])
    halves = [
        _run_chains(
            graph,
            ones,
            is_deterministic,
            row,
            row @ strides,
            mask,
            n_sweeps,
            n_chains,
            seed,
        )
        for seed, (row, mask) in enumerate(
            zip(rows.astype(int), is_observed, strict=True)
        )
    ]
    return np.swapaxes(halves, 0, 1)


@njit
def _flip_variable(graph, x, cells, v):
    starts, children, strides = graph
    x[v] = 1 - x[v]
    for edge in range(starts[v], starts[v + 1]):
        cells[children[edge]] += (2 * x[v] - 1) * strides[edge]


@njit
def _run_sweep(
    graph, ones, weights, is_deterministic, is_observed, is_relevant, x, cells, follow
):
    """Propose a flip of each unobserved, non-deterministic ancestor of the evidence."""
    starts, children, _ = graph
    before, flipped = np.full(len(x), -1), np.empty(len(x), np.int64)
    for first in range(len(x)):
        if (
            is_observed[first]
            or is_deterministic[first]
            or not is_relevant[first]
            or np.random.random() < 0.1
        ):
            continue
        old = new = 1.0
        n_flipped, n_pending, v = 0, 1, first
        before[first] = cells[first]
        while n_pending:
            while before[v] < 0:
                v += 1
            flips = v == first
            if not flips and not is_observed[v] and (follow or is_deterministic[v]):
                p, u = ones[v, before[v]], np.random.random()
                u = u * p if x[v] else p + u * (1 - p)
                flips = (u < ones[v, cells[v]]) != x[v]
            else:
                old *= weights[v, before[v], x[v]]
                new *= weights[v, cells[v], x[v] ^ flips]
            before[v], n_pending = -1, n_pending - 1
            if flips:
                for edge in range(starts[v], starts[v + 1]):
                    child = children[edge]
                    if is_relevant[child] and before[child] < 0:
                        before[child], n_pending = cells[child], n_pending + 1
                _flip_variable(graph, x, cells, v)
                flipped[n_flipped], n_flipped = v, n_flipped + 1
        if not np.random.random() * old < new:
            for i in range(n_flipped):
                _flip_variable(graph, x, cells, flipped[i])


@njit
def _run_chains(
    graph, ones, is_deterministic, row, row_cells, is_observed, n_sweeps, n_chains, seed
):
    np.random.seed(seed)
    (starts, children, _), is_relevant = graph, is_observed.copy()
    for v in range(len(row) - 1, -1, -1):
        is_relevant[v] |= is_relevant[children[starts[v] : starts[v + 1]]].any()
    weights = [np.stack((1 - ones, ones), 2) for _ in range(n_chains)]
    for chain in range(1, n_chains):
        weights[chain][is_observed] = (weights[chain][is_observed] + LEAK) ** (
            COOLING**chain
        )
    chains = [(row.copy(), row_cells.copy()) for _ in range(n_chains)]
    observed, barren = np.flatnonzero(is_observed), np.flatnonzero(~is_relevant)
    halves = np.zeros((2, len(row)))
    for sweep in range(n_sweeps):
        for chain_weights, (x, cells) in zip(weights, chains):  # noqa: B905
            _run_sweep(
                graph,
                ones,
                chain_weights,
                is_deterministic,
                is_observed,
                is_relevant,
                x,
                cells,
                sweep % 4 < 2,
            )
        for cold in range(sweep % 2, n_chains - 1, 2):
            a, b, ratio = chains[cold][1], chains[cold + 1][1], 1.0
            for v in observed:
                chain_weights, warm = (
                    weights[cold][v, :, row[v]],
                    weights[cold + 1][v, :, row[v]],
                )
                ratio *= (
                    chain_weights[b[v]]
                    * warm[a[v]]
                    / (chain_weights[a[v]] * warm[b[v]])
                )
            if np.random.random() < ratio:
                chains[cold], chains[cold + 1] = chains[cold + 1], chains[cold]
        x, cells = chains[0]
        for v in barren:
            if (np.random.random() < ones[v, cells[v]]) != x[v]:
                _flip_variable(graph, x, cells, v)
        halves[2 * sweep // n_sweeps] += x
    return halves * 2 / n_sweeps


def measure_error(seed, n=12):
    """Return the largest error on a small network with some deterministic tables."""
    rng = np.random.default_rng(seed)
    parents = [np.sort(rng.permutation(v)[:3]) for v in range(n)]
    tables = [rng.dirichlet([0.5, 0.5], 2 ** len(indices)) for indices in parents]
    tables[4::2] = [table.round() for table in tables[4::2]]
    configurations, joint = np.array([*itertools.product([0, 1], repeat=n)]), 1.0
    for v, table in enumerate(tables):
        family = configurations[:, [*parents[v], v]].T
        joint = joint * table.reshape([2] * len(family))[tuple(family)]
    rows = rng.choice(configurations, 10, p=joint)
    is_observed = rng.random(rows.shape) < rng.random((len(rows), 1))
    weights = joint * ((configurations == rows[:, None]) | ~is_observed[:, None]).all(2)
    expected = weights @ configurations / weights.sum(1, keepdims=True)
    return abs(
        estimate_posteriors(parents, tables, rows, is_observed, 40_000, 4).mean(0)
        - expected
    ).max()


if __name__ == "__main__":
    print(f"error against enumeration: {max(map(measure_error, range(3))):.3f}")
