"""The families to score next: those that differ from current ones by one parent.

New parents come from a short list of candidates for each variable, as in the sparse
candidate algorithm (Friedman, Nachman and Pe'er, 1999).
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import permutations
from typing import TypeAlias

import numpy as np

from .._model.graph import Graph
from .constraints import Family, Parents, add_parent, remove_parent
from .scorer import Scorer

#: (child, base parents, extended parents). The last is a superset of the base, and is
#: the parent set proposed. If they are equal, the base itself is proposed.
Extension: TypeAlias = tuple[int, Parents, Parents]

# The candidates that a variable gets at the start, and for each family screened later.
N_INITIAL_CANDIDATES, N_LATER_CANDIDATES = 5, 2


class Neighbourhood:
    """Keeps each variable's candidate parents, and proposes each extension once."""

    def __init__(self, scorer: Scorer) -> None:
        """Give each variable its initial candidates, significant or not."""
        self._scorer, self.screen = scorer, scorer.make_screen()
        #: Each variable's candidate parents, as an ordered set.
        self.candidates: list[dict[int, None]] = [{} for _ in scorer.constraints.sizes]
        # The work already done: the number of candidates proposed for each base family,
        # the families screened, and the pairs of families whose edge was reversed.
        self._n_proposed: dict[Family, int] = {}
        self._screened: set[Family] = set()
        self._reversed: set[tuple[Family, Family]] = set()
        required = enumerate(scorer.constraints.required.parents)
        self.screen_families(required, N_INITIAL_CANDIDATES, -np.inf)

    def screen_families(
        self,
        families: Iterable[Family],
        n_new: int = N_LATER_CANDIDATES,
        min_association: float = 0,
    ) -> None:
        """Add as candidates the variables most associated with each family's child."""
        for v, parents in families:
            if (v, parents) in self._screened:
                continue
            self._screened.add((v, parents))
            associations = self.screen.compute_associations(v, parents)
            associations[list(self.candidates[v])] = -np.inf
            associations[~self._scorer.constraints.permitted[:, v]] = -np.inf
            for u in np.argsort(-associations, kind="stable")[:n_new].tolist():
                if associations[u] > min_association:
                    self.add_mutual_candidates((u, v))

    def add_mutual_candidates(self, variables: Sequence[int]) -> None:
        """Make variables candidates of each other, so that edges can be reversed."""
        for u, v in permutations(variables, 2):
            self.candidates[v][u] = None

    def make_extension(
        self, child: int, base: Parents, additions: Iterable[int]
    ) -> Extension:
        """Extend `base` with each of `additions` that the constraints allow."""
        extended = base
        for u in additions:
            if self._scorer.filter_addable(child, extended, [u]):
                extended = add_parent(extended, u)
        return child, base, extended

    def propose_reversals(self, graph: Graph) -> Iterator[Extension]:
        """For each edge u -> v, extend u's parents with v and v's other parents."""
        for u, v in graph.edges:
            u_parents, v_parents = graph.parents[u], graph.parents[v]
            if (pair := ((u, u_parents), (v, v_parents))) not in self._reversed:
                self._reversed.add(pair)
                self.add_mutual_candidates((u, v))
                if u in self._scorer.constraints.get_removable_parents(v, v_parents):
                    additions = (v, *remove_parent(v_parents, u))
                    yield self.make_extension(u, u_parents, additions)

    def propose_neighbours(self, child: int, parents: Parents) -> list[Extension]:
        """Propose a family with one parent added, removed or replaced."""
        removable = self._scorer.constraints.get_removable_parents(child, parents)
        subsets = [remove_parent(parents, u) for u in removable]
        return self.propose_additions(child, [parents, *subsets])

    def propose_additions(
        self, child: int, bases: Sequence[Parents]
    ) -> list[Extension]:
        """Propose each base, and each base with one candidate added."""
        candidates, extensions, additions = list(self.candidates[child]), [], []
        for base in bases:
            if (child, base) not in self._n_proposed:
                extensions.append((child, base, base))
            if new := candidates[self._n_proposed.get((child, base), 0) :]:
                addable = self._scorer.filter_addable(child, base, new)
                additions += [(u, base) for u in addable]
            self._n_proposed[child, base] = len(candidates)
        # Consecutive families with the same added parent are counted in one pass.
        return extensions + [
            (child, base, add_parent(base, u)) for u, base in sorted(additions)
        ]
