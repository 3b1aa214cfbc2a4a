"""The leave-one-out effect of each observation on a posterior."""

from typing import Any

import numpy as np
import pandas as pd

from .._data.schema import Schema
from .._model.types import Name
from ._queries import UniqueQueries


def evidence_impact(model: Any, target: Name, evidence: Any) -> pd.DataFrame:
    """Measure how much each observation changes the posterior, given all the others.

    The impact is P(state | evidence) - P(state | evidence without the observation).
    Impacts are not additive: two redundant observations each have a small impact.

    Parameters
    ----------
    model : estimator
        Fitted, exact or neural.
    target : name
        The variable whose posterior is explained.
    evidence : DataFrame, array-like or dict
        As for `predict_proba`, including soft evidence and context columns. The
        target's column is ignored.

    Returns
    -------
    DataFrame
        With the index of `evidence`, and a column for each (variable of the
        evidence, state of the target). NaN where the variable is unobserved.

    Examples
    --------
    >>> from sknbn.datasets import load_asia
    >>> from sknbn.inspection import evidence_impact
    >>> patient = {"asia": "yes", "smoke": "yes", "xray": "yes"}
    >>> impact = evidence_impact(load_asia(), "lung", patient)
    >>> impact.xs("yes", axis=1, level="state").round(3)
    variable   asia  smoke   xray
    0        -0.116  0.159  0.43
    """
    queries = UniqueQueries(model, target, evidence)
    # Ordered by column, so the variants in a batch have similar missingness patterns.
    columns, rows = np.nonzero(queries.has_evidence & queries.is_possible)
    ablated = queries.compute_without_columns(rows, columns)

    states = queries.schema.states[target]
    impacts = np.full((len(queries), len(queries.names), len(states)), np.nan)
    impacts[rows, columns] = queries.posteriors[rows] - ablated
    schema = Schema(dict.fromkeys(queries.names, states))
    labels = schema.make_state_index(range(1, len(queries.names)))
    values = impacts[:, 1:].reshape(len(queries), len(labels))
    return queries.expand_to_rows(pd.DataFrame(values, columns=labels))
