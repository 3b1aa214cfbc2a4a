"""Held-out predictions of every expert, and the ensemble weights fitted to them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._inference.exact.engine import ExactInference
from .._model.binning import BinnedVariable
from .._model.evidence import make_batch_slices
from .._model.types import MISSING, Floats
from .._neural.strategies.plain import MaskSampler
from .._neural.targets import Targets
from .folds import Folds, interleave_folds
from .marginals import TeacherMarginals
from .module import FoldEnsemble, compute_mean_and_std, make_inputs
from .regression import (
    LogitData,
    fit_ensemble_weights,
    fit_regression_weights,
    fit_target_weights,
)
from .trees import BoostedTrees
from .weights import (
    EnsembleWeights,
    TargetWeights,
    compute_interpolation_weights,
    compute_log_ratios,
)

# Each held-out row is queried under several masks, within limits on the totals.
MASKS_PER_ROW, MAX_QUERIES, MAX_QUERY_VALUES = 16, 2**13, 2**17
# Queries of a target usually observe all other variables, so few are masked.
TARGET_MASK_POWER = 4
QUERY_BATCH_SIZE = 512


class _Predictions(NamedTuple):
    """Masked held-out rows, and the experts' predictions. Row i is of fold i mod k."""

    #: The rows' inputs, without and with the mask.
    inputs: Tensor
    masked_inputs: Tensor
    #: Of shapes (target states, experts, rows) and (states, rows).
    log_ratios: Tensor
    offsets: Tensor
    #: Of shape (continuous variables, experts, rows).
    z_scores: Tensor
    #: Of shape (variables, rows); zero unless a value is a query's target.
    sample_weights: Tensor


@dataclass(frozen=True)
class EnsembleWeightFitter:
    """Member k of `module`, and `teachers[k]`, were fitted without fold k."""

    module: FoldEnsemble
    teachers: Sequence[ExactInference]
    folds: Folds[Any]
    continuous: Mapping[int, BinnedVariable]
    dag_is_given: bool
    generator: torch.Generator

    @torch.inference_mode()
    def fit_weights(self, trees: BoostedTrees | None) -> EnsembleWeights:
        """Return the weights for all variables, and for the target of any `trees`."""
        n_variables = len(self.folds.rows.sizes)
        predictions = self._predict_held_out(MaskSampler(self.generator), None)
        fractions = compute_interpolation_weights(
            predictions.masked_inputs[:n_variables]
        )
        datasets = []
        for v in range(n_variables):
            ratios = predictions.log_ratios[self.module.states.get_state_indices([v])]
            datasets.append(self._make_logit_data(predictions, v, ratios, fractions))
        weights = fit_ensemble_weights(datasets, self.dag_is_given)
        weights = weights.reshape(n_variables, -1, 2)
        if self.continuous:
            # The bin edges were fitted to the held-out rows too, which biases every
            # expert's score upward. So the weights may not sum to more than 1.
            weights = weights / weights.sum(1, keepdims=True).clip(min=1)

        regression_weights = []
        true_z_scores = self.module.split_inputs(predictions.inputs)[2]
        for i, (v, variable) in enumerate(self.continuous.items()):
            mean, std = compute_mean_and_std(variable)
            data, rows = datasets[v], predictions.sample_weights[v] > 0
            bin_proba = np.exp(data.predict_log_proba(weights[v].ravel()))
            pooled = (variable.means - mean) / std @ bin_proba
            x = _to_numpy(predictions.z_scores[i][:, rows]) - pooled
            y = _to_numpy(true_z_scores[i, rows]) - pooled
            regression_weights.append(fit_regression_weights(x, y, data.sample_weights))
        target = self._fit_target_weights(trees) if trees else None
        return EnsembleWeights(weights, regression_weights, target)

    def _fit_target_weights(self, trees: BoostedTrees) -> TargetWeights | None:
        masks = MaskSampler(self.generator, power=TARGET_MASK_POWER)
        predictions = self._predict_held_out(masks, trees.target)
        scores = self.module.compute_normal_scores(predictions.masked_inputs)
        # For each row, select the member of that row's fold.
        logits = trees.predict_logits(scores).unflatten(2, (-1, len(self.folds)))
        logits = logits.diagonal(0, 0, 3).flatten(1)
        codes = predictions.masked_inputs[: len(scores)]
        data = self._make_logit_data(
            predictions,
            trees.target,
            torch.cat([predictions.log_ratios, logits[:, None]], 1),
            compute_interpolation_weights(codes, trees.importances),
        )
        weights = fit_target_weights(data, self.dag_is_given)
        return None if weights is None else TargetWeights(trees, weights)

    def _make_logit_data(
        self, predictions: _Predictions, v: int, log_ratios: Tensor, fractions: Tensor
    ) -> LogitData:
        """Return the data of variable `v`, given the `log_ratios` of its states."""
        rows = predictions.sample_weights[v] > 0
        offsets = predictions.offsets[self.module.states.get_state_indices([v])]
        terms = torch.einsum("sen,kn->eksn", log_ratios[..., rows], fractions[:, rows])
        return LogitData(
            _to_numpy(terms.flatten(0, 1).contiguous()),
            _to_numpy(offsets[:, rows]),
            predictions.inputs[v, rows].long().cpu().numpy(),
            _to_numpy(predictions.sample_weights[v, rows]),
        )

    def _predict_held_out(self, masks: MaskSampler, target: int | None) -> _Predictions:
        """Predict every masked value, or else `target`, masked in every row."""
        module, (inputs, repeats) = self.module, self._sample_held_out()
        states, labels = module.states, module.split_inputs(inputs)[0]
        is_masked = masks.sample(*labels.shape)
        if target is None:
            # A value is masked in half of its repeats, and has a total weight of 1.
            targets, repeats = Targets.from_layout(states, states.order), repeats / 2
        else:
            targets, is_masked[target] = Targets.from_layout(states, [target]), True
        masked_inputs, indices = inputs.clone(), targets.state_indices
        codes = masked_inputs[: len(labels)].masked_fill_(is_masked, MISSING)
        teacher = self._predict_teachers(codes, targets)
        outputs = module(module.compute_features(masked_inputs))
        offsets = module.get_member_offsets(len(repeats))
        # A row that the teacher makes impossible says nothing about the weights.
        at_labels = teacher.where(states.encode_codes(labels)[indices] > 0, 0)
        is_target = is_masked & (labels != MISSING) & (at_labels > -torch.inf).all(0)
        return _Predictions(
            inputs,
            masked_inputs,
            compute_log_ratios(teacher, outputs[indices], offsets[indices]),
            offsets,
            outputs[len(states) :],
            is_target / repeats.clamp(min=1),
        )

    def _sample_held_out(self) -> tuple[Tensor, Tensor]:
        """Return the inputs of held-out rows, and each one's expected repeats."""
        folds, rows = self.folds, self.folds.rows
        # A fold that holds out every row has also trained on them, so it has weight 0.
        is_valid = (folds.held_out_weights < rows.weights).any(1)
        fold_sizes = folds.held_out_weights.sum(1) * is_valid
        limit = np.clip(
            MAX_QUERY_VALUES // len(rows.sizes), QUERY_BATCH_SIZE, MAX_QUERIES
        )
        n_queries = int(min(MASKS_PER_ROW * fold_sizes.sum(), limit))
        per_fold = max(n_queries // len(folds), 1)
        inputs = interleave_folds(
            make_inputs(rows, self.continuous), folds.validation_weights, self.generator
        )(per_fold * len(folds))
        repeats = per_fold / torch.from_numpy(fold_sizes).to(inputs.device)
        return inputs, repeats.repeat(per_fold)

    def _predict_teachers(self, codes: Tensor, targets: Targets) -> Tensor:
        """Return each row's log-probabilities under the teacher of its fold."""
        log_proba = codes.new_empty(len(targets.states), codes.shape[1])
        for fold, teacher in enumerate(map(TeacherMarginals, self.teachers)):
            rows = slice(fold, None, len(self.folds))
            fold_codes, output = codes[:, rows], log_proba[:, rows]
            for batch in make_batch_slices(fold_codes.shape[1], QUERY_BATCH_SIZE):
                output[:, batch] = teacher.predict_log_proba(
                    fold_codes[:, batch], targets
                )
        return log_proba


def _to_numpy(values: Tensor) -> Floats:
    return values.cpu().double().numpy()
