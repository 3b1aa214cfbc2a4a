"""Error and speed of ``inference="approximate"``, on one thread.

    python examples/benchmarks/approximate.py [job ...] [--data DIRECTORY] [--seed N]

A row's error is its largest absolute error in any probability. The job `promedus`
needs DIRECTORY, with promedus/N.bif.gz and N.json (the UAI 2014 cases).
"""

import argparse
import copy
import json
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pyagrum as gum
from common import (
    load,
    query_pyagrum_marginals,
    time_call,
    to_dicts,
    to_pyagrum,
    use_threads,
)
from pgmpy.factors.discrete import TabularCPD
from pgmpy.models import DiscreteBayesianNetwork
from reference import estimate_posteriors
from sklearn.exceptions import ConvergenceWarning

from sknbn import BayesianNetworkEstimator
from sknbn.datasets import make_network


def make_model(parents, tables):
    model = DiscreteBayesianNetwork()
    model.add_nodes_from(names := [f"x{v}" for v in range(len(tables))])
    for name, indices, table in zip(names, parents, tables, strict=True):
        given = [names[u] for u in indices]
        sizes = [tables[u].shape[1] for u in indices]
        model.add_edges_from((parent, name) for parent in given)
        model.cpds.append(TabularCPD(name, table.shape[1], table.T, given, sizes))
    return BayesianNetworkEstimator.from_pgmpy(model)


def get_parents_and_tables(network):
    indices = {name: v for v, name in enumerate(network.states_)}
    tables = network.cpts_.values()
    parents = [[indices[u] for u in table.index.names if u] for table in tables]
    return parents, [table.to_numpy() for table in tables]


def generate_evidence(network, n_rows, rng):
    """Yield a description, complete rows of codes, and the mask of observed cells."""
    parents, tables = get_parents_and_tables(network)
    shape = n_rows, len(tables)

    def sample_codes(model, n):
        rows = model.sample(n, random_state=rng)
        return np.column_stack([rows[name].cat.codes for name in rows])

    rows, typical = sample_codes(network, n_rows), sample_codes(network, 5000)
    yield "random fraction", rows, rng.random(shape) < rng.random((n_rows, 1))
    leaves = np.array([not n for _, n in network.dag_.out_degree])
    yield "all leaves", rows, np.tile(leaves, (n_rows, 1))
    yield "2-10%", rows, rng.random(shape) < rng.uniform(0.02, 0.1, (n_rows, 1))
    tempered = [t**0.25 / (t**0.25).sum(1, keepdims=True) for t in tables]
    atypical = sample_codes(make_model(parents, tempered), n_rows)
    counts = np.array([(typical == row).sum(0) for row in atypical])
    ranks = (np.log1p(counts) + rng.normal(size=shape)).argsort(1).argsort(1)
    yield "one rare finding", atypical, ranks < 1
    yield "three rare findings", atypical, ranks < 3


def to_frame(network, rows, is_observed):
    codes = np.where(is_observed, rows, -1).T
    columns = map(pd.Categorical.from_codes, codes, network.states_.values())
    return pd.DataFrame(dict(zip(network.states_, columns, strict=True)))


def make_approximate(network):
    return copy.deepcopy(network).set_params(inference="approximate", random_state=0)


def report_errors(model, description, evidence, expected):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ConvergenceWarning)
        actual, seconds = time_call(lambda: model.predict_proba(evidence))
    errors = abs(actual.to_numpy() - expected).max(1)
    print(
        f"{description:38}{(errors > 0.1).sum():3} of {len(errors)} over 0.1, "
        f"mean {errors.mean():.3f}, max {errors.max():.3f}, "
        f"{len(errors) / seconds:6,.0f} rows/s{' (warned)' * bool(caught)}",
        flush=True,
    )


def compare_with_mcmc(name, network, options, n_rows, n_sweeps, n_chains=1):
    rng, n_rows = np.random.default_rng(options.seed), round(n_rows * options.fraction)
    model, arrays = make_approximate(network), get_parents_and_tables(network)
    print(f"{name}: first query {time_call(lambda: model.predict_proba({}))[1]:.1f} s")
    for kind, *cells in generate_evidence(network, n_rows, rng):
        halves = estimate_posteriors(*arrays, *cells, n_sweeps, n_chains)
        means, noise = halves.mean(0), abs(halves[0] - halves[1]).max() / 2
        expected = np.stack([1 - means, means], 2).reshape(n_rows, -1)
        evidence = to_frame(network, *cells)
        report_errors(model, f"  {kind} (±{noise:.2f})", evidence, expected)
    return model


def make_diagnostic_network(seed):
    return make_network(
        140, n_causes=40, n_parents=6, tables="noisy-or", random_state=seed
    )


def run_dense(options):
    network = make_diagnostic_network(options.seed)
    model = compare_with_mcmc("dense", network, options, 300, 6000)
    peer, rng = to_pyagrum(network), np.random.default_rng(1)
    for kind, *cells in [*generate_evidence(network, 2000, rng)][:2]:
        evidence = to_frame(network, *cells)
        names, rows = list(evidence), to_dicts(evidence.head(20))
        _, peer_seconds = time_call(
            lambda: query_pyagrum_marginals(
                lambda: gum.LoopyBeliefPropagation(peer), names, rows
            )
        )
        rate = len(evidence) / time_call(lambda: model.predict_proba(evidence))[1]
        print(f"  {kind}: {rate:,.0f} rows/s; pyAgrum {len(rows) / peer_seconds:.1f}")


def run_grid(options, side=30):
    """Each row of each CPT gives one state a probability from 0.9 to 0.99."""
    rng = np.random.default_rng(options.seed)
    parents = [
        [v - side] * (v >= side) + [v - 1] * (v % side > 0) for v in range(side**2)
    ]
    tables = [
        abs(np.eye(2)[rng.integers(2, size=n)] - rng.uniform(0.01, 0.1, (n, 1)))
        for n in (2 ** len(indices) for indices in parents)
    ]
    compare_with_mcmc("grid", make_model(parents, tables), options, 20, 12_000)


def run_gates(options):
    """40 causes, 30 gates of three causes each, and 70 findings of five of either."""
    rng = np.random.default_rng(options.seed)
    causes = get_parents_and_tables(make_diagnostic_network(options.seed))[1][:40]
    noisy = make_network(
        75, n_causes=5, n_parents=5, tables="noisy-or", random_state=rng
    )
    n_on = np.array([cell.bit_count() for cell in range(8)])
    gates = [np.eye(2)[rule.astype(int)] for rule in (n_on > 0, n_on > 1, n_on % 2)]
    pools = [(1, 0)] * 40 + [(40, 3)] * 30 + [(70, 5)] * 70
    parents = [sorted(rng.choice(*pool, replace=False)) for pool in pools]
    findings = get_parents_and_tables(noisy)[1][5:]
    network = make_model(parents, causes + gates * 10 + findings)
    compare_with_mcmc("gates", network, options, 100, 6000, n_chains=5)


def run_public(options):
    for name in "alarm", "insurance", "hepar2", "win95pts", "andes", "pigs":
        model = make_approximate(network := load(name))
        rng = np.random.default_rng(options.seed)
        for kind, *cells in generate_evidence(network, 200, rng):
            expected = network.predict_proba(evidence := to_frame(network, *cells))
            report_errors(model, f"{name}, {kind}", evidence, expected.to_numpy())


def run_promedus(options):
    for path in sorted((options.data / "promedus").glob("*.json")):
        network = BayesianNetworkEstimator.read(path.with_suffix(".bif.gz"))
        evidence = json.loads(path.read_text())["evidence"]
        expected = network.predict_proba(evidence).to_numpy()
        report_errors(make_approximate(network), path.stem, evidence, expected)


if __name__ == "__main__":
    functions = run_public, run_dense, run_grid, run_gates, run_promedus
    jobs = {function.__name__.removeprefix("run_"): function for function in functions}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=list(jobs)[:-1])
    parser.add_argument("--data", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--fraction", type=float, default=1, help="of the MCMC rows")
    options = parser.parse_args()
    use_threads(1)
    for name in options.jobs:
        jobs[name](options)
