"""Bayesian linear regression of an ordinal child on its parents, as a family score.

A CPT over many bins has too many parameters to detect a weak dependence in few rows.
A regression of the child's normal scores has one slope for each ordinal parent, or for
each contrast of a nominal one, and needs only the second moments of those features.
"""

import math

import numpy as np

from .._learning.counts import count_states
from .._learning.smooth import make_contrasts
from .._model.evidence import make_batch_slices
from .._model.records import Records
from .constraints import Parents
from .contingency import MAX_BATCH_ELEMENTS
from .screening import MAX_STATES

# The prior variance of a standardized slope.
SLOPE_VARIANCE = 0.3


class LinearTrendModel:
    """Regresses any ordinal variable of complete rows on any other variables.

    A nominal variable with over `MAX_STATES` states has no features, and so no effect.
    """

    def __init__(self, records: Records) -> None:
        self._n_rows = records.weights.sum()
        # For each variable, an array shaped (states, features).
        features = []
        for v, size in enumerate(records.sizes):
            counts, is_ordinal = count_states(records, [v]) + 0.01, v in records.ordered
            if is_ordinal or size <= MAX_STATES:
                contrasts = make_contrasts(counts / counts.sum(), is_ordinal)
                features.append(contrasts[:, :1] if is_ordinal else contrasts)
            else:
                features.append(np.empty((size, 0)))
        *starts, n_features = np.cumsum([table.shape[1] for table in features])
        #: The indices of each variable's features.
        self._columns = [c.tolist() for c in np.split(np.arange(n_features), starts)]
        self._moments = np.zeros((n_features, n_features))
        batch_size = MAX_BATCH_ELEMENTS // n_features
        for rows in make_batch_slices(len(records.weights), batch_size):
            pairs = zip(features, records.codes[:, rows], strict=True)
            design = np.vstack([table.T.take(codes, axis=1) for table, codes in pairs])
            design *= np.sqrt(records.weights[rows])
            self._moments += design @ design.T

    def compute_log_bayes_factor(self, child: int, parents: Parents) -> float:
        """Return the log Bayes factor of the regression against no parents."""
        columns = [c for v in (*parents, child) for c in self._columns[v]]
        moments = self._moments[columns][:, columns]
        # The prior precision of the slopes. The child gets it too, as a prior sum of
        # squares, which bounds the Bayes factor of a perfect fit.
        moments += np.eye(len(columns)) / SLOPE_VARIANCE
        # The last pivot squared is the residual sum of squares. The others give the
        # determinant of the slopes' posterior precision.
        pivots = np.linalg.cholesky(moments).diagonal()
        complexity = np.log(pivots[:-1] * math.sqrt(SLOPE_VARIANCE)).sum()
        log_ratio = math.log(moments[-1, -1] / pivots[-1] ** 2)
        return float(self._n_rows / 2 * log_ratio - complexity)
