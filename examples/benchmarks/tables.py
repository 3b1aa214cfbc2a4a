"""Compare both estimators with scikit-learn's models, on a directory of data sets.

    python examples/benchmarks/tables.py DIRECTORY [discrete] [classes] [continuous]

A data set is a CSV file with a header. Its last column is the class, an empty field is
a missing value, and a numeric column of over 20 values is continuous. Each figure is a
ratio to the best baseline on that data set. Everything runs on one thread.
"""

import argparse
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from common import time_call, use_threads
from sklearn.base import clone
from sklearn.compose import ColumnTransformer
from sklearn.ensemble import (
    ExtraTreesRegressor,
    HistGradientBoostingClassifier,
    RandomForestClassifier,
)
from sklearn.experimental import enable_iterative_imputer  # noqa: F401
from sklearn.impute import IterativeImputer, KNNImputer, SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.model_selection import StratifiedKFold, cross_val_predict, train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from sknbn import (
    BayesianNetworkEstimator,
    NetworkClassifier,
    NetworkImputer,
    NeuralBNUnderstudy,
)

MODELS = {
    "exact": BayesianNetworkEstimator(random_state=0),
    "understudy": NeuralBNUnderstudy(random_state=0),
}


def read_data_set(path):
    X = pd.read_csv(path, keep_default_na=False, na_values="")
    continuous = [name for name in X.select_dtypes("number") if X[name].nunique() > 20]
    labels = dict.fromkeys(X.columns.drop(continuous), "category")
    return X.astype(labels).loc[:, X.nunique() > 1], continuous


def make_masked_copies(X, n_rows):
    """Repeat X to at least `n_rows` rows; return it, and a copy with 25% masked."""
    X = pd.concat([X] * -(-n_rows // len(X)), ignore_index=True)
    return X, X.mask(np.random.default_rng(n_rows).random(X.shape) < 0.25)


def make_discrete_scorer(X, continuous):
    """Return a scorer of the log loss reduction on masked values, over marginals."""
    X = X.assign(
        **{name: pd.qcut(X[name], 4, duplicates="drop") for name in continuous}
    )
    train, test = train_test_split(X, test_size=0.3, random_state=0)
    (test, evidence), (rows, masked_rows) = (
        make_masked_copies(test, 1000),
        make_masked_copies(train, 3000),
    )
    is_target = evidence.isna() & test.notna()

    def compute_loss(predict_column):
        probabilities = (
            np.asarray(predict_column(name))[
                is_target[name], test[name].cat.codes[is_target[name]]
            ]
            for name in X
        )
        return -np.log(np.concatenate([*probabilities])).mean()

    def compute_network_loss(model):
        return compute_loss(model.fit(train).predict_proba(evidence).__getitem__)

    def compute_baseline_loss(baseline):
        def predict_column(name):
            is_observed, y = rows[name].notna(), rows[name].cat.codes
            # A pseudocount of 0.5, since a baseline may predict a probability of 0.
            p = np.full((len(test), len(X[name].cat.categories)), 0.5 / len(train))
            if y[is_observed].nunique() == 1:
                p[:, y.max()] += 1
            else:
                baseline.fit(
                    pd.get_dummies(masked_rows.drop(columns=name))[is_observed],
                    y[is_observed],
                )
                features = pd.get_dummies(evidence.drop(columns=name))
                p[:, baseline.classes_] += baseline.predict_proba(features)
            return p / p.sum(1, keepdims=True)

        return compute_loss(predict_column)

    marginal_loss = compute_network_loss(BayesianNetworkEstimator([], prior="k2"))
    baselines = (
        LogisticRegression(C=0.5 * len(train) / len(rows), tol=1e-3),
        RandomForestClassifier(60, min_samples_leaf=3, random_state=0),
    )
    best = marginal_loss - min(map(compute_baseline_loss, baselines))
    return lambda model: (marginal_loss - compute_network_loss(model)) / best


def make_class_scorer(X, continuous):
    """Return a scorer of the log loss of the class, in four folds."""
    X, y = X.iloc[:, :-1], X.iloc[:, -1].astype(str)
    folds = StratifiedKFold(4, shuffle=True, random_state=1)

    def compute_loss(model):
        return log_loss(
            y, cross_val_predict(model, X, y, cv=folds, method="predict_proba")
        )

    scaled = make_pipeline(SimpleImputer(add_indicator=True), StandardScaler())
    columns = ColumnTransformer(
        [("numbers", scaled, continuous)],
        remainder=OneHotEncoder(handle_unknown="ignore"),
    )
    forest = RandomForestClassifier(150, min_samples_leaf=2, random_state=0)
    baselines = (
        make_pipeline(columns, LogisticRegression(C=0.5, max_iter=500)),
        make_pipeline(columns, forest),
        HistGradientBoostingClassifier(max_depth=3, learning_rate=0.05),
    )
    best = min(map(compute_loss, baselines))
    return lambda model: compute_loss(NetworkClassifier(model)) / best


def make_continuous_scorer(X, continuous):
    """Return a scorer of the standardized RMSE of masked continuous values."""
    train, test = train_test_split(X, test_size=0.3, random_state=0)
    test, evidence = make_masked_copies(test, 1000)
    scaler = StandardScaler().set_output(transform="pandas").fit(train[continuous])
    truth = (
        scaler.transform(test[continuous]).where(evidence[continuous].isna()).to_numpy()
    )

    def compute_rmse(filled):
        return np.sqrt(
            np.nanmean((np.asarray(filled)[:, : len(continuous)] - truth) ** 2)
        )

    def encode_rows(rows):
        labels = (
            pd.get_dummies(column, dtype=float).mask(column.isna())
            for _, column in rows.drop(columns=continuous).items()
        )
        return np.hstack([scaler.transform(rows[continuous]), *labels])

    def compute_network_rmse(model):
        filled = NetworkImputer(model).fit(train).transform(evidence)
        return compute_rmse(scaler.transform(filled[continuous]))

    trees = ExtraTreesRegressor(
        20, min_samples_leaf=3, max_features=0.3, random_state=0
    )
    baselines = (
        KNNImputer(n_neighbors=15),
        IterativeImputer(max_iter=3, random_state=0),
        IterativeImputer(trees, max_iter=2, random_state=0),
    )
    best = min(
        compute_rmse(baseline.fit(encode_rows(train)).transform(encode_rows(evidence)))
        for baseline in baselines
    )
    return lambda model: compute_network_rmse(model) / best


def print_results(make_scorer, directory):
    results = {}
    for path in sorted(directory.glob("*.csv")):
        X, continuous = read_data_set(path)
        if make_scorer is make_discrete_scorer or len(continuous) > 1:
            compute_ratio, row = make_scorer(X, continuous), {}
            for name, model in MODELS.items():
                row[name], row[f"{name}, s"] = time_call(
                    lambda: compute_ratio(clone(model))
                )
            results[path.stem] = row
    table = pd.DataFrame(results).T
    print(pd.concat([table, table.agg(["mean", "median"])]).round(3).to_string())


if __name__ == "__main__":
    jobs = {
        "discrete": make_discrete_scorer,
        "classes": make_class_scorer,
        "continuous": make_continuous_scorer,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("jobs", nargs="*", default=list(jobs))
    options = parser.parse_args()
    use_threads(1)
    # The baselines have a low max_iter, so they warn that they did not converge.
    warnings.simplefilter("ignore")
    for name in options.jobs:
        print(f"\n{name}", flush=True)
        print_results(jobs[name], options.directory)
