"""Fitting the paper's model to rows, by the strategy "plain", "reg" or "cor"."""

import math

from .._inference.approximate.states import StateLayout
from .._model.graph import Graph
from .._model.records import Records
from .batches import (
    BatchLoader,
    RowSampler,
    count_pass_rows,
    count_repeats,
    make_validation_set,
)
from .callbacks import EarlyStoppingWithRefit
from .result import TrainingResult, sample_orders
from .strategies.cor import CorruptionStrategy
from .strategies.plain import PlainStrategy
from .strategies.reg import RegularizationStrategy
from .threads import configure_torch
from .trainer import Trainer, round_size

# Early stopping treats a rise of this many nats in the total validation loss as noise.
VALIDATION_TOLERANCE = 4


def fit_masked_network(
    records: Records, strategy_name: str, graph: Graph | None, trainer: Trainer
) -> TrainingResult:
    """Train a masked network on `records`; "reg" and "cor" require a `graph`."""
    rows, n_states = records.merge_duplicates(), sum(records.sizes)
    n_rows = count_pass_rows(rows.weights)
    width = trainer.hidden_size or round_size(4 * n_states**0.5 * n_rows**0.2, 64, 256)
    batch_size = trainer.batch_size or round_size(n_rows / 8, 128, 512)
    steps_per_pass = math.ceil(n_rows / batch_size)
    steps = trainer.count_steps(
        steps_per_pass, round_size(100 * (n_states * steps_per_pass) ** 0.5, 256, 4096)
    )

    with configure_torch(n_states):
        module = trainer.make_module(rows.sizes, width)
        strategy = _make_strategy(strategy_name, module.states, graph, trainer)
        generator, callbacks = strategy.masks.generator, []
        all_rows = RowSampler(rows.codes, rows.weights, generator)
        loader = BatchLoader(strategy, all_rows, batch_size, *steps)

        # The repeats of a row are held out independently of each other.
        repeats = count_repeats(rows.weights)
        n_held_out = trainer.rng.binomial(repeats, trainer.validation_fraction)
        held_out = rows.weights * (n_held_out / repeats)
        if held_out.any() and (train_weights := rows.weights - held_out).any():
            loader.source = RowSampler(rows.codes, train_weights, generator)
            loader.refit_source = all_rows
            loader.validation = make_validation_set(
                strategy, RowSampler(rows.codes, held_out, generator)
            )
            n_values = count_pass_rows(held_out) * len(rows.sizes)
            callbacks.append(EarlyStoppingWithRefit(VALIDATION_TOLERANCE / n_values))
        net = trainer.fit_net(module, loader, 0.5 / max(width, 100), callbacks)
    return TrainingResult(net, sample_orders(len(rows.sizes), trainer.rng))


def _make_strategy(
    name: str, states: StateLayout, graph: Graph | None, trainer: Trainer
) -> PlainStrategy:
    masks = trainer.make_mask_sampler()
    if name == "plain":
        return PlainStrategy(states, masks)
    if graph is None:
        raise ValueError(
            f"strategy={name!r} trains on a graph's conditional independences, so it "
            "needs a dag; got dag=None. Pass one, or use strategy='plain'."
        )
    if name == "reg":
        return RegularizationStrategy(states, masks, graph, trainer.rng, trainer.alpha)
    return CorruptionStrategy(states, masks, graph, trainer.rng)
