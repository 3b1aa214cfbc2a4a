"""Counterfactual explanations: minimal changes of evidence that change a decision."""

import copy
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
from sklearn.utils import check_scalar

from .._model.types import MISSING, Codes, Floats, Integers, Label, Mask, Name
from ._queries import UniqueQueries
from ._variants import count_alternatives, count_variants, enumerate_variants

#: Probabilities that are equal to this many decimals are tied, despite rounding error.
TIE_DECIMALS = 12


def counterfactual_evidence(
    model: Any,
    target: Name,
    evidence: Any,
    *,
    desired: Label = None,
    candidates: Any = None,
    max_changes: int = 3,
    max_variants: int = 100_000,
) -> pd.DataFrame:
    """Find the smallest change of the observations that changes the decision.

    The decision is the target's most probable state. Every change of one
    observation is tried, then of two, and so on. Of the smallest successful changes,
    the one that makes the new decision most probable is returned. Changes that make
    the evidence impossible are skipped.

    This is a counterfactual explanation of the model's prediction. For the effect of
    an intervention on a variable, use `sknbn.causal.causal_effect`.

    Parameters
    ----------
    model : estimator
        Fitted, exact or neural.
    target : name
        The variable to predict.
    evidence : DataFrame, array-like or dict
        As for `predict_proba`. The target's column is ignored.
    desired : label, optional
        The decision to reach; by default, any other.
    candidates : name or list of names, optional
        The variables that may change; by default, all. Missing values, soft evidence
        and context columns are never changed.
    max_changes : int, default=3
        The maximum number of observations to change in a row.
    max_variants : int, default=100_000
        The maximum number of variants to evaluate for one row. If a row is unsolved and
        one more change would exceed this limit, a ValueError is raised.

    Returns
    -------
    DataFrame
        With the index of `evidence`, and these columns:

        - "decision": the most probable state given the original evidence.
        - "changes": a dict of the changed variables' new labels, which are bins for a
          continuous variable. It is empty if the decision is already `desired`, and
          None if no solution has at most `max_changes` changes.
        - "n_changes", "new_decision", "probability": the number of changes, the
          decision after them and its probability. Missing where "changes" is None.

    Examples
    --------
    >>> from sknbn.datasets import load_asia
    >>> from sknbn.inspection import counterfactual_evidence
    >>> patient = {"smoke": "no", "xray": "yes", "dysp": "yes"}
    >>> counterfactual_evidence(load_asia(), "lung", patient).round(3)
      decision           changes  n_changes new_decision  probability
    0       no  {'smoke': 'yes'}          1          yes        0.724
    """
    check_scalar(max_changes, "max_changes", Integral, min_val=1)
    check_scalar(max_variants, "max_variants", Integral, min_val=1)
    queries = UniqueQueries(model, target, evidence)
    alternatives = count_alternatives(queries, queries.read_candidates(candidates))
    search, n_tried = _CounterfactualSearch(queries, desired), np.zeros(len(queries))
    for n_changes in range(1, max_changes + 1):
        counts = count_variants(alternatives, n_changes) * search.unsolved
        if not counts.any():
            break
        n_tried += counts
        if (over_limit := n_tried > max_variants).any():
            raise ValueError(
                f"The rows with index {queries.format_row_labels(over_limit)} need "
                f"{n_changes} or more changes, which means up to {n_tried.max():,.0f} "
                f"variants of a row; max_variants is {max_variants:,}. Pass fewer "
                "candidates, lower max_changes, or raise max_variants."
            )
        rows = np.flatnonzero(counts)
        batch_indices = n_tried[rows].cumsum() // queries.batch_size
        for batch in np.split(rows, np.flatnonzero(np.diff(batch_indices)) + 1):
            variants = enumerate_variants(queries.codes, alternatives, batch, n_changes)
            search.evaluate_variants(*variants)
    return search.to_frame()


class _CounterfactualSearch:
    """For each query, the desired decisions and the best changes that reach one."""

    def __init__(self, queries: UniqueQueries, desired: Label) -> None:
        self.queries = queries
        self.decisions = _compute_decisions(queries.posteriors)
        self.new_decisions = np.full(len(queries), MISSING)
        self.probability = np.full(len(queries), np.nan)
        self.changes: list[dict[Name, Label] | None] = [None] * len(queries)

        states = queries.schema.states[queries.target]
        self.is_desired = np.arange(len(states)) != self.decisions[:, None]
        if desired is not None:
            code = queries.schema.encode_parameter(queries.target, desired, "desired")
            self.is_desired[:] = np.arange(len(states)) == code
            rows = np.flatnonzero(self.decisions == code)
            unchanged = np.empty((0, len(rows)), np.intp)
            self.evaluate_variants(rows, unchanged, unchanged)

    @property
    def unsolved(self) -> Mask:
        return self.queries.is_possible & (self.new_decisions == MISSING)

    def evaluate_variants(
        self, rows: Integers, columns: Integers, codes: Codes
    ) -> None:
        """Record each query's most probable successful variant (first, if tied)."""
        posteriors = self.queries.compute_with_changes(rows, columns, codes)
        decisions, probabilities = _compute_decisions(posteriors), posteriors.max(1)
        is_success = (decisions != MISSING) & self.is_desired[rows, decisions]
        sort_keys = -probabilities[is_success].round(TIE_DECIMALS)
        successes = np.flatnonzero(is_success)[np.argsort(sort_keys, kind="stable")]
        solved, first = np.unique(rows[successes], return_index=True)
        best, schema = successes[first], self.queries.schema
        self.new_decisions[solved] = decisions[best]
        self.probability[solved] = probabilities[best]
        for row, variant in zip(solved, best, strict=True):
            names = [schema.names[column] for column in columns[:, variant]]
            self.changes[row] = {
                name: schema.states[name][code]
                for name, code in zip(names, codes[:, variant], strict=True)
            }

    def to_frame(self) -> pd.DataFrame:
        """Return the results with labels, for each row of the evidence."""
        states = self.queries.schema.make_product_index([0]).rename(None)
        counts = [None if changes is None else len(changes) for changes in self.changes]
        columns = {
            "decision": pd.Categorical.from_codes(self.decisions, states),
            "changes": pd.Series(self.changes, dtype=object),
            "n_changes": pd.array(counts, "Int64"),
            "new_decision": pd.Categorical.from_codes(self.new_decisions, states),
            "probability": self.probability,
        }
        frame = self.queries.expand_to_rows(pd.DataFrame(columns))
        # Equal rows must not share one mutable dict.
        return frame.assign(changes=frame["changes"].map(copy.copy).astype(object))


def _compute_decisions(posteriors: Floats) -> Integers:
    """Return each row's most probable state, or `MISSING` if it is impossible."""
    map_states = posteriors.round(TIE_DECIMALS).argmax(1)
    return np.where(np.isnan(posteriors[:, 0]), MISSING, map_states)
