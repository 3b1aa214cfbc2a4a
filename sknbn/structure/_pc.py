"""The PC search, which uses conditional independence tests."""

from numbers import Integral
from typing import Any, ClassVar

from sklearn.utils import check_scalar

from .._data.tables import EncodedTable
from .._model.graph import Graph
from .._model.serialization import declare_fields, stored
from .._search.constraints import StructureConstraints
from .._search.pc import find_reversible_edges, find_skeleton, orient_skeleton
from .._search.selection_bias import IndependenceTester
from ._base import BaseSearch
from ._options import read_positive


@stored("PCSearch")
class PCSearch(BaseSearch):
    """Start from the complete graph, and remove edges by G² tests of independence.

    This is the order-independent PC algorithm (PC-stable). Each test uses the rows that
    observe its variables, reweighted if missingness depends on other columns.

    Parameters
    ----------
    alpha : float, default=0.01
        The significance level of each test; a higher one keeps more edges.
    max_conditions : int, default=4
        The maximum size of a conditioning set.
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
    cpdag_ : networkx.DiGraph
        Its Markov equivalence class (CPDAG). An undirected edge, which some equivalent
        graph reverses, is present in both directions.

    Examples
    --------
    >>> from sknbn.datasets import load_asia
    >>> from sknbn.structure import PCSearch
    >>> X = load_asia().sample(10_000, random_state=0)
    >>> cpdag = PCSearch().fit(X).cpdag_
    >>> cpdag.has_edge("lung", "xray"), cpdag.has_edge("xray", "lung")
    (True, False)
    >>> cpdag.has_edge("smoke", "bronc"), cpdag.has_edge("bronc", "smoke")
    (True, True)
    """

    _saved_attributes: ClassVar = declare_fields("cpdag_")

    def __init__(
        self,
        alpha: float = 0.01,
        *,
        max_conditions: int = 4,
        required: Any = None,
        forbidden: Any = None,
        tiers: Any = None,
        max_parents: int | None = None,
        measurements: Any = None,
    ) -> None:
        self.alpha = alpha
        self.max_conditions = max_conditions
        self.required = required
        self.forbidden = forbidden
        self.tiers = tiers
        self.max_parents = max_parents
        self.measurements = measurements

    def _find_graph(
        self, records: EncodedTable, constraints: StructureConstraints
    ) -> Graph:
        alpha = read_positive(self.alpha, "alpha", below=1)
        check_scalar(self.max_conditions, "max_conditions", Integral, min_val=0)
        tester = IndependenceTester(records)
        skeleton = find_skeleton(tester, constraints, alpha, self.max_conditions)
        graph, names = orient_skeleton(skeleton, constraints), records.schema.names
        self.cpdag_ = self._label_graph(graph, records.schema)
        self.cpdag_.add_edges_from(
            (names[v], names[u]) for u, v in find_reversible_edges(graph)
        )
        return graph
