"""A fitted network as the prior."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from numpy.testing import assert_allclose
from oracle import (
    enumerate_joint,
    load_benchmark_network,
    make_network_from_tables,
    mask_values,
    random_tables,
)
from pandas.testing import assert_frame_equal
from sklearn.base import clone
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import GridSearchCV

import sknbn
from sknbn import BayesianNetworkEstimator, NetworkClassifier, NetworkImputer
from sknbn._inference.policy import InferencePolicy
from sknbn.datasets import make_network
from sknbn.structure import ScoreSearch
from sknbn.tables import from_function

from_tables = BayesianNetworkEstimator.from_tables


def make_binary_row(p):
    return {"yes": p, "no": 1 - p}


def fit_with_prior(prior_network, X, n_rows=10, **params):
    model = BayesianNetworkEstimator(
        prior=prior_network, equivalent_sample_size=n_rows, **params
    )
    return model.fit(X)


def to_pseudocounts(prior_network, n_rows):
    return {name: n_rows * table for name, table in prior_network.cpts_.items()}


def assert_same_tables(model, other):
    for name, table in other.cpts_.items():
        assert_frame_equal(model.cpts_[name], table)


SHIFTS = from_tables(
    {
        "shift": {"day": 0.9, "night": 0.1},
        "fault": {
            "shift": {"day": make_binary_row(0.05), "night": make_binary_row(0.1)}
        },
    }
)
STAGES = from_tables(
    {
        "stage": {"none": 0.7, "I": 0.2, "II": 0.1},
        "pain": {
            "stage": {
                "none": make_binary_row(0.1),
                "I": make_binary_row(0.5),
                "II": make_binary_row(0.9),
            }
        },
    }
)
EARLY_STAGE_ROWS = pd.DataFrame({"pain": ["no", "yes"], "stage": ["none", "I"]})


@settings(max_examples=25)
@given(random_tables(zeros=False))
def test_fit_weights_prior_as_its_expected_counts(tables):
    prior_network, (assignments, joint) = (
        make_network_from_tables(tables),
        enumerate_joint(tables),
    )
    X = assignments.sample(8, replace=True, random_state=0)
    expected = BayesianNetworkEstimator(prior_network.dag_, prior="mle").fit(
        pd.concat([assignments, X]), sample_weight=[*(30 * joint), *[1] * len(X)]
    )
    updated = fit_with_prior(prior_network, X[X.columns[::-1]], 30)
    assert_same_tables(updated, expected)
    assert updated.feature_names_in_.tolist() == list(tables)[::-1]


def test_partial_fit_adds_row_to_prior_counts(tmp_path):
    SHIFTS.write(path := tmp_path / "shifts.net")
    prior_network = BayesianNetworkEstimator.read(path)
    row = pd.DataFrame([{"shift": "night", "fault": "yes"}])
    with pytest.raises(ValueError, match="prior=network, equivalent_sample_size="):
        prior_network.partial_fit(row)
    model = BayesianNetworkEstimator(prior=prior_network, equivalent_sample_size=200)
    assert model.partial_fit(row).cpts_["fault"].loc["night", "yes"] == pytest.approx(
        3 / 21
    )


@pytest.mark.parametrize("as_dict", [False, True])
def test_prior_identifies_latent_states(as_dict):
    faults, tables = list("abcd"), {}
    for fault in faults:
        tables[fault] = make_binary_row(0.3)
        for i in "123":
            tables[fault + i] = {
                fault: {"yes": make_binary_row(0.8), "no": make_binary_row(0.1)}
            }
    truth = from_tables(tables)
    alarms = {name: "yes" for name in tables if name not in faults}
    for seed in range(5):
        X = truth.sample(2000, random_state=seed).drop(columns=faults)
        if as_dict:
            model = BayesianNetworkEstimator(
                truth.dag_, prior=to_pseudocounts(truth, 5)
            )
            X[faults] = np.nan
        else:
            model = BayesianNetworkEstimator(prior=truth)
        posteriors = model.set_params(random_state=seed).fit(X).predict_proba(alarms)
        assert_allclose(
            posteriors[faults].xs("yes", axis=1, level=1), 0.995, atol=0.005
        )


def test_em_breaks_symmetry_of_uninformative_prior():
    sensors = {name: {"h": {...: make_binary_row(0.5)}} for name in "abc"}
    X = pd.DataFrame(dict.fromkeys("abc", ["yes", "no"] * 50))
    model = fit_with_prior(
        from_tables({"h": make_binary_row(0.5)} | sensors), X, 1, random_state=0
    )
    assert model.query("a", {"b": "yes"})["yes"] > 0.95


def test_fit_keeps_unobserved_prior_states():
    model = fit_with_prior(STAGES, EARLY_STAGE_ROWS)
    assert model.states_["stage"] == ["none", "I", "II"]
    assert model.cpts_["pain"].loc["II", "yes"] == pytest.approx(0.9)
    assert model.query("stage")["II"] == pytest.approx(1 / 12)
    model = BayesianNetworkEstimator(
        STAGES.dag_, prior=to_pseudocounts(STAGES, 10)
    ).fit(EARLY_STAGE_ROWS)
    assert model.states_["stage"] == ["I", "II", "none"]
    assert model.cpts_["pain"].loc["II", "yes"] == pytest.approx(0.9)


def test_fit_adds_only_declared_states():
    X = EARLY_STAGE_ROWS.assign(stage=["none", "III"])
    with pytest.raises(ValueError, match=r"labels 'III'.*declare it categorical"):
        fit_with_prior(STAGES, X)
    with pytest.raises(ValueError, match="labels 0, 1"):
        fit_with_prior(STAGES, EARLY_STAGE_ROWS.assign(pain=pd.Categorical([0, 1])))
    states = ["none", "I", "II", "III", "IV"]
    model = fit_with_prior(STAGES, X.assign(stage=pd.Categorical(X["stage"], states)))
    assert model.states_["stage"] == states
    assert_allclose(model.query("stage"), np.array([8, 2, 1, 2, 1]) / 14)
    assert model.cpts_["pain"].loc["II", "yes"] == pytest.approx(0.9)


def test_fit_matches_text_labels_to_numbers(tmp_path):
    prior_network = make_network(4, random_state=0)
    prior_network.write(path := tmp_path / "network.bif")
    X, names = (
        mask_values(prior_network.sample(50, random_state=0), 0.2),
        list(prior_network.states_),
    )
    for table in X, X.astype(float):
        model = fit_with_prior(BayesianNetworkEstimator.read(path), table)
        assert_allclose(
            model.query(names), fit_with_prior(prior_network, X).query(names)
        )


def test_fit_keeps_prior_zeros_unless_observed():
    identity_cpt = from_function(lambda a: a, {"a": ["yes", "no"]})
    tables = {
        "a": make_binary_row(0.5),
        "b": identity_cpt,
        "c": identity_cpt.rename_axis("b"),
        "never": make_binary_row(0),
    }
    prior_network = from_tables(
        tables
        | {"d": {"never": {"yes": make_binary_row(0.7), "no": make_binary_row(0.2)}}}
    )
    consistent_rows = pd.DataFrame({"a": ["yes", "no"], "c": ["yes", "no"], "d": "no"})
    tables = fit_with_prior(prior_network, consistent_rows).cpts_
    assert tables["b"].loc["yes", "no"] == tables["never"].loc[0, "yes"] == 0
    assert tables["d"].loc["yes", "yes"] == pytest.approx(0.7)
    contradicting_rows = consistent_rows.assign(c="no")
    assert np.isfinite(
        fit_with_prior(prior_network, contradicting_rows).score_samples(
            contradicting_rows
        )
    ).all()


def test_partial_fit_of_two_batches_equals_fit(asia):
    X = asia.sample(60, random_state=0).astype(str)
    model = BayesianNetworkEstimator(prior=asia, equivalent_sample_size=10)
    assert_same_tables(
        model.partial_fit(X[:1]).partial_fit(X[1:]), fit_with_prior(asia, X)
    )
    with pytest.raises(ValueError, match="Did you mean 'yes'"):
        model.partial_fit(X.assign(smoke="yse"))


def test_fit_uses_prior_bin_edges(tmp_path):
    rng = np.random.default_rng(0)
    ill = rng.random(400) < 0.5
    X = pd.DataFrame({"ill": ill, "heat": rng.normal(37 + 2 * ill)})
    prior_network = BayesianNetworkEstimator([("ill", "heat")]).fit(X[:300])
    model = fit_with_prior(prior_network, X[300:])
    assert model.states_ == prior_network.states_
    assert_same_tables(
        fit_with_prior(prior_network, X[300:310]).partial_fit(X[310:]), model
    )
    model.save(path := tmp_path / "heat.sknbn")
    assert 38 < sknbn.load(path).predict({"ill": True})["heat"].item() < 40
    from_cpts = fit_with_prior(from_tables(prior_network.cpts_), X[300:])
    assert_allclose(
        from_cpts.query("ill", {"heat": 38.5}), model.query("ill", {"heat": 38.5})
    )


def test_fit_accepts_dask_frame(asia):
    dd = pytest.importorskip("dask.dataframe")
    X = asia.sample(60, random_state=0).drop(columns="lung").astype(str)
    dask_frame = dd.from_pandas(X, npartitions=3)
    for table in dask_frame, dask_frame.astype("category"):
        assert_same_tables(fit_with_prior(asia, table), fit_with_prior(asia, X))


def test_fit_accepts_new_columns_and_rejects_other_parents():
    X = EARLY_STAGE_ROWS.assign(age=["old", "old"])
    assert fit_with_prior(STAGES, X).dag_.degree["age"] == 0
    dag = [("stage", "pain"), ("stage", "age")]
    assert set(
        fit_with_prior(STAGES, X.drop(columns="pain"), dag=dag).dag_.edges
    ) == set(dag)
    for table, dag, message in [
        (
            EARLY_STAGE_ROWS.rename(columns={"pain": "Pain"}),
            None,
            "Did you mean 'pain'",
        ),
        (EARLY_STAGE_ROWS, [("pain", "stage")], r"parents \[\] in the prior"),
        (EARLY_STAGE_ROWS, ScoreSearch(), "fixes the graph"),
    ]:
        with pytest.raises(ValueError, match=message):
            fit_with_prior(STAGES, table, dag=dag)


def test_do_rejects_prior_with_learned_graph():
    assert (
        fit_with_prior(STAGES, EARLY_STAGE_ROWS).query("pain", do={"stage": "II"})[
            "yes"
        ]
        > 0.8
    )
    learned = BayesianNetworkEstimator().fit(EARLY_STAGE_ROWS)
    with pytest.raises(ValueError, match="causal graph"):
        fit_with_prior(learned, EARLY_STAGE_ROWS).query("pain", do={"stage": "I"})


def test_clone_and_save_keep_prior_fitted(asia, tmp_path):
    X, model = asia.sample(60, random_state=0), BayesianNetworkEstimator(prior=asia)
    expected = clone(model).fit(X)
    search = GridSearchCV(model, {"equivalent_sample_size": [0.1, 1000]}, cv=2).fit(X)
    assert search.best_params_ == {"equivalent_sample_size": 1000}
    classifier = NetworkClassifier(model).fit(X.drop(columns="lung"), X["lung"])
    assert_same_tables(classifier.estimator_, expected)
    incomplete = mask_values(X.drop(columns="tub"), 0.2)
    assert NetworkImputer(model).fit_transform(incomplete).notna().all(axis=None)

    clone(model).fit(incomplete).save(path := tmp_path / "refined.sknbn")
    assert_same_tables(clone(sknbn.load(path)).fit(X), expected)
    assert_same_tables(
        clone(model).set_params(prior=FrozenEstimator(asia)).fit(X), expected
    )
    with pytest.raises(ValueError, match="FrozenEstimator"):
        BayesianNetworkEstimator(prior=clone(asia)).fit(X)


def test_fit_learns_context_with_prior_network(tmp_path):
    X = STAGES.sample(200, random_state=0).drop(columns="stage")
    X["note"] = np.where(X["pain"] == "yes", "it hurts badly", "feels fine")
    X["note"] += [f" day{i % 30}" for i in range(len(X))]
    model = fit_with_prior(
        STAGES, X, 1000, context={"note": TfidfVectorizer()}, random_state=0
    )
    model.save(path := tmp_path / "notes.sknbn")
    posterior = sknbn.load(path).query("stage", {"note": "it hurts"})
    assert_allclose(posterior, STAGES.query("stage", {"pain": "yes"}), atol=0.1)


def test_intractable_prior_is_weighted_by_sampling(asia):
    X = asia.sample(20, random_state=0)
    with pytest.warns(UserWarning, match="estimated from 65,536 draws"):
        model = fit_with_prior(asia, X, 100, time_limit=1e-12)
    assert_allclose(
        model.cpts_["bronc"], fit_with_prior(asia, X, 100).cpts_["bronc"], atol=1e-3
    )


def test_posterior_beats_prior_and_data_alone():
    truth, rng = load_benchmark_network("alarm"), np.random.default_rng(0)
    tables = {v: t * rng.lognormal(0, 0.7, t.shape) for v, t in truth.cpts_.items()}
    prior_network = from_tables(
        {v: t.div(t.sum(axis=1), axis=0) for v, t in tables.items()}
    )
    X, test = truth.sample(200, random_state=0), truth.sample(5000, random_state=1)
    without_prior = BayesianNetworkEstimator(truth.dag_).fit(X)
    scores = [
        m.score_samples(test).mean()
        for m in (fit_with_prior(prior_network, X, 100), prior_network, without_prior)
    ]
    assert scores[0] > max(scores[1:])


@pytest.mark.parametrize("strength", [3, 30])
def test_auto_sample_size_recovers_dirichlet_concentration(strength):
    """Each true CPT row is a Dirichlet sample whose mean is the prior's row."""
    prior_network, rng = (
        make_network(30, n_states=3, concentration=3, random_state=0),
        np.random.default_rng(0),
    )
    truth = BayesianNetworkEstimator.from_tables(
        {
            name: table.apply(lambda p: p * 0 + rng.dirichlet(strength * p), axis=1)
            for name, table in prior_network.cpts_.items()
        }
    )
    X, test = (truth.sample(n, random_state=n) for n in (300, 5000))
    model = BayesianNetworkEstimator(prior=prior_network).fit(X)
    assert model.expert_weight_ == pytest.approx(strength, rel=0.35)
    without_prior = BayesianNetworkEstimator(prior_network.dag_).fit(X)
    updated, *others = (
        m.score_samples(test).mean() for m in (model, prior_network, without_prior)
    )
    assert updated > max(others)
    incremental = (
        BayesianNetworkEstimator(prior=prior_network)
        .partial_fit(X[:9])
        .partial_fit(X[9:])
    )
    assert_allclose(incremental.score_samples(test[:9]), model.score_samples(test[:9]))


@pytest.mark.parametrize("kind", ["network", "dict"])
def test_stochastic_em_keeps_latent_states_and_zeros_of_prior(kind, monkeypatch):
    monkeypatch.setattr(InferencePolicy, "select_em", lambda *_: "stochastic")
    tables = {"h": make_binary_row(0.2)}
    for name, p_given_no in zip("abc", [0, 0.1, 0.2], strict=True):
        rows = {"yes": make_binary_row(0.8), "no": make_binary_row(p_given_no)}
        tables[name] = from_function(lambda h, rows=rows: rows[h], {"h": ["yes", "no"]})
    truth = from_tables(tables)
    X = truth.sample(3000, random_state=0).assign(
        h=pd.Categorical([None] * 3000, ["yes", "no"])
    )
    prior = truth if kind == "network" else to_pseudocounts(truth, 10)
    for seed in range(3):
        model = BayesianNetworkEstimator(
            truth.dag_, prior=prior, inference="approximate", random_state=seed
        )
        model.fit(X)
        assert model.cpts_["a"].loc["no", "yes"] == 0
        for name, table in truth.cpts_.items():
            assert_frame_equal(model.cpts_[name], table, atol=0.06)


def test_stochastic_em_overrides_prior_zero_that_rows_contradict(monkeypatch):
    monkeypatch.setattr(InferencePolicy, "select_em", lambda *_: "stochastic")
    never = from_function(lambda a: make_binary_row(0), {"a": ["yes", "no"]})
    prior = from_tables({"a": make_binary_row(0.5), "b": never})
    X = pd.DataFrame({"a": ["yes", "no", None, None], "b": ["no", "no", "yes", "yes"]})
    model = fit_with_prior(prior, X, inference="approximate", random_state=0)
    assert model.query("b")["yes"] == pytest.approx(2 / 14, abs=0.02)
