"""Soft evidence and joint queries, against enumeration."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from oracle import (
    compute_likelihood_weights,
    enumerate_joint,
    make_network_from_tables,
    make_random_evidence,
    make_random_likelihoods,
    mask_values,
    match_evidence,
    random_tables,
)
from pandas.testing import assert_frame_equal
from sklearn.exceptions import ConvergenceWarning

from sknbn import (
    AveragedNetworks,
    BayesianNetworkEstimator,
    ImpossibleEvidenceError,
    NetworkImputer,
    NeuralBNUnderstudy,
)
from sknbn._inference import base, mixture
from sknbn.datasets import make_network

SEEDS = st.integers(0, 999)
FAIR, COPY = [[0.5, 0.5]], [[1, 0], [0, 1]]


class SoftEvidenceCase:
    """Random hard and soft evidence, and each row's weight for each configuration."""

    def __init__(self, tables, seed, device, n_rows=8):
        self.configurations, joint = enumerate_joint(tables)
        self.model = make_network_from_tables(
            tables, on_impossible="nan", device=device
        )
        self.evidence = make_random_evidence(self.configurations, seed)[
            :n_rows
        ].reset_index(drop=True)
        self.likelihoods = make_random_likelihoods(
            self.configurations, self.evidence.index, seed
        )
        self.mass = match_evidence(self.configurations, self.evidence) * joint
        self.mass *= compute_likelihood_weights(self.configurations, self.likelihoods)
        self.possible = self.mass.any(1)

    def to_cell_evidence(self):
        """Return the same evidence in one table, for the rows that allow it."""
        cells = self.evidence.astype(object)
        for name in self.likelihoods.columns.unique(0):
            given = self.likelihoods[name].dropna().to_dict("index")
            cells[name] = [
                given.get(i, x) if pd.isna(x) else x for i, x in cells[name].items()
            ]
            self.likelihoods.loc[self.evidence[name].notna(), name] = np.nan
        return cells


def ravel_rows(rows, configurations):
    """Return each complete row's index among the configurations."""
    return np.ravel_multi_index(rows.to_numpy(int).T, configurations.max() + 1)


@pytest.mark.usefixtures("path")
class TestAgainstEnumeration:
    @settings(max_examples=20)
    @given(tables=random_tables(), seed=SEEDS)
    def test_predict_proba_and_score_samples(self, tables, seed, device):
        case = SoftEvidenceCase(tables, seed, device)
        model, given = case.model, {"likelihoods": case.likelihoods}
        with np.errstate(divide="ignore", invalid="ignore"):
            posterior, scores = (
                case.mass / case.mass.sum(1)[:, None],
                np.log(case.mass.sum(1)),
            )
        for (name, state), probability in model.predict_proba(
            case.evidence, **given
        ).items():
            assert_allclose(
                probability, posterior @ (case.configurations[name] == state)
            )
        assert_allclose(model.score_samples(case.evidence, **given), scores, atol=1e-12)

    @settings(max_examples=20)
    @given(tables=random_tables(), seed=SEEDS)
    def test_predict_returns_mpe(self, tables, seed, device):
        case = SoftEvidenceCase(tables, seed, device)
        filled = case.model.predict(case.evidence, likelihoods=case.likelihoods)
        chosen, mass = (
            ravel_rows(filled[case.possible], case.configurations),
            case.mass[case.possible],
        )
        assert_allclose(mass[range(len(mass)), chosen], mass.max(1))
        kept = (filled.isna() == case.evidence.isna())[~case.possible]
        assert kept.drop(columns=case.likelihoods.columns.unique(0)).all(axis=None)

    @settings(max_examples=20)
    @given(tables=random_tables(), seed=SEEDS, n=st.sampled_from([1, 2, 5]))
    def test_most_probable_returns_top_k(self, tables, seed, n, device):
        case, rng = (
            SoftEvidenceCase(tables, seed, device, 1),
            np.random.default_rng(seed),
        )
        row = mask_values(case.to_cell_evidence(), 0.5, seed).iloc[0]
        mass = pd.Series(enumerate_joint(tables)[1])
        for name, cell in row.dropna().items():
            weights = cell if isinstance(cell, dict) else {cell: 1}
            mass = mass * case.configurations[name].map(weights).fillna(0)
        targets = rng.permutation(list(tables))[
            : rng.integers(len(tables)) + 1
        ].tolist()

        actual = case.model.most_probable(row, targets, n)

        if not mass.any():
            assert actual.isna().tolist() == [True]
            return
        expected = (
            mass.groupby([case.configurations[t] for t in targets]).sum() / mass.sum()
        )
        assert actual.index.is_unique
        assert actual.index.names == targets
        assert_allclose(actual, expected[expected > 0].nlargest(n))
        assert_allclose(actual, expected[actual.index])

    @settings(max_examples=10)
    @given(tables=random_tables(), seed=SEEDS)
    def test_sample_matches_each_posterior(self, tables, seed, device):
        case, n = SoftEvidenceCase(tables, seed, device, 4), 400
        rows = case.possible
        drawn = case.model.sample(
            n,
            case.evidence[rows],
            likelihoods=case.likelihoods[rows],
            random_state=seed,
        )
        cells = ravel_rows(drawn, case.configurations).reshape(-1, n)
        for row_cells, mass in zip(cells, case.mass[rows], strict=True):
            frequencies, posterior = (
                np.bincount(row_cells, minlength=len(mass)) / n,
                mass / mass.sum(),
            )
            assert not frequencies[posterior == 0].any()
            assert (
                abs(frequencies - posterior) <= 5 * np.sqrt(posterior / n) + 3 / n
            ).all()


@given(tables=random_tables(), seed=SEEDS)
def test_predict_proba_reads_dict_as_soft_evidence(tables, seed, device):
    case = SoftEvidenceCase(tables, seed, device)
    posteriors = case.model.predict_proba(case.to_cell_evidence())
    expected = case.model.predict_proba(case.evidence, likelihoods=case.likelihoods)
    assert_frame_equal(posteriors, expected)


@given(tables=random_tables(), seed=SEEDS)
def test_query_reads_set_as_disjunction(tables, seed, device):
    (configurations, joint), rng = enumerate_joint(tables), np.random.default_rng(seed)
    sets = {
        n: set(rng.choice(configurations[n].unique(), 2).tolist())
        for n in list(tables)[::2]
    }
    mass = joint * configurations[list(sets)].isin(sets).all(axis=1)
    model = make_network_from_tables(tables, on_impossible="nan", device=device)
    assert_allclose(np.exp(model.score_samples(sets)), mass.sum())
    assert_allclose(model.query(list(tables), sets), mass / mass.sum(), atol=1e-12)
    for name in tables:
        assert_allclose(
            model.query(name, sets),
            mass.groupby(configurations[name]).sum() / mass.sum(),
        )


def test_most_probable_searches_large_state_space():
    biases = np.linspace(0.55, 0.95, 40)
    coins = make_network_from_tables(
        {i: ([], [[1 - p, p]]) for i, p in enumerate(biases)}
    )
    actual = coins.most_probable(n=4)
    odds = (1 - biases) / biases
    assert_allclose(actual, biases.prod() * np.r_[1, odds[:3]])
    assert [np.flatnonzero(np.equal(row, 0)).tolist() for row in actual.index] == [
        [],
        [0],
        [1],
        [2],
    ]


def test_most_probable_defaults_to_unobserved_targets(asia):
    actual = asia.most_probable({"smoke": "yes", "xray": {"yes": 2, "no": 1}})
    assert actual.index.names == [name for name in asia.states_ if name != "smoke"]
    assert asia.most_probable(asia.sample(1, random_state=0)).tolist() == [1]
    with pytest.raises(ValueError, match="n == 0"):
        asia.most_probable(n=0)


def test_predict_breaks_ties_independently_of_batch():
    swap = make_network_from_tables(
        {"a": ([], FAIR), "b": (["a"], COPY[::-1]), "c": ([], FAIR)}
    )
    evidence = pd.DataFrame({"a": [None, 0, None], "c": [None, None, 1]})
    row_by_row = pd.concat(swap.predict(evidence[i : i + 1]) for i in range(3))
    assert_frame_equal(swap.predict(evidence), row_by_row)


CITIES = pd.DataFrame(
    [("Oslo", "NO")] * 40 + [("Lyon", "FR")] * 31 + [("Nice", "FR")] * 29,
    columns=["city", "country"],
)
MODELS = {
    "exact": BayesianNetworkEstimator(),
    "averaged": AveragedNetworks(n_graphs=3),
    "distilled": NeuralBNUnderstudy(
        [("country", "city")], strategy="distill", max_steps=20, random_state=0
    ),
    "plain": NeuralBNUnderstudy(strategy="plain", max_steps=300, random_state=0),
    "blend": NeuralBNUnderstudy(max_steps=100, random_state=0),
}


@pytest.fixture(scope="module", params=MODELS)
def cities(request, device):
    return MODELS[request.param].set_params(device=device).fit(CITIES)


class TestEveryModel:
    def test_predict_returns_joint_mode(self, cities):
        incomplete = pd.DataFrame({"city": [None, None], "country": [None, "FR"]})
        expected = [["Oslo", "NO"], ["Lyon", "FR"]]
        assert cities.predict(incomplete).to_numpy().tolist() == expected
        filled = NetworkImputer(cities).fit(CITIES).transform(incomplete)
        assert filled.to_numpy().tolist() == expected

    @pytest.mark.parametrize("max_enumerated", [0, 1000])
    def test_most_probable_returns_top_k(self, cities, max_enumerated, monkeypatch):
        monkeypatch.setattr(base, "MAX_ENUMERATED", max_enumerated)
        actual = cities.most_probable(n=3)
        assert actual.index.tolist() == [("Oslo", "NO"), ("Lyon", "FR"), ("Nice", "FR")]
        assert_allclose(actual, [0.4, 0.31, 0.29], atol=0.04)
        assert cities.most_probable(targets="country").index.tolist() == ["FR"]

    def test_query_with_soft_evidence_follows_bayes_rule(self, cities):
        prior = cities.query("city")
        given = np.array([cities.query("country", {"city": c}) for c in prior.index])
        for cell, weights in (
            (["Oslo", "Nice"], [0, 1, 1]),
            ({"Lyon": 6, "Oslo": 2}, [3, 0, 1]),
        ):
            posterior = prior * weights / (prior @ weights)
            assert_allclose(cities.query("city", {"city": cell}), posterior, atol=1e-5)
            assert_allclose(
                cities.query("country", {"city": cell}), posterior @ given, atol=1e-5
            )
        assert np.exp(
            cities.score_samples({"city": {"Lyon", "Nice"}})
        ) == pytest.approx(1 - prior["Oslo"], abs=1e-5)
        assert cities.predict({"city": {"Lyon", "Nice"}}).iloc[0].tolist() == [
            "Lyon",
            "FR",
        ]

    def test_sample_groups_draws_by_row(self, cities):
        evidence = pd.DataFrame(
            {"city": [None, {"Oslo", "Nice"}], "country": ["FR", None]}, ["p", "q"]
        )
        drawn = cities.sample(2000, evidence, random_state=0)
        assert drawn.index.tolist() == ["p"] * 2000 + ["q"] * 2000
        frequencies = pd.get_dummies(drawn).groupby(level=0).mean()
        assert_allclose(frequencies, cities.predict_proba(evidence), atol=0.05)
        assert cities.sample(3, evidence[:0]).shape == cities.sample(0, evidence).shape

    def test_queries_reject_contradictory_soft_evidence(self, cities):
        likelihoods = pd.DataFrame({("city", "Lyon"): [1], ("city", "Nice"): [1]})
        for call in cities.predict_proba, cities.predict:
            with pytest.raises(ImpossibleEvidenceError):
                call({"city": "Oslo"}, likelihoods=likelihoods)
        with pytest.raises(ImpossibleEvidenceError):
            cities.sample(1, {"city": "Oslo"}, likelihoods=likelihoods)
        assert (
            cities.score_samples({"city": "Oslo"}, likelihoods=likelihoods) == -np.inf
        )


def fit_averaged_networks(seed):
    X = make_network(5, n_states=(2, 3), random_state=seed).sample(12, random_state=0)
    dags = [make_network(5, random_state=i).dag_ for i in range(4)]
    return AveragedNetworks(dags, prior="k2").fit(X), mask_values(X, 0.8, seed)


@settings(max_examples=15)
@given(SEEDS)
def test_averaged_predict_returns_mpe(seed):
    model, evidence = fit_averaged_networks(seed)
    joint = model.query(list(evidence))
    configurations = joint.index.to_frame(index=False)
    mass = match_evidence(configurations, evidence) * joint.to_numpy()
    assert_allclose(np.exp(model.score_samples(model.predict(evidence))), mass.max(1))


def test_averaged_predict_warns_on_truncated_search(monkeypatch):
    monkeypatch.setattr(mixture, "MAX_SUBPROBLEMS", 0)
    model, evidence = fit_averaged_networks(0)
    with pytest.warns(ConvergenceWarning, match="rows with index"):
        assert model.predict(evidence).notna().all(axis=None)


class TestImpossibleEvidence:
    TABLES = {"a": ([], [[0.3, 0.7]]), "b": (["a"], COPY), "c": (["b"], COPY)}  # noqa: RUF012

    def test_predict_and_most_probable_follow_on_impossible(self):
        model, evidence = make_network_from_tables(self.TABLES), {"a": 0, "b": 1}
        for call in model.most_probable, model.predict:
            for row in evidence, evidence | {"c": 0}:
                with pytest.raises(ImpossibleEvidenceError):
                    call(row)
        model.set_params(on_impossible="nan")
        assert model.most_probable(evidence).isna().all()
        model.set_params(on_impossible="marginal")
        assert model.predict(evidence).iloc[0].tolist() == [0, 1, 1]
        actual = model.most_probable(evidence, ["a", "c"], 3)
        assert actual.to_dict() == pytest.approx({(0, 1): 0.7, (0, 0): 0.3})

    def test_marginal_fallback_keeps_intervention(self):
        model = make_network_from_tables(self.TABLES, on_impossible="marginal")
        posteriors = model.predict_proba({"b": 0}, do={"b": 1}).iloc[0]
        assert posteriors.tolist() == [0.3, 0.7, 0, 1, 0, 1]
        assert model.query("b", {"b": 0}, do={"b": 1}).tolist() == [0, 1]
        assert model.query(["b", "c"], {"b": 0}, do={"b": 1}).tolist() == [0, 0, 0, 1]
