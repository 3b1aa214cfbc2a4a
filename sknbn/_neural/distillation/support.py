"""Restricts a student's results to the support of its teacher."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ..._inference.base import Inference
from ..._inference.policy import AdaptiveInference, is_exact_fast
from ..._model.binning import BinnedVariable
from ..._model.evidence import Evidence
from ..._model.types import Codes, Floats, Integers, Mask


@dataclass(frozen=True)
class SupportConstrainedInference(Inference):
    """The student's results, except where the teacher assigns probability zero.

    Impossible evidence gives NaN, and the teacher replaces an impossible sample or MAP
    assignment. The check is skipped if exact inference on the evidence is slow.
    """

    student: Inference
    teacher: AdaptiveInference

    @property
    def sizes(self) -> Sequence[int]:
        return self.teacher.sizes

    def compute_marginals(self, evidence: Evidence, targets: Sequence[int]) -> Floats:
        posteriors = self.student.compute_marginals(evidence, targets)
        posteriors[:, ~self._is_possible(evidence)] = np.nan
        return posteriors

    def log_likelihood(
        self, evidence: Evidence, given: Evidence | None = None
    ) -> Floats:
        is_possible = self._is_possible(evidence if given is None else evidence & given)
        scores = self.student.log_likelihood(evidence, given)
        return np.where(is_possible, scores, -np.inf)

    def sample(self, evidence: Evidence, n: int, rng: np.random.Generator) -> Codes:
        codes = self.student.sample(evidence, n, rng)
        if (draws := self._find_impossible(evidence, codes, n)).size:
            codes[:, draws] = self.teacher.sample(evidence.take(draws // n), 1, rng)
        return codes

    def compute_map(self, evidence: Evidence, targets: Sequence[int]) -> Codes:
        codes = self.student.compute_map(evidence, targets)
        if (rows := self._find_impossible(evidence, codes, 1)).size:
            codes[:, rows] = self.teacher.compute_map(evidence.take(rows), targets)
        return codes

    def compute_means(
        self, evidence: Evidence, continuous: Mapping[int, BinnedVariable]
    ) -> Floats:
        means = self.student.compute_means(evidence, continuous)
        return np.where(self._is_possible(evidence), means, np.nan)

    def compute_joint(self, evidence: Evidence, variables: Sequence[int]) -> Floats:
        joint = self.student.compute_joint(evidence, variables)
        return joint if self._is_possible(evidence)[0] else joint * np.nan

    def _find_impossible(self, evidence: Evidence, codes: Codes, n: int) -> Integers:
        """Return the indices of the impossible `codes`, of which each row has `n`."""
        rows = evidence.take(np.arange(len(evidence)).repeat(n))
        return np.flatnonzero(~self._is_possible(rows.with_codes(codes)))

    def _is_possible(self, evidence: Evidence) -> Mask:
        exact = self.teacher.exact
        has_zeros = exact.network.variables_with_zeros
        if has_zeros and len(evidence) and is_exact_fast(exact, evidence):
            return exact.find_possible_rows(evidence)
        return np.ones(len(evidence), bool)
