"""Conditional distributions: noisy-OR, noisy-MAX, regressions and computed CPTs.

Pass them to :meth:`sknbn.BayesianNetworkEstimator.from_tables`.
"""

from collections.abc import Callable, Hashable, Iterable, Mapping
from itertools import product
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from ._data.builder import TYPED_TOLERANCE, format_row_name
from ._data.distributions import CPT, NoisyMax
from ._data.labels import normalize_label
from ._data.regressions import LinearModel, Regression
from ._data.schema import Schema
from ._distributions.noisy_max import NoisyMaxDistribution
from ._model.configurations import check_table_size
from ._model.messages import format_items
from ._model.types import Floats, Label, Name

__all__ = [
    "CPT",
    "NoisyMax",
    "Regression",
    "from_function",
    "linear_gaussian",
    "logistic",
    "noisy_max",
    "noisy_or",
]

MAPPING_TYPES = dict, Mapping, pd.Series


def linear_gaussian(
    coefficients: Mapping[Name, float | Mapping[Label, float]] | None = None,
    *,
    intercept: float = 0,
    std: float = 1,
) -> LinearModel:
    """Return a normal distribution whose mean is linear in the parents.

    Parameters
    ----------
    coefficients : dict, optional
        For each continuous parent, a slope. For each discrete parent, a dict with the
        effect of some states; the others have 0.
    intercept : float, default=0
        The mean when every term is 0.
    std : float, default=1
        The residual standard deviation.

    Returns
    -------
    object
        A continuous variable's entry for `from_tables`.

    Examples
    --------
    >>> from sknbn import BayesianNetworkEstimator
    >>> from sknbn.tables import linear_gaussian
    >>> tables = {"x": linear_gaussian(), "y": linear_gaussian({"x": 1})}
    >>> model = BayesianNetworkEstimator.from_tables(tables)
    >>> model.predict({"y": 3})["x"].round(3).item()
    1.5
    """
    return LinearModel(dict(coefficients or {}), intercept, std)


def logistic(
    coefficients: Mapping[Name, float | Mapping[Label, float]],
    *,
    intercept: float = 0,
    absent: Label = "no",
    present: Label = "yes",
) -> LinearModel:
    """Return a binary variable whose log-odds are linear in the parents.

    Parameters
    ----------
    coefficients : dict
        As for `linear_gaussian`, in log-odds of `present`.
    intercept : float, default=0
        The log-odds when every term is 0.
    absent, present : label, default="no" and "yes"
        The variable's states.

    Returns
    -------
    object
        An entry for `from_tables`.

    Examples
    --------
    >>> from sknbn import BayesianNetworkEstimator
    >>> from sknbn.tables import linear_gaussian, logistic
    >>> age = linear_gaussian(intercept=60, std=10)
    >>> tables = {"age": age, "death": logistic({"age": 0.1}, intercept=-7)}
    >>> model = BayesianNetworkEstimator.from_tables(tables)
    >>> model.query("death", {"age": 80}).round(3).to_dict()
    {'no': 0.269, 'yes': 0.731}
    """
    if absent == present:
        raise ValueError(f"absent and present must differ; both are {absent!r}.")
    return LinearModel(dict(coefficients), intercept, None, (absent, present))


def noisy_or(
    causes: Mapping[Name, float | Mapping[Label, float]],
    *,
    leak: float = 0,
    absent: Label = "no",
    present: Label = "yes",
) -> NoisyMax:
    """Return a noisy-OR: an effect that each cause can produce independently.

    Parameters
    ----------
    causes : dict
        For each parent, the probability that it produces the effect when it is
        `present`, if nothing else does. For a parent with other labels than the
        effect's, a dict with such a probability for each of its states.
    leak : float, default=0
        The probability of the effect when no cause acts.
    absent, present : label, default="no" and "yes"
        The effect's states.

    Returns
    -------
    NoisyMax
        For any number of causes. Its `to_frame` gives the full table.

    Examples
    --------
    >>> from sknbn.tables import noisy_or
    >>> cough = noisy_or({"cold": 0.5, "smoking": {"never": 0, "daily": 0.4}}, leak=0.1)
    >>> cough.to_frame()
                    no   yes
    cold smoking
    no   never    0.90  0.10
         daily    0.54  0.46
    yes  never    0.45  0.55
         daily    0.27  0.73
    """
    effects = {}
    for parent, value in _read_dict(causes, "causes").items():
        strengths = (
            value if isinstance(value, MAPPING_TYPES) else {absent: 0, present: value}
        )
        effects[parent] = {label: {present: p} for label, p in strengths.items()}
    return noisy_max(effects, states=[absent, present], leak={present: leak})


def noisy_max(
    causes: Mapping[Name, Mapping[Label, Mapping[Label, float]]],
    *,
    states: Iterable[Label],
    leak: Mapping[Label, float] | None = None,
) -> NoisyMax:
    """Return a noisy-MAX: a graded effect, the highest that any cause produces.

    Parameters
    ----------
    causes : dict
        For each state of each parent, the probability of each state of the effect, if
        nothing else acts. The lowest state takes the remainder, so ``{}`` is no effect.
    states : list
        The effect's states, from the lowest to the highest.
    leak : dict, optional
        The probability of each state of the effect when no cause acts.

    Returns
    -------
    NoisyMax
        For any number of causes. Its `to_frame` gives the full table.

    Examples
    --------
    >>> from sknbn.tables import noisy_max
    >>> causes = {
    ...     "cold": {"no": {}, "yes": {"mild": 0.4}},
    ...     "flu": {"no": {}, "yes": {"mild": 0.3, "high": 0.6}},
    ... }
    >>> noisy_max(causes, states=["none", "mild", "high"]).to_frame()
              none  mild  high
    cold flu
    no   no   1.00  0.00   0.0
         yes  0.10  0.30   0.6
    yes  no   0.60  0.40   0.0
         yes  0.06  0.34   0.6
    """
    causes, states = _read_dict(causes, "causes"), _read_labels(states, "states")
    for parent, value in causes.items():
        if not isinstance(value, Mapping):
            raise TypeError(
                f"The cause {parent!r} needs a dict for each of its states, as in "
                f"{{'no': {{}}, 'yes': {{{states[-1]!r}: 0.8}}}}; got {value!r}."
            )
    parents = _read_parent_states(causes)
    effects = [
        np.array(
            [_read_effect(row, states, f"{parent}={x!r}") for x, row in value.items()]
        )
        for parent, value in causes.items()
    ]
    leak_row = _read_effect({} if leak is None else leak, states, "the leak")
    order = np.arange(len(states))
    distribution = NoisyMaxDistribution.from_effects(leak_row, effects, order)
    schema = Schema({**parents, None: states})
    return NoisyMax(schema, range(len(parents) + 1), distribution)


def from_function(
    rule: Callable[..., Any],
    parents: Mapping[Name, Iterable[Label]],
    *,
    states: Iterable[Label] | None = None,
) -> pd.DataFrame:
    """Return the conditional probability table (CPT) that a rule gives.

    Parameters
    ----------
    rule : callable
        Takes a label of each parent, in the order of `parents`. Returns the state that
        follows, or a dict of probabilities in which a state that is left out has 0.
    parents : dict
        Each parent's states.
    states : list, optional
        The variable's states; by default, in the order that the rule first gives them.

    Returns
    -------
    DataFrame
        With a row for each parent configuration.

    Examples
    --------
    >>> from sknbn.tables import from_function
    >>> def light(switch, bulb):
    ...     return {"on": 0.99, "off": 0.01} if switch and bulb == "good" else "off"
    >>> from_function(light, {"switch": [True, False], "bulb": ["good", "blown"]})
                    on   off
    switch bulb
    True   good   0.99  0.01
           blown  0.00  1.00
    False  good   0.00  1.00
           blown  0.00  1.00
    """
    parents = _read_parent_states(_read_dict(parents, "parents"))
    states = None if states is None else _read_labels(states, "states")
    index, rows = _make_index(parents, len(states) if states else 1), []
    for labels in product(*parents.values()):
        value = rule(*labels)
        if not isinstance(value, Hashable | Mapping | pd.Series):
            raise TypeError(f"The rule must return a state or a dict; got {value!r}.")
        rows.append(
            dict(value)
            if isinstance(value, MAPPING_TYPES)
            else {normalize_label(value): 1.0}
        )
    returned_states = dict.fromkeys(state for row in rows for state in row)
    states = states or [state for state in returned_states if state is not None]
    check_table_size([*map(len, parents.values())], len(states), "The table")
    table, codes = np.zeros((len(rows), len(states))), _map_codes(states)
    for table_row, row, labels in zip(
        table, rows, product(*parents.values()), strict=True
    ):
        if (
            not _fill_row(table_row, row, codes)
            or abs(sum(row.values()) - 1) > TYPED_TOLERANCE
        ):
            raise ValueError(
                f"For {format_row_name('state', list(parents), labels)} the rule gave "
                f"{row}. It must return one of the states {format_items(states)}, or a "
                "dict of their probabilities that sums to 1."
            )
    return _make_frame(table, index, states)


def _read_dict(value: Any, parameter: str) -> dict[Any, Any]:
    if not isinstance(value, MAPPING_TYPES):
        raise TypeError(f"{parameter} must be a dict; got {value!r}.")
    return dict(value)


def _read_labels(value: Iterable[Label], parameter: str) -> list[Label]:
    labels = list(value) if pd.api.types.is_list_like(value, allow_sets=False) else []
    if not labels or len(set(labels)) < len(labels):
        raise ValueError(
            f"{parameter} must be a list of distinct labels; got {value!r}."
        )
    return labels


def _read_parent_states(
    parents: Mapping[Name, Iterable[Label]],
) -> dict[Name, list[Label]]:
    return {
        name: _read_labels(x, f"The states of {name!r}") for name, x in parents.items()
    }


def _make_index(parents: Mapping[Name, list[Label]], n_states: int) -> pd.Index:
    """Return the index of a CPT, after checking its size."""
    check_table_size([*map(len, parents.values())], n_states, "The table")
    return Schema(parents).make_product_index(range(len(parents)))


def _read_effect(value: Any, states: list[Label], cause: str) -> Floats:
    """Return one cause's effect distribution; the lowest state gets the remainder."""
    row = np.zeros(len(states))
    if isinstance(value, MAPPING_TYPES) and _fill_row(row, value, _map_codes(states)):
        if states[0] not in value:
            row[0] = max(1 - row.sum(), 0)
        if abs(row.sum() - 1) <= TYPED_TOLERANCE:
            return row
    raise ValueError(
        f"The effect of {cause} is {value!r}. It needs probabilities from 0 to 1 for "
        f"the states {format_items(states)}, which sum to 1 with that of {states[0]!r}."
    )


def _map_codes(states: list[Label]) -> dict[Label, int]:
    return {state: code for code, state in enumerate(states)}


def _fill_row(
    row: Floats, value: Mapping[Label, Any], codes: Mapping[Label, int]
) -> bool:
    """Write `value` into `row`, and return whether all its entries were valid."""
    for state, p in value.items():
        if not (state in codes and isinstance(p, Real) and 0 <= float(p) <= 1):
            return False
        row[codes[state]] = p
    return True


def _make_frame(table: Floats, index: pd.Index, states: list[Label]) -> pd.DataFrame:
    return pd.DataFrame(table, index, Schema({None: states}).make_product_index([0]))
