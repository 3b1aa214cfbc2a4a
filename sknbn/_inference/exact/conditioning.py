"""Cutset conditioning (Pearl, 1988), which trades time for memory.

Each row is expanded to one case for each configuration of the cutset. The cases run as
rows, and their results are weighted by their probabilities.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from scipy.special import logsumexp

from ..._model.configurations import enumerate_states
from ..._model.evidence import Evidence, make_batch_slices
from ..._model.random import sample_uniform
from ..._model.types import Codes, Floats
from ..base import normalize_log_weights
from .execution import PlanExecutor


class CutsetExecutor(PlanExecutor):
    """Runs a plan that has a cutset, one row at a time."""

    def compute_marginals(
        self, evidence: Evidence, scores: Floats | None = None
    ) -> Floats:
        columns = []
        for row, cases in enumerate(self._expand_cases(evidence)):
            marginals = super().compute_marginals(cases, totals := np.empty(len(cases)))
            mixed = np.nan_to_num(marginals) * (
                weights := normalize_log_weights(totals)
            )
            # Renormalise, so that an observed variable is exactly one-hot.
            columns.append(mixed.sum(1) / weights.sum())
            if scores is not None:
                scores[row] = logsumexp(totals)
        return np.column_stack(columns)

    def compute_scores(self, evidence: Evidence) -> Floats:
        case_scores = map(super().compute_scores, self._expand_cases(evidence))
        return np.array([logsumexp(totals) for totals in case_scores])

    def sample_codes(
        self, evidence: Evidence, n: int, generator: torch.Generator, scores: Floats
    ) -> Codes:
        codes = evidence.codes.repeat(n, axis=1)
        for row, cases in enumerate(self._expand_cases(evidence)):
            scores[row] = logsumexp(totals := super().compute_scores(cases))
            if scores[row] == -np.inf:
                continue
            points = sample_uniform(generator, n, dtype=torch.float64).cpu().numpy()
            cdf = normalize_log_weights(totals).cumsum()
            chosen = cdf.searchsorted(points * cdf[-1], side="right")
            for case in np.unique(chosen):
                draws, case_evidence = (
                    np.flatnonzero(chosen == case),
                    cases.take(case[None]),
                )
                codes[:, row * n + draws] = super().sample_codes(
                    case_evidence, len(draws), generator, np.empty(1)
                )
        return codes

    def compute_map(self, evidence: Evidence, scores: Floats) -> Codes:
        codes = evidence.codes.copy()
        for row, cases in enumerate(self._expand_cases(evidence)):
            filled = super().compute_map(cases, totals := np.empty(len(cases)))
            codes[:, row], scores[row] = filled[:, totals.argmax()], totals.max()
        return codes

    def add_counts(
        self, evidence: Evidence, weights: Floats, counts: Sequence[Floats]
    ) -> Floats:
        scores = np.empty(len(evidence))
        for row, cases in enumerate(self._expand_cases(evidence)):
            scores[row] = logsumexp(totals := super().compute_scores(cases))
            super().add_counts(
                cases,
                weights[row] * np.nan_to_num(normalize_log_weights(totals)),
                counts,
            )
        return scores

    def compute_derivatives(self, evidence: Evidence, scores: Floats) -> list[Floats]:
        logs = [
            np.full((len(evidence), *t.shape), -np.inf) for t in self.network.tables
        ]
        max_cases = self.max_cells // self.network.n_cells
        for row, cases in enumerate(self._expand_cases(evidence)):
            totals = np.empty(len(cases))
            for block in make_batch_slices(len(cases), max_cases):
                parts = super().compute_derivatives(cases.take(block), totals[block])
                for total, part in zip(logs, parts, strict=True):
                    total[row] = np.logaddexp(total[row], np.logaddexp.reduce(part))
            scores[row] = logsumexp(totals)
        return logs

    def _expand_cases(self, evidence: Evidence) -> Iterator[Evidence]:
        """Yield each row's cases. The cutset must be unobserved in `evidence`."""
        cutset = list(self.plan.cutset)
        states = enumerate_states(self.network.sizes[v] for v in cutset)
        for row in range(len(evidence)):
            cases = evidence.take(np.full(states.shape[1], row))
            cases.codes[cutset] = states
            yield cases
