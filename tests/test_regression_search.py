"""Tests of ScoreSearch(scoring="regression") and of the initial imputation."""

import numpy as np
import pandas as pd
import pytest

from sknbn._data.tables import EncodedTable
from sknbn._learning.initial_imputation import get_values, impute_initial_values
from sknbn.datasets import make_network
from sknbn.structure import ScoreSearch

CHAIN_EDGES = [("a", "b"), ("b", "c"), ("c", "label")]


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def make_noise(rng, n_rows, names="abcdef"):
    return pd.DataFrame({name: rng.normal(size=n_rows) for name in names})


def make_chain(rng, n_rows=2000):
    X = make_noise(rng, n_rows, "abcd")
    X["b"] += 2 * X["a"]
    X["c"] += 3 * np.sin(X["b"])
    return X.assign(label=np.where(X["c"] > rng.logistic(size=n_rows), "yes", "no"))


def mask_cells(X, rng, fraction=0.25):
    return X.mask(rng.random(X.shape) < fraction)


def find_dag(X, sample_weight=None, **options):
    return ScoreSearch("regression", **options).fit(X, sample_weight=sample_weight).dag_


def get_skeleton(edges):
    return set(map(frozenset, edges))


def test_search_recovers_nonlinear_chain(rng):
    assert get_skeleton(find_dag(make_chain(rng)).edges) == get_skeleton(CHAIN_EDGES)


def test_search_ignores_outliers_and_scales(rng):
    X = make_chain(rng)
    X.loc[0, ["a", "d"]] = 1e9
    X["b"] *= 1e-12
    X["c"] = np.exp(X["c"])
    assert get_skeleton(find_dag(X).edges) == get_skeleton(CHAIN_EDGES)


@pytest.mark.parametrize("nonzero_fraction", [1, 0.04])
def test_search_adds_no_edges_for_heavy_tails(rng, nonzero_fraction):
    X = np.exp(2 * make_noise(rng, 2000))
    assert len(find_dag(X * (rng.random(X.shape) < nonzero_fraction)).edges) <= 1


def test_search_adds_no_edges_for_imputed_values(rng):
    X = mask_cells(make_chain(rng), rng)
    assert get_skeleton(find_dag(X).edges) == get_skeleton(CHAIN_EDGES)


def test_search_is_invariant_to_row_and_column_order(rng):
    X = mask_cells(make_chain(rng, 300), rng)
    assert set(find_dag(X).edges) == set(find_dag(X.iloc[::-1, ::-1]).edges)


@pytest.mark.parametrize("target", [None, "label"])
def test_search_counts_copies_once(rng, target):
    X = make_noise(rng, 300).assign(label=rng.choice(["yes", "no"], 300))
    for copies in pd.concat([X] * 3), X.sample(300, replace=True, random_state=0):
        assert len(find_dag(copies, target=target).edges) <= 1


def test_search_counts_coarse_duplicates(rng):
    X = pd.DataFrame({"age": np.arange(40).repeat(2), "label": [False, True] * 40})
    weights = np.where(X["label"], 20 + X["age"], 60 - X["age"])
    assert len(find_dag(X, weights).edges) == 1


def test_search_finds_dependent_variance(rng):
    X = make_noise(rng, 2000, "abc")
    X["b"] *= np.exp(X["a"] / 2)
    assert get_skeleton(find_dag(X).edges) == get_skeleton([("a", "b")])


def test_search_gives_target_weak_and_interacting_parents(rng):
    X = make_noise(rng, 2000, "abcdy")
    X["y"] += X["a"] * X["b"] + 0.12 * X["c"]
    X["d"] += X["y"]
    dag = find_dag(X, target="y")
    assert set(dag.pred["y"]) == set("abcd")


def test_search_allows_families_larger_than_a_cpt(rng):
    X = pd.DataFrame(rng.integers(4, size=(3000, 14))).add_prefix("x")
    X["y"] = (X == 0).sum(axis=1) + rng.logistic(size=3000) > 3.5
    assert find_dag(X, target="y").in_degree("y") == 14
    required = [(name, "y") for name in X.columns[:-1]]
    assert set(required) <= set(find_dag(X, required=required).edges)


def test_search_obeys_constraints(rng):
    X = make_chain(rng)
    dag = find_dag(
        X,
        required=[("d", "a")],
        forbidden=[("c", "b")],
        tiers=[["label"], ["c"]],
        max_parents=1,
        target="label",
    )
    assert dag.has_edge("d", "a")
    assert {("c", "b"), ("c", "label")}.isdisjoint(dag.edges)
    assert max(degree for _, degree in dag.in_degree) == 1


@pytest.mark.filterwarnings("ignore:To keep exact inference")
def test_search_limits_only_discrete_factors(rng):
    X = make_network(12, random_state=0).sample(2000, random_state=0)
    X["x"] = rng.normal(size=2000)
    X["y"] = X["x"] + X.iloc[:, 0].cat.codes + rng.normal(size=2000)
    search = ScoreSearch("regression", max_factor_size=4).fit(X)
    assert search.dropped_edges_
    assert {"x", "y"}.isdisjoint(name for e in search.dropped_edges_ for name in e)


@pytest.mark.parametrize("n_rows", [1, 2, 8, 200])
@pytest.mark.parametrize("target", [None, "a"])
def test_search_accepts_degenerate_columns(rng, n_rows, target):
    X = make_noise(rng, n_rows, "ab").assign(constant=1.0, label="yes")
    X["copy"] = 2 * X["a"]
    X["latent"] = pd.Categorical([None] * n_rows, ["low", "high"])
    X["identifier"] = pd.Categorical(range(n_rows))
    X["grade"] = pd.Categorical(rng.integers(4, size=n_rows), range(5), ordered=True)
    X.loc[2::5, ["b", "constant", "grade"]] = np.nan
    dag = find_dag(X, measurements=["a", "b", "copy", "constant"], target=target)
    assert dag.degree("constant") == dag.degree("latent") == 0
    assert n_rows < 8 or dag.to_undirected().has_edge("a", "copy")


def test_impute_initial_values_keeps_relations(rng):
    X = make_noise(rng, 1000, "xyz")
    X["y"] = 2 * X["x"] + 0.1 * X["y"]
    X = X.assign(sign=X["x"] > 0, copy=X["x"], constant="yes")
    X["latent"] = pd.Categorical([None] * 1000, ["low", "high"])
    records = EncodedTable.read(mask_cells(X, rng))
    original, values = get_values(records), impute_initial_values(records, rng)
    x, y, z, sign, _, constant, latent = values
    assert np.array_equal(values[~np.isnan(original)], original[~np.isnan(original)])
    assert np.std(y - 2 * x) < 0.25
    assert abs(np.corrcoef(x, z)[0, 1]) < 0.15
    assert np.mean(sign == (x > 0)) > 0.95
    assert (set(constant), set(latent)) == ({0}, {0, 1})


def test_impute_initial_values_extrapolates(rng):
    X = make_noise(rng, 1000, "xy")
    X["y"] = (2 * X["x"] + 0.1 * X["y"]).where(X["x"] < 0.5)
    x, y = impute_initial_values(EncodedTable.read(X), rng)
    assert np.std(y - 2 * x) < 0.2
