"""Planning of exact inference: annealing, conditioning, memory and time limits."""

import copy
import weakref

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose
from oracle import load_benchmark_network, make_network_from_tables, mask_values
from pandas.testing import assert_frame_equal
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from sknbn import (
    AveragedNetworks,
    BayesianNetworkEstimator,
    IntractableError,
    NeuralBNUnderstudy,
)
from sknbn._inference.exact.plan import make_plan, make_query_signature
from sknbn._inference.exact.planner import Planner
from sknbn.datasets import make_network


def make_diagnostic_case(n_diseases, n_findings, n_parents=3):
    """Return a network of two layers, and a case with every finding observed."""
    network = make_network(
        n_diseases + n_findings,
        n_causes=n_diseases,
        n_parents=n_parents,
        random_state=0,
    )
    return network, network.sample(1, random_state=0).iloc[:, n_diseases:]


@pytest.mark.parametrize("max_cells", [2**34, 2**22], ids=["fits", "does not fit"])
def test_optimize_plan_improves_on_greedy_order(max_cells):
    model, case = make_diagnostic_case(110, 105)
    network, variables = model.network_, range(215)
    signature = make_query_signature(
        network, model.reader_.read(case).evidence, "marginals", variables
    )
    greedy = make_plan(network, signature)
    annealed = Planner(network, max_cells, 100).optimize_plan(signature, 1)
    assert annealed.cost < 0.7 * greedy.cost


def test_cutset_conditioning_gives_equal_results(device):
    unlimited, case = make_diagnostic_case(24, 45)
    limited = copy.deepcopy(unlimited).set_params(memory_limit=2**16, device=device)
    evidence = unlimited.reader_.read(case).evidence
    ((plan, _),) = Planner(unlimited.network_, 2**13, 10).split_query(
        evidence, "likelihood"
    )
    assert plan.cutset
    assert_frame_equal(limited.predict_proba(case), unlimited.predict_proba(case))
    assert_frame_equal(limited.predict(case), unlimited.predict(case))
    assert_allclose(limited.score_samples(case), unlimited.score_samples(case))


def test_predict_proba_raises_over_limits():
    model, case = make_diagnostic_case(24, 30)
    expected = model.predict_proba(case)
    with pytest.raises(
        IntractableError, match=r"about .* s .* time_limit allows 1e-06 s"
    ):
        model.set_params(time_limit=1e-6).predict_proba(case)
    assert_frame_equal(model.set_params(time_limit=1).predict_proba(case), expected)
    with pytest.raises(IntractableError, match="memory_limit"):
        model.set_params(memory_limit=100).predict_proba(case)


def test_queries_with_zero_probability_states():
    rows = [[0, 0.2, 0.8], [1, 0, 0], [0, 0.6, 0.4]]
    model = make_network_from_tables(
        {"a": ([], [[0.5, 0, 0.5]]), "b": (["a"], rows)}, on_impossible="nan"
    )
    evidence = pd.DataFrame({"a": [2, None, None, 1], "b": [None, 1, 0, None]})
    posteriors = model.predict_proba(evidence).to_numpy()
    assert_allclose(posteriors[:2], [[0, 0, 1, 0, 0.6, 0.4], [0.25, 0, 0.75, 0, 1, 0]])
    assert np.isnan(posteriors[2:]).all()
    assert model.predict(evidence[:2]).to_numpy().tolist() == [[2, 1], [2, 1]]
    assert set(model.sample(200, random_state=0).itertuples(index=False)) == {
        (0, 1),
        (0, 2),
        (2, 1),
        (2, 2),
    }


class MetaMemory(TorchDispatchMode):
    """Tracks the bytes of live meta tensors, and reads any of them as ones."""

    def __init__(self):
        super().__init__()
        self.live, self.peak = {}, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if (
            func.overloadpacket.__name__ in ("to", "_to_copy")
            and args[0].is_meta
            and "cpu" in str(kwargs.get("device"))
        ):
            return torch.ones(args[0].shape, dtype=args[0].dtype)
        result = func(*args, **kwargs)
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and tensor.is_meta:
                storage = tensor.untyped_storage()
                if (key := storage._cdata) not in self.live:
                    self.live[key] = storage.nbytes()
                    weakref.finalize(storage, self.live.pop, key)
                    self.peak = max(self.peak, sum(self.live.values()))
        return result


@pytest.mark.parametrize("fraction", [0, 0.5])
@pytest.mark.parametrize("name", ["asia", "child", "insurance"])
def test_queries_respect_memory_limit(name, fraction):
    model, limit = load_benchmark_network(name), 2**23
    n_rows = {"asia": 20_000, "child": 6000, "insurance": 20 if fraction else 4000}[
        name
    ]
    X = mask_values(model.sample(n_rows, random_state=0), fraction).iloc[:, 1:]
    likelihoods = model.predict_proba(X.iloc[:, :0]) + 0.1
    model.set_params(device="meta", memory_limit=limit)
    with MetaMemory() as memory:
        model.predict_proba(X, likelihoods=likelihoods)
        model.score_samples(X)
        model.inference_.compute_map(
            evidence := model.reader_.read(X).evidence, range(len(model.states_))
        )
        model.inference_.compute_expected_counts(evidence, np.ones(n_rows))
    assert limit / 8 < memory.peak <= limit


@pytest.mark.parametrize(
    "kind", [BayesianNetworkEstimator, NeuralBNUnderstudy, AveragedNetworks]
)
def test_fit_rejects_device_without_float64(kind, asia):
    with pytest.raises(ValueError, match="'mps' cannot hold float64"):
        kind(device="mps").fit(asia.sample(10))


def test_averaged_networks_use_device_parameter(asia):
    model = AveragedNetworks([asia.dag_, []]).fit(X := asia.sample(50, random_state=0))
    with MetaMemory() as memory:
        model.set_params(device="meta").score_samples(X)
    assert memory.peak
