"""NN+COR: corrupt evidence that is d-separated from a target (section 3.2)."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..._model.graph import Graph
from ..._model.separation import find_d_connected
from ..._model.types import MISSING, Integers, Mask
from .plain import PlainStrategy, TrainingBatch

# The number of targets in a row that are tested for d-separation.
MAX_CANDIDATES = 8


@dataclass
class CorruptionStrategy(PlainStrategy):
    """The paper's corruption rule.

    If a target X and an observed Y satisfy X ⊥ Y | the other evidence, X is predicted
    with Y resampled uniformly. The other targets may depend on Y, and are predicted
    from the original evidence. So each row gives two inputs, which split its loss.
    """

    graph: Graph
    rng: np.random.Generator

    def make_training_batch(self, rows: Tensor) -> TrainingBatch:
        states, (evidence, weights) = self.states, self.mask_rows(rows)
        x, y, row = self._sample_relations(
            (weights > 0).cpu().numpy(), (evidence != MISSING).cpu().numpy()
        )
        resampled_y = self.rng.integers(states.sizes.cpu().numpy()[y])

        corrupted, x_weights = evidence.clone(), torch.zeros_like(weights)
        corrupted[y, row] = torch.from_numpy(resampled_y).to(corrupted)
        x_weights[x, row] = weights[x, row]
        return TrainingBatch(
            [states.encode_codes(evidence), states.encode_codes(corrupted)],
            [self.encode_targets(rows, w) for w in (weights - x_weights, x_weights)],
        )

    def _sample_relations(
        self, is_target: Mask, is_observed: Mask
    ) -> tuple[Integers, Integers, Integers]:
        """Sample one relation in each row that has any; return X, Y and the row."""
        n_variables, n_rows = is_observed.shape
        order = np.argsort(self.rng.random(is_observed.shape) - is_target, axis=0)
        x = order[:MAX_CANDIDATES]
        is_connected = find_d_connected(
            self.graph, x.ravel(), np.tile(is_observed, len(x))
        ).reshape(n_variables, len(x), n_rows)
        is_relation = ~is_connected & is_observed[:, None]
        is_relation &= np.take_along_axis(is_target, x, axis=0)

        # The flat indices are sorted by row, so an offset selects a row's relation.
        indices = np.flatnonzero(is_relation.reshape(-1, n_rows).T)
        counts = np.bincount(indices // (n_variables * len(x)), minlength=n_rows)
        row = np.flatnonzero(counts)
        selected = indices[counts.cumsum()[row] - 1 - self.rng.integers(counts[row])]
        _, y, candidate = np.unravel_index(selected, (n_rows, n_variables, len(x)))
        return x[candidate, row], y, row
