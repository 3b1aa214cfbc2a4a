"""Context fitted to skewed, duplicated, weighted and correlated columns."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit, softmax
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.metrics import log_loss
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler

import sknbn
from sknbn import BayesianNetworkEstimator


def fit_context_model(rows, transformer=None, weights=None, **transformers):
    """Fit the variable "ill", with every other column as context."""
    context = dict.fromkeys(rows.columns.drop("ill"), transformer or StandardScaler())
    model = BayesianNetworkEstimator([], context=context | transformers, random_state=0)
    return model.fit(rows, sample_weight=weights)


def predict_risk(model, **columns):
    return model.predict_proba(pd.DataFrame(columns))["ill", 1].to_numpy()


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def ill(rng):
    return rng.integers(2, size=2000)


@pytest.mark.parametrize("seed", range(4))
def test_fit_extrapolates_along_long_tail(ill, seed):
    level = np.exp(2 * np.random.default_rng(seed + 1).normal(1.5 * ill))
    model = fit_context_model(pd.DataFrame({"ill": ill, "level": level}))
    assert predict_risk(model, level=np.geomspace(1e3, 1e5, 50)).min() > 0.8


def test_fit_handles_mostly_zero_column(rng, ill):
    level = (rng.random(2000) < 0.08) * rng.lognormal(3 + 2 * ill, 0.7)
    rows = pd.DataFrame({"ill": ill, "level": level})
    model = fit_context_model(rows, FunctionTransformer(np.log1p))
    assert_allclose(predict_risk(model, level=[0, 10, 300]), [0.5, 0, 1], atol=0.06)


def test_fit_ignores_identifier_in_each_note(rng, ill):
    symptoms = np.where(rng.random(2000) < np.where(ill, 0.9, 0.1), "Has fever.", "")
    notes = [f"Patient id{i} seen today. {f}" for i, f in enumerate(symptoms)]
    model = fit_context_model(
        pd.DataFrame({"ill": ill, "note": notes}), TfidfVectorizer()
    )
    new = ["Patient new seen today.", "Patient new seen today. Has fever."]
    assert_allclose(predict_risk(model, note=new), [0.1, 0.9], atol=0.05)


def make_noise_column(kind, rng, n):
    """Return an uninformative column, and a transformer for it."""
    words = [" ".join(row) for row in rng.integers(100, 999, (n, 8)).astype(str)]
    return {
        "numbers": (rng.normal(size=n), StandardScaler()),
        "ages": (rng.integers(20, 90, n), StandardScaler()),
        "wards": (rng.integers(5, size=n), OneHotEncoder()),
        "notes": (words, TfidfVectorizer()),
    }[kind]


@pytest.mark.parametrize("n_copies", [3, 10, 100])
@pytest.mark.parametrize("kind", ["numbers", "ages", "wards", "notes"])
def test_fit_ignores_noise_in_copied_rows(rng, ill, kind, n_copies):
    column, transformer = make_noise_column(kind, rng, 300)
    rows = pd.DataFrame({"ill": ill[:300], "noise": column})
    for model in (
        fit_context_model(rows.loc[rows.index.repeat(n_copies)], transformer),
        fit_context_model(rows, transformer, np.full(300, n_copies)),
    ):
        assert_allclose(predict_risk(model, noise=column), model.query("ill")[1])


@pytest.mark.parametrize(("kind", "size"), [("notes", 2), ("numbers", 20)])
def test_fit_ignores_noise_in_bootstrap_sample(rng, ill, kind, size):
    column, transformer = make_noise_column(kind, rng, 300)
    rows = pd.DataFrame({"ill": ill[:300], "noise": column})
    model = fit_context_model(
        rows.sample(frac=size, replace=True, random_state=0), transformer
    )
    assert_allclose(predict_risk(model, noise=column), model.query("ill")[1])


def test_fit_ignores_noise_with_upweighted_rare_class(rng):
    ill, (notes, transformer) = (
        1 * (rng.random(400) < 0.1),
        make_noise_column("notes", rng, 400),
    )
    model = fit_context_model(
        pd.DataFrame({"ill": ill, "note": notes}), transformer, 1 + 11 * ill
    )
    assert_allclose(predict_risk(model, note=notes), model.query("ill")[1])


def test_fit_rescales_weights_that_sum_to_one(rng, ill):
    rows = pd.DataFrame({"ill": ill, "level": rng.normal(2 * ill)})
    models = (
        fit_context_model(rows, weights=weights)
        for weights in (None, np.full(2000, 1 / 2000))
    )
    assert_allclose(
        *(predict_risk(model, level=[0, 1, 2]) for model in models), atol=1e-3
    )


def test_fit_treats_round_counts_as_independent_records():
    rows = pd.DataFrame({"ill": [0, 0, 1, 1], "note": ["cool", "hot"] * 2})
    model = fit_context_model(rows, TfidfVectorizer(), [900, 100, 100, 900])
    assert_allclose(predict_risk(model, note=["cool", "hot"]), [0.1, 0.9], atol=0.01)


def test_fit_keeps_signal_in_copied_rows(rng, ill):
    rows = pd.DataFrame({"ill": ill, "level": rng.normal(2 * ill)})
    copied = rows.loc[rows.index.repeat(10)]
    a, b = (
        predict_risk(fit_context_model(table), level=[0, 1, 2])
        for table in (rows, copied)
    )
    assert_allclose(a, b, atol=0.005)
    assert_allclose(a, expit([-2, 0, 2]), atol=0.05)


@pytest.mark.parametrize("n_rows", [1, 2, 5])
def test_fit_learns_nothing_from_few_rows(n_rows):
    rows = pd.DataFrame({"ill": [0, 1] * 5, "level": [0.0, 1.0] * 5})
    rows.loc[n_rows:, "level"] = np.nan
    model = fit_context_model(rows)
    assert_allclose(predict_risk(model, level=[0, 1]), 0.5)


def test_fit_ignores_noise_with_survey_weights(rng, ill):
    rows = pd.DataFrame({"ill": ill, "age": rng.integers(20, 90, 2000)})
    model = fit_context_model(rows, weights=rng.lognormal(6, 0.5, 2000))
    assert_allclose(
        predict_risk(model, age=range(20, 90)), model.query("ill")[1], atol=1e-6
    )


def test_fit_learns_boilerplate_among_free_text(rng, ill):
    words = [" ".join(w) for w in rng.integers(100, 999, (2000, 8)).astype(str)]
    notes = np.where(ill | (rng.random(2000) < 0.25), words, "No complaints.")
    model = fit_context_model(
        pd.DataFrame({"ill": ill, "note": notes}), TfidfVectorizer()
    )
    predictions = predict_risk(
        model, note=["No complaints.", "100 200 300 400 500 600 700 800"]
    )
    assert_allclose(predictions, [0, 0.8], atol=0.1)


@pytest.mark.parametrize("n_wards", [2, 40])
def test_fit_on_counts_matches_repeated_rows(rng, n_wards):
    probabilities, ward = (
        np.linspace(0.1, 0.9, n_wards),
        rng.integers(n_wards, size=8000),
    )
    rows = pd.DataFrame(
        {"ill": 1 * (rng.random(8000) < probabilities[ward]), "ward": ward}
    )
    counts = rows.value_counts(sort=False)
    distinct = counts.index.to_frame(index=False)
    repeated = distinct.loc[distinct.index.repeat(counts)]
    a, b = (
        predict_risk(
            fit_context_model(table, OneHotEncoder(), weights), ward=range(n_wards)
        )
        for table, weights in [(distinct, counts.to_numpy()), (repeated, None)]
    )
    assert_allclose(a, b, atol=0.01)
    assert abs(a - probabilities).mean() < 0.04


# The shift that illness gives two continuous columns, and their covariance.
PAIRS = {
    "independent": ([1, 1.5], [[1, 0], [0, 1]]),
    "correlated": ([1.5, 1], [[1, 0.7], [0.7, 1]]),
    "copies": ([2, 2], [[1, 0.9999], [0.9999, 1]]),
}


@pytest.mark.parametrize("missing_rate", [0, 0.3])
@pytest.mark.parametrize("pair", PAIRS)
def test_two_columns_follow_bayes_rule_in_any_subset(rng, pair, missing_rate):
    shift, covariance = map(np.array, PAIRS[pair])
    ill = rng.integers(2, size=4000)
    values = rng.multivariate_normal([0, 0], covariance, 4000) + np.outer(ill, shift)
    table = pd.DataFrame(values, columns=["x", "y"])
    model = fit_context_model(
        table.mask(rng.random(table.shape) < missing_rate).assign(ill=ill)
    )
    for observed in [0], [1], [0, 1]:
        slopes = np.linalg.solve(
            covariance[np.ix_(observed, observed)], shift[observed]
        )
        expected = expit((values - shift / 2)[:, observed] @ slopes)
        assert (
            abs(predict_risk(model, **table.iloc[:, observed]) - expected).mean() < 0.03
        )


def test_duplicate_columns_count_once(rng, ill, tmp_path):
    note = np.where(rng.random(2000) < np.where(ill, 0.85, 0.15), "hot", "cool")
    model = fit_context_model(
        pd.DataFrame({"ill": ill, "a": note, "b": note}), TfidfVectorizer()
    )
    evidence = {"a": ["hot", "hot", None, "cool"], "b": ["hot", None, "hot", "cool"]}
    predictions = predict_risk(model, **evidence)
    assert_allclose(predictions, [0.85, 0.85, 0.85, 0.15], atol=0.03)
    model.save(tmp_path / "model")
    assert_allclose(
        predict_risk(sknbn.load(tmp_path / "model"), **evidence), predictions
    )


def test_decisive_note_outweighs_correlated_column(rng, ill):
    level = rng.normal(2 * ill)
    notes = np.char.add(np.where(ill, "sick", "well"), np.where(level > 1, " high", ""))
    rows = pd.DataFrame({"ill": ill, "level": level, "note": notes})
    model = fit_context_model(rows, note=TfidfVectorizer())
    predictions = predict_risk(model, level=[-1, 3], note=["sick", "well high"])
    assert_allclose(predictions, [1, 0], atol=0.05)


@pytest.mark.parametrize("n_shared", [0, 1, 2])
def test_rarely_co_observed_columns_are_independent(rng, ill, n_shared):
    x, y = rng.normal(ill, size=(2, 2000))
    x[:1000] = y[1000 + n_shared :] = np.nan
    model = fit_context_model(pd.DataFrame({"ill": ill, "x": x, "y": y}))
    assert predict_risk(model, x=[1.5], y=[1.5]) == pytest.approx(expit(2), abs=0.05)


def test_collinear_columns_follow_bayes_rule_for_three_states(rng):
    ill = rng.integers(3, size=3000)
    x = rng.normal(ill)
    model = fit_context_model(pd.DataFrame({"ill": ill, "x": x, "y": 5 - 2 * x}))
    expected = softmax(-np.square(x[:, None] - range(3)) / 2, axis=1)
    for evidence in {"x": x}, {"y": 5 - 2 * x}, {"x": x, "y": 5 - 2 * x}:
        predictions = model.predict_proba(pd.DataFrame(evidence))
        assert abs(predictions - expected).mean(axis=None) < 0.02


def test_columns_with_shared_noise_are_calibrated(rng):
    ill, shifts = rng.integers(3, size=4000), np.array([[0, 0], [2, 0], [0, 2]])
    covariance = np.array([[1, 0.8], [0.8, 1]])
    values = shifts[ill] + rng.multivariate_normal([0, 0], covariance, 4000)
    table = pd.DataFrame(values, columns=["x", "y"])
    model = fit_context_model(table.assign(ill=ill))
    x, y, both = (model.predict_proba(table[c]) for c in (["x"], ["y"], ["x", "y"]))
    assert log_loss(ill, both) < min(log_loss(ill, x), log_loss(ill, y)) - 0.2
    # Mean confidence does not exceed accuracy.
    assert both.max(axis=1).mean() < (both.to_numpy().argmax(1) == ill).mean() + 0.02


def test_jointly_missing_columns_count_presence_once(rng):
    ill = 1 * (rng.random(6000) < 0.1)
    table = pd.DataFrame(rng.normal(ill[:, None], size=(6000, 4))).add_prefix("lab")
    ordered = rng.random(6000) < np.where(ill, 0.9, 0.1)
    table[~ordered] = np.nan
    model, table = fit_context_model(table.assign(ill=ill)), table[ordered]
    # Half of those who are tested are ill.
    for labs in table, table.iloc[:, :2], table.iloc[:, 3:]:
        assert (
            abs(predict_risk(model, **labs) - expit((labs - 0.5).sum(axis=1))).mean()
            < 0.04
        )


@pytest.mark.parametrize("weight", [1, 1000])
def test_covariance_is_robust_to_outlier_and_weights(rng, ill, weight):
    x = rng.normal(1.5 * ill)
    rows = pd.DataFrame({"ill": ill, "x": x, "y": x + rng.normal(0, 0.3, 2000)})
    rows.loc[ill.argmax(), "x"] = 999
    model = fit_context_model(rows, weights=np.full(2000, weight))
    assert (
        abs(predict_risk(model, x=x, y=rows["y"]) - expit(1.5 * (x - 0.75))).mean()
        < 0.03
    )
