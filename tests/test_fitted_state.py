"""A fitted model depends on nothing outside itself, and stores no training rows.

Release 0.3.0 wrote the files in saved/v3_priors, with the `__main__` block below.
"""

import copy
import json
import pickle
import re
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import sknbn
from sknbn import AveragedNetworks, BayesianNetworkEstimator
from sknbn._learning import augmentation

V3_DIRECTORY = Path(__file__).parent / "saved" / "v3_priors"
DAG = [("a", "c"), ("b", "c")]
EVIDENCE = pd.DataFrame({"a": [0, 1, None], "c": [1, None, 0]})


@pytest.fixture(autouse=True)
def shorten_chains(monkeypatch):
    """These tests compare samples for equality, so the chains need not mix."""
    monkeypatch.setattr(augmentation, "MAX_STEPS", 4)


def make_rows(n_rows, seed=0, missing_rate=0.0):
    """Return rows of `DAG`. RandomState gives the same ones in every NumPy release."""
    rng = np.random.RandomState(seed)
    a, b = rng.rand(2, n_rows) < [[0.3], [0.6]]
    c = rng.rand(n_rows) < 0.1 + 0.5 * a + 0.3 * b
    X = pd.DataFrame({"a": a, "b": b, "c": c}).astype(int).astype("category")
    return X.mask(rng.rand(*X.shape) < missing_rate)


def make_prior_network():
    return BayesianNetworkEstimator(DAG, prior="k2").fit(make_rows(40, seed=1))


def make_pseudocounts():
    table = 8 * make_prior_network().cpts_["c"]
    return {"a": np.array([1.0, 5.0]), "b": {0: 2, 1: 3}, "c": table}


def copy_through_file(model, directory):
    model.save(directory / "model.sknbn")
    return sknbn.load(directory / "model.sknbn")


def compute_results(model):
    """Return the results of every call that uses the prior after `fit`."""
    results = {
        "predict_interval": model.predict_interval(EVIDENCE, n_networks=40),
        "sample_networks": [
            network.query("c") for network in model.sample_networks(3, random_state=0)
        ],
    }
    if model.dag_is_given_:
        results["do"] = model.query("c", do={"a": 1})
        results["do interval"] = model.predict_interval({}, do={"a": 1}, n_networks=40)
    if hasattr(model, "partial_fit"):
        updated = copy.copy(model).partial_fit(make_rows(30, 2, missing_rate=0.3))
        results["partial_fit"] = updated.predict_proba(EVIDENCE)
    return results


def assert_results_equal(model, expected, directory):
    for candidate in model, copy_through_file(model, directory):
        for call, result in compute_results(candidate).items():
            assert_array_equal(result, expected[call], err_msg=call)


MODEL_FACTORIES = {
    "pooled": lambda: BayesianNetworkEstimator(DAG),
    "bdeu": lambda: BayesianNetworkEstimator(DAG, prior="bdeu"),
    "network": lambda: BayesianNetworkEstimator(prior=make_prior_network()),
    "noisy_max": lambda: BayesianNetworkEstimator(
        DAG, distributions={"c": "noisy_max"}
    ),
    "listed": lambda: AveragedNetworks([DAG, DAG[:1]], prior="bdeu"),
    "sampled": lambda: AveragedNetworks(n_graphs=2, prior="bdeu"),
}


@pytest.mark.parametrize("missing_rate", [0, 0.2])
@pytest.mark.parametrize("kind", MODEL_FACTORIES)
def test_set_params_without_refit_changes_no_result(kind, missing_rate, tmp_path):
    model = MODEL_FACTORIES[kind]().fit(make_rows(80, missing_rate=missing_rate))
    expected = compute_results(copy.deepcopy(model))
    changes = {
        "prior": 50,
        "equivalent_sample_size": 500,
        "distributions": {"c": "table" if kind == "noisy_max" else "noisy_max"},
        "dag": [("c", "a")],
        "dags": [[]],
        "n_graphs": 1,
        "measurements": ["a"],
    }
    model.set_params(**{k: changes[k] for k in changes.keys() & model.get_params()})
    assert_results_equal(model, expected, tmp_path)


@pytest.mark.parametrize("method", ["fit", "partial_fit"])
@pytest.mark.parametrize("sample_size", ["auto", 30])
def test_refitting_prior_network_changes_no_result(sample_size, method, tmp_path):
    prior = make_prior_network()
    model = BayesianNetworkEstimator(prior=prior, equivalent_sample_size=sample_size)
    model.fit(make_rows(80, missing_rate=0.2))
    expected = compute_results(copy.deepcopy(model))
    getattr(prior, method)(make_rows(200, seed=3).assign(c=[0, 1, 2, 2] * 50))
    assert_results_equal(model, expected, tmp_path)


@pytest.mark.parametrize("kind", ["pooled", "listed", "sampled"])
def test_mutating_dict_prior_changes_no_result(kind, tmp_path):
    prior = make_pseudocounts()
    if kind != "pooled":  # the parents of c vary among the graphs
        prior["c"] = prior["c"].iloc[0].copy()
    model = MODEL_FACTORIES[kind]().set_params(prior=prior).fit(make_rows(80))
    expected = compute_results(copy.deepcopy(model))
    prior["a"][0] = prior["b"][0] = prior["c"].iloc[0] = 900
    prior["typo"] = 1
    assert_results_equal(model, expected, tmp_path)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("max_iter", [1, 2, 3])
@pytest.mark.parametrize("kind", ["pooled", "bdeu", "network", "noisy_max", "latent"])
def test_n_iter_is_at_most_max_iter(kind, max_iter):
    X = make_rows(80, missing_rate=0.3)
    if kind == "latent":
        X, kind = X.assign(a=pd.Categorical([None] * len(X), [0, 1])), "pooled"
    model = MODEL_FACTORIES[kind]().set_params(max_iter=max_iter, random_state=0)
    assert 1 <= model.fit(X).n_iter_ <= max_iter
    assert 1 <= model.partial_fit(X).n_iter_ <= max_iter


@pytest.mark.parametrize("prior", ["mle", "k2", "pooled"])
@pytest.mark.parametrize("total_weight", [0.01, 1, 1.05, 200])
@pytest.mark.parametrize("step", [1, -1])
def test_partial_fit_with_weights_equals_fit(prior, total_weight, step, tmp_path):
    X = pd.DataFrame({"x": pd.Categorical([*"aaaaabbbbb"])})[::step]
    weights = total_weight * np.where(X["x"] == "a", 0.9, 0.1) / 5
    expected = BayesianNetworkEstimator([], prior=prior).fit(X, sample_weight=weights)
    if prior == "mle":
        assert expected.query("x")["a"] == pytest.approx(0.9)
    model = BayesianNetworkEstimator([], prior=prior)
    model.partial_fit(X[:5], sample_weight=weights[:5])
    model = copy_through_file(model, tmp_path)
    if total_weight == 1.05:  # fractions in each batch, but not in both together
        with pytest.raises(ValueError, match="Scale the weights of all batches"):
            model.partial_fit(X[5:], sample_weight=weights[5:])
    else:
        model.partial_fit(X[5:], sample_weight=weights[5:])
        assert_allclose(model.query("x"), expected.query("x"))


def test_partial_fit_continues_fractional_weights_of_dask_fit():
    dd = pytest.importorskip("dask.dataframe")
    X = pd.DataFrame({"x": pd.Categorical([*"aaaaabbbbb"])})
    weights = pd.Series([0.18] * 5 + [0.02] * 5)
    first_batch, first_weights = (dd.from_pandas(x[:5], 2) for x in (X, weights))
    model = BayesianNetworkEstimator([], prior="mle")
    model.fit(first_batch, sample_weight=first_weights)
    model.partial_fit(X[5:], sample_weight=weights[5:])
    assert model.query("x")["a"] == pytest.approx(0.9)


@pytest.mark.parametrize("kind", MODEL_FACTORIES)
def test_copies_run_no_sampler_and_give_same_intervals(kind, tmp_path, monkeypatch):
    calls, run = [], augmentation.DataAugmentation.run_chains
    monkeypatch.setattr(
        augmentation.DataAugmentation,
        "run_chains",
        lambda *args: calls.append(args) or run(*args),
    )
    model = MODEL_FACTORIES[kind]().fit(make_rows(80, missing_rate=0.2))
    copies = [copy_through_file(model, tmp_path), pickle.loads(pickle.dumps(model))]
    assert not calls
    expected = model.predict_interval(EVIDENCE, n_networks=40)
    assert calls or kind == "sampled"  # which keeps the graph sampler's imputations
    for duplicate in copies:
        assert_array_equal(
            duplicate.predict_interval(EVIDENCE, n_networks=40), expected
        )


@pytest.mark.parametrize("kind", ["pooled", "network", "listed", "sampled"])
def test_serialized_size_does_not_grow_with_row_count(kind, tmp_path):
    """With 12 more columns most rows are distinct, so even merged rows would show."""
    sizes = []
    for n_rows in 300, 3000:
        batches = (make_rows(n_rows, seed, missing_rate=0.1) for seed in range(5))
        X = pd.concat(batches, axis=1).set_axis([*"abcdefghijklmno"], axis=1)
        model = MODEL_FACTORIES[kind]().fit(X)
        model.save(tmp_path / "model")
        with zipfile.ZipFile(tmp_path / "model") as archive:
            file_size = sum(member.file_size for member in archive.infolist())
        sizes.append([file_size, len(pickle.dumps(model))])
    assert np.diff(sizes, axis=0).max() < 3000 * 15 / 4


def test_version_is_a_release_number():
    assert re.fullmatch(r"\d+\.\d+\.\d+", sknbn.__version__)


def fit_v3_models():
    X, prior = make_rows(80), make_prior_network()
    return {
        "learned_weight": BayesianNetworkEstimator(prior=prior).fit(X),
        "given_weight": BayesianNetworkEstimator(
            prior=prior, equivalent_sample_size=30
        ).fit(X),
        "missing_values": BayesianNetworkEstimator(DAG, prior="k2", tol=1e-9).fit(
            make_rows(80, missing_rate=0.2)
        ),
    }


def compute_v3_results(model):
    results = {"predict_interval": model.predict_interval(EVIDENCE, n_networks=200)}
    for missing_rate in 0, 0.3:
        updated = copy.deepcopy(model).partial_fit(make_rows(30, 2, missing_rate))
        results[f"partial_fit {missing_rate}"] = updated.predict_proba(EVIDENCE)
    return {call: np.ravel(result).tolist() for call, result in results.items()}


@pytest.mark.parametrize("name", ["learned_weight", "given_weight", "missing_values"])
def test_load_format_3_keeps_intervals_and_partial_fit(name):
    expected = json.loads((V3_DIRECTORY / "expected.json").read_text())[name]
    results = compute_v3_results(sknbn.load(V3_DIRECTORY / f"{name}.sknbn"))
    assert results.keys() == expected.keys()
    for call, result in results.items():
        assert_allclose(result, expected[call], atol=1e-5, err_msg=call)


if __name__ == "__main__":
    V3_DIRECTORY.mkdir()
    v3_results = {}
    for model_name, v3_model in fit_v3_models().items():
        v3_model.save(path := V3_DIRECTORY / f"{model_name}.sknbn")
        v3_results[model_name] = compute_v3_results(sknbn.load(path))
    (V3_DIRECTORY / "expected.json").write_text(json.dumps(v3_results) + "\n")
