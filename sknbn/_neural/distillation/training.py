"""Fitting a student to a teacher network."""

import math

from ..._inference.approximate.states import StateLayout
from ..._inference.exact.engine import ExactInference
from ..._inference.policy import select_inference
from ..._model.random import make_torch_generator
from ..._model.types import MISSING
from ..batches import BatchLoader, make_validation_set
from ..callbacks import RestoreBestWeights
from ..inference import MaskedNetworkInference
from ..modules import MaskedModule
from ..net import SkorchNet
from ..result import TrainingResult
from ..strategies.plain import MaskSampler
from ..threads import configure_torch
from ..trainer import Trainer, round_size
from .evaluation import measure_errors
from .module import PropagationLayer, ResidualBeliefPropagation
from .strategy import DistillationStrategy

BATCH_SIZE = 512
# The convergence tolerance of belief propagation. It is lower for small networks,
# whose rounds are cheap.
TOLERANCE_PER_STATE, MAX_TOLERANCE = 2e-5, 2e-3


def distill_network(
    teacher: ExactInference, trainer: Trainer, max_particles: int | None
) -> TrainingResult:
    """Train a student on samples of `teacher`, and measure its errors."""
    # In topological order, each factor of the chain rule is one of the teacher's CPTs.
    orders = [teacher.network.graph.order]
    with configure_torch(sum(teacher.sizes)):
        net, seed = _train_student(teacher, trainer), int(trainer.rng.integers(2**31))
        errors = measure_errors(
            MaskedNetworkInference(net.module_, orders, teacher.memory_limit),
            select_inference(teacher, seed, max_particles),
            trainer.rng,
        )
    return TrainingResult(net, orders, seed, errors)


def _train_student(teacher: ExactInference, trainer: Trainer) -> SkorchNet:
    states = StateLayout(teacher.sizes).to(trainer.device)
    strategy = DistillationStrategy(states, trainer.make_mask_sampler(), teacher)
    validation = make_validation_set(strategy, strategy.sample_rows)
    width = trainer.hidden_size or round_size(6 * math.sqrt(len(states)), 32, 128)
    module: MaskedModule
    if trainer.architecture == "auto":
        module = ResidualBeliefPropagation(
            _make_propagation(strategy), width, make_torch_generator(trainer.rng)
        )
    else:
        module = trainer.make_module(teacher.sizes, width)

    # Large networks take fewer steps: each is slower, and gains less over propagation.
    n_steps = trainer.max_steps or round_size(
        min(32 * len(states), 2**18 / len(states)), 256, 1024
    )
    n_epochs = trainer.max_epochs or min(12, math.ceil(n_steps / 32))
    loader = BatchLoader(
        strategy,
        strategy.sample_rows,
        trainer.batch_size or BATCH_SIZE,
        math.ceil(n_steps / n_epochs),
        n_steps,
        validation,
    )
    return trainer.fit_net(module, loader, 0.3 / max(width, 48), [RestoreBestWeights()])


def _make_propagation(strategy: DistillationStrategy) -> PropagationLayer:
    """Select the number of rounds that converges on both dense and sparse evidence."""
    states, rows = strategy.states, strategy.sample_typical_rows(BATCH_SIZE)
    propagation = PropagationLayer(strategy.teacher.network).to(rows.device)
    tolerance = min(TOLERANCE_PER_STATE * len(states), MAX_TOLERANCE)

    def count_rounds(mask_probability: float, tolerance: float) -> int:
        masks = MaskSampler(strategy.masks.generator, mask_probability)
        evidence = states.encode_codes(
            rows.masked_fill(masks.sample(*rows.shape), MISSING)
        )
        return propagation.count_rounds_to_converge(evidence, tolerance)

    # A pair of observations takes more rounds, but the MLP corrects it more easily.
    n_variables = len(rows)
    all_but_two = max(1 - 2 / n_variables, 0.5)
    propagation.inner.n_rounds = max(
        count_rounds(0.5, tolerance), count_rounds(all_but_two, 2 * tolerance)
    )
    return propagation
