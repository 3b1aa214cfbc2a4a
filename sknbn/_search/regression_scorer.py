"""Family scores of additive regressions, all computed from one Gram matrix.

A score is the gain in log-likelihood over the child's marginal, less a penalty on the
number of coefficients. For one linear coefficient the penalty is that of BIC.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain

import numpy as np
from scipy.linalg.lapack import dpotrf, dtrtrs

from .._learning.proportional_fitting import compute_pooled_scores
from .._model.graph import Graph
from .._model.records import Records
from .._model.types import Floats, Mask
from .constraints import Family, Parents, StructureConstraints, add_parent
from .regression_basis import COLLINEARITY_TOLERANCE, Basis
from .scorer import SCORE_DECIMALS, TARGET_LOG_ODDS, FamilyScorer, Scorer

# The minimum fraction of a child's variance that a regression leaves unexplained.
MIN_RESIDUAL_FRACTION = 1e-5
# A regression uses optional blocks only while it has this many rows per feature.
MIN_ROWS_PER_FEATURE = 4
# With this many rows per cell, a CPT is scored without the approximate regression.
DENSE_ROWS_PER_CELL = 10


class AdditiveRegressions:
    """Scores any variable's regression on any others, and screens candidate parents."""

    def __init__(self, bases: Sequence[Basis], weights: Floats) -> None:
        self._bases, self._n_rows = bases, float(weights.sum())
        features = np.vstack([basis.features for basis in bases])
        responses = np.vstack([basis.responses for basis in bases])
        # The bases are not centered or standardized in a subset of their rows.
        for matrix in features, responses:
            matrix -= (matrix @ weights / self._n_rows)[:, None]
            matrix *= np.sqrt(weights / self._n_rows)
        responses /= np.linalg.norm(responses, axis=1)[:, None] + COLLINEARITY_TOLERANCE
        self._gram = features @ features.T
        self._gram.flat[:: len(features) + 1] += COLLINEARITY_TOLERANCE
        splits = np.cumsum([len(basis.responses) for basis in bases])[:-1]
        self._moments = np.split(features @ responses.T, splits, axis=1)
        self._covariances = [
            block @ block.T + MIN_RESIDUAL_FRACTION * np.eye(len(block))
            for block in np.split(responses, splits)
        ]
        widths = [len(basis.blocks) for basis in bases]
        self._variables = np.repeat(np.arange(len(bases)), widths)
        #: For each variable, the indices of the features of each block.
        self._blocks = [
            [
                [offset + i for i, b in enumerate(basis.blocks) if b == block]
                for block in sorted(set(basis.blocks))
            ]
            for basis, offset in zip(
                bases, np.cumsum([0, *widths]).tolist(), strict=False
            )
        ]

    def score_family(self, child: int, parents: Parents) -> float:
        """Return the penalized gain, with the optional blocks that improve it."""
        blocks, n_required = self._list_blocks(parents)
        if not blocks or not self._moments[child].size:
            return 0.0
        components = self._project_responses(child, list(chain.from_iterable(blocks)))[
            1
        ]
        widths = np.array([len(block) for block in blocks])
        entropies = self._bases[child].entropies
        # A block's first coefficient is charged as in BIC, and its others as in AIC.
        n_coefficients = widths * (1 if entropies is None else len(entropies))
        penalties = math.log(max(self._n_rows, 2)) / 2 + n_coefficients - 1
        explained = np.add.reduceat(components**2, widths.cumsum() - widths)
        unexplained = np.maximum(1 - explained.sum(0), MIN_RESIDUAL_FRACTION)
        if entropies is None:
            best = unexplained.argmin()
            losses = np.log1p(explained[:, best] / unexplained[best])
        else:
            losses = np.log1p(explained / unexplained).sum(1)
        is_kept = (self._n_rows - widths.sum() - 1) * losses / 2 > penalties
        is_kept[:n_required] = True
        components = components[is_kept.repeat(widths)]
        # Bartlett's correction matters if the features are many for the rows.
        n_rows = self._n_rows - len(components) / 2 - 1
        gain = self._compute_gain(child, components) if len(components) < n_rows else 0
        return float(n_rows * gain - penalties @ is_kept)

    def compute_associations(self, child: int, parents: Parents) -> Floats:
        """Return how far each variable's partial correlations exceed chance."""
        indices = list(chain.from_iterable(self._list_blocks(parents)[0]))
        moments, variances = self._moments[child], self._gram.diagonal()
        unexplained = np.ones(moments.shape[1])
        if indices and moments.size:
            factor, components = self._project_responses(child, indices)
            loadings = dtrtrs(factor, self._gram[indices], lower=1)[0]
            moments = moments - loadings.T @ components
            variances = variances - (loadings**2).sum(0)
            unexplained -= (components**2).sum(0)
        chi2 = moments**2 @ (self._n_rows / unexplained.clip(MIN_RESIDUAL_FRACTION))
        chi2 /= variances.clip(MIN_RESIDUAL_FRACTION) * max(len(unexplained), 1)
        excess = (chi2 - math.log(self._n_rows + 1) / 2).clip(0)
        return np.bincount(self._variables, excess, len(self._bases)).astype(float)

    def find_interactions(
        self, graph: Graph, rng: np.random.Generator
    ) -> Iterator[tuple[int, int, int]]:
        """Yield nothing, because an additive score does not gain from interactions."""
        return iter(())

    def _list_blocks(self, parents: Parents) -> tuple[list[list[int]], int]:
        """Return the parents' blocks, simplest first, and how many are required."""
        by_parent = [self._blocks[u] for u in parents if self._blocks[u]]
        blocks = [parent_blocks[0] for parent_blocks in by_parent]
        n_spare = self._n_rows / MIN_ROWS_PER_FEATURE - sum(map(len, blocks))
        for level in 1, 2:
            optional = [b[level] for b in by_parent if len(b) > level]
            if (n_spare := n_spare - sum(map(len, optional))) >= 0:
                blocks += optional
        return blocks, len(by_parent)

    def _project_responses(
        self, child: int, indices: list[int]
    ) -> tuple[Floats, Floats]:
        """Return the features' Cholesky factor, and the responses' coordinates."""
        rows = np.array(indices)
        factor = dpotrf(self._gram[rows[:, None], rows], lower=1, overwrite_a=1)[0]
        return factor, dtrtrs(factor, self._moments[child][rows], lower=1)[0]

    def _compute_gain(self, child: int, components: Floats) -> float:
        """Return the gain in nats per row, from the responses' explained parts."""
        if (entropies := self._bases[child].entropies) is None:
            explained = (components**2).sum(0).max()
            return -math.log(max(1 - explained, MIN_RESIDUAL_FRACTION)) / 2
        # Wilks' lambda of a linear discriminant, factorized by contrast. Unlike
        # a normal response, a contrast cannot gain more than its entropy.
        covariance = self._covariances[child]
        before, after = (
            dpotrf(matrix)[0].diagonal()
            for matrix in (covariance, covariance - components.T @ components)
        )
        return float(np.tanh(np.log(before / after) / entropies) @ entropies)


class RegressionScorer(Scorer):
    """Scores a family as a regression or, if it is discrete and small, as a CPT."""

    def __init__(
        self,
        records: Records,
        constraints: StructureConstraints,
        bases: Sequence[Basis],
    ) -> None:
        self._ordinal, records = records.ordered, replace(records, ordered=frozenset())
        super().__init__(records, constraints, compute_pooled_scores)
        self.bases = bases
        self._regressions = AdditiveRegressions(bases, records.weights)
        self._tables = FamilyScorer(records, compute_pooled_scores, None)

    def make_screen(self) -> AdditiveRegressions:
        """Return the tests that select candidate parents."""
        return self._regressions

    def has_table(self, child: int, parents: Parents) -> bool:
        """Return whether a family is discrete, and has more rows than CPT cells."""
        return (
            self.records.numbers.keys().isdisjoint((child, *parents))
            and self.constraints.count_cells(child, parents)
            <= self.records.weights.sum()
        )

    def score_families(self, families: Sequence[Family]) -> list[float]:
        """Return each family's score, which is 0 without parents."""
        new = [f for f in dict.fromkeys(families) if f not in self._cache]
        scores = self._select_scores(
            new, self._tables, [self._regressions.score_family(*f) for f in new]
        )
        for (v, parents), score in zip(new, scores, strict=True):
            bonus = TARGET_LOG_ODDS * len(parents) * (v == self._target)
            self._cache[v, parents] = round(score + bonus, SCORE_DECIMALS)
        return [self._cache[family] for family in families]

    def compute_edge_gain(self, u: int, v: int, parents: Parents, rows: Mask) -> float:
        """Return the gain of adding u to v's other `parents`, in some of the rows."""
        if not rows.any():
            return -math.inf
        bases = [
            basis._replace(
                features=basis.features[:, rows], responses=basis.responses[:, rows]
            )
            for basis in (self.bases[w] for w in (v, u, *parents))
        ]
        regressions = AdditiveRegressions(bases, self.records.weights[rows])
        others = tuple(range(2, len(bases)))
        records = self.records.filter_rows(rows)
        without_edge, with_edge = self._select_scores(
            [(v, parents), (v, add_parent(parents, u))],
            FamilyScorer(records, compute_pooled_scores, None),
            [regressions.score_family(0, p) for p in (others, (*others, 1))],
        )
        return with_edge - without_edge

    def filter_addable(
        self, child: int, parents: Parents, candidates: Iterable[int]
    ) -> list[int]:
        """Return the candidates that may each be added to `parents`."""
        if len(parents) >= self.constraints.max_parents:
            return []
        permitted = self.constraints.permitted[:, child]
        return [u for u in candidates if permitted[u] and u not in parents]

    def _select_scores(
        self, families: list[Family], tables: FamilyScorer, scores: list[float]
    ) -> list[float]:
        """Replace regression `scores` with CPT gains, in families that have a CPT.

        The better one is taken if the CPT is sparse, or ignores an ordinal's order.
        """
        tabular = [family for family in families if self.has_table(*family)]
        baselines = tables.score_families([(v, ()) for v, _ in tabular])
        gains = np.subtract(tables.score_families(tabular), baselines).tolist()
        max_cells = tables.records.weights.sum() / DENSE_ROWS_PER_CELL
        selected = dict(zip(families, scores, strict=True))
        for (v, parents), gain in zip(tabular, gains, strict=True):
            is_nominal = self._ordinal.isdisjoint((v, *parents))
            is_dense = self.constraints.count_cells(v, parents) <= max_cells
            if (is_nominal and is_dense) or gain > selected[v, parents]:
                selected[v, parents] = gain
        return list(selected.values())
