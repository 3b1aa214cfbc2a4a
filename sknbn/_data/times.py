"""Conversion of dates and durations to and from seconds.

A variable's origin is the value that 0 seconds denotes: the Unix epoch or a duration of
zero. It also records the column's unit and time zone.
"""

import datetime as dt
from collections.abc import Iterable
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from .._model.binning import (
    BinnedVariable,
    find_resolution,
    sum_weights_by_value,
)
from .._model.types import Floats
from .labels import factorize, normalize_label

DATE_TYPES, DURATION_TYPES = (dt.date, np.datetime64), (dt.timedelta, np.timedelta64)
#: A day, an hour, a minute, a second and a millisecond.
TIME_RESOLUTIONS = 86400.0, 3600.0, 60.0, 1.0, 1e-3
#: Times have no infinity, so the labels of the outer bins end at least 230 years from
#: the origin: for dates, in 1740 and 2200.
OUTER_BOUND = 84_006 * 86400.0


def are_times(values: Iterable[object]) -> bool:
    """Return whether `values` are all dates, or all durations."""
    values = list(values)
    return any(
        all(isinstance(value, types) for value in values)
        for types in (DATE_TYPES, DURATION_TYPES)
    )


def find_origin(column: pd.Series) -> Any:
    """Return the origin of a column of dates or durations, or else None."""
    if column.dtype.kind in "mM":
        dtype = getattr(column.dtype, "pyarrow_dtype", column.dtype)
        unit = getattr(dtype, "unit", None) or getattr(column.array, "unit", "s")
        zone, is_date = getattr(dtype, "tz", None), column.dtype.kind == "M"
    else:
        example = next(iter(column.dropna().head(1)), None)
        if not are_times([example]):
            return None
        unit, zone = "us", getattr(example, "tzinfo", None)
        is_date = isinstance(example, DATE_TYPES)
    return (pd.Timestamp(0, tz=zone) if is_date else pd.Timedelta(0)).as_unit(unit)


def parse_time(value: Any, origin: Any) -> float:
    """Return the seconds from `origin` to a time or its text; NaN for other values."""
    is_date = isinstance(origin, pd.Timestamp)
    is_text = isinstance(value, str) and not value.replace(".", "").isdigit()
    if not (is_text or isinstance(value, DATE_TYPES if is_date else DURATION_TYPES)):
        return np.nan
    try:
        time = type(origin)(value)
        if is_date and time.tz is None:
            time = time.tz_localize(origin.tz)
        return float((time - origin) / np.timedelta64(1, "s"))
    except (AttributeError, TypeError, ValueError):
        return np.nan


def parse_times(column: pd.Series, origin: Any) -> Floats:
    """Apply `parse_time` to each cell of `column`."""
    is_native = isinstance(
        column.array, pd.arrays.DatetimeArray | pd.arrays.TimedeltaArray
    )
    if is_native and repr(find_origin(column)) == repr(origin):
        return ((column - origin) / np.timedelta64(1, "s")).to_numpy(np.float64)
    indices, values = factorize(column)
    seconds = [parse_time(normalize_label(value), origin) for value in values]
    return np.array([*seconds, np.nan])[indices]


def make_times(seconds: Floats, origin: Any) -> Any:
    """Return an array of the times `seconds` after `origin`; NaN gives NaT."""
    durations = pd.TimedeltaIndex((seconds * 1e6).round().astype("timedelta64[us]"))
    return (origin + durations.as_unit(origin.unit)).array


def make_time_intervals(bin_edges: Floats, origin: Any) -> list[pd.Interval]:
    """Return the bins that the inner `bin_edges` define, as intervals of times."""
    bound = max(OUTER_BOUND, np.abs(bin_edges).max(initial=0) + TIME_RESOLUTIONS[0])
    times = make_times(np.hstack([-bound, bin_edges, bound]), origin)
    return [pd.Interval(*edges) for edges in pairwise(times)]


def make_time_variable(
    seconds: Floats, weights: Floats, bin_edges: Floats, origin: Any
) -> BinnedVariable:
    """Summarize times, with `bin_edges` rounded down so that they are readable."""
    values, weights = sum_weights_by_value(seconds, weights)
    for step in TIME_RESOLUTIONS:
        ends = values.searchsorted(rounded := bin_edges // step * step, "right")
        if np.diff(ends, prepend=0, append=len(values)).all():
            bin_edges = rounded
            break
    variable = BinnedVariable.from_values(values, weights, bin_edges)
    resolution = find_resolution(values, TIME_RESOLUTIONS)
    return replace(variable, resolution=resolution, origin=origin)
