"""Message passing on a contraction tree, for a chunk of rows.

The forward pass (collect) computes P(evidence). The backward pass (distribute) computes
its derivative by each leaf, and a leaf times its derivative is a posterior (Darwiche,
2003): a marginal for an evidence leaf, and expected counts for a CPT. With max-product,
the forward pass computes the probability of the MAP completion.
"""

from collections.abc import Collection, Iterator, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ..._distributions.network import Network
from ..._model.evidence import Evidence
from ..._model.types import Floats
from .plan import Leaf, Plan
from .tape import LOG_MAX, LOG_SUM, SUM, Factor, Tape
from .tree import ROW

# Every factor and derivative is at most 1, so underflow changes a total by about 1e-308
# at most. That is negligible above this bound, so messages need no rescaling. Rows
# below it are run again in log space.
SAFE_TOTAL = 1e-250
# The penalty in nats for higher codes in a maximum. It exceeds rounding error, so every
# plan breaks ties identically.
TIE_BREAK = 1e-10


class ForwardBackwardPass:
    """Runs a plan on chunks of `n_rows`, replaying the kernel calls of the first.

    Attributes
    ----------
    factors : dict
        The value of each node of the tree.
    is_valid : Tensor of shape (rows,)
        The rows with a valid result in the last run. The others may have underflowed,
        or in log space are impossible.
    marginals : Tensor of shape (states of the targets, rows)
    """

    def __init__(
        self,
        network: Network,
        plan: Plan,
        n_rows: int,
        device: torch.device,
        log: bool,
        replayable: bool,
    ) -> None:
        self.network, self.plan, self.log = network, plan, log
        self.tape = Tape([*network.sizes, n_rows], device, replayable)
        self.semiring = LOG_SUM if log else SUM
        signature = plan.signature

        input_variables = sorted(
            {*signature.targets, *(v for x in plan.leaves for v in x.sliced)}
        )
        self._input_variables = np.array(input_variables, np.intp)
        self._codes = torch.zeros(
            len(input_variables), n_rows, dtype=torch.long, device=device
        )
        self._columns = dict(zip(input_variables, self._codes, strict=True))
        self._weights = self.tape.allocate_factor((ROW,)).values
        self._indices: dict[int, Tensor] = {}
        self._counts: dict[int, Factor] = {}
        self._derivatives: list[tuple[int, Leaf, Factor]] = []
        self._indicators: dict[int, Tensor] = {}
        self._likelihoods = {
            v: self._weights.new_ones(network.sizes[v], n_rows)
            for v in signature.soft_observed
        }
        self.factors: dict[int, Factor] = {}
        self._recorded = False

    def run_chunk(self, evidence: Evidence, weights: Floats | None = None) -> None:
        """Run one chunk. A short chunk is padded by earlier rows with zero weight."""
        n_rows = len(evidence)
        self._codes[:, :n_rows] = torch.from_numpy(
            evidence.codes[self._input_variables]
        )
        for v, likelihood in self._likelihoods.items():
            likelihood[:, :n_rows] = torch.from_numpy(evidence.likelihoods[v])
        if weights is not None:
            self._weights.zero_()[:n_rows] = torch.tensor(weights)
        if self._recorded:
            self.tape.replay_calls()
        else:
            self._record_plan()

    def log_likelihood(self) -> Tensor:
        """Return log P(evidence) for each row of the last run."""
        return (self._totals if self.log else self._totals.log()).sum(0)

    def add_counts(self, totals: Sequence[Floats]) -> None:
        """Add the expected counts of the valid rows of all runs to `totals`."""
        for v, counts in self._counts.items():
            view = self.tape.view_factor(
                counts._replace(values=counts.values.cpu()), self.network.scopes[v]
            )
            totals[v].reshape(view.shape)[...] += view.numpy()

    def compute_derivatives(self) -> Iterator[tuple[Leaf, Tensor]]:
        """Yield each CPT leaf with its log-derivative in the last run.

        Each tensor is shaped (rows, *free variables).
        """
        totals = self._totals if self.log else self._totals.log()
        for root, leaf, derivative in self._derivatives:
            values = self.tape.view_factor(derivative, (*leaf.free, ROW))
            # Not computed by subtraction, since this root's total may be zero.
            others = totals[:root].sum(0) + totals[root + 1 :].sum(0)
            yield leaf, ((values if self.log else values.log()) + others).movedim(-1, 0)

    def close(self) -> None:
        """Free the buffers now, even if the caller still has a reference."""
        self.__dict__.clear()

    def _record_plan(self) -> None:
        plan, tree, n_rows = self.plan, self.plan.tree, len(self._weights)
        # Shifted so that `MISSING` is an index too.
        shifted = torch.empty_like(self._codes)
        self.tape.record_call(torch.add, self._codes, 1, out=shifted)
        self._shifted = dict(zip(self._columns, shifted, strict=True))

        self.factors = {
            i: self._record_leaf(i, leaf) for i, leaf in enumerate(plan.leaves)
        }
        for node, left, right in tree.iterate_steps():
            x, y, scope = self.factors[left], self.factors[right], tree.scopes[node]
            maximum = not tree.maximised.isdisjoint(tree.scopes[left] - scope)
            semiring = LOG_MAX if maximum else self.semiring
            self.factors[node] = self.tape.contract_factors(x, y, scope, semiring)
        self._record_totals(n_rows)
        if plan.signature.goal == "marginals":
            self._record_marginals(n_rows)
        elif plan.signature.goal == "counts":
            self._record_counts()
        elif plan.signature.goal == "derivatives":
            self._record_derivatives()
        self._recorded = True

    def _record_leaf(self, node: int, leaf: Leaf) -> Factor:
        """Record the calls that compute a leaf's factor."""
        tape, size = self.tape, self.network.sizes[leaf.variable]
        if leaf.kind == "evidence":
            return self._record_evidence_leaf(leaf)
        if leaf.kind == "uniform":
            table = np.full(size, 1 / size)
        else:
            scope = self.network.scopes[leaf.variable]
            table = self.network.arrays[leaf.variable]
            table = table.transpose([scope.index(v) for v in leaf.free + leaf.sliced])
        values = torch.from_numpy(table.flatten()).to(tape.device)
        values = values.log_() if self.log else values
        if not leaf.sliced:
            return Factor(values, leaf.free)
        index = self._columns[leaf.sliced[0]]
        for v in leaf.sliced[1:]:
            index, high = torch.empty_like(index), index
            tape.record_call(
                torch.add, self._columns[v], high, alpha=tape.sizes[v], out=index
            )
        self._indices[node] = index
        factor, n_cells = (
            tape.allocate_factor((*leaf.free, ROW)),
            tape.count_cells(leaf.free),
        )
        self._record_gather(
            values.view(n_cells, -1), index, factor.values.view(n_cells, -1)
        )
        return factor

    def _record_evidence_leaf(self, leaf: Leaf) -> Factor:
        """Record the calls that compute an evidence leaf's factor."""
        tape, v = self.tape, leaf.variable
        factor = tape.allocate_factor((v, ROW))
        weights = factor.values.view(tape.sizes[v], -1)
        self._record_indicator(v, weights)
        if v in self._likelihoods:
            tape.record_call(weights.mul_, self._likelihoods[v])
        if v in self.plan.tree.maximised:
            # The rate differs by variable, so that different MAP states never tie.
            penalties = np.linspace(0, TIE_BREAK * (2 + np.sin(v)), len(weights))
            tape.record_call(
                weights.mul_, torch.tensor(1 - penalties[:, None], device=tape.device)
            )
        if not leaf.free:
            factor = tape.allocate_factor((ROW,))
            tape.record_call(torch.sum, weights, 0, out=factor.values)
        if self.log:
            tape.record_call(factor.values.log_)
        return factor

    def _record_indicator(self, variable: int, out: Tensor) -> None:
        """Record 1 for each state that a row's code allows, and 0 for the rest."""
        size = len(out)
        if size not in self._indicators:
            allowed = np.hstack([np.ones((size, 1)), np.eye(size)])
            self._indicators[size] = torch.from_numpy(allowed).to(out.device)
        self._record_gather(self._indicators[size], self._shifted[variable], out)

    def _record_gather(self, table: Tensor, index: Tensor, out: Tensor) -> None:
        self.tape.record_call(torch.gather, table, 1, index.expand_as(out), out=out)

    def _record_totals(self, n_rows: int) -> None:
        roots = [self.factors[root].values for root in self.plan.tree.roots]
        # The extra total of 1 supports a plan with no factors.
        roots.append(torch.full_like(self._weights, 0 if self.log else 1))
        self._totals = self._weights.new_empty(len(roots), n_rows)
        self.is_valid = torch.empty_like(self._weights, dtype=torch.bool)
        min_total = torch.empty_like(self._weights)
        self.tape.record_call(torch.stack, roots, out=self._totals)
        self.tape.record_call(torch.amin, self._totals, 0, out=min_total)
        bound = -torch.inf if self.log else SAFE_TOTAL
        self.tape.record_call(torch.gt, min_total, bound, out=self.is_valid)

    def _record_marginals(self, n_rows: int) -> None:
        targets, record = self.plan.signature.targets, self.tape.record_call
        sizes = [self.network.sizes[v] for v in targets]
        self.marginals = self._weights.new_empty(sum(sizes), n_rows)
        outputs = dict(zip(targets, self.marginals.split(sizes), strict=True))
        required = {
            node: outputs.pop(leaf.variable)
            for node, leaf in enumerate(self.plan.leaves)
            if leaf.kind == "evidence" and leaf.free and leaf.variable in outputs
        }
        for variable, out in outputs.items():
            self._record_indicator(variable, out)
        total = torch.empty_like(self._weights)
        seeds = torch.full_like(self._totals, 0 if self.log else 1)
        for node, joint in self._record_backward(required, seeds):
            out = required[node]
            values = joint.values.view_as(out)
            if self.log:
                record(torch.softmax, values, 0, out=out)
            else:
                record(torch.sum, values, 0, out=total)
                record(torch.div, values, total, out=out)

    def _record_counts(self) -> None:
        tape, leaves = self.tape, self.plan.leaves
        seeds = torch.empty_like(self._totals)
        tape.record_call(
            _compute_seeds, self._weights, self._totals, self.is_valid, self.log, seeds
        )
        tables = {node for node, leaf in enumerate(leaves) if leaf.kind == "table"}
        for node, joint in self._record_backward(tables, seeds):
            leaf = leaves[node]
            free = tuple(axis for axis in joint.axes if axis != ROW)
            counts = seeds.new_zeros(
                tape.count_cells(free), tape.count_cells(leaf.sliced)
            )
            self._counts[leaf.variable] = Factor(counts, free + leaf.sliced)
            values = joint.values.view(len(counts), -1)
            if self.log:
                tape.record_call(values.exp_)
            if leaf.sliced:
                tape.record_call(
                    counts.scatter_add_,
                    1,
                    self._indices[node].expand_as(values),
                    values,
                )
            else:
                tape.record_call(counts.add_, values)

    def _record_derivatives(self) -> None:
        leaves, tree = self.plan.leaves, self.plan.tree
        tables = {node for node, leaf in enumerate(leaves) if leaf.kind == "table"}
        roots = {root: i for i, root in enumerate(tree.roots)}
        for node, left, right in reversed(list(tree.iterate_steps())):
            roots[left] = roots[right] = roots[node]
        seeds = torch.full_like(self._totals, 0 if self.log else 1)
        for node, derivative in self._record_backward(
            tables, seeds, derivative_only=True
        ):
            self._derivatives.append((roots[node], leaves[node], derivative))

    def _record_backward(
        self, leaves: Collection[int], seeds: Tensor, derivative_only: bool = False
    ) -> Iterator[tuple[int, Factor]]:
        """Record the backward pass, and yield each of `leaves` times its derivative.

        If `derivative_only`, yield each row's derivative instead, in a separate buffer.
        """
        tape, tree, factors = self.tape, self.plan.tree, self.factors
        contract = partial(tape.contract_factors, semiring=self.semiring)
        required, roots = set(leaves), set(tree.roots)
        for node, left, right in tree.iterate_steps():
            if left in required or right in required:
                required.add(node)
        stack = [
            (root, Factor(seed, (ROW,)))
            for root, seed in zip(tree.roots, seeds, strict=False)
            if root in required
        ]
        while stack:
            node, derivative = stack.pop()
            if node in tree.children:
                pair = tree.children[node]
                for child, sibling in pair, pair[::-1]:
                    if child in required:
                        scope = tree.scopes[child]
                        scope = scope | {ROW} if derivative_only else scope
                        stack.append(
                            (child, contract(derivative, factors[sibling], scope))
                        )
                for child in pair:  # factors with rows are recomputed by each replay
                    if child in tree.children and ROW in tree.scopes[child]:
                        tape.free_factor(factors[child])
            elif derivative_only:
                yield node, derivative
                continue
            else:
                joint = contract(derivative, factors[node], tree.scopes[node])
                yield node, joint
                tape.free_factor(joint)
            if node not in roots:
                tape.free_factor(derivative)


def _compute_seeds(
    weights: Tensor, totals: Tensor, is_valid: Tensor, log: bool, out: Tensor
) -> None:
    """Write each row's weight / P(evidence) to `out`, or zero if it is invalid."""
    scale = weights.log() - totals if log else weights / totals
    out.copy_(scale.masked_fill_(~is_valid, -torch.inf if log else 0))
