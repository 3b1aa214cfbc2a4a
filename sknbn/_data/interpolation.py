"""Soft evidence for unseen numbers of a numeric variable with few distinct values."""

import numpy as np
import pandas as pd

from .._model.types import MISSING, Floats, Integers
from .likelihoods import parse_hard_numbers
from .schema import Schema


def compute_interpolation_weights(
    schema: Schema, column: pd.Series
) -> tuple[Integers, Floats]:
    """Return the rows with a number that is no state, and (states, rows) weights.

    The weights interpolate linearly between the two neighbouring states. A number
    beyond all states gets the nearest one.
    """
    states = np.array(schema.states[column.name], np.float64)
    numbers = parse_hard_numbers(column)
    rows = np.flatnonzero(np.isfinite(numbers) & ~np.isin(numbers, states))
    if rows.size:  # a number may match a state fuzzily, as a float32 does
        codes = schema.encode_column(column.name, column.iloc[rows], strict=False)
        rows = rows[codes == MISSING]
    order = states.argsort()
    weights = [
        np.interp(numbers[rows], states[order], order == k) for k in range(len(order))
    ]
    return rows, np.array(weights)


def interpolate_unseen_numbers(schema: Schema, frame: pd.DataFrame) -> pd.DataFrame:
    """Replace each unseen number in `frame` with a dict of interpolation weights."""
    frame = frame.copy(deep=False)
    for name in schema.numeric.intersection(frame):
        rows, weights = compute_interpolation_weights(schema, frame[name])
        if rows.size:
            cells, states = frame[name].to_numpy(object, True), schema.states[name]
            cells[rows] = [
                {states[k]: row[k] for k in np.flatnonzero(row)} for row in weights.T
            ]
            frame[name] = cells
    return frame
