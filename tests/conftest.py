import pytest
import torch
from hypothesis import settings

from sknbn._inference import base
from sknbn._inference.exact import execution, forward_backward, planner, tape
from sknbn.datasets import load_asia

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40)
settings.load_profile("seeded")
# The test problems are too small to gain from threads.
torch.set_num_threads(1)


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="the torch device to test on")


@pytest.fixture(scope="session")
def device(request):
    return request.config.getoption("--device")


@pytest.fixture(scope="session")
def asia():
    return load_asia()


def choose_two_variable_cutset(self, plan):
    """Condition on two variables, as if the plan exceeded the memory limit."""
    free = {
        v for leaf in plan.leaves for v in leaf.free
    } - plan.signature.sometimes_observed
    if plan.signature.goal == "maximum":
        free &= plan.tree.maximised
    for v in sorted(free)[:2]:
        plan = plan.add_to_cutset(v)
    return plan


# Each setting forces small networks through a code path that large ones take.
CODE_PATHS = {
    "default": {},
    "log space": {(forward_backward, "SAFE_TOTAL"): 0.05, (base, "MAX_ENUMERATED"): 0},
    "matrix products": {(tape, "estimate_product_cost"): lambda *sizes: 0},
    "elementwise": {(tape, "SMALL_KERNEL_CELLS"): 0, (execution, "MAX_ROWS"): 7},
    "annealed": {(planner, "MOVE_COST"): 0.01, (planner, "MAX_MOVES"): 512},
    "generic plan": {
        (planner, "MAX_GENERIC_ROWS"): 99,
        (planner, "MAX_TRIVIAL_TABLES"): 0,
    },
    "conditioned": {
        (planner.Planner, "choose_cutset"): choose_two_variable_cutset,
        (base, "MAX_ENUMERATED"): 0,
    },
    "specialised": {(planner, "SPLIT_PAYOFF"): 1e-7, (planner, "COPY_COST"): 0},
    "divided": {(planner, "LEAF_COST"): 0},
}


@pytest.fixture(params=CODE_PATHS, scope="class")
def path(request):
    with pytest.MonkeyPatch.context() as patch:
        for (module, name), value in CODE_PATHS[request.param].items():
            patch.setattr(module, name, value)
        yield
