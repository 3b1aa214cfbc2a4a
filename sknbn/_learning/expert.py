"""A prior network as a Dirichlet prior (Heckerman, Geiger and Chickering, 1995)."""

import warnings
from collections.abc import Sequence

import numpy as np

from .._distributions.network import Network
from .._inference.exact.engine import ExactInference
from .._inference.policy import can_count_exactly
from .._model.evidence import Evidence
from .._model.types import Floats, Integers
from .pooled import compute_log_rising_factorial
from .priors import DirichletPrior

N_SAMPLES = 2**16
# So that a row of probability 0 keeps the prior's parameters until data reach it.
MIN_ROW_WEIGHT = 1e-12
# The candidate weights, and the median and log-scale of their log-normal hyperprior.
WEIGHT_GRID = np.geomspace(0.1, 1e4, 51)
DEFAULT_WEIGHT, WEIGHT_LOG_SCALE = 10, 1.5


class NetworkPseudocounts:
    """The pseudocounts that a prior network implies, for any weight.

    Parameters
    ----------
    prior_network : Network
        Its variables are the first of the model's.
    row_weights : list of arrays
        The pseudocount total of each parameter row, for one unit of weight.
    state_indices : list of arrays
        The model's code for each state of each variable of `prior_network`.
    sizes : list of int
        The number of states of each of the model's variables. States and variables
        that `prior_network` lacks get one unit of weight, whatever the weight.
    """

    def __init__(
        self,
        prior_network: Network,
        row_weights: Sequence[Floats],
        state_indices: Sequence[Integers],
        sizes: Sequence[int],
    ) -> None:
        unit_counts = [
            np.maximum(weights, MIN_ROW_WEIGHT)[:, None] * parameters
            for weights, parameters in zip(
                row_weights, prior_network.parameters, strict=True
            )
        ]
        ones = [np.ones(counts.shape) for counts in unit_counts]
        self._unit_counts = prior_network.reindex_statistics(
            unit_counts, state_indices, sizes
        )
        is_known = prior_network.reindex_statistics(ones, state_indices, sizes)
        self._distributions = prior_network.distributions
        self._n_new_variables = len(sizes) - len(unit_counts)
        self._new_state_counts = []
        for counts, known in zip(self._unit_counts, is_known, strict=True):
            totals = counts.sum(1, keepdims=True)
            totals = np.where(totals, totals, 1 / counts.size)
            self._new_state_counts.append((1 - known) * totals)

    def make_prior(self, weight: float) -> DirichletPrior:
        """Return the prior for a weight that the user gave."""
        return self._scale_counts([weight] * len(self._unit_counts))

    def make_learned_prior(
        self, weight: float, observed_counts: Sequence[Floats] | None = None
    ) -> DirichletPrior:
        """Return the prior for a weight from `estimate_weight`.

        Parameter rows that the estimate could not test get at most `DEFAULT_WEIGHT`:
        those with latent variables, and those that are zero in `observed_counts`.
        """
        weights = []
        for v, distribution in enumerate(self._distributions):
            is_tested = not distribution.has_latent_variables and (
                observed_counts is None or observed_counts[v].any(1, keepdims=True)
            )
            weights.append(np.where(is_tested, weight, min(weight, DEFAULT_WEIGHT)))
        return self._scale_counts(weights)

    def estimate_weight(self, counts: Sequence[Floats]) -> float:
        """Return the posterior mode of the weight, given complete-case counts."""
        scores = -np.square(np.log(WEIGHT_GRID / DEFAULT_WEIGHT) / WEIGHT_LOG_SCALE) / 2
        for n, unit, new in zip(
            counts, self._unit_counts, self._new_state_counts, strict=False
        ):
            n = n * (unit + new > 0)  # a contradicted zero is impossible at any weight
            scores += _sum_log_rising(unit, new, n)
            scores -= _sum_log_rising(unit.sum(1), new.sum(1), n.sum(1))
        return float(WEIGHT_GRID[scores.argmax()])

    def _scale_counts(self, weights: Sequence[Floats | float]) -> DirichletPrior:
        triples = zip(weights, self._unit_counts, self._new_state_counts, strict=True)
        counts = [weight * unit + new for weight, unit, new in triples]
        return DirichletPrior([*counts, *[1.0] * self._n_new_variables])


def _sum_log_rising(unit: Floats, new: Floats, counts: Floats) -> Floats:
    """Return a term of the Dirichlet-multinomial likelihood, for each candidate."""
    is_positive = counts > 0
    pseudocounts = WEIGHT_GRID[:, None] * unit[is_positive] + new[is_positive]
    return compute_log_rising_factorial(pseudocounts, counts[is_positive]).sum(1)


def compute_row_probabilities(exact: ExactInference) -> list[Floats]:
    """Return the probability that each parameter row applies to a random case."""
    network = exact.network
    empty = Evidence.make_empty(network.sizes)
    # Likelihoods of 1 change nothing, but keep every variable from being pruned.
    ones = {v: np.ones((size, 1)) for v, size in enumerate(network.sizes)}
    if can_count_exactly(exact, evidence := empty.with_likelihoods(ones)):
        statistics, _ = exact.compute_expected_counts(evidence, np.ones(1))
        return [counts.sum(1) for counts in statistics]
    warnings.warn(
        "The prior network is too dense for exact inference, so the probabilities of "
        f"its parent configurations are estimated from {N_SAMPLES:,} draws.",
        stacklevel=2,
    )
    codes = exact.sample(empty, N_SAMPLES, np.random.default_rng(0))
    weights = np.full(N_SAMPLES, 1 / N_SAMPLES)
    return [
        d.collect_statistics(network.select_family(codes, v), weights).sum(1)
        for v, d in enumerate(network.distributions)
    ]
