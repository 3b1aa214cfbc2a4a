r"""Look-ahead (twisting) functions that guide the particle filter.

Variables are drawn in one order. Once the first :math:`j` members of a family are
drawn, the others are summed out of its CPT :math:`\theta`, weighted by their belief
propagation messages :math:`\mu`:

.. math:: \psi_j(x_{1:j}) = \sum_{x_{j+1:k}} \theta(x_{1:k}) \prod_{i>j} \mu_i(x_i).

Drawing member :math:`j` scales a particle's weight by :math:`\psi_j / \psi_{j-1}`.
These ratios telescope to the CPT itself, so inaccurate messages add variance but no
bias (Lindsten, Helske and Vihola, 2018).
"""

import heapq
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._distributions.network import Network
from .states import StateLayout

# Messages are overconfident on a loopy graph, so the look-ahead is tempered: a state
# regains this fraction of its deficit from the best state. The cap preserves the effect
# of strong evidence.
TEMPERING_FRACTION, MAX_TEMPERING_BITS = 0.2, 3.0
TINY = 1e-300
#: Represents log2(0); minus infinity would give NaN in the ratios.
LOG_ZERO = -1e30


class Step(NamedTuple):
    """The indices for sampling one variable.

    A particle has a cell index for each CPT. The ratio of a state is at ``cell +
    state``, and the next cell is ``(cell + state) * scale + shift``.
    """

    variable: int
    size: int
    #: The CPTs that contain this variable; those with a sampled member come first.
    tables: Tensor
    scale: Tensor
    shift: Tensor
    #: The cells of the CPTs whose first member this is, equal for all particles.
    initial_cells: Tensor


class Stack(NamedTuple):
    """CPTs of equal shape, which are processed as one tensor."""

    #: Shaped (tables, joint states of the parents, states).
    values: Tensor
    #: The indices of the likelihoods of each CPT's child.
    state_indices: Tensor
    #: The indices of the messages, for each sampled member after the first.
    links: list[Tensor]
    are_leaves: bool


class LookAhead:
    """The sampling order, and the look-ahead ratios for each row.

    The ratios of a stack are stored in levels, one for each family member. A leaf is
    summed out instead of sampled (Rao-Blackwellization). A finished particle's cell is
    an index in `outcomes`: of a row of the CPT for a leaf, and otherwise of the one-hot
    vector of the sampled state.
    """

    def __init__(
        self,
        network: Network,
        states: StateLayout,
        links: Mapping[tuple[int, int], list[int]],
        n_auxiliary: int,
    ) -> None:
        self._device, sizes = states.state_variables.device, network.sizes
        families = [scope or (v,) for v, scope in enumerate(network.scopes)]
        parents = {u for family in families for u in family[:-1]}
        leaves = {v for v, family in enumerate(families) if family[1:]} - parents
        ranks = np.argsort(
            order := _find_sampling_order(families, n_auxiliary)
        ).tolist()
        members = [sorted(family, key=ranks.__getitem__) for family in families]
        drawn = [m[: len(m) - (v in leaves)] for v, m in enumerate(members)]
        by_shape = defaultdict(list)
        for v, family in enumerate(members):
            by_shape[tuple(sizes[u] for u in family), v in leaves].append(v)

        self.max_size = max(sizes[v] for v in order if v not in leaves)
        self.n_cells, self._stacks = 0, []
        outcomes, n_outcomes = [np.eye(self.max_size).ravel()], self.max_size**2
        first, updates = np.empty(len(sizes), int), defaultdict(list)
        for (shape, are_leaves), tables in by_shape.items():
            values = np.stack(
                [_transpose_table(network, v, members[v]) for v in tables]
            )
            lengths = len(tables) * np.cumprod(shape[: len(shape) - are_leaves])
            *starts, self.n_cells = (self.n_cells + np.cumsum([0, *lengths])).tolist()
            first[tables] = starts[0] + shape[0] * np.arange(len(tables))
            following = zip([*shape[1:], 0], [*starts[1:], n_outcomes], strict=False)
            for j, (scale, start) in enumerate(following):
                shift = start - starts[j] * scale
                for v in tables:
                    updates[drawn[v][j]].append((j == 0, v, scale, shift))
            if are_leaves:
                outcomes.append(values.ravel())
                n_outcomes += values.size
            message_indices = [
                [links[v, drawn[v][j]] for v in tables] for j in range(1, len(starts))
            ]
            self._stacks.append(
                Stack(
                    self._to_tensor(values.reshape(len(tables), -1, shape[-1])),
                    self._to_tensor([states.get_state_indices([v]) for v in tables]),
                    [*map(self._to_tensor, message_indices)],
                    are_leaves,
                )
            )

        self.outcomes = self._to_tensor(np.concatenate(outcomes))
        #: Each CPT's first cell, and the first and last steps that update it.
        self.first = self._to_tensor(first).int()
        self.steps = [
            self._make_step(v, sizes[v], updates[v]) for v in order if v not in leaves
        ]
        step_of = {step.variable: t for t, step in enumerate(self.steps)}
        self.first_steps, self.last_steps = (
            self._to_tensor([step_of[family[end]] for family in drawn])
            for end in (0, -1)
        )

    def __call__(self, likelihoods: Tensor, messages: Tensor) -> Tensor:
        """Return the log2 ratios, shaped (cells, rows)."""
        ratios = remaining = likelihoods.new_empty(self.n_cells, likelihoods.shape[1])
        for values, state_indices, links, are_leaves in self._stacks:
            lengths = [values.numel() // (values.shape[2] if are_leaves else 1)]
            for link in links[::-1]:
                lengths.insert(0, lengths[0] // link.shape[1])
            *levels, remaining = remaining.split(
                [*lengths, len(remaining) - sum(lengths)]
            )
            if are_leaves:
                last = levels[-1].view(*values.shape[:2], -1)
                torch.bmm(values, likelihoods[state_indices], out=last)
            else:
                last = levels[-1].view(*values.shape, -1)
                torch.mul(
                    values[..., None], likelihoods[state_indices][:, None], out=last
                )
            _compute_log_ratios(levels, [messages[link] for link in links])
        return ratios

    def _make_step(
        self, v: int, size: int, updates: list[tuple[bool, int, int, int]]
    ) -> Step:
        is_first, tables, scale, shift = self._to_tensor(sorted(updates)).T.contiguous()
        initial_cells = self.first[tables[is_first > 0], None] + self._to_tensor(
            range(size)
        )
        return Step(
            v, size, tables, scale.int()[:, None], shift.int()[:, None], initial_cells
        )

    def _to_tensor(self, values: object) -> Tensor:
        return torch.tensor(np.array(values), device=self._device)


def _compute_log_ratios(levels: Sequence[Tensor], messages: Sequence[Tensor]) -> None:
    """Sum each level into the previous one, then convert them to log2 ratios."""
    pairs = list(zip(levels, levels[1:], messages, strict=False))[::-1]
    for shorter, longer, message in pairs:
        n_tables, size, n_rows = message.shape
        terms = longer.view(n_tables, -1, size, n_rows).unbind(2)
        total = shorter.view_as(terms[0]).fill_(TINY)
        for term, weight in zip(terms, message[:, None].unbind(2), strict=True):
            total.addcmul_(term, weight)
    levels[-1].log2_().clamp_(min=LOG_ZERO)
    for shorter, longer, message in pairs:
        bits = shorter.log2_().view(len(message), -1, longer.shape[1])
        deficits = bits.amax(1, keepdim=True) - bits
        bits += deficits.mul_(TEMPERING_FRACTION).clamp_(max=MAX_TEMPERING_BITS)
        longer.view(len(shorter), -1, longer.shape[1]).sub_(shorter[:, None])


def _transpose_table(network: Network, v: int, members: Sequence[int]) -> np.ndarray:
    family, table = network.scopes[v] or (v,), np.atleast_1d(network.arrays[v])
    return table.transpose([family.index(u) for u in members])


def _find_sampling_order(
    families: Sequence[Sequence[int]], n_auxiliary: int
) -> list[int]:
    """Return a topological order that greedily completes families early.

    A variable without observed descendants is then sampled exactly from its CPT, and
    evidence reweights the particles as early as possible.

    The last `n_auxiliary` variables form chains. Their roots come first, and then their
    parents in chain order, so that each link is sampled right after its parent.
    Otherwise every particle may leave some positive finding without a cause.
    """
    children: list[list[int]] = [[] for _ in families]
    for *parents, v in families:
        for u in parents:
            children[u].append(v)
    n_pending = [len(family) - 1 for family in families]

    first_auxiliary = len(families) - n_auxiliary

    def get_priority(v: int) -> tuple[bool, float, int]:
        if len(families[v]) == 1 and max(children[v], default=0) >= first_auxiliary:
            return v < first_auxiliary, -math.inf, v
        return len(families[v]) == 1, -sum(0.5 ** n_pending[c] for c in children[v]), v

    # A priority only improves, so a variable's first heap entry is its current one.
    ready = sorted(get_priority(v) for v, n in enumerate(n_pending) if not n)
    order: dict[int, None] = {}
    while ready:
        if (v := heapq.heappop(ready)[-1]) not in order:
            order[v] = None
            for child in children[v]:
                n_pending[child] -= 1
            for u in {u for child in children[v] for u in families[child]}:
                if not n_pending[u] and u not in order:
                    heapq.heappush(ready, get_priority(u))
    return list(order)
