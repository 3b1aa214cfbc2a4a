"""The one interface for inference, exact or approximate."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

import numpy as np
from scipy.special import softmax

from .._model.binning import BinnedVariable
from .._model.configurations import enumerate_states
from .._model.evidence import Evidence, make_batch_slices
from .._model.types import MISSING, Codes, Floats

# Up to this many configurations, enumeration is faster than search.
MAX_ENUMERATED = 2**10
# The number of codes to hold at once, where each row is expanded to several.
MAX_BATCH_CELLS = 2**22


class Inference(ABC):
    """Queries on a joint distribution, with separate evidence in each row.

    A subclass implements the four abstract methods. The others are derived from them.
    """

    @property
    @abstractmethod
    def sizes(self) -> Sequence[int]:
        """Each variable's number of states."""

    @abstractmethod
    def compute_marginals(self, evidence: Evidence, targets: Sequence[int]) -> Floats:
        """Return posteriors shaped (states of the targets, rows); NaN if impossible."""

    @abstractmethod
    def log_likelihood(
        self, evidence: Evidence, given: Evidence | None = None
    ) -> Floats:
        """Return each row's log P(evidence), or log P(evidence | given)."""

    @abstractmethod
    def sample(self, evidence: Evidence, n: int, rng: np.random.Generator) -> Codes:
        """Draw `n` consecutive completions per row; impossible rows are not filled."""

    @abstractmethod
    def compute_map(self, evidence: Evidence, targets: Sequence[int]) -> Codes:
        """Return a copy of the codes, with the marginal MAP states of `targets`.

        Other missing variables are summed out. Impossible rows are not filled.
        """

    def compute_means(
        self, evidence: Evidence, continuous: Mapping[int, BinnedVariable]
    ) -> Floats:
        """Return posterior means, shaped (variables, rows); NaN if impossible.

        This default and the next three are for a network over bins: given its bin, a
        continuous value is assumed independent of all other variables. The caller
        replaces the means and quantiles of observed values.
        """
        posteriors = self._split_marginals(evidence, list(continuous))
        return np.array(
            [
                variable.compute_means(posteriors[v], evidence.ranges.get(v))
                for v, variable in continuous.items()
            ]
        )

    def compute_quantiles(
        self,
        evidence: Evidence,
        continuous: Mapping[int, BinnedVariable],
        levels: Floats,
    ) -> Floats:
        """Return quantiles shaped (variables, levels, rows); NaN if impossible."""
        posteriors = self._split_marginals(evidence, list(continuous))
        return np.array(
            [
                variable.compute_quantiles(
                    posteriors[v], levels, evidence.ranges.get(v)
                )
                for v, variable in continuous.items()
            ]
        )

    def compute_log_density(
        self,
        evidence: Evidence,
        given: Evidence | None,
        continuous: Mapping[int, BinnedVariable],
    ) -> Floats:
        """Return `log_likelihood`, with a density for each observed number."""
        scores = self.log_likelihood(evidence, given)
        for v, numbers in evidence.numbers.items():
            scores = scores + continuous[v].compute_log_density(numbers)
        return scores

    def sample_values(
        self,
        evidence: Evidence,
        n: int,
        continuous: Mapping[int, BinnedVariable],
        rng: np.random.Generator,
    ) -> tuple[Codes, dict[int, Floats]]:
        """Return the codes of `sample`, and the continuous values of the same draws.

        Observed values are kept. The others are NaN in an impossible row.
        """
        codes, values = self.sample(evidence, n, rng), {}
        for v, variable in continuous.items():
            bounds = evidence.ranges[v].repeat(n, 1) if v in evidence.ranges else None
            values[v] = variable.sample_values(codes[v], rng, bounds)
            if v in evidence.numbers:
                observed = evidence.numbers[v].repeat(n)
                values[v] = np.where(np.isnan(observed), values[v], observed)
        return codes, values

    def compute_label_map(self, evidence: Evidence, discrete: Sequence[int]) -> Codes:
        """Return the codes, with the most probable joint state of `discrete`.

        Marginal MAP with the bins summed out is often intractable. So a row gets the
        more probable of two candidates: the labels of the MPE over labels and bins, and
        each label's posterior mode. That is exact if one label is missing, or no bin.
        """
        with_states = np.flatnonzero(self.sizes).tolist()
        binned = sorted(set(with_states) - set(discrete))
        codes, is_missing = (
            self.compute_map(evidence, with_states),
            evidence.codes == MISSING,
        )
        codes[binned] = evidence.codes[binned]
        indices = np.flatnonzero(
            is_missing[binned].any(0) & is_missing[list(discrete)].any(0)
        )
        ends = np.cumsum([self.sizes[v] for v in discrete])
        for batch in make_batch_slices(
            len(indices), MAX_BATCH_CELLS // sum(self.sizes)
        ):
            rows = evidence.take(indices[batch])
            mpe, modes = codes.take(indices[batch], axis=1), rows.codes.copy()
            posteriors = np.split(self.compute_marginals(rows, discrete), ends[:-1])
            modes[list(discrete)] = [posterior.argmax(0) for posterior in posteriors]
            is_possible = ~np.isnan(posteriors[0][0])
            if (differing := np.flatnonzero((mpe != modes).any(0) & is_possible)).size:
                mpe_scores, mode_scores = (
                    self.log_likelihood(rows.with_codes(candidates).take(differing))
                    for candidates in (mpe, modes)
                )
                better = differing[mode_scores > mpe_scores]
                codes[:, indices[batch][better]] = modes[:, better]
        return codes

    def compute_joint(self, evidence: Evidence, variables: Sequence[int]) -> Floats:
        """Return the flat joint posterior of `variables`, given one row.

        The last variable varies fastest. This applies the chain rule, with a row for
        each configuration of the earlier variables.
        """
        sizes = [self.sizes[v] for v in variables]
        if not sizes:  # certain, unless the evidence is impossible
            return self.compute_marginals(evidence, [0]).sum(0).round()
        joint = self.compute_marginals(evidence, variables[:1])[:, 0]
        for n in range(1, len(variables)):
            possible = np.flatnonzero(joint > 0)
            rows = evidence.take(np.zeros_like(possible))
            rows.codes[list(variables[:n])] = enumerate_states(sizes[:n])[:, possible]
            conditional = np.zeros((len(joint), sizes[n]))
            conditional[possible] = self.compute_marginals(rows, [variables[n]]).T
            joint = (joint[:, None] * conditional).ravel()
        return joint

    def compute_top_k_map(
        self, evidence: Evidence, targets: Sequence[int], n: int
    ) -> tuple[Codes, Floats]:
        """Return up to `n` configurations and their probabilities, in descending order.

        The codes are shaped (targets, configurations), and are empty for an impossible
        row.
        """
        sizes = [self.sizes[v] for v in targets]
        if math.prod(sizes) <= max(MAX_ENUMERATED, n):
            states, probabilities = (
                enumerate_states(sizes),
                self.compute_joint(evidence, targets),
            )
            best = np.argsort(-probabilities, kind="stable")[:n]
            best = best[probabilities[best] > 0]
            return states[:, best], probabilities[best]
        codes, scores = self._search_top_k(evidence, targets, n)
        return codes[list(targets)], np.exp(scores)

    def _split_marginals(
        self, evidence: Evidence, targets: Sequence[int]
    ) -> dict[int, Floats]:
        """Return each target's posterior, shaped (states, rows)."""
        ends = np.cumsum([self.sizes[v] for v in targets])
        posteriors = np.split(self.compute_marginals(evidence, targets), ends[:-1])
        return dict(zip(targets, posteriors, strict=True))

    def _apply_bayes_rule(self, evidence: Evidence, given: Evidence) -> Floats:
        """Return log P(evidence, given) - log P(given), or NaN for 0 / 0."""
        with np.errstate(invalid="ignore"):
            return self.log_likelihood(evidence & given) - self.log_likelihood(given)

    def _search_top_k(
        self, evidence: Evidence, targets: Sequence[int], n: int
    ) -> tuple[Codes, Floats]:
        """Find the `n` most probable completions by Lawler's (1972) partitioning.

        After a subspace's MAP is found, the remainder is partitioned by the first
        variable that differs from it. Each new subspace is one row for `compute_map`.
        """
        unobserved = [v for v in targets if evidence.codes[v, 0] == MISSING]
        best, scores, subspaces = evidence.codes[:, :0], np.empty(0), evidence.codes
        while subspaces.size:
            rows = evidence.take(np.zeros(subspaces.shape[1], np.intp))
            completions = self.compute_map(rows.with_codes(subspaces), targets)
            possible = (completions[unobserved] != MISSING).all(0)
            subspaces, completions = subspaces[:, possible], completions[:, possible]
            rows = evidence.take(np.zeros(subspaces.shape[1], np.intp))
            assigned = Evidence(
                np.where(completions == rows.codes, MISSING, completions)
            )
            n_old, best = len(scores), np.hstack([best, completions])
            scores = np.append(scores, self.log_likelihood(assigned, rows))
            kept = np.argsort(-scores, kind="stable")[:n]
            kept = kept[scores[kept] > -np.inf]
            best, scores = best[:, kept], scores[kept]
            # A subspace's MAP bounds its remainder, so the nth result needs no split.
            new = [i - n_old for i in kept[: n - 1] if i >= n_old]
            splits = (
                self._partition_subspace(subspaces[:, i], completions[:, i], unobserved)
                for i in new
            )
            subspaces = np.hstack([subspaces[:, :0], *splits])
        return best, scores

    def _partition_subspace(
        self, subspace: Codes, best: Codes, variables: Sequence[int]
    ) -> Codes:
        """Return rows that partition the subspace `subspace`, excluding `best`."""
        prefix, rows = subspace.copy(), [np.empty((len(subspace), 0), subspace.dtype)]
        for v in variables:
            if subspace[v] == MISSING:
                rows.append(prefix[:, None].repeat(self.sizes[v] - 1, axis=1))
                rows[-1][v] = np.delete(np.arange(self.sizes[v]), best[v])
                prefix[v] = best[v]
        return np.hstack(rows)


def normalize_log_weights(scores: Floats) -> Floats:
    """Return the softmax of each column; NaN if all its entries are minus infinity."""
    with np.errstate(invalid="ignore"):
        return softmax(scores, axis=0)
