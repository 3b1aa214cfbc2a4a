"""Conversion between labels and integer codes."""

import math
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd

from .._model.binning import BinnedVariable, assign_bins
from .._model.cache import LRUCache
from .._model.evidence import get_code_dtype
from .._model.messages import check_option, format_items, suggest_name
from .._model.serialization import check_loaded, stored
from .._model.types import MISSING, Codes, Floats, Integers, Label, Name
from .labels import (
    ColumnSummary,
    check_discrete,
    check_spellings,
    factorize,
    get_unique_labels,
    match_label,
    normalize_label,
    sort_labels,
)
from .numbers import (
    are_intervals,
    are_numbers,
    check_all_numeric,
    check_still_discrete,
    find_interval,
    find_intervals,
    make_intervals,
    make_number_error,
    parse_number,
    parse_numbers,
)
from .times import make_times, parse_time


@stored("Schema", "states", "ordered", "measurements", "numeric")
class Schema:
    """The variables of a model, and the states of each.

    Parameters
    ----------
    states : mapping
        Each variable's labels. A label's code is its position.
    ordered : collection
        The variables that were given as ordered categoricals.
    measurements : mapping, optional
        The bins of each continuous variable.
    numeric : collection
        The discrete variables whose states are numbers and were not declared.
    """

    def __init__(
        self,
        states: Mapping[Name, Iterable[Label]],
        ordered: Collection[Name] = (),
        measurements: Mapping[Name, BinnedVariable] | None = None,
        numeric: Collection[Name] = (),
    ) -> None:
        self.states = {name: list(labels) for name, labels in states.items()}
        self.measurements = dict(measurements or {})
        self.ordered = frozenset({*ordered, *self.measurements})
        self.numeric = frozenset(numeric)
        self.names = list(self.states)
        self.sizes = tuple(map(len, self.states.values()))
        self.dtype = get_code_dtype(self.sizes)
        self._variable_indices = {name: i for i, name in enumerate(self.names)}
        #: The bins of the continuous variables, by variable index.
        self.continuous = {
            self._variable_indices[n]: m for n, m in self.measurements.items()
        }
        #: The indices of the ordered variables with over two states.
        self.ordinal = frozenset(
            v
            for v, name in enumerate(self.names)
            if name in self.ordered and self.sizes[v] > 2
        )
        #: The variables whose states are intervals, declared or learned.
        self.binned = {
            name for name, labels in self.states.items() if are_intervals(labels)
        }
        self._codes = {
            name: {label: code for code, label in enumerate(labels)}
            for name, labels in self.states.items()
        }
        self._verified_dtypes: dict[Name, pd.CategoricalDtype] = {}
        self._state_index_cache = LRUCache(64)

    def __reduce__(self) -> tuple[Any, ...]:
        ordered = [name for name in self.names if name in self.ordered]
        numeric = [name for name in self.names if name in self.numeric]
        return Schema, (self.states, ordered, self.measurements, numeric)

    @classmethod
    def from_summaries(
        cls, summaries: Mapping[Name, ColumnSummary], known: Self | None = None
    ) -> Self:
        """Infer the states of the summarized columns, extending the schema `known`."""
        states = dict(known.states) if known else {}
        ordered = set(known.ordered) if known else set()
        numeric = set(known.numeric) if known else set()
        for name, summary in summaries.items():
            labels = get_unique_labels(summary.values)
            if not summary.declared:
                if not set(labels).issubset(states.get(name, ())):
                    check_all_numeric(name, labels)
                check_discrete(name, len(labels), summary.n_cells)
            states[name] = _merge_states(
                name, states.get(name, []), labels, summary.declared
            )
            if not _are_finite_numbers(states[name]):
                numeric.discard(name)
            elif not (known or summary.declared):
                numeric.add(name)
            if summary.ordered:
                ordered.add(name)
            if known and not summary.declared:
                check_still_discrete(name, known.states[name], states[name])
        return cls(states, ordered, known.measurements if known else None, numeric)

    def validate(self) -> None:
        """Raise `ValueError` if states are absent, duplicated or unlike the bins."""
        for name, states in self.states.items():
            check_loaded(
                0 < len(states) == len(self._codes[name]),
                f"The states of {name!r} must be distinct, and at least one; got "
                f"[{format_items(states)}].",
            )
        for name in self.numeric:
            check_loaded(
                _are_finite_numbers(self.states[name]),
                f"The states of {name!r} must be finite numbers; got "
                f"[{format_items(self.states[name])}].",
            )
        for name, variable in self.measurements.items():
            check_loaded(
                self.states[name]
                == make_intervals(variable.bin_edges, variable.origin),
                f"The states of {name!r} must be the bins with the edges "
                f"[{format_items(variable.bin_edges.tolist())}]; got "
                f"[{format_items(self.states[name])}].",
            )

    def select(self, names: Iterable[Name]) -> "Schema":
        """Return the schema of the variables `names`, in that order."""
        states = {name: self.states[name] for name in names}
        measurements = {n: m for n, m in self.measurements.items() if n in states}
        return Schema(
            states,
            self.ordered & states.keys(),
            measurements,
            self.numeric & states.keys(),
        )

    def get_index(self, name: Name) -> int:
        """Return the index of the variable `name`."""
        if name not in self._variable_indices:
            raise ValueError(
                f"Unknown variable {name!r}. {suggest_name(name, self.names)} "
                f"The variables are {format_items(self.names)}."
            )
        return self._variable_indices[name]

    def get_indices(self, names: Name | Iterable[Name] | None) -> list[int]:
        """Return the indices of one variable, of several, or of all for None."""
        if names is None:
            return list(range(len(self.names)))
        selected = self.as_list(names)
        if not selected or len(set(selected)) < len(selected):
            raise ValueError(f"Name at least one variable, each once; got {selected}.")
        return [self.get_index(name) for name in selected]

    def as_list(self, names: Any) -> list[Name]:
        """Return one name or a collection of names as a list."""
        if isinstance(names, Mapping):
            raise TypeError(
                f"Expected the names of targets, but got evidence: {names}."
            )
        is_name = isinstance(names, tuple) and names in self._variable_indices
        if is_name or isinstance(names, str) or not isinstance(names, Iterable):
            return [names]
        return list(names)

    def get_state_indices(self, earlier_schema: Self) -> list[Integers]:
        """Return this schema's code for each state of `earlier_schema`."""
        return [
            np.array([self._codes[name][label] for label in labels])
            for name, labels in earlier_schema.states.items()
        ]

    def make_empty_codes(self, n_rows: int) -> Codes:
        """Return rows in which nothing is observed."""
        return np.full((len(self.names), n_rows), MISSING, self.dtype)

    def encode(self, frame: pd.DataFrame, *, strict: bool = True) -> Codes:
        """Encode `frame`; unless `strict`, an unknown label is `MISSING`."""
        codes = self.make_empty_codes(len(frame))
        for name, column in frame.items():
            v = self.get_index(name)
            codes[v] = self.encode_column(name, column, strict)
        return codes

    def encode_column(self, name: Name, column: pd.Series, strict: bool) -> Integers:
        """Encode `column`; unless `strict`, an unknown label is `MISSING`."""
        if not isinstance(column.dtype, pd.CategoricalDtype):
            if name in self.binned:
                return self._encode_binned_column(name, column, strict)
            return self.recode(name, *factorize(column), strict)
        # Slices of a DataFrame share one dtype object, which is slow to compare.
        if column.dtype is not self._verified_dtypes.get(name):
            indices, values = factorize(column)
            if values != self.states[name]:
                return self.recode(name, indices, values, strict)
            self._verified_dtypes[name] = column.dtype
        return column.array.codes

    def recode(
        self, name: Name, indices: Integers, values: list[Label], strict: bool
    ) -> Integers:
        """Convert the `indices` and `values` from `factorize` to codes."""
        if values == self.states[name]:
            return indices
        codes = [self._find_code(name, value) for value in values]
        unknown_indices = [index for index, code in enumerate(codes) if code is None]
        if (
            strict
            and unknown_indices
            and (unknown_cells := indices[np.isin(indices, unknown_indices)]).size
        ):
            raise self._make_label_error(name, values[unknown_cells[0]])
        # The index of a missing value, -1, selects the appended entry.
        lookup = [MISSING if code is None else code for code in [*codes, None]]
        return np.array(lookup, self.dtype).take(indices)

    def encode_label(self, name: Name, value: Label, strict: bool = True) -> int:
        """Encode `value`; unless `strict`, an unknown label is `MISSING`."""
        code = self._find_code(name, value)
        if code is None and strict:
            raise self._make_label_error(name, value)
        return MISSING if code is None else code

    def encode_parameter(self, name: Name, value: Label, parameter: str) -> int:
        """Encode a parameter that must name one state."""
        self.get_index(name)
        is_hashable = isinstance(value, Hashable)
        code = self.encode_label(name, value, strict=False) if is_hashable else MISSING
        if code == MISSING:
            check_option(parameter, value, self.states[name])
        return code

    def decode(self, codes: Codes, index: pd.Index | None = None) -> pd.DataFrame:
        """Return `codes` as a DataFrame of categorical columns."""
        columns = {
            name: pd.Categorical.from_codes(column, dtype=dtype, validate=False)
            for name, column, dtype in zip(self.names, codes, self._dtypes, strict=True)
        }
        return pd.DataFrame(columns, index=index, copy=False)

    def get_origin(self, name: Name) -> Any:
        """Return the origin of a continuous variable of times, or else None."""
        return self.measurements[name].origin if name in self.measurements else None

    def decode_numbers(self, name: Name, numbers: Floats) -> Any:
        """Return a continuous variable's `numbers`, or the times that they denote."""
        origin = self.get_origin(name)
        return numbers if origin is None else make_times(numbers, origin)

    def make_state_index(self, variables: Sequence[int]) -> pd.MultiIndex:
        """Return a (variable, state) index over all states of `variables`."""
        index = self._state_index_cache.take(key := tuple(variables))
        index = self._make_state_index(variables) if index is None else index
        self._state_index_cache.put(key, index)
        return index.view()

    def make_product_index(self, variables: Sequence[int]) -> pd.Index:
        """Return an index of all joint states of `variables`, the last fastest."""
        if len(variables) == 1:
            (v,) = variables
            return self._dtypes[v].categories.rename(self.names[v])
        # Filled in place, since int64 codes would be far larger than the CPT.
        sizes = [self.sizes[v] for v in variables]
        codes = np.empty((len(sizes), math.prod(sizes)), self.dtype)
        for i, (variable_codes, size) in enumerate(zip(codes, sizes, strict=True)):
            variable_codes.reshape(math.prod(sizes[:i]), size, -1)[:] = np.arange(size)[
                :, None
            ]
        return self.make_joint_index(variables, codes)

    def make_joint_index(self, variables: Sequence[int], codes: Codes) -> pd.Index:
        """Return an index of the joint states `codes`, shaped (variables, states)."""
        if not variables:
            return pd.RangeIndex(codes.shape[1])
        names = [self.names[v] for v in variables]
        levels = [self._dtypes[v].categories for v in variables]
        index = pd.MultiIndex(levels, codes, names=names, verify_integrity=False)
        return index if len(variables) > 1 else index.get_level_values(0)

    @cached_property
    def _dtypes(self) -> list[pd.CategoricalDtype]:
        # A dtype is slow to construct, and many variables have the same labels.
        dtype_cache: dict[object, pd.CategoricalDtype] = {}
        dtypes = []
        for name, labels in self.states.items():
            key = name in self.ordered, *labels, *map(type, labels)
            if key not in dtype_cache:
                dtype_cache[key] = pd.CategoricalDtype(
                    _make_index(labels), name in self.ordered
                )
            dtypes.append(dtype_cache[key])
        return dtypes

    def _make_state_index(self, variables: Sequence[int]) -> pd.MultiIndex:
        names = [self.names[v] for v in variables]
        labels = [label for name in names for label in self.states[name]]
        # pandas treats True and 1 as equal. If both occur, the level keeps 1.
        unique = dict.fromkeys(sorted(labels, key=lambda x: isinstance(x, bool)))
        level = {label: code for code, label in enumerate(unique)}
        return pd.MultiIndex(
            levels=[_make_index(names), _make_index(list(level), other_labels=labels)],
            codes=[
                np.arange(len(names)).repeat([self.sizes[v] for v in variables]),
                [level[label] for label in labels],
            ],
            names=["variable", "state"],
            verify_integrity=False,
        )

    def _encode_binned_column(
        self, name: Name, column: pd.Series, strict: bool
    ) -> Integers:
        """Encode numbers by their bins, and all other cells as labels."""
        numbers, codes = (
            parse_numbers(column, self.get_origin(name)),
            np.full(len(column), MISSING, self.dtype),
        )
        is_finite, is_number = np.isfinite(numbers), ~np.isnan(numbers)
        if name in self.measurements:
            codes[is_finite] = assign_bins(
                numbers[is_finite], self.measurements[name].bin_edges
            )
        else:
            codes[is_finite] = find_intervals(numbers[is_finite], self.states[name])
        if (
            strict
            and (invalid_rows := np.flatnonzero(is_number & (codes == MISSING))).size
        ):
            raise self._make_label_error(name, column.iloc[invalid_rows[0]])
        if (is_label := ~is_number & pd.notna(column.array)).any():
            codes[is_label] = self.recode(name, *factorize(column[is_label]), strict)
        return codes

    def _find_code(self, name: Name, value: object) -> int | None:
        label = normalize_label(value)
        if label is None:
            return MISSING
        code = self._codes[name].get(label, self._codes[name].get(value))
        if code is None and (origin := self.get_origin(name)) is not None:
            edges, seconds = (
                self.measurements[name].bin_edges,
                parse_time(label, origin),
            )
            return None if math.isnan(seconds) else int(edges.searchsorted(seconds))
        if code is None and name in self.binned:
            code = find_interval(label, self.states[name])
        return match_label(label, self.states[name]) if code is None else code

    def _make_label_error(self, name: Name, value: object) -> ValueError:
        states = self.states[name]
        value = value.item() if isinstance(value, np.generic) else value
        if name in self.measurements:
            return make_number_error(name, value, self.get_origin(name))
        return ValueError(
            f"Unknown label {value!r} for {name!r}. {suggest_name(value, states)} Its "
            f"states are {format_items(states)}. To read such labels as unobserved, "
            "set handle_unknown='ignore'."
        )


def _are_finite_numbers(labels: list[Label]) -> bool:
    return are_numbers(labels) and all(math.isfinite(parse_number(x)) for x in labels)


def _make_index(labels: list[Label], other_labels: Iterable[Label] = ()) -> pd.Index:
    """Return an index in which each label keeps its type."""
    has_mixed_types = len(set(map(type, (*labels, *other_labels)))) > 1
    return pd.Index(
        labels, dtype=object if has_mixed_types else None, tupleize_cols=False
    )


def _merge_states(
    name: Name, known_states: list[Label], labels: list[Label], declared: bool
) -> list[Label]:
    """Return a variable's states after adding a column's `labels` to `known_states`."""
    known_set = set(known_states)
    new_states = [label for label in labels if label not in known_set]
    if not declared:
        new_states = sort_labels(
            x for x in new_states if match_label(x, known_states) is None
        )
        check_spellings(name, new_states)
    states = known_states + new_states
    if declared and new_states and len(states) == len(labels):
        states = labels
    elif known_states == sort_labels(known_states) and new_states == sort_labels(
        new_states
    ):
        states = sort_labels(states)
    if not states:
        raise ValueError(
            f"Column {name!r} has no value. Drop it, or declare its states with "
            "pandas.Categorical to have it learned as a latent variable."
        )
    return states
