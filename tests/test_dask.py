"""Dask DataFrames give the same results as pandas, or a clear error."""

import subprocess
import sys

import joblib
import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV

from sknbn import (
    AveragedNetworks,
    BayesianNetworkEstimator,
    ImpossibleEvidenceError,
    NetworkClassifier,
    NetworkImputer,
    NeuralBNUnderstudy,
)
from sknbn.inspection import evidence_impact
from sknbn.metrics import make_masked_scorer
from sknbn.structure import ScoreSearch, check_dag, log_marginal_likelihood

dask = pytest.importorskip("dask")
dd = pytest.importorskip("dask.dataframe")
distributed = pytest.importorskip("distributed")


@pytest.fixture(scope="module", autouse=True)
def client():
    with (
        distributed.LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            # Without a dashboard, the scheduler would still ask for its fixed port.
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
        ) as cluster,
        distributed.Client(cluster) as client,
        # With this option on, Dask converts every object column to strings.
        dask.config.set({"dataframe.convert-string": False}),
    ):
        yield client


@pytest.fixture(scope="module")
def patients(asia):
    return asia.sample(1200, random_state=0)


@pytest.fixture(scope="module")
def incomplete_patients(patients):
    return patients.mask(np.random.default_rng(0).random(patients.shape) < 0.3)


def make_dask_frame(*parts):
    """Return a Dask DataFrame with just these partitions, whatever their dtypes."""
    return dd.from_map(
        lambda i: parts[i], range(len(parts)), meta=parts[0][:0], enforce_metadata=False
    )


def make_uncomputable_frame(template):
    """Return a Dask DataFrame that fails the test if it is computed."""

    def raise_error(_):
        raise AssertionError("The table was computed.")

    return dd.from_map(raise_error, range(2), meta=template[:0])


def make_partitions(*parts):
    return [pd.DataFrame({"a": part, "b": ["x"] * len(part)}) for part in parts]


def assert_same_model(actual, expected):
    assert repr(actual.states_) == repr(expected.states_)
    assert list(actual.feature_names_in_) == list(expected.feature_names_in_)
    assert actual.n_iter_ == expected.n_iter_
    for name, table in expected.cpts_.items():
        assert_frame_equal(actual.cpts_[name], table, rtol=0, atol=1e-8)
    assert_frame_equal(*(m.sample(5, random_state=0) for m in (actual, expected)))


def assert_fit_matches_pandas(table, X, dag=(), **params):
    model = BayesianNetworkEstimator(dag, random_state=0, **params)
    assert_same_model(clone(model).fit(table), model.fit(X))


def test_import_does_not_load_dask():
    code = "import sys, sknbn; assert 'dask' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


class TestFit:
    @pytest.mark.parametrize("prior", ["pooled", "mle"])
    def test_fit_matches_pandas_on_complete_rows(self, asia, patients, prior):
        assert_fit_matches_pandas(
            dd.from_pandas(patients, 11), patients, asia.dag_, prior=prior
        )

    @pytest.mark.parametrize("prior", ["pooled", "mle"])
    def test_fit_matches_pandas_with_missing_values(
        self, asia, incomplete_patients, prior
    ):
        assert_fit_matches_pandas(
            dd.from_pandas(incomplete_patients, 3),
            incomplete_patients,
            asia.dag_,
            prior=prior,
        )

    def test_predict_interval_accounts_for_missing_values(
        self, asia, incomplete_patients
    ):
        model, widths = BayesianNetworkEstimator(asia.dag_, prior="k2"), []
        for X in (
            incomplete_patients,
            dd.from_pandas(incomplete_patients, npartitions=3),
        ):
            lower, upper = model.fit(X).predict_interval({}, n_networks=2000)
            widths.append(upper - lower)
        np.testing.assert_allclose(*widths, rtol=0.2)

    def test_fit_handles_different_missingness_per_partition(self, asia, patients):
        parts = (
            patients[:400],
            patients[:0],
            patients[400:800].assign(xray=lambda X: X["xray"].mask(X.index >= 0)),
            patients[:9].mask(lambda X: X.notna()),
            patients[800:].assign(smoke=lambda X: X["smoke"].mask(X.index % 2 == 0)),
        )
        assert_fit_matches_pandas(make_dask_frame(*parts), pd.concat(parts), asia.dag_)

    def test_fit_learns_latent_variable(self, patients):
        latent = pd.Categorical([None] * len(patients), ["h0", "h1"])
        X = patients[["smoke", "bronc", "dysp"]].assign(latent=latent)
        dag = [("latent", name) for name in X.columns[:3]]
        assert_fit_matches_pandas(dd.from_pandas(X, 2), X, dag, n_init=2, tol=1e-3)

    def test_fit_works_with_threaded_scheduler(self, asia, incomplete_patients):
        with dask.config.set(scheduler="threads"):
            assert_fit_matches_pandas(
                dd.from_pandas(incomplete_patients, 3), incomplete_patients, asia.dag_
            )

    @pytest.mark.parametrize("dtype", ["category", "string"])
    def test_fit_reads_parquet_with_weights(
        self, asia, incomplete_patients, tmp_path, dtype
    ):
        X, weights = (
            incomplete_patients.astype(dtype),
            np.arange(len(incomplete_patients)) % 4 / 2,
        )
        weights[:300] = 0
        table = dd.from_pandas(X.assign(weight=weights), 4)
        table.to_parquet(tmp_path)
        table = dd.read_parquet(tmp_path)
        model = BayesianNetworkEstimator(asia.dag_)
        assert_same_model(
            clone(model).fit(table[list(X)], sample_weight=table["weight"]),
            model.fit(X, sample_weight=weights),
        )

    def test_partial_fit_continues_dask_fit(self, asia, patients):
        model = BayesianNetworkEstimator().fit(
            dd.from_pandas(patients[:600], 2), dag=asia.dag_
        )
        combined = BayesianNetworkEstimator(asia.dag_).fit(patients)
        assert_same_model(model.partial_fit(patients[600:]), combined)
        model.query("lung", do={"smoke": "no"})


def make_identifiers(start, stop):
    return [f"p{i}" for i in range(start, stop)]


class TestStates:
    @pytest.mark.parametrize(
        "parts",
        [
            (["z", "y"], ["a ", "z"], ["a", " "]),
            ([2, 1], [0.0, np.nan]),
            ([1.0, 2.0], [0.5]),
            ([True, False], [None, True]),
            ([None, None], [], ["p", "q"]),
            [[f"p{i}" for i in range(30)]] * 3,
            (range(15), range(15, 30)),
            (range(100), [0.5, None]),
        ],
        ids=[
            "text",
            "missing value",
            "fraction",
            "booleans",
            "empty partitions",
            "unique in each part",
            "continuous only when combined",
            "continuous in one partition",
        ],
    )
    def test_fit_infers_undeclared_states(self, parts):
        (combined,) = make_partitions([label for part in parts for label in part])
        assert_fit_matches_pandas(
            make_dask_frame(*make_partitions(*parts)), combined, [("a", "b")]
        )

    def test_fit_merges_unknown_categories(self):
        X = pd.DataFrame({"a": ["z", "y", "Aa", "z", None, None, "aa", "y"]})
        table = dd.from_pandas(X, 4).astype("category")
        assert not table["a"].cat.known
        assert_fit_matches_pandas(table, X.astype("category"))

    def test_fit_keeps_declared_order_and_unused_states(self):
        levels = pd.CategoricalDtype(["lo", "mid", "hi"], ordered=True)
        first, last = make_partitions(pd.Series(["hi"], dtype=levels), ["lo"])
        X = pd.concat([first, last]).astype({"a": levels})
        assert_fit_matches_pandas(
            make_dask_frame(last.astype({"a": "category"}), first), X
        )

    def test_fit_drops_labels_of_zero_weight(self):
        table = dd.from_pandas(pd.DataFrame({"a": [*"pqr"], "w": [1, 2, 0]}), 3)
        model = BayesianNetworkEstimator([]).fit(table[["a"]], sample_weight=table["w"])
        assert model.states_ == {"a": ["p", "q"]}

    @pytest.mark.parametrize(
        "parts",
        [
            make_partitions(["Yes", "no"], ["yes"]),
            make_partitions(make_identifiers(0, 15), make_identifiers(15, 30)),
            make_partitions(make_identifiers(0, 60) * 3, make_identifiers(60, 120) * 3),
            make_partitions([None], [None]),
            make_partitions([], []),
            [pd.DataFrame({"a": pd.Categorical([None], ["p"])})] * 2,
        ],
        ids=[
            "two spellings",
            "identifiers",
            "too many",
            "no label",
            "no rows",
            "no value",
        ],
    )
    def test_fit_raises_same_errors_as_pandas(self, asia, patients, parts):
        model = BayesianNetworkEstimator(asia.dag_).fit(patients)
        with pytest.raises(ValueError, match=r"Column 'a'|X has") as expected:
            model.fit(pd.concat(parts), dag=[])
        with pytest.raises(ValueError, match=r"Column 'a'|X has") as actual:
            model.fit(make_dask_frame(*parts), dag=[])
        assert str(actual.value) == str(expected.value)
        assert model.states_ == asia.states_

    def test_fit_names_separator_of_unsplit_csv(self):
        table = dd.from_pandas(pd.DataFrame({"a;b": ["x;y", "x;z"]}), 2)
        with pytest.raises(ValueError, match="sep=';'"):
            BayesianNetworkEstimator([]).fit(table)

    def test_fit_rejects_identifiers_on_worker(self):
        with pytest.raises(ValueError, match="partition 1: Column 'a' has 500 labels"):
            BayesianNetworkEstimator([]).fit(
                make_dask_frame(*make_partitions(["p"], make_identifiers(0, 500)))
            )


class TestPredictProba:
    def test_predict_proba_matches_pandas_for_exact_network(
        self, asia, incomplete_patients
    ):
        X = incomplete_patients.drop(columns="tub").set_axis(
            np.arange(len(incomplete_patients))[::-1] % 7
        )
        table = make_dask_frame(X[:500], X[:0], X[500:].astype(object))
        for options in {}, {"targets": ["tub", "lung"]}, {"do": {"tub": "yes"}}:
            probabilities = asia.predict_proba(table, **options)
            assert probabilities.npartitions == 3
            assert_frame_equal(
                probabilities.compute(), asia.predict_proba(X, **options)
            )

    @pytest.mark.parametrize("strategy", ["plain", "distill"])
    def test_predict_proba_matches_pandas_for_understudy(
        self, asia, incomplete_patients, strategy
    ):
        model = NeuralBNUnderstudy(asia.dag_, strategy=strategy, max_steps=5)
        probabilities = model.fit(incomplete_patients).predict_proba(
            dd.from_pandas(incomplete_patients, 3)
        )
        assert_frame_equal(
            probabilities.compute(), model.predict_proba(incomplete_patients), atol=1e-6
        )

    def test_predict_proba_preserves_label_types(self):
        X = pd.DataFrame({0: [1, 2, 2], 1: ["p", "q", "p"], 2: [0.5, 0.5, 1.5]})
        model = BayesianNetworkEstimator([(0, 1)]).fit(X)
        probabilities = model.predict_proba(dd.from_pandas(X[[1]], 2))
        assert_frame_equal(probabilities.compute(), model.predict_proba(X[[1]]))

    def test_predict_proba_is_lazy_but_validates_names(self, asia, patients):
        table = make_uncomputable_frame(patients)
        probabilities = asia.predict_proba(table, targets="lung")
        assert list(probabilities.columns) == [("lung", "yes"), ("lung", "no")]
        with pytest.raises(ValueError, match="Did you mean 'lung'"):
            asia.predict_proba(table, targets="lungs")
        with pytest.raises(ValueError, match="Did you mean 'smoke'"):
            asia.predict_proba(table.rename(columns={"smoke": "smokes"}))
        with pytest.raises(NotFittedError):
            BayesianNetworkEstimator().predict_proba(table)

    def test_predict_proba_is_unaffected_by_refit(
        self, asia, patients, incomplete_patients
    ):
        model = BayesianNetworkEstimator(asia.dag_).fit(patients)
        lazy_result, expected = map(
            model.predict_proba,
            (dd.from_pandas(incomplete_patients, 2), incomplete_patients),
        )
        model.fit(patients[:10])
        assert_frame_equal(lazy_result.compute(), expected)

    def test_predict_proba_reports_invalid_rows_on_compute(self):
        X = pd.DataFrame({"a": [0, 1], "b": [0, 1]}, [7, 9])
        model = BayesianNetworkEstimator([("a", "b")], prior="mle").fit(X)
        with pytest.raises(ImpossibleEvidenceError, match="index 9"):
            model.predict_proba(dd.from_pandas(X.assign(b=0), 2)).compute()
        with pytest.raises(ValueError, match="Unknown label 5"):
            model.predict_proba(dd.from_pandas(X.assign(b=5), 2)).compute()


class TestInvalidInput:
    @pytest.mark.parametrize("dag", [None, ScoreSearch()])
    def test_fit_rejects_structure_search(self, patients, dag):
        with pytest.raises(ValueError, match=r"needs a given dag.*X\.sample"):
            BayesianNetworkEstimator(dag).fit(make_uncomputable_frame(patients))

    def test_fit_rejects_invalid_weights(self):
        X = pd.DataFrame({"a": [*"pqpq"], "w": [1, 1, 1, -1]})
        table, fit = dd.from_pandas(X, 2), BayesianNetworkEstimator([]).fit
        for weights in np.ones(4), dd.from_pandas(X["w"], 1):
            with pytest.raises(ValueError, match="Dask Series with the same 2 part"):
                fit(table, sample_weight=weights)
        with pytest.raises(ValueError, match=r"partition 1: .* position 1 has -1"):
            fit(table, sample_weight=table["w"])
        with pytest.raises(ValueError, match="zero in every row"):
            fit(table, sample_weight=table["w"] * 0)
        with pytest.raises(TypeError, match=r"sample_weight is a Dask .*\.compute\(\)"):
            fit(X, sample_weight=table["w"])

    @pytest.mark.parametrize(
        "call",
        [
            lambda model, X: model.predict(X),
            lambda model, X: model.query("lung", X),
            lambda model, X: model.sample(1, X),
            lambda model, X: model.score(X),
            lambda model, X: model.score_samples(X),
            lambda model, X: model.predict_proba(X["lung"]),
            lambda model, X: model.predict_proba(X.values),
            lambda model, X: clone(model).fit(X["lung"]),
            lambda model, X: clone(model).partial_fit(X),
            lambda model, X: NeuralBNUnderstudy().fit(X),
            lambda model, X: NeuralBNUnderstudy().fit(X, dag=list(model.dag_.edges)),
            lambda model, X: AveragedNetworks().fit(X),
            lambda model, X: NetworkImputer().fit(X),
            lambda model, X: NetworkClassifier().fit(X[["smoke"]], X["lung"]),
            lambda model, X: ScoreSearch().fit(X),
            lambda model, X: check_dag(X, model.dag_),
            lambda model, X: log_marginal_likelihood(X, model.dag_),
            lambda model, X: evidence_impact(model, "lung", X),
            lambda model, X: make_masked_scorer()(model, X),
        ],
    )
    def test_in_memory_functions_reject_dask(self, asia, patients, call):
        with pytest.raises(TypeError, match=r"is a Dask .*\.compute\(\)"):
            call(asia, make_uncomputable_frame(patients.astype(object)))


def test_grid_search_runs_on_dask_backend(asia, incomplete_patients, client):
    grid = {"prior": ["k2", "pooled", 100]}
    search = GridSearchCV(BayesianNetworkEstimator(asia.dag_), grid, cv=2)
    local_search = clone(search).fit(incomplete_patients)
    with distributed.get_task_stream(client) as stream, joblib.parallel_config("dask"):
        cluster_search = search.set_params(n_jobs=-1).fit(incomplete_patients)
    assert any("fit_and_score" in str(task["key"]) for task in stream.data)
    np.testing.assert_allclose(
        cluster_search.cv_results_["mean_test_score"],
        local_search.cv_results_["mean_test_score"],
    )
