"""Parsing of all evidence: labels, sets, likelihoods and context columns."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import is_hashable

from .._model.evidence import Evidence, take_rows
from .._model.messages import check_option, format_items
from .._model.types import MISSING, Floats, Integers, Name
from .context import Context
from .labels import factorize, get_unique_labels, normalize_label
from .likelihoods import (
    add_likelihood,
    add_ranges,
    align_rows,
    find_range_cells,
    find_soft_evidence_cells,
    is_range,
    is_soft_evidence,
    read_likelihood_cells,
    read_likelihood_columns,
    read_likelihood_table,
    split_by_variable,
)
from .numbers import parse_number, parse_numbers
from .schema import Schema
from .tables import as_frame

# With fewer cells than this, all labels of a column may be unknown by chance.
MIN_CODING_CHECK_CELLS = 20


@dataclass(frozen=True, eq=False)
class ParsedEvidence:
    """Encoded evidence, with the scores of each context column kept separate."""

    #: The hard and soft evidence on the variables.
    observed: Evidence
    #: The result of `Context.scores`, by context column.
    scores: Mapping[Name, Floats]
    context: Context

    @property
    def evidence(self) -> Evidence:
        """The observed evidence combined with the context likelihoods."""
        if not self.scores:
            return self.observed
        return self.observed.with_likelihoods(
            self.context.compute_likelihoods(self.scores)
        )

    @property
    def context_only(self) -> Evidence | None:
        """The context likelihoods only, or None without context columns."""
        if not self.scores:
            return None
        unobserved = Evidence(
            np.full_like(self.observed.codes, MISSING), index=self.observed.index
        )
        return replace(self, observed=unobserved).evidence

    def take(self, rows: Integers) -> "ParsedEvidence":
        """Return a copy of the rows at the indices `rows`."""
        scores = {
            name: take_rows(column_scores, rows)
            for name, column_scores in self.scores.items()
        }
        return ParsedEvidence(self.observed.take(rows), scores, self.context)


@dataclass(frozen=True)
class EvidenceReader:
    """Reads evidence for one model. Unless `strict`, unknown labels are unobserved."""

    schema: Schema
    #: The variables and the context columns, in the order of an array's columns.
    columns: Sequence[Name]
    context: Context = field(default_factory=Context)
    strict: bool = True
    #: The estimator's name in error messages.
    owner: str = "the model"

    def read(self, evidence: Any, likelihoods: Any = None) -> ParsedEvidence:
        """Read a table, or one row as a dict, a Series or None."""
        parsed = self._read_row(evidence) or self._read_table(self.read_frame(evidence))
        if likelihoods is None:
            return parsed
        table, n_rows = read_likelihood_table(likelihoods), len(parsed.observed)
        if is_row(evidence):
            parsed = parsed.take(np.zeros(len(table), np.intp))
        elif isinstance(evidence, pd.DataFrame):
            table = align_rows(table, evidence.index)
        elif len(table) != n_rows:
            raise ValueError(
                f"The evidence has {n_rows} rows, but likelihoods has {len(table)}."
            )
        observed = replace(parsed.observed, index=table.index)
        for name, block in split_by_variable(table).items():
            (v,) = self.get_target_indices([name])
            weights = read_likelihood_columns(self.schema, name, block, self.strict)
            observed = add_likelihood(observed, v, name, weights)
        return replace(parsed, observed=observed)

    def read_frame(self, evidence: Any) -> pd.DataFrame:
        """Return `evidence` as a DataFrame, without encoding its cells."""
        if not is_row(evidence):
            return as_frame(evidence, self.columns, self.owner)
        row = _convert_row(evidence)
        for name, cell in row.items():
            if isinstance(cell, pd.Series | pd.Index | pd.Categorical):
                raise TypeError(
                    f"A dict is one row, but {name!r} has a whole column. Pass a "
                    "DataFrame for several rows, or a dict in the cell for likelihoods."
                )
        return pd.DataFrame([row], _make_row_index(evidence))

    def get_target_indices(self, names: Any) -> list[int]:
        """Return the indices of one variable, of several, or of all for None."""
        names = None if names is None else self.schema.as_list(names)
        self.check_not_context(names or ())
        return self.schema.get_indices(names)

    def check_not_context(self, names: Iterable[Name]) -> None:
        """Raise `ValueError` if any of `names` is a context column."""
        for name in names:
            if any(name == column.name for column in self.context.columns):
                raise ValueError(
                    f"{name!r} is context, which is evidence only. To query it, "
                    "make it a variable."
                )

    def check_label_coding(self, frame: pd.DataFrame) -> None:
        """Raise `ValueError` if a column has several labels and none is a state.

        Lenient callers use this to tell a recoded column from a rare label.
        """
        schema = self.schema
        # A non-numeric value of a continuous variable is always an error.
        is_continuous = [name in schema.measurements for name in frame]
        if any(is_continuous):
            EvidenceReader(schema, self.columns).read(frame.loc[:, is_continuous])
        for name, column in frame.head(1000).items():
            if name not in schema.states or find_soft_evidence_cells(column).size:
                continue
            # A number outside all bins counts as a rare label at any batch size.
            if name in schema.binned and not np.isnan(parse_numbers(column)).all():
                continue
            if name in schema.numeric and _is_interpolable(schema, column):
                continue
            if (schema.encode_column(name, column, strict=False) == MISSING).all():
                labels = get_unique_labels(factorize(column.astype(object))[1])
                if len(labels) > 1 and column.count() >= MIN_CODING_CHECK_CELLS:
                    raise ValueError(
                        f"Column {name!r} has the labels {format_items(labels)}, and "
                        f"none of its states {format_items(schema.states[name])}. "
                        "Recode it as in training, or declare all its labels as "
                        "categories there."
                    )

    def _read_row(self, evidence: Any) -> ParsedEvidence | None:
        """Read one row without building a DataFrame; return None if that is needed."""
        if not is_row(evidence):
            return None
        schema, row = self.schema, _convert_row(evidence)
        if not row.keys() <= schema.states.keys():
            return None
        codes, numbers, likelihoods = [MISSING] * len(schema.names), {}, {}
        for name, cell in row.items():
            v = schema.get_index(name)
            if is_soft_evidence(cell, schema.states[name]):
                likelihoods[v] = read_likelihood_cells(
                    schema, name, [cell], self.strict
                )
            elif not is_hashable(cell) or is_range(schema, name, cell):
                return None
            else:
                codes[v] = schema.encode_label(name, cell, self.strict)
                if v in schema.continuous and codes[v] != MISSING:
                    origin = schema.get_origin(name)
                    numbers[v] = np.array([parse_number(normalize_label(cell), origin)])
        index = _make_row_index(evidence) if isinstance(evidence, pd.Series) else None
        column = np.array(codes, schema.dtype)[:, None]
        observed = Evidence(column, index=index, numbers=numbers)
        for v, weights in likelihoods.items():
            observed = add_likelihood(observed, v, schema.names[v], weights)
        return ParsedEvidence(observed, {}, self.context)

    def _read_table(self, frame: pd.DataFrame) -> ParsedEvidence:
        scores = {}
        if self.context.columns:
            for name in frame:
                check_option("Each column of the evidence", name, self.columns)
            scores = self.context.compute_logits(frame)
            frame = frame.drop(columns=list(scores))
        return ParsedEvidence(self._encode_variables(frame), scores, self.context)

    def _encode_variables(self, frame: pd.DataFrame) -> Evidence:
        schema, numbers = self.schema, {}
        observed = Evidence(schema.make_empty_codes(len(frame)), index=frame.index)
        for name, column in frame.items():
            v = schema.get_index(name)
            if (rows := find_soft_evidence_cells(column, schema.states[name])).size:
                cells = column.to_numpy(object, True)
                weights = np.ones((schema.sizes[v], len(frame)))
                weights[:, rows] = read_likelihood_cells(
                    schema, name, cells[rows], self.strict
                )
                cells[rows] = None
                column = pd.Series(cells, dtype=object, name=name)
            if (range_rows := find_range_cells(schema, column)).size:
                cells = column.to_numpy(object, True)
                observed = add_ranges(
                    observed, schema, name, range_rows, cells[range_rows]
                )
                cells[range_rows] = None
                column = pd.Series(cells, dtype=object, name=name)
            codes = schema.encode_column(name, column, self.strict)
            # A range that allows one state has already set its code.
            observed.codes[v] = (
                np.maximum(observed.codes[v], codes) if range_rows.size else codes
            )
            if v in schema.continuous:
                values = parse_numbers(column, schema.get_origin(name))
                numbers[v] = np.where(codes != MISSING, values, np.nan)
            if rows.size:
                observed = add_likelihood(observed, v, name, weights)
        return replace(observed, numbers=numbers)


def is_row(evidence: object) -> bool:
    """Return whether `evidence` is a single row: None, a mapping or a Series."""
    return evidence is None or isinstance(evidence, Mapping | pd.Series)


def _is_interpolable(schema: Schema, column: pd.Series) -> bool:
    """Return whether `column` has a range, or a number within its states' range."""
    states, numbers = schema.states[column.name], parse_numbers(column)
    is_within = (numbers >= float(min(states))) & (numbers <= float(max(states)))
    return bool(is_within.any() or find_range_cells(schema, column).size)


def _convert_row(row: Any) -> dict[Name, Any]:
    cells = () if row is None else row.items()
    return {name: None if cell is np.ma.masked else cell for name, cell in cells}


def _make_row_index(row: Any) -> pd.Index:
    """Return the index of one row: a Series' name, or else 0."""
    name = getattr(row, "name", None)
    return pd.Index([0 if name is None else name], tupleize_cols=False)


def check_one_row(evidence: Evidence) -> Evidence:
    """Return `evidence`; raise `ValueError` unless it has exactly one row."""
    if len(evidence) != 1:
        raise ValueError(
            f"Expected one row of evidence; got {len(evidence)}. Choose one, as in "
            "evidence.iloc[0], or use predict_proba, which answers many."
        )
    return evidence
