"""The default, score-based search."""

import warnings
from dataclasses import replace
from numbers import Integral
from typing import Any, ClassVar

from sklearn.utils import check_scalar
from tqdm import tqdm

from .._data.graphs import read_graph
from .._data.schema import Schema
from .._data.tables import EncodedTable
from .._model.graph import Graph
from .._model.random import make_numpy_generator
from .._model.serialization import declare_fields, stored
from .._model.types import Name
from .._search.constraints import StructureConstraints
from .._search.order_search import OrderBasedSearch
from .._search.pruning import compute_lost_fraction, prune_edges
from .._search.regression_scorer import RegressionScorer
from .._search.regression_search import prune_table_edges, run_regression_search
from .._search.scorer import Scorer
from .._search.structural_em import run_structural_em
from ._base import BaseSearch
from ._options import (
    check_constraints,
    read_edge_penalty,
    read_max_factor_size,
    read_score,
)

# If pruning loses this fraction of the score gain, it warns, or with "soft" is undone.
SIGNIFICANT_LOSS = 0.02
# Regression families have more parents, and so need more rounds.
REGRESSION_PATIENCE_FACTOR = 3


@stored("ScoreSearch")
class ScoreSearch(BaseSearch):
    """Find a graph with a high score, by searching over orders of the variables.

    Missing values are imputed from the current network, and the search is repeated on
    the completed rows (structural EM).

    Parameters
    ----------
    scoring : {"pooled", "k2", "bdeu", "bic", "regression"}, default="pooled"
        The score of a family, which is a variable with its parents.

        - "pooled": the log marginal likelihood under the default prior, which shrinks
          each parent configuration towards the child's marginal or the parents' main
          effects. An ordinal variable may follow a linear trend instead.
        - "k2": the log marginal likelihood with a pseudocount of 1 in every cell.
        - "bdeu": the same with `equivalent_sample_size` divided among a CPT's cells.
        - "bic": the Bayesian information criterion.
        - "regression": the penalized likelihood of an additive regression on the
          parents, or "pooled" for a small discrete family. Continuous variables are not
          binned, and the size of a CPT does not limit the parents. Tests of the
          residuals add parents that interact or change the variance. Missing values
          are imputed once, and edges are verified in the observed values. Equal rows
          count once, whatever their weight, if their continuous values are too precise
          to coincide by chance.
    equivalent_sample_size : float, default=5
        The total pseudocount of each CPT under the "bdeu" prior.
    edge_penalty : float or "auto", default="auto"
        The negative log prior odds of an edge. "auto" is minus the log of the fraction
        of pairs that a first pass finds adjacent, which keeps spurious edges rare among
        many variables; 0 is the uniform prior over graphs.
    target : name, optional
        The variable that the network is to predict. The prior odds of its edges are
        twenty times higher, so that weak predictors are kept. With "pooled", its CPT
        may also be a tree that splits ordinal parents at thresholds. With
        "regression", its predictors are its parents, and not its children.
    start : edge list or graph, optional
        The initial graph. Its edges may be removed, unless they are also required.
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
    max_factor_size : int, "auto", "soft" or None, default="auto"
        The maximum number of cells of any factor in exact inference. The edges with the
        lowest score gain are dropped to meet it, with a warning if that loses 2% of the
        total gain. "auto" is 2**16; it also drops weak edges that would make inference
        much slower, and reverses edges where that makes large CPTs small. "soft" is
        "auto", but keeps every edge if the loss would reach 2%. None keeps every edge,
        which suits a graph that is not used for inference. With "regression", it limits
        only the families that are scored as CPTs.
    patience : int, default=2
        The search stops after this many consecutive rounds without improvement, or
        after scoring a number of families in proportion to it. A higher value takes
        longer, and may find a better graph.
    random_state : int, default=0
        Seeds the search and the imputation of missing values. Another seed may give
        another graph.
    verbose : bool, default=False
        Whether a progress bar counts the rounds.

    Attributes
    ----------
    dag_ : networkx.DiGraph
        The graph, with every variable as a node.
    dropped_edges_ : list
        The edges that the search found, but dropped to meet `max_factor_size`.
    dropped_share_ : float
        The score that this lost, as a fraction of the gain over the empty graph.

    Examples
    --------
    Complete a graph that lacks an edge:

    >>> from sknbn.datasets import load_asia
    >>> from sknbn.structure import ScoreSearch
    >>> asia = load_asia()
    >>> X = asia.sample(10_000, random_state=0)
    >>> known = [edge for edge in asia.dag_.edges if edge != ("lung", "xray")]
    >>> ScoreSearch(required=known).fit(X).dag_.edges - known
    {('lung', 'xray')}
    """

    _saved_attributes: ClassVar = declare_fields("dropped_edges_", "dropped_share_")

    def __init__(
        self,
        scoring: str = "pooled",
        *,
        equivalent_sample_size: float = 5,
        edge_penalty: float | str = "auto",
        target: Name = None,
        start: Any = None,
        required: Any = None,
        forbidden: Any = None,
        tiers: Any = None,
        max_parents: int | None = None,
        measurements: Any = None,
        max_factor_size: int | str | None = "auto",
        patience: int = 2,
        random_state: int = 0,
        verbose: bool = False,
    ) -> None:
        self.scoring = scoring
        self.equivalent_sample_size = equivalent_sample_size
        self.edge_penalty = edge_penalty
        self.target = target
        self.start = start
        self.required = required
        self.forbidden = forbidden
        self.tiers = tiers
        self.max_parents = max_parents
        self.measurements = measurements
        self.max_factor_size = max_factor_size
        self.patience = patience
        self.random_state = random_state
        self.verbose = verbose

    def _uses_regressions(self) -> bool:
        return self.scoring == "regression"

    def _uses_ordinal_scores(self) -> bool:
        return self.scoring in ("pooled", "regression")

    def _find_graph(
        self, records: EncodedTable, constraints: StructureConstraints
    ) -> Graph:
        check_scalar(self.patience, "patience", Integral, min_val=1)
        max_cells = read_max_factor_size(self.max_factor_size)
        score_function = read_score(self.scoring, self.equivalent_sample_size)
        edge_penalty = read_edge_penalty(self.edge_penalty)
        rng = make_numpy_generator(self.random_state)
        start = self._read_start(records.schema, constraints)
        if self.target is not None:
            target = records.schema.get_index(self.target)
            constraints = replace(constraints, target=target)
        patience = self.patience
        if self._uses_regressions():
            patience *= REGRESSION_PATIENCE_FACTOR
        with tqdm(desc="Search", unit="round", disable=not self.verbose) as bar:

            def run_search(scorer: Scorer, start: Graph) -> tuple[Graph, float]:
                search = OrderBasedSearch(scorer, edge_penalty, rng, bar.update)
                return search.find_graph(start, patience), search.edge_penalty

            scorer: Scorer
            if self._uses_regressions():
                unpruned, scorer = run_regression_search(
                    records, constraints, run_search, start, rng
                )
            else:
                unpruned, scorer = run_structural_em(
                    records, constraints, score_function, run_search, start, rng
                )
        graph = unpruned
        if self.max_factor_size is not None:
            if isinstance(scorer, RegressionScorer):
                graph = prune_table_edges(unpruned, scorer, max_cells)
            else:
                graph = prune_edges(unpruned, scorer, max_cells)
        loss = compute_lost_fraction(unpruned, graph, scorer)
        if self.max_factor_size == "soft" and loss >= SIGNIFICANT_LOSS:
            graph, loss = unpruned, 0.0
        names, skeleton = records.schema.names, set(map(frozenset, graph.edges))
        dropped = [e for e in sorted(unpruned.edges) if frozenset(e) not in skeleton]
        self.dropped_edges_ = [(names[u], names[v]) for u, v in dropped]
        self.dropped_share_ = loss
        if loss >= SIGNIFICANT_LOSS:
            warnings.warn(
                f"To keep exact inference quick, the search dropped {len(dropped)} of "
                f"{len(unpruned.edges)} edges, which gave {loss:.0%} of the score "
                "gain. NeuralBNUnderstudy has no such bound and keeps every edge. Or "
                "accept slower inference, with ScoreSearch(max_factor_size=2**20).",
                stacklevel=3,
            )
        return graph

    def _read_start(self, schema: Schema, constraints: StructureConstraints) -> Graph:
        """Return the union of `start` and the required edges."""
        if self.start is None:
            return constraints.required
        union = read_graph(self.start, schema.names).to_networkx(schema.names)
        union.update(constraints.required.to_networkx(schema.names))
        start = read_graph(union, schema.names)
        check_constraints("start", start, constraints, schema)
        return start
