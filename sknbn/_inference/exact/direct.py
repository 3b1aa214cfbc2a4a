"""One marginal for one row, by bucket elimination (Dechter, 1999) in NumPy.

For a small query this is faster than planning and recording a contraction tree.
"""

import math
from collections import defaultdict
from typing import Any

import numpy as np

from ..._distributions.network import Network
from ..._model.evidence import Evidence
from ..._model.types import MISSING, Floats
from . import forward_backward
from .plan import QuerySignature, find_required_tables
from .tape import Axes
from .tree import find_elimination_order

# A query with a larger factor uses a contraction tree, whose products are faster.
MAX_TERMS = 2**14
# The maximum number of operands of `numpy.einsum`.
MAX_OPERANDS = 32


def compute_direct_marginal(
    network: Network, evidence: Evidence, target: int
) -> Floats | None:
    """Return the posterior, or None if the row is costly, impossible or underflows."""
    codes, sizes, scopes = evidence.codes[:, 0].tolist(), network.sizes, network.scopes
    observed = [v for v, code in enumerate(codes) if code != MISSING and sizes[v] > 1]
    soft_observed = frozenset(evidence.likelihoods)
    signature = QuerySignature(
        "marginals", (target,), frozenset(observed), frozenset(), soft_observed
    )
    ranks, last = list(network.get_derived(_rank_variables)), len(sizes)
    ranks[target] = last
    # By the first variable to be eliminated, the factors over each tuple of variables.
    buckets: dict[int, dict[Axes, Any]] = defaultdict(dict)

    def add_factor(values: Any, axes: Axes) -> None:
        bucket = buckets[min(map(ranks.__getitem__, axes), default=last)]
        bucket[axes] = bucket[axes] * values if axes in bucket else values

    def add_sliced_factor(values: Floats, scope: Axes) -> None:
        cells = [slice(None) if codes[u] == MISSING else codes[u] for u in scope]
        add_factor(
            values[tuple(cells)], tuple([u for u in scope if codes[u] == MISSING])
        )

    for v in find_required_tables(network, signature):
        add_sliced_factor(network.arrays[v], scopes[v])
    for v, likelihood in evidence.likelihoods.items():
        add_sliced_factor(likelihood[:, 0], (v,))
    while (rank := min(buckets, default=last)) < last:
        bucket = buckets.pop(rank)
        axes = sorted({u for scope in bucket for u in scope}, key=ranks.__getitem__)
        n_terms = math.prod(map(sizes.__getitem__, axes))
        if n_terms > MAX_TERMS or len(bucket) > MAX_OPERANDS:
            return None
        operands = [
            x
            for scope, values in bucket.items()
            for x in (values, [*map(axes.index, scope)])
        ]
        add_factor(np.einsum(*operands, range(1, len(axes))), tuple(axes[1:]))

    size, code = sizes[target], codes[target]
    joint = np.ones(size) if code == MISSING else np.eye(1, size, code)[0]
    for values in buckets[last].values():
        joint *= values
    return (
        joint[:, None] / total
        if (total := joint.sum()) > forward_backward.SAFE_TOTAL
        else None
    )


def _rank_variables(network: Network) -> list[int]:
    """Return each variable's rank in an elimination order for any evidence."""
    scopes = [frozenset((*scope, v)) for v, scope in enumerate(network.scopes)]
    return np.argsort(find_elimination_order(scopes, network.sizes)).tolist()
