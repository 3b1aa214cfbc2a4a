"""A tree-structured CPT, which is constant between thresholds of its parents.

The tree is grown greedily. As in context-tree weighting (Willems et al., 1995), the
CPT is then averaged over all prunings of the tree, by their marginal likelihoods.
"""

import math
from collections.abc import Sequence

import numpy as np
from scipy.special import expit, gammaln

from .._model.types import Floats, Mask

# The concentration of a leaf's Dirichlet prior, whose mean is the child's marginal.
LEAF_CONCENTRATION = 1
# A branch ends after this many consecutive splits that lower the score, or this depth.
MAX_FAILED_SPLITS, MAX_DEPTH = 2, 12


def fit_tree_table(counts: Floats, is_ordinal: Sequence[bool]) -> tuple[Floats, float]:
    """Return the posterior mean and the log marginal likelihood.

    The counts and the table have an axis for each parent, and then the child's.
    """
    margin = counts.reshape(-1, counts.shape[-1]).sum(0) + 0.5
    return _grow_tree(
        counts,
        is_ordinal,
        LEAF_CONCENTRATION * margin / margin.sum(),
        MAX_FAILED_SPLITS,
        MAX_DEPTH,
    )


def _grow_tree(
    counts: Floats,
    is_ordinal: Sequence[bool],
    prior: Floats,
    failures_left: int,
    depth_left: int,
) -> tuple[Floats, float]:
    total = counts.reshape(-1, len(prior)).sum(0)
    leaf = np.broadcast_to(
        (total + prior) / (total.sum() + LEAF_CONCENTRATION), counts.shape
    )
    leaf_score = float(_compute_log_marginals(total, prior))
    is_pure = total.sum() - total.max() < 0.5
    if is_pure or counts.size == len(prior) or not (failures_left and depth_left):
        return leaf, leaf_score

    axes = [axis for axis, size in enumerate(counts.shape[:-1]) if size > 1]
    splits = [_find_best_split(counts, axis, is_ordinal[axis], prior) for axis in axes]
    score, n_candidates, axis, left = max(splits, key=lambda split: round(split[0], 9))
    failures_left = (
        MAX_FAILED_SPLITS
        if score - math.log(len(axes)) > leaf_score
        else failures_left - 1
    )
    table, split_score = np.empty(counts.shape), -math.log(len(axes) * n_candidates)
    for side in left, ~left:
        subtable, log_marginal = _grow_tree(
            counts.compress(side, axis),
            is_ordinal,
            prior,
            failures_left,
            depth_left - 1,
        )
        table.swapaxes(0, axis)[side] = subtable.swapaxes(0, axis)
        split_score += log_marginal
    table = leaf + expit(split_score - leaf_score) * (table - leaf)
    return table, np.logaddexp(split_score, leaf_score) - math.log(2)


def _find_best_split(
    counts: Floats, axis: int, is_ordinal: bool, prior: Floats
) -> tuple[float, int, int, Mask]:
    """Split an ordinal parent at a threshold, or a nominal one as one against rest.

    Returns the score, the number of candidate splits, `axis`, and one side's states.
    """
    margin = counts.sum(tuple(a for a in range(counts.ndim - 1) if a != axis))
    size = len(margin)
    sides = np.tri(size - 1, size) if is_ordinal or size == 2 else np.eye(size)
    scores = sum(
        _compute_log_marginals(side @ margin, prior) for side in (sides, 1 - sides)
    )
    best = np.round(scores, 9).argmax()
    return np.max(scores) - math.log(len(sides)), len(sides), axis, sides[best] > 0


def _compute_log_marginals(counts: Floats, prior: Floats) -> Floats:
    numerator = (gammaln(counts + prior) - gammaln(prior)).sum(-1)
    return (
        numerator
        - gammaln(counts.sum(-1) + LEAF_CONCENTRATION)
        + gammaln(LEAF_CONCENTRATION)
    )
