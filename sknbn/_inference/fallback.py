"""The paper's fallback for impossible evidence: the distribution without evidence."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._model.binning import BinnedVariable
from .._model.configurations import enumerate_states
from .._model.evidence import Evidence
from .._model.types import MISSING, Codes, Floats, Mask
from .base import Inference


@dataclass(frozen=True)
class MarginalFallback(Inference):
    """Returns prior results for the unobserved variables of an impossible row.

    Observed variables keep their states, except those in `forced` (intervened on).
    """

    inner: Inference
    forced: Collection[int] = ()

    @property
    def sizes(self) -> Sequence[int]:
        return self.inner.sizes

    def compute_marginals(self, evidence: Evidence, targets: Sequence[int]) -> Floats:
        posteriors = self.inner.compute_marginals(evidence, targets)
        if (rows := np.flatnonzero(np.isnan(posteriors[0]))).size:
            priors = self.inner.compute_marginals(
                Evidence.make_empty(self.sizes), targets
            )
            sizes, observed = (
                [self.sizes[v] for v in targets],
                self._get_observed_codes(evidence, rows),
            )
            codes = observed[list(targets)].repeat(sizes, axis=0)
            states = np.concatenate([np.arange(size) for size in sizes])[:, None]
            posteriors[:, rows] = np.where(codes == MISSING, priors, codes == states)
        return posteriors

    def log_likelihood(
        self, evidence: Evidence, given: Evidence | None = None
    ) -> Floats:
        return self.inner.log_likelihood(evidence, given)

    def sample(self, evidence: Evidence, n: int, rng: np.random.Generator) -> Codes:
        return self.inner.sample(evidence, n, rng)

    def compute_map(self, evidence: Evidence, targets: Sequence[int]) -> Codes:
        codes = self.inner.compute_map(evidence, targets)
        rows = np.flatnonzero(
            find_impossible_rows(self.inner, evidence, codes, targets)
        )
        if rows.size:
            prior_map = self.inner.compute_map(Evidence.make_empty(self.sizes), targets)
            observed = self._get_observed_codes(evidence, rows)
            codes[:, rows] = np.where(observed == MISSING, prior_map, observed)
        return codes

    def compute_means(
        self, evidence: Evidence, continuous: Mapping[int, BinnedVariable]
    ) -> Floats:
        means = self.inner.compute_means(evidence, continuous)
        if (rows := np.flatnonzero(np.isnan(means[0]))).size:
            means[:, rows] = super().compute_means(evidence.take(rows), continuous)
        return means

    def compute_quantiles(
        self,
        evidence: Evidence,
        continuous: Mapping[int, BinnedVariable],
        levels: Floats,
    ) -> Floats:
        quantiles = self.inner.compute_quantiles(evidence, continuous, levels)
        if (rows := np.flatnonzero(np.isnan(quantiles[0, 0]))).size:
            impossible = evidence.take(rows)
            quantiles[..., rows] = super().compute_quantiles(
                impossible, continuous, levels
            )
        return quantiles

    def compute_log_density(
        self,
        evidence: Evidence,
        given: Evidence | None,
        continuous: Mapping[int, BinnedVariable],
    ) -> Floats:
        return self.inner.compute_log_density(evidence, given, continuous)

    def sample_values(
        self,
        evidence: Evidence,
        n: int,
        continuous: Mapping[int, BinnedVariable],
        rng: np.random.Generator,
    ) -> tuple[Codes, dict[int, Floats]]:
        return self.inner.sample_values(evidence, n, continuous, rng)

    def compute_joint(self, evidence: Evidence, variables: Sequence[int]) -> Floats:
        if not np.isnan((joint := self.inner.compute_joint(evidence, variables))[0]):
            return joint
        sizes, observed = (
            [self.sizes[v] for v in variables],
            self._get_observed_codes(evidence, [0]),
        )
        observed = observed[list(variables)]
        states = np.where(observed == MISSING, enumerate_states(sizes), observed)
        prior = self.inner.compute_joint(Evidence.make_empty(self.sizes), variables)
        cells = np.ravel_multi_index(tuple(states), sizes)
        return np.bincount(cells, prior, len(prior)).astype(np.float64)

    def compute_top_k_map(
        self, evidence: Evidence, targets: Sequence[int], n: int
    ) -> tuple[Codes, Floats]:
        states, probabilities = self.inner.compute_top_k_map(evidence, targets, n)
        if len(probabilities):
            return states, probabilities
        observed = self._get_observed_codes(evidence, [0])[list(targets)]
        unobserved = np.flatnonzero(observed == MISSING).tolist()
        prior_states, probabilities = self.inner.compute_top_k_map(
            Evidence.make_empty(self.sizes), [targets[i] for i in unobserved], n
        )
        states = observed.repeat(len(probabilities), axis=1)
        states[unobserved] = prior_states
        return states, probabilities

    def _get_observed_codes(self, evidence: Evidence, rows: Any) -> Codes:
        codes = evidence.codes[:, rows]
        codes[list(self.forced)] = MISSING
        return codes


def find_impossible_rows(
    inference: Inference, evidence: Evidence, filled: Codes, targets: Sequence[int]
) -> Mask:
    """Return a mask of impossible rows, given the codes `filled` by MAP or sampling."""
    failed = (filled[list(targets)] == MISSING).any(0)
    # A row with no missing target cannot show failure, so it needs a query.
    complete = np.flatnonzero((evidence.codes[list(targets)] != MISSING).all(0))
    if complete.size:
        # Any variable shows it, and an observed one needs no sampling.
        rows, variable = evidence.take(complete), targets[0] if targets else 0
        failed[complete] = np.isnan(inference.compute_marginals(rows, [variable])[0])
    return failed
