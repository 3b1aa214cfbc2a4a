"""Correction of available-case tests for values that are missing at random (MAR).

A test uses only the rows that observe its variables. If another variable affects which
rows those are, they can show a dependence that the population lacks (selection bias).
Post-stratification removes it: the rows are reweighted to that variable's frequencies.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from .._learning.counts import find_observed_rows
from .._model.records import Records, group_rows
from .._model.types import MISSING, Mask
from .constraints import Parents, add_parent
from .contingency import ContingencyCounter
from .independence import G2Results, run_g2_tests

# The significance level for a predictor of missingness, and the limit per variable.
PREDICTOR_ALPHA, MAX_PREDICTORS = 0.001, 3
# Only a test with a smaller p-value is repeated with weights, which is slow.
RETEST_P_VALUE = 0.2


class IndependenceTester:
    """Runs G² tests, with post-stratification where missingness requires it."""

    def __init__(self, records: Records) -> None:
        self._records, self._counter = records, ContingencyCounter(records)
        self.incomplete_variables = frozenset(_find_incomplete_variables(records))
        self._predictors = find_missingness_predictors(records)

    def run_tests(
        self,
        variable: int,
        given: Parents,
        others: Sequence[int],
        *,
        stratify: bool = True,
    ) -> G2Results:
        """Test `variable` against each of `others`; see `run_g2_tests`."""
        results = run_g2_tests(
            self._counter, variable, given, others, stratify=stratify
        )
        if not self._predictors:
            return results
        for i in np.flatnonzero(results.p_values < RETEST_P_VALUE).tolist():
            tested = [*given, variable, others[i]]
            adjustment = get_adjustment_set(self._predictors, tested, tested)
            if adjustment and len(set(tested)) == len(tested):
                rows = find_observed_rows(self._records, tested)
                weighted = post_stratify(self._records, tested, adjustment, rows)
                n_given = len(given)
                retest = run_g2_tests(
                    ContingencyCounter(weighted),
                    n_given,
                    tuple(range(n_given)),
                    [n_given + 1],
                    stratify=stratify,
                )
                for statistics, (value,) in zip(results, retest, strict=True):
                    statistics[i] = value
        return results


def find_missingness_predictors(records: Records) -> dict[int, Parents]:
    """Select, by forward G² tests, the predictors of each missingness indicator."""
    if not (incomplete := _find_incomplete_variables(records)):
        return {}
    n_variables = len(records.sizes)
    codes = np.vstack([records.codes, records.codes[incomplete] == MISSING])
    sizes = (*records.sizes, *[2] * len(incomplete))
    counter = ContingencyCounter(Records(sizes, codes, records.weights))
    predictors: dict[int, Parents] = {}
    for indicator, v in enumerate(incomplete, n_variables):
        while len(selected := predictors.get(v, ())) < MAX_PREDICTORS:
            results = run_g2_tests(counter, indicator, selected, range(n_variables))
            # The smallest p-values underflow, so G² breaks their ties.
            best = int(np.lexsort([results.dof - results.g2, results.p_values])[0])
            if results.p_values[best] > PREDICTOR_ALPHA / n_variables:
                break
            predictors[v] = add_parent(selected, best)
    return predictors


def get_adjustment_set(
    predictors: Mapping[int, Parents], observed: Sequence[int], tested: Sequence[int]
) -> list[int]:
    """Return the variables to post-stratify on, for the rows that have `observed`.

    There are none if all the predictors of missingness are among `tested`.
    """
    adjustment = {u for v in observed for u in predictors.get(v, ())}
    return [] if adjustment.issubset(tested) else sorted(adjustment)


def post_stratify(
    records: Records, variables: list[int], adjustment: list[int], rows: Mask
) -> Records:
    """Select `variables` and `rows`, weighted to the frequencies of `adjustment`.

    The variables are renumbered from 0, in the given order.
    """
    weights = records.weights[rows]
    if adjustment:
        _, strata = group_rows(records.codes[adjustment])
        strata, totals = strata[rows], np.bincount(strata, records.weights)
        factors = totals[strata] / np.bincount(strata, weights)[strata]
        # The weights sum to Kish's effective sample size.
        weights *= factors * (weights @ factors) / (weights @ factors**2)
    sizes = tuple(records.sizes[v] for v in variables)
    ordered = frozenset(i for i, v in enumerate(variables) if v in records.ordered)
    codes = records.codes[variables].compress(rows, axis=1)
    return Records(sizes, codes, weights, ordered=ordered)


def _find_incomplete_variables(records: Records) -> list[int]:
    return np.flatnonzero(records.codes.min(1, initial=0) == MISSING).tolist()
