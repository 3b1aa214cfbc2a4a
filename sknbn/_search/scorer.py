"""Cached family scores. The score of a graph is the sum of its families' scores."""

import math
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import chain

import numpy as np

from .._learning.counts import count_complete
from .._learning.sparse_counts import iter_count_batches
from .._learning.thresholds import fit_tree_table
from .._model.configurations import MAX_TABLE_CELLS
from .._model.graph import Graph
from .._model.records import Records
from .constraints import Edge, Family, Parents, StructureConstraints, remove_parent
from .linear_trend import LinearTrendModel
from .scores import ScoreFunction
from .screening import ParentScreen, Screen

# Scores are rounded, so that floating-point error does not break ties.
SCORE_DECIMALS = 5
# A CPT with several parents may have this many cells per row of data, or
# ALWAYS_ALLOWED_CELLS if that is more. A larger one is slow to score and nearly empty.
MAX_CELLS_PER_ROW, ALWAYS_ALLOWED_CELLS = 4, 2**14
# The bonus in log prior odds for an edge into or out of the target.
TARGET_LOG_ODDS = 3
# Tree CPTs are slow to fit, so only the target's is scored, up to this many cells.
MAX_TREE_CELLS = 2**16


class FamilyScorer:
    """Scores families on complete rows, and caches the scores.

    An ordinal child's score averages its CPT with a linear trend model. A nominal
    target with ordinal parents adds a tree CPT, which splits them at thresholds.
    """

    _target_log_odds = 0

    def __init__(
        self, records: Records, score_function: ScoreFunction, target: int | None
    ) -> None:
        self.records, self._score_function = records, score_function
        self._target = target
        self._cache: dict[Family, float] = {}

    @property
    def n_scored(self) -> int:
        """The number of distinct families scored so far."""
        return len(self._cache)

    def score_families(self, families: Sequence[Family]) -> list[float]:
        """Return each family's score. One call for many is faster than many calls."""
        cache, ordinal = self._cache, self.records.ordered
        baselines = [(v, ()) for v, _ in families if v in ordinal or v == self._target]
        new = [f for f in dict.fromkeys([*baselines, *families]) if f not in cache]
        batches = iter_count_batches(
            self.records, [(*parents, v) for v, parents in new]
        )
        scores = (
            self._score_function(batch).round(SCORE_DECIMALS).tolist()
            for batch in batches
        )
        cache.update(zip(new, chain.from_iterable(scores), strict=True))
        for v, parents in new:
            if parents and (v in ordinal or self._target in (v, *parents)):
                cache[v, parents] = round(
                    self._adjust_score(v, parents), SCORE_DECIMALS
                )
        return [cache[family] for family in families]

    def score_graph(self, graph: Graph, edge_penalty: float = 0) -> float:
        """Return a graph's score, less `edge_penalty` for each edge."""
        scores = self.score_families(list(enumerate(graph.parents)))
        return sum(scores) - edge_penalty * len(graph.edges)

    def _adjust_score(self, child: int, parents: Parents) -> float:
        """Combine a cached CPT score with the trend, the tree and the target's odds."""
        score, ordinal = self._cache[child, parents], self.records.ordered
        if child in ordinal:
            gain = self._trend_model.compute_log_bayes_factor(child, parents)
            score = np.logaddexp(score, self._cache[child, ()] + gain) - math.log(2)
        n_edges = len(parents) if child == self._target else self._target in parents
        score += self._target_log_odds * n_edges
        if child == self._target and child not in ordinal and ordinal & set(parents):
            # A tree ignores a parent at almost no cost, so its edges get no bonus.
            # The sum is not halved as above, so a tree can only raise the score.
            gain = self._compute_tree_gain([*parents, child])
            score = np.logaddexp(score, self._cache[child, ()] + gain)
        return float(score)

    def _compute_tree_gain(self, variables: list[int]) -> float:
        """Return the log Bayes factor of a tree CPT for the last of `variables`."""
        shape = [self.records.sizes[v] for v in variables]
        if math.prod(shape) > MAX_TREE_CELLS:
            return -math.inf
        counts = count_complete(self.records, variables).reshape(-1, shape[-1])
        is_ordinal = [v in self.records.ordered for v in variables]
        _, tree_score = fit_tree_table(counts.reshape(shape), is_ordinal)
        return tree_score - fit_tree_table(counts.sum(0), [False])[1]

    @cached_property
    def _trend_model(self) -> LinearTrendModel:
        return LinearTrendModel(self.records)


class Scorer(FamilyScorer):
    """The scorer of a search: it adds the constraints and the target's prior odds."""

    _target_log_odds = TARGET_LOG_ODDS

    def __init__(
        self,
        records: Records,
        constraints: StructureConstraints,
        score_function: ScoreFunction,
    ) -> None:
        super().__init__(records, score_function, constraints.target)
        self.constraints = constraints
        max_cells = max(MAX_CELLS_PER_ROW * records.weights.sum(), ALWAYS_ALLOWED_CELLS)
        self._max_cells = int(min(max_cells, MAX_TABLE_CELLS))

    def make_screen(self) -> Screen:
        """Return the tests that select candidate parents."""
        return ParentScreen(self.records)

    def filter_addable(
        self, child: int, parents: Parents, candidates: Iterable[int]
    ) -> list[int]:
        """Return the candidates that may each be added to `parents`."""
        constraints, sizes = self.constraints, self.constraints.sizes
        if len(parents) >= constraints.max_parents:
            return []
        # A first parent is exempt from the limit per row, so that two variables with
        # many states can be adjacent in a small sample.
        max_cells = self._max_cells if parents else MAX_TABLE_CELLS
        max_size = max_cells // constraints.count_cells(child, parents)
        permitted = constraints.permitted[:, child]
        return [
            u
            for u in candidates
            if sizes[u] <= max_size and u not in parents and permitted[u]
        ]

    def compute_removal_losses(self, parents: Sequence[Parents]) -> dict[Edge, float]:
        """Return the score that a graph loses if one removable edge is removed."""
        edges = [
            (u, v)
            for v, current in enumerate(parents)
            for u in self.constraints.get_removable_parents(v, current)
        ]
        before = self.score_families(list(enumerate(parents)))
        after = self.score_families(
            [(v, remove_parent(parents[v], u)) for u, v in edges]
        )
        return {
            (u, v): before[v] - score
            for (u, v), score in zip(edges, after, strict=True)
        }
