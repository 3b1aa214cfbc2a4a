"""Inspection functions against enumeration and against single queries."""

import itertools

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from oracle import (
    enumerate_joint,
    make_network_from_tables,
    mask_values,
    match_evidence,
    random_tables,
)
from pandas.testing import assert_frame_equal
from scipy.stats import entropy
from sklearn.exceptions import NotFittedError
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.preprocessing import StandardScaler

from sknbn import (
    BayesianNetworkEstimator,
    ImpossibleEvidenceError,
    NetworkClassifier,
    NeuralBNUnderstudy,
)
from sknbn._inference.exact.engine import ExactInference
from sknbn.datasets import load_asia
from sknbn.inspection import (
    _queries,
    counterfactual_evidence,
    evidence_impact,
    information_gain,
)

UNIFORM = [[0.5, 0.5]]
IDENTITY = [[1, 0], [0, 1]]
NOISY = [[0.8, 0.2], [0.2, 0.8]]
PATIENT = {"smoke": "no", "xray": "yes", "dysp": "yes"}
SEEDS = st.integers(0, 999)


class EnumerationOracle:
    """A network's joint distribution, a target, and some possible rows of evidence."""

    def __init__(self, tables, seed):
        self.assignments, self.joint = enumerate_joint(tables)
        self.sizes = {name: len(rows[0]) for name, (_, rows) in tables.items()}
        self.model, self.target = (
            make_network_from_tables(tables),
            max(tables, key=self.sizes.get),
        )
        rows = self.assignments.sample(
            4, replace=True, weights=self.joint, random_state=seed
        )
        self.evidence = mask_values(rows.drop(columns=self.target), 0.3, seed)
        self.rows = [row.dropna().to_dict() for _, row in self.evidence.iterrows()]

    def compute_joint(self, rows):
        """Return P(row, state of the target), shaped (rows, states)."""
        evidence = pd.DataFrame(rows, index=range(len(rows)))
        states = np.eye(self.sizes[self.target])[self.assignments[self.target]]
        return (match_evidence(self.assignments, evidence) * self.joint) @ states

    def compute_posterior(self, row):
        joint = self.compute_joint([row])[0]
        return joint / joint.sum()

    def iter_variants(self, row, n_changes):
        for names in itertools.combinations(row, n_changes):
            others = [set(range(self.sizes[name])) - {row[name]} for name in names]
            for labels in itertools.product(*others):
                yield dict(zip(names, labels, strict=True))


def make_context_model():
    """Asia, with context columns "note" and "size" that depend on the X-ray."""
    X = load_asia().sample(1000, random_state=0)
    is_abnormal = X["xray"] == "yes"
    X["note"] = np.where(is_abnormal, "A shadow.", "All clear.")
    X["size"] = np.random.default_rng(0).normal(2 + 4 * is_abnormal)
    context = {"note": CountVectorizer(), "size": StandardScaler()}
    return BayesianNetworkEstimator(load_asia().dag_, context=context).fit(X)


def make_naive_bayes(n_features, **params):
    """Return a model whose features equal the target 80% of the time, and a row."""
    features = {f"v{i}": (["t"], NOISY) for i in range(n_features)}
    return make_network_from_tables(
        {"t": ([], UNIFORM), **features}, **params
    ), dict.fromkeys(features, 0)


@pytest.fixture(scope="module")
def patients(asia):
    return mask_values(asia.sample(60, random_state=0), 0.4).set_axis([9, 1, 5] * 20)


class TestEvidenceImpact:
    @given(tables=random_tables(), seed=SEEDS)
    def test_matches_enumeration(self, tables, seed):
        oracle = EnumerationOracle(tables, seed)
        impact = evidence_impact(oracle.model, oracle.target, oracle.evidence)
        for (i, row), name in itertools.product(
            enumerate(oracle.rows), oracle.evidence
        ):
            other_evidence = {
                other: label for other, label in row.items() if other != name
            }
            difference = oracle.compute_posterior(row) - oracle.compute_posterior(
                other_evidence
            )
            expected = difference if name in row else np.nan
            assert_allclose(impact[name].iloc[i], expected, atol=1e-12)

    def test_matches_closed_form(self):
        model, evidence = make_naive_bayes(2)
        impact = evidence_impact(model, "t", evidence)
        assert impact.columns.tolist() == [("v0", 0), ("v0", 1), ("v1", 0), ("v1", 1)]
        assert impact.columns.names == ["variable", "state"]
        assert_allclose(impact, np.array([[1, -1, 1, -1]]) * (16 / 17 - 0.8))


class TestInformationGain:
    @given(tables=random_tables(), seed=SEEDS)
    def test_matches_expected_entropy_reduction(self, tables, seed):
        oracle = EnumerationOracle(tables, seed)
        gains = information_gain(oracle.model, oracle.target, oracle.evidence)
        assert gains.columns.tolist() == oracle.evidence.columns.tolist()
        for (i, row), name in itertools.product(
            enumerate(oracle.rows), oracle.evidence
        ):
            if name in row:
                assert np.isnan(gains[name].iloc[i])
                continue
            joint = oracle.compute_joint(
                [row | {name: s} for s in range(oracle.sizes[name])]
            )
            after = sum(m.sum() * entropy(m, base=2) for m in joint if m.any())
            expected = entropy(joint.sum(0), base=2) - after / joint.sum()
            assert_allclose(gains[name].iloc[i], expected, atol=1e-12)

    def test_matches_closed_form(self):
        tables = {
            "t": ([], UNIFORM),
            "copy": (["t"], IDENTITY),
            "noisy": (["t"], NOISY),
        }
        gains = information_gain(
            make_network_from_tables(tables | {"coin": ([], UNIFORM)}), "t"
        )
        assert_allclose(gains, [[1, 0.278072, 0]], atol=1e-6)

    def test_candidates_selects_columns(self, asia):
        all_gains = information_gain(asia, "lung", {"dysp": "yes"})
        for names, columns in (["xray", "tub"], ["xray", "tub"]), ("tub", ["tub"]):
            selected_gains = information_gain(
                asia, "lung", {"dysp": "yes"}, candidates=names
            )
            assert_frame_equal(selected_gains, all_gains[columns])


class TestCounterfactualEvidence:
    @given(tables=random_tables(), seed=SEEDS, desired=st.sampled_from([None, 0]))
    def test_matches_exhaustive_search(self, tables, seed, desired):
        oracle = EnumerationOracle(tables, seed)
        table = counterfactual_evidence(
            oracle.model, oracle.target, oracle.evidence, desired=desired, max_changes=9
        )
        for row, result in zip(oracle.rows, table.itertuples(), strict=True):
            decision = oracle.compute_posterior(row).argmax()
            assert result.decision == decision
            for n_changes in range(len(row) + 1):
                joints = oracle.compute_joint(
                    [row | v for v in oracle.iter_variants(row, n_changes)]
                )
                successes = [
                    m.max() / m.sum()
                    for m in joints[joints.any(1)]
                    if (m.argmax() != decision if desired is None else m.argmax() == 0)
                ]
                if successes:
                    after = oracle.compute_posterior(row | result.changes)
                    assert result.n_changes == len(result.changes) == n_changes
                    assert result.changes.keys() <= row.keys()
                    assert result.new_decision == after.argmax()
                    assert_allclose([result.probability, after.max()], max(successes))
                    break
            else:
                assert result.changes is None

    def test_changes_majority_of_naive_bayes_features(self):
        model, evidence = make_naive_bayes(5)
        result = counterfactual_evidence(model, "t", evidence).iloc[0]
        assert result["changes"] == {"v0": 1, "v1": 1, "v2": 1}
        assert result["probability"] == pytest.approx(0.8)
        candidates = ["v4", "v1", "v3"]
        result = counterfactual_evidence(model, "t", evidence, candidates=candidates)
        assert result["changes"][0] == dict.fromkeys(candidates, 1)

    @pytest.mark.parametrize(
        "limit", [{"max_changes": 2}, {"candidates": ["v0", "v1"]}]
    )
    def test_returns_none_if_limits_exclude_all_solutions(self, limit):
        model, evidence = make_naive_bayes(5)
        result = counterfactual_evidence(model, "t", evidence, **limit).iloc[0]
        assert result["decision"] == 0
        assert result["changes"] is None
        assert result.drop("decision").isna().all()

    @pytest.mark.parametrize("on_impossible", ["error", "nan", "marginal"])
    def test_skips_impossible_variants(self, on_impossible):
        tables = {"a": ([], [[0.1, 0.9]]), "b": (["a"], IDENTITY), "t": (["b"], NOISY)}
        model = make_network_from_tables(tables, on_impossible=on_impossible)
        result = counterfactual_evidence(model, "t", {"a": 0, "b": 0})
        assert result["changes"][0] == {"a": 1, "b": 1}
        assert model.on_impossible == on_impossible

    def test_raises_above_max_variants(self):
        model, far = make_naive_bayes(101)
        near = {name: i % 2 for i, name in enumerate(far)}
        evidence = pd.DataFrame([near, far], index=["near", "far"])
        assert counterfactual_evidence(model, "t", near)["n_changes"][0] == 1
        with pytest.raises(ValueError, match=r"index 'far' need 3 or more.* 171,801 "):
            counterfactual_evidence(model, "t", evidence)

    def test_equal_rows_get_separate_dicts(self, asia):
        first, second = counterfactual_evidence(asia, "lung", [PATIENT] * 2)["changes"]
        assert first == second
        assert first is not second

    @pytest.mark.parametrize(
        ("options", "message"),
        [
            ({"desired": "yess"}, "desired must be one of.*Did you mean 'yes'"),
            ({"candidates": ["smok"]}, "Did you mean 'smoke'"),
            ({"candidates": ["lung"]}, "must not include the target"),
            ({"max_changes": 0}, "max_changes"),
            ({"max_variants": 0}, "max_variants"),
        ],
    )
    def test_rejects_invalid_arguments(self, asia, options, message):
        with pytest.raises(ValueError, match=message):
            counterfactual_evidence(asia, "lung", PATIENT, **options)


@pytest.mark.parametrize(
    "explain", [evidence_impact, counterfactual_evidence, information_gain]
)
class TestEveryFunction:
    def test_batch_matches_single_rows(self, explain, asia, patients):
        before = patients.copy()
        batched = explain(asia, "lung", patients[:9])
        row_by_row = pd.concat(
            explain(asia, "lung", row) for _, row in patients[:9].iterrows()
        )
        assert batched.index.tolist() == [9, 1, 5] * 3
        assert_frame_equal(batched, row_by_row)
        assert_frame_equal(patients, before)

    def test_accepts_every_table_type(self, explain, asia, patients):
        X = patients.reset_index(drop=True)
        expected = explain(asia, "lung", X)
        unnormalized = X.astype(object).replace({"yes": "YES "}).fillna("")
        for equivalent in (
            X.iloc[:, ::-1],
            X.to_numpy(),
            pl.from_pandas(X),
            unnormalized,
        ):
            assert_frame_equal(explain(asia, "lung", equivalent), expected)

    def test_ignores_target_column(self, explain, asia):
        labelled = explain(asia, "lung", PATIENT | {"lung": "yes"})
        assert_frame_equal(labelled, explain(asia, "lung", PATIENT))

    def test_accepts_empty_evidence_and_single_variable(self, explain, asia, patients):
        empty, full = (
            explain(asia, "lung", patients[:0]),
            explain(asia, "lung", patients),
        )
        assert_frame_equal(empty, full[:0])
        assert len(explain(asia, "lung", {})) == 1
        assert (
            len(explain(make_network_from_tables({"t": ([], UNIFORM)}), "t", {})) == 1
        )

    @pytest.mark.parametrize("names", [[2, 0, 1], [("a", 1), ("a", 2), "b"]])
    def test_accepts_non_string_names_and_labels(self, explain, names):
        X = pd.DataFrame([[False, 1, 1]] * 3 + [[True, 2, 2]] * 2)
        X.columns = pd.Index(names, tupleize_cols=False)
        target, observed, _ = names
        model = BayesianNetworkEstimator(itertools.pairwise(names), prior="k2").fit(X)
        assert explain(model, target, {observed: 2}).notna().any(axis=None)

    def test_batches_inference_calls_without_changing_result(
        self, explain, patients, monkeypatch
    ):
        model, calls, marginals = load_asia(), [], ExactInference.compute_marginals

        def record_call(self, evidence, targets):
            calls.append(evidence.codes.size)
            return marginals(self, evidence, targets)

        monkeypatch.setattr(ExactInference, "compute_marginals", record_call)
        expected = explain(model, "lung", patients)
        assert len(calls) <= 4
        calls.clear()
        monkeypatch.setattr(_queries, "MAX_BATCH_ELEMENTS", 300)
        assert_frame_equal(explain(model, "lung", patients), expected)
        assert max(calls) <= 300

    def test_impossible_rows_follow_on_impossible(self, explain):
        tables = {"a": ([], UNIFORM), "b": (["a"], IDENTITY), "t": (["b"], NOISY)}
        tables["c"] = ["t"], NOISY
        evidence = pd.DataFrame({"a": [0, 0, 0], "b": [1, 0, 1]}, index=[*"pqr"])
        with pytest.raises(ImpossibleEvidenceError, match="index 'p', 'r'"):
            explain(make_network_from_tables(tables), "t", evidence)
        for option in "nan", "marginal":
            table = explain(
                make_network_from_tables(tables, on_impossible=option), "t", evidence
            )
            assert table.isna().all(axis=1).tolist() == [True, False, True]

    def test_unknown_labels_follow_handle_unknown(self, explain):
        lenient = load_asia().set_params(handle_unknown="ignore")
        with pytest.raises(ValueError, match="Unknown label 'maybe' for 'asia'"):
            explain(load_asia(), "lung", PATIENT | {"asia": "maybe"})
        assert_frame_equal(
            explain(lenient, "lung", PATIENT | {"asia": "maybe"}),
            explain(lenient, "lung", PATIENT | {"asia": None}),
        )

    def test_rejects_invalid_arguments(self, explain, asia):
        with pytest.raises(ValueError, match="Did you mean 'lung'"):
            explain(asia, "lugn", PATIENT)
        with pytest.raises(ValueError, match="Did you mean 'xray'"):
            explain(asia, "lung", pd.DataFrame({"x-ray": ["yes"]}))
        with pytest.raises(TypeError, match="one variable"):
            explain(asia, ["lung", "tub"], PATIENT)
        with pytest.raises(NotFittedError):
            explain(BayesianNetworkEstimator(), "lung", PATIENT)


class TestContext:
    EVIDENCE = pd.DataFrame(
        {"smoke": "no", "note": ["A shadow.", " ", None], "size": [1, 7, 2]}, [7, 7, 3]
    )

    def test_evidence_impact_removes_context_column(self):
        model = make_context_model()
        impact = evidence_impact(model, "lung", self.EVIDENCE)
        for name in "note", "size":
            full, without = (
                model.predict_proba(rows)["lung", "yes"].to_numpy()
                for rows in (self.EVIDENCE, self.EVIDENCE.drop(columns=name))
            )
            blank = [False, name == "note", name == "note"]
            assert_allclose(
                impact[name, "yes"], np.where(blank, np.nan, full - without), atol=1e-12
            )
        assert impact["size", "yes"].iloc[1] > 0.01

    def test_counterfactual_evidence_uses_but_never_changes_context(self):
        evidence = self.EVIDENCE.assign(dysp="yes", size=[6, 7, 2])
        result = counterfactual_evidence(make_context_model(), "lung", evidence)
        assert result["changes"].tolist() == [{"smoke": "yes"}] * 2 + [None]

    def test_information_gain_uses_context_but_not_as_candidate(self):
        model, evidence = make_context_model(), {"note": "A shadow.", "size": None}
        gains = information_gain(model, "lung", evidence)
        expected = information_gain(model, "lung", {"xray": "yes"})
        assert_frame_equal(gains, expected.fillna(0), atol=0.03)
        with pytest.raises(ValueError, match="context column"):
            information_gain(model, "lung", candidates="note")


@pytest.mark.parametrize(
    "explain", [evidence_impact, counterfactual_evidence, information_gain]
)
def test_inspection_unwraps_classifier(asia, explain):
    X = asia.sample(100, random_state=0)
    classifier = NetworkClassifier(BayesianNetworkEstimator(asia.dag_))
    classifier.fit(X.drop(columns="lung"), X["lung"])
    expected = explain(classifier.estimator_, "lung", PATIENT)
    assert_frame_equal(explain(classifier, "lung", PATIENT), expected)


def test_evidence_impact_does_not_validate_target_column(asia):
    expected, row = evidence_impact(asia, "lung", PATIENT), PATIENT | {"lung": "?"}
    for evidence in row, pd.DataFrame([row]):
        assert_frame_equal(evidence_impact(asia, "lung", evidence), expected)


def test_evidence_impact_accepts_context_column_in_array():
    rng = np.random.default_rng(0)
    a, b = rng.integers(2, size=(2, 200))
    X = np.column_stack([a, rng.normal(3 * b), b])
    model = NeuralBNUnderstudy(
        [(0, 2)], context={1: StandardScaler()}, max_steps=5, random_state=0
    ).fit(X)
    expected = model.query(2, {0: 1, 1: 4.5}) - model.query(2, {0: 1})
    for evidence in {0: 1, 1: 4.5}, np.array([[1, 4.5, 0]]):
        impact = evidence_impact(model, 2, evidence)[1].iloc[0]
        assert_allclose(impact, expected, atol=1e-5)
    with pytest.raises(ValueError, match="1 is context"):
        evidence_impact(model, 1, X)


def test_inspection_matches_understudy_queries(asia):
    model = NeuralBNUnderstudy(max_steps=60, random_state=0).distill(asia)
    posterior = model.query("lung", PATIENT)

    impact = evidence_impact(model, "lung", PATIENT)["xray"].iloc[0]
    without = model.query("lung", PATIENT | {"xray": None})
    assert_allclose(impact, posterior - without, atol=1e-5)

    result = counterfactual_evidence(model, "lung", PATIENT).iloc[0]
    changed = model.query("lung", PATIENT | result["changes"])
    assert result["new_decision"] == changed.idxmax() != posterior.idxmax()
    assert result["probability"] == pytest.approx(changed.max(), abs=1e-5)

    joint = model.query(["lung", "tub"], PATIENT).to_numpy().reshape(2, 2)
    mutual_information = entropy(
        joint.ravel(), np.outer(joint.sum(1), joint.sum(0)).ravel(), 2
    )
    gain = information_gain(model, "lung", PATIENT)["tub"]
    assert_allclose(gain, mutual_information, atol=1e-5)
