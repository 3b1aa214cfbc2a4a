"""Model averaging, compared with enumeration of all graphs and assignments."""

import functools
import itertools
import math
import operator
import pickle

import networkx as nx
import numpy as np
import pandas as pd
import pytest
from oracle import mask_values, match_evidence
from scipy.special import logsumexp, softmax

from sknbn import (
    AveragedNetworks,
    BayesianNetworkEstimator,
    IntractableError,
    NetworkClassifier,
)
from sknbn._search import order_mcmc
from sknbn.causal import causal_effect
from sknbn.datasets import load_titanic, make_network
from sknbn.structure import ScoreSearch, log_marginal_likelihood

PAIRS = list(itertools.permutations(["x0", "x1", "x2"], 2))
ALL_DAGS = [
    list(edges)
    for n in range(4)
    for edges in itertools.combinations(PAIRS, n)
    if nx.is_directed_acyclic_graph(nx.DiGraph(edges))
]


@pytest.fixture(scope="module")
def X():
    return make_network(3, n_states=(2, 3), random_state=0).sample(25, random_state=0)


@pytest.fixture(scope="module")
def model(X):
    return AveragedNetworks(ALL_DAGS, prior="k2").fit(X)


@pytest.fixture(scope="module")
def joint(X):
    """Each assignment, and its posterior predictive probability over all graphs."""
    states = {name: X[name].cat.categories for name in X}
    assignments = pd.DataFrame(itertools.product(*states.values()), columns=[*states])

    def sum_marginal_likelihoods(table):
        return np.exp([log_marginal_likelihood(table, dag) for dag in ALL_DAGS]).sum()

    extended_tables = (
        pd.concat([X, assignments[i : i + 1].astype(X.dtypes)])
        for i in assignments.index
    )
    return assignments, np.array(
        [*map(sum_marginal_likelihoods, extended_tables)]
    ) / sum_marginal_likelihoods(X)


@pytest.mark.parametrize("prior", ["k2", "bdeu"])
def test_edge_probabilities_sum_over_listed_graphs(X, prior):
    model = AveragedNetworks(ALL_DAGS, prior=prior).fit(X)
    weights = softmax([log_marginal_likelihood(X, dag, prior) for dag in ALL_DAGS])
    np.testing.assert_allclose(model.weights_, sorted(weights, reverse=True))
    for pair in PAIRS:
        expected = weights @ [pair in dag for dag in ALL_DAGS]
        assert model.edge_probabilities_.loc[pair] == pytest.approx(expected)
    assert model.dag_.edges == model.estimators_[0].dag_.edges


def enumerate_edge_probabilities(
    X, prior, edge_penalty=0, is_allowed=lambda child, parents: True
):
    """Return edge probabilities by enumerating orders and their parent sets."""
    names, empty_score = list(X), log_marginal_likelihood(X, [], prior)

    @functools.cache
    def compute_gain(child, parents):
        score = log_marginal_likelihood(X, [(p, child) for p in parents], prior)
        return (
            score - empty_score - edge_penalty * len(parents)
            if is_allowed(child, parents)
            else -1e9
        )

    log_weights, tables = np.zeros(math.factorial(len(names))), []
    for i, order in enumerate(itertools.permutations(names)):
        tables.append(np.zeros((len(names), len(names))))
        for position, child in enumerate(order):
            predecessors = sorted(order[:position])
            parent_sets = [
                c
                for n in range(position + 1)
                for c in itertools.combinations(predecessors, n)
            ]
            gains = [compute_gain(child, parents) for parents in parent_sets]
            log_weights[i] += logsumexp(gains)
            membership = [
                [name in parents for parents in parent_sets] for name in names
            ]
            tables[-1][:, names.index(child)] = membership @ softmax(gains)
    return np.tensordot(softmax(log_weights), tables, 1)


@pytest.mark.parametrize(
    ("prior", "n_rows"),
    [("pooled", 60), ("pooled", 5000), ("k2", 300), ("bdeu", 300), (0.5, 300)],
)
def test_sampled_edge_probabilities_match_enumeration(prior, n_rows):
    X = make_network(5, n_states=(2, 3), random_state=n_rows).sample(
        n_rows, random_state=0
    )
    model = AveragedNetworks(prior=prior).fit(X)
    np.testing.assert_allclose(
        model.edge_probabilities_, enumerate_edge_probabilities(X, prior), atol=0.03
    )


@pytest.mark.parametrize("n_rows", [80, 4000])
def test_banded_chains_match_enumeration(monkeypatch, n_rows):
    monkeypatch.setattr(order_mcmc, "MAX_EXACT_VARIABLES", 0)
    monkeypatch.setattr(order_mcmc, "SCORE_BAND_WIDTH", 16)
    X = make_network(5, random_state=1).sample(n_rows, random_state=0)
    search = ScoreSearch(edge_penalty=1, required=[("x3", "x1")], patience=6)
    model = AveragedNetworks(search, prior="k2").fit(X)
    expected = enumerate_edge_probabilities(
        X, "k2", 1, lambda child, ps: child != "x1" or "x3" in ps
    )
    np.testing.assert_allclose(model.edge_probabilities_, expected, atol=0.03)


def test_edge_probabilities_are_calibrated():
    """Among the edges with probability p, a fraction of about p are true."""
    results = []
    for seed in range(8):
        truth = make_network(16, n_states=(2, 3), random_state=seed)
        edges = (
            AveragedNetworks()
            .fit(truth.sample(150, random_state=0))
            .edge_probabilities_
        )
        is_edge = nx.to_numpy_array(truth.dag_.to_undirected(), list(edges))
        results.append(np.array([edges + edges.T, is_edge])[:, *np.triu_indices(16, 1)])
    predicted, is_edge = np.hstack(results)
    assert is_edge[predicted > 0.99].mean() > 0.97
    assert is_edge[predicted < 0.05].mean() < 0.05
    is_uncertain = (predicted > 0.2) & (predicted < 0.9)
    assert is_uncertain.sum() > 40
    assert is_edge[is_uncertain].mean() == pytest.approx(
        predicted[is_uncertain].mean(), abs=0.15
    )


def test_fit_is_invariant_to_row_and_column_order():
    X = mask_values(make_network(15, random_state=0).sample(100, random_state=0), 0.1)
    first, second = (AveragedNetworks().fit(rows) for rows in (X, X.iloc[::-1, ::-1]))
    pd.testing.assert_frame_equal(
        first.edge_probabilities_, second.edge_probabilities_.iloc[::-1, ::-1]
    )
    np.testing.assert_allclose(
        first.query("x3", {"x4": 0}), second.query("x3", {"x4": 0}), atol=1e-4
    )


def test_sampled_graphs_respect_max_factor_size():
    X = make_network(14, n_parents=4, random_state=0).sample(3000, random_state=0)
    unbounded, bounded = (
        AveragedNetworks(ScoreSearch(max_factor_size=size), n_graphs=4, prior="k2")
        for size in (None, 8)
    )
    with pytest.warns(UserWarning, match="To keep exact inference quick"):
        bounded.fit(X)

    def compute_treewidths(*models):
        graphs = (nx.moral_graph(model.dag_) for model in models)
        return [nx.approximation.treewidth_min_fill_in(g)[0] for g in graphs]

    (search_treewidth,) = compute_treewidths(bounded.search_)
    assert (
        max(compute_treewidths(*bounded.estimators_))
        <= search_treewidth
        < min(compute_treewidths(*unbounded.fit(X).estimators_))
    )


def test_memory_limit_covers_all_members():
    X = make_network(12, random_state=0).sample(200, random_state=0)
    model = AveragedNetworks(memory_limit=2**25).fit(X)
    model.predict_proba(mask_values(X, 0.5))
    cached_elements = sum(
        member.network_.sweeps._total_weight for member in model.estimators_
    )
    assert 8 * cached_elements <= 2**25 / 16
    with pytest.raises(IntractableError):
        model.set_params(memory_limit=64).predict_proba(mask_values(X, 0.5))


def test_n_graphs_subset_approximates_full_posterior(X):
    subset, full = (AveragedNetworks(n_graphs=n, prior="k2").fit(X) for n in (8, 25))
    assert len(subset.estimators_) == 8 < len(full.estimators_)
    assert subset.weights_.sum() == pytest.approx(1)
    evidence = mask_values(X, 0.5)
    np.testing.assert_allclose(
        subset.predict_proba(evidence), full.predict_proba(evidence), atol=0.04
    )
    for pair in PAIRS:
        membership = [member.dag_.has_edge(*pair) for member in full.estimators_]
        assert full.weights_ @ membership == pytest.approx(
            full.edge_probabilities_.loc[pair], abs=0.05
        )


def test_predict_proba_equals_posterior_predictive(model, joint):
    assignments, probabilities = joint
    evidence = mask_values(pd.concat([assignments] * 2), 0.5)
    masses = match_evidence(assignments, evidence) * probabilities
    np.testing.assert_allclose(
        model.score_samples(evidence), np.log(masses.sum(1)), atol=1e-12
    )
    posteriors = model.predict_proba(evidence)
    for name, state in posteriors:
        expected = masses @ (assignments[name] == state) / masses.sum(1)
        np.testing.assert_allclose(posteriors[name, state], expected)
    assert posteriors["x0"][evidence["x0"].notna()].isin([0, 1]).all(axis=None)
    np.testing.assert_allclose(model.query(list(assignments)), probabilities)


def test_sample_frequencies_match_query(model):
    rows = model.sample(20_000, {"x2": 1}, random_state=0)
    assert rows.equals(model.sample(20_000, {"x2": 1}, random_state=0))
    assert (rows["x2"] == 1).all()
    frequencies = rows[["x0", "x1"]].value_counts(normalize=True).sort_index()
    np.testing.assert_allclose(
        frequencies, model.query(["x0", "x1"], {"x2": 1}), atol=0.01
    )
    assert model.sample(0).shape == (0, 3)


def test_single_graph_equals_bayesian_network_estimator(X):
    dag, X = [("x0", "x1")], mask_values(X, 0.2)
    expected = BayesianNetworkEstimator(dag).fit(X).predict_proba(X)
    for model in (
        AveragedNetworks([dag, dag]).fit(X),
        AveragedNetworks().fit(X, dag=dag),
    ):
        assert model.weights_.tolist() == [1]
        pd.testing.assert_frame_equal(model.predict_proba(X), expected)


def test_sampled_graphs_respect_search_constraints(X):
    search = ScoreSearch(required=PAIRS[:1], forbidden=PAIRS[1:2], max_parents=1)
    model = AveragedNetworks(search, prior="k2").fit(X)
    assert {frozenset(member.dag_.edges) for member in model.estimators_} == {
        frozenset(dag)
        for dag in ALL_DAGS
        if PAIRS[0] in dag
        and PAIRS[1] not in dag
        and len(dict(map(reversed, dag))) == len(dag)
    }


def test_integer_weights_equal_repeated_rows(X):
    X, weights = mask_values(X, 0.1), np.arange(len(X)) % 3
    weighted = AveragedNetworks(n_graphs=3, prior="k2").fit(X, sample_weight=weights)
    repeated = AveragedNetworks(n_graphs=3, prior="k2").fit(
        X.iloc[X.index.repeat(weights)]
    )
    np.testing.assert_allclose(weighted.predict_proba(X), repeated.predict_proba(X))


def test_do_rejects_learned_graphs(X):
    for model in (
        AveragedNetworks().fit(X),
        AveragedNetworks([[], ScoreSearch()]).fit(X),
    ):
        for estimator in model, model.estimators_[0]:
            with pytest.raises(ValueError, match="need not be causal"):
                estimator.query("x1", do={"x0": 0})


def test_do_applies_to_each_listed_graph(model):
    options = {"do": {"x0": 1}, "extrapolate": True}
    joints = [member.query(["x1", "x2"], **options) for member in model.estimators_]
    joint = sum(map(operator.mul, model.weights_, joints)).unstack()
    np.testing.assert_allclose(
        model.query("x1", {"x2": 0}, **options), joint[0] / joint[0].sum()
    )
    assert (model.sample(50, **options)["x0"] == 1).all()
    effect = causal_effect(model, "x0", "x1", extrapolate=True)
    np.testing.assert_allclose(effect.loc[1], joint.sum(axis=1))


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"dags": PAIRS[:2]}, r"dags=\[edges\]"),
        ({"dags": []}, "dags is empty"),
        ({"dags": [PAIRS]}, "cycle"),
        ({"n_graphs": 0}, "n_graphs"),
        ({"prior": "mle"}, "above zero"),
        ({"prior": "mle", "dags": None}, "above zero"),
    ],
)
def test_failed_fit_leaves_model_unchanged(X, model, params, message):
    duplicate = pickle.loads(pickle.dumps(model)).set_params(**params)
    with pytest.raises((ValueError, TypeError), match=message):
        duplicate.fit(X)
    pd.testing.assert_series_equal(duplicate.query("x0"), model.query("x0"))


def test_classifier_accepts_averaged_networks():
    X = load_titanic()
    y = X.pop("Survived")
    assert NetworkClassifier(AveragedNetworks(n_graphs=3)).fit(X, y).score(X, y) > 0.78


def test_missing_values_add_no_edges_to_noise():
    X = pd.DataFrame(np.random.default_rng(1).integers(4, size=(400, 10)))
    complete, incomplete = (
        AveragedNetworks().fit(rows).edge_probabilities_.to_numpy()
        for rows in (X, mask_values(X, 0.3))
    )
    assert (incomplete + incomplete.T).max() < 0.7
    assert incomplete.sum() < 1.3 * complete.sum()


@pytest.mark.parametrize("n_variables", [4, 15])
def test_fit_accepts_large_weights(n_variables):
    X = make_network(n_variables, random_state=0).sample(100, random_state=0)
    model = AveragedNetworks(n_graphs=2, prior="k2").fit(
        X, sample_weight=np.full(100, 1e9)
    )
    assert model.query("x0")[1] == pytest.approx((X["x0"] == 1).mean(), abs=0.01)
