"""Maximum mutual information trees (Chow and Liu, 1968), with constraints."""

from collections.abc import Iterator, Sequence

import numpy as np

from .._model.graph import Graph
from .._model.records import Records
from .._model.types import Floats
from .constraints import Edge, Parents, StructureConstraints, add_parent
from .selection_bias import IndependenceTester


def learn_tree(
    records: Records,
    constraints: StructureConstraints,
    target: int | None = None,
    root: int | None = None,
) -> Graph:
    """Return the Chow-Liu tree, or with a `target`, tree-augmented naive Bayes."""
    parents = list(constraints.required.parents)
    # A variable with a required parent gets no other parent in the tree.
    fixed_parents = [set(required) - {target} for required in parents]

    def can_add_edge(u: int, v: int) -> bool:
        return constraints.permitted[u, v] and constraints.is_within_limits(
            v, (*parents[v], u)
        )

    variables = range(len(parents))
    for v in variables:
        if target is not None and target not in parents[v] and can_add_edge(target, v):
            parents[v] = add_parent(parents[v], target)
    allowed = np.array(
        [
            [not fixed_parents[v] and can_add_edge(u, v) for v in variables]
            for u in variables
        ]
    )
    given = () if target is None else (target,)
    allowed[list(given)] = allowed[:, list(given)] = False
    weights = np.where(allowed, _compute_mutual_information(records, given), -np.inf)
    for u, v in _iter_spanning_edges(weights, fixed_parents, root):
        parents[v] = add_parent(parents[v], u)
    return Graph(tuple(parents))


def _iter_spanning_edges(
    weights: Floats, fixed_parents: Sequence[set[int]], root: int | None
) -> Iterator[Edge]:
    """Yield a maximum spanning forest by Prim's algorithm; -inf forbids an edge."""
    n_variables = len(weights)
    # The preferred root is a variable whose edges the constraints direct outwards.
    priorities = np.isinf(weights).sum(0) - np.isinf(weights).sum(1)
    fixed = [u for parents in fixed_parents for u in parents]
    priorities += np.bincount(fixed, minlength=n_variables)
    if root is not None:
        priorities[root] = priorities.max() + 1
    best_weights = np.full(n_variables, -np.inf)
    best_parents, visited = np.zeros(n_variables, int), set[int]()
    while ready := [
        v
        for v in range(n_variables)
        if v not in visited and fixed_parents[v] <= visited
    ]:
        v = max(
            ready,
            key=lambda v: (bool(fixed_parents[v]), best_weights[v], priorities[v]),
        )
        if best_weights[v] > -np.inf:
            yield int(best_parents[v]), v
        visited.add(v)
        best_parents[weights[v] > best_weights] = v
        best_weights = np.maximum(best_weights, weights[v])


def _compute_mutual_information(records: Records, given: Parents) -> Floats:
    """Return each pair's conditional mutual information, from its available cases."""
    tester, variables = IndependenceTester(records), range(len(records.sizes))
    results = [tester.run_tests(v, given, variables) for v in variables]
    g2, dof, _, n_rows, _ = np.stack(results, 1)
    with np.errstate(divide="ignore", invalid="ignore"):
        # The estimate's bias is dof / (2 n_rows). Replace it with the bias for all the
        # rows, so that pairs with missing values are not favoured.
        information = (g2 - dof) / (2 * n_rows) + dof / (2 * records.weights.sum())
    return np.where(n_rows > 0, information.round(12), -np.inf)
