"""Credible intervals, compared with Beta quantiles, quadrature and simulation."""

import copy
import itertools
import pickle
from functools import partial

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from oracle import (
    enumerate_joint,
    make_network_from_tables,
    make_random_evidence,
    mask_values,
    random_tables,
)
from pandas.testing import assert_frame_equal
from scipy import stats
from sklearn.preprocessing import StandardScaler

import sknbn
from sknbn import (
    AveragedNetworks,
    BayesianNetworkEstimator,
    ImpossibleEvidenceError,
    IntractableError,
    NetworkClassifier,
    NetworkImputer,
    NeuralBNUnderstudy,
)
from sknbn._estimators import tabular
from sknbn._learning import missingness
from sknbn.causal import causal_effect, effect_interval
from sknbn.datasets import load_penguins, load_titanic, make_network

EDGE = [("a", "b")]
MANY_NETWORKS = {"n_networks": 4000}
TITANIC = [("Class", "Survived"), ("Sex", "Survived")]


def make_rows(*counts):
    """Return a table of a and b, with `counts` rows of 00, 01, 10, 11, ?0 and ?1."""
    assignments = [*itertools.product([0, 1, None], [0, 1])][: len(counts)]
    return pd.DataFrame(
        np.repeat(assignments, counts, axis=0), columns=["a", "b"], dtype=float
    )


def compute_bounds(model, target, evidence=None, **options):
    interval = model.predict_interval(
        evidence or {}, targets=target, **MANY_NETWORKS | options
    )
    return np.array([bound[target, 1].item() for bound in interval])


@pytest.fixture(scope="module")
def titanic():
    return BayesianNetworkEstimator(TITANIC).fit(load_titanic())


class TestCompleteData:
    @pytest.mark.parametrize(
        ("prior", "pseudocount"),
        [("k2", 1), ("bdeu", 5 / 4), (3, 3), ("mle", 0.5), ({"b": 2}, 2)],
    )
    @pytest.mark.parametrize("coverage", [0.5, 0.95])
    def test_interval_of_cpt_row_equals_beta_interval(
        self, prior, pseudocount, coverage
    ):
        model = BayesianNetworkEstimator(EDGE, prior=prior).fit(make_rows(20, 5, 4, 9))
        expected = stats.beta(9 + pseudocount, 4 + pseudocount).interval(coverage)
        assert_allclose(
            compute_bounds(model, "b", {"a": 1}, coverage=coverage),
            expected,
            atol=0.015,
        )

    @pytest.mark.parametrize("prior", ["pooled", "k2", "mle"])
    def test_interval_of_unobserved_state_starts_at_zero(self, prior):
        model = BayesianNetworkEstimator(EDGE, prior=prior).fit(
            make_rows(10, 10, 12, 0)
        )
        lower, upper = compute_bounds(model, "b", {"a": 1})
        assert lower == 0
        assert 0.1 < upper < 0.35

    def test_interval_uses_prior_network_zeros_and_weight(self):
        prior_network = make_network_from_tables(
            {"a": ([], [[0.5, 0.5]]), "b": (["a"], [[1, 0], [0.5, 0.5]])}
        )
        model = BayesianNetworkEstimator(prior=prior_network, equivalent_sample_size=40)
        model.fit(make_rows(5, 0, 2, 6))
        assert compute_bounds(model, "b", {"a": 0}).tolist() == [0, 0]
        expected = stats.beta(16, 12).interval(0.95)
        assert_allclose(compute_bounds(model, "b", {"a": 1}), expected, atol=0.015)

    def test_pooled_prior_correlates_cpt_rows(self):
        """The mean of 256 CPT rows is as precise as one frequency in 300 rows."""
        X = pd.DataFrame(np.random.default_rng(0).integers(2, size=(300, 9)))
        model = BayesianNetworkEstimator([(i, 8) for i in range(8)]).fit(X)
        width = np.ptp(compute_bounds(model, 8, n_networks=500))
        assert width == pytest.approx(2 * 1.96 * 0.5 / 300**0.5, rel=0.25)

    @pytest.mark.parametrize("prior", ["pooled", "k2"])
    def test_sample_networks_is_centred_on_estimate(self, prior):
        X = load_penguins()[["species", "sex", "body_mass_g"]]
        dag = [("species", "body_mass_g"), ("body_mass_g", "sex"), ("species", "sex")]
        model = BayesianNetworkEstimator(dag, prior=prior).fit(X)
        networks = model.sample_networks(500, random_state=0)
        for v, table in enumerate(model.network_.tables):
            mean = np.mean([network.network_.tables[v] for network in networks], axis=0)
            assert np.abs(mean - table).mean() < 0.025

    @pytest.mark.parametrize("missing_rate", [0, 0.3])
    @pytest.mark.parametrize("graph", ["given", "unknown"])
    def test_intervals_have_nominal_coverage(self, graph, missing_rate):
        is_covered = []
        for seed in range(12):
            truth = make_network(7, n_states=(2, 3), random_state=seed)
            X = mask_values(truth.sample(300, random_state=0), missing_rate, seed)
            model = (
                BayesianNetworkEstimator(truth.dag_)
                if graph == "given"
                else AveragedNetworks()
            )
            evidence = mask_values(truth.sample(30, random_state=1), 0.5)
            lower, upper = model.fit(X).predict_interval(evidence, n_networks=200)
            expected = truth.predict_proba(evidence)
            is_covered.extend(
                ((lower <= expected) & (expected <= upper)).to_numpy()[lower < upper]
            )
        assert 0.89 < np.mean(is_covered) < 0.99


class TestMissingValues:
    @staticmethod
    def integrate_interval(counts):
        """Return the interval of P(b = 1 | a = 1) under flat priors, from a grid."""
        grid = (np.arange(120) + 0.5) / 120
        a, b0, b1 = np.meshgrid(grid, grid, grid, indexing="ij", sparse=True)
        joint = [(1 - a) * (1 - b0), (1 - a) * b0, a * (1 - b1), a * b1]
        joint += [joint[0] + joint[2], joint[1] + joint[3]]
        log_likelihoods = sum(n * np.log(p) for n, p in zip(counts, joint, strict=True))
        masses = np.exp(log_likelihoods - log_likelihoods.max()).sum((0, 1))
        return np.interp([0.025, 0.975], masses.cumsum() / masses.sum(), grid + 1 / 240)

    @pytest.mark.parametrize(
        "counts",
        [
            (30, 10, 12, 28, 20, 15),
            (12, 6, 7, 15, 200, 160),
            (20, 2, 9, 3, 0, 90),
            (12, 6, 7, 15, 2000, 2200),
        ],
    )
    def test_expected_counts_are_not_observed_ones(self, counts):
        model = BayesianNetworkEstimator(EDGE, prior="k2").fit(make_rows(*counts))
        expected = self.integrate_interval(counts)
        assert_allclose(
            compute_bounds(model, "b", {"a": 1}), expected, atol=0.2 * np.ptp(expected)
        )

    def test_pooled_interval_width_matches_quadrature(self):
        counts = 24, 12, 14, 30, 400, 320
        model = BayesianNetworkEstimator(EDGE).fit(make_rows(*counts))
        width = np.ptp(self.integrate_interval(counts))
        assert np.ptp(compute_bounds(model, "b", {"a": 1})) == pytest.approx(
            width, rel=0.25
        )

    def test_subsampled_rows_match_quadrature(self, monkeypatch):
        counts = 120, 60, 70, 150, 1000, 800
        monkeypatch.setattr(missingness, "MAX_SAMPLE_ROWS", 300)
        model = BayesianNetworkEstimator(EDGE, prior="k2").fit(make_rows(*counts))
        expected = self.integrate_interval(counts)
        assert_allclose(
            compute_bounds(model, "b", {"a": 1}), expected, atol=0.2 * np.ptp(expected)
        )

    def test_latent_variable_widens_only_its_interval(self):
        truth = {"h": ([], [[0.6, 0.4]])} | {
            name: (["h"], [[0.85, 0.15], [0.2, 0.8]]) for name in "abc"
        }
        X = make_network_from_tables(truth).sample(400, random_state=0)
        model = BayesianNetworkEstimator(
            make_network_from_tables(truth).dag_, prior="k2", random_state=0
        )
        model.fit(X.assign(h=X["h"].mask(X["h"].notna())))
        expected = stats.beta(*X["a"].value_counts()[[1, 0]]).interval(0.95)
        assert_allclose(compute_bounds(model, "a"), expected, atol=0.015)
        fully_observed = BayesianNetworkEstimator(
            make_network_from_tables(truth).dag_, prior="k2"
        ).fit(X)
        assert np.ptp(compute_bounds(model, "h")) > 1.3 * np.ptp(
            compute_bounds(fully_observed, "h")
        )

    @pytest.mark.parametrize("kind", [BayesianNetworkEstimator, AveragedNetworks])
    def test_copies_keep_intervals_but_no_rows(self, kind, tmp_path):
        dag = {"dag": TITANIC} if kind is BayesianNetworkEstimator else {}
        X = mask_values(load_titanic(), 0.2)
        small, model = (kind(**dag).fit(data) for data in (X[::5], X))
        assert len(pickle.dumps(model)) < 1.5 * len(pickle.dumps(small))
        model.save(tmp_path / "model")
        expected = model.predict_interval(X[::500])
        for duplicate in sknbn.load(tmp_path / "model"), copy.deepcopy(model):
            for bound, expected_bound in zip(
                duplicate.predict_interval(X[::500]), expected, strict=True
            ):
                assert_frame_equal(bound, expected_bound)

    def test_intervals_after_partial_fit_need_complete_batches(self):
        X, model = make_rows(20, 5, 4, 9), BayesianNetworkEstimator(EDGE)
        expected = compute_bounds(model.fit(X), "b")
        model.fit(X[::2]).partial_fit(X[1::2])
        assert_allclose(compute_bounds(model, "b"), expected)
        for batch in make_rows(1, 1, 1, 1, 5, 5), X:
            with pytest.raises(ValueError, match="Call fit on all the rows"):
                model.partial_fit(batch).predict_interval({})


class TestPublicMethods:
    @settings(max_examples=15)
    @given(tables=random_tables(zeros=False), seed=st.integers(0, 2**32 - 1))
    def test_predict_interval_matches_sample_networks(self, tables, seed, device):
        truth, (assignments, _) = (
            make_network_from_tables(tables),
            enumerate_joint(tables),
        )
        model = BayesianNetworkEstimator(truth.dag_, device=device)
        model.fit(truth.sample(30, random_state=0))
        evidence = make_random_evidence(assignments, seed)
        networks = model.sample_networks(39, random_state=seed)
        posteriors = np.array([network.predict_proba(evidence) for network in networks])
        lower, upper = model.predict_interval(
            evidence, n_networks=39, random_state=seed
        )
        assert_allclose(lower, posteriors.min(0), atol=0.0101)
        assert_allclose(upper, posteriors.max(0), atol=0.0101)

    def test_predict_interval_has_layout_of_predict_proba(self, titanic):
        evidence = mask_values(load_titanic()[::200], 0.5).set_axis([3, 1] * 6)
        posteriors = titanic.predict_proba(evidence)
        lower, upper = titanic.predict_interval(evidence)
        assert ((lower <= posteriors) & (posteriors <= upper)).all(axis=None)
        assert_frame_equal(
            lower.where(lower == upper), posteriors.where(posteriors.isin([0, 1]))
        )
        assert titanic.predict_interval(evidence[:0])[0].shape == (
            0,
            posteriors.shape[1],
        )

    def test_predict_interval_is_independent_of_batching(self, titanic, monkeypatch):
        evidence = mask_values(load_titanic()[::200], 0.5)
        predict_interval = partial(titanic.predict_interval, n_networks=100)
        batched, _ = predict_interval(evidence)
        assert_frame_equal(predict_interval(evidence[5:6])[0], batched[5:6])
        monkeypatch.setattr(tabular, "MAX_BATCH_ELEMENTS", 5000)
        assert_frame_equal(predict_interval(evidence)[0], batched)

    def test_predict_interval_accepts_soft_evidence_and_do(self):
        model = BayesianNetworkEstimator(EDGE, prior="k2").fit(make_rows(20, 5, 4, 9))
        assert_allclose(
            compute_bounds(model, "a", {"b": {1: 0.3}}),
            compute_bounds(model, "a", {"b": 1}),
        )
        assert_allclose(
            compute_bounds(model, "a", do={"b": 1}), compute_bounds(model, "a")
        )
        assert_allclose(
            compute_bounds(model, "b", do={"a": 1}),
            compute_bounds(model, "b", {"a": 1}),
        )

    @pytest.mark.parametrize(
        ("option", "expected"),
        [("error", None), ("nan", [np.nan] * 2), ("marginal", [0, 1])],
    )
    def test_predict_interval_follows_on_impossible(self, option, expected):
        model = BayesianNetworkEstimator(EDGE, prior="mle", on_impossible=option)
        model.fit(make_rows(5, 0, 5, 5).assign(c=[0, 1, 1] * 5))
        if expected is None:
            with pytest.raises(ImpossibleEvidenceError):
                compute_bounds(model, "c", {"a": 0, "b": 1})
        else:
            assert_allclose(compute_bounds(model, "c", {"a": 0, "b": 1}), expected)

    def test_sample_networks_returns_fitted_estimators(self, titanic, tmp_path):
        state = np.random.get_state()[1].copy()  # noqa: NPY002
        first, second = titanic.sample_networks(2, random_state=0)
        assert (np.random.get_state()[1] == state).all()  # noqa: NPY002
        assert not first.cpts_["Survived"].equals(second.cpts_["Survived"])
        first.save(tmp_path / "model")
        resampled = titanic.sample_networks(2, random_state=0)[0]
        assert_frame_equal(
            sknbn.load(tmp_path / "model").cpts_["Sex"], resampled.cpts_["Sex"]
        )
        assert first.query("Survived", do={"Sex": "Male"}).sum() == pytest.approx(1)
        assert titanic.sample_networks(0) == []

    def test_sample_networks_follows_graph_weights(self):
        model = AveragedNetworks([EDGE, []]).fit(make_rows(9, 5, 5, 9))
        has_edge = [n.dag_.has_edge("a", "b") for n in model.sample_networks(100)]
        assert 0.2 < np.mean(has_edge) < 0.8
        assert np.mean(has_edge) == pytest.approx(
            model.edge_probabilities_.iloc[0, 1], abs=0.01
        )

    def test_classifier_delegates_predict_interval(self, titanic):
        X = load_titanic()
        y = X.pop("Survived")
        classifier = NetworkClassifier(BayesianNetworkEstimator(TITANIC)).fit(X, y)
        expected = titanic.predict_interval(X[::300], targets="Survived", coverage=0.8)
        assert_allclose(classifier.predict_interval(X[::300], coverage=0.8), expected)
        with pytest.raises(ValueError, match="Fit AveragedNetworks"):
            NetworkClassifier().fit(X, y).predict_interval(X)


class TestErrors:
    @pytest.mark.parametrize(
        ("model", "message"),
        [
            (BayesianNetworkEstimator(), "Fit AveragedNetworks.*pass it back as dag"),
            (
                AveragedNetworks([EDGE, sknbn.structure.TreeSearch()]),
                "graph was learned",
            ),
            (NeuralBNUnderstudy(EDGE, max_steps=2), "no posterior.*AveragedNetworks"),
            (
                make_network_from_tables(
                    {"a": ([], [[0.5] * 2]), "b": ([], [[0.5] * 2])}
                ),
                "no counts",
            ),
        ],
    )
    def test_model_without_posterior_raises(self, model, message):
        if not hasattr(model, "states_"):
            model.fit(make_rows(20, 5, 4, 9))
        for call in (
            lambda: model.predict_interval({}),
            lambda: model.sample_networks(2),
            lambda: effect_interval(model, "a", "b", EDGE),
        ):
            with pytest.raises(ValueError, match=message):
                call()

    @pytest.mark.parametrize(
        ("options", "message"),
        [
            ({"coverage": 95}, "such as 0.95"),
            ({"coverage": 1}, "between 0 and 1"),
            ({"coverage": np.nan}, "between 0 and 1"),
            ({"coverage": 0.999, "n_networks": 200}, "at least n_networks=1999"),
            ({"n_networks": 0}, "n_networks"),
        ],
    )
    def test_invalid_options_raise(self, titanic, options, message):
        with pytest.raises(ValueError, match=message):
            titanic.predict_interval({}, **options)

    def test_latent_confounder_raises(self):
        X = make_rows(200, 50, 50, 200).assign(h=pd.Categorical([None] * 500, [0, 1]))
        model = BayesianNetworkEstimator(
            [("h", "a"), ("h", "b"), *EDGE], prior="k2", tol=1e-4, random_state=0
        ).fit(X)
        assert model.hidden_ == ["h"]
        for call in causal_effect, effect_interval:
            with pytest.raises(ValueError, match="with 'h' unobserved"):
                call(model, "a", "b")
        for options in {}, {"targets": "b", "do": {"a": 1}}:
            with pytest.raises(ValueError, match="'h' was never observed"):
                model.predict_interval({}, **options)
        expected = stats.beta(201, 51).interval(0.95)
        assert_allclose(compute_bounds(model, "b", {"a": 1}), expected, atol=0.02)
        assert model.partial_fit(X.fillna(0)).hidden_ == []

    def test_sample_networks_respects_memory_limit(self, titanic):
        with pytest.raises(IntractableError, match="lower n_networks"):
            titanic.sample_networks(10**9)

    def test_informative_context_raises(self):
        X = make_rows(60, 40, 40, 60)
        X["c"] = 3 * X["b"] + np.random.default_rng(0).normal(size=len(X))
        model = BayesianNetworkEstimator(EDGE, context={"c": StandardScaler()}).fit(X)
        with pytest.raises(ValueError, match="uncertainty of the context"):
            model.predict_interval({"c": 1.0})
        with pytest.raises(ValueError, match="uncertainty of the context"):
            NetworkImputer(model, sample_posterior=True).fit_transform(X)
        without = BayesianNetworkEstimator(EDGE).fit(X[["a", "b"]])
        assert_allclose(
            compute_bounds(model, "b", {"c": None}), compute_bounds(without, "b")
        )


class TestEffects:
    def test_effect_interval_matches_difference_of_betas(self):
        model = BayesianNetworkEstimator(EDGE, prior="k2").fit(make_rows(20, 5, 4, 9))
        interval = effect_interval(model, "a", "b", **MANY_NETWORKS)
        rng = np.random.default_rng(0)
        differences = rng.beta(10, 5, 10**5) - rng.beta(6, 21, 10**5)
        expected = [10 / 15 - 6 / 27, *np.quantile(differences, [0.025, 0.975])]
        assert_allclose(interval.loc[1, 1], expected, atol=0.02)
        assert list(interval) == ["effect", "lower", "upper"]
        assert interval.index.names == ["a", "b"]
        assert not interval.loc[0].any(axis=None)
        reversed_interval = effect_interval(
            model, "a", "b", baseline=1, **MANY_NETWORKS
        )
        assert_allclose(
            reversed_interval.loc[0, 1], -interval.loc[1, 1].iloc[[0, 2, 1]]
        )
        assert reversed_interval.attrs == {
            "method": "back door",
            "variables": [],
            "baseline": 1,
        }
        assert not effect_interval(model, "b", "a").any(axis=None)
        with pytest.raises(ValueError, match="baseline must be one of"):
            effect_interval(model, "a", "b", baseline=2)

    @pytest.mark.parametrize("adjustment", ["back door", "front door", "each graph"])
    def test_effect_interval_matches_sample_networks(self, adjustment):
        dag = [("z", "x"), ("z", "y"), ("x", "m"), ("m", "y")]
        X = pd.DataFrame(
            np.random.default_rng(0).integers(2, size=(200, 4)), columns=[*"zxmy"]
        )
        model, options = BayesianNetworkEstimator(dag), {}
        if adjustment == "front door":
            X, options = X.drop(columns="z"), {"dag": dag}
            model.set_params(dag=[*dag[2:], ("x", "y")])
        elif adjustment == "each graph":
            model = AveragedNetworks([dag[1:], dag[:3], dag[2:]])
        interval = effect_interval(model.fit(X), "x", "y", n_networks=39, **options)
        effects = [
            causal_effect(network, "x", "y", **options)[1].diff()[1]
            for network in model.sample_networks(39, random_state=0)
        ]
        estimate = causal_effect(model, "x", "y", **options)[1].diff()[1]
        assert_allclose(
            interval.loc[1, 1], [estimate, min(effects), max(effects)], atol=1e-12
        )


class TestMultipleImputation:
    def test_imputation_variance_matches_posterior_predictive(self):
        """Imputing from one fitted network would give a tenth of this variance."""
        X = (
            make_rows(20, 0, 0, 0, 0, 0)
            .assign(a=[0, 1] * 10)
            .reindex(range(220))
            .assign(b=0)
        )
        imputer = NetworkImputer(
            BayesianNetworkEstimator([], prior="k2"), sample_posterior=True
        )
        imputer.fit(X)
        sums = [
            imputer.set_params(random_state=i).transform(X)["a"].sum()
            for i in range(150)
        ]
        assert np.std(sums) == pytest.approx(
            stats.betabinom(200, 11, 11).std(), rel=0.25
        )

    def test_multiple_imputation_is_unbiased_when_missing_at_random(self):
        X = make_rows(300, 100, 100, 300)
        X.loc[X.index[X["b"] == 1][::2], "a"] = np.nan
        assert X["a"].mean() < 0.43
        means = [
            NetworkImputer(sample_posterior=True, random_state=i)
            .fit_transform(X)["a"]
            .mean()
            for i in range(8)
        ]
        assert np.mean(means) == pytest.approx(0.5, abs=0.015)
        assert np.std(means) > 0.003

    @pytest.mark.parametrize("dag", [None, [("species", "body_mass_g")]])
    def test_sampled_imputation_keeps_observed_values_and_dtypes(self, dag):
        X = mask_values(load_penguins()[["species", "sex", "body_mass_g"]], 0.2)[::-1]
        imputer = NetworkImputer(sample_posterior=True, random_state=0).fit(X, dag=dag)
        sampled, most_probable = imputer.transform(X), NetworkImputer().fit_transform(X)
        assert_frame_equal(sampled, imputer.fit(X, dag=dag).transform(X))
        assert sampled.notna().all(axis=None)
        assert_frame_equal(sampled.mask(X.isna()), most_probable.mask(X.isna()))
        assert sampled["body_mass_g"].std() > most_probable["body_mass_g"].std()
        assert imputer.transform(X[:1]).index.equals(X.index[:1])

    def test_separate_transforms_sample_independently(self):
        X = make_rows(100, 100, 100, 100).reindex(range(440))
        imputer = NetworkImputer(sample_posterior=True, random_state=0).fit(X, dag=EDGE)
        sampled = [imputer.transform(X.loc[[i]])["a"].item() for i in range(400, 440)]
        assert 0.25 < np.mean(sampled) < 0.75

    def test_imputer_rejects_learned_graph_in_fit(self):
        imputer = NetworkImputer(BayesianNetworkEstimator(), sample_posterior=True)
        with pytest.raises(ValueError, match="Fit AveragedNetworks"):
            imputer.fit(make_rows(5, 5, 5, 5, 1, 1))
