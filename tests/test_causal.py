"""Causal effects against path enumeration, truncated factorization and known values."""

import itertools

import networkx as nx
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from oracle import (
    enumerate_joint,
    make_network_from_tables,
    make_sprinkler,
    mask_values,
    match_evidence,
    random_tables,
)
from pgmpy.base import DAG
from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError

from sknbn import (
    BayesianNetworkEstimator,
    ImpossibleEvidenceError,
    NetworkClassifier,
    NeuralBNUnderstudy,
)
from sknbn.causal import causal_effect, find_adjustment_set, is_adjustment_set
from sknbn.causal._front_door import find_mediators
from sknbn.datasets import load_death_penalty

UNIFORM = [[0.5, 0.5]]
IDENTITY = [[1, 0], [0, 1]]
NOISY = [[0.8, 0.2], [0.3, 0.7]]
CONFOUNDED = [("z", "x"), ("z", "y"), ("x", "y")]
DEATH_PENALTY_DAG = [
    ("Victim", "Defendant"),
    ("Victim", "Death"),
    ("Defendant", "Death"),
]
SMOKING = {
    "genotype": ([], [[0.7, 0.3]]),
    "smoking": (["genotype"], [[0.8, 0.2], [0.1, 0.9]]),
    "tar": (["smoking"], [[0.95, 0.05], [0.1, 0.9]]),
    "cancer": (["genotype", "tar"], [[0.98, 0.02], [0.9, 0.1], [0.7, 0.3], [0.5, 0.5]]),
}
SEEDS = st.integers(0, 2**32 - 1)


def iter_subsets(items):
    sizes = range(len(items) + 1)
    return (set(c) for n in sizes for c in itertools.combinations(items, n))


def make_random_dag(seed, n_nodes=7):
    """Return a graph whose edges go from lower to higher indices."""
    rng, graph = np.random.default_rng(seed), nx.empty_graph(n_nodes, nx.DiGraph)
    density = rng.uniform(0.2, 0.5)
    pairs = itertools.combinations(graph, 2)
    graph.add_edges_from([pair for pair in pairs if rng.random() < density])
    return graph


def make_front_door_dag(seed):
    """Return a graph in which 0, if latent, confounds 2 and 7, often via mediators."""
    graph = make_random_dag(seed, 8)
    graph.remove_edges_from([(2, 7), *graph.out_edges(0)])
    graph.add_edges_from([(0, 2), (0, 7), (2, 5), (5, 7)])
    return graph


def make_random_cpts(graph, seed):
    rng = np.random.default_rng(seed)
    sizes = dict(zip(graph, rng.choice([2, 2, 3], len(graph)), strict=True))
    rows = {v: np.prod([sizes[p] for p in graph.pred[v]], dtype=int) for v in graph}
    return {
        v: (list(graph.pred[v]), rng.dirichlet(np.ones(sizes[v]), rows[v]))
        for v in graph
    }


def has_open_back_door(graph, start, end, given, excluded=()):
    """Test every path that begins with an edge into `start`."""

    def is_open(before, node, after):
        if graph.has_edge(before, node) and graph.has_edge(after, node):
            return bool(given & {node, *nx.descendants(graph, node)})
        return node not in given

    return any(
        graph.has_edge(path[1], start)
        and set(path[1:]).isdisjoint(excluded)
        and all(map(is_open, path, path[1:], path[2:]))
        for path in nx.all_simple_paths(graph.to_undirected(), start, end)
    )


def satisfies_back_door(graph, x, y, covariates):
    return covariates.isdisjoint(nx.descendants(graph, x)) and not has_open_back_door(
        graph, x, y, covariates
    )


def satisfies_front_door(graph, x, y, mediators):
    return (
        all(mediators.intersection(path) for path in nx.all_simple_paths(graph, x, y))
        and not any(has_open_back_door(graph, x, m, set()) for m in mediators)
        and not any(has_open_back_door(graph, m, y, {x}, mediators) for m in mediators)
    )


def compute_truncated_joint(tables, do):
    """Return every complete row, and its probability after an intervention."""
    point_masses = {v: ([], np.eye(len(tables[v][1][0]))[[s]]) for v, s in do.items()}
    return enumerate_joint(tables | point_masses)


def compute_true_effect(tables, x, y):
    after = (
        compute_truncated_joint(tables, {x: s}) for s in range(len(tables[x][1][0]))
    )
    return [np.bincount(assignments[y], joint) for assignments, joint in after]


@pytest.fixture(scope="module")
def death_penalty_model():
    return BayesianNetworkEstimator(DEATH_PENALTY_DAG, prior="mle").fit(
        load_death_penalty()
    )


@pytest.fixture(scope="module")
def smoking_model():
    """A model of the three observed variables, without the latent genotype."""
    assignments, joint = enumerate_joint(SMOKING)
    X = assignments.drop(columns="genotype")
    saturated = list(itertools.combinations(X, 2))
    return BayesianNetworkEstimator(saturated, prior="mle").fit(X, sample_weight=joint)


class FixedSearch(BaseEstimator):
    def fit(self, X, y=None, sample_weight=None):
        self.dag_ = nx.DiGraph(DEATH_PENALTY_DAG)
        return self


class TestDo:
    @given(tables=random_tables(), seed=SEEDS)
    def test_matches_truncated_factorization(self, tables, seed):
        rng = np.random.default_rng(seed)
        names = rng.permutation(list(tables))[: rng.integers(1, 3)].tolist()
        do = {name: int(rng.integers(len(tables[name][1][0]))) for name in names}
        assignments, joint = compute_truncated_joint(tables, do)
        possible = assignments.sample(8, replace=True, weights=joint, random_state=rng)
        evidence = mask_values(possible, 0.6, seed)
        weights = match_evidence(assignments, evidence) * joint
        posteriors = make_network_from_tables(tables).predict_proba(evidence, do=do)
        for name in tables:
            expected = weights @ pd.get_dummies(assignments[name]).to_numpy()
            assert_allclose(
                posteriors[name], expected / weights.sum(1)[:, None], atol=1e-12
            )

    def test_with_observed_parents_returns_cpt_entry(self):
        wet = make_sprinkler().query("wet", {"rain": 1}, do={"sprinkler": 1})
        assert wet[1] == pytest.approx(0.99)

    def test_does_not_change_ancestors(self):
        model = make_network_from_tables({"a": ([], [[0.3, 0.7]]), "b": (["a"], NOISY)})
        assert_allclose(model.query("a", do={"b": 1}), [0.3, 0.7])
        assert_allclose(causal_effect(model, "b", "a"), [[0.3, 0.7]] * 2)
        assert_allclose(model.query("b"), [0.45, 0.55])

    def test_sample_follows_interventional_distribution(self):
        X = (
            make_sprinkler()
            .sample(20_000, do={"sprinkler": 1}, random_state=0)
            .astype(int)
        )
        assert_allclose(X.mean(), [0.5, 1, 0.5, 0.945], atol=0.015)

    def test_rejects_invalid_interventions(self):
        with pytest.raises(ImpossibleEvidenceError, match="do= sets 'rain', so leave"):
            make_sprinkler().query("wet", {"rain": 0}, do={"rain": 1})
        with pytest.raises(ValueError, match=r"do\['rain'\] must be one of 0, 1"):
            make_sprinkler(handle_unknown="ignore").query("wet", do={"rain": 2})
        with pytest.raises(ValueError, match="Did you mean 'rain'"):
            make_sprinkler().query("wet", do={"rian": 1})


class TestAdjustmentSets:
    @given(
        seed=SEEDS, pair=st.permutations(range(6)), hidden=st.sets(st.integers(0, 5))
    )
    def test_match_path_enumeration(self, seed, pair, hidden):
        graph, (x, y, *others) = make_random_dag(seed, 6), pair
        valid = [z for z in iter_subsets(others) if satisfies_back_door(graph, x, y, z)]
        assert valid == [
            z for z in iter_subsets(others) if is_adjustment_set(graph, x, y, z)
        ]
        allowed = [z for z in valid if z.isdisjoint(hidden)]
        result = find_adjustment_set(graph, x, y, hidden)
        assert result in allowed if allowed else result is None
        assert result is None or len(result) == min(map(len, allowed))

    @settings(max_examples=20)
    @given(seed=SEEDS)
    def test_every_valid_set_gives_true_effect(self, seed):
        graph = make_random_dag(seed, 6)
        tables = make_random_cpts(graph, seed)
        assignments, joint = enumerate_joint(tables)
        x, y, expected = 3, 5, compute_true_effect(tables, 3, 5)
        for z in iter_subsets([0, 1, 2, 4]):
            if is_adjustment_set(graph, x, y, z):
                strata = pd.MultiIndex.from_frame(
                    assignments[[*z]].assign(all=0)
                ).factorize()[0]
                p = np.zeros((strata.max() + 1, *np.shape(expected)))
                np.add.at(p, (strata, assignments[x], assignments[y]), joint)
                weights = p.sum((1, 2), keepdims=True) / p.sum(2, keepdims=True)
                assert_allclose((weights * p).sum(0), expected)

    @given(seed=SEEDS, hidden=st.sets(st.sampled_from([1, 3, 4, 6]), max_size=2))
    def test_find_mediators_is_sound_and_complete(self, seed, hidden):
        graph, measured = make_front_door_dag(seed), {1, 3, 4, 5, 6} - hidden
        result = find_mediators(graph, 2, 7, measured)
        if result is None:
            assert not any(
                satisfies_front_door(graph, 2, 7, m) for m in iter_subsets(measured)
            )
        else:
            assert result <= measured
            assert satisfies_front_door(graph, 2, 7, result)

    def test_mediator_is_not_a_valid_covariate(self):
        assert not is_adjustment_set([("X", "M"), ("M", "Y")], "X", "Y", {"M"})
        dag = [("Z", "X"), ("Z", "M"), ("X", "M"), ("M", "Y")]
        assert find_adjustment_set(dag, "X", "Y") == {"Z"}

    def test_conditioning_on_collider_opens_path(self):
        dag = [("a", "x"), ("a", "m"), ("b", "m"), ("b", "y"), ("x", "y")]
        assert find_adjustment_set(dag, "x", "y") == set()
        assert not is_adjustment_set(dag, "x", "y", ["m"])
        assert is_adjustment_set(dag, "x", "y", ["m", "a"])

    def test_long_back_door_path_is_blocked_next_to_outcome(self):
        dag = [*itertools.pairwise(range(2000)), (0, "x"), (1999, "y"), ("x", "y")]
        assert find_adjustment_set(dag, "x", "y") == {1999}
        assert is_adjustment_set(dag, "x", "y", 1000)

    @pytest.mark.parametrize("graph_type", [list, iter, nx.DiGraph, DAG])
    def test_accept_every_graph_type(self, graph_type):
        assert is_adjustment_set(graph_type(CONFOUNDED), "x", "y", "z")
        assert find_adjustment_set(graph_type(CONFOUNDED), "x", "y") == {"z"}
        assert find_adjustment_set(graph_type(CONFOUNDED), "x", "y", hidden="z") is None

    def test_accept_tuple_names(self):
        x, y, z = [("t", n) for n in range(3)]
        assert is_adjustment_set([(z, x), (z, y)], x, y, z)
        assert find_adjustment_set([(z, x), (z, y)], x, y) == {z}

    @pytest.mark.parametrize("endpoint", ["x", "y"])
    def test_treatment_and_outcome_are_not_valid_covariates(self, endpoint):
        assert not is_adjustment_set(
            [("z", "x"), ("z", "y")], "x", "y", ["z", endpoint]
        )

    @pytest.mark.parametrize(
        ("arguments", "message"),
        [
            ((CONFOUNDED, "X", "y", ()), "treatment names 'X'.*Did you mean 'x'"),
            ((CONFOUNDED, "x", "y", ["zz"]), "names 'zz'.*Did you mean 'z'"),
            ((CONFOUNDED, "x", "x", ()), "are both 'x'"),
            (([], "x", "y", ()), "not a node of the dag"),
            (([*CONFOUNDED, ("y", "z")], "x", "y", ()), "cycle"),
        ],
    )
    @pytest.mark.parametrize("function", [is_adjustment_set, find_adjustment_set])
    def test_rejects_invalid_arguments(self, function, arguments, message):
        with pytest.raises(ValueError, match=message):
            function(*arguments)

    @given(
        edges=st.permutations(["ax", "ab", "bc", "cy", "dx", "de", "ef", "fy", "xy"])
    )
    def test_ties_do_not_depend_on_the_order_of_nodes(self, edges):
        assert find_adjustment_set(map(tuple, edges), "x", "y") == {"c", "f"}


class TestCausalEffect:
    @given(seed=SEEDS, pair=st.permutations(range(7)))
    def test_matches_truncated_factorization(self, seed, pair):
        tables, (x, y, *_) = make_random_cpts(make_random_dag(seed), seed), pair
        model, expected = (
            make_network_from_tables(tables),
            compute_true_effect(tables, x, y),
        )
        assert_allclose(causal_effect(model, x, y), expected)
        assert_allclose(causal_effect(model, x, y, model.dag_), expected)

    @given(seed=SEEDS, hidden=st.sets(st.sampled_from([1, 3, 4, 6]), max_size=2))
    def test_with_latent_variables_is_correct_or_raises(self, seed, hidden):
        graph, hidden = make_front_door_dag(seed), hidden | {0}
        tables = make_random_cpts(graph, seed)
        if find_mediators(graph, 2, 7, set(graph) - hidden) is None:
            with pytest.raises(ValueError, match="cannot be identified"):
                causal_effect(make_network_from_tables(tables), 2, 7, hidden=hidden)
        else:
            effect = causal_effect(
                make_network_from_tables(tables), 2, 7, hidden=hidden
            )
            assert_allclose(effect, compute_true_effect(tables, 2, 7))
            assert hidden.isdisjoint(effect.attrs["variables"])

    def test_resolves_simpsons_paradox(self, death_penalty_model):
        conditionals = [
            death_penalty_model.query("Death", {"Defendant": d})["Yes"]
            for d in ("White", "Black")
        ]
        assert_allclose(conditionals, [0.119, 0.102], atol=5e-4)
        effect = causal_effect(death_penalty_model, "Defendant", "Death")
        assert effect["Yes"].round(3).to_dict() == {"White": 0.083, "Black": 0.135}
        expected = np.dot(
            [[19 / 151, 0 / 9], [11 / 63, 6 / 103]], [214 / 326, 112 / 326]
        )
        assert_allclose(effect["Yes"], expected)
        assert (effect.index.name, effect.columns.name) == ("Defendant", "Death")
        assert effect.attrs == {"method": "back door", "variables": ["Victim"]}

    def test_removes_spurious_association(self):
        # Older children are 20% of the small shirts and 50% of the large ones.
        model = make_network_from_tables(
            {
                "large": ([], UNIFORM),
                "older": (["large"], [[0.8, 0.2], [0.5, 0.5]]),
                "fast": (["older", "large"], [[0.7, 0.3]] * 2 + [[0.6, 0.4]] * 2),
            }
        )
        conditionals = [model.query("fast", {"large": size})[1] for size in (0, 1)]
        assert_allclose(conditionals, [0.32, 0.35])
        dag = [("older", "large"), ("older", "fast"), ("large", "fast")]
        for causes in dag, dag[:2]:
            assert_allclose(causal_effect(model, "large", "fast", causes)[1], 0.335)

    @pytest.mark.parametrize("hidden", [["genotype"], "genotype", ()])
    def test_front_door_adjustment_matches_known_values(self, smoking_model, hidden):
        dag = make_network_from_tables(SMOKING).dag_
        effect = causal_effect(smoking_model, "smoking", "cancer", dag, hidden)
        # Cancer has probability 0.104 under do(no tar), and 0.22 under do(tar).
        assert_allclose(effect[1], [0.1098, 0.2084])
        assert effect.attrs == {"method": "front door", "variables": ["tar"]}

    def test_raises_if_mediator_is_latent(self, smoking_model):
        dag = make_network_from_tables(SMOKING).dag_
        with pytest.raises(ValueError, match="with 'genotype', 'tar' unobserved"):
            causal_effect(smoking_model, "smoking", "cancer", dag, hidden=["tar"])

    def test_raises_if_model_graph_excludes_confounding(self):
        chain = {"smoking": ([], UNIFORM), "tar": (["smoking"], NOISY)}
        model = make_network_from_tables(chain | {"cancer": (["tar"], NOISY)})
        with pytest.raises(ValueError, match="between 'smoking' and 'cancer'"):
            causal_effect(
                model, "smoking", "cancer", make_network_from_tables(SMOKING).dag_
            )
        for edges, pair in (
            (DEATH_PENALTY_DAG[1:], "'Defendant' and"),
            (DEATH_PENALTY_DAG[::2], "and 'Death'"),
        ):
            model = BayesianNetworkEstimator(edges, prior="k2").fit(
                load_death_penalty()
            )
            with pytest.raises(ValueError, match=pair):
                causal_effect(model, "Defendant", "Death", DEATH_PENALTY_DAG)

    def test_find_mediators_prunes_unneeded_mediators(self):
        chain = list(itertools.pairwise(["x", *range(300), "y"]))
        others = [(f"other{i}", "y") for i in range(30)]
        dag = nx.DiGraph(
            [*chain, *others, ("u", "x"), ("u", "y"), ("w", 299), ("w", "y")]
        )
        assert find_mediators(dag, "x", "y", set(dag) - {"u"}) == {299, "w"}

    def test_minimizes_number_of_strata(self):
        graph = nx.DiGraph([("a", "x"), ("a", "b"), ("b", "y"), ("x", "y")])
        tables = {
            "a": ([], UNIFORM),
            "x": (["a"], NOISY),
            "b": (["a"], [[0.2, 0.3, 0.5], [0.6, 0.3, 0.1]]),
            "y": (["b", "x"], NOISY * 3),
        }
        assert find_adjustment_set(graph, "x", "y") == {"b"}
        assert causal_effect(make_network_from_tables(tables), "x", "y").attrs[
            "variables"
        ] == ["a"]

    @pytest.mark.parametrize("on_impossible", ["error", "nan", "marginal"])
    def test_positivity_violation_names_the_stratum(self, on_impossible):
        def compute_effect(z, x):
            tables = {
                "z": ([], z),
                "x": (["z"], x),
                "y": (["z", "x"], NOISY + IDENTITY),
            }
            model = make_network_from_tables(tables, on_impossible=on_impossible)
            return causal_effect(model, "x", "y")

        with pytest.raises(
            ValueError, match=r"'x' is never 0 in the stratum \{'z': 1\}"
        ):
            compute_effect(UNIFORM, [*UNIFORM, [0, 1]])
        assert_allclose(compute_effect([[1, 0]], [*UNIFORM, [0, 1]]), NOISY)

    def test_positivity_without_strata_and_with_front_door(self):
        untreated = make_network_from_tables({"x": ([], [[1, 0]]), "y": (["x"], NOISY)})
        with pytest.raises(ValueError, match="'x' is never 1, so"):
            causal_effect(untreated, "x", "y")
        deterministic_mediator = make_network_from_tables(
            SMOKING | {"tar": (["smoking"], IDENTITY)}
        )
        with pytest.raises(ValueError, match=r"never 1 in the stratum \{'tar': 0\}"):
            causal_effect(
                deterministic_mediator, "smoking", "cancer", hidden="genotype"
            )

    def test_raises_on_too_many_strata(self):
        X = pd.DataFrame([[0] * 42, [1] * 42])
        dag = [(0, 1), *itertools.product(range(2, 42), [0, 1])]
        model = BayesianNetworkEstimator([], prior="k2").fit(X)
        with pytest.raises(ValueError, match=r"4,398,046,511,104 terms.*do="):
            causal_effect(model, 0, 1, dag)

    def test_learned_graph_must_be_passed_as_dag(self, death_penalty_model):
        X = load_death_penalty()
        model = BayesianNetworkEstimator(FixedSearch(), prior="mle").fit(X)
        with pytest.raises(ValueError, match="pass it back as dag"):
            causal_effect(model, "Defendant", "Death")
        with pytest.raises(ValueError, match="pass it back as dag"):
            model.query("Death", do={"Defendant": "White"})
        effect_in_learned_dag = causal_effect(
            model, "Defendant", "Death", dag=model.dag_
        )
        assert_allclose(
            effect_in_learned_dag,
            causal_effect(death_penalty_model, "Defendant", "Death"),
        )

    def test_understudy_matches_teacher(self, death_penalty_model, smoking_model):
        understudy = NeuralBNUnderstudy(max_steps=60, random_state=0)
        arguments = "Defendant", "Death"
        effect = causal_effect(understudy.distill(death_penalty_model), *arguments)
        assert_allclose(
            effect, causal_effect(death_penalty_model, *arguments), atol=0.02
        )
        arguments = "smoking", "cancer", make_network_from_tables(SMOKING).dag_
        effect = causal_effect(understudy.distill(smoking_model), *arguments)
        assert_allclose(effect, causal_effect(smoking_model, *arguments), atol=0.02)

        understudy.set_params(max_steps=2).fit(load_death_penalty())
        with pytest.raises(ValueError, match="needs a causal graph"):
            causal_effect(understudy, "Defendant", "Death")
        assert_allclose(
            causal_effect(understudy, "Defendant", "Death", DEATH_PENALTY_DAG).sum(
                axis=1
            ),
            1,
        )

    def test_variable_absent_from_dag_has_no_edges(self, death_penalty_model):
        dag = nx.DiGraph([("Victim", "Death")])
        effect = causal_effect(death_penalty_model, "Defendant", "Death", dag)
        assert_allclose(effect["Yes"], 36 / 326)
        assert effect.attrs["method"] == "no path"
        assert list(dag) == ["Victim", "Death"]

    @pytest.mark.parametrize(
        ("options", "message"),
        [
            ({"treatment": "Defendent"}, "Did you mean 'Defendant'"),
            ({"treatment": ["Defendant", "Victim"]}, "not a node"),
            ({"treatment": "Death"}, "are both 'Death'"),
            ({"hidden": ["Victin"]}, "hidden names 'Victin'.*Did you mean 'Victim'"),
            ({"hidden": ["Death"]}, "must both be observed"),
            ({"hidden": ["Victim"]}, "back-door or front-door adjustment"),
            (
                {"dag": [("victim", "Defendant"), *DEATH_PENALTY_DAG[1:]]},
                "Did you mean 'Victim'",
            ),
            ({"dag": [("Accused", "Death")]}, "Did you mean 'Defendant'"),
        ],
    )
    def test_rejects_invalid_arguments(self, death_penalty_model, options, message):
        arguments = {"treatment": "Defendant", "outcome": "Death"}
        with pytest.raises(ValueError, match=message):
            causal_effect(death_penalty_model, **arguments | options)

    def test_unwraps_classifier(self, death_penalty_model):
        X = load_death_penalty()
        classifier = NetworkClassifier(
            BayesianNetworkEstimator(DEATH_PENALTY_DAG, prior="mle")
        )
        classifier.fit(X.drop(columns="Death"), X["Death"])
        expected = causal_effect(death_penalty_model, "Defendant", "Death")
        assert_allclose(causal_effect(classifier, "Defendant", "Death"), expected)

    def test_raises_if_not_fitted(self):
        with pytest.raises(NotFittedError):
            causal_effect(BayesianNetworkEstimator(), "x", "y")
