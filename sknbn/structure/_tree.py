"""The Chow-Liu tree and tree-augmented naive Bayes."""

from typing import Any

from .._data.tables import EncodedTable
from .._model.graph import Graph
from .._model.serialization import stored
from .._model.types import Name
from .._search.chow_liu import learn_tree
from .._search.constraints import StructureConstraints
from ._base import BaseSearch


@stored("TreeSearch")
class TreeSearch(BaseSearch):
    """Find the spanning tree with the maximum total mutual information.

    This is the maximum-likelihood tree (Chow-Liu), unless constraints fix the direction
    of some edges; then it is a greedy approximation.

    Parameters
    ----------
    target : name, optional
        A class variable. It becomes a parent of all others, which form the best tree
        given it: tree-augmented naive Bayes (TAN).
    root : name, optional
        The variable that the tree's edges point away from. By default, the one with
        the highest entropy.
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
    >>> from sknbn.structure import TreeSearch
    >>> list(TreeSearch(root="Survived").fit(load_titanic()).dag_.edges)
    [('Class', 'Age'), ('Sex', 'Class'), ('Survived', 'Sex')]
    """

    def __init__(
        self,
        target: Name = None,
        *,
        root: Name = None,
        required: Any = None,
        forbidden: Any = None,
        tiers: Any = None,
        max_parents: int | None = None,
        measurements: Any = None,
    ) -> None:
        self.target = target
        self.root = root
        self.required = required
        self.forbidden = forbidden
        self.tiers = tiers
        self.max_parents = max_parents
        self.measurements = measurements

    def _find_graph(
        self, records: EncodedTable, constraints: StructureConstraints
    ) -> Graph:
        target, root = (
            None if name is None else records.schema.get_index(name)
            for name in (self.target, self.root)
        )
        if root is not None and root == target:
            raise ValueError(
                f"root must differ from target; got {self.root!r} for both. Choose "
                "another root."
            )
        for parameter, v in ("target", target), ("root", root):
            if v is not None and set(constraints.required.parents[v]) - {target}:
                raise ValueError(
                    f"required gives the {parameter}, {records.schema.names[v]!r}, a "
                    "parent. Remove that edge, or use ScoreSearch."
                )
        return learn_tree(records, constraints, target, root)
