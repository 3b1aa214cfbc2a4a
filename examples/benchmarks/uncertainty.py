"""Measure the coverage and run time of credible intervals, on one thread.

    python examples/benchmarks/uncertainty.py [job ...] [--tables DIR] [--studies N]

The job edges needs an Rscript that has bnlearn, and fits needs DIR to hold CSV files.
"""

import argparse
import itertools
import subprocess
import warnings
from pathlib import Path

import networkx as nx
import numpy as np
import pandas as pd
from common import TEMP_DIRECTORY, load, mask_random_fractions, time_call, use_threads
from scipy import stats

from sknbn import AveragedNetworks, BayesianNetworkEstimator, NetworkImputer
from sknbn.causal import causal_effect, effect_interval
from sknbn.tables import from_function

#: Errors within a data set are correlated, so a small network needs more of them.
N_DATA_SETS = {"asia": 40, "sachs": 12, "alarm": 4}
R_SCRIPT = """
options(warn = -1)
suppressMessages(library(bnlearn))
X <- read.csv("{path}", colClasses = "factor")
X <- X[, sapply(X, nlevels) > 1]
seconds <- system.time(s <- boot.strength(X, R = 200, algorithm = "hc"))[["user.self"]]
write.csv(cbind(s, seconds), row.names = FALSE)
"""


def mask_at_random(X, missing_rate, seed):
    return X.mask(np.random.default_rng(seed).random(X.shape) < missing_rate)


def compute_bootstrap_interval(model, X, evidence, n):
    """Return the percentile interval of `n` refits to bootstrap samples."""
    posteriors = [
        model.fit(X.sample(frac=1, replace=True, random_state=i)).predict_proba(
            evidence
        )
        for i in range(n)
    ]
    return np.quantile(posteriors, [0.025, 0.975], axis=0, method="weibull")


def measure_coverage(args):
    """Print the fraction of intervals that contain the true posterior probability."""
    cases = itertools.product(args.networks, (200, 2000), (0, 0.3))
    for name, n_rows, missing_rate in cases:
        truth, results = load(name), []
        for seed in range(N_DATA_SETS.get(name, 4)):
            X = mask_at_random(
                truth.sample(n_rows, random_state=seed), missing_rate, seed
            )
            evidence = mask_random_fractions(
                truth.sample(200, random_state=1000 + seed), seed
            )
            true_posteriors = truth.predict_proba(evidence)
            is_missing = evidence.isna()[
                true_posteriors.columns.get_level_values(0)
            ].to_numpy()
            model = BayesianNetworkEstimator(truth.dag_)
            intervals = {
                "graph": model.fit(X).predict_interval(evidence),
                "averaged": AveragedNetworks().fit(X).predict_interval(evidence),
            }
            if seed < args.bootstrapped:
                intervals["bootstrap"] = compute_bootstrap_interval(
                    model, X, evidence, 39
                )
            for method, bounds in intervals.items():
                lower, upper, p = (
                    np.asarray(x)[is_missing] for x in (*bounds, true_posteriors)
                )
                is_covered = (lower - 1e-12 <= p) & (p <= upper + 1e-12)
                results.append((method, is_covered.mean(), (upper - lower).mean()))
        groups = pd.DataFrame(results, columns=["by", "coverage", "width"]).groupby(
            "by", sort=False
        )
        summaries = [
            f"{method} {group.coverage.mean():.1%} (worst {group.coverage.min():.0%}), "
            f"width {group.width.mean():.3f}"
            for method, group in groups
        ]
        print(
            f"{name:7}{n_rows:5} rows, {missing_rate:4.0%} missing:",
            "; ".join(summaries),
            flush=True,
        )


def make_logistic_cpt(seed, parents):
    """Return the CPT of a binary variable, with random effects and interactions."""
    rng = np.random.default_rng(seed)
    coefficients = [rng.normal(0, 0.7, len(values)) for values in parents.values()]

    def compute_row(*states):
        logit = sum(
            values[state] for values, state in zip(coefficients, states, strict=True)
        )
        p = 1 / (1 + np.exp(-logit - rng.normal(0, 0.3)))
        return {0: 1 - p, 1: p}

    return from_function(compute_row, parents)


def make_study(seed, door):
    """Return a random network with an effect of x on y, and its latent variables."""
    binary, ternary = [0, 1], [0, 1, 2]
    tables = {"u": {0: 0.6, 1: 0.4}, "w": {0: 0.3, 1: 0.3, 2: 0.4}}
    tables["x"] = make_logistic_cpt([seed, 0], {"u": binary, "w": ternary})
    if door == "back":
        tables["y"] = make_logistic_cpt(
            [seed, 1], {"u": binary, "w": ternary, "x": binary}
        )
    else:
        tables["m"] = make_logistic_cpt([seed, 2], {"x": binary})
        tables["y"] = make_logistic_cpt(
            [seed, 1], {"u": binary, "w": ternary, "m": binary}
        )
    return BayesianNetworkEstimator.from_tables(tables), ["u", "w"] * (door == "front")


def measure_effect_coverage(args):
    """Print the coverage of `effect_interval`, with a new network in each study."""
    for door, n_rows, missing_rate in itertools.product(
        ("back", "front"), (200, 2000), (0, 0.3)
    ):
        is_covered = []
        for seed in range(args.studies):
            truth, latent = make_study(seed, door)
            true_effect = causal_effect(truth, "x", "y")[1].diff()[1]
            X = truth.sample(n_rows, random_state=seed).drop(columns=latent)
            dag = [("x", "m"), ("m", "y"), ("x", "y")] if latent else truth.dag_
            model = BayesianNetworkEstimator(dag).fit(
                mask_at_random(X, missing_rate, seed)
            )
            interval = effect_interval(model, "x", "y", truth.dag_, extrapolate=True)
            is_covered.append(
                interval.lower[1, 1] <= true_effect <= interval.upper[1, 1]
            )
        print(
            f"{door} door, {n_rows} rows, {missing_rate:.0%} missing: "
            f"{np.mean(is_covered):.1%}",
            flush=True,
        )


def estimate_slope(X):
    """Return the coefficient of x in a regression of y on x and z, and its variance."""
    design = np.column_stack([np.ones(len(X)), X[["x", "z"]].to_numpy(float)])
    coefficients, (squares,), *_ = np.linalg.lstsq(design, X["y"].to_numpy(float))
    return coefficients[1], squares / (len(X) - 3) * np.linalg.inv(design.T @ design)[
        1, 1
    ]


def measure_imputation_coverage(args, n_rows=400, m=20):
    """Print the coverage of Rubin's rules, with 30% of x missing at random given y."""
    dag = [("z", "x"), ("z", "y"), ("x", "y")]
    for kind, graph in itertools.product(("labels", "numbers"), (dag, None)):
        is_covered = []
        for seed in range(args.studies):
            rng = np.random.default_rng(seed)
            if kind == "labels":
                z = rng.integers(2, size=n_rows)
                x = 1.0 * (rng.random(n_rows) < 0.3 + 0.4 * z)
                y = 1 * (rng.random(n_rows) < 0.2 + 0.3 * x + 0.3 * z)
            else:
                z, x, y = rng.normal(size=(3, n_rows))
                x += 0.5 * z
                y += 0.3 * x + 0.3 * z
            x[rng.random(n_rows) < np.where(y > y.mean(), 0.45, 0.15)] = np.nan
            X = pd.DataFrame({"z": z, "x": x, "y": y})
            imputer = NetworkImputer(sample_posterior=True, random_state=seed)
            imputer.fit(X, dag=graph)
            estimates, variances = np.transpose(
                [
                    estimate_slope(imputer.set_params(random_state=i).transform(X))
                    for i in range(m)
                ]
            )
            between = (1 + 1 / m) * estimates.var(ddof=1)
            total = variances.mean() + between
            half_width = (
                stats.t.ppf(0.975, (m - 1) * (total / between) ** 2) * total**0.5
            )
            is_covered.append(abs(estimates.mean() - 0.3) <= half_width)
        print(
            f"{kind}, {'given' if graph else 'no'} graph: {np.mean(is_covered):.1%}",
            flush=True,
        )


def measure_edge_error(args, n_samples=3):
    """Print the total squared error of the adjacency probabilities, and bnlearn's."""
    for name, n_rows in itertools.product(("alarm", "insurance"), (200, 1000)):
        truth, results = load(name), []
        names = list(truth.states_)
        adjacency = nx.to_numpy_array(truth.dag_.to_undirected(), names)
        for seed in range(n_samples):
            X = truth.sample(n_rows, random_state=10 + seed)
            model, seconds = time_call(lambda: AveragedNetworks().fit(X))
            probabilities = model.edge_probabilities_ + model.edge_probabilities_.T
            X.apply(lambda c: c.cat.codes).to_csv(
                path := Path(TEMP_DIRECTORY.name, "rows.csv"), index=False
            )
            command = [args.rscript, "-e", R_SCRIPT.format(path=path.as_posix())]
            with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
                peer = pd.read_csv(process.stdout)
            peer_probabilities = peer.pivot(
                index="from", columns="to", values="strength"
            )
            peer_probabilities = peer_probabilities.reindex(
                index=names, columns=names
            ).fillna(0)
            errors = [
                np.square(p.to_numpy() - adjacency).sum() / 2
                for p in (probabilities, peer_probabilities)
            ]
            results.append([*errors, errors[0] / errors[1], seconds / peer.seconds[0]])
        (error, peer_error, _, time_ratio), (*_, max_error_ratio, max_time_ratio) = (
            np.mean(results, 0),
            np.max(results, 0),
        )
        print(
            f"{name:10}{n_rows:5} rows: {error:.1f} against {peer_error:.1f} "
            f"(worst ratio {max_error_ratio:.2f}), in {time_ratio:.2f} of the time "
            f"(worst {max_time_ratio:.2f})",
            flush=True,
        )


def time_intervals(args):
    """Time the first and second `predict_interval` on 1,000 alarm rows."""
    truth = load("alarm")
    evidence = mask_random_fractions(truth.sample(1000, random_state=1))
    for prior, missing_rate in itertools.product(("pooled", "k2"), (0, 0.3)):
        X = mask_at_random(truth.sample(2000, random_state=0), missing_rate, 0)
        model = BayesianNetworkEstimator(truth.dag_, prior=prior).fit(X)
        first, second = (
            time_call(lambda: model.predict_interval(evidence))[1] for _ in range(2)
        )
        bootstrap_seconds = (
            20
            * time_call(lambda: compute_bootstrap_interval(model, X, evidence, 10))[1]
        )
        print(
            f"{prior}, {missing_rate:.0%} missing: {first:.2f} s, then {second:.2f} s; "
            f"200 refits take {bootstrap_seconds / first:.0f} times the first"
        )
    averaged = AveragedNetworks().fit(truth.sample(2000, random_state=0))
    print(
        f"averaged: {time_call(lambda: averaged.predict_interval(evidence))[1]:.2f} s"
    )


def time_fits(args):
    """Time `AveragedNetworks.fit`, relative to the default estimator's."""
    for path in sorted(args.tables.glob("*.csv")):
        X = pd.read_csv(path, keep_default_na=False, na_values="").dropna(
            axis=1, how="all"
        )
        single_seconds, averaged_seconds = (
            time_call(lambda: kind().fit(X), 3)[1]
            for kind in (BayesianNetworkEstimator, AveragedNetworks)
        )
        print(
            f"{path.stem:15}{averaged_seconds:5.2f} s, "
            f"{averaged_seconds / single_seconds:.1f} times one fit",
            flush=True,
        )


if __name__ == "__main__":
    jobs = {
        "coverage": measure_coverage,
        "effects": measure_effect_coverage,
        "imputation": measure_imputation_coverage,
        "edges": measure_edge_error,
        "speed": time_intervals,
        "fits": time_fits,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", metavar="job", help=", ".join(jobs))
    parser.add_argument("--networks", nargs="+", default=list(N_DATA_SETS))
    parser.add_argument("--studies", type=int, default=500)
    parser.add_argument("--bootstrapped", type=int, default=2, help="samples")
    parser.add_argument("--rscript", default="Rscript")
    parser.add_argument("--tables", type=Path)
    args = parser.parse_args()
    if "fits" in args.jobs and not args.tables:
        parser.error("fits needs --tables")
    use_threads(1)
    warnings.filterwarnings("ignore", "To keep exact inference|The learned graph")
    for job in args.jobs or list(jobs)[: None if args.tables else -1]:
        jobs[job](args)
