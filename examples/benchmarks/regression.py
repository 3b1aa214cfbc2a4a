"""Regression nodes beside bins and scikit-learn, on a directory of numeric CSV files.

    python examples/benchmarks/regression.py DIRECTORY

Each table has at most 4,000 rows, of which a quarter are test rows. A quarter of their
values are masked, and the error is the standardized RMSE of the imputed numbers.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.experimental import enable_iterative_imputer  # noqa: F401
from sklearn.impute import IterativeImputer
from sklearn.model_selection import train_test_split
from threadpoolctl import threadpool_limits

from sknbn import BayesianNetworkEstimator, NetworkImputer

IMPUTERS = {
    "IterativeImputer": IterativeImputer(random_state=0),
    "bins": NetworkImputer(BayesianNetworkEstimator(random_state=0)),
    "regression": NetworkImputer(
        BayesianNetworkEstimator(distributions="regression", random_state=0)
    ),
}


def measure_imputers(path):
    """Return each imputer's error and processor seconds, on the numeric columns."""
    X = pd.read_csv(path).select_dtypes("number").dropna().astype(float)
    X = X.sample(min(len(X), 4000), random_state=0)
    train, test = train_test_split(X, random_state=0)
    is_masked = np.random.default_rng(0).random(test.shape) < 0.25
    results = {}
    for name, imputer in IMPUTERS.items():
        start = time.process_time()
        imputer.set_output(transform="pandas").fit(train)
        errors = (imputer.transform(test.mask(is_masked)) - test) / train.std()
        results["seconds", name] = time.process_time() - start
        results["error", name] = np.sqrt(np.mean(errors.to_numpy()[is_masked] ** 2))
    return pd.Series(results).sort_index()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    paths = sorted(parser.parse_args().directory.glob("*.csv"))
    with threadpool_limits(1):
        table = pd.DataFrame({path.stem: measure_imputers(path) for path in paths}).T
    print(table.round(3).to_string())
