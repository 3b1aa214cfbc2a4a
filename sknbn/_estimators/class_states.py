"""Matching of a classifier's labels to the states of an already fitted network.

`cross_val_predict`, stacking, voting and calibration recode y as 0 to k - 1 in sorted
label order, and `OneVsRestClassifier` binarizes it. `fit` cannot tell such codes from a
user's own integer coding, so it tests them against the rows with a likelihood ratio.
"""

import warnings
from typing import Any

import numpy as np
import pandas as pd
from scipy.optimize import linear_sum_assignment

from .._data.labels import sort_labels
from .._model.messages import format_items
from .._model.types import MISSING, Floats, Integers, Label, Name
from .unwrap import copy_with_lenient_evidence

#: The likelihood ratio that is conclusive. By Markov's inequality, a wrong mapping
#: reaches it with probability at most 1 / MIN_LIKELIHOOD_RATIO if the network is right.
MIN_LIKELIHOOD_RATIO = 1000


def match_class_states(
    network: Any,
    target: Name,
    X: pd.DataFrame,
    y: pd.Categorical,
    weights: Floats,
    allow_new_states: bool,
) -> dict[Label, Label]:
    """Map the labels of `y` to the states of `target` in the fitted `network`.

    Labels match by name if they can, and otherwise as integer codes of the sorted
    states. With `allow_new_states`, a label that matches no state maps to itself,
    provided that another label matches.
    """
    schema = network.schema_
    labels, states = y.categories.tolist(), schema.states[target]
    codes = [schema.encode_label(target, label, strict=False) for label in labels]
    sorted_states, n_matches = sort_labels(states), len(set(codes) - {MISSING})
    could_be_codes = _are_integer_codes(labels, len(states))
    could_be_binarized = labels == [0, 1] and len(states) > 2
    mismatch = format_label_mismatch(target, labels, states)

    if could_be_codes and n_matches < len(labels):
        if could_be_binarized:
            raise ValueError(
                f"{mismatch} OneVsRestClassifier and OneVsOneClassifier binarize y; "
                "use NetworkClassifier directly, as it supports multiple classes."
            )
        mapping = {type(labels[0])(i): state for i, state in enumerate(sorted_states)}
        posteriors, marginal = _predict_target(network, target, X, sorted_states)
        indices = np.array([*labels, MISSING], np.intp)[y.codes]
        pairs = ", ".join(f"{label!r}={state!r}" for label, state in mapping.items())
        log_ratios = _compute_log_ratios(posteriors, marginal, indices, weights)
        _check_log_ratios(log_ratios, mismatch, pairs)
        return mapping

    n_new = codes.count(MISSING) if allow_new_states else 0
    if not n_matches or n_matches + n_new < len(labels):
        raise ValueError(mismatch)
    if could_be_codes and n_matches < len(states):
        # The states are integers too, so codes may have matched them by accident.
        posteriors, _ = _predict_target(network, target, X, states)
        identity = np.eye(len(states))
        sorted_codes = [states.index(sorted_states[int(label)]) for label in labels]
        alternatives = [identity[sorted_codes]]
        if could_be_binarized:
            alternatives += [np.array([1 - row, row]) for row in identity]
        literal, *others = (
            _score_mapping(matrix, posteriors, y, weights)
            for matrix in (identity[codes], *alternatives)
        )
        if max(others) - literal > np.log(MIN_LIKELIHOOD_RATIO):
            raise ValueError(
                f"{mismatch} The rows contradict reading these labels as the states of "
                "the same name. OneVsRestClassifier, for one, recodes y."
            )
    return {
        label: label if code == MISSING else states[code]
        for label, code in zip(labels, codes, strict=True)
    }


def _are_integer_codes(labels: list[Label], n_states: int) -> bool:
    """Return whether all `labels` are integers or booleans in ``range(n_states)``."""
    return all(isinstance(label, int) and 0 <= label < n_states for label in labels)


def format_label_mismatch(
    target: Name, labels: list[Label], states: list[Label]
) -> str:
    """Return the error message for `labels` that do not match `states`."""
    return (
        f"y has the labels {format_items(labels)}, but {target!r} has the states "
        f"{format_items(states)} in the network. Recode y with those states."
    )


def _predict_target(
    network: Any, target: Name, X: pd.DataFrame, states: list[Label]
) -> tuple[Floats, Floats]:
    """Return P(target | row), shaped (rows, states), and the marginal P(target).

    Both are clipped, so that a mislabeled row cannot outweigh all the others.
    """
    model = copy_with_lenient_evidence(network)
    order = [model.states_[target].index(state) for state in states]
    posteriors, marginal = (
        model.predict_proba(evidence, targets=[target])
        .to_numpy()[:, order]
        .clip(1 / MIN_LIKELIHOOD_RATIO)
        for evidence in (X.loc[:, X.columns.isin(model.columns_)], None)
    )
    return posteriors, marginal


def _compute_log_ratios(
    posteriors: Floats, marginal: Floats, indices: Integers, weights: Floats
) -> Floats:
    """Return two log likelihood ratios of the identity mapping to the best other one.

    The first uses P(y | row), which holds if rows were selected by their features. The
    second uses P(row | y), which holds if they were selected by class.
    """
    n_states = posteriors.shape[1]
    indicators = (indices == np.arange(n_states)[:, None]) * weights
    log_ratios = []
    for likelihoods in posteriors, posteriors / marginal:
        scores, best_score = indicators @ np.log(likelihoods), -np.inf
        # Any other mapping moves an observed label, so forbid each match in turn.
        for i in np.flatnonzero(indicators.any(1) & (n_states > 1)):
            allowed = scores.copy()
            allowed[i, i] = -np.inf
            assignment = linear_sum_assignment(allowed, maximize=True)
            best_score = max(best_score, allowed[assignment].sum())
        log_ratios.append(scores.trace() - best_score)
    return np.array(log_ratios)


def _check_log_ratios(log_ratios: Floats, mismatch: str, pairs: str) -> None:
    """Raise if the rows contradict the mapping `pairs`; warn unless they confirm it."""
    threshold = np.log(MIN_LIKELIHOOD_RATIO)
    is_confirmed = log_ratios.max() > threshold
    is_contradicted = log_ratios.min() < -threshold
    if is_contradicted and not is_confirmed:
        raise ValueError(
            f"{mismatch} The rows contradict reading y as codes of the sorted states "
            f"({pairs})."
        )
    if is_contradicted or not is_confirmed:
        warnings.warn(
            f"{mismatch} y is read as codes of the sorted states ({pairs}), which is "
            "right if scikit-learn recoded it, but the rows cannot confirm this.",
            stacklevel=5,
        )


def _score_mapping(
    matrix: Floats, posteriors: Floats, y: pd.Categorical, weights: Floats
) -> float:
    """Return log P(y | rows) if `matrix[i, j]` is 1 where label i includes state j."""
    rows = np.flatnonzero(y.codes != MISSING)
    probabilities = posteriors[rows] @ matrix.T
    probabilities /= probabilities.sum(1, keepdims=True)
    return float(weights[rows] @ np.log(probabilities[range(len(rows)), y.codes[rows]]))
