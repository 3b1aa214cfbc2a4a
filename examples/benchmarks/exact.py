"""Exact inference against pyAgrum, nbn and pgmpy, on one thread each.

    python examples/benchmarks/exact.py [job ...] [--networks name ...]
    python examples/benchmarks/exact.py --promedus DIRECTORY

sknbn is timed from DataFrame to DataFrame; the others get preprocessed input.
DIRECTORY has diagnostic cases of the UAI 2014 competition, each as N.bif.gz and N.json,
with its "evidence" and the published probability of "yes" for each variable.
"""

import argparse
import copy
import json
import resource
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pyagrum as gum
import torch
from common import (
    compute_max_difference,
    extract_bif,
    load,
    mask_random_fractions,
    query_pyagrum_marginals,
    time_call,
    to_dicts,
    to_pyagrum,
    use_threads,
)
from nbn import NeuralBayesianNetwork
from nbn.inference.tensor_ve import TensorVariableElimination

from sknbn import BayesianNetworkEstimator


def print_result(job, name, actual, reference, check):
    print(
        f"{job:24}{name:11}{actual:12,.1f} /s   peer{reference:12,.1f} /s "
        f"{actual / reference:8.1f}x   {check}",
        flush=True,
    )


def time_cold_call(network, call, repeats=2):
    """Time a call on fresh copies of a network, which have planned nothing yet."""
    copies = [copy.deepcopy(network) for _ in range(repeats)]
    return time_call(lambda: call(copies.pop()), repeats)


def compare_with_pyagrum(job, name, n_rows, n_peer_rows, seed=0):
    network = load(name)
    names = list(network.states_)
    evidence = mask_random_fractions(network.sample(n_rows, random_state=seed), seed)
    evidence = evidence.drop_duplicates()
    actual, seconds = time_cold_call(network, lambda m: m.predict_proba(evidence), 3)

    peer, rows = to_pyagrum(network), to_dicts(evidence.head(n_peer_rows))
    engine = gum.LazyPropagation(peer)
    reference, peer_seconds = time_call(
        lambda: query_pyagrum_marginals(lambda: engine, names, rows), 2
    )
    rates = len(evidence) / seconds, len(rows) / peer_seconds
    print_result(
        job,
        name,
        *rates,
        f"difference {compute_max_difference(actual, reference, names):.0e}",
    )


def run_marginals(
    networks=("alarm", "hepar2", "win95pts", "insurance", "andes", "pigs"),
):
    """Each row has a different missing fraction; all targets; includes planning."""
    for name in networks:
        n_rows = 50_000 if len(load(name).states_) < 100 else 4000
        compare_with_pyagrum("marginals, pyAgrum", name, n_rows, n_rows // 100)


def run_small_batches(networks=("mildew", "munin2", "water", "diabetes", "barley")):
    """The same for 20 rows of networks with large cliques; three sets of rows."""
    for name in networks:
        for seed in range(3):
            compare_with_pyagrum("20 rows, pyAgrum", name, 20, 20, seed)


def run_soft_evidence(networks=("alarm", "hepar2", "insurance"), n_rows=30_000):
    """Soft evidence on every variable, compared with hard evidence alone."""
    for name in networks:
        network = load(name)
        evidence = mask_random_fractions(network.sample(n_rows, random_state=0))
        plain, peer_seconds = time_cold_call(
            network, lambda m: m.predict_proba(evidence), 3
        )
        weights = np.random.default_rng(0).random(plain.shape)
        table = pd.DataFrame(weights, columns=plain.columns)
        _, seconds = time_cold_call(
            network, lambda m: m.predict_proba(evidence, likelihoods=table), 3
        )
        print_result(
            "likelihoods, plain", name, n_rows / seconds, n_rows / peer_seconds, ""
        )


def compute_pyagrum_mpe(engine, row):
    engine.setEvidence(row)
    try:
        return engine.mpe().todict(withLabels=True) | row
    except gum.GumException:
        return None


def run_mpe(networks=("alarm", "hepar2", "insurance"), n_rows=30_000):
    """Each row's MPE; rows on which pyAgrum raises count towards its rate."""
    for name in networks:
        network = load(name)
        evidence = mask_random_fractions(network.sample(n_rows, random_state=0))
        actual, seconds = time_cold_call(network, lambda m: m.predict(evidence), 3)
        engine, rows = (
            gum.LazyPropagation(to_pyagrum(network)),
            to_dicts(evidence.head(300)),
        )
        peer_rows, peer_seconds = time_call(
            lambda: [compute_pyagrum_mpe(engine, row) for row in rows], 2
        )
        reference = {i: row for i, row in enumerate(peer_rows) if row}
        reference = pd.DataFrame.from_dict(reference, orient="index")
        lead = network.score_samples(
            actual.loc[reference.index]
        ) - network.score_samples(reference)
        check = (
            f"{len(reference)} of 300; lead {lead.min():.0e} to {lead.max():.0e} nats"
        )
        print_result(
            "predict, pyAgrum", name, n_rows / seconds, len(rows) / peer_seconds, check
        )


def run_same_columns(networks=("alarm", "hepar2", "insurance", "andes"), n_rows=20_000):
    """A random half of the columns is observed in every row; three such halves."""
    for name in networks:
        network, peer = (
            load(name),
            NeuralBayesianNetwork.from_bif(extract_bif(name), "cpu"),
        )
        engine, X = TensorVariableElimination(), network.sample(n_rows, random_state=0)
        for job, per_call, n_calls in ("all targets", None, 1), ("one target", 1, 8):
            seconds = peer_seconds = difference = n_answered = 0
            for seed in range(3):
                shuffled = np.random.default_rng(seed).permutation(X.columns).tolist()
                observed, hidden = shuffled[::2], shuffled[1::2]
                evidence = X[observed].drop_duplicates()
                codes = {
                    c: torch.tensor(evidence[c].cat.codes.to_numpy()).long()
                    for c in observed
                }
                for start in range(n_calls):
                    targets = hidden[start:][:per_call]
                    actual, a = time_call(
                        lambda: network.predict_proba(evidence, targets=targets), 3
                    )
                    with torch.no_grad():
                        reference, b = time_call(
                            lambda: [
                                peer.query_batch([t], codes, engine) for t in targets
                            ],
                            3 if per_call else 1,
                        )
                    difference = max(
                        difference,
                        np.abs(actual.to_numpy() - np.hstack(reference)).max(),
                    )
                    seconds, peer_seconds = seconds + a, peer_seconds + b
                    n_answered += len(evidence)
            rates = n_answered / seconds, n_answered / peer_seconds
            print_result(f"{job}, nbn", name, *rates, f"difference {difference:.0e}")


def run_one_query(networks=("alarm", "hepar2"), n_queries=300):
    """One query at a time, each with new evidence."""
    with warnings.catch_warnings(action="ignore"):
        from pgmpy.inference import VariableElimination

    for name in networks:
        network, rng = load(name), np.random.default_rng(0)
        names, engine = list(network.states_), gum.LazyPropagation(to_pyagrum(network))
        elimination = VariableElimination(network.to_pgmpy())
        rows = to_dicts(
            mask_random_fractions(network.sample(n_queries, random_state=0))
        )
        queries = [(names[rng.integers(len(names))], row) for row in rows]
        queries = [(t, {n: x for n, x in row.items() if n != t}) for t, row in queries]

        def query_pyagrum(target, row, engine=engine):
            engine.setEvidence(row)
            engine.setTargets({target})
            return engine.posterior(target).toarray()

        def query_pgmpy(target, row, elimination=elimination):
            return elimination.query([target], row, show_progress=False).values

        actual, seconds = time_cold_call(
            network, lambda m: [m.query(*q) for q in queries], 3
        )
        for peer in query_pyagrum, query_pgmpy:
            reference, peer_seconds = time_call(lambda: [peer(*q) for q in queries], 3)
            difference = max(
                np.abs(a - b).max() for a, b in zip(actual, reference, strict=True)
            )
            rates = n_queries / seconds, n_queries / peer_seconds
            print_result(
                f"one query, {peer.__name__[6:]}",
                name,
                *rates,
                f"difference {difference:.0e}",
            )


def run_promedus(directory):
    """Answer every variable of each case, planning included."""
    for path in sorted(directory.glob("*.json")):
        case = json.loads(path.read_text())
        network = BayesianNetworkEstimator.read(path.with_suffix(".bif.gz"))
        posteriors, seconds = time_call(lambda: network.predict_proba(case["evidence"]))
        difference = max(
            abs(posteriors[v, "yes"].item() - p) for v, p in case["yes"].items()
        )
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        print(f"{path.stem:6}{seconds:6.2f} s, error {difference:.0e}, {peak:,.0f} MiB")


def learn_pyagrum(table, template, em=False):
    learner = gum.BNLearner(table, template, ["?"])
    learner.useSmoothingPrior(1)
    if em:
        learner.useEM(1e-4)
    return learner.learnParameters(template.dag())


def from_pyagrum(peer, like):
    """Return our estimator with the tables that pyAgrum learned."""
    tables = {}
    for name, table in like.cpts_.items():
        axes = [name, *filter(None, table.index.names[::-1])]
        tables[name] = (
            peer.cpt(name).reorganize(axes).toarray().reshape(table.shape) * 1e15
        )
    return BayesianNetworkEstimator(like.dag_, prior=tables).fit(like.sample(1))


def run_em(networks=("alarm",), n_rows=5000):
    """Fit the tables with a fifth of the cells missing."""
    for name in networks:
        network = load(name)
        X = network.sample(n_rows, random_state=0)
        X = X.mask(np.random.default_rng(0).random(X.shape) < 0.2)
        model = BayesianNetworkEstimator(network.dag_, prior="k2")
        _, seconds = time_call(lambda: model.fit(X), 2)
        table, template = X.astype(object).fillna("?"), to_pyagrum(network)
        peer, peer_seconds = time_call(lambda: learn_pyagrum(table, template, em=True))
        actual, reference = (
            m.score_samples(X).mean() for m in (model, from_pyagrum(peer, network))
        )
        check = f"log-likelihood {actual:.4f} against {reference:.4f}"
        print_result(
            "EM, pyAgrum", name, n_rows / seconds, n_rows / peer_seconds, check
        )


def run_fit_and_sample(networks=("alarm",), n_rows=1_000_000):
    """Draw a million rows, and fit K2 tables to them."""
    for name in networks:
        network = load(name)
        template = to_pyagrum(network)
        X, seconds = time_call(lambda: network.sample(n_rows, random_state=0), 2)
        generator = gum.BNDatabaseGenerator(template)
        bits, peer_seconds = time_call(lambda: generator.drawSamples(n_rows))
        actual, reference = network.score_samples(X).mean(), bits * np.log(2) / n_rows
        check = f"log-likelihood {actual:.2f} against {reference:.2f}"
        print_result(
            "sample, pyAgrum", name, n_rows / seconds, n_rows / peer_seconds, check
        )

        model = BayesianNetworkEstimator(network.dag_, prior="k2")
        _, seconds = time_call(lambda: model.fit(X), 2)
        peer, peer_seconds = time_call(lambda: learn_pyagrum(X, template))
        reference = from_pyagrum(peer, network).cpts_
        difference = max(
            (t - reference[n]).abs().max(axis=None) for n, t in model.cpts_.items()
        )
        rates = n_rows / seconds, n_rows / peer_seconds
        print_result("fit K2, pyAgrum", name, *rates, f"difference {difference:.0e}")


def run_memory(networks=("alarm",), n_rows=1_000_000):
    """How far a million answers raise the peak memory; run it first, on Linux."""
    for name in networks:
        network = load(name)
        blocks = (
            mask_random_fractions(network.sample(n_rows // 100, random_state=i), i)
            for i in range(100)
        )
        evidence = pd.concat(blocks, ignore_index=True)
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        posteriors = network.predict_proba(evidence)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        extra = (peak - before - 8 * posteriors.size) / 1e6
        print(f"{'memory':24}{name:11}{extra:12,.0f} MB beyond input and output")


if __name__ == "__main__":
    jobs = (
        run_memory,
        run_marginals,
        run_small_batches,
        run_same_columns,
        run_soft_evidence,
        run_mpe,
    )
    jobs += run_one_query, run_em, run_fit_and_sample
    jobs = {job.__name__.removeprefix("run_"): job for job in jobs}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=list(jobs))
    parser.add_argument("--networks", nargs="+")
    parser.add_argument("--promedus", type=Path)
    options = parser.parse_args()
    use_threads(1)
    if options.promedus:
        run_promedus(options.promedus)
    for name, job in () if options.promedus else jobs.items():
        if name in options.jobs:
            job(options.networks) if options.networks else job()
