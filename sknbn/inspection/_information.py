"""Value of information: the mutual information of each variable with a target."""

from typing import Any

import numpy as np
import pandas as pd
from scipy.special import entr

from .._model.evidence import make_batch_slices
from .._model.types import MISSING, Floats, Integers, Name
from ._queries import MAX_BATCH_ELEMENTS, UniqueQueries


def information_gain(
    model: Any, target: Name, evidence: Any = None, *, candidates: Any = None
) -> pd.DataFrame:
    """Measure the information that each unobserved variable has about the target.

    The gain, or value of information, is the mutual information given the evidence:
    the expected reduction in the target's entropy, in bits, from observing a variable.

    Parameters
    ----------
    model : estimator
        Fitted, exact or neural.
    target : name
        The variable whose entropy is measured.
    evidence : DataFrame, array-like or dict, optional
        As for `predict_proba`. The target's column is ignored.
    candidates : name or list of names, optional
        The variables that could be observed; by default, all but the target. Context
        columns are not allowed.

    Returns
    -------
    DataFrame
        With the index of `evidence`, and a column for each candidate. NaN where
        the candidate is observed already.

    Examples
    --------
    >>> from sknbn.datasets import load_asia
    >>> from sknbn.inspection import information_gain
    >>> tests = ["asia", "smoke", "xray"]
    >>> gains = information_gain(load_asia(), "lung", {"dysp": "yes"}, candidates=tests)
    >>> gains.round(3)
    variable  asia  smoke   xray
    0          0.0  0.034  0.302
    """
    queries = UniqueQueries(model, target, evidence)
    names = queries.read_candidates(candidates)
    sizes = [len(queries.reader.schema.states[name]) for name in names]
    gains = np.full((len(queries), len(names)), np.nan)
    rows = np.flatnonzero(queries.is_possible & bool(names))
    row_size = queries.schema.sizes[0] * sum(sizes) + 1
    for batch in make_batch_slices(len(rows), MAX_BATCH_ELEMENTS // row_size):
        gains[rows[batch]] = _compute_mutual_information(
            queries, rows[batch], names, sizes
        )

    observed = dict(zip(queries.schema.names, queries.codes != MISSING, strict=True))
    for gain, name in zip(gains.T, names, strict=True):
        gain[observed.get(name, False)] = np.nan
    columns = pd.Index(names, name="variable", tupleize_cols=False)
    return queries.expand_to_rows(pd.DataFrame(gains, columns=columns))


def _compute_mutual_information(
    queries: UniqueQueries, rows: Integers, names: list[Name], sizes: list[int]
) -> Floats:
    """Return H(variable) - H(variable | target) in bits, shaped (rows, variables).

    In this direction, one variant for each target state is enough for all variables.
    """
    weights = queries.posteriors[rows]
    row, state = np.nonzero(weights)
    conditionals = np.zeros((*weights.shape, sum(sizes)))
    target = np.zeros_like(state)  # the target is column 0
    conditionals[row, state] = queries.compute_with_changes(
        rows[row], target[None], state[None], names
    )
    # The marginals are derived from the conditionals instead of queried, so that for an
    # approximate model both terms come from one joint distribution and gains are >= 0.
    marginals = np.einsum("rt,rts->rs", weights, conditionals)
    terms = entr(marginals) - np.einsum("rt,rts->rs", weights, entr(conditionals))
    nats = np.add.reduceat(terms, np.cumsum(sizes) - sizes, axis=1)
    return np.maximum(nats, 0) / np.log(2)
