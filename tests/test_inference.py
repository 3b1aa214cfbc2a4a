"""Exact inference against enumeration, pgmpy and closed forms."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from oracle import (
    enumerate_joint,
    load_benchmark_network,
    make_network_from_tables,
    make_random_evidence,
    make_sprinkler,
    mask_values,
    match_evidence,
    random_tables,
)
from pgmpy.inference import VariableElimination

from sknbn import BayesianNetworkEstimator, ImpossibleEvidenceError, IntractableError
from sknbn._inference import expansion
from sknbn._inference.exact import planner
from sknbn._model.evidence import Evidence
from sknbn.datasets import make_network
from sknbn.tables import noisy_max

COPY = [[1, 0], [0, 1]]
FAIR = [[0.5, 0.5]]


@pytest.mark.usefixtures("path")
class TestAgainstEnumeration:
    @given(tables=random_tables(), seed=st.integers(0, 999))
    def test_predict_proba_and_score_samples(self, tables, seed, device):
        configurations, joint = enumerate_joint(tables)
        evidence = make_random_evidence(configurations, seed)
        targets = list(tables)[:: -1 - seed % 4]
        model = make_network_from_tables(tables, on_impossible="nan", device=device)

        posteriors = model.predict_proba(evidence, targets=targets)

        mass = match_evidence(configurations, evidence) * joint
        with np.errstate(divide="ignore", invalid="ignore"):
            for (name, state), probability in posteriors.items():
                assert_allclose(
                    probability, mass @ (configurations[name] == state) / mass.sum(1)
                )
            assert_allclose(
                model.score_samples(evidence), np.log(mass.sum(1)), atol=1e-12
            )

    @given(tables=random_tables(zeros=False), seed=st.integers(0, 999))
    def test_compute_expected_counts(self, tables, seed, device):
        configurations, joint = enumerate_joint(tables)
        evidence = make_random_evidence(configurations, seed)
        # With every leaf observed, no table is barren in any group of rows.
        model = make_network_from_tables(tables, device=device)
        varying = model.dag_.subgraph(n for n in tables if len(model.states_[n]) > 1)
        evidence = evidence.fillna({n: 0 for n in varying if not varying.out_degree(n)})
        weights = np.random.default_rng(seed).random(len(evidence))

        encoded = Evidence(model.schema_.encode(evidence))
        counts, _ = model.inference_.compute_expected_counts(encoded, weights)

        mass = match_evidence(configurations, evidence) * joint
        expected = pd.Series(weights / mass.sum(1) @ mass)
        for name, table in zip(tables, counts, strict=True):
            if name in varying:
                family = [n for n in tables if n in tables[name][0]] + [name]
                totals = expected.groupby([configurations[n] for n in family]).sum()
                assert_allclose(table.ravel(), totals, atol=1e-12)


@given(tables=random_tables(), seed=st.integers(0, 999))
def test_query_and_sample_match_posterior(tables, seed, device):
    configurations, joint = enumerate_joint(tables)
    evidence = mask_values(
        configurations.sample(1, weights=joint, random_state=seed), 0.6, seed
    )
    posterior = match_evidence(configurations, evidence)[0] * joint
    posterior /= posterior.sum()
    model = make_network_from_tables(tables, device=device)

    assert_allclose(model.query(list(tables), evidence), posterior, atol=1e-12)

    rows = model.sample(20_000, evidence, random_state=seed).astype(int)
    cells = np.ravel_multi_index(rows.to_numpy().T, configurations.max() + 1)
    frequencies = np.bincount(cells, minlength=len(configurations)) / len(rows)
    assert not frequencies[posterior == 0].any()
    assert (
        abs(frequencies - posterior) <= 5 * np.sqrt(posterior / len(rows)) + 1e-4
    ).all()


@pytest.mark.parametrize("name", ["child", "insurance"])
def test_predict_proba_matches_pgmpy(name, device):
    model = load_benchmark_network(name, device=device)
    evidence = mask_values(model.sample(3000, random_state=0), 0.7)
    posteriors = model.predict_proba(evidence)
    peer = VariableElimination(model.to_pgmpy())
    for i in range(0, 3000, 1000):
        row = evidence.iloc[i]
        for target in row.index[row.isna()]:
            expected = peer.query([target], row.dropna().to_dict(), show_progress=False)
            assert_allclose(posteriors[target].iloc[i], expected.values, atol=1e-12)


def test_query_matches_textbook_sprinkler():
    assert make_sprinkler().query("wet")[1] == pytest.approx(0.6471)


def test_score_samples_sums_out_missing_parent():
    model = make_network_from_tables(
        {"A": ([], FAIR), "B": (["A"], [[0.9, 0.1], [0.1, 0.9]])}
    )
    assert model.score_samples({"A": None, "B": 1}) == pytest.approx([np.log(0.5)])


def make_star_network(rows_of_children):
    children = {i: (["root"], rows) for i, rows in enumerate(rows_of_children)}
    return make_network_from_tables({"root": ([], FAIR)} | children)


def test_query_does_not_underflow():
    model = make_star_network([[[1e-9, 1 - 1e-9]] * 2] * 400)
    evidence = dict.fromkeys(range(400), 0)
    assert_allclose(model.query("root", evidence), [0.5, 0.5])
    assert_allclose(model.score_samples(evidence), 400 * np.log(1e-9))


def test_predict_proba_survives_intermediate_underflow():
    rows = [[1e-9, 1 - 1e-9], [0.5, 0.5]]
    model = make_star_network([rows] * 250 + [rows[::-1]] * 250)
    evidence = pd.DataFrame(0.0, index=range(3), columns=range(500))
    evidence.iloc[1, 0] = evidence.iloc[2] = np.nan
    posteriors = model.predict_proba(evidence, targets="root").to_numpy()
    assert_allclose(posteriors, [[0.5, 0.5], [1 - 2e-9, 2e-9], [0.5, 0.5]], rtol=1e-6)
    drawn = model.sample(2000, evidence.iloc[0], random_state=0)
    assert (drawn["root"] == 0).mean() == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize("contradiction", [{"A": 0, "C": 1}, {"A": 0, "B": 1}])
def test_on_impossible_options(contradiction):
    model = make_network_from_tables(
        {"A": ([], FAIR), "B": (["A"], COPY), "C": (["B"], COPY)}
    )
    evidence = pd.DataFrame(
        [dict.fromkeys(contradiction, 1), contradiction], ["ok", "bad"]
    )
    for targets in None, "C":
        with pytest.raises(ImpossibleEvidenceError, match=r"index 'bad'\."):
            model.predict_proba(evidence, targets=targets)
    with pytest.raises(ImpossibleEvidenceError):
        model.sample(1, contradiction)
    assert model.score_samples(evidence).tolist() == [np.log(0.5), -np.inf]

    posteriors = model.set_params(on_impossible="nan").predict_proba(evidence)
    assert posteriors.isna().all(axis=1).tolist() == [False, True]
    assert model.query(["B", "C"], contradiction).isna().all()
    assert model.predict(evidence).isna().sum(axis=1).tolist() == [0, 1]

    (free,) = {"A", "B", "C"} - set(contradiction)
    posteriors = model.set_params(on_impossible="marginal").predict_proba(evidence)
    assert posteriors[free].to_numpy().tolist() == [[0, 1], [0.5, 0.5]]
    assert posteriors["A"].to_numpy().tolist() == [[0, 1], [1, 0]]
    assert model.query([free, "A"], contradiction).tolist() == [0.5, 0, 0.5, 0]


def test_query_on_long_chain():
    X = pd.DataFrame(np.repeat([[0], [1]], 2000, axis=1))
    model = BayesianNetworkEstimator([(i, i + 1) for i in range(1999)], prior=1e-4).fit(
        X
    )
    agreement = (1 / 1.0002) ** 1999
    assert model.query(0, {1999: 1})[1] == pytest.approx((1 + agreement) / 2)
    assert model.sample(3, {1999: 1}, random_state=0).shape == (3, 2000)


def test_query_with_many_constant_parents():
    X = pd.DataFrame([[0] * 70 + [state] for state in (0, 1, 1, 1)])
    model = BayesianNetworkEstimator([(i, 70) for i in range(70)], prior="mle").fit(X)
    assert model.query(70, {3: 0}).tolist() == [0.25, 0.75]
    assert model.cpts_[70].shape == (1, 2)


def test_predict_proba_raises_on_intractable_grid():
    cells = np.arange(900).reshape(30, 30)
    edges = [*zip(cells[1:].flat, cells[:-1].flat, strict=True)]
    edges += zip(cells[:, 1:].flat, cells[:, :-1].flat, strict=True)
    X = pd.DataFrame(np.random.default_rng(0).integers(2, size=(50, 900)))
    model = BayesianNetworkEstimator(edges, prior="k2").fit(X)
    assert model.sample(10, random_state=0).shape == (10, 900)
    assert np.isfinite(model.score_samples(mask_values(X.head(3), 0.2))).all()
    for evidence in {0: 1}, {}, mask_values(X, 0.99):
        with pytest.raises(IntractableError, match=r"iB of memory.*NeuralBNUnderstudy"):
            model.predict_proba(evidence)


def test_predict_proba_splits_jointly_intractable_targets():
    model = make_network(140, n_causes=40, n_parents=6, random_state=0)
    posteriors = model.predict_proba({"x40": 1}, targets=list(model.states_)[::-1])
    assert_allclose(posteriors["x99"].iloc[0], model.query("x99", {"x40": 1}))


@given(tables=random_tables(), seed=st.integers(0, 999))
def test_query_single_target_matches_enumeration(tables, seed, device):
    configurations, joint = enumerate_joint(tables)
    evidence = make_random_evidence(configurations, seed).head(4)
    model = make_network_from_tables(tables, on_impossible="nan", device=device)
    masses = match_evidence(configurations, evidence) * joint
    for (_, row), mass in zip(evidence.iterrows(), masses, strict=True):
        for name in tables:
            expected = pd.Series(mass).groupby(configurations[name]).sum() / mass.sum()
            assert_allclose(model.query(name, row.dropna().to_dict()), expected)


def test_predict_proba_is_independent_of_memory_limit(asia):
    evidence = mask_values(asia.sample(500, random_state=0), 0.5)
    limited = pickle.loads(pickle.dumps(asia)).set_params(memory_limit=5000)
    assert_allclose(limited.predict_proba(evidence), asia.predict_proba(evidence))


def test_predict_proba_is_independent_of_earlier_calls(monkeypatch):
    monkeypatch.setattr(planner, "MOVE_COST", 100)
    model = make_network(20, random_state=0)
    evidence = mask_values(model.sample(5000, random_state=0), 0.5)
    sizes = 1, 50, 5000
    first = [model.predict_proba(evidence[:n]) for n in sizes]
    for n, posteriors in zip(sizes, first, strict=True):
        assert model.predict_proba(evidence[:n]).equals(posteriors)


def test_predict_proba_is_thread_safe():
    model = make_network(20, random_state=0)
    tables = [mask_values(model.sample(5, random_state=i), 0.5, i) for i in range(100)]
    with ThreadPoolExecutor(4) as pool:
        concurrent = list(pool.map(model.predict_proba, tables))
    for table, posteriors in zip(tables, concurrent, strict=True):
        assert_allclose(posteriors, model.predict_proba(table))


@pytest.mark.parametrize("max_expanded_cells", [0, 9], ids=["factorized", "mixed"])
@given(seed=st.integers(0, 999))
def test_noisy_max_queries_match_enumeration(max_expanded_cells, seed):
    rng, nodes = np.random.default_rng(seed), {}

    def sample_row():
        weights = rng.random(3) * [1, *(rng.random(2) < 0.7)]
        return dict(enumerate(weights / weights.sum()))

    for name in "abcde":
        parents = [parent for parent in nodes if rng.random() < 0.6]
        causes = {parent: {i: sample_row() for i in range(3)} for parent in parents}
        nodes[name] = noisy_max(causes, states=[0, 1, 2], leak=sample_row())
    model = BayesianNetworkEstimator.from_tables(nodes, on_impossible="nan")
    configurations, joint = enumerate_joint(
        {
            name: ([*filter(None, table.index.names)], table.to_numpy())
            for name, table in model.cpts_.items()
        }
    )
    evidence = make_random_evidence(configurations, seed)
    mass = match_evidence(configurations, evidence) * joint
    is_possible = mass.any(1)
    with pytest.MonkeyPatch.context() as patch, np.errstate(invalid="ignore"):
        patch.setattr(expansion, "MAX_EXPANDED_CELLS", max_expanded_cells)
        for (name, state), actual in model.predict_proba(evidence).items():
            expected = mass @ (configurations[name] == state) / mass.sum(1)
            assert_allclose(actual, expected, atol=1e-9)
        assert_allclose(np.exp(model.score_samples(evidence)), mass.sum(1))
        scores = model.score_samples(model.predict(evidence[is_possible]))
        assert_allclose(np.exp(scores), mass[is_possible].max(1))


def test_predict_proba_factorizes_noisy_or_if_tables_are_intractable():
    model = make_network(
        260, n_causes=120, n_parents=6, tables="noisy-or", random_state=0
    )
    findings = list(model.states_)[120:]
    posteriors = model.predict_proba(dict.fromkeys(findings, 0), targets="x0")
    # Given only negative findings, the causes are independent.
    weights = model.cpts_["x0"].to_numpy()[0].copy()
    for child in model.dag_.successors("x0"):
        weights *= model.cpts_[child][0].groupby("x0", observed=True).first().to_numpy()
    assert_allclose(posteriors.iloc[0], weights / weights.sum())
