"""Score tests for parents that an additive regression of the mean does not detect.

A further parent may interact with another variable, or change the child's variance.
Each test is of one product with the residuals, and uses a sandwich variance.
"""

from collections.abc import Sequence

import networkx as nx
import numpy as np
from scipy.special import chdtrc

from .._model.graph import Graph
from .._model.types import Floats, Mask
from .regression_scorer import (
    MIN_RESIDUAL_FRACTION,
    MIN_ROWS_PER_FEATURE,
    RegressionScorer,
)

# The significance level for the whole graph, and for each candidate of the target.
ALPHA = 0.05
# The leading features of a variable, and responses of a child, that the tests use.
N_TESTED_FUNCTIONS = 2
# Products of two new parents are tested among at most this many candidates.
MAX_PAIRED_CANDIDATES = 64
# Round k of a child's tests adds at most 2**k parents.
N_ROUNDS = 4
# A test keeps at least this fraction of the rows that observe the tested variables.
MIN_ROW_FRACTION = 0.3


def select_observed_rows(
    is_observed: Mask, tested: Sequence[int], given: Sequence[int]
) -> Mask:
    """Return the rows that observe `tested`, and `given` while enough remain."""
    rows = np.asarray(is_observed[list(tested)].all(0))
    min_rows = MIN_ROW_FRACTION * rows.sum()
    for v in given:
        if (subset := rows & is_observed[v]).sum() >= min_rows:
            rows = subset
    return rows


def add_nonadditive_parents(
    graph: Graph, scorer: RegressionScorer, is_observed: Mask
) -> Graph:
    """Add the significant parents that the constraints allow and that make no cycle."""
    constraints, parents = scorer.constraints, list(graph.parents)
    dag = graph.to_networkx(range(len(graph)))
    for v in reversed(graph.order):
        nondescendants = sorted(dag.nodes - nx.descendants(dag, v))
        nondescendants = [u for u in nondescendants if scorer.bases[u].blocks]
        for k in range(N_ROUNDS if scorer.bases[v].blocks else 0):
            if not (candidates := scorer.filter_addable(v, parents[v], nondescendants)):
                break
            p_values = _test_candidates(scorer, v, parents[v], candidates, is_observed)
            if v != constraints.target:
                p_values *= len(candidates) * len(graph)
            ranked = np.argsort(p_values, kind="stable")[: 2**k]
            if not (
                significant := [candidates[i] for i in ranked if p_values[i] < ALPHA]
            ):
                break
            for u in significant:
                if scorer.filter_addable(v, parents[v], [u]):
                    parents[v] = tuple(sorted((*parents[v], u)))
                    dag.add_edge(u, v)
    return Graph(tuple(parents))


def _test_candidates(
    scorer: RegressionScorer,
    child: int,
    parents: tuple[int, ...],
    candidates: list[int],
    is_observed: Mask,
) -> Floats:
    """Return each candidate's smallest p-value, with Bonferroni's correction."""
    rows = np.flatnonzero(select_observed_rows(is_observed, [child], parents))
    bases, weights = scorer.bases, scorer.records.weights[rows]

    def stack_features(variables: Sequence[int], limit: int | None) -> Floats:
        features = [bases[u].features[:limit] for u in variables]
        return np.vstack([np.ones(len(is_observed.T)), *features]).take(rows, axis=1)

    design = stack_features(parents, None)
    modifiers = stack_features(parents, N_TESTED_FUNCTIONS)
    left, right = np.triu_indices(len(modifiers) - 1, 1)
    if len(left) <= MAX_PAIRED_CANDIDATES:
        # Otherwise a candidate could stand in for an interaction of two parents.
        design = np.vstack([design, modifiers[left + 1] * modifiers[right + 1]])
    if len(design) * MIN_ROWS_PER_FEATURE > weights.sum():
        design = stack_features(parents, 1)
    if len(design) * MIN_ROWS_PER_FEATURE > weights.sum():
        return np.ones(len(candidates))
    weighted = design * weights
    gram = weighted @ design.T + MIN_RESIDUAL_FRACTION * np.eye(len(design))
    inverse = np.linalg.inv(gram)

    def compute_residuals(functions: Floats) -> Floats:
        return functions - functions @ weighted.T @ inverse @ design

    widths = [len(bases[u].blocks[:N_TESTED_FUNCTIONS]) for u in candidates]
    offsets = np.cumsum(widths) - widths
    # Without their projection on the parents, the candidates are no proxies for them.
    features = compute_residuals(stack_features(candidates, N_TESTED_FUNCTIONS)[1:])
    features *= (features.var(1) > MIN_RESIDUAL_FRACTION)[:, None]
    features *= is_observed[np.repeat(candidates, widths)][:, rows]
    is_continuous = bases[child].entropies is None
    responses = bases[child].responses[
        : 1 if is_continuous else N_TESTED_FUNCTIONS, rows
    ]
    residuals = compute_residuals(responses)
    if residuals.var() < MIN_RESIDUAL_FRACTION:
        return np.ones(len(candidates))
    paired = features[offsets[:MAX_PAIRED_CANDIDATES]]
    modifiers = np.vstack([modifiers, responses - residuals, paired])
    chi2 = [_compute_chi2(features, modifiers * r, weights) for r in residuals]
    if is_continuous:
        chi2.append(
            _compute_chi2(features, compute_residuals(np.abs(residuals)), weights)
        )
    n_tests = np.multiply(widths, sum(block.shape[1] for block in chi2))
    return n_tests * chdtrc(1, np.maximum.reduceat(np.hstack(chi2).max(1), offsets))


def _compute_chi2(left: Floats, right: Floats, weights: Floats) -> Floats:
    """Return the statistic for a zero mean of each product of two functions."""
    a, b, w = (array.astype(np.float32) for array in (left, right, weights))
    sums, variances = a * w @ b.T, a**2 * w @ (b**2).T
    return sums.astype(float) ** 2 / (variances + MIN_RESIDUAL_FRACTION)
