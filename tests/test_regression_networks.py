"""Networks with regression nodes, through the public interface."""

import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from scipy.special import expit
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

import sknbn
from sknbn import (
    BayesianNetworkEstimator,
    NetworkClassifier,
    NetworkImputer,
    NetworkRegressor,
    NeuralBNUnderstudy,
)
from sknbn.causal import causal_effect
from sknbn.datasets import load_asia
from sknbn.inspection import evidence_impact, table_sensitivity
from sknbn.tables import linear_gaussian, logistic

LINE = [("x", "y")]
CLINIC = [("age", "drug"), ("age", "death"), ("drug", "death"), ("death", "alarm")]


def make_network(dag=None, **params):
    return BayesianNetworkEstimator(
        dag, distributions="regression", random_state=0, **params
    )


def make_line(n_rows=1000, std=1.0):
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 100, n_rows)
    return pd.DataFrame({"x": x, "y": 2 * x + rng.normal(0, std, n_rows)})


def mask_cells(X, fraction=0.25):
    return X.mask(np.random.default_rng(1).random(X.shape) < fraction)


def compute_risk(age, has_drug):
    return expit(0.1 * (age - 65) - has_drug)


@pytest.fixture(scope="module")
def clinic_rows():
    rng, n = np.random.default_rng(0), 4000
    age = rng.normal(60, 10, n).round(1)
    has_drug = rng.random(n) < expit(0.1 * (age - 60))
    has_died = rng.random(n) < compute_risk(age, has_drug)
    has_alarm = rng.random(n) < np.where(has_died, 0.8, 0.1)
    labels = {"drug": has_drug, "death": has_died, "alarm": has_alarm}
    X = pd.DataFrame({name: np.where(x, "yes", "no") for name, x in labels.items()})
    return X.assign(age=age)


@pytest.fixture(scope="module")
def clinic(clinic_rows):
    return make_network(CLINIC).fit(clinic_rows)


class TestWrittenNetworks:
    @settings(max_examples=10, deadline=None, derandomize=True)
    @given(st.integers(0, 2**16))
    def test_queries_match_the_multivariate_normal(self, seed):
        rng, names = np.random.default_rng(seed), list("abcd")
        slopes = np.tril(rng.normal(size=(4, 4)), -1)
        intercepts, stds = rng.normal(size=4), rng.uniform(0.5, 2, 4)
        model = BayesianNetworkEstimator.from_tables(
            {
                name: linear_gaussian(
                    dict(zip(names[:v], slopes[v], strict=False)),
                    intercept=intercepts[v],
                    std=stds[v],
                )
                for v, name in enumerate(names)
            }
        )
        total = np.linalg.inv(np.eye(4) - slopes)
        mean, covariance = total @ intercepts, total * stds**2 @ total.T
        values = mean[2:] + rng.normal(size=2)
        gain = covariance[0, 2:] @ np.linalg.inv(covariance[2:, 2:])
        posterior = stats.norm(
            mean[0] + gain @ (values - mean[2:]),
            np.sqrt(covariance[0, 0] - gain @ covariance[2:, 0]),
        )
        row = pd.DataFrame([values], columns=names[2:])

        assert model.predict(row)["a"].item() == pytest.approx(posterior.mean())
        np.testing.assert_allclose(
            model.predict_quantiles(row, [0.1, 0.9], targets=["a"]).iloc[0],
            posterior.ppf([0.1, 0.9]),
            atol=1e-4,
        )
        bins = pd.IntervalIndex(model.states_["a"])
        np.testing.assert_allclose(
            model.query("a", row),
            posterior.cdf(bins.right) - posterior.cdf(bins.left),
            atol=1e-6,
        )
        marginal = stats.multivariate_normal(mean[2:], covariance[2:, 2:])
        assert model.score_samples(row)[0] == pytest.approx(marginal.logpdf(values))

    def test_samples_follow_evidence_far_from_the_marginal(self):
        tables = {"x": linear_gaussian(intercept=10), "y": linear_gaussian({"x": 1})}
        model = BayesianNetworkEstimator.from_tables(tables)
        samples = model.sample(500, {"y": -20}, random_state=0)
        assert samples["x"].mean() == pytest.approx(-5, abs=0.15)

    def test_discrete_parent_follows_bayes_rule(self):
        height = linear_gaussian({"sex": {"m": 13}}, intercept=165, std=7)
        tables = {"sex": {"f": 0.6, "m": 0.4}, "height": height}
        model = BayesianNetworkEstimator.from_tables(tables)
        joint = [0.6, 0.4] * stats.norm([165, 178], 7).pdf(172)
        posterior = model.query("sex", {"height": 172})
        np.testing.assert_allclose(posterior, joint / joint.sum())
        parameters = model.distributions_["height"].parameters["coefficient"]
        np.testing.assert_allclose(parameters, [165, 0, 13, 7])

    @pytest.mark.parametrize(
        ("tables", "message"),
        [
            ({"y": linear_gaussian({"z": 1})}, "'z'"),
            ({"y": linear_gaussian({"x": {"a": 1}})}, "must be a number"),
            ({"y": linear_gaussian({"s": 1})}, "must be a dict"),
            ({"y": linear_gaussian({"s": {"c": 1}})}, "'c'"),
            ({"y": linear_gaussian(std=0)}, "std must be"),
            ({"y": logistic({"x": np.nan})}, "finite"),
            ({"x": linear_gaussian({"y": 1}), "y": linear_gaussian({"x": 1})}, "cycle"),
            ({"y": {"x": {0: {"a": 1.0}}}}, "continuous parent"),
        ],
    )
    def test_invalid_node_raises(self, tables, message):
        valid = {"x": linear_gaussian(), "s": {"a": 0.5, "b": 0.5}}
        with pytest.raises(ValueError, match=message):
            BayesianNetworkEstimator.from_tables(valid | tables)


class TestFit:
    def test_families_follow_the_variables(self, clinic):
        kinds = {name: type(d).__name__ for name, d in clinic.distributions_.items()}
        assert kinds == dict.fromkeys(["age", "drug", "death"], "Regression") | {
            "alarm": "CPT"
        }
        log_odds = clinic.distributions_["death"].parameters["yes"]
        assert log_odds["age", ""] == pytest.approx(0.1, abs=0.015)
        assert log_odds["drug", "yes"] == pytest.approx(-1, abs=0.25)

    def test_imputer_recovers_a_line(self):
        X = make_line()
        masked = mask_cells(X)
        imputer = NetworkImputer(make_network()).set_output(transform="pandas")
        errors = (imputer.fit_transform(masked) - X)["y"]
        errors = errors[masked["y"].isna() & masked["x"].notna()]
        assert np.sqrt((errors**2).mean()) < 1.15

    def test_imputed_numbers_agree_with_imputed_labels(self):
        rng = np.random.default_rng(0)
        smokes = rng.random(1000) < 0.8
        cigarettes = smokes * rng.gamma(8, 2.5, 1000).round(1)
        X = pd.DataFrame({"smokes": smokes, "cigarettes": cigarettes})
        row = make_network().fit(X).predict({}).iloc[0]
        assert row["smokes"]
        assert row["cigarettes"] == pytest.approx(20, abs=1)

    def test_samples_keep_the_relation_and_the_resolution(self):
        model = make_network().fit(make_line(std=0.1).round(2))
        samples = model.sample(2000)
        assert (samples["y"] - 2 * samples["x"]).std() == pytest.approx(0.1, abs=0.02)
        np.testing.assert_allclose(samples, samples.round(2), atol=1e-9)
        assert samples["x"].min() >= 0

    def test_extreme_value_scores_below_every_training_row(self, clinic, clinic_rows):
        extreme = clinic_rows[:1].assign(age=9999)
        assert clinic.score_samples(extreme) < clinic.score_samples(clinic_rows).min()

    def test_typing_error_is_reported_and_ignored(self):
        X = make_line(2000)
        X.loc[(X["x"] - 75).abs().idxmin(), "y"] = 9999
        with pytest.warns(UserWarning, match="'y' has values far outside.*9999"):
            model = make_network(LINE).fit(X)
        assert model.predict({"x": 75})["y"].item() == pytest.approx(150, abs=1)

    def test_duplicated_noise_is_not_learned(self):
        rng = np.random.default_rng(0)
        X, y = pd.DataFrame(rng.normal(size=(600, 6))), rng.integers(2, size=600)
        rows = np.arange(300).repeat(3)
        model = NetworkClassifier(make_network()).fit(X.iloc[rows], y[rows])
        assert log_loss(y[300:], model.predict_proba(X[300:])) < 0.72

    def test_regressor_extrapolates(self):
        X = make_line()
        model = NetworkRegressor(make_network()).fit(X[["x"]], X["y"])
        assert model.predict(pd.DataFrame({"x": [120.0]})) == pytest.approx(240, abs=1)

    def test_partial_fit_on_sorted_batches_equals_fit(self):
        X, model = make_line().sort_values("x"), make_network(LINE)
        for start in range(0, 1000, 250):
            model.partial_fit(X[start : start + 250])
        rows = pd.DataFrame({"x": [10.0, 50.0, 90.0]})
        np.testing.assert_allclose(model.predict(rows)["y"], [20, 100, 180], atol=0.5)

    def test_large_discrete_family_is_a_regression(self):
        rng = np.random.default_rng(0)
        X = pd.DataFrame(rng.integers(2, size=(2000, 30)))
        X["y"] = rng.random(2000) < expit(X.sum(axis=1) - 15)
        model = make_network([(i, "y") for i in range(30)]).fit(X)
        risks = model.predict_proba(X.drop(columns="y"), targets=["y"])["y", True]
        assert (risks - expit(X.iloc[:, :30].sum(axis=1) - 15)).abs().mean() < 0.06

    def test_small_discrete_network_is_unchanged(self):
        asia = load_asia()
        X = asia.sample(500, random_state=0)
        expected = BayesianNetworkEstimator(asia.dag_).fit(X).predict_proba({})
        actual = make_network(asia.dag_).fit(X).predict_proba({})
        np.testing.assert_allclose(actual, expected, atol=1e-9)

    @pytest.mark.parametrize(
        ("params", "message"),
        [
            ({"distributions": {"age": "linear", "drug": "table"}}, "does not bin"),
            ({"prior": load_asia()}, "neither a prior network"),
        ],
    )
    def test_unsupported_option_raises(self, clinic_rows, params, message):
        with pytest.raises(ValueError, match=message):
            make_network(CLINIC).set_params(**params).fit(clinic_rows)

    def test_latent_variable_raises(self):
        states = pd.Categorical([None] * 1000, categories=["a", "b"])
        with pytest.raises(ValueError, match="latent"):
            make_network([("z", "x")]).fit(make_line().assign(z=states))

    def test_partial_fit_with_new_state_raises(self, clinic_rows):
        model = make_network(CLINIC).fit(clinic_rows[:300])
        with pytest.raises(ValueError, match="new states of 'drug'"):
            model.partial_fit(clinic_rows[:5].assign(drug="placebo"))


class TestQueries:
    def test_intervention_removes_confounding(self, clinic, clinic_rows):
        features = np.c_[clinic_rows["age"], clinic_rows["drug"] == "yes"]
        reference = LogisticRegression(C=1e6).fit(features, clinic_rows["death"])
        for drug, has_drug in ("no", 0), ("yes", 1):
            features[:, 1] = has_drug
            expected = reference.predict_proba(features)[:, 1].mean()
            risk = clinic.query("death", do={"drug": drug})["yes"]
            assert risk == pytest.approx(expected, abs=0.005)

    def test_intervention_uses_the_number(self):
        model = make_network(LINE).fit(make_line())
        for x in 50, 51:
            mean = model.predict({}, do={"x": x})["y"].item()
            assert mean == pytest.approx(2 * x, abs=0.2)
        with pytest.raises(ValueError, match="outside the range"):
            model.predict({}, do={"x": 150})
        mean = model.predict({}, do={"x": 150}, extrapolate=True)["y"].item()
        assert mean == pytest.approx(300, abs=1)
        with pytest.raises(ValueError, match="must be a number"):
            model.predict({}, do={"x": model.states_["x"][3]})

    def test_intervention_on_a_stratum_without_rows_raises(self, clinic_rows):
        X = clinic_rows.assign(death=pd.Categorical(["no"] * 4000, ["no", "yes"]))
        with pytest.raises(ValueError, match="Positivity fails"):
            make_network(CLINIC).fit(X).query("alarm", do={"death": "yes"})

    @pytest.mark.parametrize("fraction", [0, 0.2])
    def test_interval_has_the_width_of_logistic_regression(self, clinic_rows, fraction):
        X = mask_cells(clinic_rows[["age", "drug"]], fraction)
        model = make_network([("age", "drug")]).fit(X)
        lower, upper = model.predict_interval(
            {"age": 70}, targets=["drug"], n_networks=400
        )
        design = np.c_[np.ones(len(X.dropna())), X.dropna()["age"] - 70]
        risks = expit(1 + 0.1 * design[:, 1])
        variance = np.linalg.inv(design.T * risks * (1 - risks) @ design)[0, 0]
        expected = 2 * 1.96 * np.sqrt(variance) * expit(1) * expit(-1)
        width = (upper - lower)["drug", "yes"].item()
        assert width == pytest.approx(expected, rel=0.25)

    def test_interval_after_partial_fit_with_missing_values_raises(self, clinic_rows):
        model = make_network(CLINIC).fit(clinic_rows[:300])
        model.partial_fit(mask_cells(clinic_rows[300:400]))
        with pytest.raises(ValueError, match="partial_fit"):
            model.predict_interval({})

    def test_sampled_networks_vary(self, clinic):
        row = {"age": 70, "drug": "no"}
        risks = [m.query("death", row)["yes"] for m in clinic.sample_networks(20)]
        assert 0.005 < np.std(risks) < 0.05

    def test_explanations_use_the_numbers(self, clinic):
        row = {"age": 71.3, "drug": "yes"}
        expected = clinic.query("death", row) - clinic.query("death", {"age": 71.3})
        impact = evidence_impact(clinic, "death", row)["drug"].iloc[0]
        np.testing.assert_allclose(impact, expected, atol=1e-6)

    def test_discretize_approximates_the_network(self, clinic, tmp_path):
        discrete, row = clinic.discretize(), {"age": 60, "alarm": "yes"}
        np.testing.assert_allclose(
            discrete.query("death", row), clinic.query("death", row), atol=0.03
        )
        assert discrete.discretize() is discrete
        clinic.write(tmp_path / "model.xmlbif")
        read = BayesianNetworkEstimator.read(tmp_path / "model.xmlbif")
        np.testing.assert_allclose(read.cpts_["death"], discrete.cpts_["death"])

    def test_discretize_drops_edges_of_a_large_family(self):
        tables = {i: linear_gaussian() for i in range(5)}
        tables["y"] = linear_gaussian({0: 3, 1: 0.01, 2: 0.01, 3: 0.01, 4: 0.01})
        discrete = BayesianNetworkEstimator.from_tables(tables).discretize()
        assert discrete.dag_.has_edge(0, "y")
        assert discrete.dag_.in_degree("y") < 4
        with pytest.raises(ValueError, match="causal graph"):
            discrete.query("y", do={0: 1.0})

    def test_methods_that_need_cpts_raise(self, clinic, clinic_rows):
        with pytest.raises(ValueError, match="discretize"):
            _ = clinic.cpts_
        assert "cpts_" not in dir(clinic)
        with pytest.raises(TypeError, match="discretize"):
            table_sensitivity(clinic, "death")
        with pytest.raises(ValueError, match="discretize"):
            BayesianNetworkEstimator(prior=clinic).fit(clinic_rows)
        with pytest.raises(ValueError, match="discretize"):
            NeuralBNUnderstudy(teacher=clone(clinic)).fit(clinic_rows[:200])
        with pytest.raises(ValueError, match="do="):
            causal_effect(clinic, "drug", "death")

    @pytest.mark.parametrize("fraction", [0, 0.2])
    def test_saved_model_gives_equal_answers(self, clinic_rows, fraction, tmp_path):
        model = make_network(CLINIC).fit(mask_cells(clinic_rows[:400], fraction))
        model.save(tmp_path / "model.sknbn")
        rows = mask_cells(clinic_rows[:10])
        for copy in (
            sknbn.load(tmp_path / "model.sknbn"),
            pickle.loads(pickle.dumps(model)),
        ):
            pd.testing.assert_frame_equal(copy.predict(rows), model.predict(rows))
            pd.testing.assert_frame_equal(
                copy.predict_interval(rows[:1], n_networks=40)[0],
                model.predict_interval(rows[:1], n_networks=40)[0],
            )
