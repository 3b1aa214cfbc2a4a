"""Positivity checks: causal queries that depend on strata without training rows."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from oracle import make_network_from_tables, mask_values

from sknbn import AveragedNetworks, BayesianNetworkEstimator, NeuralBNUnderstudy
from sknbn.causal import causal_effect, effect_interval

DAG = [("z", "x"), ("z", "y"), ("x", "y")]
STRATUM = r"strata without rows: .*\{'z': 0, 'x': 1\}"
#: The treatment always equals its confounder, and has no effect.
COLLINEAR = pd.DataFrame(
    {"z": [0] * 200 + [1] * 200, "y": [0, 0, 0, 1] * 50 + [0, 1, 1, 1] * 50}
).assign(x=lambda X: X["z"])[["z", "x", "y"]]


def make_rare_stratum_data(n):
    """Both treatments occur at z = 1, and only x = 0 in the n of 200 rows at z = 0."""
    X = pd.DataFrame({"z": 1, "x": [0, 1] * 100, "y": [0, 0, 1, 1] * 50})
    X.loc[: n - 1, ["z", "x"]] = 0
    return X


@pytest.mark.parametrize("missing_rate", [0, 0.3])
@pytest.mark.parametrize(
    "model",
    [
        *(BayesianNetworkEstimator(DAG, prior=p) for p in ("pooled", "k2", "bdeu", 50)),
        AveragedNetworks([DAG]),
    ],
    ids=str,
)
def test_positivity_error_names_strata_for_every_method_and_prior(model, missing_rate):
    model.fit(mask_values(COLLINEAR, missing_rate))
    for call in (
        lambda **options: model.query("y", do={"x": 1}, **options),
        lambda **options: model.predict_proba({}, do={"x": 1}, **options),
        lambda **options: model.predict_interval({}, do={"x": 1}, **options),
        lambda **options: model.sample(5, do={"x": 1}, **options),
        lambda **options: causal_effect(model, "x", "y", **options),
        lambda **options: effect_interval(model, "x", "y", **options),
    ):
        with pytest.raises(ValueError, match=f"{STRATUM}.*extrapolate=True"):
            call()
        assert call(extrapolate=True) is not None


def test_effect_interval_is_wide_when_extrapolating():
    model = BayesianNetworkEstimator(DAG).fit(COLLINEAR)
    interval = effect_interval(model, "x", "y", extrapolate=True).loc[1, 1]
    assert interval["lower"] < 0 < interval["effect"]


@pytest.mark.parametrize(
    "model",
    [
        BayesianNetworkEstimator(),
        AveragedNetworks(),
        NeuralBNUnderstudy(DAG, max_steps=5, random_state=0),
        NeuralBNUnderstudy(strategy="plain", max_steps=300, random_state=0),
    ],
    ids=str,
)
def test_causal_effect_checks_positivity_for_every_model_type(model):
    with pytest.raises(ValueError, match=STRATUM):
        causal_effect(model.fit(COLLINEAR), "x", "y", DAG)


def test_causal_effect_checks_positivity_without_confounding_edge():
    model = BayesianNetworkEstimator(DAG[1:]).fit(COLLINEAR)
    with pytest.raises(ValueError, match=r"50% .*'z': [01], 'x': [01]"):
        causal_effect(model, "x", "y")


@pytest.mark.parametrize("call", ["do", "effect"])
def test_positivity_error_needs_unsupported_mass_above_threshold(call):
    def compute_effect(n):
        model = BayesianNetworkEstimator(DAG).fit(make_rare_stratum_data(n))
        if call == "do":
            return model.query("y", do={"x": 1})
        return causal_effect(model, "x", "y").loc[1]

    assert_allclose(compute_effect(6), 0.5, atol=0.03)
    with pytest.raises(ValueError, match=f"10% of the answer rests on {STRATUM}"):
        compute_effect(20)


def test_do_raises_only_for_queries_that_depend_on_empty_strata():
    X = COLLINEAR.assign(w=COLLINEAR["y"])
    model = BayesianNetworkEstimator([*DAG, ("y", "w")], prior="k2").fit(X)
    do = {"do": {"x": 1}}
    assert model.query("y", {"z": 1}, **do)[1] == pytest.approx(151 / 202)
    assert model.query("z", **do)[1] == pytest.approx(0.5)
    assert model.query("w", {"y": 1}, **do)[1] == pytest.approx(201 / 202)
    for evidence in {"y": 1}, {"w": {0: 0.2, 1: 0.8}}:
        with pytest.raises(ValueError, match=STRATUM):
            model.query("z", evidence, **do)
    evidence = pd.DataFrame(
        {"z": [1, None, 0, 0], "y": [None, None, None, 1]}, [*"abcd"]
    )
    with pytest.raises(ValueError, match="with index 'b', 'c': 100%"):
        model.predict_proba(evidence, targets="w", **do)


def test_causal_effect_checks_positivity_for_front_door():
    model = BayesianNetworkEstimator([("x", "z"), *DAG[1:]]).fit(COLLINEAR)
    causal_dag = [("u", "x"), ("u", "y"), ("x", "z"), ("z", "y")]
    with pytest.raises(ValueError, match=STRATUM):
        causal_effect(model, "x", "y", causal_dag)


def test_expert_cpts_satisfy_positivity_without_rows():
    outcome = [[0.9, 0.1], [0.7, 0.3], [0.4, 0.6], [0.2, 0.8]]
    expert = make_network_from_tables(
        {
            "z": ([], [[0.5, 0.5]]),
            "x": (["z"], [[0.9, 0.1], [0.1, 0.9]]),
            "y": (["z", "x"], outcome),
        }
    )
    assert expert.query("y", do={"x": 1})[1] == pytest.approx(0.55)
    updated = BayesianNetworkEstimator(prior=expert).fit(COLLINEAR)
    assert updated.query("y", {"z": 0}, do={"x": 1})[1] == pytest.approx(0.3)
    assert_allclose(
        causal_effect(updated, "x", "y").loc[1], updated.query("y", do={"x": 1})
    )


def test_partial_fit_adds_support_for_empty_strata():
    model = BayesianNetworkEstimator(DAG).fit(mask_values(COLLINEAR, 0.2))
    with pytest.raises(ValueError, match=STRATUM):
        model.partial_fit(COLLINEAR).query("y", do={"x": 1})
    model.partial_fit(COLLINEAR.assign(x=1 - COLLINEAR["z"]))
    assert_allclose(causal_effect(model, "x", "y"), np.full((2, 2), 0.5), atol=0.02)


def test_fitted_prior_network_supports_only_its_observed_strata():
    prior_network = BayesianNetworkEstimator(DAG).fit(COLLINEAR)
    with pytest.raises(ValueError, match=STRATUM):
        BayesianNetworkEstimator(prior=prior_network).fit(COLLINEAR).query(
            "y", do={"x": 1}
        )
    model = BayesianNetworkEstimator(prior=prior_network).fit(
        COLLINEAR.assign(x=1 - COLLINEAR["z"])
    )
    assert model.query("y", do={"x": 1})[1] == pytest.approx(0.5, abs=0.03)


def test_predict_interval_is_wide_in_empty_strata_despite_expert_prior():
    expert = BayesianNetworkEstimator.from_tables(
        BayesianNetworkEstimator(DAG).fit(COLLINEAR).cpts_
    )
    model = BayesianNetworkEstimator(prior=expert).fit(pd.concat([COLLINEAR] * 20))
    lower, upper = model.predict_interval({"z": 0, "x": 1}, targets="y")
    assert model.expert_weight_ > 50
    assert (upper - lower).min(axis=None) > 0.4


def test_causal_effect_allows_empty_stratum_if_cpts_have_support():
    """The mediator varies, so each parent configuration in the query has rows."""
    X = COLLINEAR.assign(m=COLLINEAR["x"] ^ (np.arange(400) % 5 == 0))
    model = BayesianNetworkEstimator([*DAG[:2], ("x", "m"), ("m", "y")]).fit(X)
    assert_allclose(
        causal_effect(model, "x", "y").loc[1], model.query("y", do={"x": 1})
    )
