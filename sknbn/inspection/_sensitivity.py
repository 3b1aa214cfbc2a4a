"""Sensitivity analysis: derivatives of a posterior with respect to CPT entries."""

from itertools import product
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import logsumexp

from .._data.evidence import check_one_row
from .._data.schema import Schema
from .._estimators.unwrap import copy_with_lenient_evidence, unwrap_model
from .._inference.exact.engine import ExactInference
from .._model.errors import ImpossibleEvidenceError
from .._model.graph import Graph
from .._model.segments import sum_other_entries
from .._model.types import MISSING, Floats, Name
from ._queries import read_target

#: At a CPT entry of 0, a derivative can overflow float64. Its log is clipped to this.
MAX_LOG_DERIVATIVE = 690


def table_sensitivity(model: Any, target: Name, evidence: Any = None) -> pd.DataFrame:
    """Compute the sensitivity of a posterior to each entry of each CPT.

    This is the derivative of P(target | evidence) with respect to the entry, under
    proportional covariation: the other entries of its CPT row are scaled so that the
    row sums to 1. If the entry is 1, the others change equally. One forward-backward
    pass of exact inference gives all the derivatives.

    Parameters
    ----------
    model : estimator
        A fitted `BayesianNetworkEstimator`, or a wrapper of one.
    target : name
        The variable whose posterior is differentiated.
    evidence : dict, Series or DataFrame of one row, optional
        As for `query`. The likelihoods from context columns are held fixed.

    Returns
    -------
    DataFrame
        With a column for each state of the target, and a row for each CPT entry, by
        decreasing magnitude. The index has the entry's `variable`, its parents'
        labels as the tuple `given`, in the order of `cpts_`, and its `state`.

    Examples
    --------
    Raising P(lung = yes | smoke = yes) by 0.01 raises this posterior by about 0.025:

    >>> from sknbn.datasets import load_asia
    >>> from sknbn.inspection import table_sensitivity
    >>> patient = {"smoke": "yes", "xray": "yes"}
    >>> table_sensitivity(load_asia(), "lung", patient).loc["lung"].head(2).round(2)
    lung           yes    no
    given  state
    (yes,) yes    2.54 -2.54
           no    -2.54  2.54
    """
    unwrapped = unwrap_model(model)
    model, reader = unwrapped.model, unwrapped.model.reader_
    engine = copy_with_lenient_evidence(model, "nan").inference_
    if not isinstance(engine, ExactInference):
        raise TypeError(
            "table_sensitivity needs one set of CPTs and exact inference; got "
            f"{type(model).__name__}. Pass a BayesianNetworkEstimator that uses exact "
            "inference, such as an understudy's teacher_ or the result of discretize()."
        )
    v, network = read_target(reader, target), engine.network
    tables = network.tables
    row = check_one_row(reader.read(unwrapped.transform(evidence)).evidence)

    # A row for each state of the target that is consistent with the evidence.
    states = np.arange(network.sizes[v])
    states = states if row.codes[v, 0] == MISSING else states[row.codes[v]]
    rows = row.take(np.zeros_like(states))
    rows.codes[v] = states
    log_derivatives, log_joint = engine.compute_derivatives(rows)
    if (log_evidence := logsumexp(log_joint)) == -np.inf:
        raise ImpossibleEvidenceError(
            "The evidence is impossible under this model, so the posterior is "
            "undefined. Change the evidence, or the zeros in the CPTs."
        )
    posterior, parts = np.exp(log_joint - log_evidence), []
    for table, log_derivative in zip(tables, log_derivatives, strict=True):
        derivatives = np.exp(
            np.minimum(log_derivative - log_evidence, MAX_LOG_DERIVATIVE)
        )
        # The quotient rule, for P(state, evidence) / P(evidence).
        derivatives -= posterior[:, None, None] * derivatives.sum(0)
        derivatives = _apply_proportional_covariation(table, derivatives)
        parts.append(derivatives.reshape(len(states), -1))

    values = np.zeros((sum(table.size for table in tables), network.sizes[v]))
    values[:, states] = np.hstack(parts).T
    index = _make_entry_index(reader.schema, network.graph)
    frame = pd.DataFrame(values, index, reader.schema.make_product_index([v]))
    # Sort in single precision, so that rounding error does not reorder tied entries.
    magnitudes = (
        np.abs(values).max(1).clip(max=np.finfo(np.float32).max).astype(np.float32)
    )
    return frame.take(np.argsort(-magnitudes, kind="stable"))


def _apply_proportional_covariation(table: Floats, derivatives: Floats) -> Floats:
    """Subtract from each derivative the weighted mean of the others in its CPT row."""
    if table.shape[1] == 1:
        return np.zeros_like(derivatives)
    other_mass = sum_other_entries(table)
    weighted_sums = sum_other_entries(table * derivatives)
    # Where the other entries are all 0, the mean is unweighted.
    means = sum_other_entries(derivatives) / (table.shape[1] - 1)
    np.divide(weighted_sums, other_mass, out=means, where=other_mass > 0)
    return derivatives - means


def _make_entry_index(schema: Schema, graph: Graph) -> pd.MultiIndex:
    """Return the (variable, given, state) labels of all CPT entries, in order."""
    levels: list[dict[Any, int]] = [{}, {}, {}]
    codes, states = [], list(schema.states.values())
    for v, name in enumerate(schema.names):
        labels = [name], product(*(states[u] for u in graph.parents[v])), states[v]
        level_codes = [
            [level.setdefault(label, len(level)) for label in level_labels]
            for level, level_labels in zip(levels, labels, strict=True)
        ]
        codes.append(np.reshape(np.meshgrid(*level_codes, indexing="ij"), (3, -1)))
    return pd.MultiIndex(
        [pd.Index(list(level), dtype=object, tupleize_cols=False) for level in levels],
        np.hstack(codes),
        names=["variable", "given", "state"],
        verify_integrity=False,
    )
