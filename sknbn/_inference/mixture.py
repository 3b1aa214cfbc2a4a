"""Inference on a finite mixture of models."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import logsumexp
from sklearn.exceptions import ConvergenceWarning

from .._model.binning import QUANTILE_LEVELS, BinnedVariable
from .._model.evidence import Evidence
from .._model.random import sample_categorical
from .._model.segments import expand_segments
from .._model.types import MISSING, Codes, Floats, Integers
from .base import Inference, normalize_log_weights

# The open branch-and-bound subproblems per row.
MAX_SUBPROBLEMS = 64
# A bound within this many nats of the best score is treated as equal to it.
TOLERANCE = 1e-7


@dataclass(frozen=True)
class Mixture(Inference):
    """Weights each member by its posterior probability given the row's evidence."""

    members: Sequence[Inference]
    log_weights: Floats

    @property
    def sizes(self) -> Sequence[int]:
        return self.members[0].sizes

    def compute_marginals(self, evidence: Evidence, targets: Sequence[int]) -> Floats:
        mixed, total = np.zeros((1, 1)), np.zeros(len(evidence))
        for member, weight in zip(
            self.members, self._compute_responsibilities(evidence), strict=True
        ):
            mixed = mixed + weight * member.compute_marginals(evidence, targets)
            total += weight
        # Renormalise, so that an observed variable is exactly one-hot despite rounding.
        return mixed / total

    def log_likelihood(
        self, evidence: Evidence, given: Evidence | None = None
    ) -> Floats:
        if given is not None:
            return self._apply_bayes_rule(evidence, given)
        return logsumexp(self._compute_log_joint(evidence), axis=0)

    def sample(self, evidence: Evidence, n: int, rng: np.random.Generator) -> Codes:
        components = sample_categorical(
            self._compute_responsibilities(evidence).repeat(n, axis=1), rng
        )
        samplers = [member.sample for member in self.members]
        return sample_mixture(samplers, components, evidence, n, rng)

    def compute_means(
        self, evidence: Evidence, continuous: Mapping[int, BinnedVariable]
    ) -> Floats:
        if self._has_binned_members:
            return super().compute_means(evidence, continuous)
        weights = self._compute_responsibilities(evidence)[:, None]
        means = [member.compute_means(evidence, continuous) for member in self.members]
        return (weights * np.where(weights > 0, means, 0)).sum(0)

    def compute_quantiles(
        self,
        evidence: Evidence,
        continuous: Mapping[int, BinnedVariable],
        levels: Floats,
    ) -> Floats:
        """Pool a grid of each member's quantiles, as a weighted sample."""
        if self._has_binned_members:
            return super().compute_quantiles(evidence, continuous, levels)
        grid = np.union1d(QUANTILE_LEVELS[1:-1], levels)
        masses = np.diff(np.convolve(grid, [0.5, 0.5], "valid"), prepend=0, append=1)
        weights = np.kron(self._compute_responsibilities(evidence), masses[:, None])
        points = np.hstack(
            [m.compute_quantiles(evidence, continuous, grid) for m in self.members]
        )
        order = points.argsort(1)
        cdf = np.take_along_axis(weights[None], order, 1).cumsum(1)
        ranks = np.stack([(cdf < level * cdf[:, -1:]).sum(1) for level in levels], 1)
        return np.take_along_axis(points, np.take_along_axis(order, ranks, 1), 1)

    def compute_log_density(
        self,
        evidence: Evidence,
        given: Evidence | None,
        continuous: Mapping[int, BinnedVariable],
    ) -> Floats:
        if self._has_binned_members:
            return super().compute_log_density(evidence, given, continuous)
        joint = evidence if given is None else evidence & given
        scores = [m.compute_log_density(joint, None, continuous) for m in self.members]
        total = logsumexp(self.log_weights[:, None] + scores, axis=0)
        return total if given is None else total - self.log_likelihood(given)

    def sample_values(
        self,
        evidence: Evidence,
        n: int,
        continuous: Mapping[int, BinnedVariable],
        rng: np.random.Generator,
    ) -> tuple[Codes, dict[int, Floats]]:
        if self._has_binned_members:
            return super().sample_values(evidence, n, continuous, rng)
        weights = self._compute_responsibilities(evidence).repeat(n, axis=1)
        components, codes = (
            sample_categorical(weights, rng),
            evidence.codes.repeat(n, 1),
        )
        values = {v: np.full(len(components), np.nan) for v in continuous}
        for i in np.unique(components[components != MISSING]):
            draws = np.flatnonzero(components == i)
            codes[:, draws], member_values = self.members[i].sample_values(
                evidence.take(draws // n), 1, continuous, rng
            )
            for v, numbers in member_values.items():
                values[v][draws] = numbers
        return codes, values

    def compute_map(self, evidence: Evidence, targets: Sequence[int]) -> Codes:
        """Find the MAP by branch and bound, on variables where members disagree.

        The weighted sum of the members' own MAP probabilities is an upper bound.
        """
        best, scores = evidence.codes.copy(), np.full(len(evidence), -np.inf)
        subproblems, row_indices = evidence.codes, np.arange(len(evidence))
        unproven = np.zeros(len(evidence), bool)
        while row_indices.size:
            rows = evidence.take(row_indices).with_codes(subproblems)
            candidates, bounds, branch_variables = self._bound_subproblems(
                rows, targets
            )
            candidate_scores = self.log_likelihood(rows.with_codes(candidates))
            ascending = np.argsort(candidate_scores, kind="stable")
            better = ascending[
                candidate_scores[ascending] > scores[row_indices[ascending]]
            ]
            best[:, row_indices[better]] = candidates[:, better]
            scores[row_indices[better]] = candidate_scores[better]

            open_ = np.flatnonzero(bounds > scores[row_indices] + TOLERANCE)
            open_ = open_[np.lexsort((-bounds[open_], row_indices[open_]))]
            ranks = np.arange(len(open_)) - row_indices[open_].searchsorted(
                row_indices[open_]
            )
            unproven[row_indices[open_[ranks >= MAX_SUBPROBLEMS]]] = True
            open_ = open_[ranks < MAX_SUBPROBLEMS]
            branches, states, _ = expand_segments(
                np.take(self.sizes, branch_variables[open_])
            )
            parents = open_[branches]
            subproblems, row_indices = subproblems[:, parents], row_indices[parents]
            subproblems[branch_variables[parents], np.arange(len(parents))] = states
        if unproven.any():
            warnings.warn(
                f"The MAP search exceeded {MAX_SUBPROBLEMS} open subproblems, so a "
                "more probable completion may exist in the rows with index "
                f"{evidence.format_rows(unproven)}.",
                ConvergenceWarning,
                stacklevel=2,
            )
        return best

    @property
    def _has_binned_members(self) -> bool:
        """Whether all members have the same distribution within each bin."""
        default = Inference.compute_quantiles
        return all(type(m).compute_quantiles is default for m in self.members)

    def _bound_subproblems(
        self, rows: Evidence, targets: Sequence[int]
    ) -> tuple[Codes, Floats, Integers]:
        """Return the best member's MAP, an upper bound and a branching variable."""
        member_maps, scores = [], []
        for member, log_weight in zip(self.members, self.log_weights, strict=True):
            member_maps.append(member.compute_map(rows, targets))
            scores.append(
                log_weight + member.log_likelihood(rows.with_codes(member_maps[-1]))
            )
        candidates = np.array(member_maps)[
            np.argmax(scores, 0), :, np.arange(len(rows))
        ].T
        # Zero-weight members count too, so that every disagreement is detected.
        weights = np.nan_to_num(normalize_log_weights(np.array(scores))) + TOLERANCE
        disagreement = np.zeros(candidates.shape)
        for weight, member_map in zip(weights, member_maps, strict=True):
            disagreement += weight * (member_map != candidates)
        return candidates, logsumexp(scores, axis=0), disagreement.argmax(0)

    def _compute_log_joint(self, evidence: Evidence) -> Floats:
        """Return log P(member, evidence), shaped (members, rows)."""
        likelihoods = [member.log_likelihood(evidence) for member in self.members]
        return self.log_weights[:, None] + likelihoods

    def _compute_responsibilities(self, evidence: Evidence) -> Floats:
        return normalize_log_weights(self._compute_log_joint(evidence))


def sample_mixture(
    samplers: Sequence[Callable[[Evidence, int, np.random.Generator], Codes]],
    components: Codes | Integers,
    evidence: Evidence,
    n: int,
    rng: np.random.Generator,
) -> Codes:
    """Make each of a row's `n` draws with the sampler at its index in `components`."""
    codes = evidence.codes.repeat(n, axis=1)
    for i in np.unique(components[components != MISSING]):
        draws = np.flatnonzero(components == i)
        codes[:, draws] = samplers[i](evidence.take(draws // n), 1, rng)
    return codes
