"""The method of Rabaey, De Boom and Demeester (2022)."""

import networkx as nx
import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose
from oracle import load_benchmark_network, mask_values

from sknbn import NeuralBNUnderstudy
from sknbn._data.graphs import read_graph
from sknbn._inference.approximate.states import StateLayout
from sknbn._neural.batches import RowSampler, split_batch
from sknbn._neural.strategies.cor import CorruptionStrategy
from sknbn._neural.strategies.plain import MaskSampler, PlainStrategy
from sknbn._neural.strategies.reg import RegularizationStrategy
from sknbn.metrics import independence_violation, total_mae

# The paper's table 1, with n00, n01, n10, n11 = 40, 10, 20, 30.
TABLE = pd.DataFrame({"X": [0, 0, 1, 1], "Y": [0, 1, 0, 1]})
COUNTS = [40, 10, 20, 30]


def fit_to_convergence(strategy, **params):
    model = NeuralBNUnderstudy.from_paper(
        strategy,
        batch_size=2000,
        learning_rate=0.01,
        schedule=True,
        random_state=0,
        **params,
    )
    return model.fit(TABLE, dag=[], sample_weight=COUNTS)


def test_from_paper_has_4014_parameters(asia):
    model = NeuralBNUnderstudy.from_paper(max_epochs=2).fit(
        asia.sample(100, random_state=0)
    )
    assert sum(p.numel() for p in model.net_.module_.parameters()) == 4014
    assert model.net_.history[:, "train_batch_count"] == [7, 7]
    assert model.net_.optimizer_.param_groups[0]["lr"] == 0.001


def test_forward_matches_numpy_reference():
    model = NeuralBNUnderstudy.from_paper(max_epochs=3, random_state=0).fit(TABLE)
    w = {k: v.cpu().numpy() for k, v in model.net_.module_.state_dict().items()}

    def compute_output(hidden):
        odds = np.exp(w["last.weight"] @ hidden + w["last.bias"]).reshape(2, 2)
        return odds / odds.sum(1, keepdims=True)

    v = np.concatenate([[0, 1], compute_output(w["h0"])[1]])[:, None]
    hidden = np.tanh(
        w["second.weight"] @ np.tanh(w["first.weight"] @ v) + w["second.bias"]
    )
    assert_allclose(model.query("Y", {"X": 1}), compute_output(hidden)[1], rtol=1e-5)


def test_plain_converges_to_frequencies_as_in_appendix_a1(device):
    model = fit_to_convergence("plain", device=device)
    assert_allclose(
        [model.query("Y", {"X": x})[1] for x in (0, 1)], [10 / 50, 30 / 50], atol=0.015
    )
    assert_allclose(
        [model.query("X", {"Y": y})[1] for y in (0, 1)], [20 / 60, 30 / 40], atol=0.015
    )
    assert_allclose([model.query(name)[1] for name in "XY"], [0.5, 0.4], atol=0.015)


@pytest.mark.parametrize("strategy", ["cor", "reg"])
def test_reg_and_cor_ignore_independent_evidence_as_in_appendix_a2(strategy, device):
    model = fit_to_convergence(strategy, alpha=100, device=device)
    for state in 0, 1:
        assert model.query("Y", {"X": state})[1] == pytest.approx(0.4, abs=0.015)
        assert model.query("X", {"Y": state})[1] == pytest.approx(0.5, abs=0.015)


@pytest.fixture
def strategy_inputs(asia):
    """Rows with missing values, and the arguments of a strategy's constructor."""
    rows = asia.schema_.encode(mask_values(asia.sample(400, random_state=0), 0.2))
    graph, masks = (
        read_graph(asia.dag_, list(asia.states_)),
        MaskSampler(torch.Generator(), 0.5),
    )
    return torch.from_numpy(rows), (
        StateLayout([2] * 7),
        masks,
        graph,
        np.random.default_rng(0),
    )


def group_by_variable(tensor):
    return tensor.view(7, 2, -1).numpy()


def test_masks_are_complementary_and_exclude_missing_values(strategy_inputs):
    rows, (states, masks, *_) = strategy_inputs
    (evidence,), (targets,) = PlainStrategy(states, masks).make_training_batch(rows)
    is_evidence, loss_weights = (
        group_by_variable(evidence).any(1),
        group_by_variable(targets).sum(1),
    )
    assert (1 * is_evidence + (loss_weights > 0) == (rows.numpy() >= 0)).all()
    assert_allclose(
        loss_weights * (loss_weights > 0).sum(0), loss_weights > 0, rtol=1e-6
    )
    assert (loss_weights > 0).sum() / (rows >= 0).sum() == pytest.approx(0.5, abs=0.04)


def test_reg_loss_matches_equation_1(strategy_inputs):
    rows, arguments = strategy_inputs
    strategy = RegularizationStrategy(*arguments, alpha=10)
    batch = strategy.make_training_batch(rows)
    ((_, targets),) = split_batch(batch, 400)
    logits = torch.randn(14, 1200, generator=torch.Generator())
    log_p = strategy.states.log_softmax(logits)

    predictions, first, second = np.split(group_by_variable(log_p), 3, axis=2)
    x = group_by_variable(batch.targets[1]).any(1).argmax(0)
    penalty = np.square(np.exp(first) - np.exp(second))[x, :, range(400)].mean()
    entropy = -(predictions * group_by_variable(batch.targets[0])).sum() / 400
    assert strategy.make_criterion()(log_p, targets) == pytest.approx(
        entropy + 10 * penalty
    )


def test_cor_applies_one_valid_relation_per_eligible_row(strategy_inputs, asia):
    rows, arguments = strategy_inputs
    dag = nx.convert_node_labels_to_integers(asia.dag_)
    batch = CorruptionStrategy(*arguments).make_training_batch(rows)
    true, corrupted = map(group_by_variable, batch.inputs)
    is_other_target, is_x = (
        group_by_variable(tensor).any(1) for tensor in batch.targets
    )
    for row in range(400):
        observed = set(np.flatnonzero(true[:, 0, row]).tolist())
        relations = {
            (x, y)
            for x in np.flatnonzero(is_other_target[:, row] | is_x[:, row]).tolist()
            for y in observed
            if nx.is_d_separator(dag, x, y, observed - {y})
        }
        assert is_x[:, row].sum() == bool(relations)
        assert not (is_x & is_other_target)[:, row].any()
        for y in np.flatnonzero(true[:, 0, row] != corrupted[:, 0, row]):
            assert (is_x[:, row].argmax(), y) in relations


def test_row_sampler_repeats_rows_by_weight_in_each_pass():
    sampler = RowSampler(
        np.arange(4)[None], np.array([3.0, 0, 1, 2]), torch.Generator()
    )
    passes = torch.cat([sampler(n) for n in (5, 1, 47, 7)], 1).view(10, 6).tolist()
    assert all(sorted(rows) == [0, 0, 0, 2, 3, 3] for rows in passes)
    assert len(set(map(tuple, passes))) > 5


def test_reg_and_cor_reduce_violations_and_error(asia):
    def compute_errors(strategy, seed):
        model = NeuralBNUnderstudy(asia.dag_, strategy=strategy, random_state=seed)
        model.fit(asia.sample(100, random_state=seed))
        return independence_violation(model, asia.dag_), total_mae(model, asia)

    plain, reg, cor = (
        np.mean([compute_errors(strategy, seed) for seed in range(3)], axis=0)
        for strategy in ("plain", "reg", "cor")
    )
    assert (reg < plain).all()
    assert (cor < plain).all()


@pytest.mark.parametrize("name", ["alarm", "andes"])
def test_reg_and_cor_train_on_large_graphs(name, device):
    truth = load_benchmark_network(name)
    X = truth.sample(320, random_state=0)
    for strategy in "reg", "cor":
        model = NeuralBNUnderstudy.from_paper(
            strategy, max_epochs=3, device=device, random_state=0
        )
        losses = model.fit(X, dag=truth.dag_).net_.history[:, "train_loss"]
        assert losses[-1] < losses[0]
