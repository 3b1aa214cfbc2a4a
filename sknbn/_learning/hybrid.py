"""Parameter learning for a network with regression nodes.

Given complete rows, each regression is fitted on its own, and the count-based
distributions (CPTs and noisy-MAX) are fitted together by `ParameterEstimator`. Missing
values are imputed by data augmentation. The estimate is fitted to all the retained
imputations, and the posterior is the mixture of the fits to each one.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from .._distributions.hybrid import HybridNetwork
from .._distributions.network import Network
from .._distributions.regression import CONTINUOUS, RegressionDistribution
from .._inference.exact.engine import ExactInference
from .._inference.hybrid.moves import resample_missing
from .._model.graph import Graph
from .._model.random import allocate_draws, make_numpy_generator
from .._model.records import Records
from .._model.serialization import check_loaded, stored
from .._model.types import MISSING, Floats, Mask
from .em import ParameterEstimator
from .estimate import ParameterEstimate
from .initial_imputation import impute_initial_values
from .priors import Prior
from .regression import fit_regression, refit_regression, update_regression

# Data augmentation discards this many steps, and then keeps as many.
N_IMPUTATIONS = 10
# The MCMC sweeps over the missing values in one step.
N_SWEEPS = 3


@stored("HybridEstimate", "network", "count_based", "n_iter", "imputation_fits")
@dataclass(frozen=True, eq=False)
class HybridEstimate:
    """The counterpart of `ParameterEstimate`, for a `HybridNetwork`."""

    network: HybridNetwork
    #: The same variables, with a parentless placeholder for each regression.
    count_based: ParameterEstimate
    #: The number of imputation steps; 1 for complete rows, None for a given network.
    n_iter: int | None = None
    #: The fit to each imputation; None if `update` has made those unknown.
    imputation_fits: Sequence["HybridEstimate"] | None = field(default_factory=list)

    @property
    def counts(self) -> Sequence[Floats] | None:
        """As for `ParameterEstimate`."""
        return self.count_based.counts

    @property
    def complete_case_counts(self) -> Sequence[Floats] | None:
        """As for `ParameterEstimate`."""
        return self.count_based.complete_case_counts

    def count_support(self) -> list[Floats] | None:
        """Return complete-case counts; a regression has those of its child alone."""
        return self.count_based.count_support()

    def check_posterior(self) -> None:
        """Raise `ValueError` if the posterior is not known."""
        if not self.imputation_fits:
            self.count_based.check_posterior()

    def sample_networks(
        self, prior: Prior, n_draws: int, rng: np.random.Generator
    ) -> Iterator[HybridNetwork]:
        """Yield networks from the posterior; `prior` is the count-based variables'."""
        if fits := self.imputation_fits:
            for fit, n in zip(
                fits, allocate_draws(np.ones(len(fits)), n_draws, rng), strict=True
            ):
                yield from fit.sample_networks(prior, n, rng)
            return
        exact, sizes = (
            ExactInference(self.count_based.network),
            [n_draws] * (n_draws > 0),
        )
        for batch in self.count_based.sample_posterior(prior, exact, sizes, rng):
            for count_based in batch:
                regressions = {
                    v: d.sample_posterior(rng)
                    for v, d in self.network.regressions.items()
                }
                yield self.network.with_parts(count_based, regressions)

    def validate(self) -> None:
        """Raise `ValueError` unless both parts have the same variables."""
        check_loaded(
            self.count_based.network.sizes == self.network.sizes,
            f"The sizes of count_based must be {self.network.sizes}.",
        )


@dataclass(frozen=True)
class HybridEstimator:
    """Fits a `HybridNetwork`."""

    #: Fits the count-based distributions.
    count_estimator: ParameterEstimator
    graph: Graph
    #: By continuous variable.
    bin_edges: Mapping[int, Floats]
    #: The ordered discrete variables.
    ordinal: Collection[int] = ()

    def fit(
        self, template: Network, kinds: Mapping[int, str], records: Records
    ) -> HybridEstimate:
        """Fit `template`, with a regression of each of `kinds` for its placeholders."""
        values, weights = self._read_values(records), records.weights
        if not (is_missing := np.isnan(values)).any():
            return self._select_forms(template, kinds, values, weights, is_missing)

        rng = make_numpy_generator(self.count_estimator.random_state)
        values, imputations, fits = impute_initial_values(records, rng), [], []
        for step in range(2 * N_IMPUTATIONS):
            # The first imputations are linear, so the forms are selected once more.
            if step in (0, N_IMPUTATIONS):
                fit = self._select_forms(template, kinds, values, weights, is_missing)
            else:
                fit = self._refit(fit, values, weights, is_missing)
            if step >= N_IMPUTATIONS:
                imputations.append(values)
                fits.append(fit)
            (drawn,) = fit.sample_networks(self.count_estimator.prior, 1, rng)
            values = resample_missing(drawn, values, is_missing, rng, N_SWEEPS)

        fit = self._refit(fit, *_stack_imputations(imputations, weights, is_missing))
        count_based = fit.count_based.with_complete_cases(records)
        return HybridEstimate(fit.network, count_based, 2 * N_IMPUTATIONS, fits)

    def update(self, previous: HybridEstimate, records: Records) -> HybridEstimate:
        """Add a batch, whose missing values are imputed under `previous`."""
        values, weights = self._read_values(records), records.weights
        fits = previous.imputation_fits and None
        if (is_missing := np.isnan(values)).any():
            rng = make_numpy_generator(self.count_estimator.random_state)
            chain, fits = [impute_initial_values(records, rng)], None
            for _ in range(2 * N_IMPUTATIONS):
                chain.append(
                    resample_missing(
                        previous.network, chain[-1], is_missing, rng, N_SWEEPS
                    )
                )
            values, weights, is_missing = _stack_imputations(
                chain[-N_IMPUTATIONS:], weights, is_missing
            )
        rows = self._encode_values(previous.network.sizes, values, weights)
        count_based = self.count_estimator.update(previous.count_based, rows)
        if fits is None:
            count_based = count_based.with_complete_cases(records, previous.count_based)
        regressions = {
            v: update_regression(d, *self._select_rows(v, values, weights, is_missing))
            for v, d in previous.network.regressions.items()
        }
        network = previous.network.with_parts(count_based.network, regressions)
        return HybridEstimate(network, count_based, 1, fits)

    def _select_forms(
        self,
        template: Network,
        kinds: Mapping[int, str],
        values: Floats,
        weights: Floats,
        is_missing: Mask,
    ) -> HybridEstimate:
        """Fit complete rows, choosing the features of each regression."""
        regressions = {}
        for v, kind in kinds.items():
            family = self.graph.get_family(v)
            columns, row_weights = self._select_rows(v, values, weights, is_missing)
            regressions[v] = fit_regression(
                columns,
                [
                    CONTINUOUS if u in self.bin_edges else template.sizes[u]
                    for u in family
                ],
                row_weights,
                kind=kind,
                ordinal=[i for i, u in enumerate(family) if u in self.ordinal],
            )
        return self._fit_counts(template, regressions, values, weights)

    def _refit(
        self, fit: HybridEstimate, values: Floats, weights: Floats, is_missing: Mask
    ) -> HybridEstimate:
        """Fit complete rows with the features of `fit`."""
        regressions = {
            v: refit_regression(d, *self._select_rows(v, values, weights, is_missing))
            for v, d in fit.network.regressions.items()
        }
        return self._fit_counts(fit.count_based.network, regressions, values, weights)

    def _fit_counts(
        self,
        template: Network,
        regressions: Mapping[int, RegressionDistribution],
        values: Floats,
        weights: Floats,
    ) -> HybridEstimate:
        rows = self._encode_values(template.sizes, values, weights)
        count_based = self.count_estimator.fit(template, rows, with_posterior=True)
        network = HybridNetwork(self.graph, [], self.bin_edges)
        return HybridEstimate(
            network.with_parts(count_based.network, regressions), count_based, 1
        )

    def _select_rows(
        self, variable: int, values: Floats, weights: Floats, is_missing: Mask
    ) -> tuple[list[Floats], Floats]:
        """Return a family's values and weights, in the rows that inform its child.

        If neither the child nor a descendant is observed, its imputed value is only
        a sample of the previous fit.
        """
        descendants = self.graph.find_descendants([variable])
        rows = ~is_missing[sorted(descendants)].all(0)
        rows = rows if rows.any() else ~rows
        return [values[u, rows] for u in self.graph.get_family(variable)], weights[rows]

    def _read_values(self, records: Records) -> Floats:
        """Return the rows as floats, with NaN for a missing value."""
        values = np.where(records.codes == MISSING, np.nan, records.codes)
        for v, numbers in records.numbers.items():
            values[v] = numbers
        return values

    def _encode_values(
        self, sizes: tuple[int, ...], values: Floats, weights: Floats
    ) -> Records:
        codes = [
            self.bin_edges[v].searchsorted(row) if v in self.bin_edges else row
            for v, row in enumerate(values)
        ]
        return Records(sizes, np.array(codes, np.int32), weights)


def _stack_imputations(
    imputations: Sequence[Floats], weights: Floats, is_missing: Mask
) -> tuple[Floats, Floats, Mask]:
    """Return the complete rows once, and each imputation of the others."""
    is_incomplete, n = is_missing.any(0), len(imputations)
    rows = np.hstack(
        [np.flatnonzero(~is_incomplete), *[np.flatnonzero(is_incomplete)] * n]
    )
    parts = [values[:, is_incomplete] for values in imputations]
    values = np.hstack([imputations[0][:, ~is_incomplete], *parts])
    return values, (weights / np.where(is_incomplete, n, 1))[rows], is_missing[:, rows]
