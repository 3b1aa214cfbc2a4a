r"""Combining the correlated terms of several columns, any of which may be missing.

Each column's term is fitted separately, so a plain sum would count shared information
twice. If the terms were Gaussian given the variable, with covariance :math:`\Sigma`,
Bayes' rule would give the observed set :math:`S` the weights
:math:`\Sigma_{SS}^{-1} \operatorname{diag} \Sigma_{SS}`: 1 for a single or independent
term, and 1/2 each for two copies. They are not Gaussian, so :math:`\Sigma` is not their
sample covariance. L-BFGS fits it to minimize the log loss of out-of-fold predictions.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from .._model.evidence import make_batch_slices
from .._model.records import group_rows
from .._model.serialization import check_loaded_array, stored
from .._model.types import Floats, Integers, Mask

#: The number of array cells that one batch of rows may use, in all context code.
MAX_BATCH_CELLS = 2**22
# Logits are clipped while fitting, so that an outlier cannot dominate the loss.
MAX_TRAINING_LOGIT = 20.0
# The standard deviation of the prior on the matrix logarithm of the covariance.
LOG_COVARIANCE_SCALE = 0.5


@stored("Overlap", "covariance", "presence")
@dataclass(frozen=True)
class TermCovariance:
    """The covariance of one variable's terms, in the order of their columns."""

    covariance: Floats
    #: The part of each term that comes from its column not being missing, shaped
    #: (terms, states). Columns are often missing together, so only the largest counts.
    presence: Floats

    @classmethod
    @torch.inference_mode(False)
    @torch.enable_grad()
    def fit(
        cls,
        logits: Floats,
        presence: Floats,
        offsets: Floats,
        labels: Integers,
        weights: Floats,
    ) -> Self:
        """Fit to out-of-fold `logits`, shaped (terms, states, rows); 0 if missing."""
        identity = cls(np.eye(len(logits)), presence)
        # One batch of evenly spaced rows is enough for so few parameters.
        rows = slice(None, None, len(identity._make_batches(logits)))
        is_present, values, strongest = identity._split_presence(logits[..., rows])
        values = values.clip(-MAX_TRAINING_LOGIT, MAX_TRAINING_LOGIT)
        arrays = offsets[:, rows] + strongest, labels[rows].astype(int), weights[rows]
        base_logits, targets, row_weights = map(torch.tensor, arrays)
        parameters = torch.zeros(
            identity.covariance.shape, dtype=torch.float64
        ).requires_grad_()
        optimizer = torch.optim.LBFGS([parameters], line_search_fn="strong_wolfe")

        def compute_covariance() -> Tensor:
            return torch.linalg.matrix_exp(
                LOG_COVARIANCE_SCALE * (parameters + parameters.T) / 2
            )

        def compute_loss() -> Tensor:
            optimizer.zero_grad()
            total = base_logits + identity._sum_weighted_terms(
                compute_covariance(), is_present, values
            )
            log_loss = cross_entropy(total.T, targets, reduction="none") @ row_weights
            (result := log_loss + parameters.square().sum() / 2).backward()
            return result

        optimizer.step(compute_loss)
        return cls(compute_covariance().detach().numpy(), presence)

    def combine_logits(self, logits: Floats) -> Floats:
        """Combine logits shaped (terms, states, rows), which are 0 where missing."""
        total, covariance = np.empty(logits.shape[1:]), torch.tensor(self.covariance)
        for rows in self._make_batches(logits):
            is_present, values, strongest = self._split_presence(logits[..., rows])
            total[:, rows] = (
                strongest
                + self._sum_weighted_terms(covariance, is_present, values).numpy()
            )
        return total

    def check_shapes(self, n_terms: int, n_states: int) -> None:
        """Raise `ValueError` for wrong shapes or a non-positive-definite covariance."""
        check_loaded_array(self.presence, [n_terms, n_states], "Presence logits")
        check_loaded_array(self.covariance, [n_terms, n_terms], "A term covariance")
        np.linalg.cholesky(self.covariance)

    def _make_batches(self, logits: Floats) -> list[slice]:
        return make_batch_slices(
            logits.shape[-1], MAX_BATCH_CELLS // self.covariance.size
        )

    def _split_presence(self, logits: Floats) -> tuple[Mask, Floats, Floats]:
        """Return the observed terms, `logits` minus presence, and the top presence."""
        is_present, presence = (
            np.asarray(logits.any(1)),
            self._get_presence_candidates(),
        )
        ranges = is_present * np.ptp(presence, axis=1)[:, None]
        strongest = presence[ranges.argmax(0)].T * ranges.any(0)
        return is_present, logits - self.presence[..., None], strongest

    def _get_presence_candidates(self) -> Floats:
        """Return `presence`, with 0 for any term that is excluded from the maximum."""
        return self.presence

    def _sum_weighted_terms(
        self, covariance: Tensor, is_present: Mask, logits: Floats
    ) -> Tensor:
        """Return the weighted sum of each row's observed terms, as (states, rows)."""
        term_weights = solve_masked(
            covariance, is_present, covariance.diagonal()[:, None]
        )
        return torch.einsum("rt,tsr->sr", term_weights[..., 0], torch.tensor(logits))


def solve_masked(matrix: Tensor, is_present: Mask, right_side: Tensor) -> Tensor:
    """Solve ``matrix @ x = right_side`` for each column of the mask `is_present`.

    The equations and unknowns outside the mask are dropped, and those unknowns are 0.
    """
    first, groups = group_rows(is_present)
    masks = torch.tensor(is_present.T[first, :, None]).to(matrix)
    masked = matrix * masks * masks.mT + torch.diag_embed(1 - masks[..., 0])
    return torch.linalg.solve(masked, masks * right_side)[groups]
