"""Fit alarm to a Parquet data set on two one-thread workers, and measure memory.

    python examples/benchmarks/cluster.py [--rows N] [--incomplete P ...] [--check]

In an incomplete row, 20% of the values are missing. Times are wall-clock seconds, and
memory is a process's peak resident size, imports included, as Linux reports it. --check
also fits the same rows in one process, which takes several gigabytes.
"""

import argparse
import re
import tempfile
import time
from importlib.resources import files
from pathlib import Path

import dask.dataframe as dd
import numpy as np
import pandas as pd
from distributed import Client, LocalCluster

from sknbn import BayesianNetworkEstimator

ALARM = files("pgmpy") / "utils" / "example_models" / "alarm.bif.gz"
PARTITION_ROWS = 500_000


def write_partitions(truth, directory, n_rows, incomplete_fraction):
    rng = np.random.default_rng(0)
    for start in range(0, n_rows, PARTITION_ROWS):
        X = truth.sample(min(PARTITION_ROWS, n_rows - start), random_state=rng)
        is_incomplete, is_missing = (
            rng.random(len(X)) < incomplete_fraction,
            np.zeros(X.shape, bool),
        )
        is_missing[is_incomplete] = rng.random((is_incomplete.sum(), X.shape[1])) < 0.2
        X.mask(is_missing).to_parquet(Path(directory, f"{start:012}.parquet"))


def get_peak_gigabytes():
    # From getrusage, a worker would inherit the peak of the process that started it.
    status = Path("/proc/self/status").read_text()
    return int(re.search(r"VmHWM:\s*(\d+) kB", status)[1]) * 1024 / 1e9


def fit_on_cluster(dag, directory):
    with (
        LocalCluster(
            n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
        ) as cluster,
        Client(cluster) as client,
    ):
        start = time.perf_counter()
        model = BayesianNetworkEstimator(dag).fit(dd.read_parquet(directory))
        seconds = time.perf_counter() - start
        peaks = [f"{peak:.2f}" for peak in client.run(get_peak_gigabytes).values()]
    print(
        f"  {seconds:.0f} s, {model.n_iter_} steps; workers {' and '.join(peaks)} GB, "
        f"client {get_peak_gigabytes():.2f} GB"
    )
    return model


def compare_with_local_fit(model, directory):
    start = time.perf_counter()
    local_model = BayesianNetworkEstimator(model.dag_).fit(pd.read_parquet(directory))
    seconds = time.perf_counter() - start
    cpts = model.cpts_
    max_difference = max(
        (cpts[v] - t).abs().max(axis=None) for v, t in local_model.cpts_.items()
    )
    print(
        f"  {seconds:.0f} s, {local_model.n_iter_} steps, "
        f"{get_peak_gigabytes():.2f} GB; "
        f"largest difference {max_difference:.1e}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=20_000_000)
    parser.add_argument("--incomplete", type=float, nargs="+", default=[0, 0.1])
    parser.add_argument("--check", action="store_true")
    args = parser.parse_args()
    truth = BayesianNetworkEstimator.read(ALARM)
    with tempfile.TemporaryDirectory() as root:
        fitted = []
        for fraction in args.incomplete:
            print(f"{args.rows:,} rows, {fraction:.0%} incomplete, on the cluster")
            directory = tempfile.mkdtemp(dir=root)
            write_partitions(truth, directory, args.rows, fraction)
            fitted.append((fraction, fit_on_cluster(truth.dag_, directory), directory))
        # Last, so that the client's peaks above do not include it.
        for fraction, model, directory in fitted if args.check else ():
            print(f"{fraction:.0%} incomplete, in one process")
            compare_with_local_fit(model, directory)


if __name__ == "__main__":
    main()
