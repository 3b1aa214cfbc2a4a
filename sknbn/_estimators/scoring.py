"""Scoring by masking cells at random and predicting them."""

import zlib
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from .._data.evidence import EvidenceReader
from .._data.interpolation import compute_interpolation_weights
from .._data.tables import as_weights
from .._inference.base import Inference
from .._model.binning import (
    BinnedVariable,
    assign_bins,
    compute_quantile_edges,
    sum_weights_by_value,
)
from .._model.evidence import Evidence, make_batch_slices
from .._model.types import MISSING, Codes, Floats, Integers, Mask, Name

# Small data is repeated up to this many rows, to reduce the variance from masking.
MIN_ROWS = 2000
BLOCK_CELLS = 2**24
# A continuous variable is scored on this many quantile bins of X.
N_QUANTILES = 10


def _get_true_probability(posteriors: Floats, true_codes: Integers) -> Floats:
    return posteriors[true_codes, np.arange(len(true_codes))]


def _compute_log_probability(posteriors: Floats, true_codes: Integers) -> Floats:
    with np.errstate(divide="ignore"):
        return np.log(_get_true_probability(posteriors, true_codes))


def _compute_accuracy(posteriors: Floats, true_codes: Integers) -> Floats:
    return np.equal(posteriors.argmax(0), true_codes).astype(np.float64)


def _compute_negative_brier(posteriors: Floats, true_codes: Integers) -> Floats:
    return (
        2 * _get_true_probability(posteriors, true_codes)
        - np.square(posteriors).sum(0)
        - 1
    )


#: Functions of posteriors shaped (states, cells) and true codes; higher is better.
CELL_SCORES: dict[str, Callable[[Floats, Integers], Floats]] = {
    "log_loss": _compute_log_probability,
    "accuracy": _compute_accuracy,
    "brier": _compute_negative_brier,
}


def compute_masked_score(
    reader: EvidenceReader,
    inference: Inference,
    X: Any,
    metric: str,
    sample_weight: Any = None,
) -> float:
    """Mask random cells of X, and return the mean score of their posteriors."""
    schema, frame = reader.schema, reader.read_frame(X)
    reader.check_label_coding(frame)
    weights = as_weights(sample_weight, len(frame))
    evidence = replace(reader, strict=False).read(frame).evidence
    outcomes, rebinning_matrices = _encode_outcomes(
        schema.continuous, evidence, weights
    )
    # An unseen number is soft evidence, and is scored as its nearest state.
    interpolated = {}
    for name in schema.numeric.intersection(frame):
        rows, state_weights = compute_interpolation_weights(schema, frame[name])
        if rows.size:
            v = schema.get_index(name)
            outcomes[v, rows] = state_weights.argmax(0)
            interpolated[v] = np.ones((schema.sizes[v], len(frame)))
            interpolated[v][:, rows] = state_weights
    if not ((outcomes != MISSING).any(0) & (weights > 0)).any():
        raise ValueError("X has no cell with a known label, so nothing can be scored.")

    rows = np.flatnonzero(weights)
    rows = np.tile(rows, -(-MIN_ROWS // len(rows)))
    mask, starts = _sample_mask(schema.names, len(rows)), np.cumsum(schema.sizes)[:-1]
    total = n_cells = 0.0
    for batch_slice in make_batch_slices(len(rows), BLOCK_CELLS // sum(schema.sizes)):
        batch_rows = rows[batch_slice]
        batch, batch_weights = evidence.take(batch_rows), weights[batch_rows]
        true_codes = outcomes.take(batch_rows, axis=1)
        masked = batch.with_codes(np.where(mask[:, batch_slice], MISSING, batch.codes))
        masked = masked.with_likelihoods(
            {
                v: np.where(mask[v, batch_slice], 1, x.take(batch_rows, axis=1))
                for v, x in interpolated.items()
            }
        )
        posteriors = np.split(
            inference.compute_marginals(masked, reader.get_target_indices(None)), starts
        )
        for v, is_scored in enumerate(mask[:, batch_slice] & (true_codes != MISSING)):
            cells = np.flatnonzero(is_scored)
            probabilities = posteriors[v].take(cells, axis=1)
            if v in rebinning_matrices:
                probabilities = rebinning_matrices[v] @ probabilities
            scores = CELL_SCORES[metric](probabilities, true_codes[v, cells])
            total += (scores * batch_weights[cells]).sum()
            n_cells += batch_weights[cells].sum()
    return float(total / n_cells)


def _encode_outcomes(
    variables: Mapping[int, BinnedVariable], evidence: Evidence, weights: Floats
) -> tuple[Codes, dict[int, Floats]]:
    """Return the true codes, and P(quantile bin | state) for continuous variables.

    Scoring a model on its fitted bins would reward it for having fewer bins.
    """
    outcomes, rebinning_matrices, has_weight = evidence.codes.copy(), {}, weights > 0
    for v, numbers in evidence.numbers.items():
        if not np.isnan(numbers[has_weight]).all():
            bin_edges = compute_quantile_edges(
                *sum_weights_by_value(numbers[has_weight], weights[has_weight]),
                N_QUANTILES,
            )
            outcomes[v] = assign_bins(numbers, bin_edges)
            rebinning_matrices[v] = variables[v].compute_rebinning_matrix(bin_edges)
    return outcomes, rebinning_matrices


def _sample_mask(names: list[Name], n_rows: int) -> Mask:
    """Sample a mask shaped (variables, rows), with a uniform rate for each row.

    Each column is seeded by its name, so its mask is independent of the other columns.
    """
    mask_rates = np.random.default_rng(0).random(n_rows, np.float32)
    seeds = ([1, zlib.crc32(str(name).encode())] for name in names)
    return np.array(
        [
            np.random.default_rng(seed).random(n_rows, np.float32) < mask_rates
            for seed in seeds
        ]
    )
