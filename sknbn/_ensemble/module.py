"""The ensemble's MLP and linear model, with one member of each for every fold.

A *member* is the copy of an expert that is trained without one fold.

The *inputs* of a row are its codes as floats, followed by the normal scores and then
the z-scores of its continuous values. A score is NaN where the value is unknown. A
normal score is the standard normal quantile at a value's rank.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from .._inference.approximate.states import StateLayout
from .._learning.counts import count_states
from .._model.binning import BinnedVariable
from .._model.evidence import Evidence
from .._model.records import Records
from .._model.types import MISSING
from .._neural.modules import MaskedModule, make_parameter
from .._neural.saving import SavedNet
from .._neural.targets import Targets
from .folds import Folds

# With a fixed rank, the linear model's size is linear in the number of states.
LINEAR_RANK = 32
# Scales the features and logits of bins, so that they learn more slowly than slopes.
BIN_SCALE = 0.3
# z-scores are clipped, so that an outlier does not dominate its minibatch.
MAX_Z_SCORE = 5.0
ALL_OUTPUTS = slice(None)


def make_inputs(
    rows: Records | Evidence, continuous: Mapping[int, BinnedVariable]
) -> Any:
    """Return the inputs of `rows`, as a float32 array."""
    scores = np.full((2, len(continuous), rows.codes.shape[1]), np.nan, np.float32)
    for i, (v, variable) in enumerate(continuous.items()):
        if v in rows.numbers:
            values, (mean, std) = rows.numbers[v], compute_mean_and_std(variable)
            clipped = values.clip(variable.quantiles.min(), variable.quantiles.max())
            scores[:, i] = variable.normal_scores(values), (clipped - mean) / std
    return np.vstack([rows.codes, *scores], dtype=np.float32)


def compute_mean_and_std(variable: BinnedVariable) -> tuple[float, float]:
    """Return the mean and standard deviation of the bin means, for z-scores."""
    mean = float(variable.frequencies @ variable.means)
    deviations = np.sqrt(variable.frequencies) * (variable.means - mean)
    return mean, float(np.hypot.reduce(deviations)) or 1.0


class BatchedLinear(nn.Module):
    """A linear layer for each member, on tensors of shape (members, features, rows)."""

    def __init__(
        self, shape: tuple[int, int, int], generator: torch.Generator, gain: float
    ) -> None:
        super().__init__()
        self.weight = make_parameter(generator, gain / shape[2] ** 0.5, *shape)
        self.bias = nn.Parameter(torch.zeros(*shape[:2], 1))

    def forward(self, x: Tensor, outputs: Tensor | slice = ALL_OUTPUTS) -> Tensor:
        return self.bias[:, outputs].baddbmm(self.weight[:, outputs], x)


class FoldEnsemble(MaskedModule):
    r"""Two experts, an MLP and a low-rank linear model, with a member for each fold.

    An expert maps `compute_features` to a logit :math:`a` for each state, a slope
    :math:`b` for each variable, and a z-score for each continuous variable. With the
    marginal frequency :math:`f` and the normal score :math:`z` of each state,

    .. math:: \hat p = \mathrm{softmax}(\log f + a + b z).

    The slope ties adjacent states together. An untrained expert predicts :math:`f`.
    In `forward`, row i goes to member i mod `n_members`, so all train at once.
    """

    saved_name = "committee"  # fixed by the file format

    def __init__(
        self,
        sizes: Sequence[int],
        continuous: Sequence[int],
        n_members: int,
        width: int,
        generator: torch.Generator,
    ) -> None:
        super().__init__(sizes)
        self.n_members, n_states, n_variables = n_members, sum(sizes), len(sizes)
        self.continuous = _make_index_buffer(continuous)
        # A binary variable's score is redundant, and is large for a rare state.
        self.scored_variables = _make_index_buffer(
            [v for v, size in enumerate(sizes) if size > 2 or v in continuous]
        )
        self.first_states = _make_index_buffer(
            [self.states.get_state_indices([v])[:1] for v in range(n_variables)]
        )
        is_bin = torch.isin(self.states.state_variables, self.continuous)[:, None]
        self.scales = nn.Buffer(torch.where(is_bin, BIN_SCALE, 1.0), persistent=False)
        self.frequencies = nn.Buffer(torch.ones(n_states, n_members))
        # Each state's normal score. The file format fixes the name of this buffer.
        self.scores = nn.Buffer(torch.zeros(n_states, 1))
        self.output_sizes = [n_states, n_variables, len(continuous)]
        n_outputs = sum(self.output_sizes)
        n_features = n_outputs + len(self.scored_variables)

        def make_layer(n_in: int, n_out: int, gain: float) -> BatchedLinear:
            return BatchedLinear((n_members, n_out, n_in), generator, gain)

        self.first = make_layer(n_features, width, 1.5)
        self.second = make_layer(width, width, 1.5)
        self.last = make_layer(width, n_outputs, 0)
        self.linear = nn.Sequential(
            make_layer(n_features, LINEAR_RANK, 1),
            make_layer(LINEAR_RANK, n_outputs, 0),
        )
        self.float()  # regardless of torch's default dtype

    @classmethod
    def from_folds(
        cls,
        folds: Folds[Any],
        continuous: Sequence[int],
        width: int,
        generator: torch.Generator,
    ) -> Self:
        """Return an untrained ensemble, with each fold's training frequencies."""
        module = cls(folds.rows.sizes, continuous, len(folds), width, generator)
        states = module.states
        counts = [
            np.concatenate([count_states(rows, [v]) for v in states.order])
            for rows in map(folds.get_train_rows, range(len(folds)))
        ]
        frequencies = states.normalize_weights(
            torch.from_numpy(np.stack(counts, 1)) + 0.5
        )
        mean = frequencies.mean(1, keepdim=True)
        cdf = torch.cat([g.cumsum(1).flatten(0, 1) for g in states.split_by_size(mean)])
        module.frequencies.copy_(frequencies)
        module.scores.copy_(torch.special.ndtri((cdf - mean / 2).clamp(1e-6, 1 - 1e-6)))
        return module

    @classmethod
    def from_saved(
        cls, saved: SavedNet, sizes: Sequence[int], continuous: Sequence[int]
    ) -> Self:
        """Return an untrained ensemble with the members and width of `saved`."""
        n_members, width, _ = saved.weights["first.weight"].shape
        return cls(sizes, continuous, n_members, width, torch.Generator())

    @property
    def offsets(self) -> Tensor:
        """The log-frequencies, of shape (states, 1)."""
        return self.frequencies.mean(1, keepdim=True).log()

    def get_member_offsets(self, n_rows: int) -> Tensor:
        """Return the log-frequencies of each row's member, of shape (states, rows)."""
        return self.frequencies.log().repeat(1, n_rows // self.n_members)

    def split_inputs(self, inputs: Tensor) -> Sequence[Tensor]:
        """Return the codes, the normal scores and the z-scores."""
        n_continuous = len(self.continuous)
        return inputs.split_with_sizes([len(self.first_states), *[n_continuous] * 2])

    def compute_normal_scores(self, inputs: Tensor) -> Tensor:
        """Return each value's normal score, or else its state's; NaN if missing."""
        codes, normal, _ = self.split_inputs(inputs)
        scores = self.scores.take(codes.long().clamp_(min=0) + self.first_states)
        scores[self.continuous] = normal.where(~normal.isnan(), scores[self.continuous])
        return scores.masked_fill_(codes == MISSING, torch.nan)

    def compute_features(self, inputs: Tensor) -> Tensor:
        """Return centered one-hot states, scores, and indicators of observed values."""
        codes, normal, z_scores = self.split_inputs(inputs)
        observed = (codes != MISSING).float()
        one_hot = self.states.encode_codes(codes).relu_()
        one_hot -= self.offsets.exp() * self.states.broadcast_to_states(observed)
        scores = self.compute_normal_scores(inputs)[self.scored_variables].nan_to_num_()
        # Normal scores are robust to heavy tails, but distort linear relationships.
        residuals = (z_scores.clamp(-MAX_Z_SCORE, MAX_Z_SCORE) - normal).nan_to_num_()
        residuals *= observed[self.continuous]
        indicators = observed / 2 - 0.25
        return torch.cat([one_hot * self.scales, scores, residuals, indicators])

    def forward(self, features: Tensor) -> Tensor:
        """Return log-probabilities and then z-scores, as (outputs, experts, rows)."""
        by_member = features.view(len(features), -1, self.n_members).permute(2, 0, 1)
        outputs = self._run_experts(by_member.contiguous())
        logits, slopes, z_scores = (
            outputs.permute(2, 0, 3, 1).flatten(2).split_with_sizes(self.output_sizes)
        )
        offsets = self.get_member_offsets(features.shape[1])
        logits = logits * self.scales[..., None] + offsets[:, None]
        log_proba = _apply_slopes(self.states, logits, slopes, self.scores)
        return torch.cat([log_proba, z_scores])

    def predict_log_proba(self, features: Tensor, targets: Targets) -> Tensor:
        """Average the members' logits; the shape is (target states, experts, rows)."""
        indices = targets.state_indices
        slope_indices = len(self.states) + targets.variable_indices
        means = self._average_members(features, torch.cat([indices, slope_indices]))
        logits, slopes = means.split_with_sizes([len(indices), len(slope_indices)])
        logits = logits * self.scales[indices, None] + self.offsets[indices, None]
        return _apply_slopes(targets.states, logits, slopes, self.scores[indices])

    def predict_z_scores(self, features: Tensor) -> Tensor:
        """Average the members' z-scores; the shape is (continuous, experts, rows)."""
        return self._average_members(features, slice(sum(self.output_sizes[:2]), None))

    def _average_members(self, features: Tensor, outputs: Tensor | slice) -> Tensor:
        shared = features.expand(self.n_members, -1, -1)
        return self._run_experts(shared, outputs).mean(1).transpose(0, 1)

    def _run_experts(self, x: Tensor, outputs: Tensor | slice = ALL_OUTPUTS) -> Tensor:
        """Return `outputs`, of shape (experts, members, outputs, rows)."""
        hidden = self.first(x).relu_()
        hidden = hidden + self.second(hidden).relu_()
        down, up = self.linear
        return torch.stack([self.last(hidden, outputs), up(down(x), outputs)])


def _make_index_buffer(indices: Sequence[Any]) -> Tensor:
    return nn.Buffer(torch.tensor(indices, dtype=torch.long), persistent=False)


def _apply_slopes(
    states: StateLayout, logits: Tensor, slopes: Tensor, scores: Tensor
) -> Tensor:
    """Return log_softmax(logits + slopes * scores), as (states, experts, rows)."""
    # The gradient of `StateLayout.broadcast_to_states` is nondeterministic on a GPU.
    groups = states.split_by_size(scores)
    slope_groups = slopes.flatten(1)[:, None].split_with_sizes([*map(len, groups)])
    terms = [(b * z).flatten(0, 1) for b, z in zip(slope_groups, groups, strict=True)]
    return states.log_softmax(torch.cat(terms) + logits.flatten(1)).view(logits.shape)
