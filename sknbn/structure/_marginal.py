"""Marginal likelihoods and Bayes factors of given graphs."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from .._data.graphs import read_graph
from .._data.priors import read_prior
from .._data.tables import EncodedTable
from .._learning.priors import DirichletPrior
from .._learning.proportional_fitting import compute_pooled_scores
from .._model.configurations import check_table_sizes
from .._model.graph import Graph
from .._model.types import MISSING
from .._search.marginal import compute_log_marginal_likelihood
from .._search.scorer import FamilyScorer
from ._options import read_sample_size


def log_marginal_likelihood(
    X: Any,
    dag: Any,
    prior: Any = "k2",
    *,
    equivalent_sample_size: float = 5,
    sample_weight: Any = None,
) -> float:
    """Return the log-probability of `X` under a graph, with its CPTs integrated out.

    It is exact for complete rows. With missing values or latent variables it is
    Cheeseman and Stutz's approximation, which uses every row and runs EM.

    Parameters
    ----------
    X : DataFrame or array-like of shape (n_rows, n_variables)
        Each column is a variable. Missing values are allowed.
    dag : edge list, networkx.DiGraph or pgmpy DAG
        The graph. A column that it does not name is an isolated node.
    prior : {"k2", "bdeu", "pooled"}, float or dict, default="k2"
        Positive pseudocounts, as for `BayesianNetworkEstimator`. "pooled" is the
        default score of `ScoreSearch`, and needs complete rows. It treats each
        variable's marginal frequencies as known, for every graph alike.
    equivalent_sample_size : float, default=5
        The total pseudocount of each CPT under the "bdeu" prior.
    sample_weight : array-like of shape (n_rows,), optional
        Frequency weights: a row of weight 2 counts as two rows.

    Returns
    -------
    float

    Examples
    --------
    >>> from sknbn.datasets import load_titanic
    >>> from sknbn.structure import log_marginal_likelihood
    >>> round(log_marginal_likelihood(load_titanic(), []), 3)
    -5795.318
    """
    records = EncodedTable.read(X, sample_weight)
    graph = read_graph(dag, records.schema.names)
    return compute_graph_score(records, graph, prior, equivalent_sample_size)


def log_bayes_factor(
    X: Any,
    dag: Any,
    other: Any,
    prior: Any = "k2",
    *,
    equivalent_sample_size: float = 5,
    sample_weight: Any = None,
) -> float:
    """Return the log marginal likelihood of `dag`, less that of `other`.

    Parameters
    ----------
    X : DataFrame or array-like of shape (n_rows, n_variables)
        Each column is a variable. Missing values are allowed.
    dag, other : edge list, networkx.DiGraph or pgmpy DAG
        The graphs.
    prior : {"k2", "bdeu", "pooled"}, float or dict, default="k2"
        As for `log_marginal_likelihood`.
    equivalent_sample_size : float, default=5
        The total pseudocount of each CPT under the "bdeu" prior.
    sample_weight : array-like of shape (n_rows,), optional
        Frequency weights: a row of weight 2 counts as two rows.

    Returns
    -------
    float
        Positive if the data favour `dag`.

    Examples
    --------
    >>> from sknbn.datasets import load_titanic
    >>> from sknbn.structure import log_bayes_factor
    >>> round(log_bayes_factor(load_titanic(), [("Sex", "Survived")], []))
    214
    """
    records = EncodedTable.read(X, sample_weight)
    graphs = [read_graph(g, records.schema.names) for g in (dag, other)]
    first, second = (
        compute_graph_score(records, g, prior, equivalent_sample_size) for g in graphs
    )
    return first - second


def compute_graph_score(
    records: EncodedTable, graph: Graph, prior: Any, equivalent_sample_size: float
) -> float:
    """Return the log marginal likelihood of encoded rows, under a user's prior."""
    if isinstance(prior, str) and prior == "pooled":
        return _compute_pooled_score(records, graph)
    # Pseudocounts that are given per state refer to the bins before coarsening.
    records = records if isinstance(prior, Mapping) else records.coarsen_bins()
    schema = records.schema
    check_table_sizes(graph, schema.sizes, schema.names)
    sample_size = read_sample_size(equivalent_sample_size)
    parsed = read_prior(prior, schema, graph, sample_size)
    if not (isinstance(parsed, DirichletPrior) and all(map(np.all, parsed.counts))):
        raise ValueError(
            "A marginal likelihood needs Dirichlet counts above zero; got "
            f"prior={prior!r}. Use 'k2', 'bdeu' or positive counts."
        )
    return compute_log_marginal_likelihood(records, graph, parsed)


def _compute_pooled_score(records: EncodedTable, graph: Graph) -> float:
    if n_missing := np.count_nonzero(records.codes == MISSING):
        raise ValueError(
            "The marginal likelihood with prior='pooled' needs complete rows; got "
            f"{n_missing:,} missing values. Use 'k2', 'bdeu' or counts above zero."
        )
    check_table_sizes(graph, records.sizes, records.schema.names)
    records = replace(records, ordered=records.schema.ordinal)
    return FamilyScorer(records, compute_pooled_scores, None).score_graph(graph)
