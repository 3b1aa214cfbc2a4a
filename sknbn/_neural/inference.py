"""Inference with a trained masked network."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from .._inference.chain import ChainRule
from .._inference.exact.engine import MEMORY_LIMIT
from .._model.evidence import Evidence, make_batch_slices
from .._model.types import Floats
from .modules import MaskedModule
from .soft_evidence import MAX_JOINT_STATES, VirtualEvidence
from .targets import Targets

# On a CPU, a batch has about this many elements, so that it stays in the cache.
CACHE_ELEMENTS = 3 * 2**17
# Batches are padded to a multiple of the SIMD width. All rows then take the same path
# through the kernels, and a row's rounding errors do not depend on its position.
ROW_MULTIPLE = 32
# Represents log(0), and is below the logarithm of any positive double.
LOG_ZERO = -1e3


@dataclass(frozen=True)
class MaskedNetworkInference(ChainRule):
    """Computes marginals by forward passes, and joint queries by the chain rule."""

    module: MaskedModule
    orders: Sequence[Sequence[int]]
    #: In bytes.
    memory_limit: int = MEMORY_LIMIT

    @property
    def device(self) -> torch.device:
        """The device of the module."""
        return self.module.states.state_variables.device

    @cached_property
    def sizes(self) -> Sequence[int]:
        return self.module.states.sizes.tolist()

    @torch.inference_mode()
    def compute_marginals(self, evidence: Evidence, targets: Sequence[int]) -> Floats:
        outputs = Targets.from_layout(
            self.module.states, [*targets, *evidence.likelihoods]
        )
        indices = torch.tensor(outputs.get_local_indices(targets), device=self.device)
        marginals = np.empty((len(indices), len(evidence)))
        for rows in self._split_rows(evidence, self._count_active_states(outputs)):
            batch = self._predict_with_likelihoods(evidence.take(rows), outputs)
            # scikit-learn's metrics require sums of 1 in double precision.
            batch = outputs.states.normalize_weights(batch.double()).index_select(
                0, indices
            )
            marginals[:, rows] = batch.cpu().numpy()
        for v in evidence.likelihoods:  # an observed state may have likelihood 0
            marginals[:, ~evidence.get_state_weights(v, self.sizes[v]).any(0)] = np.nan
        return marginals

    def _make_inputs(self, evidence: Evidence) -> Tensor:
        """Return the codes, to which a subclass may append further features."""
        return torch.from_numpy(evidence.codes).to(self.device)

    def _predict_log_proba(self, inputs: Tensor, targets: Targets) -> Tensor:
        """Return the log-probabilities of the targets, valid where unobserved."""
        encoded = self.module.states.encode_codes(pad_rows(inputs))
        return self.module(encoded)[targets.state_indices, : inputs.shape[1]]

    def _predict_proba(self, inputs: Tensor, targets: Targets) -> Tensor:
        """Return the probabilities of the targets, one-hot where observed."""
        encoded = targets.states.encode_codes(inputs[targets.variables])
        # An observed variable is encoded as 1 or -1, so clamping makes it one-hot.
        return self._predict_log_proba(inputs, targets).exp().add_(encoded).clamp_(0, 1)

    def _predict_with_likelihoods(self, evidence: Evidence, targets: Targets) -> Tensor:
        """Apply any soft evidence, whose variables must be among the `targets`."""
        states, inputs = self.module.states, self._make_inputs(evidence)
        if not evidence.likelihoods:
            return self._predict_proba(inputs, targets)
        logs = np.zeros((len(states), len(evidence)), np.float32)
        with np.errstate(divide="ignore"):
            for v, likelihood in evidence.likelihoods.items():
                logs[states.get_state_indices([v])] = np.log(likelihood).clip(LOG_ZERO)

        def predict_all_states(inputs: Tensor) -> Tensor:
            probabilities = self._predict_proba(inputs, targets)
            all_states = probabilities.new_ones(len(states), inputs.shape[1])
            return all_states.index_copy_(0, targets.state_indices, probabilities)

        log_likelihoods = torch.from_numpy(logs).to(self.device)
        posteriors = VirtualEvidence(states, predict_all_states)(
            inputs, log_likelihoods
        )
        return posteriors[targets.state_indices]

    def _count_active_states(self, targets: Targets) -> int:
        """Return the number of states that a prediction of `targets` processes."""
        return len(self.module.states)

    def _split_rows(self, evidence: Evidence, n_active_states: int) -> list[slice]:
        """Return batches that fit in `memory_limit`, and in a CPU's cache."""
        row_bytes = 4 * self.module.estimate_row_elements()
        row_bytes *= MAX_JOINT_STATES if evidence.likelihoods else 1
        n_rows = self.memory_limit // row_bytes
        if self.device.type == "cpu":
            n_cached = CACHE_ELEMENTS // (n_active_states + 64)
            n_rows = min(n_rows, max(n_cached, 4 * ROW_MULTIPLE))
        batch_size = ROW_MULTIPLE * max(n_rows // ROW_MULTIPLE, 1)
        return make_batch_slices(len(evidence), batch_size)


def pad_rows(x: Tensor) -> Tensor:
    """Append rows of zeros, up to a multiple of `ROW_MULTIPLE`."""
    return pad(x, (0, -x.shape[1] % ROW_MULTIPLE))
