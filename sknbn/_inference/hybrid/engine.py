"""The `Inference` interface for a network with regression nodes."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ..._distributions.hybrid import HybridNetwork
from ..._model.binning import BinnedVariable, assign_bins
from ..._model.evidence import Evidence
from ..._model.types import MISSING, Codes, Floats
from ..base import Inference
from .importance import ImportanceSampler
from .posterior import Particles
from .query import Query

#: The default budget of one group of missing variables.
MAX_PARTICLES = 2**15
# The draws from one set of particles; it is below their effective sample size.
DRAWS_PER_POSTERIOR = 32


@dataclass(frozen=True)
class HybridInference(Inference):
    """Exact inference where a closed form exists, and importance sampling elsewhere.

    A continuous variable's states are its bins. A likelihood is a density in the
    observed numbers.
    """

    network: HybridNetwork
    seed: int = 0
    max_particles: int | None = None
    #: The Monte Carlo standard error of a mean, in posterior standard deviations.
    #: Probabilities, quantiles and likelihoods have half of it.
    tolerance: float = 0.1

    @property
    def sizes(self) -> Sequence[int]:
        return self.network.sizes

    def compute_marginals(self, evidence: Evidence, targets: Sequence[int]) -> Floats:
        def encode_one_hot(v: int, values: Floats) -> Floats:
            return np.arange(self.sizes[v])[:, None] == self._encode_values(v, values)

        query = self._make_query(evidence, self.tolerance / 2)
        widths = [self.sizes[v] for v in targets]
        return query.summarize_targets(
            targets, widths, Particles.compute_probabilities, encode_one_hot
        )

    def compute_means(
        self, evidence: Evidence, continuous: Mapping[int, BinnedVariable]
    ) -> Floats:
        return self._make_query(evidence, self.tolerance).summarize_targets(
            list(continuous),
            [1] * len(continuous),
            lambda particles, v: particles.get_mixture(v).compute_mean(),
        )

    def compute_quantiles(
        self,
        evidence: Evidence,
        continuous: Mapping[int, BinnedVariable],
        levels: Floats,
    ) -> Floats:
        quantiles = self._make_query(evidence, self.tolerance / 2).summarize_targets(
            list(continuous),
            [len(levels)] * len(continuous),
            lambda particles, v: particles.get_mixture(v).compute_quantiles(levels),
        )
        return quantiles.reshape(len(continuous), len(levels), len(evidence))

    def log_likelihood(
        self, evidence: Evidence, given: Evidence | None = None
    ) -> Floats:
        if given is not None:
            return self._apply_bayes_rule(evidence, given)
        return self._make_query(evidence, self.tolerance / 2).compute_log_evidence()

    def compute_log_density(
        self,
        evidence: Evidence,
        given: Evidence | None,
        continuous: Mapping[int, BinnedVariable],
    ) -> Floats:
        return self.log_likelihood(evidence, given)

    def sample(self, evidence: Evidence, n: int, rng: np.random.Generator) -> Codes:
        return self.sample_values(evidence, n, {}, rng)[0]

    def sample_values(
        self,
        evidence: Evidence,
        n: int,
        continuous: Mapping[int, BinnedVariable],
        rng: np.random.Generator,
    ) -> tuple[Codes, dict[int, Floats]]:
        values = self.sample_rows(evidence, n, rng)
        codes = evidence.codes.repeat(n, axis=1)
        for v, column in enumerate(values):
            codes[v] = np.where(
                codes[v] == MISSING, self._encode_values(v, column), codes[v]
            )
        columns = {}
        for v, variable in continuous.items():
            bounds = evidence.ranges[v].repeat(n, 1) if v in evidence.ranges else None
            # A fitted regression's tail may cross 0 although no training value does.
            is_fitted = self.network.regressions[v].has_posterior
            minimum = 0 if is_fitted and variable.quantiles[0, 0] >= 0 else -np.inf
            columns[v] = variable.round_values(values[v].clip(minimum), bounds)
            if v in evidence.numbers:
                observed = evidence.numbers[v].repeat(n)
                columns[v] = np.where(np.isnan(observed), columns[v], observed)
        return codes, columns

    def sample_rows(
        self, evidence: Evidence, n: int, rng: np.random.Generator
    ) -> Floats:
        """Return `n` draws for each row, as unrounded numbers and codes."""
        n_copies = math.ceil(n / DRAWS_PER_POSTERIOR)
        n_per_copy = math.ceil(n / max(n_copies, 1))
        copies = evidence.take(np.arange(len(evidence)).repeat(n_copies))
        values = self._make_query(copies, self.tolerance, rng).sample(n_per_copy, rng)
        values = values.reshape(len(values), len(evidence), n_copies * n_per_copy)
        return values[:, :, :n].reshape(len(values), -1)

    def compute_map(self, evidence: Evidence, targets: Sequence[int]) -> Codes:
        """Maximize over the discrete targets; then give the others their modal bins."""
        discrete = [v for v in targets if v not in self.network.bin_edges]
        codes = self._make_query(evidence, self.tolerance).find_map(discrete)
        if binned := [v for v in targets if v in self.network.bin_edges]:
            marginals = self.compute_marginals(evidence.with_codes(codes), binned)
            ends = np.cumsum([self.sizes[v] for v in binned])
            for v, block in zip(binned, np.split(marginals, ends), strict=False):
                codes[v] = np.where(np.isnan(block[0]), codes[v], block.argmax(0))
        return codes

    def compute_label_map(self, evidence: Evidence, discrete: Sequence[int]) -> Codes:
        return self.compute_map(evidence, discrete)

    def compute_joint(self, evidence: Evidence, variables: Sequence[int]) -> Floats:
        # A bin whose probability is only rounding error may be impossible as evidence.
        joint = super().compute_joint(evidence, variables)
        return joint if np.isnan(joint).all() else np.nan_to_num(joint)

    def _make_query(
        self,
        evidence: Evidence,
        tolerance: float,
        rng: np.random.Generator | None = None,
    ) -> Query:
        budget = self.max_particles or MAX_PARTICLES
        sampler = ImportanceSampler(tolerance**-2, budget, self.seed, rng)
        return Query(self.network, evidence, sampler)

    def _encode_values(self, variable: int, values: Floats) -> Codes:
        if variable in self.network.bin_edges:
            return assign_bins(values, self.network.bin_edges[variable])
        return np.nan_to_num(values, nan=MISSING).astype(np.intp)
