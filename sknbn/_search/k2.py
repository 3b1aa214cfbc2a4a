"""The K2 algorithm's greedy parent selection (Cooper and Herskovits, 1992)."""

from collections.abc import Sequence

from .constraints import Parents, add_parent
from .scorer import Scorer


def select_parents(scorer: Scorer, child: int, predecessors: Sequence[int]) -> Parents:
    """Add the predecessor that raises the score most, until none raises it."""
    parents = scorer.constraints.required.parents[child]
    while True:
        addable = scorer.filter_addable(child, parents, predecessors)
        parent_sets = [parents, *(add_parent(parents, u) for u in addable)]
        scores = scorer.score_families([(child, option) for option in parent_sets])
        if (best_index := scores.index(max(scores))) == 0:
            return parents
        parents = parent_sets[best_index]
