"""The pooled prior and the default understudy, with default settings throughout.

    python examples/benchmarks/understudy.py [job ...] [--data DIRECTORY]

The jobs `density` and `vote` need DIRECTORY, with
density/{nltcs,plants}.{train,test}.data (Lowd and Davis, 2010) and vote/vote.csv (UCI's
congressional voting records). Everything runs on one thread.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
import pyagrum as gum
from common import (
    load,
    mask_random_fractions,
    query_pyagrum_marginals,
    time_call,
    to_dicts,
    to_pyagrum,
    use_threads,
)
from scipy.stats import gmean
from sklearn.model_selection import KFold, cross_val_score

from sknbn import BayesianNetworkEstimator, NeuralBNUnderstudy
from sknbn.datasets import load_asia
from sknbn.metrics import independence_violation, sample_mae, total_mae
from sknbn.structure import TreeSearch

SEEDS = range(10)


def evaluate_on_asia(models, sizes):
    """Return mean errors and fitting times, by number of rows and model."""
    truth, runs = load_asia(), []
    for n_rows in sizes:
        for seed in SEEDS:
            X = truth.sample(n_rows, random_state=seed)
            for name, model in models.items():
                model.set_params(dag=truth.dag_, random_state=seed)
                seconds = time_call(lambda: model.fit(X))[1]
                errors = total_mae(model, truth), sample_mae(model, truth)
                violation = independence_violation(model, truth.dag_)
                runs.append((n_rows, name, *errors, violation, seconds))
    columns = ["rows", "model", "total", "sample", "violation", "seconds"]
    return pd.DataFrame(runs, columns=columns).groupby(columns[:2], sort=False).mean()


def run_asia(data_directory):
    models = {
        "k2": BayesianNetworkEstimator(prior="k2"),
        "pooled": BayesianNetworkEstimator(),
        "understudy": NeuralBNUnderstudy(),
    }
    means = evaluate_on_asia(models, (100, 1000, 10_000))
    errors = means[["total", "sample"]]
    ratios = errors / errors.xs("k2", level="model")
    print(means.join(ratios.add_suffix(" / k2")).round(4).to_string())


def run_repair(data_directory):
    """Total MAE with each edge of Asia left out of the graph, from 10,000 rows."""
    truth = load_asia()
    X, errors = truth.sample(10_000, random_state=0), {}
    for edge in truth.dag_.edges:
        dag = truth.dag_.edges - {edge}
        errors[edge] = {
            "k2": total_mae(BayesianNetworkEstimator(dag, prior="k2").fit(X), truth),
            "understudy": total_mae(
                NeuralBNUnderstudy(dag, random_state=0).fit(X), truth
            ),
        }
    print(pd.DataFrame(errors).T.round(3).to_string())


def run_million(data_directory, n_rows=1_000_000, n_columns=25):
    """A chain of continuous variables, alternating with categorical ones."""
    rng, columns = np.random.default_rng(0), {}
    number, label = np.zeros(n_rows), np.zeros(n_rows, int)
    for i in range(n_columns):
        number = 0.6 * number + 0.3 * label + rng.normal(size=n_rows)
        label = np.digitize(number - label + rng.logistic(size=n_rows), [-1, 1])
        columns[f"x{i}"] = np.exp(number) if i % 3 else number
        columns[f"c{i}"] = pd.Categorical.from_codes(label, list("abc"))
    X = pd.DataFrame(columns)
    rows = X.head(5000).drop(columns="c12")
    for model in BayesianNetworkEstimator(), NeuralBNUnderstudy(random_state=0):
        print(f"{model}: fit {time_call(lambda: model.fit(X))[1]:.0f} s", flush=True)
        for fraction in 0, 0.25:
            evidence = rows.mask(rng.random(rows.shape) < fraction)
            seconds = time_call(lambda: model.predict_proba(evidence, targets="c12"))[1]
            print(
                f"{fraction:.0%} missing: {len(rows) / seconds:,.0f} rows/s", flush=True
            )


def run_strategies(data_directory):
    models = {
        name: NeuralBNUnderstudy(strategy=name) for name in ("plain", "reg", "cor")
    }
    print(evaluate_on_asia(models, (100, 1000)).round(4).to_string())


def run_priors(data_directory):
    """KL divergence from the truth, estimated on 20,000 test rows."""
    runs = []
    for name in "sachs", "alarm", "insurance", "hepar2", "win95pts":
        truth = load(name)
        test_rows = truth.sample(20_000, random_state=99)
        true_score = truth.score_samples(test_rows).mean()
        for n_rows in 200, 2000:
            for seed in SEEDS:
                X = truth.sample(n_rows, random_state=seed)
                for prior in "pooled", "k2", "bdeu":
                    model = BayesianNetworkEstimator(truth.dag_, prior=prior)
                    seconds = time_call(lambda: model.fit(X))[1]
                    divergence = true_score - model.score_samples(test_rows).mean()
                    runs.append((name, n_rows, prior, divergence, seconds))
    runs = pd.DataFrame(runs, columns=["network", "rows", "prior", "KL", "seconds"])
    means = runs.pivot_table(["KL", "seconds"], ["network", "rows"], "prior")
    table = means["KL"].assign(
        of_k2=lambda kl: kl["pooled"] / kl["k2"],
        of_better=lambda kl: kl["pooled"] / kl[["k2", "bdeu"]].min(axis=1),
        seconds=means["seconds", "pooled"],
    )
    print(table.round(3).to_string())
    print(f"geometric mean of pooled / k2: {gmean(table['of_k2']):.3f}")


def run_distill(data_directory):
    """The student with refine=False; refinement.py measures refine=True."""
    for name in "alarm", "child", "insurance", "hepar2", "win95pts", "andes":
        teacher, model = load(name), NeuralBNUnderstudy(refine=False, random_state=0)
        seconds = time_call(lambda: model.distill(teacher))[1]
        evidence = mask_random_fractions(teacher.sample(50_000, random_state=0))
        rate = len(evidence) / time_call(lambda: model.predict_proba(evidence), 3)[1]
        engine, rows = (
            gum.LazyPropagation(to_pyagrum(teacher)),
            to_dicts(evidence.head(200)),
        )
        pyagrum_rate = (
            len(rows)
            / time_call(
                lambda: query_pyagrum_marginals(lambda: engine, teacher.states_, rows),
                2,
            )[1]
        )
        print(
            f"{name:10} {seconds:5.1f} s   sample MAE {sample_mae(model, teacher):.4f}"
            f" {rate:10,.0f} rows/s, {rate / pyagrum_rate:.0f}x pyAgrum",
            flush=True,
        )


def run_density(data_directory):
    for name in "nltcs", "plants":
        train, test = (
            pd.read_csv(data_directory / "density" / f"{name}.{part}.data", header=None)
            for part in ("train", "test")
        )
        model, seconds = time_call(
            lambda: NeuralBNUnderstudy(random_state=0).fit(train)
        )
        scores, score_seconds = time_call(lambda: model.score_samples(test))
        print(
            f"{name:7}{scores.mean():8.3f}   fit {seconds:.0f} s, "
            f"scoring {score_seconds:.0f} s"
        )


def run_vote(data_directory):
    X = pd.read_csv(data_directory / "vote" / "vote.csv", na_values="?")
    for model in (
        NeuralBNUnderstudy(random_state=0),
        BayesianNetworkEstimator(TreeSearch()),
    ):
        scores = cross_val_score(model, X, cv=KFold(10, shuffle=True, random_state=0))
        print(f"{scores.mean():.4f} {model}")


if __name__ == "__main__":
    jobs = {
        job.__name__.removeprefix("run_"): job
        for job in (
            run_asia,
            run_repair,
            run_million,
            run_strategies,
            run_priors,
            run_distill,
            run_density,
            run_vote,
        )
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=list(jobs)[:-2])
    parser.add_argument("--data", type=Path)
    options = parser.parse_args()
    use_threads(1)
    for name in options.jobs:
        print(f"\n{name}", flush=True)
        jobs[name](options.data)
