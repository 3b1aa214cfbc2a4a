"""Loopy belief propagation (Pearl, 1988), as torch modules with sparse matrices."""

import math
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy import sparse
from scipy.sparse.csgraph import connected_components, dijkstra
from torch import Tensor, nn
from torch.nn.functional import embedding_bag

from ..._distributions.network import Network
from ..._model.configurations import enumerate_states
from .states import StateLayout

# Messages are base-2 logarithms, since exp2 is twice as fast as exp. They are kept
# finite so that each can be divided out of a belief. By dtype: the minimum log-message,
# and the minimum product of messages.
FLOORS = {torch.float32: (-26.0, 1e-30), torch.float64: (-300.0, 1e-300)}
# The penalty in bits for a state that the evidence excludes.
EXCLUSION_BITS = 1e6
# Updating the CPTs in sequential blocks about halves the number of rounds.
N_BLOCKS = 3
MAX_ROUNDS = 64
# A row has converged once no log-belief changes by `CONVERGENCE_NATS` in a round. The
# round limit is the graph's diameter plus `EXTRA_ROUNDS`.
CONVERGENCE_NATS, EXTRA_ROUNDS = 0.5, 16
# Loops double-count evidence, which can suppress a posterior mode. The final messages
# restore up to this many of the bits that a state lost after the first round.
MAX_RESTORED_BITS = 5.0
# A belief that drops by more than this many bits has collapsed.
COLLAPSE_BITS = 10.0


class PropagationResult(NamedTuple):
    """The final state of belief propagation; the last axis is the rows."""

    log_beliefs: Tensor
    #: Variable-to-factor messages, indexed by `get_message_indices`, with up to
    #: `MAX_RESTORED_BITS` restored.
    messages: Tensor
    #: The same messages before the first round.
    initial_messages: Tensor
    #: The rows in which a belief collapsed, by strong evidence or by double-counting.
    collapsed: Tensor


class SparseMatrix(nn.Module):
    """A fixed sparse matrix; `embedding_bag` is torch's fastest product with one."""

    def __init__(self, matrix: sparse.sparray, dtype: torch.dtype) -> None:
        super().__init__()
        csr = sparse.csr_array(matrix)
        self.columns = nn.Buffer(torch.tensor(csr.indices).long(), persistent=False)
        self.starts = nn.Buffer(torch.tensor(csr.indptr[:-1]).long(), persistent=False)
        self.values = nn.Buffer(torch.tensor(csr.data).to(dtype), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        return embedding_bag(
            self.columns, x, self.starts, mode="sum", per_sample_weights=self.values
        )


class MessageUpdateBlock(nn.Module):
    r"""A block of CPTs whose factor-to-variable messages are updated in parallel.

    A message is a vector over one variable's states, and all are concatenated. With a
    family split into two halves, its CPT is a matrix :math:`\theta_{lr}`, and

    .. math:: P(l) \propto q_l \sum_r \theta_{lr} q_r,

    where :math:`q` is the product of the messages into a half. So it takes four sparse
    products however many tables there are, and one exponential for each state of a
    half rather than for each cell of a table.
    """

    def __init__(
        self,
        network: Network,
        states: StateLayout,
        variables: Sequence[int],
        dtype: torch.dtype,
    ) -> None:
        super().__init__()
        self.min_bits, self.tiny = FLOORS[dtype]
        #: The (table, variable) of each message.
        self.pairs = [(v, u) for v in variables for u in network.scopes[v]]
        splits = [_split_family(network, v) for v in variables]
        halves = [half for left, right, _ in splits for half in (left, right)]
        matrices = [sparse.bmat([[None, m], [m.T, None]]) for *_, m in splits]
        encodings = [
            _encode_configurations([network.sizes[u] for u in half]) for half in halves
        ]
        message_variables = [u for _, u in self.pairs]

        self.links = StateLayout([network.sizes[u] for u in message_variables])
        state_indices = states.get_state_indices(
            message_variables[link] for link in self.links.order
        )
        indices = self.links.get_state_indices(range(len(message_variables)))
        multiply = sparse.block_diag(encodings, "csc")[:, np.argsort(indices)]
        collect = sparse.eye_array(len(states), format="csc")[:, state_indices]
        self.multiply, self.cross, self.marginalize, self.collect = (
            SparseMatrix(matrix, dtype)
            for matrix in (multiply, sparse.block_diag(matrices), multiply.T, collect)
        )
        self.state_indices = nn.Buffer(torch.tensor(state_indices), persistent=False)
        self.initial_messages = nn.Buffer(
            torch.zeros(len(state_indices), 1, dtype=dtype), persistent=False
        )

    def forward(self, beliefs: Tensor, sent: Tensor) -> Tensor:
        """Return new messages, and replace `sent` by them in `beliefs`, in place."""
        incoming = self.compute_incoming(beliefs, sent)
        products = self.multiply(incoming).clamp_(min=math.log2(self.tiny)).exp2_()
        marginals = self.marginalize(self.cross(products).mul_(products))
        messages = marginals.add_(self.tiny).log2_().sub_(incoming)
        beliefs.add_(self.collect(torch.sub(messages, sent, out=incoming)))
        return messages

    def compute_incoming(self, beliefs: Tensor, sent: Tensor) -> Tensor:
        """Return variable-to-factor messages: each belief without the factor's part."""
        incoming = beliefs.index_select(0, self.state_indices).sub_(sent)
        for group in self.links.split_by_size(incoming):
            group.sub_(group.amax(1, keepdim=True))
        return incoming.clamp_(min=self.min_bits)


class BeliefPropagation(nn.Module):
    """Approximate log-posteriors, in time linear in the size of the CPTs.

    On a polytree they converge to the exact values. `forward` runs `n_rounds` for every
    row, and `run_until_converged` stops each row separately.
    """

    blocks: Any

    def __init__(self, network: Network, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.n_rounds = MAX_ROUNDS
        self.max_rounds = EXTRA_ROUNDS + _bound_diameter(network)
        self.min_bits, tiny = FLOORS[dtype]
        self.states = StateLayout(network.sizes)
        blocks = [
            MessageUpdateBlock(network, self.states, block, dtype)
            for block in _partition_tables(network)
        ]
        self.blocks = nn.ModuleList(blocks)
        #: The approximate number of array elements in memory for one row.
        self.cells = 8 * len(self.states) + sum(
            4 * len(block.state_indices) + 2 * len(block.cross.starts)
            for block in blocks
        )
        priors = [
            network.tables[v][0]
            if len(network.scopes[v]) <= 1
            else np.ones(network.sizes[v])
            for v in self.states.order
        ]
        bits = np.log2(np.concatenate(priors) + tiny)
        beliefs = torch.tensor(bits[:, None]).to(dtype)
        # Start from the fixed point without evidence, which saves rounds on each query.
        for _ in range(2 * MAX_ROUNDS):
            for block in self.blocks:
                block.initial_messages = block(beliefs, block.initial_messages)
        self.initial_beliefs = nn.Buffer(beliefs, persistent=False)

    def forward(self, evidence: Tensor) -> Tensor:
        beliefs = next(islice(self._iterate_beliefs(evidence), self.n_rounds, None))
        return self._normalize_beliefs(beliefs)

    def run_until_converged(self, likelihoods: Tensor) -> PropagationResult:
        """Propagate `likelihoods`, shaped (states, rows), until each row converges."""
        beliefs = (
            likelihoods.log2().clamp_(min=-EXCLUSION_BITS).add_(self.initial_beliefs)
        )
        sent = [block.initial_messages for block in self.blocks]
        rows = torch.arange(beliefs.shape[1], device=beliefs.device)
        last, peaks = (
            self._normalize_beliefs(beliefs),
            torch.full_like(beliefs, -torch.inf),
        )
        initial_messages, finished = self._compute_incoming(beliefs, sent).exp2_(), []
        for n in range(1, self.max_rounds + 1):
            sent = [b(beliefs, old) for b, old in zip(self.blocks, sent, strict=True)]
            current = self._normalize_beliefs(beliefs)
            if n > 1:
                torch.maximum(peaks, current, out=peaks)
            is_active = last.sub_(current).abs_().amax(0) > CONVERGENCE_NATS
            is_active &= n < self.max_rounds
            state = [rows, current, peaks, beliefs, *sent]
            if not is_active.all():
                finished.append(_select_columns(state, ~is_active))
                state = _select_columns(state, is_active)
            rows, last, peaks, beliefs, *sent = state
            if not len(rows):
                break
        rows, *state = (torch.cat(parts, -1) for parts in zip(*finished, strict=True))
        last, peaks, beliefs, *sent = (part[:, rows.argsort()] for part in state)
        lost = (peaks - last).div_(math.log(2)).clamp_(min=0)
        collapsed = lost.amax(0) > COLLAPSE_BITS
        lost = torch.cat(
            [last[:0], *(lost[block.state_indices] for block in self.blocks)]
        )
        restored = self._compute_incoming(beliefs, sent).add_(
            lost.clamp_(max=MAX_RESTORED_BITS)
        )
        return PropagationResult(
            last, restored.clamp_(max=0).exp2_(), initial_messages, collapsed
        )

    def get_message_indices(self) -> dict[tuple[int, int], list[int]]:
        """Return the indices of the message for each (CPT, variable) pair."""
        indices, start = {}, 0
        for block in self.blocks:
            for link, pair in enumerate(block.pairs):
                indices[pair] = [
                    start + index for index in block.links.get_state_indices([link])
                ]
            start += len(block.state_indices)
        return indices

    def count_required_rounds(self, evidence: Tensor, tolerance: float) -> int:
        """Return the first round whose mean error from the last is in `tolerance`."""
        weights = (evidence == 0) / (evidence == 0).sum().clamp(min=1)

        def iterate_marginals(first: int) -> Iterator[Tensor]:
            rounds = islice(self._iterate_beliefs(evidence), first, MAX_ROUNDS + 1)
            return (
                self._normalize_beliefs(beliefs).exp_().mul_(weights)
                for beliefs in rounds
            )

        before_last, last = iterate_marginals(MAX_ROUNDS - 1)
        # Messages may oscillate on short loops, so allow for the last round's change.
        threshold = tolerance + last.dist(before_last, 1)
        return next(
            n
            for n, a in enumerate(iterate_marginals(0))
            if a.dist(last, 1) <= threshold
        )

    def _compute_incoming(self, beliefs: Tensor, sent: Sequence[Tensor]) -> Tensor:
        bits = (
            t.compute_incoming(beliefs, s)
            for t, s in zip(self.blocks, sent, strict=True)
        )
        return torch.cat([beliefs[:0], *bits])

    def _iterate_beliefs(self, evidence: Tensor) -> Iterator[Tensor]:
        beliefs = torch.add(
            self.initial_beliefs, evidence.clamp(max=0), alpha=EXCLUSION_BITS
        )
        sent = [block.initial_messages for block in self.blocks]
        while True:
            yield beliefs
            sent = [b(beliefs, old) for b, old in zip(self.blocks, sent, strict=True)]

    def _normalize_beliefs(self, beliefs: Tensor) -> Tensor:
        nats = math.log(2)
        log_beliefs = self.states.log_softmax(beliefs * nats)
        return log_beliefs.clamp_(min=self.min_bits * nats)


def _select_columns(tensors: Sequence[Tensor], mask: Tensor) -> list[Tensor]:
    columns = torch.nonzero(mask)[:, 0]
    return [t.gather(-1, columns.expand(*t.shape[:-1], -1)) for t in tensors]


def _bound_diameter(network: Network) -> int:
    """Return an upper bound on the diameter of the graph's skeleton."""
    n = len(network.sizes)
    edges = np.array(network.graph.edges, np.int32).reshape(-1, 2)
    graph = sparse.csr_array((np.ones(len(edges)), tuple(edges.T)), (n, n))
    _, components = connected_components(graph, directed=False)
    _, starts = np.unique(components, return_index=True)
    return 2 * int(dijkstra(graph, False, starts, min_only=True).max())


def _partition_tables(network: Network) -> list[list[int]]:
    """Partition the non-root CPTs, with neighbours in different blocks if possible."""
    blocks: list[list[int]] = [[] for _ in range(N_BLOCKS)]
    n_uses = np.zeros((len(network.sizes), N_BLOCKS))
    for v in network.graph.order:
        if len(family := list(network.scopes[v])) > 1:
            block = np.lexsort(([len(t) for t in blocks], n_uses[family].sum(0)))[0]
            blocks[block].append(v)
            n_uses[family, block] += 1
    return [block for block in blocks if block]


def _split_family(
    network: Network, v: int
) -> tuple[Sequence[int], Sequence[int], sparse.sparray]:
    """Split a family so that its CPT, as a matrix, is closest to square."""
    family, table = network.scopes[v], network.tables[v]
    heights = np.cumprod([network.sizes[u] for u in family[:-1]])
    best = int(np.argmin(heights + table.size / heights))
    matrix = sparse.coo_array(table.reshape(heights[best], -1))
    return family[: best + 1], family[best + 1 :], matrix


def _encode_configurations(sizes: Sequence[int]) -> sparse.sparray:
    """Return the one-hot encoding of each configuration of variables of `sizes`."""
    columns = (enumerate_states(sizes) + np.cumsum([0, *sizes])[:-1, None]).T
    rows = np.arange(len(columns)).repeat(len(sizes))
    shape = len(columns), sum(sizes)
    return sparse.coo_array((np.ones(columns.size), (rows, columns.ravel())), shape)
