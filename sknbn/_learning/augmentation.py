"""The uncertainty due to missing values, by data augmentation (Tanner and Wong, 1987).

Each step samples parameters given imputed rows, and then imputes the rows given those
parameters. The posterior is the mixture, over imputations, of the complete-data
posteriors. An imputation is stored as the deviation of its counts from their mean.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple, Self

import numpy as np

from .._inference.batched import BatchedNetworks
from .._inference.exact.engine import ExactInference
from .._model.configurations import normalize_rows
from .._model.evidence import Evidence
from .._model.records import Records
from .._model.serialization import check_loaded, check_loaded_array, stored
from .._model.types import Codes, Floats, Integers
from .counts import count_families
from .missingness import MissingnessModel
from .priors import Prior

N_IMPUTATIONS, MIN_CHAINS = 64, 8
# The number of chains is this over the number of codes, within the bounds above. If the
# chains mix slowly, their number is the effective sample size.
CODES_PER_STEP = 2**18
# The chains converge at the rate of EM (Schafer, 1997), within these bounds.
MIN_STEPS, MAX_STEPS = 16, 256
# Beyond this many multiply-adds the rows are thinned, but not below this fraction.
MAX_COST, MIN_ROW_FRACTION = 4e9, 1 / 4


@stored("Imputations", indices="cells", values="amounts")
class CountDeviations(NamedTuple):
    """For each imputation, its counts minus the expected counts."""

    #: The counts that deviate, as indices into all variables' flattened counts.
    indices: Integers
    #: Shaped (imputations, indices).
    values: Floats

    @classmethod
    def from_dense(cls, deviations: Sequence[Floats]) -> Self:
        """Compress one array for each variable, with imputations on the first axis."""
        values = np.hstack([array.reshape(len(array), -1) for array in deviations])
        indices = np.flatnonzero(values.any(0))
        return cls(indices, values[:, indices])

    def sample(
        self, n_draws: int, counts: Sequence[Floats], rng: np.random.Generator
    ) -> list[Floats]:
        """Return deviations of each of `counts`, shaped (draws, rows, states)."""
        ends = np.cumsum([array.size for array in counts])
        dense = np.zeros((n_draws, ends[-1]))
        imputations = np.resize(rng.permutation(len(self.values)), n_draws)
        dense[:, self.indices] = self.values[imputations]
        pairs = zip(np.split(dense, ends[:-1], axis=1), counts, strict=True)
        return [flat.reshape(n_draws, *array.shape) for flat, array in pairs]

    def check_shapes(self, n_counts: int) -> None:
        """Raise `ValueError` unless the deviations are valid for this many counts."""
        indices, values = self
        check_loaded_array(values, [max(len(values), 1), *indices.shape], "deviations")
        is_valid = (indices >= 0) & (indices < n_counts)
        check_loaded(
            indices.dtype.kind == "i" and indices.ndim == 1 and is_valid.all(),
            f"The indices of deviations must be integers below {n_counts}.",
        )


@dataclass(frozen=True)
class DataAugmentation:
    """Parallel Markov chains around a fitted network.

    The chains start with the dispersion that complete cases alone would give. That is
    too wide only where incomplete rows are informative, and there they converge fast.

    If only a fraction f of the rows is used, all counts are scaled by f and the
    resulting deviations by 1 / sqrt(f).
    """

    exact: ExactInference
    prior: Prior
    counts: Sequence[Floats]
    complete_case_counts: Sequence[Floats]

    def run_chains(
        self, missingness: MissingnessModel, n_em_steps: int
    ) -> CountDeviations:
        """Return up to `N_IMPUTATIONS` imputations, from the chains' second halves."""
        rng = np.random.default_rng(0)
        n_steps = min(max(n_em_steps, MIN_STEPS), MAX_STEPS)
        if not all(counts.any() for counts in self.complete_case_counts):
            n_steps = MAX_STEPS  # latent variables mix slowly
        codes, fraction = self._thin_rows(
            *missingness.simulate_rows(self.exact, rng), n_steps
        )
        n_chains = min(
            max(CODES_PER_STEP // (codes.size + 1), MIN_CHAINS), N_IMPUTATIONS
        )
        kept = np.linspace(n_steps - 1, n_steps // 2, N_IMPUTATIONS // n_chains)
        steps = islice(self._iterate_chains(codes, fraction, n_chains, rng), n_steps)
        samples = [step for i, step in enumerate(steps) if i in kept.astype(int)]
        deviations = map(np.concatenate, zip(*samples, strict=True))
        # A count that no imputation changes differs from its mean by rounding alone.
        return CountDeviations.from_dense(
            [d * (np.ptp(d, axis=0) > 0) / math.sqrt(fraction) for d in deviations]
        )

    def _iterate_chains(
        self, codes: Codes, fraction: float, n_chains: int, rng: np.random.Generator
    ) -> Iterator[list[Floats]]:
        """Yield each variable's deviations, shaped (chains, rows, states)."""
        distributions, evidence = self.exact.network.distributions, Evidence(codes)
        expected, _ = self.exact.compute_expected_counts(
            evidence, np.ones(len(evidence))
        )
        counts = [fraction * array for array in self.counts]
        cases = [fraction * array for array in self.complete_case_counts]
        stationary = self.prior.make_posteriors(distributions, counts, cases)
        initial_counts = [*map(_scale_to_complete_cases, counts, cases)]
        posteriors = self.prior.make_posteriors(distributions, initial_counts, cases)

        deviations = [np.zeros((n_chains, *array.shape)) for array in counts]
        chains = BatchedNetworks.from_parameters(self.exact, deviations)
        rows = chains.repeat_evidence(evidence)
        while True:
            chains = chains.with_parameters(
                [
                    p.sample_parameters(d, rng)
                    for p, d in zip(posteriors, deviations, strict=True)
                ]
            )
            joint, imputed = chains.exact.network, chains.exact.sample(rows, 1, rng)
            records = Records(joint.sizes, imputed, np.ones(len(rows)))
            sampled = chains.collect_statistics(
                count_families(records, joint.graph), rng
            )
            # EM counts nothing for a variable with no evidence on it or a descendant.
            deviations = [
                draws - mean if mean.any() else np.zeros_like(draws)
                for draws, mean in zip(sampled, expected, strict=True)
            ]
            posteriors = stationary
            yield deviations

    def _thin_rows(
        self, codes: Codes, fraction: float, n_steps: int
    ) -> tuple[Codes, float]:
        """Return every nth row if all cost over `MAX_COST`, and their fraction."""
        if not codes.size:
            return codes, fraction
        row_cost = self.exact.estimate_cost(Evidence(codes), "likelihood")
        excess = row_cost * codes.shape[1] * MIN_CHAINS * n_steps / MAX_COST
        stride = max(math.floor(min(excess, fraction / MIN_ROW_FRACTION)), 1)
        return codes[:, ::stride], fraction / stride


def _scale_to_complete_cases(counts: Floats, complete_cases: Floats) -> Floats:
    """Scale each row of `counts` to its number of complete cases, if there are any."""
    if not complete_cases.any():
        return counts
    return normalize_rows(counts) * complete_cases.sum(1, keepdims=True)
