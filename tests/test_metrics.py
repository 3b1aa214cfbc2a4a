"""Query generators, error metrics, scorers and data sets."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from oracle import make_network_from_tables, make_sprinkler, mask_values
from pgmpy.inference import VariableElimination
from sklearn.frozen import FrozenEstimator

from sknbn import BayesianNetworkEstimator, NetworkClassifier, datasets, metrics


def test_all_queries_on_asia_are_distinct_and_match_pgmpy(asia):
    queries = metrics.all_queries(asia)
    assert len(queries.drop_duplicates()) == len(queries) == 3**7 - 2**7
    posteriors, reference = (
        asia.predict_proba(queries),
        VariableElimination(asia.to_pgmpy()),
    )
    for i, row in queries[::50].iterrows():
        target = row.index[row.isna()][0]
        expected = reference.query(
            [target], row.dropna().to_dict(), show_progress=False
        )
        assert_allclose(posteriors[target].loc[i], expected.values)


def test_load_asia_matches_published_marginals(asia):
    # Lauritzen and Spiegelhalter (1988).
    yes = asia.predict_proba({}).xs("yes", axis=1, level="state").iloc[0]
    assert_allclose(
        yes[["tub", "lung", "xray", "dysp"]], [0.0104, 0.055, 0.1103, 0.436], atol=5e-5
    )


def test_all_queries_raises_above_limit():
    with pytest.raises(ValueError, match="sample_queries"):
        metrics.all_queries(datasets.make_network(40, random_state=0))


def test_sample_queries_has_targets_and_follows_distribution(asia):
    queries = metrics.sample_queries(asia, 5000, random_state=0)
    assert queries.isna().any(axis=1).all()
    assert queries.isna().mean(axis=None) == pytest.approx(0.5, abs=0.02)
    assert (queries["bronc"].dropna() == "yes").mean() == pytest.approx(0.45, abs=0.03)


def test_mae_averages_over_states_then_targets_then_queries():
    truth = make_network_from_tables(
        {"A": ([], [[0.5, 0.5]]), "B": ([], [[0.2, 0.3, 0.5]])}
    )
    model = make_network_from_tables({"B": ([], [[0.5, 0.5]]), "A": ([], [[0.6, 0.4]])})
    a, b = 0.1, (0.3 + 0.2 + 0.5) / 3
    # One query has no evidence, two observe A, and three observe B.
    assert metrics.total_mae(model, truth) == pytest.approx(
        ((a + b) / 2 + 2 * b + 3 * a) / 6
    )
    evidence = pd.DataFrame({"A": [0, None, 1], "B": [None, None, 1]})
    error = metrics.mean_absolute_error(
        truth.predict_proba(evidence), model.predict_proba(evidence), evidence
    )
    assert error == pytest.approx((b + (a + b) / 2) / 2)


def test_metrics_accept_impossible_evidence(asia):
    unsmoothed = BayesianNetworkEstimator(asia.dag_, prior="mle").fit(
        asia.sample(30, random_state=0)
    )
    assert 0 < metrics.total_mae(unsmoothed, asia) < 0.4
    assert metrics.total_mae(make_sprinkler(), make_sprinkler()) == 0
    assert metrics.independence_violation(unsmoothed, asia.dag_) < 1e-12


def test_independence_violation_matches_closed_form():
    model = make_network_from_tables(
        {"A": ([], [[0.5, 0.5]]), "B": (["A"], [[0.9, 0.1], [0.1, 0.9]])}
    )
    assert metrics.independence_violation(model, []) == pytest.approx(0.8)
    assert metrics.independence_violation(model, [("B", "A")]) == 0


@pytest.mark.parametrize(
    ("metric", "correct_score", "incorrect_score"),
    [
        ("log_loss", np.log(0.8), np.log(0.2)),
        ("accuracy", 1, 0),
        ("brier", -0.08, -1.28),
    ],
)
def test_masked_scorer_matches_closed_form(metric, correct_score, incorrect_score):
    model = make_network_from_tables({"A": ([], [[0.8, 0.2]])})
    scorer = pickle.loads(pickle.dumps(metrics.make_masked_scorer(metric)))
    X = pd.DataFrame({"A": [0, 1, None, 7]})
    assert scorer(model, X, sample_weight=[1, 0, 1, 1]) == pytest.approx(correct_score)
    assert scorer(model, X, sample_weight=[1, 3, 1, 1]) == pytest.approx(
        (correct_score + 3 * incorrect_score) / 4, abs=0.03
    )


def test_masked_scorer_maps_classes_to_states(asia):
    X = asia.sample(300, random_state=0)
    y, scorer = X.pop("bronc"), metrics.make_masked_scorer()
    classifier = NetworkClassifier(FrozenEstimator(asia), target="bronc")
    expected = scorer(classifier.fit(X, y), X, y)
    codes = (y == "yes").astype(int)
    assert scorer(classifier.fit(X, codes), X, codes) == expected


def test_score_is_higher_for_true_network(asia):
    X = mask_values(asia.sample(3000, random_state=0), 0.1)
    independent = BayesianNetworkEstimator([]).fit(X)
    assert independent.score(X) < asia.score(X) == metrics.make_masked_scorer()(asia, X)


def test_real_data_sets_have_published_counts():
    titanic = datasets.load_titanic()
    assert titanic["Class"].value_counts(sort=False).tolist() == [325, 285, 706, 885]
    assert datasets.load_wisconsin()["class"].value_counts().tolist() == [458, 241]
    assert len(datasets.load_death_penalty()) == 326


def test_make_network_builds_bipartite_noisy_or():
    network = datasets.make_network(
        9, n_causes=4, n_parents=2, tables="noisy-or", random_state=0
    )
    assert [degree for _, degree in network.dag_.in_degree] == [0] * 4 + [2] * 5
    assert 0.05 <= network.query("x0")[1] <= 0.3
    neither, second, first, both = network.cpts_["x8"][0]
    assert both * neither == pytest.approx(first * second)


def test_total_mae_accepts_tuple_names():
    X = pd.DataFrame({("a", 1): [0, 1, 1], ("a", 2): [0, 0, 1]})
    k2, mle = (BayesianNetworkEstimator([], prior=p).fit(X) for p in ("k2", "mle"))
    assert metrics.total_mae(k2, mle) == pytest.approx(2 / 3 - 3 / 5)


def test_total_mae_rejects_disjoint_labels(asia):
    coded = asia.sample(500, random_state=0).apply(lambda column: column.cat.codes)
    with pytest.raises(ValueError, match="share no state"):
        metrics.total_mae(BayesianNetworkEstimator(asia.dag_).fit(coded), asia)


def test_mean_absolute_error_rejects_different_targets(asia):
    true, other = (asia.predict_proba({}, targets=name) for name in ("lung", "tub"))
    with pytest.raises(ValueError, match="no columns for 'lung'"):
        metrics.mean_absolute_error(true, other, {})


@pytest.mark.parametrize(
    "params", [{"concentration": 0}, {"n_parents": -1}, {"n_causes": -1}]
)
def test_make_network_rejects_invalid_parameters(params):
    with pytest.raises(ValueError, match=next(iter(params))):
        datasets.make_network(**params)
