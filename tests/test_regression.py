"""Regression distributions and their fits, on float arrays."""

from dataclasses import fields, is_dataclass, replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from scipy.special import expit, softmax

import sknbn._learning.regression as learning
from sknbn._distributions.location_scale import make_linear_gaussian
from sknbn._distributions.softmax import make_logistic
from sknbn._learning.regression import (
    fit_regression,
    refit_regression,
    update_regression,
)
from sknbn._model.serialization import get_state, is_stored, restore_object


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def fit_family(*family, sizes=None, **options):
    family = [np.asarray(values, float) for values in family]
    sizes = sizes or [0] * len(family)
    return fit_regression(family, sizes, np.ones(len(family[0])), **options)


def predict_mean(model, *parents):
    parents = [np.asarray(values, float) for values in parents]
    return model.predict_density(parents, len(parents[0])).compute_mean()


def sample_child(model, parents, n_rows):
    uniforms = np.random.default_rng(1).random((2, n_rows))
    return model.predict_density(parents, n_rows).sample(uniforms)


def collect_numbers(value):
    if is_dataclass(value):
        value = [getattr(value, field.name) for field in fields(value)]
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [number for item in value for number in collect_numbers(item)]
    return [] if value is None else np.ravel(value).tolist()


def restore_copy(value):
    if not is_stored(value):
        return value
    name, state = get_state(value)
    return restore_object(name, {k: restore_copy(v) for k, v in state.items()})


@pytest.fixture(scope="module")
def capped_family():
    """A skewed, interacting child with point masses at 0 and at a cap."""
    rng = np.random.default_rng(0)
    x, z = rng.normal(size=(2, 2000))
    y = np.minimum(np.exp(x * z / 2 + (rng.gamma(2, size=2000) - 2) / 5), 3)
    return [x, z, y * (rng.random(2000) < expit(x + 1))]


@pytest.fixture(scope="module")
def capped_model(capped_family):
    return fit_family(*capped_family)


def test_make_linear_gaussian_matches_normal_distribution():
    model = make_linear_gaussian(1, [2, [0, 5, -1]], 0.5, [0, 3])
    x, codes, y = np.array([[0.5, -2], [1, 2], [7.2, -3]])
    expected = stats.norm([7, -4], 0.5)
    assert_allclose(model.log_prob([x, codes, y]), expected.logpdf(y))
    density = model.predict_density([x, codes], 2)
    assert_allclose(density.compute_cdf(y), expected.cdf(y))
    intercept, slopes, std = model.to_linear_gaussian([codes], 2)
    assert_allclose([intercept, slopes[0], std], [[6, 0], [2, 2], [0.5, 0.5]])
    description = model.describe()
    assert_allclose(np.hstack(description["coefficients"]), [2, 0, 5, -1])
    assert_allclose([description["intercept"], description["std"]], [1, 0.5])
    assert not model.has_posterior
    assert update_regression(model, [x, codes, y], np.ones(2)) is model


def test_make_logistic_matches_softmax():
    model = make_logistic([0, 1, 2], [[[0, 0, 0], [0, 3, 1]], [0, -1, 1]], [2, 0])
    log_proba = model.predict_log_proba([np.ones(1), np.full(1, 2.0)], 1)
    assert_allclose(np.exp(log_proba[:, 0]), softmax([0, 2, 5]))
    assert_allclose(model.describe()["coefficients"][1], [0, -1, 1])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((0, [1], 0, [0]), "std must be"),
        ((0, [], 1, [0]), "one entry for each"),
        ((0, [1], 1, [3]), r"coefficients\[0\] must have shape"),
        ((0, [np.nan], 1, [0]), "must be finite"),
    ],
)
def test_make_linear_gaussian_rejects_invalid_parameters(arguments, message):
    with pytest.raises(ValueError, match=message):
        make_linear_gaussian(*arguments)


@pytest.mark.parametrize("kind", ["auto", "linear"])
def test_fit_regression_recovers_linear_gaussian(rng, kind):
    x, codes = rng.uniform(0, 100, 2000), rng.integers(3, size=2000)
    y = 5 + 2 * x + codes + rng.normal(0, 0.1, 2000)
    model = fit_family(x, codes, y, sizes=[0, 3, 0], kind=kind)
    intercept, slopes, std = model.to_linear_gaussian([np.arange(3.0)], 3)
    assert_allclose(intercept, [5, 6, 7], atol=0.03)
    assert_allclose(slopes, 2, atol=0.001)
    assert_allclose(std, 0.1, rtol=0.05)


def test_fit_regression_keeps_end_date_after_start_date(rng):
    start = 1.5e9 + rng.integers(3650, size=2000) * 86400.0
    model = fit_family(start, start + rng.integers(1, 15, 2000) * 86400)
    days = (sample_child(model, [start], 2000) - start) / 86400
    assert (days < 0).mean() < 0.02
    assert days.std() == pytest.approx(4, abs=0.4)


def test_fit_regression_learns_product_of_parents(rng):
    tenure, monthly = rng.integers(1, 73, 2000) * 1.0, rng.uniform(18, 120, 2000)
    model = fit_family(tenure, monthly, tenure * monthly * rng.normal(1, 0.05, 2000))
    ratios = sample_child(model, [tenure, monthly], 2000) / (tenure * monthly)
    assert (abs(ratios - 1) > 0.25).mean() < 0.01


@pytest.mark.parametrize("typo", [999, 9999])
def test_fit_regression_ignores_gross_outlier(rng, typo):
    x = rng.uniform(0, 100, 2000)
    y = np.r_[typo, 2 * x[1:] + rng.normal(size=1999)]
    assert predict_mean(fit_family(x, y), [75]) == pytest.approx(150, abs=0.5)
    assert predict_mean(fit_family(y, x), [150]) == pytest.approx(75, abs=0.5)


def test_fit_regression_extrapolates_from_eight_rows():
    x = np.arange(1.0, 9)
    assert_allclose(predict_mean(fit_family(x, 2 * x), [-5, 50]), [-10, 100], 1e-4)


def test_fit_regression_links_point_mass_to_parent(rng):
    smokes = rng.random(1000) < 0.8
    model = fit_family(smokes, smokes * rng.gamma(4, 5, 1000), sizes=[2, 0])
    assert_array_equal(model.point_masses, [0])
    assert (sample_child(model, [np.zeros(1000)], 1000) == 0).mean() > 0.98
    assert (sample_child(model, [np.ones(1000)], 1000) > 0).mean() > 0.99


def test_fit_regression_learns_bimodal_root(rng):
    values = rng.normal(rng.choice([-5, 5], 1000))
    assert stats.ks_2samp(sample_child(fit_family(values), [], 5000), values)[0] < 0.05


def test_fit_regression_selects_kind(rng):
    x, z, noise = rng.normal(size=(3, 1000))
    for mean, kind in (
        (x + z, "linear"),
        (np.sin(2 * x) + z, "additive"),
        (x * z, "interacting"),
    ):
        assert fit_family(x, z, mean + noise / 2).kind == kind
        assert fit_family(x, z, 2 * mean + noise > 0, sizes=[0, 0, 2]).kind == kind
    assert fit_family(x, z, x * z, kind="additive").kind != "interacting"
    with pytest.raises(ValueError, match="kind must be"):
        fit_family(x, kind="cubic")


def test_fit_regression_shares_strength_between_ordered_states(rng):
    codes = rng.integers(10, size=2100) * 1.0
    child = (codes * 0.7 + rng.normal(size=2100)).round().clip(0, 7)
    scores = [
        fit_family(codes[:100], child[:100], sizes=[10, 8], ordinal=ordinal)
        .log_prob([codes[100:], child[100:]])
        .mean()
        for ordinal in ([], [0], [0, 1])
    ]
    assert (np.diff(scores) > 0).all()


def test_fit_regression_treats_integer_weights_as_repeated_rows(rng, capped_family):
    family, counts = [v[:300] for v in capped_family], rng.integers(4, size=300)
    weighted = fit_regression(family, [0, 0, 0], counts * 1.0)
    repeated = fit_family(*(values.repeat(counts)[::-1] for values in family))
    assert_allclose(weighted.log_prob(family), repeated.log_prob(family))


@pytest.mark.parametrize("has_groups", [False, True])
def test_fit_regression_does_not_overfit_dependent_rows(rng, has_groups):
    parents, labels = rng.normal(size=(6, 1300)), rng.integers(2, size=1300) * 1.0
    groups = np.arange(300).repeat(5)
    values = parents[:, groups] + has_groups * rng.normal(0, 0.01, (6, 1500))
    model = fit_family(
        *values,
        labels[groups],
        sizes=[0] * 6 + [2],
        groups=groups if has_groups else None,
    )
    assert model.kind == "linear"
    assert -model.log_prob([*parents[:, 300:], labels[300:]]).mean() < 0.71


@pytest.mark.parametrize("n_rows", [1, 2, 30, 200])
@pytest.mark.parametrize("size", [0, 1, 4])
def test_fit_regression_accepts_degenerate_columns(rng, n_rows, size):
    x, constant = rng.normal(size=n_rows), np.zeros(n_rows)
    for child in constant, (x > 0) * (size != 1) * 1.0:
        model = fit_family(
            x, 2 * x, constant, constant, child, sizes=[0, 0, 0, 3, size]
        )
        family = [x, -x, constant + 1, constant + 2, child]
        assert np.isfinite(model.sample_posterior(rng).log_prob(family)).all()
        refitted = refit_regression(model, family, np.ones(n_rows))
        assert np.isfinite(restore_copy(refitted).log_prob(family)).all()


@pytest.mark.parametrize("unit", [2.0**-600, 2.0**600])
def test_fit_regression_is_invariant_to_units(rng, unit):
    x = rng.gamma(2, size=300)
    y = np.sqrt(x) * rng.gamma(9, size=300)
    actual = fit_family(x * unit, y * unit).log_prob([x * unit, y * unit])
    assert_allclose(actual + np.log(unit), fit_family(x, y).log_prob([x, y]), atol=1e-4)


def test_fit_regression_stores_no_unique_value(capped_model, capped_family):
    assert {*collect_numbers(capped_model)} & {*np.ravel(capped_family)} <= {0, 3}


def test_fit_regression_splits_many_rows_into_batches(rng, monkeypatch):
    x, noise = rng.normal(size=(2, 1000))
    expected = fit_family(x, x + noise).log_prob([x, x])
    monkeypatch.setattr(learning, "MAX_BATCH_ROWS", 300)
    assert_allclose(fit_family(x, x + noise).log_prob([x, x]), expected, atol=0.01)


def test_density_methods_agree(capped_model):
    assert capped_model.kind == "interacting"
    assert_array_equal(capped_model.point_masses, [0, 3])
    parents = [np.array([0.5]), np.array([2.0])]
    density = capped_model.predict_density(parents, 1)
    samples = sample_child(capped_model, [p.repeat(50_000) for p in parents], 50_000)
    assert (samples.min(), samples.max()) == (0, 3)
    assert samples.mean() == pytest.approx(density.compute_mean()[0], abs=0.02)
    levels = np.array([-np.inf, -1, 0, 1, 2, 2.9, 3, np.inf])[:, None]
    cdf = density.compute_cdf(levels)[:, 0]
    assert_allclose(cdf, (samples <= levels).mean(1), atol=0.01)
    assert np.exp(density.log_prob(np.zeros(1))) == pytest.approx(cdf[2])
    grid = np.linspace(1, 2, 1001)
    integral = np.trapezoid(np.exp(density.log_prob(grid[:, None]))[:, 0], grid)
    assert integral == pytest.approx(cdf[4] - cdf[3], abs=1e-5)


@pytest.mark.parametrize("sign", [-1, 1])
def test_log_prob_decreases_outside_training_range(capped_model, capped_family, sign):
    values = sign * np.array([10, 1e3, 1e6, 1e300])
    scores = capped_model.log_prob([np.zeros(4), np.zeros(4), values])
    assert (
        np.diff(np.r_[capped_model.log_prob(capped_family).min(), scores]) < 0
    ).all()
    assert np.isfinite(scores).all()
    assert np.isfinite(capped_model.log_prob([values, values, np.ones(4)])).all()


def test_log_prob_does_not_depend_on_batch(capped_model, capped_family):
    actual = capped_model.log_prob([values[-1:] for values in capped_family])
    assert_allclose(actual, capped_model.log_prob(capped_family)[-1], atol=1e-9)


def test_restore_object_validates_regression(capped_model, capped_family):
    actual = restore_copy(capped_model).log_prob(capped_family)
    assert_array_equal(actual, capped_model.log_prob(capped_family))
    with pytest.raises(ValueError, match="point_masses must be"):
        restore_copy(replace(capped_model, point_masses=np.zeros(5)))


def test_refit_regression_is_stable_on_training_rows(capped_model, capped_family):
    refitted = capped_model
    for _ in range(5):
        refitted = refit_regression(refitted, capped_family, np.ones(2000))
    expected = capped_model.log_prob(capped_family).mean()
    assert refitted.log_prob(capped_family).mean() == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize("n_batches", [4, 250])
@pytest.mark.parametrize("sign", [-1, 1])
def test_update_regression_matches_one_fit_on_sorted_batches(rng, n_batches, sign):
    x = sign * np.sort(rng.uniform(0, 100, 1000))
    family = np.array([x, 60 + x + rng.normal(0, 3, 1000)])
    first, *batches = np.split(family, n_batches, axis=1)
    model = fit_family(*first)
    for batch in batches:
        model = update_regression(model, batch, np.ones(batch.shape[1]))
    expected = fit_family(*family)
    assert_allclose(predict_mean(model, x), predict_mean(expected, x), atol=0.3)
    assert model.describe()["std"] == pytest.approx(3, rel=0.1)


def test_sample_posterior_covers_logistic_risk(rng):
    grid, is_covered = np.array([-1.5, 0, 1.5]), []
    for _ in range(60):
        x = rng.normal(size=1000)
        model = fit_family(x, rng.random(1000) < expit(x - 1), sizes=[0, 2])
        draws = [
            model.sample_posterior(rng).predict_log_proba([grid], 3)[1]
            for _ in range(100)
        ]
        errors = np.mean(draws, 0) - np.log(expit(grid - 1))
        is_covered.append(abs(errors) < 1.96 * np.std(draws, 0))
    assert 0.9 < np.mean(is_covered) < 0.99
