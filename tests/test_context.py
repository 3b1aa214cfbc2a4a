"""Context columns (free text and continuous values) as soft evidence."""

import pickle
from collections import Counter

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from oracle import make_network_from_tables, mask_values
from scipy import sparse
from scipy.special import expit, logit, softmax
from sklearn.base import BaseEstimator, TransformerMixin, clone
from sklearn.feature_extraction.text import (
    CountVectorizer,
    HashingVectorizer,
    TfidfVectorizer,
)
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss, roc_auc_score
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline, make_union
from sklearn.preprocessing import (
    FunctionTransformer,
    OneHotEncoder,
    StandardScaler,
    normalize,
)

from sknbn import (
    BayesianNetworkEstimator,
    NetworkClassifier,
    NetworkImputer,
    NeuralBNUnderstudy,
)
from sknbn._context import regression
from sknbn._context.folds import Folds
from sknbn._inference.approximate.states import StateLayout
from sknbn._model.evidence import Evidence
from sknbn._neural import soft_evidence
from sknbn.inspection import counterfactual_evidence, evidence_impact, information_gain
from sknbn.metrics import all_queries, make_mae_scorer, make_masked_scorer

CHAIN = make_network_from_tables(
    {
        "flu": ([], [[0.7, 0.3]]),
        "fever": (["flu"], [[0.9, 0.1], [0.2, 0.8]]),
        "tired": (["fever"], [[0.7, 0.3], [0.3, 0.7]]),
    }
)
NOTES = np.array(["feels fine", "not warm today", "warm today not", "burning hot"])


def sample_patients(n, seed=0):
    """Sample rows with a temperature ~ N(2 * fever, 1) and a note about fever."""
    rng, X = np.random.default_rng(seed), CHAIN.sample(n, random_state=seed).astype(int)
    return X.assign(
        heat=rng.normal(2 * X["fever"]),
        note=NOTES[2 * X["fever"] + rng.integers(2, size=n)],
    )


def make_understudy(context, **params):
    defaults = {"dag": CHAIN.dag_, "max_steps": 20, "random_state": 0}
    return NeuralBNUnderstudy(context=context, **defaults | params)


def make_exact_model(context, dag=CHAIN.dag_):
    return BayesianNetworkEstimator(dag, context=context, random_state=0)


@pytest.fixture(scope="module")
def X():
    return sample_patients(600)


@pytest.fixture(scope="module", params=[make_exact_model, make_understudy])
def model(request, X, device):
    context = {"note": TfidfVectorizer(), "heat": StandardScaler()}
    return request.param(context).set_params(device=device).fit(mask_values(X, 0.2))


@pytest.mark.parametrize("strategy", ["exact", "distill", "plain", "reg", "cor"])
def test_continuous_context_follows_bayes_rule(strategy, device):
    rows = sample_patients(5000).drop(columns="note")
    model = make_exact_model(context := {"heat": StandardScaler()})
    if strategy != "exact":
        model = make_understudy(context, strategy=strategy, max_steps=300)
    model.set_params(device=device).fit(mask_values(rows, 0.1))

    evidence = mask_values(sample_patients(500, 1)[["flu", "fever", "tired"]], 0.6)
    heat = sample_patients(500, 1)["heat"]
    fever = expit(logit(CHAIN.predict_proba(evidence)["fever", 1]) + 2 * (heat - 1))
    expected = sum(
        CHAIN.predict_proba(evidence.assign(fever=state)).mul(probability, axis=0)
        for state, probability in [(0, 1 - fever), (1, fever)]
    )
    errors = model.predict_proba(evidence.assign(heat=heat)) - expected
    assert errors.abs().mean(axis=None) < 0.01


@pytest.mark.parametrize(("max_cases", "tolerance"), [(16, 1e-6), (4, 0.01), (1, 0.05)])
def test_virtual_evidence_matches_enumeration_for_several_variables(
    asia, max_cases, tolerance, monkeypatch
):
    monkeypatch.setattr(soft_evidence, "MAX_JOINT_STATES", max_cases)
    assignments = pd.MultiIndex.from_product([[0, 1]] * 7).to_frame().to_numpy()
    joint = asia.query(list(asia.states_)).to_numpy()
    rng, codes = np.random.default_rng(0), np.full((7, 50), -1, np.int8)
    codes[6, ::2], codes[1, ::5] = 0, 1
    context = np.zeros((7, 2, 50))
    context[1:4] = rng.normal(0, 2, (3, 2, 50))  # smoke, bronc and dysp

    virtual_evidence = soft_evidence.VirtualEvidence(
        StateLayout([2] * 7),
        lambda rows: torch.tensor(
            asia.inference_.compute_marginals(Evidence(rows.numpy()), range(7))
        ).float(),
    )
    predictions = virtual_evidence(
        torch.tensor(codes), torch.tensor(context).float().view(14, 50)
    ).numpy()

    agrees = ((assignments[..., None] == codes) | (codes < 0)).all(1)
    mass = joint[:, None] * agrees * np.exp(context[range(7), assignments].sum(1))
    assert (
        np.abs(predictions[1::2] - assignments.T @ mass / mass.sum(0)).mean()
        < tolerance
    )


def test_fit_learns_nonlinear_effect():
    rows = sample_patients(3000)[["fever"]]
    rows["heat"] = np.random.default_rng(0).normal(scale=1 + 2 * rows["fever"])
    model = make_exact_model({"heat": StandardScaler()}, dag=[]).fit(rows)
    low, middle, high = model.predict_proba(pd.DataFrame({"heat": [-4, 0, 4]}))[
        "fever", 1
    ]
    assert min(low, high) > 0.9
    assert middle == pytest.approx(0.31 / 3 / (0.31 / 3 + 0.69), abs=0.04)


@pytest.mark.parametrize("measured", ["cause", "copy"])
@pytest.mark.parametrize("prior", ["mle", "pooled"])
def test_context_informs_variable_and_its_deterministic_copy(measured, prior):
    rng = np.random.default_rng(0)
    cause = rng.integers(2, size=2000)
    rows = pd.DataFrame({"cause": cause, "copy": cause})
    rows["level"] = rng.normal(2 * rows[measured])
    model = make_exact_model({"level": StandardScaler()}, [("cause", "copy")])
    predictions = model.set_params(prior=prior).fit(rows).predict_proba(rows[["level"]])
    expected = expit(2 * (rows["level"] - 1))
    assert (
        predictions.xs(1, axis=1, level=1).sub(expected, axis=0).abs().mean(axis=None)
        < 0.02
    )


def test_fit_ignores_rows_impossible_under_frozen_teacher(X):
    tables = {"fever": ([], [[0.7, 0.3]]), "tired": (["fever"], [[1, 0], [0.5, 0.5]])}
    teacher = FrozenEstimator(make_network_from_tables(tables))
    model = make_understudy({"heat": StandardScaler()}, dag=None, teacher=teacher)
    model.fit(X[["fever", "tired", "heat"]])
    assert model.query("fever", {"heat": 3.5})[1] > 0.9
    assert model.query("tired", {"fever": 0, "heat": 3.5})[1] < 1e-3


@pytest.mark.parametrize("n_states", [2, 3])
def test_fit_softmax_regression_matches_scikit_learn(n_states, monkeypatch):
    monkeypatch.setattr(regression, "GRADIENT_TOLERANCE", 1e-4)
    rng = np.random.default_rng(0)
    features, weights = rng.normal(3, 2, (300, 4)), rng.random(300) + 0.5
    labels = (features[:, :n_states] + rng.gumbel(size=(300, n_states))).argmax(1)
    # For two states it penalises one logit, whose slope is sqrt(2) times ours.
    reference = LogisticRegression(C=0.08 if n_states == 2 else 0.04, tol=1e-8)
    reference.fit(features, labels, weights)
    folds = Folds(np.zeros((n_states, 300)), labels, np.outer(weights, [1, 0]))
    blocks = {"dense": features, "sparse": sparse.csr_array(features)}
    design = regression.DesignMatrix(blocks)
    for name in blocks:
        prior = {"intercept": np.full((1, 1), 1e2), name: np.full((4, 1), 0.2)}
        fit = regression.fit_softmax_regression(
            design, np.arange(300), folds, prior, {}
        )
        slopes, intercept = design.extract_coefficients(fit)
        assert_allclose(
            softmax(features @ slopes[name] + intercept, axis=1),
            reference.predict_proba(features),
            atol=1e-3,
        )


def make_lookup_transformer(matrix):
    """Return a transformer from row numbers to the rows of a matrix."""
    return FunctionTransformer(lambda table: matrix[table["id"].to_numpy()])


@pytest.mark.parametrize("kind", ["words", "embedding"])
def test_fit_finds_one_informative_feature_from_few_positives(kind):
    rng = np.random.default_rng(0)
    symptoms = rng.random((3000, 200)) < np.r_[[0.05] * 40, [0.002] * 160]
    rows = pd.DataFrame(
        {"ill": rng.random(3000) < 0.002 + 0.2 * symptoms[:, 0], "id": range(3000)}
    )
    features = sparse.csr_array(symptoms * 1.0)
    if kind == "embedding":
        features = features @ rng.normal(size=(200, 150))
    model = make_exact_model({"id": make_lookup_transformer(features)}, dag=[]).fit(
        rows[:2000]
    )
    risk = model.predict_proba(rows[["id"]][2000:])["ill", True]
    assert roc_auc_score(symptoms[2000:, 0], risk) > 0.99


def test_word_effect_is_independent_of_note_length():
    rng = np.random.default_rng(0)
    filler = [f"w{i}" for i in range(300)]
    hot = rng.random(1500) < 0.1
    notes = [
        " ".join([*rng.choice(filler, rng.integers(1, 60)), "hot" * int(h)])
        for h in hot
    ]
    rows = pd.DataFrame({"ill": rng.random(1500) < 0.01 + 0.5 * hot, "note": notes})
    model = make_exact_model({"note": TfidfVectorizer()}, dag=[]).fit(rows)
    for note in "hot", " ".join(["hot", *filler[:60]]):
        assert model.query("ill", {"note": note})[True] == pytest.approx(0.5, abs=0.1)


def test_feature_union_beats_each_part():
    rng = np.random.default_rng(0)
    dense, words = rng.normal(size=(6000, 5)), rng.random((6000, 80)) < 0.05
    risk = expit(2 * dense[:, 0] + 4 * words[:, 0] - 3 * words[:, 1] - 1)
    rows = pd.DataFrame({"ill": rng.random(6000) < risk, "id": range(6000)})
    parts = (
        make_lookup_transformer(dense),
        make_lookup_transformer(sparse.csr_array(words * 1.0)),
    )

    def compute_excess_loss(transformer):
        model = make_exact_model({"id": transformer}, dag=[]).fit(rows[:3000])
        predictions = model.predict_proba(rows[["id"]][3000:])["ill", True]
        truth = rows["ill"][3000:]
        return log_loss(truth, predictions) - log_loss(truth, risk[3000:])

    assert (
        compute_excess_loss(make_union(*parts))
        < min(map(compute_excess_loss, parts)) / 2
    )


def test_dense_and_sparse_matrices_give_same_predictions():
    rng = np.random.default_rng(0)
    matrix = np.hstack([rng.normal(size=(400, 3)), rng.random((400, 20)) < 0.05])
    ill = matrix[:, 0] + 3 * matrix[:, 3] + rng.logistic(size=400) > 0
    rows = pd.DataFrame({"ill": ill, "id": range(400)})
    a, b = (
        make_exact_model({"id": make_lookup_transformer(m)}, dag=[])
        .fit(rows)
        .predict_proba(rows[["id"]])
        for m in (matrix, sparse.csr_array(matrix))
    )
    assert a["ill", True].std() > 0.1
    assert_allclose(a, b, atol=1e-5)


def test_note_distinguishes_several_states():
    colours = np.random.default_rng(0).choice(["red", "green", "blue", "grey"], 200)
    rows = pd.DataFrame({"colour": colours, "note": "it is " + pd.Series(colours)})
    model = make_exact_model({"note": CountVectorizer()}, dag=[]).fit(rows)
    assert model.predict(rows[["note"]])["colour"].tolist() == colours.tolist()


@pytest.mark.parametrize("matrix", [np.zeros((600, 2)), sparse.csr_array((600, 2))])
def test_all_zero_features_change_nothing(X, matrix):
    rows = X[["flu"]].assign(id=range(600))
    model = make_exact_model({"id": make_lookup_transformer(matrix)}, dag=[]).fit(rows)
    assert_allclose(model.query("flu", {"id": 3}), model.query("flu"), atol=1e-6)


def test_missing_context_matches_model_without_context(model, X):
    plain_model = (
        clone(model)
        .set_params(context=None)
        .fit(mask_values(X, 0.2)[list(CHAIN.states_)])
    )
    queries = all_queries(plain_model)
    for missing_context in (
        {},
        {"note": None, "heat": np.nan},
        {"note": " ", "heat": ""},
    ):
        assert_allclose(
            model.predict_proba(queries.assign(**missing_context)),
            plain_model.predict_proba(queries),
            atol=1e-6,
        )


def test_noise_columns_do_not_change_score(X):
    rows, rng = X[list(CHAIN.states_)], np.random.default_rng(0)
    noisy = rows.assign(
        a=rng.normal(size=600), b=rng.integers(10, 99, 600).astype(str), c=1
    )
    context = {"a": StandardScaler(), "b": TfidfVectorizer(), "c": StandardScaler()}
    with_noise = make_exact_model(context).fit(noisy[:300]).score(noisy[300:])
    assert with_noise == pytest.approx(
        make_exact_model(None).fit(rows[:300]).score(rows[300:]), abs=0.005
    )


def test_all_query_methods_accept_context(model, X):
    hot = {"note": "Burning hot."}
    assert list(model.states_) == ["flu", "fever", "tired"]
    assert model.feature_names_in_.tolist() == list(X)
    fever = model.query("fever", hot)[1]
    assert fever > 0.9
    assert model.query("flu", hot)[1] == pytest.approx(
        CHAIN.query("flu", {"fever": 1})[1], abs=0.1
    )
    assert model.query(["fever", "flu"], hot)[1].sum() == pytest.approx(fever)
    assert (model.sample(2000, hot)["fever"] == 1).mean() == pytest.approx(
        fever, abs=0.02
    )
    assert np.exp(model.score_samples(hot | {"fever": 1})) == pytest.approx(
        fever, abs=1e-3
    )
    assert (
        model.predict(hot).iloc[0].to_dict() == {"flu": 1, "fever": 1, "tired": 1} | hot
    )
    assert model.score(X) > model.score(X[list(model.states_)]) + 0.1
    predictions = model.predict_proba(X[["heat"]])
    assert_allclose(predictions.T.groupby(level=0).sum(), 1, rtol=1e-14)
    assert model.predict_proba(X.head(0)).shape == (0, 6)
    assert_array_equal(
        pickle.loads(pickle.dumps(model)).predict_proba(X[["note"]]),
        model.predict_proba(X[["note"]]),
    )
    with pytest.raises(ValueError, match="'note' is context"):
        model.query("note")


def test_predict_proba_accepts_any_context_dtype(model, X):
    evidence = mask_values(X[["note", "heat"]], 0.3).head(50).round(2)
    expected = model.predict_proba(evidence)
    for other in (
        evidence.astype(object),
        evidence.astype("category"),
        evidence.convert_dtypes(),
        evidence.map(lambda cell: "" if pd.isna(cell) else f" {cell} "),
    ):
        assert_allclose(model.predict_proba(other), expected, atol=1e-6)
    with pytest.raises(
        ValueError, match="'heat' was fitted to numbers, but holds '3,5'"
    ):
        model.query("flu", {"heat": "3,5"})
    with pytest.raises(ValueError, match="Did you mean 'note'"):
        model.query("flu", {"notes": "hot"})


@pytest.mark.parametrize(
    "transformer",
    [
        HashingVectorizer(n_features=2**14),
        OneHotEncoder(handle_unknown="ignore"),
        make_pipeline(TfidfVectorizer(), StandardScaler(with_mean=False)),
        FunctionTransformer(lambda notes: [[float("hot" in note)] for note in notes]),
    ],
)
def test_fit_accepts_any_transformer(X, transformer):
    model = make_exact_model({"note": transformer}).fit(X.drop(columns="heat"))
    assert model.context_["note"] is not transformer
    assert model.query("fever", {"note": "burning hot"})[1] > 0.9


@pytest.mark.parametrize(
    "transformer",
    [
        TfidfVectorizer(),
        HashingVectorizer(n_features=2**14),
        OneHotEncoder(handle_unknown="ignore", sparse_output=False),
    ],
)
def test_note_without_known_words_changes_nothing(X, transformer):
    model = make_exact_model({"note": transformer}).fit(X.drop(columns="heat"))
    for note in "fièvre", "?":
        assert_allclose(model.query("fever", {"note": note}), model.query("fever"))


@pytest.mark.parametrize("prevalence", [0.05, 0.3])
def test_two_training_notes_give_weak_evidence_for_unseen_notes(prevalence):
    rng = np.random.default_rng(0)
    notes = ["feels fine", "burning hot", *(f"new{i}" for i in range(20))]
    vectors = pd.DataFrame(normalize(rng.normal(size=(22, 384)) + 0.3), notes)
    encoder = FunctionTransformer(lambda column: vectors.loc[column].to_numpy())
    fever = 1 * (rng.random(600) < prevalence)
    rows = pd.DataFrame({"fever": fever, "note": np.take(notes, fever)})
    model = make_exact_model(
        {"note": make_union(encoder, TfidfVectorizer())}, dag=[]
    ).fit(rows)
    risk = model.predict_proba(pd.DataFrame({"note": notes}))["fever", 1]
    assert_allclose(risk[:2], [0, 1], atol=0.01)
    assert_allclose(risk[2:], fever.mean(), atol=0.15)


def test_absent_keyword_is_evidence(X):
    keywords = CountVectorizer(vocabulary=["hot"])
    model = make_exact_model({"note": keywords}).fit(X.drop(columns="heat"))
    # Half of the fevers are "hot".
    assert model.query("fever", {"note": "unremarkable"})[1] == pytest.approx(
        0.155 / (0.155 + 0.69), abs=0.04
    )


def test_fit_ignores_embedding_column_of_rounding_errors(X):
    matrix = np.array([[1, 1e-33], [2, 2e-33], [1, 1e-30]])
    rows = X[["fever"]].assign(id=X["fever"])
    model = make_exact_model({"id": make_lookup_transformer(matrix)}, dag=[]).fit(rows)
    assert model.query("fever", {"id": 2})[1] < 0.01


class CountingTransformer(TransformerMixin, BaseEstimator):
    transform_counts = Counter()  # noqa: RUF012

    def fit(self, notes, y=None):
        return self

    def transform(self, notes):
        self.transform_counts.update(notes)
        return np.array([[len(note)] for note in notes])


def test_each_distinct_text_is_transformed_once_per_call(X):
    X, model = X.drop(columns="heat"), make_exact_model({"note": CountingTransformer()})
    calls = [model.fit, model.predict_proba, model.predict, model.score]
    for explain in evidence_impact, counterfactual_evidence, information_gain:
        calls.append(lambda X, explain=explain: explain(model, "flu", X.head(40)))
    for call in calls:
        CountingTransformer.transform_counts.clear()
        call(X)
        assert CountingTransformer.transform_counts == dict.fromkeys(NOTES, 1)


def test_evidence_impact_includes_context(model):
    impact = evidence_impact(model, "flu", {"note": "burning hot", "tired": 0})
    assert impact.abs().iloc[0].idxmax()[0] == "note"


def test_grid_search_tunes_transformer_parameters(X):
    X, y = X[["flu", "note"]][X["note"].str.contains("warm")], X["fever"]
    classifier = NetworkClassifier(
        make_exact_model({"note": TfidfVectorizer()}, dag=[])
    )
    grid = {"estimator__context__note__ngram_range": [(1, 1), (1, 2)]}
    search = GridSearchCV(classifier, grid, cv=2, error_score="raise").fit(
        X, y[X.index]
    )
    assert (search.best_index_, search.best_score_) == (1, 1)
    assert classifier.get_params()["estimator__context__note__ngram_range"] == (1, 1)


def test_scorers_and_imputer_accept_context(model, X):
    for scorer in make_masked_scorer(), make_mae_scorer(CHAIN):
        assert np.isfinite(cross_val_score(model, X, cv=2, scoring=scorer)).all()
    imputer = NetworkImputer(model).fit(X)
    filled = imputer.transform(X.assign(fever=np.nan))
    assert filled.columns.tolist() == list(X)
    assert (filled["fever"] == X["fever"]).mean() > 0.9


def test_fit_adds_context_to_frozen_teacher(X):
    model = make_understudy(
        {"heat": StandardScaler()}, dag=None, teacher=FrozenEstimator(CHAIN)
    )
    model.fit(X.drop(columns="note").head(100))
    assert model.query("flu")[1] == pytest.approx(0.3, abs=1e-3)
    assert model.query("flu", {"heat": 4})[1] > 0.7


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"context": {"notes": TfidfVectorizer()}}, "Did you mean 'note'"),
        ({"context": {"note": "tfidf"}}, "scikit-learn transformer"),
        ({"context": {"note": StandardScaler()}}, "context column 'note' failed"),
        ({"context": {"note": TfidfVectorizer(min_df=9)}}, "failed: max_df .* min_df"),
        ({"context": ["note"]}, "must be a dict"),
        ({"dag": [("flu", "note")]}, "cannot be a node"),
    ],
)
def test_fit_rejects_invalid_context(X, params, message):
    model = make_exact_model({"note": TfidfVectorizer()}).set_params(**params)
    with pytest.raises((ValueError, TypeError), match=message):
        model.fit(X.drop(columns="heat"))
    assert not hasattr(model, "states_")


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    from skrub import LLMEncoder

    name, cache_directory = (
        "sentence-transformers/all-MiniLM-L6-v2",
        tmp_path_factory.mktemp("hub"),
    )
    return LLMEncoder(name, n_components=None, cache_folder=cache_directory)


@pytest.mark.encoder
@pytest.mark.parametrize(
    ("n_phrases", "with_words"), [(1, False), (3, False), (3, True)]
)
def test_pretrained_encoder_generalizes_to_unseen_words(
    X, encoder, n_phrases, with_words
):
    well = ["Feels healthy and well.", "Fit and in fine form.", "Has no complaints."]
    ill = ["Has a high fever.", "Temperature of 39 degrees.", "Feverish and shivering."]
    notes = np.array([well, ill])[X["fever"], np.arange(len(X)) % n_phrases]
    reader = make_union(encoder, TfidfVectorizer()) if with_words else encoder
    model = make_exact_model({"note": reader}).fit(
        X.drop(columns="heat").assign(note=notes)
    )
    new = pd.DataFrame({"note": ["Febrile, 40 degrees.", "In good health."]})
    ill, well = model.predict_proba(new)["fever", 1]
    assert well < model.query("fever")[1] < 0.5 < ill


@pytest.mark.encoder
def test_pretrained_encoder_gives_weak_evidence_after_two_notes(X, encoder):
    notes = np.where(X["fever"], "Has a high fever.", "Feels healthy and well.")
    model = make_exact_model({"note": make_union(encoder, TfidfVectorizer())})
    model.fit(X.drop(columns="heat").assign(note=notes))
    new = pd.DataFrame({"note": ["In good health.", "Sprained ankle.", "Seen today."]})
    assert_allclose(model.predict_proba(new)["fever", 1], 0.31, atol=0.2)


def test_extreme_value_gives_finite_posterior(model):
    assert_allclose(model.query("fever", {"heat": 1e300}), [0, 1], atol=1e-30)
    assert model.query("flu", {"heat": 1e300, "fever": 0})[1] < 0.2
