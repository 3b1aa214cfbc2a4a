"""The default search, which alternates between scoring families and optimizing orders.

Scoring a family is slow, and choosing among scored families is fast. So each round
scores only the neighbours of the current graph's families, and then anneals the order
of the variables over all the families scored so far.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from .._model.graph import Graph
from .constraints import Parents
from .neighbourhood import Extension, Neighbourhood
from .orders import ParentSetIndex, VariableOrder
from .scorer import Scorer

# Each round anneals from this temperature, in nats per row, down to a fraction of it.
INITIAL_TEMPERATURE_PER_ROW, FINAL_TEMPERATURE_RATIO = 0.015, 0.03
# The number of annealing sweeps in a round grows with the number of variables.
VARIABLES_PER_SWEEP, MAX_SWEEPS = 15, 10
# For each unit of `n_iter_no_change`, the search may score this many families per
# variable, or more while the families times the distinct rows are within the budget.
MAX_FAMILIES_PER_VARIABLE, COUNTING_BUDGET = 50, 6e6
# A smaller increase of the score does not count as an improvement.
MIN_IMPROVEMENT = 1e-3


class _ScoredSet(NamedTuple):
    """The score of a parent set, and its best gain over a subset per added parent."""

    score: float
    gain: float


class OrderBasedSearch:
    """Maximizes a graph's score, less `edge_penalty` for each edge.

    With None, the penalty is estimated after a first pass, as minus the log of the
    fraction of pairs that are adjacent. `on_round` is called after each round.
    """

    def __init__(
        self,
        scorer: Scorer,
        edge_penalty: float | None,
        rng: np.random.Generator,
        on_round: Callable[[], object],
    ) -> None:
        self._scorer, self._rng, self._on_round = scorer, rng, on_round
        self._neighbourhood = Neighbourhood(scorer)
        self._estimates_penalty = edge_penalty is None
        self._n_varying = len(scorer.constraints.varying_variables)
        initial_penalty = math.log(max(self._n_varying - 1, 1))
        self.edge_penalty = initial_penalty if edge_penalty is None else edge_penalty
        #: For each variable, the parent sets with a positive gain.
        self._parent_sets: list[dict[Parents, _ScoredSet]] = [
            {} for _ in scorer.constraints.sizes
        ]
        #: The indexes that are up to date with `_parent_sets` and `edge_penalty`.
        self._indexes: dict[int, ParentSetIndex] = {}

    def find_graph(self, start: Graph, n_iter_no_change: int) -> Graph:
        """Search from `start` until `n_iter_no_change` rounds in a row gain nothing."""
        required = enumerate(self._scorer.constraints.required.parents)
        self._score_extensions([(v, parents, parents) for v, parents in required])
        graph = self._run_rounds(start, n_iter_no_change=1)
        if self._estimates_penalty:
            n_pairs = math.comb(self._n_varying, 2)
            self.edge_penalty = math.log(max(n_pairs / max(len(graph.edges), 1), 1))
            self._indexes.clear()
        self._score_interactions(graph)
        self._score_lookahead(graph)
        return self._run_rounds(graph, n_iter_no_change)

    def _run_rounds(self, start: Graph, n_iter_no_change: int) -> Graph:
        """Return the best graph of any round; each continues from the previous one.

        `n_iter_no_change` also scales the budget of scored families.
        """
        scorer, weights = self._scorer, self._scorer.records.weights
        max_scored = n_iter_no_change * max(
            MAX_FAMILIES_PER_VARIABLE * len(start), COUNTING_BUDGET / len(weights)
        )
        n_sweeps = min(max(len(start) // VARIABLES_PER_SWEEP, 2), MAX_SWEEPS)
        cooling = FINAL_TEMPERATURE_RATIO ** (np.arange(n_sweeps) / n_sweeps)
        temperatures = (INITIAL_TEMPERATURE_PER_ROW * weights.sum() * cooling).tolist()
        graph, best, n_failures = start, start, 0
        while True:
            families = list(enumerate(graph.parents))
            self._score_neighbours(graph)
            order = VariableOrder(self._update_indexes(), graph, self._rng)
            for temperature in *temperatures, 0:
                order.run_sweep(temperature)
            graph = order.get_best_graph()
            self._on_round()
            score, best_score = (
                scorer.score_graph(g, self.edge_penalty) for g in (graph, best)
            )
            if score > best_score + MIN_IMPROVEMENT:
                best, n_failures = graph, 0
            else:
                n_failures += 1
            if n_failures == n_iter_no_change or scorer.n_scored > max_scored:
                return best
            unchanged = [(v, old) for v, old in families if graph.parents[v] == old]
            self._neighbourhood.screen_families(unchanged)

    def _score_neighbours(self, graph: Graph) -> None:
        extensions = list(self._neighbourhood.propose_reversals(graph))
        for family in enumerate(graph.parents):
            extensions += self._neighbourhood.propose_neighbours(*family)
        self._score_extensions(extensions)

    def _score_interactions(self, graph: Graph) -> None:
        """Score pairs of new parents, which one-parent moves would never reach."""
        neighbourhood, extensions = self._neighbourhood, []
        (rng,) = self._rng.spawn(1)
        for v, a, b in neighbourhood.screen.find_interactions(graph, rng):
            neighbourhood.add_mutual_candidates((v, a, b))
            extensions.append(neighbourhood.make_extension(v, graph.parents[v], (a, b)))
        self._score_extensions(extensions)

    def _score_lookahead(self, graph: Graph) -> None:
        """Extend each family's best superset that gains less than the penalty.

        This finds weak parents that are only worth their edges together.
        """
        bases = []
        for v, parents in enumerate(graph.parents):
            weak_supersets = {
                superset: scored
                for superset, scored in self._parent_sets[v].items()
                if scored.gain <= self.edge_penalty and set(superset) > set(parents)
            }
            if weak_supersets:
                bases.append((v, max(weak_supersets, key=weak_supersets.__getitem__)))
        self._neighbourhood.screen_families([*enumerate(graph.parents), *bases])
        extensions = []
        for v, base in bases:
            extensions += self._neighbourhood.propose_additions(v, [base])
        self._score_extensions(extensions)

    def _score_extensions(self, extensions: Sequence[Extension]) -> None:
        """Record each parent set that improves on its base, or that equals its base."""
        scores = self._scorer.score_families([(v, new) for v, _, new in extensions])
        base_scores = self._scorer.score_families([(v, b) for v, b, _ in extensions])
        for (v, base, parents), score, base_score in zip(
            extensions, scores, base_scores, strict=True
        ):
            n_added = len(parents) - len(base)
            gain = (score - base_score) / n_added if n_added else math.inf
            previous = self._parent_sets[v].get(parents)
            if gain > (previous.gain if previous else 0):
                self._parent_sets[v][parents] = _ScoredSet(score, gain)
                self._indexes.pop(v, None)

    def _update_indexes(self) -> list[ParentSetIndex]:
        """Index each variable's parent sets whose gain exceeds `edge_penalty`."""
        for v, parent_sets in enumerate(self._parent_sets):
            if v not in self._indexes:
                self._indexes[v] = ParentSetIndex(
                    {
                        parents: score - self.edge_penalty * len(parents)
                        for parents, (score, gain) in parent_sets.items()
                        if gain > self.edge_penalty
                    }
                )
        return [self._indexes[v] for v in range(len(self._parent_sets))]
