"""Quantiles, ranges, densities, dates and unseen numbers, on every kind of model."""

from dataclasses import dataclass

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from sklearn.frozen import FrozenEstimator

import sknbn
from sknbn import (
    AveragedNetworks,
    BayesianNetworkEstimator,
    NetworkClassifier,
    NetworkImputer,
    NetworkRegressor,
    NeuralBNUnderstudy,
)
from sknbn._inference.base import Inference
from sknbn._inference.mixture import Mixture
from sknbn.inspection import evidence_impact
from sknbn.metrics import make_masked_scorer
from sknbn.plot import plot_posteriors

EDGES = [("smokes", "cigarettes"), ("age", "price")]
SMALL_PARAMS = {"max_steps": 5, "hidden_size": 4, "random_state": 0}


@pytest.fixture(scope="module")
def X():
    rng = np.random.default_rng(0)
    smokes, age = rng.random(1000) < 0.8, rng.integers(20, 90, 1000)
    columns = {
        "smokes": np.where(smokes, "yes", "no"),
        "cigarettes": smokes * rng.integers(1, 40, 1000),
        "age": age,
        "price": (age + rng.normal(0, 10, 1000)).round(2),
    }
    return pd.DataFrame(columns)


@pytest.fixture(scope="module")
def model(X):
    return BayesianNetworkEstimator(EDGES).fit(X)


@pytest.fixture(scope="module", params=["exact", "averaged", "understudy"])
def any_model(request, X, model):
    if request.param == "averaged":
        return AveragedNetworks([EDGES, EDGES[:1]]).fit(X)
    if request.param == "understudy":
        return NeuralBNUnderstudy(EDGES, **SMALL_PARAMS).fit(X[:300])
    return model


def save_and_load(model, directory):
    model.save(directory / "model.sknbn")
    return sknbn.load(directory / "model.sknbn")


class TestQuantiles:
    def test_predict_quantiles_matches_samples(self, model):
        evidence, levels = {"age": 50}, [0.05, 0.5, 0.95]
        result = model.predict_quantiles(evidence).iloc[0]
        samples = model.sample(20_000, evidence, random_state=0)
        assert result.index.names == ["variable", "quantile"]
        assert result["age"].tolist() == [50] * 3
        assert_allclose(result["price"], samples["price"].quantile(levels), atol=0.7)

    @pytest.mark.parametrize("quantiles", [0, [0.5, 1], [], "median", np.nan])
    def test_predict_quantiles_rejects_invalid_levels(self, model, quantiles):
        with pytest.raises(ValueError, match="quantiles must be"):
            model.predict_quantiles({}, quantiles)

    def test_predict_quantiles_rejects_discrete_target(self, model):
        with pytest.raises(ValueError, match="among the continuous variables"):
            model.predict_quantiles({}, targets="smokes")

    def test_predict_quantiles_follows_on_impossible(self, X):
        model = BayesianNetworkEstimator(EDGES, prior="mle").fit(X)
        evidence = {"smokes": "no", "cigarettes": 30}
        with pytest.raises(sknbn.ImpossibleEvidenceError):
            model.predict_quantiles(evidence)
        result = model.set_params(on_impossible="nan").predict_quantiles(evidence)
        assert result["age"].isna().all(axis=None)
        result = model.set_params(on_impossible="marginal").predict_quantiles(evidence)
        assert_allclose(result["age"], model.predict_quantiles({})["age"])


class TestRanges:
    @pytest.mark.parametrize("bounds", [(30.5, 31), (5, 60), (500, np.inf)])
    def test_results_lie_within_range(self, any_model, bounds):
        evidence = {"price": (interval := pd.Interval(*bounds))}
        values = [
            *any_model.predict(evidence)["price"],
            *any_model.predict_quantiles(evidence)["price"].iloc[0],
            *any_model.sample(50, evidence, random_state=0)["price"],
        ]
        assert all(value in interval for value in values)

    @pytest.mark.parametrize("closed", ["both", "right"])
    def test_range_matches_training_rows(self, model, X, closed):
        evidence = {"cigarettes": (interval := pd.Interval(0, 7, closed))}
        rows = X[[value in interval for value in X["cigarettes"]]]
        probability = np.exp(model.score_samples(evidence))
        assert probability == pytest.approx(len(rows) / len(X), abs=0.02)
        assert model.query("smokes", evidence)["no"] == pytest.approx(
            rows["smokes"].eq("no").mean(), abs=0.04
        )

    def test_column_mixes_ranges_states_and_numbers(self, model):
        cells = [pd.Interval(30, 45), model.states_["age"][1], 50, None, {25, 80}]
        expected = pd.concat([model.predict({"age": cell}) for cell in cells])
        result = model.predict(pd.DataFrame({"age": cells}))
        assert_allclose(result[["age", "price"]], expected[["age", "price"]])

    @pytest.mark.parametrize(
        "interval",
        [pd.Interval(3, 3), pd.interval_range(pd.Timestamp(0), periods=1)[0]],
    )
    def test_query_rejects_invalid_range(self, model, interval):
        with pytest.raises(ValueError, match="A range of 'age' must be"):
            model.query("price", {"age": interval})


class TestDensity:
    def test_density_integrates_to_one(self, model):
        grid = np.arange(-300, 400, 0.02)
        density = np.exp(model.score_samples(pd.DataFrame({"price": grid})))
        assert density.sum() * 0.02 == pytest.approx(1, abs=0.005)

    def test_outlier_scores_below_every_training_row(self, any_model, X):
        scores = any_model.score_samples(X[:2].assign(age=[9999, -9999]))
        assert np.isfinite(scores).all()
        assert scores.max() < any_model.score_samples(X[:300]).min()


class TestValues:
    def test_predict_means_agree_with_labels(self, model):
        smoker, other = (model.predict(e).iloc[0] for e in ({}, {"smokes": "no"}))
        assert smoker["smokes"] == "yes"
        assert smoker["cigarettes"] == pytest.approx(20, abs=1)
        assert other["cigarettes"] < 0.5

    def test_predict_is_tractable_with_many_missing_labels(self, X):
        labels = {age: X["age"] > age for age in range(30, 70)}
        model = BayesianNetworkEstimator([("age", x) for x in labels], prior="k2")
        model.fit(pd.DataFrame({"age": X["age"], **labels}))
        assert model.predict({}).notna().all(axis=None)

    def test_predict_applies_intervention(self, model):
        result = model.predict({}, do={"price": 20.5}).iloc[0]
        assert result["price"] == 20.5
        assert result["age"] == pytest.approx(model.predict({})["age"].item())

    @pytest.mark.parametrize("dtype", ["float32", "float64"])
    def test_sample_has_resolution_of_column(self, X, dtype):
        model = BayesianNetworkEstimator([]).fit(X[["price"]].astype(dtype))
        prices = model.sample(100, random_state=0)["price"]
        assert prices.equals(prices.round(2))
        assert not prices.equals(prices.round(1))

    @pytest.mark.parametrize("dtype", ["Int64", "float32", "Float64", "int32[pyarrow]"])
    def test_imputer_keeps_dtype_in_every_batch(self, X, dtype):
        rows = X[["age"]].assign(decade=X["age"] // 10).astype(dtype)[:200]
        rows.iloc[0, 0] = rows.iloc[1, 1] = None
        imputer = NetworkImputer().fit(rows)
        for batch in rows[:2], rows[2:], (rows[2:4] + 100).astype(dtype):
            imputed = imputer.transform(batch)
            assert imputed.dtypes.equals(rows.dtypes)
            assert imputed.notna().all(axis=None)

    def test_unique_values_are_neither_stored_nor_sampled(self):
        accounts = np.random.default_rng(0).integers(10**7, 10**8, 100)
        model = BayesianNetworkEstimator([]).fit(pd.DataFrame({"account": accounts}))
        variable = model.schema_.measurements["account"]
        samples = model.sample(1000, random_state=0)["account"]
        numbers = [*variable.quantiles.flat, *variable.means, *variable.bin_edges]
        assert not np.isin([*numbers, *samples], accounts).any()


class TestTimes:
    @pytest.fixture(params=["naive", "zone", "duration", "objects"])
    def rows(self, request):
        days = pd.Series(pd.to_timedelta(np.arange(200) * 3, unit="D"))
        dates = pd.Timestamp("2020-01-01") + days
        columns = {
            "naive": dates,
            "zone": dates.dt.tz_localize("Europe/Rome"),
            "duration": days,
            "objects": dates.dt.date,
        }
        late = np.arange(200) >= 100
        return pd.DataFrame(
            {"time": columns[request.param], "late": late, "x": range(200)}
        )

    def test_times_are_evidence_and_results(self, rows, tmp_path):
        model = BayesianNetworkEstimator([("late", "time")]).fit(rows)
        model, times = save_and_load(model, tmp_path), rows["time"]
        assert model.query("late", {"time": times[190]})[True] > 0.9
        assert model.query("late", {"time": str(times[10])})[True] < 0.1
        assert model.predict_proba(rows[:3]).shape[0] == 3
        times = pd.to_datetime(times) if times.dtype == object else times
        assert sum(times[50] in state for state in model.states_["time"]) == 1
        assert times[140] < model.predict({"late": True})["time"].item() < times[160]
        assert model.predict(rows)["time"].tolist() == times.tolist()
        evidence = {"time": (interval := pd.Interval(times[20], times[30]))}
        assert all(x in interval for x in model.sample(9, evidence)["time"])
        assert model.predict_quantiles(evidence)["time", 0.5].item() in interval
        with pytest.raises(ValueError, match="holds dates or durations"):
            model.query("late", {"time": 2020})

    def test_plot_posteriors_labels_bins_with_dates(self):
        dates = pd.DataFrame({"time": pd.date_range("2020", periods=200)})
        ax = Figure().subplots()
        plot_posteriors(BayesianNetworkEstimator([]).fit(dates), {}, ax=ax)
        assert ax.texts[1].get_text().startswith("≤ 2020-0")

    def test_times_work_in_every_kind_of_fit(self, rows):
        model = BayesianNetworkEstimator([("late", "time")]).fit(rows)
        models = [
            BayesianNetworkEstimator(prior=model).fit(rows).partial_fit(rows),
            NeuralBNUnderstudy(
                teacher=FrozenEstimator(model), strategy="distill", **SMALL_PARAMS
            ).fit(rows),
        ]
        if rows["time"].dtype != object:
            models.append(BayesianNetworkEstimator([]).fit(dd.from_pandas(rows, 2)))
        assert all(other.states_ == model.states_ for other in models)
        incomplete = rows.assign(time=rows["time"].mask(rows.index == 5))
        assert NetworkImputer().fit_transform(incomplete)["time"].notna().all()


class TestUnseenNumbers:
    @pytest.fixture
    def doses(self):
        dose = np.resize([5, 10, 20, 40, 80], 200)
        return pd.DataFrame({"dose": dose, "level": 3 * dose})

    def test_imputer_interpolates_unseen_number(self, doses, tmp_path):
        imputer = save_and_load(NetworkImputer().fit(doses), tmp_path)
        rows = pd.DataFrame({"dose": [79.5, 11, 1000] * 10, "level": np.nan})
        imputed = imputer.transform(rows)
        assert imputed["dose"].equals(rows["dose"])
        assert imputed["level"][:3].tolist() == [240, 30, 240]

    def test_classifier_interpolates_unless_declared(self, doses):
        y, rows = doses["dose"].gt(30).rename("high"), pd.DataFrame({"dose": [40, 41]})
        classifier = NetworkClassifier().fit(doses[["dose"]], y)
        assert_allclose(*classifier.predict_proba(rows), atol=0.01)
        impact = evidence_impact(classifier, "high", rows)
        assert_allclose(*impact.to_numpy(), atol=0.01)
        classifier.fit(doses[["dose"]].astype("category"), y)
        assert classifier.predict_proba(rows)[1, 1] == pytest.approx(0.4, abs=0.01)

    def test_scorer_uses_unseen_numbers(self, doses):
        model, scorer = BayesianNetworkEstimator().fit(doses), make_masked_scorer()
        shifted = doses.assign(dose=doses["dose"] + 0.001)
        assert scorer(model, shifted) == pytest.approx(scorer(model, doses), abs=0.01)

    def test_network_rejects_unseen_number_but_accepts_range(self, doses):
        model = BayesianNetworkEstimator().fit(doses)
        with pytest.raises(ValueError, match="Unknown label 41"):
            model.query("level", {"dose": 41})
        expected = model.query("level", {"dose": {20, 40}})
        assert model.query("level", {"dose": pd.Interval(10, 41)}).equals(expected)


class TestRegressor:
    def test_predict_returns_plain_posterior_mean(self, X, model):
        features, y = X.drop(columns="cigarettes"), X["cigarettes"]
        regressor = NetworkRegressor(FrozenEstimator(model)).fit(features, y)
        assert regressor.predict({"age": 30}) == pytest.approx(y.mean(), abs=0.2)

    @pytest.mark.parametrize("network", [None, NeuralBNUnderstudy(**SMALL_PARAMS)])
    def test_target_with_few_values_is_continuous(self, X, network, tmp_path):
        features, y = (
            X[["price"]][:200],
            (X["age"][:200] // 20).mask(X.index[:200] == 0),
        )
        regressor = NetworkRegressor(network).fit(features, y)
        predicted = regressor.predict(features)
        assert (predicted % 1 != 0).any()
        assert regressor.score(features, y) > 0.4
        assert regressor.predict_quantiles(features, [0.1, 0.9]).shape == (200, 2)
        assert np.isfinite(make_masked_scorer()(regressor, features, y))
        assert_allclose(save_and_load(regressor, tmp_path).predict(features), predicted)

    def test_fit_passes_target_to_default_search(self, X):
        regressor = NetworkRegressor().fit(X[["price"]], X["age"])
        assert regressor.estimator_.search_.target == "age"

    def test_fit_rejects_discrete_target_of_frozen_network(self, X, model):
        with pytest.raises(ValueError, match="is a discrete variable"):
            NetworkRegressor(FrozenEstimator(model)).fit(X[["age"]], X["smokes"])


@dataclass
class OverridingInference(Inference):
    """Overrides `compute_quantiles`, so that a mixture queries each member."""

    inner: Inference
    sizes = property(lambda self: self.inner.sizes)
    compute_marginals = property(lambda self: self.inner.compute_marginals)
    log_likelihood = property(lambda self: self.inner.log_likelihood)
    sample = property(lambda self: self.inner.sample)
    compute_map = property(lambda self: self.inner.compute_map)
    compute_quantiles = property(lambda self: self.inner.compute_quantiles)


def test_mixture_of_overriding_members_matches_binned_mixture(X, model):
    members = [model.inference_, BayesianNetworkEstimator([]).fit(X).inference_]
    log_weights, continuous = np.log([0.7, 0.3]), model.schema_.continuous
    evidence = model.reader_.read(X[["age"]][:3]).evidence
    results = []
    for engines in members, [*map(OverridingInference, members)]:
        mixture, rng = Mixture(engines, log_weights), np.random.default_rng(0)
        prices = mixture.sample_values(evidence, 5000, continuous, rng)[1][3]
        quantiles = mixture.compute_quantiles(evidence, continuous, np.array([0.5]))
        means = mixture.compute_means(evidence, continuous)
        scores = mixture.compute_log_density(evidence, None, continuous)
        results.append([prices.mean(), *quantiles[-1, 0], *means[-1], *scores])
    assert_allclose(*results, rtol=0.03)
