"""Structure learning for a network of regression nodes, without bins."""

from collections.abc import Callable
from dataclasses import replace

import networkx as nx
import numpy as np

from .._learning.initial_imputation import get_values, impute_initial_values
from .._learning.proportional_fitting import compute_pooled_scores
from .._model.graph import Graph
from .._model.records import AnyRecords, Records, group_rows
from .._model.types import Mask
from .constraints import Edge, StructureConstraints, add_parent, remove_parent
from .pruning import DEFAULT_MAX_CELLS, prune_edges
from .regression_basis import make_continuous_basis, make_discrete_basis
from .regression_scorer import RegressionScorer
from .residual_tests import add_nonadditive_parents, select_observed_rows
from .scorer import Scorer
from .screening import MAX_ONE_HOT_ELEMENTS, MAX_STATES
from .structural_em import MAX_ITERATIONS, restrict_children_of_latents

# The bases are truncated to about this many features in all.
MAX_FEATURES = 2**11
# The target gets untested parents only while it has this many rows for each parent.
ROWS_PER_PREDICTOR = 10


def discount_copies(records: AnyRecords) -> AnyRecords:
    """Shuffle the rows independently of their input order, and count copies once.

    Equal rows with continuous values are copies, unless another row differs from them
    in only one variable: values that coarse also coincide by chance.
    """
    values = np.nan_to_num(get_values(records), nan=np.inf) + 0.0
    first, groups = group_rows(values)
    totals, rng = np.bincount(groups, records.weights), np.random.default_rng(0)
    is_number = np.isfinite(values[:, first])
    is_number[[v not in records.numbers for v in range(len(values))]] = False
    n_numbers = is_number.sum(0)
    is_copy = (totals > 1) & (n_numbers > 0)
    if is_copy.any():
        # A row's hash is a sum of random terms, so that any one can be left out.
        ranks = [
            np.unique(column, return_inverse=True)[1] for column in values[:, first]
        ]
        terms = rng.integers(2**63, size=(len(values), len(first)), dtype=np.uint64)
        terms = np.take_along_axis(terms, np.array(ranks), axis=1)
        for hashes, mask in zip(terms.sum(0) - terms, is_number, strict=True):
            _, inverse, counts = np.unique(
                hashes, return_inverse=True, return_counts=True
            )
            is_copy &= (counts[inverse] == 1) | (n_numbers == mask)
    order = np.random.default_rng(0).permutation(len(first))
    rows = first[order]
    return replace(
        records,
        codes=records.codes.take(rows, axis=1),
        weights=np.where(is_copy, 1, totals)[order],
        numbers={v: numbers[rows] for v, numbers in records.numbers.items()},
    )


def run_regression_search(
    records: Records,
    constraints: StructureConstraints,
    run_search: Callable[[Scorer, Graph], tuple[Graph, float]],
    start: Graph,
    rng: np.random.Generator,
) -> tuple[Graph, RegressionScorer]:
    """Return the graph and its scorer. The rows must be shuffled."""
    constraints = restrict_children_of_latents(constraints, records)
    if (target := constraints.target) is not None:
        # A predictor is a parent of the target wherever the constraints allow it.
        mask = np.zeros_like(constraints.forbidden)
        mask[target] = ~constraints.forbidden[:, target]
        constraints, start = _forbid_edges(constraints, start, mask)
    n_features = min(len(start) * MAX_STATES, MAX_FEATURES)
    n_rows = MAX_ONE_HOT_ELEMENTS // (2 * n_features)
    records = records.filter_rows(np.arange(len(records.weights)) < n_rows)
    is_observed = ~np.isnan(get_values(records))
    scorer = _make_scorer(records, constraints, rng)
    graph = start
    for _ in range(MAX_ITERATIONS):
        graph, edge_penalty = run_search(scorer, graph)
        if is_observed.all():
            break
        mask = np.zeros_like(constraints.forbidden)
        for u, v in _find_unsupported_edges(graph, scorer, is_observed, edge_penalty):
            mask[u, v] = mask[v, u] = True
        if not mask.any():
            break
        scorer.constraints, graph = _forbid_edges(scorer.constraints, graph, mask)
    graph = add_nonadditive_parents(graph, scorer, is_observed)
    if target is not None:
        graph = _add_related_predictors(graph, scorer, target)
    return graph, scorer


def prune_table_edges(
    graph: Graph, scorer: RegressionScorer, max_cells: int | None
) -> Graph:
    """Prune the subgraph of the families that are scored as CPTs; keep the others."""
    has_table = [scorer.has_table(*family) for family in enumerate(graph.parents)]

    def select_families(tables: Graph, regressions: Graph) -> Graph:
        sources = [tables if is_table else regressions for is_table in has_table]
        return Graph(tuple(source.parents[v] for v, source in enumerate(sources)))

    empty = Graph(((),) * len(graph))
    required = select_families(scorer.constraints.required, empty)
    constraints = replace(scorer.constraints, required=required)
    table_scorer = Scorer(scorer.records, constraints, compute_pooled_scores)
    pruned = prune_edges(
        select_families(graph, empty), table_scorer, max_cells or DEFAULT_MAX_CELLS
    )
    return select_families(pruned, graph)


def _add_related_predictors(
    graph: Graph, scorer: RegressionScorer, target: int
) -> Graph:
    """Make the neighbours of the target's parents its parents too, if rows are many.

    Their effects are often real but too weak or complex to test, and the target's
    regularized regression loses little if they have none.
    """
    dag, parents = graph.to_networkx(range(len(graph))), graph.parents[target]
    neighbours = nx.node_boundary(dag.to_undirected(), parents) - nx.descendants(
        dag, target
    )
    associations = scorer.make_screen().compute_associations(target, ())
    max_parents = scorer.records.weights.sum() / ROWS_PER_PREDICTOR
    for u in sorted(neighbours, key=lambda u: (-associations[u], u)):
        if len(parents) < max_parents and scorer.filter_addable(target, parents, [u]):
            parents = add_parent(parents, u)
    return Graph((*graph.parents[:target], parents, *graph.parents[target + 1 :]))


def _make_scorer(
    records: Records, constraints: StructureConstraints, rng: np.random.Generator
) -> RegressionScorer:
    """Impute the missing values, and return a scorer of the completed rows."""
    values, weights = impute_initial_values(records, rng), records.weights
    max_features = max(MAX_FEATURES // len(values), 2)
    codes, bases = records.codes.clip(0), []
    for v, column in enumerate(values):
        if v in records.numbers:
            bases.append(make_continuous_basis(column, weights, max_features))
        else:
            codes[v] = column
            n_contrasts = min(max_features, 2 * MAX_STATES)
            is_ordinal = v in records.ordered
            bases.append(make_discrete_basis(column, weights, n_contrasts, is_ordinal))
    return RegressionScorer(replace(records, codes=codes), constraints, bases)


def _find_unsupported_edges(
    graph: Graph, scorer: RegressionScorer, is_observed: Mask, edge_penalty: float
) -> list[Edge]:
    """Return the edges that gain too little in the rows that observe their family.

    An imputed mediator does not separate its neighbours. It may be oriented as their
    common child, so an edge is also tested given its endpoints' common neighbours.
    """
    skeleton = graph.to_networkx(range(len(graph))).to_undirected()
    parents, screen, edges = list(graph.parents), scorer.make_screen(), []
    losses = scorer.compute_removal_losses(parents)
    for u, v in sorted(losses, key=losses.__getitem__):
        others = remove_parent(parents[v], u)
        extended = tuple(sorted({*others, *nx.common_neighbors(skeleton, u, v)}))
        penalty = 0 if v == scorer.constraints.target else edge_penalty
        associations = screen.compute_associations(u, ())
        for given in dict.fromkeys([others, extended]):
            ranked = sorted(given, key=associations.__getitem__, reverse=True)
            rows = select_observed_rows(is_observed, (u, v), ranked)
            min_gain = penalty * rows.mean()
            if (
                not rows.all()
                and scorer.compute_edge_gain(u, v, given, rows) <= min_gain
            ):
                parents[v] = others
                skeleton.remove_edge(u, v)
                edges.append((u, v))
                break
    return edges


def _forbid_edges(
    constraints: StructureConstraints, graph: Graph, mask: Mask
) -> tuple[StructureConstraints, Graph]:
    """Forbid the edges in `mask`, unless required, and remove them from `graph`."""
    forbidden = constraints.forbidden | mask
    for u, v in constraints.required.edges:
        forbidden[u, v] = False
    parents = tuple(
        tuple(u for u in current if not forbidden[u, v])
        for v, current in enumerate(graph.parents)
    )
    return replace(constraints, forbidden=forbidden), Graph(parents)
