"""Parsing of soft evidence: sets, ranges, and dicts or DataFrames of likelihoods."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import infer_dtype

from .._model.evidence import Evidence
from .._model.types import MISSING, Floats, Integers, Label, Name
from .labels import factorize
from .numbers import parse_number, parse_numbers
from .schema import Schema
from .tables import as_frame

# `dict` is checked several times faster than its abstract base.
MAPPING_TYPES = dict, Mapping
SOFT_EVIDENCE_TYPES = set, list, np.ndarray, *MAPPING_TYPES


def is_soft_evidence(cell: object, states: Collection[Label]) -> bool:
    """Return whether `cell` is a collection of labels rather than one of `states`."""
    if isinstance(cell, frozenset):
        return cell not in states
    return isinstance(cell, SOFT_EVIDENCE_TYPES)


def find_soft_evidence_cells(
    column: pd.Series, states: Collection[Label] = ()
) -> Integers:
    """Return the indices of the cells of `column` that hold soft evidence."""
    has_scalar_dtype = column.dtype.kind != "O" or isinstance(
        column.dtype, pd.CategoricalDtype
    )
    if has_scalar_dtype or not infer_dtype(column).startswith(("mixed", "unknown")):
        return np.empty(0, np.intp)
    return np.flatnonzero(
        [is_soft_evidence(x, states) for x in column.to_numpy(object)]
    )


def parse_hard_numbers(column: pd.Series) -> Floats:
    """Return the cells of `column` as floats; NaN for soft evidence and labels."""
    if (rows := find_soft_evidence_cells(column)).size:
        column = column.mask(np.isin(range(len(column)), rows))
    return parse_numbers(column)


def is_range(schema: Schema, name: Name, cell: object) -> bool:
    """Return whether `cell` is an interval of numbers that is not itself a state."""
    return (
        isinstance(cell, pd.Interval)
        and (name in schema.measurements or name in schema.numeric)
        and cell not in schema.states[name]
    )


def find_range_cells(schema: Schema, column: pd.Series) -> Integers:
    """Return the indices of the cells of `column` that hold a range."""
    name = column.name
    is_numeric = name in schema.measurements or name in schema.numeric
    if not is_numeric or column.dtype.kind != "O":
        return np.empty(0, np.intp)
    indices, values = factorize(column)
    return np.flatnonzero(
        np.array([*(is_range(schema, name, x) for x in values), False])[indices]
    )


def add_ranges(
    evidence: Evidence, schema: Schema, name: Name, rows: Integers, cells: Any
) -> Evidence:
    """Add the evidence that `name` lies in the intervals `cells`, in `rows`."""
    v, origin = schema.get_index(name), schema.get_origin(name)
    bounds = np.full((2, len(evidence)), np.nan)
    for row, cell in zip(rows, cells, strict=True):
        low, high = parse_number(cell.left, origin), parse_number(cell.right, origin)
        low = low if cell.closed_left or np.isinf(low) else np.nextafter(low, np.inf)
        high = (
            high if cell.closed_right or np.isinf(high) else np.nextafter(high, -np.inf)
        )
        if not (low <= high and low < np.inf and high > -np.inf):
            raise ValueError(
                f"A range of {name!r} must be a nonempty interval of values like its "
                f"training values; got {cell!r}."
            )
        bounds[:, row] = low, high
    if name in schema.numeric:
        states = np.array(schema.states[name], np.float64)[:, None]
        is_outside = (states < bounds[0]) | (states > bounds[1])
        return add_likelihood(evidence, v, name, 1.0 - is_outside)
    weights = schema.continuous[v].compute_range_probabilities(bounds)
    evidence = evidence.with_likelihoods({v: weights})
    return replace(evidence, ranges={**evidence.ranges, v: bounds})


def read_likelihood_cells(
    schema: Schema, name: Name, cells: Any, strict: bool
) -> Floats:
    """Return the likelihoods in `cells`, shaped (states, cells); NaN if missing."""
    lengths = np.array([len(cell) for cell in cells])
    cell_indices = np.arange(len(cells)).repeat(lengths)
    labels = pd.Series(list(chain.from_iterable(cells)), dtype=object, name=name)
    values = (
        cell.values() if isinstance(cell, MAPPING_TYPES) else [1] * len(cell)
        for cell in cells
    )
    numbers = _convert_to_floats(
        name, pd.Series(list(chain.from_iterable(values)), dtype=object)
    )
    codes = schema.encode_column(name, labels, strict)
    is_known, weights = (
        codes != MISSING,
        np.zeros((len(schema.states[name]), len(cells))),
    )
    weights[codes[is_known], cell_indices[is_known]] = numbers[is_known]
    if not np.array_equal(
        weights[codes[is_known], cell_indices[is_known]], numbers[is_known], True
    ):
        raise _make_duplicate_error(name)
    n_numbers = np.bincount(cell_indices, is_known & ~np.isnan(numbers), len(cells))
    weights[:, (n_numbers == 0) & (lengths > 0)] = np.nan
    return weights


def read_likelihood_table(likelihoods: Any) -> pd.DataFrame:
    """Validate that `likelihoods` has (variable, state) columns, and return it."""
    if not (isinstance(likelihoods, pd.DataFrame) and likelihoods.columns.nlevels == 2):
        raise TypeError(
            "likelihoods must be a DataFrame with (variable, state) columns, like the "
            "result of predict_proba. For one variable, pass pandas.concat({name: "
            "frame}, axis=1); for one row, put a dict in the evidence."
        )
    return as_frame(likelihoods)


def align_rows(table: pd.DataFrame, index: pd.Index) -> pd.DataFrame:
    """Reorder the rows of `table` to match `index`, the index of the evidence."""
    if table.index.equals(index):
        return table
    if index.is_unique and len(index) == len(table) and index.isin(table.index).all():
        return table.reindex(index)
    raise ValueError(
        "likelihoods must have the index of the evidence. If their rows match by "
        "position, pass likelihoods.set_axis(evidence.index)."
    )


def split_by_variable(probabilities: pd.DataFrame) -> dict[Name, pd.DataFrame]:
    """Split (variable, state) columns by variable, whose name may be a tuple."""
    variable_indices, names = probabilities.columns.get_level_values(0).factorize(
        use_na_sentinel=False
    )
    state_columns = probabilities.droplevel(0, axis=1)
    columns = np.split(
        variable_indices.argsort(kind="stable"), np.bincount(variable_indices).cumsum()
    )
    return {
        name: state_columns.take(indices, axis=1)
        for name, indices in zip(names, columns, strict=False)
    }


def read_likelihood_columns(
    schema: Schema, name: Name, block: pd.DataFrame, strict: bool
) -> Floats:
    """Return the likelihoods in `block`, a column for each state, as (states, rows)."""
    codes = np.array([schema.encode_label(name, label, strict) for label in block])
    if np.bincount(codes - MISSING)[1:].max(initial=0) > 1:
        raise _make_duplicate_error(name)
    weights = np.zeros((len(schema.states[name]), len(block)))
    numbers = _convert_to_floats(name, block).T[codes != MISSING]
    weights[codes[codes != MISSING]] = numbers
    weights[:, np.isnan(numbers).all(0)] = np.nan
    return weights


def add_likelihood(evidence: Evidence, v: int, name: Name, weights: Floats) -> Evidence:
    """Add the likelihood `weights` of variable `v`, scaled to a maximum of 1.

    A likelihood with one nonzero entry is hard evidence, and is written to the codes.
    """
    weights[:, np.isnan(weights).all(0)] = 1
    minimum, maximum = weights.min(0), weights.max(0)
    invalid_rows = {
        "is missing for some states only. Specify all of them": np.isnan(maximum),
        "is negative or infinite. Use finite values >= 0": (minimum < 0)
        | np.isinf(maximum),
        "allows no state. Allow one, or leave the cell blank": maximum == 0,
    }
    for problem, rows in invalid_rows.items():
        if rows.any():
            raise ValueError(
                f"In the rows with index {evidence.format_rows(rows)}, the likelihood "
                f"of {name!r} {problem}."
            )
    weights /= maximum
    if not minimum.all():
        is_hard_evidence = (np.count_nonzero(weights, 0) == 1) & (
            evidence.codes[v] == MISSING
        )
        evidence.codes[v, is_hard_evidence] = weights[:, is_hard_evidence].argmax(0)
        weights[:, is_hard_evidence] = 1
    return (
        evidence
        if weights.min(initial=1) == 1
        else evidence.with_likelihoods({v: weights})
    )


def _make_duplicate_error(name: Name) -> ValueError:
    return ValueError(
        f"A likelihood of {name!r} names a state twice. Keep one spelling."
    )


def _convert_to_floats(name: Name, values: pd.Series | pd.DataFrame) -> Floats:
    try:
        return values.to_numpy(np.float64, na_value=np.nan)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"The likelihoods of {name!r} must be numbers ({error})."
        ) from error
