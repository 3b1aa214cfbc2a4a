"""Backtracking through a forward pass, for exact sampling and MAP decoding.

The terms of an elimination step weight the configurations of its eliminated variables,
given the evidence and the remaining variables. Sampling by those weights in reverse
order is exact, and after max-product their argmax is the MAP.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from ..._model.random import compute_cdf, sample_from_cdf
from .forward_backward import ForwardBackwardPass
from .tape import Axes, Factor, Tape
from .tree import ROW


def backtrack_states(
    tree_pass: ForwardBackwardPass,
    rows: Tensor,
    generator: torch.Generator | None = None,
) -> dict[int, Tensor]:
    """Return each variable's states, with one draw for each index in `rows`.

    If `generator` is None, return the MAP states of the maximised variables.
    """
    tape, tree, states = tree_pass.tape, tree_pass.plan.tree, {ROW: rows}
    for node, *pair in reversed(list(tree.iterate_steps())):
        eliminated = tree.scopes[pair[0]] - tree.scopes[node]
        if not eliminated or not (generator or eliminated <= tree.maximised):
            continue
        axes, given = tuple(sorted(eliminated)), tuple(tree.scopes[node])
        # If draws outnumber the configurations, compute each one's terms only once.
        if shared := generator is not None and tape.count_cells(given) < len(rows):
            x, y = (tape.view_factor(tree_pass.factors[i], axes + given) for i in pair)
        else:
            x, y = (
                _slice_factor(tape, tree_pass.factors[i], axes, states) for i in pair
            )
        terms = tree_pass.semiring.times(x, y).reshape(tape.count_cells(axes), -1)
        if generator is None:
            joint = terms.max(0).indices
        else:
            cdf = compute_cdf(terms.softmax(0) if tree_pass.log else terms)
            if shared:
                cases = _find_cells(tape, Factor(cdf, given), states)
                cdf = cdf.gather(1, cases.expand(len(cdf), -1))
            joint = sample_from_cdf(cdf, generator)
        for v in axes[:0:-1]:
            states[v], joint = joint % tape.sizes[v], joint // tape.sizes[v]
        states[axes[0]] = joint
    del states[ROW]
    return states


def _slice_factor(
    tape: Tape, factor: Factor, axes: Axes, states: Mapping[int, Tensor]
) -> Tensor:
    """Return `factor` along `axes`, at each draw's states of its other axes."""
    strides, start = tape.get_strides(factor), _find_cells(tape, factor, states, axes)
    # Each column of this view is the slice that starts at one cell of the factor.
    shape, steps = [tape.sizes[a] for a in axes], [strides[a] for a in axes]
    last = sum((size - 1) * step for size, step in zip(shape, steps, strict=True))
    slices = factor.values.as_strided(
        [*shape, factor.values.numel() - last], [*steps, 1]
    )
    return slices.gather(-1, start.expand(*shape, -1)).view(-1, len(start))


def _find_cells(
    tape: Tape, factor: Factor, states: Mapping[int, Tensor], free: Axes = ()
) -> Tensor:
    """Return each draw's cell of a factor, at the first state of the free axes."""
    cells = torch.zeros_like(states[ROW])
    for axis, stride in tape.get_strides(factor).items():
        if axis not in free and tape.sizes[axis] > 1:
            cells.add_(states[axis], alpha=stride)
    return cells
