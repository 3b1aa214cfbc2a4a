"""NeuralBNUnderstudy: distillation, teachers, the chain rule and skorch."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from zipfile import ZipFile

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from numpy.testing import assert_allclose, assert_array_equal
from oracle import (
    enumerate_joint,
    load_benchmark_network,
    make_network_from_tables,
    mask_values,
    random_tables,
)
from pandas.testing import assert_frame_equal
from sklearn.exceptions import NotFittedError
from sklearn.frozen import FrozenEstimator
from skorch import NeuralNet
from skorch.callbacks import (
    Callback,
    Checkpoint,
    EarlyStopping,
    LRScheduler,
    ProgressBar,
)

from sknbn import (
    BayesianNetworkEstimator,
    ImpossibleEvidenceError,
    IntractableError,
    NeuralBNUnderstudy,
    load,
)
from sknbn._inference.approximate.propagation import BeliefPropagation
from sknbn._model.evidence import Evidence
from sknbn.datasets import make_network
from sknbn.metrics import all_queries, sample_mae, total_mae
from sknbn.tables import noisy_or

IDENTITY = [[1, 0], [0, 1]]
STRATEGIES = ["blend", "distill", "plain", "reg", "cor"]


def make_student(**params):
    return NeuralBNUnderstudy(refine=False, random_state=0, **params)


@pytest.fixture(scope="module")
def X(asia):
    return asia.sample(500, random_state=0)


@pytest.fixture(scope="module")
def distilled(asia, device):
    return make_student(device=device).distill(asia)


@pytest.fixture(scope="module")
def plain(X, device):
    return NeuralBNUnderstudy(
        strategy="plain", max_steps=200, device=device, random_state=0
    ).fit(X)


def test_distill_is_accurate_and_reports_its_error(distilled, asia):
    assert total_mae(distilled, asia) < 0.002
    assert distilled.teacher_gap_ == pytest.approx(sample_mae(distilled, asia), rel=0.5)
    assert distilled.teacher_gap_ < 3e-4 < distilled.worst_gap_ < 0.1


def test_distill_corrects_belief_propagation(device):
    teacher = make_network(6, n_parents=3, concentration=0.5, random_state=0)
    before, after = (
        make_student(max_steps=n, device=device).distill(teacher) for n in (1, 400)
    )
    assert total_mae(after, teacher) < 0.5 * total_mae(before, teacher)


def test_distill_supports_perceptron_architecture(asia):
    model = make_student(architecture="perceptron").distill(asia)
    assert 0 < model.teacher_gap_ < 0.01


def test_distill_alarm_in_20_steps(device):
    model = make_student(max_steps=20, device=device)
    assert model.distill(load_benchmark_network("alarm")).teacher_gap_ < 0.005


@given(random_tables())
def test_belief_propagation_is_exact_on_forests(tables):
    # Each variable keeps its first parent only.
    forest = {}
    for name, (parents, rows) in tables.items():
        n_rows = len(tables[parents[0]][1][0]) if parents else 1
        forest[name] = parents[:1], rows[:n_rows]
    model = make_network_from_tables(forest)
    codes = torch.from_numpy(
        model.schema_.encode(mask_values(model.sample(20, random_state=0), 0.5))
    )
    propagation = BeliefPropagation(model.network_)
    states = propagation.states
    expected = model.inference_.compute_marginals(Evidence(codes.numpy()), states.order)
    assert_allclose(propagation(states.encode_codes(codes)).exp(), expected, atol=1e-4)


def test_distill_propagates_evidence_along_long_chain():
    transition = [[0.995, 0.005], [0.005, 0.995]]
    chain = make_network_from_tables(
        {0: ([], [[0.5, 0.5]])} | {i: ([i - 1], transition) for i in range(1, 60)}
    )
    model = make_student(max_steps=1).distill(chain)
    assert_allclose(model.query(0, {30: 1}), chain.query(0, {30: 1}), atol=0.01)


def test_query_with_400_unlikely_observations():
    children = dict.fromkeys(
        range(400), (["root"], [[1e-9, 1 - 1e-9], [1e-9, 1 - 1e-9]])
    )
    star = make_network_from_tables({"root": ([], [[0.5, 0.5]])} | children)
    model, evidence = (
        make_student(max_steps=1).distill(star),
        dict.fromkeys(range(400), 0),
    )
    assert_allclose(model.query("root", evidence), 0.5, atol=0.01)
    assert_allclose(model.set_params(refine=True).query("root", evidence), 0.5)


def test_distill_intractable_teacher(device):
    truth = make_network(
        140, n_causes=40, n_parents=6, tables="noisy-or", random_state=0
    )
    cpts = {name: truth.cpts_[name] for name in truth.states_}
    truth = BayesianNetworkEstimator.from_tables(cpts)
    with pytest.raises(IntractableError):
        truth.query("x0", dict.fromkeys(list(truth.states_)[40:], 0))
    model = make_student(max_steps=10, device=device).distill(truth)
    assert model.teacher_gap_ < 0.005 < 0.1 < model.worst_gap_
    # With most values observed, exact inference is tractable for each row.
    evidence = mask_values(truth.sample(20, random_state=0), 0.3)
    exact = truth.predict_proba(evidence)
    assert (model.predict_proba(evidence) - exact).abs().mean(axis=None) < 0.002
    assert_allclose(
        model.set_params(refine=True).predict_proba(evidence), exact, atol=0.1
    )


def test_fit_dense_graph_with_missing_values():
    truth = make_network(
        100, n_causes=40, n_parents=4, tables="noisy-or", random_state=0
    )
    rows, test_rows = (
        truth.sample(2000, random_state=0),
        truth.sample(500, random_state=1),
    )
    model = NeuralBNUnderstudy(truth.dag_, max_steps=1, random_state=0).fit(
        mask_values(rows, 0.2)
    )
    independent, complete = (
        BayesianNetworkEstimator(dag).fit(rows).score_samples(test_rows).mean()
        for dag in ([], truth.dag_)
    )
    gain = model.teacher_.score_samples(test_rows).mean() - independent
    assert gain > 0.9 * (complete - independent)


def test_fit_clones_teacher_and_uses_its_graph(X, asia):
    teacher = BayesianNetworkEstimator(asia.dag_, prior="k2")
    model = NeuralBNUnderstudy(teacher=teacher, max_steps=5, random_state=0).fit(X)
    assert not hasattr(teacher, "states_")
    assert (model.strategy_, set(model.dag_.edges)) == ("blend", set(asia.dag_.edges))
    assert total_mae(model.teacher_, teacher.fit(X)) == 0


@pytest.mark.parametrize("refine", [True, False])
def test_query_rejects_evidence_impossible_under_teacher(refine):
    teacher = make_network_from_tables(
        {"A": ([], [[0.5, 0.5]]), "B": (["A"], IDENTITY), "C": (["B"], IDENTITY)}
    )
    model = NeuralBNUnderstudy(max_steps=5, refine=refine, random_state=0).distill(
        teacher
    )
    for evidence in {"A": 0, "C": 1}, {"A": 0, "B": 1}:
        with pytest.raises(ImpossibleEvidenceError):
            model.query("C", evidence)
        assert model.score_samples(evidence) == -np.inf
    assert_allclose(model.query(["A", "C"]), [0.5, 0, 0, 0.5], atol=1e-3)


@pytest.mark.parametrize("name", ["distilled", "plain"])
def test_chain_rule_is_normalized_and_matches_sample(name, request):
    model = request.getfixturevalue(name)
    configurations = pd.MultiIndex.from_product(
        model.states_.values(), names=model.states_
    )
    joint = np.exp(model.score_samples(configurations.to_frame()))
    assert joint.sum() == pytest.approx(1, abs=1e-5)
    frequencies = model.sample(40_000, random_state=0).value_counts(normalize=True)
    assert_allclose(
        frequencies.reindex(configurations, fill_value=0), joint, atol=0.008
    )
    assert model.score_samples({}) == pytest.approx(0, abs=1e-9)

    samples = model.sample(5000, {"dysp": "yes"}, random_state=0)
    assert (samples["dysp"] == "yes").all()
    expected = model.query("bronc", {"dysp": "yes"})["yes"]
    assert (samples["bronc"] == "yes").mean() == pytest.approx(expected, abs=0.04)


def test_score_samples_marginalizes_missing_values():
    tables = {"A": ([], [[0.5, 0.5]]), "B": (["A"], [[0.9, 0.1], [0.1, 0.9]])}
    model = make_student(max_steps=5).distill(make_network_from_tables(tables))
    configurations, joint = enumerate_joint(tables)
    assert_allclose(np.exp(model.score_samples(configurations)), joint, atol=2e-3)
    assert_allclose(np.exp(model.score_samples({"B": 1})), 0.5, atol=2e-3)


@pytest.mark.parametrize("name", ["distilled", "plain"])
def test_pickle_preserves_predictions(name, request):
    model = request.getfixturevalue(name)
    queries, unpickled = all_queries(model), pickle.loads(pickle.dumps(model))
    assert_array_equal(unpickled.predict_proba(queries), model.predict_proba(queries))


def test_early_stopping_prevents_overfitting():
    noise = pd.DataFrame(np.random.default_rng(0).integers(3, size=(1200, 30)))
    early_stopped, overfitted = (
        NeuralBNUnderstudy(
            strategy="plain",
            validation_fraction=fraction,
            max_steps=300,
            random_state=0,
        )
        .fit(noise[:200])
        .score(noise[200:])
        for fraction in (0.1, 0)
    )
    assert early_stopped > np.log(1 / 3) - 0.02
    assert overfitted < early_stopped - 0.1


def test_early_stopping_refits_on_validation_rows():
    rows = pd.DataFrame({"A": pd.Categorical(range(10))})
    model = NeuralBNUnderstudy(
        strategy="plain", validation_fraction=0.5, random_state=0
    ).fit(rows)
    assert model.query("A").min() > 0.05


def test_fit_runs_skorch_callbacks(X, tmp_path):
    callbacks = [
        LRScheduler("StepLR", step_size=1, gamma=0.5),
        Checkpoint(dirname=str(tmp_path)),
        EarlyStopping(patience=3, threshold=0.5),
    ]
    model = NeuralBNUnderstudy(
        learning_rate=0.01, callbacks=callbacks, random_state=0
    ).fit(X)
    assert isinstance(model.net_, NeuralNet)
    assert model.net_.history[:, "event_lr"] == [0.01, 0.005, 0.0025, 0.00125]
    assert (tmp_path / "params.pt").exists()


class RaiseKeyboardInterrupt(Callback):
    def on_epoch_end(self, net, **_):
        raise KeyboardInterrupt


def test_keyboard_interrupt_propagates_and_rolls_back(X):
    model = NeuralBNUnderstudy(callbacks=[EarlyStopping(), RaiseKeyboardInterrupt()])
    with pytest.raises(KeyboardInterrupt):
        model.fit(X)
    with pytest.raises(NotFittedError):
        model.query("lung")


def test_verbose_shows_progress_and_model_pickles(X, capsys):
    model = NeuralBNUnderstudy(max_steps=40, verbose=True).fit(X)
    assert "100%" in capsys.readouterr().err
    assert pickle.loads(pickle.dumps(model)).states_ == model.states_


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"strategy": "distil"}, "Did you mean 'distill'"),
        ({"strategy": "reg"}, "needs a dag"),
        ({"max_steps": 0}, "max_steps"),
        ({"refine": "no"}, "refine"),
        ({"max_particles": 0}, "max_particles"),
        ({"target_share": 1.5}, "target_share"),
        ({"teacher": "k2"}, "must be a BayesianNetworkEstimator"),
        ({"handle_unknown": "skip"}, "handle_unknown"),
    ],
)
def test_fit_rejects_invalid_parameters(X, params, message):
    with pytest.raises((ValueError, TypeError), match=message):
        NeuralBNUnderstudy(**params).fit(X)


def test_fit_ignores_and_preserves_torch_settings(X, asia):
    def fit_and_score(strategy):
        with torch.inference_mode():
            return (
                NeuralBNUnderstudy(asia.dag_, strategy=strategy, max_steps=5)
                .fit(X)
                .score(X)
            )

    torch.set_default_dtype(torch.float64)
    torch.set_num_threads(2)
    try:
        with ThreadPoolExecutor(3) as pool:
            assert np.isfinite(
                list(pool.map(fit_and_score, ["reg", "cor", "distill", "blend"]))
            ).all()
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(torch.get_num_threads).result() == 2
    finally:
        torch.set_default_dtype(torch.float32)
        torch.set_num_threads(1)


def assert_survives_saving(model, evidence, directory):
    model.save(directory / "model")
    actual = load(directory / "model").predict_proba(evidence)
    assert_frame_equal(actual, model.predict_proba(evidence))


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("is_frozen", [False, True])
def test_fit_accepts_columns_in_other_order_than_teacher(
    asia, X, strategy, is_frozen, tmp_path
):
    teacher = (
        FrozenEstimator(asia) if is_frozen else BayesianNetworkEstimator(prior=asia)
    )
    rows = mask_values(X, 0.05)[X.columns[::-1]]
    model = NeuralBNUnderstudy(
        teacher=teacher, strategy=strategy, target="lung", max_steps=100, random_state=0
    ).fit(rows)
    assert model.columns_ == list(model.predict(rows[:3])) == list(rows)
    assert model.dag_.edges == asia.dag_.edges
    for refine in True, False:
        model.set_params(refine=refine)
        assert model.query("smoke")["yes"] == pytest.approx(0.5, abs=0.07)
        assert model.query("asia")["yes"] < 0.07
        assert_survives_saving(model, mask_values(rows[:20], 0.5), tmp_path)


@pytest.mark.parametrize("is_frozen", [False, True])
def test_fit_reorders_continuous_columns_for_teacher(is_frozen, tmp_path):
    x, noise = np.random.default_rng(0).normal(size=(2, 600))
    X = pd.DataFrame({"x": x, "y": 100 + 10 * x + noise, "sign": x > 0})
    network = BayesianNetworkEstimator([("x", "y"), ("x", "sign")]).fit(X[:300])
    teacher = (
        FrozenEstimator(network)
        if is_frozen
        else BayesianNetworkEstimator(prior=network)
    )
    model = NeuralBNUnderstudy(teacher=teacher, max_steps=50, random_state=0)
    model.fit(X[300:][["sign", "y", "x"]])
    assert model.states_ == network.states_
    assert model.predict({"x": 1.0})["y"].item() == pytest.approx(110, abs=3)
    assert_survives_saving(model, mask_values(X[:20], 0.5), tmp_path)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_fit_and_distill_reject_unknown_target(asia, X, strategy):
    model = NeuralBNUnderstudy(asia.dag_, strategy=strategy, target="lungs")
    with pytest.raises(ValueError, match=r"target .* Did you mean 'lung'"):
        model.fit(X)
    with pytest.raises(ValueError, match=r"target .* Did you mean 'lung'"):
        model.distill(asia)


class RecordProgress(ProgressBar):
    def on_epoch_end(self, net, **kwargs):
        net.history.record("progress", self.pbar_.n / self.pbar_.total)
        super().on_epoch_end(net, **kwargs)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_fit_supports_progress_bar_and_pickled_checkpoints(asia, X, strategy, tmp_path):
    checkpoint = Checkpoint(monitor=None, f_pickle="net.pkl", dirname=str(tmp_path))
    model = NeuralBNUnderstudy(
        asia.dag_,
        strategy=strategy,
        max_steps=40,
        callbacks=[RecordProgress(), checkpoint],
        verbose=True,
        random_state=0,
    ).fit(X)
    assert set(model.net_.history[:, "progress"]) == {1}
    restored = pickle.loads((tmp_path / "net.pkl").read_bytes())
    assert restored.history[:, "train_loss"] == model.net_.history[:, "train_loss"]
    assert type(restored.module_) is type(model.net_.module_)


@pytest.mark.parametrize("strategy", ["blend", "distill", "reg"])
def test_queries_ignore_learning_parameters_and_change_no_state(
    asia, X, strategy, tmp_path
):
    def run_queries():
        probabilities = model.predict_proba(mask_values(X[:20], 0.5))
        return np.append(probabilities, [model.teacher_gap_, model.worst_gap_])

    model = make_student(dag=asia.dag_, strategy=strategy, max_steps=5).fit(X)
    model.save(tmp_path / "before")
    expected = run_queries()
    model.save(tmp_path / "after")
    before, after = (ZipFile(tmp_path / name) for name in ("before", "after"))
    with before, after:
        assert before.read("model.json") == after.read("model.json")
    query_options = (
        "refine",
        "max_particles",
        "handle_unknown",
        "on_impossible",
        "device",
    )
    learning_parameters = model.get_params(deep=False).keys() - query_options
    model.set_params(**dict.fromkeys(learning_parameters - {"context"}, "invalid"))
    assert_array_equal(run_queries(), expected)


@pytest.fixture(scope="module")
def noisy_or_network():
    strengths = {f"cause{i}": 0.3 + 0.015 * i for i in range(40)}
    tables = {name: {"no": 0.97, "yes": 0.03} for name in strengths}
    return BayesianNetworkEstimator.from_tables(
        tables | {"effect": noisy_or(strengths, leak=0.05)}
    )


@pytest.mark.parametrize("is_exact", [True, False])
@pytest.mark.parametrize("method", ["distill", "frozen", "prior"])
def test_teacher_with_40_cause_noisy_or(
    noisy_or_network, method, is_exact, tmp_path, monkeypatch
):
    if not is_exact:
        for name in "BULK_COST", "TRAINING_COST":
            monkeypatch.setattr(f"sknbn._inference.policy.{name}", 0)
    network, model = noisy_or_network, make_student(max_steps=10)
    X = network.sample(300, random_state=0)
    if method == "distill":
        model.distill(network)
    elif method == "frozen":
        model.set_params(teacher=FrozenEstimator(network)).fit(X)
    else:
        teacher = BayesianNetworkEstimator(prior=network, equivalent_sample_size=10_000)
        model.set_params(teacher=teacher).fit(mask_values(X, 0.02))
    evidence = mask_values(X[:30], 0.5)
    assert_allclose(
        model.predict_proba(evidence), network.predict_proba(evidence), atol=0.03
    )
    assert_allclose(model.score_samples(X[:5]), network.score_samples(X[:5]), atol=0.2)
    assert model.teacher_gap_ < 0.005
    assert_survives_saving(model, evidence, tmp_path)
