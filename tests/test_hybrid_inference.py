"""Inference in hybrid networks, against closed forms and numerical integrals."""

import copy
import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit, ndtr, ndtri
from scipy.stats import multivariate_normal, norm, truncnorm
from sklearn.exceptions import ConvergenceWarning

from sknbn._distributions.hybrid import HybridNetwork
from sknbn._distributions.noisy_max import NoisyMaxDistribution
from sknbn._distributions.regression import (
    CONTINUOUS,
    ContinuousRegression,
    Density,
    DiscreteRegression,
    LinearGaussian,
)
from sknbn._distributions.tabular import TabularDistribution
from sknbn._inference.hybrid import query, solver
from sknbn._inference.hybrid.engine import HybridInference
from sknbn._inference.hybrid.moves import resample_missing
from sknbn._model.binning import assign_bins
from sknbn._model.evidence import Evidence
from sknbn._model.graph import Graph
from sknbn._model.types import MISSING

EDGES = np.array([-2.0, -0.5, 0.5, 2.0])
LEVELS = np.array([0.1, 0.5, 0.9])
NAN = np.nan


@dataclass
class NormalDensity(Density):
    """A normal distribution, mixed with a point mass at zero."""

    mean: np.ndarray
    std: np.ndarray
    zero_mass: float

    def log_prob(self, values):
        scores = ((values - self.mean) / self.std) ** 2 + np.log(2 * np.pi)
        scores = np.log((1 - self.zero_mass) / self.std) - scores / 2
        if self.zero_mass:
            return np.where(values == 0, np.log(self.zero_mass), scores)
        return scores

    def compute_cdf(self, values):
        cdf = ndtr((values - self.mean) / self.std)
        return (1 - self.zero_mass) * cdf + self.zero_mass * (values >= 0)

    def compute_mean(self):
        return (1 - self.zero_mass) * self.mean

    def sample(self, uniforms):
        values = self.mean + self.std * ndtri(uniforms[1])
        return np.where(uniforms[0] < self.zero_mass, 0, values)


@dataclass
class GaussianNode(ContinuousRegression):
    """Has a row of `table` for each configuration: intercept, std and slopes."""

    parent_sizes: tuple[int, ...] = ()
    table: np.ndarray = None
    has_closed_form: bool = True
    zero_mass: float = 0.0
    transform: Callable = np.asarray
    size, kind, has_posterior = CONTINUOUS, "linear", False

    @property
    def point_masses(self):
        return np.zeros(1 if self.zero_mass else 0)

    def get_parameters(self, codes, n_rows):
        index = np.zeros(n_rows, int)
        for code, size in zip(codes, filter(None, self.parent_sizes), strict=True):
            index = index * size + np.asarray(code, int)
        columns = np.array(self.table, float)[index].T
        return LinearGaussian(columns[0], columns[2:], columns[1])

    def to_linear_gaussian(self, discrete_parents, n_rows):
        is_linear = self.transform is np.asarray and not self.zero_mass
        if self.has_closed_form and is_linear:
            return self.get_parameters(discrete_parents, n_rows)
        return None

    def predict_density(self, parents, n_rows):
        pairs = list(zip(parents, self.parent_sizes, strict=True))
        mean, slopes, std = self.get_parameters([x for x, k in pairs if k], n_rows)
        for slope, x in zip(slopes, [x for x, k in pairs if not k], strict=True):
            mean = mean + slope * self.transform(x)
        return NormalDensity(mean, std, self.zero_mass)

    def log_prob(self, family):
        return self.predict_density(family[:-1], len(family[-1])).log_prob(family[-1])

    def describe(self):
        return {}

    def sample_posterior(self, rng):
        return self


class LogisticNode(DiscreteRegression):
    """A binary child whose log odds are the sum of its parents."""

    size, kind, has_posterior, parent_sizes = 2, "linear", False, ()

    def __init__(self, parent_sizes):
        self.parent_sizes = parent_sizes

    def predict_log_proba(self, parents, n_rows):
        return np.log(expit([-sum(parents), sum(parents)]))

    def log_prob(self, family):
        return np.log(expit(sum(family[:-1]) * (2 * family[-1] - 1)))

    def describe(self):
        return {}

    def sample_posterior(self, rng):
        return self


STANDARD_NORMAL = GaussianNode((), [[0, 1]])


def make_network(parents, distributions):
    edges = {v: EDGES for v, d in enumerate(distributions) if d.size == CONTINUOUS}
    return HybridNetwork(Graph(tuple(parents)), distributions, edges)


def make_random_network(seed, sizes, has_closed_form=True, edge_probability=0.6):
    """Return a conditional Gaussian network; `sizes` lists discrete variables first."""
    rng, parents, distributions = np.random.default_rng(seed), [], []
    for v, size in enumerate(sizes):
        parents.append(tuple(u for u in range(v) if rng.random() < edge_probability))
        parent_sizes = tuple(sizes[u] for u in parents[v])
        n_rows = int(np.prod([*filter(None, parent_sizes)]))
        if size:
            table = rng.dirichlet(np.full(size, 2), n_rows)
            distributions.append(TabularDistribution(table, parent_sizes))
        else:
            table = rng.uniform(-1, 1, (n_rows, 2 + parent_sizes.count(CONTINUOUS)))
            table[:, 1] = rng.uniform(0.4, 1.2, n_rows)
            distributions.append(GaussianNode(parent_sizes, table, has_closed_form))
    return make_network(parents, distributions)


def make_evidence(network, values, **soft_evidence):
    values = np.array(values, float)
    codes = np.nan_to_num(values, nan=MISSING).astype(int)
    for v in network.bin_edges:
        codes[v] = assign_bins(values[v], EDGES)
    return Evidence(
        codes, numbers={v: values[v] for v in network.bin_edges}, **soft_evidence
    )


def sample_rows(network, n_rows, missing_fraction=0.5):
    rng, shape = np.random.default_rng(0), (len(network.graph), n_rows)
    values = resample_missing(network, np.zeros(shape), np.ones(shape, bool), rng, 0)
    return np.where(rng.random(shape) < missing_fraction, NAN, values)


def solve_closed_form(network, row):
    """Return each configuration's joint density, and all means and covariances."""
    continuous, n_variables = list(network.bin_edges), len(row)
    known = [v for v in continuous if not np.isnan(row[v])]
    choices = [
        [0] if v in continuous else range(size) if np.isnan(row[v]) else [row[v]]
        for v, size in enumerate(network.sizes)
    ]
    components = []
    for codes in map(np.array, itertools.product(*choices)):
        weight, intercepts = 1.0, codes.astype(float)
        slopes, stds = np.zeros((n_variables, n_variables)), np.zeros(n_variables)
        for v, parents in enumerate(network.graph.parents):
            if v not in continuous:
                weight *= np.exp(network.log_prob(v, codes[:, None]))[0]
                continue
            node = network.distributions[v].get_parameters(
                [codes[u] for u in parents if u not in continuous], 1
            )
            intercepts[v], stds[v] = node.intercept[0], node.std[0]
            slopes[v, [u for u in parents if u in continuous]] = node.coefficients[:, 0]
        inverse = np.linalg.inv(np.eye(n_variables) - slopes)
        mean, covariance = inverse @ intercepts, (inverse * stds**2) @ inverse.T
        if known:
            block = covariance[np.ix_(known, known)]
            weight *= multivariate_normal(mean[known], block).pdf(row[known])
            gain = covariance[:, known] @ np.linalg.inv(block)
            mean = mean + gain @ (row[known] - mean[known])
            covariance = covariance - gain @ covariance[known]
        components.append((weight, mean, covariance))
    return map(np.array, zip(*components, strict=True))


def assert_matches_closed_form(network, rows, tolerance):
    inference, evidence = HybridInference(network), make_evidence(network, rows)
    continuous = dict.fromkeys(network.bin_edges)
    marginals = inference.compute_marginals(evidence, range(len(rows)))
    marginals = np.split(marginals, np.cumsum(network.sizes))
    means = inference.compute_means(evidence, continuous)
    quantiles = inference.compute_quantiles(evidence, continuous, LEVELS)
    densities = inference.compute_log_density(evidence, None, continuous)
    for r, row in enumerate(rows.T):
        weights, centers, covariances = solve_closed_form(network, row)
        assert_allclose(densities[r], np.log(weights.sum()), atol=2 * tolerance)
        weights /= weights.sum()
        for v in np.flatnonzero(np.isnan(row)):
            center, std = centers[:, v], np.sqrt(covariances[:, v, v])
            if v not in continuous:
                expected = np.bincount(center.round().astype(int), weights)
            else:
                i, mean = list(continuous).index(v), weights @ center
                spread = np.sqrt(weights @ (std**2 + (center - mean) ** 2))
                assert_allclose(means[i, r], mean, atol=4 * tolerance * spread)
                levels = ndtr((quantiles[i, :, r, None] - center) / std) @ weights
                assert_allclose(levels, LEVELS, atol=tolerance)
                cdf = ndtr((EDGES[:, None] - center) / std) @ weights
                expected = np.diff(cdf, prepend=0, append=1)
            assert_allclose(marginals[v][:, r], expected, atol=tolerance)


NETWORK_SIZES = [(0,) * 6, (2, 3, 0, 0, 0, 0)]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("sizes", NETWORK_SIZES)
@pytest.mark.parametrize(
    ("has_closed_form", "tolerance"), [(True, 1e-9), (False, 0.06)]
)
def test_queries_match_closed_form(seed, sizes, has_closed_form, tolerance):
    network = make_random_network(seed, sizes, has_closed_form)
    assert_matches_closed_form(network, sample_rows(network, 16), tolerance)


@pytest.mark.parametrize("max_bits", [0, solver.MAX_ENUMERATED_BITS])
def test_discrete_groups_are_exact_with_any_continuous_leaves(monkeypatch, max_bits):
    monkeypatch.setattr(solver, "MAX_ENUMERATED_BITS", max_bits)
    network = make_random_network(1, (2, 3, 2, 2, 0, 0), False)
    rows = sample_rows(network, 10)
    rows[4] = 0.3
    assert_matches_closed_form(network, rows, 1e-9)


def test_large_discrete_group_is_exact():
    # A hidden Markov model with 2**40 paths, which ends in a noisy-OR node.
    transition, n_steps = np.array([[0.9, 0.1], [0.2, 0.8]]), 40
    effect = np.array([[1, 0], [0.3, 0.7]])
    noisy_or = NoisyMaxDistribution.from_effects(
        np.array([1, 0]), [effect], np.arange(2)
    )
    network = make_network(
        [(), *[(t,) for t in range(n_steps)], *[(t,) for t in range(n_steps)]],
        [
            TabularDistribution(transition[:1], ()),
            *[TabularDistribution(transition, (2,))] * (n_steps - 1),
            noisy_or,
            *[GaussianNode((2,), [[0, 1], [1, 1]], False)] * n_steps,
        ],
    )
    numbers, forward = np.random.default_rng(0).normal(size=n_steps), np.array([1, 0])
    for number in numbers:
        forward = forward @ transition * norm.pdf(number, [0, 1])
    forward *= effect[:, 0]
    evidence = make_evidence(network, np.r_[[NAN] * n_steps, 0, numbers][:, None])
    inference, last = HybridInference(network, max_particles=1), n_steps - 1
    assert_allclose(inference.log_likelihood(evidence), np.log(forward.sum()))
    posterior = inference.compute_marginals(evidence, [last])[:, 0]
    assert_allclose(posterior, forward / forward.sum())
    assert inference.compute_map(evidence, [last])[last, 0] == forward.argmax()
    codes = inference.sample(evidence, 1000, np.random.default_rng(0))
    assert codes[last].mean() == pytest.approx(posterior[1], abs=0.04)


def test_barren_target_leaves_other_targets_exact():
    prior = TabularDistribution(np.array([[0.3, 0.7]]), ())
    shifted = GaussianNode((2,), [[0, 1], [2, 1]], False)
    network = make_network([(), (0,), (1,)], [prior, shifted, LogisticNode((0,))])
    inference, evidence = HybridInference(network), Evidence.make_empty(network.sizes)
    marginals = inference.compute_marginals(evidence, range(3))[:, 0]
    cdf = ndtr(EDGES[:, None] - [0, 2]) @ [0.3, 0.7]
    assert_allclose(marginals[:7], [0.3, 0.7, *np.diff(cdf, prepend=0, append=1)])
    expected = 0.3 * 0.5 + 0.7 * norm(2).expect(expit)
    assert marginals[-1] == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize("sampler", ["closed form", "importance", "moves"])
def test_samples_match_closed_form(sampler):
    network = make_random_network(4, NETWORK_SIZES[1], sampler == "closed form", 1.0)
    row, rng = np.array([NAN, NAN, NAN, NAN, 1.0, NAN]), np.random.default_rng(0)
    if sampler == "moves":
        rows = row[:, None].repeat(4000, axis=1)
        values = resample_missing(network, np.nan_to_num(rows), np.isnan(rows), rng, 15)
    else:
        inference, evidence = (
            HybridInference(network),
            make_evidence(network, row[:, None]),
        )
        codes = inference.sample(evidence, 4000, copy.deepcopy(rng))
        values = inference.sample_rows(evidence, 4000, rng)
        assert_array_equal(codes[2:], assign_bins(values[2:], EDGES))
        assert len(np.unique(values[2])) > 3800
    weights, means, covariances = solve_closed_form(network, row)
    moments = covariances + means[:, :, None] * means[:, None]
    assert_allclose(values.mean(1), np.average(means, 0, weights), atol=0.08)
    expected = np.average(moments, 0, weights)
    assert_allclose(values @ values.T / 4000, expected, rtol=0.1, atol=0.1)


@pytest.mark.parametrize("has_closed_form", [True, False])
def test_compute_map_integrates_continuous_variables(has_closed_form):
    network = make_random_network(5, NETWORK_SIZES[1], has_closed_form)
    rows = sample_rows(network, 12)
    codes = HybridInference(network).compute_map(make_evidence(network, rows), range(6))
    assert (codes != MISSING).all()
    for row, states in zip(rows.T, codes[:2].T, strict=True):
        weights, means, _ = solve_closed_form(network, row)
        (weight,) = weights[(means[:, :2].round() == states).all(1)]
        assert weight >= (1 if has_closed_form else 0.8) * weights.max()


def make_nonlinear_network(std=0.01):
    """Return x, which is zero in 30% of rows, and y = x**2 + N(0, std**2)."""
    square = GaussianNode((0,), [[0, std, 1]], transform=np.square)
    return make_network([(), (0,)], [GaussianNode((), [[1, 1]], zero_mass=0.3), square])


@pytest.mark.parametrize("y", [0.02, 9.0, 36.0])
def test_tight_nonlinear_relation_matches_quadrature(y):
    network, grid = make_nonlinear_network(), np.arange(-7, 7, 1e-4)
    masses = 0.7 * norm.pdf(grid, 1) * norm.pdf(y, grid**2, 0.01) * 1e-4
    total = masses.sum() + 0.3 * norm.pdf(y, 0, 0.01)
    inference, evidence = HybridInference(network), make_evidence(network, [[NAN], [y]])
    assert_allclose(inference.log_likelihood(evidence), np.log(total), atol=0.15)
    mean = masses @ grid / total
    std = np.sqrt(masses @ grid**2 / total - mean**2)
    assert_allclose(inference.compute_means(evidence, {0: None}), mean, atol=0.3 * std)


def test_small_tolerance_resolves_a_minor_mode():
    network, grid = make_nonlinear_network(0.1), np.arange(-3, 3, 1e-3)
    masses = norm.pdf(grid, 1) * norm.pdf(1, grid**2, 0.1)
    evidence = make_evidence(network, [[NAN], [1]])
    mean = HybridInference(network, tolerance=0.02).compute_means(evidence, {0: None})
    assert_allclose(mean, np.average(grid, weights=masses), atol=0.05)


def test_point_mass_is_kept_by_quantiles_and_moves():
    network, rng = make_nonlinear_network(), np.random.default_rng(0)
    quantiles = HybridInference(network).compute_quantiles(
        Evidence.make_empty(network.sizes), {0: None}, np.array([0.2, 0.65])
    )
    assert_allclose(quantiles.ravel(), [0, norm(1).ppf(0.5)], atol=0)
    values = sample_rows(network, 4000, 0)
    is_missing = np.array([[True], [False]]).repeat(4000, axis=1)
    moved = resample_missing(network, values, is_missing, rng, 10)
    assert (moved[0] == 0).mean() == pytest.approx(0.3, abs=0.025)
    assert (moved[0] != values[0]).mean() > 0.5


@pytest.mark.parametrize("bounds", [(0.5, 2), (1, 1.001), (6, np.inf), (-np.inf, -1)])
def test_range_evidence_truncates(bounds):
    child = GaussianNode((0,), [[1, 1, 2]])
    network = make_network([(), (0,)], [STANDARD_NORMAL, child])
    evidence = make_evidence(
        network,
        [[NAN], [NAN]],
        ranges={0: np.array(bounds)[:, None]},
        likelihoods={0: np.linspace(0, 1, 5)[:, None]},
    )
    inference, expected = HybridInference(network), truncnorm(*bounds)
    means = inference.compute_means(evidence, network.bin_edges)[:, 0]
    assert_allclose(means, [0, 1] + expected.mean() * np.array([1, 2]), atol=0.1)
    mass = ndtr(bounds[1]) - ndtr(bounds[0])
    assert_allclose(inference.log_likelihood(evidence), np.log(mass), atol=1e-5)
    values = inference.sample_rows(evidence, 50, np.random.default_rng(0))
    assert bounds[0] <= values[0].min() < values[0].max() <= bounds[1]


def test_bins_and_likelihoods_match_bivariate_normal():
    network = make_network(
        [(), (0,)], [STANDARD_NORMAL, GaussianNode((0,), [[0, 1, 1]])]
    )
    edges, normal = np.r_[-20, EDGES, 20], multivariate_normal(cov=[[1, 1], [1, 2]])
    cdf = normal.cdf(np.dstack(np.meshgrid(edges, edges, indexing="ij")))
    expected = np.diff(np.diff(cdf, axis=0), axis=1)
    inference, evidence = HybridInference(network), Evidence.make_empty(network.sizes)
    assert_allclose(
        inference.compute_joint(evidence, [0, 1]), expected.ravel(), atol=0.01
    )
    likelihood = np.array([0, 1, 0, 0.2, 0.5])
    marginals = inference.compute_marginals(
        evidence.with_likelihoods({1: likelihood[:, None]}), [0, 1]
    )
    expected *= likelihood / (expected @ likelihood).sum()
    assert_allclose(marginals[:, 0], np.r_[expected.sum(1), expected.sum(0)], atol=0.04)


def test_intervention_fixes_value_without_a_density():
    child = GaussianNode((0,), [[0, 1, 2]])
    network = make_network([(), (0,), (1,)], [STANDARD_NORMAL, child, child])
    inference = HybridInference(network.intervene({1: 3.0}))
    evidence = make_evidence(network, [[NAN] * 3, [NAN, 3, 4], [NAN, 5, NAN]])
    means = inference.compute_means(evidence, network.bin_edges)
    assert_allclose(means.T, [[0, 3, 6], [0, 3, 5], [NAN] * 3])
    assert_allclose(inference.log_likelihood(evidence), [0, norm.logpdf(1), -np.inf])


def test_impossible_rows_are_not_filled():
    prior = TabularDistribution(np.array([[0.5, 0.5]]), ())
    copy = TabularDistribution(np.eye(2), (2,))
    network = make_network([(), (0,), (0,), ()], [prior, copy, copy, STANDARD_NORMAL])
    evidence = make_evidence(
        network, [[NAN, 0, NAN], [0, 1, 1], [1, NAN, 1], [NAN] * 3]
    )
    inference = HybridInference(network)
    assert_allclose(inference.compute_means(evidence, {3: None}), [[NAN, NAN, 0]])
    assert_allclose(inference.log_likelihood(evidence), [-np.inf, -np.inf, np.log(0.5)])
    for codes in (
        inference.compute_map(evidence, range(4)),
        inference.sample(evidence, 1, np.random.default_rng(0)),
    ):
        assert_array_equal(codes[:, :2], evidence.codes[:, :2])
        assert (codes[:, 2] != MISSING).all()


def test_row_has_same_answer_in_any_batch(monkeypatch):
    network = make_random_network(6, NETWORK_SIZES[1], False)
    inference, targets = HybridInference(network), range(6)
    evidence = make_evidence(network, sample_rows(network, 12))
    expected = inference.compute_marginals(evidence, targets)
    monkeypatch.setattr(query, "MAX_CELLS", 1)
    assert_allclose(inference.compute_marginals(evidence, targets), expected, atol=1e-8)
    assert inference.compute_marginals(evidence.take(slice(0)), targets).shape == (
        25,
        0,
    )


def test_unconverged_rows_are_named():
    network = make_nonlinear_network()
    evidence = make_evidence(network, [[1, NAN], [NAN, 4]])
    evidence = replace(evidence, index=np.array(["exact", "sampled"]))
    with pytest.warns(ConvergenceWarning, match="index 'sampled' have not converged"):
        HybridInference(network, max_particles=64).compute_means(evidence, {0: None})


def test_wide_network_matches_closed_form():
    network = make_random_network(7, (0,) * 100, False, 0.03)
    rows, exact = (
        sample_rows(network, 4, 0.25),
        make_random_network(7, (0,) * 100, True, 0.03),
    )
    means = [
        HybridInference(n).compute_means(make_evidence(n, rows), n.bin_edges)
        for n in (network, exact)
    ]
    assert np.sqrt(((means[0] - means[1])[np.isnan(rows)] ** 2).mean()) < 0.1


def test_prior_of_wide_network_needs_one_round():
    network = make_random_network(7, (0,) * 100, False, 0.03)
    inference = HybridInference(network, max_particles=128)
    means = inference.compute_means(
        Evidence.make_empty(network.sizes), network.bin_edges
    )
    _, expected, _ = solve_closed_form(network, np.full(100, NAN))
    assert_allclose(means.T, expected, atol=0.15)


def test_range_far_in_the_tail_of_a_tight_child():
    network = make_network(
        [(), (0,)], [STANDARD_NORMAL, GaussianNode((0,), [[0, 0.1, 2]])]
    )
    evidence = make_evidence(
        network, [[NAN], [NAN]], ranges={1: np.array([[20.0], [21]])}
    )
    mean = HybridInference(network).compute_means(evidence, {0: None})
    std = np.hypot(2, 0.1)
    assert_allclose(mean, truncnorm(20 / std, 21 / std).mean() * 2 / std, atol=0.05)


def test_range_of_one_value_selects_point_mass():
    network = make_nonlinear_network()
    evidence = make_evidence(network, [[NAN], [0.01]], ranges={0: np.zeros((2, 1))})
    expected = np.log(0.3) + norm.logpdf(0.01, 0, 0.01)
    assert_allclose(
        HybridInference(network).log_likelihood(evidence), expected, atol=0.05
    )


def test_compute_map_of_many_sampled_targets():
    rare = TabularDistribution(np.array([[0.7, 0.3]]), ())
    total = GaussianNode((0,), [[0, 1, 1]], False)
    parents, nodes = [()], [STANDARD_NORMAL]
    for v in range(1, 41, 2):
        parents += [(), (0, v)]
        nodes += [rare, replace(total, parent_sizes=(0, 2), table=[[0, 1, 1]] * 2)]
    network = make_network(parents, nodes)
    evidence = make_evidence(network, np.array([NAN, *[NAN, 0] * 20])[:, None])
    codes = HybridInference(network).compute_map(evidence, range(1, 41, 2))
    assert codes[1::2].sum() <= 2


def test_extreme_evidence_is_possible():
    child = GaussianNode((0, 0), [[0, 1, 1, 1]], False)
    parent = GaussianNode((0,), [[0, 1, 1]], False)
    network = make_network([(), (0,), (0, 1)], [STANDARD_NORMAL, parent, child])
    evidence = make_evidence(network, [[1e3], [NAN], [2100]])
    mean = HybridInference(network).compute_means(evidence, {1: None})
    assert_allclose(mean, 1050, atol=0.3)
