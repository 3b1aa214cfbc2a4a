"""Structure learning against R's bnlearn and naive Bayes, on one thread each.

    python examples/benchmarks/structure.py [job ...] [--networks name ...] [--data DIR]

Times are CPU seconds. They include input encoding for sknbn, but not for bnlearn. The
jobs recovery, gaussian, gaps and sachs need an Rscript that has bnlearn (conda-forge:
r-bnlearn).
The jobs sachs and real need DIR to hold sachs/, vote/vote.csv and density/.
"""

import argparse
import json
import resource
import subprocess
import warnings
from importlib.util import find_spec
from itertools import product
from pathlib import Path

import networkx as nx
import numpy as np
import pandas as pd
from common import TEMP_DIRECTORY, load, mask_random_fractions, time_call, use_threads
from sklearn.model_selection import StratifiedKFold, cross_validate
from sklearn.naive_bayes import CategoricalNB

from sknbn import BayesianNetworkEstimator, NetworkClassifier, NeuralBNUnderstudy
from sknbn.datasets import load_asia, load_wisconsin, make_network
from sknbn.metrics import total_mae
from sknbn.structure import PCSearch, ScoreSearch, TreeSearch, check_dag

NETWORKS = [
    *("alarm", "insurance", "hepar2", "hailfinder", "win95pts"),
    *("andes", "barley", "mildew", "munin1", "pathfinder"),
]
# bnlearn rejects a constant column. It prints its best time, and then the edges.
R_SCRIPT = """
suppressMessages(library(bnlearn))
X <- read.csv("{path}", colClasses = "{column_class}", na.strings = "-1")
X <- X[, lengths(lapply(X, function(x) unique(na.omit(x)))) > 1]
best <- Inf
for (i in 1:{repeats}) best <- min(best, system.time(dag <- {call})[["user.self"]])
cat(best, t(arcs(dag)))
"""
TABU = 'tabu(X, score = "bic")'
GAUSSIAN_TABU = 'tabu(X, score = "bic-g")'
GAUSSIAN_NETWORKS = "ecoli70", "magic-niab", "magic-irri", "arth150"
STRUCTURAL_EM = 'structural.em(X, maximize = "tabu")'
REMOVALS = [
    ("tub", "xray"),
    ("lung", "xray"),
    ("smoke", "lung"),
    ("tub", "dysp"),
    ("asia", "tub"),
]


def run_search(X, search=None, repeats=1):
    search, seconds = time_call(lambda: (search or ScoreSearch()).fit(X), repeats)
    return list(search.dag_.edges), seconds


def run_bnlearn(X, args, call=TABU, repeats=1):
    path, names = (
        Path(TEMP_DIRECTORY.name, "rows.csv"),
        {f"v{i}": c for i, c in enumerate(X)},
    )
    is_numeric = X.select_dtypes("category").empty
    codes = X if is_numeric else X.apply(lambda column: column.cat.codes)
    codes.set_axis(names, axis=1).to_csv(path, index=False)
    script = R_SCRIPT.format(
        path=path.as_posix(),
        call=call,
        repeats=repeats,
        column_class="numeric" if is_numeric else "factor",
    )
    output = subprocess.check_output([args.rscript, "-e", script], text=True)
    seconds, *endpoints = output.split()
    endpoints = [names[end] for end in endpoints]
    return list(zip(endpoints[::2], endpoints[1::2], strict=True)), float(seconds)


def get_skeleton(edges):
    return set(map(frozenset, edges))


def count_wrong_edges(edges, truth):
    return len(get_skeleton(edges) ^ get_skeleton(truth.dag_.edges))


def score_held_out(edges, X, test, prior):
    network = BayesianNetworkEstimator(edges, prior=prior).fit(X)
    return network.score_samples(test).mean()


def benchmark_recovery(args):
    """Wrong undirected edges, time, and held-out log-likelihood under two priors."""
    results = {}
    for name in args.networks:
        truth = load(name)
        X = truth.sample(5000, random_state=args.seed)
        test = truth.sample(20_000, random_state=args.seed + 1)
        results_by_method = {
            "sknbn": run_search(X, repeats=2),
            "tabu": run_bnlearn(X, args, repeats=2),
        }
        for method, (edges, seconds) in results_by_method.items():
            results[name, method] = {
                "wrong": count_wrong_edges(edges, truth),
                "seconds": seconds,
            }
            for prior in "pooled", "k2":
                results[name, method][prior] = score_held_out(edges, X, test, prior)
    table = pd.DataFrame(results).T.unstack(sort=False)
    ratios = table["seconds", "sknbn"] / table["seconds", "tabu"]
    print(table.round(3).to_string(), table["wrong"].sum().to_dict(), sep="\n")
    print(f"time: {np.exp(np.log(ratios).mean()):.2f}x, at worst {ratios.max():.2f}x")


def sample_gaussian_network(name, n_rows, is_nonlinear, seed):
    """Return rows of one of pgmpy's Gaussian networks, and its edges.

    With `is_nonlinear`, each parent acts through a random function of equal variance.
    """
    directory = Path(find_spec("pgmpy").origin).parent / "utils" / "example_models"
    model = json.loads((directory / f"{name}.json").read_text())
    dag, rng, columns = nx.DiGraph(model["arcs"]), np.random.default_rng(seed), {}
    dag.add_nodes_from(model["nodes"])
    for child in nx.topological_sort(dag):
        cpd = model["cpds"][child]
        columns[child] = rng.normal(scale=cpd["variance"][0] ** 0.5, size=n_rows)
        for parent in cpd["parents"]:
            values = columns[parent]
            if is_nonlinear:
                z = (values - values.mean()) / values.std()
                effect = rng.choice([z, z**2, np.tanh(2 * z), np.sin(2 * z), abs(z)])
                values = effect / effect.std() * values.std()
            columns[child] += cpd["coefficients"][parent][0] * values
    return pd.DataFrame(columns)[model["nodes"]], dag.edges


def benchmark_gaussian_networks(args):
    """Wrong undirected edges of the regression score, and of bnlearn's bic-g."""
    results = {}
    for case in product(GAUSSIAN_NETWORKS, (200, 5000), (False, True)):
        X, true_edges = sample_gaussian_network(*case, args.seed)
        results_by_method = {
            "sknbn": run_search(X, ScoreSearch("regression")),
            "tabu": run_bnlearn(X, args, GAUSSIAN_TABU),
        }
        for method, (edges, seconds) in results_by_method.items():
            n_wrong = len(get_skeleton(edges) ^ get_skeleton(true_edges))
            results[*case, method] = {"wrong": n_wrong, "seconds": seconds}
    table = (
        pd.DataFrame(results).T.unstack().rename_axis(["network", "rows", "nonlinear"])
    )
    print(table.round(1).to_string(), table["wrong"].sum().to_dict(), sep="\n")


def hide_at_random(X, missing_rate, seed):
    """Mask values at random (MAR), each column depending on a complete one."""
    rng = np.random.default_rng(seed)
    complete_columns, X = (
        rng.choice(X.columns, X.shape[1] // 4, replace=False),
        X.copy(),
    )
    rate = missing_rate * X.shape[1] / (X.shape[1] - len(complete_columns))
    for name in X.columns.drop(complete_columns):
        predictor = X[rng.choice(complete_columns)]
        odds = np.where(predictor == predictor.mode()[0], 1, rng.choice([1 / 3, 2]))
        X[name] = X[name].mask(rng.random(len(X)) < rate * odds / odds.mean())
    return X


def benchmark_missing_values(args, n_samples=5):
    """Alarm with 30% of its values missing at random.

    bnlearn takes minutes, and so gets only the last sample.
    """
    truth = load("alarm")
    for seed in range(args.seed, args.seed + n_samples):
        X = truth.sample(5000, random_state=seed)
        incomplete = hide_at_random(X, 0.3, seed)
        results_by_method = {
            "complete": run_search(X),
            "incomplete": run_search(incomplete),
        }
        for method, (edges, seconds) in results_by_method.items():
            print(
                f"{method} {count_wrong_edges(edges, truth)} wrong, {seconds:.1f} s",
                end="; ",
            )
        print(flush=True)
    edges, seconds = run_bnlearn(incomplete, args, STRUCTURAL_EM)
    print(f"structural.em {count_wrong_edges(edges, truth)} wrong, {seconds:.1f} s")


def benchmark_worst_cases(args):
    """Time default fits on data that could make the search or EM very slow."""
    X = make_network(200, random_state=0).sample(2000, random_state=0)
    rng = np.random.default_rng(0)
    tables = {
        "pathfinder": load("pathfinder").sample(5000, random_state=0),
        "200 columns": X,
        "the same with 30% missing": X.mask(rng.random(X.shape) < 0.3),
    }
    for name, table in tables.items():
        model, seconds = time_call(lambda: BayesianNetworkEstimator().fit(table))
        dropped, loss = model.search_.dropped_edges_, model.search_.dropped_share_
        print(f"{name}: {seconds:.1f} s, {len(dropped)} edges dropped ({loss:.1%})")
    walk = rng.integers(-3, 4, (5000, 120)).cumsum(1) + rng.integers(
        300, size=(5000, 1)
    )
    X = pd.DataFrame(walk % 300).astype(pd.CategoricalDtype(range(300)))
    for prior in "pooled", "k2":
        model = BayesianNetworkEstimator([(v, v + 1) for v in range(119)], prior=prior)
        print(f"120 x 300 states, {prior}: {time_call(lambda: model.fit(X))[1]:.2f} s")


def benchmark_sachs(args):
    """Undirected edges of the reference graph, recovered from real measurements."""
    directory = args.data / "sachs"
    X = pd.read_csv(directory / "sachs.2005.discrete.txt", sep="\t").astype("category")
    lines = (directory / "sachs.2005.ground.truth.graph.txt").read_text().splitlines()
    true = get_skeleton(line.split()[1::2] for line in lines if "-->" in line)
    results_by_method = {
        "ScoreSearch": run_search(X),
        "PCSearch": run_search(X, PCSearch()),
        "tabu": run_bnlearn(X, args),
    }
    for method, (edges, seconds) in results_by_method.items():
        n_true = len(get_skeleton(edges) & true)
        print(
            f"sachs      {method:12}{n_true:4} of {len(true)}, "
            f"{len(edges) - n_true} others{seconds:8.2f} s"
        )


def report_classifier(name, classifier, X, y):
    folds = StratifiedKFold(10, shuffle=True, random_state=0)
    scoring = "accuracy", "neg_log_loss"
    scores = pd.DataFrame(cross_validate(classifier, X, y, cv=folds, scoring=scoring))
    accuracy, loss = scores["test_accuracy"].mean(), -scores["test_neg_log_loss"].mean()
    print(f"{name:32}accuracy {accuracy:.4f}   log loss {loss:.3f}", flush=True)


def report_exact_classifiers(name, X, y):
    """Naive Bayes treats a missing value as one more state."""
    codes = X.astype("category").apply(lambda column: column.cat.codes + 1)
    naive = CategoricalNB(min_categories=codes.max() + 1)
    report_classifier(f"{name}, CategoricalNB", naive, codes, y)
    for label, dag in ("default", None), ("TAN", TreeSearch(y.name)):
        network = BayesianNetworkEstimator(dag)
        report_classifier(f"{name}, exact, {label}", NetworkClassifier(network), X, y)


def benchmark_wisconsin(args):
    """Ten folds, with the graph learned inside each."""
    X = load_wisconsin()
    y = X.pop("class")
    report_exact_classifiers("wisconsin", X, y)
    understudy = NeuralBNUnderstudy(dag=ScoreSearch(), random_state=0)
    report_classifier(
        "wisconsin, understudy, default", NetworkClassifier(understudy), X, y
    )


def benchmark_graph_completion(args, n_samples=5, n_checks=200):
    """Asia without one edge: the error before and after a search, and check_dag."""
    truth = load_asia()
    samples = [truth.sample(10_000, random_state=seed) for seed in range(n_checks)]
    errors = []
    for removed in REMOVALS:
        edges = [edge for edge in truth.dag_.edges if edge != removed]
        incomplete = BayesianNetworkEstimator(edges, prior="k2")
        completed = BayesianNetworkEstimator(ScoreSearch(start=edges, required=edges))
        errors.append(
            [
                np.mean([total_mae(model.fit(X), truth) for X in samples[:n_samples]])
                for model in (incomplete, completed)
            ]
        )
        flagged = np.mean([not check_dag(X, edges).empty for X in samples[:20]])
        print(
            f"without {' -> '.join(removed):15}total MAE {errors[-1][0]:.4f}, "
            f"completed {errors[-1][1]:.4f}; flagged {flagged:.0%}"
        )
    flagged = np.mean([not check_dag(X, truth.dag_).empty for X in samples])
    before, after = np.mean(errors, axis=0)
    print(f"mean {before:.4f}, completed {after:.4f}; true graph flagged {flagged:.1%}")


def benchmark_real_data(args):
    """The default estimator on real data sets, and its inference throughput."""
    X = pd.read_csv(args.data / "vote" / "vote.csv", na_values="?")
    report_exact_classifiers("vote", X.drop(columns="Class"), X["Class"])
    for name in "nltcs", "plants":
        X, test = (
            pd.read_csv(args.data / "density" / f"{name}.{part}.data", header=None)
            for part in ("train", "test")
        )
        X = X.astype(pd.CategoricalDtype([0, 1]))
        model, seconds = time_call(lambda: BayesianNetworkEstimator().fit(X))
        evidence = mask_random_fractions(test.head(200))
        _, query_seconds = time_call(lambda: model.predict_proba(evidence))
        print(
            f"{name:11}fit {seconds:.1f} s, {model.dag_.number_of_edges()} edges, "
            f"held-out {model.score_samples(test).mean():.3f}, "
            f"{len(evidence) / query_seconds:,.0f} rows per second"
        )


def benchmark_scaling(args):
    """Many columns, and many rows."""
    for n_columns, n_rows in (1000, 10_000), (100, 1_000_000):
        truth = make_network(n_columns, n_states=(2, 4), random_state=0)
        search = ScoreSearch()
        edges, seconds = run_search(truth.sample(n_rows, random_state=0), search)
        wrong = count_wrong_edges(edges + search.dropped_edges_, truth)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        print(
            f"{n_rows:,} rows of {n_columns:,}: {seconds:.0f} s, {peak:.1f} GB so far, "
            f"{wrong} wrong of {len(truth.dag_.edges)}; then "
            f"{len(search.dropped_edges_)} dropped ({search.dropped_share_:.0%})",
            flush=True,
        )


if __name__ == "__main__":
    jobs = {
        "recovery": benchmark_recovery,
        "gaussian": benchmark_gaussian_networks,
        "gaps": benchmark_missing_values,
        "bounded": benchmark_worst_cases,
        "wisconsin": benchmark_wisconsin,
        "mending": benchmark_graph_completion,
        "scale": benchmark_scaling,
        "sachs": benchmark_sachs,
        "real": benchmark_real_data,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", metavar="job", help=", ".join(jobs))
    parser.add_argument("--networks", nargs="+", default=NETWORKS)
    parser.add_argument("--rscript", default="Rscript")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--data", type=Path)
    args = parser.parse_args()
    if {"sachs", "real"} & set(args.jobs) and not args.data:
        parser.error("sachs and real need --data")
    use_threads(1)
    warnings.filterwarnings("ignore", "To keep exact inference|The learned graph")
    for job in args.jobs or list(jobs)[: None if args.data else -2]:
        jobs[job](args)
