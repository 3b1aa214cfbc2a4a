"""Normalization, matching and validation of categorical labels."""

import math
import unicodedata
from collections.abc import Hashable, Iterable, Sequence
from itertools import chain
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from .._model.messages import format_items
from .._model.types import MISSING, Floats, Integers, Label, Name

#: The maximum number of labels in an undeclared text column.
MAX_LABELS = 100
#: An undeclared column with more distinct values than this is continuous if they are
#: numbers, and is rejected if they are mostly unique text.
MAX_DISCRETE_VALUES = 20


class ColumnSummary(NamedTuple):
    """The statistics of a column, or of one partition, that determine its states."""

    values: list[Label]
    #: The number of non-missing cells, each counted as max(weight, 1); 0 if declared.
    n_cells: float
    #: Whether the column is categorical, so that `values` are its declared states.
    declared: bool
    ordered: bool

    @classmethod
    def from_column(
        cls, column: pd.Series, indices: Integers, values: list[Label], weights: Floats
    ) -> Self:
        """Summarize `column`, given the `indices` and `values` from `factorize`."""
        if isinstance(column.dtype, pd.CategoricalDtype):
            return cls(values, 0, True, column.dtype.ordered)
        n_cells = np.maximum(weights, 1).sum(where=indices != MISSING)
        return cls(values, n_cells, False, False)

    @classmethod
    def merge(cls, parts: Sequence[Self]) -> Self:
        """Combine the summaries of a column's partitions."""
        value_lists, n_cells, declared, ordered = zip(*parts, strict=True)
        # Partitions may differ in their categories. The longest list sets the order,
        # unless all are sorted, as they are when pandas inferred them.
        values = list(dict.fromkeys(chain(max(value_lists, key=len), *value_lists)))
        if all(labels == sort_labels(labels) for labels in value_lists):
            values = sort_labels(values)
        return cls(values, sum(n_cells), any(declared), any(ordered))


def normalize_label(value: object) -> Label | None:
    """Return `value` as a stripped Python label, or None if it is missing."""
    if isinstance(value, str):
        return unicodedata.normalize("NFC", value.strip()) or None
    if isinstance(value, np.number | np.bool_):
        value = value.item()
    return None if pd.isna(value) is True else value


def _normalize_text(label: Label) -> str:
    """Return the text of `label`, casefolded, in NFKC and without a final period."""
    text = unicodedata.normalize("NFKC", str(label)).casefold()
    return " ".join(text.split()).removesuffix(".")


def make_fuzzy_key(label: Label) -> Hashable:
    """Return a key that is equal for labels that differ only in case or type."""
    text = _normalize_text(label)
    try:
        number = float(text)
    except ValueError:
        return text
    if "_" in text or not math.isfinite(number) or abs(number) >= 2**53:
        return text
    # A conversion to float32 preserves seven significant digits.
    return number if number.is_integer() else f"{number:.7g}"


def match_label(label: Label, states: Iterable[Label]) -> int | None:
    """Return the index of the only state that matches `label` fuzzily, or None."""
    text, value = _normalize_text(label), make_fuzzy_key(label)

    def is_match(state: Label) -> bool:
        # Two strings are compared as text: "250.1" and "250.10" are different codes.
        if isinstance(label, str) and isinstance(state, str):
            return _normalize_text(state) == text
        return make_fuzzy_key(state) == value

    matches = [code for code, state in enumerate(states) if is_match(state)]
    return matches[0] if len(matches) == 1 else None


def factorize(column: pd.Series) -> tuple[Integers, list[Label]]:
    """Return each cell's index (-1 if missing) and the distinct values of `column`."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        return column.array.codes, column.dtype.categories.tolist()
    try:
        indices, values = column.array.factorize()
    except TypeError as error:
        raise TypeError(
            f"Column {column.name!r} holds a value that cannot be a label ({error}). "
            "Each cell must be one string, number or boolean."
        ) from error
    return indices, values.tolist()


def get_unique_labels(values: Iterable[object]) -> list[Label]:
    """Return the distinct normalized labels in `values`, in order of appearance."""
    labels = [
        label
        for label in dict.fromkeys(map(normalize_label, values))
        if label is not None
    ]
    # pandas converts an integer column with a missing value to floats.
    if all(isinstance(x, int | float) and x % 1 == 0 for x in labels):
        return [int(x) if isinstance(x, float) else x for x in labels]
    return labels


def sort_labels(labels: Iterable[Label]) -> list[Label]:
    """Sort labels, which may be of types that do not compare."""
    labels = list(labels)
    try:
        return sorted(labels)
    except TypeError:
        return sorted(labels, key=lambda label: (type(label).__name__, str(label)))


def check_discrete(name: Name, n_labels: int, n_cells: float) -> None:
    """Raise `ValueError` if an undeclared column has too many distinct labels."""
    mostly_unique = n_labels > max(MAX_DISCRETE_VALUES, n_cells / 2)
    if n_labels > MAX_LABELS or mostly_unique:
        raise ValueError(
            f"Column {name!r} has {n_labels:,} labels in {n_cells:,.0f} cells, so it "
            "looks like identifiers or notes. Drop it, use it as context, or declare "
            "it categorical if each label is a state. If it holds numbers as text, "
            "name it in measurements=; convert dates with pandas.to_datetime."
        )


def check_spellings(name: Name, labels: Sequence[Label]) -> None:
    """Raise `ValueError` if two undeclared labels have the same fuzzy key."""
    spellings: dict[Hashable, Label] = {}
    for label in labels:
        if (
            first_spelling := spellings.setdefault(make_fuzzy_key(label), label)
        ) is not label:
            raise ValueError(
                f"Column {name!r} has the labels "
                f"{format_items([first_spelling, label])}. Use one spelling if they "
                "are the same state, or declare the column categorical if they are "
                "distinct."
            )
