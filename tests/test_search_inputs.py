"""Data on which a search tends to miss edges, add spurious ones, or be slow."""

import numpy as np
import pandas as pd
import pytest
from oracle import load_benchmark_network, mask_values

from sknbn import BayesianNetworkEstimator
from sknbn.datasets import make_network
from sknbn.structure import K2Search, PCSearch, ScoreSearch, TreeSearch, check_dag


def get_skeleton(edges):
    return set(map(frozenset, edges))


def make_skewed_pair(n_rows, exponent=1.5, copy_rate=0.3, seed=0):
    rng = np.random.default_rng(seed)
    weights = np.arange(1, 101) ** -exponent
    a, other = rng.choice(np.arange(1, 101), (2, n_rows), p=weights / weights.sum())
    X = pd.DataFrame({"a": a, "b": np.where(rng.random(n_rows) < copy_rate, a, other)})
    return X.astype(pd.CategoricalDtype(range(1, 101)))


@pytest.fixture(scope="module")
def mar_collider():
    """c is a noisy AND, and a is missing in 80% of the rows where c is 1."""
    rng = np.random.default_rng(0)
    a, b = rng.random((2, 20_000)) < 0.5
    c = (a & b) ^ (rng.random(20_000) < 0.1)
    X = pd.DataFrame({"a": a, "b": b, "c": c}).astype(int)
    return X.assign(a=X["a"].mask(c & (rng.random(20_000) < 0.8)))


@pytest.mark.parametrize("n_noise", [0, 50])
@pytest.mark.parametrize("modulus", [2, 3])
def test_fit_finds_deterministic_interaction(n_noise, modulus):
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.integers(modulus, size=(5000, 2 + n_noise))).add_prefix("x")
    X["y"] = (X["x0"] + X["x1"]) % modulus
    model = BayesianNetworkEstimator().fit(X)
    assert model.dag_.subgraph(["x0", "x1", "y"]).number_of_edges() == 2
    assert model.query("y", {"x0": 1, "x1": 1})[2 % modulus] > 0.99


def make_interaction(seed, modulus=3, sizes=None, n_noise=20, strength=0.8):
    """Return shuffled columns: noise, a, b and y = (a + b) % modulus in most rows."""
    rng, n_rows = np.random.default_rng(seed), 4000
    a, b = (rng.integers(size, size=n_rows) for size in sizes or (modulus, modulus))
    noise = rng.integers(modulus, size=(n_noise + 1, n_rows))
    y = np.where(rng.random(n_rows) < strength, (a + b) % modulus, noise[0])
    X = pd.DataFrame(noise[1:].T).add_prefix("noise").assign(a=a, b=b, y=y)
    return X[rng.permutation(X.columns)]


def has_interaction_family(search):
    """Accept any of a, b and y as the child: a modular sum is symmetric in them."""
    return max(dict(search.dag_.subgraph([*"aby"]).in_degree).values()) == 2


@pytest.mark.parametrize("seed", range(20))
def test_score_search_finds_noisy_sum_modulo_3(seed):
    assert has_interaction_family(ScoreSearch().fit(make_interaction(seed)))


@pytest.mark.parametrize(
    "options",
    [
        {"modulus": 2, "strength": 0.2},
        {"modulus": 4},
        {"modulus": 7},
        {"modulus": 12},
        {"modulus": 2, "sizes": (4, 6)},
        {"modulus": 3, "sizes": (3, 9)},
        {"modulus": 5, "n_noise": 2},
        {"modulus": 5, "n_noise": 80},
    ],
    ids=str,
)
def test_score_search_finds_pure_interactions(options):
    for seed in range(4):
        search = ScoreSearch(random_state=seed).fit(make_interaction(seed, **options))
        assert has_interaction_family(search)


def test_score_search_finds_and_gate_of_weak_parents():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.integers(2, size=(5000, 60)))
    X["y"] = (X[[0, 1, 2, 3, 4]].all(axis=1) | (rng.random(5000) < 0.2)).astype(int)
    assert set(ScoreSearch().fit(X).dag_.pred["y"]) == {0, 1, 2, 3, 4}


def test_score_search_finds_many_additive_parents_in_small_sample():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.integers(3, size=(600, 7)))
    X["y"] = (X.sum(axis=1) - 7 + rng.logistic(size=600) > 0).astype(int)
    tiers = [range(7), ["y"]]
    assert ScoreSearch(tiers=tiers).fit(X).dag_.in_degree["y"] == 7
    assert ScoreSearch("k2", tiers=tiers).fit(X).dag_.in_degree["y"] < 5


def test_fit_learns_dependence_between_skewed_variables():
    model = BayesianNetworkEstimator().fit(make_skewed_pair(5000))
    # b also has the label by chance: 0.3 + 0.7 * 0.08.
    assert model.query("b", {"a": 3})[3] == pytest.approx(0.356, abs=0.05)


@pytest.mark.parametrize("exponent", [0.0, 1.5])
def test_searches_recover_skeleton_from_sparse_counts(exponent):
    X = make_skewed_pair(1000, exponent)
    assert not check_dag(X, []).empty
    for seed in 1, 2, 3:
        noise = make_skewed_pair(1000, exponent, copy_rate=0, seed=seed)
        assert check_dag(noise, []).empty
        X = X.join(noise.add_suffix(str(seed)))
    for search in ScoreSearch(), PCSearch():
        assert get_skeleton(search.fit(X).dag_.edges) == get_skeleton(["ab"])


@pytest.mark.parametrize("search", [ScoreSearch(), K2Search(), PCSearch()], ids=str)
def test_fit_adds_no_edge_from_selection_bias(search, mar_collider):
    assert set(search.fit(mar_collider).dag_.edges) == {("a", "c"), ("b", "c")}


def test_check_dag_and_tree_search_correct_selection_bias(mar_collider):
    collider = [("a", "c"), ("b", "c")]
    assert check_dag(mar_collider, collider).empty
    assert not check_dag(mar_collider.dropna(), collider).empty
    assert not check_dag(mar_collider, [("a", "c"), ("c", "b")]).empty
    assert get_skeleton(TreeSearch().fit(mar_collider).dag_.edges) == get_skeleton(
        collider
    )


def test_score_search_keeps_edge_of_rarely_observed_column():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.integers(2, size=(10_000, 4)), columns=[*"abcd"])
    X["test"] = (X["a"] ^ (rng.random(10_000) < 0.1)).head(80)
    X["noise"] = X["b"].tail(80).set_axis(range(100, 180))
    assert get_skeleton(ScoreSearch().fit(X).dag_.edges) == get_skeleton(
        [("a", "test")]
    )


def test_score_search_adds_no_extra_parents_to_nearly_deterministic_children():
    """As in pathfinder, where a uniform prior barely penalizes extra parents."""
    rng = np.random.default_rng(0)
    hub = rng.choice(63, 2000, p=rng.dirichlet(np.ones(63)))
    children = rng.choice(4, (63, 30), p=[0.7, 0.1, 0.1, 0.1])[hub]
    noise = rng.integers(4, size=children.shape)
    X = pd.DataFrame(np.where(rng.random(noise.shape) < 0.02, noise, children))
    dag = ScoreSearch().fit(X.assign(hub=pd.Categorical(hub))).dag_
    assert dag.degree["hub"] == 30
    assert dag.number_of_edges() <= 33


def test_score_search_recovers_alarm():
    truth = load_benchmark_network("alarm")
    X = truth.sample(5000, random_state=0)
    for table, max_errors in (X, 8), (mask_values(X, 0.3), 11):
        edges = ScoreSearch().fit(table).dag_.edges
        assert len(get_skeleton(edges) ^ get_skeleton(truth.dag_.edges)) <= max_errors


@pytest.fixture(scope="module")
def dense_sample():
    return make_network(70, n_parents=3, random_state=0).sample(2000, random_state=0)


def test_score_search_reports_loss_from_pruning(dense_sample):
    with pytest.warns(UserWarning, match=r"dropped \d+ .*\d% .*Understudy has no"):
        model = BayesianNetworkEstimator(prior="k2").fit(dense_sample)
    search = model.search_
    assert search.dropped_edges_
    all_edges = [*model.dag_.edges, *search.dropped_edges_]
    pruned, empty, full = (
        BayesianNetworkEstimator(dag, prior="k2")
        .fit(dense_sample)
        .score_samples(dense_sample)
        .mean()
        for dag in (model.dag_, [], all_edges)
    )
    assert search.dropped_share_ == pytest.approx(
        (full - pruned) / (full - empty), abs=0.02
    )


def test_fit_warns_of_stochastic_em_on_dense_learned_graph(dense_sample):
    with pytest.warns(UserWarning, match="stochastic EM|dropped") as caught:
        model = BayesianNetworkEstimator(prior="k2", random_state=0).fit(
            mask_values(dense_sample, 0.2)
        )
    assert "stochastic EM" in str(caught[-1].message)
    complete = BayesianNetworkEstimator(model.dag_, prior="k2").fit(dense_sample)
    loss = (
        complete.score_samples(dense_sample).mean()
        - model.score_samples(dense_sample).mean()
    )
    assert 0 < loss < 0.2


def test_fit_shows_search_progress_only_if_verbose(asia, capsys):
    X = asia.sample(200, random_state=0)
    BayesianNetworkEstimator().fit(X)
    assert capsys.readouterr() == ("", "")
    BayesianNetworkEstimator(verbose=True).fit(X)
    assert "Search" in capsys.readouterr().err


def test_score_search_soft_bound_keeps_edges_if_loss_is_significant(dense_sample):
    soft = ScoreSearch(max_factor_size="soft").fit(dense_sample)
    assert (
        soft.dag_.edges
        == ScoreSearch(max_factor_size=None).fit(dense_sample).dag_.edges
    )
    assert not soft.dropped_edges_
