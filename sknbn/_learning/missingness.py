"""A model of which values are missing, from which incomplete rows can be simulated.

Posterior sampling needs incomplete rows to measure how much information they lack, but
a fitted model must store no training row. So it stores this model instead. A missing
indicator is regressed on the observed values of variables that are missing less often,
which represents data that are missing at random or missing in blocks.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from .._inference.exact.engine import ExactInference
from .._model.evidence import Evidence
from .._model.graph import Graph
from .._model.records import Records, Rows
from .._model.serialization import check_loaded, check_loaded_array, stored
from .._model.types import MISSING, Codes, Floats, Integers

# Complete and incomplete rows are each subsampled to this many.
MAX_SAMPLE_ROWS = 2**13
MAX_FEATURES = 64


@stored("MissingnessRegression", "variable", "predictors", "states", "coefficients")
class MissingnessRegression(NamedTuple):
    """A linear probability model of whether one variable is missing."""

    variable: int
    #: Feature i is 1 if variable ``predictors[i]`` has the code ``states[i]``.
    predictors: Integers
    states: Integers
    #: The intercept, then one for each feature.
    coefficients: Floats

    def predict_probability(self, codes: Codes) -> Floats:
        """Return each row's probability, which may lie outside 0 to 1."""
        features = codes[self.predictors] == self.states[:, None]
        return self.coefficients[0] + self.coefficients[1:] @ features


@stored("MissingnessModel", "regressions", "complete_weight", "incomplete_weight")
@dataclass(frozen=True, eq=False)
class MissingnessModel:
    """One regression for each variable with missing values, in simulation order."""

    regressions: Sequence[MissingnessRegression]
    complete_weight: float
    incomplete_weight: float

    @classmethod
    def fit(
        cls,
        graph: Graph,
        rows: Rows,
        weight: float,
        incomplete_rows: Rows | None,
        incomplete_weight: float,
    ) -> Self:
        """Fit to `rows`, given the incomplete ones among them and both weights."""
        complete_weight = max(weight - incomplete_weight, 0.0)
        if incomplete_rows is None:
            return cls([], complete_weight, 0.0)
        sample = subsample_rows(rows, weight)
        if weight > MAX_SAMPLE_ROWS:  # the incomplete rows may be too rare in it
            complete = sample.filter_rows(sample.find_complete_rows())
            incomplete = subsample_rows(incomplete_rows, incomplete_weight)
            sample = Records(
                rows.sizes,
                np.hstack([complete.codes, incomplete.codes]),
                np.hstack([complete.weights, incomplete.weights]),
            )
        return cls(_fit_regressions(graph, sample), complete_weight, incomplete_weight)

    def simulate_rows(
        self, exact: ExactInference, rng: np.random.Generator
    ) -> tuple[Codes, float]:
        """Return rows like those that need an E-step, and their fraction of those."""
        network, n_rows = exact.network, 4 * MAX_SAMPLE_ROWS
        codes = exact.sample(Evidence.make_empty(network.sizes), n_rows, rng)
        for regression in self.regressions:
            is_missing = rng.random(n_rows) < regression.predict_probability(codes)
            codes[regression.variable, is_missing] = MISSING
        simulated, weight = (
            Records(network.sizes, codes, np.ones(n_rows)),
            self.incomplete_weight,
        )
        if network.has_latent_variables:
            weight += self.complete_weight
        else:
            simulated = simulated.filter_rows(~simulated.find_complete_rows())
        if not simulated.weights.size:
            return simulated.codes, 1.0
        # A systematic sample of sorted rows is stratified, which lowers its variance.
        sample_size = min(weight, MAX_SAMPLE_ROWS)
        codes = simulated.merge_duplicates().resample(
            sample_size / len(simulated.weights)
        )
        return codes, sample_size / weight

    def check_shapes(self, network_sizes: Sequence[int]) -> None:
        """Raise `ValueError` unless the model is valid for these variables."""
        weights = np.array([self.complete_weight, self.incomplete_weight])
        check_loaded_array(weights, [2], "The row weights of a missingness model", 0)
        for variable, predictors, states, coefficients in self.regressions:
            check_loaded_array(coefficients, [1 + len(states)], "coefficients")
            check_loaded(
                states.dtype.kind == "i", f"states must be integers; got {states}."
            )
            check_loaded(
                predictors.shape == states.shape
                and {variable, *predictors} <= set(range(len(network_sizes))),
                f"predictors must be {len(states)} variables; got {predictors}.",
            )


def subsample_rows(rows: Rows, weight: float | None = None) -> Records:
    """Return a systematic sample in memory, reweighted to the total `weight`."""
    weight = weight or float(rows.sum_statistics(_sum_weights)[0])
    fraction = min(MAX_SAMPLE_ROWS / weight, 1)
    codes = rows.resample(fraction)
    return Records(rows.sizes, codes, np.full(codes.shape[1], 1 / fraction))


def _sum_weights(records: Records) -> list[Floats]:
    return [np.asarray(records.weights.sum())]


def _fit_regressions(graph: Graph, sample: Records) -> list[MissingnessRegression]:
    """Fit each indicator by weighted least squares."""
    codes, sizes = sample.codes, sample.sizes
    is_missing = codes == MISSING
    missing_weights = is_missing @ sample.weights
    order = np.argsort(missing_weights, kind="stable").tolist()
    ranks, blankets = np.argsort(order).tolist(), _find_markov_blankets(graph)
    roots, regressions = np.sqrt(sample.weights, dtype=np.float32), []
    for rank, v in enumerate(order):
        if not missing_weights[v]:
            continue
        # Variables that are missing together have equal rates, so they are adjacent.
        features = [(u, MISSING) for u in order[max(rank - 1, 0) : rank]]
        for u in blankets[v]:
            if ranks[u] < rank:
                # The last state is the reference level.
                features += [(u, state) for state in range(MISSING, sizes[u] - 1)]
        features = list(dict.fromkeys(features))[:MAX_FEATURES]
        predictors, states = np.array(features, np.intp).reshape(-1, 2).T.copy()
        indicators = codes[predictors] == states.astype(codes.dtype)[:, None]
        design = np.vstack([np.ones_like(is_missing[v]), indicators, is_missing[v]])
        weighted = design * roots
        gram = (weighted @ weighted.T).astype(np.float64)
        coefficients = np.linalg.lstsq(gram[:-1, :-1], gram[:-1, -1], rcond=1e-6)[0]
        regressions.append(MissingnessRegression(v, predictors, states, coefficients))
    return regressions


def _find_markov_blankets(graph: Graph) -> list[list[int]]:
    """Return each variable's parents and children, and then its children's parents."""
    neighbours = [list(parents) for parents in graph.parents]
    coparents: list[list[int]] = [[] for _ in graph.parents]
    for parent, child in graph.edges:
        neighbours[parent].append(child)
        coparents[parent] += graph.parents[child][:MAX_FEATURES]
    return [a + b for a, b in zip(neighbours, coparents, strict=True)]
