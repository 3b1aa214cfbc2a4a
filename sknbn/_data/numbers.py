"""Detection and parsing of continuous variables, and lookup of numbers in bins."""

import math
import re
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from decimal import Decimal
from itertools import islice, pairwise
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import infer_dtype, is_any_real_numeric_dtype

from .._model.messages import format_items, suggest_name
from .._model.types import MISSING, Floats, Integers, Label, Name
from .labels import MAX_DISCRETE_VALUES, factorize, normalize_label
from .times import are_times, find_origin, make_time_intervals, parse_time, parse_times

# The maximum number of distinct non-numeric placeholders, such as "?" or "<5", in a
# column that is still taken to hold numbers.
MAX_PLACEHOLDERS = 3


def _compile_number_format(thousands: str, decimal: str) -> re.Pattern[str]:
    # Groups of two digits occur in the Indian system: 1,00,000.
    grouped = rf"[1-9]\d{{0,2}}(?:[{thousands}]\d{{2,3}})*[{thousands}]\d{{3}}"
    integer = rf"\d+|{grouped}" if thousands else r"\d+"
    return re.compile(rf"[+-]?(?:{integer})(?:[{decimal}]\d+)?")


#: Localized number formats, keyed by the `pandas.read_csv` options that parse them.
NUMBER_FORMATS = {
    "thousands=','": _compile_number_format(",", "."),
    "decimal=','": _compile_number_format("", ","),
    "thousands='.', decimal=','": _compile_number_format(".", ","),
    "thousands=' '": _compile_number_format(r"\s", "."),
    "thousands=' ', decimal=','": _compile_number_format(r"\s", ","),
    'thousands="\'"': _compile_number_format("'\u2019", "."),
}


def read_continuous_names(measurements: Any, columns: Collection[Name]) -> set[Name]:
    """Validate the parameter `measurements` and return the column names in it."""
    if measurements is None:
        return set()
    is_single_name = isinstance(measurements, str) or not isinstance(
        measurements, Iterable
    )
    names = [measurements] if is_single_name else list(measurements)
    for name in names:
        if name not in columns:
            raise ValueError(
                f"measurements names {name!r}, which is not a variable of X. "
                f"{suggest_name(name, list(columns))} The variables are "
                f"{format_items(columns)}."
            )
    return set(names)


def is_continuous(column: pd.Series, is_requested: bool) -> bool:
    """Return whether to bin a column; `is_requested` if `measurements` names it."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        return is_requested and not isinstance(
            column.dtype.categories, pd.IntervalIndex
        )
    if is_requested:
        return True
    if column.dtype.kind in "mM" or _is_numeric_column(column):
        # The first rows usually suffice, which avoids hashing the whole column.
        parts = column.iloc[:1000], column
        return any(part.nunique() > MAX_DISCRETE_VALUES for part in parts)
    return has_many_numbers(factorize(column)[1])


def has_many_numbers(values: Iterable[object]) -> bool:
    """Return whether `values` are all numbers or times, and too many to be states."""
    labels = {label for label in map(normalize_label, values) if label is not None}
    return len(labels) > MAX_DISCRETE_VALUES and (
        are_numbers(labels) or are_times(labels)
    )


def are_numbers(labels: Iterable[Label]) -> bool:
    """Return whether all `labels` are real numbers, and not booleans."""
    return all(map(_is_number, labels))


def parse_number(label: Label, origin: Any = None) -> float:
    """Return `label` as a float, or NaN; with an `origin`, it must be a time."""
    if origin is not None:
        return parse_time(label, origin)
    if (isinstance(label, str) and "_" not in label) or _is_number(label):
        try:
            return float(label)
        except (ValueError, OverflowError):
            pass
    return math.nan


def parse_numbers(column: pd.Series, origin: Any = None) -> Floats:
    """Apply `parse_number` to each cell of `column`."""
    if origin is not None:
        return parse_times(column, origin)
    if _is_numeric_column(column):
        with suppress(OverflowError):  # an integer too large for float64 becomes NaN
            return column.to_numpy(np.float64, na_value=np.nan)
    indices, values = factorize(column)
    # The index of a missing value, -1, selects the appended NaN.
    return np.array([*(parse_number(normalize_label(x)) for x in values), np.nan])[
        indices
    ]


def read_continuous_column(name: Name, column: pd.Series) -> Floats:
    """Return a training column as floats; raise `ValueError` for other values."""
    numbers = parse_numbers(column, origin := find_origin(column))
    non_finite = column[~np.isfinite(numbers) & column.notna().to_numpy()]
    for value in non_finite.unique().tolist():
        if normalize_label(value) is not None:
            raise make_number_error(name, value, origin)
    return numbers


def make_number_error(name: Name, value: object, origin: Any = None) -> ValueError:
    """Return the error for an invalid `value` of a continuous variable."""
    if origin is not None:
        return ValueError(
            f"{name!r} holds dates or durations such as {origin!r}, but {value!r} is "
            "not one. Convert it with pandas.to_datetime or pandas.to_timedelta, and "
            "give it a time zone only if the training values had one."
        )
    remedy = "Write it as a plain number, or leave the cell blank"
    if options := _suggest_csv_options([normalize_label(value)]):
        remedy = f"Write it as a plain number, or pass {options} to pandas.read_csv"
    return ValueError(
        f"{name!r} is a measurement, but {value!r} is not a finite number. {remedy}."
    )


def check_all_numeric(name: Name, labels: Sequence[Label]) -> None:
    """Raise `ValueError` if an undeclared column of numbers was parsed as text.

    The cause is a localized number format, or a few placeholders such as "?".
    """
    max_placeholders = min(MAX_PLACEHOLDERS, len(labels) - MAX_DISCRETE_VALUES - 1)
    if options := _suggest_csv_options(labels, max(max_placeholders, 0)):
        examples = [label for label in labels if math.isnan(parse_number(label))]
        raise ValueError(
            f"Column {name!r} holds numbers as text: {format_items(examples, 3)}. "
            f"Pass {options} to pandas.read_csv, or declare the column categorical "
            "if each label is a state."
        )
    if max_placeholders <= 0:
        return
    placeholders = [x for x in labels if not math.isfinite(parse_number(x))]
    if 0 < len(placeholders) <= max_placeholders:
        raise ValueError(
            f"Column {name!r} holds numbers, but also {format_items(placeholders)}. "
            "Mark such cells as missing (na_values= in pandas.read_csv) to make it "
            "continuous, or declare it categorical if each label is a state."
        )


def _suggest_csv_options(labels: Sequence[Label], max_mismatches: int = 0) -> str:
    """Name the `NUMBER_FORMATS` that parse `labels`; "" if none is needed or fits.

    "45,000" is ambiguous between two formats, so both are named.
    """
    texts = [label for label in labels if isinstance(label, str)]
    options: list[str] = []
    for option, pattern in NUMBER_FORMATS.items():
        mismatches = (text for text in texts if not pattern.fullmatch(text))
        if list(islice(mismatches, max_mismatches, max_mismatches + 1)):
            continue
        is_redundant = any(earlier in option for earlier in options)
        if not is_redundant and any(
            pattern.fullmatch(text) and math.isnan(parse_number(text)) for text in texts
        ):
            options.append(option)
    return " or ".join(options)


def check_still_discrete(
    name: Name, old_states: Sequence[Label], new_states: Sequence[Label]
) -> None:
    """Raise `ValueError` if a new batch shows a discrete column to be continuous."""
    if len(old_states) <= MAX_DISCRETE_VALUES and has_many_numbers(new_states):
        raise ValueError(
            f"Column {name!r} now has {len(new_states):,} distinct numbers, but "
            "earlier batches had so few that they became states. Name it in "
            "measurements= from the first batch on, or declare it categorical."
        )


def make_intervals(bin_edges: Floats, origin: Any = None) -> list[pd.Interval]:
    """Return the bins that the inner `bin_edges` define, as interval labels."""
    if origin is not None:
        return make_time_intervals(bin_edges, origin)
    return [
        pd.Interval(*edges)
        for edges in pairwise([-np.inf, *bin_edges.tolist(), np.inf])
    ]


def are_intervals(states: Sequence[Label]) -> bool:
    """Return whether all `states` are `pandas.Interval` labels."""
    return all(isinstance(state, pd.Interval) for state in states)


def find_interval(label: Label, states: Sequence[pd.Interval]) -> int | None:
    """Return the index of the only interval that contains `label`, or None."""
    number = parse_number(label)

    def contains_label(state: pd.Interval) -> bool:
        if isinstance(state.left, Real):
            return math.isfinite(number) and number in state
        try:
            return not isinstance(label, pd.Interval) and label in state
        except TypeError:
            return False

    matches = [code for code, state in enumerate(states) if contains_label(state)]
    return matches[0] if len(matches) == 1 else None


def find_intervals(numbers: Floats, states: Sequence[pd.Interval]) -> Integers:
    """Return the index of the only interval containing each number, or `MISSING`."""
    codes, n_matches = np.zeros((2, len(numbers)), np.intp)
    for code, state in enumerate(states):
        if isinstance(state.left, Real):
            above = numbers >= state.left if state.closed_left else numbers > state.left
            below = (
                numbers <= state.right if state.closed_right else numbers < state.right
            )
            codes[above & below] = code
            n_matches += above & below
    return np.where(n_matches == 1, codes, MISSING)


def _is_numeric_column(column: pd.Series) -> bool:
    """Return whether all values are real numbers, even if the dtype is object."""
    numeric_types = "floating", "integer", "mixed-integer-float"
    return is_any_real_numeric_dtype(column) or infer_dtype(column) in numeric_types


def _is_number(label: Label) -> bool:
    return isinstance(label, Real | Decimal) and not isinstance(label, bool)
