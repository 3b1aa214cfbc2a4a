"""Bin edges, and CPTs and structure searches for ordinal variables."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import gammaln

from sknbn import BayesianNetworkEstimator, NetworkClassifier
from sknbn._data.tables import EncodedTable
from sknbn._learning.ordered import fit_ordinal_table
from sknbn._learning.proportional_fitting import compute_pooled_scores
from sknbn._learning.thresholds import fit_tree_table
from sknbn._model.graph import Graph
from sknbn._search import pruning
from sknbn._search.scorer import Scorer
from sknbn.structure import (
    K2Search,
    PCSearch,
    ScoreSearch,
    TreeSearch,
    check_dag,
    log_bayes_factor,
)
from sknbn.structure._base import read_search_constraints

CHAIN = [("a", "b"), ("b", "c"), ("c", "d")]


def sample_chain(n_rows, correlation, seed=0):
    """Sample normal variables, each correlated with the previous one."""
    x = np.random.default_rng(seed).normal(size=(4, n_rows))
    for i in 1, 2, 3:
        x[i] = correlation * x[i - 1] + np.sqrt(1 - correlation**2) * x[i]
    return pd.DataFrame(x.T, columns=[*"abcd"])


def get_skeleton(edges):
    return set(map(frozenset, edges))


def get_bin_edges(model, name):
    return np.array([state.right for state in model.states_[name][:-1]])


class TestBinEdges:
    def test_fit_puts_edge_on_threshold(self):
        rng = np.random.default_rng(0)
        x = rng.integers(0, 60, 1000)
        X = pd.DataFrame({"x": x, "y": rng.random(1000) < np.where(x > 52, 0.9, 0.05)})
        assert 52.5 in get_bin_edges(BayesianNetworkEstimator([]).fit(X), "x")
        assert 52.5 not in get_bin_edges(
            BayesianNetworkEstimator([]).fit(X[["x"]]), "x"
        )

    def test_fit_preserves_variance_of_long_tail(self):
        X = pd.DataFrame({"x": np.random.default_rng(0).lognormal(0, 1, 2000)})
        model = BayesianNetworkEstimator([]).fit(X)
        bins = np.searchsorted(get_bin_edges(model, "x"), X["x"])
        assert X["x"].groupby(bins).transform("mean").var() > 0.9 * X["x"].var()

    def test_fit_reduces_bins_to_bound_cpt_size(self):
        X = pd.DataFrame(np.random.default_rng(0).normal(size=(1000, 9)))
        X["y"] = X.iloc[:, :8].sum(axis=1) > 0
        model = BayesianNetworkEstimator([(i, "y") for i in range(8)]).fit(X)
        assert [len(model.states_[i]) for i in (0, 7, 8)] == [4, 4, 12]
        assert (model.predict(X.drop(columns="y"))["y"] == X["y"]).mean() > 0.85


class TestOrdinalTables:
    def test_fit_recovers_linear_regression_from_few_rows(self):
        model = BayesianNetworkEstimator(CHAIN).fit(sample_chain(300, 0.8))
        a = np.linspace(-1.5, 1.5, 31)
        b = model.predict(pd.DataFrame({"a": a}))["b"]
        assert np.abs(b - 0.8 * a).mean() < 0.15

    def test_fit_smooths_ordered_categories(self):
        train, test = (sample_chain(n, 0.7, n).round().clip(-3, 3) for n in (80, 2000))
        scores = [
            BayesianNetworkEstimator(CHAIN)
            .fit(train.astype(pd.CategoricalDtype(range(-3, 4), ordered)))
            .score_samples(test)
            .mean()
            for ordered in (False, True)
        ]
        assert scores[1] > scores[0] + 0.1

    @pytest.mark.parametrize("ordered_child", [False, True])
    def test_fit_ordinal_table_converges_to_frequencies(self, ordered_child):
        expected = np.random.default_rng(0).dirichlet([0.3] * 5, 24)
        table = fit_ordinal_table(1e6 * expected, [6, 4], [True, False, ordered_child])
        np.testing.assert_allclose(table, expected, atol=1e-3)

    def test_fit_ordinal_table_extends_rule_to_unobserved_configurations(self):
        a, b = np.indices((12, 12)).reshape(2, -1)
        rule, observed = (a > 6) & (b < 4), (a + b) % 2 == 0
        counts = 3.0 * np.column_stack([~rule, rule]) * observed[:, None]
        table = fit_ordinal_table(counts, [12, 12], [True, True, False])
        np.testing.assert_allclose(table[:, 1], rule, atol=0.1)

    def test_fit_tree_table_matches_formula_for_one_split(self):
        def compute_marginal(n):  # under Beta(1/2, 1/2)
            return np.exp(gammaln(n + 0.5).sum() - gammaln(n.sum() + 1)) / np.pi

        counts = np.array([[3.0, 1.0], [1.0, 3.0]])
        unsplit, split = (
            compute_marginal(counts.sum(0)),
            compute_marginal(counts[0]) ** 2,
        )
        table, log_marginal = fit_tree_table(counts, [True, False])
        assert log_marginal == pytest.approx(np.log((unsplit + split) / 2))
        mean = (unsplit / 2 + split * 3.5 / 5) / (unsplit + split)
        assert table[0, 0] == pytest.approx(mean)

    @given(
        st.lists(st.integers(2, 6), min_size=2, max_size=4),
        st.sampled_from([1e-9, 0.3, 1, 1e9]),
        st.integers(0, 99),
    )
    def test_fit_ordinal_table_returns_positive_distributions(self, sizes, scale, seed):
        rng = np.random.default_rng(seed)
        counts = scale * rng.poisson(rng.gamma(0.2, 5, sizes)).reshape(-1, sizes[-1])
        counts[0, 0] += scale
        ordered = [size > 2 and rng.random() < 0.7 for size in sizes]
        table = fit_ordinal_table(counts, sizes[:-1], ordered)
        assert (table > 0).all()
        np.testing.assert_allclose(table.sum(1), 1)


class TestSearches:
    def test_score_search_finds_weak_trends_in_few_rows(self):
        assert get_skeleton(
            ScoreSearch().fit(sample_chain(200, 0.35)).dag_.edges
        ) == get_skeleton(CHAIN)

    @pytest.mark.parametrize(
        "search", [ScoreSearch("bic"), K2Search([*"abcd"]), PCSearch(), TreeSearch()]
    )
    def test_nominal_searches_recover_chain(self, search):
        X = sample_chain(600, 0.5)
        assert get_skeleton(search.fit(X).dag_.edges) == get_skeleton(CHAIN)
        assert get_skeleton(
            BayesianNetworkEstimator(search).fit(X).dag_.edges
        ) == get_skeleton(CHAIN)

    def test_classifier_keeps_weaker_predictors_than_network(self):
        rng = np.random.default_rng(0)
        y = rng.integers(2, size=300)
        X = pd.DataFrame(rng.normal(y[:, None] / 3, size=(300, 12)))
        network = BayesianNetworkEstimator().fit(X.assign(target=y))
        wrapped = NetworkClassifier().fit(X, y).estimator_
        assert wrapped.dag_.degree["target"] > network.dag_.degree["target"] + 3

    def test_log_bayes_factor_and_check_dag_detect_missing_edge(self):
        X = sample_chain(2000, 0.5)
        assert log_bayes_factor(X, CHAIN, CHAIN[1:]) > 50
        assert check_dag(X, CHAIN).empty
        assert not check_dag(X, CHAIN[1:]).empty

    @pytest.mark.filterwarnings("ignore:To keep exact inference quick")
    @pytest.mark.parametrize("scoring", ["pooled", "bic"])
    def test_max_factor_size_holds_for_final_bins(self, scoring):
        X = sample_chain(1000, 0.5).assign(d=lambda X: X.sum(axis=1))
        search = ScoreSearch(scoring, max_factor_size=200)
        model = BayesianNetworkEstimator(search).fit(X)
        assert model.dag_.edges
        assert (
            max(
                pruning.compute_factor_sizes(model.network_.graph, model.network_.sizes)
            )
            <= 200
        )

    def test_pruning_replaces_large_cpts_that_gain_little(self, monkeypatch):
        # Against the chain's direction, b and c need more parents to fit as well.
        table = EncodedTable.read(sample_chain(20_000, 0.7))
        rules = read_search_constraints(ScoreSearch(), table)
        scorer = Scorer(
            replace(table, ordered=table.schema.ordinal), rules, compute_pooled_scores
        )
        dense_graph = Graph(((), (0, 2, 3), (0, 3), (0,)))
        pruned = pruning.prune_edges(dense_graph, scorer, None)
        assert get_skeleton(pruned.edges) == get_skeleton([(0, 1), (1, 2), (2, 3)])
        monkeypatch.setattr(pruning, "CELL_PENALTY", 1)
        assert pruning._reduce_table_sizes(dense_graph, scorer) == dense_graph
