"""Gradient-boosted oblivious trees for one variable, with a member for each fold.

Trees represent the sharp thresholds that an MLP smooths over. An oblivious tree applies
one split to all nodes of a level (Prokhorenkova et al., 2018), so it can be grown by
matrix products. A row with a missing value is routed fractionally to both children.

The features are normal scores of shape (variables, rows), which are NaN if missing.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._model.binning import find_quantile_indices, sum_weights_by_value
from .._model.evidence import make_batch_slices
from .._model.random import sample_uniform
from .._model.serialization import check_loaded, check_loaded_array, stored
from .._model.types import MISSING, Floats, Integers
from .folds import Folds

DEPTH, LEARNING_RATE, L2_PENALTY = 5, 0.1, 2.0
# The quantiles of the candidate thresholds are denser in the tails, for rare classes.
QUANTILES = (1 - np.cos(np.linspace(0, np.pi, 193))) / 2
# Each level takes the best of this many random splits, on a subsample of the rows.
N_CANDIDATES, MAX_SPLIT_ROWS = 64, 2**13
EARLY_STOPPING_ROUNDS, MAX_TREES = 40, 400
# Bounds the number of trees times the number of logits in the training data.
MAX_WORK = 2**27
TREE_BATCH_SIZE = 8


@stored("Trees", "target", "variables", "splits", "leaves", "importances")
@dataclass(frozen=True)
class BoostedTrees:
    """Trees whose leaf values are added to the log-frequencies of `target`."""

    target: int
    #: The variable of each split, of shape (trees, members, depth).
    variables: Integers
    #: On a further axis: the bounds of the split's interval, and the fraction inside.
    splits: Floats
    #: Of shape (trees, members, states, leaves).
    leaves: Floats
    #: Each variable's fraction of the total gain.
    importances: Floats

    def predict_logits(self, normal_scores: Tensor) -> Tensor:
        """Return the sums of leaf values, of shape (members, states, rows)."""
        variables, splits, leaves = (
            torch.tensor(array, device=normal_scores.device)
            for array in (self.variables, self.splits, self.leaves)
        )
        logits = normal_scores.new_zeros(*leaves.shape[1:3], normal_scores.shape[1])
        for batch in make_batch_slices(len(leaves), TREE_BATCH_SIZE):
            membership = _route_rows(normal_scores, variables[batch], splits[batch])
            logits += (leaves[batch] @ membership).sum(0)
        return logits

    def check_shapes(self, sizes: tuple[int, ...]) -> None:
        """Raise `ValueError` unless the trees match the model's variables."""
        indices, shape = np.append(self.variables, self.target), self.variables.shape
        check_loaded(
            self.variables.dtype == np.int64
            and len(shape) == 3
            and np.isin(indices, range(len(sizes))).all(),
            f"The trees' variables must be int64 indices below {len(sizes)}, with 3 "
            f"axes; got {np.unique(indices)} of shape {shape}.",
        )
        leaf_shape = [*shape[:2], sizes[self.target], 2 ** shape[2]]
        check_loaded_array(self.splits, [*shape, 3], "The trees' splits")
        check_loaded_array(self.leaves, leaf_shape, "The trees' leaves")
        check_loaded_array(
            self.importances, [len(sizes)], "The trees' importances", minimum=0
        )


def fit_boosted_trees(
    folds: Folds[Any], normal_scores: Tensor, target: int, generator: torch.Generator
) -> BoostedTrees | None:
    """Run Newton boosting on each fold; return None if no tree lowers held-out loss."""
    variables, splits, sampling_weights = _list_candidate_splits(
        folds, normal_scores, target
    )
    if not len(variables):
        return None
    codes, size = folds.rows.codes[target], folds.rows.sizes[target]
    one_hot = normal_scores.new_tensor(codes == np.arange(size)[:, None])
    train_weights, held_out_weights = (
        normal_scores.new_tensor(weights * (codes != MISSING))[:, None]
        for weights in (folds.train_weights, folds.held_out_weights)
    )
    counts = (train_weights * one_hot).sum(2, keepdim=True) + 0.5
    logits = counts.log().repeat(1, 1, len(codes))
    max_trees = min(MAX_TREES, MAX_WORK // logits.numel() + 1)
    trees: list[tuple[Tensor, Tensor, Tensor]] = []
    best_loss, n_trees = np.inf, 0
    while True:
        log_proba = logits.log_softmax(1)
        if (loss := -float((log_proba * one_hot * held_out_weights).sum())) < best_loss:
            best_loss, n_trees = loss, len(trees)
        if len(trees) >= min(n_trees + EARLY_STOPPING_ROUNDS, max_trees):
            break
        p = log_proba.exp_()
        gradients, hessians = (one_hot - p) * train_weights, p * (1 - p) * train_weights
        rows = torch.randperm(len(codes), generator=generator, device=p.device)
        rows = rows[:MAX_SPLIT_ROWS]
        derivatives = torch.cat([gradients, hessians.mean(1, keepdim=True)], 1)
        # Weighted sampling without replacement (Efraimidis and Spirakis, 2006).
        keys = (
            sample_uniform(generator, DEPTH, len(variables)).log_() / sampling_weights
        )
        sampled = keys.topk(min(N_CANDIDATES, len(variables))).indices
        inside = _evaluate_splits(
            normal_scores[:, rows], variables[sampled], splits[sampled]
        )
        best, gains = _select_splits(derivatives[..., rows], inside)
        selected = sampled.gather(1, best).T
        membership = _route_rows(normal_scores, variables[selected], splits[selected])
        leaves = gradients @ membership.mT / (hessians @ membership.mT + L2_PENALTY)
        logits.baddbmm_(leaves.mul_(LEARNING_RATE), membership)
        trees.append((selected, leaves, gains.T))
    if not n_trees:
        return None
    selected, leaves, gains = map(torch.stack, zip(*trees[:n_trees], strict=True))
    indices = variables[selected].cpu().numpy()
    totals = np.bincount(indices.ravel(), gains.cpu().flatten(), len(normal_scores))
    arrays = splits[selected].cpu().numpy(), leaves.cpu().numpy()
    return BoostedTrees(target, indices, *arrays, totals / (totals.sum() or 1))


def _list_candidate_splits(
    folds: Folds[Any], normal_scores: Tensor, target: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Return `variables` and `splits` as in `BoostedTrees`, and sampling weights."""
    variables, splits, sampling_weights = [], [np.empty((0, 3))], []
    bound = np.finfo(np.float32).max  # saved arrays must be finite
    for v, column in enumerate(normal_scores.cpu().double().numpy()):
        values, weights = sum_weights_by_value(column, folds.rows.weights)
        if v == target or len(values) < 2:
            continue
        edges = np.r_[-bound, (values[:-1] + values[1:]) / 2, bound]
        lower = np.setdiff1d(find_quantile_indices(weights, QUANTILES) + 1, len(values))
        # A categorical variable also gets one-versus-rest splits.
        one_vs_rest_starts = lower[:0] if v in folds.rows.numbers else lower[:-1]
        starts, stops = (
            np.r_[lower, one_vs_rest_starts],
            np.r_[0 * lower + len(values), one_vs_rest_starts + 1],
        )
        cdf = np.r_[0, weights.cumsum()] / weights.sum()
        splits.append(np.c_[edges[starts], edges[stops], cdf[stops] - cdf[starts]])
        variables += [v] * len(starts)
        # Uniform sampling would rarely select a variable that has few splits.
        sampling_weights += [len(starts) ** -0.5] * len(starts)
    indices = normal_scores.new_tensor(variables, dtype=torch.long)
    return (
        indices,
        normal_scores.new_tensor(np.vstack(splits)),
        normal_scores.new_tensor(sampling_weights),
    )


def _evaluate_splits(
    normal_scores: Tensor, variables: Tensor, splits: Tensor
) -> Tensor:
    """Return the fraction of each row inside each split, of shape (..., rows)."""
    values, (low, high, fraction) = (
        normal_scores[variables],
        splits[..., None].unbind(-2),
    )
    return torch.where(values.isnan(), fraction, (values > low) & (values <= high))


def _route_rows(normal_scores: Tensor, variables: Tensor, splits: Tensor) -> Tensor:
    """Return the fraction of each row in each leaf, of shape (..., leaves, rows)."""
    inside = _evaluate_splits(normal_scores, variables, splits)
    membership = torch.ones_like(inside[..., :1, :])
    for level in inside.split(1, -2):
        membership = _split_nodes(membership, level)
    return membership


def _split_nodes(membership: Tensor, inside: Tensor) -> Tensor:
    left = membership * inside
    return torch.cat([left, membership - left], -2)


def _select_splits(derivatives: Tensor, candidates: Tensor) -> tuple[Tensor, Tensor]:
    """Return each level's best candidate and its gain, of shape (depth, members).

    `derivatives` holds each member's gradients, followed by their mean Hessian.
    """

    def score_nodes(sums: Tensor) -> Tensor:
        return (sums[:, :, :-1].square().sum(2) / (sums[:, :, -1] + L2_PENALTY)).sum(1)

    membership, levels = torch.ones_like(derivatives[:, :1]), []
    for inside in candidates:
        terms = membership[:, :, None] * derivatives[:, None]
        parent, left = terms.sum(3, keepdim=True), terms @ inside.T
        gains = score_nodes(left) + score_nodes(parent - left) - score_nodes(parent)
        gain, best = gains.max(1)
        membership = _split_nodes(membership, inside[best, None])
        levels.append((best, gain.clamp(min=0)))
    best, gains = map(torch.stack, zip(*levels, strict=True))
    return best, gains
