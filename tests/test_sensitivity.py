"""Sensitivity of posteriors to CPT entries."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from oracle import enumerate_joint, make_network_from_tables, random_tables
from sklearn.frozen import FrozenEstimator

from sknbn import (
    AveragedNetworks,
    BayesianNetworkEstimator,
    ImpossibleEvidenceError,
    NetworkImputer,
)
from sknbn.datasets import make_network
from sknbn.inspection import table_sensitivity


def perturb_entry(row, state, step):
    """Add `step` to one entry, with proportional covariation of the others."""
    others = np.where(np.arange(len(row)) == state, 0, row)
    others = others if others.any() else np.arange(len(row)) != state
    return row + step * ((np.arange(len(row)) == state) - others / others.sum())


@settings(max_examples=60)
@given(random_tables(), st.integers(0, 2**32 - 1))
def test_table_sensitivity_matches_finite_differences(device, tables, seed):
    rng, names = np.random.default_rng(seed), list(tables)
    assignments, joint = enumerate_joint(tables)
    case, target = assignments.iloc[rng.choice(len(joint), p=joint)], names[0]
    evidence, weights = {}, np.ones(len(joint))
    for name in names:
        if (draw := rng.random()) < (0.1 if name == target else 0.4):
            evidence[name] = int(case[name])
            weights *= assignments[name].to_numpy() == case[name]
        elif draw > 0.8:
            likelihood = rng.random(len(tables[name][1][0]))
            evidence[name] = dict(enumerate(likelihood))
            weights *= likelihood[assignments[name]]

    def index_family(name):
        parents, rows = tables[name]
        configurations = np.zeros(len(assignments), int)
        for parent in parents:
            configurations = (
                configurations * len(tables[parent][1][0])
                + assignments[parent].to_numpy()
            )
        return rows, configurations, assignments[name].to_numpy()

    families = {name: index_family(name) for name in names}
    factors = {
        name: rows[configurations, states]
        for name, (rows, configurations, states) in families.items()
    }

    def compute_posterior(name, row, state, step):
        rows, configurations, states = families[name]
        rows = rows.copy()
        rows[row] = perturb_entry(rows[row], state, step) if rows.shape[1] > 1 else 1
        terms = [weights, *(factors | {name: rows[configurations, states]}).values()]
        totals = np.bincount(families[target][2], np.prod(terms, axis=0))
        return totals / totals.sum()

    result = table_sensitivity(
        make_network_from_tables(tables, device=device), target, evidence
    )
    assert len(result) == sum(rows.size for _, rows in tables.values())
    assert (np.diff(result.abs().max(axis=1).astype("float32")) <= 0).all()
    for (name, labels, state), values in zip(
        result.index, result.to_numpy(), strict=True
    ):
        parents, row = tables[name][0], 0
        labels = dict(zip(sorted(parents, key=names.index), labels, strict=True))
        for parent in parents:
            row = row * len(tables[parent][1][0]) + labels[parent]
        up, down = (compute_posterior(name, row, state, step) for step in (1e-7, -1e-7))
        assert_allclose(values, (up - down) / 2e-7, rtol=1e-5, atol=1e-7)


def test_table_sensitivity_matches_closed_form_at_zero_entry():
    # P(a=1 | b=1) = p / (p + (1 - p) / 4) has the slope 4 at p = 0.
    model = make_network_from_tables(
        {"a": ([], [[1, 0]]), "b": (["a"], [[0.75, 0.25], [0, 1]])}
    )
    result = table_sensitivity(model, "a", {"b": 1})[1]
    assert result.head(2).to_dict() == pytest.approx(
        {("a", (), 0): -4, ("a", (), 1): 4}
    )
    assert not result["b"].any()


def test_table_sensitivity_avoids_underflow():
    children = {i: (["a"], [[1e-9, 1 - 1e-9]] * 2) for i in range(60)}
    model = make_network_from_tables({"a": ([], [[0.5, 0.5]])} | children)
    result = table_sensitivity(model, "a", dict.fromkeys(children, 0))[1]
    assert result["a", (), 1] == pytest.approx(1)
    assert result[7, (1,), 0] == pytest.approx(0.25e9)


def test_table_sensitivity_sorts_overflowing_derivative_first():
    children = {i: (["a"], [[1e-9, 1 - 1e-9], [1, 0]]) for i in range(60)}
    model = make_network_from_tables({"a": ([], [[1, 0]])} | children)
    result = table_sensitivity(model, "a", dict.fromkeys(children, 0))
    assert result.index[0][0] == "a"
    assert result.loc[("a", (), 1), 1] > 1e299


def test_table_sensitivity_is_independent_of_memory_limit():
    model = make_network(24, n_parents=4, random_state=0)
    evidence = {f"x{i}": {0: 0.2, 1: 0.7} for i in range(12, 24)}
    expected = table_sensitivity(model, "x3", evidence)
    chunked = table_sensitivity(model.set_params(memory_limit=120_000), "x3", evidence)
    assert_allclose(chunked.loc[expected.index], expected, atol=1e-12)


def test_table_sensitivity_unwraps_models_and_rejects_invalid_arguments(asia):
    X, row = asia.sample(50, random_state=0), {"xray": "yes"}
    imputer = NetworkImputer(FrozenEstimator(asia)).fit(X)
    pd.testing.assert_frame_equal(
        table_sensitivity(imputer, "lung", row), table_sensitivity(asia, "lung", row)
    )
    with pytest.raises(TypeError, match="needs one set of CPTs"):
        table_sensitivity(AveragedNetworks([[], [("lung", "xray")]]).fit(X), "lung")
    with pytest.raises(TypeError, match="one variable"):
        table_sensitivity(asia, ["lung", "tub"])
    with pytest.raises(ValueError, match="one row"):
        table_sensitivity(asia, "lung", X)
    deterministic = BayesianNetworkEstimator.from_tables(
        {"a": {0: 1, 1: 0}, "b": {0: 1}}
    )
    with pytest.raises(ImpossibleEvidenceError):
        table_sensitivity(deterministic, "b", {"a": 1})
