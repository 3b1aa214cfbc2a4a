"""Inference with a fitted stacked ensemble."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
import torch
from scipy.special import logsumexp
from torch import Tensor

from .._inference.chain import ChainRule
from .._inference.mixture import sample_mixture
from .._model.binning import BinnedVariable
from .._model.evidence import Evidence
from .._model.types import MISSING, Codes, Floats
from .._neural.inference import MaskedNetworkInference, pad_rows
from .._neural.targets import Targets
from .marginals import TeacherMarginals
from .module import FoldEnsemble, compute_mean_and_std, make_inputs
from .weights import (
    EXPERTS,
    EnsembleWeights,
    compute_log_ratios,
    compute_missing_fractions,
)

# The mixture weight of the weaker of two joint models. It is low because a small
# advantage on each variable adds up to a large one on a whole row.
MINOR_COMPONENT_WEIGHT = 0.1


@dataclass(frozen=True, kw_only=True)
class MLPInference(MaskedNetworkInference):
    """Uses only the MLP of a `FoldEnsemble`."""

    module: FoldEnsemble
    continuous: Mapping[int, BinnedVariable]

    def _make_inputs(self, evidence: Evidence) -> Tensor:
        return torch.from_numpy(make_inputs(evidence, self.continuous)).to(self.device)

    def _predict_log_proba(self, inputs: Tensor, targets: Targets) -> Tensor:
        features = self.module.compute_features(pad_rows(inputs))
        return self.module.predict_log_proba(features, targets)[:, 0, : inputs.shape[1]]


@dataclass(frozen=True, kw_only=True)
class EnsembleInference(MLPInference):
    """Pools all experts. A state with probability 0 under the teacher keeps it."""

    teacher: TeacherMarginals
    weights: EnsembleWeights

    @torch.inference_mode()
    def compute_means(
        self, evidence: Evidence, continuous: Mapping[int, BinnedVariable]
    ) -> Floats:
        """Combine the pooled mean of the bins with the experts' predicted values."""
        means, module = super().compute_means(evidence, continuous), self.module
        z_scores = np.empty((len(self.continuous), len(EXPERTS) - 1, len(evidence)))
        for rows in self._split_rows(evidence, len(module.states)):
            inputs = self._make_inputs(evidence.take(rows))
            batch = module.predict_z_scores(module.compute_features(pad_rows(inputs)))
            z_scores[..., rows] = batch[..., : inputs.shape[1]].cpu().numpy()
        # The predicted values ignore soft evidence, so rows that have it do without.
        is_hard = np.ones(len(evidence), bool)
        for v, likelihood in evidence.likelihoods.items():
            is_hard &= (likelihood == likelihood[0]).all(0) | (evidence.codes[v] >= 0)
        for mean, (v, variable) in zip(means, continuous.items(), strict=True):
            i = list(self.continuous).index(v)
            center, std = compute_mean_and_std(variable)
            differences = center + std * z_scores[i] - mean
            shift = self.weights.regression_weights[i] @ differences
            mean += shift * (is_hard & (evidence.codes[v] == MISSING))
            mean.clip(variable.quantiles[0, 0], variable.quantiles[-1, -1], mean)
        return means

    def log_likelihood(
        self, evidence: Evidence, given: Evidence | None = None
    ) -> Floats:
        terms = [
            ChainRule.log_likelihood(component, evidence, given) + math.log(weight)
            for component, weight in self._joint_mixture
        ]
        return logsumexp(terms, axis=0)

    def sample(self, evidence: Evidence, n: int, rng: np.random.Generator) -> Codes:
        components, weights = zip(*self._joint_mixture, strict=True)
        selected = rng.choice(len(components), len(evidence) * n, p=weights)
        samplers = [partial(ChainRule.sample, component) for component in components]
        return sample_mixture(samplers, selected, evidence, n, rng)

    @cached_property
    def _joint_mixture(self) -> list[tuple[ChainRule, float]]:
        """The components of the joint distribution, and their weights.

        Without exact marginals, each factor of the chain rule would take a run of
        belief propagation, except in topological order. So the pool uses that order,
        and the MLP alone uses the random orders.
        """
        if self.teacher.is_exact:
            return [(self, 1)]
        pool = replace(self, orders=[self.teacher.exact.network.graph.order])
        if not self.weights.uses_ensemble:
            return [(pool, 1)]
        # Reversed orders are antithetic, so they add the most to the mixture.
        orders = [*self.orders, *(order[::-1] for order in self.orders)]
        mlp = MLPInference(
            orders, self.memory_limit, module=self.module, continuous=self.continuous
        )
        teacher_weight, mlp_weight, _ = self.weights.weights.mean((0, 2))
        low_weight = MINOR_COMPONENT_WEIGHT
        pool_weight = low_weight if teacher_weight < mlp_weight else 1 - low_weight
        return [(pool, pool_weight), (mlp, 1 - pool_weight)]

    def _predict_log_proba(self, inputs: Tensor, targets: Targets) -> Tensor:
        module, n_rows, n_variables = self.module, inputs.shape[1], len(self.sizes)
        teacher = self.teacher.predict_log_proba(inputs[:n_variables], targets)
        teacher, inputs = pad_rows(teacher), pad_rows(inputs)
        codes, offsets = inputs[:n_variables], module.offsets[targets.state_indices]
        experts = module.predict_log_proba(module.compute_features(inputs), targets)
        log_ratios = compute_log_ratios(teacher, experts, offsets)
        weights = self._state_weights[targets.state_indices]
        logits = (weights @ compute_missing_fractions(codes) * log_ratios).sum(1)
        if (target := self.weights.target) and target.trees.target in targets.variables:
            trees = target.trees
            indices = targets.get_local_indices([trees.target])
            boosted = trees.predict_logits(module.compute_normal_scores(inputs)).mean(0)
            log_ratios = torch.cat([log_ratios[indices], boosted[:, None]], 1)
            fractions = compute_missing_fractions(codes, trees.importances)
            weights = log_ratios.new_tensor(target.weights) @ fractions
            logits[indices] = (weights * log_ratios).sum(1)
        logits.add_(offsets).masked_fill_(teacher == -torch.inf, -torch.inf)
        return targets.states.log_softmax(logits)[:, :n_rows]

    def _count_active_states(self, targets: Targets) -> int:
        # Exact inference splits its own batches, and is faster on large ones.
        return len(targets.states if self.teacher.is_exact else self.module.states)

    @cached_property
    def _state_weights(self) -> Tensor:
        weights = torch.tensor(self.weights.weights, dtype=torch.float32)
        return self.module.states.broadcast_to_states(weights.to(self.device))
