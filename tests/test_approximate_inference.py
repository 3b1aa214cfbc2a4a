"""Approximate inference against exact inference and enumeration."""

import warnings
from copy import copy
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from oracle import (
    compute_likelihood_weights,
    enumerate_joint,
    load_benchmark_network,
    make_network_from_tables,
    make_random_evidence,
    make_random_likelihoods,
    mask_values,
    match_evidence,
    random_tables,
)
from sklearn.exceptions import ConvergenceWarning
from torch.utils._python_dispatch import TorchDispatchMode

import sknbn
from sknbn import (
    BayesianNetworkEstimator,
    ImpossibleEvidenceError,
    IntractableError,
    NeuralBNUnderstudy,
)
from sknbn._inference import expansion
from sknbn._inference.approximate.constraints import is_refuted
from sknbn._inference.approximate.engine import ApproximateInference
from sknbn._inference.exact.engine import ExactInference
from sknbn.datasets import make_network
from sknbn.tables import noisy_or

FAIR, COPY = [[0.5, 0.5]], [[1, 0], [0, 1]]
XOR = [[1, 0], [0, 1], [0, 1], [1, 0]]
#: With this `time_limit`, every exact query is intractable.
TINY_TIME_LIMIT = 1e-12


def make_particle_inference(network, device="cpu", **params):
    exact = ExactInference(
        network.network_, torch.device(device), time_limit=TINY_TIME_LIMIT
    )
    return ApproximateInference(exact, 0, **params)


def read_evidence(network, evidence, likelihoods=None):
    return network.reader_.read(evidence, likelihoods).evidence


def make_chain(name, n, head, link):
    return {f"{name}0": ([], head)} | {
        f"{name}{i}": ([f"{name}{i - 1}"], link) for i in range(1, n)
    }


def make_rare_faults():
    tables = {}
    for i in range(15):
        tables |= make_chain(
            f"f{i}.", 6, [[0.999, 0.001]], [[1 - 1e-4, 1e-4], [0.02, 0.98]]
        )
    return tables, {"f3.0": 1}, {"f3.4": 0.98**4}


def make_absorbing_chain():
    tables = make_chain("x", 14, FAIR, [[1, 0], [0.5, 0.5]])
    return tables, {"x13": 1}, dict.fromkeys(tables, 1)


def make_conflicting_sensors():
    sensor = [[0.99, 0.01], [0.01, 0.99]]
    tables = {"A": ([], FAIR), "B": (["A"], COPY)}
    tables |= {i: (["A" if i < 8 else "B"], sensor) for i in range(13)}
    expected = 1 / (1 + 99**3)
    return tables, {i: int(i >= 8) for i in range(13)}, {"A": expected, "B": expected}


def make_long_chain():
    tables = make_chain("x", 50, FAIR, [[0.999, 0.001], [0.001, 0.999]])
    return tables, {"x49": 1}, {"x0": (1 + 0.998**49) / 2}


CASES = (
    make_rare_faults,
    make_absorbing_chain,
    make_conflicting_sensors,
    make_long_chain,
)


@pytest.mark.parametrize("case", CASES)
def test_predict_proba_is_exact_when_tractable(case):
    tables, evidence, expected = case()
    model = make_network_from_tables(tables, inference="approximate", random_state=0)
    posteriors = model.predict_proba(evidence).xs(1, axis=1, level="state")
    assert_allclose(
        posteriors[list(expected)].iloc[0], list(expected.values()), rtol=1e-4
    )


@pytest.mark.parametrize("case", CASES)
def test_compute_marginals_on_rare_evidence(case, device):
    tables, evidence, expected = case()
    network = make_network_from_tables(tables)
    targets = network.reader_.get_target_indices(list(expected))
    posteriors = make_particle_inference(network, device).compute_marginals(
        read_evidence(network, evidence), targets
    )
    assert_allclose(posteriors[1::2, 0], list(expected.values()), rtol=0.04)


@pytest.mark.parametrize("name", ["alarm", "win95pts"])
def test_predict_proba_with_all_leaves_observed(name):
    teacher = load_benchmark_network(name)
    leaves = [v for v, n_children in teacher.dag_.out_degree if not n_children]
    evidence = teacher.sample(200, random_state=0)[leaves]
    expected = teacher.predict_proba(evidence)
    model = copy_with_params(teacher, inference="approximate", random_state=0)
    assert_allclose(model.predict_proba(evidence), expected, atol=1e-12)
    model = NeuralBNUnderstudy(max_steps=1, random_state=0).distill(teacher)
    assert_allclose(model.predict_proba(evidence), expected, atol=1e-12)
    assert model.teacher_gap_ == model.worst_gap_ == 0

    # The neural network alone has large errors on some rows, and `worst_gap_` shows it.
    max_error = (
        (model.set_params(refine=False).predict_proba(evidence) - expected)
        .abs()
        .max(axis=None)
    )
    assert model.teacher_gap_ < 0.01 < 0.3 < max_error <= model.worst_gap_

    actual = make_particle_inference(teacher).compute_marginals(
        read_evidence(teacher, evidence), range(len(teacher.states_))
    )
    assert (abs(actual.T - expected).max(axis=1) > 0.1).mean() <= 0.01


@settings(max_examples=20)
@given(random_tables(), st.integers(0, 100))
def test_queries_match_enumeration(device, tables, seed):
    network, (configurations, joint) = (
        make_network_from_tables(tables),
        enumerate_joint(tables),
    )
    rows = make_random_evidence(configurations, seed)
    likelihoods = make_random_likelihoods(configurations, rows.index, seed)
    weights = (
        match_evidence(configurations, rows)
        * compute_likelihood_weights(configurations, likelihoods)
        * joint
    )
    totals, variables = weights.sum(1), range(configurations.shape[1])
    possible, evidence = totals > 0, read_evidence(network, rows, likelihoods)
    states = np.hstack(
        [np.eye(configurations[v].max() + 1)[configurations[v]] for v in configurations]
    )
    # Exact inference handles the impossible rows that arc consistency cannot refute.
    inference = make_particle_inference(network, device)
    inference = replace(inference, exact=replace(inference.exact, time_limit=1))

    marginals = inference.compute_marginals(evidence, variables).T
    assert np.isnan(marginals[~possible]).all()
    expected = weights[possible] @ states / totals[possible, None]
    assert_allclose(marginals[possible], expected, atol=0.1)
    assert_allclose(np.exp(inference.log_likelihood(evidence)), totals, rtol=0.2)
    refuted = [
        is_refuted(network.network_, evidence.take([i])) for i in range(len(rows))
    ]
    assert not (possible & refuted).any()

    drawn = inference.sample(evidence, 1, np.random.default_rng(0))
    best = inference.compute_map(evidence, variables)
    for codes in drawn, best:
        assert_array_equal(codes[:, ~possible], evidence.codes[:, ~possible])
    drawn, best = (
        weights[possible, np.ravel_multi_index(codes[:, possible], inference.sizes)]
        for codes in (drawn, best)
    )
    assert (drawn > 0).all()
    assert_allclose(best, weights[possible].max(1))


def test_compute_marginals_with_resampling(device):
    """A long, narrow grid with much evidence needs resampling, and is tractable."""
    rng, tables = np.random.default_rng(0), {}
    for v in range(240):
        parents = [v - 4] * (v >= 4) + [v - 1] * bool(v % 4)
        tables[v] = parents, rng.dirichlet([0.3, 0.3], 2 ** len(parents))
    network = make_network_from_tables(tables)
    rows = mask_values(network.sample(4, random_state=0), 0.75)
    inference = make_particle_inference(network, device, min_particles=2**13)
    actual = inference.compute_marginals(
        evidence := read_evidence(network, rows), range(240)
    )
    assert_allclose(actual.T, network.predict_proba(rows), atol=0.05)
    assert_allclose(
        inference.log_likelihood(evidence), network.score_samples(rows), atol=0.15
    )
    single_row = inference.compute_marginals(evidence.take([2]), range(240))
    assert_allclose(single_row, actual[:, [2]], atol=1e-9)


def test_compute_marginals_warns_on_suppressed_mode():
    """Belief propagation double-counts one weak sensor around the loops."""
    sensor = [[0.7, 0.3], [0.3, 0.7]]
    tables = {i: ([], FAIR) for i in range(4)} | {"sensor": ([0], sensor)}
    pairs = {f"{i}={j}": ([i, j], XOR) for j in range(4) for i in range(j)}
    network = make_network_from_tables(tables | pairs)
    evidence = read_evidence(network, dict.fromkeys(["sensor", *pairs], 0))
    inference = make_particle_inference(network, max_particles=4096)
    with pytest.warns(ConvergenceWarning):
        assert (inference.compute_marginals(evidence, range(4))[1::2] > 0.1).all()
    inference = replace(inference, exact=ExactInference(network.network_))
    assert_allclose(inference.compute_marginals(evidence, range(4))[1::2], 0.3)


@pytest.fixture(scope="module")
def exact_model():
    """A diagnostic network that is small enough for exact inference."""
    return make_network(44, n_causes=14, n_parents=5, tables="noisy-or", random_state=0)


@pytest.fixture(scope="module")
def approximate(exact_model, device):
    options = {"time_limit": TINY_TIME_LIMIT, "device": device, "random_state": 0}
    return copy_with_params(exact_model, inference="approximate", **options)


@pytest.fixture(scope="module")
def understudy(exact_model, device):
    model = NeuralBNUnderstudy(max_steps=1, device=device, random_state=0)
    return model.distill(expand_tables(exact_model, time_limit=TINY_TIME_LIMIT))


@pytest.fixture(scope="module")
def findings(exact_model):
    return (
        exact_model.sample(300, random_state=1).iloc[:, 14:].rename(lambda i: f"p{i}")
    )


def expand_tables(model, **params):
    tables = {name: model.cpts_[name] for name in model.cpts_}
    return BayesianNetworkEstimator.from_tables(tables, **params)


def copy_with_params(model, **params):
    return copy(model).set_params(**params)


def test_teacher_gap_follows_max_particles_after_fit(understudy):
    limited = copy_with_params(understudy, max_particles=1)
    assert limited.teacher_gap_ != understudy.teacher_gap_
    assert limited.__sknbn_state__()["fitted"]["gaps_"] == {}
    assert understudy.__sknbn_state__()["fitted"]["gaps_"] == understudy.errors_


def test_predict_proba_is_within_tolerance(exact_model, approximate, findings):
    with pytest.raises(IntractableError):
        copy_with_params(approximate, inference="exact").predict_proba(findings)
    errors = approximate.predict_proba(findings) - exact_model.predict_proba(findings)
    assert 0 < errors.abs().max(axis=None) < 0.15
    assert (errors.abs().max(axis=1) > 0.1).mean() <= 0.01


def test_understudy_equals_approximate_inference(approximate, understudy, findings):
    inference = replace(approximate.inference_.approximate, seed=understudy.seed_)
    expected = inference.compute_marginals(
        read_evidence(approximate, findings), range(44)
    )
    assert_allclose(understudy.predict_proba(findings), expected.T, atol=1e-12)


def test_understudy_refine_reduces_error(exact_model, understudy, findings):
    unrefined = copy_with_params(understudy, refine=False)
    errors = unrefined.predict_proba(findings) - exact_model.predict_proba(findings)
    assert (errors.abs().max(axis=1) > 0.1).mean() > 0.1
    assert understudy.teacher_gap_ < 0.01
    assert 0 < understudy.worst_gap_ < 0.15 < unrefined.worst_gap_


def test_predict_proba_keeps_small_probabilities(exact_model, approximate, findings):
    exact, actual = (
        m.predict_proba(findings).to_numpy() for m in (exact_model, approximate)
    )
    rare = (exact > 0) & (exact < 1e-4)
    assert rare.sum() > 100
    assert np.median(abs(np.log(actual[rare] / exact[rare]))) < 0.3


def test_queries_are_independent_of_batch(approximate, findings, tmp_path):
    rows = mask_values(findings[:40], np.linspace(0, 1, 40)[:, None])
    approximate.save(tmp_path / "model.sknbn")
    loaded = sknbn.load(tmp_path / "model.sknbn")
    for call in "predict_proba", "score_samples", "predict":
        batched = np.asarray(getattr(approximate, call)(rows), float)
        for part in slice(7, 8), slice(None, None, -3):
            subset = np.asarray(getattr(loaded, call)(rows[part]), float)
            assert_allclose(subset, batched[part], atol=1e-6)
    assert_allclose(
        approximate.query("x3", rows[:1]), approximate.predict_proba(rows)["x3"].iloc[0]
    )


def test_joint_queries_and_sample_match_exact(exact_model, approximate, findings):
    risks = exact_model.predict_proba(findings).xs(1, axis=1, level="state")
    variances = risks * (1 - risks)
    row = findings.loc[[name := variances.sum(axis=1).idxmax()]]
    pair = list(variances.loc[name].nlargest(2).index)
    exact = exact_model.query(pair, row)
    assert_allclose(approximate.query(pair, row), exact, atol=0.05)
    frequencies = approximate.sample(3000, row, random_state=0)[pair].value_counts(
        normalize=True
    )
    assert_allclose(frequencies.reindex(exact.index, fill_value=0), exact, atol=0.05)
    # Equal rows get independent draws.
    twice = approximate.sample(50, pd.concat([row, row]), random_state=0)
    assert not np.array_equal(twice[:50], twice[50:])

    best, actual = (
        exact_model.score_samples(m.predict(findings[:50]))
        for m in (exact_model, approximate)
    )
    assert (actual > best - 1e-9).mean() > 0.95
    expected = exact_model.most_probable(row, n=2)
    assert approximate.most_probable(row, n=2).index.equals(expected.index)


def test_unconverged_rows_warn_or_use_exact_inference(
    exact_model, approximate, findings
):
    limited, rows = copy_with_params(approximate, max_particles=1), findings[:40]
    with pytest.warns(
        ConvergenceWarning, match=r"index 'p\d+'.*max_particles"
    ) as caught:
        limited.predict_proba(rows)
    first = str(caught[0].message).split("'")[1]
    inference = replace(
        limited.inference_.approximate, exact=ExactInference(exact_model.network_)
    )
    actual = inference.compute_marginals(
        read_evidence(exact_model, rows.loc[[first]]), range(44)
    )
    assert_allclose(actual.T, exact_model.predict_proba(rows.loc[[first]]), atol=1e-12)


def test_compute_marginals_on_impossible_evidence():
    tables = {name: ([], FAIR) for name in "abc"}
    tables |= {pair: (list(pair), XOR) for pair in ("ab", "bc", "ac")}
    network = make_network_from_tables(tables)
    inference = make_particle_inference(network, max_particles=512)
    refutable = read_evidence(network, {"a": 0, "ab": 0, "bc": 0, "c": 1})
    assert np.isnan(inference.compute_marginals(refutable, [1])).all()
    assert inference.log_likelihood(refutable) == -np.inf
    # Arc consistency cannot refute an odd cycle of XORs, so this only warns.
    arc_consistent = read_evidence(network, {"ab": 1, "bc": 1, "ac": 1})
    with pytest.warns(ConvergenceWarning):
        assert_allclose(inference.compute_marginals(arc_consistent, [1]), 0.5)
    assert np.isnan(
        replace(inference, exact=ExactInference(network.network_)).compute_marginals(
            arc_consistent, [1]
        )
    ).all()


def test_unrefined_understudy_returns_possible_rows():
    tables = {name: ([], FAIR) for name in "ab"} | {"x": (["a", "b"], XOR)}
    tables |= {"y": (["a", "b"], XOR), "same": (["x", "y"], XOR)}
    teacher = make_network_from_tables(tables)
    model = NeuralBNUnderstudy(architecture="perceptron", max_steps=1, refine=False)
    model.set_params(random_state=0).distill(teacher)
    for rows in model.sample(100), model.predict({"x": 1}):
        assert np.isfinite(teacher.score_samples(rows)).all()
    with pytest.raises(ImpossibleEvidenceError):
        model.query(["a", "b"], {"same": 1})


class PeakMemory(TorchDispatchMode):
    """Tracks the peak bytes of live tensors."""

    def __init__(self):
        super().__init__()
        self.alive, self.peak = {}, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        out = function(*args, **kwargs or {})
        if isinstance(out, torch.Tensor) and out.untyped_storage().nbytes() > 2**14:
            storage = out.untyped_storage()
            self.alive = {k: v for k, v in self.alive.items() if not k.expired()}
            self.alive[torch.multiprocessing.reductions.StorageWeakRef(storage)] = (
                storage.nbytes()
            )
            self.peak = max(self.peak, sum(self.alive.values()))
        return out


@pytest.mark.parametrize("refine", [True, False])
def test_predict_proba_respects_memory_limit(understudy, findings, refine, monkeypatch):
    # As on a GPU, only `memory_limit` bounds the size of a chunk.
    monkeypatch.setattr("sknbn._inference.approximate.adaptive.CPU_ROWS", 2**20)
    monkeypatch.setattr("sknbn._inference.approximate.estimates.CPU_PARTICLES", 2**22)
    monkeypatch.setattr("sknbn._neural.inference.CACHE_ELEMENTS", 2**24)
    model = copy_with_params(understudy, refine=refine)
    model.teacher_ = copy_with_params(model.teacher_, memory_limit=2**24)
    rows = findings if refine else pd.concat([findings] * 30)
    model.predict_proba(rows[:1])
    with PeakMemory() as memory:
        model.predict_proba(rows)
    assert 2**21 < memory.peak <= 2**24


def test_small_noisy_or_equals_its_table(approximate, findings):
    expanded = expand_tables(
        approximate, inference="approximate", time_limit=TINY_TIME_LIMIT, random_state=0
    )
    actual, expected = (m.predict_proba(findings[:20]) for m in (approximate, expanded))
    assert_allclose(actual, expected, atol=1e-9)


def test_queries_on_noisy_or_too_large_to_expand():
    rng, causes = np.random.default_rng(0), list(range(24))
    tables = {i: {"no": 0.95, "yes": 0.05} for i in causes}
    for name in "abc":
        tables[name] = noisy_or(dict(enumerate(rng.uniform(0.1, 0.9, 24))), leak=0.01)
    exact = BayesianNetworkEstimator.from_tables(tables)
    assert expansion.expand_small_distributions(exact.network_) is exact.network_
    model = copy_with_params(
        exact, inference="approximate", time_limit=TINY_TIME_LIMIT, random_state=0
    )
    evidence = {"a": "yes", "b": "yes", "c": "no"}
    for do in None, {0: "yes"}:
        actual, expected = (m.predict_proba(evidence, do=do) for m in (model, exact))
        assert_allclose(actual, expected, atol=0.1)
    actual, expected = (m.score_samples(evidence) for m in (model, exact))
    assert_allclose(actual, expected, atol=0.15)
    actual, expected = (m.most_probable(evidence, [0, 1], 2) for m in (model, exact))
    assert_allclose(actual, expected, atol=0.1)
    for rows in model.predict(evidence), model.sample(20, evidence, random_state=0):
        assert (rows[list(evidence)] == pd.Series(evidence)).all(axis=None)
        assert np.isfinite(exact.score_samples(rows)).all()


def test_predict_and_sample_with_many_positive_noisy_or_findings(monkeypatch):
    monkeypatch.setattr(expansion, "MAX_EXPANDED_CELLS", 0)
    rng = np.random.default_rng(0)
    tables = {i: {"no": 0.99, "yes": 0.01} for i in range(60)}
    evidence = {f"f{j}": "yes" for j in range(20)}
    for name in evidence:
        causes = rng.choice(60, 12, replace=False).tolist()
        tables[name] = noisy_or(dict.fromkeys(causes, 0.7), leak=0.01)
    model = BayesianNetworkEstimator.from_tables(
        tables, inference="approximate", time_limit=TINY_TIME_LIMIT, random_state=0
    )
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        mpe = model.set_params(max_particles=512).predict(evidence)
        draws = model.sample(20, evidence, random_state=0)
    assert model.score_samples(mpe) >= np.median(model.score_samples(draws))
