"""Behaviour common to all structure searches, then that of each search."""

import itertools
import os
import subprocess
import sys

import networkx as nx
import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from oracle import (
    enumerate_joint,
    make_network_from_tables,
    make_sprinkler,
    mask_values,
    random_tables,
)
from pgmpy.base import DAG
from sklearn.base import clone
from sklearn.metrics import mutual_info_score
from sklearn.model_selection import GridSearchCV, StratifiedKFold, cross_validate
from sklearn.naive_bayes import CategoricalNB
from sklearn.utils.estimator_checks import parametrize_with_checks

from sknbn import BayesianNetworkEstimator, IntractableError, NetworkClassifier
from sknbn._data.tables import EncodedTable
from sknbn._inference.exact.tree import ContractionTree
from sknbn._learning.counts import BatchedContingencyCounter
from sknbn.datasets import load_titanic, load_wisconsin, make_network
from sknbn.metrics import total_mae
from sknbn.structure import (
    K2Search,
    PCSearch,
    ScoreSearch,
    TreeSearch,
    log_bayes_factor,
    log_marginal_likelihood,
)

SEARCHES = [ScoreSearch(), K2Search(), PCSearch(), TreeSearch()]
NOISY_COPY = [[0.85, 0.15], [0.15, 0.85]]
CHAIN = {"a": ([], [[0.5, 0.5]])} | {
    b: ([a], NOISY_COPY) for a, b in ("ab", "bc", "cd")
}


@pytest.fixture(params=SEARCHES, ids=lambda search: type(search).__name__)
def search(request):
    return clone(request.param)


@pytest.fixture(scope="module")
def chain():
    return make_network_from_tables(CHAIN).sample(4000, random_state=0).astype(int)


def fit_edges(search, X, **fit_params):
    return set(clone(search).fit(X, **fit_params).dag_.edges)


def get_skeleton(edges):
    return set(map(frozenset, edges))


@parametrize_with_checks(SEARCHES)
def test_search_passes_scikit_learn_checks(estimator, check):
    check(estimator)


@given(st.integers(0, 2**32 - 1), st.sampled_from([3, 3000]), st.sampled_from([0, 0.3]))
def test_batched_contingency_counter_matches_direct_counts(seed, n_rows, missing_rate):
    rng = np.random.default_rng(seed)
    sizes = rng.choice(
        [1, 2, 2, 3, 5, 127, 128], 8, p=[0.1, 0.3, 0.2, 0.2, 0.1, 0.05, 0.05]
    )
    sizes[:2] = 2, 3
    X = pd.DataFrame(
        {
            v: pd.Categorical(rng.integers(n, size=n_rows), range(n))
            for v, n in enumerate(sizes)
        }
    )
    records = EncodedTable.read(mask_values(X, missing_rate, seed), rng.random(n_rows))
    counter = BatchedContingencyCounter(records, range(2, 8))
    for v, table in enumerate(np.split(counter([0], 1), counter.starts[1:]), 2):
        cells, expected = records.codes[[v, 0, 1]], np.zeros((sizes[v], 2, 3))
        is_observed = (cells >= 0).all(0)
        np.add.at(expected, tuple(cells[:, is_observed]), records.weights[is_observed])
        np.testing.assert_allclose(table, expected)


def test_fit_is_invariant_to_input_format(search, chain):
    text = mask_values(chain, 0.1).map(
        lambda x: None if np.isnan(x) else ["NA", "none"][int(x)]
    )
    padded = text.astype(object).fillna(" ")
    padded.iloc[::2] += " "
    tables = [
        *map(text.astype, [object, "category", "string[pyarrow]"]),
        *map(mask_values(chain, 0.1).astype, ["Int64", "boolean", object]),
        pl.from_pandas(text),
        padded,
        text.reindex(range(5000)),
        text.sample(frac=1, random_state=0).set_axis([7] * len(text)),
    ]
    expected, before = fit_edges(search, text), padded.copy()
    assert all(fit_edges(search, X) == expected for X in tables)
    pd.testing.assert_frame_equal(padded, before)
    numbered = fit_edges(search, text.to_numpy())
    assert {("abcd"[u], "abcd"[v]) for u, v in numbered} == expected


def test_fit_is_invariant_to_column_order(search, asia):
    X = asia.sample(2000, random_state=0).assign(duplicate=lambda X: X["smoke"])
    if isinstance(search, K2Search):
        search.set_params(order=list(X))
    assert fit_edges(search, X.iloc[:, ::-1]) == fit_edges(search, X)
    assert list(search.fit(X).dag_) == list(X)


def test_fit_is_independent_of_hash_seed_and_global_generators():
    script = """
import pickle, random, numpy as np, torch
from sknbn.datasets import load_asia
from sknbn.structure import *
X = load_asia().sample(500, random_state=0).eval("b = smoke").eval("a = smoke")
get_state = lambda: pickle.dumps(
    (random.getstate(), np.random.get_state(), torch.get_rng_state().tolist())
)
before = get_state()
for search in ScoreSearch(), K2Search(), PCSearch(), TreeSearch():
    print(search.fit(X).dag_.edges)
assert get_state() == before
"""
    first, second = (
        subprocess.check_output(
            [sys.executable, "-c", script], env=os.environ | {"PYTHONHASHSEED": seed}
        )
        for seed in "12"
    )
    assert first == second


def test_fit_treats_integer_weights_as_repeated_rows(search, asia):
    X = mask_values(asia.sample(400, random_state=0), 0.1)
    weights = np.random.default_rng(0).integers(5, size=len(X))
    repeated = X.loc[X.index.repeat(weights)]
    assert fit_edges(search, X, sample_weight=weights) == fit_edges(search, repeated)


@pytest.mark.parametrize(
    "missing_rates", [0, 0.4, [0, 0.8, 0, 0], [0.7, 0, 0.5, 0]], ids=str
)
def test_fit_recovers_skeleton_with_missing_values(search, chain, missing_rates):
    assert get_skeleton(
        fit_edges(search, mask_values(chain, missing_rates))
    ) == get_skeleton(["ab", "bc", "cd"])


@pytest.mark.parametrize("scoring", ["pooled", "k2", "bdeu", "bic"])
def test_score_search_isolates_rarely_observed_noise(chain, scoring):
    rng = np.random.default_rng(0)
    # Its missingness depends on another column.
    is_observed = (chain["a"] == 1) & (rng.random(len(chain)) < 0.2)
    X = chain.assign(
        noise=pd.Series(rng.integers(2, size=len(chain))).where(is_observed)
    )
    assert ScoreSearch(scoring).fit(X).dag_.degree["noise"] == 0


@pytest.mark.parametrize("search", [ScoreSearch(), K2Search()], ids=str)
def test_fit_keeps_weak_parent_beside_rarely_observed_parent(search):
    binary_root, p_one = ([], [[0.5, 0.5]]), np.array([0.02, 0.12, 0.88, 0.98])
    child = ["rare", "weak"], np.c_[1 - p_one, p_one]
    X = make_network_from_tables(
        {"rare": binary_root, "weak": binary_root, "child": child}
    ).sample(8000, random_state=0)
    edges = fit_edges(search, mask_values(X, [0.995, 0, 0]))
    assert get_skeleton(edges) >= get_skeleton([("weak", "child")])


@pytest.mark.parametrize("observed_in", ["random_rows", "smokers"])
def test_pc_search_keeps_edge_when_conditioning_variable_is_incomplete(observed_in):
    rng = np.random.default_rng(0)
    smoke = rng.random(4000) < 0.5
    cough = rng.random(4000) < 0.4 + 0.2 * smoke
    scan = pd.Series(rng.random(4000) < 0.1 + 0.8 * cough)
    is_observed = smoke if observed_in == "smokers" else rng.random(4000) < 0.01
    X = pd.DataFrame({"smoke": smoke, "cough": cough, "scan": scan.where(is_observed)})
    expected = [("smoke", "cough"), ("cough", "scan")]
    assert get_skeleton(fit_edges(PCSearch(), X)) == get_skeleton(expected)


def test_fit_recovers_skeleton_with_rare_states(search, chain):
    X = chain.mask(np.eye(len(chain), 4, dtype=bool), 2)
    assert get_skeleton(fit_edges(search, X)) == get_skeleton(["ab", "bc", "cd"])


def test_fit_recovers_skeleton_without_complete_rows(search, chain):
    X = chain.mask(np.eye(4, dtype=bool)[chain.index % 4])
    assert get_skeleton(fit_edges(search, X)) == get_skeleton(["ab", "bc", "cd"])


def test_fit_isolates_latent_and_constant_columns(search, chain):
    latent = pd.Categorical([None] * len(chain), ["x", "y"])
    X = pd.DataFrame({"latent": latent, "constant": "same"}).join(chain)
    assert get_skeleton(fit_edges(search, X)) == get_skeleton(["ab", "bc", "cd"])
    assert ("latent", "a") in fit_edges(
        search.set_params(required=[("latent", "a")]), X
    )


@pytest.mark.parametrize("shape", [(1, 4), (50, 1), (1, 1)])
def test_fit_finds_no_edges_in_one_row_or_column(search, chain, shape):
    dag = search.fit(chain.iloc[: shape[0], : shape[1]]).dag_
    assert (len(dag), dag.number_of_edges()) == (shape[1], 0)


def test_fit_skips_families_over_cpt_size_limit(search):
    rng = np.random.default_rng(0)
    c = rng.integers(3, size=600)
    a = np.where(rng.random(600) < 0.7, c, rng.integers(3, size=600))
    wide = pd.Categorical(a, range(6000))
    X = pd.DataFrame({"c": c, "d": c == 0, "a": wide, "b": wide})
    edges = get_skeleton(
        fit_edges(search, X.assign(d=X["d"] ^ (rng.random(600) < 0.1)))
    )
    assert frozenset("ab") not in edges
    assert frozenset("cd") in edges


@given(random_tables(), st.integers(0, 2**32 - 1), st.sampled_from(SEARCHES))
def test_fit_satisfies_constraints(tables, seed, search):
    rng = np.random.default_rng(seed)
    X = mask_values(
        make_network_from_tables(tables).sample(300, random_state=seed),
        rng.choice([0, 0.2]),
    )
    required = [
        (rng.choice(X.columns[:i]), v)
        for i, v in enumerate(X)
        if i and rng.random() < 0.3
    ]
    pairs = itertools.permutations(X, 2)
    forbidden = [pair for pair in pairs if pair not in required and rng.random() < 0.3]
    max_parents = rng.integers(bool(required), 3)
    search = clone(search).set_params(
        required=required, forbidden=forbidden, max_parents=max_parents
    )
    dag = search.fit(X).dag_
    assert nx.is_directed_acyclic_graph(dag)
    assert set(required) <= dag.edges
    assert dag.edges.isdisjoint(forbidden)
    assert max(degree for _, degree in dag.in_degree) <= max_parents


def test_fit_adds_no_edge_to_earlier_tier(search, chain):
    search.set_params(tiers=[["d"], {"c"}, ("a", "b")])
    if isinstance(search, K2Search):
        search.set_params(order=[*"dcba"])
    for X in chain, mask_values(chain, 0.2):
        edges = fit_edges(search, X)
        assert get_skeleton(edges) == get_skeleton(["ab", "bc", "cd"])
        assert edges > {("d", "c"), ("c", "b")}


def test_score_search_leaves_column_without_tier_unconstrained():
    X = make_sprinkler().sample(5000, random_state=0)
    edges = fit_edges(ScoreSearch(tiers=[["cloudy"], ["wet"]]), X)
    assert edges >= {("rain", "wet"), ("sprinkler", "wet")}
    assert get_skeleton(edges) == get_skeleton(make_sprinkler().dag_.edges)


def test_fit_reads_forbidden_from_dataframe_or_iterator(search, chain):
    pairs = [("a", "b"), ("b", "a")]
    for forbidden in pd.DataFrame(pairs), iter(pairs):
        search.set_params(forbidden=forbidden).fit(chain)
        assert search.dag_.edges.isdisjoint(pairs)
    with pytest.raises(ValueError, match="used up"):
        search.fit(chain)


def test_fit_allows_reverse_of_forbidden_edge(chain):
    for search in ScoreSearch, PCSearch, TreeSearch:
        edges = fit_edges(search(forbidden=[("c", "d")]), chain)
        assert edges == {("d", "c"), ("c", "b"), ("b", "a")}


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"required": [("a", "b"), ("b", "a")]}, "cycle: a -> b -> a"),
        ({"required": [("a", "bb")]}, "Did you mean 'b'"),
        ({"forbidden": [("a", "bb")]}, "Did you mean 'b'"),
        ({"forbidden": ("a", "b")}, "pairs; got 'a'"),
        (
            {"required": [("a", "b")], "forbidden": [("a", "b")]},
            "'a' -> 'b' is in both",
        ),
        ({"required": [("a", "b")], "max_parents": 0}, "gives 'b' 1 parents"),
        ({"max_parents": -1}, "max_parents"),
        ({"tiers": ["a", "b"]}, r"Write \['a'\]"),
        ({"tiers": {"a": 0}}, "list of lists"),
        ({"tiers": [["a"], ["bb"]]}, "Did you mean 'b'"),
        ({"tiers": [["a"], ["b", "a"]]}, "'a' is in two tiers"),
        ({"tiers": [["b"], ["a"]], "required": [("a", "b")]}, "against tiers"),
    ],
)
def test_fit_rejects_invalid_constraints(search, chain, params, message):
    with pytest.raises((ValueError, TypeError), match=message):
        search.set_params(**params).fit(chain)


@pytest.mark.parametrize(
    ("search", "message"),
    [
        (ScoreSearch("bde"), "Did you mean 'bdeu'"),
        (ScoreSearch(equivalent_sample_size=0), "equivalent_sample_size"),
        (ScoreSearch(edge_penalty="high"), "edge_penalty"),
        (ScoreSearch(patience=0), "patience"),
        (ScoreSearch(max_factor_size="none"), "max_factor_size"),
        (ScoreSearch(start=[("a", "b")], required=[("b", "a")]), "cycle"),
        (ScoreSearch(start=[("a", "b")], forbidden=[("a", "b")]), "both start and"),
        (K2Search(["a", "b"]), "order lacks '[cd]', '[cd]'"),
        (K2Search(["a", "a", "b", "c", "d"]), "each once"),
        (K2Search(required=[("b", "a")]), "against the order"),
        (PCSearch(alpha=1), "alpha"),
        (TreeSearch("aa"), "Did you mean 'a'"),
        (TreeSearch("a", root="a"), "another root"),
        (TreeSearch("a", required=[("b", "a")]), "gives the target"),
    ],
)
def test_fit_rejects_invalid_parameters(search, chain, message):
    with pytest.raises(ValueError, match=message):
        search.fit(chain)


@pytest.mark.parametrize(
    ("X", "weights", "message"),
    [
        (pd.DataFrame({"a": []}), None, "0 rows"),
        (pd.DataFrame([[0, 1]], columns=["a", "a"]), None, "Duplicate"),
        (pd.DataFrame({"a": [0, 1], "b": None}), None, "'b' has no value"),
        (pd.DataFrame({"a": ["Yes", "yes"]}), None, "'Yes', 'yes'"),
        (
            pd.DataFrame({"id": [f"p{i}" for i in range(200)]}),
            None,
            "'id' has 200 labels",
        ),
        (pd.DataFrame({"a": [0, 1]}), [1, -1], "negative"),
    ],
)
def test_fit_keeps_fitted_state_on_invalid_data(search, chain, X, weights, message):
    dag = search.fit(chain).dag_
    with pytest.raises(ValueError, match=message):
        search.fit(X, sample_weight=weights)
    assert search.dag_ is dag
    assert search.n_features_in_ == 4


def test_fit_rejects_intractable_required_family(search):
    search.set_params(required=[(v, 40) for v in range(40)])
    with pytest.raises(IntractableError, match="table of 40"):
        search.fit(np.eye(41, dtype=int))


def test_score_search_supports_grid_search(chain):
    model = BayesianNetworkEstimator(ScoreSearch(), prior="k2")
    grid = GridSearchCV(model, {"dag__max_parents": [0, 1]}, cv=2).fit(chain)
    assert grid.best_params_ == {"dag__max_parents": 1}


def test_k2_search_finds_known_titanic_graph():
    edges = fit_edges(K2Search(["Class", "Sex", "Age", "Survived"]), load_titanic())
    assert edges == {("Class", "Sex"), ("Class", "Age")} | {
        (parent, "Survived") for parent in ("Class", "Sex", "Age")
    }


@pytest.mark.parametrize("scoring", ["k2", "bdeu"])
def test_k2_search_matches_greedy_reference(scoring):
    X = make_network(6, n_states=(2, 3), random_state=0).sample(200, random_state=0)
    edges = []
    for i, child in enumerate(X):
        while True:
            options = [edges] + [[*edges, (u, child)] for u in X.columns[:i]]
            best = max(options, key=lambda g: log_marginal_likelihood(X, g, scoring))
            if best is edges:
                break
            edges = best
    assert fit_edges(K2Search(scoring=scoring), X) == set(edges)


@pytest.mark.parametrize(("weights", "has_edge"), [((15, 5), False), ((18, 2), True)])
def test_score_search_applies_bic_and_edge_penalties(weights, has_edge):
    # The edge gains 5.2 and 14.7 in log-likelihood; BIC subtracts 1.8.
    X = pd.DataFrame([[0, 0], [0, 1], [1, 1], [1, 0]])
    search = ScoreSearch("bic", edge_penalty=4)
    assert bool(fit_edges(search, X, sample_weight=weights * 2)) == has_edge
    search.set_params(edge_penalty=3.3)
    assert fit_edges(search, X, sample_weight=weights * 2)


@pytest.mark.parametrize("scoring", ["pooled", "k2", "bdeu", "bic"])
def test_score_search_escapes_local_maximum(scoring):
    truth = make_sprinkler()
    X = truth.sample(5000, random_state=0)
    reversed_edges = itertools.combinations(["wet", "rain", "sprinkler", "cloudy"], 2)
    start = [edge for edge in reversed_edges if edge != ("wet", "cloudy")]
    edges = fit_edges(ScoreSearch(scoring, start=start), X)
    assert get_skeleton(edges) == get_skeleton(truth.dag_.edges)
    assert {("rain", "wet"), ("sprinkler", "wet")} <= edges


@given(random_tables(), st.integers(0, 2**32 - 1))
def test_score_search_scores_no_lower_than_start(tables, seed):
    truth = make_network_from_tables(tables)
    X = truth.sample(200, random_state=seed)
    edges = fit_edges(ScoreSearch("k2", start=truth.dag_, edge_penalty=0), X)
    assert log_bayes_factor(X, edges, truth.dag_) > -1e-2


def test_score_search_limits_spurious_edges_on_independent_columns():
    X = np.random.default_rng(0).integers(2, size=(500, 60))
    assert len(fit_edges(ScoreSearch(), X)) <= 6


def test_fit_recovers_root_with_many_children(search):
    tables = {"root": ([], [[0.5, 0.5]])} | {
        v: (["root"], NOISY_COPY) for v in range(30)
    }
    if isinstance(search, PCSearch):
        search.set_params(max_conditions=2)
    edges = fit_edges(
        search, make_network_from_tables(tables).sample(3000, random_state=0)
    )
    assert get_skeleton(edges) >= get_skeleton(("root", v) for v in range(30))
    assert len(edges) <= 36


def test_score_search_prunes_edges_to_max_factor_size():
    X = make_network(40, n_parents=3, random_state=0).sample(2000, random_state=0)
    unpruned = ScoreSearch(max_factor_size=None).fit(X)
    with pytest.warns(UserWarning, match="dropped"):
        pruned = ScoreSearch(max_factor_size=2**5).fit(X)
    assert not unpruned.dropped_edges_
    assert unpruned.dag_.edges - pruned.dag_.edges == set(pruned.dropped_edges_)
    assert len(pruned.dropped_edges_) < len(unpruned.dag_.edges) / 2
    for search, is_bounded in (pruned, True), (unpruned, False):
        scopes = [frozenset([v, *search.dag_.pred[v]]) for v in X]
        tree = ContractionTree(
            [frozenset(map(X.columns.get_loc, s)) for s in scopes], [2] * 40
        )
        assert (max(map(len, tree.scopes[40:])) <= 6) == is_bounded
    assert not pruned.set_params(required=unpruned.dag_).fit(X).dropped_edges_


def test_score_search_restores_edge_missing_from_required_graph(asia):
    X, errors = asia.sample(10_000, random_state=0), []
    for removed in "tub xray", "lung xray", "smoke lung", "tub dysp", "asia tub":
        edges = list(asia.dag_.edges - {tuple(removed.split())})
        incomplete = BayesianNetworkEstimator(edges, prior="k2")
        completed = BayesianNetworkEstimator(ScoreSearch(start=edges, required=edges))
        errors.append(
            [total_mae(model.fit(X), asia) for model in (incomplete, completed)]
        )
    before, after = np.mean(errors, axis=0)
    assert after <= before / 2


def test_classifier_with_learned_graph_beats_naive_bayes_on_wisconsin():
    X = load_wisconsin()
    y, codes = X.pop("class"), X.apply(lambda column: column.cat.codes + 1)
    options = {
        "cv": StratifiedKFold(10, shuffle=True, random_state=0),
        "scoring": ["accuracy", "neg_log_loss"],
    }
    network = cross_validate(NetworkClassifier(), X, y, **options)
    naive = cross_validate(CategoricalNB(min_categories=11), codes, y, **options)
    assert network["test_accuracy"].mean() >= 0.965
    assert network["test_neg_log_loss"].mean() > naive["test_neg_log_loss"].mean()


@given(random_tables(zeros=False))
def test_pc_search_finds_cpdag_of_exact_distribution(tables):
    configurations, probabilities = enumerate_joint(tables)
    varying = [name for name in configurations if configurations[name].max()]
    truth = DAG()
    truth.add_nodes_from(varying)
    truth.add_edges_from(make_network_from_tables(tables).dag_.subgraph(varying).edges)
    search = PCSearch(1e-6).fit(configurations, sample_weight=probabilities * 1e12)
    assert set(search.cpdag_.edges) == set(truth.to_pdag().edges)


@pytest.mark.parametrize("target", [None, "x3"])
def test_tree_search_maximizes_mutual_information(target):
    X = make_network(8, n_states=(2, 4), random_state=1).sample(500, random_state=0)
    strata = [part for _, part in X.groupby(target, observed=True)] if target else [X]
    others, pairs = [name for name in X if name != target], nx.Graph()
    for a, b in itertools.combinations(others, 2):
        weight = sum(len(part) * mutual_info_score(part[a], part[b]) for part in strata)
        pairs.add_edge(a, b, weight=weight)
    expected = set(nx.bfs_edges(nx.maximum_spanning_tree(pairs), "x5"))
    expected |= {(target, name) for name in others if target}
    assert fit_edges(TreeSearch(target, root="x5"), X) == expected


def test_tree_search_does_not_favour_rarely_observed_column(chain):
    rare = pd.Series(np.arange(30) % 15)
    X = chain.assign(rare=rare)
    assert get_skeleton(fit_edges(TreeSearch(), X)) >= get_skeleton(["ab", "bc", "cd"])
