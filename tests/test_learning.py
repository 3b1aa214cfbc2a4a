"""Parameter learning: counts, priors, `partial_fit` and EM."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from numpy.testing import assert_allclose
from oracle import (
    enumerate_joint,
    make_network_from_tables,
    make_sprinkler,
    mask_values,
    match_evidence,
    random_tables,
)
from pandas.testing import assert_frame_equal
from sklearn.exceptions import ConvergenceWarning

from sknbn import BayesianNetworkEstimator
from sknbn.datasets import make_network
from sknbn.metrics import total_mae

# B given A has the counts x: (2, 1), y: (0, 1) and z: (0, 0).
X = pd.DataFrame({"A": pd.Categorical(list("xxxy"), list("xyz")), "B": list("ppqq")})
EDGE = [("A", "B")]


@pytest.mark.parametrize(
    ("prior", "expected"),
    [
        ("mle", [2 / 3, 0, 1 / 2]),
        ("k2", [3 / 5, 1 / 3, 1 / 2]),
        ("bdeu", [4 / 7, 2 / 5, 1 / 2]),
        (0.5, [2.5 / 4, 0.5 / 2, 1 / 2]),
        ({"A": 9}, [3 / 5, 1 / 3, 1 / 2]),
        ({"B": [3, 1]}, [5 / 7, 3 / 5, 3 / 4]),
        ({"B": {"q": 1, "p": 3}}, [5 / 7, 3 / 5, 3 / 4]),
        ({"B": [[0, 1], [1, 0], [1, 4]]}, [2 / 4, 1 / 2, 1 / 5]),
        (
            {"B": pd.DataFrame({"q": [4, 0, 1], "p": [1, 1, 0]}, list("zyx"))},
            [2 / 4, 1 / 2, 1 / 5],
        ),
    ],
)
def test_fit_matches_hand_computed_posterior_mean(prior, expected):
    model = BayesianNetworkEstimator(EDGE, prior=prior, equivalent_sample_size=12).fit(
        X
    )
    table = model.cpts_["B"]
    assert (table.index.name, table.index.tolist()) == ("A", list("xyz"))
    assert_allclose(table["p"], expected)
    assert_allclose(table.sum(axis=1), 1)


@pytest.mark.parametrize(
    ("prior", "message"),
    [
        ("K2", "Did you mean 'k2'"),
        (None, "prior must be one of"),
        (-1, "not negative"),
        ({"b": 1}, "Did you mean 'B'"),
        ({"B": [1, 2, 3]}, r"shape \(3, 2\)"),
        ({"B": {"p": 1}}, "one for each of the states"),
    ],
)
def test_fit_rejects_invalid_prior(prior, message):
    with pytest.raises(ValueError, match=message):
        BayesianNetworkEstimator(EDGE, prior=prior).fit(X)


def test_fit_aligns_pseudocount_tables_by_label(asia):
    prior = {name: 1e9 * table for name, table in asia.cpts_.items()}
    rows = (
        asia.sample(10, random_state=0)
        .astype(str)
        .astype(pd.CategoricalDtype(["no", "yes"]))
    )
    model = BayesianNetworkEstimator(asia.dag_, prior=prior).fit(rows.iloc[:, ::-1])
    assert total_mae(model, asia) < 1e-6


@given(random_tables(zeros=False))
def test_fit_to_weighted_joint_recovers_cpts(tables):
    assignments, joint = enumerate_joint(tables)
    model = BayesianNetworkEstimator(make_network_from_tables(tables).dag_, prior="mle")
    model.fit(assignments, sample_weight=joint)
    assert_allclose(model.score_samples(assignments), np.log(joint), atol=1e-12)


def test_fit_uses_incomplete_rows():
    rows = pd.DataFrame({"A": list("xyx"), "B": ["p", "q", None]})
    model = BayesianNetworkEstimator(EDGE, prior="mle").fit(rows)
    assert model.query("A")["x"] == pytest.approx(2 / 3)


@given(random_tables(zeros=False))
def test_em_reaches_fixed_point_of_enumeration(device, tables):
    truth = make_network_from_tables(tables)
    rows = mask_values(truth.sample(60, random_state=0), 0.3)
    model = BayesianNetworkEstimator(
        truth.dag_, prior="k2", tol=1e-9, device=device
    ).fit(rows)

    assignments, _ = enumerate_joint(tables)
    mass = match_evidence(assignments, rows) * np.exp(model.score_samples(assignments))
    counts = (mass / mass.sum(1, keepdims=True)).sum(0)
    refitted = BayesianNetworkEstimator(truth.dag_, prior="k2").fit(
        assignments, sample_weight=counts
    )
    assert_allclose(
        model.score_samples(assignments), refitted.score_samples(assignments), atol=1e-6
    )


@pytest.mark.parametrize("prior", ["k2", "pooled"])
def test_em_is_unbiased_when_missing_at_random(prior):
    truth = make_sprinkler()
    rows = truth.sample(20_000, random_state=0)
    rows["rain"] = mask_values(
        rows[["rain"]], 0.1 + 0.7 * (rows[["wet"]] == 1).to_numpy()
    )
    model = BayesianNetworkEstimator(truth.dag_, prior=prior)
    assert abs(model.fit(rows.dropna()).query("rain")[1] - 0.5) > 0.1
    assert model.fit(rows).query("rain")[1] == pytest.approx(0.5, abs=0.02)


@pytest.mark.parametrize("prior", ["k2", "pooled"])
def test_em_learns_latent_variable(prior):
    cpt = [[0.9, 0.1], [0.15, 0.85]]
    truth = make_network_from_tables(
        {"H": ([], [[0.3, 0.7]])} | dict.fromkeys("abcd", (["H"], cpt))
    )
    rows = truth.sample(5000, random_state=0)
    rows["H"] = pd.Categorical([None] * len(rows), [0, 1])
    model = BayesianNetworkEstimator(truth.dag_, prior=prior, random_state=0).fit(rows)
    assert model.score_samples(rows).mean() >= truth.score_samples(rows).mean() - 1e-3
    assert_allclose(sorted(model.query("H")), [0.3, 0.7], atol=0.03)


def test_em_warns_at_max_iter(asia):
    rows = mask_values(asia.sample(200, random_state=0), 0.5)
    with pytest.warns(ConvergenceWarning, match="max_iter=2"):
        BayesianNetworkEstimator(asia.dag_, max_iter=2).fit(rows)


def test_pooled_prior_beats_k2_with_and_without_missing_values(asia):
    for missing_rate in 0, 0.3:
        samples = [
            mask_values(asia.sample(1000, random_state=seed), missing_rate)
            for seed in range(6)
        ]
        pooled, k2 = (
            sum(
                total_mae(BayesianNetworkEstimator(asia.dag_, prior=p).fit(s), asia)
                for s in samples
            )
            for p in ("pooled", "k2")
        )
        assert pooled < 0.8 * k2


@pytest.mark.parametrize("prior", ["pooled", "k2", "bdeu"])
@pytest.mark.parametrize(
    "dtype", [pd.CategoricalDtype(list("cba")), "category", object]
)
def test_partial_fit_of_two_batches_equals_fit(prior, dtype):
    rows = pd.DataFrame(
        {"A": list("bccbabca"), "B": list("ccccabba"), "C": list("bcbbacca")}
    )
    dag = [("A", "C"), ("B", "C")]
    model = BayesianNetworkEstimator(dag, prior=prior)
    for batch in rows[:4], rows[4:]:
        model.partial_fit(batch.astype(dtype))
    single_fit = BayesianNetworkEstimator(dag, prior=prior).fit(rows.astype(dtype))
    assert model.states_ == single_fit.states_
    for name, table in single_fit.cpts_.items():
        assert_frame_equal(model.cpts_[name], table)


def test_partial_fit_accepts_absent_column():
    model = BayesianNetworkEstimator(EDGE, prior="mle").fit(X)
    model.partial_fit(pd.DataFrame({"A": list("yyyy")}))
    assert_allclose(model.query("A"), [3 / 8, 5 / 8, 0])
    assert_allclose(model.cpts_["B"]["p"], [2 / 3, 0, 1 / 2])


def test_failed_partial_fit_leaves_model_unchanged(asia):
    model = BayesianNetworkEstimator(EDGE, prior={"B": [3, 1]}).fit(X)
    expected = model.cpts_["B"]
    with pytest.raises(ValueError, match="Unknown variable 'C'"):
        model.partial_fit(X.assign(B="new", C=1))
    with pytest.raises(ValueError, match="dag differs"):
        model.partial_fit(X, dag=[])
    # This fails after the batch is encoded: the prior lacks the new state.
    with pytest.raises(ValueError, match="one for each of the states"):
        model.partial_fit(X.assign(B="new"))
    assert model.states_["B"] == ["p", "q"]
    assert_frame_equal(model.cpts_["B"], expected)
    with pytest.raises(ValueError, match="no counts"):
        asia.partial_fit(asia.sample(1))


def test_pooled_em_reaches_fixed_point_of_pooled_prior():
    """EM starts under a weak Dirichlet prior, but must end under the pooled one."""
    truth = make_network(5, n_states=3, random_state=0)
    rows = mask_values(truth.sample(80, random_state=0), 0.4)
    model = BayesianNetworkEstimator(truth.dag_).fit(rows)
    assignments = pd.DataFrame(
        np.indices([3] * 5).reshape(5, -1).T, columns=rows.columns
    )
    mass = match_evidence(assignments, rows) * np.exp(model.score_samples(assignments))
    has_values = rows.notna().any(axis=1).to_numpy()
    counts = (mass / mass.sum(1, keepdims=True))[has_values].sum(0)
    refitted = BayesianNetworkEstimator(truth.dag_).fit(
        assignments, sample_weight=counts
    )
    differences = [
        (model.cpts_[v] - refitted.cpts_[v]).abs().max(axis=None) for v in rows
    ]
    assert max(differences) < 0.025
