"""Handling of table, label and graph inputs by every estimator."""

import io
import os
import random
import re
import subprocess
import sys

import networkx as nx
import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from oracle import mask_values
from pandas.testing import assert_frame_equal
from pgmpy.base import DAG
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import KFold, cross_val_score, cross_validate

from sknbn import (
    AveragedNetworks,
    BayesianNetworkEstimator,
    IntractableError,
    NetworkClassifier,
    NetworkImputer,
    NeuralBNUnderstudy,
)
from sknbn.metrics import all_queries, make_masked_scorer

EDGES = [("smoke", "cough"), ("age", "cough")]


@pytest.fixture(params=["exact", "blend", "distill", "plain"])
def model(request, device):
    if request.param == "exact":
        return BayesianNetworkEstimator(EDGES, device=device)
    return NeuralBNUnderstudy(
        EDGES, strategy=request.param, max_steps=10, device=device, random_state=0
    )


@pytest.fixture
def X():
    rng = np.random.default_rng(0)
    smoke, age = rng.random(60) < 0.4, rng.choice(["mid", "old", "young"], 60)
    cough = rng.random(60) < 0.1 + 0.5 * smoke + 0.3 * (age == "old")
    labels = np.array(["no", "yes"])
    return pd.DataFrame(
        {"smoke": labels[1 * smoke], "age": age, "cough": labels[1 * cough]}
    )


def predict_all_queries(model):
    return model.predict_proba(all_queries(model)).to_numpy()


def fit_single_column(model, column):
    return model.set_params(dag=[]).fit(pd.DataFrame({"a": column}))


def add_whitespace(X):
    return X.mask(np.random.default_rng(0).random(X.shape) < 0.3, X + " ")


TABLE_CONVERSIONS = {
    "object": lambda X: X.astype(object),
    "category": lambda X: X.astype("category"),
    "arrow": lambda X: X.astype("string[pyarrow]"),
    "arrow types": lambda X: X.convert_dtypes(dtype_backend="pyarrow"),
    "polars": pl.from_pandas,
    "records": lambda X: X.to_dict("records"),
    "padded": add_whitespace,
    "padded categories": lambda X: add_whitespace(X).astype("category"),
    "blank missing values": lambda X: X.fillna(" "),
    "blank category": lambda X: X.fillna("").astype("category"),
    "empty rows": lambda X: X.reindex(range(-5, 70)),
    "shuffled": lambda X: X.sample(frac=1, random_state=0),
    "through a csv": lambda X: pd.read_csv(io.StringIO(X.to_csv(index=False))),
}


@pytest.mark.parametrize("dtype", [pl.Int64, pl.UInt64])
def test_fit_keeps_large_polars_integers_distinct(model, dtype):
    codes = [2**53, 2**53 + 1]
    X = pl.DataFrame({"code": pl.Series([*codes, None], dtype=dtype)})
    assert clone(model).set_params(dag=[]).fit(X).states_ == {"code": codes}


@pytest.mark.parametrize("form", TABLE_CONVERSIONS)
def test_fit_gives_same_model_for_any_table_type(model, X, form):
    X = mask_values(X, 0.1)
    other = clone(model).fit(TABLE_CONVERSIONS[form](X))
    assert other.states_ == model.fit(X).states_
    assert_allclose(predict_all_queries(other), predict_all_queries(model), atol=1e-6)


@pytest.mark.parametrize("convert", [np.asarray, lambda X: X.to_numpy().tolist()])
def test_fit_accepts_arrays_and_integer_column_names(model, X, convert):
    X = mask_values(X, 0.1)
    expected = clone(model).fit(X).predict_proba(X)
    model.set_params(dag=[(0, 2), (1, 2)])
    for table in convert(X), X.set_axis([0, 1, 2], axis=1):
        assert_allclose(model.fit(table).predict_proba(table), expected)
        assert not hasattr(model, "feature_names_in_")


def test_fit_ignores_column_and_parent_order(X):
    model = BayesianNetworkEstimator(EDGES).fit(X)
    other = BayesianNetworkEstimator(EDGES[::-1]).fit(X[["cough", "age", "smoke"]])
    queries = all_queries(model)
    assert_frame_equal(
        other.predict_proba(queries, targets=list(X)), model.predict_proba(queries)
    )
    assert other.score(X) == pytest.approx(model.score(X))


@pytest.mark.parametrize(
    ("column", "states"),
    [
        (pd.Series([0, 1, np.nan]), [0, 1]),
        (pd.Series([0, 1, None], dtype="Int64"), [0, 1]),
        (pd.Series([0, 1, 1.0, None], dtype=object), [0, 1]),
        (pd.Series([0, 1, np.nan], dtype="category"), [0, 1]),
        (pd.Series([True, False, None]), [False, True]),
        (pd.Series([True, False, None], dtype="boolean"), [False, True]),
        (pd.Series([1, 0.5]), [0.5, 1.0]),
        (pd.Series(["none", "NA", None, np.nan, pd.NA, "", " "]), ["NA", "none"]),
        (pd.Series(["x", 0]), [0, "x"]),
        (pd.Series(["\u00e9", "e\u0301"]), ["\u00e9"]),
        (pd.Categorical(["hi", "lo"], ["lo", "mid", "hi"]), ["lo", "mid", "hi"]),
        (pd.Categorical(["Aa", "aa"]), ["Aa", "aa"]),
        (pd.cut([1, 2], [0, 1, 2]), [pd.Interval(0, 1), pd.Interval(1, 2)]),
        (pd.Series(["same"] * 3), ["same"]),
        (pd.Series(["one row"]), ["one row"]),
    ],
)
def test_fit_infers_states(model, column, states):
    fit_single_column(model, column)
    assert [(type(s), s) for s in model.states_["a"]] == [(type(s), s) for s in states]
    assert model.query("a").index.tolist() == states
    for state in states:
        assert model.query("a", {"a": state}).tolist() == [s == state for s in states]
    table = pd.DataFrame({"a": column})
    assert set(model.predict(table)["a"]) <= set(states)
    assert np.isfinite(model.score(table))


def test_fit_keeps_declared_states_in_every_fold(model, X):
    X["age"] = pd.Categorical(X["age"], ["young", "unseen", "mid", "old"], ordered=True)
    for fitted in cross_validate(model, X, cv=2, return_estimator=True)["estimator"]:
        assert fitted.states_["age"] == ["young", "unseen", "mid", "old"]
        assert fitted.predict(X)["age"].dtype == X["age"].dtype


def test_predict_proba_matches_evidence_by_label(model, X):
    evidence = mask_values(X, 0.4)
    expected = model.fit(X).predict_proba(evidence)
    reversed_dtypes = {
        c: pd.CategoricalDtype(["unused", *model.states_[c][::-1]]) for c in X
    }
    for other in (
        evidence.astype(reversed_dtypes),
        evidence[["cough", "smoke", "age"]],
        evidence.apply(lambda column: column.str.title()),
        add_whitespace(evidence),
        pl.from_pandas(evidence),
    ):
        assert_frame_equal(model.predict_proba(other), expected)
    assert_allclose(
        model.predict_proba(evidence.iloc[3]), expected.iloc[[3]], atol=1e-6
    )


def test_query_never_reads_integer_label_as_index(model):
    fit_single_column(model, [1, 2])
    with pytest.raises(ValueError, match="Unknown label 0 for 'a'"):
        model.predict_proba({"a": 0})
    for spelling in "2", 2.0, "2.0", np.int8(2):
        assert model.query("a", {"a": spelling}).tolist() == [0, 1]


def test_query_rejects_ambiguous_label(model):
    with pytest.raises(ValueError, match="Unknown label 'AA'"):
        fit_single_column(model, pd.Categorical(["Aa", "aa"])).query("a", {"a": "AA"})


@pytest.mark.parametrize("index", [[9, 1, 5], [7, 7, 7], []])
def test_predict_proba_preserves_row_order_and_index(model, X, index):
    evidence = pd.DataFrame({"age": ["young", None, "old"][: len(index)]}, index)
    result = model.fit(X).predict_proba(evidence)
    assert result.index.equals(evidence.index)
    assert model.predict(evidence).index.equals(evidence.index)
    for row, age in enumerate(evidence["age"]):
        expected = model.query("cough", {"age": age})
        assert_allclose(result["cough"].iloc[row], expected, atol=1e-6)


def test_predict_proba_rejects_unknown_labels_and_columns(model, X):
    model.fit(X)
    for make_evidence in dict, lambda row: pd.DataFrame([row]):
        with pytest.raises(
            ValueError, match=r"'yuong' for 'age'\. Did you mean 'young'"
        ):
            model.predict_proba(make_evidence({"age": "yuong"}))
        with pytest.raises(ValueError, match=r"'smoker'\. Did you mean 'smoke'"):
            model.predict_proba(make_evidence({"smoker": "yes"}))
    with pytest.raises(TypeError, match="A dict is one row"):
        model.predict_proba({"age": X["age"]})
    with pytest.raises(ValueError, match="one row of evidence; got 60"):
        model.query("age", X)
    model.set_params(handle_unknown="ignore")
    assert_frame_equal(model.predict_proba({"age": "yuong"}), model.predict_proba({}))


@pytest.mark.parametrize("scoring", [None, make_masked_scorer("brier")])
def test_score_ignores_label_unseen_in_training(model, X, scoring):
    X.loc[0, "age"] = "ancient"
    scores = cross_val_score(
        model, X, cv=KFold(2), scoring=scoring, error_score="raise"
    )
    assert np.isfinite(scores).all()


INVALID_FITS = {
    "'Yes', 'yes'.*declare": lambda X: {"X": X.assign(smoke=["Yes", "yes"] * 30)},
    "'yes', 'yes.'": lambda X: {"X": X.assign(smoke=["yes.", "yes"] * 30)},
    "'no', '\uff4e\uff4f'": lambda X: {
        "X": X.assign(smoke=["\uff4e\uff4f", "no"] * 30)
    },
    "2, '2'": lambda X: {"X": X.assign(smoke=[2, "2"] * 30)},
    "'id' has 60 labels.*Drop it": lambda X: {"X": X.assign(id=[*map(str, range(60))])},
    "'id' has 101 labels": lambda X: {
        "X": pd.concat([X] * 9).assign(id=[f"p{i % 101}" for i in range(540)])
    },
    "0 rows": lambda X: {"X": X.head(0)},
    "Duplicate column names: 'age'": lambda X: {
        "X": X[["smoke", "age", "age", "cough"]]
    },
    "'empty' has no value": lambda X: {"X": X.assign(empty=None)},
    "X has no value": lambda X: {"X": X.astype("category").mask(X.notna())},
    "position 0 has -1": lambda X: {"X": X, "sample_weight": -np.ones(60)},
    "position 0 has nan": lambda X: {"X": X, "sample_weight": np.full(60, np.nan)},
    "cycle: age -> smoke -> age": lambda X: {
        "X": X,
        "dag": [("age", "smoke"), ("smoke", "age")],
    },
    "cycle: age -> age": lambda X: {"X": X, "dag": [("age", "age")]},
    "'Age', which is not a column.*'age'": lambda X: {
        "X": X,
        "dag": [("Age", "cough")],
    },
    "pair; got 'age'": lambda X: {"X": X, "dag": ("age", "cough")},
    "got Graph": lambda X: {"X": X, "dag": nx.Graph(EDGES)},
    "'age' holds a value": lambda X: {"X": X.assign(age=[["old"]] * 60)},
}


@pytest.mark.parametrize("message", INVALID_FITS)
def test_fit_failure_preserves_earlier_fit(model, X, message):
    before = predict_all_queries(model.fit(X))
    with pytest.raises((ValueError, TypeError), match=message):
        model.fit(**INVALID_FITS[message](X))
    assert_array_equal(predict_all_queries(model), before)


def test_prediction_methods_require_fit(model, X):
    for method in "predict_proba", "predict", "query", "score", "score_samples":
        with pytest.raises(NotFittedError):
            getattr(model, method)(X)


def test_fit_and_predict_do_not_modify_input(model, X):
    X = add_whitespace(mask_values(X, 0.2)).astype({"age": "category"})
    original = X.copy(deep=True)
    filled = model.fit(X).predict(X)
    filled.iloc[:] = np.nan
    model.score(X)
    assert_frame_equal(X, original)


@pytest.mark.parametrize(
    "dag", [nx.DiGraph(EDGES), DAG(EDGES), np.array(EDGES), pd.DataFrame(EDGES)]
)
def test_fit_accepts_any_dag_type(model, X, dag):
    assert set(model.set_params(dag=[]).fit(X, dag=dag).dag_.edges) == set(EDGES)


@pytest.mark.parametrize("dag", [[("smoke", "cough")], []])
@pytest.mark.parametrize(
    "model",
    [BayesianNetworkEstimator(), NeuralBNUnderstudy(max_steps=50, random_state=0)],
)
def test_fit_keeps_isolated_column_independent(model, X, dag):
    model.fit(X, dag=dag)
    assert list(model.dag_) == list(X)
    assert_allclose(model.query("age", {"smoke": "yes"}), model.query("age"), atol=1e-3)


@pytest.mark.parametrize(
    "estimator_class", [BayesianNetworkEstimator, NeuralBNUnderstudy]
)
def test_fit_rejects_oversized_cpt(estimator_class):
    X = pd.DataFrame([[0] * 41, [1] * 41]).rename(columns={40: "child"})
    with pytest.raises(IntractableError, match="'child' would have 2,199,023,255,552"):
        estimator_class([(i, "child") for i in range(40)]).fit(X)


def test_fit_with_integer_weights_equals_repeated_rows(model, X):
    X, weights = mask_values(X, 0.1), np.arange(60) % 4
    repeated = clone(model).fit(X.loc[X.index.repeat(weights)])
    assert_allclose(
        predict_all_queries(model.fit(X, sample_weight=weights)),
        predict_all_queries(repeated),
        atol=1e-6,
    )


def test_fit_with_seed_has_no_output_or_global_side_effects(model, X, capfd, tmp_path):
    def get_generator_states():
        numpy_state = np.random.get_state()  # noqa: NPY002
        return str((random.getstate(), numpy_state, torch.get_rng_state().tolist()))

    before = get_generator_states()
    model.set_params(random_state=0).fit(mask_values(X, 0.1))
    model.score(model.sample(5, {"age": "old"}))
    model.save(tmp_path / "model.sknbn")
    assert get_generator_states() == before
    assert capfd.readouterr() == ("", "")


def test_fit_is_independent_of_hash_seed():
    script = """
from sknbn import BayesianNetworkEstimator, NeuralBNUnderstudy
from sknbn.datasets import load_asia
asia = load_asia()
X = asia.sample(200, random_state=0).astype(str)
X.iloc[::3, 2] = None
for model in (
    BayesianNetworkEstimator(random_state=0),
    NeuralBNUnderstudy(set(asia.dag_.edges), max_steps=5, random_state=0),
    NeuralBNUnderstudy(asia.dag_, strategy="cor", max_steps=5, random_state=0),
):
    print(model.fit(X).score(X), model.sample(9, {"xray": "yes"}).to_csv())
"""
    outputs = {
        subprocess.check_output(
            [sys.executable, "-c", script], env=os.environ | {"PYTHONHASHSEED": seed}
        )
        for seed in "12"
    }
    assert len(outputs) == 1


def test_predict_proba_distinguishes_booleans_from_integers(model):
    X = pd.DataFrame({"b": [True, False, True], "n": [0, 1, 2]})
    result = model.set_params(dag=[]).fit(X).predict_proba(X)
    assert result["b", True].tolist() == result["b"][True].tolist() == [1, 0, 1]
    assert repr(result["n"].columns.tolist()) == "[0, 1, 2]"


def test_query_compares_numeric_strings_as_text(model):
    fit_single_column(model, ["250.1", "038", "1_1", "11"])
    for other in "250.10", "38":
        with pytest.raises(ValueError, match="Unknown label"):
            model.query("a", {"a": other})
    assert model.query("a", {"a": 38})["038"] == 1


def test_score_rejects_recoded_column(model, X):
    with pytest.raises(
        ValueError, match=r"'smoke' has the labels .* none of its states"
    ):
        model.fit(X).score(X.assign(smoke=X["smoke"].str[0]))


def test_fit_and_query_reject_misplaced_arguments(model, X):
    with pytest.raises(TypeError, match="Pass the graph as dag="):
        model.fit(X, EDGES)
    with pytest.raises(ValueError, match="used up"):
        model.set_params(dag=iter(EDGES)).fit(X).fit(X)
    with pytest.raises(TypeError, match="got evidence"):
        model.fit(X, dag=nx.DiGraph(EDGES).edges).query({"smoke": "yes"})


@pytest.fixture(params=["network", "averaged", "understudy", "classifier", "imputer"])
def fit_table(request):
    """Return a function that fits each kind of estimator, and returns its network."""

    def fit_table(X):
        if request.param == "classifier":
            return NetworkClassifier().fit(X, np.arange(len(X)) % 2).estimator_
        if request.param == "imputer":
            return NetworkImputer().fit(X).estimator_
        return {
            "network": BayesianNetworkEstimator(),
            "averaged": AveragedNetworks(n_graphs=2),
            "understudy": NeuralBNUnderstudy(max_steps=2),
        }[request.param].fit(X)

    return fit_table


@pytest.mark.parametrize("dtype", [int, float, str, object])
def test_fit_reads_masked_entries_as_missing(fit_table, dtype):
    data = np.array([[1, 2], [-9, 3], [2, -9], [1, 2]])
    X = np.ma.array(data.astype(dtype), mask=data == -9)
    for table in X, list(X):
        model = fit_table(table)
        assert [int(state) for state in model.states_[0]] == [1, 2]
        assert [int(state) for state in model.states_[1]] == [2, 3]
    assert_array_equal(X.data, data.astype(dtype))


def test_prediction_reads_masked_entries_as_missing():
    X = np.ma.masked_equal([[1, 2], [1, 2], [2, 3], [-9, 3]], -9)
    model = BayesianNetworkEstimator([(0, 1)]).fit(X)
    expected = model.predict_proba({1: 3})
    assert_allclose(model.predict_proba(X[3:]), expected)
    assert_allclose(model.predict_proba(dict(enumerate(X[3]))), expected)
    assert NetworkImputer(model).fit_transform(X)[3].tolist() == [2, 3]
    assert NetworkClassifier().fit(X[:, 1:], X[:, 0]).classes_.tolist() == [1, 2]


def test_fit_reads_polars_without_pyarrow():
    script = """
import datetime, sys
if sys.argv[1] == "blocked":
    sys.modules["pyarrow"] = None
import polars as pl
from sknbn import BayesianNetworkEstimator, NetworkClassifier
X = pl.DataFrame({
    "text": ["b", None, "a"],
    "enum": pl.Series(["hi", None, "lo"], dtype=pl.Enum(["lo", "mid", "hi"])),
    "category": pl.Series(["z", "a", None], dtype=pl.Categorical),
    "code": [2**53, 2**53 + 1, None],
    "small": pl.Series([1, None, 2], dtype=pl.Int8),
    "float": [0.5, None, float("nan")],
    "flag": [True, None, False],
    "date": [datetime.date(2020, 1, 1), None, datetime.date(2021, 1, 1)],
})
model = BayesianNetworkEstimator([]).fit(X)
print(model.states_, model.predict_proba(X).to_csv())
print(NetworkClassifier().fit(X.drop("text"), X["text"]).classes_)
"""
    blocked, available = (
        subprocess.check_output([sys.executable, "-c", script, mode], text=True)
        for mode in ("blocked", "available")
    )
    assert blocked == available


@pytest.mark.parametrize("n_rows", [2, 200])
@pytest.mark.parametrize(
    ("header", "line", "separator"),
    [
        ("sex;age", "f;{}", ";"),
        ("sex;age", "f;{},5", ";"),
        ("age;dose;sex", "{},5;1,5;f", ";"),
        ("sex\tage", "f\t{}", "\t"),
        ("sex|age", "f|{}", "|"),
        (None, "f;{}", ";"),
    ],
)
def test_fit_names_separator_of_unsplit_csv(fit_table, header, line, separator, n_rows):
    text = "\n".join([header or "", *map(line.format, range(n_rows))])
    X = pd.read_csv(io.StringIO(text), header=0 if header else None)
    with pytest.raises(ValueError, match=re.escape(f"sep={separator!r}")):
        fit_table(X)


def test_prior_and_evidence_name_separator_of_unsplit_csv(asia):
    X = pd.DataFrame({"smoke;lung": ["yes;no"]})
    for function in asia.predict_proba, BayesianNetworkEstimator(prior=asia).fit:
        with pytest.raises(ValueError, match="sep=';'"):
            function(X)


@pytest.mark.parametrize("n_rows", [2, 200])
@pytest.mark.parametrize(
    ("template", "options"),
    [
        ("{},000", "thousands=',' or decimal=','"),
        ("1,{:03},000.50", "thousands=','"),
        ("{},5", "decimal=','"),
        ("{}.000,50", "thousands='.', decimal=','"),
        ("{}\u00a0000", "thousands=' '"),
        ("{}'000", 'thousands="\'"'),
    ],
)
def test_fit_names_options_for_localized_numbers(fit_table, template, options, n_rows):
    X = pd.DataFrame({"pay": ["950", *map(template.format, range(1, n_rows))]})
    with pytest.raises(ValueError, match=f"'pay'.*Pass {options} to pandas"):
        fit_table(X)


def test_continuous_variable_names_options_for_localized_numbers():
    model = BayesianNetworkEstimator([], measurements="pay")
    with pytest.raises(ValueError, match="thousands=','"):
        model.fit(pd.DataFrame({"pay": ["45,000"]}))
    with pytest.raises(ValueError, match="decimal=','"):
        model.fit(pd.DataFrame({"pay": [1, 2]})).predict({"pay": "1,5"})


@pytest.mark.parametrize(
    "column",
    [
        pd.Series(pd.Categorical(["1,5", "2,5"]), name="a"),
        pd.Series(pd.Categorical(["x;y", "x;z"]), name="a;b"),
        pd.Series(["<1,000", "1,000"], name="a"),
        pd.Series(["x", "y"], name="a, b"),
        pd.Series(["x;y", "x;z"], name="a"),
    ],
)
def test_fit_accepts_labels_with_separators(column):
    model = BayesianNetworkEstimator([]).fit(column.to_frame())
    model.partial_fit(column.astype(object).to_frame())
    assert model.states_ == {column.name: sorted(column)}


def test_random_state_none_follows_numpy_seed(model, X):
    def fit_and_sample(seed):
        np.random.seed(seed)  # noqa: NPY002
        return model.set_params(random_state=None).fit(mask_values(X, 0.1)).sample(50)

    assert_frame_equal(fit_and_sample(0), fit_and_sample(0))
    assert not fit_and_sample(0).equals(fit_and_sample(1))
    assert not model.sample(50).equals(model.sample(50))


@pytest.mark.parametrize(
    "estimator",
    [
        AveragedNetworks(n_graphs=2, random_state=0),
        BayesianNetworkEstimator(random_state=0),
        NeuralBNUnderstudy(max_steps=2, random_state=0),
        NetworkImputer(random_state=0),
        NetworkImputer(sample_posterior=True, random_state=0),
    ],
    ids=repr,
)
def test_explicit_seed_leaves_numpy_generator_unchanged(estimator, X, tmp_path):
    X, before = mask_values(X, 0.1), str(np.random.get_state())  # noqa: NPY002
    estimator = clone(estimator).fit(X)
    getattr(estimator, "transform" if hasattr(estimator, "transform") else "predict")(X)
    estimator.save(tmp_path / "model.sknbn")
    assert str(np.random.get_state()) == before  # noqa: NPY002
