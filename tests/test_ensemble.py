"""The default understudy: a stacked ensemble of a Bayesian network and a module."""

import itertools
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from oracle import make_network_from_tables, mask_values
from scipy.special import softmax
from sklearn.frozen import FrozenEstimator
from sklearn.metrics import log_loss
from skorch.callbacks import EarlyStopping

from sknbn import (
    BayesianNetworkEstimator,
    ImpossibleEvidenceError,
    NetworkClassifier,
    NeuralBNUnderstudy,
    load,
)
from sknbn._ensemble import folds
from sknbn._ensemble.module import FoldEnsemble
from sknbn._ensemble.regression import (
    LogitData,
    fit_ensemble_weights,
    fit_regression_weights,
)
from sknbn._ensemble.trees import BoostedTrees
from sknbn._ensemble.weights import NETWORK_ONLY_WEIGHTS
from sknbn._model.records import Records
from sknbn.metrics import sample_mae, total_mae

REMOVED_EDGE = "smoke", "bronc"
IS_EXACT_FAST = "sknbn._ensemble.marginals.is_exact_fast"


def make_ensemble(dag=None, **params):
    return NeuralBNUnderstudy(dag, **{"max_steps": 150, "random_state": 0} | params)


def make_mixed_data(n_rows, seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=n_rows)
    return pd.DataFrame(
        {
            "x": x,
            "y": 1000 + 50 * (x + 0.02 * rng.normal(size=n_rows)),
            "coin": rng.choice(["heads", "tails"], n_rows),
        }
    )


def make_rule_data(n_rows, seed):
    """The class follows a rule over three thresholds and a label."""
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(rng.lognormal(size=(n_rows, 4)), columns=[*"abcd"])
    X["ward"] = rng.choice([*"nsew"], n_rows)
    return X.assign(ill=X.eval("(a < 0.9 & b > 0.45 & ward != 'n') | c > 4"))


@pytest.fixture(scope="module")
def targeted_model(device):
    return make_ensemble(target="ill", device=device).fit(make_rule_data(1000, 0))


@pytest.fixture(scope="module")
def X(asia):
    return asia.sample(5000, random_state=0)


@pytest.fixture(scope="module")
def misspecified_teacher(asia, X):
    return FrozenEstimator(
        BayesianNetworkEstimator(asia.dag_.edges - {REMOVED_EDGE}).fit(X)
    )


@pytest.fixture(scope="module")
def corrected_model(misspecified_teacher, X, device):
    return make_ensemble(teacher=misspecified_teacher, device=device).fit(X)


@pytest.fixture(scope="module")
def continuous_model(device):
    return make_ensemble(max_steps=400, device=device).fit(make_mixed_data(500, 0))


@pytest.mark.parametrize("n_rows", [100, 5000])
def test_fit_with_true_graph_keeps_teacher_predictions(asia, X, n_rows, device):
    model = make_ensemble(asia.dag_, device=device).fit(X[:n_rows])
    network, rows = (
        BayesianNetworkEstimator(asia.dag_).fit(X[:n_rows]),
        mask_values(X[:50], 0.5),
    )
    assert model.strategy_ == "blend"
    assert (model.trust_ == [1, 0, 0]).all(axis=None)
    assert model.teacher_gap_ == model.worst_gap_ == 0
    for refine in True, False:
        actual = model.set_params(refine=refine).predict_proba(rows)
        assert_allclose(actual, network.predict_proba(rows), atol=1e-5)


def test_fit_adds_missing_edge_to_teacher(asia):
    X, dag = asia.sample(10_000, random_state=0), asia.dag_.edges - {REMOVED_EDGE}
    model, baseline = make_ensemble(dag).fit(X), BayesianNetworkEstimator(dag).fit(X)
    assert model.dag_.edges == dag
    assert not hasattr(model, "search_")
    assert [set(edge) for edge in model.teacher_.dag_.edges - dag] == [
        set(REMOVED_EDGE)
    ]
    assert total_mae(model, asia) < 0.7 * total_mae(baseline, asia)


def test_fit_adds_no_edges_to_teacher_with_large_noisy_max():
    causes = [f"x{i}" for i in range(26)]
    X = pd.DataFrame(np.random.default_rng(0).random((300, 26)) < 0.05, columns=causes)
    X["x0"] = X["x1"] = X.index % 3 == 0  # the graph lacks this dependence
    X["y"] = X.any(axis=1)
    dag = {(cause, "y") for cause in causes}
    teacher = BayesianNetworkEstimator(distributions={"y": "noisy_max"}, tol=1e-2)
    model = make_ensemble(dag, teacher=teacher).fit(X)
    assert model.ensemble_weights_.uses_ensemble
    assert model.teacher_.dag_.edges == dag


def test_fit_uses_stochastic_em_on_folds_after_adding_edges(asia, X, monkeypatch):
    calls, fit_encoded = [], BayesianNetworkEstimator.fit_encoded

    def record_call(*args, **options):
        calls.append(
            (options["dag_is_given"], options.get("em_method") == "stochastic")
        )
        return fit_encoded(*args, **options)

    monkeypatch.setattr(BayesianNetworkEstimator, "fit_encoded", record_call)
    make_ensemble(asia.dag_.edges - {("lung", "xray")}).fit(X)
    # Only the teacher itself gets exact EM after a search.
    assert calls.count((False, False)) == 1
    assert (False, True) in calls
    assert (True, True) not in calls


def test_fit_regression_weights_ignores_values_known_only_by_bin():
    x = np.random.default_rng(0).normal(size=(2, 400))
    y, weights = np.where(np.arange(400) % 2, np.nan, x[0]), np.ones(400)
    assert_allclose(fit_regression_weights(x, y, weights), [1, 0], atol=0.1)
    assert_array_equal(fit_regression_weights(x, y * np.nan, weights), [0, 0])


def test_fit_corrects_frozen_misspecified_teacher(corrected_model, asia):
    assert sample_mae(corrected_model, asia) < 0.6 * sample_mae(
        corrected_model.teacher_, asia
    )
    assert corrected_model.worst_gap_ > 0.1 > corrected_model.teacher_gap_ > 0.005


def test_stacking_downweights_overfitted_teacher():
    # This teacher nearly memorizes the last column, which is noise.
    X = pd.DataFrame(np.random.default_rng(0).integers(3, size=(700, 6)))
    teacher = BayesianNetworkEstimator(prior="bdeu")
    model = make_ensemble([(v, 5) for v in range(5)], teacher=teacher).fit(X[:300])
    assert model.trust_["network"][5] < 0.4
    assert model.score(X[300:]) > -np.log(3) - 0.015 > model.teacher_.score(X[300:])


def test_fit_beats_marginals_on_small_wide_data():
    # 103 training rows, and 19 columns with weak common causes.
    rng = np.random.default_rng(0)
    logits = rng.normal(size=(19, 4, 2)) @ rng.normal(size=(2, 600)) * 0.5
    X = pd.DataFrame((logits + rng.gumbel(size=logits.shape)).argmax(1).T)
    X = X.astype("category")
    model = NeuralBNUnderstudy(random_state=0).fit(X[:103])
    frequencies = BayesianNetworkEstimator([]).fit(X[:103]).score(X[103:])
    assert model.score(X[103:]) > max(frequencies, model.teacher_.score(X[103:])) + 0.01


def test_fit_preserves_rare_dependence_without_graph():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.random((100_000, 6)) < 0.3).add_prefix("noise")
    X["finding"], X["fault"] = np.arange(len(X)) < 104, rng.random(len(X)) < 0.01
    X.loc[:103, "fault"] = np.arange(104) < 87
    actual = make_ensemble().fit(X).query("fault", {"finding": True})[True]
    assert actual == pytest.approx(0.84, abs=0.03)


def test_predict_uses_unbinned_values(continuous_model):
    rows = make_mixed_data(200, 1).query("abs(x) < 2")

    def compute_error(model):
        return (model.predict(rows[["x"]])["y"] - rows["y"]).std()

    assert compute_error(continuous_model) < min(
        4, 0.8 * compute_error(continuous_model.teacher_)
    )
    interval = continuous_model.states_["x"][len(continuous_model.states_["x"]) // 2]
    inside = pd.DataFrame({"x": [interval.left + 1e-6, interval.right]})
    assert continuous_model.predict(inside)["y"].diff()[1] > 25 * interval.length
    assert_array_equal(*continuous_model.teacher_.predict(inside)["y"])


def test_predict_stays_within_data_range_and_observed_bins(continuous_model):
    observed, lowest = make_mixed_data(500, 0)["y"], continuous_model.states_["y"][0]
    extreme = continuous_model.predict(pd.DataFrame({"x": [-1e30, 1e30]}))["y"]
    assert observed.min() <= extreme[0] < 950 < 1050 < extreme[1] <= observed.max()
    constrained = continuous_model.predict(
        {"x": 1.0, "y": set(continuous_model.states_["y"][:2])}
    )
    assert constrained["y"].item() <= continuous_model.states_["y"][1].right
    assert continuous_model.predict({"x": 1.0, "y": lowest})["y"].item() in lowest


@pytest.mark.parametrize("is_exact", [True, False])
def test_score_samples_is_normalized_and_matches_sample(
    corrected_model, is_exact, monkeypatch
):
    monkeypatch.setattr(IS_EXACT_FAST, lambda _: is_exact)
    rows = pd.DataFrame(
        itertools.product(*corrected_model.states_.values()),
        columns=list(corrected_model.states_),
    )
    joint = pd.Series(np.exp(corrected_model.score_samples(rows)))
    assert joint.sum() == pytest.approx(1)
    expected = joint.groupby([rows[name] for name in REMOVED_EDGE]).sum()
    sampled = (
        corrected_model.sample(5000)
        .astype(str)
        .value_counts(list(REMOVED_EDGE), normalize=True)
    )
    assert_allclose(sampled[expected.index], expected, atol=0.02)
    assert_array_equal(corrected_model.predict({}).iloc[0], rows.loc[joint.idxmax()])


def test_query_with_soft_evidence_follows_bayes_rule(corrected_model):
    joint = corrected_model.query(["smoke", "bronc"]).unstack()
    expected = pd.Series({"yes": 0.9, "no": 0.1}) @ joint
    actual = corrected_model.query("bronc", {"smoke": {"yes": 0.9, "no": 0.1}})
    assert_allclose(actual, (expected / expected.sum())[actual.index], atol=1e-5)


@pytest.mark.parametrize(
    "name", ["corrected_model", "continuous_model", "targeted_model"]
)
def test_predictions_survive_saving_and_are_independent_of_batch(
    name, request, X, tmp_path
):
    model = request.getfixturevalue(name)
    tables = {
        "continuous_model": make_mixed_data(70, 1),
        "targeted_model": make_rule_data(70, 1),
    }
    rows = mask_values(tables.get(name, X[:70]), 0.4)
    model.save(tmp_path / "model")
    loaded = load(tmp_path / "model")
    assert_array_equal(loaded.predict_proba(rows), model.predict_proba(rows))
    assert loaded.predict(rows).equals(model.predict(rows))
    assert loaded.teacher_gap_ == model.teacher_gap_
    single = pd.concat([model.predict_proba(rows[i : i + 1]) for i in range(5)])
    assert_allclose(single, model.predict_proba(rows)[:5], atol=1e-6)


def test_target_trees_learn_threshold_rule(targeted_model):
    rows = make_rule_data(2000, 1)
    truth = rows.pop("ill")

    def compute_loss(model, evidence):
        return log_loss(truth, model.predict_proba(evidence, targets="ill"))

    assert compute_loss(targeted_model, rows) < 0.6 * compute_loss(
        targeted_model.teacher_, rows
    )
    assert targeted_model.trust_["trees"].to_dict() == dict.fromkeys(rows, 0) | {
        "ill": pytest.approx(0.5, abs=0.4)
    }
    for evidence in mask_values(rows, 0.5), rows.drop(columns="a"), rows[["d"]]:
        assert compute_loss(targeted_model, evidence) < 1.05 * compute_loss(
            targeted_model.teacher_, evidence
        )


def test_predict_proba_is_independent_of_other_targets(targeted_model):
    rows, names = mask_values(make_rule_data(50, 1), 0.4), ["ill", "c", "ward"]
    all_targets = targeted_model.predict_proba(rows)
    for targets in names, *([name] for name in names):
        actual = targeted_model.predict_proba(rows, targets=targets)
        assert_allclose(actual, all_targets[actual.columns], atol=1e-6)


def test_classifier_sets_target_on_its_clone():
    X, network = make_rule_data(60, 0), make_ensemble([], max_steps=1)
    classifier = NetworkClassifier(network).fit(X.drop(columns="ill"), X["ill"])
    assert (classifier.estimator_.target, network.target) == ("ill", None)


def test_target_with_true_graph_adds_no_trees(asia, X):
    model = make_ensemble(asia.dag_, target="lung").fit(X)
    assert model.worst_gap_ == 0
    assert "trees" not in model.trust_


@pytest.mark.parametrize("target", ["a", "ward", "constant", "absent"])
def test_fit_accepts_any_variable_as_target(target):
    X = mask_values(make_rule_data(40, 0), 0.2).assign(
        constant="c", absent=pd.Categorical([None] * 40, ["no", "yes"])
    )
    model = make_ensemble([], target=target, max_steps=2).fit(X)
    assert_allclose(model.predict_proba(X.drop(columns=target))[target].sum(axis=1), 1)
    with pytest.raises(ValueError, match="Did you mean 'ward'"):
        make_ensemble([], target="wart").fit(X)


def test_trees_route_missing_value_fractionally():
    splits, leaves = np.float32([[[[0, 9, 0.25]]]]), np.float32([[[[4, 0], [0, 8]]]])
    trees = BoostedTrees(0, np.array([[[1]]]), splits, leaves, np.array([0.0, 1]))
    logits = trees.predict_logits(torch.tensor([[0, 0, 0], [1, -1, torch.nan]]))
    assert logits.tolist() == [[[4, 0, 1], [0, 8, 6]]]


@pytest.mark.parametrize(
    "changes",
    [
        {"target": 6},
        {"variables": np.full((1, 5, 5), -1)},
        {"leaves": np.zeros(3)},
        {"importances": np.full(6, np.nan)},
    ],
)
def test_check_shapes_rejects_damaged_trees(targeted_model, changes):
    with pytest.raises(ValueError, match="The trees'"):
        replace(targeted_model.ensemble_weights_.target.trees, **changes).check_shapes(
            targeted_model.schema_.sizes
        )


def test_frozen_teacher_keeps_cpts_states_and_zeros(device):
    tables = {
        "a": ((), [[0.5, 0.5, 0]]),
        "b": (("a",), [[1, 0], [0, 1], [0.5, 0.5]]),
        "c": ((), [[0.5, 0.5]]),
    }
    teacher = make_network_from_tables(tables)
    X = teacher.sample(500, random_state=0).astype(object)
    X["c"] = X["b"].map(
        dict(zip(teacher.states_["b"], teacher.states_["c"], strict=True))
    )
    model = make_ensemble(teacher=FrozenEstimator(teacher), device=device).fit(
        X[["c", "a", "b"]]
    )
    a, b, c = teacher.states_.values()
    assert model.states_ == teacher.states_
    assert model.query("c", {"a": a[1]})[c[1]] > 0.95
    assert model.query("b", {"a": a[1]})[b[0]] == 0
    assert model.score_samples({"a": a[0], "b": b[1]}) == -np.inf
    with pytest.raises(ImpossibleEvidenceError):
        model.query("c", {"a": a[0], "b": b[1]})


def test_belief_propagation_approximates_exact_teacher(
    corrected_model, misspecified_teacher, X, monkeypatch
):
    rows, complete_rows = mask_values(X[:200], 0.3), X[:200].drop(columns="lung")
    exact = [
        corrected_model.predict_proba(evidence, targets="lung")
        for evidence in (rows, complete_rows)
    ]
    monkeypatch.setattr(IS_EXACT_FAST, lambda _: False)
    assert not corrected_model.inference_.student.teacher.is_exact
    assert_allclose(
        corrected_model.predict_proba(rows, targets="lung"), exact[0], atol=0.01
    )
    assert_allclose(
        corrected_model.predict_proba(complete_rows, targets="lung"),
        exact[1],
        atol=1e-6,
    )
    model = make_ensemble(
        teacher=misspecified_teacher, device=corrected_model.device
    ).fit(X)
    assert_allclose(
        model.predict_proba(rows), corrected_model.predict_proba(rows), atol=0.05
    )


def test_sample_weight_equals_repeated_rows(asia, X):
    counts, dag = X[:500].value_counts(), asia.dag_.edges - {REMOVED_EDGE}
    counts = counts[counts > 0]
    weighted = make_ensemble(dag, max_steps=30).fit(
        counts.index.to_frame(), sample_weight=counts
    )
    repeated, rows = (
        make_ensemble(dag, max_steps=30).fit(X[:500]),
        mask_values(X[:20], 0.5),
    )
    assert_allclose(weighted.predict_proba(rows), repeated.predict_proba(rows))


def test_callbacks_receive_validation_loss(X):
    stop = EarlyStopping(patience=1, threshold=0.5)
    history = make_ensemble([], callbacks=[stop]).fit(X[:200]).net_.history
    assert len(history) == 2
    assert np.isfinite(history[:, "valid_loss"]).all()


def test_paper_architecture_and_trust_are_strategy_specific(X):
    with pytest.raises(ValueError, match="architecture='paper' needs another strategy"):
        make_ensemble(architecture="paper").fit(X)
    assert not hasattr(make_ensemble(strategy="plain", max_steps=1).fit(X), "trust_")


@pytest.mark.parametrize(("n_rows", "n_folds"), [(300, 5), (9000, 2), (60_000, 1)])
def test_folds_are_disjoint_and_large_enough(n_rows, n_folds):
    rng = np.random.default_rng(0)
    records = Records((3,) * 8, rng.integers(3, size=(8, n_rows)), np.ones(n_rows))
    result = folds.Folds.from_records(records, rng)
    assert len(result) == n_folds
    assert (result.held_out_weights.sum(0) <= result.rows.weights + 1e-9).all()
    assert 8 * result.held_out_weights.sum() >= 0.95 * min(
        8 * n_rows, folds.MIN_HELD_OUT_VALUES
    )


def test_folds_subsampling_preserves_distribution(monkeypatch):
    monkeypatch.setattr(folds, "MAX_ROWS", 2000)
    weights = np.ones(20_000)
    weights[0] = 20_000
    records = Records((20_000,), np.arange(20_000)[None], weights)
    rows = folds.Folds.from_records(records, np.random.default_rng(0)).rows
    assert len(rows.weights) <= 2000
    assert rows.weights[0] / rows.weights.sum() == pytest.approx(0.5, abs=0.03)


def test_fold_ensemble_routes_rows_to_their_member():
    module = FoldEnsemble([2, 3], [], 3, 8, torch.Generator().manual_seed(0))
    features = module.compute_features(torch.tensor([[0.0] * 6, [-1] * 6]))
    module(features)[0, :, 1::3].sum().backward()
    has_gradient = module.last.weight.grad.flatten(1).any(1)
    assert has_gradient.tolist() == [False, True, False]


def test_fit_ensemble_weights_recovers_true_weights():
    rng, n_samples = np.random.default_rng(0), 4000
    truth = np.array([[0.9, 0.9, 0.1, 0.1, 0, 0], [0.2, 0.2, 0.8, 0.4, 0, 0.3]])

    def make_data(weights):
        terms, offsets = rng.normal(size=(6, 3, n_samples)), np.zeros((3, n_samples))
        p = softmax(np.tensordot(weights, terms, 1), axis=0)
        labels = (p.cumsum(0) < rng.random(n_samples)).sum(0)
        return LogitData(terms, offsets, labels, np.ones(n_samples))

    assert_allclose(
        fit_ensemble_weights([*map(make_data, truth)], True), truth, atol=0.07
    )
    baseline = [NETWORK_ONLY_WEIGHTS.ravel()] * 2
    assert_array_equal(
        fit_ensemble_weights([*map(make_data, baseline)], True), baseline
    )
