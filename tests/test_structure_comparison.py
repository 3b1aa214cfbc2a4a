"""Marginal likelihoods, Bayes factors, and tests of a graph's independences."""

import itertools
from collections import Counter

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from oracle import (
    load_benchmark_network,
    make_network_from_tables,
    mask_values,
    random_tables,
)
from scipy.special import betaln, logsumexp
from scipy.stats import chi2, chi2_contingency

from sknbn import IntractableError
from sknbn.datasets import load_titanic
from sknbn.structure import check_dag, log_bayes_factor, log_marginal_likelihood


def compute_prequential_score(X, tables, prior):
    """Predict each row from the earlier ones; `prior` maps a CPT to a pseudocount."""
    total = 0
    for name, (parents, rows) in tables.items():
        counts, pseudocount = Counter(), prior(rows)
        for cell in X[[*parents, name]].itertuples(index=False, name=None):
            denominator = counts[cell[:-1]] + pseudocount * len(rows[0])
            total += np.log((counts[cell] + pseudocount) / denominator)
            counts.update([cell, cell[:-1]])
    return total


def test_log_marginal_likelihood_matches_known_titanic_values():
    X = load_titanic()
    full = list(itertools.combinations(["Class", "Sex", "Age", "Survived"], 2))
    assert log_marginal_likelihood(X, full) == pytest.approx(-5236.156, abs=5e-4)
    assert log_marginal_likelihood(X, []) == pytest.approx(-5795.318, abs=5e-4)
    assert log_bayes_factor(X, full, []) == pytest.approx(559.162, abs=1e-3)


@given(random_tables(), st.sampled_from(["k2", "bdeu", 0.3]))
def test_log_marginal_likelihood_matches_sequential_predictions(tables, prior):
    truth = make_network_from_tables(tables)
    X = truth.sample(30, random_state=0)
    pseudocounts = {"k2": lambda _: 1, "bdeu": lambda t: 5 / t.size, 0.3: lambda _: 0.3}
    expected = compute_prequential_score(X, tables, pseudocounts[prior])
    assert log_marginal_likelihood(X, truth.dag_, prior) == pytest.approx(expected)


def test_log_marginal_likelihood_uses_state_pseudocounts_and_weights():
    X, prior = pd.DataFrame({"a": ["x", "y"]}), {"a": [1, 3]}
    actual = log_marginal_likelihood(X, [], prior, sample_weight=[2, 1])
    assert actual == pytest.approx(np.log(1 / 4 * 2 / 5 * 3 / 6))


def test_log_marginal_likelihood_approximates_sum_over_completions(asia):
    X = asia.sample(200, random_state=0)[["smoke", "bronc", "dysp"]]
    dag, missing_cells = (
        [("smoke", "bronc"), ("bronc", "dysp")],
        [(i, i % 3) for i in range(6)],
    )

    def score_completion(labels):
        table = X.copy()
        for cell, label in zip(missing_cells, labels, strict=True):
            table.iloc[cell] = label
        return log_marginal_likelihood(table, dag)

    exact = logsumexp(
        [*map(score_completion, itertools.product(["yes", "no"], repeat=6))]
    )
    assert score_completion([None] * 6) == pytest.approx(exact, abs=0.1)


def test_log_bayes_factor_is_not_biased_by_missing_values(asia):
    X = mask_values(asia.sample(3000, random_state=0)[["smoke", "bronc"]], [0.7, 0])
    X["noise"] = mask_values(X[["bronc"]], 0.7, seed=1).to_numpy()[::-1, 0]
    edge = ("smoke", "bronc")
    assert log_bayes_factor(X, [edge], []) > 10
    assert log_bayes_factor(X, [edge, ("noise", "bronc")], [edge]) < 0


def test_log_bayes_factor_favours_true_latent_cause():
    children = {v: (["cause"], [[0.9, 0.1], [0.2, 0.8]]) for v in "abcd"}
    truth = make_network_from_tables({"cause": ([], [[0.5, 0.5]])} | children)
    X = mask_values(truth.sample(500, random_state=0), [1, 0, 0, 0, 0])
    assert log_bayes_factor(X, truth.dag_, [("a", "b"), ("b", "c"), ("c", "d")]) > 10
    assert check_dag(X, truth.dag_).empty


@pytest.mark.parametrize("prior", ["mle", 0, {"Sex": [0, 1]}])
def test_log_marginal_likelihood_rejects_zero_pseudocounts(prior):
    with pytest.raises(ValueError, match="counts above zero"):
        log_marginal_likelihood(load_titanic(), [], prior)


def test_log_marginal_likelihood_matches_pooled_formula():
    X = load_titanic()
    independent = sum((n := X[name].value_counts()) @ np.log(n / len(X)) for name in X)
    assert log_marginal_likelihood(X, [], "pooled") == pytest.approx(
        independent, abs=0.01
    )
    counts = pd.crosstab(X["Sex"], X["Survived"]).to_numpy()
    marginal = counts.sum(0) / len(X)
    log_marginals = [
        (betaln(*(counts + s * marginal).T) - betaln(*s * marginal)).sum()
        for s in (0.7, 10, 140)
    ]
    expected = logsumexp(log_marginals) - np.log(3) - counts.sum(0) @ np.log(marginal)
    actual = log_bayes_factor(X, [("Sex", "Survived")], [], "pooled")
    assert actual == pytest.approx(expected, abs=0.02)
    with pytest.raises(ValueError, match="needs complete rows"):
        log_marginal_likelihood(X.mask(X == "Crew"), [], "pooled")


@pytest.mark.parametrize("function", [log_marginal_likelihood, check_dag])
def test_graph_functions_reject_invalid_graphs(function):
    X = np.eye(41, dtype=int)
    with pytest.raises(ValueError, match="cycle: 0 -> 1 -> 0"):
        function(X, [(0, 1), (1, 0)])
    with pytest.raises(ValueError, match="41, which is not a column"):
        function(X, [(0, 41)])
    with pytest.raises(IntractableError, match="table of 40"):
        function(X, [(v, 40) for v in range(40)])


def test_check_dag_agrees_with_scipy():
    X = mask_values(load_titanic()[["Class", "Sex", "Survived"]], 0.2)
    strata = [
        chi2_contingency(pd.crosstab(part["Sex"], part["Survived"]), False, 0)
        for _, part in X.groupby("Class", observed=True)
    ]
    table = check_dag(X, [("Class", "Sex"), ("Class", "Survived")])
    (row,) = table.itertuples()
    assert (row.variable, row.other, row.given) == ("Survived", "Sex", ("Class",))
    assert row.g2 == pytest.approx(sum(test.statistic for test in strata))
    assert row.dof == 4


def test_check_dag_applies_williams_and_holm_corrections():
    # b copies a in 40 rows of 50; c is exactly independent of both.
    X = pd.DataFrame(itertools.product([0, 1], repeat=3), columns=[*"abc"])
    table = check_dag(X, [], sample_weight=np.where(X["a"] == X["b"], 10, 2.5))
    g2, williams = 2 * (40 * np.log(1.6) + 10 * np.log(0.4)), 1 + 3 * 3 / (6 * 50)
    assert table["p_value"].tolist() == pytest.approx([3 * chi2.sf(g2 / williams, 1)])


def test_check_dag_detects_dependence_despite_rare_states():
    X = pd.DataFrame({"a": [*"0011x0"], "b": [*"01010x"]})
    table = check_dag(X, [], sample_weight=[1750, 750, 750, 1750, 1, 1])
    assert table["p_value"].item() < 1e-50


@pytest.mark.parametrize("edge", ["tub xray", "lung xray", "smoke lung", "tub dysp"])
def test_check_dag_ranks_missing_edge_first(asia, edge):
    X = asia.sample(10_000, random_state=0)
    table = check_dag(X, asia.dag_.edges - {tuple(edge.split())})
    assert set(table.loc[0, ["variable", "other"]]) == set(edge.split())


def test_check_dag_rarely_rejects_true_graph(asia):
    for truth, n_rows in (asia, 10_000), (load_benchmark_network("child"), 500):
        samples = (truth.sample(n_rows, random_state=seed) for seed in range(40))
        assert sum(not check_dag(X, truth.dag_).empty for X in samples) <= 4


def test_check_dag_returns_empty_frame_for_one_column():
    table = check_dag(pd.DataFrame({"a": [0, 1]}), [])
    assert table.empty
    assert list(table) == ["variable", "other", "given", "g2", "dof", "p_value"]
