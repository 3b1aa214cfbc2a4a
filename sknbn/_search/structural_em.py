"""Structural EM (Friedman, 1998), with a Monte Carlo E-step.

Missing values are imputed under a graph, the completed rows are searched, and the new
graph gives the next imputation. This is valid if values are missing at random (MAR),
whereas the rows that observe a whole family are then a biased sample.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import TypeAlias

import numpy as np

from .._learning.counts import count_states, merge_and_shuffle
from .._learning.gibbs import sample_missing_values
from .._model.graph import Graph
from .._model.records import Records
from .._model.types import MISSING, Mask
from .chow_liu import learn_tree
from .constraints import Parents, StructureConstraints, remove_parent
from .scorer import FamilyScorer, Scorer
from .scores import ScoreFunction
from .screening import merge_states
from .selection_bias import (
    find_missingness_predictors,
    get_adjustment_set,
    post_stratify,
)

#: A search of complete rows from a start graph; it returns its graph and edge penalty.
SearchFunction: TypeAlias = Callable[[Scorer, Graph], tuple[Graph, float]]

# The Gibbs sweeps of an E-step, and how many of the last ones give a completion.
N_SWEEPS, N_DRAWS = 30, 3
MAX_ITERATIONS = 3


def run_structural_em(
    records: Records,
    constraints: StructureConstraints,
    score_function: ScoreFunction,
    run_search: SearchFunction,
    start: Graph,
    rng: np.random.Generator,
) -> tuple[Graph, Scorer]:
    """Return the graph, and the scorer of the last completion of the rows.

    Complete rows are searched once.
    """
    if records.codes.min() != MISSING:
        scorer = Scorer(records, constraints, score_function)
        return run_search(scorer, start)[0], scorer
    constraints = restrict_children_of_latents(constraints, records)
    merged = merge_states(records)
    predictors = find_missingness_predictors(merged)
    # Imputation weakens every dependence that its graph lacks. So the first graph is a
    # Chow-Liu tree, which needs no imputation and sees even rarely observed pairs.
    imputation_graph, graph, skeletons = learn_tree(merged, constraints), start, set()
    for _ in range(MAX_ITERATIONS):
        completed, rows = sample_missing_values(
            records, imputation_graph, rng, N_SWEEPS, N_DRAWS
        )
        scorer = Scorer(merge_and_shuffle(completed), constraints, score_function)
        # The previous graph may have errors from poorer imputations, so a restart
        # competes with it.
        results = [run_search(scorer, g) for g in dict.fromkeys([graph, start])]
        graphs, (edge_penalty, *_) = zip(*results, strict=True)
        graph = max(graphs, key=partial(scorer.score_graph, edge_penalty=edge_penalty))
        compute_gain = partial(
            _compute_observed_gain,
            completed,
            (records.codes != MISSING).take(rows, axis=1),
            predictors,
            score_function,
            constraints.target,
        )
        graph = _drop_unsupported_edges(graph, constraints, compute_gain, edge_penalty)
        imputation_graph = graph
        if (skeleton := frozenset(map(frozenset, graph.edges))) in skeletons:
            break
        skeletons.add(skeleton)
    return graph, scorer


def restrict_children_of_latents(
    constraints: StructureConstraints, records: Records
) -> StructureConstraints:
    """Forbid further parents for the required children of a latent variable.

    Its first imputations are noise, so edges among its children would replace it.
    """
    forbidden = constraints.forbidden.copy()
    for u, v in constraints.required.edges:
        forbidden[:, v] |= not count_states(records, [u]).any()
    return replace(constraints, forbidden=forbidden)


def _drop_unsupported_edges(
    graph: Graph,
    constraints: StructureConstraints,
    compute_gain: Callable[[list[int]], float],
    edge_penalty: float,
) -> Graph:
    """Remove the edges that gain too little in the rows that observe both endpoints.

    Imputed values reproduce every edge of the graph that they were sampled under, so
    without this check a spurious edge would reinforce itself.
    """
    parents = list(graph.parents)
    for v, original in enumerate(graph.parents):
        for u in constraints.get_removable_parents(v, original):
            other_parents = remove_parent(parents[v], u)
            if compute_gain([u, *other_parents, v]) <= edge_penalty:
                parents[v] = other_parents
    return Graph(tuple(parents))


def _compute_observed_gain(
    completed: Records,
    is_observed: Mask,
    predictors: Mapping[int, Parents],
    score_function: ScoreFunction,
    target: int | None,
    variables: list[int],
) -> float:
    """Return the score gain of an edge, in the rows that observe both its endpoints.

    `variables` lists the edge's parent, the child's other parents, then the child. If
    no endpoint is ever imputed, the gain is +inf, which keeps the search's decision. If
    no row observes both, it is -inf.
    """
    endpoints = variables[0], variables[-1]
    rows = is_observed[endpoints[0]] & is_observed[endpoints[1]]
    if rows.all() or not rows.any():
        return math.inf if rows.any() else -math.inf
    adjustment = get_adjustment_set(predictors, endpoints, variables)
    records = post_stratify(completed, variables, adjustment, rows)
    target = variables.index(target) if target in variables else None
    *parents, child = range(len(variables))
    families = [(child, tuple(parents)), (child, tuple(parents[1:]))]
    scorer = FamilyScorer(records, score_function, target)
    with_edge, without_edge = scorer.score_families(families)
    return with_edge - without_edge
