"""CPTs fitted under the pooled prior."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

from sknbn._learning.pooled import (
    HYPERPARAMETER_GRID,
    _compute_log_determinants,
    _PooledModel,
    fit_pooled_tables,
)


def fit_table(counts, sizes):
    return fit_pooled_tables([np.asarray(counts, dtype=float)], [sizes])[0]


def normalize_rows(table):
    return table / table.sum(axis=1, keepdims=True)


@st.composite
def generate_families(draw):
    sizes = draw(st.lists(st.integers(1, 3), max_size=3))
    shape = math.prod(sizes), draw(st.integers(1, 4))
    cell = st.integers(0, 20) | st.floats(0, 2) | st.sampled_from([1e-300, 1e3, 1e9])
    return draw(arrays(float, shape, elements=cell)), sizes


@given(generate_families())
def test_fit_pooled_tables_returns_positive_distributions(family):
    table = fit_table(*family)
    assert table.shape == family[0].shape
    assert (table > 0).all()
    assert_allclose(table.sum(axis=1), 1)


@given(generate_families(), st.data())
def test_fit_pooled_tables_ignores_order_of_states_and_parents(family, data):
    counts, sizes = family
    shape = *sizes, counts.shape[1]
    states = [data.draw(st.permutations(range(size))) for size in shape]
    parents = data.draw(st.permutations(range(len(sizes))))

    def permute_table(table):
        cube = table.reshape(shape)[np.ix_(*states)]
        return cube.transpose(*parents, len(sizes)).reshape(table.shape)

    permuted = fit_table(permute_table(counts), [sizes[j] for j in parents])
    assert_allclose(permuted, permute_table(fit_table(counts, sizes)), atol=1e-6)


@given(generate_families())
def test_fit_pooled_tables_is_continuous_in_counts(family):
    counts, sizes = family
    assert_allclose(
        fit_table(counts + 1e-9, sizes), fit_table(counts, sizes), atol=1e-4
    )


@pytest.mark.parametrize(
    "truth",
    [
        [[0.9, 0.1], [0.1, 0.9], [0.1, 0.9], [0.9, 0.1]],
        [[1, 0], [0, 1], [0, 1], [1, 0]],
        [[1, 0, 0], [0, 1, 0], [0, 1, 0], [0, 0, 1]],
        [[0.8, 0.2], [0.5, 0.5], [0.5, 0.5], [0.2, 0.8]],
    ],
    ids=["noisy xor", "xor", "sum", "additive"],
)
@pytest.mark.parametrize("n_rows", [1e2, 1e4, 1e9])
def test_fit_pooled_tables_converges_to_frequencies(truth, n_rows):
    assert_allclose(fit_table(n_rows * np.array(truth), [2, 2]), truth, atol=3 / n_rows)


@pytest.mark.parametrize("count", [0, 1e-9])
def test_fit_pooled_tables_is_uniform_without_counts(count):
    counts = np.zeros((6, 4))
    counts[0, 0] = count
    assert_allclose(fit_table(counts, [2, 3]), 0.25, atol=1e-6)


def test_fit_pooled_tables_ignores_one_state_parents():
    counts = [[5, 1], [0, 0], [2, 7]]
    assert_allclose(
        fit_table(counts, [1] * 35 + [3] + [1] * 35), fit_table(counts, [3])
    )


def test_fit_pooled_tables_ignores_one_state_variables():
    counts = np.array([[5.0, 1], [2, 7]])
    constant, table = fit_pooled_tables([np.array([[15.0]]), counts], [[], [2]])
    assert constant == 1
    assert_allclose(table, fit_table(counts, [2]))
    assert fit_pooled_tables([], []) == []


def test_fit_pooled_tables_shares_hyperparameters_between_tables():
    def fit_with_other_tables(other):
        tables = [np.array([[2.0, 0], [0, 2]])] + [np.array(other, dtype=float)] * 20
        return fit_pooled_tables(tables, [[2]] * 21)[0][0, 0]

    assert fit_with_other_tables([[30, 0], [0, 30]]) > 0.9
    assert fit_with_other_tables([[18, 12], [13, 17]]) < 0.75


@pytest.mark.parametrize(
    ("sizes", "n_states", "n_rows"),
    [
        ([2] * 8, 2, 500),
        ([3, 4, 5], 3, 300),
        ([30, 20], 20, 2000),
        ([60, 40], 90, 30_000),
    ],
    ids=["many parents", "mixed", "many states", "fast approximation"],
)
def test_fit_pooled_tables_beats_add_one_on_additive_table(sizes, n_states, n_rows):
    rng = np.random.default_rng(0)
    levels = np.indices(sizes).reshape(len(sizes), -1)
    effects = [
        rng.normal(size=(states.max() + 1, n_states))[states] for states in levels
    ]
    truth = special.softmax(sum(effects), axis=1)
    counts = rng.multinomial(n_rows, truth.ravel() / len(truth)).reshape(truth.shape)
    divergence = special.rel_entr(truth, fit_table(counts, sizes)).sum()
    assert divergence < 0.5 * special.rel_entr(truth, normalize_rows(counts + 1)).sum()


def test_fit_pooled_tables_does_not_overshoot_with_collinear_parents():
    counts = np.zeros((2**10, 2))
    counts[0], counts[-1] = [80, 20], [20, 80]  # all ten parents are equal
    table = fit_table(counts, [2] * 10)
    assert_allclose(table[[0, -1], 1], [0.2, 0.8], atol=0.02)
    assert_allclose(table[0b1111100000], 0.5)
    assert (abs(table - 0.5) < 0.32).all()


def test_fit_pooled_tables_nearly_matches_add_one_on_independent_rows():
    rng = np.random.default_rng(0)
    truth = rng.dirichlet(np.ones(3), size=(20, 16))  # add-one is optimal here
    counts = rng.multinomial(5, truth).astype(float)
    divergence = special.rel_entr(
        truth, fit_pooled_tables(list(counts), [[4, 4]] * 20)
    ).sum()
    assert divergence < 1.05 * special.rel_entr(truth, (counts + 1) / 8).sum()


def test_fit_pooled_tables_uses_fast_approximation_for_many_states(monkeypatch):
    monkeypatch.delattr("sknbn._learning.pooled._PooledModel")
    rng = np.random.default_rng(0)
    marginal = np.arange(1, 301) ** -1.5 / (np.arange(1, 301) ** -1.5).sum()
    truth = 0.3 * np.eye(300) + 0.7 * marginal
    counts = rng.multinomial(np.r_[0, [20] * 299], truth)
    table = fit_table(counts, [300])
    assert_allclose(table.sum(axis=1), 1)
    assert_allclose(table[0], (counts.sum(axis=0) + 1 / 300) / (counts.sum() + 1))
    divergence = special.rel_entr(truth, table).sum()
    assert divergence < 0.3 * special.rel_entr(truth, normalize_rows(counts + 1)).sum()
    assert_allclose(fit_table(1e9 * truth, [300]), truth, atol=1e-6)
    assert_allclose(fit_table(0 * truth, [300]), 1 / 300)


def test_fit_pooled_tables_generalizes_from_few_observed_configurations():
    counts = np.zeros((2**16, 2))
    observed = np.random.default_rng(0).choice(len(counts), 200, replace=False)
    counts[observed, observed % 2] = 1  # the variable copies its last parent
    table = fit_table(counts, [2] * 16)
    assert (table.argmax(axis=1) == np.arange(len(counts)) % 2).all()


def test_pooled_model_matches_numerical_laplace_approximation(monkeypatch):
    monkeypatch.setattr("sknbn._learning.pooled.N_ITERATIONS", 200)
    counts = np.array([[9, 2], [4, 5], [6, 3], [1, 7]])
    design = np.array([[1, a, 1 - a, b, 1 - b] for a in (1, 0) for b in (1, 0)])
    model = _PooledModel(counts.astype(float), [2, 2])

    def approximate_log_integral(shrinkage, concentration, uniform_count):
        shape = np.array([1, *[shrinkage] * 4])

        def compute_loss(logits):
            mean = special.expit(design @ logits)
            a, b = concentration * np.array([mean, 1 - mean]) + uniform_count / 2
            likelihood = stats.betabinom.logpmf(counts[:, 0], counts.sum(axis=1), a, b)
            p = special.expit(logits)
            prior = shape * np.log(p * (1 - p)) - special.betaln(shape, shape)
            return -likelihood.sum() - prior.sum()

        best = optimize.minimize(compute_loss, np.zeros(5))
        steps, f = 1e-3 * np.eye(5), compute_loss
        hessian = [
            [f(best.x + u + v) - f(best.x + u - v)
             - f(best.x - u + v) + f(best.x - u - v) for u in steps]
            for v in steps
        ]  # fmt: skip
        return best.x, -best.fun - np.linalg.slogdet(hessian)[1] / 2

    differences, log_effects = [], np.log(model.effects)
    for i in range(0, len(HYPERPARAMETER_GRID), 4):
        logits, joint = approximate_log_integral(*HYPERPARAMETER_GRID[i])
        # With concentration 0 the data drop out, which leaves the prior's integral.
        _, prior = approximate_log_integral(HYPERPARAMETER_GRID[i, 0], 0, 1)
        assert_allclose(np.subtract(*log_effects[..., i].T), logits, atol=1e-3)
        differences.append(joint - prior - model.log_marginals[i])
    assert np.ptp(differences) < 0.05  # it is defined up to a constant


def test_compute_log_determinants_is_exact_for_independent_parents():
    rng, sizes = np.random.default_rng(0), [1, 2, 3, 4]
    information = np.einsum("a,b,c,d->abcd", *(rng.gamma(2, size=n) for n in sizes))
    states = np.indices(sizes).reshape(len(sizes), -1)
    design = np.hstack([np.eye(n)[s] for n, s in zip(sizes, states, strict=True)])
    prior = rng.gamma(2, size=sum(sizes))
    hessian = design.T * information.ravel() @ design
    ends = np.cumsum(sizes)[:-1]
    actual = _compute_log_determinants(
        np.split(hessian.diagonal(), ends), np.split(prior, ends)
    )
    assert_allclose(actual, np.linalg.slogdet(hessian + np.diag(prior))[1])
