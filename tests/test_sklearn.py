"""Compatibility of every estimator with scikit-learn's tools."""

import numpy as np
import pandas as pd
import pytest
import sklearn
from numpy.testing import assert_allclose
from oracle import mask_values
from sklearn.calibration import CalibratedClassifierCV
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import (
    GridSearchCV,
    KFold,
    cross_val_predict,
    cross_val_score,
    cross_validate,
)
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder
from sklearn.utils.estimator_checks import parametrize_with_checks

from sknbn import (
    AveragedNetworks,
    BayesianNetworkEstimator,
    NetworkClassifier,
    NetworkImputer,
    NetworkRegressor,
    NeuralBNUnderstudy,
)
from sknbn.metrics import make_mae_scorer, make_masked_scorer

FAST_PARAMS = {"max_steps": 20, "random_state": 0}


def get_expected_failed_checks(estimator):
    if getattr(estimator, "handle_unknown", None) != "error":
        return {}
    reason = "predicts on labels that fit never saw, which a strict model rejects"
    return {"check_sample_weight_equivalence_on_dense_data": reason}


@parametrize_with_checks(
    [
        BayesianNetworkEstimator(),
        BayesianNetworkEstimator(handle_unknown="ignore"),
        NeuralBNUnderstudy(max_steps=5, handle_unknown="ignore"),
        NeuralBNUnderstudy(strategy="distill", max_steps=2),
        AveragedNetworks(n_graphs=2, prior="k2", handle_unknown="ignore"),
        NetworkClassifier(BayesianNetworkEstimator()),
        NetworkImputer(BayesianNetworkEstimator()),
        NetworkRegressor(),
    ],
    expected_failed_checks=get_expected_failed_checks,
)
def test_estimator_passes_common_checks(estimator, check):
    check(estimator)


@pytest.fixture(scope="module")
def X(asia):
    return asia.sample(300, random_state=0)


@pytest.fixture(params=["exact", "neural"])
def network(request):
    return (
        BayesianNetworkEstimator()
        if request.param == "exact"
        else NeuralBNUnderstudy(**FAST_PARAMS)
    )


def drop_id_column(X):
    return X.drop(columns="id")


@pytest.mark.parametrize("scorer", ["mae", "masked", None])
def test_grid_search_compares_both_estimators(asia, X, scorer):
    pipeline = Pipeline(
        [("drop", FunctionTransformer(drop_id_column)), ("model", None)]
    )
    grid = [
        {"model": [BayesianNetworkEstimator(asia.dag_)], "model__prior": [1, 1000]},
        {"model": [NeuralBNUnderstudy(asia.dag_, **FAST_PARAMS)]},
    ]
    pipeline.set_params(model=BayesianNetworkEstimator())
    scoring = {"mae": make_mae_scorer(asia), "masked": make_masked_scorer()}.get(scorer)
    search = GridSearchCV(pipeline, grid, scoring=scoring, cv=2, error_score="raise")
    k2, strong_prior, neural = search.fit(X.assign(id=range(len(X)))).cv_results_[
        "mean_test_score"
    ]
    assert strong_prior < min(k2, neural) < 0


def test_grid_search_over_strategies_runs_in_parallel(asia, X):
    grid = {"strategy": ["plain", "reg", "cor", "distill"]}
    model, scorer = NeuralBNUnderstudy(**FAST_PARAMS), make_mae_scorer(asia, "sample")
    search = GridSearchCV(
        model, grid, scoring=scorer, cv=2, n_jobs=2, error_score="raise"
    )
    assert search.fit(X, dag=asia.dag_).best_params_ == {"strategy": "distill"}
    assert scorer(search, X) == scorer(search.best_estimator_, X)


@pytest.mark.parametrize("routing", [False, True])
@pytest.mark.parametrize("piped", [False, True])
def test_cross_validate_passes_dag_to_fit(network, asia, X, routing, piped):
    estimator = (
        Pipeline([("same", FunctionTransformer()), ("model", network)])
        if piped
        else network
    )
    key = "model__dag" if piped and not routing else "dag"
    with sklearn.config_context(enable_metadata_routing=routing):
        for dag in asia.dag_, list(asia.dag_.edges):
            result = cross_validate(
                estimator,
                X,
                params={key: dag},
                cv=2,
                return_estimator=True,
                error_score="raise",
            )
            for fitted in result["estimator"]:
                assert set((fitted[-1] if piped else fitted).dag_.edges) == set(
                    asia.dag_.edges
                )
        assert fitted.predict_proba(X, targets=["lung"]).shape == (300, 2)


def test_cross_validate_rejects_sliced_edge_list(network, asia, X):
    edges = list(asia.dag_.edges)
    with pytest.raises(ValueError, match="Pass dag to the constructor"):
        cross_validate(network, X[:8], params={"dag": edges}, cv=2, error_score="raise")
    assert len(network.fit(X[:8], dag=edges).dag_.edges) == 8


def test_classifier_matches_network_posterior(network, asia, X):
    network.set_params(dag=asia.dag_)
    features, y = mask_values(X.drop(columns="bronc"), 0.3), X["bronc"].astype(str)
    classifier = NetworkClassifier(network).fit(features, y)
    expected = network.fit(features.assign(bronc=y)).predict_proba(features)["bronc"]
    assert classifier.classes_.tolist() == ["no", "yes"]
    assert_allclose(classifier.predict_proba(features), expected, atol=1e-6)
    assert classifier.predict(features).tolist() == expected.idxmax(axis=1).tolist()
    with pytest.raises(ValueError, match="would leak"):
        classifier.predict(X)


def test_classifier_supports_recoded_y(network, asia, X):
    features, y = X.drop(columns="bronc").astype(object), X["bronc"]
    features.loc[0, "smoke"] = "rarely"
    classifier = NetworkClassifier(network.set_params(dag=asia.dag_), target="bronc")
    for scoring, min_score in ("roc_auc", 0.8), ("neg_log_loss", -0.55):
        assert (
            cross_val_score(classifier, features, y, cv=2, scoring=scoring).min()
            > min_score
        )
    probabilities = cross_val_predict(
        classifier, features, y, cv=2, method="predict_proba"
    )
    assert ((probabilities[:, 1] > 0.5) == (y == "yes")).mean() > 0.75
    calibrated = CalibratedClassifierCV(classifier, cv=2, ensemble=False).fit(
        features, y
    )
    assert calibrated.score(features, y) > 0.75


def test_classifier_fits_rows_with_missing_class():
    X, y = pd.DataFrame({"a": list("xyxx")}), ["p", "q", None, " "]
    network = BayesianNetworkEstimator([("a", "target")], prior="mle")
    assert_allclose(
        NetworkClassifier(network).fit(X, y).predict_proba({}), [[0.75, 0.25]]
    )


def test_imputer_changes_only_missing_values(network, asia, X):
    incomplete = mask_values(X, 0.2).set_axis(X.index[::-1])
    imputed = NetworkImputer(network).fit_transform(incomplete, dag=asia.dag_)
    assert imputed.index.equals(incomplete.index)
    assert ((imputed == incomplete) | incomplete.isna()).all(axis=None)
    assert (imputed.to_numpy() == X.to_numpy())[incomplete.isna()].mean() > 0.8


def test_imputer_in_pipeline_accepts_rare_label(network, X):
    features = mask_values(X.drop(columns="bronc"), 0.1).astype(object)
    features.loc[0, "smoke"] = "rarely"
    pipeline = make_pipeline(
        NetworkImputer(network),
        OneHotEncoder(handle_unknown="ignore"),
        LogisticRegression(),
    )
    features = features[["smoke", "dysp"]]
    scores = cross_val_score(
        pipeline, features, X["bronc"], cv=KFold(2), error_score="raise"
    )
    assert np.min(scores) > 0.7


@pytest.mark.parametrize("distilled", [False, True])
def test_wrappers_preserve_frozen_network_and_state_order(asia, X, distilled):
    frozen, reversed_frame = FrozenEstimator(asia), X.iloc[:, ::-1]
    network = NeuralBNUnderstudy(teacher=frozen, **FAST_PARAMS) if distilled else frozen
    features = reversed_frame.drop(columns="smoke")
    classifier = NetworkClassifier(network).fit(features, X["smoke"])
    expected = asia.predict_proba(features)["smoke"][["no", "yes"]]
    assert_allclose(classifier.predict_proba(features), expected, atol=0.02)
    imputed = (
        NetworkImputer(network).fit(reversed_frame).transform(reversed_frame.to_numpy())
    )
    assert (imputed == reversed_frame.to_numpy()).all()


def test_understudy_rejects_data_unlike_frozen_teacher(asia, X):
    model = NeuralBNUnderstudy(teacher=FrozenEstimator(asia), **FAST_PARAMS)
    for table, dag in (X.assign(extra=0), None), (X, []):
        with pytest.raises(ValueError, match="frozen teacher brings its own"):
            model.fit(table, dag=dag)


def test_classifier_score_normalizes_y():
    X, y = pd.DataFrame({"a": list("xyx"), "b": list("xyx")}), ["p ", "q", None]
    dag = [("a", "target"), ("a", "b")]
    network = BayesianNetworkEstimator(dag, prior="mle", on_impossible="nan")
    classifier = NetworkClassifier(network).fit(X, y)
    assert classifier.score(X, y) == 1
    with pytest.raises(ValueError, match="no class is most probable"):
        classifier.predict({"a": "x", "b": "y"})


def test_masked_scorer_receives_routed_weights(asia, X):
    params = {"sample_weight": np.where(X["xray"] == "yes", 20, 1)}
    with sklearn.config_context(enable_metadata_routing=True):
        model = BayesianNetworkEstimator(asia.dag_).set_fit_request(sample_weight=True)
        model.set_score_request(sample_weight=True)
        default_scores, masked_scores = (
            cross_val_score(model, X, params=params, scoring=scoring, cv=2)
            for scoring in (None, make_masked_scorer())
        )
    assert_allclose(masked_scores, default_scores)
