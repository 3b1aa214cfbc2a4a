"""Validation and conversion of the parameter ``dag``."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from graphlib import CycleError, TopologicalSorter
from typing import Any

import networkx as nx
import numpy as np
import pandas as pd

from .._model.graph import Graph
from .._model.messages import suggest_name
from .._model.types import Name
from .tables import as_frame


def read_graph(dag: Any, names: Sequence[Name]) -> Graph:
    """Convert `dag` to a `Graph` over `names`; a name not in `dag` is isolated."""
    graph = as_digraph(dag)
    indices = {name: i for i, name in enumerate(names)}
    for node in graph:
        if node not in indices:
            raise ValueError(
                f"The dag names {node!r}, which is not a column. "
                f"{suggest_name(node, names)}"
            )
    return Graph(
        tuple(
            tuple(sorted(indices[p] for p in graph.pred.get(name, ())))
            for name in names
        )
    )


def as_digraph(dag: Any) -> nx.DiGraph:
    """Return an edge list, or a networkx or pgmpy graph, as an acyclic DiGraph."""
    dag = list(dag) if isinstance(dag, nx.reportviews.OutEdgeView) else dag
    if isinstance(dag, nx.DiGraph):
        graph = dag
    elif isinstance(dag, nx.Graph | str | Mapping) or not isinstance(dag, Iterable):
        raise TypeError(
            "dag must be a list of (parent, child) edges, a networkx.DiGraph or a "
            f"pgmpy DAG; got {type(dag).__name__}."
        )
    else:
        edges = dag.to_numpy().tolist() if isinstance(dag, pd.DataFrame) else dag
        graph = nx.DiGraph()
        graph.add_edges_from(map(_read_edge, edges))
        if isinstance(dag, Iterator) and not graph:
            raise ValueError("The dag is an iterator that is used up. Pass a list.")
    try:
        TopologicalSorter(graph.pred).prepare()
    except CycleError as error:
        path = " -> ".join(map(str, error.args[1]))
        message = f"The dag has a cycle: {path}. Remove one of its edges."
        raise ValueError(message) from None
    return graph


def check_not_sliced(dag: Any, X: Any) -> None:
    """Raise `ValueError` if cross-validation may have sliced the edge list `dag`.

    A DataFrame with the default index is assumed not to be a fold.
    """
    if not isinstance(dag, Sequence | np.ndarray | pd.DataFrame) or len(dag) < 2:
        return
    has_default_index = isinstance(X, pd.DataFrame) and X.index.equals(
        pd.RangeIndex(len(X))
    )
    if len(dag) == len(as_frame(X)) and not has_default_index:
        raise ValueError(
            f"The dag passed to fit has as many edges as X has rows ({len(dag)}). "
            "Cross-validation slices such a parameter along with the rows, so edges "
            "may be lost. Pass dag to the constructor instead."
        )


def check_not_a_graph(y: Any) -> None:
    """Raise `TypeError` for ``fit(X, dag)``, where the graph would be ignored as y."""
    is_edge_list = (
        isinstance(y, list) and y and all(isinstance(item, tuple) for item in y)
    )
    if is_edge_list or isinstance(y, nx.Graph | nx.reportviews.OutEdgeView):
        raise TypeError("The second argument of fit is y. Pass the graph as dag=.")


def _read_edge(edge: Any) -> tuple[Name, Name]:
    if not pd.api.types.is_list_like(edge, allow_sets=False) or len(edge) != 2:
        raise TypeError(f"Each edge must be a (parent, child) pair; got {edge!r}.")
    parent, child = edge
    return parent, child
