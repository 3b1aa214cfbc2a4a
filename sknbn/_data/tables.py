"""Validation and encoding of tabular input and sample weights."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import networkx as nx
import numpy as np
import pandas as pd
from sklearn.utils import check_array

from .._learning.discretization import choose_bin_counts, fit_bins
from .._model.binning import compute_quantile_edges
from .._model.evidence import get_code_dtype
from .._model.messages import format_items
from .._model.records import Records
from .._model.types import MISSING, Codes, Floats, Name
from .labels import ColumnSummary, factorize
from .numbers import (
    is_continuous,
    make_intervals,
    parse_numbers,
    read_continuous_column,
    read_continuous_names,
)
from .schema import Schema
from .times import find_origin, make_time_variable

# With a missing value these would become float64, which merges integers over 2**53.
NULLABLE_INTEGER_DTYPES = {"int64": pd.Int64Dtype(), "uint64": pd.UInt64Dtype()}

# The minimum number of bins that `coarsen_bins` leaves.
MIN_COARSE_BINS = 3

# The CSV field separators that `check_separator` detects.
SEPARATORS = ";\t|,"


@dataclass(frozen=True)
class EncodedTable(Records):
    """Encoded training rows, with the schema that decodes them."""

    schema: Schema

    @classmethod
    def read(
        cls,
        X: Any,
        sample_weight: Any = None,
        known: Schema | None = None,
        owner: str = "",
        measurements: Any = None,
        dags: Collection[nx.DiGraph] = (),
    ) -> Self:
        """Encode training data; `known` is the schema of earlier batches.

        Continuous variables get few enough bins to keep the CPTs of `dags` small.
        """
        if isinstance(X, cls):
            return X
        frame = as_frame(X, known.names if known else None, owner)
        check_not_empty(*frame.shape)
        weights = as_weights(sample_weight, len(frame))
        frame, weights = drop_zero_weight_rows(frame, weights)
        if known:
            known.get_indices(frame.columns.tolist())
            continuous_names = [name for name in frame if name in known.measurements]
        else:
            requested_names = read_continuous_names(
                measurements, frame.columns.tolist()
            )
            continuous_names = [
                n for n in frame if is_continuous(frame[n], n in requested_names)
            ]
        table = cls._encode_frame(
            frame, weights, continuous_names, known, dags
        ).drop_empty_rows()
        if not known:
            check_any_observed(len(table.weights))
        return table

    @classmethod
    def _encode_frame(
        cls,
        frame: pd.DataFrame,
        weights: Floats,
        continuous_names: Collection[Name],
        known: Schema | None,
        dags: Collection[nx.DiGraph],
    ) -> Self:
        """Encode the discrete columns, then fit the bins of the continuous ones."""
        summaries, factorized = {}, {}
        for name, column in frame.items():
            if name not in continuous_names:
                indices, values = factorize(column)
                summaries[name] = ColumnSummary.from_column(
                    column, indices, values, weights
                )
                factorized[name] = indices.astype(get_code_dtype([len(values)])), values
        schema = Schema.from_summaries(summaries, known)
        codes = schema.make_empty_codes(len(frame))
        for name, (indices, values) in factorized.items():
            codes[schema.get_index(name)] = schema.recode(name, indices, values, True)
        table = cls.from_codes(schema, codes, weights)
        if not continuous_names:
            return table

        if not known:
            columns = {
                name: read_continuous_column(name, frame[name])
                for name in continuous_names
            }
            schema = add_binned_variables(schema, table, columns, dags, frame)
            codes = schema.make_empty_codes(len(frame))
            codes[[schema.get_index(name) for name in summaries]] = table.codes
        for name in continuous_names:
            codes[schema.get_index(name)] = schema.encode_column(
                name, frame[name], True
            )
        numbers = {
            schema.get_index(name): parse_numbers(frame[name], schema.get_origin(name))
            for name in continuous_names
        }
        return cls(schema.sizes, codes, weights, schema, numbers=numbers)

    @classmethod
    def from_codes(cls, schema: Schema, codes: Codes, weights: Floats) -> Self:
        """Construct a table from encoded rows."""
        return cls(schema.sizes, codes, weights, schema)

    def coarsen_bins(self) -> "EncodedTable":
        """Merge adjacent bins, for structure scores and tests that ignore their order.

        Those methods penalize every CPT entry, so they find few edges with many bins.
        """
        if not self.schema.continuous:
            return self
        states, codes = dict(self.schema.states), self.codes.copy()
        n_bins = max(round(self.weights.sum() ** (1 / 5)), MIN_COARSE_BINS)
        for v, variable in self.schema.continuous.items():
            bin_indices = np.arange(len(variable.frequencies), dtype=float)
            last_bins = compute_quantile_edges(
                bin_indices, variable.frequencies, n_bins
            ).astype(int)
            states[self.schema.names[v]] = make_intervals(variable.bin_edges[last_bins])
            is_observed = codes[v] != MISSING
            codes[v, is_observed] = last_bins.searchsorted(codes[v, is_observed])
        return EncodedTable.from_codes(
            Schema(states, self.schema.ordered), codes, self.weights
        )

    def to_frame(self) -> pd.DataFrame:
        """Return the rows as categorical columns; bins become interval labels."""
        return self.schema.decode(self.codes)


def add_binned_variables(
    schema: Schema,
    discrete_records: Records,
    numbers: Mapping[Name, Floats],
    dags: Collection[nx.DiGraph],
    frame: pd.DataFrame,
) -> Schema:
    """Fit bins to the continuous columns `numbers`, and add them to `schema`.

    `frame` gives the order of the variables, and their dtypes.
    """
    weights = discrete_records.weights
    row_counts = [weights[~np.isnan(column)].sum() for column in numbers.values()]
    for name, row_count in zip(numbers, row_counts, strict=True):
        if not row_count:
            raise ValueError(f"Column {name!r} has no value. Drop it.")
    indices, families = {name: index for index, name in enumerate(numbers)}, []
    for family in ({child, *dag.pred[child]} for dag in dags for child in dag):
        continuous = [indices[name] for name in family if name in indices]
        sizes = [len(schema.states[name]) for name in family if name in schema.states]
        families.append((continuous, math.prod(sizes)))
    bin_counts = choose_bin_counts(row_counts, families)
    variables = fit_bins(list(numbers.values()), bin_counts, discrete_records)
    binned = dict(zip(numbers, variables, strict=True))
    for name, seconds in numbers.items():
        if (origin := find_origin(frame[name])) is not None:
            edges = binned[name].bin_edges
            binned[name] = make_time_variable(seconds, weights, edges, origin)
    states = {name: make_intervals(x.bin_edges, x.origin) for name, x in binned.items()}
    schema = Schema(schema.states | states, schema.ordered, binned, schema.numeric)
    return schema.select(frame)


def is_table(X: object) -> bool:
    """Return whether X is a DataFrame of pandas, polars or a similar library."""
    return isinstance(X, pd.DataFrame) or hasattr(X, "to_pandas")


def is_dask(X: object) -> bool:
    """Return whether X is a Dask collection, without importing Dask."""
    return type(X).__module__.startswith("dask.")


def as_frame(
    X: Any, names: Sequence[Name] | None = None, owner: str = "the model"
) -> pd.DataFrame:
    """Return X as a DataFrame; the columns of an array are named by `names`."""
    check_not_dask(X)
    if X is None or type(X) is dict:
        raise TypeError(f"Expected a table; got {type(X).__name__}. Pass a DataFrame.")
    if is_table(X) and not isinstance(X, pd.DataFrame):
        X = _convert_to_pandas(X)
    elif isinstance(X, list) and X and isinstance(X[0], Mapping):
        X = pd.DataFrame(X)
    if not isinstance(X, pd.DataFrame):
        # Without dtype=object, NumPy would convert a list's NaN to the string "nan".
        dtype = object if isinstance(X, list | tuple) else None
        X = [*map(fill_masked, X)] if dtype else fill_masked(X)
        array = check_array(X, dtype=dtype, ensure_all_finite=False, input_name="X")
        if names is not None and array.shape[1] != len(names):
            raise ValueError(
                f"X has {array.shape[1]} features, but {owner} is expecting "
                f"{len(names)} features as input. Pass a DataFrame to name only some."
            )
        frame = pd.DataFrame(array, columns=names, copy=False)
        return frame.infer_objects() if dtype else frame
    if not X.columns.is_unique:
        duplicates = X.columns[X.columns.duplicated()].unique().tolist()
        raise ValueError(
            f"Duplicate column names: {format_items(duplicates)}. Rename them."
        )
    if len(X.columns) == 1 and (names is None or X.columns[0] not in names):
        check_separator(X.iloc[:, 0])
    return X


def fill_masked(array: Any) -> Any:
    """Replace the masked entries of a masked array with missing values."""
    if not isinstance(array, np.ma.MaskedArray):
        return array
    if array.dtype.kind == "f":
        return array.filled(np.nan)
    if not np.ma.is_masked(array):
        return array.data
    return np.where(array.mask, np.array(None), array.data.astype(object))


def check_separator(column: pd.Series) -> None:
    """Raise `ValueError` if the only column of X holds the unsplit lines of a CSV."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        return
    # If a line has more commas than the header, pandas moves its start to the index.
    rows = column.head(100).dropna().items()
    lines = [f"{value}{index}" for index, value in rows]
    lines = [line.replace("\\t", "\t") for line in lines]  # tuples print as reprs
    for separator in SEPARATORS:
        counts = [line.count(separator) for line in lines]
        if isinstance(column.name, str):
            is_unsplit = separator in column.name and any(counts)
        else:  # read with header=None
            is_unsplit = separator != "," and len(set(counts)) == 1 and counts[0] > 0
        if is_unsplit:
            raise ValueError(
                f"X has the single column {column.name!r}, whose values contain "
                f"{separator!r}. If it is a CSV file, pass sep={separator!r} to "
                "pandas.read_csv, with decimal=',' if its numbers have decimal commas. "
                "If each value is one label, declare the column categorical."
            )


def _convert_to_pandas(table: Any) -> Any:
    """Convert a polars or Arrow table; polars does not need pyarrow for this."""
    try:
        return table.to_pandas(
            types_mapper=lambda dtype: NULLABLE_INTEGER_DTYPES.get(str(dtype))
        )
    except ImportError:
        if not hasattr(table, "get_columns"):
            raise
    columns = table.get_columns()
    return pd.DataFrame({x.name: _convert_polars_column(x) for x in columns})


def _convert_polars_column(column: Any) -> Any:
    dtype_name = type(column.dtype).__name__
    if column.dtype.is_float() or dtype_name == "Date":
        return column.to_numpy()
    if dtype_name == "Enum":
        categories = column.dtype.categories.to_list()
        return pd.Categorical(column.to_list(), categories, ordered=True)
    if dtype_name == "Categorical":
        categories = column.drop_nulls().unique(maintain_order=True).to_list()
        return pd.Categorical(column.to_list(), categories)
    dtype = NULLABLE_INTEGER_DTYPES.get(dtype_name.lower())
    return pd.Series(column.to_list(), dtype=dtype)


def as_weights(sample_weight: Any, n_rows: int) -> Floats:
    """Return validated row weights, rescaled by `compute_weight_scale`."""
    weights = read_weights(sample_weight, n_rows)
    if sample_weight is None:
        return weights
    return weights * compute_weight_scale(weights.sum(), int(np.count_nonzero(weights)))


def read_weights(sample_weight: Any, n_rows: int) -> Floats:
    """Return one finite, non-negative weight for each row."""
    check_not_dask(sample_weight, "sample_weight")
    if sample_weight is None:
        return np.ones(n_rows)
    weights = np.asarray(sample_weight, dtype=np.float64)
    if weights.shape != (n_rows,):
        raise ValueError(
            f"sample_weight must have one entry for each of the {n_rows} rows; "
            f"got shape {weights.shape}."
        )
    if (invalid_rows := np.flatnonzero(~np.isfinite(weights) | (weights < 0))).size:
        raise ValueError(
            "sample_weight must be finite and not negative; the row at position "
            f"{invalid_rows[0]} has {weights[invalid_rows[0]]}."
        )
    return weights


def drop_zero_weight_rows(
    frame: pd.DataFrame, weights: Floats
) -> tuple[pd.DataFrame, Floats]:
    """Drop the rows of zero weight, so that their labels do not become states."""
    if weights.all():
        return frame, weights
    return frame[weights > 0], weights[weights > 0]


def check_not_dask(X: object, name: str = "The input") -> None:
    """Raise `TypeError` for a Dask collection, which NumPy would silently compute."""
    if is_dask(X):
        raise TypeError(
            f"{name} is a Dask {type(X).__name__}, but this call works in memory. Call "
            ".compute() on it, or on a sample of it. A Dask DataFrame can go to "
            "BayesianNetworkEstimator.fit, and to a network's predict_proba."
        )


def check_not_empty(n_rows: int, n_columns: int) -> None:
    """Raise `ValueError` if the training data has no rows or no columns."""
    if not (n_rows and n_columns):
        raise ValueError(
            f"X has {n_rows} rows and {n_columns} columns; at least one of each is "
            "required."
        )


def compute_weight_scale(total: float, n_weighted: int) -> float:
    """Return the row count of a unit of weight, for `n_weighted` rows of sum `total`.

    Weights that sum to about 1 or less are normalized weights, as from surveys,
    boosting or a fold of either. They are rescaled to sum to `n_weighted`.
    """
    if not total:
        raise ValueError("sample_weight is zero in every row; give some row a weight.")
    return n_weighted / total if n_weighted > 1 and round(total, 1) <= 1 else 1.0


def check_any_observed(n_observed_rows: int) -> None:
    """Raise `ValueError` if every cell of the training data is missing."""
    if not n_observed_rows:
        raise ValueError("X has no value in any cell, so there is nothing to learn.")
