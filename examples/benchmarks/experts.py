"""Benchmark file reading against pyAgrum, CPT sensitivity, and prior networks.

python examples/benchmarks/experts.py [reading] [sensitivity] [prior]
"""

import argparse
from pathlib import Path

import numpy as np
import pyagrum as gum
from common import TEMP_DIRECTORY, extract_bif, load, time_call, use_threads

from sknbn import BayesianNetworkEstimator
from sknbn.inspection import table_sensitivity

N_SEEDS, N_ROWS, LOG_NOISE_STD = 10, 200, 0.7


def time_reading():
    print("| Network | Format | MB | sknbn, s | pyAgrum, s | Ratio |")
    for name in "andes", "munin", "diabetes":
        for suffix in ".bif", ".net", ".bifxml":
            path = extract_bif(name)
            if suffix != ".bif":
                peer, path = (
                    gum.loadBN(path),
                    str(Path(TEMP_DIRECTORY.name, name + suffix)),
                )
                gum.saveBN(peer, path)
            _, sknbn_seconds = time_call(lambda: BayesianNetworkEstimator.read(path), 3)
            _, pyagrum_seconds = time_call(lambda: gum.loadBN(path), 3)
            size = Path(path).stat().st_size / 1e6
            print(
                f"| {name} | {suffix} | {size:.2f} | {sknbn_seconds:.3f} "
                f"| {pyagrum_seconds:.3f} "
                f"| {sknbn_seconds / pyagrum_seconds:.1f} |"
            )


def time_sensitivity():
    """Time the first call on a fresh model: a root, given a sample of every leaf."""
    print("| Network | Entries | Median ms | Worst ms |")
    for name in "alarm", "hepar2", "andes":
        dag, times = load(name).dag_, []
        roots = [v for v in dag if not dag.pred[v]]
        leaves = [v for v in dag if not dag.succ[v] and v not in roots]
        for seed in range(N_SEEDS):
            model, target = load(name), roots[seed % len(roots)]
            row = model.sample(random_state=seed).iloc[0][leaves].to_dict()
            derivatives, seconds = time_call(
                lambda: table_sensitivity(model, target, row)
            )
            times.append(1000 * seconds)
        print(
            f"| {name} | {len(derivatives):,} | {np.median(times):.0f} "
            f"| {max(times):.0f} |"
        )


def evaluate_prior_network():
    """Compare KL divergences from the truth, estimated on 20,000 sampled rows.

    The prior network has each true parameter times a log-normal factor.
    """
    sample_sizes = "auto", 5, 50, 200
    print(
        "| Network | Prior | Rows | Rows, K2 |",
        *(f"Both, n={n} |" for n in sample_sizes),
    )
    for name in "alarm", "insurance", "hepar2":
        truth, divergences = load(name), []
        test = truth.sample(20_000, random_state=N_SEEDS)
        true_score = truth.score_samples(test).mean()
        for seed in range(N_SEEDS):
            rng, tables = np.random.default_rng(seed), {}
            for v, table in truth.cpts_.items():
                table *= rng.lognormal(0, LOG_NOISE_STD, table.shape)
                tables[v] = table.div(table.sum(axis=1), axis=0)
            prior = BayesianNetworkEstimator.from_tables(tables)
            X = truth.sample(N_ROWS, random_state=seed)
            models = [prior, BayesianNetworkEstimator(truth.dag_).fit(X)]
            models.append(BayesianNetworkEstimator(truth.dag_, prior="k2").fit(X))
            for n in sample_sizes:
                model = BayesianNetworkEstimator(prior=prior, equivalent_sample_size=n)
                models.append(model.fit(X))
            divergences.append(
                [true_score - m.score_samples(test).mean() for m in models]
            )
        cells = (f"{x.mean():.2f} ({x.max():.2f}) |" for x in np.transpose(divergences))
        print(f"| {name} |", *cells)
        results = np.array(divergences)
        win_counts = (results[:, 3:] < results[:, :3].min(1, keepdims=True)).sum(0)
        print("| seeds better than all three | | | |", *(f"{n} |" for n in win_counts))


if __name__ == "__main__":
    jobs = {
        "reading": time_reading,
        "sensitivity": time_sensitivity,
        "prior": evaluate_prior_network,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=list(jobs))
    use_threads(1)
    for name in parser.parse_args().jobs:
        jobs[name]()
