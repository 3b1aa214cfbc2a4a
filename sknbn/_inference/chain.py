"""Joint queries by the chain rule, for a model that computes only marginals."""

import math
from collections.abc import Sequence

import numpy as np
from scipy.special import logsumexp

from .._model.evidence import Evidence, make_batch_slices
from .._model.random import sample_categorical
from .._model.types import MISSING, Codes, Floats
from .base import MAX_BATCH_CELLS, Inference

# The partial completions per row. Greedy decoding (width 1) often misses the MAP.
BEAM_WIDTH = 4
# A hypothesis this many nats below the best is pruned.
BEAM_NATS = 2.0
# A floor, so that underflow does not mark a row as impossible.
MIN_PROBABILITY = 1e-37


class ChainRule(Inference):
    """Applies the chain rule, with one `compute_marginals` call for each variable.

    Different variable orders may disagree, so the model is a mixture over `orders`.
    """

    orders: Sequence[Sequence[int]]

    def log_likelihood(
        self, evidence: Evidence, given: Evidence | None = None
    ) -> Floats:
        given = (
            Evidence.make_empty(self.sizes, len(evidence)) if given is None else given
        )
        totals = np.zeros((len(self.orders), len(evidence)))
        for rows in self._make_batches(len(evidence)):
            for total, order in zip(totals, self.orders, strict=True):
                total[rows] = self._score_in_order(
                    evidence.take(rows), given.take(rows), order
                )
        return logsumexp(totals, axis=0) - math.log(len(self.orders))

    def sample(self, evidence: Evidence, n: int, rng: np.random.Generator) -> Codes:
        codes = evidence.codes.repeat(n, axis=1)
        choices = rng.integers(len(self.orders), size=codes.shape[1])
        for choice, order in enumerate(self.orders):
            chosen = np.flatnonzero(choices == choice)
            for draws in (chosen[block] for block in self._make_batches(len(chosen))):
                codes[:, draws] = self._sample_in_order(
                    evidence.take(draws // n), order, rng
                )
        return codes

    def compute_map(self, evidence: Evidence, targets: Sequence[int]) -> Codes:
        """Decode one variable after another, by beam search."""
        codes, order = evidence.codes.copy(), sorted(targets, key=self.orders[0].index)
        for rows in self._make_batches(len(evidence)):
            codes[:, rows] = self._run_beam_search(evidence.take(rows), order)
        return codes

    def _score_in_order(
        self, evidence: Evidence, known: Evidence, order: Sequence[int]
    ) -> Floats:
        known, total = known.with_codes(known.codes.copy()), np.zeros(len(evidence))
        for v in order:
            weights = evidence.get_state_weights(v, self.sizes[v])
            if (rows := np.flatnonzero((weights < 1).any(0))).size:
                conditional = self.compute_marginals(known.take(rows), [v])
                terms = np.maximum(conditional, MIN_PROBABILITY) * weights[:, rows]
                with np.errstate(divide="ignore"):
                    total[rows] += np.log(np.nan_to_num(terms.sum(0)))
            known.codes[v] = np.maximum(known.codes[v], evidence.codes[v])
            if v in evidence.likelihoods:
                known = known.with_likelihoods({v: evidence.likelihoods[v]})
        return total

    def _sample_in_order(
        self, known: Evidence, order: Sequence[int], rng: np.random.Generator
    ) -> Codes:
        for v in order:
            if (rows := np.flatnonzero(known.codes[v] == MISSING)).size:
                known.codes[v, rows] = sample_categorical(
                    self.compute_marginals(known.take(rows), [v]), rng
                )
        return known.codes

    def _run_beam_search(self, evidence: Evidence, order: Sequence[int]) -> Codes:
        # The beams of row i are the rows from i * BEAM_WIDTH on, the best first.
        beams = evidence.take(np.arange(len(evidence)).repeat(BEAM_WIDTH))
        scores = np.full((len(evidence), BEAM_WIDTH), -np.inf)
        scores[:, 0] = 0
        for v in order:
            rows, size = np.flatnonzero(evidence.codes[v] == MISSING), self.sizes[v]
            indices = rows[:, None] * BEAM_WIDTH + np.arange(BEAM_WIDTH)
            if not (is_active := scores[rows] > scores[rows, :1] - BEAM_NATS).any():
                continue
            extended = np.zeros((*is_active.shape, size))
            extended[is_active] = self.compute_marginals(
                beams.take(indices[is_active]), [v]
            ).T
            with np.errstate(divide="ignore"):
                extended = np.log(np.nan_to_num(extended)) + scores[rows, :, None]
            extended = extended.reshape(len(rows), -1)
            kept = np.argsort(-extended, axis=1, kind="stable")[:, :BEAM_WIDTH]
            scores[rows] = np.take_along_axis(extended, kept, axis=1)
            beams.codes[:, indices] = beams.codes[:, indices[:, :1] + kept // size]
            beams.codes[v, indices] = kept % size
        possible = scores[:, 0] > -np.inf
        return np.where(possible, beams.codes[:, ::BEAM_WIDTH], evidence.codes)

    def _make_batches(self, n_rows: int) -> list[slice]:
        return make_batch_slices(n_rows, MAX_BATCH_CELLS // len(self.sizes))
