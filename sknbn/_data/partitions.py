"""Fitting and prediction on Dask DataFrames. Imported lazily, as Dask is optional."""

import copy
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress
from typing import Any, Self

import dask.dataframe as dd
import networkx as nx
import numpy as np
import pandas as pd
from dask.base import compute, persist
from dask.dataframe.dispatch import make_meta
from dask.delayed import Delayed, delayed
from dask.sizeof import sizeof

from .._model.records import Records, StatisticFunction
from .._model.types import Codes, Floats, Name
from .labels import (
    MAX_LABELS,
    ColumnSummary,
    check_discrete,
    factorize,
    get_unique_labels,
)
from .numbers import (
    check_all_numeric,
    has_many_numbers,
    is_continuous,
    read_continuous_column,
    read_continuous_names,
)
from .schema import Schema
from .tables import (
    add_binned_variables,
    as_frame,
    check_any_observed,
    check_not_dask,
    check_not_empty,
    compute_weight_scale,
    drop_zero_weight_rows,
    read_weights,
)

# The number of partial sums that one task adds, which bounds a worker's memory.
REDUCTION_FAN_IN = 8
# Bin edges are fitted to a sample of about `SAMPLE_ROWS` rows, which has about
# `MIN_SAMPLED_VALUES` or more values of each continuous variable from each partition.
SAMPLE_ROWS, MIN_SAMPLED_VALUES = 2**17, 32


def predict_proba_lazily(model: Any, evidence: Any, targets: Any) -> dd.DataFrame:
    """Return a lazy `predict_proba` of each partition of `evidence`."""
    # This raises for an unknown column or target before any task is scheduled.
    meta = model.predict_proba(_get_meta(evidence), targets=targets)
    # Copy the model, which may be refitted before the result is computed.
    predict = partial(copy.copy(model).predict_proba, targets=meta.columns.unique(0))
    return evidence.map_partitions(_predict_partition, delayed(predict), meta=meta)


@dataclass(frozen=True)
class Partitions:
    """Training rows that stay on the workers, as one `Records` for each partition."""

    schema: Schema
    parts: Sequence[Delayed]

    @property
    def sizes(self) -> tuple[int, ...]:
        """Each variable's number of states."""
        return self.schema.sizes

    @classmethod
    def read(
        cls, X: Any, sample_weight: Any, measurements: Any, dag: nx.DiGraph
    ) -> Self:
        """Infer the states in one pass, and fit bin edges to a sample in a second.

        The rows are encoded lazily.
        """
        names = _get_meta(X).columns.tolist()
        pairs = _pair_with_weights(X, sample_weight)
        requested_names = read_continuous_names(measurements, names)
        summarize = delayed(partial(_summarize_partition, requested_names))
        (results,) = compute([summarize(i, *pair) for i, pair in enumerate(pairs)])
        n_rows, n_weighted, weights, parts = zip(*results, strict=True)
        check_not_empty(sum(n_rows), len(names))
        scale = compute_weight_scale(sum(weights), sum(n_weighted))
        summaries = {
            name: ColumnSummary.merge([part[name] for part in parts])
            for name in names
            if all(name in part for part in parts)
        }
        summaries = {
            name: summary
            for name, summary in summaries.items()
            if summary.declared or not has_many_numbers(summary.values)
        }
        schema = Schema.from_summaries(summaries)
        if continuous_names := [name for name in names if name not in summaries]:
            fraction = SAMPLE_ROWS / sum(n_weighted)
            sample = delayed(
                partial(_sample_partition, schema, continuous_names, fraction)
            )
            (samples,) = compute([sample(i, *pair) for i, pair in enumerate(pairs)])
            codes, sample_weights, numbers = map(np.hstack, zip(*samples, strict=True))
            columns = dict(zip(continuous_names, numbers, strict=True))
            records = Records(schema.sizes, codes, scale * sample_weights)
            schema = add_binned_variables(schema, records, columns, [dag], _get_meta(X))
        return cls(
            schema, [delayed(_encode_partition)(schema, scale, *pair) for pair in pairs]
        )

    def sum_statistics(self, compute_statistics: StatisticFunction) -> list[Floats]:
        """Compute each partition's statistics on its worker, and return the sums."""
        return _sum_as_tree([*map(delayed(compute_statistics), self.parts)]).compute()

    def split_complete_rows(
        self, compute_statistics: StatisticFunction
    ) -> tuple[list[Floats], Self | None]:
        """Sum the statistics of the complete rows, and persist the incomplete rows."""
        splits = [
            delayed(_split_partition, nout=3)(part, compute_statistics)
            for part in self.parts
        ]
        sums, sizes, incomplete_parts = zip(*splits, strict=True)
        total, sizes, incomplete_parts = persist(
            _sum_as_tree(sums), sizes, incomplete_parts
        )
        total, sizes = compute(total, sizes)
        n_rows, n_incomplete = np.transpose(sizes)
        check_any_observed(n_rows.sum())
        nonempty_parts = list(compress(incomplete_parts, n_incomplete))
        if not nonempty_parts:
            return total, None
        return total, replace(self, parts=_pad_partitions(nonempty_parts))

    def resample(self, fraction: float) -> Codes:
        """Resample `fraction` of each partition's rows, and gather their codes."""
        return np.hstack(compute(*(part.resample(fraction) for part in self.parts)))


def _get_byte_size(records: Records) -> int:
    """Return the size that Dask uses to plan transfers and spilling."""
    return records.codes.nbytes + records.weights.nbytes


sizeof.register(Records, _get_byte_size)


def _get_meta(X: Any) -> pd.DataFrame:
    """Return an empty DataFrame with the columns of a Dask DataFrame."""
    if not isinstance(X, dd.DataFrame):
        check_not_dask(X)
    return as_frame(make_meta(X))


def _predict_partition(
    evidence: pd.DataFrame, predict: Callable[..., Any]
) -> pd.DataFrame:
    return predict(evidence)


def _pair_with_weights(
    X: dd.DataFrame, weights: Any
) -> list[tuple[Delayed, Delayed | None]]:
    """Return each partition with its weights."""
    if weights is None:
        return [(part, None) for part in X.to_delayed()]
    if not isinstance(weights, dd.Series) or weights.npartitions != X.npartitions:
        raise ValueError(
            "With a Dask DataFrame, sample_weight must be a Dask Series with the same "
            f"{X.npartitions} partitions. Keep the weights in a column of the table, "
            "and pass X.drop(columns='weight') with sample_weight=X['weight']."
        )
    # The optimizer merges partitions when few columns are read, breaking the pairs.
    parts = (table.to_delayed(optimize_graph=False) for table in (X, weights))
    return list(zip(*parts, strict=True))


def _summarize_partition(
    requested_names: Collection[Name],
    partition_index: int,
    frame: pd.DataFrame,
    sample_weight: pd.Series | None,
) -> tuple[int, int, float, dict[Name, ColumnSummary]]:
    """Return the row count, nonzero weight count, weight sum and column summaries.

    Columns that are already continuous in this partition have no summary.
    """
    with _add_partition_to_errors(partition_index):
        rows, weights = _read_weighted_rows(frame, sample_weight)
        summaries = {}
        for name, column in as_frame(rows).items():
            if is_continuous(column, name in requested_names):
                continue
            summary = summaries[name] = ColumnSummary.from_column(
                column, *factorize(column), weights
            )
            # Raise on the worker, so that identifiers are never sent to the client.
            labels = [] if summary.declared else get_unique_labels(summary.values)
            if len(labels) > MAX_LABELS:
                check_all_numeric(name, labels)
                check_discrete(name, len(labels), summary.n_cells)
    return len(frame), len(rows), weights.sum(), summaries


def _sample_partition(
    schema: Schema,
    continuous_names: Sequence[Name],
    fraction: float,
    partition_index: int,
    frame: pd.DataFrame,
    sample_weight: pd.Series | None,
) -> tuple[Codes, Floats, Floats]:
    """Return the codes, weights and numbers of about `fraction` of the rows."""
    with _add_partition_to_errors(partition_index):
        rows, weights = _read_weighted_rows(frame, sample_weight)
        numbers = np.array(
            [read_continuous_column(name, rows[name]) for name in continuous_names]
        )
    # Oversample the rows of rarely observed variables, and reweight them below.
    is_observed = ~np.isnan(numbers)
    probabilities = np.where(
        is_observed, MIN_SAMPLED_VALUES / (is_observed.sum(1, keepdims=True) + 1), 0
    )
    probabilities = probabilities.max(0).clip(min(fraction, 1), 1)
    rng = np.random.default_rng(partition_index)
    is_sampled = rng.random(len(rows)) < probabilities
    codes = schema.encode(rows.loc[is_sampled, schema.names])
    return codes, (weights / probabilities)[is_sampled], numbers[:, is_sampled]


@contextmanager
def _add_partition_to_errors(partition_index: int) -> Iterator[None]:
    """Prefix the message of a `ValueError` with the partition index."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"In partition {partition_index}: {error}") from None


def _read_weighted_rows(
    frame: pd.DataFrame, sample_weight: Any
) -> tuple[pd.DataFrame, Floats]:
    return drop_zero_weight_rows(frame, read_weights(sample_weight, len(frame)))


def _encode_partition(
    schema: Schema, scale: float, frame: pd.DataFrame, sample_weight: Any
) -> Records:
    frame, weights = _read_weighted_rows(frame, sample_weight)
    return Records(
        schema.sizes, schema.encode(frame), scale * weights
    ).drop_empty_rows()


def _split_partition(
    records: Records, compute_statistics: StatisticFunction
) -> tuple[list[Floats], tuple[int, int], Records | None]:
    sums, incomplete = records.split_complete_rows(compute_statistics)
    return (
        sums,
        (len(records.weights), len(incomplete.weights) if incomplete else 0),
        incomplete,
    )


def _sum_as_tree(sums: Sequence[Delayed]) -> Delayed:
    while len(sums) > 1:
        starts = range(0, len(sums), REDUCTION_FAN_IN)
        sums = [
            delayed(_add_statistics)(*sums[i : i + REDUCTION_FAN_IN]) for i in starts
        ]
    return sums[0]


def _add_statistics(*sums: list[Floats]) -> list[Floats]:
    return [sum(others, first) for first, *others in zip(*sums, strict=True)]


def _pad_partitions(parts: Sequence[Delayed]) -> list[Delayed]:
    """Append zero-weight rows so that all partitions observe the same variables.

    An E-step skips the CPTs that its evidence cannot affect. Unless all partitions skip
    the same ones, the expected counts depend on the partitioning.
    """
    codes = [delayed(_select_covering_rows)(part.codes) for part in parts]
    covering_rows = delayed(_select_covering_rows)(delayed(np.hstack)(codes))
    return list(
        persist(
            *(delayed(_append_zero_weight_rows)(part, covering_rows) for part in parts)
        )
    )


def _select_covering_rows(codes: Codes) -> Codes:
    """Return a subset of rows that observes every variable that `codes` observes."""
    return codes.take(np.unique(codes.argmax(1)), axis=1)


def _append_zero_weight_rows(records: Records, codes: Codes) -> Records:
    weights = np.pad(records.weights, (0, codes.shape[1]))
    return replace(records, codes=np.hstack([records.codes, codes]), weights=weights)
