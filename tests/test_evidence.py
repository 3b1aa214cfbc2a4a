"""Soft evidence, normalized weights and wrapped models."""

import dask.dataframe as dd
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from oracle import mask_values
from pandas.testing import assert_frame_equal
from scipy.special import expit, logit
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from sklearn.utils import estimator_html_repr

from sknbn import (
    AveragedNetworks,
    BayesianNetworkEstimator,
    NetworkClassifier,
    NetworkImputer,
    NeuralBNUnderstudy,
)
from sknbn.causal import causal_effect
from sknbn.datasets import load_titanic
from sknbn.inspection import counterfactual_evidence, evidence_impact, information_gain
from sknbn.metrics import (
    all_queries,
    independence_violation,
    make_masked_scorer,
    sample_mae,
    total_mae,
)
from sknbn.plot import plot_agreement, plot_network, plot_posteriors

SOFT_EVIDENCE = {"yes": 0.8, "no": 0.2}


@pytest.fixture(scope="module")
def titanic():
    return BayesianNetworkEstimator().fit(load_titanic())


@pytest.fixture(params=["exact", "neural"])
def network(request):
    if request.param == "exact":
        return BayesianNetworkEstimator()
    return NeuralBNUnderstudy(max_steps=150, random_state=0)


class TestSoftEvidence:
    def test_query_multiplies_odds_by_likelihood_ratio(self, asia):
        prior = asia.query("xray")["yes"]
        for cell in SOFT_EVIDENCE, {"no": 10, "YES": 40}:
            assert asia.query("xray", {"xray": cell})["yes"] == pytest.approx(
                expit(logit(prior) + np.log(4))
            )

    @pytest.mark.parametrize("name", [7, "", ("ward", 2), pd.NA], ids=str)
    def test_predict_proba_reads_row_like_dataframe(self, asia, name):
        row = {"xray": SOFT_EVIDENCE, "smoke": {"yes"}, "dysp": "no", "asia": None}
        table = pd.DataFrame([row], pd.Index([name], tupleize_cols=False))
        expected = asia.predict_proba(table)
        assert_frame_equal(asia.predict_proba(pd.Series(row, name=name)), expected)
        assert_frame_equal(asia.predict_proba(row), expected.reset_index(drop=True))

    def test_predict_proba_accepts_any_collection_type(self, titanic):
        labels = ["1st", "2nd"]
        expected = titanic.predict_proba({"Class": {"1st": 1, "2nd": 1}})
        for cell in (
            set(labels),
            frozenset(labels),
            labels * 2,
            np.array(labels),
            ["1ST", " 2nd"],
        ):
            assert_frame_equal(titanic.predict_proba({"Class": cell}), expected)
        table = pl.DataFrame({"Class": [labels]})
        for rows in table, table.to_pandas(use_pyarrow_extension_array=True):
            assert_frame_equal(titanic.predict_proba(rows), expected)

    def test_predict_proba_accepts_mixed_cell_types(self, titanic):
        cells = ["Crew", None, {"Crew"}, {"Crew": 0.1}, ["1st", "3rd"], {"1st": np.nan}]
        table = pd.DataFrame({"Class": cells})
        probabilities = titanic.predict_proba(table).to_numpy()
        row_probabilities = [
            titanic.predict_proba({"Class": cell}).iloc[0] for cell in cells
        ]
        assert_allclose(probabilities, row_probabilities)
        assert_allclose(probabilities[[2, 3, 5]], probabilities[[0, 0, 1]])
        assert table["Class"].tolist() == cells

    def test_query_accepts_frozenset_label(self):
        labels = [frozenset("ab"), frozenset("a")]
        model = BayesianNetworkEstimator([]).fit(
            pd.DataFrame({"x": pd.Categorical(labels, labels)})
        )
        assert model.query("x", {"x": labels[0]}).tolist() == [1, 0]

    @pytest.mark.parametrize(
        ("cell", "message"),
        [
            (set(), "index 0, the likelihood of 'xray' allows no state"),
            ({"yes": 0}, "allows no state"),
            ({"yes": -1, "no": 1}, "negative or infinite"),
            ({"yes": np.inf}, "negative or infinite"),
            ({"yes": 1, "no": None}, "missing for some states only"),
            ({"yes": "high"}, "must be numbers"),
            ({"yes": 1, "YES": 2}, "names a state twice"),
            ({"yess", "no"}, "Did you mean 'yes'"),
        ],
    )
    def test_query_rejects_invalid_likelihoods(self, asia, cell, message):
        with pytest.raises(ValueError, match=message):
            asia.query("lung", {"xray": cell})

    def test_predict_proba_ignores_unknown_labels_on_request(self, titanic):
        model = clone(titanic).set_params(handle_unknown="ignore").fit(load_titanic())
        for cell, equivalent_cell in ({"Crew", "Deck"}, "Crew"), ({"Deck": 1}, None):
            assert_frame_equal(
                model.predict_proba({"Class": cell}),
                model.predict_proba({"Class": equivalent_cell}),
            )

    def test_query_combines_soft_evidence_with_intervention(self, asia):
        evidence, do = {"xray": SOFT_EVIDENCE}, {"smoke": "yes"}
        # Intervening on a root is equivalent to observing it.
        assert_allclose(
            asia.query("lung", evidence, do=do), asia.query("lung", evidence | do)
        )
        with pytest.raises(ValueError, match=r"do\['smoke'\] must be one of"):
            asia.query("lung", do={"smoke": {"yes", "no"}})

    def test_inspection_functions_accept_soft_evidence(self, asia):
        row = {"smoke": "yes", "dysp": "yes", "xray": {"yes": 99, "no": 1}}
        impact = evidence_impact(asia, "lung", [row, row | {"xray": None}])
        difference = asia.query("lung", row) - asia.query("lung", row | {"xray": None})
        assert_allclose(impact["xray"], [difference, [np.nan] * 2])
        assert counterfactual_evidence(asia, "lung", row)["changes"][0] == {
            "smoke": "no"
        }
        gains = information_gain(asia, "lung", [row, row | {"xray": None}])["xray"]
        assert 0 < gains[0] < gains[1]

    def test_plot_functions_accept_soft_evidence(self, asia):
        texts = [
            t.get_text() for t in plot_posteriors(asia, {"xray": SOFT_EVIDENCE}).texts
        ]
        assert f"{asia.query('xray', {'xray': SOFT_EVIDENCE})['yes']:.1%}" in texts
        assert "observed" not in texts
        points = plot_agreement(
            asia, asia, [{"xray": SOFT_EVIDENCE, "tub": {"no"}}]
        ).collections
        assert len(points[0].get_offsets()) == 12
        plt.close("all")


class TestLikelihoodTable:
    EVIDENCE = pd.DataFrame({"smoke": ["yes", "no", None]}, [9, 1, 5])
    TABLE = pd.DataFrame(
        {("xray", "no"): [1, np.nan, 0], ("xray", "yes"): [4, np.nan, 3]}, [9, 1, 5]
    )

    def test_predict_proba_aligns_rows_and_states_by_label(self, asia):
        before = self.TABLE.copy()
        expected = asia.predict_proba(
            self.EVIDENCE.assign(xray=[SOFT_EVIDENCE, None, "yes"])
        )
        for table in (
            self.TABLE,
            self.TABLE.iloc[::-1, ::-1],
            self.TABLE.convert_dtypes(),
        ):
            assert_frame_equal(
                asia.predict_proba(self.EVIDENCE, likelihoods=table), expected
            )
        assert_frame_equal(self.TABLE, before)

    def test_predict_proba_broadcasts_single_evidence_row(self, asia):
        for row in None, {"smoke": "no"}:
            expected = asia.predict_proba(
                pd.DataFrame(row, self.TABLE.index), likelihoods=self.TABLE
            )
            assert_frame_equal(
                asia.predict_proba(row, likelihoods=self.TABLE), expected
            )

    @pytest.mark.parametrize(
        ("change", "message"),
        [
            (lambda t: t.reset_index(drop=True), "must have the index of the evidence"),
            (lambda t: t["xray"], r"\(variable, state\) columns"),
            (lambda t: t.rename(columns={"xray": "x-ray"}), "Did you mean 'xray'"),
            (lambda t: t.rename(columns={"no": "YES"}), "names a state twice"),
            (lambda t: t.rename(columns=lambda _: np.nan, level=0), "variable nan"),
            (lambda t: t.replace(4, np.nan), "index 9, .* some states only"),
        ],
    )
    def test_predict_proba_rejects_invalid_likelihoods(self, asia, change, message):
        with pytest.raises((ValueError, TypeError), match=message):
            asia.predict_proba(self.EVIDENCE, likelihoods=change(self.TABLE))


@pytest.mark.parametrize("kind", [BayesianNetworkEstimator, AveragedNetworks])
def test_predict_proba_with_context_follows_bayes_rule(asia, kind):
    X = asia.sample(5000, random_state=0)
    X["flow"] = np.random.default_rng(0).normal(2.0 * (X["bronc"] == "yes"))
    model = kind(dag=asia.dag_, context={"flow": StandardScaler()}, random_state=0).fit(
        X
    )
    model_without_context = kind(dag=asia.dag_).fit(X.drop(columns="flow"))
    for flow in 0, 1, 2:
        true_likelihoods = {"bronc": {"yes": np.exp(2 * (flow - 1)), "no": 1}}
        assert_allclose(
            model.predict_proba({"flow": flow}),
            model_without_context.predict_proba(true_likelihoods),
            atol=0.03,
        )
    score = model.score_samples({"flow": 2, "dysp": "yes"})
    assert np.exp(score) == pytest.approx(model.query("dysp", {"flow": 2})["yes"])


def test_distill_inherits_teacher_context(asia):
    X = asia.sample(500, random_state=0)
    X["flow"] = np.random.default_rng(0).normal(2.0 * (X["bronc"] == "yes"))
    teacher = BayesianNetworkEstimator(
        asia.dag_, context={"flow": StandardScaler()}
    ).fit(X)
    model = NeuralBNUnderstudy(max_steps=20, random_state=0).distill(teacher)
    assert_allclose(
        model.query("dysp", {"flow": 3}), teacher.query("dysp", {"flow": 3}), atol=0.01
    )
    with pytest.raises(ValueError, match="partial_fit cannot"):
        teacher.partial_fit(X)


class TestNormalizedWeights:
    @pytest.mark.parametrize("total", [1, 0.8, 1.004])
    def test_fit_rescales_normalized_weights(self, network, total):
        X = load_titanic()
        model = network.fit(X, sample_weight=np.full(len(X), total / len(X)))
        assert model.query("Survived", {"Sex": "Female"})["Yes"] == pytest.approx(
            0.73, abs=0.03
        )

    def test_fit_rescales_normalized_dask_weights(self, titanic):
        X = dd.from_pandas(load_titanic().assign(weight=1 / 2201), npartitions=3)
        model = BayesianNetworkEstimator(titanic.dag_).fit(
            X.drop(columns="weight"), sample_weight=X["weight"]
        )
        assert_allclose(model.cpts_["Survived"], titanic.cpts_["Survived"])


class TestWrappers:
    @pytest.mark.parametrize("dtype", [object, "category"])
    def test_imputer_keeps_unknown_label(self, network, dtype):
        X = load_titanic().assign(deck=lambda X: X["Class"].cat.codes)
        imputer = NetworkImputer(network).fit(X)
        rows = pd.DataFrame(
            {"Class": ["Stowaway", None], "deck": [9, np.nan], "Sex": "Female"}
        )
        imputed = imputer.transform(rows.astype({"Class": dtype}))
        assert imputed.loc[0, ["Class", "deck"]].tolist() == ["Stowaway", 9]
        assert imputed.loc[0, "Survived"] == imputed.loc[1, "Survived"] == "Yes"
        assert imputed.notna().all(axis=None)

    def test_imputer_accepts_integer_column_names(self, network):
        X = mask_values(load_titanic()[::5], 0.1).set_axis([0, 1, 2, 3], axis=1)
        imputer = NetworkImputer(network)
        steps = make_column_transformer((imputer, [1, 3]), remainder="drop")
        assert pd.notna(steps.fit_transform(X)).all()
        assert len(steps.get_feature_names_out()) == 2
        assert not hasattr(imputer.fit(X), "feature_names_in_")
        assert "NetworkImputer" in estimator_html_repr(imputer)

    @pytest.mark.parametrize(
        "spelling", [{"No": " No", "Yes": " Yes"}, {"No": "No", "Yes": " Yes"}]
    )
    def test_classifier_classes_keep_whitespace_of_y(self, network, spelling):
        X = load_titanic().sample(600, random_state=0)
        y = X.pop("Survived").astype(str).map(spelling)
        classifier = NetworkClassifier(network).fit(X, y)
        assert classifier.classes_.tolist() == sorted(spelling.values())
        for scoring in None, "accuracy", "roc_auc":
            assert cross_val_score(classifier, X, y, cv=2, scoring=scoring).min() > 0.68

    @pytest.mark.parametrize(
        "kind", ["classifier", "imputer", "search", "frozen", "nested"]
    )
    def test_public_functions_accept_wrapped_models(self, asia, kind):
        X, frozen = asia.sample(60, random_state=0), FrozenEstimator(asia)
        features, row = X.drop(columns="smoke"), {"dysp": "yes"}
        classifier = NetworkClassifier(frozen, target="smoke")
        wrapper = {
            "classifier": lambda: classifier.fit(features, X["smoke"]),
            "imputer": lambda: NetworkImputer(frozen).fit(X),
            "search": lambda: GridSearchCV(classifier, {}, cv=2).fit(
                features, X["smoke"]
            ),
            "frozen": lambda: frozen,
            "nested": lambda: make_pipeline(
                FunctionTransformer(), GridSearchCV(classifier, {}, cv=2)
            ).fit(features, X["smoke"]),
        }[kind]()
        for function in (
            all_queries,
            lambda model: total_mae(model, model),
            lambda model: sample_mae(model, model, 20),
            lambda model: independence_violation(model, [], 20),
            lambda model: make_masked_scorer()(model, features),
            lambda model: causal_effect(model, "smoke", "lung"),
            lambda model: evidence_impact(model, "lung", row),
            lambda model: information_gain(model, "lung", row),
            lambda model: counterfactual_evidence(model, "bronc", row),
            lambda model: plot_network(model).texts,
            lambda model: plot_posteriors(model, row).texts,
            lambda model: (
                plot_agreement(model, model, row).collections[0].get_offsets()
            ),
        ):
            assert str([*np.ravel(function(wrapper))[:99]]) == str(
                [*np.ravel(function(asia))[:99]]
            )
            plt.close("all")

    def test_evidence_impact_applies_pipeline_steps(self, asia):
        pipeline = make_pipeline(
            FunctionTransformer(lambda X: X.rename(columns=str.lower)), asia
        )
        expected = evidence_impact(asia, "lung", {"xray": "yes"})
        assert_frame_equal(evidence_impact(pipeline, "lung", {"XRAY": "yes"}), expected)

    def test_masked_scorer_includes_classifier_target(self, asia):
        X = asia.sample(100, random_state=0)
        features, scorer = X.drop(columns="smoke"), make_masked_scorer()
        classifier = NetworkClassifier(FrozenEstimator(asia)).fit(features, X["smoke"])
        assert scorer(classifier, features, X["smoke"]) == asia.score(X)
