"""Noisy-OR and noisy-MAX distributions, against their full tables and closed forms."""

import itertools
import pickle

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal

import sknbn
from sknbn import BayesianNetworkEstimator, IntractableError
from sknbn._inference import expansion
from sknbn._model.configurations import enumerate_states
from sknbn.inspection import table_sensitivity
from sknbn.tables import CPT, NoisyMax, noisy_max, noisy_or

seeds = st.integers(0, 2**32 - 1)


def make_random_tables(rng, n_variables=6):
    """Return roots and noisy-MAX nodes with zeros, in a random column order."""
    states = {f"v{i}": list(range(rng.integers(2, 4))) for i in range(n_variables)}

    def draw_row(name):
        row = rng.dirichlet(np.ones(len(states[name])))
        row[1:] *= rng.random(len(row) - 1) < 0.7
        return dict(enumerate(row / row.sum()))

    tables = {}
    for name in states:
        parents = [parent for parent in tables if rng.random() < 0.6]
        causes = {
            parent: {state: draw_row(name) for state in rng.permutation(states[parent])}
            for parent in rng.permutation(parents).tolist()
        }
        tables[name] = noisy_max(causes, states=states[name], leak=draw_row(name))
    return {name: tables[name] for name in rng.permutation(list(tables)).tolist()}


def make_model_pair(rng, **params):
    tables = make_random_tables(rng)
    expanded = {name: table.to_frame() for name, table in tables.items()}
    return [
        BayesianNetworkEstimator.from_tables(t, **params) for t in (tables, expanded)
    ]


def make_noisy_or(strengths, prevalence=0.1, leak=0.05):
    causes = {
        f"c{i}": {"no": 1 - prevalence, "yes": prevalence}
        for i in range(len(strengths))
    }
    effect = noisy_or(dict(zip(causes, strengths, strict=True)), leak=leak)
    return BayesianNetworkEstimator.from_tables(causes | {"y": effect})


def mask_values(X, fraction, seed=0):
    return X.mask(np.random.default_rng(seed).random(X.shape) < fraction)


def fit_noisy_max(X, **params):
    dag = [(name, "y") for name in X if name != "y"]
    return BayesianNetworkEstimator(
        dag, distributions={"y": "noisy_max"}, **params
    ).fit(X)


def get_strengths(model):
    """Recover each cause's strength from queries alone."""
    causes = [name for name in model.states_ if name != "y"]
    is_present = np.vstack([np.zeros(len(causes)), np.eye(len(causes))])
    rows = pd.DataFrame(np.where(is_present, "yes", "no"), columns=causes)
    absent = model.predict_proba(rows, targets="y")["y", "no"].to_numpy()
    return 1 - absent[1:] / absent[0]


class TestAgainstFullTables:
    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def always_factorize(cls):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(expansion, "MAX_EXPANDED_CELLS", 0)
            yield

    @given(seeds)
    def test_to_frame_equals_enumeration_of_effects(self, seed):
        for table in make_random_tables(np.random.default_rng(seed), 4).values():
            effects, frame = table.get_effects(), table.to_frame()
            expected = np.zeros(frame.shape)
            configurations = itertools.product(*(rows for _, rows in effects.values()))
            for row, chosen in zip(expected, configurations, strict=True):
                factors = [table.leak.to_numpy(), *chosen]
                for levels in itertools.product(table.states, repeat=len(factors)):
                    row[max(levels)] += np.prod([*map(np.take, factors, levels)])
            assert_allclose(frame, expected, atol=1e-12)

    @given(seeds)
    def test_queries_are_equal(self, device, seed):
        rng = np.random.default_rng(seed)
        model, expanded = make_model_pair(rng, on_impossible="nan", device=device)
        rows = {name: rng.choice(labels, 30) for name, labels in model.states_.items()}
        X = mask_values(pd.DataFrame(rows), 0.6, seed)
        assert_allclose(model.predict_proba(X), expanded.predict_proba(X), atol=1e-9)
        assert_allclose(model.score_samples(X), expanded.score_samples(X), atol=1e-9)
        possible = X[np.isfinite(expanded.score_samples(X))]
        assert_allclose(
            *(expanded.score_samples(m.predict(possible)) for m in (model, expanded)),
            atol=1e-7,
        )
        for targets in "v0", ["v5", "v1"]:
            options = {"evidence": {"v4": {0: 0.3, 1: 0.9}}, "do": {"v2": 1}}
            assert_allclose(
                model.query(targets, **options),
                expanded.query(targets, **options),
                atol=1e-9,
            )

    @given(seeds)
    def test_statistics_are_equal_on_every_path(self, seed):
        rng = np.random.default_rng(seed)
        model, expanded = make_model_pair(rng)
        network, X = model.network_, model.sample(40, random_state=seed)
        evidence, weights = model.reader_.read(X).evidence, rng.random(len(X))
        inferred, _ = model.inference_.compute_expected_counts(evidence, weights)
        assert_allclose(network.log_prob(evidence.codes), expanded.score_samples(X))
        for v, distribution in enumerate(network.distributions):
            family = network.select_family(evidence.codes, v)
            direct = distribution.collect_statistics(family, weights)
            assert_allclose(direct, inferred[v], atol=1e-8)
            every_row = enumerate_states(
                [*distribution.parent_sizes, distribution.size]
            )
            probabilities = np.exp(distribution.log_prob(every_row))
            assert_allclose(probabilities, distribution.to_table().ravel(), atol=1e-12)

    @pytest.mark.parametrize("seed", range(4))
    @pytest.mark.parametrize("is_conditional", [False, True])
    def test_sample_has_the_right_marginals(self, device, seed, is_conditional):
        model, expanded = make_model_pair(np.random.default_rng(seed), device=device)
        evidence = {"v5": expanded.query("v5").idxmax()} if is_conditional else {}
        X = model.sample(40_000, evidence, random_state=0)
        for name, column in X.items():
            frequencies = column.value_counts(normalize=True, sort=False)
            assert_allclose(frequencies, expanded.query(name, evidence), atol=0.012)

    def test_sensitivity_and_export_use_the_full_table(self, tmp_path):
        model, expanded = make_model_pair(np.random.default_rng(0))
        assert_frame_equal(*(table_sensitivity(m, "v5") for m in (model, expanded)))
        model.write(tmp_path / "model.xml")
        read = BayesianNetworkEstimator.read(tmp_path / "model.xml")
        assert_allclose(read.predict_proba({}), expanded.predict_proba({}))


class TestManyCauses:
    @pytest.fixture(scope="class")
    @classmethod
    def diagnosis(cls):
        rng = np.random.default_rng(0)
        priors, strengths = rng.uniform(0.001, 0.02, 300), rng.random((60, 300))
        strengths[3:] *= rng.random((57, 300)) < 0.1
        tables = {i: {"no": 1 - p, "yes": p} for i, p in enumerate(priors)}
        for j, row in enumerate(strengths):
            causes = {i: row[i] for i in np.flatnonzero(row).tolist()}
            tables[f"f{j}"] = noisy_or(causes, leak=0.01)
        return BayesianNetworkEstimator.from_tables(tables), priors, strengths

    @pytest.mark.parametrize("n_negative", [0, 57])
    def test_predict_proba_equals_quickscore(self, diagnosis, n_negative):
        model, priors, strengths = diagnosis
        negative = list(range(3, 3 + n_negative))
        total, joint = 0.0, np.zeros(300)
        for size in range(4):  # inclusion-exclusion over the positive findings
            for subset in itertools.combinations(range(3), size):
                present = priors * (1 - strengths[[*subset, *negative]]).prod(0)
                term = (-0.99) ** size * (present + 1 - priors).prod()
                total += term
                joint += term * present / (present + 1 - priors)
        evidence = {f"f{j}": "yes" if j < 3 else "no" for j in range(3 + n_negative)}
        actual = model.predict_proba(evidence, targets=range(300))
        assert_allclose(actual.xs("yes", axis=1, level=1).iloc[0], joint / total)

    def test_cpts_expands_only_what_is_read(self, diagnosis):
        model = diagnosis[0]
        assert model.cpts_[0].shape == (1, 2)
        with pytest.raises(IntractableError, match=r"'f0' would have 2\^301 cells"):
            model.cpts_["f0"]
        edited = BayesianNetworkEstimator.from_tables(
            model.cpts_ | {0: {"no": 0, "yes": 1}}
        )
        assert_allclose(edited.query("f0"), model.query("f0", {0: "yes"}))

    def test_save_and_pickle_keep_the_parameters(self, diagnosis, tmp_path):
        model = diagnosis[0]
        model.save(tmp_path / "model")
        expected = model.query(0, {"f0": "yes"})
        for copy in sknbn.load(tmp_path / "model"), pickle.loads(pickle.dumps(model)):
            assert copy.query(0, {"f0": "yes"}).equals(expected)
            assert repr(copy.distributions_["f1"]) == repr(model.distributions_["f1"])

    def test_approximate_inference_is_close(self, diagnosis):
        exact, evidence = diagnosis[0], {"f3": "yes", "f4": "yes", "f5": "no"}
        model = BayesianNetworkEstimator.from_tables(exact.distributions_)
        model.set_params(inference="approximate", time_limit=1e-9)
        actual = model.predict_proba(evidence, targets=range(300))
        assert_allclose(
            actual, exact.predict_proba(evidence, targets=range(300)), atol=0.1
        )
        assert (model.sample(5, evidence, random_state=0)["f3"] == "yes").all()


class TestFit:
    STRENGTHS = np.linspace(0.2, 0.9, 30)

    @pytest.fixture(scope="class")
    @classmethod
    def X(cls):
        return make_noisy_or(cls.STRENGTHS[::8], 0.3).sample(600, random_state=0)

    def test_fit_recovers_thirty_strengths_with_missing_values(self):
        X = make_noisy_or(self.STRENGTHS, 0.05).sample(5000, random_state=0)
        model = fit_noisy_max(mask_values(X, 0.1))
        # A strength is seen in the rows where no other cause acts.
        n_rows = 5000 * 0.05 * 0.81 * np.prod(1 - 0.05 * self.STRENGTHS)
        errors = get_strengths(model) - self.STRENGTHS
        z = errors / np.sqrt((1 - self.STRENGTHS) / n_rows)
        assert abs(z).max() < 3.5
        assert np.sqrt(np.mean(z**2)) < 1.3
        assert_allclose(
            model.distributions_["y"].strengths["yes"], get_strengths(model)
        )

    def test_fit_maximizes_the_likelihood(self, X):
        X = mask_values(X, 0.2)
        model = fit_noisy_max(X, prior="mle", tol=1e-9)
        best = model.score_samples(X).sum()
        strengths = dict(zip(X, get_strengths(model), strict=False))
        leak = model.distributions_["y"].leak["yes"]
        for name, step in itertools.product(strengths, [-0.002, 0.002]):
            moved = noisy_or(strengths | {name: strengths[name] + step}, leak=leak)
            other = BayesianNetworkEstimator.from_tables(model.cpts_ | {"y": moved})
            assert other.score_samples(X).sum() < best

    def test_fit_does_not_depend_on_the_order_of_labels(self, X):
        renamed = X.astype(object).replace({"yes": "ill", "no": "well"})
        actual = fit_noisy_max(renamed).distributions_["y"]
        assert actual.order == ["well", "ill"]
        assert_allclose(
            actual.strengths["ill"], get_strengths(fit_noisy_max(X)), atol=1e-4
        )

    def test_fit_recovers_graded_effects(self):
        levels = ["none", "mild", "severe"]
        causes = {
            "a": {
                "low": {"mild": 0.3},
                "off": {},
                "high": {"mild": 0.2, "severe": 0.6},
            },
            "b": {0: {}, 1: {"mild": 0.5, "severe": 0.1}},
        }
        truth = BayesianNetworkEstimator.from_tables(
            {name: dict.fromkeys(rows, 1 / len(rows)) for name, rows in causes.items()}
            | {"y": noisy_max(causes, states=levels, leak={"mild": 0.1})}
        )
        X = truth.sample(20_000, random_state=0)
        with pytest.raises(ValueError, match="needs ordered states"):
            fit_noisy_max(X)
        model = fit_noisy_max(X.assign(y=X["y"].cat.as_ordered()))
        actual, expected = (m.distributions_["y"].parameters for m in (model, truth))
        assert list(actual.index) == list(expected.index)
        assert_allclose(actual, expected, atol=0.025)

    def test_weights_and_dask_equal_repeated_rows(self, X):
        X = mask_values(X, 0.1)
        model = fit_noisy_max(pd.concat([X, X]))
        expected = get_strengths(model)
        model.fit(X, sample_weight=np.full(len(X), 2))
        assert_allclose(get_strengths(model), expected, atol=1e-5)
        model.fit(dd.from_pandas(pd.concat([X, X], ignore_index=True), 2))
        assert_allclose(get_strengths(model), expected, atol=1e-5)

    def test_partial_fit_approaches_one_fit_and_takes_new_parent_states(self, X):
        model = fit_noisy_max(X[:300]).partial_fit(X[300:])
        assert_allclose(
            get_strengths(model), get_strengths(fit_noisy_max(X)), atol=0.05
        )
        model.partial_fit(X[:50].assign(c0="severe", y="yes"))
        assert model.distributions_["y"].strengths.loc[("c0", "severe"), "yes"] > 0.9
        with pytest.raises(ValueError, match="order of a new state"):
            model.partial_fit(X[:5].assign(y="maybe"))

    def test_a_prior_network_keeps_its_family_and_its_weight(self, X):
        expert = make_noisy_or([0.5] * 4, 0.3)
        data_only = get_strengths(fit_noisy_max(X))
        for size, expected in (1e-3, data_only), (1e7, 0.5):
            model = BayesianNetworkEstimator(prior=expert, equivalent_sample_size=size)
            assert isinstance(model.fit(X.iloc[:, ::-1]).distributions_["y"], NoisyMax)
            assert_allclose(get_strengths(model), expected, atol=0.01)
        model = BayesianNetworkEstimator(prior=expert).fit(X)
        assert_allclose(get_strengths(model), data_only, atol=0.06)
        model.set_params(distributions={"y": "table"})
        assert isinstance(model.fit(X).distributions_["y"], CPT)

    def test_a_prior_network_lets_causes_be_latent(self, X):
        expert = make_noisy_or([0.5] * 4, 0.3)
        model = BayesianNetworkEstimator(prior=expert, equivalent_sample_size=20)
        model.fit(X.drop(columns="c0"))
        assert_allclose(model.query("y")["yes"], (X["y"] == "yes").mean(), atol=0.02)

    def test_predict_interval_matches_the_posterior_on_a_grid(self):
        X = make_noisy_or([0.6, 0.4], 0.4, 0.1).sample(150, random_state=0)
        grid = (np.arange(80) + 0.5) / 80
        leak, first, second = np.meshgrid(grid, grid, grid, indexing="ij")
        log_posterior = 0
        for (a, b, y), n in (X == "yes").value_counts().items():
            absent = (1 - leak) * (1 - first * a) * (1 - second * b)
            log_posterior += n * np.log(1 - absent if y else absent)
        risk = 1 - (1 - leak) * (1 - first) * (1 - second)
        weights = np.exp(log_posterior - log_posterior.max())
        expected = np.quantile(
            risk, [0.025, 0.975], weights=weights, method="inverted_cdf"
        )
        model = fit_noisy_max(X, prior="k2")
        bounds = model.predict_interval({"c0": "yes", "c1": "yes"}, targets="y")
        actual = [bound["y", "yes"].item() for bound in bounds]
        assert_allclose(actual, expected, atol=0.15 * np.ptp(expected))
        (network,) = model.sample_networks(1, random_state=0)
        assert isinstance(network.distributions_["y"], NoisyMax)

    def test_do_needs_rows_for_the_state_but_not_for_each_configuration(self):
        X = make_noisy_or(self.STRENGTHS, 0.05).sample(800, random_state=0)
        X["c0"] = X["c0"].cat.add_categories("never")
        model = fit_noisy_max(X)
        assert model.query("y", do={"c29": "yes"})["yes"] > 0.8
        with pytest.raises(ValueError, match=r"Positivity fails.*'c0': 'never'"):
            model.query("y", do={"c0": "never"})

    @pytest.mark.parametrize(
        ("distributions", "error", "message"),
        [
            ({"y": "noisy_or"}, ValueError, "Did you mean 'noisy_max'"),
            ({"z": "table"}, ValueError, "Unknown variable 'z'"),
            ("noisy_max", TypeError, "or a dict such as"),
        ],
    )
    def test_invalid_distributions_raise(self, X, distributions, error, message):
        with pytest.raises(error, match=message):
            BayesianNetworkEstimator([], distributions=distributions).fit(X)
