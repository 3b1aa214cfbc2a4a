"""The immutable result of parameter learning, and samples from its posterior."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from .._distributions.network import Network
from .._inference.batched import BatchedNetworks
from .._inference.exact.engine import ExactInference
from .._model.cache import LRUCache
from .._model.records import Rows
from .._model.serialization import check_loaded_array, stored
from .._model.types import Floats, Integers
from .augmentation import CountDeviations, DataAugmentation
from .missingness import MissingnessModel
from .priors import Prior
from .statistics import add_statistics, count_complete_cases


@stored(
    "ParameterEstimate",
    "network",
    "counts",
    "n_iter",
    "complete_case_counts",
    "missing_data",
)
@dataclass(frozen=True, eq=False)
class ParameterEstimate:
    """A fitted network, and the statistics that determine its posterior."""

    network: Network
    #: Sufficient statistics, expected ones after EM; None if the network was given.
    counts: Sequence[Floats] | None = None
    #: The number of E-steps; 1 for counting and for stochastic EM. None if the network
    #: was given, or is a member of an average from `fit_shared_families`.
    n_iter: int | None = None
    #: After EM, the counts in the rows that observe each whole family.
    complete_case_counts: Sequence[Floats] | None = None
    #: After EM, the source of imputations for posterior sampling: stored ones, or the
    #: model from which data augmentation simulates rows. None if there is neither.
    missing_data: CountDeviations | MissingnessModel | None = None
    _cache: LRUCache = field(
        default_factory=lambda: LRUCache(1), init=False, repr=False
    )

    def get_observed_counts(self) -> Sequence[Floats]:
        """Return each family's counts in the rows that observe all of it."""
        return self.complete_case_counts or self.counts or []

    def count_support(self) -> list[Floats] | None:
        """Return complete-case counts, or expected ones for a latent family."""
        if self.counts is None:
            return None
        pairs = zip(self.get_observed_counts(), self.counts, strict=True)
        return [cases if cases.any() else counts.round() for cases, counts in pairs]

    def with_complete_cases(
        self, rows: Rows, previous: "ParameterEstimate | None" = None
    ) -> "ParameterEstimate":
        """Record that the counts are of partly imputed `rows`, after `previous`."""
        cases = rows.sum_statistics(partial(count_complete_cases, self.network))
        if previous:
            cases = add_statistics(previous.get_observed_counts(), cases)
        return replace(self, complete_case_counts=cases, missing_data=None)

    def reindex(
        self, state_indices: Sequence[Integers], sizes: Sequence[int], scale: float
    ) -> "ParameterEstimate":
        """Return the counts under new codes and times `scale`, for an update."""
        counts, cases = (
            arrays
            and self.network.reindex_statistics(
                [scale * array for array in arrays], state_indices, sizes
            )
            for arrays in (self.counts, self.complete_case_counts)
        )
        network = self.network.reindex(state_indices, sizes)
        return ParameterEstimate(network, counts, self.n_iter, cases)

    def check_posterior(self) -> None:
        """Raise `ValueError` if the posterior is not known."""
        if self.counts is None:
            raise ValueError(
                "This network was given with parameters but no counts, so their "
                "uncertainty is unknown. Use it as a prior with a sample size: "
                "BayesianNetworkEstimator(prior=network, equivalent_sample_size=n_rows)"
                ".fit(X)."
            )
        if self.complete_case_counts and self.missing_data is None:
            raise ValueError(
                "This network was fitted by EM, and the uncertainty due to missing and "
                "latent values is unknown: partial_fit, stochastic EM and releases "
                "before 0.3.0 do not keep it. Call fit on all the rows together, with "
                "inference='exact'."
            )

    def sample_posterior(
        self,
        prior: Prior,
        exact: ExactInference,
        batch_sizes: Sequence[int],
        rng: np.random.Generator,
    ) -> Iterator[BatchedNetworks]:
        """Yield batches of networks; `exact` is on the fitted one, and sets limits."""
        if not (batch_sizes and (counts := self.counts)):
            return
        posteriors = prior.make_posteriors(
            self.network.distributions, counts, self.get_observed_counts()
        )
        imputations = self._get_imputations(prior, exact)
        for n_draws in batch_sizes:
            if imputations is None:
                deviations = [np.zeros((n_draws, *array.shape)) for array in counts]
            else:
                deviations = imputations.sample(n_draws, counts, rng)
            pairs = zip(posteriors, deviations, strict=True)
            parameters = [posterior.sample_parameters(d, rng) for posterior, d in pairs]
            yield BatchedNetworks.from_parameters(exact, parameters)

    def validate(self) -> None:
        """Raise `ValueError` unless the statistics match the network."""
        shapes = [rows.shape for rows in self.network.parameters]
        for counts in filter(None, [self.counts, self.complete_case_counts]):
            for array, shape in zip(counts, shapes, strict=True):
                check_loaded_array(array, shape, "counts", minimum=0)
        if isinstance(self.missing_data, MissingnessModel):
            self.missing_data.check_shapes(self.network.sizes)
        elif self.missing_data is not None:
            self.missing_data.check_shapes(sum(rows * size for rows, size in shapes))

    def _get_imputations(
        self, prior: Prior, exact: ExactInference
    ) -> CountDeviations | None:
        """Run data augmentation on first use; it is seeded, so this is only a cache."""
        if not isinstance(self.missing_data, MissingnessModel):
            return self.missing_data
        if (imputations := self._cache.take("imputations")) is None:
            imputations = DataAugmentation(
                exact, prior, self.counts or [], self.get_observed_counts()
            ).run_chains(self.missing_data, self.n_iter or 0)
        self._cache.put("imputations", imputations)
        return imputations
