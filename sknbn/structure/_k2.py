"""The K2 search, which takes an order of the variables."""

from functools import partial
from typing import Any

import numpy as np

from .._data.schema import Schema
from .._data.tables import EncodedTable
from .._model.graph import Graph
from .._model.messages import format_items
from .._model.serialization import stored
from .._model.types import Integers
from .._search.constraints import StructureConstraints
from .._search.k2 import select_parents
from .._search.scorer import Scorer
from .._search.structural_em import run_structural_em
from ._base import BaseSearch
from ._options import read_score


@stored("K2Search")
class K2Search(BaseSearch):
    """Add parents greedily from each variable's predecessors in a given order.

    This is the K2 algorithm of Cooper and Herskovits (1992). Missing values are handled
    by structural EM.

    Parameters
    ----------
    order : list of names, optional
        Every variable, causes before effects. By default, the order of the columns.
    scoring : {"k2", "bdeu", "bic", "pooled"}, default="k2"
        As for `ScoreSearch`.
    equivalent_sample_size : float, default=5
        The total pseudocount of each CPT under the "bdeu" prior.
    required : edge list or graph, optional
        Edges that the graph must have.
    forbidden : edge list or networkx.DiGraph, optional
        Edges that it must not have. List both directions to forbid an adjacency.
    tiers : list of lists of names, optional
        Groups of variables, the earliest first. No edge runs from a later tier to an
        earlier one; a variable in no tier is unconstrained.
    max_parents : int, optional
        The maximum number of parents of a variable.
    measurements : list of names, optional
        Numeric columns to treat as continuous and discretize into bins. Any undeclared
        numeric column with over 20 distinct values is discretized without this.

    Attributes
    ----------
    dag_ : networkx.DiGraph
        The graph, with every variable as a node.

    Examples
    --------
    >>> from sknbn.datasets import load_titanic
    >>> from sknbn.structure import K2Search
    >>> search = K2Search(order=["Class", "Sex", "Age", "Survived"])
    >>> list(search.fit(load_titanic()).dag_.edges)
    [('Class', 'Sex'), ('Class', 'Age'), ('Class', 'Survived'), ('Sex', 'Survived'),
     ('Age', 'Survived')]
    """

    def __init__(
        self,
        order: Any = None,
        *,
        scoring: str = "k2",
        equivalent_sample_size: float = 5,
        required: Any = None,
        forbidden: Any = None,
        tiers: Any = None,
        max_parents: int | None = None,
        measurements: Any = None,
    ) -> None:
        self.order = order
        self.scoring = scoring
        self.equivalent_sample_size = equivalent_sample_size
        self.required = required
        self.forbidden = forbidden
        self.tiers = tiers
        self.max_parents = max_parents
        self.measurements = measurements

    def _find_graph(
        self, records: EncodedTable, constraints: StructureConstraints
    ) -> Graph:
        score_function = read_score(self.scoring, self.equivalent_sample_size)
        ranks = self._read_ranks(records.schema, constraints)
        predecessors = [np.flatnonzero(ranks < rank).tolist() for rank in ranks]

        def run_search(scorer: Scorer, _start: Graph) -> tuple[Graph, float]:
            select = partial(select_parents, scorer)
            return Graph(tuple(map(select, range(len(ranks)), predecessors))), 0

        rng = np.random.default_rng(0)
        return run_structural_em(
            records, constraints, score_function, run_search, constraints.required, rng
        )[0]

    def _read_ranks(
        self, schema: Schema, constraints: StructureConstraints
    ) -> Integers:
        """Return each variable's index in `order`."""
        names = schema.names
        order = schema.get_indices(self.columns_ if self.order is None else self.order)
        if absent := [names[v] for v in sorted(set(range(len(names))) - set(order))]:
            raise ValueError(f"order lacks {format_items(absent)}. List every column.")
        ranks = np.argsort(order)
        for u, v in constraints.required.edges:
            if ranks[u] > ranks[v]:
                raise ValueError(
                    f"The required edge {names[u]!r} -> {names[v]!r} runs against the "
                    f"order. Put {names[u]!r} before {names[v]!r} in order."
                )
        return ranks
