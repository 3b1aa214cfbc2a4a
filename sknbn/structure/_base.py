"""The base class of the searches, which reads their input and constraints."""

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any, ClassVar, Self

import networkx as nx
from scipy.special import entr

from .._base import DiscreteEstimator
from .._data.graphs import read_graph
from .._data.schema import Schema
from .._data.tables import EncodedTable
from .._learning.counts import count_states, merge_and_shuffle
from .._model.graph import Graph
from .._model.serialization import declare_fields
from .._search.constraints import StructureConstraints
from .._search.regression_search import discount_copies
from ._options import read_constraints


class BaseSearch(DiscreteEstimator, ABC):
    """A structure learning estimator; a subclass implements `_find_graph`."""

    _saved_attributes: ClassVar = declare_fields("dag_")

    required: Any
    forbidden: Any
    tiers: Any
    max_parents: int | None

    @abstractmethod
    def _find_graph(
        self, records: EncodedTable, constraints: StructureConstraints
    ) -> Graph:
        """Return a graph that satisfies `constraints`."""

    def fit(self, X: Any, y: None = None, sample_weight: Any = None) -> Self:
        """Learn a graph from `X`.

        Parameters
        ----------
        X : DataFrame or array-like of shape (n_rows, n_variables)
            Each column is a variable. Missing values are allowed.
        y : None
            Ignored.
        sample_weight : array-like of shape (n_rows,), optional
            Frequency weights: a row of weight 2 counts as two rows.

        Returns
        -------
        self
        """
        with self._rollback_on_error():
            records = EncodedTable.read(
                X, sample_weight, measurements=self.measurements
            )
            self.columns_ = records.schema.names
            if self._uses_regressions():
                records = discount_copies(sort_columns(records))
            else:
                records = canonicalize_table(records)
            constraints = read_search_constraints(
                self, records, requires_tables=not self._uses_regressions()
            )
            if self._uses_ordinal_scores():
                records = replace(records, ordered=records.schema.ordinal)
            elif records.schema.continuous:
                records = merge_and_shuffle(records.coarsen_bins())
            graph = self._find_graph(records, constraints)
            self.dag_ = self._label_graph(graph, records.schema)
        return self

    def _uses_regressions(self) -> bool:
        """Return whether the search scores regressions, and so needs the numbers."""
        return False

    def _uses_ordinal_scores(self) -> bool:
        """Return whether the search uses the order of states, and so needs all bins."""
        return False

    def _label_graph(self, graph: Graph, schema: Schema) -> nx.DiGraph:
        """Name a graph's variables, and list them in the order of the input columns."""
        labelled = graph.to_networkx(schema.names)
        return read_graph(labelled, self.columns_).to_networkx(self.columns_)


def read_search_constraints(
    search: BaseSearch, table: EncodedTable, requires_tables: bool = True
) -> StructureConstraints:
    """Return a search's constraints, indexed like the columns of `table`."""
    return read_constraints(
        table,
        search.required,
        search.forbidden,
        search.tiers,
        search.max_parents,
        requires_tables,
    )


def canonicalize_table(records: EncodedTable) -> EncodedTable:
    """Sort the columns, and merge duplicate rows.

    A search's result then does not depend on the order of the input's rows or columns.
    """
    return merge_and_shuffle(sort_columns(records))


def sort_columns(records: EncodedTable) -> EncodedTable:
    """Sort the columns by descending entropy, then name."""
    names, total = records.schema.names, records.weights.sum()

    def make_sort_key(v: int) -> tuple[float, str]:
        entropy = entr(count_states(records, [v]) / total).sum()
        return -round(entropy, 9), repr(names[v])

    order = sorted(range(len(names)), key=make_sort_key)
    schema = records.schema.select(names[v] for v in order)
    numbers = {order.index(v): values for v, values in records.numbers.items()}
    codes = records.codes[order]
    return EncodedTable(schema.sizes, codes, records.weights, schema, numbers=numbers)
