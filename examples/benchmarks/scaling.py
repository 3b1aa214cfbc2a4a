"""Time the main methods, at ten times the rows and ten times the variables.

    python examples/benchmarks/scaling.py

The networks are banded: each variable has parents among the four before it. So the work
is linear in the variables, except for the understudy's chain rule. The understudy has
refine=False, since by default it would run exact inference here. Times are in
milliseconds, on one thread.
"""

import subprocess
import sys

import numpy as np
import pandas as pd
from common import mask_random_fractions, time_call, use_threads

from sknbn import BayesianNetworkEstimator, NeuralBNUnderstudy


def make_banded_network(n_variables):
    rng = np.random.default_rng(0)
    edges = [
        (f"x{u}", f"x{v}")
        for v in range(4, n_variables)
        for u in v - 1 - rng.choice(4, 2, replace=False)
    ]
    X = pd.DataFrame(rng.choice(list("abc"), (30, n_variables))).add_prefix("x")
    return BayesianNetworkEstimator(edges, prior=0.3).fit(X)


def time_methods(n_rows, n_variables, dtype):
    exact = make_banded_network(n_variables)
    X = exact.sample(n_rows, random_state=0).astype(dtype)
    incomplete, subset = mask_random_fractions(X), X.head(n_rows // 10)
    understudy, dag = (
        NeuralBNUnderstudy(refine=False, max_steps=100, random_state=0),
        exact.dag_,
    )
    calls = {
        "fit, pooled": lambda: BayesianNetworkEstimator(dag).fit(X),
        "fit, EM, a tenth of the rows": lambda: BayesianNetworkEstimator(
            dag, prior="k2"
        ).fit(subset.mask(incomplete.isna() & (np.arange(n_variables) % 3 == 0))),
        "fit, search, a tenth of the rows": lambda: BayesianNetworkEstimator(
            prior="k2"
        ).fit(subset),
        "distill, 100 steps": lambda: understudy.distill(exact),
    }
    for name, model, rows in (
        ("exact", exact, incomplete),
        ("understudy", understudy, incomplete),
    ):
        chain_rule_rows = rows if model is exact else rows.head(n_rows // 100)
        suffix = "" if model is exact else ", a hundredth of the rows"
        calls |= {
            f"{name} predict_proba": lambda m=model: m.predict_proba(incomplete),
            f"{name} predict": lambda m=model: m.predict(incomplete),
            f"{name} score": lambda m=model: m.score(incomplete),
            f"{name} query": lambda m=model: m.query(
                "x5", {f"x{n_variables - 1}": "a"}
            ),
            f"{name} score_samples{suffix}": lambda m=model, r=chain_rule_rows: (
                m.score_samples(r)
            ),
            f"{name} sample{suffix}": lambda m=model, r=chain_rule_rows: m.sample(
                len(r), {"x9": "a"}
            ),
        }
    return {name: 1000 * time_call(call)[1] for name, call in calls.items()}


def print_import_time():
    script = (
        "from time import process_time as now; import torch, sklearn.base; a = now();"
        "import sknbn; print(f'imports: {a:.2f} s, and {now() - a:.2f} s for sknbn')"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


if __name__ == "__main__":
    use_threads(1)
    time_methods(1000, 10, "category")  # so that imports are not timed
    sizes = [
        (10_000, 20, "category"),
        (100_000, 20, "category"),
        (100_000, 20, "str"),
        (10_000, 200, "category"),
    ]
    print(
        pd.DataFrame({size: time_methods(*size) for size in sizes})
        .round(0)
        .to_string(),
        flush=True,
    )
    print_import_time()
