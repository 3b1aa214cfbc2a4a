"""The choice of a regression's features: encodings, splines and hidden units."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from ..._distributions.features import SPLINE, FeatureMap
from ..._distributions.regression import CONTINUOUS
from ..._model.types import Floats, Integers, Mask
from .rows import Rows, compute_center_and_scale

# The number of spline features of all parents, and of indicators of one parent.
MAX_BASIS_SIZE = 96
N_UNITS = 24
#: Hidden units need this many distinct rows.
MIN_HIDDEN_ROWS = 150
N_FOLDS = 6
# The validation gain that hidden units need, in standard errors.
MIN_Z_SCORE = 2.0
BATCH_SIZE = 256
LEARNING_RATE = 0.03
WEIGHT_DECAY = 0.2
# Spline inputs are scaled down, so that the units are smooth by default.
SPLINE_SCALE = 0.3
MAX_STEPS = 1000
# Steps between evaluations on the validation rows, and without any improvement there.
VALIDATION_INTERVAL = 20
EARLY_STOPPING_STEPS = 120

Singles = NDArray[np.float32]
#: Maps outputs and row indices to each row's loss and its gradient.
RowLoss = Callable[[Floats, Integers], tuple[Floats, Floats]]


def make_linear_features(
    rows: Rows, parent_sizes: Sequence[int], ordinal: Collection[int]
) -> FeatureMap:
    """Return standardized continuous parents and indicators of discrete parents."""
    encodings = []
    for i, (values, size) in enumerate(zip(rows.parents, parent_sizes, strict=True)):
        if size == CONTINUOUS:
            encodings.append(np.array(compute_center_and_scale(values, rows.weights)))
            continue
        states = np.arange(size)
        counts = np.bincount(values.astype(np.intp), rows.weights, size)
        if i in ordinal and size > 2:
            # A ridge on steps is a random-walk prior; the first feature is its drift.
            steps = states[1 :: size // MAX_BASIS_SIZE + 1, None] <= states
            encoding = np.vstack([states / states.std(), steps])
        elif size == 2:
            encoding = np.sqrt(2) * states[None]
        else:
            frequent = np.argsort(-counts, kind="stable")[:MAX_BASIS_SIZE]
            encoding = np.sort(frequent)[:, None] == states
        encodings.append(encoding - (encoding @ counts / counts.sum())[:, None])
    return FeatureMap(tuple(parent_sizes), tuple(encodings), {}, {})


def add_splines(features: FeatureMap, rows: Rows) -> FeatureMap:
    """Add splines of the continuous parents, and logarithms of nonnegative ones."""
    continuous = [i for i, s in enumerate(features.parent_sizes) if s == CONTINUOUS]
    logarithms, knots = {}, {}
    for i in continuous:
        distinct, counts = np.unique(rows.family[i], return_counts=True)
        if len(distinct) <= 2:
            continue
        center, scale = features.encodings[i]
        n_splines = min(np.cbrt(rows.n_rows) * 1.5, MAX_BASIS_SIZE / len(continuous))
        # The square root keeps a point mass from taking most of the quantiles.
        ranks = np.sqrt(counts).cumsum() - np.sqrt(counts) / 2
        levels = np.linspace(ranks[0], ranks[-1], max(int(n_splines), 2) + 1)
        indices = np.unique(np.interp(levels, ranks, np.arange(len(ranks))).round())
        # Rounded, so that a knot does not reveal the value of a row.
        positions = (distinct[indices.astype(np.intp)] - center) / scale
        knots[i] = np.unique(positions.round(2))
        if distinct[0] >= 0 and center < 4 * scale:
            floor = round_down(distinct[distinct > 0][0] / 2)
            values = np.log(np.maximum(rows.family[i], floor))
            logarithms[i] = np.r_[floor, compute_center_and_scale(values, rows.weights)]
    return replace(features, logarithms=logarithms, knots=knots)


def round_down(value: float) -> float:
    """Return the largest power of 2 that is at most `value`."""
    return float(2 ** np.floor(np.log2(value)))


def select_validation_rows(rows: Rows) -> Mask | None:
    """Return one fold of whole groups, or None if hidden units cannot be validated."""
    if len(rows.family) <= 2 or rows.n_rows < MIN_HIDDEN_ROWS:
        return None
    is_validation = rows.groups % N_FOLDS == 0
    return is_validation if 0 < is_validation.mean() < 0.5 else None


def train_hidden_units(
    features: FeatureMap,
    inputs: Floats,
    rows: Rows,
    is_validation: Mask,
    compute_loss: RowLoss,
    n_outputs: int,
) -> tuple[FeatureMap, Floats] | None:
    """Train a ReLU layer with a skip connection, by AdamW with early stopping.

    The network's outputs start at 0, and `compute_loss` adds them to those of a fitted
    additive model. Return the features with the units, and the output weights on
    them, or None if the validation loss does not improve significantly.
    """
    rng = np.random.default_rng(0)
    n_inputs = len(inputs)
    means = inputs.mean(1)
    means[0] = 0
    scales = np.where(features.layout[0] == SPLINE, SPLINE_SCALE, 1)
    matrix = np.ascontiguousarray((inputs.T - means) * scales, np.float32)
    training, validation = np.flatnonzero(~is_validation), np.flatnonzero(is_validation)
    n_first = (N_UNITS + n_outputs) * n_inputs
    parameters = np.zeros(n_first + n_outputs * N_UNITS, np.float32)
    input_norm = np.sqrt((matrix**2).sum(1).mean())
    parameters[: N_UNITS * n_inputs] = rng.normal(size=N_UNITS * n_inputs) / input_norm

    def split_layers(vector: Singles) -> tuple[Singles, Singles]:
        first, second = vector[:n_first], vector[n_first:]
        return first.reshape(-1, n_inputs), second.reshape(n_outputs, -1)

    def run_forward(vector: Singles, batch: Singles) -> tuple[Singles, Floats]:
        first, second = split_layers(vector)
        linear = first @ batch.T
        units = np.maximum(linear[:N_UNITS], 0)
        return units, second @ units + linear[N_UNITS:]

    def compute_validation_losses(vector: Singles) -> Floats:
        outputs = run_forward(vector, validation_matrix)[1]
        return compute_loss(outputs, validation)[0]

    validation_matrix = matrix[validation]
    initial_losses = best_losses = compute_validation_losses(parameters)
    average, best, best_step = parameters.copy(), parameters.copy(), 0
    momentum, variance = np.zeros_like(parameters), np.zeros_like(parameters)
    batches: list[Integers] = []
    for step in range(1, MAX_STEPS + 1):
        n_batches = max(len(training) // BATCH_SIZE, 2)
        batches = batches or np.array_split(rng.permutation(training), n_batches)
        indices = batches.pop()
        batch = matrix[indices]
        units, outputs = run_forward(parameters, batch)
        errors = compute_loss(outputs, indices)[1].astype(np.float32)
        unit_errors = np.dot(split_layers(parameters)[1].T, errors) * (units > 0)
        first_gradient = np.concatenate([unit_errors, errors]) @ batch
        gradient = np.concatenate([first_gradient, errors @ units.T], axis=None)
        momentum += (gradient - momentum) * 0.1
        variance += (gradient**2 - variance) / min(step, 100)
        parameters *= 1 - LEARNING_RATE * WEIGHT_DECAY
        parameters -= LEARNING_RATE * momentum / (np.sqrt(variance) + 1e-8)
        average += (parameters - average) / VALIDATION_INTERVAL
        if step % VALIDATION_INTERVAL == 0:
            losses = compute_validation_losses(average)
            if losses.sum() < best_losses.sum():
                best, best_losses, best_step = average.copy(), losses, step
            elif step - best_step >= EARLY_STOPPING_STEPS:
                break
    gains = np.bincount(rows.groups[validation], initial_losses - best_losses)
    if not gains.sum() > MIN_Z_SCORE * np.linalg.norm(gains):
        return None
    first, second = (layer.astype(float) for layer in split_layers(best))
    first *= scales
    first[:, 0] -= first @ means
    return replace(features, hidden=first[:N_UNITS]), np.hstack(
        [first[N_UNITS:], second]
    )
