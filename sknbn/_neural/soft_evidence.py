"""Soft evidence (Pearl's virtual evidence) for a model that accepts only hard evidence.

By Bayes' rule, the posterior is a mixture of the model's predictions with the
variables that have likelihoods set to each of their joint states.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from .._inference.approximate.states import StateLayout
from .._model.types import MISSING

#: A row enumerates at most this many joint states, of its most informative variables.
MAX_JOINT_STATES = 16


@dataclass(frozen=True)
class VirtualEvidence:
    """Applies likelihoods to `predict`, a function from codes to probabilities."""

    states: StateLayout
    predict: Callable[[Tensor], Tensor]

    def __call__(self, codes: Tensor, log_likelihoods: Tensor) -> Tensor:
        """Return the posteriors, given `log_likelihoods` of shape (states, rows)."""
        budgets = torch.full_like(codes[0].long(), MAX_JOINT_STATES)
        return self._enumerate_states(codes, log_likelihoods, budgets)[0]

    def _enumerate_states(
        self, codes: Tensor, log_likelihoods: Tensor, budgets: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the posteriors, and the log-probability of each row's soft evidence.

        Each row recursively branches on its most informative variable that has no more
        states than the row's budget of branches.
        """
        states, posteriors = self.states, self.predict(codes)
        logs = log_likelihoods * states.broadcast_to_states(codes == MISSING)
        means = states.broadcast_to_states(
            self._sum_over_states(logs) / states.sizes[:, None]
        )
        deviations = self._sum_over_states((logs - means).abs())
        deviation, selected = (deviations * (states.sizes[:, None] <= budgets)).max(0)
        log_joint = _compute_safe_log(posteriors) + logs
        log_totals = torch.zeros_like(deviation)

        if len(rows := torch.nonzero((deviation == 0) & deviations.any(0))[:, 0]):
            posteriors[:, rows], log_totals[rows] = self._apply_independently(
                codes[:, rows], logs[:, rows], log_joint[:, rows]
            )
        if len(split := torch.nonzero(deviation)[:, 0]):
            index, parent = torch.nonzero(
                states.state_variables[:, None] == selected[split]
            ).T
            rows, state = split[parent], states.codes[index, 0].long()
            branches, branch_totals = self._enumerate_states(
                codes[:, rows].scatter(0, selected[None, rows], state[None].to(codes)),
                logs[:, rows],
                budgets[rows] // states.sizes[selected[rows]],
            )
            weights = log_joint.new_full((MAX_JOINT_STATES, len(split)), -torch.inf)
            weights[state, parent] = log_joint[index, rows] + branch_totals
            log_totals[split] = weights.logsumexp(0)
            posteriors[:, split] = 0
            posteriors.index_add_(1, rows, branches * weights.softmax(0)[state, parent])
        return posteriors, log_totals

    def _apply_independently(
        self, codes: Tensor, log_likelihoods: Tensor, log_joint: Tensor
    ) -> tuple[Tensor, Tensor]:
        r"""Approximate `_enumerate_states` in linear time, when the budget is spent.

        Each variable :math:`Z` with likelihoods :math:`\lambda` shifts the logit of a
        state :math:`x` as it would in isolation, by

        .. math:: \log \sum_z \lambda_z P(z \mid e) P(x \mid e, z) - \log P(x \mid e).
        """
        states, logits = self.states, log_joint - log_likelihoods
        log_totals = torch.zeros_like(log_joint[0])
        for v in states.state_variables[log_likelihoods.any(1)].unique().tolist():
            indices = states.get_state_indices([v])
            rows = torch.nonzero(log_likelihoods[indices].any(0))[:, 0]
            conditioned, conditionals = codes[:, rows], []
            for state in range(len(indices)):
                conditioned[v] = state
                conditionals.append(_compute_safe_log(self.predict(conditioned)))
            posterior = torch.stack(conditionals) + log_joint[indices][:, None, rows]
            prior = posterior - log_likelihoods[indices][:, None, rows]
            logits[:, rows] += posterior.logsumexp(0) - prior.logsumexp(0)
            log_totals[rows] += log_joint[indices][:, rows].logsumexp(0)
        return states.log_softmax(logits).exp_(), log_totals

    def _sum_over_states(self, values: Tensor) -> Tensor:
        """Return sums over each variable's states, of shape (variables, rows)."""
        sums = values.new_zeros(len(self.states.sizes), values.shape[1])
        return sums.index_add_(0, self.states.state_variables, values)


def _compute_safe_log(probabilities: Tensor) -> Tensor:
    return probabilities.clamp(min=torch.finfo(probabilities.dtype).tiny).log()
