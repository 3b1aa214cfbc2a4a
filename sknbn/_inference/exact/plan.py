"""Query plans: the factors that a query needs, and their contraction tree."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple, TypeAlias

from ..._distributions.network import Network
from ..._model.evidence import Evidence
from ..._model.graph import find_reachable
from ..._model.types import MISSING, Floats
from .tree import ROW, ContractionTree

Goal: TypeAlias = Literal["marginals", "likelihood", "counts", "derivatives", "maximum"]


class QuerySignature(NamedTuple):
    """A query's goal and targets, and the evidence pattern of a batch of rows."""

    goal: Goal
    targets: tuple[int, ...]
    #: Observed in every row, so that tables can be sliced instead of summed.
    always_observed: frozenset[int]
    #: Observed in some rows and missing in others.
    sometimes_observed: frozenset[int]
    #: With soft evidence.
    soft_observed: frozenset[int] = frozenset()

    @property
    def with_evidence(self) -> frozenset[int]:
        """The variables with hard or soft evidence in any row."""
        return self.always_observed | self.sometimes_observed | self.soft_observed


class Leaf(NamedTuple):
    """An input factor of the contraction tree."""

    kind: Literal["table", "uniform", "evidence"]
    variable: int
    #: The variables that remain axes.
    free: tuple[int, ...]
    #: The variables whose codes choose, for each row, a slice of the factor.
    sliced: tuple[int, ...] = ()


@dataclass(frozen=True, eq=False)
class Plan:
    """The factors of a query and the order of their contractions."""

    signature: QuerySignature
    leaves: list[Leaf]
    tree: ContractionTree
    #: The variables that cutset conditioning enumerates as additional rows.
    cutset: tuple[int, ...] = ()

    @cached_property
    def cost(self) -> float:
        """The multiply-adds of the forward pass for one row."""
        return self.tree.estimate_cost()

    @cached_property
    def savings(self) -> Floats:
        """The approximate reduction in `cost` if each variable were observed."""
        return self.tree.estimate_savings()

    @cached_property
    def working_set(self) -> int:
        """The approximate number of cells in use at once, for one row."""
        return sum(self._sizes) + 4 * max(self._sizes, default=1)

    @cached_property
    def row_cells(self) -> int:
        """The maximum number of cells that a pass allocates for each row.

        Each node has a value and a derivative, and each size up to three temporaries.
        """
        return 2 * sum(self._sizes) + 3 * sum(set(self._sizes)) + self.auxiliary_cells

    @cached_property
    def auxiliary_cells(self) -> int:
        """The cells per row for codes, indices, likelihoods, totals and results."""
        variables = [
            *self.signature.targets,
            *self.signature.soft_observed,
            *self.cutset,
        ]
        states = sum(self.tree.count_cells(frozenset([v])) + 2 for v in variables)
        return sum(len(leaf.sliced) + 2 for leaf in self.leaves) + 2 * states + 8

    @cached_property
    def table_cells(self) -> int:
        """The cells that all rows of a pass share: CPTs and expected counts."""
        cells = (
            self.tree.count_cells(frozenset(x.free + x.sliced)) for x in self.leaves
        )
        return sum(cells) * (2 if self.signature.goal == "counts" else 1)

    def add_to_cutset(self, variable: int) -> "Plan":
        """Move a variable from the tree to the cutset."""
        return replace(self.observe_variable(variable), cutset=(*self.cutset, variable))

    def observe_variable(self, variable: int) -> "Plan":
        """Return the same contraction order, with `variable` observed in every row."""
        leaves = [
            leaf._replace(
                free=tuple(u for u in leaf.free if u != variable),
                sliced=tuple(dict.fromkeys((*leaf.sliced, variable))),
            )
            if variable in leaf.free
            else leaf
            for leaf in self.leaves
        ]
        return replace(self, leaves=leaves, tree=self.tree.remove_axis(variable))

    @cached_property
    def _sizes(self) -> list[int]:
        return [*map(self.tree.count_cells, self.tree.scopes)]


def find_required_tables(network: Network, signature: QuerySignature) -> set[int]:
    """Return the variables whose CPTs the query needs."""
    scopes = network.scopes
    targets = {v for v in signature.targets if scopes[v]} - signature.always_observed
    # A barren variable (no target or evidence at or below it) sums to one.
    tables = find_reachable(
        [v for v in targets | signature.with_evidence if scopes[v]], scopes.__getitem__
    )
    if signature.goal in ("marginals", "maximum"):
        return _prune_tables(network, tables, targets, signature)
    return tables


def make_plan(network: Network, signature: QuerySignature) -> Plan:
    """Return a plan for the query, with a greedy elimination order."""
    scopes, always_observed = network.scopes, signature.always_observed
    tables, leaves = find_required_tables(network, signature), []
    for v in sorted(tables):
        free = tuple(u for u in scopes[v] if u not in always_observed)
        leaves.append(
            Leaf("table", v, free, tuple(u for u in scopes[v] if u in always_observed))
        )
    variables = {u for leaf in leaves for u in leaf.free}
    leaves += [Leaf("uniform", v, (v,)) for v in sorted(variables - tables)]
    marked = variables & {*signature.targets, *signature.with_evidence}
    for v in sorted(marked | signature.soft_observed):
        leaves.append(Leaf("evidence", v, (v,) if v in variables else (), (v,)))
    axes = [
        frozenset((*leaf.free, ROW) if leaf.sliced else leaf.free) for leaf in leaves
    ]
    maximised = variables.intersection(
        signature.targets if signature.goal == "maximum" else ()
    )
    tree = ContractionTree(axes, network.sizes, frozenset(maximised))
    return Plan(signature, leaves, tree)


def _prune_tables(
    network: Network, tables: set[int], targets: set[int], signature: QuerySignature
) -> set[int]:
    """Keep the CPTs that affect the targets or can make the evidence impossible.

    Any other CPT is positive, so replacing it by a uniform one changes neither.
    """
    scopes = network.scopes
    tables_by_variable = defaultdict(list)
    for v in tables:
        for u in scopes[v]:
            if u not in signature.always_observed:
                tables_by_variable[u].append(v)
    relevant = find_reachable(
        targets, lambda v: [w for u in scopes[v] for w in tables_by_variable.pop(u, ())]
    )
    with_zeros = (tables & network.variables_with_zeros) - relevant
    observed = with_zeros & signature.with_evidence
    return relevant | find_reachable(
        observed, lambda v: with_zeros.intersection(scopes[v])
    )


def make_query_signature(
    network: Network, evidence: Evidence, goal: Goal, targets: Sequence[int] = ()
) -> QuerySignature:
    """Return the signature of a query on the rows of `evidence`."""
    varying = [v for v, size in enumerate(network.sizes) if size > 1]
    minima, maxima = evidence.codes.min(1).tolist(), evidence.codes.max(1).tolist()
    always_observed = frozenset(v for v in varying if minima[v] != MISSING)
    observed = frozenset(v for v in varying if maxima[v] != MISSING)
    soft_observed = frozenset(evidence.likelihoods)
    return QuerySignature(
        goal, tuple(targets), always_observed, observed - always_observed, soft_observed
    )
