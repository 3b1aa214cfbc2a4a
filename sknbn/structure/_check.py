"""Tests of the conditional independences that a graph implies."""

from collections.abc import Iterator
from typing import Any

import networkx as nx
import pandas as pd

from .._data.graphs import read_graph
from .._data.tables import EncodedTable
from .._model.configurations import check_table_sizes
from .._model.graph import Graph
from .._search.independence import adjust_holm
from .._search.selection_bias import IndependenceTester
from ._options import read_positive

RESULT_DTYPES = {
    "variable": object,
    "other": object,
    "given": object,
    "g2": float,
    "dof": int,
    "p_value": float,
}


def check_dag(
    X: Any, dag: Any, *, alpha: float = 0.05, sample_weight: Any = None
) -> pd.DataFrame:
    """List the conditional independences of a graph that the data reject.

    A graph implies that each variable is independent of its non-descendants given its
    parents (the local Markov property). Each such pair gets a G² test, with Williams's
    correction for sparse tables, on the rows that observe its variables. Those rows are
    reweighted if missingness depends on other columns.

    Parameters
    ----------
    X : DataFrame or array-like of shape (n_rows, n_variables)
        Each column is a variable. Missing values are allowed.
    dag : edge list, networkx.DiGraph or pgmpy DAG
        The graph. A column that it does not name is an isolated node.
    alpha : float, default=0.05
        The family-wise error rate: the probability of any rejection for a true graph.
    sample_weight : array-like of shape (n_rows,), optional
        Frequency weights: a row of weight 2 counts as two rows.

    Returns
    -------
    DataFrame
        One row per rejected hypothesis, by ascending p-value; empty if the graph fits.
        The hypothesis is that `variable` is independent of `other`, `given` its
        parents. `g2` and `dof` are the statistic and its degrees of freedom, and
        `p_value` is adjusted for the number of tests by Holm's method.

    Examples
    --------
    >>> from sknbn.datasets import load_asia
    >>> from sknbn.structure import check_dag
    >>> asia = load_asia()
    >>> X = asia.sample(10_000, random_state=0)
    >>> check_dag(X, asia.dag_).empty
    True
    >>> check_dag(X, asia.dag_.edges - {("tub", "xray")}).iloc[0, :3].tolist()
    ['xray', 'tub', ('lung',)]
    """
    read_positive(alpha, "alpha", below=1)
    records = EncodedTable.read(X, sample_weight).merge_duplicates()
    graph = read_graph(dag, records.schema.names)
    check_table_sizes(graph, records.schema.sizes, records.schema.names)
    tests = pd.DataFrame(
        _test_local_independences(records, graph),
        columns=[*RESULT_DTYPES],
        dtype=object,
    )
    tests = tests.astype(RESULT_DTYPES)
    tests["p_value"] = adjust_holm(tests["p_value"].to_numpy())
    return tests[tests["p_value"] <= alpha].sort_values(
        ["p_value", "g2"], ascending=[True, False], ignore_index=True
    )


def _test_local_independences(
    records: EncodedTable, graph: Graph
) -> Iterator[tuple[Any, ...]]:
    names, variables = records.schema.names, range(len(graph))
    tester, digraph = IndependenceTester(records), graph.to_networkx(variables)
    for v, parents in enumerate(graph.parents):
        results = tester.run_tests(v, parents, variables)
        excluded = {v, *parents, *nx.descendants(digraph, v)}
        given = tuple(names[u] for u in parents)
        for u, p_value in enumerate(results.p_values):
            # Two variables with the same parents give the same hypothesis twice.
            is_duplicate = u > v and graph.parents[u] == parents
            if results.dof[u] and u not in excluded and not is_duplicate:
                yield names[v], names[u], given, results.g2[u], results.dof[u], p_value
