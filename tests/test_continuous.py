"""Binned continuous variables, in every method that takes a DataFrame."""

from decimal import Decimal

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.figure import Figure
from sklearn.frozen import FrozenEstimator

import sknbn
from sknbn import (
    AveragedNetworks,
    BayesianNetworkEstimator,
    NetworkClassifier,
    NetworkImputer,
    NeuralBNUnderstudy,
)
from sknbn._data import partitions
from sknbn._learning.discretization import fit_bins
from sknbn._model.binning import assign_bins
from sknbn._model.records import Records
from sknbn.causal import causal_effect
from sknbn.inspection import counterfactual_evidence, evidence_impact, information_gain
from sknbn.metrics import make_masked_scorer, sample_mae
from sknbn.plot import plot_posteriors

EDGES = [("age", "ill"), ("age", "pressure"), ("ill", "rate"), ("ill", "cost")]


def sample_patients(n_rows, seed=0):
    """Sample integer ages, a linear pressure, a shifted rate and a mostly zero cost."""
    rng = np.random.default_rng(seed)
    age = rng.integers(20, 90, n_rows)
    ill = rng.random(n_rows) < np.where(age > 62, 0.8, 0.1)
    columns = {
        "age": age,
        "ill": np.where(ill, "yes", "no"),
        "pressure": 100 + age / 2 + rng.normal(0, 5, n_rows),
        "rate": rng.normal(70 + 15 * ill, 10).round().astype(int),
        "cost": ill * rng.lognormal(5, 1, n_rows),
    }
    return pd.DataFrame(columns)


@pytest.fixture(scope="module")
def X():
    return sample_patients(1000)


@pytest.fixture(scope="module")
def model(X):
    return BayesianNetworkEstimator(EDGES).fit(X)


def fit_column(column, **params):
    return BayesianNetworkEstimator([], **params).fit(pd.DataFrame({"x": column}))


def find_bin(model, name, number):
    (result,) = (state for state in model.states_[name] if number in state)
    return result


class TestColumnDetection:
    def test_fit_bins_integers_with_many_values(self):
        states = fit_column(np.resize(np.arange(71, 162), 303)).states_["x"]
        assert 3 < len(states) < 20
        assert (states[0].left, states[-1].right) == (-np.inf, np.inf)
        assert pd.IntervalIndex(states).is_non_overlapping_monotonic

    def test_fit_keeps_few_or_categorical_numbers_as_labels(self):
        assert fit_column(range(20)).states_["x"] == [*range(20)]
        assert fit_column(pd.Categorical(range(200))).states_["x"] == [*range(200)]
        assert isinstance(fit_column(range(21)).states_["x"][0], pd.Interval)

    @pytest.mark.parametrize("dtype", ["Int64", "float32", object, "int64[pyarrow]"])
    def test_fit_accepts_any_numeric_dtype(self, X, dtype):
        column = X["age"].mask(X.index < 5)
        assert fit_column(column.astype(dtype)).states_ == fit_column(column).states_

    def test_fit_accepts_decimals_and_blanks(self):
        column = [Decimal(i) / 4 for i in range(40)]
        assert (
            fit_column([*column, " "]).states_ == fit_column(np.arange(40) / 4).states_
        )

    @pytest.mark.parametrize("dtype", [int, str, "category"])
    def test_measurements_bins_named_column(self, dtype):
        named = fit_column(pd.Series([1, 2, 2, 7]).astype(dtype), measurements=["x"])
        assert [state.right for state in named.states_["x"]] == [1.5, 4, np.inf]

    def test_measurements_accepts_constant_column(self):
        constant = fit_column([3.5, 3.5, None], measurements="x")
        assert constant.predict({})["x"].item() == 3.5

    @pytest.mark.parametrize(
        ("column", "named", "message"),
        [
            ([*range(30), np.inf], None, "'x' is a measurement, but inf is not"),
            ([*map(str, range(30)), "?"] * 3, None, r"numbers, but also '\?'"),
            ([*map(str, range(300))], None, "name it in measurements="),
            (["1.5", "2,5"], ["x"], "'2,5' is not a finite number"),
            ([True, False], ["x"], "True is not a finite number"),
            (pd.date_range("2020", periods=30).astype(str), None, "convert dates"),
            ([pd.Timestamp("2020"), 5], ["x"], "holds dates or durations"),
            ([None, None], ["x"], "'x' has no value"),
            ([1, 2], ["X"], "measurements names 'X'.*'x'"),
        ],
    )
    def test_fit_rejects_non_numeric_values(self, column, named, message):
        with pytest.raises(ValueError, match=message):
            fit_column(column, measurements=named)

    def test_sample_weight_equals_repeated_rows_in_any_order(self, X):
        rows, weights = X[:200], np.arange(200) % 3
        weighted = BayesianNetworkEstimator(EDGES).fit(rows, sample_weight=weights)
        repeated = rows.loc[rows.index.repeat(weights)].iloc[::-1, ::-1]
        repeated = BayesianNetworkEstimator(EDGES).fit(repeated)
        assert weighted.states_ == repeated.states_
        first, second = (
            m.predict({"age": 30})[X.columns] for m in (weighted, repeated)
        )
        pd.testing.assert_frame_equal(first, second)


class TestEvidence:
    @pytest.mark.parametrize("age", [75, 75.25, "75", " 7.5e1", Decimal(75), -1e300])
    def test_query_maps_number_to_its_bin(self, model, age):
        expected = model.query("ill", {"age": find_bin(model, "age", float(age))})
        assert model.query("ill", {"age": age}).equals(expected)
        batch = pd.DataFrame({"age": [age, None, 30]})
        np.testing.assert_allclose(model.predict_proba(batch)["ill"].iloc[0], expected)

    @pytest.mark.parametrize("dtype", [object, str])
    def test_predict_proba_accepts_numbers_as_objects_or_text(self, model, X, dtype):
        rows = X.drop(columns="ill").mask(X["age"] > 80, axis=0)
        expected = model.predict_proba(rows)
        assert model.predict_proba(rows.astype(dtype)).equals(expected)

    def test_predict_proba_accepts_numbers_intervals_and_blanks_in_one_column(
        self, model
    ):
        state = find_bin(model, "age", 50)
        rows = pd.DataFrame({"age": [50, "50", state, " ", None]})
        answers = model.predict_proba(rows, targets="age")["age"][state]
        assert (answers == 1).tolist() == [True, True, True, False, False]
        for invalid in "old", 10**400:
            with pytest.raises(ValueError, match=f"{invalid!r} is not a finite number"):
                model.predict_proba(pd.DataFrame({"age": [50, invalid]}, dtype=object))

    def test_query_accepts_sets_and_interventions(self, model):
        young, old = find_bin(model, "age", 25), find_bin(model, "age", 80)
        answer = model.query("age", {"age": {25, 25.1, 80}})
        assert set(answer.index[answer > 0]) == {young, old}
        np.testing.assert_allclose(
            model.query("ill", do={"age": 80}), model.cpts_["ill"].loc[old]
        )

    @pytest.mark.parametrize("age", ["old", np.inf, True, pd.Timestamp("2020")])
    def test_predict_proba_rejects_non_numeric_evidence(self, X, model, age):
        classifier = NetworkClassifier(FrozenEstimator(model))
        classifier.fit(X.drop(columns="ill"), X["ill"])
        for predict_proba in model.predict_proba, classifier.predict_proba:
            for evidence in {"age": age}, pd.DataFrame({"age": [age]}):
                with pytest.raises(ValueError, match="'age' is a measurement, but"):
                    predict_proba(evidence)

    @pytest.mark.parametrize("n_rows", [1, 25])
    def test_declared_intervals_accept_numbers_in_any_batch(self, X, n_rows):
        ages = pd.cut(X["age"], [0, 40, 62, 100]).to_frame()
        network = BayesianNetworkEstimator([("age", "ill")], prior="mle")
        classifier = NetworkClassifier(network).fit(ages, X["ill"])
        ill = X["ill"] == "yes"
        for first, expected in (63, ill[X["age"] > 62].mean()), (101, ill.mean()):
            rows = pd.DataFrame({"age": first + np.arange(n_rows)})
            np.testing.assert_allclose(classifier.predict_proba(rows)[:, 1], expected)

    @pytest.mark.parametrize("right", [True, False])
    def test_declared_intervals_keep_their_closed_side(self, right):
        declared = fit_column(pd.cut([1, 3], [0, 2, 4], right=right))
        for evidence in {"x": 2}, pd.DataFrame({"x": [2]}):
            assert declared.query("x", evidence).tolist() == [right, not right]
        with pytest.raises(ValueError, match="Unknown label 5"):
            declared.query("x", {"x": 5})

    def test_with_codes_drops_number_of_masked_value(self, model, X):
        evidence = model.reader_.read(X[:3]).evidence
        codes = evidence.codes.copy()
        codes[0, 1] = -1
        numbers = evidence.with_codes(codes).take(np.array([1, 2])).numbers[0]
        np.testing.assert_array_equal(numbers, [np.nan, X["age"][2]])


class TestNumericOutput:
    def test_predict_returns_posterior_mean(self, model, X):
        evidence = {"age": 77.25, "rate": 2**60 + 1}
        means = X["pressure"].groupby(
            pd.cut(X["pressure"], model.cpts_["pressure"].columns)
        )
        expected = (
            model.query("pressure", evidence).to_numpy() @ means.mean().to_numpy()
        )
        filled = model.predict(evidence)
        assert filled["pressure"].item() == pytest.approx(expected)
        assert {name: filled[name].item() for name in evidence} == evidence

    @pytest.mark.parametrize("network", [None, AveragedNetworks(n_graphs=2)])
    def test_imputer_keeps_observed_values(self, X, network):
        incomplete = X[:300].mask(np.random.default_rng(0).random((300, 5)) < 0.1)
        filled = NetworkImputer(network).fit(incomplete).transform(incomplete)
        numbers, is_missing = X.columns.drop("ill"), incomplete["pressure"].isna()
        assert filled[numbers].mask(incomplete.isna()).equals(incomplete[numbers])
        errors = (filled["pressure"] - X["pressure"][:300])[is_missing]
        assert np.sqrt(np.mean(errors**2)) < 0.75 * X["pressure"].std()

    def test_sample_preserves_integers_point_masses_and_tails(self, model, X):
        samples = model.sample(50_000, random_state=0)
        assert samples.dtypes.drop("ill").equals(X.dtypes.drop("ill"))
        for statistic in lambda x: (x == 0).mean(), np.mean, lambda x: x.quantile(0.99):
            assert statistic(samples["cost"]) == pytest.approx(
                statistic(X["cost"]), 0.1
            )
        assert samples["age"].between(20, 89).all()

    def test_sample_keeps_evidence_values(self, model):
        evidence = pd.DataFrame({"age": [30.5, None]})
        ages = model.sample(3, evidence, random_state=0)["age"]
        assert ages[:3].tolist() == [30.5] * 3
        assert ages[3:].between(20, 89).all()
        assert model.sample(0, evidence).empty

    @given(
        st.lists(st.floats(-1e300, 1e300) | st.sampled_from([0.0, 1.0]), min_size=1),
        st.integers(2, 16),
    )
    def test_fit_bins_is_consistent_for_any_floats(self, numbers, n_bins):
        x, weights = np.array(numbers), np.ones(len(numbers))
        rows = Records((), np.empty((0, len(x)), np.int8), weights)
        (result,) = fit_bins([x], [n_bins], rows)
        result.validate()
        codes = assign_bins(x, result.bin_edges)
        samples = result.sample_values(codes, np.random.default_rng(0))
        assert (assign_bins(samples, result.bin_edges) == codes).all()
        np.testing.assert_allclose(
            result.compute_rebinning_matrix(np.unique(x)).sum(0), 1
        )


class TestScore:
    def test_score_is_independent_of_bin_edges(self):
        x = np.random.default_rng(0).normal(size=(2, 20_000, 1))
        small_model, large_model = (
            BayesianNetworkEstimator([]).fit(x[0, :n]) for n in (500, None)
        )
        for fitted in small_model, large_model:
            assert fitted.score(x[1]) == pytest.approx(np.log(0.1), abs=0.03)

    def test_score_is_finite_out_of_range_and_prefers_true_graph(self, model, X):
        assert np.isfinite(model.score(X.assign(cost=-X["cost"], age=X["age"] + 99)))
        empty_model, test = BayesianNetworkEstimator([]).fit(X), sample_patients(500, 1)
        for metric in "log_loss", "brier", "accuracy":
            scorer = make_masked_scorer(metric)
            assert scorer(model, test) > scorer(empty_model, test)

    def test_sample_mae_rejects_different_bin_edges(self, model):
        assert sample_mae(model, model, 50) == 0
        with pytest.raises(ValueError, match="at different points"):
            sample_mae(
                BayesianNetworkEstimator([]).fit(sample_patients(100)), model, 50
            )


class TestIntegration:
    def test_save_and_load_preserve_bins(self, model, tmp_path):
        model.save(tmp_path / "model.sknbn")
        loaded = sknbn.load(tmp_path / "model.sknbn")
        assert loaded.states_ == model.states_
        assert loaded.sample(9, random_state=0).equals(model.sample(9, random_state=0))

    @pytest.mark.parametrize(
        "field", ["bin_edges", "frequencies", "means", "quantiles"]
    )
    def test_load_rejects_damaged_bins(self, X, tmp_path, field):
        model = fit_column(X["age"])
        getattr(model.schema_.measurements["x"], field)[0] += 50
        model.save(tmp_path / "model.sknbn")
        with pytest.raises(ValueError, match="damaged"):
            sknbn.load(tmp_path / "model.sknbn")

    def test_dask_matches_pandas(self, model, X):
        distributed = BayesianNetworkEstimator(EDGES).fit(dd.from_pandas(X, 3))
        assert distributed.states_ == model.states_
        lazy = distributed.predict_proba(dd.from_pandas(X[["age"]], 2))
        np.testing.assert_allclose(lazy.compute(), model.predict_proba(X[["age"]]))

    def test_dask_fit_bins_mostly_missing_column(self, X, monkeypatch):
        monkeypatch.setattr(partitions, "SAMPLE_ROWS", 1)
        table = dd.from_pandas(X.assign(rare=X["age"][:2]), 2)
        distributed = BayesianNetworkEstimator([], measurements=["rare"]).fit(table)
        assert len(distributed.states_["rare"]) == 2

    def test_partial_fit_keeps_first_bin_edges(self, X):
        model = BayesianNetworkEstimator(EDGES).partial_fit(X[:200])
        states = model.states_
        assert model.partial_fit(X[200:]).states_ == states
        binned = {n: pd.cut(X[n], pd.Index(states[n])) for n in X.columns.drop("ill")}
        batch_model = BayesianNetworkEstimator(EDGES).fit(X.assign(**binned))
        np.testing.assert_allclose(
            model.predict_proba({}), batch_model.predict_proba({})
        )

    def test_partial_fit_rejects_continuous_column_first_read_as_labels(self, X):
        with pytest.raises(ValueError, match="measurements= from the first batch"):
            fit_column(X["age"][:10]).partial_fit(pd.DataFrame({"x": X["age"]}))

    def test_prior_network_keeps_its_bins(self, model):
        updated = BayesianNetworkEstimator(prior=model, equivalent_sample_size=1000)
        updated.fit(sample_patients(10, 1)).partial_fit(sample_patients(50, 2))
        assert updated.states_ == model.states_
        old, new = (m.predict({"age": 80})["pressure"].item() for m in (model, updated))
        assert new == pytest.approx(old, abs=1)

    def test_distilled_understudy_predicts_numbers(self, model):
        student = NeuralBNUnderstudy(
            strategy="distill", teacher=FrozenEstimator(model), max_steps=1
        )
        student.fit(sample_patients(10, 1))
        pd.testing.assert_frame_equal(
            *(m.predict({"age": 80}) for m in (student, model))
        )

    def test_inspection_functions_accept_numbers(self, model):
        patient = {"age": 30, "rate": 72.5}
        impact = evidence_impact(model, "ill", patient)["age", "yes"].item()
        both, one = (model.query("ill", e)["yes"] for e in (patient, {"rate": 72.5}))
        assert impact == pytest.approx(both - one)
        assert information_gain(model, "ill", patient).iloc[0].idxmax() == "cost"
        result = counterfactual_evidence(model, "ill", patient, candidates="age")
        assert result["changes"].item()["age"].right > 62

    def test_causal_effect_is_indexed_by_bins(self, model):
        effect = causal_effect(model, "age", "ill")["yes"]
        assert effect.loc[80] - effect.loc[30] == pytest.approx(0.7, abs=0.12)

    def test_plot_posteriors_labels_bins(self, model):
        ax = Figure().subplots()
        plot_posteriors(model, {"age": 25}, max_states=2, ax=ax)
        name, low, mark, high = (text.get_text() for text in ax.texts[:4])
        assert (name, low[0], mark, high) == ("age", "≤", "observed", f">{low[1:]}")


def test_fit_finds_threshold_among_many_columns():
    X = pd.DataFrame(np.random.default_rng(0).normal(size=(600, 90)))
    model = BayesianNetworkEstimator([], prior="k2").fit(X.assign(ill=X[70] > 0.9))
    edges = np.array([find_bin.right for find_bin in model.states_[70]])
    assert np.abs(edges - 0.9).min() < 0.06
