"""The labels of `NetworkClassifier` over a network whose states are already fixed."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.calibration import CalibratedClassifierCV
from sklearn.ensemble import StackingClassifier, VotingClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.metrics import accuracy_score, roc_auc_score
from sklearn.model_selection import cross_val_predict
from sklearn.multiclass import OneVsRestClassifier

import sknbn
from sknbn import BayesianNetworkEstimator, NetworkClassifier, NeuralBNUnderstudy

WRAPPERS = {
    "frozen": FrozenEstimator,
    "prior": lambda network: BayesianNetworkEstimator(prior=network),
    "frozen prior": lambda network: BayesianNetworkEstimator(
        prior=FrozenEstimator(network)
    ),
    "frozen teacher": lambda network: NeuralBNUnderstudy(
        teacher=FrozenEstimator(network), max_steps=5, random_state=0
    ),
    "teacher with prior": lambda network: NeuralBNUnderstudy(
        teacher=BayesianNetworkEstimator(prior=network),
        strategy="distill",
        max_steps=5,
        random_state=0,
    ),
}
any_wrapper = pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
exact_wrapper = pytest.mark.parametrize(
    "wrap", [WRAPPERS["frozen"], WRAPPERS["prior"]], ids=["frozen", "prior"]
)


def sample_rows(network, target, n_rows=400):
    X = network.sample(n_rows, random_state=0)
    return X, X.pop(target).astype(object).infer_objects()


def make_sensor_network(states):
    """Return a uniform `level` with these states, and a noisy `sensor` of it."""
    noise = 0.2 / (len(states) - 1)
    sensor = {a: {f"s{b}": 0.8 if a == b else noise for b in states} for a in states}
    return BayesianNetworkEstimator.from_tables(
        {"level": dict.fromkeys(states, 1 / len(states)), "sensor": {"level": sensor}}
    )


@any_wrapper
@pytest.mark.parametrize("labels", [[0, 1], [False, True], ["No", "Yes"]], ids=str)
def test_fit_keeps_labels_of_y(asia, wrap, labels, tmp_path):
    X, states = sample_rows(asia, "bronc")
    y = states.map(dict(zip(["no", "yes"], labels, strict=True)))
    classifier = NetworkClassifier(wrap(asia)).fit(X, y)
    assert repr(classifier.classes_.tolist()) == repr(labels)
    assert classifier.class_states_ == ["no", "yes"]
    assert classifier.score(X, y) == accuracy_score(y, classifier.predict(X)) > 0.8
    classifier.save(path := tmp_path / "classifier.sknbn")
    assert_array_equal(sknbn.load(path).predict(X), classifier.predict(X))


@any_wrapper
@pytest.mark.parametrize("labels", [["well", "ill"], [1, 0], [1, 2], [-1, 1]], ids=str)
def test_fit_rejects_foreign_or_inverted_labels(asia, wrap, labels):
    X, states = sample_rows(asia, "bronc")
    y = states.map(dict(zip(["no", "yes"], labels, strict=True)))
    first, second = sorted(labels)
    with pytest.raises(ValueError, match=f"{first!r}, {second!r}.*'yes', 'no'"):
        NetworkClassifier(wrap(asia)).fit(X, y)


def test_fit_never_inverts_silently_under_label_shift(asia):
    X, states = sample_rows(asia, "smoke", 2000)
    X, is_case = X.assign(smoke=states), X.pop("lung") == "yes"
    rows = [*np.flatnonzero(is_case), *np.flatnonzero(~is_case)[:10]]
    X, y = X.iloc[rows][["smoke"]], ~is_case.iloc[rows]
    # The base rate favors the inverted coding, and the features the true one.
    with pytest.warns(UserWarning, match="cannot confirm"):
        NetworkClassifier(FrozenEstimator(asia)).fit(X, y)


def test_fit_warns_if_rows_cannot_confirm_codes(asia):
    X, states = sample_rows(asia, "smoke")
    with pytest.warns(UserWarning, match=r"0='no', 1='yes'.*cannot confirm"):
        NetworkClassifier(FrozenEstimator(asia)).fit(X[["asia"]], 1 * (states == "no"))


@exact_wrapper
@pytest.mark.parametrize("target", [None, "bronc"])
def test_meta_estimators_recode_y(asia, wrap, target):
    X, y = sample_rows(asia, "bronc")
    classifier = NetworkClassifier(wrap(asia), target=target)
    results = [cross_val_predict(classifier, X, y, cv=2, method="predict_proba")]
    for estimator in (
        StackingClassifier([("network", classifier)], cv=2),
        VotingClassifier([("network", classifier)], voting="soft"),
        CalibratedClassifierCV(classifier, cv=2, ensemble=False),
        CalibratedClassifierCV(classifier, cv=2),
        OneVsRestClassifier(classifier),
    ):
        results.append(estimator.fit(X, y).predict_proba(X))
        assert estimator.score(X, y) > 0.8
    assert min(roc_auc_score(y, result[:, 1]) for result in results) > 0.8


@pytest.mark.parametrize("states", [["lo", "mid", "hi"], [3, 1, 2], [2, 1]], ids=str)
def test_cross_val_predict_matches_frozen_posterior(states):
    network = make_sensor_network(states)
    X, y = sample_rows(network, "level")
    classifier = NetworkClassifier(FrozenEstimator(network))
    assert_allclose(
        cross_val_predict(classifier, X, y, cv=2, method="predict_proba"),
        network.predict_proba(X)["level"][sorted(states)],
    )


@exact_wrapper
@pytest.mark.parametrize(
    "states", [["lo", "mid", "hi"], [0, 1, 2], [1, 2, 3], ["0", "1", "2"]], ids=str
)
def test_one_vs_rest_rejects_multiclass_target(wrap, states):
    network = make_sensor_network(states)
    classifier = OneVsRestClassifier(NetworkClassifier(wrap(network), target="level"))
    with pytest.raises(ValueError, match=f"labels 0, 1.* states {states[0]!r}.*OneVs"):
        classifier.fit(*sample_rows(network, "level"))


@exact_wrapper
def test_fit_rejects_codes_in_unsorted_order(wrap):
    network = make_sensor_network(["lo", "mid", "hi"])
    X, y = sample_rows(network, "level")
    with pytest.raises(ValueError, match=r"contradict.*0='hi', 1='lo', 2='mid'"):
        NetworkClassifier(wrap(network)).fit(X, y.map({"lo": 0, "mid": 1, "hi": 2}))


@exact_wrapper
@pytest.mark.parametrize("states", [[0, 1, 2], ["0", "1", "2"]], ids=str)
def test_fit_keeps_states_that_y_lacks(wrap, states):
    network = make_sensor_network(states)
    X, y = sample_rows(network, "level")
    y = y.astype(int)
    classifier = NetworkClassifier(wrap(network)).fit(X[y < 2], y[y < 2])
    assert classifier.classes_.tolist() == [0, 1, 2]
    assert classifier.class_states_ == states


def test_fit_rejects_codes_that_match_other_integer_states():
    network = make_sensor_network([1, 2, 3])
    X, y = sample_rows(network, "level")
    with pytest.raises(ValueError, match=r"labels 1, 2.*1, 2, 3.*contradict"):
        NetworkClassifier(FrozenEstimator(network)).fit(X[y > 1], y[y > 1] - 1)


def test_fit_adds_new_state_only_to_prior(asia):
    X, y = sample_rows(asia, "bronc")
    y = y.mask(y.index < 5, "maybe")
    classifier = NetworkClassifier(BayesianNetworkEstimator(prior=asia)).fit(X, y)
    assert classifier.classes_.tolist() == ["maybe", "no", "yes"]
    with pytest.raises(ValueError, match=r"'maybe', 'no', 'yes'.*'yes', 'no'"):
        NetworkClassifier(FrozenEstimator(asia)).fit(X, y)


def test_fit_rejects_codes_for_labeled_pseudocounts():
    network = BayesianNetworkEstimator([], prior={"target": {"no": 1, "yes": 2}})
    with pytest.raises(ValueError, match="0, 1, 'no', 'yes'"):
        NetworkClassifier(network).fit(pd.DataFrame({"a": ["x", "y"]}), [0, 1])


def test_score_rejects_y_in_another_coding(asia):
    X, y = sample_rows(asia, "bronc")
    classifier = NetworkClassifier(FrozenEstimator(asia)).fit(X, y)
    with pytest.raises(ValueError, match="none of its states 'no', 'yes'"):
        classifier.score(X, 1 * (y == "yes"))
